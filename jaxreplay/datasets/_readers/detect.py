"""Chooses the reader for a source."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxreplay.datasets import _tasks
from jaxreplay.datasets._dataset import Dataset
from jaxreplay.datasets._readers import (
    buffers,
    files,
    folders,
    lerobot,
    lerobot_metadata,
    memory,
    minari,
    saves,
    vault,
)
from jaxreplay.datasets._reading import Reading
from jaxreplay.datasets._recording import MINARI_ID, Recording


def read(source: Any, reading: Reading, options: dict[str, Any]) -> Recording | Dataset:
    """Opens `source`. This package's own buffers and saves are datasets already.

    `options` are those that the caller gave for the new `Buffer`.
    """
    if buffers.recognizes(source):
        return buffers.read(source, reading)
    if hasattr(source, "iterate_episodes"):
        storage = source.storage
        return minari.read(Path(storage.data_path), storage.metadata, reading, source)
    if not isinstance(source, str | os.PathLike):
        if not (memory.is_group(source) or isinstance(source, Iterable)) or type(source) is bytes:
            raise TypeError(
                "path must be a path, a Minari dataset or its id, a mapping of arrays or an "
                "iterable of them, a (buffer, state) pair or a StatefulBuffer; got "
                f"{type(source).__name__}."
            )
        return memory.read(source, reading)
    path = Path(source).expanduser()
    if not path.exists():
        if not (isinstance(source, str) and re.fullmatch(MINARI_ID, source)):
            raise FileNotFoundError(f"{path} does not exist. Give the path of {files.KNOWN}.")
        path = minari.folder_of(source)
    if path.name == "main_data.hdf5" and _minari_metadata(path.parent):
        path = path.parent
    if saves.recognizes(path):
        return saves.read(path, reading, options)
    return _read_folder(path, reading) if path.is_dir() else files.read(path, reading)


def tasks(source: Any) -> list[str] | None:
    """Reads only the texts of a source's tasks."""
    if buffers.recognizes(source):
        return _tasks.of_buffer(source[0] if isinstance(source, tuple | list) else source.buffer)()
    is_path = isinstance(source, str | os.PathLike)
    return lerobot_metadata.tasks(Path(source).expanduser()) if is_path else None


def _minari_metadata(folder: Path) -> dict[str, Any] | None:
    """A `metadata.json` may also be the user's own, with any contents."""
    if not (path := folder / "metadata.json").is_file():
        return None
    is_certain = (folder / "main_data.hdf5").exists() or b'"minari_version"' in path.read_bytes()
    with contextlib.suppress(*() if is_certain else (ValueError,)):
        if "minari_version" in (metadata := files.read_json(path)):
            return metadata
    return None


def _is_zarr(folder: Path) -> bool:
    return (folder / ".zgroup").is_file() or (folder / "zarr.json").is_file()


def _read_folder(folder: Path, reading: Reading) -> Recording:
    if vault.recognizes(folder):
        return vault.read(folder, files.read_json(folder / "metadata.json"))
    for data in (folder, folder / "data"):
        if metadata := _minari_metadata(data):
            return minari.read(data, metadata, reading)
    if lerobot.recognizes(folder):
        return lerobot.read(folder, reading)
    if _is_zarr(folder):
        raise ValueError(
            f"{folder} is a zarr store. Pass zarr.open({str(folder)!r}, mode='r') in its place."
        )
    found = folders.walk(folder, reading)
    below = {parent for path in found for parent in path.relative_to(folder).parents[:-1]}
    tests = (vault.recognizes, lerobot.recognizes, saves.recognizes, _is_zarr)
    inner = sorted(
        x
        for x in below
        if any(test(folder / x) for test in tests) or _minari_metadata(folder / x / "data")
    )
    inner = [x for x in inner if set(x.parents).isdisjoint(inner)]
    if len(inner) == 1 and vault.recognizes(folder / inner[0]):  # flashbax adds a folder per run.
        return _read_folder(folder / inner[0], reading)
    if inner:
        raise ValueError(
            f"{folder} holds the datasets {[x.as_posix() for x in inner]}. Give the path of one of "
            "them, or pass several to datasets.merge."
        )
    return folders.read(folder, found, reading)
