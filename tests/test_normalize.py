"""`Normalize` at its defaults, and where it meets `Hindsight`."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxreplay import (
    Buffer,
    Frames,
    Hindsight,
    Normalize,
    Offload,
    StatefulBuffer,
    Step,
    StepId,
    Steps,
    Transitions,
    datasets,
    mix,
)

KEY = jax.random.key(0)
GOALS = {"achieved_goal": 0.0, "desired_goal": 0.0, "other": 0.0}
EXAMPLE = Step(GOALS, reward=0.0, next_obs=GOALS)
FINAL = Transitions(hindsight=Hindsight(jnp.equal, strategy="final", fraction=1.0))


def test_leaves_of_any_scale_get_a_deviation_of_one():
    buffer, unit = Buffer(3, normalize=Normalize()), np.float32([-1, 0, 1])
    state = buffer.extend(buffer.init(Step((0.0, 0.0))), Step((0.001 * unit, 500 * unit)))
    assert_allclose(buffer.read(state, buffer.contents(state).id).data.obs, [unit, unit], atol=1e-6)


def test_a_narrow_float_stays_finite():
    buffer = Buffer(3, normalize=Normalize())
    state = buffer.add(buffer.init(Step(np.float16(0))), Step(np.float16(0)))
    assert buffer.normalize_obs(state, np.float16([-50, np.inf])).tolist() == [-65504, np.inf]


def _walk(buffer):
    """The achieved goals are 0 to 4, and the desired goal is always 10."""

    def at(x):
        return {"achieved_goal": x, "desired_goal": np.full(5, 10.0), "other": x}

    t = np.arange(5.0)
    return buffer.extend(buffer.init(EXAMPLE), Step(at(t), reward=0 * t, next_obs=at(t + 1)))


def test_both_goals_are_scaled_as_the_achieved_one():
    buffer = Buffer(5, view=FINAL, normalize=Normalize())
    state, std = _walk(buffer), np.arange(5).std(ddof=1)
    last = buffer.read(state, StepId([0], [4]), key=KEY).data.next_obs
    assert last["desired_goal"] == last["achieved_goal"] == pytest.approx(3 / std)
    acting = buffer.normalize_obs(state, {"achieved_goal": 2.0, "desired_goal": 10.0, "other": 2.0})
    assert acting["desired_goal"] == pytest.approx(8 / std)


def test_the_fraction_may_be_traced():
    buffer = Buffer(5, view=FINAL)

    def relabelled(fraction):
        view = Transitions(hindsight=Hindsight(jnp.equal, strategy="final", fraction=fraction))
        return (
            buffer.sample(_walk(buffer), KEY, 1024, view=view).data.obs["desired_goal"] == 5
        ).mean()

    assert_allclose(jax.jit(jax.vmap(relabelled))(np.float32([0, 0.5, 1])), [0, 0.5, 1], atol=0.08)


class Wrapped(Steps):
    def rows(self, reader, anchor):
        return FINAL.rows(reader, anchor)


_OTHER = Transitions(hindsight=Hindsight(jnp.equal, achieved="other"))


@pytest.mark.parametrize(
    ("declared", "view", "skip", "message"),
    [
        (Transitions(), FINAL, (), "Add it to the buffer's views"),
        (Wrapped(), None, (), "Add it to the buffer's views"),
        (FINAL, None, "desired_goal", "Skip both or neither"),
        ((FINAL, _OTHER), None, (), "several achieved goals"),
    ],
)
def test_goals_with_no_one_scale_are_refused(declared, view, skip, message):
    buffer = Buffer(5, view=declared, normalize=Normalize(skip=skip))
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: buffer.sample(_walk(buffer), KEY, 1, view=view))


def test_goals_that_are_skipped_need_no_one_scale():
    normalize = Normalize(skip=("achieved_goal", "desired_goal"))
    buffer = Buffer(5, view=Transitions(), normalize=normalize)
    data = buffer.sample(_walk(buffer), KEY, 1, view=FINAL).data
    assert data.obs["desired_goal"] == 5


@pytest.mark.slow
def test_buffers_with_equal_stats_read_a_raw_value_alike():
    meter = Buffer(3, normalize=Normalize())
    stats = meter.obs_stats(meter.extend(meter.init(Step(0.0)), Step([-1.0, 1.0, 3.0])))
    online, offline = (Buffer(1, normalize=Normalize(stats=x)) for x in (stats, (1.0, 2.0)))
    assert len({online, offline, pickle.loads(pickle.dumps(online))}) == 1
    assert online != Buffer(1, normalize=Normalize(stats=(1.0, 3.0)))
    states = [online.extend(online.init(Step(0.0)), Step([x, 2.0])) for x in (-50.0, 50.0)]
    batch, _ = mix(online.sample(states[0], KEY, 2), offline.sample(states[1], KEY, 2))
    assert batch.data.obs.tolist() == [0.5] * 4
    merged, state = datasets.merge((online, states[0]), (offline, states[1]))
    assert merged.normalize_obs(state, 5.0) == 2


def test_stats_may_be_traced_and_are_copied():
    def normalized(mean, std):
        buffer = Buffer(1, normalize=Normalize(stats=(mean, std)))
        return buffer.normalize_obs(buffer.init(Step(0.0)), 7.0)

    assert jax.vmap(normalized)(jnp.array([1.0, 3.0]), jnp.array([2.0, 4.0])).tolist() == [3, 1]
    option = Normalize(stats=(mean := np.zeros(2), [1.0, 2.0]))
    mean += 1
    buffer = Buffer(1, normalize=option)
    assert buffer.normalize_obs(buffer.init(Step(np.zeros(2))), np.ones(2)).tolist() == [1, 0.5]


def test_stats_may_be_like_the_stacks_of_the_env_beside_an_offloaded_leaf():
    stats = {"x": [1.0, 2.0], "pixels": None}, {"x": [1.0, 4.0]}
    buffer = Buffer(2, frames=Frames(2, stacked_input=True), normalize=Normalize(stats=stats))
    step = Step({"x": np.float32([3, 10]), "pixels": np.ones((2, 3), np.uint8)})
    replay = StatefulBuffer(buffer, step, offload=Offload("obs/pixels"))
    replay.add(step)
    assert replay.sample(1).data.obs["x"].tolist() == [[2, 2]]


@pytest.mark.parametrize(
    ("stats", "message"),
    [
        (np.zeros(2), r"stats must be a pair \(mean, std\)"),
        (({"x": [0, 0]}, {"y": [1, 1]}), r"stats\[1\]\['x'\] is no array.*skip"),
        (
            ({"x": 0}, {"x": [1, 1]}),
            r"stats\[0\]\['x'\] has shape \(\), but obs\['x'\] is float32\[2\]",
        ),
        (({"x": [0, np.nan]}, {"x": [1, 1]}), r"stats\[0\]\['x'\].*finite"),
        (({"x": [0, 0]}, {"x": [1, -1]}), r"stats\[1\]\['x'\].*at least 0"),
    ],
)
def test_stats_that_do_not_fit_are_named(stats, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Buffer(2, normalize=Normalize(stats=stats)).init(Step({"x": np.zeros(2)}))
