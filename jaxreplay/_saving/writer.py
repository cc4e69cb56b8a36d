"""`ShardWriter`: divides one shard into chunks, and writes those that the previous save lacks."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxreplay._ops import snapshot
from jaxreplay._saving import chunks
from jaxreplay._saving.chunks import Chunk, Tensors
from jaxreplay._saving.copying import Copy, Fingerprints, Shard
from jaxreplay._saving.folder import Draft, Entry
from jaxreplay._saving.previous import PreviousSave

T = TypeVar("T")


class Pending(NamedTuple):
    """Files whose data is on the host. `write` needs no state, and returns their entries."""

    nbytes: int
    write: Callable[[Draft], list[Entry]]


class ShardWriter:
    """First copies from the state, and then writes without it.

    Attributes:
        count: How many items `copy` yields.
        has_compared: Whether any step so far was compared with the previous save's.
    """

    def __init__(self, shard: Shard, previous: PreviousSave) -> None:
        self._shard = shard
        self._previous = previous
        self._counters, self._totals = snapshot.counters_and_totals(shard.parts, shard.state)
        added = self._counters["added"]
        first = added - self._counters["size"]
        self._envs = envs = range(shard.first_env, shard.first_env + len(added))
        self._stored = Chunk(envs.start, first, added - first)
        self._lag = chunks.choose_lag(first, added, previous.lag(envs), shard.chunk_length)
        self._chunks = chunks.split_steps(envs.start, first, added, self._lag, shard.chunk_length)
        previous.check_not_ahead(envs, added)
        self._fixed = previous.fixed_leaves(shard.layout.schema, self._totals)
        self.count = len(self._chunks) + 1
        self.has_compared = False

    def has_steps_to_compare(self) -> bool:
        return bool(self._fixed) and any(
            self._previous.file("steps", chunk.ids_hash) or self._previous.overlaps(chunk)
            for chunk in self._chunks.values()
        )

    def copy(self) -> Iterator[Pending]:
        """Reads the state, and copies to the host what must be written."""
        shard = self._shard
        yield Pending(0, functools.partial(self._write_counters, self._earlier_steps()))
        for (index, chunk), known in zip(self._chunks.items(), self._fingerprints(), strict=True):
            changed = ["steps"] if known is None else self._changed(chunk, known)
            copy: Any = (
                shard.copy(chunk, shard.chunk_length, "steps" not in changed) if changed else None
            )
            write = functools.partial(self._write_chunk, index, known, copy)
            yield Pending(copy.nbytes if copy else 0, write)

    def _fingerprints(self) -> Iterator[Fingerprints | None]:
        """`None` for each chunk if some leaves are not on the device."""
        if self._shard.lease.is_needed:
            yield from [None] * len(self._chunks)
            return
        # The device hashes one chunk ahead. Each further chunk would take temporary memory.
        upcoming = map(self._shard.fingerprint, self._chunks.values())
        pending = next(upcoming, None)
        while pending:
            fingerprints, pending = pending(), next(upcoming, None)
            yield fingerprints

    def _changed(self, chunk: Chunk, fingerprints: Fingerprints) -> list[str]:
        """The kinds of file that must be written. Raises if the previous save has other values."""
        changed = []
        for kind, own in _by_kind(fingerprints).items():
            old = self._previous.file(kind, chunk.ids_hash)
            for name in self._fixed if old and kind == "steps" else ():
                self.has_compared = True
                if old and old["fingerprints"].get(name) != own[name]:
                    self._previous.refuse_values(name)
            if not (old and old["fingerprints"] == own and self._previous.is_intact(old)):
                changed.append(kind)
        return changed

    def _write_chunk(
        self, index: int, fingerprints: Fingerprints | None, copy: Copy, draft: Draft
    ) -> list[Entry]:
        chunk = self._chunks[index]
        fingerprints = fingerprints or copy.fingerprints()
        changed = self._changed(chunk, fingerprints)
        tensors = _by_kind(copy.tensors()) if changed else {}
        if self._fixed and not self._previous.file("steps", chunk.ids_hash):
            self._compare(chunk, tensors["steps"])
        entries = []
        for kind, own in _by_kind(fingerprints).items():
            file = self._previous.file(kind, chunk.ids_hash)
            if not file or kind in changed:
                encoded = dataclasses.replace(chunk, tensors=tensors[kind]).encode()
                file = draft.write(f"{kind}-{self._envs.start}-{index}", encoded)
            about = {"kind": kind, "chunk": index, "rows": chunk.ids_hash, "fingerprints": own}
            entries.append(file | about | {"envs": [self._envs.start, self._envs.stop]})
        return entries

    def _compare(self, chunk: Chunk, tensors: Tensors) -> None:
        """Raises if the previous save has other values, in files with only some of these ids."""
        for old in map(self._previous.read, self._previous.overlaps(chunk)):
            rows = old.rows(*chunk.ids)
            found = rows >= 0
            self.has_compared |= bool(found.any())
            for name in self._fixed:
                if not chunks.same_rows(tensors[name][found], old.tensors[name][rows[found]]).all():
                    self._previous.refuse_values(name)

    def _write_counters(self, earlier: Copy | None, draft: Draft) -> list[Entry]:
        counters = self._counters | (self._earlier_frames(earlier) if earlier else {})
        tensors = {f"env/{name}": x for name, x in counters.items()}
        tensors |= {f"all/{name}": x for name, x in self._totals.items()}
        entry = draft.write(f"envs-{self._envs.start}", tensors) | {"kind": "envs"}
        entry |= {"added": self._counters["added"].tolist(), "lag": self._lag.tolist()}
        if "writes" in self._totals:
            entry["writes"] = self._totals["writes"].tolist()
        return [entry | {"envs": [self._envs.start, self._envs.stop]}]

    def _earlier_steps(self) -> Copy | None:
        """Each env's oldest step, after the evicted ones that its stack may need."""
        if not (history := self._shard.layout.history):
            return None
        stored = self._stored
        steps = Chunk(stored.first_env, stored.start - history, stored.count * 0 + history + 1)
        return self._shard.copy(steps, history + 1)

    def _earlier_frames(self, copy: Copy) -> Tensors:
        """The frames that evicted steps still provide: `[E, history, ...]`, and then zeros."""
        history = self._shard.layout.history
        oldest = copy.found["timestep"][:, -1]
        timestep = np.where(self._stored.count, oldest, self._counters["open_timestep"] + 1)
        count = np.minimum(self._counters["earlier"], timestep)
        back = history - np.arange(history + 1)
        found = dataclasses.replace(copy, mask=(back > 0) & (back <= count[:, None])).tensors()
        tensors = {"earlier": count, "earlier:timestep": timestep - count}
        for name, x in found.items():
            if name.startswith(("obs", "next_obs")):
                frames = np.zeros((len(count), history, *x.shape[1:]), x.dtype)
                frames[np.arange(history) < count[:, None]] = x
                tensors[f"earlier:{name}"] = frames
        return tensors


def _by_kind(named: dict[str, T]) -> dict[str, dict[str, T]]:
    """Separates the priorities, which change often, so that the steps' file can be reused."""
    priorities = {name: x for name, x in named.items() if name in snapshot.PRIORITIES}
    steps = {name: x for name, x in named.items() if name not in priorities}
    return ({"priorities": priorities} if priorities else {}) | {"steps": steps}
