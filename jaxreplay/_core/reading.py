"""The programs that turn a state into samples. Their arguments are already checked."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._arrays.indexing import align, blank_unless, iota, zero_unless
from jaxreplay._arrays.random import Random
from jaxreplay._core.state import State
from jaxreplay._drawing import uniform
from jaxreplay._options.normalize import Normalize, apply
from jaxreplay._sample import Sample
from jaxreplay._step import PyTree, StepId, valid_where
from jaxreplay._store.reader import FrameSource, Reader
from jaxreplay._store.rule import Rule
from jaxreplay._store.schema import only_fields
from jaxreplay._views.steps import Steps
from jaxreplay._views.view import View


class Source(NamedTuple):
    """How one call draws: from which anchors, whether by priority, and how it normalises."""

    rule: Rule
    prioritised: bool
    normalize: Normalize | None


def _reader(state: State, normalize: Normalize | None) -> Reader:
    frames = state.layout.frames

    def present(source: FrameSource, timestep: Array) -> PyTree:
        obs = frames._stacked(source, timestep) if frames else source(None)
        return normalize_obs(state, obs, normalize) if normalize else obs

    return Reader(state.layout.store, state.store, present)


def mass(state: State, source: Source) -> Array:
    """The sum of the anchors' priorities, which are all 1 for a uniform view."""
    if source.prioritised and state.priorities:
        return state.priorities.total
    return uniform.total(state.anchors(source.rule).span).astype(jnp.float32)


def _priority(state: State, source: Source, id: StepId, bulk: bool = False) -> Array:
    """The priority of each id, or 0 if it is no anchor."""
    anchors = state.anchors(source.rule)._replace(bulk=bulk)
    rank, valid = anchors.rank(id)
    if source.prioritised and state.priorities:
        return zero_unless(valid, state.priorities.of(anchors, id.env, rank))
    return valid.astype(jnp.float32)


def importance(priority: Array, smallest: Array, beta: Any) -> Array:
    """`(smallest / priority) ** beta`, by logarithms, since the ratio may underflow."""
    weight = jnp.exp(jnp.asarray(beta, jnp.float32) * (jnp.log(smallest) - jnp.log(priority)))
    return jnp.where(priority == smallest, 1, weight)


def _assemble(
    reader: Reader, view: View, anchor: StepId, valid: Array, random: Random
) -> dict[str, Any]:
    """The fields of a `Sample` that do not depend on how its anchors were chosen."""
    data, row, mask = view._expand(reader, anchor, random)
    mask = jnp.broadcast_to(align(valid, row["timestep"]) & mask, row["timestep"].shape)
    fields = {"data": data, "timestep": row["timestep"], "return_to_go": row.get("return_to_go")}
    return blank_unless(reader.after_reads(mask), fields) | {
        "mask": mask,
        "id": valid_where(mask, row["id"]),
        "anchor": valid_where(valid, anchor),
    }


def _chances(source: Source, priority: Array, total: Array, beta: Any) -> dict[str, Any]:
    valid, weight = priority > 0, jnp.ones_like(priority)
    if source.prioritised:
        weight = importance(
            priority, jnp.where(valid, priority, jnp.inf).min(initial=jnp.inf), beta
        )
    return zero_unless(valid, {"probability": priority / total, "weight": weight})


@functools.partial(jax.jit, static_argnames=("batch_size", "source"), inline=True)
def sample(
    state: State, key: Array, batch_size: int, view: View, source: Source, beta: Any
) -> Sample:
    anchors, random = state.anchors(source.rule), Random(key)
    if source.prioritised and state.priorities:
        anchor, priority, total = state.priorities.draw(anchors, random, batch_size)
    else:
        anchor = anchors.select(*uniform.draw(anchors.span, random, (batch_size,)))
        total = mass(state, source)
        priority = jnp.broadcast_to(total > 0, (batch_size,)).astype(jnp.float32)
    fields = _assemble(_reader(state, source.normalize), view, anchor, priority > 0, random)
    return Sample(**fields, **_chances(source, priority, total, beta))


@functools.partial(jax.jit, static_argnames="source", inline=True)
def read(
    state: State, id: StepId, key: Array | None, view: View, source: Source, beta: Any
) -> Sample:
    shape, id = id.env.shape, jax.tree.map(jnp.ravel, id)
    priority = _priority(state, source, id)
    random = Random(jnp.zeros(2, jnp.uint32) if key is None else key)
    fields = _assemble(_reader(state, source.normalize), view, id, priority > 0, random)
    flat = Sample(**fields, **_chances(source, priority, mass(state, source), beta))
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), flat)


@functools.partial(jax.jit, static_argnames=("source", "fields"), inline=True)
def contents(state: State, source: Source, fields: frozenset[str] | None) -> Sample:
    store = state.layout.store
    age = state.store.size[None] - iota((store.ring.capacity, store.ring.num_envs))
    id, held = store.at_age(state.store, age), age > 0
    reader, unused = Reader(store, state.store, bulk=True), Random(jnp.zeros(2, jnp.uint32))
    priority = _priority(state, source, id, bulk=True)
    held_steps = Sample(
        **_assemble(reader, Steps(), id, held, unused),
        probability=zero_unless(priority > 0, priority / mass(state, source)),
        weight=held.astype(jnp.float32),
    )
    if fields is not None:  # XLA drops the reads of the others.
        held_steps = held_steps._replace(data=only_fields(held_steps.data, fields))
    return held_steps if state.layout.env_axis else jax.tree.map(lambda x: x[:, 0], held_steps)


@functools.partial(jax.jit, static_argnames=("batch_size", "rule"), inline=True)
def epoch(state: State, key: Array, batch_size: int, rule: Rule) -> StepId:
    anchors = state.anchors(rule)
    batches = math.ceil(state.layout.store.ring.slots / batch_size)
    env, rank, real = uniform.shuffle(anchors.span, Random(key), batches * batch_size)
    id = valid_where(real, anchors.select(env, rank))
    return jax.tree.map(lambda x: x.reshape(batches, batch_size), id)


@functools.partial(jax.jit, inline=True)
def shift(state: State, id: StepId, offset: Array) -> StepId:
    reader = Reader(state.layout.store, state.store)
    return valid_where(reader.holds(id), reader.shift(id, offset))


@functools.partial(jax.jit, static_argnames="rule", inline=True)
def num_anchors(state: State, rule: Rule) -> Array:
    return uniform.total(state.anchors(rule).span)


@functools.partial(jax.jit, inline=True)
def size(state: State) -> Array:
    return state.store.size.sum(dtype=jnp.int32)


def normalize_obs(state: State, obs: PyTree, normalize: Normalize) -> PyTree:
    layout = state.layout
    return apply(obs_stats(state, normalize), layout.store.schema, layout.frames, obs)


def obs_stats(state: State, normalize: Normalize) -> tuple[PyTree, PyTree]:
    assert state.moments is not None
    field = state.layout.store.schema.fields["obs"]
    mean, std = zip(*map(normalize._stats, state.moments, field.leaves), strict=True)
    return field.treedef.unflatten(mean), field.treedef.unflatten(std)
