"""Runs the blocks of docs/recipes-sequences.md, with stand-ins for the networks."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreplay import (
    Step,
    StepId,
    assert_in_place,
    testing,
)
from tests.pages import recipe

key, lengths = jax.random.key(0), np.array([6, 8])
t = np.float32(np.arange(24)[:, None] % lengths)  # [T, E]
ends = t + 1 == lengths
rollout = Step(t, t + 10, t + 1, ends & [True, False], ends & [False, True], next_obs=t + 1)


def run(buffer, fn, steps=rollout):
    """Calls `fn(state, key)` on a state of `buffer`, filled with `steps`."""
    example = jax.tree.map(lambda x: x[0, 0], steps)
    return jax.device_get(jax.jit(lambda: fn(buffer.extend(buffer.init(example), steps), key))())


pytestmark = pytest.mark.slow
block = functools.partial(recipe, "recipes-sequences.md")


def observe(latent, inputs):  # Stands in for the posterior: it sums the episode's observations.
    step, is_first = inputs
    latent = jnp.where(is_first, 0, latent) + step.obs
    return latent, latent


def test_dreamerv3():
    r = block("DreamerV3", observe=observe)

    @jax.jit
    def check(state):
        def act_and_learn(state, step):
            return r.train(r.add(state, step, just_reset=step.obs == 0), key)[0], ()

        state, _ = jax.lax.scan(act_and_learn, state, rollout)
        state, _ = jax.lax.scan(r.train, state, jax.random.split(key, 50))  # Every window is drawn.
        return r.buffer.contents(state)

    stored = jax.device_get(
        check(r.buffer.init(Step(0.0, 0.0, 0.0, False, False, extras={"latent": 0.0})))
    )
    steps = jax.tree.map(
        lambda x: x[:12], stored.data
    )  # The oldest steps of rings that have wrapped.
    assert (steps.reward == steps.obs).all()
    assert (steps.action == np.where(stored.first[:12], 0, steps.obs + 9)).all()
    assert set(steps.obs[steps.terminated]) == {6} and set(steps.obs[steps.truncated]) == {8}
    # Each latent sums its whole episode so far, though no window is longer than 4.
    assert (steps.extras["latent"] == steps.obs * (steps.obs + 1) / 2).all()


def test_a_mixture_of_samplers():
    r = block("A mixture of samplers")

    def check(state, key):
        state, batch, source = r.draw(state, key)
        state = r.buffer.update_priorities(state, batch.anchor, 1e6 * (batch.anchor.step == 5))
        return batch.anchor.step, source, r.draw(state, key)[1].anchor.step

    start, source, afterwards = run(r.buffer, check)
    assert start[source == 0][:12].tolist() == [0, 0, 4, 4, 8, 8, 12, 12, 16, 16, 20, 20]
    assert 8 < start[source == 1].mean() < 12 and start[source == 2].mean() > 16
    assert (afterwards[source == 0] == 5).mean() > 0.9  # The queue is empty, so priorities decide.


def test_td_mpc():
    r = block("TD-MPC")
    obs, window = run(r.buffer, r.draw)
    assert (np.diff(obs, axis=0) == 1).all() and obs.max() == 8  # No window holds a reset.
    assert window.terminated[-1].any() and not window.terminated[:-1].any()


def cell(h, obs):  # Stands in for the network. Its output serves as the value.
    return 0.5 * h + obs + 1


def test_r2d2():
    r = block("R2D2", cell=cell)
    stored = [np.zeros(2, np.float32)]
    for obs, ended in zip(t[:-1], ends, strict=False):
        stored.append(np.where(ended, 0, cell(stored[-1], obs)))
    stored = np.stack(stored)
    _, batch, h = run(r.buffer, r.train, rollout.replace(extras={"h": stored}))
    steps, real, id = jax.tree.map(lambda x: x[r.BURN_IN :], (batch.data, batch.mask, batch.id))
    # The weights have not changed, so the learner finds the actor's states again.
    assert np.allclose(h[real], cell(stored[id.step, id.env], steps.obs)[real])
    assert len(set(zip(id.env[real], id.step[real], strict=False))) == 48  # Every step is learned.
    assert (batch.mask[0] == (batch.timestep[r.BURN_IN] > 0)).all()  # No burn-in crosses a reset.


def test_decision_transformer():
    r = block("Decision Transformer")
    (to_go, obs, action), position, real = run(r.buffer, r.draw)
    assert (real == (position[:, -1:] >= [3, 2, 1, 0])).all() and not real.all()
    assert not any(token[~real].any() for token in (to_go, obs, action))
    # The return runs to the end of the episode, not of the window.
    assert set((to_go + position * (position + 1) / 2)[real]) == {21, 36}
    assert np.allclose(obs[real], (position[real] - t.mean()) / t.std(ddof=1), atol=1e-5)


def test_action_chunks():
    r = block("Action chunks")
    successes = rollout.replace(continuation=np.float32(t != 2))
    for steps in (successes, successes.replace(next_obs=None)):
        data, real, full = run(r.buffer, r.draw, steps)
        assert (data.action == np.where(real, data.obs[:, None] + [10, 11, 12], 0)).all()
        assert real[:, 0].all() and real[full].all() and not full.all()
        data = jax.tree.map(operator.itemgetter(full), data)
        assert (data.reward == (data.action - 9) @ [1, 0.5, 0.25]).all()
        assert (data.discount == np.where((data.obs <= 2) | data.terminated, 0, r.GAMMA**r.H)).all()
        assert (data.next_obs == data.obs + r.H)[~data.terminated].all()


def test_an_n_step_transition_at_each_position():
    r = block("An n-step transition at each position")

    def check(state, key):
        def learn(state, n):
            batch = r.draw(state, key, n, 0.5)
            return r.buffer.update_priorities(
                state, batch.anchor, batch.data.reward[:, 0] / 100
            ), batch

        return jax.lax.scan(learn, state, n)[1]

    n, k = np.array([1, 3, 10]), np.arange(10)
    # Without next_obs, the step at env 1's time limit is in no transition.
    for steps, usable in ((rollout, lengths), (rollout.replace(next_obs=None), lengths - [0, 1])):
        batch = run(r.buffer, check, steps)
        left = usable[batch.anchor.env, None] - batch.timestep[..., :1] - np.arange(4)
        assert batch.mask[..., 0].all() and (batch.mask == (left > 0)).all()
        data = jax.tree.map(operator.itemgetter(batch.mask), batch.data)
        folded = np.minimum(n[:, None, None], left)[batch.mask]
        assert (data.next_obs == data.obs + folded)[~data.terminated].all()
        assert (data.discount == np.where(data.terminated, 0, 0.5**folded)).all()
        rewards = (k < folded[:, None]) * (data.obs[:, None] + 1 + k)
        assert np.allclose(data.reward, rewards @ 0.5**k)


def test_muzero():
    r = block("MuZero", search=lambda obs: (-obs, jnp.stack([obs, obs], -1)))
    extras = {"value": 100 + t, "policy": np.ones((24, 2, 2), np.float32)}
    steps = rollout.replace(next_obs=None, extras=extras)
    state = r.buffer.extend(r.buffer.init(jax.tree.map(lambda x: x[0, 0], steps)), steps)
    batch = r.buffer.read(state, StepId([0] * 6 + [1] * 8, [*range(6), *range(8)]))
    action, targets = jax.device_get(r.targets(batch.data, key))
    for row, (env, start) in enumerate(zip(*batch.anchor, strict=True)):
        length, is_absorbing = lengths[env], env == 0
        for k in range(r.K + 1):
            at = int(start) + k
            value = sum(r.GAMMA**i * (at + i + 1) for i in range(r.N) if at + i < length)
            value += r.GAMMA**r.N * (100 + at + r.N) * (at + r.N < length)
            got, known = (x[row, k] for x in targets["value"])
            assert known == (is_absorbing or at + r.N < length) and np.isclose(got, value)
            assert targets["policy"][1][row, k] == (at < length)
            if k < r.K:
                reward, known = (x[row, k] for x in targets["reward"])
                assert reward == (at + 1) * (at < length) and known == (is_absorbing or at < length)
                assert action[row, k] == at + 10 if at < length else 0 <= action[row, k] < r.ACTIONS

    assert_in_place(r.draw_and_reanalyse, state, key)
    state, _ = jax.lax.scan(r.draw_and_reanalyse, state, jax.random.split(key, 20))
    assert (r.buffer.contents(state).data.extras["value"][:24] == -t).all()


def test_v_trace_and_retrace():
    r = block("V-trace and Retrace")
    steps, _ = testing.rollout([[(3, "terminated"), (4, "truncated"), (3, "open")]])
    steps = jax.tree.map(lambda x: x[:, 0], steps)
    value, next_value, ratio = 2 * np.random.default_rng(0).random((3, 10), np.float32)
    trace = np.minimum(ratio, 1)
    error = steps.reward + r.GAMMA * ~steps.terminated * next_value - value
    v_trace, retrace = trace * error, error.copy()
    for i in reversed(range(9)):
        if not (steps.terminated[i] or steps.truncated[i]):
            v_trace[i] += r.GAMMA * trace[i] * v_trace[i + 1]
            retrace[i] += r.GAMMA * trace[i + 1] * retrace[i + 1]
    for fn, expected in ((r.v_trace, v_trace), (r.retrace, retrace)):
        np.testing.assert_allclose(fn(steps, value, next_value, ratio), value + expected, rtol=1e-5)


def test_prioritized_tapes():
    r = block("Prioritized tapes", td_errors=lambda tape: tape.data.reward)

    def check(state, key):
        state, _ = jax.lax.scan(r.train, state, jax.random.split(key, 10))
        return r.buffer.contents(state).probability, r.train(state, key)[1]

    chance, loss = run(r.buffer, check)
    mass = (t == 0) * lengths**0.6  # An episode's largest reward is its length.
    assert np.allclose(chance[:24], mass / mass.sum()) and 10 < loss < 26
