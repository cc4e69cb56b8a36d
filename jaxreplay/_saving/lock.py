"""A lock that keeps out other threads and processes, but not this thread's signal handlers."""

import contextlib
import threading
from collections.abc import Iterator
from io import FileIO
from pathlib import Path

from jaxreplay._saving.extra import require


class _Files(threading.local):
    def __init__(self) -> None:
        self.opened: dict[Path, FileIO] = {}
        self.locked: set[FileIO] = set()


_FILES, _POLL_SECONDS = _Files(), 0.005


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """A handler shares the descriptor of the call that it interrupts, so never waits for that.

    `FileLock` will not do: a handler that lands in its bookkeeping leaves it stuck.
    """
    filelock, file = require("filelock"), _FILES.opened.get(path)
    if file is not None and not file.closed:
        if file not in _FILES.locked:
            filelock.lock_descriptor(file.fileno(), poll_interval=_POLL_SECONDS)
        yield
        return
    with FileIO(path, "a") as file:
        try:
            _FILES.opened[path] = file
            filelock.lock_descriptor(file.fileno(), poll_interval=_POLL_SECONDS)
            try:
                _FILES.locked.add(file)
                yield
            finally:
                _FILES.locked.discard(file)
                filelock.unlock_descriptor(file.fileno())  # A forked child may keep it open.
        finally:
            file.close()
            _FILES.opened.pop(path, None)
