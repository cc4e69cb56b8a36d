"""Runs the blocks of docs/recipes-choosing.md, with stand-ins for the networks."""

import functools
import operator

import jax
import numpy as np
import pytest

from jaxreplay import (
    Buffer,
    Episodes,
    Step,
    StepId,
    assert_in_place,
    testing,
)
from tests.pages import recipe

key = jax.random.key(0)
time = np.arange(35)[:, None] + [0, 0]  # [T, E]
length = np.array([10, 12])
obs, timestep = time + np.array([0, 100]), time % length
ends, _ = testing.rollout(
    [[(10, "terminated")] * 3 + [(5, "open")], [(12, "truncated")] * 2 + [(11, "open")]]
)
terminated, truncated = ends.terminated, ends.truncated
rollout = Step(obs, obs % 7, obs % 3 / 2, terminated, truncated, next_obs=obs + 1)
stored = time >= 7  # Each env keeps 28 of its 35 steps.


def filled(buffer, steps=rollout, mask=None):
    return buffer.extend(buffer.init(jax.tree.map(lambda x: x[0, 0], steps)), steps, mask)


def assert_chances(buffer, state, mass):
    mass = mass * stored
    assert np.allclose(buffer.contents(state).probability, mass[7:] / mass.sum())


pytestmark = pytest.mark.slow
block = functools.partial(recipe, "recipes-choosing.md")


def test_cloning_successful_episodes_only():
    r = block("Cloning successful episodes only")
    state = filled(r.buffer, rollout.replace(reward=1.0 * np.isin(obs, [9, 29, 123])))
    drawn = r.buffer.sample(state, key, 1024, fields=["obs", "action"]).data.obs
    assert set(drawn.tolist()) == {*range(7, 10), *range(20, 30), *range(112, 124)}


def test_advantage_weighted_draws():
    r = block("Advantage-weighted draws")
    returns = np.zeros((36, 2))
    for t in reversed(range(35)):
        returns[t] = rollout.reward[t] + 0.5 * ~(terminated | truncated)[t] * returns[t + 1]
    value = obs % 4 - 1.0
    state = filled(r.buffer, rollout.replace(extras={"value": value}))
    finished = time < [30, 24]
    assert_chances(r.buffer, state, np.minimum(np.exp(2 * (returns[:-1] - value)), 20) * finished)


def test_priorities_that_the_actors_computed():
    r = block("Priorities that the actors computed")
    error = obs % 5 - 2.5
    assert_chances(
        r.buffer, filled(r.buffer, rollout.replace(extras={"error": error})), abs(error) ** 0.6
    )


def test_dropping_stale_data():
    r = block("Dropping stale data")
    state = filled(r.buffer, rollout.replace(extras={"version": time // 5}), mask=time < [35, 18])
    for version, kept in ((5, [*range(15, 35), 115, 116, 117]), (6, range(20, 35))):
        assert set(
            r.buffer.sample(r.drop_stale(state, version), key, 512).data.obs.tolist()
        ) == set(kept)
    state = filled(r.buffer, rollout.replace(extras={"version": np.where(time == 20, 1, 5)}))
    batch = r.buffer.sample(r.drop_stale(state, 6), key, 512)
    assert set(batch.data.obs[r.loss_weight(batch, 6) == 0].tolist()) == {20, 120}


def test_the_last_k_model_rollouts():
    r = block("The last k model rollouts")
    state = r.buffer.init(jax.tree.map(lambda x: x[0, 0], rollout).replace(extras=0))
    for round in range(4):
        steps = jax.tree.map(operator.itemgetter(slice(3 * round, 3 * round + 3)), rollout)
        alive = np.cumsum(steps.terminated, 0) == steps.terminated
        state = r.add_rollouts(state, steps, alive, round)
    data = jax.device_get(r.buffer.sample(state, key, 512).data)
    assert set(data.obs) == {6, 7, 8, 9, *range(106, 112)}
    assert ((data.discount == 0) == (data.obs == 9)).all()


def test_legal_moves_at_the_bootstrap_state():
    r = block("Legal moves at the bootstrap state")

    def observed(x):
        legal = (x[..., None] % 4 == np.arange(4)) & (x[..., None] != 20)
        return {"board": x / 1, "legal": legal}

    state = filled(r.buffer, rollout.replace(obs=observed(obs), next_obs=observed(obs + 1)))
    batch = jax.device_get(r.buffer.sample(state, key, 512))
    data, reached = batch.data, 100 * batch.id.env + batch.id.step + batch.data.steps
    left = np.minimum(length[batch.id.env] - batch.timestep, 35 - batch.id.step)
    assert (data.steps == np.minimum(left, 3)).all()
    q = np.tile(np.arange(4), (512, 1))
    assert np.allclose(r.target(data, q), data.reward + data.discount * (reached % 4))


def test_the_next_action():
    r = block("The next action")
    ended = rollout.replace(truncated=truncated | (time == 34))
    data, next_action = jax.device_get(r.draw(filled(r.buffer, ended), key))
    assert set(data.obs) == set(obs[stored & ~ended.truncated])
    assert (next_action == np.where(data.terminated, 0, (data.obs + 1) % 7)).all()


def test_stacked_pixels_beside_a_position():
    r = block("Stacked pixels beside a position")

    def seen(x):
        return {"pixels": x[..., None, None] + np.zeros((4, 4), int), "position": -x}

    state = filled(r.buffer, rollout.replace(obs=seen(obs), next_obs=seen(obs + 1)))
    batch = jax.device_get(r.buffer.sample(state, key, 512))
    x = 100 * batch.id.env + batch.id.step
    assert (
        batch.data.obs["pixels"].shape == (512, 3, 4, 4)
        and (batch.data.obs["position"] == -x).all()
    )
    frames = x[:, None] - np.minimum([1, 0, -1], batch.timestep[:, None])
    assert (batch.data.next_obs["pixels"][..., 0, 0] == frames).all()
    assert (batch.data.next_obs["position"] == -x - 1).all()


def test_two_observations_and_sixteen_actions():
    r = block("Two observations and sixteen actions")
    state = filled(r.buffer)
    seen, action = jax.device_get(r.draw(state, key, 0, 6))
    episodes = [np.arange(*ends) for ends in [(10, 20), (20, 30), (112, 124), (124, 135)]]
    padded = [np.pad(x, (1, 7), "edge") for x in episodes]
    rows = {x[i + 1]: x[i : i + 16] for x in padded for i in range(len(x) - 15)}
    assert set(seen[:, 1]) == set(rows)
    expected = np.array([rows[x] for x in seen[:, 1]])
    assert (seen == expected[:, :2]).all() and np.allclose(action, expected % 7 / 3 - 1, atol=1e-6)


def test_the_statistics_of_a_dataset():
    r, buffer = block("The statistics of a dataset"), Buffer(80, 2)
    steps = Step({"state": obs[..., None] * [1.0, -2.0], "image": obs}, rollout.action)
    found = r.statistics(buffer.contents(filled(buffer, steps), fields=["obs/state", "action"]))
    assert found["mean"].obs["image"] is None and found["max"].action == 6
    np.testing.assert_allclose(found["mean"].obs["state"], [67, -134])
    np.testing.assert_allclose(found["std"].obs["state"], obs.std() * np.array([1, 2]), rtol=1e-6)
    np.testing.assert_allclose(found["q01"].obs["state"], [0.69, -266.62], rtol=1e-5)


def test_prioritized_level_replay():
    def generate(key, count):
        return jax.random.randint(key, (count,), 0, 6000)

    r = block("Prioritized level replay", generate=generate, regret=lambda level: level / 1.0)
    state, keys = r.levels.init(0), jax.random.split(key, 400)
    assert_in_place(lambda state: jax.lax.scan(r.replay_round, state, keys), state)
    state, replayed = jax.device_get(jax.lax.scan(r.replay_round, state, keys))
    assert len(set(state.data[state.mask])) == 4000 and (state.score == state.data).all()
    assert 0.65 < (replayed[-100:] > 5900).mean() < 0.75  # The others are drawn for staleness.


def test_the_best_trajectories():
    r, buffer = block("The best trajectories"), Buffer(80, 2, view=Episodes(12))
    state = filled(buffer, rollout.replace(action=obs, reward=1.0 * np.isin(obs, [3, 4, 21, 105])))
    episodes = buffer.read(state, StepId([0, 0, 0, 0, 1, 1], [0, 0, 10, 20, 0, 12]))
    kept = r.best.init(jax.tree.map(lambda x: x[0], (episodes.data, episodes.mask)))
    kept = r.keep_best(r.keep_best(kept, episodes), episodes)
    assert sorted(kept.data[0].obs[:, 0].tolist()) == [0, 20, 100]


def test_groups_of_completions():
    r = block("Groups of completions")
    state, taken = r.groups.init({"prompt": 0, "reward": np.zeros(2)}), []
    for version, count in enumerate([4, 0, 0, 40, 0, 0, 0]):
        reward = np.stack([np.zeros(count), np.arange(count) > 0], 1)  # The first has no spread.
        state = r.put(
            state, {"prompt": 100 * version + np.arange(count), "reward": reward}, version
        )
        state, batch = r.get(state, jax.random.key(version), version)
        taken.append(sorted(batch.data["prompt"][batch.mask].tolist()))
    assert taken[:3] == [[1, 2, 3], [1, 2, 3], []] and taken[6] == []  # Used twice; too old.
    assert [len(set(x)) for x in taken[3:6]] == [8] * 3 and min(taken[3]) > 300


def test_priorities_for_each_task():
    r = block("Priorities for each task", td_error=lambda data: data.reward)
    states = jax.vmap(lambda _: r.buffer.init(jax.tree.map(lambda x: x[0, 0], rollout)))(
        np.arange(3)
    )
    scale = np.array([1.0, 10, 100])[:, None]
    for t in range(2):
        step = jax.tree.map(lambda x, t=t: np.stack([x[t]] * 3), rollout)
        step = step.replace(
            reward=scale * [1, 2 ** (1 / 0.6)], action=np.arange(3)[:, None] + [0, 0]
        )
        states, batch = jax.jit(r.train)(states, step, jax.random.split(key, 3))
    assert (batch.data.action == np.arange(3)[:, None]).all()
    chances = jax.vmap(r.buffer.contents)(states).probability[:, :2]
    np.testing.assert_allclose(chances, np.broadcast_to([1 / 6, 2 / 6], (3, 2, 2)), rtol=1e-4)


def test_value_targets_from_self_play():
    r = block("Value targets from self-play")
    games = rollout.replace(reward=1.0 * terminated, continuation=-np.ones(obs.shape))
    batch, has_outcome = jax.device_get(r.draw(r.buffer.end_episodes(filled(r.buffer, games)), key))
    assert set(batch.data.obs) == set(obs[stored]) and (has_outcome == (batch.data.obs < 30)).all()
    assert (batch.return_to_go == np.where(batch.timestep % 2, 1, -1))[has_outcome].all()
