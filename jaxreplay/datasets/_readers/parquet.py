"""Reads Parquet tables with a row per step, such as LeRobot's."""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from jaxreplay.datasets._readers.images import decode_images
from jaxreplay.datasets._recording import Arrays, Unreadable, add_named, if_numeric, require, text
from jaxreplay.datasets._sources import (
    PIECE_BYTES,
    File,
    Lazy,
    RawArray,
    Shape,
    Spool,
    Stream,
    refuse_lfs_pointer,
)

# With larger row groups, starting again at one costs too much to do it for every read.
_MAX_GROUP_BYTES = 2**26

Route = tuple[str, ...]
"""A column's name, and those of the struct fields that lead to a leaf."""


class _NoArray(Exception):
    """Raised for a column that is not an array. The message continues after the column's name."""


def arrays(file: File, spool: Spool) -> Arrays:
    with opened(file) as table:
        about = table.metadata
        sizes = [about.row_group(i).total_byte_size for i in range(about.num_row_groups)]
        first = next(table.iter_batches(1, use_threads=False), None)
    found: Arrays = {}
    for name, column in zip(first.schema.names, first.columns, strict=True) if first else ():
        if not re.fullmatch(r"__index_level_\d+__", name):  # pandas' row numbers.
            for route, values in _leaves((name,), column):
                source = _source(file, route, values, about.num_rows, max(sizes), spool)
                add_named(found, "/".join(route), source)
    return found


@contextlib.contextmanager
def opened(file: File) -> Iterator[Any]:
    parquet = require("pyarrow.parquet")
    arrow = require("pyarrow")
    path = file.checked()
    try:
        # Without these settings, a whole row group is read ahead.
        with parquet.ParquetFile(path, buffer_size=PIECE_BYTES, pre_buffer=False) as table:
            yield table
    except (arrow.ArrowInvalid, OSError) as error:
        refuse_lfs_pointer(path)
        raise ValueError(
            f"{path} is damaged or incomplete, as when its writer was not closed: {error}"
        ) from error


def _leaves(route: Route, values: Any) -> Iterator[tuple[Route, Any]]:
    """Yields the leaf columns of nested structs. An image struct counts as one leaf."""
    if require("pyarrow").types.is_struct(values.type) and not _is_image(values.type):
        for field, part in zip(values.type, values.flatten(), strict=True):
            yield from _leaves((*route, field.name), part)
    else:
        yield route, values


def _is_image(kind: Any) -> bool:
    return require("pyarrow").types.is_struct(kind) and kind.get_field_index("bytes") >= 0


def _source(
    file: File, route: Route, first: Any, length: int, group_bytes: int, spool: Spool
) -> RawArray | Unreadable:
    if isinstance(first[0].as_py(), str):
        return text((length,), functools.partial(_strings, file, route))
    try:
        row = _to_numpy(first)
    except _NoArray as error:
        return Unreadable(str(error))
    pieces = functools.partial(_pieces, file, route, row.shape[1:], row.itemsize)
    shape = (length, *row.shape[1:])
    if not row.size:  # A stream would read nothing, and so miss later lists that are not empty.
        check = functools.cache(functools.partial(_check_rows, file, route, row.shape[1:]))
        return Lazy(shape, row.dtype, lambda at: check() or np.zeros(shape, row.dtype)[at])
    stream = Stream(file, shape, row.dtype, pieces, spool, None, group_bytes <= _MAX_GROUP_BYTES)
    if isinstance(first[0].as_py(), bytes):
        return Unreadable("holds bytes. If those are images, name it in encoded=", encoded=stream)
    return if_numeric(stream)


def _check_rows(file: File, route: Route, shape: Shape) -> Any:
    with opened(file) as table:
        for batch in table.iter_batches(columns=[route[0]], use_threads=False):
            _Piece(file, "/".join(route), _leaf(batch, route), shape).rows(slice(None))


def _leaf(batch: Any, route: Route) -> Any:
    return dict(_leaves(route[:1], batch[route[0]]))[route]


def _strings(file: File, route: Route) -> list[Any]:
    with opened(file) as table:
        batches = table.iter_batches(columns=[route[0]], use_threads=False)
        return [x for batch in batches for x in _leaf(batch, route).to_pylist()]


@dataclasses.dataclass
class _Piece:
    """The flat values of some rows. Only those that are sliced are converted, or decoded."""

    file: File
    name: str
    values: Any
    shape: Shape

    def __len__(self) -> int:
        return len(self.values) * math.prod(self.shape)

    def __getitem__(self, at: slice) -> np.ndarray:
        width = max(math.prod(self.shape), 1)
        start, stop, _ = at.indices(len(self))
        rows = self.rows(slice(start // width, -(-stop // width)))
        return rows.ravel()[start % width :][: stop - start]

    def rows(self, at: slice) -> np.ndarray:
        try:
            rows = _to_numpy(self.values[at])
            if rows.shape[1:] != self.shape:
                raise _NoArray("has rows of different shapes")
        except _NoArray as error:
            raise ValueError(
                f"In {self.file.path}, {self.name!r} {error}. To load the rest, pass "
                f"skip={[self.name]}."
            ) from None
        return rows


def _pieces(
    file: File, route: Route, shape: Shape, itemsize: int, wanted: Callable[[], int]
) -> Generator[Any]:
    size = max(PIECE_BYTES // max(math.prod(shape) * itemsize, 1), 1)
    stop = 0
    with opened(file) as table:
        for group in range(table.num_row_groups):
            stop += (length := table.metadata.row_group(group).num_rows * math.prod(shape))
            if stop <= wanted():
                yield range(length)
                continue
            for batch in table.iter_batches(size, [group], [route[0]], use_threads=False):
                yield _Piece(file, "/".join(route), _leaf(batch, route), shape)


def _to_numpy(values: Any) -> np.ndarray:
    arrow = require("pyarrow")
    kind = values.type
    if values.null_count:
        raise _NoArray("has missing values")
    if isinstance(kind, arrow.FixedShapeTensorType):
        return values.to_numpy_ndarray()
    if isinstance(kind, arrow.BaseExtensionType):
        return _to_numpy(values.storage)
    if _is_image(kind):
        return _images(values.field("bytes").to_pylist())
    if arrow.types.is_binary(kind) or arrow.types.is_large_binary(kind):
        return _images(values.to_pylist(), "RGB")
    if isinstance(kind, arrow.ListType | arrow.LargeListType | arrow.FixedSizeListType):
        lengths = values.value_lengths().to_numpy()
        if (lengths != lengths[:1]).any():
            raise _NoArray("has rows of different shapes")
        items = _to_numpy(values.flatten())
        return items.reshape(len(values), lengths.max(initial=0), *items.shape[1:])
    return values.to_numpy(zero_copy_only=False)


def _images(files: list[bytes | None], mode: str | None = None) -> np.ndarray:
    if None in files:
        raise _NoArray("names files of images or videos, and only those in the table are decoded")
    try:
        return decode_images(files, mode)
    except (OSError, ValueError) as error:
        raise _NoArray(f"holds no images of one size ({error})") from error
