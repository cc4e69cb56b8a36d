"""The programs that change a state."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._arrays.indexing import count, iota, running_sum, take
from jaxreplay._core import memory
from jaxreplay._core.program import Call, program
from jaxreplay._core.state import Parts, State
from jaxreplay._parts import Write
from jaxreplay._step import Step, StepId
from jaxreplay._store import Anchors, Store, change, refresh
from jaxreplay._xla import after, as_bits, from_bits, vary_like

# `extend` writes blocks of about this size, which bounds its scratch memory.
_BLOCK_BYTES = 2**21

_Cut = tuple[Array, Array] | None
"""The arguments of `Store.cut`, if there is one to make."""


def _ended(parts: Parts, store: Store, episode: Array) -> Store:
    """Tells the options where the `episode` newest steps are no longer open."""
    steps = jnp.where(store.progress.is_open, 0, jnp.minimum(episode, store.size))
    for option in parts.options:
        store = option._on_episode_end(store, steps)
    return store


def catch_up(parts: Parts, state: State, store: Store, write: Write) -> tuple[State, Store]:
    for option in parts.options:
        own, store = option._on_write(state.own(option), store, write)
        state = state.with_own(option, own)
    return state, store


def _advance(parts: Parts, state: State, cut: _Cut, steps: Step | None, added: Array) -> State:
    """Every write: cuts episodes, appends `added[e]` of `[T, E]` steps, and tells the parts."""
    old = store = state.store
    if cut is not None:
        store = _ended(parts, store.cut(*cut), store.open_steps)
    after_cut, length = store, 0 if steps is None else len(jax.tree.leaves(steps)[0])
    if steps is not None:
        for option in parts.options:
            steps = option._prepare(steps)
        store = _ended(parts, store.append(steps, added), store.open_steps + added)
    live = iota((length, len(added))) < added[None]
    state, store = catch_up(parts, state, store, Write(steps, live, old.open_steps + added))

    store = refresh(store)
    for sampler in parts.samplers:
        if (own := state.own(sampler)) is not None:
            span, now = Anchors(old)._span, Anchors(store)
            given = jax.tree.map(lambda x: x[0], steps), cut  # A sample may have led to them.
            span = span._replace(count=after(span.count, given, axes=1))
            new = sampler._observed(own, now, change(span, after_cut, now, length))
            state = state.with_own(sampler, new)
    return state.replace(store)


def _append(parts: Parts, state: State, steps: Step, added: Array) -> State:
    if steps.first is None:
        return _advance(parts, state, None, steps, added)
    mask = after(steps.first[0] & (added > 0), steps)
    return _advance(parts, state, (mask, jnp.zeros_like(mask)), steps, added)


@program(0, 0)
def add(call: Call, step: Step, mask: Array | None) -> State:
    step, mask = call.state.layout.with_env_axis((step, mask))
    added = jnp.ones_like(call.state.store.size) if mask is None else mask.astype(jnp.int32)
    return _append(call.parts, call.state, jax.tree.map(lambda x: x[None], step), added)


@program(1, 1)
def extend(call: Call, steps: Step, mask: Array | None) -> State:
    state, (steps, mask) = call.state, call.state.layout.with_env_axis((steps, mask), 1)
    length, num_envs = jax.tree.leaves(steps)[0].shape[:2]
    if length == 0:
        return state
    nbytes = memory.nbytes(steps) + 16 * length * num_envs
    blocks = max(nbytes / _BLOCK_BYTES, length / state.layout.longest_write)
    blocks = min(length, math.ceil(blocks))
    block = math.ceil(length / blocks)

    total = jnp.full(num_envs, length, jnp.int32) if mask is None else count(mask, 0)
    if mask is not None:  # Each env's unmasked steps move to the front.
        env = iota(mask.shape, 1)
        target = jnp.where(mask, running_sum(mask) - 1, length)
        source = jnp.zeros((length + 1, num_envs), jnp.int32).at[target, env].set(iota(mask.shape))
        source = source[:length]

    bits = as_bits(steps)

    def write(index: Array | int, state: State) -> State:
        start = jnp.asarray(index * block, jnp.int32)
        t = start + iota((block,))
        if mask is not None:
            part = jax.tree.map(lambda x: x[take(source, t), env[:block]], bits)
        else:
            part = bits if blocks == 1 else jax.tree.map(lambda x: take(x, t), bits)
        added = jnp.clip(total - start, 0, block)
        return _append(call.parts, state, from_bits(part, steps), added)

    if blocks == 1:
        return write(0, state)
    return lax.fori_loop(0, math.ceil(length / block), write, vary_like(state, steps, mask))


@program(0, 0)
def end_episodes(call: Call, mask: Array | None, terminated: Array) -> State:
    mask, terminated = call.state.layout.with_env_axis((mask, terminated))
    cut = jnp.ones_like(terminated) if mask is None else mask, terminated
    return _advance(call.parts, call.state, cut, None, jnp.zeros_like(call.state.store.size))


@program()
def clear(call: Call, *, keep_stats: bool) -> State:
    state, store = call.state, refresh(call.state.store.clear())
    if not keep_stats:
        store = store.replace(progress=store.progress.without_stats())
    for part in call.parts.all:
        state = state.with_own(part, part._clear(state.own(part), store, keep_stats))
    return state.replace(store)


@program("as ids", "as ids")
def write(call: Call, id: StepId, values: dict[str, Any]) -> State:
    def update(state: State, id: StepId, values: dict[str, Any]) -> State:
        store = state.store
        held = store.holds(id).ravel()
        # Backends differ on which of two writes to one slot wins, so all but the last are dropped.
        slot = jnp.where(held, store.layout.ring.slot(store.cursor, *id).ravel(), -1)
        slot, order = lax.sort((slot, iota(slot.shape)), num_keys=2)
        is_last = jnp.ones_like(held).at[order[:-1]].set(slot[:-1] != slot[1:], unique_indices=True)
        return state.replace(store.overwrite(id, (held & is_last).reshape(id.env.shape), values))

    state = call.tell(update, call.state, id, values)
    return state.replace(writes=state.entries["writes"] + 1) if state.layout.schema.plain else state


@program("as ids", "as ids")
def update_priorities(call: Call, anchor: StepId, values: Array) -> State:
    sampler: Any = call.parts.samplers[-1]

    def update(own: Any, anchor: StepId, values: Array) -> Any:
        return sampler._update(own, call.state.store, *jax.tree.map(jnp.ravel, (anchor, values)))

    own = call.tell(update, call.state.own(sampler), anchor, values)
    return call.state.with_own(sampler, sampler._agree(own, call.max, reset=False))


@program()
def reset_largest_priority(call: Call) -> State:
    sampler: Any = call.parts.samplers[-1]
    own = sampler._agree(call.state.own(sampler), call.max, reset=True)
    return call.state.with_own(sampler, own)
