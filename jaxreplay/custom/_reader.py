"""Reads steps by id: gather, edit, stack, normalize."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay import _arguments, _xla
from jaxreplay._arrays import random
from jaxreplay._arrays.indexing import bisect, iota, select, signed, take, unsigned
from jaxreplay._sample import Rows
from jaxreplay._step import PyTree, Step, StepId, moved, run_from, valid_where
from jaxreplay._store import WHOLE_EPISODES, AnchorIndex, Columns, Store, flags_of


class EarlyMask(NamedTuple):
    """Booleans that are read from the anchors' `env` are masked by `valid` at once, as bits.

    `done` collects them, so that they need not be masked again.
    """

    env: Array
    valid: Array
    done: list[Array]


class Reader:
    """Reads the store for a view. The buffer makes one per call.

    Ids may have any shape, and need not be stored: the results' `mask` says which are real. Keep
    the batch axis `B` first.
    """

    def __init__(
        self,
        store: Store,
        anchors: AnchorIndex | None = None,
        keys: Iterable[Array] = (),
        normalize: Callable[[PyTree], PyTree] | None = None,
        reads: _xla.Reads | None = None,
        masking: EarlyMask | None = None,
    ) -> None:
        self._store = store
        self._layout = store.layout
        self._anchors = anchors
        self._keys = iter(keys)
        self._normalize = normalize
        self._reads = reads or _xla.Reads()
        self._masking = masking

    @property
    def example(self) -> PyTree:
        """One step as it is stored, with shapes and dtypes for leaves."""
        return self._layout.schema.example

    @property
    def capacity(self) -> int:
        """The most steps that one env stores."""
        return self._layout.ring.capacity

    def key(self) -> Array:
        """A new PRNG key at each call. `Buffer.read` then needs its `key=`."""
        return next(self._keys)

    def at(
        self,
        id: StepId,
        fields: Sequence[str] | None = None,
        *,
        raw: bool = False,
        replace: Mapping[str, PyTree] | None = None,
        where: Array | None = None,
    ) -> Rows:
        """Reads steps. `data` is a `Step` or the plain item, with the shape of `id` in front.

        `mask` is true where `Steps()` could draw the step.

        Args:
            id: The steps to read.
            fields: Names of `Step` fields. The others are `None`, except for the flags.
            raw: Gives observations as they are stored, neither stacked nor normalized.
            replace: Entries to put in a dict observation, before it is stacked and normalized.
                Each is shaped like the stored one, with the shape of `id` in front.
            where: Like `id`. Where to replace them; by default everywhere.
        """
        schema = self._layout.schema
        frames = self._layout.frames
        id = _checked(id)
        names = list(schema.fields if fields is None or schema.plain else fields)
        for name in names:
            _arguments.choice("Each of fields", name, Step._fields)
        observed = [n for n in ("obs", "next_obs") if n in names and n in schema.fields]
        stacks = bool(frames and frames.option.stack and not raw)
        wanted = [name for name in names if not (stacks and name in observed)]
        row = self._gather(id, [*wanted, "frame", "depth", "return_to_go", "end"])
        timestep = row["timestep"]

        if frames and observed:
            ring = self._store.tables.get("frames")
            row |= frames.read(ring, self._store.frames, self._gather, id, row, observed, stacks)
        for name in observed:
            if replace:
                row[name] = _edited(row[name], replace, where, id.env.ndim, stacks)
            if frames and stacks:
                row[name] = frames.present(row[name], timestep, name == "next_obs")
            if self._normalize and not raw:
                row[name] = self._normalize(row[name])

        row["terminated"], row["truncated"] = flags_of(row["end"])
        if "first" in schema.required_flags:
            row["first"] = timestep == 0
        step = Step(**{name: row.get(name) for name in Step._fields})
        data = step.extras if schema.plain else step
        return Rows(data, self._drawable(id, timestep), id, timestep, row.get("return_to_go"))

    def run(
        self,
        id: StepId,
        start: int,
        length: int,
        fields: Sequence[str] | None = None,
        *,
        within_episode: bool = True,
        raw: bool = False,
    ) -> Rows:
        """Reads `length` consecutive steps from `start` steps after each id, on a new last axis.

        `start` may be negative. With `within_episode`, steps of other episodes than the id's are
        masked. The other arguments are those of `at`.
        """
        start = _arguments.integer("start", start, -_arguments.INT32_MAX)
        rows = self.at(run_from(moved(_checked(id), start), length), fields, raw=raw)
        if not within_episode:
            return rows
        offset = start + iota(rows.timestep.shape, -1)
        same = rows.timestep >= offset
        if start < 0:
            same &= -offset <= jnp.maximum(self.steps_before(id), 0)[..., None]
        return rows.replace(mask=rows.mask & same)

    def holds(self, id: StepId) -> Array:
        """Whether each step is stored."""
        return self._store.holds(_checked(id))

    def steps_before(self, id: StepId) -> Array:
        """How many earlier steps of each id's episode are stored; -1 if the id is not."""
        timestep = self._gather(id)["timestep"]
        return jnp.where(self.holds(id), jnp.minimum(timestep, self._older(id)), -1)

    def steps_after(self, id: StepId) -> Array:
        """How many later steps of each id's episode are stored; -1 if the id is not."""
        store = self._store
        stored = self.holds(id)
        if WHOLE_EPISODES not in self._layout.rules:

            def continues(steps: Array) -> Array:
                later = store.read(moved(id, steps), ["timestep"])["timestep"]
                return (steps <= store.age(id)) & (later >= steps)

            return jnp.where(stored, bisect(continues, stored.shape, self.capacity - 1), -1)
        starts = AnchorIndex(store, WHOLE_EPISODES)
        found = self._gather(id, [starts.name])
        rank = found[starts.name] + unsigned(found["timestep"] == 0)  # The next episode's rank.
        return jnp.where(stored, signed(_start_of(starts, id.env, rank) - id.step) - 1, -1)

    def shift(self, id: StepId, offset: Any, *, clip: bool = True) -> StepId:
        """As `Buffer.shift`."""
        inside = jnp.clip(offset, -self.steps_before(id), self.steps_after(id))
        return valid_where(self.holds(id) & (clip | (inside == offset)), moved(id, inside))

    def future(self, key: Array, id: StepId, *, gamma: Any = None, min_offset: Any = 0) -> StepId:
        """As `Buffer.future`."""
        min_offset = jnp.maximum(min_offset, 0)
        choices = jnp.maximum(self.steps_after(id) - min_offset + 1, 0)
        if gamma is None:
            offset = random.uniform_integers(key, choices, choices.shape)
        else:
            offset = random.geometric_integers(
                key, jnp.log(jnp.asarray(gamma, jnp.float32)), choices
            )
        return valid_where(choices > 0, moved(id, min_offset + offset))

    def draw(self, key: Array, shape: tuple[int, ...]) -> StepId:
        """More of the view's anchors, drawn uniformly; if sharded, from this device's envs."""
        anchors = self._anchors or AnchorIndex(self._store)
        return valid_where(anchors.count.any(), anchors.id(*anchors.draw(key, shape)))

    def draw_episodes(self, key: Array, shape: tuple[int, ...]) -> tuple[StepId, Array]:
        """Like `draw`, for whole episodes: their first steps, and their lengths, or 0 if invalid.

        It needs a `Rule` with `lookahead="episode"`.
        """
        if WHOLE_EPISODES not in self._layout.rules:
            raise ValueError('draw_episodes needs the view to have Rule(lookahead="episode").')
        starts = AnchorIndex(self._store, WHOLE_EPISODES)
        env, age = starts.draw(key, shape)
        rank = _xla.once(starts.rank(env, age))
        some = starts.count.any()
        start = starts.id_of_rank(env, rank)
        steps = signed(_start_of(starts, env, rank + 1) - start.step)
        return valid_where(some, start), jnp.where(some, steps, 0)

    def scales_alike(self, first: Any, second: Any) -> bool:
        """Whether two entries of a dict observation are normalized by the same statistics."""
        obs = self._layout.schema.fields["obs"]
        sources = obs.treedef.unflatten(self._layout.scale_sources or [-1] * len(obs.leaves))
        return sources[first] == sources[second]

    def _gather(self, id: StepId, names: Sequence[str] = ()) -> Columns:
        masking = self._masking if self._masking and id.env is self._masking.env else None
        found = self._store.read(id, [*names, "timestep"], masking.valid if masking else None)
        if masking:
            masking.done.extend(x for x in jax.tree.leaves(found) if x.dtype == bool)
        self._reads.record(found["timestep"])
        return found

    def _older(self, id: StepId) -> Array:
        """How many stored steps of its env came before each id."""
        return take(self._store.size, id.env) - 1 - self._store.age(id)

    def _drawable(self, id: StepId, timestep: Array) -> Array:
        layout = self._layout
        mask = self.holds(id)
        if layout.frames:
            mask &= layout.frames.has_stack(self._store.frames, id.env, self._older(id), timestep)
        if layout.finished_only:
            mask &= self._store.age(id) >= take(self._store.open_steps, id.env)
        return mask


def _start_of(starts: AnchorIndex, env: Array, rank: Array) -> Array:
    """The step number at which the episode of `rank` starts, or the next one if it has not."""
    started = rank != take(starts.cursor.count, env)
    return jnp.where(
        started, starts.id_of_rank(env, rank).step, take(starts.store.cursor.count, env)
    )


def _checked(id: Any) -> StepId:
    if not isinstance(id, StepId) or id.env.shape != id.step.shape or id.step.dtype != jnp.uint32:
        raise TypeError(
            f"id must be a StepId of two arrays of one shape, the second uint32; got {id!r}. Make "
            "ids with the reader's shift, future or draw."
        )
    return id


def _edited(obs: PyTree, entries: PyTree, where: Array | None, axes: int, stacks: bool) -> PyTree:
    def pick(new: Array, old: Array) -> Array:
        new = jnp.broadcast_to(jnp.expand_dims(new, axes) if stacks else new, old.shape)
        return new if where is None else select(where, new, old)

    new = {key: jax.tree.map(pick, value, obs[key]) for key, value in entries.items()}
    if not hasattr(obs, "update"):
        return type(obs)({**obs, **new})
    obs = copy.copy(obs)
    obs.update(new)
    return obs
