"""Neural fictitious self-play on Kuhn poker, in one compiled loop.

A Q-network learns a best response from a `Buffer` of recent games. A policy network imitates all
the best responses so far, from a `Reservoir`, and that average approaches an equilibrium. A second
run keeps only the newest of them, in a ring of the same size.
"""

import argparse
import itertools
import os
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import platformdirs
from flax.training.train_state import TrainState
from tqdm import tqdm

from jaxreplay import Buffer, Reservoir, State, Step, Transitions

NUM_GAMES = 128
BATCH_SIZE = 128
MEMORY = 50_000  # Decisions of the best response.
ANTICIPATION = 0.1  # The share of games in which a player follows the best response.
EPSILON = 0.06
ROUNDS = 40  # It evaluates this many times.

# A player sees 4 * card + turn. The first player acts at the start, and after a pass and a bet.
START, PASSED, BET, PASSED_BET = range(4)
SITUATIONS = np.arange(12)

# Each seat at each table is an env.
GAMES = Buffer(100_000, 2 * NUM_GAMES, view=Transitions(gamma=1.0))


class Network(nn.Module):
    """Gives a number for each action: pass or fold, and bet or call."""

    @nn.compact
    def __call__(self, obs: jax.Array) -> jax.Array:
        return nn.Dense(2)(nn.relu(nn.Dense(64)(nn.one_hot(obs, len(SITUATIONS)))))


class Run(NamedTuple):
    q: TrainState
    average: TrainState
    games: State
    decisions: Any
    key: jax.Array


def payoff(is_higher: Any, start: Any, passed: Any, bet: Any, passed_bet: Any) -> Any:
    """The first player's winnings, given the action or the chance of betting at each turn."""
    showdown = 2 * is_higher - 1
    after_pass = (1 - passed) * showdown + passed * (passed_bet * (2 * showdown + 1) - 1)
    return (1 - start) * after_pass + start * (1 + bet * (2 * showdown - 1))


def exploitability(policy: np.ndarray) -> float:
    """What a best response wins per game, over both seats, against `[3, 4]` chances of betting."""

    def value(first: np.ndarray, second: np.ndarray) -> Any:
        return sum(
            payoff(a > b, first[a, START], second[b, PASSED], second[b, BET], first[a, PASSED_BET])
            for a, b in itertools.permutations(range(3), 2)
        )

    pure = np.array([*itertools.product((0, 1), repeat=12)]).T.reshape(3, 4, -1)
    return float(value(pure, policy).max() - value(policy, pure).min()) / 12


def play(run: Run, key: jax.Array) -> tuple[Step, jax.Array, jax.Array]:
    """Returns `[2, 2 * NUM_GAMES]` steps, their mask, and which seats played best responses."""
    deal_key, mode_key, explore_key, action_key = jax.random.split(key, 4)
    deal = jnp.array([*itertools.permutations(range(3), 2)])
    cards = jax.random.choice(deal_key, deal, (NUM_GAMES,)).T
    responds = jax.random.bernoulli(mode_key, ANTICIPATION, cards.shape)
    seat = np.array([0, 1, 1, 0])  # Of each turn.
    obs = 4 * cards[seat] + np.arange(4)[:, None]
    greedy = run.q.apply_fn(run.q.params, SITUATIONS).argmax(-1)[obs]
    average = nn.softmax(run.average.apply_fn(run.average.params, SITUATIONS))[obs, 1]
    chance = jnp.where(responds[seat], greedy, average)
    chance = jnp.where(
        responds[seat] & jax.random.bernoulli(explore_key, EPSILON, obs.shape), 0.5, chance
    )
    action = jax.random.bernoulli(action_key, chance).astype(int)

    won = payoff(cards[0] > cards[1], *action).astype(float)
    goes_on, no = (action[START] == 0) & (action[PASSED] == 1), jnp.zeros(NUM_GAMES, bool)

    def by_seat(x: jax.Array) -> jax.Array:
        second = jnp.where(action[START], x[BET], x[PASSED])
        return jnp.block([[x[START], second], [x[PASSED_BET], second]])

    steps = Step(
        obs=by_seat(obs),
        action=by_seat(action),
        reward=jnp.block([[won * ~goes_on, -won], [won, won]]),
        terminated=jnp.block([[~goes_on, ~no], [~no, ~no]]),
    )
    return steps, jnp.block([[~no, ~no], [goes_on, no]]), responds.ravel()


def start(memory: Reservoir | Buffer, updates: int, key: jax.Array) -> Run:
    key, *keys = jax.random.split(key, 3)
    network, adam = Network(), optax.adam(optax.linear_schedule(3e-3, 0.0, updates))
    q, average = (
        TrainState.create(apply_fn=network.apply, params=network.init(x, SITUATIONS), tx=adam)
        for x in keys
    )
    return Run(q, average, GAMES.init(Step(0, 0, 0.0, False)), memory.init((0, 0)), key)


def train_round(memory: Reservoir | Buffer, updates: int, run: Run) -> Run:
    def play_and_learn(_: int, run: Run) -> Run:
        key, play_key, keep_key, games_key, decisions_key = jax.random.split(run.key, 5)
        steps, mask, responds = play(run, play_key)
        games = GAMES.extend(run.games, steps, mask)
        new = (steps.obs.ravel(), steps.action.ravel()), (mask & responds).ravel()
        decisions: Any
        if isinstance(memory, Reservoir):
            decisions = memory.add(run.decisions, keep_key, *new)
        else:
            decisions = memory.extend(run.decisions, *new)

        data = GAMES.sample(games, games_key, BATCH_SIZE).data
        target = data.reward + data.discount * run.q.apply_fn(run.q.params, data.next_obs).max(-1)
        batch = memory.sample(decisions, decisions_key, BATCH_SIZE)

        def td_loss(params: Any) -> jax.Array:
            q = run.q.apply_fn(params, data.obs)[np.arange(BATCH_SIZE), data.action]
            return ((q - target) ** 2).mean()

        def imitation_loss(params: Any) -> jax.Array:
            logits = run.average.apply_fn(params, batch.data[0])
            loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch.data[1])
            return (loss * batch.mask).mean()

        q = run.q.apply_gradients(grads=jax.grad(td_loss)(run.q.params))
        average = run.average.apply_gradients(grads=jax.grad(imitation_loss)(run.average.params))
        return Run(q, average, games, decisions, key)

    return jax.lax.fori_loop(0, updates // ROUNDS, play_and_learn, run)


def train(memory: Reservoir | Buffer, games: int, seed: int) -> dict[int, float]:
    """Returns the exploitability of the average policy, keyed by the games played."""
    updates = ROUNDS * (games // (ROUNDS * NUM_GAMES))
    run = jax.jit(partial(start, memory, updates))(jax.random.key(seed))
    advance = jax.jit(partial(train_round, memory, updates), donate_argnums=0)
    curve = {}
    for _ in tqdm(range(ROUNDS), type(memory).__name__, unit="round"):
        run = advance(run)
        policy = nn.softmax(run.average.apply_fn(run.average.params, SITUATIONS))[:, 1]
        curve[int(run.q.step) * NUM_GAMES] = exploitability(np.reshape(policy.tolist(), (3, 4)))
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0, help="random seed")
    parser.add_argument("--steps", type=int, default=5_120_000, help="games in each run")
    parser.add_argument("--plot", default="nfsp.png", help="where the learning curves go")
    args = parser.parse_args()
    # A second run then skips compiling. JAX_COMPILATION_CACHE_DIR chooses another folder.
    cache = os.environ.get("JAX_COMPILATION_CACHE_DIR", platformdirs.user_cache_dir("jaxreplay"))
    jax.config.update("jax_compilation_cache_dir", cache)
    if args.steps < ROUNDS * NUM_GAMES:
        parser.error(f"--steps must be at least {ROUNDS * NUM_GAMES}")

    _, axes = plt.subplots(layout="constrained")
    memories: dict[str, Any] = {"reservoir": Reservoir(MEMORY), "ring": Buffer(MEMORY)}
    for name, memory in memories.items():
        curve = train(memory, args.steps, args.seed)
        axes.semilogy(list(curve), list(curve.values()), label=name)
        print(f"exploitability with a {name}: {curve[max(curve)]:.4f}")
    axes.set(title="NFSP on Kuhn poker", xlabel="games", ylabel="exploitability, chips a game")
    axes.legend()
    plt.savefig(args.plot)
    print(f"learning curves: {args.plot}")


if __name__ == "__main__":
    main()
