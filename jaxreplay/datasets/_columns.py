"""Lazy arrays that span the dataset, however its rows are split over files, episodes and axes."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from jaxreplay.datasets._sources import Lazy, RawArray, Shape

_BLOCK_BYTES = 2**23
# The memory that a row's index arrays take while its block is read.
INDEX_BYTES = 64
_LARGE_BYTES = 4000
_THREADS = 8


@dataclasses.dataclass(frozen=True)
class Column:
    """A lazy `[N, ...]` array, with the rows of one env after another.

    Attributes:
        take: Reads the rows at the given indices, which must be ascending.
        num_interleaved: How many equally long runs of rows are interleaved in the file.
        key_impl: If the rows are the data of PRNG keys, their implementation.
        is_video: Whether the rows are decoded from a video.
        close: Closes any file that `take` left open. The next call opens it again.
    """

    shape: Shape
    dtype: np.dtype
    take: Callable[[np.ndarray], np.ndarray]
    num_interleaved: int = 1
    key_impl: Any = None
    is_video: bool = False
    close: Callable[[], None] = lambda: None

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    @property
    def is_large(self) -> bool:
        """Whether to avoid reading it, other than to store its rows."""
        return self.is_video or self.row_bytes > _LARGE_BYTES

    def map(self, fn: Callable[[np.ndarray], np.ndarray]) -> "Column":
        """Returns a column that applies `fn` to each block of rows as it is read."""
        like = fn(np.zeros((0, *self.shape[1:]), self.dtype))
        return dataclasses.replace(
            self,
            shape=(self.shape[0], *like.shape[1:]),
            dtype=like.dtype,
            take=lambda rows: fn(self.take(rows)),
        )

    def select(self, length: int, rows_of: Callable[[np.ndarray], np.ndarray]) -> "Column":
        """Returns `length` rows, which the ascending function `rows_of` maps to this column's."""
        shape = (length, *self.shape[1:])
        return dataclasses.replace(self, shape=shape, take=lambda rows: self.take(rows_of(rows)))

    def take_unordered(self, rows: np.ndarray) -> np.ndarray:
        distinct, position = np.unique(rows, return_inverse=True)
        return self.take(distinct)[position]

    def read_all(self) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        for rows in blocks(self):
            array[rows] = self.take(rows)
        return array


def blocks(column: Column) -> Iterator[np.ndarray]:
    """Yields all row indices, a block at a time, in file order."""
    length = column.shape[0]
    num_interleaved = column.num_interleaved
    run = -(-length // num_interleaved)
    size = max(_BLOCK_BYTES // ((column.row_bytes + INDEX_BYTES) * num_interleaved), 1)
    for start in range(0, run, size):
        rows = np.arange(num_interleaved)[:, None] * run + np.arange(start, min(start + size, run))
        yield rows[rows < length]


def joined(*parts: RawArray) -> Column:
    """Concatenates the parts lazily."""
    starts = np.cumsum([0, *(part.shape[0] for part in parts)])
    dtypes = {part.dtype for part in parts}
    dtype = np.result_type(*dtypes) if len(dtypes) > 1 else parts[0].dtype
    shape = (int(starts[-1]), *parts[0].shape[1:])
    is_video = all(getattr(part, "in_parallel", False) for part in parts)
    stream = None  # The one that was read last, which has its file open.

    def take(rows: np.ndarray) -> np.ndarray:
        part = np.searchsorted(starts, rows, "right") - 1
        # A gap of one row, as between episodes, is read too, to avoid a second read.
        edges = np.flatnonzero((np.diff(rows) > 2) | (np.diff(part) > 0)) + 1
        runs = list(itertools.pairwise([0, *edges.tolist(), len(rows)])) if len(rows) else []

        def read(a: int, b: int) -> np.ndarray:
            nonlocal stream
            source = parts[part[a]]
            previous, stream = stream, getattr(source, "stream", None)
            if previous is not None and previous is not stream:
                previous.close()
            local = rows[a:b] - starts[part[a]]
            run = source[int(local[0]) : int(local[-1]) + 1]
            return run if len(run) == b - a else run[local - local[0]]

        if len(runs) == 1:
            return np.asarray(read(*runs[0]), dtype)
        out = np.empty((len(rows), *shape[1:]), dtype)

        def copy(run: tuple[int, int]) -> None:
            out[slice(*run)] = read(*run)

        with ThreadPoolExecutor(_THREADS) as pool:  # The pool starts no thread until used.
            list((pool.map if is_video else map)(copy, runs))
        return out

    def close() -> None:
        if stream is not None:
            stream.close()

    return Column(shape, dtype, take, is_video=is_video, close=close)


def concatenated(*columns: Column) -> Column:
    """Only the column that was read last keeps a file open."""

    def as_source(column: Column) -> Lazy:
        def read(at: slice) -> np.ndarray:
            return column.take(np.arange(at.start, at.stop))

        return Lazy(column.shape, column.dtype, read, column, column.is_video)

    return columns[0] if len(columns) == 1 else joined(*map(as_source, columns))


def interleaved(source: RawArray) -> Column:
    """Presents a `[T, E, ...]` array as `[E * T, ...]`, one env after another."""
    length, num_envs = source.shape[:2]
    by_time = joined(source)
    size = max(_BLOCK_BYTES // max(by_time.row_bytes, 1), 1)

    def take(rows: np.ndarray) -> np.ndarray:
        out = np.empty((len(rows), *source.shape[2:]), source.dtype)
        env, t = np.divmod(rows, length)
        order = np.argsort(t, kind="stable")
        for at in np.split(order, np.flatnonzero(np.diff(t[order] // size)) + 1):
            times, position = np.unique(t[at], return_inverse=True)
            out[at] = by_time.take(times)[position, env[at]]
        return out

    return Column(
        (length * num_envs, *source.shape[2:]), source.dtype, take, num_envs, close=by_time.close
    )


def trimmed(column: Column, stops: np.ndarray, offset: int) -> Column:
    """Drops each episode's last row, or its first if `offset` is 1.

    `stops` are the episodes' end indices after trimming.
    """
    return column.select(
        int(stops[-1]), lambda rows: rows + np.searchsorted(stops, rows, "right") + offset
    )


def paired(column: Column, stops: np.ndarray) -> tuple[Column, Column]:
    """Returns the column without each episode's last row, and without its first.

    Taking the same rows from both, in that order, reads the file once.
    """
    ahead: dict[bytes, np.ndarray] = {}

    def take_both(rows: np.ndarray) -> np.ndarray:
        both = np.union1d(rows, rows + 1)
        values = column.take(both)
        position = np.searchsorted(both, rows)
        ahead.clear()
        ahead[(rows + 1).tobytes()] = values[position + 1]
        return values[position]

    def take_next(rows: np.ndarray) -> np.ndarray:
        values = ahead.pop(rows.tobytes(), None)
        return column.take(rows) if values is None else values

    now, then = (dataclasses.replace(column, take=take) for take in (take_both, take_next))
    return trimmed(now, stops, 0), trimmed(then, stops, 1)


def jumps(obs: Sequence[Column], next_obs: Sequence[Column]) -> np.ndarray:
    """Returns an `[N]` mask of the rows whose `next_obs` is not the `obs` of the following row."""
    jumped = np.zeros(obs[0].shape[0], bool)
    for now, then in zip(obs, next_obs, strict=True):
        for rows in blocks(now):
            rows = rows[rows < len(jumped) - 1]
            a, b = now.take(rows + 1), then.take(rows)
            axes = tuple(range(1, a.ndim))
            unequal = (a != b).any(axes)
            a, b = a[unequal], b[unequal]
            jumped[rows[unequal]] |= ((a != b) & ((a == a) | (b == b))).any(axes)  # NaN equals NaN.
    return jumped
