"""A state as plain facts that outlive its layout, and the way back. Saving uses nothing else."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._arrays.indexing import iota, unsigned, zero_unless
from jaxreplay._arrays.moments import Moments, Total
from jaxreplay._core.state import Layout, State, empty
from jaxreplay._options import return_to_go
from jaxreplay._step import Step, StepId
from jaxreplay._store import anchors
from jaxreplay._store.episodes import Finished, Progress
from jaxreplay._store.reader import Reader
from jaxreplay._store.ring import Cursor

Arrays = dict[str, Any]


def counters(state: State) -> Arrays:
    """What is known of each env besides its steps: `[E, ...]` arrays."""
    now = jax.device_get(state.store._replace(arrays={}))
    progress = now.progress
    found = {
        "added": now.wraps.astype(np.int64) << 32 | now.cursor.count.astype(np.int64),
        "size": now.size,
        "open_timestep": progress.timestep,
        "open_start": progress.start,
        "running_return": np.stack(progress.running_return, axis=-1),
        "running_length": progress.running_length,
        "episodes": progress.count,
        "last_return": progress.last.episode_return,
        "last_length": progress.last.length,
        "last_start": progress.last.start,
    }
    if rule := state.layout.prioritised:
        found["anchors_before"] = np.asarray(state.anchors(rule).oldest_position())
    return found


def totals(state: State) -> Arrays:
    """What is known of all the state's envs together: `[1, ...]` arrays."""
    found: dict[str, Any] = {} if state.writes is None else {"writes": state.writes}
    if state.priorities is not None:
        found["largest_priority"] = state.priorities.largest
        found["ignored_priorities"] = state.priorities.ignored
    if state.moments is not None:
        found["ignored_observations"] = state.parts.ignored_observations
    for name, moments in zip(_obs_names(state.layout), state.moments or (), strict=False):
        for part, total in moments._asdict().items() if moments else ():
            found[f"{part}:{name}"] = jnp.stack(total, axis=-1)
    return jax.device_get(found)


def _obs_names(layout: Layout) -> list[str]:
    return layout.store.schema.names("obs") if layout.normalized else []


@jax.jit
def steps(state: State, id: StepId) -> dict[str, Any]:
    """The recorded fields of held steps, their flags, and any return-to-go and priority."""
    reader = Reader(state.layout.store, state.store)
    row = reader.row(id)
    names = [*reader.schema.fields, "timestep", "terminated", "truncated", "return_to_go"]
    found = {name: row[name] for name in names if name in row}
    found |= {name: reader.frames(row, name) for name in reader.schema.fields if name not in row}
    if state.priorities is not None and (rule := state.layout.prioritised):
        rank, valid = state.anchors(rule).rank(id)
        found["priority"] = zero_unless(
            valid, state.priorities.of(state.anchors(rule), id.env, rank)
        )
    return found


def start(layout: Layout, saved: Arrays, first: Any) -> State:
    """An empty state in which each env's next step has the number `first`."""
    state, ring = empty(layout), layout.store.ring
    cursor = Cursor(first.astype(np.uint32), (first % ring.capacity).astype(np.int32))
    now = state.store._replace(cursor=cursor, wraps=(first >> 32).astype(np.uint32))
    if (rule := layout.prioritised) and rule.has_holes and "anchors_before" in saved:
        # Draws follow the order of the tree's leaves, so those must lie where they did.
        name, before = layout.store.name(rule), saved["anchors_before"] % ring.capacity
        now.indexes[name] = ring.advance(now.indexes[name], jnp.asarray(before))
    return state.replace(store=now)


@functools.partial(jax.jit, donate_argnums=0)
def append(state: State, block: dict[str, Any], added: Array, decay: Any) -> State:
    """Appends `added[e]` of `[T, E]` saved steps. It runs no hooks and sets no priorities."""
    store, now = state.layout.store, state.store
    timestep = jnp.where(added > 0, block["timestep"][0] - 1, now.progress.timestep)
    now = now._replace(progress=now.progress._replace(timestep=timestep))
    pending = now.progress.open_steps(now.size) + added
    given = Step(**{name: block.get(name) for name in Step._fields})
    now = store.append(now, given, added, block.get("return_to_go"))
    if store.has_returns and "return_to_go" not in block:
        now = return_to_go.fill(store, now, pending, decay, block["timestep"].size)
    return state.observed(given.obs, iota(block["timestep"].shape) < added[None]).replace(store=now)


def finish(state: State, saved: Arrays, saved_totals: Arrays) -> State:
    """Puts back what `counters` and `totals` gave, as far as the save has it."""
    running = saved["running_return"]
    progress = Progress(
        timestep=saved["open_timestep"],
        start=saved["open_start"],
        running_return=Total(running[..., 0], running[..., 1]),
        running_length=saved["running_length"],
        count=saved["episodes"],
        last=Finished(*(saved[f"last_{name}"] for name in ("return", "length", "start"))),
    )
    return _finish(state, progress, saved_totals)


@functools.partial(jax.jit, donate_argnums=0)
def _finish(state: State, progress: Progress, saved: dict[str, Array]) -> State:
    now = anchors.refresh(state.layout.store, state.store._replace(progress=progress))
    priorities, moments = state.priorities, list(state.moments or ())
    if priorities is not None and "largest_priority" in saved:
        ignored = saved["ignored_priorities"].sum(keepdims=True, dtype=jnp.uint32)
        priorities = priorities._replace(
            largest=saved["largest_priority"].max(keepdims=True), ignored=ignored
        )
    for i, name in enumerate(_obs_names(state.layout)):
        if f"count:{name}" in saved:
            parts = Moments(
                *(Total(*jnp.unstack(saved[f"{p}:{name}"], axis=-1)) for p in Moments._fields)
            )
            one = len(parts.count.value) == 1
            parts = parts if one else parts.pooled(lambda x: x.sum(0, keepdims=True))
            # A save of version 1 may have taken in a NaN. Those of the steps held serve then.
            sound = jnp.isfinite(parts.mean.value).all() & ~jnp.isnan(parts.squares.value).any()
            moments[i] = jax.tree.map(functools.partial(jnp.where, sound), parts, moments[i])
    if state.moments is not None and "ignored_observations" in saved:
        ignored = saved["ignored_observations"].sum(keepdims=True, dtype=jnp.uint32)
        state = state.replace(ignored_observations=ignored)
    writes = saved["writes"].max(keepdims=True) if "writes" in saved else None
    return state.replace(
        store=now, priorities=priorities, moments=tuple(moments) or None, writes=writes
    )


@functools.partial(jax.jit, donate_argnums=0)
def prioritise(state: State, first: Array, added: Array, priority: Array) -> State:
    """Sets `[T, E]` saved priorities from step `first` on. Anchors with none get the largest."""
    assert state.priorities is not None and state.layout.prioritised is not None
    t, env = iota(priority.shape), iota(priority.shape, 1)
    priority = jnp.where(priority > 0, priority, state.priorities.largest[0])
    flat = jax.tree.map(
        jnp.ravel, (StepId(env, first[None] + unsigned(t)), priority, t < added[None])
    )
    return state.replace(
        priorities=state.priorities.assign(state.anchors(state.layout.prioritised), *flat)
    )
