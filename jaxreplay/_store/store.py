"""The steps of every env, and the writes that keep their counters right."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._arrays.indexing import count, iota, running_sum, signed, take, unsigned
from jaxreplay._step import Step, StepId
from jaxreplay._store.episodes import Progress
from jaxreplay._store.frames import FrameCounters
from jaxreplay._store.layout import Layout
from jaxreplay._store.ring import Cursor
from jaxreplay._store.rule import depends_on_flags, ends_window, has_gaps
from jaxreplay._store.table import BackingArrays, Columns
from jaxreplay._xla import Access, after

# The values of the column `end`.
CONTINUES, TERMINATED, TRUNCATED = range(3)


def flags_of(end: Array) -> tuple[Array, Array]:
    return end == TERMINATED, end == TRUNCATED


class Span(NamedTuple):
    """For each env, `[E]`: the rank of its oldest anchor, and how many anchors it has."""

    first: Array
    count: Array  # type: ignore[assignment]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Store:
    """The backing arrays of each table, and counters that are all `[E, ...]`.

    The table "steps" has a row for each step, and "frames" any ring of frames. Each rule with gaps
    has an index: a table that lists the numbers of its window ends by rank. Each step stores its
    position in the index, for reverse lookup.
    """

    layout: Layout = dataclasses.field(metadata={"static": True})
    tables: dict[str, BackingArrays]
    size: Array
    cursor: Cursor
    wraps: Array  # How often `cursor.count` has passed 2**32.
    progress: Progress
    indexes: dict[str, Cursor]
    spans: dict[str, Span]
    frames: FrameCounters | Any
    reading: Access | None = dataclasses.field(default=None, metadata={"static": True})
    """How it is read, where the shape of the ids does not say."""

    @staticmethod
    def zeros(layout: Layout) -> "Store":
        cursor = layout.ring.start()
        reward = layout.schema.fields.get("reward")
        # These spans take reads of a table to compute, so they are cached among the counters.
        cached = [rule for rule in layout.rules if has_gaps(rule) or layout.history]
        return Store(
            layout,
            tables={name: table.zeros() for name, table in layout.tables.items()},
            size=cursor.position,
            cursor=cursor,
            wraps=cursor.count,
            progress=Progress.zeros(layout.ring.num_envs, reward.leaves[0] if reward else None),
            indexes=dict.fromkeys(layout.indexed, cursor),
            spans={layout.name(rule): Span(cursor.count, cursor.position) for rule in cached},
            frames=layout.frames and layout.frames.start(),
        )

    def replace(self, **fields: Any) -> "Store":
        return dataclasses.replace(self, **fields)

    def for_envs(self, env: Array | None) -> "Store":
        """Says which envs its counters are those of. `None` stands for all."""
        frames = self.frames and self.frames._replace(cursor=self.frames.cursor._replace(env=env))
        indexes = {name: cursor._replace(env=env) for name, cursor in self.indexes.items()}
        return self.replace(cursor=self.cursor._replace(env=env), indexes=indexes, frames=frames)

    def with_table(self, name: str, arrays: BackingArrays) -> "Store":
        return self.replace(tables=self.tables | {name: arrays})

    def _write(self, table: str, slot: Array, values: Columns) -> BackingArrays:
        return self.layout.tables[table].write(self.tables[table], slot, values)

    @property
    def open_steps(self) -> Array:
        """How many of each env's steps belong to its open episode."""
        return self.progress.open_steps(self.size)

    @property
    def drawable_steps(self) -> Array:
        """How many of each env's newest steps are stored, with all their frames."""
        if not self.layout.frames:
            return self.size
        steps = self.size + self.frames.surplus
        return jnp.minimum(self.size, steps - self.incomplete(self.layout.history, steps))

    def incomplete(self, history: int, steps: Array) -> Array | int:
        """How many of each env's `steps` newest have a stack that reaches back beyond those."""
        if not history:
            return 0
        older = iota((history, len(steps)))
        ago = steps[None] - older
        return count((ago > 0) & (self.read(self.ago(ago), ["timestep"])["timestep"] > older), 0)

    def ago(self, steps: Array) -> StepId:
        """The ids of `[..., E]` steps ago. The newest step is 1 ago, and the oldest `size`."""
        env = iota(steps.shape, -1)
        return StepId(env, jnp.broadcast_to(self.cursor.count, steps.shape) - unsigned(steps))

    def age(self, id: StepId) -> Array:
        """How many steps of its env came after each id."""
        return signed(take(self.cursor.count, id.env) - id.step) - 1

    def holds(self, id: StepId) -> Array:
        is_env = (id.env >= 0) & (id.env < len(self.size))
        return is_env & (unsigned(self.age(id)) < unsigned(take(self.size, id.env)))

    def read(self, id: StepId, names: Iterable[str], keep: Array | None = None) -> Columns:
        """Reads the named columns that exist. An id that is not stored reads some other step."""
        names = [name for name in names if name in self.layout.columns]
        slot = self.layout.ring.slot(self.cursor, *id)
        return self.layout.tables["steps"].read(
            self.tables["steps"], slot, names, self.reading, keep
        )

    def window_end(self, index: str, env: Array, rank: Array) -> Array:
        """The step numbers that an index lists."""
        slot = self.layout.ranks.slot(self.indexes[index], env, rank)
        table = self.layout.tables[index]
        return table.read(self.tables[index], slot, ["window_end"], self.reading)["window_end"]

    def overwrite(self, id: StepId, mask: Array, values: Columns) -> "Store":
        """Writes leaves of the steps in `mask`, which must be stored and distinct."""
        slot = jnp.where(mask, self.layout.ring.slot(self.cursor, *id), -1)
        slot = after(slot, values, self.size, self.spans)
        return self.with_table("steps", self._write("steps", slot, values))

    def end_episodes(self, mask: Array, terminated: Array) -> "Store":
        """Finishes the open episodes in `mask`. Their newest step is `terminated`, or truncated."""
        mask &= self.progress.is_open
        stored = mask & (self.size > 0)
        newest = self.ago(jnp.ones_like(self.size))
        indexes = dict(self.indexes)
        for name, rule in self.layout.indexed.items():
            if depends_on_flags(rule):
                step = rule, newest.step, self.progress.open_timestep
                was_listed = stored & ends_window(*step, *[jnp.zeros_like(stored)] * 2)
                removed = was_listed & ~ends_window(*step, terminated, ~terminated)
                indexes[name] = self.layout.ranks.advance(indexes[name], -removed.astype(jnp.int32))
        end = unsigned(jnp.where(terminated, TERMINATED, TRUNCATED))
        progress = self.progress.finish(mask, self.cursor.count)
        return self.overwrite(newest, stored, {"end": [end]}).replace(
            indexes=indexes, progress=progress
        )

    def keep_newest(self, steps: Array) -> "Store":
        """Evicts all but `[E]` steps. The evicted still provide frames for the stacks of others."""
        size = jnp.clip(steps, 0, self.size)
        frames = self.frames and self.frames.trimmed(self.size - size, self.layout.history)
        return self.replace(size=size, frames=frames)

    def append(self, steps: Step, added: Array, returns: Array | None = None) -> "Store":
        """Writes the first `added[e]` of `[T, E]` steps. The caller handles `steps.first[0]`."""
        layout = self.layout
        t = iota(jax.tree.leaves(steps)[0].shape[:2])
        is_added = t < added[None]
        # Every write depends on this mask, so each comes after the reads that led to these steps.
        mask = after(is_added, steps, self.size, self.spans)
        terminated, truncated = _flags(steps, is_added)
        number = self.cursor.count[None] + unsigned(t)
        timestep = self.progress.timesteps(terminated | truncated)
        end = jnp.where(terminated, TERMINATED, jnp.where(truncated, TRUNCATED, CONTINUES))
        columns = steps._asdict() | {"timestep": timestep, "end": unsigned(end)}
        if layout.has_returns:
            leaf = layout.columns["return_to_go"].leaves[0]
            unknown = jnp.full(t.shape + leaf.shape, jnp.nan, leaf.dtype)
            columns["return_to_go"] = unknown if returns is None else returns

        tables = dict(self.tables)
        indexes = dict(self.indexes)
        for name, rule in layout.indexed.items():
            listed = mask & ends_window(rule, number, timestep, terminated, truncated)
            earlier = running_sum(listed) - listed.astype(jnp.int32)
            slot = layout.ranks.append(indexes[name], earlier, listed, count(listed, 0))
            tables[name] = self._write(name, slot, {"window_end": [number]})
            columns[name] = indexes[name].count[None] + unsigned(earlier)
            indexes[name] = layout.ranks.advance(indexes[name], count(listed, 0))

        cursor = layout.ring.advance(self.cursor, added)
        frames = self.frames
        room: Any = layout.ring.capacity
        if layout.frames and layout.frames.has_ring:
            tables["frames"], frames, pointers, oldest = layout.frames.append(
                tables["frames"], frames, steps, number, timestep, mask
            )
            columns |= pointers
            room = signed(jnp.minimum(cursor.count - oldest, room))

        if frames:
            frames = frames.overwritten(self.size + added - room)

        values = {name: jax.tree.leaves(columns[name]) for name in layout.columns}
        tables["steps"] = self._write(
            "steps", layout.ring.append(self.cursor, t, mask, added), values
        )
        return self.replace(
            tables=tables,
            size=jnp.minimum(self.size + added, room),
            cursor=cursor,
            wraps=self.wraps + unsigned(cursor.count < self.cursor.count),
            progress=self.progress.advance(
                steps.reward, terminated | truncated, added, self.cursor.count
            ),
            indexes=indexes,
            frames=frames,
        )


def _flags(steps: Step, mask: Array) -> tuple[Array, Array]:
    """`terminated` and `truncated` as stored: never both, and truncated before a `first` step."""
    terminated, truncated, first = (
        jnp.zeros_like(mask) if flag is None else flag & mask
        for flag in (steps.terminated, steps.truncated, steps.first)
    )
    return terminated, (truncated | jnp.pad(first[1:], ((0, 1), (0, 0)))) & ~terminated
