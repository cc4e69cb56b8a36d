"""The programs that answer questions about a state, and draw from it."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._arrays import random
from jaxreplay._arrays.indexing import iota, select, split, zero_unless
from jaxreplay._core.program import Call, program
from jaxreplay._parts import Reader, Sampler, View, masked
from jaxreplay._sample import Sample, map_ids
from jaxreplay._schema import only_fields
from jaxreplay._step import PyTree, StepId, valid_where
from jaxreplay._store import Anchors, Rule
from jaxreplay._xla import after


class Choice(NamedTuple):
    """What a call's `view=`, `sampler=` and `beta=` stand for."""

    view: View
    sampler: Sampler
    beta: Any  # `None` for a sampler with no importance weights.


def importance(mass: Array, smallest: Array, beta: Any) -> Array:
    """`(smallest / mass) ** beta`, by logarithms, since the ratio may underflow."""
    weight = jnp.exp(jnp.asarray(beta, jnp.float32) * (jnp.log(smallest) - jnp.log(mass)))
    return jnp.where(mass > smallest, weight, 1)


def _anchors(call: Call, rule: Rule) -> Anchors:
    return Anchors(call.state.store, call.state.layout.settle(rule))


def _pooled(call: Call, option: Any) -> PyTree:
    own = call.state.own(option)
    return own if call.devices == 1 else option._pooled(own, call.sum)


class _Batch:
    """The steps from a key or from ids to a sample."""

    def __init__(self, call: Call, choice: Choice, key: Array | None) -> None:
        self.call, (self.view, self.sampler, self.beta) = call, choice
        self.key: Any = None if key is None else call.key(key)
        self.own, self.anchors = call.state.own(self.sampler), _anchors(call, self.view.rule())
        self.options = [(option, _pooled(call, option)) for option in call.parts.options]
        self.total = total = self.sampler._total(self.own, self.anchors)
        # This device's share of the mass, over its share of the rows.
        self.share = total / call.sum(total) * call.devices if call.devices > 1 else 1.0

    def _keys(self) -> Iterator[Array]:
        if self.key is None:
            raise ValueError(f"{self.view!r} randomizes its rows, so read needs key=.")
        yield from (random.fold_in(self.key, n) for n in itertools.count())

    def draw(self, size: int) -> tuple[Array, ...]:
        return self.sampler._drawn(self.own, self.anchors, self.key, size)

    def rows(self, anchor: StepId, valid: Array, mass: Array) -> Sample[Any]:
        """The sample of `[B]` anchors, with weights that are yet to be scaled."""
        reader = Reader(self.anchors._store, self.options, self.anchors, self._keys())
        rows = masked(self.view, self.view.rows(reader, anchor), reader._reads.before(valid))
        probability = zero_unless(mass > 0, mass / self.total / self.call.devices)
        anchor, weight = valid_where(valid, anchor), jnp.where(valid, self.share, jnp.float32(0))
        sample = Sample(*rows[:4], anchor, probability, weight, rows.return_to_go)
        return map_ids(self.call.outward, sample)

    def weighted(self, sample: Sample[Any], mass: Array) -> Sample[Any]:
        if self.beta is None:
            return sample
        smallest = -self.call.max(-jnp.where(mass > 0, mass, jnp.inf).min(initial=jnp.inf))
        return sample._replace(weight=sample.weight * importance(mass, smallest, self.beta))


@program(None, None)
def sample(call: Call, key: Array, choice: Choice, *, size: int) -> Sample[Any]:
    batch = _Batch(call, choice, key)
    env, age, mass = batch.draw(size)
    return batch.weighted(batch.rows(batch.anchors.id(env, age), mass > 0, mass), mass)


@program(None, None)
def take(call: Call, key: Array, choice: Choice, *, size: int) -> tuple[PyTree, Sample[Any]]:
    """Returns only the entries of the state that change, so that an eager call copies no store."""
    batch, state, (queue, *then) = _Batch(call, choice, key), call.state, call.parts.samplers
    own, env, age = queue.take(state.own(queue), batch.anchors, size)
    taken, mass = batch.anchors._has(env, age), jnp.zeros(size, jnp.float32)
    if then:
        env, age, mass = select(taken, (env, age, mass), batch.draw(size))
    rows = batch.weighted(batch.rows(batch.anchors.id(env, age), taken | (mass > 0), mass), mass)
    probability, weight = select(taken, (1, 1), (rows.probability, rows.weight))
    changed = {
        type(queue).__name__: queue._checked("take", state.own(queue), own),
        "counters": after(state.counters, rows.data, rows.mask),  # An add may follow at once.
    }
    return changed, rows._replace(probability=probability, weight=weight)


@program()
def waiting(call: Call) -> Array:
    queue = call.parts.samplers[0]
    return call.state.layout.without_env_axis(queue.waiting(call.state.own(queue)))


@program("as ids", None, None, out="as ids")
def read(call: Call, id: StepId, key: Array | None, choice: Choice) -> Sample[Any]:
    batch = _Batch(call, choice, key)

    def answer(id: StepId) -> tuple[Sample[Any], Array]:
        shape, id = id.env.shape, jax.tree.map(jnp.ravel, id)
        age = batch.anchors.age(id)
        mass = batch.sampler._mass(batch.own, batch.anchors, id.env, age)
        flat = batch.rows(id, age >= 0, mass), mass
        return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), flat)

    return batch.weighted(*call.ask(answer, id))


@program(out=1)
def contents(call: Call, *, fields: frozenset[str] | None) -> Sample[Any]:
    store, sampler = call.state.store.replace(bulk=True), call.parts.samplers[-1]
    ago = store.size[None] - iota((store.layout.ring.capacity, len(store.size)))
    id, held, anchors, own = store.ago(ago), ago > 0, Anchors(store), call.state.own(sampler)
    rows = masked(None, Reader(store).at(id, raw=True).replace(mask=True), held)
    mass = sampler._mass(own, anchors, id.env, anchors.age(id))
    probability = zero_unless(mass > 0, mass / sampler._total(own, anchors) / call.devices)
    data = rows.data if fields is None else only_fields(rows.data, fields)  # XLA drops the rest.
    id, weight = call.outward(rows.id), held.astype(jnp.float32)
    steps = Sample(data, held, id, rows.timestep, id, probability, weight, rows.return_to_go)
    return store.layout.without_env_axis(steps, 1)


@program(None, out=1)
def epoch(call: Call, key: Array, *, rule: Rule, size: int) -> StepId:
    anchors, shape = _anchors(call, rule), (math.ceil(call.state.layout.ring.slots / size) * size,)
    index, (high, low) = iota(shape), random.bits(call.key(key), shape)
    real = index < anchors.count.sum(dtype=jnp.int32)
    *_, index = lax.sort((jnp.where(real, high >> 1, ~jnp.uint32(0)), low, index), num_keys=2)
    id = call.outward(valid_where(real, anchors.id(*split(anchors.count, index))))
    return jax.tree.map(lambda x: x.reshape(-1, size), id)


@program("as ids", "as ids", out="as ids")
def shift(call: Call, id: StepId, offset: Array, *, clip: bool) -> StepId:
    reader = Reader(call.state.store)
    return call.ask(lambda *given: call.outward(reader.shift(*given, clip=clip)), id, offset)


@program("as ids", out="as ids")
def steps_left(call: Call, id: StepId) -> Array:
    return call.ask(Reader(call.state.store).steps_after, id)


@program("as ids", "as ids", None, None, out="as ids")
def future(call: Call, id: StepId, min_offset: Array, key: Array, gamma: Any) -> StepId:
    def answer(id: StepId, least: Array) -> StepId:
        later = Reader(call.state.store).future(call.key(key), id, gamma=gamma, min_offset=least)
        return call.outward(later)

    return call.ask(answer, id, min_offset)


@program(out=None)
def num_anchors(call: Call, *, rule: Rule) -> Array:
    return call.sum(_anchors(call, rule).count.sum(dtype=jnp.int32))


@program(out=None)
def size(call: Call) -> Array:
    return call.sum(call.state.store.size.sum(dtype=jnp.int32))


@program(None, out=None)
def obs_stats(call: Call, normalize: Any) -> tuple[PyTree, PyTree]:
    return normalize._stats(_pooled(call, normalize), call.state.layout)
