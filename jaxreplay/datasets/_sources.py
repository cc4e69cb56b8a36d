"""Arrays that stay in their files until a part of them is asked for."""

import collections
import dataclasses
import math
import os
import tempfile
import weakref
from collections.abc import Callable, Generator, Iterable
from typing import Any

import numpy as np

Shape = tuple[int, ...]
Index = slice | tuple[int, slice] | tuple[()]
"""Rows `[start:stop]` with both ends given, those of one env `[env, start:stop]`, or all `[()]`."""

PIECE_BYTES = 2**20
_SPOOL_MEMORY = 2**25
# Checking and filling pass over an array up to three times. A fourth means reading out of order.
_MAX_REWINDS = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Lazy:
    """An array whose parts `read` fetches, in any order."""

    shape: Shape
    dtype: np.dtype
    read: Callable[[Any], np.ndarray]

    def __getitem__(self, index: Index) -> np.ndarray:
        return self.read(index)


class Spool:
    """Keeps what can be read only once: a little in memory, and more in a temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_SPOOL_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def keep(self, pieces: Iterable[np.ndarray], shape: Shape, dtype: np.dtype) -> Lazy:
        offset = self._file.seek(0, os.SEEK_END)
        for piece in pieces:
            self._file.write(piece.astype(dtype, copy=False).tobytes())

        def read(index: Index) -> np.ndarray:
            start, part = _locate(shape, index)
            self._file.seek(offset + start * dtype.itemsize)
            data = self._file.read(math.prod(part) * dtype.itemsize)
            return np.frombuffer(data, dtype).reshape(part)

        return Lazy(shape, dtype, read)


class Stream:
    """An array that its file gives only from the start, as flat `pieces()`.

    Going back means starting again, so one that is read out of order moves to a `Spool`.
    """

    __slots__ = ("_copy", "_cursor", "_pieces", "_rewinds", "dtype", "shape")

    def __init__(
        self, shape: Shape, dtype: np.dtype, pieces: Callable[[], Generator[np.ndarray]]
    ) -> None:
        self.shape, self.dtype, self._pieces = shape, dtype, pieces
        self.close()

    def close(self) -> None:
        """Lets go of the file. The next read opens it again."""
        self._cursor: _Cursor | None = None
        self._copy: Lazy | None = None
        self._rewinds = 0

    def __getitem__(self, index: Index) -> np.ndarray:
        start, shape = _locate(self.shape, index)
        if self._cursor is not None and start < self._cursor.start:
            self._cursor, self._rewinds = None, self._rewinds + 1
            if self._rewinds > _MAX_REWINDS:
                self._copy = Spool().keep(self._pieces(), self.shape, self.dtype)
        if self._copy is not None:
            return self._copy[index]
        self._cursor = self._cursor or _Cursor(self._pieces())
        rows = np.empty(shape, self.dtype)
        # A final observation is also the next block's first, so the last row is kept.
        self._cursor.read_into(rows.reshape(-1), start, keep=math.prod(shape[1:]))
        return rows


class _Cursor:
    """A place in a stream, with the pieces from `start` on that have been read."""

    def __init__(self, pieces: Generator[np.ndarray]) -> None:
        self.start, self._rest, self._held = 0, pieces, collections.deque[np.ndarray]()
        weakref.finalize(self, pieces.close)

    def read_into(self, out: np.ndarray, start: int, keep: int) -> None:
        stop, at = start + len(out), self.start
        ahead, self._held = self._held, collections.deque()
        while at < stop:
            piece = ahead.popleft() if ahead else next(self._rest)
            wanted = piece[max(start - at, 0) : stop - at]
            out[max(at - start, 0) :][: len(wanted)] = wanted
            at += len(piece)
            if at > stop - keep:
                self._held.append(piece)
            else:
                self.start = at
        self._held += ahead


Source = np.ndarray | Lazy | Stream


def rows(source: Source, start: int, stop: int) -> Lazy:
    """`source[start:stop]`, unread."""
    shape = (stop - start, *source.shape[1:])
    return Lazy(shape, source.dtype, lambda at: source[start + at.start : start + at.stop])


def lane(source: Source, env: int) -> Lazy:
    """`source[env]`, unread."""
    return Lazy(source.shape[1:], source.dtype, lambda at: source[env, at])


def _locate(shape: Shape, index: Index) -> tuple[int, Shape]:
    """The flat position and the shape of a part of an array."""
    if not index:
        return 0, shape
    env, at, shape = (*index, shape[1:]) if isinstance(index, tuple) else (0, index, shape)
    return (env * shape[0] + at.start) * math.prod(shape[1:]), (at.stop - at.start, *shape[1:])
