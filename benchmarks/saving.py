"""Times `save`, first and again after 1% more steps, against hashing and writing the same bytes."""

import argparse
import contextlib
import hashlib
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np

import jaxreplay
from jaxreplay import Buffer, Frames, State, Step

NUM_ENVS = 64
_IMAGE, _VECTOR = np.zeros((84, 84), np.uint8), np.zeros(17, np.float32)
STORES: dict[str, tuple[Step, Frames | None]] = {
    "images": (Step(_IMAGE, np.int32(0), np.float32(0)), None),
    "frames": (Step(_IMAGE, np.int32(0), np.float32(0), next_obs=_IMAGE), Frames(4)),
    "vectors": (Step(_VECTOR, _VECTOR[:6], np.float32(0), next_obs=_VECTOR), None),
}
HASH, WRITE = "Hash the store's bytes", "Hash them and write one synced file"
FIRST, AGAIN, UNVERIFIED = "First save", "Save again", "Save again, `verify=False`"
TARGETS = {FIRST: (WRITE, 1.5), AGAIN: (HASH, 2.0), UNVERIFIED: (HASH, 0.5)}


class Run:
    """A full buffer of random steps, which goes on 1% at a time."""

    def __init__(self, example: Step, frames: Frames | None, nbytes: float) -> None:
        trial = Buffer(1000 * NUM_ENVS, NUM_ENVS, frames=frames)
        per_thousand = jax.eval_shape(lambda: trial.init(example)).nbytes
        length = max(100, round(1000 * nbytes / per_thousand))
        self.buffer = Buffer(length * NUM_ENVS, NUM_ENVS, frames=frames)
        self.state: State = self.buffer.init(example)
        self._example, self._steps, self._random = example, length // 100, np.random.default_rng(0)
        self._extend = jax.jit(self.buffer.extend, donate_argnums=0)
        self._last_obs = self._noise(example.obs)[-1:]
        for _ in range(length // self._steps + 1):
            self.advance()

    def _noise(self, like: np.ndarray) -> np.ndarray:
        shape = (self._steps, NUM_ENVS, *like.shape)
        return self._random.integers(256, size=shape, dtype=np.uint8).astype(like.dtype)

    def advance(self) -> None:
        steps = jax.tree.map(self._noise, self._example)
        if steps.next_obs is not None:
            steps = steps.replace(obs=np.concatenate([self._last_obs, steps.next_obs[:-1]]))
            self._last_obs = steps.next_obs[-1:]
        self.state = jax.block_until_ready(self._extend(self.state, steps))


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@contextlib.contextmanager
def _watching_memory(seen: list[int]) -> Iterator[None]:
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            seen.append(_resident_bytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _hash(arrays: list[np.ndarray]) -> None:
    for array in arrays:
        hashlib.sha256(array.data)


def _hash_and_write(arrays: list[np.ndarray], file: Path) -> None:
    _hash(arrays)
    with file.open("wb") as stream:
        for array in arrays:
            stream.write(array.data)
        stream.flush()
        os.fsync(stream.fileno())


def _repeat(run: Run, parent: Path | None, clock: Callable[[], float]) -> dict[str, float]:
    """The seconds of each work, in a new folder."""
    seconds = {}

    @contextlib.contextmanager
    def timed(work: str) -> Iterator[None]:
        start = clock()
        yield
        seconds[work] = clock() - start

    with tempfile.TemporaryDirectory(dir=parent) as folder:
        arrays = jax.device_get(jax.tree.leaves(run.state))
        with timed(HASH):
            _hash(arrays)
        with timed(WRITE):
            _hash_and_write(arrays, Path(folder, "bytes"))
        del arrays  # On a CPU these are views, and would make the next update copy the store.
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        for work in TARGETS:
            with timed(work):
                jaxreplay.save(folder, run.buffer, run.state, verify=work != UNVERIFIED)
            run.advance()
    return seconds


def _extra_memory(run: Run, parent: Path | None) -> int:
    """The most that the process grows by in its first saves, compilation included."""
    seen = [before := _resident_bytes()]
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        for _ in range(2):
            with _watching_memory(seen):
                jaxreplay.save(folder, run.buffer, run.state)
            run.advance()
    return max(seen) - before


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.saving", description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.0, help="the size of the store")
    parser.add_argument("--store", choices=STORES, default="images", help="what a step holds")
    parser.add_argument("--repeats", type=int, default=5, choices=range(1, 20), metavar="1..19")
    parser.add_argument("--folder", type=Path, help="on the disk to time; by default the temporary")
    parser.add_argument("--cpu-time", action="store_true", help="instead of wall-clock time")
    args = parser.parse_args()

    run = Run(*STORES[args.store], args.gigabytes * 1e9)
    extra, nbytes = _extra_memory(run, args.folder), run.state.nbytes
    clock = time.process_time if args.cpu_time else time.perf_counter
    repeats = [_repeat(run, args.folder, clock) for _ in range(args.repeats)]

    print(f"{nbytes / 1e9:.2f} GB of {args.store}, medians of {args.repeats} repeats.\n")
    print("| Work | Cost | Ratio | To | Target |\n|---|--:|--:|---|--:|")
    for work in repeats[0]:
        cells = " | |"
        if work in TARGETS:
            floor, target = TARGETS[work]
            ratio = statistics.median(times[work] / times[floor] for times in repeats)
            cells = f"{ratio:.2f} | {floor} | {target}"
        print(f"| {work} | {statistics.median(times[work] for times in repeats):.2f} s | {cells} |")
    print(f"| Extra host memory | {extra / 1e6:.0f} MB | {extra / nbytes:.2f} | The store | 0.25 |")


if __name__ == "__main__":
    main()
