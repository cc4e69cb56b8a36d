"""Everything about frames: observations that are stored once, and stacked as they are read.

Without `next_obs` or `stacked_input`, each step's row holds its frame. Otherwise each env has a
ring of frames, and rows point into it. A frame is appended only if the ring does not end with it
already, which is found by comparing bits. So no value is ever changed.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay import _arguments
from jaxreplay._arrays.indexing import (
    clear_unless,
    iota,
    running_max,
    running_sum,
    select,
    signed,
    take,
    unsigned,
)
from jaxreplay._config import Config
from jaxreplay._schema import Field, Leaf, Schema, older_name
from jaxreplay._step import PyTree, Step, StepId, around
from jaxreplay._store.bits import flat_bits, same_bits
from jaxreplay._store.ring import Cursor, Ring
from jaxreplay._store.stacking import Stacking
from jaxreplay._store.table import WORD_FIELD, BackingArrays, Columns, Table
from jaxreplay._xla import as_bits, from_bits, shortcut


class Frames(Config):
    """Stores each observation once, and can return stacks of the last few.

    It never changes a value. An `obs` that is not the `next_obs` before it, or a stack that does
    not continue the one before it, is stored whole and takes more slots; `Stats.extra_slots`
    counts them. So does each episode's final observation, if `next_obs` is recorded.

    Attributes:
        stack: Returns `obs` and `next_obs` as this many frames, oldest first. A step whose earlier
            frames are overwritten is not an anchor.
        pad: What comes before an episode's start: its first frame (`"repeat"`) or zeros
            (`"zero"`). With `None`, steps that would need padding are not anchors.
        axis: Where the stack's axis goes, among those of a frame.
        stacked_input: The env gives stacks on that axis, and they come back as they were added,
            whatever `pad` is.
        only: Paths inside `obs`, such as `"pixels"`, of the leaves that are stacked, or that the
            env stacks. The others are those of the step itself, and are still stored once.
        channels: With `stacked_input`, the env joins its frames along their own `axis`, where each
            has this many channels: `[H, W, 12]` is 4 frames with `channels=3`.

    Examples:
        >>> from jaxreplay import Buffer, StepId
        >>> buffer = Buffer(8, frames=Frames(stack=2))
        >>> state = buffer.extend(buffer.init(Step(obs=0)), Step(obs=[10, 11]))
        >>> buffer.read(state, StepId(env=[0, 0], step=[0, 1])).data.obs.tolist()
        [[10, 10], [10, 11]]
    """

    stack: int | None = None
    _: dataclasses.KW_ONLY
    pad: Literal["repeat", "zero"] | None = "repeat"
    axis: int = 0
    stacked_input: bool = False
    only: tuple[str, ...] | None = None
    channels: int | None = None

    def __post_init__(self) -> None:
        _arguments.choice("pad", self.pad, ("repeat", "zero", None))
        self._validate(_arguments.integer, "stack", "channels")
        self._validate(_arguments.integer, "axis", minimum=-32)
        self._validate(_arguments.boolean, "stacked_input")
        self._validate(_arguments.several, "only", kind=str, example='"pixels"')
        if self.only == ():
            raise ValueError("only is empty. Name the leaves to stack, or use Frames() for none.")
        if not self.stack and (
            self.stacked_input or self.axis or self.pad != "repeat" or self.only
        ):
            raise ValueError("pad, axis, stacked_input and only describe a stack. Give stack too.")
        if self.channels and not self.stacked_input:
            raise ValueError("channels describes the env's stacks. Give stacked_input=True too.")


def stacking_of(frames: Frames) -> Stacking:
    return Stacking(frames.stack or 1, frames.axis, frames.channels)


def _stacked_leaves(frames: Frames, obs: Field) -> list[bool]:
    return obs.under("only", frames.only) if frames.only else [True] * len(obs.leaves)


def takes_stacks(frames: Frames | None) -> bool:
    """Whether observations are added as stacks."""
    return bool(frames and frames.stacked_input)


def history_of(frames: Frames | None) -> int:
    """How many earlier steps a step's stack is built from."""
    return frames.stack - 1 if frames and frames.stack and not frames.stacked_input else 0


def single_frame_schema(frames: Frames, given: Schema) -> Schema:
    """What is stored of the steps that the user gives."""
    given.require("Frames", "obs")
    obs = given.fields["obs"]
    leaves = zip(obs.suffixes, obs.leaves, _stacked_leaves(frames, obs), strict=True)
    return given.with_obs([_frame(frames, at, x) if stacked else x for at, x, stacked in leaves])


def _frame(frames: Frames, suffix: str, given: Leaf) -> Leaf:
    """One frame of the leaf of `obs` at `suffix`."""
    ndim = len(given.shape) + (not frames.stacked_input)
    fix = "Set axis to the position of the stack's axis, or leave this leaf out of only."
    if -ndim <= frames.axis < ndim:
        stacking = stacking_of(frames)
        if frame := stacking.frame_of(given) if frames.stacked_input else given:
            return frame
        size = given.shape[frames.axis]
        channels, rest = divmod(size, stacking.size)
        fix = f"Its axis {frames.axis} has size {size}. " + (
            f"If that is {stacking.size} frames of {channels} channels, give channels={channels}."
            if channels and not rest
            else "Set axis to where the frames lie, stack to their number and channels to the size "
            "of each there, or leave this leaf out of only."
        )
    raise ValueError(f"example.obs{suffix} is {given}, which does not fit {frames!r}. {fix}")


def stacked_schema(frames: Frames | None, stored: Schema) -> Schema:
    """Undoes `single_frame_schema`."""
    if not (frames and frames.stacked_input):
        return stored
    stored.require("Frames", "obs")
    obs = stored.fields["obs"]
    pairs = zip(obs.leaves, _stacked_leaves(frames, obs), strict=True)
    return stored.with_obs([stacking_of(frames).stack_of(x) if s else x for x, s in pairs])


class FrameCounters(NamedTuple):
    """All `[E]`."""

    cursor: Cursor
    size: Array
    """The frames in the ring, without its spare ones."""
    depth: Array
    """The depth of the newest stack; see `FrameLayout.columns`."""
    earlier: Array
    """How many steps before the oldest still provide their frames, after `trim` or `clear`."""
    lacking: Array | None
    """With `stacked_input`, how many of the oldest steps came from a save without their stacks."""

    @property
    def surplus(self) -> Array:
        """How many more steps provide their frames than are stored. It may be negative."""
        return self.earlier if self.lacking is None else -self.lacking

    def trimmed(self, steps: Array, history: int) -> "FrameCounters":
        """The counters after evicting the oldest `steps`, whose frames stay."""
        return self._evicted(steps)._replace(earlier=jnp.minimum(self.earlier + steps, history))

    def overwritten(self, steps: Array) -> "FrameCounters":
        """The counters after overwriting the oldest `steps`, if that is positive."""
        earlier = jnp.where(steps > 0, 0, self.earlier)
        return self._evicted(jnp.maximum(steps, 0))._replace(earlier=earlier)

    def _evicted(self, steps: Array) -> "FrameCounters":
        if self.lacking is None:
            return self
        return self._replace(lacking=jnp.maximum(self.lacking - steps, 0))


@dataclasses.dataclass(frozen=True)
class FrameLayout:
    """How one buffer stores frames. Here a stack's axis comes right after the batch axes."""

    option: Frames
    frame: Field
    has_next_obs: bool
    steps: Ring
    """The ring of steps, with a spare row for each earlier step of a stack."""

    @property
    def has_ring(self) -> bool:
        return self.has_next_obs or self.option.stacked_input

    @property
    def stacking(self) -> Stacking:
        return stacking_of(self.option)

    @functools.cached_property
    def stacked(self) -> list[bool]:
        """For each leaf, whether the user sees a stack of it. Otherwise only its newest counts."""
        return _stacked_leaves(self.option, self.frame)

    def _map(
        self, stacked: Callable[[Array], Any], other: Callable[[Array], Any], obs: PyTree
    ) -> PyTree:
        pairs = zip(jax.tree.leaves(obs), self.stacked, strict=True)
        return self.frame.treedef.unflatten(stacked(x) if s else other(x) for x, s in pairs)

    @property
    def _observed(self) -> tuple[str, ...]:
        return ("obs", "next_obs") if self.has_next_obs else ("obs",)

    @property
    def width(self) -> int:
        """The frames in an observation that is added."""
        return self.option.stack if self.option.stack and self.option.stacked_input else 1

    @property
    def history(self) -> int:
        return history_of(self.option)

    @property
    def min_timestep(self) -> int:
        """Earlier steps of an episode cannot be drawn."""
        return self.history if self.option.pad is None else 0

    @property
    def most_per_step(self) -> int:
        """The most slots that one step takes."""
        return self.width * (1 + self.has_next_obs)

    @functools.cached_property
    def ring(self) -> Ring:
        """The ring of frames. Its spare frames complete the oldest step's stack."""
        frames = max(self.steps.capacity, self.width * self.has_next_obs) + self.has_next_obs
        spare = self.width - 1 + self.history * self.most_per_step
        return dataclasses.replace(self.steps, capacity=frames, spare=spare)

    @functools.cached_property
    def table(self) -> Table:
        """A frame's `owner` is the first step whose `obs` ends with that frame or a later one."""
        return Table(self.ring.slots, {"obs": self.frame, "owner": WORD_FIELD})

    @property
    def columns(self) -> dict[str, Field]:
        """What a row has in place of its observations: the number of each one's newest `frame`.

        A given stack also has a `depth`: twice the number of its frames that are in the ring, plus
        1 if zeros come before those. Otherwise the oldest of them is repeated.
        """
        if not self.option.stacked_input:
            return {"frame": WORD_FIELD}
        shape = (1 + self.has_next_obs,)
        return {"frame": Field.single(shape, jnp.uint32), "depth": Field.single(shape, jnp.int32)}

    def start(self) -> FrameCounters:
        cursor = self.steps.start()
        zero = cursor.position
        return FrameCounters(cursor, zero, zero, zero, zero if self.option.stacked_input else None)

    def to_stacks(self, obs: PyTree, axes: int) -> PyTree:
        """Observations as they are added, behind `axes` batch axes, as `[..., width]` frames."""

        def repeated(x: Array) -> Array:
            shape = (*x.shape[:axes], self.width, *x.shape[axes:])
            return from_bits(jnp.broadcast_to(jnp.expand_dims(as_bits(x), axes), shape), x)

        if not self.option.stacked_input:
            return jax.tree.map(repeated, obs)
        return self._map(lambda x: self.stacking.split(x, axes), repeated, obs)

    def from_stacks(self, stacks: PyTree, axes: int) -> PyTree:
        newest = functools.partial(_frame_at, index=-1, axes=axes)
        return self._map(lambda x: self.stacking.join(x, axes), newest, stacks)

    def newest(self, obs: PyTree) -> PyTree:
        """The newest frame of `[T, E]` observations as they are added."""
        return jax.tree.map(lambda x: x[:, :, -1], self.to_stacks(obs, 2))

    # Reading

    def read(
        self,
        arrays: BackingArrays | None,
        counters: FrameCounters,
        gather: Callable[[StepId, Sequence[str]], Columns],
        id: StepId,
        row: Columns,
        names: Sequence[str],
        stacks: bool,
    ) -> Columns:
        """Reads `obs`, `next_obs` or both: one frame for each id, or `[..., stack]` of them.

        `row` has the steps' own columns, and `gather` reads those of other steps.
        """
        frame = {}
        depth = {}
        if self.option.stacked_input:
            for name in names:
                frame[name] = row["frame"][..., int(name == "next_obs")]
                depth[name] = row["depth"][..., int(name == "next_obs")] if stacks else None
        else:
            if stacks:
                back = self.history - iota((*id.env.shape, self.history + 1), -1)
                id = around(id, -jnp.minimum(back, row["timestep"][..., None]))
                row = gather(id, ["obs", "frame"])
            if not self.has_ring:
                return {"obs": row["obs"]}
            frame["obs"] = obs = row["frame"]
            frame["next_obs"] = (
                jnp.concatenate([obs[..., 1:], obs[..., -1:] + 1], -1) if stacks else obs + 1
            )
        return {
            name: self._read_ring(arrays, counters, StepId(id.env, frame[name]), depth.get(name))
            for name in names
        }

    def _read_ring(
        self,
        arrays: Any,
        counters: FrameCounters,
        frame: StepId,
        depth: Array | None = None,
        flat: bool = False,
    ) -> PyTree:
        """Frames by their env and number; with a `depth`, the stacks that end with them."""
        if depth is None:
            return self.table.read(arrays, self.ring.slot(counters.cursor, *frame), ["obs"])["obs"]
        back = self.width - 1 - iota((*depth.shape, self.width), -1)
        oldest = (depth[..., None] >> 1) - 1
        stacks = self._read_ring(arrays, counters, around(frame, -jnp.minimum(back, oldest)))
        stacks = flat_bits(stacks, back.ndim) if flat else stacks
        if self.width == 1:
            return stacks
        return clear_unless((back <= oldest) | (depth[..., None] & 1 == 0), stacks)

    def present(self, stacks: PyTree, timestep: Array, is_next: bool) -> PyTree:
        """Pads the stacks that `read` gave, and moves their axis to where the user wants it."""
        if self.history and self.option.pad == "zero":
            back = self.history - iota((*timestep.shape, self.history + 1), -1)
            stacks = clear_unless(back - int(is_next) <= timestep[..., None], stacks)
        return self.from_stacks(stacks, timestep.ndim)

    def has_stack(
        self, counters: FrameCounters, env: Array, older: Array, timestep: Array
    ) -> Array:
        """Whether stored steps, with this many `older` ones in their env, have all their frames."""
        is_complete = jnp.minimum(timestep, self.history) <= older + take(counters.surplus, env)
        return is_complete & (timestep >= self.min_timestep)

    def extra_slots(self, counters: FrameCounters, oldest: Columns, size: Array) -> Array:
        """The slots that each env's steps take beyond one each, given the row of its oldest."""
        frames = signed(counters.cursor.count - oldest["frame"].reshape(len(size), -1)[:, 0])
        return jnp.where(size > 0, frames - size - int(self.has_next_obs), 0)

    # Writing

    def append(
        self,
        arrays: BackingArrays,
        counters: FrameCounters,
        steps: Step,
        number: Array,
        timestep: Array,
        mask: Array,
    ) -> tuple[BackingArrays, FrameCounters, Columns, Array]:
        """Appends the frames of `[T, E]` steps.

        Also returns their `columns`, and the number of each env's oldest step that still has its
        frames.
        """
        stacks = [self.to_stacks(getattr(steps, name), 2) for name in self._observed]
        # `[T, n, E]`, for the `n` observations of a step. Flattened, they are in the ring's order.
        plans = zip(*self._plan(arrays, counters, stacks, timestep), strict=True)
        written, starts_run, zero_padded = (
            jnp.where(mask[:, None], jnp.stack(x, 1), jnp.zeros((), x[0].dtype)) for x in plans
        )
        in_order = (-1, len(counters.size))
        stop = running_sum(written.reshape(in_order)).reshape(written.shape)
        added = stop[-1, -1]

        back = self.width - 1 - iota((*mask.shape, self.width), -1)
        slots = []
        for which, frames in enumerate(stacks):
            offset = stop[:, which, :, None] - 1 - back
            slots.append(
                self.ring.append(counters.cursor, offset, back < written[:, which, :, None], added)
            )
            arrays = self.table.write(arrays, slots[-1], {"obs": jax.tree.leaves(frames)})
        owners = [jnp.broadcast_to(number[..., None] + n, back.shape) for n in range(len(slots))]
        arrays = self.table.write(arrays, jnp.stack(slots), {"owner": [jnp.stack(owners)]})

        frame = counters.cursor.count[None, None] + unsigned(stop - 1)
        columns = {"frame": frame[:, 0]}
        if self.option.stacked_input:
            # Twice the offset at which each stack's run of frames starts, plus 1 for zero padding.
            earlier = (counters.depth & 1) - (counters.depth & -2)
            run = 2 * (stop - written) + zero_padded.astype(jnp.int32)
            run = jnp.where(starts_run, run, earlier[None, None]).reshape(in_order)
            run = running_max(run).reshape(stop.shape)
            depth = 2 * jnp.minimum(stop - (run >> 1), self.width) + (run & 1)
            columns = {"frame": frame.swapaxes(1, 2), "depth": depth.swapaxes(1, 2)}
            counters = counters._replace(depth=depth[-1, -1])

        cursor = self.ring.advance(counters.cursor, added)
        size = jnp.minimum(counters.size + added, self.ring.capacity)
        slot = self.ring.slot(cursor, iota(size.shape), cursor.count - unsigned(size))
        oldest = self.table.read(arrays, slot, ["owner"])["owner"]
        return arrays, counters._replace(cursor=cursor, size=size), columns, oldest

    def _plan(
        self, arrays: BackingArrays, counters: FrameCounters, stacks: list[PyTree], timestep: Array
    ) -> list[tuple[Array, Array, Array]]:
        """For `obs` and any `next_obs`, three `[T, E]` arrays: how many of its newest frames must
        be written, whether those start a new run of frames, and whether zeros come before that."""
        obs, last = flat_bits(stacks[0], 3), flat_bits(stacks[-1], 3)
        newest = self._newest_stack(arrays, counters)
        previous = [jnp.concatenate([x[None], y[:-1]]) for x, y in zip(newest, last, strict=True)]
        if self.has_next_obs:
            continues = same_bits(self._compared(previous), self._compared(obs), 2)
        obs, last, previous = (
            list(itertools.compress(x, self.stacked)) for x in (obs, last, previous)
        )
        if not self.has_next_obs:
            continues = _shifted(previous, obs)
        continues &= iota(timestep.shape) + counters.size[None] > 0
        no = jnp.zeros_like(continues)
        if not self.option.stacked_input:
            starts = ~continues | (timestep == 0)
            return [(starts.astype(jnp.int32), starts, no), (jnp.ones_like(timestep), no, no)]

        def padding() -> tuple[Array, Array]:
            older = _frames(obs, slice(-1))
            return _shifted(obs, obs), same_bits(older, [jnp.zeros_like(x) for x in older], 2)

        repeats, zeros = shortcut(continues.all(), lambda: (no, no), padding)
        fresh = jnp.where(repeats | zeros, 1, self.width)
        written = jnp.where(continues, int(not self.has_next_obs), fresh).astype(jnp.int32)
        plans = [(written, ~continues, zeros)]
        if self.has_next_obs:
            shifted = _shifted(obs, last)
            plans.append((jnp.where(shifted, 1, self.width).astype(jnp.int32), ~shifted, no))
        return plans

    def _compared(self, leaves: list[Array]) -> list[Array]:
        return [x if s else x[:, :, -1:] for x, s in zip(leaves, self.stacked, strict=True)]

    def _newest_stack(self, arrays: BackingArrays, counters: FrameCounters) -> PyTree:
        """`[E, width]`: the `flat_bits` of the observation that each env added last."""
        newest = StepId(iota(counters.size.shape), counters.cursor.count - 1)
        depth = counters.depth if self.option.stacked_input else jnp.full_like(counters.size, 2)
        return self._read_ring(arrays, counters, newest, depth, flat=True)

    # Saving

    def older_frames(self, steps: Step, axes: int) -> Columns:
        """All but the newest frame of stacked leaves, by their `older_name`."""
        stacks = {name: self.to_stacks(getattr(steps, name), axes) for name in self._observed}
        return {
            older_name(back, name): self._map(
                functools.partial(_frame_at, index=-1 - back, axes=axes), lambda _: None, stack
            )
            for name, stack in stacks.items()
            for back in range(1, self.width)
        }

    def saved_stacks(self, previous: PyTree, steps: Step, block: Columns) -> Step:
        """Makes stacks of `[T, E]` saved steps, from their `older_frames` if it has them."""
        if self.width > 1 and older_name(1, "obs") not in block:
            return self._restack(previous, steps, block["timestep"])

        def stack(newest: Array, *older: Any) -> Array:
            frames = [newest if x is None else x for x in (*older, newest)]
            return from_bits(jnp.stack(as_bits(frames), 2), newest)

        stacks = {}
        for name in self._observed:
            older = [block[older_name(n, name)] for n in range(self.width - 1, 0, -1)]
            stacks[name] = self.from_stacks(jax.tree.map(stack, block[name], *older), 2)
        return steps.replace(**stacks)

    def _restack(self, previous: PyTree, steps: Step, timestep: Array) -> Step:
        """Makes stacks of single frames that follow the `previous` stacks, padded by `pad`.

        With `pad=None`, a stack runs on into the next episode unless `next_obs` shows a reset.
        """

        def pushed(stack: PyTree, frame: PyTree, kept: slice) -> PyTree:
            return jax.tree.map(
                lambda x, y: jnp.concatenate([x[:, kept], y[:, None]], 1), stack, frame
            )

        def step(previous: PyTree, inputs: Any) -> tuple[PyTree, Any]:
            frame, next_frame, starts = inputs
            obs = pushed(previous, frame, slice(-1) if self.has_next_obs else slice(1, None))
            if self.option.pad is None:
                starts &= (
                    ~same_bits(flat_bits(obs, 1), flat_bits(previous, 1), 1)
                    if self.has_next_obs
                    else False
                )
            padding = jax.tree.map(lambda x, y: jnp.broadcast_to(x[:, None], y.shape), frame, obs)
            if self.option.pad == "zero":
                padding = jax.tree.map(jnp.zeros_like, padding)
            obs = select(starts, pushed(padding, frame, slice(-1)), obs)
            next_obs = pushed(obs, next_frame, slice(1, None)) if self.has_next_obs else None
            return next_obs if self.has_next_obs else obs, (obs, next_obs)

        like = steps.obs, steps.next_obs
        stacks = lax.scan(step, as_bits(previous), (*as_bits(like), timestep == 0))[1]
        stacks = dict(zip(self._observed, from_bits(stacks, like), strict=False))
        return steps.replace(**{name: self.from_stacks(x, 2) for name, x in stacks.items()})


def _frame_at(stacks: Array, index: int, axes: int) -> Array:
    return stacks[(slice(None),) * axes + (index,)]


def _frames(stacks: PyTree, which: slice) -> PyTree:
    return jax.tree.map(lambda x: x[:, :, which], stacks)


def _shifted(old: PyTree, new: PyTree) -> Array:
    """Whether each of the `[T, E]` `new` stacks is the `old` one, moved on by a frame."""
    return same_bits(_frames(old, slice(1, None)), _frames(new, slice(-1)), 2)
