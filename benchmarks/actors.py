"""What an actor's `add` costs in a shared buffer, and the replay ratio that threads end with."""

import argparse
import contextlib
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from benchmarks.timing import OURS, Builders, Runner, measure
from jaxreplay import Buffer, Closed, Rate, StatefulBuffer, Step, Transitions

ACTORS, ENVS, BATCH, ROLLOUT = 8, 8, 256, 16
RATE = Rate(8, min_size=1000, slack=4096)


def _steps(*shape: int) -> Step:
    obs, action = (np.ones((*shape, width), np.float32) for width in (17, 6))
    return Step(obs, action, np.ones(shape, np.float32), np.zeros(shape, bool), next_obs=obs)


def _replay(num_envs: int, scale: float, rate: Rate | None = None) -> StatefulBuffer:
    buffer = Buffer(num_envs * max(round(1e6 * scale / num_envs), 64), num_envs, view=Transitions())
    return StatefulBuffer(buffer, _steps(), rate=rate)


def _actors_in_turn(method: str, num_envs: int, scale: float) -> Runner:
    """Waits at the end for every step to be stored, since `add` may defer that."""
    replay, calls = _replay(num_envs, scale), max(round(1000 * scale), 1)
    steps = _steps(ENVS) if method == "add" else _steps(ROLLOUT, ENVS)
    env_ids = np.arange(num_envs).reshape(-1, ENVS) if num_envs > ENVS else [None]

    def run() -> int:
        for i in range(calls):
            getattr(replay, method)(steps, env_ids=env_ids[i % len(env_ids)])
        return replay.size()

    return Runner(run, calls, lambda size: np.testing.assert_array_less(0, size))


def _threads(scale: float) -> str:
    replay, steps = _replay(ACTORS * ENVS, scale, RATE), _steps(ENVS)
    batches = max(round(3000 * scale), 1)

    def act(env_ids: np.ndarray) -> int:
        added = 0
        with contextlib.suppress(Closed):
            while True:
                replay.add(steps, env_ids=env_ids)
                added += ENVS
        return added

    with ThreadPoolExecutor(ACTORS) as pool, replay:
        actors = [pool.submit(act, ids) for ids in np.arange(ACTORS * ENVS).reshape(-1, ENVS)]
        start = time.perf_counter()
        for _ in range(batches):
            jax.block_until_ready(replay.sample(BATCH))
        seconds = time.perf_counter() - start
    added = sum(actor.result() for actor in actors)
    ahead = batches * BATCH - RATE.rows_per_step * (added - RATE.min_size)
    return (
        f"{ACTORS} threads added {added:,} steps and the learner drew {batches:,} batches in "
        f"{seconds:.1f} s, compiling included. It ended {ahead:,.0f} rows ahead, with {RATE}."
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.actors", description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="shrink stores and runs")
    args = parser.parse_args(argv)
    sizes = {OURS: ENVS} | {f"{OURS}, {n}": n for n in (ACTORS * ENVS, 512, 4096)}
    print(f"| µs a call, for {ENVS} envs of | {' | '.join(f'{n:,}' for n in sizes.values())} |")
    print("|---|" + "--:|" * len(sizes))
    for method in ("add", "extend"):
        build = functools.partial(_actors_in_turn, method, scale=args.scale)
        builders: Builders = {name: functools.partial(build, n) for name, n in sizes.items()}
        results = measure(builders, 9).results.values()
        print(f"| `{method}` | {' | '.join(f'{x.microseconds:.0f}' for x in results)} |")
    print("\n" + _threads(args.scale))


if __name__ == "__main__":
    main()
