"""`jumps=`: a step that does not follow on from the one before it."""

import copy
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxreplay import Buffer, Frames, Offload, StatefulBuffer, Step, Transitions, Windows

BUFFER = Buffer(64, view=Transitions(3))


def step(t):
    return Step(t, next_obs=t + 1)


def cuts(replay):
    """The `obs` of the truncated steps."""
    steps = jax.device_get(replay.contents().data)
    return jax.tree.leaves(steps.obs)[0][steps.truncated].tolist()


class Env:
    """The plain model: whether each step of one env is truncated."""

    def __init__(self, mode):
        self.mode, self.truncated, self.next_obs = mode, [], 0
        self.is_open = self.followed = self.was_cut = False

    def add(self, obs, next_obs, terminated, first):
        if self.is_open and not first:
            jumps = obs != self.next_obs
            first = jumps and (self.mode == "cut" or (self.mode is None and self.followed))
            self.followed, self.was_cut = not jumps, self.was_cut or first
        if first:
            self.end()
        self.truncated.append(False)
        self.next_obs, self.is_open = next_obs, not terminated

    def end(self):
        if self.is_open:
            self.truncated[-1], self.is_open = True, False


@pytest.mark.slow
@pytest.mark.parametrize("offload", [None, Offload("obs/b")])
@given(
    mode=st.sampled_from([None, None, "cut", "keep"]),
    calls=st.lists(
        st.sampled_from(["add"] * 4 + ["some", "extend", "end"]), min_size=20, max_size=30
    ),
    seed=st.integers(0, 99),
)
def test_random_histories(offload, mode, calls, seed):
    def observed(x):
        """A jump shows in only one of the two leaves."""
        return {"a": np.float64(x // 2), "b": np.stack([x * 0, x % 2], -1).astype(np.uint8)}

    example = Step(observed(np.int32(0)), next_obs=observed(np.int32(0)))
    replay = StatefulBuffer(Buffer(384, 3, view=Windows(2)), example, jumps=mode, offload=offload)
    rng, envs = np.random.default_rng(seed), [Env(mode) for _ in range(3)]

    def steps(ids):
        obs = np.array([envs[e].next_obs for e in ids]) + rng.choice([0, 0, 0, 0, 1, 2], len(ids))
        mask, terminated, first = rng.random((3, len(ids))) < [[0.8], [0.1], [0.1]]
        for i in np.flatnonzero(mask):
            envs[ids[i]].add(obs[i], obs[i] + 1, terminated[i], first[i])
        return Step(observed(obs), None, None, terminated, None, observed(obs + 1), first), mask

    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for call in calls:
            ids = rng.permutation(3)[:2]
            if call == "add":
                replay.add(*steps(range(3)))
            elif call == "some":
                replay.add(*steps(ids), env_ids=ids)
            elif call == "extend":
                block = jax.tree.map(lambda *x: np.stack(x), *[steps(ids) for _ in range(4)])
                replay.extend(*block, env_ids=ids)
            else:
                replay.end_episodes([True, False], env_ids=ids)
                envs[ids[0]].end()
    stored = jax.device_get(replay.contents())
    for e, env in enumerate(envs):
        assert stored.data.truncated[stored.mask[:, e], e].tolist() == env.truncated
    assert len(seen) == (mode is None and any(env.was_cut for env in envs))


def test_a_row_stops_before_steps_that_were_left_out():
    replay = StatefulBuffer(BUFFER, step(0))
    with pytest.warns(UserWarning, match='env 0.*jumps="cut" or jumps="keep"') as seen:
        for t in range(60):
            replay.add(step(t), mask=not 7 <= t <= 48 and t != 55)
    assert [warning.filename for warning in seen] == [__file__]
    rows = replay.read(replay.contents().id).data
    assert rows.next_obs[4:8].tolist() == [7, 7, 7, 52] and cuts(replay) == [6, 54]


@pytest.mark.slow
@pytest.mark.parametrize("ends", [False, True])
@pytest.mark.parametrize("how", ["load", "assign", "copy"])
def test_a_resumed_run_knows_its_last_steps(how, ends, tmp_path):
    first = StatefulBuffer(BUFFER, step(0))
    for t in (0, 1, 10):
        first.add(step(t).replace(terminated=t == 1))
    first.save(tmp_path)
    replay = copy.copy(first) if how == "copy" else StatefulBuffer(BUFFER, step(0))
    if how == "load":
        replay.load(tmp_path)
    elif how == "assign":
        replay.state = first.state
    if ends:
        replay.end_episodes()
        replay.add(step(20))
    else:
        with pytest.warns(UserWarning, match="jumps="):
            replay.add(step(20))
    assert cuts(replay) == [10]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "convert", "default", "cut"),
    [
        ({}, int, [], [2]),
        ({"view": Transitions(), "frames": Frames()}, int, [], [2]),
        ({"frames": Frames(2)}, int, [2], [2]),
        ({"return_to_go": 0.5}, int, [2], [2]),
        ({"view": Transitions(3)}, jnp.int32, [], [2]),
    ],
)
@pytest.mark.filterwarnings("ignore:A step of env")
def test_where_it_matters_by_default(options, convert, default, cut):
    for mode, expected in ((None, default), ("cut", cut)):
        replay = StatefulBuffer(Buffer(8, **options), step(0).replace(reward=0.0), jumps=mode)
        for t in (0, 1, 2, 9):
            replay.add(step(convert(t)).replace(reward=0.0))
        assert cuts(replay) == expected


@pytest.mark.parametrize(("small", "expected"), [({"a": 0}, 0), ({}, 1)])
def test_large_leaves_are_compared_only_if_there_are_no_others(small, expected):
    def observed(t):
        return small | {"pixels": np.full(4000, t, np.uint8)}

    example = Step(observed(0), next_obs=observed(0))
    replay = StatefulBuffer(BUFFER, example, jumps="cut")
    for t in (0, 1, 9):
        replay.add(Step(observed(t), next_obs=observed(t + 1)))
    assert replay.stats().truncations == expected


def test_steps_that_a_compiled_function_added_are_followed_on_from():
    replay = StatefulBuffer(BUFFER, step(0))
    add = replay.jit(lambda state, key, t: (BUFFER.add(state, step(t)), None))
    for t in range(8):
        add(t) if t == 4 else replay.add(step(t))
    assert cuts(replay) == []


def test_wrong_arguments_are_named():
    with pytest.raises(ValueError, match="jumps must be one of 'cut', 'keep', None"):
        StatefulBuffer(BUFFER, step(0), jumps=True)
    with pytest.raises(ValueError, match='jumps="cut" needs next_obs'):
        StatefulBuffer(BUFFER, Step(0), jumps="cut")
