"""What the model's histories do not reach: loads into other buffers, traced values, large sizes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay
from jaxreplay import (
    Buffer,
    Hindsight,
    Priority,
    Queue,
    Recent,
    Step,
    StepId,
    Transitions,
    Uniform,
    Windows,
)

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def saved_queue(tmp_path_factory):
    """Steps 0 to 7 of two envs. Of 0, 2, 4 and 6, env 0 has given two and env 1 one."""
    buffer, folder = Buffer(16, 2, sampler=Queue(stride=2)), tmp_path_factory.mktemp("queue")
    state = buffer.extend(buffer.init(0), np.arange(8)[:, None] + [0, 100])
    jaxreplay.save(folder, buffer, buffer.take(state, KEY, 3)[0])
    return buffer, folder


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
