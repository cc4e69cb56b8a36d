"""The time and extra memory of listing, loading and merging episodes. Linux only."""

import argparse
import itertools
import multiprocessing
import os
import re
import tempfile
import time
import warnings
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import gymnasium
import h5py
import jax
import numpy as np
import pyarrow as pa
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from pyarrow import parquet

from jaxreplay import datasets

Arrays = dict[str, np.ndarray]
# A step takes 2 kB with its `next_obs`, so 10,000 episodes make a store of 2 GB.
COUNTS, LENGTH, WIDTH = (1000, 10_000), 100, 250


def episodes(count: int) -> Iterator[Arrays]:
    random = np.random.default_rng(0)
    for _ in range(count):
        yield {
            "observations": random.integers(16, size=(LENGTH + 1, WIDTH)).astype(np.float32),
            "actions": random.random((LENGTH, 6), np.float32),
            "rewards": random.random(LENGTH, np.float32),
            "terminations": np.zeros(LENGTH, bool),
            "truncations": np.arange(LENGTH) == LENGTH - 1,
        }


def _flat(count: int) -> Arrays:
    parts = [
        x | {"observations": x["observations"][:-1], "next_observations": x["observations"][1:]}
        for x in episodes(count)
    ]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _write_hdf5(path: Path, count: int) -> None:
    with h5py.File(path, "w") as file:
        file.update(_flat(count))


def _write_npz(path: Path, count: int) -> None:
    # As `np.savez_compressed`, whose level of compression would take minutes to write.
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in _flat(count).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array)


def _write_parquet(path: Path, count: int) -> None:
    columns = {
        name: x if x.ndim == 1 else pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1])
        for name, x in _flat(count).items()
    }
    parquet.write_table(pa.table(columns), path)


def _write_groups(path: Path, count: int) -> None:
    with h5py.File(path, "w") as file:
        for i, episode in enumerate(episodes(count)):
            file.create_group(f"data/demo_{i}").update(episode)


def _write_folder(path: Path, count: int) -> None:
    path.mkdir()
    for i, episode in enumerate(episodes(count)):
        np.savez(path / f"episode_{i}.npz", allow_pickle=False, **episode)


def _write_minari(path: Path, count: int) -> None:
    spaces = (gymnasium.spaces.Box(0, 16, (width,)) for width in (WIDTH, 6))
    storage = MinariStorage.new(path, *spaces)
    storage.update_metadata({"dataset_id": "random-v0", "minari_version": "0.5.4"})
    storage.update_episodes(EpisodeBuffer(**episode) for episode in episodes(count))


WRITERS: dict[str, Callable[[Path, int], None]] = {
    "hdf5": _write_hdf5,
    "npz": _write_npz,
    "parquet": _write_parquet,
    "groups": _write_groups,
    "folder": _write_folder,
    "minari": _write_minari,
}


def _merge(path: Path, options: dict[str, Any]) -> Callable[[], Any]:
    is_even = datasets.episodes(path)["index"] % 2 == 0
    halves = [datasets.load(path, episodes=half, **options) for half in (is_even, ~is_even)]
    return lambda: datasets.merge(*halves, device=options["device"])


# Each prepares its call, which alone is measured.
WORK: dict[str, Callable[[Path, dict[str, Any]], Callable[[], Any]]] = {
    "load": lambda path, options: lambda: datasets.load(path, **options),
    "table": lambda path, _: lambda: datasets.episodes(path),
    "a tenth": lambda path, options: (
        lambda: datasets.load(path, episodes=lambda t: t["index"] % 10 == 0, **options)
    ),
    "merge": _merge,
}


def _measure(work: str, path: Path, num_envs: int | None, cpu_time: bool) -> tuple[float, int]:
    """The seconds, and the most bytes held beyond the stores. Compiling is included."""
    warnings.simplefilter("error", UserWarning)
    host = jax.devices("cpu")[0]
    datasets.load(list(episodes(1)), device=host)  # Starts JAX's compiler.
    call = WORK[work](path, {"num_envs": num_envs, "device": host})
    clock = time.process_time if cpu_time else time.perf_counter
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = memory("VmRSS"), clock()
    result = call()
    store = 0 if work == "table" else result[1].nbytes
    return clock() - start, memory("VmHWM") - before - store


def memory(entry: str) -> int:
    (kilobytes,) = re.findall(rf"{entry}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def in_new_process(fn: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loading", description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=WRITERS, default=list(WRITERS))
    parser.add_argument("--episodes", nargs="+", type=int, default=COUNTS)
    parser.add_argument("--num-envs", type=int, help="share the episodes out over this many envs")
    parser.add_argument("--folder", type=Path, help="on the disk to time; by default the temporary")
    parser.add_argument("--cpu-time", action="store_true", help="instead of wall-clock time")
    args = parser.parse_args()

    print(f"| Layout | Episodes | {' | '.join(WORK)} |")
    print("|---|--:|" + "--:|" * len(WORK))
    for layout, count in itertools.product(args.layouts, args.episodes):
        cells = []
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            path = Path(folder, "data")
            in_new_process(WRITERS[layout], path, count)
            os.sync()  # Or writing it back would compete with the first measurement.
            # Merging reads buffers, so the layout of the file does not matter.
            for work in list(WORK)[: None if layout == args.layouts[0] else -1]:
                seconds, extra = in_new_process(_measure, work, path, args.num_envs, args.cpu_time)
                cells.append(f"{seconds:.1f} s, {extra / 1e6:.0f} MB")
        print(f"| {layout} | {count:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
