"""Reads one file, whose format it detects from its contents."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxreplay.datasets._readers import layouts, npz, parquet, tianshou
from jaxreplay.datasets._readers.hdf5 import Hdf5
from jaxreplay.datasets._reading import Reading
from jaxreplay.datasets._recording import Part, Recording, is_within
from jaxreplay.datasets._sources import File, refuse_lfs_pointer

KNOWN = (
    "a Minari dataset, a LeRobot dataset, a flashbax Vault, a jaxreplay save, an HDF5, .npz or "
    "Parquet file, or a folder of such files"
)
_HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5")
SUFFIXES = (".npz", ".parquet", ".pq", ".parq", *_HDF5_SUFFIXES)
_NOT_SPACE = re.compile(r"\S")
_SIGNATURES = {b"PK": "npz", b"\x89HDF\r\n\x1a\n": "hdf5", b"PAR1": "parquet"}


def read(path: Path, reading: Reading) -> Recording:
    kind = _kind(path)
    file = File(path)
    if kind == "parquet":
        return Recording([Part(parquet.arrays(file, reading.spool))])
    if kind == "npz":
        return layouts.read(npz.arrays(file, reading.spool), reading)
    hdf5 = Hdf5(file, reading)
    if tianshou.recognizes(hdf5):
        return tianshou.read(hdf5)
    # In D4RL's files, `metadata` describes the policy that collected the data.
    arrays = {name: x for name, x in hdf5.arrays.items() if not is_within(name, "metadata")}
    recording = layouts.read(arrays, reading, hdf5.attributes)
    if recording.parts_are == "rows":
        for part in recording.parts:
            part.facts = lambda: hdf5.attributes("")
    return recording


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)


def signature(path: Path) -> str | None:
    start = _start(path)
    return next((kind for prefix, kind in _SIGNATURES.items() if start.startswith(prefix)), None)


def _kind(path: Path) -> str:
    if kind := signature(path):
        return kind
    refuse_lfs_pointer(path)
    start = _start(path)
    suffixes = {suffix.lower() for suffix in path.suffixes}
    is_object_array = start.startswith(b"\x93NUMPY") and b"'|O'" in start
    if start.startswith(b"\x80") or is_object_array or {".pkl", ".pickle"} & suffixes:
        raise ValueError(
            f"{path} looks like a pickle, which is never loaded. If you trust it, load it yourself "
            "and pass its arrays in a dict."
        )
    if {".csv", ".tsv"} & suffixes:
        separator = ", sep='\\t'" if ".tsv" in suffixes else ""
        raise ValueError(
            f"{path} is a CSV file. Pass pandas.read_csv({str(path)!r}{separator}) in its place."
        )
    if path.suffix.lower() in _HDF5_SUFFIXES:
        return "hdf5"  # HDF5 allows other bytes in front of its signature.
    raise ValueError(f"{path} is not {KNOWN}. Read it yourself, and pass its arrays in a dict.")


def read_json(path: Path) -> dict[str, Any]:
    if len(objects := list(read_json_lines(path))) != 1:
        raise ValueError(f"{path} is damaged: it has {len(objects)} JSON objects, not one.")
    return objects[0]


def read_json_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Yields its objects, however they are spread over lines."""
    refuse_lfs_pointer(path)
    data, decoder, position = path.read_bytes(), json.JSONDecoder(), 0
    try:
        text = data.decode(json.detect_encoding(data))
        while start := _NOT_SPACE.search(text, position):
            found, position = decoder.raw_decode(text, start.start())
            yield dict(found)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not Unicode text ({error}). Save it as UTF-8.") from error
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
