"""Converts a state to named arrays that know no layout, and back. Saving uses nothing else."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import keystr

from jaxreplay._arguments import described
from jaxreplay._arrays.indexing import iota, select
from jaxreplay._arrays.moments import Moments, Total
from jaxreplay._arrays.sum_tree import LARGEST_MASS, SMALLEST_MASS
from jaxreplay._config import name_in_saves
from jaxreplay._ops.op import Parts
from jaxreplay._ops.sampling import BoundSampler, initial_masses
from jaxreplay._ops.write import empty, with_observations
from jaxreplay._options.normalize import ObsStatistics
from jaxreplay._options.return_to_go import write_returns
from jaxreplay._schema import split_older
from jaxreplay._state import State
from jaxreplay._step import Step, StepId
from jaxreplay._store import (
    AnchorIndex,
    Change,
    Cursor,
    Layout,
    Masses,
    Progress,
    Store,
    flags_of,
    update_spans,
)
from jaxreplay.custom import Reader

Named = dict[str, Any]

PRIORITIES = ("priority", "initial_priority")
_ROUNDING = 1e-5  # Another program or backend may round the same function's result otherwise.


def counters_and_totals(parts: Parts, state: State) -> tuple[Named, Named]:
    """What is saved besides the steps: `[E, ...]` of each env, and `[1, ...]` of all together."""
    each, totals = jax.device_get(counters(parts, state))
    high, low = (x.astype(np.int64) for x in each["added"])
    return each | {"added": high << 32 | low}, totals


@jax.jit
def counters(parts: Parts, state: State) -> tuple[Named, Named]:
    """The device's part of `counters_and_totals`."""
    store = state.store
    entries = state.entries
    counters = store.progress._asdict() | {"size": store.size}
    counters["running_return"] = jnp.stack(store.progress.running_return, axis=-1)
    counters["added"] = store.wraps, store.cursor.count
    if store.frames:
        counters["earlier"] = store.frames.surplus
    if not entries.keys().isdisjoint(("masses", "queue", "sampler")):
        anchors = AnchorIndex(state.store)
        counters |= {"anchors_before": anchors.oldest_position, "anchors": anchors.count}
        for sampler in parts.samplers:
            counters |= _named_state(sampler, BoundSampler(sampler, entries, anchors).state)

    totals: dict[str, Any] = {x: entries[x] for x in ("writes", "edited") if x in entries}
    if masses := entries.get("masses"):
        totals |= {"largest_priority": masses.largest, "ignored_priorities": masses.ignored}
    if statistics := entries.get("normalize"):
        totals["ignored_observations"] = statistics.ignored
        for name, moments in zip(state.layout.schema.names("obs"), statistics.moments, strict=True):
            for part, total in moments._asdict().items() if moments else ():
                totals[f"{part}:{name}"] = jnp.stack(total, axis=-1)
    return counters, totals


def _named_state(sampler: Any, state: Any) -> Named:
    return {name_in_saves(sampler) + keystr(p): x for p, x in jax.tree.leaves_with_path(state)}


@jax.jit
def steps(parts: Parts, state: State, id: StepId, first_env: Any) -> Named:
    """The recorded fields of steps, with their flags, returns, older frames and masses."""
    store = state.store
    schema = state.layout.schema
    rows = Reader(store).at(id, raw=True)
    found = {n: rows.data if schema.plain else getattr(rows.data, n) for n in schema.fields}
    found["timestep"] = rows.timestep
    found["terminated"], found["truncated"] = flags_of(store.read(id, ["end"])["end"])
    if rows.return_to_go is not None:
        found["return_to_go"] = rows.return_to_go
    if (frames := state.layout.frames) and frames.width > 1:
        found |= frames.older_frames(Reader(store).at(id, ["obs", "next_obs"]).data, id.env.ndim)
    if masses := state.entries.get("masses"):
        anchors = AnchorIndex(store)
        age = anchors.age(id)
        found["priority"] = jnp.where(age >= 0, masses.of(anchors, id.env, age), -1)
    if state.layout.masses_from_rows:
        # The initial mass may differ from the stored one, if the episode was ended later.
        initial = _initial_masses(parts.samplers[-1], store, jax.tree.map(jnp.ravel, id), first_env)
        initial = initial.reshape(age.shape).astype(jnp.float32)
        found["initial_priority"] = jnp.where(age >= 0, initial, -1)
    return found


def start(
    layout: Layout, parts: Parts, counters: Named, first: np.ndarray, earlier: Named | None
) -> State:
    """An empty state in which each env's next step has the number `first`.

    `earlier` has `[T, E]` steps that provide only their frames, and the `count` of each env's.
    """
    state = empty(layout, parts)
    ring = layout.ring
    begin = first - (earlier["count"] if earlier else 0)
    cursor = Cursor(begin.astype(np.uint32), (begin % ring.length).astype(np.int32))
    state = state.replace(state.store.replace(cursor=cursor))
    state = _append_earlier(state, earlier) if earlier else state
    store = state.store
    indexes = dict.fromkeys(store.indexes, ring.start())
    if (name := layout.name(layout.rules[0])) in indexes and "anchors_before" in counters:
        # Draws follow the order of the sum tree's leaves, so those must lie where they did.
        indexes[name] = ring.advance(
            ring.start(), jnp.asarray(counters["anchors_before"] % ring.length)
        )
    return state.replace(store.replace(indexes=indexes, wraps=(first >> 32).astype(np.uint32)))


def _appended(store: Store, block: Named, steps: Step, added: Array) -> Store:
    timestep = jnp.where(added > 0, block["timestep"][0] - 1, store.progress.open_timestep)
    store = store.replace(progress=store.progress._replace(open_timestep=timestep))
    return store.append(steps, added, block.get("return_to_go"))


@functools.partial(jax.jit, donate_argnums=0)
def _append_earlier(state: State, block: Named) -> State:
    shape = block["timestep"].shape
    fields = {name: field.tree for name, field in state.layout.schema.recorded}
    zeros = jax.tree.map(lambda leaf: jnp.zeros(shape + leaf.shape, leaf.dtype), fields)
    steps = Step(**{name: block.get(name, x) for name, x in zeros.items()})
    store = _appended(state.store, block, steps, block["count"])
    return state.replace(store.keep_newest(jnp.zeros_like(store.size)))


@functools.partial(jax.jit, static_argnums=0)
def with_stacks(layout: Layout, previous: Any, block: Named, added: Array) -> tuple[Named, Any]:
    """Gives saved steps the stacks that `stacked_input` takes.

    Also returns each env's newest stack, which is the `previous` of the next block.
    """
    frames: Any = layout.frames
    if previous is None:
        shape = len(added), frames.width
        previous = jax.tree.map(lambda x: jnp.zeros(shape + x.shape, x.dtype), frames.frame.tree)
    steps = frames.saved_stacks(previous, Step(block["obs"], next_obs=block.get("next_obs")), block)
    last = frames.to_stacks(steps.obs if steps.next_obs is None else steps.next_obs, 2)
    last = jax.tree.map(lambda x: x[added - 1, iota(added.shape)], last)
    rest = {name: x for name, x in block.items() if not split_older(name)[0]}
    return rest | {"obs": steps.obs, "next_obs": steps.next_obs}, select(added > 0, last, previous)


@functools.partial(jax.jit, donate_argnums=1)
def append(parts: Parts, state: State, block: Named, added: Array) -> State:
    """Appends `added[e]` of `[T, E]` saved steps. It runs no hooks, and calls no sampler."""
    old = state.store
    steps = Step(**{name: block.get(name) for name in Step._fields})
    store = _appended(old, block, steps, added)
    if parts.decay is not None and "return_to_go" not in block:
        timestep = jnp.where(added > 0, block["timestep"][0], 0)
        pending = jnp.minimum(timestep, old.size) + added
        store = write_returns(store, parts.decay, pending, block["timestep"].size)
    return with_observations(state, steps, added).replace(store)


class Saved(NamedTuple):
    """What a save has for the envs of one device."""

    counters: Named
    """`[E, ...]`."""
    totals: dict[str, np.ndarray]
    """`[devices, ...]`, with zeros for the saved devices that another takes over."""
    largest: dict[str, np.ndarray]
    """`[1, ...]`, the largest of each total over all saved devices."""
    exponent: float | None
    same_anchors: bool
    """Whether it was saved with this default view, and with options that keep the same anchors."""
    has_stacks: bool
    """Whether it has the older frames that `stacked_input` needs."""
    priorities: Callable[[bool], Iterator[tuple[StepId, np.ndarray, Named]]]
    """Yields `[N]` ids, a mask and their `PRIORITIES`: -1 where it has none, or given `False`."""


def finish(parts: Parts, state: State, saved: Saved, first_env: int) -> State:
    """Puts back what `counters_and_totals` gave, as far as the save has it."""
    progress = Progress(*(saved.counters[name] for name in Progress._fields))
    progress = progress._replace(running_return=Total.unstacked(progress.running_return))
    if (frames := state.layout.frames) and state.layout.takes_stacks:
        store = state.store
        evicted = saved.counters["size"] - store.size
        missing = jnp.maximum(-saved.counters.get("earlier", 0) - evicted, 0)
        if not saved.has_stacks:  # The oldest stacks reach back to frames that were not saved.
            loaded = np.minimum(saved.counters["size"], store.layout.ring.capacity)
            missing = jnp.maximum(
                store.incomplete(frames.width - 1, loaded) - loaded + store.size, 0
            )
        state = state.replace(store.replace(frames=store.frames._replace(lacking=missing)))
    state = _with_progress(state, progress)
    if "writes" in state.entries:
        state = state.replace(writes=jnp.asarray(saved.largest["writes"]))
    if "normalize" in state.entries:
        state = state.replace(normalize=_restore_statistics(state, saved.totals))
    if "masses" in state.entries:
        state = _restore_masses(parts.samplers[-1], state, saved, first_env)
    for sampler in parts.samplers:
        state = state.replace(**_restore_sampler(sampler, state, saved))
    return state


@functools.partial(jax.jit, donate_argnums=0)
def _with_progress(state: State, progress: Progress) -> State:
    return state.replace(update_spans(state.store.replace(progress=progress)))


def _restore_statistics(state: State, totals: Named) -> ObsStatistics:
    """Where the save has none, those of the steps that were loaded stay."""

    def restored(name: str, loaded: Moments | None) -> Moments | None:
        if loaded is None or f"count:{name}" not in totals:
            return loaded
        moments = Moments(*(Total.unstacked(totals[f"{part}:{name}"]) for part in Moments._fields))
        if len(moments.count.value) > 1:
            moments = moments.pooled(lambda x: x.sum(0, keepdims=True))
        # A save of version 1 may have taken in a NaN.
        mean, squares = np.asarray(moments.mean.value), np.asarray(moments.squares.value)
        return moments if np.isfinite(mean).all() and not np.isnan(squares).any() else loaded

    statistics = state.entries["normalize"]
    ignored = jnp.asarray(totals.get("ignored_observations", statistics.ignored))
    moments = tuple(map(restored, state.layout.schema.names("obs"), statistics.moments))
    return ObsStatistics(moments, ignored.sum(keepdims=True, dtype=jnp.uint32))


def _restore_masses(sampler: Any, state: State, saved: Saved, first_env: int) -> State:
    """Anchors keep their saved masses, unless those came from another function of the step."""

    def rescaled(mass: np.ndarray) -> np.ndarray:
        if not (usable and saved.exponent) or saved.exponent == sampler.exponent:
            return mass
        with np.errstate(over="ignore"):
            scaled = np.abs(mass, dtype=np.float64) ** (sampler.exponent / saved.exponent)
        return np.where(mass > 0, np.clip(scaled, SMALLEST_MASS, LARGEST_MASS), mass).astype(
            np.float32
        )

    masses = state.entries["masses"]
    usable = "largest_priority" in saved.totals and (saved.exponent is None) == (
        sampler.exponent is None
    )
    if usable:
        ignored = saved.totals["ignored_priorities"].sum(keepdims=True, dtype=np.uint32)
        largest = rescaled(saved.largest["largest_priority"])
        masses = Masses(masses.tree, jnp.asarray(largest), jnp.asarray(ignored))
    default = np.float32(masses.largest[0])
    store = state.store
    edited = usable and bool(saved.largest.get("edited", True))  # Older saves do not say.
    for id, mask, found in saved.priorities(usable):
        is_anchor = np.asarray(_is_anchor(store, id)) & mask
        is_new = is_anchor & (found["priority"] < 0)
        initial = None
        if store.layout.masses_from_rows and (is_new.any() or not edited):
            initial = np.asarray(_initial_masses(sampler, store, id, first_env))
            if usable and not edited:
                was = rescaled(found["initial_priority"])
                is_new |= is_anchor & ~np.isclose(initial, was, _ROUNDING, 0, equal_nan=True)
        mass = np.where(is_new, default, rescaled(found["priority"]))
        masses = _assign(masses, store, id, mass, is_anchor)
        if initial is not None and is_new.any():
            masses = _assign(masses, store, id, initial, is_new)
        jax.block_until_ready(masses)
    if "edited" in state.entries:
        state = state.replace(edited=jnp.full(1, edited))
    return state.replace(masses=masses)


_is_anchor = jax.jit(lambda store, id: AnchorIndex(store).age(id) >= 0)
_initial_masses = jax.jit(initial_masses)


@functools.partial(jax.jit, donate_argnums=0)
def _assign(masses: Masses, store: Store, id: StepId, mass: Array, mask: Array) -> Masses:
    return masses.assign(AnchorIndex(store), id, mass, mask)


def _restore_sampler(sampler: Any, state: State, saved: Saved) -> Named:
    anchors = AnchorIndex(state.store)
    fresh = BoundSampler(sampler, state.entries, anchors).init()
    wanted = _named_state(sampler, next(iter(fresh.values()), None))
    found = [saved.counters.get(name) for name in wanted]
    fits = [*map(described, found)] == [*map(described, wanted.values())]
    if not (fresh and saved.same_anchors and fits):
        return fresh
    entries = state.entries | jax.tree.unflatten(jax.tree.structure(fresh), map(jnp.asarray, found))
    evicted = jnp.maximum(saved.counters["anchors"] - anchors.count, 0)  # By a smaller capacity.
    zeros = jnp.zeros_like(evicted)
    return BoundSampler(sampler, entries, anchors).observe(Change(zeros, evicted, zeros))
