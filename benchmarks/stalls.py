"""The longest wait of an actor's `add`, while other threads save, compile or read a slow disk."""

import argparse
import contextlib
import functools
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import report
from jaxreplay import Buffer, Offload, State, StatefulBuffer, Step, Transitions
from jaxreplay._external.rings import MappedRing

ACTOR_HZ, LEARNER_HZ, BATCH = 100, 20, 8
SLOW_READ_SECONDS = 0.3
_FRAMES = np.random.default_rng(0).integers(256, size=(64, 224, 224, 3), dtype=np.uint8)


def _steps(at: Any) -> Step:
    joints = np.ones((*np.shape(at), 7), np.float32)
    return Step({"pixels": _FRAMES[at], "joints": joints}, joints)


def _full(nbytes: float, **options: Any) -> StatefulBuffer:
    blocks = max(round(nbytes / _FRAMES.nbytes), 1)
    buffer = Buffer(blocks * len(_FRAMES), view=Transitions())
    replay = StatefulBuffer(buffer, _steps(0), **options)
    for _ in range(blocks):
        replay.extend(_steps(np.arange(len(_FRAMES))))
    replay.warm_up(BATCH)
    return replay


@contextlib.contextmanager
def _repeating(call: Callable[[], object], hertz: float) -> Iterator[list[float]]:
    """Calls it in a thread, and yields the seconds that each call took."""
    done, seconds = threading.Event(), []

    def loop() -> None:
        while not done.is_set():
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
            done.wait(1 / hertz - seconds[-1])

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(loop)
        try:
            yield seconds
        finally:
            done.set()
    running.result()


def _row(name: str, replay: StatefulBuffer, work: Callable[[], object]) -> None:
    with (
        _repeating(lambda: jax.block_until_ready(replay.sample(BATCH)), LEARNER_HZ),
        _repeating(functools.partial(replay.add, _steps(0)), ACTOR_HZ) as waits,
    ):
        start = time.perf_counter()
        work()
        seconds = time.perf_counter() - start
    cells = f"{seconds:.2f}", f"{1000 * max(waits):.0f}", f"{max(waits) / seconds:.3f}"
    print(report.line([name, *cells]), flush=True)


def _loss(weights: list[jax.Array], batch: Step) -> jax.Array:
    x = batch.obs["pixels"][:, ::4, ::4] / 255
    for kernel in weights:
        axes = ("NHWC", "HWIO", "NHWC")
        x = jnp.tanh(jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, axes))
        x = (x - x.mean()) / x.std()
    return ((x.mean((1, 2)) - batch.action[:, :3]) ** 2).mean()


def _first_update(replay: StatefulBuffer, is_offloaded: bool) -> None:
    weights = [np.full((3, 3, 3, 3), 0.1, np.float32)] * 24

    def learn(state: State, key: jax.Array) -> tuple[State, Any]:
        return state, jax.grad(_loss)(weights, replay.buffer.sample(state, key, 2).data)

    if is_offloaded:
        jax.block_until_ready(jax.jit(jax.grad(_loss))(weights, replay.sample(2).data))
    else:
        jax.block_until_ready(replay.jit(learn)())


def _save(replay: StatefulBuffer, folder: str) -> None:
    saving: Any = replay.save(folder, wait=False)
    saving.result()


def _saves_and_compiling(place: str, nbytes: float, offload: Offload | None) -> None:
    with _full(nbytes, offload=offload) as replay, tempfile.TemporaryDirectory() as folder:
        _row(f"{place}: nothing else", replay, lambda: time.sleep(nbytes / 2e8))
        for which in ("a first", "a later"):
            _row(f"{place}: {which} save", replay, lambda: _save(replay, folder))
        compiling = functools.partial(_first_update, replay, offload is not None)
        _row(f"{place}: the learner's first call", replay, compiling)
    with _full(5 * nbytes, offload=offload) as replay, tempfile.TemporaryDirectory() as folder:
        _row(f"{place}: a first save of five times as much", replay, lambda: _save(replay, folder))


def _slow_disk(nbytes: float) -> None:
    read = MappedRing.read

    def slow(ring: MappedRing, slots: np.ndarray) -> np.ndarray:
        time.sleep(SLOW_READ_SECONDS * len(slots) / (2 * BATCH))
        return read(ring, slots)

    with tempfile.TemporaryDirectory() as folder:
        replay = _full(nbytes, offload=Offload("obs/pixels", folder), prefetch=3)
        with mock.patch.object(MappedRing, "read", slow), replay:
            name = f"In files: prefetched batches that take {SLOW_READ_SECONDS} s each"
            _row(name, replay, lambda: time.sleep(nbytes / 4e7))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stalls", description=__doc__)
    parser.add_argument("--megabytes", type=float, default=400, help="of frames in the store")
    nbytes = 1e6 * parser.parse_args(argv).megabytes
    print("| While | It takes, s | Longest `add`, ms | Share |\n|---|--:|--:|--:|")
    _saves_and_compiling("On the device", nbytes, None)
    _saves_and_compiling("Offloaded", nbytes, Offload("obs/pixels"))
    _slow_disk(nbytes)


if __name__ == "__main__":
    main()
