"""DQN on the bit-flipping task, with and without hindsight relabelling.

The task is from Hindsight Experience Replay (Andrychowicz et al., 2017). An action flips one of n
bits, every step that misses the goal costs 1, and an episode has at most n steps.
"""

import argparse
import os
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax
import platformdirs
from flax.training.train_state import TrainState
from tqdm import tqdm

from jaxreplay import Buffer, Hindsight, State, Step, Transition, Transitions

NUM_ENVS = 32
BATCH_SIZE = 128
ROUNDS = 20  # Training returns to Python this many times, to evaluate and to show progress.

Obs = dict[str, jax.Array]


def reached(achieved: jax.Array, desired: jax.Array) -> jax.Array:
    return (achieved == desired).all(-1)


def reward(achieved: jax.Array, desired: jax.Array) -> jax.Array:
    return reached(achieved, desired) - 1.0


def reset(key: jax.Array, shape: tuple[int, ...]) -> Obs:
    bits, goal = jax.random.bernoulli(key, shape=(2, *shape))
    return {"achieved_goal": bits, "desired_goal": goal}


def flip(obs: Obs, action: jax.Array, time: jax.Array | int) -> Step:
    bits, goal = obs["achieved_goal"], obs["desired_goal"]
    bits ^= jax.nn.one_hot(action, bits.shape[-1], dtype=bool)
    truncated = time + 1 == bits.shape[-1]
    next_obs = obs | {"achieved_goal": bits}
    return Step(obs, action, reward(bits, goal), reached(bits, goal), truncated, next_obs)


class QNetwork(nn.Module):
    @nn.compact
    def __call__(self, obs: Obs) -> jax.Array:
        bits, goal = obs["achieved_goal"], obs["desired_goal"]
        x = nn.relu(nn.Dense(256)(jnp.concatenate([bits, goal], -1) - 0.5))
        value, advantage = nn.Dense(1)(x), nn.Dense(bits.shape[-1])(x)
        return value + advantage - advantage.mean(-1, keepdims=True)


class Agent(TrainState):
    target_params: Any


class Run(NamedTuple):
    agent: Agent
    replay: State
    obs: Obs
    time: jax.Array
    key: jax.Array


def learn(agent: Agent, batch: Transition) -> Agent:
    rows = jnp.arange(BATCH_SIZE)
    value = agent.apply_fn(agent.target_params, batch.next_obs).max(-1)
    target = batch.reward + batch.discount * jnp.minimum(value, 0.0)  # No return is positive.

    def loss(params: Any) -> jax.Array:
        return optax.l2_loss(agent.apply_fn(params, batch.obs)[rows, batch.action], target).mean()

    agent = agent.apply_gradients(grads=jax.grad(loss)(agent.params))
    target_params = optax.incremental_update(agent.params, agent.target_params, 0.01)
    return agent.replace(target_params=target_params)


def start(buffer: Buffer, bits: int, key: jax.Array) -> Run:
    key, reset_key, init_key = jax.random.split(key, 3)
    obs = reset(reset_key, (NUM_ENVS, bits))
    network = QNetwork()
    adam = optax.adam(1e-3)
    params = network.init(init_key, obs)
    agent = Agent.create(apply_fn=network.apply, params=params, target_params=params, tx=adam)
    example = flip(jax.tree.map(lambda x: x[0], obs), jnp.array(0), 0)
    return Run(agent, buffer.init(example), obs, jnp.zeros(NUM_ENVS, int), key)


def train_round(buffer: Buffer, bits: int, updates: int, run: Run) -> Run:
    def act_and_learn(_: int, run: Run) -> Run:
        agent, replay, obs, time, key = run
        key, explore_key, action_key, reset_key, sample_key = jax.random.split(key, 5)
        action = jnp.where(
            jax.random.bernoulli(explore_key, 0.2, (NUM_ENVS,)),
            jax.random.randint(action_key, (NUM_ENVS,), 0, bits),
            agent.apply_fn(agent.params, obs).argmax(-1),
        )
        step = flip(obs, action, time)
        # Add, then sample: in the other order XLA copies the whole store at every step.
        replay = buffer.add(replay, step)
        agent = learn(agent, buffer.sample(replay, sample_key, BATCH_SIZE).data)
        ended = step.terminated | step.truncated
        fresh = reset(reset_key, (NUM_ENVS, bits))
        obs = jax.tree.map(partial(jnp.where, ended[:, None]), fresh, step.next_obs)
        return Run(agent, replay, obs, jnp.where(ended, 0, time + 1), key)

    return jax.lax.fori_loop(0, updates // ROUNDS, act_and_learn, run)


@partial(jax.jit, static_argnums=0)
def evaluate(bits: int, agent: Agent, key: jax.Array) -> jax.Array:
    """The share of 256 greedy episodes that reach their goal."""

    def act(obs: Obs, time: jax.Array) -> tuple[Obs, jax.Array]:
        step = flip(obs, agent.apply_fn(agent.params, obs).argmax(-1), time)
        return step.next_obs, step.terminated

    _, solved = jax.lax.scan(act, reset(key, (256, bits)), jnp.arange(bits))
    return solved.any(0).mean()


def train(buffer: Buffer, bits: int, steps: int, seed: int) -> Iterator[tuple[int, float]]:
    """Yields the env steps taken so far and the success rate, after each round."""
    updates = ROUNDS * max(steps // (ROUNDS * NUM_ENVS), 1)
    key, evaluation_key = jax.random.split(jax.random.key(seed))
    run = jax.jit(partial(start, buffer, bits))(key)
    # Donation lets the store be updated in place.
    advance = jax.jit(partial(train_round, buffer, bits, updates), donate_argnums=0)
    for i in range(ROUNDS):
        run = advance(run)
        success = evaluate(bits, run.agent, jax.random.fold_in(evaluation_key, i))
        yield int(run.agent.step) * NUM_ENVS, float(success)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--bits", type=int, default=20, help="n, the number of bits")
    parser.add_argument("--seed", type=int, default=0, help="random seed")
    parser.add_argument("--steps", type=int, default=320_000, help="env steps for each agent")
    parser.add_argument("--plot", default="hindsight.png", help="where the learning curves go")
    args = parser.parse_args()
    # A second run then skips compiling. JAX_COMPILATION_CACHE_DIR chooses another folder.
    cache = os.environ.get("JAX_COMPILATION_CACHE_DIR", platformdirs.user_cache_dir("jaxreplay"))
    jax.config.update("jax_compilation_cache_dir", cache)
    if args.steps < ROUNDS * NUM_ENVS:
        parser.error(f"--steps must be at least {ROUNDS * NUM_ENVS}")
    if args.bits < 1:
        parser.error("--bits must be at least 1")

    # The two agents differ in nothing but this.
    variants = {
        "without hindsight": None,
        "with hindsight": Hindsight(reward, strategy="future", terminated_fn=reached),
    }
    _, axes = plt.subplots(layout="constrained")
    for name, hindsight in variants.items():
        buffer = Buffer(200_000, NUM_ENVS, view=Transitions(gamma=0.9, hindsight=hindsight))
        curve = {}
        with tqdm(desc=name, total=args.steps, unit="step", unit_scale=True) as bar:
            for steps, success in train(buffer, args.bits, args.steps, args.seed):
                curve[steps] = success
                bar.set_postfix(success=success, refresh=False)
                bar.update(steps - bar.n)
        axes.plot(list(curve), list(curve.values()), marker=".", label=name)
        print(f"success rate {name}: {success:.3f}")

    axes.set(title=f"Flipping {args.bits} bits", xlabel="env steps", ylabel="success rate")
    axes.legend()
    plt.savefig(args.plot)
    print(f"learning curves: {args.plot}")


if __name__ == "__main__":
    main()
