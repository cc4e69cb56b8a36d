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
from jaxreplay._store.frame_ring import FrameState
from jaxreplay._store.layout import Layout
from jaxreplay._store.ring import Cursor
from jaxreplay._store.rule import cut_withdraws, has_holes, marks
from jaxreplay._store.table import Sheets
from jaxreplay._xla import after

# The values of the column `end`.
GOES_ON, TERMINATED, TRUNCATED = 0, 1, 2


class Span(NamedTuple):
    """For each env, `[E]`: the rank of its oldest anchor, and how many anchors it has."""

    first: Array
    count: Array  # type: ignore[assignment]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Store:
    """The large arrays of each table, and counters that are all `[E, ...]`.

    Beside "steps" and any "frames", each index has a table: a ring of the numbers of one rule's
    markers, by rank. The steps hold the way back.
    """

    layout: Layout = dataclasses.field(metadata={"static": True})
    tables: dict[str, Sheets]
    size: Array
    cursor: Cursor
    wraps: Array  # How often `cursor.count` has passed 2**32.
    progress: Progress
    indexes: dict[str, Cursor]
    spans: dict[str, Span]
    frames: FrameState | None

    @staticmethod
    def zeros(layout: Layout) -> "Store":
        tables = {"steps": layout.table} | dict.fromkeys(layout.indexed, layout.index_table)
        tables |= {"frames": layout.frame_ring.table} if layout.shares_frames else {}
        cursor, reward = layout.ring.start(), layout.schema.fields.get("reward")
        # A span that takes reads of the table is kept, so that asking for it reads only counters.
        kept = [rule for rule in layout.rules if has_holes(rule) or layout.history]
        return Store(
            layout,
            tables={name: table.zeros() for name, table in tables.items()},
            size=cursor.position,
            cursor=cursor,
            wraps=cursor.count,
            progress=Progress.zeros(layout.ring.num_envs, reward.leaves[0] if reward else None),
            indexes=dict.fromkeys(layout.indexed, cursor),
            spans={layout.name(rule): Span(cursor.count, cursor.position) for rule in kept},
            frames=layout.frame_ring.zeros() if layout.shares_frames else None,
        )

    def replace(self, **fields: Any) -> "Store":
        return dataclasses.replace(self, **fields)

    def with_steps(self, sheets: Sheets) -> "Store":
        return self.replace(tables=self.tables | {"steps": sheets})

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

    def read(self, id: StepId, names: Iterable[str], *, bulk: bool = False) -> dict[str, PyTree]:
        """Those of the named columns that exist. An id that is not held reads some other step."""
        table, slot = self.layout.table, self.layout.ring.slot(self.cursor, *id)
        names = [name for name in names if name in table.fields]
        return table.read(self.tables["steps"], slot, names, bulk=bulk)

    def overwrite(self, id: StepId, mask: Array, values: dict[str, Sequence[Any]]) -> "Store":
        """Writes leaves of the steps in `mask`, which must be held and distinct."""
        slot = jnp.where(mask, self.layout.ring.slot(self.cursor, *id), -1)
        slot = after(slot, values, self.size, self.spans)
        return self.with_steps(self.layout.table.write(self.tables["steps"], slot, values))

    def cut(self, mask: Array, terminated: Array) -> "Store":
        """Finishes the open episodes in `mask`. Their newest step is `terminated`, or truncated."""
        mask &= self.progress.is_open
        held, newest = mask & (self.size > 0), self.ago(jnp.ones_like(self.size))
        end = unsigned(jnp.where(terminated, TERMINATED, TRUNCATED))
        indexes, no = dict(self.indexes), jnp.zeros_like(held)
        for name, rule in self.layout.indexed.items():
            if cut_withdraws(rule):
                step = rule, newest.step, self.progress.timestep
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
            leaf = layout.table.fields["return_to_go"].leaves[0]
            unknown = jnp.full(t.shape + leaf.shape, jnp.nan, leaf.dtype)
            columns["return_to_go"] = unknown if returns is None else returns

        tables, indexes = dict(self.tables), {}
        for name, rule in layout.indexed.items():
            marked = ordered & marks(rule, number, timestep, terminated, truncated)
            indexes[name], tables[name], columns[name] = self._list(name, number, marked)

        cursor = layout.ring.advance(self.cursor, added)
        size, frames = jnp.minimum(self.size + added, layout.ring.capacity), self.frames
        if frames is not None:
            opens = (timestep == 0) | (t + self.size[None] == 0)
            frames, tables["frames"], columns["frame"] = layout.frame_ring.append(
                frames, tables["frames"], steps, number, opens, ordered
            )
            complete = cursor.count - layout.frame_ring.oldest_step(frames, tables["frames"])
            size = signed(jnp.minimum(unsigned(size), complete))

        values = {name: jax.tree.leaves(columns[name]) for name in layout.table.fields}
        slot = layout.ring.append(self.cursor, t, ordered, added)
        return self.replace(
            tables=tables | {"steps": layout.table.write(tables["steps"], slot, values)},
            cursor=cursor,
            wraps=self.wraps + unsigned(cursor.count < self.cursor.count),
            size=size,
            progress=self.progress.advance(steps.reward, ends, added, self.cursor.count),
            indexes=indexes,
            frames=frames,
        )

    def _list(self, index: str, number: Array, marked: Array) -> tuple[Cursor, Sheets, Array]:
        """Appends the marked steps, and returns for every step how many markers precede it."""
        cursor, ranks = self.indexes[index], self.layout.ranks
        before, added = running_sum(marked) - marked.astype(jnp.int32), count(marked, 0)
        slot = ranks.append(cursor, before, marked, added)
        sheets = self.layout.index_table.write(self.tables[index], slot, {"marker": [number]})
        return ranks.advance(cursor, added), sheets, cursor.count[None] + unsigned(before)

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
