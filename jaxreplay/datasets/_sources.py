"""Lazy arrays, which stay in their files until a part of them is read."""

import collections
import dataclasses
import functools
import math
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from typing import Any

import numpy as np

Shape = tuple[int, ...]
Index = slice | tuple[int, slice] | tuple[()]
"""Rows `[start:stop]` with both ends given, those of one env `[env, start:stop]`, or all `[()]`."""

PIECE_BYTES = 2**20
# An episode's rewards or flags up to this size are read while its file is being listed.
SMALL_BYTES = 2**12
_SPOOL_MEMORY = 2**25
# Checking and filling pass over an array up to three times. A fourth means reading out of order.
_MAX_REWINDS = 2


class File:
    """A file's path, and a check that it is still the file that was first opened."""

    __slots__ = ("_stamp", "path")

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._stamp = self._current()

    def _current(self) -> tuple[int, ...]:
        status = os.stat(self.path)
        return status.st_size, status.st_mtime_ns, status.st_ino

    def checked(self) -> Path:
        if self._current() != self._stamp:
            raise OSError(f"{self.path} has changed since it was opened. Open the dataset again.")
        return self.path


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise ValueError(
                f"{path} is a Git LFS pointer, not the data. In its repository, run: git lfs pull"
            )


@dataclasses.dataclass(frozen=True, slots=True)
class Lazy:
    """An array whose parts `read` fetches, in any order.

    Attributes:
        stream: What keeps its file open, if anything. It has a method `close`.
        in_parallel: Whether threads speed up several reads, as when each decodes a video.
    """

    shape: Shape
    dtype: np.dtype
    read: Callable[[Any], np.ndarray]
    stream: Any = None
    in_parallel: bool = False

    def __getitem__(self, index: Index) -> np.ndarray:
        return self.read(index)


def contiguous(file: File, offset: int, shape: Shape, dtype: np.dtype) -> Lazy:
    """An array that lies uncompressed in a file, in C order."""
    return Lazy(shape, dtype, functools.partial(_read_contiguous, file, offset, shape, dtype))


def _read_contiguous(
    file: File, offset: int, shape: Shape, dtype: np.dtype, index: Index
) -> np.ndarray:
    start, part = _locate(shape, index)
    out = np.empty(part, dtype)
    with open(file.checked(), "rb") as opened:
        opened.seek(offset + start * dtype.itemsize)
        if opened.readinto(out.reshape(-1).view(np.uint8).data) < out.nbytes:
            raise ValueError(f"{file.path} is damaged or incomplete: it ends inside an array.")
    return out


class Spool:
    """Caches arrays in memory up to a limit, and then in a file. Any thread may use it."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_SPOOL_MEMORY)  # noqa: SIM115
        self._lock = threading.RLock()
        weakref.finalize(self, self._file.close)

    def keep(self, pieces: Iterable[Any], shape: Shape, dtype: np.dtype) -> Lazy:
        with self._lock:
            offset = self._file.seek(0, os.SEEK_END)
            for piece in pieces:
                self._file.write(piece[:].astype(dtype, copy=False).tobytes())

        def read(index: Index) -> np.ndarray:
            start, part = _locate(shape, index)
            with self._lock:
                self._file.seek(offset + start * dtype.itemsize)
                data = self._file.read(math.prod(part) * dtype.itemsize)
            return np.frombuffer(data, dtype).reshape(part)

        return Lazy(shape, dtype, read)


Pieces = Callable[[Callable[[], int]], Generator[Any]]
"""Yields a stream's flat pieces: arrays, or anything with a length and slices.

Its argument returns the position that is wanted now. Pieces before that one are never sliced.
"""


class Stream:
    """An array that is read sequentially. Seeking backwards restarts it.

    If it is read out of order and `can_skip` is false, it is copied to the `spool`. `direct` reads
    the same array in any order, but skips the file's checksum.
    """

    __slots__ = (
        "_can_skip",
        "_cursor",
        "_direct",
        "_file",
        "_pieces",
        "_rewinds",
        "_spool",
        "dtype",
        "shape",
    )

    def __init__(
        self,
        file: File,
        shape: Shape,
        dtype: np.dtype,
        pieces: Pieces,
        spool: Spool,
        direct: Lazy | None = None,
        can_skip: bool = False,
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self._file = file
        self._pieces = pieces
        self._spool = spool
        self._rewinds = 0
        self._direct = direct
        self._can_skip = can_skip or direct is not None
        self.close()

    @property
    def stream(self) -> "Stream":
        return self

    def close(self) -> None:
        """Closes the file. The next read opens it again."""
        self._cursor: _Cursor | None = None

    def __getitem__(self, index: Index) -> np.ndarray:
        self._file.checked()
        start, shape = _locate(self.shape, index)
        behind, ahead = (self._cursor.start, self._cursor.stop) if self._cursor else (0, 0)
        continues = self._can_skip and behind <= start <= ahead + math.prod(shape[1:])
        if self._direct is not None and not continues:
            return self._direct[index]
        if start < behind or (start and not self._cursor):
            self._cursor = None
            self._rewinds += 1
            if self._rewinds > _MAX_REWINDS and not self._can_skip:
                self._direct = self._spool.keep(self._pieces(lambda: 0), self.shape, self.dtype)
                return self._direct[index]
        cursor = self._cursor or _Cursor(self._pieces)
        self._cursor = None  # If the read fails, the next one starts again.
        rows = np.empty(shape, self.dtype)
        # A final observation is also the next block's first, so the last row is kept.
        cursor.read_into(rows.reshape(-1), start, keep=math.prod(shape[1:]))
        self._cursor = cursor
        return rows


class _Cursor:
    """A position in a stream, with the pieces from `start` to `stop` that have been read."""

    def __init__(self, pieces: Pieces) -> None:
        self.start = 0
        self.stop = 0
        self._wanted = wanted = [0]
        self._rest = pieces(lambda: wanted[0])
        self._buffered = collections.deque[Any]()
        weakref.finalize(self, self._rest.close)

    def read_into(self, out: np.ndarray, start: int, keep: int) -> None:
        self._wanted[0] = start
        stop = start + len(out)
        at = self.start
        ahead = self._buffered
        self._buffered = collections.deque()
        while at < stop:
            piece = ahead.popleft() if ahead else next(self._rest)
            if at + len(piece) > start:
                wanted = piece[max(start - at, 0) : stop - at]
                out[max(at - start, 0) :][: len(wanted)] = wanted
            at += len(piece)
            if at > stop - keep:
                self._buffered.append(piece)
            else:
                self.start = at
        self._buffered += ahead
        self.stop = max(self.stop, at)


RawArray = np.ndarray | Lazy | Stream


def rows(source: RawArray, start: int, stop: int) -> Lazy:
    """Returns `source[start:stop]` lazily."""
    shape = (stop - start, *source.shape[1:])
    return Lazy(
        shape,
        source.dtype,
        lambda at: source[start + at.start : start + at.stop],
        getattr(source, "stream", None),
    )


def env_slice(source: RawArray, env: int) -> Lazy:
    """Returns `source[env]` lazily."""
    return Lazy(source.shape[1:], source.dtype, lambda at: source[env, at])


def checked(source: RawArray, files: list[File]) -> Lazy:
    """Returns `source`, which another library reads from `files`, with a check of those."""

    def read(index: Any) -> np.ndarray:
        for file in files:
            file.checked()
        return np.array(source[index])

    return Lazy(source.shape, source.dtype, read)


def whole(source: RawArray) -> np.ndarray:
    """Reads a small array, and closes its file."""
    array = np.asarray(source[0 : source.shape[0]] if source.shape else source[()])
    if stream := getattr(source, "stream", None):
        stream.close()
    return array


def _locate(shape: Shape, index: Index) -> tuple[int, Shape]:
    """Returns the flat offset and the shape of a part of an array."""
    if not index:
        return 0, shape
    env, at, shape = (*index, shape[1:]) if isinstance(index, tuple) else (0, index, shape)
    return (env * shape[0] + at.start) * math.prod(shape[1:]), (at.stop - at.start, *shape[1:])
