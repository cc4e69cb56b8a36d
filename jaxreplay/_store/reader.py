"""Reading steps by id. Views and options see the store through this alone."""

from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxreplay._arrays.indexing import bisect, signed, take, unsigned
from jaxreplay._step import PyTree, Step, StepId, moved
from jaxreplay._store.anchors import Anchors
from jaxreplay._store.rule import WHOLE_EPISODES
from jaxreplay._store.store import TERMINATED, TRUNCATED, Store, StoreState
from jaxreplay._xla import after

Row = dict[str, Any]
"""Stored fields by name, with `id`, `timestep`, `terminated` and `truncated`."""

FrameSource = Callable[[Array | None], PyTree]
"""Gives observations from `[..., k]` steps earlier, or for `None` the steps' own."""


def _unchanged(frames: FrameSource, timestep: Array) -> PyTree:
    return frames(None)


class Reader:
    """Reads one state for the length of one trace. What it reads for ids not held is arbitrary.

    `present(frames, timestep)` turns stored frames into what the user sees; it is where stacking
    and normalisation come in.
    """

    def __init__(
        self,
        store: Store,
        state: StoreState,
        present: Callable[[FrameSource, Array], PyTree] = _unchanged,
        *,
        bulk: bool = False,
    ) -> None:
        self._bulk = bulk
        self._store, self._state, self._present = store, state, present
        self._reads: list[Array] = []
        self.schema, self.capacity = store.schema, store.ring.capacity

    def holds(self, id: StepId) -> Array:
        return self._store.holds(self._state, id)

    def newer(self, id: StepId) -> Array:
        """How many steps of its env came after each id."""
        return self._store.age(self._state, id) - 1

    def row(self, id: StepId, names: Iterable[str] | None = None) -> Row:
        """Reads the named fields, by default all, with one gather."""
        columns = (
            self._store.table.fields if names is None else (*names, "frame", "timestep", "end")
        )
        row = self._store.read(self._state, id, columns, bulk=self._bulk)
        self._reads.append(row["timestep"])
        end = row.pop("end")
        return row | {"id": id, "terminated": end == TERMINATED, "truncated": end == TRUNCATED}

    def after_reads(self, mask: Array) -> Array:
        """Hangs `mask` on every row read, so a write that depends on any follows them all."""
        return mask if self._bulk else after(mask, self._reads, axes=1)

    def frames(self, row: Row, name: str, back: Array | None = None) -> PyTree:
        """The stored `obs` or `next_obs` of `row`, or those from `[..., k]` steps earlier."""
        id, shared = row["id"], self._state.frames
        if shared is not None:
            id = StepId(id.env, row["frame"] + int(name == "next_obs"))
        if back is not None:
            id = moved(StepId(id.env[..., None], id.step[..., None]), -back)
        if shared is not None:
            return self._store.frame_ring.read(
                shared, self._state.arrays["frames"], *id, bulk=self._bulk
            )
        return (row if back is None else self.row(id, [name]))[name]

    def observation(
        self, row: Row, name: str, edit: Callable[[PyTree], PyTree] = lambda frames: frames
    ) -> PyTree:
        """`obs` or `next_obs` as the user sees it. `edit` may change the stored frames first."""
        timestep = jnp.minimum(row["timestep"], self.capacity) + int(name == "next_obs")
        return self._present(lambda back: edit(self.frames(row, name, back)), timestep)

    def steps(self, row: Row) -> PyTree:
        """The `Step`, or the plain item, of a row with all fields."""
        if self.schema.plain:
            return row["extras"]
        fields = {name: row.get(name) for name in Step._fields}
        for name in ("obs", "next_obs"):
            if name in self.schema.fields:
                fields[name] = self.observation(row, name)
        if "first" in self.schema.required_flags:
            fields["first"] = row["timestep"] == 0
        return Step(**fields)

    def continues(self, row: Row, offset: Array) -> Array:
        """Whether each row is held, and of the same episode as the step `offset` before it."""
        return (self.newer(row["id"]) >= 0) & (row["timestep"] >= offset)

    def steps_before(self, id: StepId) -> Array:
        """How many earlier steps of each id's episode are held."""
        older = take(self._state.size, id.env) - self._store.age(self._state, id)
        return jnp.minimum(self.row(id, ())["timestep"], older)

    @property
    def episodes(self) -> Anchors:
        """The episode starts, for views that asked for their index."""
        return Anchors(self._store, self._state, WHOLE_EPISODES)

    def episode_stop(self, env: Array, rank: Array) -> Array:
        """The number at which the episode of `rank` starts, or will: where the one before stops."""
        started = rank != take(self.episodes.cursor.count, env)
        start = self.episodes.select(env, rank).step
        return jnp.where(started, start, take(self._state.cursor.count, env))

    def steps_after(self, id: StepId) -> Array:
        """How many later steps of each id's episode are held. It needs the episode index."""
        name = self._store.name(WHOLE_EPISODES)
        row = self.row(id, [name])
        stop = self.episode_stop(id.env, row[name] + unsigned(row["timestep"] == 0))
        return signed(stop - id.step) - 1

    def shift(self, id: StepId, offset: Array) -> StepId:
        """Moves ids within their episodes. It bisects on timesteps, so it needs no index."""

        def reachable(steps: Array) -> Array:
            return (steps <= offset) & self.continues(self.row(moved(id, steps), ()), steps)

        forward = bisect(reachable, offset.shape, self.capacity - 1)
        return moved(
            id, jnp.where(offset < 0, jnp.maximum(offset, -self.steps_before(id)), forward)
        )
