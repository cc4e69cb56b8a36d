"""File access for a save's folder, on a local disk or at an fsspec URL."""

import contextlib
import errno
import hashlib
import os
import re
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from io import FileIO
from pathlib import Path
from typing import Any

from jaxreplay import _arguments
from jaxreplay._folders import LOCK

_POLL_SECONDS = 0.005
_URL_LOCKS: dict[str, AbstractContextManager[Any]] = {}
_CACHE_LAYER = re.compile(r"(^|(?<=::))(simplecache|filecache|blockcache|cached)(://)?::")


def require(module: str, feature: str = "Saving") -> Any:
    """Imports a module of the extra `save`, or says how to install it."""
    return _arguments.require(module, feature, "save")


class _LockFiles(threading.local):
    def __init__(self) -> None:
        self.opened: dict[Path, FileIO] = {}
        self.locked: set[FileIO] = set()


_LOCK_FILES = _LockFiles()


@contextlib.contextmanager
def _file_lock(path: Path) -> Iterator[None]:
    """Excludes other threads and processes, but not this thread's signal handlers.

    A handler reuses the descriptor of the call that it interrupts, so it cannot deadlock with that
    call. `filelock.FileLock` can, if the signal arrives while it updates its own state.
    """
    filelock = require("filelock")
    file = _LOCK_FILES.opened.get(path)
    if file is not None and not file.closed:
        if file not in _LOCK_FILES.locked:
            filelock.lock_descriptor(file.fileno(), poll_interval=_POLL_SECONDS)
        yield
        return
    with FileIO(path, "a") as file:
        try:
            _LOCK_FILES.opened[path] = file
            filelock.lock_descriptor(file.fileno(), poll_interval=_POLL_SECONDS)
            try:
                _LOCK_FILES.locked.add(file)
                yield
            finally:
                _LOCK_FILES.locked.discard(file)
                filelock.unlock_descriptor(file.fileno())  # A forked child may keep it open.
        finally:
            file.close()
            _LOCK_FILES.opened.pop(path, None)


class Disk:
    def __init__(self, path: str) -> None:
        self.name = os.path.expanduser(path)
        self._path = Path(self.name).resolve()

    def is_file(self) -> bool:
        return self._path.is_file()

    def sizes(self) -> dict[str, int]:
        """Returns the size in bytes of each entry in the folder, by name."""
        sizes = {}
        for file in self._path.iterdir() if self._path.exists() else ():
            with contextlib.suppress(FileNotFoundError):  # Another save has just removed it.
                sizes[file.name] = (file.stat() if file.exists() else file.lstat()).st_size
        return sizes

    def read(self, name: str) -> bytes:
        return (self._path / name).read_bytes()

    def sha256(self, name: str) -> str:
        with (self._path / name).open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    def create(self) -> None:
        self._path.mkdir(parents=True, exist_ok=True)

    def write(self, name: str, data: bytes) -> None:
        with (self._path / name).open("wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())

    def replace(self, source: str, target: str) -> None:
        os.replace(self._path / source, self._path / target)

    def remove(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)

    def sync(self) -> None:
        """Flushes the directory entries to disk, if the file system supports it."""
        if os.name != "posix":
            return
        descriptor = os.open(self._path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
                raise
        finally:
            os.close(descriptor)

    def is_writable(self) -> bool:
        return os.access(self._path, os.W_OK)

    def lock(self) -> AbstractContextManager[Any]:
        return _file_lock(self._path / LOCK)


class Remote:
    """A folder on an fsspec file system. Unlike `Disk`, it has no atomic rename."""

    def __init__(self, url: str, system: Any, path: str) -> None:
        self.name = url
        self._system = system
        self._path = path.rstrip("/")

    def is_file(self) -> bool:
        return self._system.isfile(self._path) and not self._system.isdir(self._path)

    def sizes(self) -> dict[str, int]:
        self._system.invalidate_cache()  # Another process may have changed a cached listing.
        try:
            found = self._system.ls(self._path, detail=True)
        except FileNotFoundError:
            return {}
        sizes = {info["name"].rstrip("/"): info["size"] for info in found}
        # A bucket may list an empty placeholder object for the folder itself.
        return {path.rsplit("/", 1)[-1]: n for path, n in sizes.items() if path != self._path}

    def read(self, name: str) -> bytes:
        if not name.endswith(".safetensors"):  # A cached listing may have a manifest's old size.
            self._system.invalidate_cache()
        return self._system.cat_file(f"{self._path}/{name}")

    def sha256(self, name: str) -> str:
        return hashlib.sha256(self.read(name)).hexdigest()

    def create(self) -> None:
        if not self._system.exists(self._path):
            self._system.makedirs(self._path, exist_ok=True)

    def write(self, name: str, data: bytes) -> None:
        self._system.pipe_file(f"{self._path}/{name}", data)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._system.rm_file(f"{self._path}/{name}")

    def is_writable(self) -> bool:
        return True

    def lock(self) -> AbstractContextManager[Any]:
        """Excludes other threads only, since fsspec has no locks."""
        return _URL_LOCKS.setdefault(self._system.unstrip_protocol(self._path), threading.RLock())


def storage_at(path: Any) -> Disk | Remote:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        raise TypeError(f"path must be a folder's path or URL, got {path!r}.")
    text = _CACHE_LAYER.sub("", text)  # A cache would keep serving a replaced manifest.
    if re.match(r"[a-zA-Z][\w+.-]+:/(?!/)", text):
        raise ValueError(
            f"path is {text}, a URL with a missing slash (pathlib.Path removes one). Pass a "
            "URL as a string, or a local folder by its absolute path."
        )
    if not re.match(r"[a-zA-Z][\w+.:-]*://", text):
        return Disk(text)
    fsspec = require("fsspec", "A URL")
    try:
        system, inner = fsspec.url_to_fs(text)
    except ImportError as error:
        raise ImportError(f"path is {text}, whose fsspec driver is missing: {error}") from error
    except ValueError as error:
        raise ValueError(
            f"path is {text}, which fsspec cannot open ({error}). Check the URL, or install the "
            "package that gives fsspec a driver for it."
        ) from error
    is_local = isinstance(system, fsspec.get_filesystem_class("file"))
    return Disk(inner) if is_local else Remote(text, system, inner)
