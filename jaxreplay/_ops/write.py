"""The ops that change a state.

XLA writes an array in place only if every read of its old value is known to come first. The calls
of `after` here add such dependencies. They change no value, but without one the store is copied.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._arrays import memory, sum_tree
from jaxreplay._arrays.indexing import count, iota, is_last, running_sum
from jaxreplay._arrays.returns import float_dtype
from jaxreplay._ops.op import Call, Op, Parts, op
from jaxreplay._ops.sampling import BoundSampler, initial_masses
from jaxreplay._options.hooks import run_hook
from jaxreplay._options.normalize import ObsStatistics
from jaxreplay._options.return_to_go import write_returns
from jaxreplay._state import State, from_arrays
from jaxreplay._step import Step, StepId
from jaxreplay._store import AnchorIndex, Layout, Masses, Store, update_spans
from jaxreplay._xla import after, as_bits, from_bits, vary_like
from jaxreplay.custom import MassSampler, Reader

# `extend` writes blocks of about this size, which bounds its scratch memory.
_BLOCK_BYTES = 2**21
# `trim_by` reads about this many steps at a time, and at least a few of each env.
_TRIM_BLOCK = 256


def initial_entries(parts: Parts, store: Store) -> dict[str, Any]:
    """The entries of a new state beside its store; see `State.entries`."""
    layout = store.layout
    entries: dict[str, Any] = {"writes": jnp.zeros(1, jnp.uint32)} if layout.schema.plain else {}
    if layout.masses_from_rows:
        entries["edited"] = jnp.zeros(1, bool)
    if parts.normalize and parts.normalize.stats is None:
        entries["normalize"] = ObsStatistics.zeros(layout)
    if isinstance(parts.samplers[-1], MassSampler):
        entries["masses"] = Masses.zeros(layout.ranks.slots)
    for sampler in parts.samplers:
        entries |= BoundSampler(sampler, {}, AnchorIndex(store)).init()
    return entries


@functools.partial(jax.jit, static_argnums=0, inline=True)
def empty(layout: Layout, parts: Parts) -> State:
    store = Store.zeros(layout)
    entries = initial_entries(parts, store) | {"signature": jnp.zeros(layout.signature, jnp.uint8)}
    return from_arrays(layout, {layout.key: entries}).replace(store)


def _run_hooks(parts: Parts, store: Store, episode: Array) -> Store:
    """Runs the hooks in the envs whose `episode` newest steps are no longer open."""
    for hook in parts.hooks:
        steps = jnp.where(store.progress.is_open, 0, jnp.minimum(episode, store.size))
        store = run_hook(hook, store, steps)
    return store


def with_observations(state: State, steps: Step, added: Array) -> State:
    """Updates the statistics of `Normalize` with the first `added[e]` of `[T, E]` steps."""
    if "normalize" not in state.entries:
        return state
    frames = state.layout.frames
    obs = frames.newest(steps.obs) if frames else steps.obs
    mask = iota(jax.tree.leaves(obs)[0].shape[:2]) < added[None]
    return state.replace(normalize=state.entries["normalize"].update(obs, mask))


def _write_steps(call: Call, state: State, end: Any, steps: Step | None, added: Array) -> State:
    """Calls `Store.end_episodes(*end)`, then appends the first `added[e]` of `[T, E]` steps."""
    parts = call.parts
    old = store = state.store
    length = 0 if steps is None else len(jax.tree.leaves(steps)[0])
    if end is not None:
        store = _run_hooks(parts, store.end_episodes(*end), store.open_steps)
    ended = store
    if steps is not None:
        store = _run_hooks(parts, store.append(steps, added), store.open_steps + added)
        state = with_observations(state, steps, added)
    if parts.decay is not None:
        store = write_returns(store, parts.decay, old.open_steps + added, length * len(added))
    given = jax.tree.map(lambda x: x[0], steps), end  # Steps may be computed from a sample.
    return _commit(call, state, ended, store, length, given)


def _commit(
    call: Call, state: State, ended: Store, store: Store, length: int | None, given: Any
) -> State:
    """Puts `store` in the state, and updates the masses and the samplers for its new anchors.

    `ended` is the store before `length` steps were appended to it, or with `None` some trimmed.
    """
    store = update_spans(store)
    if state.entries.keys().isdisjoint(("masses", "queue", "sampler")):
        return state.replace(store)
    anchors = AnchorIndex(store)
    old = AnchorIndex(state.store).span
    old = old._replace(count=after(old.count, given, axes=1))
    change = anchors.change_since(old, ended)
    if masses := state.entries.get("masses"):
        mass_of: Any = None
        if length is not None and store.layout.masses_from_rows:
            sampler = call.parts.samplers[-1]
            mass_of = functools.partial(initial_masses, sampler, store, first_env=call.first_env)
        masses = masses.follow(anchors, old, change, length, mass_of)
        state = state.replace(masses=masses)
        if mass_of:  # The next write must follow those reads.
            store = store.replace(size=after(store.size, masses.largest))
    for sampler in call.parts.samplers:
        state = state.replace(**BoundSampler(sampler, state.entries, anchors).observe(change))
    return state.replace(store)


def _append(call: Call, state: State, steps: Step, added: Array) -> State:
    if steps.first is None:
        return _write_steps(call, state, None, steps, added)
    mask = after(steps.first[0] & (added > 0), steps)
    return _write_steps(call, state, (mask, jnp.zeros_like(mask)), steps, added)


@op(step=0, mask=0, writes=True)
def add(call: Call, step: Step, mask: Array | None) -> State:
    step, mask = call.state.layout.with_env_axis((step, mask))
    added = jnp.ones_like(call.state.store.size) if mask is None else mask.astype(jnp.int32)
    return _append(call, call.state, jax.tree.map(lambda x: x[None], step), added)


@op(steps=1, mask=1, writes=True)
def extend(call: Call, steps: Step, mask: Array | None, *, skips_hooks: bool = False) -> State:
    if skips_hooks:
        call = dataclasses.replace(call, parts=call.parts._replace(hooks=()))
    state = call.state
    steps, mask = state.layout.with_env_axis((steps, mask), 1)
    length, num_envs = jax.tree.leaves(steps)[0].shape[:2]
    if length == 0:
        return state
    nbytes = memory.nbytes(steps) + 16 * length * num_envs
    blocks = max(nbytes / _BLOCK_BYTES, length / state.layout.longest_write)
    if state.layout.masses_from_rows and steps.first is not None:
        blocks = length  # The sampler must see a step before the next one's `first` truncates it.
    blocks = min(length, math.ceil(blocks))
    block = math.ceil(length / blocks)
    blocks = math.ceil(length / block)

    total = jnp.full(num_envs, length, jnp.int32) if mask is None else count(mask, 0)
    if mask is not None:  # Each env's unmasked steps move to the front.
        env = iota(mask.shape, 1)
        target = jnp.where(mask, running_sum(mask) - 1, length)
        source = jnp.zeros((length + 1, num_envs), jnp.int32).at[target, env].set(iota(mask.shape))
        source = source[:length]

    bits = as_bits(steps)

    def write(index: Array | int, state: State) -> State:
        # The first block is the short one, so that every block is a slice of the same size.
        stop = jnp.asarray(length - (blocks - 1 - index) * block, jnp.int32)
        start = jnp.maximum(stop - block, 0)
        if mask is None:
            part = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, block), bits)
        else:
            t = lax.dynamic_slice_in_dim(source, start, block)
            part = jax.tree.map(lambda x: x[t, env[:block]], bits)
        added = jnp.clip(total, start, stop) - start
        return _append(call, state, from_bits(part, steps), added)

    if blocks == 1:
        return write(0, state)
    return lax.fori_loop(0, blocks, write, vary_like(state, steps, mask))


@op(mask=0, terminated=0, writes=True)
def end_episodes(call: Call, mask: Array | None, terminated: Array) -> State:
    mask, terminated = call.state.layout.with_env_axis((mask, terminated))
    end = jnp.ones_like(terminated) if mask is None else mask, terminated
    return _write_steps(call, call.state, end, None, jnp.zeros_like(call.state.store.size))


@op(timestep=0, writes=True)
def open_episodes(call: Call, timestep: Array) -> State:
    """In an empty state, gives each env's next step this timestep."""
    store = call.state.store
    progress = store.progress._replace(open_timestep=timestep - 1)
    return call.state.replace(store.replace(progress=progress))


def _on_some_envs(whole: Op) -> Op:
    """Returns an op that takes `[n]` distinct envs, and then arguments for only those.

    Its work does not depend on the number of other envs. It runs on one device only.
    """

    def body(call: Call, envs: Array, *args: Any) -> State:
        state = call.state
        queue = {name: x for name, x in state.entries.items() if name == "queue"}
        own = jax.tree.map(lambda x: x[envs], queue) | {"counters": state.counters[:, envs]}
        new = whole.body(dataclasses.replace(call, state=state.replace(envs=envs, **own)), *args)
        entries = {name: new.entries[name] for name in state.entries}
        entries |= jax.tree.map(
            lambda x, y: x.at[envs].set(y), queue, {n: entries[n] for n in queue}
        )
        entries["counters"] = state.counters.at[:, envs].set(new.counters)
        return state.replace(**entries)

    body.__name__ = whole.body.__name__
    return Op(body, (), None, writes=True)


ON_SOME_ENVS = {whole: _on_some_envs(whole) for whole in (add, extend, end_episodes)}


@op(last=0, writes=True)
def trim(call: Call, last: Array) -> State:
    return _keep_newest(call, call.state.layout.with_env_axis(last))


@op(at_least=0, writes=True)
def trim_by(call: Call, at_least: Array, *, field: str, leaf: int) -> State:
    """Scans from each env's oldest step, since the leaf may rise and fall, as with late actors."""
    store = call.state.store
    at_least = store.layout.with_env_axis(at_least)
    num_envs = len(store.size)
    block = max(_TRIM_BLOCK // num_envs, 4)
    offset = iota((block, num_envs))

    def evict_block(scan: tuple[Array, Array]) -> tuple[Array, Array]:
        ago = scan[0][None] - offset
        data = Reader(store).at(store.ago(ago), [field], raw=True).data
        value = jax.tree.leaves(data if store.layout.schema.plain else getattr(data, field))[leaf]
        is_stale = (ago > 0) & _is_below(value, at_least[None])
        evicted = jnp.where(is_stale, block, offset).min(0)
        return scan[0] - evicted, (evicted == block).any()

    start = vary_like((store.size, jnp.ones((), bool)), at_least)
    return _keep_newest(call, lax.while_loop(lambda scan: scan[1], evict_block, start)[0])


def _is_below(value: Array, limit: Array) -> Array:
    """`value < limit`, without the promotions that round a large integer or wrap a negative one."""
    if jnp.issubdtype(value.dtype, jnp.floating):
        return value < limit.astype(value.dtype)  # Rounded as it would be if it were stored.
    value = value.astype(jnp.uint8) if value.dtype == bool else value
    if jnp.issubdtype(limit.dtype, jnp.floating):
        limit = jnp.nan_to_num(jnp.ceil(limit), nan=-jnp.inf)
        least, most = (
            float(x) for x in (jnp.iinfo(value.dtype).min, jnp.iinfo(value.dtype).max + 1)
        )
        return (limit >= most) | ((limit > least) & (value < limit.astype(value.dtype)))
    wide = f"uint{8 * max(value.dtype.itemsize, limit.dtype.itemsize)}"
    return jnp.where((value < 0) == (limit < 0), value.astype(wide) < limit.astype(wide), value < 0)


def _keep_newest(call: Call, steps: Array) -> State:
    store = call.state.store
    return _commit(call, call.state, store, store.keep_newest(steps), None, ())


@op(writes=True)
def clear(call: Call, *, keep_stats: bool) -> State:
    state = call.state
    store = update_spans(state.store.keep_newest(jnp.zeros_like(state.store.size)))
    if not keep_stats:
        store = store.replace(progress=store.progress.without_stats())
        if "normalize" in state.entries:
            state = state.replace(normalize=ObsStatistics.zeros(store.layout))
    if masses := state.entries.get("masses"):  # Faster than visiting each anchor, as `trim` does.
        tree, largest, _ = Masses.zeros(store.layout.ranks.slots)
        masses = Masses(tree, masses.largest if keep_stats else largest, masses.ignored)
        state = state.replace(masses=masses)
    if "edited" in state.entries:
        state = state.replace(edited=jnp.zeros(1, bool))
    for sampler in call.parts.samplers:
        state = state.replace(
            **BoundSampler(sampler, state.entries, AnchorIndex(store)).after_clear()
        )
    return state.replace(store)


@op(id="as ids", mask="as ids", values="as ids", writes=True)
def write(call: Call, id: StepId, mask: Array, values: dict[str, Any]) -> State:
    def local(state: State, id: StepId, mask: Array, values: dict[str, Any]) -> State:
        store = state.store
        mask = (mask & store.holds(id)).ravel()
        # Backends differ on which of two writes to one slot wins, so all but the last are dropped.
        slot = jnp.where(mask, store.layout.ring.slot(store.cursor, *id).ravel(), -1)
        mask = (mask & is_last(slot)).reshape(id.env.shape)
        return state.replace(store.overwrite(id, mask, values))

    state = _with_edited(call.routed_write(local, call.state, id, mask, values), mask)
    return state.replace(writes=state.entries["writes"] + 1) if state.layout.schema.plain else state


@op(anchor="as ids", mask="as ids", values="as ids", writes=True)
def update_priorities(call: Call, anchor: StepId, mask: Array, values: Array) -> State:
    sampler: Any = call.parts.samplers[-1]

    def local(masses: Masses, *rows: Any) -> Masses:
        anchor, mask, values = jax.tree.map(jnp.ravel, rows)
        mass = jnp.broadcast_to(sampler.updated_mass(values), values.shape)
        mass = mass.astype(float_dtype(mass))
        return masses.assign(AnchorIndex(call.state.store), anchor, mass, mask)

    masses = call.routed_write(local, call.state.entries["masses"], anchor, mask, values)
    masses = masses._replace(largest=call.max(masses.largest))
    return _with_edited(call.state.replace(masses=masses), mask)


def _with_edited(state: State, mask: Array) -> State:
    if "edited" not in state.entries:
        return state
    return state.replace(edited=state.entries["edited"] | mask.any())


@op(writes=True)
def reset_largest_priority(call: Call) -> State:
    masses = call.state.entries["masses"]
    largest = call.max(sum_tree.largest(masses.tree)[None])
    return call.state.replace(masses=masses._replace(largest=jnp.where(largest > 0, largest, 1)))
