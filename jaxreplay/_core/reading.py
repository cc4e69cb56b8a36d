"""The programs that answer questions about a state, and draw from it."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._arrays import random
from jaxreplay._arrays.indexing import iota, split, zero_unless
from jaxreplay._core.program import Parts, Place, program
from jaxreplay._core.state import State
from jaxreplay._parts.reader import Reader
from jaxreplay._parts.sampler import Sampler
from jaxreplay._parts.view import View, masked
from jaxreplay._sample import Sample, map_ids
from jaxreplay._step import PyTree, StepId, valid_where
from jaxreplay._store.anchors import Anchors
from jaxreplay._store.rule import Rule
from jaxreplay._store.schema import only_fields
from jaxreplay._xla import after


def importance(mass: Array, smallest: Array, beta: Any) -> Array:
    """`(smallest / mass) ** beta`, by logarithms, since the ratio may underflow."""
    weight = jnp.exp(jnp.asarray(beta, jnp.float32) * (jnp.log(smallest) - jnp.log(mass)))
    return jnp.where(mass > smallest, weight, 1)


def _pooled(place: Place, state: State, option: Any) -> PyTree:
    own = state.own(option)
    return own if place.devices == 1 else option._pooled(own, place.sum)


class _Call:
    """One call's view and sampler, on one device's state."""

    def __init__(
        self,
        place: Place,
        parts: Parts,
        state: State,
        key: Array | None,
        view: View,
        sampler: Sampler,
    ) -> None:
        self.place, self.view, self.sampler = place, view, sampler
        self.store, self.own = state.store, state.own(sampler)
        self.key, self.keys_given = None if key is None else place.key(key), itertools.count()
        self.options = [(option, _pooled(place, state, option)) for option in parts.options]
        self.anchors = Anchors(self.store, state.layout.settle(view.rule()))
        self.total = sampler._total(self.own, self.anchors)
        self.share: Any = 1.0  # This device's share of the mass, over its share of the rows.
        if place.devices > 1:
            self.share = self.total / place.sum(self.total) * place.devices

    def _next_key(self) -> Array:
        if self.key is None:
            raise ValueError(f"{self.view!r} randomizes its rows, so read needs key=.")
        return random.fold_in(self.key, next(self.keys_given))

    def draw(self, size: int) -> tuple[Array, Array, Array]:
        assert self.key is not None
        return self.sampler._drawn(self.own, self.anchors, self.key, size)

    def rows(self, anchor: StepId, valid: Array, mass: Array) -> Sample[Any]:
        """The sample of `[B]` anchors, with weights that are yet to be scaled."""
        reader = Reader(self.store, self.options, self.anchors, self._next_key)
        rows = self.view.rows(reader, anchor)
        rows = masked(self.view, rows, reader._reads.before(valid))
        probability = zero_unless(mass > 0, mass / self.total / self.place.devices)
        weight = jnp.where(valid, self.share, jnp.float32(0))
        anchor = valid_where(valid, anchor)
        sample = Sample(*rows[:4], anchor, probability, weight, rows.return_to_go)
        return map_ids(self.place.outward, sample)

    def weighted(self, sample: Sample[Any], mass: Array, beta: Any) -> Sample[Any]:
        if beta is None:
            return sample
        smallest = -self.place.max(-jnp.where(mass > 0, mass, jnp.inf).min(initial=jnp.inf))
        return sample._replace(weight=sample.weight * importance(mass, smallest, beta))


@program(None, None, None, None)
def sample(
    place: Place,
    parts: Parts,
    state: State,
    key: Array,
    view: View,
    sampler: Sampler,
    beta: Any,
    *,
    size: int,
) -> Sample[Any]:
    call = _Call(place, parts, state, key, view, sampler)
    env, age, mass = call.draw(size)
    return call.weighted(call.rows(call.anchors.id(env, age), mass > 0, mass), mass, beta)


@program(None, None, None)
def take(
    place: Place, parts: Parts, state: State, key: Array, view: View, beta: Any, *, size: int
) -> tuple[dict[str, Any], Sample[Any]]:
    """Returns only the entries of the state that change, so that an eager call copies no store."""
    call, queue = _Call(place, parts, state, key, view, parts.samplers[-1]), parts.samplers[0]
    own, env, age = queue.take(state.own(queue), call.anchors, size)
    taken, mass = call.anchors._has(env, age), jnp.zeros(size, jnp.float32)
    if len(parts.samplers) > 1:
        pairs = zip((env, age, mass), call.draw(size), strict=True)
        env, age, mass = (jnp.where(taken, first, drawn) for first, drawn in pairs)
    batch = call.rows(call.anchors.id(env, age), taken | (mass > 0), mass)
    batch = call.weighted(batch, mass, beta)
    probability, weight = (jnp.where(taken, 1, x) for x in (batch.probability, batch.weight))
    changed = {
        type(queue).__name__: queue._checked("take", state.own(queue), own),
        "counters": after(state.counters, batch.data, batch.mask),  # An add may follow at once.
    }
    return changed, batch._replace(probability=probability, weight=weight)


@program()
def waiting(place: Place, parts: Parts, state: State) -> Array:
    counts = parts.samplers[0].waiting(state.own(parts.samplers[0]))
    return counts if state.layout.env_axis else counts[0]


@program("as ids", None, None, None, None, out="as ids")
def read(
    place: Place,
    parts: Parts,
    state: State,
    id: StepId,
    key: Array | None,
    view: View,
    sampler: Sampler,
    beta: Any,
) -> Sample[Any]:
    call = _Call(place, parts, state, key, view, sampler)

    def answer(id: StepId) -> tuple[Sample[Any], Array]:
        shape, id = id.env.shape, jax.tree.map(jnp.ravel, id)
        age = call.anchors.age(id)
        mass = sampler._mass(call.own, call.anchors, id.env, age)
        flat = call.rows(id, age >= 0, mass), mass
        return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), flat)

    rows, mass = place.ask(answer, id)
    return call.weighted(rows, mass, beta)


@program(out=1)
def contents(
    place: Place, parts: Parts, state: State, *, fields: frozenset[str] | None
) -> Sample[Any]:
    store, ring, sampler = state.store, state.layout.ring, parts.samplers[-1]
    ago = store.size[None] - iota((ring.capacity, ring.num_envs))
    id, held = store.ago(ago), ago > 0
    rows = masked(None, Reader(store, bulk=True).at(id, raw=True).replace(mask=True), held)
    anchors, own = Anchors(store, bulk=True), state.own(sampler)
    mass = sampler._mass(own, anchors, id.env, anchors.age(id))
    probability = zero_unless(mass > 0, mass / sampler._total(own, anchors) / place.devices)
    if fields is not None:  # XLA drops the reads of the others.
        rows = rows.replace(data=only_fields(rows.data, fields))
    id, weight = place.outward(rows.id), held.astype(jnp.float32)
    steps = Sample(rows.data, held, id, rows.timestep, id, probability, weight, rows.return_to_go)
    return steps if state.layout.env_axis else jax.tree.map(lambda x: x[:, 0], steps)


@program(None, out=1)
def epoch(place: Place, parts: Parts, state: State, key: Array, *, rule: Rule, size: int) -> StepId:
    anchors = Anchors(state.store, state.layout.settle(rule))
    batches = math.ceil(state.layout.ring.slots / size)
    index, (high, low) = iota((batches * size,)), random.bits(place.key(key), (batches * size,))
    real = index < anchors.count.sum(dtype=jnp.int32)
    *_, index = lax.sort((jnp.where(real, high >> 1, ~jnp.uint32(0)), low, index), num_keys=2)
    id = place.outward(valid_where(real, anchors.id(*split(anchors.count, index))))
    return jax.tree.map(lambda x: x.reshape(batches, size), id)


@program("as ids", "as ids", out="as ids")
def shift(
    place: Place, parts: Parts, state: State, id: StepId, offset: Array, *, clip: bool
) -> StepId:
    return place.ask(lambda *x: place.outward(Reader(state.store).shift(*x, clip=clip)), id, offset)


@program("as ids", out="as ids")
def steps_left(place: Place, parts: Parts, state: State, id: StepId) -> Array:
    return place.ask(Reader(state.store).steps_after, id)


@program("as ids", "as ids", None, None, out="as ids")
def future(
    place: Place, parts: Parts, state: State, id: StepId, min_offset: Array, key: Array, gamma: Any
) -> StepId:
    def answer(id: StepId, min_offset: Array) -> StepId:
        return place.outward(
            Reader(state.store).future(place.key(key), id, gamma=gamma, min_offset=min_offset)
        )

    return place.ask(answer, id, min_offset)


@program(out=None)
def num_anchors(place: Place, parts: Parts, state: State, *, rule: Rule) -> Array:
    return place.sum(Anchors(state.store, state.layout.settle(rule)).count.sum(dtype=jnp.int32))


@program(out=None)
def size(place: Place, parts: Parts, state: State) -> Array:
    return place.sum(state.store.size.sum(dtype=jnp.int32))


@program(None, out=None)
def obs_stats(place: Place, parts: Parts, state: State, normalize: Any) -> tuple[PyTree, PyTree]:
    return normalize._stats(_pooled(place, state, normalize), state.layout)
