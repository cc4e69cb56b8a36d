"""Prioritized n-step double DQN with a duelling head, on Breakout-MinAtar.

These are the parts of Rainbow that concern replay, and two that are cheap. Noisy layers and the
distributional head are left out.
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
from flax.training.train_state import TrainState
from tqdm import tqdm

from jaxreplay import Buffer, Frames, Priority, Sample, State, Transitions
from jaxreplay.envs import gymnax_example, gymnax_step

NUM_ENVS = 32
BATCH_SIZE = 128
ROUNDS = 20  # Training returns to Python this many times, to evaluate and to show progress.


class QNetwork(nn.Module):
    num_actions: int

    @nn.compact
    def __call__(self, obs: jax.Array) -> jax.Array:
        x = obs.reshape(len(obs), -1)
        for _ in range(2):
            x = nn.relu(nn.LayerNorm()(nn.Dense(128)(x)))
        value, advantage = nn.Dense(1)(x), nn.Dense(self.num_actions)(x)
        return value + advantage - advantage.mean(-1, keepdims=True)


class Agent(TrainState):
    target_params: Any


class Run(NamedTuple):
    agent: Agent
    replay: State
    obs: jax.Array
    env_state: Any
    key: jax.Array


def learn(agent: Agent, batch: Sample) -> tuple[Agent, jax.Array]:
    """Returns the updated agent, and the TD errors that become priorities."""
    data = batch.data
    rows = jnp.arange(BATCH_SIZE)
    best = agent.apply_fn(agent.params, data.next_obs).argmax(-1)
    value = agent.apply_fn(agent.target_params, data.next_obs)[rows, best]
    # Each row has its own discount, since an episode may end before n steps are up.
    target = data.reward + data.discount * value

    def loss(params: Any) -> tuple[jax.Array, jax.Array]:
        error = agent.apply_fn(params, data.obs)[rows, data.action] - target
        return (batch.weight * optax.huber_loss(error)).mean(), error

    grads, error = jax.grad(loss, has_aux=True)(agent.params)
    agent = agent.apply_gradients(grads=grads)
    target_params = optax.incremental_update(agent.params, agent.target_params, 0.01)
    return agent.replace(target_params=target_params), error


def start(buffer: Buffer, env: Any, updates: int, key: jax.Array) -> Run:
    key, reset_key, init_key = jax.random.split(key, 3)
    obs, env_state = jax.vmap(env.reset)(jax.random.split(reset_key, NUM_ENVS))
    network = QNetwork(env.num_actions)
    params = network.init(init_key, obs)
    adam = optax.adam(optax.linear_schedule(1e-3, 0.0, updates))
    agent = Agent.create(apply_fn=network.apply, params=params, target_params=params, tx=adam)
    return Run(agent, buffer.init(gymnax_example(env)), obs, env_state, key)


def train_round(buffer: Buffer, env: Any, updates: int, run: Run) -> Run:
    def act_and_learn(_: int, run: Run) -> Run:
        agent, replay, obs, env_state, key = run
        key, explore_key, action_key, env_key, sample_key = jax.random.split(key, 5)
        epsilon = optax.linear_schedule(1.0, 0.02, updates // 5)(agent.step)
        action = jnp.where(
            jax.random.bernoulli(explore_key, epsilon, (NUM_ENVS,)),
            jax.random.randint(action_key, (NUM_ENVS,), 0, env.num_actions),
            agent.apply_fn(agent.params, obs).argmax(-1),
        )
        result = jax.vmap(env.step)(jax.random.split(env_key, NUM_ENVS), env_state, action)
        # Add, then sample: in the other order XLA copies the whole store at every step.
        replay = buffer.add(replay, gymnax_step(obs, action, result))
        beta = optax.linear_schedule(0.4, 1.0, updates)(agent.step)
        batch = buffer.sample(replay, sample_key, BATCH_SIZE, beta=beta)
        agent, error = learn(agent, batch)
        replay = buffer.update_priorities(replay, batch.anchor, error)
        return Run(agent, replay, result[0], result[1], key)

    return jax.lax.fori_loop(0, updates // ROUNDS, act_and_learn, run)


@partial(jax.jit, static_argnums=0)
def evaluate(env: Any, agent: Agent, key: jax.Array) -> jax.Array:
    """The mean return of 64 greedy episodes."""

    def episode(key: jax.Array) -> jax.Array:
        def act(carry: tuple) -> tuple:
            _, total, key, obs, env_state = carry
            key, env_key = jax.random.split(key)
            action = agent.apply_fn(agent.params, obs[None]).argmax()
            obs, env_state, reward, terminated, truncated, _ = env.step(env_key, env_state, action)
            return terminated | truncated, total + reward, key, obs, env_state

        key, reset_key = jax.random.split(key)
        carry: tuple = (False, 0.0, key, *env.reset(reset_key))
        return jax.lax.while_loop(lambda carry: ~carry[0], act, carry)[1]

    return jax.vmap(episode)(jax.random.split(key, 64)).mean()


def train(buffer: Buffer, env: Any, steps: int, seed: int) -> Iterator[tuple[int, float]]:
    """Yields the env steps taken so far and the evaluation return, after each round."""
    updates = ROUNDS * max(steps // (ROUNDS * NUM_ENVS), 1)
    key, evaluation_key = jax.random.split(jax.random.key(seed))
    run = jax.jit(partial(start, buffer, env, updates))(key)
    # Donation lets the store be updated in place.
    advance = jax.jit(partial(train_round, buffer, env, updates), donate_argnums=0)
    for i in range(ROUNDS):
        run = advance(run)
        score = evaluate(env, run.agent, jax.random.fold_in(evaluation_key, i))
        yield int(run.agent.step) * NUM_ENVS, float(score)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--env", default="Breakout-MinAtar", help="a discrete-action gymnax env")
    parser.add_argument("--seed", type=int, default=0, help="random seed")
    parser.add_argument("--steps", type=int, default=480_000, help="env steps, over all envs")
    parser.add_argument("--plot", default="rainbow.png", help="where the learning curve goes")
    args = parser.parse_args()
    # A second run then skips compiling. JAX_COMPILATION_CACHE_DIR chooses another folder.
    cache = os.environ.get("JAX_COMPILATION_CACHE_DIR", platformdirs.user_cache_dir("jaxreplay"))
    jax.config.update("jax_compilation_cache_dir", cache)
    if args.steps < ROUNDS * NUM_ENVS:
        parser.error(f"--steps must be at least {ROUNDS * NUM_ENVS}")
    if args.env not in gymnax.registered_envs:
        parser.error(f"--env must be one of {', '.join(gymnax.registered_envs)}")
    env, params = gymnax.make(args.env)
    if not hasattr(env.action_space(params), "n"):
        parser.error(f"--env must have discrete actions, and {args.env} does not")

    buffer = Buffer(
        100_000,
        NUM_ENVS,
        view=Transitions(n_step=3, gamma=0.99),
        sampler=Priority(alpha=0.5),
        frames=Frames(),  # Each screen is stored once, not as both obs and next_obs.
    )
    curve = {}
    with tqdm(total=args.steps, unit="step", unit_scale=True) as bar:
        for steps, score in train(buffer, env, args.steps, args.seed):
            curve[steps] = score
            bar.set_postfix({"return": score}, refresh=False)
            bar.update(steps - bar.n)

    _, axes = plt.subplots(layout="constrained")
    axes.plot(list(curve), list(curve.values()), marker=".")
    axes.set(
        title=f"Prioritized 3-step DQN on {args.env}",
        xlabel="env steps",
        ylabel="evaluation return",
    )
    plt.savefig(args.plot)
    print(f"learning curve: {args.plot}")
    print(f"evaluation return: {score:.1f}")


if __name__ == "__main__":
    main()
