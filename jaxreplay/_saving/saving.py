"""`save`: compares a state with the previous save, and writes the chunks that changed."""

import dataclasses
import inspect
import os
import traceback
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from jaxreplay import _arguments
from jaxreplay._buffer import Buffer
from jaxreplay._external.offload import OffloadedLeaves
from jaxreplay._methods import executor_of
from jaxreplay._ops import snapshot
from jaxreplay._saving import chunks, description, shards
from jaxreplay._saving.chunks import Chunk, Source, Tensors
from jaxreplay._saving.folder import FORMAT, VERSION, Checkpoint, Draft, Entry, Folder, checksum
from jaxreplay._schema import Schema
from jaxreplay._sharded import ShardedBuffer
from jaxreplay._state import State

T = TypeVar("T")


def save(
    path: str | os.PathLike[str],
    buffer: Buffer | ShardedBuffer,
    state: State,
    *,
    overwrite: bool = False,
    progress: bool = False,
    verify: bool = True,
) -> None:
    """Writes a state to a folder, in a format that every later release opens.

    Saving to the same folder again writes only what changed. If the process dies or the disk
    fills, the previous save stays loadable. Saves to one folder take turns. It needs the extra
    `save`.

    Args:
        path: A new or empty folder, or an earlier save; a local path or a URL that fsspec serves.
            With several processes, all call `save` with a folder that they share.
        buffer: The buffer that `state` belongs to.
        state: The state to save.
        overwrite: Replaces a save from a different run: one with another schema, more steps or
            other observations at the same ids, or one that has no step to compare and that this
            `buffer` object neither loaded nor wrote. Other files are never overwritten.
        progress: Shows a progress bar.
        verify: Reads the earlier save's files back, to repair any that are damaged and to compare
            their observations. With `False` they are checked by name and size only. Steps that
            changed are found and written either way.

    Examples:
        >>> import tempfile
        >>> from jaxreplay import load
        >>> buffer = Buffer(3)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(folder, buffer, buffer.extend(buffer.init(0), [10, 11, 12, 13]))
        ...     buffer.contents(load(folder, buffer)).data.tolist()
        [11, 12, 13]
    """
    save_with_notes(path, buffer, state, {}, overwrite, progress, verify)


def save_with_notes(
    path: str | os.PathLike[str],
    buffer: Buffer | ShardedBuffer,
    state: State,
    notes: dict[str, Any],
    overwrite: bool,
    progress: bool,
    verify: bool = True,
    known: set[str] | None = None,
    external: OffloadedLeaves | None = None,
) -> None:
    """As `save`. `notes` go into the manifest; `known` has the checksums of the run's saves."""
    for name, flag in (("overwrite", overwrite), ("progress", progress), ("verify", verify)):
        _arguments.boolean(name, flag)
    executor = executor_of(buffer)
    spec = executor.spec
    is_leader = shards.is_leader(executor)
    executor.layout_of(state, on_host=True)
    layout = (external or state).layout
    folder = Folder(path)
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(state)):
        raise TypeError("state is traced, but save writes files. Call it outside jit and vmap.")
    known = shards.known_saves(buffer) if known is None else known
    manifest: dict[str, Any] = {
        "format": FORMAT,
        "version": VERSION,
        "num_envs": layout.ring.num_envs * executor.devices,
        "chunk_length": chunks.chunk_length(layout, bool(external)),
        "anchors": shards.anchors_of(spec),
        "return_to_go": spec.return_to_go,
        "alpha": getattr(spec.parts.samplers[-1], "exponent", None),
        "stack": layout.frames.width if layout.frames else 1,
        "stacked": shards.stacked_leaves(layout),
        "schema": description.describe(layout.schema),
        "options": description.describe_options(getattr(buffer, "buffer", buffer)),
        "notes": notes,
    }

    previous = PreviousSave(folder, overwrite, verify)
    writers: list[_ShardWriter] = []

    def compare() -> list[bool]:
        if not is_leader:
            folder.storage.create()
        previous.open(layout.schema, manifest["num_envs"])
        for position, shard in shards.split(executor, state).items():
            source = Source(spec.parts, shard, external, position * layout.ring.num_envs)
            writers.append(_ShardWriter(source, previous))
        return [writer.compare() for writer in writers]

    def write() -> list[Entry]:
        return [entry for writer in writers for entry in writer.write(draft, progress)]

    # NaN and infinity are valid data: a return that is not yet known is NaN.
    with jax.debug_nans(False), jax.debug_infs(False), Draft(folder, _is_nested()) as draft:
        shards.all_gather(executor, draft.lock if is_leader else folder.check_no_other_files)
        if not any(map(any, shards.all_gather(executor, compare))):
            shards.all_gather(executor, lambda: previous.check_is_known(known))
        entries = [entry for written in shards.all_gather(executor, write) for entry in written]
        manifest["files"] = sorted(entries, key=lambda e: (e["kind"], e["envs"], e.get("chunk")))
        manifest["sha256"] = checksum(manifest)
        known.add(manifest["sha256"])  # Before the commit, which may succeed and still raise.
        shards.all_gather(executor, lambda: draft.stage(manifest) if is_leader else draft.keep())
        draft.keep()
        shards.all_gather(executor, lambda: draft.commit() if is_leader else None)


def _is_nested() -> bool:
    """Whether this call interrupted another save. A second interrupt could leave a flag set."""
    stack = traceback.walk_stack(inspect.currentframe())
    return sum(frame.f_code is save_with_notes.__code__ for frame, _ in stack) > 1


class PreviousSave:
    """The save that is about to be replaced: which run it is from, and which files are reusable.

    It has no files if the folder has no save, or one that `overwrite` discards entirely.
    """

    def __init__(self, folder: Folder, overwrite: bool, verify: bool) -> None:
        self._folder = folder
        self._overwrite = overwrite
        self._verify = verify
        self._saved: Checkpoint | None = None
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
        try:
            old = self._saved.added[envs.start : envs.stop]
        except (FileNotFoundError, ValueError) as error:
            return self._refuse(f"cannot be read ({error})", certain=False)
        for env in np.flatnonzero(old > added):
            self._refuse(f"has more steps added: {old[env]} for env {envs[env]}, not {added[env]}")

    def check_is_known(self, known: set[str]) -> None:
        """When no step can be compared, only a run that loaded or wrote the save may replace it."""
        if self._saved is None or self._overwrite:
            return
        if self._saved.added.any() and self._saved.manifest["sha256"] not in known:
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

    def overlaps(self, stored: Chunk, skip: set[str]) -> Iterator[tuple[Chunk, Chunk, int]]:
        """With `verify`, reads the files that share ids with `stored` and are not in `skip`.

        Yields each file's chunk, the shared ids, and the save's chunk length.
        """
        if self._saved is None or not self._verify:
            return
        length = self._saved.manifest["chunk_length"]
        for entry in self._saved.manifest["files"]:
            low = max(entry["envs"][0], stored.first_env)
            high = min(entry["envs"][1], stored.first_env + len(stored.count))
            if entry["kind"] != "steps" or entry.get("rows") in skip or low >= high:
                continue
            local = slice(low - stored.first_env, high - stored.first_env)
            first = stored.start[local]
            stop = np.minimum(first + stored.count[local], self._saved.added[low:high])
            boundary = entry["chunk"] * length - self._saved.lag[low:high]
            start, end = (np.clip(x, boundary, boundary + length) for x in (first, stop))
            if (end > start).any():
                try:
                    old = self._saved.chunk(entry)
                except (FileNotFoundError, ValueError):
                    continue  # Rewriting its steps repairs the save.
                yield old, Chunk(low, start, np.maximum(end - start, 0)), length

    def is_intact(self, entry: Entry) -> bool:
        if self._sizes.get(entry["name"]) != entry["bytes"]:
            return False
        try:
            return not self._verify or self._folder.storage.sha256(entry["name"]) == entry["sha256"]
        except FileNotFoundError:
            return False


class _ShardWriter:
    """Divides one shard into chunks, and writes those that the previous save lacks."""

    def __init__(self, source: Source, previous: PreviousSave) -> None:
        self._source = source
        self._previous = previous
        self._length = chunks.chunk_length(source.layout, bool(source.external))
        self._counters, self._totals = snapshot.counters_and_totals(source.parts, source.state)
        added = self._counters["added"]
        first = added - self._counters["size"]
        self._envs = envs = range(source.first_env, source.first_env + len(added))
        self._stored = Chunk(envs.start, first, added - first)
        self._lag = chunks.choose_lag(first, added, previous.lag(envs), self._length)
        self._chunks = chunks.split_steps(envs.start, first, added, self._lag, self._length)
        previous.check_not_ahead(envs, added)
        self._fixed = previous.fixed_leaves(source.layout.schema, self._totals)

    def compare(self) -> bool:
        """Raises if the previous save has other values. Returns whether any step is compared.

        A file with exactly the ids of a new chunk is compared later, by its fingerprints.
        """
        if not self._fixed:
            return False
        hashes = {chunk.ids_hash for chunk in self._chunks.values()}
        compared = any(self._previous.file("steps", ids_hash) for ids_hash in hashes)
        for old, shared, length in self._previous.overlaps(self._stored, skip=hashes):
            new = chunks.fetch(self._source, shared, length)
            rows = old.rows(*shared.ids)
            found = rows >= 0
            compared |= bool(found.any())
            for name in self._fixed:
                if not chunks.same_rows(new[name][found], old.tensors[name][rows[found]]).all():
                    self._previous.refuse_values(name)
        return compared

    def write(self, draft: Draft, progress: bool) -> list[Entry]:
        """Returns the manifest entries of all the shard's files, new or reused."""
        entries = [self._write_counters(draft)]
        # The device hashes one chunk ahead. Each further chunk would take temporary memory.
        upcoming = (
            chunks.fingerprint(self._source, c, self._length) for c in self._chunks.values()
        )
        pending = next(upcoming, None)
        for index, chunk in chunks.with_progress_bar(list(self._chunks.items()), "save", progress):
            assert pending is not None
            fingerprints = _by_kind(pending())
            files = {kind: self._unchanged(kind, chunk, x) for kind, x in fingerprints.items()}
            fetched = None if files["steps"] else self._fetch(chunk)
            pending = next(upcoming, None)
            for kind, file in files.items():
                if not (file and self._previous.is_intact(file)):
                    fetched = fetched or self._fetch(chunk)
                    encoded = dataclasses.replace(chunk, tensors=fetched[kind]).encode()
                    file = draft.write(f"{kind}-{self._envs.start}-{index}", encoded)
                about = {"chunk": index, "rows": chunk.ids_hash, "fingerprints": fingerprints[kind]}
                entries.append(file | {"kind": kind} | about)
        return [entry | {"envs": [self._envs.start, self._envs.stop]} for entry in entries]

    def _write_counters(self, draft: Draft) -> Entry:
        tensors = {f"env/{name}": x for name, x in self._counters.items()}
        tensors |= {f"all/{name}": x for name, x in self._totals.items()}
        tensors |= {f"env/{name}": x for name, x in self._earlier_frames().items()}
        entry = draft.write(f"envs-{self._envs.start}", tensors) | {"kind": "envs"}
        entry |= {"added": self._counters["added"].tolist(), "lag": self._lag.tolist()}
        if "writes" in self._totals:
            entry["writes"] = self._totals["writes"].tolist()
        return entry

    def _earlier_frames(self) -> Tensors:
        """The frames that evicted steps still provide: `[E, history, ...]`, and then zeros."""
        if not (history := self._source.layout.history):
            return {}
        stored = self._stored
        steps = Chunk(
            stored.first_env, stored.start - history, np.full_like(stored.count, history + 1)
        )
        back = history - np.arange(history + 1)
        has_frames = (back > 0) & (back <= self._counters["earlier"][:, None])
        found = chunks.fetch(self._source, steps, history + 1, has_frames.ravel())
        found = {name: x.reshape(-1, history + 1, *x.shape[1:]) for name, x in found.items()}
        timestep = np.where(
            stored.count, found["timestep"][:, -1], self._counters["open_timestep"] + 1
        )
        count = np.minimum(self._counters["earlier"], timestep)
        tensors = {"earlier": count, "earlier:timestep": timestep - count}
        env, t = np.nonzero(np.arange(history) < count[:, None])
        for name, x in found.items():
            if name.startswith(("obs", "next_obs")):
                tensors[f"earlier:{name}"] = frames = np.zeros_like(x[:, :history])
                frames[env, t] = x[env, t + history - count[env]]
        return tensors

    def _fetch(self, chunk: Chunk) -> dict[str, Tensors]:
        return _by_kind(chunks.fetch(self._source, chunk, self._length))

    def _unchanged(self, kind: str, chunk: Chunk, fingerprints: dict[str, str]) -> Entry | None:
        """Returns the previous save's file for `chunk`, if it has the same values."""
        if (entry := self._previous.file(kind, chunk.ids_hash)) is None:
            return None
        for name in self._fixed:
            if entry["fingerprints"].get(name) != fingerprints.get(name):
                self._previous.refuse_values(name)
        return entry if entry["fingerprints"] == fingerprints else None


def _by_kind(named: dict[str, T]) -> dict[str, dict[str, T]]:
    """Separates the priorities, which change often, so that the steps' file can be reused."""
    priorities = {name: named.pop(name) for name in snapshot.PRIORITIES if name in named}
    return ({"priorities": priorities} if priorities else {}) | {"steps": named}
