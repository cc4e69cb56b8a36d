"""Soft actor-critic on gymnax's Pendulum-v1, data-parallel over all devices.

Each device steps its own envs, stores their steps and draws its share of every batch. The agent is
replicated, and the compiler sums its gradients. JAX_NUM_CPU_DEVICES=4 splits a CPU into four.
"""

import argparse
import os
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax
import platformdirs
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from tqdm import tqdm

from jaxreplay import Buffer, Sample, ShardedBuffer, State, Transitions
from jaxreplay.envs import gymnax_example, gymnax_step

# Both are global, and rounded up so that they divide among the devices.
NUM_ENVS = 8 + -8 % jax.device_count()
BATCH_SIZE = 128 + -128 % jax.device_count()
ROUNDS = 20  # Training returns to Python this many times, to evaluate and to show progress.
MAX_TORQUE = 2.0
TARGET_ENTROPY = -1.0

env, _ = gymnax.make("Pendulum-v1")
adam = optax.adam(optax.linear_schedule(2e-3, 1e-4, 5000))


def mlp(x: jax.Array, outputs: int) -> jax.Array:
    for _ in range(2):
        x = nn.relu(nn.Dense(64)(x))
    return nn.Dense(outputs)(x)


class Actor(nn.Module):
    @nn.compact
    def __call__(self, obs: jax.Array, key: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
        """An action and its log density before scaling. Without a key there is no noise."""
        mean, log_std = jnp.split(mlp(obs, 2), 2, axis=-1)
        std = jnp.exp(log_std.clip(-5, 2))
        raw = mean if key is None else mean + std * jax.random.normal(key, mean.shape)
        log_slope = 2 * (jnp.log(2) - raw - nn.softplus(-2 * raw))  # Of tanh, without underflow.
        log_prob = jax.scipy.stats.norm.logpdf(raw, mean, std) - log_slope
        return MAX_TORQUE * jnp.tanh(raw), log_prob.sum(-1)


class Critics(nn.Module):
    @nn.compact
    def __call__(self, obs: jax.Array, action: jax.Array) -> jax.Array:
        x = jnp.concatenate([obs, action], -1)
        return jnp.stack([mlp(x, 1)[:, 0] for _ in range(2)])


actor: Any = Actor().apply
critics: Any = Critics().apply


class Agent(NamedTuple):
    params: Any
    target_critics: Any
    optimiser: Any


class Run(NamedTuple):
    agent: Agent
    replay: State
    obs: jax.Array
    env_state: Any
    key: jax.Array


def learn(agent: Agent, batch: Sample, key: jax.Array) -> Agent:
    data = batch.data
    old = agent.params
    key, next_key = jax.random.split(key)
    alpha = jnp.exp(old["log_alpha"])
    next_action, next_log_prob = actor(old["actor"], data.next_obs, next_key)
    value = critics(agent.target_critics, data.next_obs, next_action).min(0) - alpha * next_log_prob
    # Pendulum only ever hits its time limit, where the discount stays and next_obs is the true one.
    target = data.reward + data.discount * value

    def loss(params: Any) -> jax.Array:
        critic_loss = jnp.square(critics(params["critics"], data.obs, data.action) - target).sum(0)
        action, log_prob = actor(params["actor"], data.obs, key)
        actor_loss = alpha * log_prob - critics(old["critics"], data.obs, action).min(0)
        alpha_loss = -params["log_alpha"] * jax.lax.stop_gradient(log_prob + TARGET_ENTROPY)
        # The weight corrects for devices that hold unequal amounts.
        return (batch.weight * (critic_loss + actor_loss + alpha_loss)).mean()

    updates, optimiser = adam.update(jax.grad(loss)(old), agent.optimiser)
    params: Any = optax.apply_updates(old, updates)
    target_critics = optax.incremental_update(params["critics"], agent.target_critics, 0.01)
    return Agent(params, target_critics, optimiser)


def split_over_envs(buffer: ShardedBuffer, tree: Any) -> Any:
    sharding = NamedSharding(buffer.mesh, PartitionSpec(buffer.axis_name))
    return jax.lax.with_sharding_constraint(tree, sharding)


def start(buffer: ShardedBuffer, key: jax.Array) -> Run:
    key, reset_key, actor_key, critics_key = jax.random.split(key, 4)
    obs, env_state = jax.vmap(env.reset)(jax.random.split(reset_key, NUM_ENVS))
    params = {
        "actor": Actor().init(actor_key, obs),
        "critics": Critics().init(critics_key, obs, jnp.zeros((NUM_ENVS, 1))),
        "log_alpha": jnp.zeros(()),
    }
    agent = Agent(params, params["critics"], adam.init(params))
    # A reset returns weakly typed arrays and a step does not, which would compile the loop twice.
    env_state = jax.tree.map(lambda x: x.astype(x.dtype), env_state)
    obs, env_state = split_over_envs(buffer, (obs, env_state))
    return Run(agent, buffer.init(gymnax_example(env)), obs, env_state, key)


def train_round(buffer: ShardedBuffer, updates: int, run: Run) -> Run:
    def act_and_learn(_: int, run: Run) -> Run:
        agent, replay, obs, env_state, key = run
        key, action_key, env_key, sample_key, learn_key = jax.random.split(key, 5)
        action = actor(agent.params["actor"], obs, action_key)[0]
        result = jax.vmap(env.step)(jax.random.split(env_key, NUM_ENVS), env_state, action)
        # Add, then sample: in the other order XLA copies the whole store at every step.
        replay = buffer.add(replay, gymnax_step(obs, action, result))
        agent = learn(agent, buffer.sample(replay, sample_key, BATCH_SIZE), learn_key)
        obs, env_state = split_over_envs(buffer, result[:2])
        return Run(agent, replay, obs, env_state, key)

    return jax.lax.fori_loop(0, updates // ROUNDS, act_and_learn, run)


@jax.jit
def evaluate(agent: Agent, key: jax.Array) -> jax.Array:
    """The mean return of 256 episodes without noise."""

    def episode(key: jax.Array) -> jax.Array:
        def act(carry: tuple, key: jax.Array) -> tuple:
            obs, env_state = carry
            result = env.step(key, env_state, actor(agent.params["actor"], obs)[0])
            return result[:2], result[2]

        keys = jax.random.split(key, 1 + env.default_params.max_steps_in_episode)
        return jax.lax.scan(act, env.reset(keys[0]), keys[1:])[1].sum()

    return jax.vmap(episode)(jax.random.split(key, 256)).mean()


def train(buffer: ShardedBuffer, steps: int, seed: int) -> Iterator[tuple[int, float]]:
    """Yields the env steps taken so far and the evaluation return, after each round."""
    updates = ROUNDS * max(steps // (ROUNDS * NUM_ENVS), 1)
    key, evaluation_key = jax.random.split(jax.random.key(seed))
    run = jax.jit(partial(start, buffer))(key)
    # Donation lets the store be updated in place.
    advance = jax.jit(partial(train_round, buffer, updates), donate_argnums=0)
    for i in range(1, ROUNDS + 1):
        run = advance(run)
        score = evaluate(run.agent, jax.random.fold_in(evaluation_key, i))
        yield i * updates // ROUNDS * NUM_ENVS, float(score)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0, help="random seed")
    parser.add_argument("--steps", type=int, default=48_000, help="env steps, over all envs")
    parser.add_argument("--plot", default="sac.png", help="where the learning curve goes")
    args = parser.parse_args()
    # A second run then skips compiling. JAX_COMPILATION_CACHE_DIR chooses another folder.
    cache = os.environ.get("JAX_COMPILATION_CACHE_DIR", platformdirs.user_cache_dir("jaxreplay"))
    jax.config.update("jax_compilation_cache_dir", cache)
    if args.steps < ROUNDS * NUM_ENVS:
        parser.error(f"--steps must be at least {ROUNDS * NUM_ENVS}")

    mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(AxisType.Auto,))
    buffer = ShardedBuffer(Buffer(10_000 * NUM_ENVS, NUM_ENVS, view=Transitions()), mesh, "data")
    print(f"devices: {mesh.size}")
    curve = {}
    with tqdm(total=args.steps, unit="step", unit_scale=True) as bar:
        for steps, score in train(buffer, args.steps, args.seed):
            curve[steps] = score
            bar.set_postfix({"return": score}, refresh=False)
            bar.update(steps - bar.n)

    _, axes = plt.subplots(layout="constrained")
    axes.plot(list(curve), list(curve.values()), marker=".")
    axes.set(title="SAC on Pendulum-v1", xlabel="env steps", ylabel="evaluation return")
    plt.savefig(args.plot)
    print(f"learning curve: {args.plot}")
    print(f"evaluation return: {score:.1f}")


if __name__ == "__main__":
    main()
