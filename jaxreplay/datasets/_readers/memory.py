"""Reads Python objects: a mapping of arrays, a zarr group, a DataFrame, or one per episode."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxreplay.datasets._readers import layouts
from jaxreplay.datasets._reading import Reading
from jaxreplay.datasets._recording import (
    PICKLED,
    Arrays,
    Part,
    Recording,
    Unreadable,
    add_named,
    if_numeric,
    text,
)
from jaxreplay.datasets._sources import File, Lazy, RawArray, Spool, checked, whole


def is_group(value: Any) -> bool:
    """Whether it has named members, as a dict, a group of h5py or zarr, or a DataFrame has."""
    return hasattr(value, "keys") and (hasattr(value, "columns") or not hasattr(value, "shape"))


def read(data: Any, reading: Reading) -> Recording:
    if is_group(data):
        return layouts.read(_arrays(data), reading)
    return Recording(_episodes(data, reading.spool), "files")


def _episodes(episodes: Iterable[Any], spool: Spool) -> Iterator[Part]:
    for number, episode in enumerate(episodes):
        if not is_group(episode):
            raise TypeError(
                f"path must give a mapping of arrays for each episode, but item {number} is a "
                f"{type(episode).__name__}. Make it a dict such as {{'obs': ..., 'action': ...}}."
            )
        arrays = _arrays(episode)
        if not isinstance(episodes, Sequence):  # A generator may drop its arrays, or reuse them.
            for name, x in arrays.items():
                if not isinstance(x, Unreadable):
                    arrays[name] = spool.keep([whole(x).ravel()], x.shape, x.dtype)
        yield Part(arrays)


def _arrays(group: Any, prefix: str = "", found: Arrays | None = None) -> Arrays:
    found = {} if found is None else found
    if hasattr(group, "reset_index") and any(group.index.names):
        group = group.reset_index(drop=not set(group.index.names).isdisjoint(group.columns))
    for key in group.keys():  # noqa: SIM118
        try:
            value = group[key]
        except ValueError as error:  # NumPy and zarr refuse arrays of pickles.
            value = Unreadable(f"cannot be read ({error})")
        if hasattr(value, "_asdict"):
            value = value._asdict()
        elif isinstance(value, tuple) and not any(map(np.isscalar, value)):
            value = {f"_index_{i}": x for i, x in enumerate(value)}
        if is_group(value):
            _arrays(value, f"{prefix}{key}/", found)
        elif value is not None:
            source = _source(value)
            if not isinstance(source, Unreadable) and (files := _files_of(value)):
                source = checked(source, files)
            add_named(found, f"{prefix}{key}", source)
    return found


def _files_of(value: Any) -> list[File]:
    """What changes if a memory-mapped array or a zarr array is written again, or moved."""
    paths = []
    if root := getattr(getattr(value, "store", None), "root", None):
        paths = [Path(root, value.path, name) for name in ("", "zarr.json", ".zarray")]
    while isinstance(value, np.ndarray):
        if isinstance(value, np.memmap) and value.filename:
            paths = [Path(value.filename)]
        value = value.base
    return [File(path) for path in paths if path.exists()]


def _source(value: Any) -> RawArray | Unreadable:
    if isinstance(value, Unreadable):
        return value
    if "pickle" in repr(getattr(value, "metadata", None) or getattr(value, "_meta", "")).lower():
        return PICKLED  # zarr would run the codecs that the store names.
    if np.ma.is_masked(value):
        return Unreadable("has masked values")
    is_series = hasattr(value, "iloc")
    try:
        if is_series or isinstance(value, np.ndarray | jax.Array) or not getattr(value, "shape", 0):
            array = np.asarray(value)
            if array.dtype == object and array.size and isinstance(array.flat[0], str):
                return text(array.shape, lambda: array)
            return _stacked(array) if is_series and array.dtype == object else if_numeric(array)
        dtype = getattr(value, "dtype", None)
        dtype = dtype if isinstance(dtype, np.dtype) else np.asarray(value[0:1]).dtype
    except (TypeError, ValueError) as error:
        return Unreadable(f"is not an array ({error})")
    return if_numeric(Lazy(tuple(value.shape), dtype, functools.partial(_slice, value)))


def _slice(value: Any, index: Any) -> np.ndarray:
    return np.asarray(value[index])


def _stacked(cells: np.ndarray) -> RawArray | Unreadable:
    """A DataFrame's column that has an array in each cell."""
    kinds = {(x.shape, x.dtype) for x in map(np.asarray, cells)}
    if len(shapes := {shape for shape, _ in kinds}) != 1:
        return Unreadable("has rows of different shapes")
    dtype = np.result_type(*(dtype for _, dtype in kinds))

    def read(at: Any) -> np.ndarray:
        return np.array(cells[at].tolist() if isinstance(at, slice) else cells[at[0]][at[1]], dtype)

    return if_numeric(Lazy((len(cells), *shapes.pop()), dtype, read))
