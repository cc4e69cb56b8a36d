"""Tells the formats apart, by what is in the file or folder."""

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxreplay.datasets import _groups, _hdf5, _memory, _minari, _npz, _parquet, _tianshou, _vault
from jaxreplay.datasets._recording import MINARI_ID, Arrays, Recording, in_numerical_order

_KNOWN = (
    "a Minari dataset, a LeRobot dataset, a flashbax Vault, an HDF5, .npz or Parquet file, or a "
    "folder of such files"
)
_SUFFIXES = {".npz": "npz", ".h5": "hdf5", ".hdf5": "hdf5", ".parquet": "parquet"}
_SIGNATURES = {b"PK": "npz", b"\x89HDF\r\n\x1a\n": "hdf5", b"PAR1": "parquet"}


def read(source: Any, named: list[str], files: contextlib.ExitStack) -> Recording:
    """The arrays of `source` can be read until `files` closes. `named` is what `fields` names."""
    if hasattr(source, "iterate_episodes"):
        return _minari.read(source)
    if not isinstance(source, str | os.PathLike):
        if not isinstance(source, Iterable) or isinstance(source, bytes):
            raise TypeError(
                "path must be a path, a Minari dataset or its id, a mapping of arrays, or an "
                f"iterable of such mappings; got {type(source).__name__}."
            )
        return _memory.read(source)
    path = Path(source).expanduser()
    if path.is_dir():
        return _read_folder(path)
    if path.exists():
        return _read_file(path, named, files)
    if isinstance(source, str) and re.fullmatch(MINARI_ID, source):
        return _read_folder(_minari.folder_of(source))
    raise FileNotFoundError(f"{path} does not exist. Give the path of {_KNOWN}.")


def _kind(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(64)
    for signature, kind in _SIGNATURES.items():
        if start.startswith(signature):
            return kind
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(
            f"{path} is a Git LFS pointer, not the data. In its repository, run: git lfs pull"
        )
    is_object_array = start.startswith(b"\x93NUMPY") and b"'|O'" in start
    if start.startswith(b"\x80") or is_object_array or {".pkl", ".pickle"} & {*path.suffixes}:
        raise ValueError(
            f"{path} looks like a pickle, which is never loaded. If you trust it, load it yourself "
            "and pass its arrays in a dict."
        )
    if _SUFFIXES.get(path.suffix.lower()) == "hdf5":
        return "hdf5"  # HDF5 allows other bytes in front of its signature.
    raise ValueError(f"{path} is not {_KNOWN}. Read it yourself, and pass its arrays in a dict.")


def _read_file(path: Path, named: list[str], files: contextlib.ExitStack) -> Recording:
    if path.name == "main_data.hdf5" and (path.parent / "metadata.json").is_file():
        return _read_folder(path.parent)
    if _kind(path) != "hdf5":
        return _read_member(path)
    file = files.enter_context(_hdf5.opened(path))
    opener = functools.partial(contextlib.nullcontext, file)
    if _tianshou.recognizes(file):
        return _tianshou.read(file, opener)
    return _groups.read(file, opener, named)


def _read_folder(folder: Path) -> Recording:
    if _vault.recognizes(folder):
        return _vault.read(folder, _json(folder / "metadata.json"))
    for data in (folder, folder / "data"):
        file = data / "metadata.json"
        if file.is_file() and "minari_version" in _json(file):
            return _minari.read_folder(data, _json(file))
    # flashbax keeps the runs of a Vault side by side, under its name.
    vaults = sorted(filter(_vault.recognizes, folder.iterdir()))
    if len(vaults) == 1:
        return _read_folder(vaults[0])
    if vaults:
        names = [vault.name for vault in vaults]
        raise ValueError(f"{folder} holds the Vaults {names}. Give the path of one of them.")
    if (info := folder / "meta" / "info.json").is_file():  # LeRobot's.
        features = _json(info).get("features", {})
        videos: Arrays = {n: _parquet.VIDEO for n, x in features.items() if x["dtype"] == "video"}
        recording = _read_files(folder / "data")
        return dataclasses.replace(recording, parts=(part | videos for part in recording.parts))
    return _read_files(folder)


def _read_files(folder: Path) -> Recording:
    """Every file in and below the folder, each an episode unless it says otherwise."""
    found = [path.relative_to(folder) for path in folder.rglob("*")]
    found = [path for path in found if not any(part.startswith(".") for part in path.parts)]
    marks = {("data", "metadata.json"), ("meta", "info.json")}
    if inner := sorted(str(path.parent.parent) for path in found if path.parts[-2:] in marks):
        raise ValueError(f"{folder} holds the datasets {inner}. Give the path of one of them.")
    names = [str(path) for path in found if path.suffix.lower() in _SUFFIXES]
    paths = [folder / name for name in sorted(names, key=in_numerical_order)]
    if not paths:
        raise ValueError(
            f"{folder} is not {_KNOWN}. What jaxreplay.save wrote is read by jaxreplay.load. For "
            "pickles and other formats, read the episodes yourself and pass them as dicts."
        )
    first = _read_member(paths[0])
    head = list(first.parts)
    rest: Iterator[Arrays] = (part for path in paths[1:] for part in _read_member(path).parts)
    # Tables that number their episodes may be cut anywhere.
    are_episodes = not any("episode_index" in part for part in head)
    return Recording(itertools.chain(head, rest), are_episodes, fields=first.fields)


def _read_member(path: Path) -> Recording:
    """Leaves no file open, since a folder may hold more than a process can open."""
    if (kind := _kind(path)) != "hdf5":
        return _npz.read(path) if kind == "npz" else Recording([_parquet.arrays(path)])
    with _hdf5.opened(path) as file:
        if _tianshou.recognizes(file):
            raise ValueError(f"{path} is a whole Tianshou buffer. Give its path, not its folder's.")
        recording = _groups.read(file, functools.partial(_hdf5.opened, path, checked=True))
        return dataclasses.replace(recording, parts=list(recording.parts))


def _json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
