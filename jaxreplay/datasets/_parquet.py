"""Parquet tables with a row per step, such as LeRobot's."""

import contextlib
import functools
import io
import math
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay.datasets._recording import Arrays, Unreadable, require, unless_numbers
from jaxreplay.datasets._sources import PIECE_BYTES, Shape, Stream

VIDEO = Unreadable("is a video, and videos are not decoded")


class _NoArray(Exception):
    """The message follows the column's name in a sentence."""


def arrays(path: Path) -> Arrays:
    with _opened(path) as file:
        length = file.metadata.num_rows
        first = next(file.iter_batches(1, use_threads=False), None)
    if first is None:
        return {}
    found: Arrays = {}
    for name in first.schema.names:
        for route, values in _leaves((name,), first[name]):
            found["/".join(route)] = _source(path, route, values, length)
    return found


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    parquet, arrow = require("pyarrow.parquet"), require("pyarrow")
    try:
        # Without these settings, a whole row group is read ahead.
        with parquet.ParquetFile(path, buffer_size=PIECE_BYTES, pre_buffer=False) as file:
            yield file
    except (arrow.ArrowInvalid, OSError) as error:
        raise ValueError(f"{path} is damaged or incomplete: {error}") from error


def _leaves(route: tuple[str, ...], values: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    """A struct is a group of arrays, unless it is an image."""
    if require("pyarrow").types.is_struct(values.type) and not _is_image(values.type):
        for field, part in zip(values.type, values.flatten(), strict=True):
            yield from _leaves((*route, field.name), part)
    else:
        yield route, values


def _is_image(kind: Any) -> bool:
    return require("pyarrow").types.is_struct(kind) and kind.get_field_index("bytes") >= 0


def _source(path: Path, route: tuple[str, ...], first: Any, length: int) -> Stream | Unreadable:
    try:
        row = _to_numpy(first)
    except _NoArray as error:
        return Unreadable(str(error))
    pieces = functools.partial(_pieces, path, route, row.shape[1:], row.itemsize)
    return unless_numbers(row.dtype) or Stream((length, *row.shape[1:]), row.dtype, pieces)


def _pieces(
    path: Path, route: tuple[str, ...], shape: Shape, itemsize: int
) -> Generator[np.ndarray]:
    size, name = max(PIECE_BYTES // max(math.prod(shape) * itemsize, 1), 1), "/".join(route)
    with _opened(path) as file:
        for batch in file.iter_batches(size, columns=[route[0]], use_threads=False):
            try:
                piece = _to_numpy(dict(_leaves(route[:1], batch[route[0]]))[route])
                if piece.shape[1:] != shape:
                    raise _NoArray("has rows of different shapes")
            except _NoArray as error:
                raise ValueError(
                    f"In {path}, {name!r} {error}. To load the rest, pass skip={[name]}."
                ) from None
            yield piece.ravel()


def _to_numpy(values: Any) -> np.ndarray:
    arrow, kind = require("pyarrow"), values.type
    if values.null_count:
        raise _NoArray("has missing values")
    if isinstance(kind, arrow.FixedShapeTensorType):
        return values.to_numpy_ndarray()
    if isinstance(kind, arrow.BaseExtensionType):
        return _to_numpy(values.storage)
    if _is_image(kind):
        return _images(values.field("bytes").to_pylist())
    if isinstance(kind, arrow.ListType | arrow.LargeListType | arrow.FixedSizeListType):
        lengths = values.value_lengths().to_numpy()
        if (lengths != lengths[:1]).any():
            raise _NoArray("has rows of different shapes")
        items = _to_numpy(values.flatten())
        return items.reshape(len(values), lengths.max(initial=0), *items.shape[1:])
    if kind in (arrow.string(), arrow.large_string()):
        raise _NoArray("holds text, not numbers")
    return values.to_numpy(zero_copy_only=False)


def _images(files: list[bytes | None]) -> np.ndarray:
    if None in files:
        raise _NoArray("names files of images or videos, and only those in the table are decoded")
    pillow = require("PIL.Image")
    try:
        # Some of Pillow's other formats are decoded by running a program.
        formats = ("PNG", "JPEG", "TIFF", "WEBP", "BMP")
        return np.stack([pillow.open(io.BytesIO(x or b""), formats=formats) for x in files])
    except (OSError, ValueError) as error:
        raise _NoArray(f"holds no images of one size ({error})") from error
