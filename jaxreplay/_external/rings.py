"""Where offloaded frames are kept: in an array, in compressed blocks, or in a mapped file."""

import contextlib
import errno
import gc
import itertools
import mmap
import os
import re
import secrets
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np

from jaxreplay._arguments import require
from jaxreplay._arrays import memory
from jaxreplay._folders import LOCK, is_ignored

_SCRATCH_FILE = re.compile(r"[0-9a-f]{16}\.offload")
_UNSUPPORTED = (errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL)  # ZFS gives the last.


class HostRing(Protocol):
    """Slots of equally many bytes, as uint8 rows. Slot 0 is never written, and reads as zeros."""

    def check(self) -> None:
        """Raises if it can no longer be read or written."""

    def read(self, slots: np.ndarray) -> np.ndarray: ...

    def write(self, slots: np.ndarray, rows: np.ndarray) -> None:
        """`slots` are distinct."""


def _take(rows: np.ndarray, indices: np.ndarray) -> np.ndarray:
    out = memory.aligned_empty((len(indices), rows.shape[1]), rows.dtype)
    return rows.take(indices, axis=0, out=out, mode="clip")  # Other modes copy twice.


class ArrayRing:
    def __init__(self, slots: int, nbytes: int) -> None:
        fix = "Give Offload a folder, or compress=True."
        memory.require(None, slots * nbytes, f"Offloading {slots:,} frames", fix)
        self._rows = np.zeros((slots, nbytes), np.uint8)

    def check(self) -> None:
        pass

    def read(self, slots: np.ndarray) -> np.ndarray:
        return _take(self._rows, slots)

    def write(self, slots: np.ndarray, rows: np.ndarray) -> None:
        self._rows[slots] = rows


class CompressedRing:
    def __init__(self, slots: int, nbytes: int) -> None:
        zstandard = require("zstandard", "Offload(compress=True)", "offload")
        self._compress = zstandard.ZstdCompressor(level=1).compress
        self._decompressor = zstandard.ZstdDecompressor
        self._blocks = [self._compress(bytes(nbytes))] * slots
        self._nbytes = nbytes

    def check(self) -> None:
        pass

    def read(self, slots: np.ndarray) -> np.ndarray:
        distinct, position = np.unique(slots, return_inverse=True)
        decompress = self._decompressor().decompress  # Threads cannot share one.
        data = b"".join(decompress(self._blocks[slot]) for slot in distinct.tolist())
        return _take(np.frombuffer(data, np.uint8).reshape(len(distinct), self._nbytes), position)

    def write(self, slots: np.ndarray, rows: np.ndarray) -> None:
        for slot, row in zip(slots.tolist(), rows, strict=True):
            # The copy frees the rest of the buffer, which was allocated for the worst case.
            self._blocks[slot] = bytes(memoryview(self._compress(row.tobytes())))


class Scratch:
    """A folder that one buffer has locked, for as long as this object lives."""

    def __init__(self, folder: Path) -> None:
        filelock = require("filelock", "Offload(folder=...)", "offload")
        self.folder = folder
        if folder.exists() and not folder.is_dir():
            raise ValueError(f"{folder} is a file. Give Offload a new or empty folder.")
        folder.mkdir(parents=True, exist_ok=True)
        names = sorted(x.name for x in folder.iterdir() if not is_ignored(x.name))
        if others := [name for name in names if not _SCRATCH_FILE.fullmatch(name)]:
            raise ValueError(
                f"{folder} contains other files, such as {others[0]}. Give Offload a new or empty "
                "folder."
            )
        lock = filelock.FileLock(folder / LOCK, blocking=False, thread_local=False)
        with contextlib.suppress(filelock.Timeout):
            lock.acquire()
        if not lock.is_locked:
            gc.collect()  # A buffer that is no longer reachable may still hold it.
            try:
                lock.acquire()
            except filelock.Timeout:
                raise ValueError(
                    f"{folder} is in use by another buffer. Delete that one first, as with "
                    "`del replay`, or give this one another folder."
                ) from None
        weakref.finalize(self, _unless_forked, os.getpid(), lock.release)
        for name in names:  # A process that was killed left them.
            (folder / name).unlink(missing_ok=True)


def _unless_forked(pid: int, *cleanups: Callable[[], Any]) -> None:
    for cleanup in cleanups if os.getpid() == pid else ():
        with contextlib.suppress(OSError):
            cleanup()


def _waits_for_disk(rows: np.ndarray, slots: np.ndarray) -> bool:
    """Tries about 16 of the mapped rows. Advice on cached ones would cost a system call each."""
    import resource  # Windows lacks it.

    before = resource.getrusage(resource.RUSAGE_SELF).ru_majflt
    rows[slots[:: len(slots) // 16 + 1], :1].copy()
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt > before


class MappedRing:
    """Writes through the file, since a failed write to a mapping would kill the process."""

    def __init__(self, slots: int, nbytes: int, scratch: Scratch) -> None:
        self._scratch = scratch
        self._path = path = scratch.folder / f"{secrets.token_hex(8)}.offload"
        self._size = size = max(slots * nbytes, 1)
        self._file = file = path.open("x+b", buffering=0)
        remove = weakref.finalize(self, _unless_forked, os.getpid(), file.close, path.unlink)
        try:
            self._reserve()
        except OSError as error:
            remove()
            raise OSError(
                error.errno,
                f"Offload could not reserve {size / 1e9:,.2f} GB for {path} ({error.strerror}). "
                "Free some space, lower capacity, or give it another folder",
            ) from error
        self._rows = np.memmap(file, np.uint8, "r", shape=(slots, nbytes))
        self._mapping = cast(mmap.mmap, self._rows.base)
        if hasattr(mmap, "MADV_RANDOM"):  # Or each frame that is sampled would read its neighbours.
            self._mapping.madvise(mmap.MADV_RANDOM)
        self._damage = ""

    def _reserve(self) -> None:
        try:
            return os.posix_fallocate(self._file.fileno(), 0, self._size)
        except AttributeError:  # As on macOS.
            pass
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
        for start in range(0, self._size, 2**24):
            self._write_at(start, bytes(min(2**24, self._size - start)))

    def check(self) -> None:
        """Reading a mapping beyond the end of its file would kill the process too."""
        if os.fstat(self._file.fileno()).st_size < self._size:
            self._damage = "was cut short"
        if self._damage:
            raise OSError(f"{self._path} {self._damage}. Load the last save into this buffer.")

    def read(self, slots: np.ndarray) -> np.ndarray:
        self.check()
        rows = np.asarray(self._rows)
        if hasattr(mmap, "MADV_WILLNEED") and _waits_for_disk(rows, slots):
            # The disk then reads all frames at once, rather than one page after another.
            for slot in np.unique(slots).tolist():
                start, offset = divmod(slot * rows.shape[1], mmap.PAGESIZE)
                self._mapping.madvise(
                    mmap.MADV_WILLNEED, start * mmap.PAGESIZE, offset + rows.shape[1]
                )
        return _take(rows, slots)

    def write(self, slots: np.ndarray, rows: np.ndarray) -> None:
        order = np.argsort(slots)
        edges = np.flatnonzero(np.diff(slots[order]) > 1) + 1
        try:
            for a, b in itertools.pairwise([0, *edges.tolist(), len(slots)] if len(slots) else ()):
                self._write_at(
                    int(slots[order[a]]) * rows.shape[1], rows[order[a:b]].reshape(-1).data
                )
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._path)) from error

    def _write_at(self, offset: int, data: Any) -> None:
        self._file.seek(offset)
        if self._file.write(data) != len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
