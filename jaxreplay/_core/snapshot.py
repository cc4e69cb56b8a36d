"""A state as plain facts that outlive its layout, and the way back. Saving uses nothing else."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._arrays.indexing import iota
from jaxreplay._arrays.moments import Total
from jaxreplay._core.state import Parts, State, empty
from jaxreplay._core.writing import catch_up
from jaxreplay._parts import Reader, Saved, Write
from jaxreplay._step import Step, StepId
from jaxreplay._store import Anchors, Cursor, Layout, Progress, flags_of, oldest_position, refresh

Facts = dict[str, Any]


def counters_and_totals(parts: Parts, state: State) -> tuple[Facts, Facts]:
    """What is known besides the steps: `[E, ...]` of each env, and `[1, ...]` of all together."""
    store = jax.device_get(state.store.replace(tables={}))
    counters = store.progress._asdict() | {"size": store.size}
    counters["running_return"] = np.stack(store.progress.running_return, axis=-1)
    counters["added"] = store.wraps.astype(np.int64) << 32 | store.cursor.count.astype(np.int64)
    if any(state.own(sampler) is not None for sampler in parts.samplers):
        counters["anchors_before"] = oldest_position(state.store)
        counters["anchors"] = Anchors(state.store).count
    totals = {"writes": state.entries["writes"]} if state.layout.schema.plain else {}
    for part in parts.all:
        for name, x in part._export(state.own(part), state.layout).items():
            (counters if name.startswith("env/") else totals)[name.partition("/")[2]] = x
    return jax.device_get((counters, totals))


@jax.jit
def steps(parts: Parts, state: State, id: StepId) -> Facts:
    """The recorded fields of held steps, their flags, and what the parts keep per step."""
    store, schema = state.store, state.layout.schema
    rows, end = Reader(store).at(id, raw=True), store.read(id, ["end"])["end"]
    found = {n: rows.data if schema.plain else getattr(rows.data, n) for n in schema.fields}
    found["timestep"], (found["terminated"], found["truncated"]) = rows.timestep, flags_of(end)
    found |= {} if rows.return_to_go is None else {"return_to_go": rows.return_to_go}
    for part in parts.all:
        found |= part._export_steps(state.own(part), store, id)
    return found


def start(layout: Layout, parts: Parts, saved: Facts, first: Any) -> State:
    """An empty state in which each env's next step has the number `first`."""
    state, ring = empty(layout, parts), layout.ring
    cursor = Cursor(first.astype(np.uint32), (first % ring.capacity).astype(np.int32))
    store = state.store.replace(cursor=cursor, wraps=(first >> 32).astype(np.uint32))
    if (name := layout.name(layout.rules[0])) in store.indexes and "anchors_before" in saved:
        # Draws follow the order of a tree's leaves, so those must lie where they did.
        before = jnp.asarray(saved["anchors_before"] % ring.capacity)
        store.indexes[name] = ring.advance(store.indexes[name], before)
    return state.replace(store)


@functools.partial(jax.jit, donate_argnums=1)
def append(parts: Parts, state: State, block: Facts, added: Array) -> State:
    """Appends `added[e]` of `[T, E]` saved steps. It runs no hooks, and tells no sampler."""
    store = state.store
    timestep = jnp.where(added > 0, block["timestep"][0] - 1, store.progress.open_timestep)
    store = store.replace(progress=store.progress._replace(open_timestep=timestep))
    given = Step(**{name: block.get(name) for name in Step._fields})
    returns = block.get("return_to_go")
    pending = store.open_steps + added if returns is None else jnp.zeros_like(added)
    write = Write(given, iota(block["timestep"].shape) < added[None], pending)
    state, store = catch_up(parts, state, store.append(given, added, returns), write)
    return state.replace(store)


def finish(parts: Parts, state: State, saved: Saved) -> State:
    """Puts back what `counters_and_totals` gave, as far as the save has it."""
    progress = Progress(*(saved.per_env[name] for name in Progress._fields))
    running = Total.unstacked(progress.running_return)
    state = _with_progress(state, progress._replace(running_return=running))
    for part in parts.all:
        state = state.with_own(part, part._restore(state.own(part), state.store, saved))
    plain = state.layout.schema.plain
    return state.replace(writes=jnp.asarray(saved.largest["writes"])) if plain else state


@functools.partial(jax.jit, donate_argnums=0)
def _with_progress(state: State, progress: Progress) -> State:
    return state.replace(refresh(state.store.replace(progress=progress)))
