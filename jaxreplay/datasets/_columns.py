"""One array for the whole dataset, however its rows are spread over files, episodes and axes."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxreplay.datasets._sources import Shape, Source, Stream

_BLOCK_BYTES = 2**23
# A row in a block also takes several indices.
INDEX_BYTES = 64


@dataclasses.dataclass(frozen=True)
class Column:
    """`[N, ...]`, unread, with one env after another.

    Attributes:
        take: Reads the rows with the given numbers, which ascend.
        lanes: How many equal runs of rows lie side by side in the file.
    """

    shape: Shape
    dtype: np.dtype
    take: Callable[[np.ndarray], np.ndarray]
    lanes: int = 1

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    def map(self, fn: Callable[[np.ndarray], np.ndarray]) -> "Column":
        """The column of what `fn` makes of each block of rows."""
        like = fn(np.zeros((0, *self.shape[1:]), self.dtype))
        shape = (self.shape[0], *like.shape[1:])
        return Column(shape, like.dtype, lambda rows: fn(self.take(rows)), self.lanes)

    def whole(self) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        for rows in blocks(self):
            array[rows] = self.take(rows)
        return array


def blocks(column: Column) -> Iterator[np.ndarray]:
    """The numbers of all rows, a block at a time, in the order of the file."""
    length, lanes = column.shape[0], column.lanes
    run = -(-length // lanes)
    size = max(_BLOCK_BYTES // ((column.row_bytes + INDEX_BYTES) * lanes), 1)
    for start in range(0, run, size):
        rows = np.arange(lanes)[:, None] * run + np.arange(start, min(start + size, run))
        yield rows[rows < length]


def joined(*parts: Source) -> Column:
    """The parts end to end."""
    starts = np.cumsum([0, *(part.shape[0] for part in parts)])
    dtypes = {part.dtype for part in parts}
    dtype = np.result_type(*dtypes) if len(dtypes) > 1 else parts[0].dtype
    shape, latest = (int(starts[-1]), *parts[0].shape[1:]), parts[0]

    def take(rows: np.ndarray) -> np.ndarray:
        nonlocal latest
        out, edges = np.empty((len(rows), *shape[1:]), dtype), np.searchsorted(rows, starts)
        for i in np.flatnonzero(np.diff(edges)).tolist():
            if parts[i] is not latest and isinstance(latest, Stream):
                latest.close()
            latest, at = parts[i], slice(edges[i], edges[i + 1])
            _read(latest, rows[at] - starts[i], out[at])
        return out

    return Column(shape, dtype, take)


def _read(source: Source, rows: np.ndarray, out: np.ndarray) -> None:
    # One read also covers the single rows that lie between episodes.
    gaps = np.flatnonzero(rows[1:] - rows[:-1] > 2) + 1
    for a, b in itertools.pairwise([0, *gaps.tolist(), len(rows)]):
        start, stop = int(rows[a]), int(rows[b - 1]) + 1
        run = source[start:stop]
        out[a:b] = run if stop - start == b - a else run[rows[a:b] - start]


def interleaved(source: Source) -> Column:
    """`[T, E, ...]` as `[E * T, ...]`."""
    (length, num_envs), by_time = source.shape[:2], joined(source)
    size = max(_BLOCK_BYTES // max(by_time.row_bytes, 1), 1)

    def take(rows: np.ndarray) -> np.ndarray:
        out = np.empty((len(rows), *source.shape[2:]), source.dtype)
        env, t = np.divmod(rows, length)
        order = np.argsort(t, kind="stable")
        for at in np.split(order, np.flatnonzero(np.diff(t[order] // size)) + 1):
            times, position = np.unique(t[at], return_inverse=True)
            out[at] = by_time.take(times)[position, env[at]]
        return out

    return Column((length * num_envs, *source.shape[2:]), source.dtype, take, num_envs)


def trimmed(column: Column, stops: np.ndarray, offset: int) -> Column:
    """Without each episode's last row, or with `offset` 1 its first. `stops` count what is left."""
    return dataclasses.replace(
        column,
        shape=(int(stops[-1]), *column.shape[1:]),
        take=lambda rows: column.take(rows + np.searchsorted(stops, rows, "right") + offset),
    )


def paired(column: Column, stops: np.ndarray) -> tuple[Column, Column]:
    """`trimmed` at either end. Taking the same rows of both, in this order, reads once."""
    ahead: dict[bytes, np.ndarray] = {}

    def take_both(rows: np.ndarray) -> np.ndarray:
        both = np.union1d(rows, rows + 1)
        values, position = column.take(both), np.searchsorted(both, rows)
        ahead.clear()
        ahead[(rows + 1).tobytes()] = values[position + 1]
        return values[position]

    def take_next(rows: np.ndarray) -> np.ndarray:
        values = ahead.pop(rows.tobytes(), None)
        return column.take(rows) if values is None else values

    now, then = (dataclasses.replace(column, take=take) for take in (take_both, take_next))
    return trimmed(now, stops, 0), trimmed(then, stops, 1)


def jumps(obs: Sequence[Column], next_obs: Sequence[Column]) -> np.ndarray:
    """`[N]`: the rows whose `next_obs` is not the `obs` of the following row."""
    jumped = np.zeros(obs[0].shape[0], bool)
    for now, then in zip(obs, next_obs, strict=True):
        for rows in blocks(now):
            rows = rows[rows < len(jumped) - 1]
            a, b = now.take(rows + 1), then.take(rows)
            differs = (a != b) & ((a == a) | (b == b))  # NaN follows on from NaN.
            jumped[rows] |= differs.any(axis=tuple(range(1, a.ndim)))
    return jumped
