"""A small Ape-X: actor processes send rollouts of Gymnasium envs to a learner with priorities.

The learner's process owns the buffer. A thread for each actor adds what arrives on its pipe, and
answers with the newest weights. `Rate` makes either side wait when it is ahead. If an actor dies,
its episodes are truncated and the learner goes on with the others. The buffer is saved in the
background, and a run that was killed resumes from there, also at another ratio.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import signal
import threading
from concurrent.futures import Future
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import platformdirs
from flax import serialization
from tqdm import tqdm

from jaxreplay import Buffer, Closed, Priority, Rate, State, StatefulBuffer, Transitions
from jaxreplay.envs import GymnasiumAdapter

ENV = "CartPole-v1"
EPSILONS = (0.05, 0.3)  # One actor for each.
ENVS_PER_ACTOR = 8
ROLLOUT = 16
BATCH_SIZE = 128
ROWS_PER_STEP = 8  # By default.
GAMMA = 0.99
ROUNDS = 20  # It evaluates and saves this many times.

Weights = list[tuple[Any, Any]]


def q_values(weights: Weights, obs: Any) -> Any:
    """A duelling network. It runs in NumPy in the actors, which then need no device."""
    x = obs
    for matrix, bias in weights[:-1]:
        x = x @ matrix + bias
        x = x - x.mean(-1, keepdims=True)
        x = (x / ((x**2).mean(-1, keepdims=True) + 1e-6) ** 0.5).clip(0)
    x = x @ weights[-1][0] + weights[-1][1]
    return x[..., :1] + x[..., 1:] - x[..., 1:].mean(-1, keepdims=True)


def act(pipe: Connection, epsilon: float, seed: int) -> None:
    """An actor's process. It ends when the learner closes the pipe."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The learner handles Ctrl-C.
    env = GymnasiumAdapter(gymnasium.make_vec(ENV, ENVS_PER_ACTOR))
    env.reset(seed=seed)
    rng = np.random.default_rng(seed)
    with contextlib.suppress(EOFError, OSError):
        while True:
            weights = pipe.recv()
            rollout = []
            for _ in range(ROLLOUT):
                q = q_values(weights, env.obs)
                explore = rng.random(len(q)) < epsilon
                action = np.where(explore, rng.integers(q.shape[1], size=len(q)), q.argmax(-1))
                step, mask = env.step(action)
                # A step enters with its own TD error, and not with the largest priority.
                value = np.where(step.terminated, 0, q_values(weights, step.next_obs).max(-1))
                error = step.reward + GAMMA * value - q[np.arange(len(q)), action]
                rollout.append((step.replace(extras={"error": error}), mask))
            pipe.send(jax.tree.map(lambda *xs: np.stack(xs), *rollout))


class Learner:
    def __init__(self, updates: int, ratio: float, seed: int) -> None:
        env = GymnasiumAdapter(gymnasium.make_vec(ENV, 1))
        num_envs = len(EPSILONS) * ENVS_PER_ACTOR
        priority = Priority(alpha=0.5, initial=lambda row: row.data.extras["error"])
        self.replay = StatefulBuffer(
            Buffer(200_000, num_envs, view=Transitions(5, GAMMA), sampler=priority),
            env.example.replace(extras={"error": 0.0}),
            seed=seed,
            rate=Rate(ratio, min_size=1000, slack=4096),
        )
        rng = np.random.default_rng(seed)
        sizes = (len(env.example.obs), 64, 64, 1 + int(env.env.single_action_space.n))
        self.weights: Weights = [
            (jnp.asarray(rng.normal(0, a**-0.5, (a, b))), jnp.zeros(b))
            for a, b in itertools.pairwise(sizes)
        ]
        self.adam = optax.adam(optax.linear_schedule(2e-3, 0.0, updates))
        self.rest = self.weights, self.adam.init(self.weights)
        self.compiled = self.replay.jit(self.learn, rows=BATCH_SIZE)
        self.curve = np.zeros((0, 2))  # The env steps taken and the return, after each round.
        self.actors_left = len(EPSILONS)
        self.lock = threading.Lock()
        self.saving: Any = None

    def learn(self, state: State, key: jax.Array, weights: Weights, rest: Any) -> tuple[State, Any]:
        target, adam_state = rest
        batch = self.replay.buffer.sample(state, key, BATCH_SIZE)
        data, rows = batch.data, jnp.arange(BATCH_SIZE)
        value = q_values(target, data.next_obs)[rows, q_values(weights, data.next_obs).argmax(-1)]

        def loss(weights: Weights) -> tuple[jax.Array, jax.Array]:
            q = q_values(weights, data.obs)[rows, data.action]
            error = data.reward + data.discount * value - q
            return (batch.weight * error**2).mean(), error

        gradients, error = jax.grad(loss, has_aux=True)(weights)
        updates, adam_state = self.adam.update(gradients, adam_state)
        new: Any = optax.apply_updates(weights, updates)
        state = self.replay.buffer.update_priorities(state, batch.anchor, error)
        return state, (new, (optax.incremental_update(new, target, 0.02), adam_state))

    def update(self) -> None:
        """Waits while the actors are behind."""
        self.weights, self.rest = self.compiled(self.weights, self.rest)

    def save(self, folder: Path) -> None:
        """Actors and learner go on while the buffer is written. The agent follows it."""
        agent = serialization.to_bytes({"agent": (self.weights, self.rest), "curve": self.curve})

        def write_agent(saving: Future[None]) -> None:
            if not saving.exception():
                (folder / "agent.tmp").write_bytes(agent)
                (folder / "agent.tmp").replace(folder / "agent")

        if self.saving:
            self.saving.result()
        is_new = not (folder / "agent").exists()
        self.saving = self.replay.save(folder / "replay", overwrite=is_new, wait=False)
        self.saving.add_done_callback(write_agent)

    def load(self, folder: Path) -> None:
        self.replay.load(folder / "replay")
        self.replay.end_episodes()  # The envs start afresh.
        saved: Any = serialization.msgpack_restore((folder / "agent").read_bytes())
        agent = serialization.from_state_dict((self.weights, self.rest), saved["agent"])
        (self.weights, self.rest), self.curve = jax.device_put(agent), saved["curve"]

    def serve(self, pipe: Connection, number: int) -> None:
        """The thread for one actor. While `extend` waits, so does the actor."""
        envs = number * ENVS_PER_ACTOR + np.arange(ENVS_PER_ACTOR)
        try:
            while True:
                pipe.send(jax.device_get(self.weights))
                self.replay.extend(*pipe.recv(), env_ids=envs)
        except (EOFError, OSError):
            self.replay.end_episodes(env_ids=envs)
            tqdm.write(f"actor {number} died, and its episodes were truncated")
        except Closed:
            pass
        finally:
            pipe.close()
            with self.lock:
                self.actors_left -= 1
                if not self.actors_left:  # Or the learner would wait for ever.
                    self.replay.close()


def evaluate(env: gymnasium.vector.VectorEnv, weights: Weights, seed: int) -> float:
    """The mean return of one greedy episode in each env."""
    weights = jax.device_get(weights)
    obs, _ = env.reset(seed=seed)
    total = np.zeros(env.num_envs)
    playing = np.ones(env.num_envs, bool)
    while playing.any():
        obs, reward, terminated, truncated, _ = env.step(q_values(weights, obs).argmax(-1))
        total += playing * reward
        playing &= ~(terminated | truncated)
    return float(total.mean())


def train(steps: int, ratio: float, seed: int, folder: Path, kill: bool) -> np.ndarray:
    """Returns the env steps taken and the evaluation return, after each round."""
    per_round = max(steps * ROWS_PER_STEP // (BATCH_SIZE * ROUNDS), 1)
    learner = Learner(ROUNDS * per_round, ratio, seed)
    replay = learner.replay
    if (folder / "agent").exists():
        learner.load(folder)
        print(f"resumed from {folder} after round {len(learner.curve)}: {len(replay)} steps stored")
    updates = len(learner.curve) * per_round
    evaluation_env = gymnasium.make_vec(ENV, 64)
    context = multiprocessing.get_context("spawn")  # A fork of a process that runs JAX can hang.
    actors, threads = [], []
    with replay, tqdm(initial=updates, total=ROUNDS * per_round, unit="update") as bar:
        for number, epsilon in enumerate(EPSILONS):
            ours, theirs = context.Pipe()
            arguments = theirs, epsilon, (seed + updates) * len(EPSILONS) + number
            actors.append(context.Process(target=act, args=arguments, daemon=True))
            actors[-1].start()
            theirs.close()  # So that `recv` sees the end of the pipe if the actor dies.
            threads.append(threading.Thread(target=learner.serve, args=(ours, number)))
            threads[-1].start()
        with contextlib.suppress(Closed):
            while not replay.closed and updates < ROUNDS * per_round:
                if kill and updates == ROUNDS // 2 * per_round:
                    actors[0].kill()
                learner.update()
                bar.update()
                if (updates := updates + 1) % per_round == 0:
                    score = evaluate(evaluation_env, learner.weights, seed + updates)
                    learner.curve = np.vstack([learner.curve, (replay.stats().added, score)])
                    learner.save(folder)
                    bar.set_postfix({"return": score})
        if not learner.actors_left:
            raise SystemExit("all actors died")
    for thread, actor in zip(threads, actors, strict=True):
        thread.join()
        actor.join()
    return learner.curve


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0, help="random seed")
    parser.add_argument("--steps", type=int, default=240_000, help="env steps, at a ratio of 8")
    parser.add_argument("--ratio", type=float, default=ROWS_PER_STEP, help="rows sampled per step")
    parser.add_argument("--saves", type=Path, default="saves", help="holds a folder for each run")
    parser.add_argument("--plot", default="apex.png", help="where the learning curve goes")
    parser.add_argument("--kill", action="store_true", help="kill an actor halfway through")
    args = parser.parse_args()
    # A second run then skips compiling. JAX_COMPILATION_CACHE_DIR chooses another folder.
    cache = os.environ.get("JAX_COMPILATION_CACHE_DIR", platformdirs.user_cache_dir("jaxreplay"))
    jax.config.update("jax_compilation_cache_dir", cache)
    if args.steps < (fewest := ROUNDS * BATCH_SIZE // ROWS_PER_STEP):
        parser.error(f"--steps must be at least {fewest}")
    if args.ratio <= 0:
        parser.error("--ratio must be above 0")

    folder = args.saves / f"apex-seed{args.seed}"
    curve = train(args.steps, args.ratio, args.seed, folder, args.kill)

    _, axes = plt.subplots(layout="constrained")
    axes.plot(*curve.T, marker=".")
    axes.set(title=f"Ape-X on {ENV}", xlabel="env steps", ylabel="evaluation return")
    plt.savefig(args.plot)
    print(f"learning curve: {args.plot}")
    print(f"evaluation return: {curve[-1, 1]:.1f}")


if __name__ == "__main__":
    main()
