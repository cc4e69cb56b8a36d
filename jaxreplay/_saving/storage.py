"""Where a folder's bytes lie: on a disk, or behind a URL."""

import contextlib
import errno
import hashlib
import os
import re
import threading
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from jaxreplay._saving.extra import require
from jaxreplay._saving.lock import locked

LOCK = ".lock"


class Disk:
    def __init__(self, path: str) -> None:
        self.name = os.path.expanduser(path)
        self._path = Path(self.name).resolve()

    def is_file(self) -> bool:
        return self._path.is_file()

    def sizes(self) -> dict[str, int]:
        """The size of everything in the folder, by name."""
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
        """Makes the names in the folder outlast a power cut, where the file system can."""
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
        return locked(self._path / LOCK)


_URL_LOCKS: dict[str, AbstractContextManager[Any]] = {}


class Remote:
    """As `Disk`, on a file system of fsspec."""

    def __init__(self, url: str, system: Any, path: str) -> None:
        self.name, self._system, self._path = url, system, path.rstrip("/")

    def is_file(self) -> bool:
        return self._system.isfile(self._path) and not self._system.isdir(self._path)

    def sizes(self) -> dict[str, int]:
        self._system.invalidate_cache()  # Drivers remember listings, which others change.
        try:
            found = self._system.ls(self._path, detail=True)
        except FileNotFoundError:
            return {}
        sizes = {info["name"].rstrip("/"): info["size"] for info in found}
        # A bucket may hold an empty object that stands for the folder itself.
        return {path.rsplit("/", 1)[-1]: n for path, n in sizes.items() if path != self._path}

    def read(self, name: str) -> bytes:
        return self._system.cat_file(f"{self._path}/{name}")

    def sha256(self, name: str) -> str:
        return hashlib.sha256(self.read(name)).hexdigest()

    def create(self) -> None:
        if not self._system.exists(self._path):
            self._system.makedirs(self._path, exist_ok=True)

    def write(self, name: str, data: bytes) -> None:
        self._system.pipe_file(f"{self._path}/{name}", data)

    def replace(self, source: str, target: str) -> None:
        self._system.mv(f"{self._path}/{source}", f"{self._path}/{target}")

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._system.rm_file(f"{self._path}/{name}")

    def sync(self) -> None:
        """An upload that has returned is durable already."""

    def is_writable(self) -> bool:
        return True

    def lock(self) -> AbstractContextManager[Any]:
        """Keeps out other threads only: fsspec has no locks."""
        return _URL_LOCKS.setdefault(self._system.unstrip_protocol(self._path), threading.RLock())


def storage_at(path: Any) -> Disk | Remote:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        raise TypeError(f"path must be a folder's path or URL, got {path!r}.")
    if re.match(r"[a-zA-Z][\w+.-]+:/(?!/)", text):
        raise ValueError(
            f"path is {text}, a URL that has lost a slash, as it does in a pathlib.Path. Pass a "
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
