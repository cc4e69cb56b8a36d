"""`save`: compares a state with the previous save, and writes the chunks that changed."""

import collections
import contextlib
import inspect
import itertools
import os
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax

from jaxreplay import _arguments
from jaxreplay._buffer import Buffer
from jaxreplay._executor import Executor
from jaxreplay._external.store import Lease
from jaxreplay._methods import executor_of
from jaxreplay._saving import chunks, description, shards
from jaxreplay._saving.copying import Shard
from jaxreplay._saving.folder import FORMAT, VERSION, Draft, Entry, Folder, checksum
from jaxreplay._saving.previous import PreviousSave
from jaxreplay._saving.writer import Pending, ShardWriter
from jaxreplay._sharded import ShardedBuffer
from jaxreplay._state import State
from jaxreplay._store import Layout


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
    layout = executor_of(buffer).layout_of(state, on_host=True)
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(state)):
        raise TypeError("state is traced, but save writes files. Call it outside jit and vmap.")
    known = shards.known_saves(buffer)
    moment = contextlib.nullcontext(Moment(state, Lease(), {}))
    Save(path, buffer, layout, known, overwrite, progress, verify).run(moment)


class Moment(NamedTuple):
    """What is saved. `notes` go into the manifest."""

    state: State
    lease: Lease
    notes: dict[str, Any]


def shards_of(executor: Executor, layout: Layout, state: State, lease: Lease) -> list[Shard]:
    """The shards that this process saves. `layout` includes any offloaded leaves."""
    return [
        Shard(executor.spec.parts, shard, lease, layout, position * layout.ring.num_envs)
        for position, shard in shards.split(executor, state).items()
    ]


class Save:
    """One call of `save`. `known` has the checksums of the run's saves, and gets the new one."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        buffer: Buffer | ShardedBuffer,
        layout: Layout,
        known: set[str],
        overwrite: bool,
        progress: bool,
        verify: bool,
    ) -> None:
        for name, flag in (("overwrite", overwrite), ("progress", progress), ("verify", verify)):
            _arguments.boolean(name, flag)
        self._buffer = buffer
        self._executor = executor_of(buffer)
        self._layout = layout
        self._known = known
        self._progress = progress
        self._folder = Folder(path)
        self._previous = PreviousSave(self._folder, overwrite, verify)

    def run(self, moment: AbstractContextManager[Moment], ahead: int | None = None) -> None:
        """Enters `moment`, and leaves it once all that must be written is on the host.

        Its state must stay valid inside, and its lease until the end. Give `ahead` if others wait
        meanwhile: the old files are then checked first, and copies of that many bytes may wait.
        """
        executor, folder, previous = self._executor, self._folder, self._previous
        is_leader = shards.is_leader(executor)
        writers: list[ShardWriter] = []

        def open_previous() -> None:
            if not is_leader:
                folder.storage.create()
            previous.open(self._layout.schema, self._layout.ring.num_envs * executor.devices)
            if ahead is not None:
                previous.check_files()

        def plan() -> bool:
            own = shards_of(executor, self._layout, state, lease)
            writers.extend(ShardWriter(shard, previous) for shard in own)
            return any(writer.has_steps_to_compare() for writer in writers)

        def write() -> list[Entry]:
            copied = itertools.chain.from_iterable(writer.copy() for writer in writers)
            total = sum(writer.count for writer in writers)
            ready = _read_ahead(copied, ahead or 0, inside.close)
            files = chunks.with_progress_bar(ready, total, "save", self._progress)
            return [entry for pending in files for entry in pending.write(draft)]

        def check_same_run(is_compared: Callable[[], bool]) -> None:
            if not any(shards.all_gather(executor, is_compared)):
                shards.all_gather(executor, lambda: previous.check_is_known(self._known))

        # NaN and infinity are valid data: a return that is not yet known is NaN.
        with jax.debug_nans(False), jax.debug_infs(False), Draft(folder, _is_nested()) as draft:
            shards.all_gather(executor, draft.lock if is_leader else folder.check_no_other_files)
            shards.all_gather(executor, open_previous)
            with contextlib.ExitStack() as inside:
                state, lease, notes = inside.enter_context(moment)
                check_same_run(plan)
                entries = [x for written in shards.all_gather(executor, write) for x in written]
            check_same_run(lambda: any(writer.has_compared for writer in writers))
            manifest = self._manifest(entries, notes, lease, state.layout.given.is_shuffled)
            # Before the commit, which may succeed and still raise.
            self._known.add(manifest["sha256"])
            shards.all_gather(
                executor, lambda: draft.stage(manifest) if is_leader else draft.keep()
            )
            draft.keep()
            shards.all_gather(executor, lambda: draft.commit() if is_leader else None)

    def _manifest(
        self, files: list[Entry], notes: dict[str, Any], lease: Lease, is_shuffled: bool
    ) -> dict[str, Any]:
        layout, spec = self._layout, self._executor.spec
        manifest = {
            "format": FORMAT,
            "version": VERSION,
            "num_envs": layout.ring.num_envs * self._executor.devices,
            "chunk_length": chunks.chunk_length(layout, lease.is_needed),
            "anchors": shards.anchors_of(spec),
            "return_to_go": spec.return_to_go,
            "alpha": getattr(spec.parts.samplers[-1], "exponent", None),
            "stack": layout.frames.width if layout.frames else 1,
            "stacked": shards.stacked_leaves(layout),
            "shuffled": is_shuffled,
            "schema": description.describe(layout.schema),
            "options": description.describe_options(getattr(self._buffer, "buffer", self._buffer)),
            "notes": notes,
            "files": sorted(files, key=lambda e: (e["kind"], e["envs"], e.get("chunk"))),
        }
        return manifest | {"sha256": checksum(manifest)}


def _read_ahead(
    files: Iterable[Pending], limit: int, on_end: Callable[[], None]
) -> Iterator[Pending]:
    """Yields `files`, but first takes more while those that wait have under `limit` bytes."""
    waiting = collections.deque[Pending]()
    nbytes = 0
    for file in files:
        waiting.append(file)
        nbytes += file.nbytes
        while waiting and nbytes >= limit:
            nbytes -= waiting[0].nbytes
            yield waiting.popleft()
    on_end()
    while waiting:
        yield waiting.popleft()


def _is_nested() -> bool:
    """Whether this call interrupted another save. A second interrupt could leave a flag set."""
    stack = traceback.walk_stack(inspect.currentframe())
    return sum(frame.f_code is Save.run.__code__ for frame, _ in stack) > 1
