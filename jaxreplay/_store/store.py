"""The steps of every env, and the writes that keep their bookkeeping right."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._arrays.indexing import count, iota, running_sum, signed, take, unsigned
from jaxreplay._step import PyTree, Step, StepId
from jaxreplay._store.episodes import Progress
from jaxreplay._store.layout import Layout
from jaxreplay._store.ring import Cursor
from jaxreplay._store.rule import cut_withdraws, has_holes, marks
from jaxreplay._store.table import Columns, Sheets
from jaxreplay._xla import after

# The values of the column `end`.
GOES_ON, TERMINATED, TRUNCATED = 0, 1, 2


def flags_of(end: Array) -> tuple[Array, Array]:
    return end == TERMINATED, end == TRUNCATED


class Span(NamedTuple):
    """For each env, `[E]`: the rank of its oldest anchor, and how many anchors it has."""

    first: Array
    count: Array  # type: ignore[assignment]


class FrameCount(NamedTuple):
    cursor: Cursor
    size: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Store:
    """The large arrays of each table, and counters that are all `[E, ...]`.

    Beside "steps", each index has a table: a ring of the numbers of one rule's markers, by rank.
    The steps hold the way back.

    If `obs` and `next_obs` share "frames", an episode of `n` steps has `n + 1` of them. Beside each
    stands its `owner`: the number of the first step whose `obs` is that frame or a later one. So
    the oldest frame says which is the oldest step that is still complete.
    """

    layout: Layout = dataclasses.field(metadata={"static": True})
    tables: dict[str, Sheets]
    size: Array
    cursor: Cursor
    wraps: Array  # How often `cursor.count` has passed 2**32.
    progress: Progress
    indexes: dict[str, Cursor]
    spans: dict[str, Span]
    frames: FrameCount | None
    bulk: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether reads are of as many steps as there are."""

    @staticmethod
    def zeros(layout: Layout) -> "Store":
        cursor, reward = layout.ring.start(), layout.schema.fields.get("reward")
        # A span that takes reads of the table is kept, so that asking for it reads only counters.
        kept = [rule for rule in layout.rules if has_holes(rule) or layout.history]
        return Store(
            layout,
            tables={name: table.zeros() for name, table in layout.tables.items()},
            size=cursor.position,
            cursor=cursor,
            wraps=cursor.count,
            progress=Progress.zeros(layout.ring.num_envs, reward.leaves[0] if reward else None),
            indexes=dict.fromkeys(layout.indexed, cursor),
            spans={layout.name(rule): Span(cursor.count, cursor.position) for rule in kept},
            frames=FrameCount(cursor, cursor.position) if layout.shares_frames else None,
        )

    def replace(self, **fields: Any) -> "Store":
        return dataclasses.replace(self, **fields)

    def with_sheets(self, sheets: Sheets, table: str = "steps") -> "Store":
        return self.replace(tables=self.tables | {table: sheets})

    def _get(self, table: str, slot: Array, names: Sequence[str]) -> Columns:
        return self.layout.tables[table].read(self.tables[table], slot, names, self.bulk)

    def _put(self, table: str, slot: Array, values: Columns) -> "Store":
        sheets = self.layout.tables[table].write(self.tables[table], slot, values)
        return self.with_sheets(sheets, table)

    @property
    def open_steps(self) -> Array:
        """How many of each env's steps belong to its open episode."""
        return self.progress.open_steps(self.size)

    def ago(self, steps: Array) -> StepId:
        """The ids of `[..., E]` steps ago. The newest step is 1 ago, and the oldest `size`."""
        env = iota(steps.shape, -1)
        return StepId(env, jnp.broadcast_to(self.cursor.count, steps.shape) - unsigned(steps))

    def age(self, id: StepId) -> Array:
        """How many steps of its env came after each id."""
        return signed(take(self.cursor.count, id.env) - id.step) - 1

    def holds(self, id: StepId) -> Array:
        known = (id.env >= 0) & (id.env < self.layout.ring.num_envs)
        return known & (unsigned(self.age(id)) < unsigned(take(self.size, id.env)))

    def read(self, id: StepId, names: Iterable[str]) -> Columns:
        """Those of the named columns that exist. An id that is not held reads some other step."""
        names = [name for name in names if name in self.layout.columns]
        return self._get("steps", self.layout.ring.slot(self.cursor, *id), names)

    def frame(self, env: Array, number: Array, name: str = "obs") -> PyTree:
        assert self.frames
        slot = self.layout.frame_ring.slot(self.frames.cursor, env, number)
        return self._get("frames", slot, [name])[name]

    def marker(self, index: str, env: Array, rank: Array) -> StepId:
        slot = self.layout.ranks.slot(self.indexes[index], env, rank)
        return StepId(env, self._get(index, slot, ["marker"])["marker"])

    def overwrite(self, id: StepId, mask: Array, values: Columns) -> "Store":
        """Writes leaves of the steps in `mask`, which must be held and distinct."""
        slot = jnp.where(mask, self.layout.ring.slot(self.cursor, *id), -1)
        return self._put("steps", after(slot, values, self.size, self.spans), values)

    def cut(self, mask: Array, terminated: Array) -> "Store":
        """Finishes the open episodes in `mask`. Their newest step is `terminated`, or truncated."""
        mask &= self.progress.is_open
        held, newest = mask & (self.size > 0), self.ago(jnp.ones_like(self.size))
        end = unsigned(jnp.where(terminated, TERMINATED, TRUNCATED))
        indexes, no = dict(self.indexes), jnp.zeros_like(held)
        for name, rule in self.layout.indexed.items():
            if cut_withdraws(rule):
                step = rule, newest.step, self.progress.open_timestep
                lost = held & marks(*step, no, no) & ~marks(*step, terminated, ~terminated)
                indexes[name] = self.layout.ranks.advance(indexes[name], -lost.astype(jnp.int32))
        progress = self.progress.cut(mask, self.cursor.count)
        written = self.overwrite(newest, held, {"end": [end]})
        return written.replace(indexes=indexes, progress=progress)

    def append(self, steps: Step, added: Array, returns: Array | None = None) -> "Store":
        """Writes the first `added[e]` of `[T, E]` steps. The caller cuts for `steps.first[0]`."""
        layout, t = self.layout, iota(jax.tree.leaves(steps)[0].shape[:2])
        live = t < added[None]
        # Every write hangs on this mask, so each comes after whatever reads led to these steps.
        ordered = after(live, steps, self.size, self.spans)
        terminated, truncated = _flags(steps, live)
        number, ends = self.cursor.count[None] + unsigned(t), terminated | truncated
        timestep = self.progress.timesteps(ends)
        end = jnp.where(terminated, TERMINATED, jnp.where(truncated, TRUNCATED, GOES_ON))
        columns = steps._asdict() | {"timestep": timestep, "end": unsigned(end)}
        if layout.has_returns:
            leaf = layout.columns["return_to_go"].leaves[0]
            unknown = jnp.full(t.shape + leaf.shape, jnp.nan, leaf.dtype)
            columns["return_to_go"] = unknown if returns is None else returns

        store, cursor = self, layout.ring.advance(self.cursor, added)
        for name, rule in layout.indexed.items():
            marked = ordered & marks(rule, number, timestep, terminated, truncated)
            store, columns[name] = store._list(name, number, marked)

        size = jnp.minimum(self.size + added, layout.ring.capacity)
        if layout.shares_frames:
            opens = ((timestep == 0) | (t + self.size[None] == 0)) & ordered
            store, columns["frame"], oldest = store._add_frames(steps, number, opens, ordered)
            size = signed(jnp.minimum(unsigned(size), cursor.count - oldest))

        values = {name: jax.tree.leaves(columns[name]) for name in layout.columns}
        store = store._put("steps", layout.ring.append(self.cursor, t, ordered, added), values)
        wraps = self.wraps + unsigned(cursor.count < self.cursor.count)
        progress = self.progress.advance(steps.reward, ends, added, self.cursor.count)
        return store.replace(size=size, cursor=cursor, wraps=wraps, progress=progress)

    def _list(self, index: str, number: Array, marked: Array) -> tuple["Store", Array]:
        """Appends the marked steps, and returns for every step how many markers precede it."""
        cursor, ranks = self.indexes[index], self.layout.ranks
        before, added = running_sum(marked) - marked.astype(jnp.int32), count(marked, 0)
        store = self._put(index, ranks.append(cursor, before, marked, added), {"marker": [number]})
        indexes = self.indexes | {index: ranks.advance(cursor, added)}
        return store.replace(indexes=indexes), cursor.count[None] + unsigned(before)

    def _add_frames(
        self, steps: Step, number: Array, opens: Array, live: Array
    ) -> tuple["Store", Array, Array]:
        """Also returns the frame of each step's `obs`, and each env's oldest complete step.

        Only a step that `opens` a run of frames writes its `obs`: the others find it there.
        """
        assert self.frames
        store, ring, (cursor, size) = self, self.layout.frame_ring, self.frames
        offset, added = iota(live.shape) + running_sum(opens) - 1, count(live, 0) + count(opens, 0)
        for frame, later, mask in ((steps.obs, 0, opens), (steps.next_obs, 1, live)):
            values = {"obs": jax.tree.leaves(frame), "owner": [number + later]}
            store = store._put("frames", ring.append(cursor, offset + later, mask, added), values)
        now = FrameCount(ring.advance(cursor, added), jnp.minimum(size + added, ring.capacity))
        store = store.replace(frames=now)
        oldest = store.frame(iota(size.shape), now.cursor.count - unsigned(now.size), "owner")
        return store, cursor.count[None] + unsigned(offset), oldest

    def clear(self) -> "Store":
        size = jnp.zeros_like(self.size)
        return self.replace(size=size, frames=self.frames and self.frames._replace(size=size))


def _flags(steps: Step, live: Array) -> tuple[Array, Array]:
    """`terminated` and `truncated` as stored: never both, and with the cuts that `first` makes."""
    terminated, truncated, first = (
        jnp.zeros_like(live) if flag is None else flag & live
        for flag in (steps.terminated, steps.truncated, steps.first)
    )
    return terminated, (truncated | jnp.pad(first[1:], ((0, 1), (0, 0)))) & ~terminated
