"""The programs that change a state. Their arguments are already checked."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._arrays.indexing import as_bits, count, from_bits, iota, running_sum, take
from jaxreplay._core import memory
from jaxreplay._core.state import State
from jaxreplay._options import return_to_go
from jaxreplay._options.hooks import EpisodeHook
from jaxreplay._step import Step, StepId
from jaxreplay._store import anchors
from jaxreplay._store.anchors import Anchors
from jaxreplay._store.store import StoreState
from jaxreplay._xla import after, vary_like

Hooks = tuple[EpisodeHook, ...]

# `extend` writes blocks of about this size, which bounds its scratch memory.
_BLOCK_BYTES = 2**21


def _run_hooks(state: State, hooks: Hooks, now: StoreState, pending: Array) -> StoreState:
    """Runs the hooks where the `pending` newest steps, one episode, are no longer open."""
    steps = jnp.where(now.progress.is_open, 0, jnp.minimum(pending, now.size))
    for hook in hooks:
        now = hook._run(state.layout.store, now, steps)
    return now


def _advance(
    state: State, cut: Array | None, steps: Step | None, added: Array, decay: Any, hooks: Hooks
) -> State:
    """Cuts episodes, appends `added[e]` of `[T, E]` steps, and lets every option catch up.

    With hooks `T` is 1, so that each sees its episode before later steps overwrite it.
    """
    layout, store, now = state.layout, state.layout.store, state.store
    length = 0 if steps is None else len(jax.tree.leaves(steps)[0])
    pending = now.progress.open_steps(now.size)
    if cut is not None:
        now = _run_hooks(state, hooks, store.cut(now, cut), pending)
    after_cut = now
    if steps is not None:
        steps = layout.frames._newest(steps, 2) if layout.frames else steps
        episode = now.progress.open_steps(now.size) + added
        now = _run_hooks(state, hooks, store.append(now, steps, added), episode)
        state = state.observed(steps.obs, iota((length, len(added))) < added[None])
    if store.has_returns:
        now = return_to_go.fill(store, now, pending + added, decay, length * len(added))

    now, priorities = anchors.refresh(store, now), state.priorities
    if priorities is not None and (rule := layout.prioritised):
        old = state.anchors(rule).span
        old = old._replace(count=after(old.count, steps, cut))
        settled = Anchors(store, after_cut, rule).cursor.count
        priorities = priorities.follow(old, settled, Anchors(store, now, rule), length)
    return state.replace(store=now, priorities=priorities)


def _append(state: State, steps: Step, added: Array, decay: Any, hooks: Hooks) -> State:
    cut = None if steps.first is None else after(steps.first[0] & (added > 0), steps)
    return _advance(state, cut, steps, added, decay, hooks)


def _with_env_axis(state: State, tree: Any, axis: int) -> Any:
    tree = jax.tree.map(jnp.asarray, tree)  # With jit disabled, they may be NumPy's.
    if state.layout.env_axis:
        return tree
    return jax.tree.map(lambda x: jnp.expand_dims(x, axis), tree)


@functools.partial(jax.jit, static_argnames="hooks", inline=True)
def add(state: State, step: Step, mask: Array | None, decay: Any, hooks: Hooks) -> State:
    step, mask = _with_env_axis(state, (step, mask), 0)
    added = jnp.ones_like(state.store.size) if mask is None else mask.astype(jnp.int32)
    return _append(state, jax.tree.map(lambda x: x[None], step), added, decay, hooks)


@functools.partial(jax.jit, static_argnames="hooks", inline=True)
def extend(state: State, steps: Step, mask: Array | None, decay: Any, hooks: Hooks) -> State:
    steps, mask = _with_env_axis(state, (steps, mask), 1)
    length, num_envs = jax.tree.leaves(steps)[0].shape[:2]
    if length == 0:
        return state
    nbytes = memory.nbytes(steps) + 16 * length * num_envs
    blocks = length if hooks else min(length, math.ceil(nbytes / _BLOCK_BYTES))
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
        return _append(state, from_bits(part, steps), added, decay, hooks)

    if blocks == 1:
        return write(0, state)
    return lax.fori_loop(0, math.ceil(length / block), write, vary_like(state, steps, mask))


@functools.partial(jax.jit, static_argnames="hooks", inline=True)
def end_episodes(state: State, mask: Array | None, decay: Any, hooks: Hooks) -> State:
    nothing = jnp.zeros_like(state.store.size)
    cut = nothing == 0 if mask is None else mask.reshape(nothing.shape)
    return _advance(state, cut, None, nothing, decay, hooks)


@functools.partial(jax.jit, static_argnames="keep_stats", inline=True)
def clear(state: State, keep_stats: bool) -> State:
    store, priorities = state.layout.store, state.priorities
    now = anchors.refresh(store, store.clear(state.store))
    if priorities is not None:
        priorities = priorities._replace(tree=jax.tree.map(jnp.zeros_like, priorities.tree))
    if not keep_stats:
        now = now._replace(progress=now.progress.without_stats())
        names = ("moments", "ignored_observations")
        state = state.replace(
            **jax.tree.map(jnp.zeros_like, {n: getattr(state.parts, n) for n in names})
        )
    return state.replace(store=now, priorities=priorities)


@functools.partial(jax.jit, inline=True)
def write(state: State, id: StepId, values: dict[str, Any]) -> State:
    store = state.layout.store
    held = store.holds(state.store, id).ravel()
    # Backends differ on which of two writes to one slot wins, so all but the last are dropped.
    slot = store.ring.only(held, store.ring.slot(state.store.cursor, *id).ravel())
    slot, order = lax.sort((slot, iota(slot.shape)), num_keys=2)
    is_last = jnp.ones_like(held).at[order[:-1]].set(slot[:-1] != slot[1:], unique_indices=True)
    mask = (held & is_last).reshape(id.env.shape)
    writes = None if state.writes is None else state.writes + 1
    return state.replace(store=store.overwrite(state.store, id, mask, values), writes=writes)


@functools.partial(jax.jit, inline=True)
def update_priorities(state: State, anchor: StepId, values: Array, alpha: Any, eps: Any) -> State:
    assert state.priorities is not None and state.layout.prioritised is not None
    anchor, values = jax.tree.map(jnp.ravel, (anchor, values))
    anchors = state.anchors(state.layout.prioritised)
    return state.replace(priorities=state.priorities.update(anchors, anchor, values, alpha, eps))
