"""Runs the blocks of docs/recipes-goals.md, with stand-ins for the networks."""

import functools

import jax
import numpy as np
import pytest

from jaxreplay import Step, StepId
from tests.pages import recipe


def filled(steps):
    """An episode of 8 observations, `100 * env + time`, in a ring that has wrapped."""
    buffer = block("JaxGCRL").buffer
    state = buffer.init(jax.tree.map(lambda x: x[0, 0], steps))
    state = buffer.extend(state, jax.tree.map(lambda x: x[-3:], steps))
    return buffer.extend(buffer.clear(state), steps)


pytestmark = pytest.mark.slow
block = functools.partial(recipe, "recipes-goals.md")
key = jax.random.key(0)
obs = np.arange(8)[:, None] + [0, 100]  # [T, E]


@pytest.fixture(scope="module")
def states():
    """With `next_obs`; without it; and with a last step that is an anchor with no later step."""
    last = obs % 100 == 7
    recorded = Step(obs[:-1], truncated=last[1:], next_obs=obs[1:])
    return [filled(x) for x in (recorded, Step(obs, truncated=last), Step(obs, terminated=last))]


def shares(values):
    return np.bincount(values) / len(values)


def test_jaxgcrl(states):
    r = block("JaxGCRL")
    for state in states:
        batch, goal = jax.device_get(jax.jit(r.draw, static_argnums=2)(state, key, 20_000))
        start, offset = batch.data.obs, goal - batch.data.obs
        assert (goal // 100 == start // 100).all() and ((offset > 0) == (start % 100 < 7)).all()
        assert (goal[start % 100 >= 6] % 100 == 7).all()
        assert np.allclose(shares(offset[start % 100 == 4]), np.r_[0, 4, 2, 1] / 7, atol=0.03)


def test_ogbench(states):
    r = block("OGBench")
    for state, anchors in zip(states, (obs[:7], obs[:7], obs), strict=True):
        batch, goal, actor_goal = jax.device_get(
            jax.jit(r.draw, static_argnums=2)(state, key, 40_000)
        )
        start = batch.data.obs
        assert ((batch.data.reward == 0) == (goal == start)).all()
        assert (actor_goal[start % 100 >= 6] % 100 == 7).all()
        chance = np.zeros(108)
        chance[anchors] += 0.3 / anchors.size
        chance[4:8] += [
            0.2,
            0.5 / 2,
            0.5 / 4,
            0.5 / 4,
        ]  # The final one collects the geometric tail.
        assert np.allclose(shares(goal[start == 4]), chance[: anchors.max() + 1], atol=0.03)
        assert np.allclose(shares(actor_goal[start == 4]), np.r_[[0] * 5, [1 / 3] * 3], atol=0.03)


def test_subgoals(states):
    r = block("Subgoals")
    for state in states:
        id = StepId(
            env=np.array([0, 1, 1]), step=np.uint32([3 + 2, 3 + 5, 0])
        )  # 3 steps came before.
        goal, steps, mask = jax.device_get(jax.jit(r.subgoal)(state, id, 3))
        assert mask.tolist() == [True, True, False]
        assert goal[mask].tolist() == [5, 107] and steps[mask].tolist() == [3, 2]


def test_several_agents():
    r = block("Several agents")

    @jax.jit
    def check(t):
        def play(t):  # The scout's game ends with step 1, and the team's with step 3.
            done = {"scout": t >= 1, "tank": t == 3, "__all__": t == 3}
            each = {"scout": t, "tank": t}
            return r.team_step(["scout", "tank"], each, each, {"__all__": 1.0}, done)

        state = r.buffer.extend(r.buffer.init(play(t[0])), jax.vmap(play)(t))
        return r.buffer.read(state, StepId(env=[0, 0], step=[0, 1]))

    batch = check(np.arange(4))
    assert batch.data.reward.tolist() == [[1.5, 1.5], [1, 1.5]]  # [B, agents]
    assert batch.data.discount.tolist() == [[0, 0.25], [0, 0.25]]
    assert batch.return_to_go.tolist() == [[2, 4], [1, 3]]


# Players take 1 or 2 of 5 stones, and the one who takes the last wins.
stones, taken = np.array([5, 3, 2, 5, 4, 3, 1]), np.array([2, 1, 2, 1, 1, 2, 1])
player, over = np.array([0, 1, 0, 0, 1, 0, 1]), stones == taken


def test_a_turn_based_game():
    r = block("A turn-based game")
    rewards = over[:, None] * np.where(player[:, None] == [0, 1], 1.0, -1.0)

    @jax.jit
    def check(state, turns):
        state, _ = jax.lax.scan(lambda state, turn: (r.record(state, *turn), ()), state, turns)
        return r.buffer.read(state, r.buffer.contents(state).id)

    stored = jax.device_get(
        check(r.buffer.init(Step(0, 0, 0.0)), (player, stones, taken, rewards, over))
    )
    first, second = (
        jax.tree.map(lambda x, i=i: x[stored.mask[:, i], i], stored.data) for i in range(2)
    )
    assert first.obs.tolist() == [5, 2, 5, 3] and first.reward.tolist() == [0, 1, 0, -1]
    assert second.obs.tolist() == [3, 4, 1] and second.reward.tolist() == [-1, 0, 1]
    assert second.discount.tolist() == [0, 0.5, 0] and second.next_obs[1] == 1


def test_both_players_in_one_env():
    r = block("Both players in one env")

    @jax.jit
    def check(moves):
        state = r.buffer.extend(r.buffer.init(jax.tree.map(lambda x: x[0], moves)), moves)
        return r.buffer.read(state, StepId(env=np.zeros(7, int), step=np.arange(7)))

    batch = check(jax.vmap(r.move)(stones, taken, 1.0 * over, over))
    assert batch.return_to_go.tolist() == [1, -1, 1, -1, 1, -1, 1]  # The outcome for the mover.
    assert batch.data.reward.tolist() == [0, -1, 1, 0, 0, -1, 1]
    assert batch.data.discount.tolist() == [1, 0, 0, 1, 1, 0, 0]
