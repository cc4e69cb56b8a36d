"""A save's folder: reading its manifest and files, and committing new ones."""

import contextlib
import functools
import hashlib
import json
import os
import re
import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxreplay._folders import is_ignored
from jaxreplay._saving.chunks import Chunk, Tensors
from jaxreplay._saving.storage import Disk, require, storage_at

FORMAT = "jaxreplay"
VERSION = 4
MANIFEST = "manifest.json"
BACKUP = "manifest.backup.json"  # At a URL, the previous manifest while it is being overwritten.
_SAVE_FILE = re.compile(
    r"(steps|priorities|envs)-[\d-]+-[0-9a-f]{16}\.safetensors|[0-9a-f]{32}\.part"
    r"|manifest\.backup\.json"
)

Entry = dict[str, Any]
"""The manifest's record of one file."""


def checksum(manifest: dict[str, Any]) -> str:
    body = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def _encode(manifest: dict[str, Any]) -> bytes:
    return json.dumps(manifest, indent=1).encode()


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.storage = storage_at(path)
        self.codec = require("safetensors.numpy")
        self.name = self.storage.name

    def _full_name(self, file: str) -> str:
        return f"{self.name.rstrip('/')}/{file}"

    def _parse(self, name: str) -> Any:
        try:
            return json.loads(self.storage.read(name))
        except (ValueError, IsADirectoryError):
            return None

    def manifest(self) -> dict[str, Any]:
        """Returns the current manifest, or its backup if it is missing or partly written."""
        for name in (MANIFEST, BACKUP):
            with contextlib.suppress(FileNotFoundError, ValueError):
                return self.read_manifest(name)
        return self.read_manifest(MANIFEST)  # Raises, unless a save has just finished writing it.

    def read_manifest(self, name: str) -> dict[str, Any]:
        file = self._full_name(name)
        try:
            manifest = self._parse(name)
        except (FileNotFoundError, NotADirectoryError):
            if self.storage.is_file():
                raise ValueError(
                    f"{self.name} is a file. Pass the folder that contains {MANIFEST}."
                ) from None
            raise FileNotFoundError(
                f"{file} is missing, so {self.name} contains no finished save."
            ) from None
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise ValueError(f"{file} is damaged, or is not the manifest of a jaxreplay save.")
        if isinstance(version := manifest.get("version"), int) and version > VERSION:
            raise ValueError(
                f"{file} has format version {version}, newer than the {VERSION} that this release "
                "reads. Upgrade jaxreplay."
            )
        intact = manifest.get("sha256") == checksum(manifest)
        if not intact or not all(
            _SAVE_FILE.fullmatch(entry["name"]) for entry in manifest["files"]
        ):
            raise ValueError(f"{file} is damaged: it does not match its checksum.")
        return manifest

    def has_manifest(self, manifest: dict[str, Any]) -> bool:
        """Whether `load` would now find this manifest."""
        try:
            return self.manifest()["sha256"] == manifest["sha256"]
        except (FileNotFoundError, ValueError):
            return False

    def check_no_other_files(self) -> None:
        """Raises if the path contains anything but a save or the leftovers of one."""
        if self.storage.is_file():
            raise ValueError(f"{self.name} is a file, and a save is a folder. Choose another path.")
        names = {name for name in self.storage.sizes() if not is_ignored(name)}
        ours = set(filter(_SAVE_FILE.fullmatch, names))
        if MANIFEST in names:
            manifest = self._parse(MANIFEST)
            if manifest.get("format") == FORMAT if isinstance(manifest, dict) else ours:
                return
        if others := sorted(names - ours):
            raise ValueError(
                f"{self.name} contains other files, such as {others[0]}, and is never overwritten. "
                "Choose a new or empty folder."
            )

    def read(self, entry: Entry) -> Tensors:
        file = self._full_name(entry["name"])
        try:
            data = self.storage.read(entry["name"])
        except FileNotFoundError:
            raise FileNotFoundError(f"{file} is missing from the save.") from None
        if hashlib.sha256(data).hexdigest() != entry["sha256"]:
            raise ValueError(f"{file} is damaged: it does not match its checksum.")
        return self.codec.load(data)


class Checkpoint:
    """The committed save in a folder. It reads data files on demand."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.manifest = folder.manifest()
        self._is_v1 = self.manifest["version"] == 1  # Version 1 has no counters and no lag.
        self._chunks: dict[tuple[str, int], list[Entry]] = {}
        for entry in self.manifest["files"]:
            self._chunks.setdefault((entry["kind"], entry.get("chunk", 0)), []).append(entry)
        self.shard_entries = self._chunks["envs", 0]

    @functools.cached_property
    def shards(self) -> list[Tensors]:
        """The counters and totals of each shard, in the order of their envs."""
        return [self.folder.read(entry) for entry in self.shard_entries]

    def gathered(self, prefix: str) -> Tensors:
        """Returns the tensors under `prefix`, concatenated over the shards."""
        names = [name for name in self.shards[0] if name.startswith(prefix)]
        return {n.removeprefix(prefix): np.concatenate([p[n] for p in self.shards]) for n in names}

    def _listed(self, key: str) -> np.ndarray:
        return np.array([x for entry in self.shard_entries for x in entry[key]], np.int64)

    @functools.cached_property
    def added(self) -> np.ndarray:
        return self.gathered("env/")["added"] if self._is_v1 else self._listed("added")

    @functools.cached_property
    def lag(self) -> np.ndarray:
        return np.zeros(self.manifest["num_envs"], np.int64) if self._is_v1 else self._listed("lag")

    @functools.cached_property
    def aligned_lag(self) -> np.ndarray:
        """Gives the same chunks as `lag`, with every shard's newest chunk at the same index."""
        lag = self.lag.copy()
        length = self.manifest["chunk_length"]
        for envs in (slice(*entry["envs"]) for entry in self.shard_entries):
            lag[envs] -= (self.added[envs] + lag[envs]).max() // length * length
        return lag

    @functools.cached_property
    def writes(self) -> int:
        """How often `write` was called on plain items."""
        return int(max(self.gathered("all/")["writes"] if self._is_v1 else self._listed("writes")))

    def entries(self, kind: str, wanted: Chunk) -> Iterator[Entry]:
        """Yields the files that may contain steps of `wanted`."""
        env, number = wanted.ids
        indexes = (number + self.lag[env]) // self.manifest["chunk_length"]
        for index in np.unique(indexes):
            envs = env[indexes == index]
            for entry in self._chunks.get((kind, int(index)), ()):
                if ((entry["envs"][0] <= envs) & (envs < entry["envs"][1])).any():
                    yield entry

    def chunk(self, entry: Entry) -> Chunk:
        return Chunk.decode(entry["envs"][0], self.folder.read(entry))


class Draft:
    """One `save` call's changes to a folder, ordered so that it always contains a complete save.

    Data files are never modified and their names are never reused. Replacing the manifest commits
    the save; only then are old files removed. Leaving the `with` block before `keep` rolls back.

    Each process has its own draft, and only the leader calls `lock`, `stage` and `commit`. A
    `nested` draft belongs to a signal handler that interrupted another save, whose lock it shares.
    """

    def __init__(self, folder: Folder, nested: bool) -> None:
        self._folder = folder
        self._storage = folder.storage
        self._nested = nested
        self._written: list[str] = []
        self._locks = contextlib.ExitStack()

    def __enter__(self) -> "Draft":
        return self

    def __exit__(self, *exception: object) -> None:
        with self._locks:
            for name in self._written:
                with contextlib.suppress(OSError):  # Do not hide the error that ended the save.
                    self._storage.remove(name)

    def lock(self) -> None:
        self._folder.check_no_other_files()  # Before the lock file is created there.
        self._storage.create()
        self._locks.enter_context(self._storage.lock())
        self._old_files = set(filter(_SAVE_FILE.fullmatch, self._storage.sizes()))

    def _put(self, name: str, data: bytes) -> None:
        self._written.append(name)
        self._storage.write(name, data)

    def write(self, stem: str, tensors: Tensors) -> Entry:
        data = self._folder.codec.save({n: np.ascontiguousarray(x) for n, x in tensors.items()})
        name = f"{stem}-{secrets.token_hex(8)}.safetensors"
        self._put(name, data)
        return {"name": name, "sha256": hashlib.sha256(data).hexdigest(), "bytes": len(data)}

    def stage(self, manifest: dict[str, Any]) -> None:
        """Prepares the commit, and checks that every file in the manifest is present."""
        self._manifest = manifest
        if isinstance(self._storage, Disk):
            self._staged = f"{secrets.token_hex(16)}.part"
            self._put(self._staged, _encode(self._manifest))
            self._storage.sync()  # The files must reach the disk before the manifest does.
        sizes = self._storage.sizes()
        for entry in manifest["files"]:
            if sizes.get(entry["name"]) != entry["bytes"]:
                raise FileNotFoundError(
                    f"Nothing was saved: {entry['name']} is missing or incomplete in "
                    f"{self._folder.name}. Give all processes a folder that they share, and let "
                    "one run at a time save to a URL."
                )

    def keep(self) -> None:
        """Disables the rollback. Call it before `commit`, which may succeed and still raise."""
        self._written.clear()

    def commit(self) -> None:
        if isinstance(self._storage, Disk):
            self._storage.replace(self._staged, MANIFEST)
            self._storage.sync()
        else:
            self._overwrite_manifest()
        # An interrupted save may resume, and without a lock another run may have committed since.
        # Either needs its files, so the cleanup is then left to the next save.
        if not self._nested and self._folder.has_manifest(self._manifest):
            unused = self._old_files - {entry["name"] for entry in self._manifest["files"]}
            for name in sorted(unused, key=lambda name: name != BACKUP):
                with contextlib.suppress(PermissionError):  # On Windows, a load has it open.
                    self._storage.remove(name)

    def _overwrite_manifest(self) -> None:
        """Commits at a URL, where a backup covers a write that is not atomic.

        fsspec's `mv` is no substitute for a rename: by default it expands globs, and some drivers
        keep an existing target without raising.
        """
        try:
            previous = self._folder.read_manifest(MANIFEST)
        except (FileNotFoundError, ValueError):
            pass  # Any existing backup is the current save, and must stay.
        else:
            self._storage.write(BACKUP, _encode(previous))
            self._old_files.add(BACKUP)
        self._storage.write(MANIFEST, _encode(self._manifest))
        if not self._folder.has_manifest(self._manifest):
            raise OSError(
                f"{self._folder.name} does not return the manifest that was just written, so load "
                "would not see this save. Let one run at a time save there, and use a store that "
                "can overwrite a file and does not cache reads."
            )
