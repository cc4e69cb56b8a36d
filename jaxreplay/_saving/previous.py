"""`PreviousSave`: the save that a new one is about to replace."""

import dataclasses
from typing import Any

import numpy as np

from jaxreplay._saving import description
from jaxreplay._saving.chunks import Chunk
from jaxreplay._saving.folder import Checkpoint, Entry, Folder
from jaxreplay._schema import Schema


class PreviousSave:
    """The save that is about to be replaced: which run it is from, and which files are reusable.

    It has no files if the folder has no save, or one that `overwrite` discards entirely.
    """

    def __init__(self, folder: Folder, overwrite: bool, verify: bool) -> None:
        self._folder = folder
        self._overwrite = overwrite
        self._verify = verify
        self._saved: Checkpoint | None = None
        self._intact: dict[str, bool] = {}
        self._files: dict[tuple[str, str | None], Entry] = {}

    def open(self, schema: Schema, num_envs: int) -> None:
        """Reads the manifest. Call it once the folder is locked."""
        try:
            saved = Checkpoint(self._folder)
        except FileNotFoundError:
            return
        except ValueError as error:
            return self._refuse(f"cannot be read ({error})", certain=False)
        if leaf := description.difference(saved.manifest["schema"], schema):
            return self._refuse(f"has another schema: {leaf}")
        if saved.manifest["num_envs"] != num_envs:
            return self._refuse(f"has {saved.manifest['num_envs']} envs, not {num_envs}")
        self._saved = saved
        self._files = {(e["kind"], e.get("rows")): e for e in saved.manifest["files"]}
        self._sizes = self._folder.storage.sizes()
        if not self._overwrite:
            try:
                self._added = saved.added
            except (FileNotFoundError, ValueError) as error:
                self._refuse(f"cannot be read ({error})", certain=False)

    def check_files(self) -> None:
        """Checks all files now, and not each when it is needed."""
        for entry in self._saved.manifest["files"] if self._saved else ():
            self.is_intact(entry)

    def _check(self, entry: Entry) -> bool:
        name, sizes = entry["name"], self._sizes
        if name not in sizes or sizes[name] != entry.get("bytes", sizes[name]):
            return False
        try:
            return not self._verify or self._folder.storage.sha256(name) == entry["sha256"]
        except FileNotFoundError:
            return False

    def _refuse(self, reason: str, certain: bool = True) -> None:
        """Raises, unless `overwrite` is set."""
        if not self._overwrite:
            raise ValueError(
                f"{self._folder.name} {'contains' if certain else 'may contain'} a checkpoint from "
                f"a different run: it {reason}. Choose another path, or pass overwrite=True to "
                "replace it."
            )

    def refuse_values(self, leaf: str) -> None:
        self._refuse(f"has other values of {leaf} at the same ids")

    def check_not_ahead(self, envs: range, added: np.ndarray) -> None:
        if self._saved is None or self._overwrite:
            return
        old = self._added[envs.start : envs.stop]
        for env in np.flatnonzero(old > added):
            self._refuse(f"has more steps added: {old[env]} for env {envs[env]}, not {added[env]}")

    def check_is_known(self, known: set[str]) -> None:
        """When no step can be compared, only a run that loaded or wrote the save may replace it."""
        if self._saved is None or self._overwrite:
            return
        if self._added.any() and self._saved.manifest["sha256"] not in known:
            self._refuse(
                "has no step that could be compared with this state's, and this buffer object "
                "neither loaded nor wrote it",
                certain=False,
            )

    def fixed_leaves(self, schema: Schema, totals: dict[str, Any]) -> list[str]:
        """Returns the leaves that must equal the save's at the same ids, if it is from this run."""
        if self._saved is None or self._overwrite:
            return []
        if schema.plain and totals["writes"][0] > self._saved.writes:
            return []
        names = schema.names("extras" if schema.plain else "obs")
        return [name for name in names if schema.leaves[name].nbytes]

    def lag(self, envs: range) -> np.ndarray | None:
        """Returns the saved lag of `envs`, if they were saved as one shard."""
        for entry in self._saved.shard_entries if self._saved else ():
            if range(*entry["envs"]) == envs and "lag" in entry:
                return np.array(entry["lag"], np.int64)
        return None

    def file(self, kind: str, ids_hash: str) -> Entry | None:
        """Returns the file that was written for exactly these ids."""
        return self._files.get((kind, ids_hash))

    def overlaps(self, chunk: Chunk) -> list[Entry]:
        """With `verify`, returns the intact files that may share ids with `chunk`."""
        if self._saved is None or not self._verify:
            return []
        added = self._added[chunk.first_env :][: len(chunk.count)]
        shared = dataclasses.replace(chunk, count=np.clip(added - chunk.start, 0, chunk.count))
        return list(filter(self.is_intact, self._saved.entries("steps", shared)))

    def read(self, entry: Entry) -> Chunk:
        return Chunk.decode(entry["envs"][0], self._folder.read(entry))

    def is_intact(self, entry: Entry) -> bool:
        if entry["name"] not in self._intact:
            self._intact[entry["name"]] = self._check(entry)
        return self._intact[entry["name"]]
