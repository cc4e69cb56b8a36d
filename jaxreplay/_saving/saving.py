"""`save`."""

import dataclasses
import inspect
import os
import traceback
from typing import Any, TypeVar

import jax

from jaxreplay import _arguments
from jaxreplay._buffer import Buffer
from jaxreplay._core import snapshot
from jaxreplay._core.state import State
from jaxreplay._saving import cuts, description, fetching, shards
from jaxreplay._saving.chunk import Chunk, Tensors
from jaxreplay._saving.draft import Draft, drafting
from jaxreplay._saving.folder import Entry, Folder
from jaxreplay._saving.past import Past
from jaxreplay._sharded.buffer import ShardedBuffer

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
        overwrite: Replaces a save that cannot be this run's past: one with another schema, more
            steps, or other observations at the same ids. Other files are never overwritten.
        progress: Shows a progress bar.
        verify: Reads the earlier save's files back, to mend any that are damaged and to compare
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
) -> None:
    for name, flag in (("overwrite", overwrite), ("progress", progress), ("verify", verify)):
        _arguments.boolean(name, flag)
    (local, devices), leads = shards.local_buffer(buffer), shards.leads(buffer)
    layout, folder = buffer._layout(state), Folder(path)
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(state)):
        raise TypeError("state is traced, but save writes files. Call it outside jit and vmap.")
    manifest: dict[str, Any] = {
        "num_envs": layout.ring.num_envs * devices,
        "chunk_length": cuts.chunk_length(layout),
        "anchors": shards.anchors_of(local),
        "return_to_go": None,
        "alpha": None,
        "schema": description.describe(layout.schema),
        "notes": notes,
    }
    for part in local._parts.all:
        manifest |= part._settings()

    def write() -> list[Entry]:
        if not leads:
            folder.storage.create()
        past = Past(folder, layout.schema, manifest["num_envs"], overwrite, verify)
        own = {at: (local._parts, one) for at, one in shards.split(buffer, state).items()}
        return [entry for at in own for entry in _shard(draft, past, at, own[at], progress)]

    # NaN and infinity are data here: a return that is not known yet is NaN.
    with jax.debug_nans(False), jax.debug_infs(False), drafting(folder, _interrupts()) as draft:
        shards.everywhere(buffer, draft.lock if leads else folder.check_is_ours)
        entries = [entry for written in shards.everywhere(buffer, write) for entry in written]
        manifest["files"] = sorted(entries, key=lambda e: (e["kind"], e["envs"], e.get("chunk")))
        shards.everywhere(buffer, lambda: draft.stage(manifest) if leads else draft.keep())
        draft.keep()
        shards.everywhere(buffer, lambda: draft.commit() if leads else None)


def _interrupts() -> bool:
    """Whether another save is on the stack. A flag could be left set by a second interrupt."""
    stack = traceback.walk_stack(inspect.currentframe())
    return sum(frame.f_code is save_with_notes.__code__ for frame, _ in stack) > 1


def _shard(
    draft: Draft, past: Past, position: int, source: fetching.Source, progress: bool
) -> list[Entry]:
    """Writes the files of one shard, except those of the last save that still hold."""
    counters, totals = snapshot.counters_and_totals(*source)
    added, length = counters["added"], cuts.chunk_length(source[1].layout)
    envs = range(position * len(added), (position + 1) * len(added))
    held = Chunk(envs.start, added - counters["size"], counters["size"], {})
    lag = cuts.choose_lag(held.start, added, past.lag(envs), length)
    chunks = cuts.chunks_of(envs.start, held.start, added, lag, length)
    fixed = past.check_counts(envs, added, totals)
    past.check_values(source, held, {chunk.fingerprint for chunk in chunks.values()}, fixed)

    def fetch(chunk: Chunk) -> dict[str, Tensors]:
        return _by_kind(fetching.tensors(source, envs.start, chunk, length))

    tensors = {f"env/{name}": x for name, x in counters.items()}
    tensors |= {f"all/{name}": x for name, x in totals.items()}
    facts = {"added": added.tolist(), "lag": lag.tolist()}
    facts |= {"writes": totals["writes"].tolist()} if "writes" in totals else {}
    place = {"envs": [envs.start, envs.stop]}
    entries = [draft.write(f"envs-{envs.start}", tensors) | {"kind": "envs"} | place | facts]
    # The device works one chunk ahead. Further ahead, each chunk would hold scratch memory.
    upcoming = (fetching.fingerprints(source, chunk, length) for chunk in chunks.values())
    pending = next(upcoming, None)
    for index, chunk in shards.shown(list(chunks.items()), "save", progress):
        assert pending is not None
        fingerprints = _by_kind(pending())
        files = {kind: past.match(kind, chunk, x, fixed) for kind, x in fingerprints.items()}
        fetched = None if files["steps"] else fetch(chunk)
        pending = next(upcoming, None)
        for kind, file in files.items():
            if not (file and past.is_intact(file)):
                fetched = fetched or fetch(chunk)
                encoded = dataclasses.replace(chunk, tensors=fetched[kind]).encode()
                file = draft.write(f"{kind}-{envs.start}-{index}", encoded)
            facts = {"chunk": index, "rows": chunk.fingerprint, "fingerprints": fingerprints[kind]}
            entries.append(file | {"kind": kind} | place | facts)
    return entries


def _by_kind(named: dict[str, T]) -> dict[str, dict[str, T]]:
    """Priorities change all the time, and in a file of their own leave the steps' files alone."""
    kinds = {"priorities": {"priority": named.pop("priority")}} if "priority" in named else {}
    return kinds | {"steps": named}
