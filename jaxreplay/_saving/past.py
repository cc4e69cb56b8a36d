"""The save that a folder holds already: whether it is this run's, and which files still hold."""

from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np

from jaxreplay._saving import description, fetching
from jaxreplay._saving.chunk import Chunk, same_rows
from jaxreplay._saving.folder import Entry, Folder
from jaxreplay._saving.saved import Save
from jaxreplay._schema import Schema


class Past:
    """A folder with no save, or with one that is of no use, is a past with no files."""

    def __init__(
        self, folder: Folder, schema: Schema, num_envs: int, overwrite: bool, verify: bool
    ) -> None:
        self._folder, self._schema = folder, schema
        self._overwrite, self._verify = overwrite, verify
        self._saved = self._open(num_envs)
        self._files: list[Entry] = self._saved.manifest["files"] if self._saved else []
        self._by_rows = {(entry["kind"], entry.get("rows")): entry for entry in self._files}
        self._sizes = folder.storage.sizes()

    def _open(self, num_envs: int) -> Save | None:
        try:
            saved = Save(self._folder)
        except FileNotFoundError:
            return None
        except ValueError as error:
            how = f"cannot be read ({error})"
        else:
            if leaf := description.difference(saved.manifest["schema"], self._schema):
                how = f"has another schema: {leaf}"
            elif saved.manifest["num_envs"] != num_envs:
                how = f"has {saved.manifest['num_envs']} envs, not {num_envs}"
            else:
                return saved
        return None if self._overwrite else self._refuse(how)

    def _refuse(self, how: str) -> NoReturn:
        raise ValueError(
            f"The save in {self._folder.name} is not this run's past: it {how}. Choose another "
            "path, or pass overwrite=True to replace it."
        )

    def _refuse_changes(self, changed: Iterable[str]) -> None:
        for name in changed:
            self._refuse(f"has other values of {name} at the same ids")

    def lag(self, envs: range) -> np.ndarray | None:
        """The lag of a shard's envs, if they were one shard then too."""
        for entry in self._saved.shard_entries if self._saved else ():
            if range(*entry["envs"]) == envs and "lag" in entry:
                return np.array(entry["lag"], np.int64)
        return None

    def check_counts(self, envs: range, added: np.ndarray, totals: dict[str, Any]) -> list[str]:
        """Refuses a save that is ahead, and returns the leaves that one run never changes."""
        if self._saved is None or self._overwrite:
            return []
        try:
            before = self._saved.added[envs.start : envs.stop]
        except (FileNotFoundError, ValueError) as error:
            self._refuse(f"cannot be read ({error})")
        for env in np.flatnonzero(before > added):
            self._refuse(
                f"has more steps added: {before[env]} for env {envs[env]}, not {added[env]}"
            )
        if not self._schema.plain:
            return self._schema.names("obs")
        return self._schema.names("extras") if totals["writes"][0] <= self._saved.writes else []

    def check_values(
        self, source: fetching.Source, held: Chunk, rows: set[str], fixed: list[str]
    ) -> None:
        """Compares the `held` steps with the files that no fingerprint can speak for.

        Those are the files whose rows are not exactly the `rows` of one of the new chunks.
        """
        if self._saved is None or not (fixed and self._verify):
            return
        length, lag = self._saved.manifest["chunk_length"], self._saved.lag
        for entry in self._files:
            low = max(entry["envs"][0], held.first_env)
            high = min(entry["envs"][1], held.first_env + len(held.count))
            if entry["kind"] != "steps" or entry.get("rows") in rows or low >= high:
                continue
            own = slice(low - held.first_env, high - held.first_env)
            cut, first = entry["chunk"] * length - lag[low:high], held.start[own]
            stop = np.minimum(first + held.count[own], self._saved.added[low:high])
            start, end = (np.clip(x, cut, cut + length) for x in (first, stop))
            if (end > start).any():
                both = Chunk(low, start, np.maximum(end - start, 0), {})
                self._compare(entry, both, source, held.first_env, fixed)

    def _compare(
        self, entry: Entry, wanted: Chunk, source: fetching.Source, first_env: int, fixed: list[str]
    ) -> None:
        assert self._saved is not None
        try:
            old = self._saved.chunk(entry)
        except (FileNotFoundError, ValueError):
            return  # Writing its steps anew mends the save.
        new = fetching.tensors(source, first_env, wanted, self._saved.manifest["chunk_length"])
        rows = old.rows(*wanted.ids)
        shared = rows >= 0
        self._refuse_changes(
            name
            for name in fixed
            if not same_rows(new[name][shared], old.tensors[name][rows[shared]]).all()
        )

    def match(
        self, kind: str, chunk: Chunk, fingerprints: dict[str, str], fixed: list[str]
    ) -> Entry | None:
        """The file that was written for exactly these steps."""
        if (entry := self._by_rows.get((kind, chunk.fingerprint))) is None:
            return None
        old = entry["fingerprints"]
        self._refuse_changes(name for name in fixed if old.get(name) != fingerprints.get(name))
        return entry if old == fingerprints else None

    def is_intact(self, entry: Entry) -> bool:
        if self._sizes.get(entry["name"]) != entry["bytes"]:
            return False
        try:
            return not self._verify or self._folder.storage.sha256(entry["name"]) == entry["sha256"]
        except FileNotFoundError:
            return False
