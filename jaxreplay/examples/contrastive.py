"""Contrastive RL in a maze: it learns to reach any cell, and never sees a reward.

After Contrastive Learning as Goal-Conditioned Reinforcement Learning (Eysenbach et al., 2022). A
critic learns to tell where a step later led from where other steps led, and the agent takes the
action that most likely leads to its goal.
"""

import argparse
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
from matplotlib.axes import Axes
from tqdm import tqdm

from jaxreplay import Buffer, State, Step

NUM_ENVS = 32
BATCH_SIZE = 128
ROUNDS = 20  # Training returns to Python this many times, to evaluate and to show progress.
TIME_LIMIT = 40
GAMMA = 0.9

MAZE = """
#########
#...#...#
#.#.#.#.#
#.#...#.#
#.#####.#
#...#...#
###.#.###
#...#...#
#########
"""
WALLS = np.array([list(line) for line in MAZE.split()]) == "#"
CELLS = np.argwhere(~WALLS)  # A position is an index into these rows and columns.
MOVES = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])


def reset(key: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """Positions, and goals that differ from them."""
    position_key, goal_key = jax.random.split(key)
    position = jax.random.randint(position_key, (size,), 0, len(CELLS))
    return position, (position + jax.random.randint(goal_key, (size,), 1, len(CELLS))) % len(CELLS)


def move(position: jax.Array, action: jax.Array) -> jax.Array:
    target = jnp.asarray(CELLS)[position] + jnp.asarray(MOVES)[action]
    found = (target[:, None] == CELLS[None]).all(-1)
    return jnp.where(found.any(-1), found.argmax(-1), position)


class Encoder(nn.Module):
    vectors: int

    @nn.compact
    def __call__(self, position: jax.Array) -> jax.Array:
        x = jax.nn.one_hot(position, len(CELLS))
        for _ in range(2):
            x = nn.silu(nn.LayerNorm()(nn.Dense(64)(x)))
        return nn.Dense(self.vectors * 16)(x).reshape(len(x), self.vectors, 16)


class Critic(nn.Module):
    @nn.compact
    def __call__(self, position: jax.Array, goal: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A vector for each action, and one for the goal: `[B, 4, 16]` and `[B, 1, 16]`."""
        return Encoder(len(MOVES))(position), Encoder(1)(goal)


class Run(NamedTuple):
    agent: TrainState
    replay: State
    position: jax.Array
    goal: jax.Array
    time: jax.Array
    key: jax.Array


def closeness(goals: jax.Array, actions: jax.Array) -> jax.Array:
    """Minus the distance of each goal's vector from each action's."""
    squares = (goals**2).sum(-1)[..., None] + (actions**2).sum(-1)[..., None, :]
    # The difference cancels, so an accelerator must not round the product to TF32 or bfloat16.
    products = jnp.matmul(goals, actions.mT, precision="highest")
    return -jnp.sqrt(jnp.maximum(squares - 2 * products, 0) + 1e-3)


def scores(agent: TrainState, position: jax.Array, goal: jax.Array) -> jax.Array:
    actions, goals = agent.apply_fn(agent.params, position, goal)
    return closeness(goals, actions)[:, 0]


def learn(agent: TrainState, batch: Step, later: jax.Array) -> TrainState:
    rows = jnp.arange(BATCH_SIZE)

    def loss(params: Any) -> jax.Array:
        actions, goals = agent.apply_fn(params, batch.obs, later)
        # Each future must pick the row that led to it. Were the rows to pick, the loss would
        # ignore an offset in each action's scores, and actions could not be compared.
        logits = closeness(goals[:, 0], actions[rows, batch.action])
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows).mean()

    return agent.apply_gradients(grads=jax.grad(loss)(agent.params))


def start(buffer: Buffer, updates: int, key: jax.Array) -> Run:
    key, reset_key, time_key, init_key = jax.random.split(key, 4)
    position, goal = reset(reset_key, NUM_ENVS)
    critic = Critic()
    params = critic.init(init_key, position, goal)
    adam = optax.adam(optax.linear_schedule(3e-3, 0.0, updates))
    agent = TrainState.create(apply_fn=critic.apply, params=params, tx=adam)
    replay = buffer.init(Step(position[0], action=0, truncated=False, next_obs=position[0]))
    time = jax.random.randint(time_key, (NUM_ENVS,), 0, TIME_LIMIT)  # So that envs reset apart.
    return Run(agent, replay, position, goal, time, key)


def train_round(buffer: Buffer, updates: int, run: Run) -> Run:
    def act_and_learn(_: int, run: Run) -> Run:
        agent, replay, position, goal, time, key = run
        key, action_key, reset_key, sample_key, future_key = jax.random.split(key, 5)
        action = jax.random.categorical(action_key, 3 * scores(agent, position, goal))
        moved = move(position, action)
        ended = time + 1 == TIME_LIMIT
        replay = buffer.add(replay, Step(position, action, truncated=ended, next_obs=moved))

        batch = buffer.sample(replay, sample_key, BATCH_SIZE)
        # Every row has a future, since a step's own next_obs counts as one.
        later = buffer.read(replay, buffer.future(replay, future_key, batch.id, gamma=GAMMA))
        agent = learn(agent, batch.data, later.data.next_obs)

        fresh = reset(reset_key, NUM_ENVS)
        position, goal = jax.tree.map(partial(jnp.where, ended), fresh, (moved, goal))
        return Run(agent, replay, position, goal, jnp.where(ended, 0, time + 1), key)

    return jax.lax.fori_loop(0, updates // ROUNDS, act_and_learn, run)


@jax.jit
def evaluate(agent: TrainState, key: jax.Array, random: bool) -> tuple[jax.Array, jax.Array]:
    """The `[TIME_LIMIT + 1, 512]` paths of episodes that stop at their goals, and those goals."""
    reset_key, action_key = jax.random.split(key)
    origin, goal = reset(reset_key, 512)

    def act(position: jax.Array, guess: jax.Array) -> tuple[jax.Array, jax.Array]:
        action = jnp.where(random, guess, scores(agent, position, goal).argmax(-1))
        return jnp.where(position == goal, position, move(position, action)), position

    guesses = jax.random.randint(action_key, (TIME_LIMIT + 1, 512), 0, len(MOVES))
    return jax.lax.scan(act, origin, guesses)[1], goal


def success(paths: jax.Array, goal: jax.Array) -> float:
    return float((paths[-1] == goal).mean())


def draw(axes: Axes, paths: jax.Array, goal: jax.Array) -> None:
    """The first five episodes, each from a dot towards a star."""
    axes.imshow(WALLS, cmap="Greys", vmax=4)
    for i, offset in enumerate(np.linspace(-0.25, 0.25, 5)):  # So that paths lie side by side.
        points = CELLS[:, ::-1] + offset
        axes.plot(*points[paths[:, i]].T, f"C{i}o-", markevery=[0])
        axes.plot(*points[goal[i]], f"C{i}*", markersize=14, markeredgecolor="black", zorder=3)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0, help="random seed")
    parser.add_argument("--steps", type=int, default=480_000, help="env steps, over all envs")
    parser.add_argument("--plot", default="contrastive.png", help="where the curve and paths go")
    args = parser.parse_args()
    # A second run then skips compiling. JAX_COMPILATION_CACHE_DIR chooses another folder.
    cache = os.environ.get("JAX_COMPILATION_CACHE_DIR", platformdirs.user_cache_dir("jaxreplay"))
    jax.config.update("jax_compilation_cache_dir", cache)
    if args.steps < ROUNDS * NUM_ENVS:
        parser.error(f"--steps must be at least {ROUNDS * NUM_ENVS}")

    buffer = Buffer(200_000, NUM_ENVS)
    updates = ROUNDS * (args.steps // (ROUNDS * NUM_ENVS))
    key, evaluation_key = jax.random.split(jax.random.key(args.seed))
    run = jax.jit(partial(start, buffer, updates))(key)
    # Donation lets the store be updated in place.
    advance = jax.jit(partial(train_round, buffer, updates), donate_argnums=0)
    random = evaluate(run.agent, evaluation_key, random=True)
    curve = {}
    with tqdm(total=updates * NUM_ENVS, unit="step", unit_scale=True) as bar:
        for _ in range(ROUNDS):
            run = advance(run)
            learned = evaluate(run.agent, evaluation_key, random=False)
            steps = int(run.agent.step) * NUM_ENVS
            curve[steps] = success(*learned)
            bar.set_postfix(success=curve[steps], refresh=False)
            bar.update(steps - bar.n)

    _, (axes, *mazes) = plt.subplots(1, 3, figsize=(10, 3.4), layout="constrained")
    axes.axhline(success(*random), color="grey", linestyle="--", label="random")
    axes.plot(list(curve), list(curve.values()), marker=".", label="contrastive")
    axes.set(xlabel="env steps", ylabel="success rate", ylim=(0, 1.02))
    axes.locator_params("x", nbins=4)
    axes.legend()
    for maze, name, trials in zip(mazes, ("random", "contrastive"), (random, learned), strict=True):
        draw(maze, *trials)
        maze.set(title=f"{name}: {success(*trials):.0%} reached", xticks=[], yticks=[])
        print(f"success rate of the {name} policy: {success(*trials):.3f}")
    plt.savefig(args.plot)
    print(f"learning curve and paths: {args.plot}")


if __name__ == "__main__":
    main()
