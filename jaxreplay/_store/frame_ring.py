"""A second ring, in which `obs` and `next_obs` share their frames."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._arrays.indexing import count, iota, running_sum, unsigned
from jaxreplay._step import PyTree, Step
from jaxreplay._store.ring import Cursor, Ring
from jaxreplay._store.schema import Field
from jaxreplay._store.table import Sheets, Table


class FrameState(NamedTuple):
    cursor: Cursor
    size: Array


@dataclasses.dataclass(frozen=True)
class FrameRing:
    """Holds an episode of `n` steps as `n + 1` frames; a step's `next_obs` follows its `obs`.

    Beside each frame stands its `owner`: the number of the first step whose `obs` is that frame or
    a later one. So the oldest frame says which is the oldest step that is still complete.
    """

    ring: Ring
    obs: Field

    @functools.cached_property
    def table(self) -> Table:
        return Table(self.ring.slots, (("obs", self.obs), ("owner", Field.single((), jnp.uint32))))

    def zeros(self) -> FrameState:
        size = jnp.zeros(self.ring.num_envs, jnp.int32)
        return FrameState(self.ring.start(), size)

    def append(
        self,
        state: FrameState,
        arrays: Sheets,
        steps: Step,
        number: Array,
        opens: Array,
        live: Array,
    ) -> tuple[FrameState, Sheets, Array]:
        """Writes `[T, E]` steps, and returns the frame number of each one's `obs`.

        Only a step that `opens` a run of frames writes its `obs`: the others find it there.
        """
        opens &= live
        offset = iota(live.shape) + running_sum(opens) - 1
        added = count(live, 0) + count(opens, 0)
        for frame, later, mask in ((steps.obs, 0, opens), (steps.next_obs, 1, live)):
            slot = self.ring.append(state.cursor, offset + later, mask, added)
            values = {"obs": jax.tree.leaves(frame), "owner": [number + later]}
            arrays = self.table.write(arrays, slot, values)
        size = jnp.minimum(state.size + added, self.ring.capacity)
        written = FrameState(self.ring.advance(state.cursor, added), size)
        return written, arrays, state.cursor.count[None] + unsigned(offset)

    def read(
        self, state: FrameState, arrays: Sheets, env: Array, frame: Array, *, bulk: bool = False
    ) -> PyTree:
        slot = self.ring.slot(state.cursor, env, frame)
        return self.table.read(arrays, slot, ["obs"], bulk=bulk)["obs"]

    def oldest_step(self, state: FrameState, arrays: Sheets) -> Array:
        oldest = state.cursor.count - unsigned(state.size)
        slot = self.ring.slot(state.cursor, iota(oldest.shape), oldest)
        return self.table.read(arrays, slot, ["owner"])["owner"]
