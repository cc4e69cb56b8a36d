"""Long runs, large stores and extreme values, where float32 and 32-bit counters could give way."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal

from jaxreplay import (
    Buffer,
    Normalize,
    Priority,
    Step,
    StepId,
    Tape,
    Transitions,
    Windows,
    load,
    save,
)
from tests.counters import with_fields
from tests.loops import AS_SHIPPED
from tests.model.comparing import assert_frequencies

KEY = np.uint32([0, 1])
LINEAR = Priority(alpha=1.0, beta=1.0, eps=0.0)


@pytest.mark.slow
@pytest.mark.parametrize("gamma", [0.99, 0.9999, 1.0])
def test_return_to_go_of_a_very_long_episode(gamma):
    buffer, reward = Buffer(100_000, return_to_go=gamma), np.random.default_rng(0).random(100_000)
    state = buffer.init(Step(0.0, reward=0.0))
    for part in reward.reshape(-1, 1000):
        state = buffer.extend(state, Step(part, reward=part))
    expected = signal.lfilter([1], [1, -gamma], reward[::-1])[::-1]
    assert_allclose(buffer.contents(buffer.end_episodes(state)).return_to_go, expected, rtol=1e-4)
    assert_allclose(buffer.episode_stats(state).running_return, reward.sum(), rtol=1e-6)


@pytest.mark.slow
def test_a_reward_that_is_not_finite_stays_in_its_episode():
    buffer = Buffer(4, view=Transitions(3, 0.5), return_to_go=0.5)
    steps = Step([0, 1, 2, 3], reward=[np.nan, 1, 2, np.inf], truncated=[1, 0, 1, 1])
    state = buffer.extend(
        buffer.init(Step(0, reward=0, next_obs=0)), steps._replace(next_obs=steps.obs)
    )
    batch = buffer.read(state, StepId([0] * 4, [0, 1, 2, 3]))
    assert_array_equal(batch.return_to_go, [np.nan, 2, 2, np.inf])
    assert_array_equal(batch.data.reward, [np.nan, 2, 2, np.inf])
    assert repr(buffer.stats(state).reward_histogram) == "{1.0: 1, 2.0: 1, inf: 1, nan: 1}"


def test_many_distinct_rewards_are_binned():
    buffer, reward = Buffer(101), np.arange(101.0)
    state = buffer.extend(buffer.init(Step(0.0, reward=0.0)), Step(reward, reward=reward))
    assert buffer.stats(state).reward_histogram == dict.fromkeys(range(1, 99, 2), 2) | {99: 3}


class TestNormalize:
    buffer = Buffer(4, 4, normalize=Normalize(min_std=1e-3))

    @functools.partial(jax.jit, static_argnums=0)
    def add_each(self, state, obs):
        return jax.lax.scan(lambda s, x: (self.buffer.add(s, Step(x)), None), state, obs)[0]

    def test_far_from_zero(self):
        obs = np.float32(1e6 + np.random.default_rng(0).normal(size=(25_000, 4)))
        empty = self.buffer.init(Step(0.0))
        for state in self.add_each(empty, obs), self.buffer.extend(empty, Step(obs)):
            mean, std = self.buffer.obs_stats(state)
            assert mean == np.float32(obs.mean(dtype=np.float64))
            assert_allclose(std, obs.std(dtype=np.float64, ddof=1), rtol=1e-5)

    def test_statistics_still_move_after_a_billion_steps(self):
        state = with_fields(self.buffer.init(Step(0.0)), 1e9, ".count.value", ".squares.value")
        state = with_fields(state, 5.0, ".mean.value")
        mean, std = self.buffer.obs_stats(self.add_each(state, np.full((25_000, 4), 7, np.float32)))
        share = 1e5 / (1e9 + 1e5)
        assert_allclose(mean - 5, 2 * share, rtol=5e-3)
        assert_allclose(std - 1, np.sqrt((1 - share) * (1 + 4 * share)) - 1, rtol=5e-3)


def test_an_endless_episode_outlives_its_timestep():
    buffer = Buffer(12, view=(Windows(3, stride=2), Windows(3, episodes="pad")))
    state = with_fields(buffer.init(0), 2**31 - 7, ".open_timestep")
    for part in np.arange(12).reshape(3, 4):
        state = buffer.extend(state, part)
    batch = jax.device_get(buffer.sample(state, KEY, 256))
    assert {tuple(x) for x in batch.data.tolist()} == {(t, t + 1, t + 2) for t in range(0, 10, 2)}
    assert (batch.timestep > 12).all()
    ids = StepId([0] * 10, list(range(10)))
    assert buffer.read(state, ids, view=buffer.view[1]).mask.all()
    assert buffer.shift(state, ids, 12).step.tolist() == [11] * 10
    assert buffer.shift(state, ids, -12).step.tolist() == [0] * 10


@pytest.mark.slow
def test_a_store_of_more_than_two_gibibytes_reads_its_last_row():
    rows, item = 2**11 + 1, np.arange(2**20).astype(np.uint8)
    buffer = Buffer(rows)
    state = with_fields(buffer.init(item), rows - 1, ".cursor.position")
    state = jax.jit(buffer.add, donate_argnums=0, compiler_options=AS_SHIPPED)(state, item)
    assert state.nbytes > 2**31
    assert_array_equal(buffer.sample(state, KEY, 1).data[0], item)


@pytest.mark.slow
def test_a_million_priority_updates_over_twelve_orders_of_magnitude():
    capacity, rounds, batch_size = 3000, 4000, 250
    buffer, rng = Buffer(2 * capacity, 2, priority=LINEAR), np.random.default_rng(0)
    # The values shrink as they do in training, so any error left by the early ones would dominate.
    exponent = np.linspace(5, -5, rounds)[:, None] + rng.uniform(-1, 1, (rounds, batch_size))
    values, keys = np.float32(10**exponent), rng.integers(2**32, size=(rounds, 2), dtype=np.uint32)
    masks = np.stack([np.arange(rounds) < 3500, rng.random(rounds) < 0.1], axis=1)
    masks[3500:] = False  # Env 0 wraps, and env 1 keeps empty slots.

    def turn(state, given):
        key, value, mask = given
        state = buffer.add(state, jnp.zeros(2), mask)
        batch = buffer.sample(state, key, batch_size)
        state = buffer.update_priorities(state, batch.anchor, value)
        return state, (batch.anchor, batch.probability)

    turns = jax.jit(functools.partial(jax.lax.scan, turn), compiler_options=AS_SHIPPED)
    state, drawn = turns(buffer.init(0.0), (keys, values, masks))
    (envs, steps), reported = jax.device_get(drawn)

    priority, largest, added = np.zeros((2, rounds)), 1.0, [0, 0]
    expected = np.zeros_like(reported)
    for i, anchor in enumerate(zip(envs, steps, strict=True)):
        for env in np.flatnonzero(masks[i]):
            priority[env, added[env]] = largest
            added[env] += 1
            priority[env, : max(added[env] - capacity, 0)] = 0
        expected[i] = priority[anchor] / priority.sum()
        priority[anchor] = 0
        np.maximum.at(priority, anchor, values[i])
        largest = max(largest, values[i].max())
    assert (envs >= 0).all() and (expected > 0).all()
    assert_allclose(reported, expected, rtol=1e-5)
    env, step = jax.device_get(buffer.sample(state, KEY, 2**17).anchor)
    assert_frequencies(env * rounds + step, priority.ravel() / priority.sum(), "at the end")


@pytest.mark.slow
@pytest.mark.parametrize("value", [0.0, 3e38])
def test_extreme_priorities_still_draw(value):
    buffer, ids = Buffer(4, priority=Priority(2.0, 1.0, 0.0)), StepId([0] * 3, [0, 1, 2])
    state = buffer.update_priorities(buffer.extend(buffer.init(0), [0, 1, 2]), ids, [value] * 3)
    batch = buffer.sample(state, KEY, 64)
    assert set(batch.data.tolist()) == {0, 1, 2} and (batch.weight == 1).all()
    assert_allclose(batch.probability, 1 / 3, rtol=1e-6)


@pytest.mark.parametrize("priority", [None, LINEAR])
@pytest.mark.slow
def test_draws_among_more_anchors_than_a_float32_can_tell_apart(priority):
    # With 23 random bits, a third of these could never be drawn; with 24, some twice as often.
    steps = 3 * 2**22
    buffer = Buffer(steps, priority=priority)
    state = jax.jit(lambda: buffer.extend(buffer.init(False), jnp.zeros(steps, bool)))()
    batch = jax.device_get(buffer.sample(state, KEY, 2**15))
    drawn = batch.anchor.step.astype(int)
    assert batch.mask.all()
    assert_allclose(batch.probability, 1 / steps, rtol=1e-6)
    for bins in drawn % 24, drawn * 24 // steps:
        assert_frequencies(bins, np.full(24, 1 / 24), priority)


@pytest.mark.slow
def test_the_only_window_among_a_million_steps_is_found():
    buffer, t = Buffer(10**6, view=Windows(3)), np.arange(10**6)
    ends = (t != 654_321) & (t != 654_322)
    state = buffer.extend(buffer.init(Step(0)), Step(t, terminated=ends))
    assert buffer.sample(state, KEY, 2).data.obs.tolist() == [[654_321, 654_322, 654_323]] * 2


@pytest.mark.slow
def test_a_long_tape_does_not_repeat_itself():
    buffer = Buffer(4, view=Tape(1024))
    state = buffer.extend(buffer.init(Step(0)), Step(np.arange(4), terminated=np.ones(4)))
    tapes = np.asarray(buffer.sample(state, KEY, 8).data.obs)
    for lag in (32, 64, 128):  # Episodes are drawn in rounds of about this many.
        assert_frequencies((tapes[:, lag:] - tapes[:, :-lag]).ravel() % 4, np.full(4, 0.25), lag)


@pytest.mark.slow
def test_the_episodes_of_a_tape_are_independent():
    buffer = Buffer(12, 2, view=Tape(7))
    # Four episodes of 1, 2, 3 and 1 steps, each with its number as `obs`.
    obs = np.array([[0, 3], [1, 9], [1, 9], [2, 9], [2, 9], [2, 9]])
    ends = np.array([[1, 1], [0, 0], [1, 0], [0, 0], [0, 0], [1, 0]])
    state = buffer.extend(buffer.init(Step(0)), Step(obs, terminated=ends))
    batch = jax.device_get(buffer.sample(state, KEY, 2**14))
    order = np.argsort(~batch.first, axis=1, kind="stable")[:, :3]
    episodes = np.take_along_axis(batch.data.obs, order, axis=1)
    assert_frequencies(episodes @ [16, 4, 1], np.full(64, 1 / 64), "within a tape")
    neighbours = episodes[::2, 1] * 16 + episodes[1::2, :2] @ [4, 1]
    assert_frequencies(neighbours, np.full(64, 1 / 64), "between tapes")


@pytest.mark.slow
@pytest.mark.parametrize("bad", [np.nan, -np.inf, 1e30])
def test_an_observation_that_is_not_finite_spoils_only_itself(bad, tmp_path):
    buffer, t = Buffer(8, normalize=Normalize(max_std=np.inf)), np.arange(100, dtype=np.float32)
    obs = {"x": np.where(t == 3, bad, t), "y": t}
    state = buffer.extend(buffer.init(Step({"x": 0.0, "y": 0.0})), Step(obs))
    save(tmp_path, buffer, state)
    for kept in state, load(tmp_path, buffer):
        (mean, std), others = buffer.obs_stats(kept), t[t != 3]
        assert_allclose(
            [mean["x"], std["x"], mean["y"]], [others.mean(), others.std(ddof=1), 49.5], 1e-6
        )
        assert np.isfinite(buffer.sample(kept, KEY, 8).data.obs["x"]).all()
        assert buffer.stats(kept).ignored_observations == 1
    assert buffer.stats(buffer.clear(state)).ignored_observations == 0


def test_statistics_stay_finite_where_their_sums_overflow():
    buffer = Buffer(8, normalize=Normalize(max_std=np.inf))
    state = buffer.init(Step(0.0))
    for _ in range(2):
        state = buffer.extend(state, Step(np.float32([4e18, -4e18] * 50)))
    assert np.isfinite(buffer.obs_stats(state)).all()


@pytest.mark.slow
def test_saved_statistics_that_took_in_a_nan_start_again_from_the_steps_held(tmp_path):
    buffer = Buffer(3, normalize=Normalize())
    state = buffer.extend(buffer.init(Step(0.0)), Step([9.0, 1.0, 3.0, 5.0]))
    save(tmp_path, buffer, with_fields(state, np.nan, ".mean.value"))
    assert_allclose(buffer.obs_stats(load(tmp_path, buffer)), [3, 2])
