"""Reads Minari datasets. It never builds the env that their metadata names."""

import dataclasses
import errno
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay.datasets._readers import layouts
from jaxreplay.datasets._readers.hdf5 import Hdf5
from jaxreplay.datasets._readers.images import decode_images
from jaxreplay.datasets._reading import Reading
from jaxreplay.datasets._recording import (
    PADDED_INFOS,
    Arrays,
    Part,
    Recording,
    Unreadable,
    flatten,
    if_numeric,
    require,
)
from jaxreplay.datasets._sources import File, Lazy, RawArray, Spool, rows

_ARRAYS = ("observations", "actions", "rewards", "terminations", "truncations", "infos")
_JPEG = b"\xff\xd8\xff"


def folder_of(dataset_id: str) -> Path:
    folder = require("minari.storage").get_dataset_path(dataset_id)
    if not folder.is_dir():
        fix = f"If it is a published dataset, run: minari download {dataset_id}"
        if "/" not in dataset_id:  # All that Minari publishes have a namespace.
            fix = (
                "If it is a D4RL name, pass D4RL's HDF5 file or d4rl.qlearning_dataset(env). For "
                "the ids of Minari's versions, run: minari list remote"
            )
        raise FileNotFoundError(
            f"{dataset_id} is neither a path nor a Minari dataset on this machine. {fix}"
        )
    return folder


def read(
    folder: Path, metadata: dict[str, Any], reading: Reading, dataset: Any = None
) -> Recording:
    """Reads the episodes in `folder`, or those of them that a `MinariDataset` has."""
    numbers = (
        range(metadata.get("total_episodes", 0)) if dataset is None else dataset.episode_indices
    )
    if metadata.get("data_format", "hdf5") == "hdf5":
        parts = _from_hdf5(folder, metadata, numbers, reading)
    else:
        parts = _from_tables(folder, metadata, numbers, dataset, reading.spool)
    padded = {f"infos/{name}" for name in metadata.get(PADDED_INFOS, ())}

    def episodes() -> Iterator[Part]:
        steps = 0
        has_final: dict[bool, list[str]] = {True: [], False: []}
        try:
            for part in parts:
                steps += (length := part.arrays["rewards"].shape[0])  # type: ignore[union-attr]
                arrays = _as_steps(part.arrays, length, padded)
                if not reading.skips_part(part.name):
                    has_final[any(x.startswith("next_obs") for x in arrays)].append(part.name)
                yield dataclasses.replace(part, arrays=arrays)
        except (AssertionError, OSError, KeyError) as error:
            if getattr(error, "errno", None) == errno.ENOSPC:  # The spool's disk, not the dataset.
                raise
            raise ValueError(f"The Minari dataset in {folder} is damaged: {error!r}") from error
        if has_final[True] and (lacking := has_final[False]):
            raise ValueError(
                f"In {folder}, {lacking[0]} lacks its final observation, which the other episodes "
                f"have. To read those, pass skip={lacking[:100]}."
            )
        if steps < (
            total := metadata.get("total_steps", 0) if dataset is None else dataset.total_steps
        ):
            raise ValueError(
                f"Only {steps:,} of the {total:,} steps in {folder} were read. Before version 0.6, "
                "Minari does that with very long episodes in arrow and parquet: upgrade it."
            )

    return Recording(episodes(), "episodes", axes="T", is_continuous=True)


def _from_hdf5(
    folder: Path, metadata: dict[str, Any], numbers: Iterable[int], reading: Reading
) -> Iterator[Part]:
    file = Hdf5(File(folder / "main_data.hdf5"), reading)
    groups = layouts.by_group(file.arrays)
    image_shapes: dict[str, tuple[int, ...] | None] = {}
    for number in numbers:
        group = f"episode_{number}"
        if group not in groups:
            raise KeyError(group)
        arrays = {n: x for n, x in groups[group].items() if n.partition("/")[0] in _ARRAYS}
        for name, array in arrays.items():
            if metadata.get("jpeg_encoding", True) and name.startswith(_ARRAYS[:2]):
                read = functools.partial(file.read, f"{group}/{name}")
                if name not in image_shapes:
                    image_shapes[name] = _image_shape(read)
                if shape := image_shapes[name]:
                    with file.opened() as root:
                        length = len(root[f"{group}/{name}"])
                    decode = functools.partial(_decode, read)
                    array = Lazy((length, *shape), np.dtype(np.uint8), decode)
            arrays[name] = array
        yield Part(arrays, group, functools.partial(file.attributes, group))


def _image_shape(read: Any) -> tuple[int, ...] | None:
    """Returns the shape of an array's images, if its rows are JPEG files."""
    first = np.asarray(read(0))
    is_jpeg = first.ndim == 1 and first.dtype == np.uint8 and first[:3].tobytes() == _JPEG
    return (
        decode_images([first]).shape[1:] if is_jpeg and first[6:10].tobytes() == b"JFIF" else None
    )


def _decode(read: Any, index: slice) -> np.ndarray:
    return decode_images(read(index))


def _from_tables(
    folder: Path, metadata: dict[str, Any], numbers: Iterable[int], dataset: Any, spool: Spool
) -> Iterator[Part]:
    if dataset is not None:
        storage = dataset.storage
    elif {"observation_space", "action_space"} <= metadata.keys():
        parse = require("minari.serialization").deserialize_space
        spaces = parse(metadata["observation_space"]), parse(metadata["action_space"])
        kind = require("minari.dataset._storages").get_minari_storage(metadata["data_format"])
        storage = kind(folder, *spaces, bool(metadata.get("jpeg_encoding", True)))
    else:
        raise ValueError(
            f"The Minari dataset in {folder} lacks a space, and Minari would run the env that it "
            f"names to find it. If you trust the dataset, pass "
            f"minari.MinariDataset({str(folder)!r}) in place of the path."
        )
    # Minari decodes whole episodes, so each is read once and cached.
    for episode in storage.get_episodes(numbers):
        leaves = flatten({name: episode[name] for name in _ARRAYS}, lambda x: isinstance(x, list))
        arrays: Arrays = {name: if_numeric(np.atleast_1d(x)) for name, x in leaves.items()}
        for name, x in arrays.items():
            if isinstance(x, np.ndarray):
                arrays[name] = spool.keep([x], x.shape, x.dtype)
        facts = functools.partial(_table_facts, storage, episode["id"])
        yield Part(arrays, f"episode_{episode['id']}", facts)


def _table_facts(storage: Any, number: int) -> dict[str, Any]:
    return flatten(
        next(iter(storage.get_episode_metadata([number]))), lambda x: isinstance(x, list)
    )


def _as_steps(given: Arrays, length: int, padded: set[str]) -> Arrays:
    """Returns one row per step. An array with a row for the reset also gives a `next_` array."""

    def part(array: RawArray | Unreadable, start: int) -> RawArray | Unreadable:
        return array if isinstance(array, Unreadable) else rows(array, start, start + length)

    arrays = dict(given)
    for name, array in given.items():
        has_reset = getattr(array, "shape", ())[:1] == (length + 1,)
        if has_reset and name.startswith(("observations", "infos")):
            arrays[name] = part(array, 0)
            if name not in padded:
                arrays[f"next_{name}"] = part(array, 1)
    return arrays
