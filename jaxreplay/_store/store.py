"""The steps of every env, and the writes that keep their bookkeeping right."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._arrays.indexing import count, iota, running_sum, signed, take, unsigned
from jaxreplay._arrays.returns import float_dtype
from jaxreplay._step import PyTree, Step, StepId
from jaxreplay._store.episodes import Progress
from jaxreplay._store.frame_ring import FrameRing, FrameState
from jaxreplay._store.ring import Cursor, Ring
from jaxreplay._store.rule import Rule
from jaxreplay._store.schema import Field, Schema
from jaxreplay._store.table import Arrays, Table
from jaxreplay._xla import after

# The values of the column `end`.
GOES_ON, TERMINATED, TRUNCATED = 0, 1, 2


class Span(NamedTuple):
    """For each env, `[E]`: the rank of its oldest anchor, and how many anchors it has."""

    first: Array
    count: Array  # type: ignore[assignment]


class StoreState(NamedTuple):
    """The large `arrays` of each table, and counters that are all `[E, ...]`.

    Beside "steps" and any "frames", each index has a table: a ring of the numbers of one rule's
    markers, by rank. The steps hold the way back.
    """

    arrays: dict[str, Arrays]
    size: Array
    cursor: Cursor
    wraps: Array  # How often `cursor.count` has passed 2**32.
    progress: Progress
    indexes: dict[str, Cursor]
    spans: dict[str, Span]
    frames: FrameState | None

    def with_steps(self, arrays: Arrays) -> "StoreState":
        return self._replace(arrays=self.arrays | {"steps": arrays})


@dataclasses.dataclass(frozen=True)
class Store:
    """The layout of a store. `history` is how many earlier frames an anchor needs."""

    schema: Schema
    ring: Ring
    rules: tuple[Rule, ...]
    shares_frames: bool
    history: int
    has_returns: bool

    def name(self, rule: Rule) -> str:
        """The key of a rule's index and span, and the column of its ranks."""
        return f"rank{self.rules.index(rule)}"

    @property
    def indexed(self) -> dict[str, Rule]:
        return {self.name(rule): rule for rule in self.rules if rule.has_holes}

    @property
    def ranks(self) -> Ring:
        """The ring of every index, and of the priorities."""
        return Ring(self.ring.capacity, self.ring.num_envs)

    @functools.cached_property
    def frame_ring(self) -> FrameRing:
        ring = dataclasses.replace(self.ring, capacity=self.ring.capacity + 1)
        return FrameRing(ring, self.schema.fields["obs"])

    @functools.cached_property
    def table(self) -> Table:
        fields, word = dict(self.schema.fields), Field.single((), jnp.uint32)
        fields |= dict.fromkeys(self.indexed, word)
        fields |= {"timestep": Field.single((), jnp.int32), "end": word}
        if self.shares_frames:
            del fields["obs"], fields["next_obs"]
            fields["frame"] = word
        if self.has_returns:
            reward = fields["reward"].leaves[0]
            fields["return_to_go"] = Field.single(reward.shape, float_dtype(reward))
        # What n-step sums and returns read stands together, between the two observations.
        order = ("obs", "action", "extras", *self.indexed, "frame", "return_to_go", "timestep")
        order += ("end", "reward", "continuation", "next_obs")
        return Table(
            self.ring.slots, tuple((name, fields[name]) for name in order if name in fields)
        )

    @functools.cached_property
    def index_table(self) -> Table:
        return Table(self.ring.slots, (("marker", Field.single((), jnp.uint32)),))

    def zeros(self) -> StoreState:
        tables = {"steps": self.table} | dict.fromkeys(self.indexed, self.index_table)
        tables |= {"frames": self.frame_ring.table} if self.shares_frames else {}
        cursor, reward = self.ring.start(), self.schema.fields.get("reward")
        # A span that takes reads of the table is kept, so that asking for it reads only counters.
        kept = [rule for rule in self.rules if rule.has_holes or self.history]
        return StoreState(
            arrays={name: table.zeros() for name, table in tables.items()},
            size=cursor.position,
            cursor=cursor,
            wraps=cursor.count,
            progress=Progress.zeros(self.ring.num_envs, reward.leaves[0] if reward else None),
            indexes=dict.fromkeys(self.indexed, cursor),
            spans={self.name(rule): Span(cursor.count, cursor.position) for rule in kept},
            frames=self.frame_ring.zeros() if self.shares_frames else None,
        )

    def at_age(self, state: StoreState, age: Array) -> StepId:
        """The ids for `[..., E]` ages. The newest step has age 1, the oldest `size`."""
        env = iota(age.shape, -1)
        return StepId(env, jnp.broadcast_to(state.cursor.count, age.shape) - unsigned(age))

    def age(self, state: StoreState, id: StepId) -> Array:
        return signed(take(state.cursor.count, id.env) - id.step)

    def holds(self, state: StoreState, id: StepId) -> Array:
        age, known = self.age(state, id), (id.env >= 0) & (id.env < self.ring.num_envs)
        return known & (age >= 1) & (age <= take(state.size, id.env))

    def read(
        self, state: StoreState, id: StepId, names: Iterable[str], *, bulk: bool = False
    ) -> dict[str, PyTree]:
        """Those of the named columns that exist. An id that is not held reads some other row."""
        names = [name for name in names if name in self.table.fields]
        slot = self.ring.slot(state.cursor, *id)
        return self.table.read(state.arrays["steps"], slot, names, bulk=bulk)

    def overwrite(
        self, state: StoreState, id: StepId, mask: Array, values: dict[str, Sequence[Any]]
    ) -> StoreState:
        """Writes leaves of the steps in `mask`, which must be held and distinct."""
        slot = self.ring.only(mask, self.ring.slot(state.cursor, *id))
        slot = after(slot, values, state.size, state.spans)
        return state.with_steps(self.table.write(state.arrays["steps"], slot, values))

    def cut(self, state: StoreState, mask: Array) -> StoreState:
        """Finishes the open episodes in `mask`: their newest step becomes truncated."""
        mask &= state.progress.is_open
        held, newest = mask & (state.size > 0), self.at_age(state, jnp.ones_like(state.size))
        state = self.overwrite(
            state, newest, held, {"end": [jnp.full_like(newest.step, TRUNCATED)]}
        )
        indexes = dict(state.indexes)
        for name, rule in self.indexed.items():
            if rule.skip_truncated:
                no = jnp.zeros_like(held)
                lost = held & rule.marks(newest.step, state.progress.timestep, no, no)
                indexes[name] = self.ranks.advance(indexes[name], -lost.astype(jnp.int32))
        progress = state.progress.cut(mask, state.cursor.count)
        return state._replace(indexes=indexes, progress=progress)

    def append(
        self, state: StoreState, steps: Step, added: Array, returns: Array | None = None
    ) -> StoreState:
        """Writes the first `added[e]` of `[T, E]` steps. The caller cuts for `steps.first[0]`."""
        t = iota(jax.tree.leaves(steps)[0].shape[:2])
        live = t < added[None]
        # Every write hangs on this mask, so each comes after whatever reads led to these steps.
        ordered = after(live, steps, state.size, state.spans)
        terminated, truncated = _flags(steps, live)
        number = state.cursor.count[None] + unsigned(t)
        progress, ends = state.progress, terminated | truncated
        timestep = progress.timesteps(ends)
        end = jnp.where(terminated, TERMINATED, jnp.where(truncated, TRUNCATED, GOES_ON))
        row = steps._asdict() | {"timestep": timestep, "end": unsigned(end)}
        if self.has_returns:
            leaf = self.table.fields["return_to_go"].leaves[0]
            unknown = jnp.full(t.shape + leaf.shape, jnp.nan, leaf.dtype)
            row["return_to_go"] = unknown if returns is None else returns

        arrays, indexes = dict(state.arrays), {}
        for name, rule in self.indexed.items():
            marked = ordered & rule.marks(number, timestep, terminated, truncated)
            indexes[name], arrays[name], row[name] = self._list(
                state.indexes[name], arrays[name], number, marked
            )

        cursor = self.ring.advance(state.cursor, added)
        size, frames = jnp.minimum(state.size + added, self.ring.capacity), state.frames
        if frames is not None:
            opens = (timestep == 0) | (t + state.size[None] == 0)
            frames, arrays["frames"], row["frame"] = self.frame_ring.append(
                frames, arrays["frames"], steps, number, opens, ordered
            )
            complete = cursor.count - self.frame_ring.oldest_step(frames, arrays["frames"])
            size = signed(jnp.minimum(unsigned(size), complete))

        values = {name: jax.tree.leaves(row[name]) for name in self.table.fields}
        slot = self.ring.append(state.cursor, t, ordered, added)
        return state._replace(
            arrays=arrays | {"steps": self.table.write(arrays["steps"], slot, values)},
            cursor=cursor,
            wraps=state.wraps + unsigned(cursor.count < state.cursor.count),
            size=size,
            progress=progress.advance(steps.reward, ends, added, state.cursor.count),
            indexes=indexes,
            frames=frames,
        )

    def _list(
        self, cursor: Cursor, arrays: Arrays, number: Array, marked: Array
    ) -> tuple[Cursor, Arrays, Array]:
        """Appends the marked steps, and returns for every step how many markers precede it."""
        before, added = running_sum(marked) - marked.astype(jnp.int32), count(marked, 0)
        slot = self.ranks.append(cursor, before, marked, added)
        arrays = self.index_table.write(arrays, slot, {"marker": [number]})
        return self.ranks.advance(cursor, added), arrays, cursor.count[None] + unsigned(before)

    def clear(self, state: StoreState) -> StoreState:
        size = jnp.zeros_like(state.size)
        return state._replace(size=size, frames=state.frames and state.frames._replace(size=size))


def _flags(steps: Step, live: Array) -> tuple[Array, Array]:
    """`terminated` and `truncated` as stored: never both, and with the cuts that `first` makes."""
    terminated, truncated, first = (
        jnp.zeros_like(live) if flag is None else flag & live
        for flag in (steps.terminated, steps.truncated, steps.first)
    )
    return terminated, (truncated | jnp.pad(first[1:], ((0, 1), (0, 0)))) & ~terminated
