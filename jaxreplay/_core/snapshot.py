"""A state as plain facts that outlive its layout, and the way back. Saving uses nothing else."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._arrays.indexing import iota
from jaxreplay._arrays.moments import Total
from jaxreplay._core.program import Parts
from jaxreplay._core.state import State, empty
from jaxreplay._core.writing import catch_up
from jaxreplay._parts.part import Saved, Write
from jaxreplay._parts.reader import Reader
from jaxreplay._step import Step, StepId
from jaxreplay._store import anchors
from jaxreplay._store.episodes import Finished, Progress
from jaxreplay._store.layout import Layout
from jaxreplay._store.ring import Cursor
from jaxreplay._store.store import TERMINATED, TRUNCATED

Facts = dict[str, Any]


def counters_and_totals(parts: Parts, state: State) -> tuple[Facts, Facts]:
    """What is known besides the steps: `[E, ...]` of each env, and `[1, ...]` of all together."""
    store = jax.device_get(state.store.replace(tables={}))
    progress = store.progress
    counters = {
        "added": store.wraps.astype(np.int64) << 32 | store.cursor.count.astype(np.int64),
        "size": store.size,
        "open_timestep": progress.timestep,
        "open_start": progress.start,
        "running_return": np.stack(progress.running_return, axis=-1),
        "running_length": progress.running_length,
        "episodes": progress.count,
        "last_return": progress.last.episode_return,
        "last_length": progress.last.length,
        "last_start": progress.last.start,
    }
    if any(state.own(sampler) is not None for sampler in parts.samplers):
        counters["anchors_before"] = anchors.oldest_position(state.store)
        counters["anchors"] = anchors.Anchors(state.store).count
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
    found = {
        name: rows.data if schema.plain else getattr(rows.data, name) for name in schema.fields
    }
    found |= {
        "timestep": rows.timestep,
        "terminated": end == TERMINATED,
        "truncated": end == TRUNCATED,
    }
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
    timestep = jnp.where(added > 0, block["timestep"][0] - 1, store.progress.timestep)
    store = store.replace(progress=store.progress._replace(timestep=timestep))
    given = Step(**{name: block.get(name) for name in Step._fields})
    returns = block.get("return_to_go")
    pending = store.open_steps + added if returns is None else jnp.zeros_like(added)
    write = Write(given, iota(block["timestep"].shape) < added[None], pending)
    state, store = catch_up(parts, state, store.append(given, added, returns), write)
    return state.replace(store)


def finish(parts: Parts, state: State, saved: Saved) -> State:
    """Puts back what `counters_and_totals` gave, as far as the save has it."""
    env, running = saved.per_env, saved.per_env["running_return"]
    progress = Progress(
        timestep=env["open_timestep"],
        start=env["open_start"],
        running_return=Total(running[..., 0], running[..., 1]),
        running_length=env["running_length"],
        count=env["episodes"],
        last=Finished(*(env[f"last_{name}"] for name in ("return", "length", "start"))),
    )
    state = _with_progress(state, progress)
    for part in parts.all:
        state = state.with_own(part, part._restore(state.own(part), state.store, saved))
    return (
        state.replace(writes=jnp.asarray(saved.largest["writes"]))
        if state.layout.schema.plain
        else state
    )


@functools.partial(jax.jit, donate_argnums=0)
def _with_progress(state: State, progress: Progress) -> State:
    return state.replace(anchors.refresh(state.store.replace(progress=progress)))
