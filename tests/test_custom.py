"""Views and samplers from outside the package: the manual's, and some with one mistake each."""

import dataclasses
import pickle
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay
from jaxreplay import (
    Buffer,
    Episodes,
    Frames,
    Hindsight,
    Normalize,
    Priority,
    Queue,
    Recent,
    ShardedBuffer,
    StatefulBuffer,
    Step,
    StepId,
    Steps,
    Tape,
    Transitions,
    Uniform,
    Weighted,
    Windows,
    custom,
)
from jaxreplay.custom import Rule, Sampler, View
from tests.pages import BLOCK, ROOT

KEY = jax.random.key(0)
EXAMPLE = Step(0.0, reward=0.0, next_obs=0.0)
GOALS = {"achieved_goal": 0.0, "desired_goal": 0.0}


@pytest.fixture(scope="module")
def manual():
    module = sys.modules["custom_page"] = types.ModuleType("custom_page")
    for block in BLOCK.findall((ROOT / "docs/custom.md").read_text()):
        exec(block, vars(module))
    yield module
    del sys.modules["custom_page"]


@pytest.mark.slow
def test_the_manuals_parts_pass_its_checks(manual):
    manual.test_goals()
    manual.test_even_envs()
    manual.test_loss_adjusted()


@pytest.mark.slow
def test_they_work_with_every_option_sharded_and_saved(manual, tmp_path):
    options = {"frames": Frames(2), "normalize": Normalize(max_std=np.inf)}
    plain = Buffer(16, 2, view=manual.Goals(1.0), sampler=manual.EvenEnvs(9), **options)
    plain = pickle.loads(pickle.dumps(plain))
    buffer = ShardedBuffer(plain, jax.make_mesh((2,), ("data",), devices=jax.devices()[:2]), "data")
    obs = np.arange(10.0)[:, None] + [0, 100]
    steps = Step(obs, reward=0 * obs, next_obs=obs + 1)
    jaxreplay.save(tmp_path, plain, plain.extend(plain.init(EXAMPLE), steps))
    data = jax.device_get(buffer.sample(jaxreplay.load(tmp_path, buffer), KEY, 256).data)

    def raw(x):
        return np.round(x * obs.std(ddof=1) + obs.mean()).astype(int)

    now, future = raw(data["transition"].obs), data["future"]
    assert set(now[:, 1]) == {*range(3, 10), *range(103, 110)}  # Each env has had 9 anchors.
    assert (future.mask == (now[:, 1] % 100 < 9)).all() and not future.data.obs[~future.mask].any()
    goal = raw(future.data.obs)[future.mask]
    assert (goal[:, 1] == 100 * future.id.env[future.mask] + future.id.step[future.mask]).all()
    assert (goal[:, 0] == goal[:, 1] - 1).all() and (goal > now[future.mask]).all()


BUILT_IN = [
    (Steps(), {"example": 0}),
    (Transitions(3), {"example": Step(0.0, reward=0.0)}),
    (
        Transitions(2, hindsight=Hindsight(jnp.equal)),
        {"example": Step(GOALS, 0, 0.0, next_obs=GOALS)},
    ),
    (Windows(3, episodes="pad", before=2, fill="edge"), {"frames": Frames(2)}),
    (Windows(3, episodes="cross", before=1), {"return_to_go": 0.9}),
    (jaxreplay.Chunks({"obs": [-2, 0], "action": range(3)}, after=1), {}),
    (Episodes(4, start="balanced"), {"example": Step(0)}),
    (Tape(9), {"example": Step(0)}),
    (Uniform(), {"example": 0}),
    (Uniform(replace=False), {"example": 0}),
    (Priority(), {"example": 0}),
    (Weighted(lambda row: row.data % 3), {"example": 0}),
    (Recent(last=3), {"example": 0}),
    (Queue(Recent(4), stride=2), {"view": Transitions(2)}),
]


@pytest.mark.parametrize(("part", "options"), BUILT_IN, ids=[repr(part) for part, _ in BUILT_IN])
@pytest.mark.slow
def test_the_built_in_parts_conform(part, options):
    custom.check(part, **options)


def test_every_built_in_part_is_checked():
    classes = [x for x in vars(jaxreplay).values() if isinstance(x, type)]
    parts = {x for x in classes if issubclass(x, View | Sampler)}
    assert parts == {type(part) for part, _ in BUILT_IN}


class EvenAges(Sampler):
    """It draws any anchor, and leaves those of odd age to be masked."""

    scale: float = 1.0

    def mass(self, state, anchors, env, age):
        return self.scale * (age % 2 == 0)

    def total(self, state, anchors):
        return self.scale * ((anchors.count + 1) // 2).sum()

    def draw(self, state, anchors, key, size):
        return anchors.draw(key, (size,))


@pytest.mark.slow
def test_a_sampler_may_mask_some_of_its_draws():
    custom.check(EvenAges(), example=0)


def test_a_sampler_with_no_mass_cannot_sample():
    buffer = Buffer(2, sampler=EvenAges(0.0))
    state = buffer.add(buffer.init(0), 7)
    assert not buffer.can_sample(state) and buffer.can_sample(state, sampler=Uniform())
    replay = StatefulBuffer(buffer, state)
    assert not replay.can_sample() and replay.can_sample(sampler=Uniform())
    with pytest.raises(ValueError, match=r"EvenAges\(scale=0.0\) gives a mass of 0 to all 1"):
        replay.sample(4)
    assert replay.sample(0, sampler=Uniform()).data.shape == (0,)


def test_time_major_swaps_the_nested_rows_that_have_a_time_axis():
    def rows(reader, anchor):
        now = reader.at(anchor)
        return now.replace(data={"now": now, "history": reader.run(anchor, -1, 3)})

    buffer = Buffer(2, view=_view(rows))
    batch = buffer.read(buffer.extend(buffer.init(0), [10, 11]), StepId([0, 0], [0, 1]))
    data = batch.time_major().data
    assert data["now"].data.tolist() == [10, 11]
    assert data["history"].data.tolist() == [[0, 10], [10, 11], [11, 0]]
    assert data["history"].id.env.tolist() == [[-1, 0], [0, 0], [0, -1]]


class Next(View):
    """The following step beside the anchor."""

    after: int = 0
    keep_mask: bool = True
    lookahead: int | None = 1

    def rule(self):
        return Rule(after=self.after, lookahead=self.lookahead)

    def rows(self, reader, anchor):
        run = reader.run(anchor, 0, 2)
        return run if self.keep_mask else run.replace(mask=True)


class Skewed(Sampler):
    scale: int = 1

    def mass(self, state, anchors, env, age):
        return jnp.ones(env.shape)

    def total(self, state, anchors):
        return self.scale * anchors.count.sum()

    def draw(self, state, anchors, key, size):
        env, age = anchors.draw(key, (size,))
        return env, age // 2


class CountsWrites(Sampler):
    def init(self, anchors):
        return anchors.count

    def observe(self, state, anchors, change):
        return state + (change.entered > 0)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (Next(keep_mask=False), "uses steps where the reader's mask is false"),
        (Next(lookahead=0), "still change after its lookahead of 0"),
        (Skewed(), "draw and mass must agree"),
        (Skewed(2), "sum to 0.5"),
        (CountsWrites(), "another state after extend"),
    ],
    ids=repr,
)
@pytest.mark.slow
def test_the_check_names_the_mistake(part, message):
    with pytest.raises(AssertionError, match=message):
        custom.check(part, example=0.0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "options", "anchors"),
    [
        (Rule(before=1, after=1), {}, [3, 4, 7]),
        (Rule(before=1, after=1, within_episode=False), {}, [3, 4, 5, 6, 7]),
        (Rule(before=1), {"frames": Frames(2, pad=None)}, [4, 5, 8]),
        (Rule(min_timestep=2), {"frames": Frames(2, pad=None)}, [3, 4, 5, 8]),
        (Rule(first_only=True, after=2), {}, [6]),
        (Rule(after=1, stride=2, finished_only=True), {}, [2, 4]),
    ],
)
def test_a_rule_and_the_options_add_up(rule, options, anchors):
    @dataclasses.dataclass(frozen=True)  # It does no harm.
    class Ruled(View):
        def rule(self):
            return rule

        def rows(self, reader, anchor):
            return reader.at(anchor)

    buffer, t = Buffer(7, view=Ruled(), **options), np.arange(9)  # Steps 2 to 8 are held.

    @jax.jit
    def drawn():
        state = buffer.extend(buffer.init(Step(0, 0)), Step(t, t, terminated=t == 5))
        return buffer.sample(state, KEY, 256)

    batch = drawn()
    assert np.unique(batch.data.action).tolist() == anchors and batch.mask.all()


def _view(rows, rule=Rule()):  # noqa: B008
    return type("Mine", (View,), {"rule": lambda self: rule, "rows": staticmethod(rows)})()


def _sampler(**methods):
    return type("Mine", (Sampler,), methods)()


def _skewed(**methods):
    return type("Mine", (Skewed,), methods)()


def _use(**options):
    def use():
        buffer = Buffer(8, 2, **options)
        state = buffer.add(buffer.init(EXAMPLE), jax.tree.map(lambda _: np.zeros(2), EXAMPLE))
        buffer.sample(state, KEY, 4), buffer.read(state, StepId([0], [0]))

    jax.eval_shape(use)


@pytest.mark.core
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: _use(view=_view(lambda r, a: r.at(a).data)), r"Mine\(\).rows must return Rows"),
        (lambda: _use(view=_view(lambda r, a: r.at(a), None)), r"Mine\(\).rule must return a Rule"),
        (
            lambda: _use(
                view=_view(lambda r, a: r.run(a, 0, 3).replace(data={"x": r.at(a).data.obs}))
            ),
            r"rows.data\['x'\] starts with the shape \(4,\), expected \(4, 3\)",
        ),
        (
            lambda: _use(view=_view(lambda r, a: r.run(a, 0, 4).replace(mask=r.holds(a)))),
            "rows.mask",
        ),
        (
            lambda: _use(view=_view(lambda r, a: r.at(r.future(r.key(), a)))),
            "Mine.*read needs key=",
        ),
        (lambda: _use(view=_view(lambda r, a: r.at(a, ["observation"]))), "fields.*'obs'"),
        (lambda: _use(view=_view(lambda r, a: r.at(a.step + 1))), "id must be a StepId"),
        (lambda: _use(view=_view(lambda r, a: r.draw_episodes(r.key(), (4,)))), "lookahead="),
        (
            lambda: _use(view=Next(lookahead=None), sampler=Queue()),
            "Next.*Give its Rule a lookahead",
        ),
        (lambda: _use(view=Next(after=[1])), "after must be an int"),
        (lambda: _use(view=Next(keep_mask=[])), "keep_mask of Next.*hashable"),
        (
            lambda: _use(view=_view(None, Rule(first_only=True)), frames=Frames(2, pad=None)),
            "Mine.*pad=None",
        ),
        (lambda: Rule(first_only=True, before=1), "No step comes before"),
        (lambda: Rule(min_timestep=1, within_episode=False), "need within_episode"),
        (lambda: _sampler(draw=Skewed.draw), "Mine lacks mass and total"),
        (lambda: _sampler(observe=CountsWrites.observe), "Mine lacks init"),
        (
            lambda: _use(sampler=_sampler(init=lambda *_: 0, observe=CountsWrites.observe)),
            r"Mine\(\).init.*env axis",
        ),
        (
            lambda: _use(sampler=_sampler(init=CountsWrites.init, observe=lambda *x: x[1] / 2)),
            r"Mine\(\).observe.*int32.*float32",
        ),
        (
            lambda: _use(sampler=_skewed(total=lambda *x: x[2].count)),
            r"Mine\(\).total gave int32\[2\]",
        ),
        (lambda: _use(sampler=_skewed(mass=lambda *_: 1.0)), r"Mine\(\).mass gave float32\[\]"),
        (
            lambda: _use(sampler=_skewed(draw=lambda *_: jnp.zeros((2, 4)))),
            r"Mine\(\).draw gave float32",
        ),
    ],
)
def test_a_mistake_gets_an_error_that_names_it(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_view_may_read_inside_a_loop_and_hold_an_array():
    class Sum(View):
        weights: jax.Array

        def rule(self):
            return Rule(after=1)

        def rows(self, reader, anchor):
            terms = jax.lax.map(lambda i: reader.at(reader.shift(anchor, i)).data, jnp.arange(2))
            return reader.at(anchor).replace(data=self.weights @ terms)

    buffer = Buffer(2, view=Sum(jnp.array([1, 10])))
    assert buffer.sample(buffer.extend(buffer.init(0), [2, 3]), KEY, 1).data.tolist() == [32]


class Scaled(Steps):
    by: np.ndarray
    hindsight: bool = True  # A name that means something only to Transitions.

    def rows(self, reader, anchor):
        rows = reader.at(anchor)
        return rows.replace(data=rows.data.obs * self.by.sum())


@pytest.mark.slow
def test_a_view_with_an_array_serves_a_python_loop(tmp_path):
    twice, thrice = Scaled(np.array([1, 1])), Scaled(np.array([1, 2]))
    step = Step(5, reward=0.0, terminated=True)
    replay = StatefulBuffer(Buffer(2, view=twice, return_to_go=0.5), step, prefetch=1)
    replay.add(step)
    views = None, thrice, thrice, twice, None
    assert [int(replay.sample(1, view=view).data[0]) for view in views] == [10, 15, 15, 10, 10]
    replay.save(tmp_path)
    replay.load(tmp_path)
    assert pickle.loads(pickle.dumps(replay)).read(StepId([0], [0])).data.tolist() == [10]
