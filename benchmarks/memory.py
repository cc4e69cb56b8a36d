"""Time and memory of `datasets.open` and `Offload`, on more data than they may hold. Linux only."""

import argparse
import contextlib
import functools
import itertools
import os
import tempfile
import threading
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import videos
from benchmarks.loading import in_new_process, memory
from jaxreplay import (
    Buffer,
    Chunks,
    Frames,
    Offload,
    Priority,
    StatefulBuffer,
    Step,
    Transitions,
    datasets,
)

BATCH, ENVS, EPISODE, REPEATS = 32, 8, 500, 9
FRAMES = np.random.default_rng(0).integers(256, size=(251, 84, 84), dtype=np.uint8)


@contextlib.contextmanager
def _measured(title: str) -> Iterator[None]:
    """Prints the time, and the most memory that the whole process held apart from mapped files."""
    peak, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            peak[0] = max(peak[0], memory("RssAnon"))

    (thread := threading.Thread(target=watch)).start()
    start = time.perf_counter()
    try:
        yield
    finally:
        done.set()
        thread.join()
    print(f"| {title} | {time.perf_counter() - start:.1f} s, {peak[0] / 1e6:.0f} MB |", flush=True)


def _medians(calls: dict[str, Callable[[], Any]], steps: int) -> dict[str, float]:
    """Each one's seconds for a call, from runs that alternate."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(REPEATS + 1):
        for name, call in calls.items():
            start = time.perf_counter()
            for _ in range(steps):
                call()
            times[name].append((time.perf_counter() - start) / steps)
    return {name: float(np.median(x[1:])) for name, x in times.items()}


def _write_images(path: Path, scale: float) -> None:
    import h5py

    images = np.random.default_rng(0).integers(256, size=(200, 128, 128, 3), dtype=np.uint8)
    with h5py.File(path, "w") as file:
        for i in range(max(round(scale * 10e9 / images.nbytes), 1)):
            arrays = {"obs/image": images, "obs/state": np.ones((200, 9), np.float32)}
            file.create_group(f"data/demo_{i}").update(arrays | {"actions": np.ones((200, 7), "f")})
    with path.open("rb") as file:  # So that the first batch comes from the disk.
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _first_batch(path: Path) -> None:
    with _measured(f"`open` and a first batch, {path.stat().st_size / 1e9:.1f} GB of HDF5 images"):
        jax.block_until_ready(datasets.open(path).sample(BATCH))


def hdf5(folder: Path, args: argparse.Namespace) -> None:
    in_new_process(_write_images, folder / "demos.hdf5", args.scale)
    in_new_process(_first_batch, folder / "demos.hdf5")


def video(folder: Path, args: argparse.Namespace) -> None:
    for codec in [] if args.lerobot else videos.CODECS:
        videos.write(folder / codec, codec, max(round(300 * args.scale), 4))
    for dataset in [args.lerobot] if args.lerobot else sorted(folder.iterdir()):
        seconds = _medians(videos.readers(dataset, BATCH), 2)
        cells = (f"{name} {BATCH / x:.0f}" for name, x in seconds.items())
        print(f"| Random frames a second, {dataset.name} | {'; '.join(cells)} |", flush=True)


def batches(folder: Path, args: argparse.Namespace) -> None:
    """The learner takes 1.25 times as long as the decoding, and sleeps as if on an accelerator."""
    videos.write(folder, "AV1", max(round(300 * args.scale), 40))
    view = Chunks({"obs": [-1, 0], "action": range(16)})
    plain, ahead = (datasets.open(folder, view=view, prefetch=n).batches(16) for n in (0, 2))
    decoding = _medians({"next": plain.__next__}, 1)["next"]
    waits = []
    for _ in range(41):
        start = time.perf_counter()
        jax.block_until_ready(next(ahead))
        waits.append(time.perf_counter() - start)
        time.sleep(1.25 * decoding)
    share = np.mean(waits[1:]) / (np.mean(waits[1:]) + 1.25 * decoding)
    print(f"| `batches` from video: the share of the time that a learner waits | {share:.1%} |")


def _open_many(folder: Path, sources: int, episodes: int) -> None:
    title = f"`open` and 20 batches, {sources} x {episodes:,} episodes with a video each"
    with _measured(title):
        replay = datasets.open(*[folder] * sources, episodes=range(sources * episodes))
        for _ in range(20):
            replay.sample(BATCH)
    print(f"| Open files then | {len(os.listdir('/proc/self/fd'))} |", flush=True)


def many(folder: Path, args: argparse.Namespace) -> None:
    few = max(round(100 * args.scale), 1)
    for episodes in (few, 10 * few):
        videos.write(folder / str(episodes), "H.264", 20, episodes, size=(96, 128))
    for sources, episodes in ((1, few), (1, 10 * few), (10, few)):
        in_new_process(_open_many, folder / str(episodes), sources, episodes)


def _steps(start: int, length: int) -> Step:
    t = start + np.arange(length)[:, None] + 7 * np.arange(ENVS)
    return Step(
        obs=FRAMES[t % len(FRAMES)],
        action=np.zeros(t.shape, np.int32),
        reward=np.ones(t.shape, np.float32),
        terminated=t % EPISODE == EPISODE - 1,
        next_obs=FRAMES[(t + 1) % len(FRAMES)],
    )


def _torchrl(folder: Path, capacity: int) -> dict[str, Callable[..., None]]:
    """Draws indices and reads their stacks: from the storage, or from its bare tensors."""
    import torch
    from tensordict import TensorDict
    from torchrl import data

    torch.set_num_threads(1)
    storage = data.LazyMemmapStorage(capacity, scratch_dir=folder)
    buffer = data.PrioritizedReplayBuffer(alpha=0.6, beta=0.4, storage=storage, batch_size=BATCH)

    def extend(step: Step) -> None:
        names = ("obs", "action", "reward", "terminated")
        buffer.extend(
            TensorDict({x: torch.from_numpy(getattr(step, x)) for x in names}, [len(step.obs)])
        )

    for start in range(0, capacity // ENVS, 256):
        extend(jax.tree.map(np.concatenate, _steps(start, 256)))
    whole = {name: x.as_subclass(torch.Tensor) for name, x in storage[:].items()}
    offsets = ENVS * torch.arange(-3, 4)
    gammas = 0.99 ** torch.arange(3)

    def step(added: Step, bare: bool) -> None:
        extend(added)
        index, _ = buffer.sampler.sample(storage, BATCH)
        # The window of 7 steps around each index, and which of them are in the index's episode.
        rows = (index[:, None] + offsets) % capacity
        ends = whole["terminated"][rows]
        episode = ends.cumsum(1) - ends.long()
        inside = episode == episode[:, 3:4]
        first, last = inside.long().argmax(1, True), (inside * torch.arange(7)).argmax(1, True)
        stacks = torch.cat([torch.arange(-3, 1) + 3, torch.arange(-3, 1)]).expand(BATCH, 8).clone()
        stacks[:, 4:] += last
        at = rows.gather(1, stacks.clamp(min=first)).ravel()
        # `index_select` copies whole rows, and is several times as fast as the storage's indexing.
        whole["obs"].index_select(0, at) if bare else storage[at]
        whole["action"].index_select(0, index)
        buffer.update_priority(index, (whole["reward"][rows] * inside)[:, 3:6] @ gammas)

    return {
        "TorchRL": functools.partial(step, bare=False),
        "TorchRL, bare tensors": functools.partial(step, bare=True),
    }


def _filled(folder: Path, nbytes: float) -> tuple[StatefulBuffer, list[Step]]:
    """Returns a full buffer, and steps that continue its episodes and so share their frames."""
    capacity = ENVS * max(round(nbytes / FRAMES[0].nbytes / ENVS), 256)
    buffer = Buffer(capacity, ENVS, view=Transitions(3), frames=Frames(4), sampler=Priority())
    example = jax.tree.map(lambda x: x[0, 0], _steps(0, 1))
    replay = StatefulBuffer(buffer, example, offload=Offload("obs", folder))
    starts = range(0, capacity // ENVS, 256)
    for start in starts:
        replay.extend(_steps(start, 256))
    later = _steps(starts[-1] + 256, len(FRAMES))
    return replay, [jax.tree.map(lambda x, t=t: x[t], later) for t in range(len(FRAMES))]


def _train(replay: StatefulBuffer, step: Step) -> None:
    replay.add(step)
    batch = replay.sample(BATCH)
    batch.data.next_obs.block_until_ready()
    replay.update_priorities(batch.anchor, batch.data.reward)


def _frames(folder: Path, scale: float) -> None:
    with _measured(f"Adding {8 * scale:.1f} GB of frames to a folder"):
        replay, added = _filled(folder / "scratch", 8e9 * scale)
    with _measured("Add, sample and update, 1,000 times"):
        for step in itertools.islice(itertools.cycle(added), 1000):
            _train(replay, step)
    with _measured("Saving"):
        replay.save(folder / "save")
    with _measured("Loading"):
        replay.load(folder / "save")


def frames(folder: Path, args: argparse.Namespace) -> None:
    in_new_process(_frames, folder, args.scale)


def cached(folder: Path, args: argparse.Namespace) -> None:
    """Stores of 0.5 GB, which stay in the page cache."""
    replay, added = _filled(folder / "ours", 5e8 * args.scale)
    steps: dict[str, Callable[..., None]] = {"`Offload`": functools.partial(_train, replay)}
    steps |= _torchrl(folder / "theirs", replay.buffer.capacity)
    os.sync()
    for _ in range(replay.buffer.capacity // BATCH):  # Until nearly every page is mapped.
        for call in steps.values():
            call(added[0])
    sources = {name: map(call, itertools.cycle(added)) for name, call in steps.items()}
    seconds = _medians({name: x.__next__ for name, x in sources.items()}, 200)
    cells = (f"{name} {1e3 * x:.2f} ms" for name, x in seconds.items())
    print(f"| Add, sample and update, cached | {'; '.join(cells)} |", flush=True)


def atari(folder: Path, args: argparse.Namespace) -> None:
    """Frames of random play, preprocessed as usual. It counts the host's allocations."""
    import ale_py

    length = max(round(2000 * args.scale), 50)
    cells = []
    for game in ("pong", "breakout", "seaquest", "ms_pacman", "montezuma_revenge"):
        env = ale_py.AtariVectorEnv(game, 1, stack_num=1)
        env.reset(seed=0)
        env.action_space.seed(0)
        obs = np.stack([env.step(env.action_space.sample())[0][0, 0] for _ in range(length)])
        replay = StatefulBuffer(Buffer(length), obs[0], offload=Offload("item", compress=True))
        replay.extend(np.zeros_like(obs))  # Compiles.
        tracemalloc.start()
        replay.extend(obs)
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        np.testing.assert_array_equal(replay.contents().data, obs)
        cells.append(f"{game} {held / obs.nbytes:.2f}")
    print(f"| `compress=True`, share of the bytes | {'; '.join(cells)} |", flush=True)


WORK = {work.__name__: work for work in (hdf5, video, batches, many, frames, cached, atari)}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument(
        "--scale", type=float, default=1.0, help="of the data; 1 needs 25 GB of disk"
    )
    parser.add_argument("--folder", type=Path, help="on the disk to time; by default the temporary")
    parser.add_argument("--lerobot", type=Path, help="a dataset, for its first episode")
    args = parser.parse_args(argv)
    print("| Work | Result |\n|---|---|", flush=True)
    for name in args.only:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            WORK[name](Path(folder), args)


if __name__ == "__main__":
    main()
