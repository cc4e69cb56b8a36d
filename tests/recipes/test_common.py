"""Runs the blocks of docs/recipes.md, with stand-ins for the networks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreplay import ShardedBuffer, Step, assert_in_place
from tests.pages import recipe

key = jax.random.key(0)
t = np.float32(np.arange(24)[:, None] % [6, 8])  # [T, E]
rollout = Step(t, t + 10, t + 1, terminated=t == [5, -1], truncated=t == [-1, 7], next_obs=t + 1)
example = jax.tree.map(lambda x: x[0, 0], rollout)


def filled(buffer, steps=rollout):
    return buffer.extend(buffer.init(jax.tree.map(lambda x: x[0, 0], steps)), steps)


pytestmark = pytest.mark.slow
block = functools.partial(recipe, "recipes.md")


def td_error(data):  # The observation stands in for the value.
    return data.reward + data.discount * data.next_obs - data.obs


def test_priorities_from_the_actor():
    r = block("Priorities from the actor", td_error=td_error)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def check(buffer, devices, state, steps):
        def act(state, step):
            return r.add_with_priority(buffer, state, step, key, devices), ()

        state, _ = jax.lax.scan(act, state, steps)
        return buffer.read(state, buffer.contents(state).id)

    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",))
    for replay, devices, steps in (
        (r.buffer, 1, rollout),
        (ShardedBuffer(r.buffer, mesh, "data"), mesh.size, rollout.replace(next_obs=None)),
    ):
        state = replay.init(jax.tree.map(lambda x: x[0, 0], steps))
        stored = jax.device_get(check(replay, devices, state, steps))
        assert stored.mask.sum() >= 45
        priority = (abs(td_error(stored.data)) ** 0.6).reshape(24, devices, -1)
        chance = priority / priority.sum((0, 2), keepdims=True) / devices
        assert np.allclose(stored.probability, chance.reshape(24, 2))


def critic_errors(data):
    return jnp.stack([data.obs / 2, -data.obs], 1)


def test_td7():
    r = block("TD7", critic_errors=critic_errors)

    @jax.jit
    def check():
        state = filled(r.buffer)
        state = r.buffer.update_priorities(state, r.buffer.sample(state, key, 1).anchor, [100.0])
        state = r.train_until_target_update(state, key)
        return r.buffer.contents(
            r.buffer.add(state, jax.tree.map(lambda x: x[0], rollout))
        ).probability

    priority = np.maximum([*t, [7, 7]], 1) ** 0.4  # The two new steps get 7, and not 100.
    assert np.allclose(check(), priority / priority.sum())


def test_a_stored_value_to_bootstrap_from():
    r = block("A stored value to bootstrap from")
    steps = jax.tree.map(lambda x: x[:21], rollout.replace(extras={"value": 100 + t}))
    batch, target, mask = jax.device_get(jax.jit(r.value_targets)(filled(r.n_step, steps), key))
    data, reaches_newest = batch.data, batch.id.step + batch.data.steps == 21
    assert (mask == ~(data.truncated | reaches_newest)).all() and not mask.all()
    assert (target == data.reward + data.discount * (100 + data.next_obs))[mask].all()


def test_offline_to_online():
    r = block("Offline to online", mean=t.mean(), std=t.std())
    online = filled(r.buffer)
    offline = filled(r.buffer, rollout.replace(obs=t + 5, action=t + 15, reward=-rollout.reward))
    online, batch, source = jax.device_get(jax.jit(r.train)(online, offline, key))
    assert ((batch.data.reward < 0) == (source == 1)).all()
    assert np.allclose(batch.data.obs, (batch.data.action - 10 - t.mean()) / t.std(), atol=1e-5)
    assert (source.reshape(4, 16).mean(1) == 0.5).all()  # Four updates, each half offline.
    chance = np.asarray(r.buffer.contents(online).probability)[:24]
    assert np.isclose(chance.max() / chance.min(), 2**0.4)  # The errors of 1000 reached nothing.


def test_on_policy_epochs():
    r = block("On-policy epochs")
    state = r.ppo.init(Step(0.0, 0.0, 0.0, next_obs=0.0, extras={"advantage": 0.0, "target": 0.0}))
    state, seen = jax.device_get(r.iteration(state, rollout, key))
    assert seen.mask.shape == (4, 3, 20) and r.ppo.size(state) == 0
    for mask, env, step in zip(seen.mask, *seen.id, strict=True):
        assert sorted(24 * env[mask] + step[mask]) == list(range(48))

    # A termination has only its reward. A time limit also has the final observation's value.
    assert (seen.data.extras["target"][seen.data.terminated] == 6).all()
    assert (seen.data.extras["target"][seen.data.truncated] == 8 + 0.5 * 8).all()


def test_an_actor_learner_queue():
    r = block("An actor-learner queue")
    state, go = jax.lax.scan(r.put, r.buffer.init(example), rollout)
    assert np.asarray(go).sum(0).tolist() == [8, 8]
    state, batch = jax.device_get(r.get(state, key))
    assert batch.mask.all(1).tolist() == [True, True, True, True, False]
    assert batch.data.obs[:4].tolist() == [[0, 1, 2, 3], [0, 1, 2, 3], [4, 5, 0, 1], [4, 5, 6, 7]]


def learn(agent, batch):  # The agent counts its updates.
    return agent + 1, td_error(batch.data)


def test_warm_up_under_vmap():
    r = block("Warm-up under `vmap`", learn=learn)

    @functools.partial(jax.jit, donate_argnums=0)
    @jax.vmap
    def run(state, key):
        def body(carry, inputs):
            state, agent = r.train_step(*carry, *inputs)
            return (state, agent), (agent, r.buffer.sample(state, key, 32).weight.min())

        steps = rollout.replace(next_obs=None)  # So the first add gives no anchor.
        return jax.lax.scan(body, (state, 0), (steps, jax.random.split(key, 24)))

    seeds = jax.random.split(key, 3)
    states = jax.jit(jax.vmap(lambda _: r.buffer.init(example.replace(next_obs=None))))(seeds)
    assert_in_place(run, states, seeds)
    updates, least_weight = jax.device_get(run(states, seeds)[1])
    assert (updates == np.maximum(np.arange(24) - 10, 0)).all()  # The first comes with anchor 20.
    assert ((least_weight == 1) == (updates == 0))[:, 1:].all()  # Until then priorities are equal.
