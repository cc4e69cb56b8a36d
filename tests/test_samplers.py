"""What the model's histories do not reach: loads into other buffers, traced values, large sizes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay
from jaxreplay import (
    Buffer,
    Frames,
    Hindsight,
    Priority,
    Queue,
    Recent,
    Step,
    StepId,
    Steps,
    Transitions,
    Uniform,
    Windows,
)
from tests.model.comparing import assert_frequencies

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def saved_queue(tmp_path_factory):
    """Steps 0 to 7 of two envs. Of 0, 2, 4 and 6, env 0 has given two and env 1 one."""
    buffer, folder = Buffer(16, 2, sampler=Queue(stride=2)), tmp_path_factory.mktemp("queue")
    state = buffer.extend(buffer.init(0), np.arange(8)[:, None] + [0, 100])
    jaxreplay.save(folder, buffer, buffer.take(state, KEY, 3)[0])
    return buffer, folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "taken", "dropped"),
    [
        ({}, [102, 4, 104, 6], 0),
        ({"sampler": Queue(Priority(), stride=2)}, [102, 4, 104, 6], 0),
        ({"capacity": 8}, [104, 4, 106, 6], 1),
        ({"sampler": Queue(stride=3)}, [0, 100, 3, 103], 0),
        ({"view": Windows(1)}, [0, 100, 2, 102], 0),
    ],
)
def test_a_loaded_queue_goes_on_or_starts_at_the_oldest(saved_queue, changes, taken, dropped):
    buffer = dataclasses.replace(saved_queue[0], **changes)
    state = jaxreplay.load(saved_queue[1], buffer)
    assert buffer.take(state, KEY, 4)[1].data.ravel().tolist() == taken
    assert buffer.stats(state).dropped_anchors == dropped


def test_a_save_without_a_queue_starts_one_at_the_oldest(tmp_path):
    plain, buffer = Buffer(3), Buffer(3, sampler=Queue())
    jaxreplay.save(tmp_path, plain, plain.extend(plain.init(0), np.arange(5)))
    assert buffer.take(jaxreplay.load(tmp_path, buffer), KEY, 3)[1].data.tolist() == [2, 3, 4]


@pytest.mark.slow
@pytest.mark.parametrize(("envs", "size"), [(50, 700), (70_000, 33_000)])
def test_many_unequal_envs_take_turns(envs, size):
    depth = 40 if envs < 100 else 2
    buffer, held = (
        Buffer(depth * envs, envs, sampler=Queue()),
        np.random.default_rng(0).integers(depth + 1, size=envs),
    )
    mask = np.arange(depth)[:, None] < held
    state = buffer.extend(buffer.init(0), np.zeros(mask.shape, int), mask)
    state, first = buffer.take(state, KEY, size)
    state, second = buffer.take(state, KEY, size)
    ids = jax.tree.map(lambda *x: np.concatenate(x)[: held.sum()], first.id, second.id)
    np.testing.assert_array_equal((ids.step, ids.env), np.array(np.nonzero(mask))[:, : 2 * size])
    assert buffer.waiting(state).sum() == max(held.sum() - 2 * size, 0)


def test_a_hindsight_row_waits_for_its_episodes_end():
    goals = {"achieved_goal": 0, "desired_goal": 0}
    step = Step(goals, reward=0.0, next_obs=goals)
    buffer = Buffer(8, view=Transitions(hindsight=Hindsight(jnp.equal)), sampler=Queue())
    state = buffer.add(buffer.add(buffer.init(step), step), step)
    assert [buffer.waiting(s) for s in (state, buffer.end_episodes(state))] == [0, 2]


@pytest.mark.core
def test_recent_and_n_step_may_be_traced():
    buffer = Buffer(4, view=Transitions(gamma=1.0))
    steps = Step(np.arange(4), reward=np.ones(4), next_obs=np.arange(4))
    state = buffer.extend(buffer.init(Step(0, reward=0.0, next_obs=0)), steps)

    def sample(half_life, last, n):
        view, sampler = Transitions(n, 1.0, max_n_step=3), Recent(half_life, last=last)
        return buffer.sample(state, KEY, 256, view=view, sampler=sampler)

    batch = jax.device_get(
        jax.jit(jax.vmap(sample))(np.float32([1, np.inf]), np.int32([3, 9]), np.int32([0, 7]))
    )
    assert [set(obs) for obs in batch.data.obs] == [{1, 2, 3}, {0, 1, 2, 3}]
    np.testing.assert_allclose(
        batch.probability, [2.0 ** batch.data.obs[0] / 14, [0.25] * 256], 1e-6
    )
    np.testing.assert_array_equal(batch.data.reward, np.minimum(4 - batch.data.obs, [[1], [3]]))


def test_priority_is_a_sampler_and_each_attribute_keeps_what_it_was_given():
    one, other = (
        Buffer(2, priority=Priority(1.0, eps=0.0)),
        Buffer(2, sampler=Priority(1.0, eps=0.0)),
    )
    assert (one.sampler, other.priority) == (None, None)
    state = other.update_priorities(one.extend(one.init(0), [10, 11]), StepId([0], [0]), [0.0])
    state, batch = other.take(state, KEY, 32)
    assert set(batch.data.tolist()) == {11}
    assert set(one.sample(state, KEY, 32, sampler=Uniform()).data.tolist()) == {10, 11}
    mixed, _ = jaxreplay.mix(batch, batch, keep_ids="all")
    assert mixed.anchor.env.tolist() == [0] * 64


def test_recent_draws_the_env_and_the_age_independently():
    """The age is drawn in blocks of 4,096, and the choice of the block must not follow the env."""
    buffer = Buffer(2 * 8192, 2, sampler=Recent(half_life=4096))
    state = buffer.extend(buffer.init(0), np.zeros((8192, 2), int))
    anchor = jax.device_get(buffer.sample(state, KEY, 4096).anchor)
    cells = 2 * anchor.env + (anchor.step >= 4096)
    assert_frequencies(cells, np.array([1, 2, 1, 2]) / 6, "env and half of the ring")


@pytest.mark.parametrize("size", [5, 6, 7])
def test_the_turn_passes_to_the_env_after_the_last_one_served(size):
    """Also where the rows end exactly with a round, or with all that waits."""
    buffer, counts = Buffer(12, 3, sampler=Queue()), np.array([4, 1, 2])
    mask = np.arange(4)[:, None] < counts
    state, first = buffer.take(
        buffer.extend(buffer.init(0), np.zeros((4, 3), int), mask), KEY, size
    )
    assert first.anchor.env.tolist() == [0, 1, 2, 0, 2, 0, 0][:size]
    second = buffer.take(buffer.add(state, [0, 0, 0]), KEY, size)[1]
    assert second.anchor.env[0] == {5: 0, 6: 1, 7: 1}[size]


class Aged(Steps):
    scale: float = 1.0

    traced = ("scale",)


class TestTheViewOfOneCall:
    def chances(self, declared, view, **options):
        """Those of steps 0 and 1, of which the second has three times the priority."""
        buffer = Buffer(2, view=declared, priority=Priority(1.0, eps=0.0))
        ids = StepId([0, 0], [0, 1])

        @jax.jit
        def draw():
            state = buffer.update_priorities(buffer.extend(buffer.init(0), [0, 1]), ids, [1, 3])
            return buffer.sample(state, KEY, 64, view=view, **options)

        batch = jax.device_get(draw())
        return [batch.probability[batch.anchor.step == step][0] for step in (0, 1)]

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("declared", "view", "chances"),
        [
            (Aged(1.0), Aged(2.0), [0.25, 0.75]),
            (Windows(1), Windows(1, before=2), [0.25, 0.75]),
            (Windows(2, episodes="pad"), Windows(3, episodes="pad"), [0.25, 0.75]),
            (Windows(1), Steps(), [0.5, 0.5]),
            ((Aged(1.0), Aged(2.0)), Aged(2.0), [0.5, 0.5]),
            ((Steps(), Aged(1.0)), Aged(2.0), [0.5, 0.5]),
        ],
        ids=repr,
    )
    def test_keeps_the_sampler_if_it_has_the_default_views_class(self, declared, view, chances):
        assert self.chances(declared, view) == chances

    def test_is_refused_if_it_matches_two(self):
        views = Aged(1.0), Aged(2.0)
        with pytest.raises(ValueError, match=r"matches both Aged\(\).*and Aged\(scale=2"):
            self.chances(views, Aged(3.0))
        assert self.chances(views, Aged(3.0), sampler=Uniform()) == [0.5, 0.5]


@pytest.mark.slow
def test_extend_counts_the_anchors_that_frames_evict_within_it():
    """Observations that do not follow one another take two slots, so only four steps fit."""
    view = Windows(2, include_last=False)
    buffer = Buffer(8, view=view, frames=Frames(2, pad=None), sampler=Queue(stride=2))
    for length in range(9, 14):
        steps = Step(obs=2.0 * np.arange(length), next_obs=2.0 * np.arange(length) + 1)
        added = empty = buffer.init(Step(obs=0.0, next_obs=0.0))
        for t in range(length):
            added = buffer.add(added, jax.tree.map(lambda x, t=t: x[t], steps))
        extended = buffer.extend(empty, steps)
        assert buffer.stats(extended).dropped_anchors == buffer.stats(added).dropped_anchors > 0
        assert buffer.waiting(extended) == buffer.waiting(added)
