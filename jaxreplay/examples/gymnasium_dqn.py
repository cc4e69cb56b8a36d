"""Double DQN on a Gymnasium vector env, in a Python loop that saves as it goes.

Stop it with Ctrl-C and run the same command again: it resumes from there. After a kill it resumes
from its last save.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import platformdirs
from flax import serialization
from flax.training.train_state import TrainState
from tqdm import tqdm

from jaxreplay import Buffer, State, StatefulBuffer, Transition, Transitions
from jaxreplay.envs import GymnasiumAdapter

NUM_ENVS = 16
BATCH_SIZE = 128
ROUNDS = 20  # It evaluates and saves this many times.


class QNetwork(nn.Module):
    num_actions: int

    @nn.compact
    def __call__(self, obs: jax.Array) -> jax.Array:
        x = obs.reshape(len(obs), -1)
        for _ in range(2):
            x = nn.relu(nn.LayerNorm()(nn.Dense(64)(x)))
        # A duelling head: the gaps between actions are tiny beside the value of the state.
        value, advantage = nn.Dense(1)(x), nn.Dense(self.num_actions)(x)
        return value + advantage - advantage.mean(-1, keepdims=True)


class Agent(TrainState):
    target_params: Any


@jax.jit
def greedy(agent: Agent, obs: jax.Array) -> jax.Array:
    return agent.apply_fn(agent.params, obs).argmax(-1)


def learn(agent: Agent, batch: Transition) -> Agent:
    rows = jnp.arange(BATCH_SIZE)
    value = agent.apply_fn(agent.target_params, batch.next_obs)[rows, greedy(agent, batch.next_obs)]
    # The discount includes gamma. It is 0 after a termination, but not after a time limit.
    target = batch.reward + batch.discount * value

    def loss(params: Any) -> jax.Array:
        return optax.l2_loss(agent.apply_fn(params, batch.obs)[rows, batch.action], target).mean()

    agent = agent.apply_gradients(grads=jax.grad(loss)(agent.params))
    target_params = optax.incremental_update(agent.params, agent.target_params, 0.02)
    return agent.replace(target_params=target_params)


def evaluate(env: gymnasium.vector.VectorEnv, agent: Agent, seed: int) -> float:
    """The mean return of one greedy episode in each env."""
    obs, _ = env.reset(seed=seed)
    total = np.zeros(env.num_envs)
    playing = np.ones(env.num_envs, bool)
    while playing.any():
        obs, reward, terminated, truncated, _ = env.step(np.asarray(greedy(agent, obs)))
        total += playing * reward
        playing &= ~(terminated | truncated)
    return float(total.mean())


def save(folder: Path, replay: StatefulBuffer, agent: Agent, curve: dict[str, float]) -> None:
    # Each part is replaced atomically. A kill between the two leaves the replay a round ahead,
    # which is harmless. With no agent yet, the replay there is that of a run that starts over.
    folder.mkdir(parents=True, exist_ok=True)
    replay.save(folder / "replay", overwrite=not (folder / "agent").exists())
    (folder / "agent.tmp").write_bytes(serialization.to_bytes({"agent": agent, "curve": curve}))
    (folder / "agent.tmp").replace(folder / "agent")


def load(folder: Path, replay: StatefulBuffer, agent: Agent) -> tuple[Agent, dict[str, float]]:
    replay.load(folder / "replay")
    replay.end_episodes()  # The envs start afresh, so the episodes left open never go on.
    saved: Any = serialization.msgpack_restore((folder / "agent").read_bytes())
    return serialization.from_state_dict(agent, saved["agent"]), saved["curve"]


def train(name: str, steps: int, seed: int, folder: Path) -> dict[str, float]:
    """Returns the evaluation return after each round, keyed by the env steps taken."""
    env = GymnasiumAdapter(gymnasium.make_vec(name, NUM_ENVS))
    evaluation_env = gymnasium.make_vec(name, 64)
    buffer = Buffer(200_000, NUM_ENVS, view=Transitions(n_step=5, gamma=0.99))
    replay = StatefulBuffer(buffer, env.example, seed=seed)

    @replay.jit  # One compiled call stores the new steps, samples and learns.
    def sample_and_learn(state: State, key: jax.Array, agent: Agent) -> tuple[State, Agent]:
        return state, learn(agent, buffer.sample(state, key, BATCH_SIZE).data)

    updates = ROUNDS * max(steps // (ROUNDS * NUM_ENVS), 1)
    network = QNetwork(int(env.env.single_action_space.n))
    params = jax.jit(network.init)(jax.random.key(seed), env.example.obs[None])
    adam = optax.adam(optax.linear_schedule(2e-3, 0.0, updates))
    agent = Agent.create(apply_fn=network.apply, params=params, target_params=params, tx=adam)
    curve: dict[str, float] = {}
    if (folder / "agent").exists():
        agent, curve = load(folder, replay, agent)
        print(f"resumed from {folder} at step {agent.step * NUM_ENVS}: {len(replay)} steps stored")

    done = int(agent.step)
    rng = np.random.default_rng([seed, done])
    env.reset(seed=int(rng.integers(2**31)))
    with tqdm(initial=done * NUM_ENVS, total=steps, unit="step", unit_scale=True) as bar:
        try:
            for update in range(done + 1, updates + 1):
                explore = rng.random(NUM_ENVS) < np.interp(update, [0, updates / 5], [1.0, 0.1])
                random = rng.integers(network.num_actions, size=NUM_ENVS)
                step, mask = env.step(np.where(explore, random, greedy(agent, env.obs)))
                replay.add(step, mask)
                agent = sample_and_learn(agent)
                bar.update(NUM_ENVS)
                if update % (updates // ROUNDS) == 0:
                    score = evaluate(evaluation_env, agent, int(rng.integers(2**31)))
                    curve[str(update * NUM_ENVS)] = score
                    save(folder, replay, agent, curve)
                    bar.set_postfix({"return": score})
        except KeyboardInterrupt:  # Wherever it came, the buffer is whole.
            save(folder, replay, agent, curve)
            raise SystemExit(f"saved to {folder} at step {agent.step * NUM_ENVS}") from None
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--env", default="CartPole-v1", help="a discrete-action Gymnasium env")
    parser.add_argument("--seed", type=int, default=0, help="random seed")
    parser.add_argument("--steps", type=int, default=320_000, help="env steps, over all envs")
    parser.add_argument("--plot", default="gymnasium_dqn.png", help="where the learning curve goes")
    parser.add_argument("--saves", type=Path, default="saves", help="holds a folder for each run")
    args = parser.parse_args()
    # A second run then skips compiling. JAX_COMPILATION_CACHE_DIR chooses another folder.
    cache = os.environ.get("JAX_COMPILATION_CACHE_DIR", platformdirs.user_cache_dir("jaxreplay"))
    jax.config.update("jax_compilation_cache_dir", cache)
    if args.steps < ROUNDS * NUM_ENVS:
        parser.error(f"--steps must be at least {ROUNDS * NUM_ENVS}")
    if args.env not in gymnasium.registry:
        parser.error(f"--env must be one of {', '.join(gymnasium.registry)}")
    if not isinstance(gymnasium.make(args.env).action_space, gymnasium.spaces.Discrete):
        parser.error(f"--env must have discrete actions, and {args.env} does not")

    curve = train(args.env, args.steps, args.seed, args.saves / f"{args.env}-seed{args.seed}")
    steps, scores = zip(*sorted((int(at), score) for at, score in curve.items()), strict=True)

    _, axes = plt.subplots(layout="constrained")
    axes.plot(steps, scores, marker=".")
    axes.axhline(0, color="grey", linewidth=0.5)
    axes.set(title=f"DQN on {args.env}", xlabel="env steps", ylabel="evaluation return")
    plt.savefig(args.plot)
    print(f"learning curve: {args.plot}")
    print(f"evaluation return: {scores[-1]:.1f}")


if __name__ == "__main__":
    main()
