"""Small cases worked by hand. Each is a kind of fault that replay buffers are known for.

Unless a test says otherwise there is one env, `obs` is `t`, `next_obs` is `t + 1` and gamma is 0.5.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxreplay import (
    Buffer,
    Episodes,
    Frames,
    Hindsight,
    Normalize,
    Priority,
    Step,
    StepId,
    Tape,
    Transitions,
    Windows,
)
from tests.model.comparing import assert_frequencies
from tests.model.trees import row

ONE_STEP, THREE_STEPS = Transitions(1, 0.5), Transitions(3, 0.5)
LINEAR = Priority(alpha=1.0, beta=1.0, eps=0.0)


def stream(finished=(), still_open=0, *, start=0, end="terminated", **fields):
    """Episodes of the `finished` lengths, then some open steps."""
    t = np.arange(start, start + sum(finished) + still_open, dtype=np.float32)
    no = np.zeros(len(t), bool)
    steps = Step(obs=t, reward=t, terminated=no, truncated=no, next_obs=t + 1)
    fields = {name: np.float32(x) if isinstance(x, list) else x for name, x in fields.items()}
    return steps.replace(**{end: np.isin(t - start + 1, np.cumsum(finished))} | fields)


def filled(buffer, steps):
    return buffer.extend(buffer.init(row(steps, 0)), steps)


def ids(*steps):
    return StepId(np.zeros(len(steps), np.int32), np.uint32(steps))


def draw(buffer, state, batch_size=4096):
    return jax.device_get(buffer.sample(state, jax.random.key(0), batch_size))


def held(buffer, state):
    contents = jax.device_get(buffer.contents(state))
    return contents.data.obs[contents.mask].tolist()


def assert_drawn(values, expected):
    """Asserts that `values` follow `expected`: a dict of chances, or equally likely values."""
    if not isinstance(expected, dict):
        expected = dict.fromkeys(expected, 1 / len(expected))
    values = [tuple(x) if isinstance(x, list) else x for x in np.asarray(values).tolist()]
    assert set(values) == set(expected)
    found = np.array([list(expected).index(x) for x in values])
    assert_frequencies(found, np.array(list(expected.values())), expected)


def pairs(batch):
    return np.stack([batch.data.obs, batch.data.next_obs], axis=1)


class TestStoreAndTransitions:
    def test_capacity_is_rounded_up_for_each_env(self):
        buffer, sizes = Buffer(5, 2), []
        state = buffer.init(Step(0.0))
        for t in range(4):
            state = buffer.add(state, Step([t, 10 + t]))
            sizes.append(int(buffer.size(state)))
        assert sizes == [2, 4, 6, 6]
        assert held(buffer, state) == [1, 11, 2, 12, 3, 13]

    def test_extend_across_the_seam_and_above_capacity(self):
        buffer = Buffer(5)
        state = buffer.extend(filled(buffer, stream([], 3)), stream([], 3, start=3))
        assert held(buffer, state) == [1, 2, 3, 4, 5]
        assert held(buffer, filled(buffer, stream([], 7))) == [2, 3, 4, 5, 6]

    def test_a_masked_env_keeps_even_its_last_slot(self):
        buffer = Buffer(5, 2)
        state = buffer.extend(buffer.init(Step(0.0)), Step([[0, 10], [1, 11], [2, 12]]))
        state = buffer.add(state, Step([3, 13]), mask=[True, False])
        assert held(buffer, state) == [1, 10, 2, 11, 3, 12]

    def test_unequally_filled_envs_are_drawn_by_step(self):
        buffer, obs = Buffer(20, 2), np.arange(18).reshape(9, 2)
        state = buffer.extend(buffer.init(0), obs, mask=(obs == 0) | (obs % 2 == 1))
        assert_drawn(draw(buffer, state).data, [0, *range(1, 18, 2)])

    @pytest.mark.core
    def test_derived_next_obs_never_joins_newest_to_oldest(self):
        buffer = Buffer(4, view=ONE_STEP)
        batch = draw(buffer, filled(buffer, stream([], 6, next_obs=None)))
        assert_drawn(pairs(batch), [(2, 3), (3, 4), (4, 5)])

    def test_without_next_obs_a_last_step_is_usable_only_if_it_terminated(self):
        buffer = Buffer(4, view=ONE_STEP)
        batch = draw(buffer, filled(buffer, stream([3], 1, end="truncated", next_obs=None)))
        assert_drawn(pairs(batch), [(0, 1), (1, 2)])
        batch = draw(buffer, filled(buffer, stream([3], 1, next_obs=None)))
        assert_drawn(pairs(batch), [(0, 1), (1, 2), (2, 2)])
        assert_array_equal(batch.data.discount, np.where(batch.data.obs == 2, 0, 0.5))

    @pytest.mark.parametrize(
        ("end", "discounts"), [("truncated", [0.125, 0.25, 0.5]), ("terminated", [0, 0, 0])]
    )
    def test_n_step_sums_stop_at_the_episode_end(self, end, discounts):
        buffer = Buffer(4, view=THREE_STEPS)
        state = filled(buffer, stream([3], end=end, reward=[1, 2, 4]))
        data = buffer.read(state, ids(0, 1, 2)).data
        assert data.reward.tolist() == [3, 4, 4]
        assert data.discount.tolist() == discounts
        assert data.next_obs.tolist() == [3, 3, 3]

    def test_n_step_sums_stop_at_the_newest_step(self):
        buffer = Buffer(4, view=THREE_STEPS)
        data = buffer.read(filled(buffer, stream([], 6)), ids(2, 4, 5)).data
        assert data.reward.tolist() == [4.5, 6.5, 5]
        assert data.discount.tolist() == [0.125, 0.25, 0.5]

    def test_nothing_crosses_a_cut(self):
        buffer = Buffer(10, view=THREE_STEPS)
        state = buffer.end_episodes(filled(buffer, stream([], 3)))
        batch = buffer.read(buffer.extend(state, stream([], 7, start=3)), ids(*range(10)))
        assert batch.timestep.tolist() == [*range(3), *range(7)]
        assert batch.data.next_obs.tolist() == [3, 3, 3, 6, 7, 8, 9, 10, 10, 10]
        assert batch.data.truncated.tolist() == [True] * 3 + [False] * 7

    def test_awkward_values_come_back(self):
        item = (np.uint8(255), np.int32(16777217), np.True_, jnp.bfloat16(1.01), np.float32("nan"))
        buffer = Buffer(1)
        got = draw(buffer, buffer.add(buffer.init(item), item), 1).data
        for x, y in zip(got, item, strict=True):
            assert (x.dtype, x.tobytes()) == (y.dtype, np.asarray(y).tobytes())

    @pytest.mark.parametrize(
        ("item", "leaf"),
        [
            ({"x": np.zeros(1), "n": 0}, "x"),
            ({"x": np.zeros(3), "n": 0.5}, "n"),
            ({"x": np.zeros(3)}, "n"),
            ({"x": np.zeros(3), "n": 0, "more": 0}, "more"),
        ],
    )
    def test_a_wrong_leaf_is_named(self, item, leaf):
        buffer = Buffer(1)
        with pytest.raises((TypeError, ValueError), match=rf"\['{leaf}'\]"):
            buffer.add(buffer.init({"x": np.zeros(3), "n": 0}), item)

    @pytest.mark.core
    def test_an_example_that_repeats_an_array_survives_donation(self):
        obs, buffer = jnp.ones(3), Buffer(2)
        step = Step(obs=obs, next_obs=obs)
        state = jax.jit(buffer.add, donate_argnums=0)(buffer.init(step), step)
        assert held(buffer, state) == [[1, 1, 1]]
        assert obs.tolist() == [1, 1, 1]

    @pytest.mark.slow
    @pytest.mark.parametrize("priority", [None, LINEAR])
    def test_an_empty_or_cleared_buffer_gives_a_masked_batch(self, priority):
        buffer, steps = Buffer(4, view=THREE_STEPS, priority=priority), stream([3])
        steps = steps.replace(obs=np.full(3, np.nan, np.float32))
        for state in buffer.init(row(steps, 0)), buffer.clear(filled(buffer, steps)):
            batch = draw(buffer, state)
            assert not batch.mask.any() and not batch.weight.any()
            assert all(np.isfinite(x).all() for x in jax.tree.leaves(batch))


class TestSequencesAndReturns:
    @pytest.mark.core
    def test_windows_cross_the_seam_but_not_the_write_position(self):
        buffer = Buffer(8, view=Windows(3))
        batch = draw(buffer, filled(buffer, stream([], 11)))
        assert_drawn(batch.data.obs, [(t, t + 1, t + 2) for t in range(3, 9)])

    @pytest.mark.parametrize(("include_last", "stop"), [(True, 6), (False, 5)])
    def test_windows_stay_inside_episodes(self, include_last, stop):
        buffer = Buffer(21, view=Windows(3, include_last=include_last))
        batch = draw(buffer, filled(buffer, stream([8, 1], 12)))
        assert_drawn(batch.anchor.step, [*range(stop), *range(9, 19)])

    def test_the_stump_of_an_episode_has_no_window(self):
        buffer = Buffer(10, view=Windows(4))
        assert_drawn(draw(buffer, filled(buffer, stream([9, 9]))).anchor.step, range(9, 15))

    def test_padded_windows(self):
        buffer = Buffer(8, view=Windows(4, episodes="pad"))
        batch = buffer.read(filled(buffer, stream([6, 2])), ids(6))
        assert batch.mask.tolist() == [[True, True, False, False]]
        assert batch.data.obs.tolist() == [[6, 7, 0, 0]]

    @pytest.mark.slow
    @pytest.mark.parametrize("priority", [None, LINEAR])
    def test_strides_follow_the_stream(self, priority):
        buffer = Buffer(16, view=Windows(4, episodes="cross", stride=4), priority=priority)
        assert_drawn(draw(buffer, filled(buffer, stream([], 17))).anchor.step, [4, 8, 12])

    @pytest.mark.slow
    def test_every_episode_opens_a_tape(self):
        buffer = Buffer(8, view=Tape(4))
        batch = draw(buffer, filled(buffer, stream([2, 3, 1, 2])))
        assert_drawn(batch.data.obs[:, 0], [0, 2, 5, 6])

    @pytest.mark.slow
    def test_tapes_hold_only_whole_episodes(self):
        buffer = Buffer(5, view=Tape(4))
        assert_drawn(draw(buffer, filled(buffer, stream([3, 3]))).data.obs, [(3, 4, 5, 3)])
        assert not buffer.can_sample(filled(buffer, stream([6])))

    @pytest.mark.slow
    def test_episodes_marked_by_first_alone(self):
        buffer = Buffer(8, view=Episodes(3))
        state = filled(buffer, stream([2, 2, 2]))
        steps = stream([], 5, start=6, first=[1, 0, 0, 1, 0])
        batch = draw(buffer, buffer.end_episodes(buffer.extend(state, steps)))
        assert_drawn(np.where(batch.mask, batch.data.obs, -1), [(4, 5, -1), (6, 7, 8), (9, 10, -1)])

    def test_balanced_slices(self):
        buffer = Buffer(10, view=Episodes(4, start="balanced"))
        batch = draw(buffer, filled(buffer, stream([10])))
        assert_drawn(batch.timestep[:, 0], dict.fromkeys(range(6), 1 / 11) | {6: 5 / 11})

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("capacity", "finished", "expected"),
        [(5, [3, 3], [1.5, 1, 1.75, 1.5, 1]), (4, [6], [1.875, 1.75, 1.5, 1])],
    )
    def test_return_to_go_across_the_seam(self, capacity, finished, expected):
        buffer = Buffer(capacity, return_to_go=0.5)
        state = filled(buffer, stream(finished, reward=[1] * 6))
        assert buffer.contents(state).return_to_go.tolist() == expected

    @pytest.mark.core
    def test_return_to_go_waits_for_the_episode_end(self):
        buffer, steps = Buffer(8, return_to_go=0.5), stream([3, 3], reward=[1, 2, 4, 8, 8, 4])

        def returns(state):
            batch = draw(buffer, state)
            return np.stack([batch.data.obs, batch.return_to_go], axis=1)

        state = filled(buffer, row(steps, slice(5)))
        assert_drawn(returns(state), list(enumerate([3, 4, 4])))
        state = buffer.add(state, row(steps, 5))
        assert_drawn(returns(state), list(enumerate([3, 4, 4, 13, 10, 4])))

    def test_shift_stops_at_episode_and_ring_ends(self):
        buffer = Buffer(8)
        state = filled(buffer, stream([4], 6, truncated=np.arange(10) == 6))
        assert buffer.shift(state, ids(*range(2, 10)), -1).step.tolist() == [2, 2, 4, 4, 5, 7, 7, 8]
        assert buffer.shift(state, ids(*range(2, 10)), 1).step.tolist() == [3, 3, 5, 6, 6, 8, 9, 9]

    def test_observation_statistics(self):
        buffer = Buffer(2, normalize=Normalize(max_std=np.inf))
        mean, std = buffer.obs_stats(filled(buffer, Step(np.float32([999, 2, 3]))))
        assert_allclose([mean, std**2], [334.66667, 331004.33], rtol=1e-6)
        assert_allclose(
            buffer.obs_stats(filled(buffer, Step(np.float32([10, 10, 10])))), [10, 1e-4]
        )


class TestPriorities:
    buffer = Buffer(4, priority=LINEAR)

    def updated(self, steps, *updates):
        """A state with that many steps, after each `(step, value)` update in turn."""
        state = self.buffer.init(0)
        for t in range(steps):
            state = self.buffer.add(state, t)
        for step, value in updates:
            state = self.buffer.update_priorities(state, ids(step), np.float32([value]))
        return state

    def assert_chances(self, state, shares):
        chances = {t: share / sum(shares.values()) for t, share in shares.items()}
        batch = draw(self.buffer, state)
        assert_drawn(batch.data, chances)
        assert_allclose(batch.probability, [chances[t] for t in batch.data], rtol=1e-6)

    @pytest.mark.core
    def test_a_huge_priority_leaves_no_trace(self):
        self.assert_chances(self.updated(3, (1, 1e8), (1, 1)), {0: 1, 1: 1, 2: 1})

    def test_a_new_anchor_gets_the_largest_priority(self):
        state = self.buffer.add(self.updated(2, (0, 2.5), (1, 0.5)), 2)
        self.assert_chances(state, {0: 2.5, 1: 0.5, 2: 2.5})

    def test_a_stale_update_misses_the_step_in_its_slot(self):
        self.assert_chances(self.updated(5, (0, 100)), {1: 1, 2: 1, 3: 1, 4: 1})

    def test_weights(self):
        buffer = Buffer(4, priority=Priority(alpha=0.5, beta=1.0, eps=0.0))
        state = buffer.update_priorities(self.updated(4), ids(0, 1, 2, 3), [1, 4, 9, 16])
        batch = draw(buffer, state)
        assert_drawn(batch.data, {0: 0.1, 1: 0.2, 2: 0.3, 3: 0.4})
        assert_allclose(batch.probability, (batch.data + 1) / 10, rtol=1e-6)
        assert_allclose(batch.weight, 1 / (batch.data + 1), rtol=1e-6)

    def test_values_that_are_not_finite_are_ignored(self):
        state = self.updated(3, (0, np.nan), (1, np.inf), (2, -3))
        self.assert_chances(state, {0: 1, 1: 1, 2: 3})
        assert self.buffer.stats(state).ignored_priorities == 2

    @pytest.mark.slow
    def test_a_priority_makes_no_anchor(self):
        buffer = Buffer(10, view=Windows(3), priority=LINEAR)
        state = buffer.update_priorities(filled(buffer, stream([2, 1, 3, 3], 1)), ids(5), [1e6])
        assert_drawn(draw(buffer, state).anchor.step, [3, 6])


class TestFrames:
    @pytest.mark.slow
    @pytest.mark.parametrize(("pad", "stack"), [("repeat", [2, 2]), ("zero", [0, 2])])
    def test_a_stack_never_reaches_into_the_episode_before(self, pad, stack):
        buffer = Buffer(8, frames=Frames(2, pad=pad))
        state = filled(buffer, stream([1], 2, start=1, end="truncated"))
        assert buffer.read(state, ids(1, 2)).data.obs.tolist() == [stack, [2, 3]]

    def test_overwritten_history_is_not_padded(self):
        buffer = Buffer(4, frames=Frames(3))
        batch = draw(buffer, filled(buffer, stream([], 6, start=1, next_obs=None)))
        assert_drawn(batch.data.obs, [(3, 4, 5), (4, 5, 6)])

    def test_a_time_limit_keeps_its_final_observation(self):
        buffer = Buffer(8, view=ONE_STEP, frames=Frames())
        steps = stream([3], 1, end="truncated", obs=[0, 1, 2, 100], next_obs=[1, 2, 3, 101])
        batch = draw(buffer, filled(buffer, steps))
        assert_drawn(pairs(batch), [(0, 1), (1, 2), (2, 3), (100, 101)])
        assert (batch.data.discount == 0.5).all()


class TestHindsight:
    def make(self, strategy, steps):
        hindsight = Hindsight(jnp.equal, strategy=strategy, fraction=1.0)
        buffer = Buffer(15, view=Transitions(1, 0.5, hindsight=hindsight))
        obs, next_obs = (
            {"achieved_goal": x, "desired_goal": np.full_like(x, -1)}
            for x in (steps.obs, steps.next_obs)
        )
        return buffer, filled(buffer, steps.replace(obs=obs, next_obs=next_obs))

    @pytest.mark.slow
    def test_future_goals_across_the_seam(self):
        buffer, state = self.make("future", stream([10, 10]))
        data = buffer.read(state, ids(*[13] * 4096), key=jax.random.key(0)).data
        assert_drawn(data.obs["desired_goal"], range(14, 21))
        assert_array_equal(data.reward, data.next_obs["desired_goal"] == 14)
        data = draw(buffer, state, 1).data
        assert data.obs["desired_goal"] > data.obs["achieved_goal"]

    @pytest.mark.slow
    @pytest.mark.parametrize("strategy", ["future", "final", "episode", "geometric"])
    def test_a_one_step_episode_is_its_own_goal(self, strategy):
        data = draw(*self.make(strategy, stream([1]))).data
        assert (data.obs["desired_goal"] == 1).all() and (data.next_obs["desired_goal"] == 1).all()


def test_contents_reads_only_the_fields_asked_for():
    buffer, item = Buffer(2), {"x": 1, "y": {"z": 2.0}}
    step = Step(obs=item, reward=3.0)
    state = buffer.add(buffer.init(step), step)
    data = buffer.contents(state, fields=["reward", "truncated"]).data
    assert jax.tree.map(lambda x: x.tolist(), data) == Step(None, reward=[3, 0], truncated=[0, 0])
    plain = buffer.contents(buffer.add(buffer.init(item), item), fields="y").data
    assert plain["x"] is None and plain["y"]["z"].tolist() == [2, 0]
    with pytest.raises(ValueError, match="'action', which names no leaf.*'obs/y/z', 'reward'"):
        buffer.contents(state, fields=["action"])
    with pytest.raises(ValueError, match="no fields"):
        buffer.contents(buffer.init(0), fields=["reward"])


def test_a_states_example_is_fit_for_init():
    stack = np.zeros((2, 3), np.uint8)
    buffer = Buffer(4, 2, frames=Frames(2, stacked_input=True))
    state = buffer.init(Step(stack, jax.random.key(0), 0, first=False, next_obs=stack))
    assert state.example.obs == jax.ShapeDtypeStruct((2, 3), np.uint8)
    assert state.example.terminated is None and state.example.first.dtype == bool
    assert type(buffer.init(state.example)) is type(state)
