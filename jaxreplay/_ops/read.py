"""The ops that read a state."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._arrays import random
from jaxreplay._arrays.indexing import iota, locate, select, zero_unless
from jaxreplay._ops.fields import Paths
from jaxreplay._ops.op import Call, op
from jaxreplay._ops.sampling import BoundSampler
from jaxreplay._options.normalize import fixed_mean_and_std, normalized
from jaxreplay._sample import Sample, map_ids
from jaxreplay._step import PyTree, Step, StepId, valid_where
from jaxreplay._store import AnchorIndex, Rule, flags_of
from jaxreplay._xla import Reads, after, materialized
from jaxreplay.custom import Reader, Sampler, View
from jaxreplay.custom._reader import EarlyMask
from jaxreplay.custom._view import mask_rows


class Choice(NamedTuple):
    """A call's `view=`, `sampler=`, `beta=` and `fields=`, with the defaults filled in."""

    view: View
    sampler: Sampler
    beta: Any  # `None` for a sampler with no importance weights.
    fields: Paths | None = None


def importance(mass: Array, smallest: Array, beta: Any) -> Array:
    """`(smallest / mass) ** beta`, by logarithms, since the ratio may underflow."""
    weight = jnp.exp(jnp.asarray(beta, jnp.float32) * (jnp.log(smallest) - jnp.log(mass)))
    return jnp.where(mass > smallest, weight, 1)


def _anchors(call: Call, rule: Rule, reading: Any = None) -> AnchorIndex:
    return AnchorIndex(call.state.store.replace(reading=reading), call.state.layout.resolve(rule))


def _mean_and_std(call: Call) -> tuple[PyTree, PyTree]:
    normalize: Any = call.parts.normalize
    if normalize.stats is not None:
        return fixed_mean_and_std(normalize, call.state.layout)
    total = call.sum if call.devices > 1 else None
    return call.state.entries["normalize"].mean_and_std(normalize, call.state.layout, total)


class _Batch:
    """Turns anchors into a sample."""

    def __init__(self, call: Call, choice: Choice, key: Array | None, reading: Any = None) -> None:
        self.call = call
        self.choice = choice
        self.key: Any = None if key is None else call.key(key)
        reading = reading if choice.fields is None else "apart"
        self.anchors = _anchors(call, choice.view.rule(), reading)
        self.sampler = BoundSampler(choice.sampler, call.state.entries, self.anchors)
        self.total = self.sampler.total()
        # This device's share of the mass, over its share of the rows.
        self.share = self.total / call.sum(self.total) * call.devices if call.devices > 1 else 1.0
        self.normalize = None
        if call.parts.normalize:
            self.normalize = functools.partial(normalized, call.state.layout, _mean_and_std(call))

    def _keys(self) -> Iterator[Array]:
        if self.key is None:
            raise ValueError(f"{self.choice.view!r} randomizes its rows, so read needs key=.")
        yield from (random.fold_in(self.key, n) for n in itertools.count())

    def rows(self, anchor: StepId, valid: Array, mass: Array) -> Sample[Any]:
        """The sample of `[B]` anchors, without its importance weights."""
        view = self.choice.view
        reads = Reads()
        early = EarlyMask(anchor.env, valid, [])
        reader = Reader(
            self.anchors.store, self.anchors, self._keys(), self.normalize, reads, early
        )
        rows = mask_rows(view, view.rows(reader, anchor), reads.before(valid), done=early.done)
        if self.choice.fields is not None:  # XLA drops the gathers of the others.
            rows = rows.replace(data=self.choice.fields.keep(rows.data, f"{view!r}'s data"))
        if self.call.state.layout.has_separate_obs:
            rows = rows.replace(data=materialized(rows.data))
        if self.choice.fields is not None:  # Each has its own gather, which a write must follow.
            results = rows.data, rows.return_to_go
            rows = rows.replace(id=rows.id._replace(env=after(rows.id.env, results, axes=1)))
            valid = after(valid, results, axes=1)
        probability = zero_unless(mass > 0, mass / self.total / self.call.devices)
        weight = jnp.where(valid, self.share, jnp.float32(0))
        sample = Sample(
            *rows[:4], valid_where(valid, anchor), probability, weight, rows.return_to_go
        )
        return map_ids(self.call.global_ids, sample)

    def weighted(self, sample: Sample[Any], mass: Array) -> Sample[Any]:
        if self.choice.beta is None:
            return sample
        smallest = -self.call.max(-jnp.where(mass > 0, mass, jnp.inf).min(initial=jnp.inf))
        return sample._replace(weight=sample.weight * importance(mass, smallest, self.choice.beta))


@op(key=None, choice=None, writes=False)
def sample(call: Call, key: Array, choice: Choice, *, size: int) -> Sample[Any]:
    batch = _Batch(call, choice, key)
    env, age, mass = batch.sampler.draw(batch.key, size)
    return batch.weighted(batch.rows(batch.anchors.id(env, age), mass > 0, mass), mass)


@op(key=None, choice=None, writes=False)
def take(call: Call, key: Array, choice: Choice, *, size: int) -> tuple[PyTree, Sample[Any]]:
    """Returns only the entries of the state that change, so that an eager call copies no store."""
    queue, *then = call.parts.samplers
    batch = _Batch(call, choice, key, None if then else "runs")
    changed, env, age = BoundSampler(queue, call.state.entries, batch.anchors).take(size)
    taken = batch.anchors.contains(env, age)
    mass = jnp.zeros(size, jnp.float32)
    if then:
        env, age, mass = select(taken, (env, age, mass), batch.sampler.draw(batch.key, size))
    rows = batch.weighted(batch.rows(batch.anchors.id(env, age), taken | (mass > 0), mass), mass)
    probability, weight = select(taken, (1, 1), (rows.probability, rows.weight))
    changed["counters"] = after(call.state.counters, rows.data, rows.mask)  # An add may follow.
    return changed, rows._replace(probability=probability, weight=weight)


@op(writes=False)
def waiting(call: Call) -> Array:
    count = call.parts.samplers[0].waiting(call.state.entries.get("queue"))
    return call.state.layout.without_env_axis(count)


@op(id="as ids", key=None, choice=None, out="as ids", writes=False)
def read(call: Call, id: StepId, key: Array | None, choice: Choice) -> Sample[Any]:
    batch = _Batch(call, choice, key)

    def local(id: StepId) -> tuple[Sample[Any], Array]:
        flat = jax.tree.map(jnp.ravel, id)
        age = batch.anchors.age(flat)
        mass = batch.sampler.mass(flat.env, age)
        rows = batch.rows(flat, age >= 0, mass), mass
        return jax.tree.map(lambda x: x.reshape(id.env.shape + x.shape[1:]), rows)

    return batch.weighted(*call.routed_read(local, id))


@op(out=1, writes=False)
def contents(call: Call, *, fields: Paths | None) -> Sample[Any]:
    store = call.state.store.replace(reading="bulk")
    ago = store.size[None] - iota((store.layout.ring.capacity, len(store.size)))
    id = store.ago(ago)
    rows = mask_rows(None, Reader(store).at(id, raw=True).replace(mask=True), ago > 0)
    sampler = BoundSampler(call.parts.samplers[-1], call.state.entries, AnchorIndex(store))
    mass = sampler.mass(id.env, sampler.index.age(id))
    probability = zero_unless(mass > 0, mass / sampler.total() / call.devices)
    # XLA drops the gathers of the other fields.
    data = rows.data if fields is None else fields.keep(rows.data, "The item")
    id = call.global_ids(rows.id)
    weight = rows.mask.astype(jnp.float32)
    steps = Sample(data, rows.mask, id, rows.timestep, id, probability, weight, rows.return_to_go)
    return store.layout.without_env_axis(steps, 1)


@op(writes=False)
def stored_range(call: Call) -> tuple[Array, Array]:
    """`[E]`: the number of each env's oldest step, and how many it stores."""
    store = call.state.store
    return store.ago(store.size).step, store.size


@op(id="as ids", out="as ids", writes=False)
def stored(call: Call, id: StepId, *, field: str) -> PyTree:
    """One field of steps as they were added. `"flags"` gives both flags and the timestep."""
    store = call.state.store

    def local(id: StepId) -> PyTree:
        if field == "flags":
            row = store.read(id, ["end", "timestep"])
            return *flags_of(row["end"]), row["timestep"]
        data = Reader(store).at(id, [field], raw=not store.layout.takes_stacks).data
        return data if store.layout.schema.plain else getattr(data, field)

    return call.routed_read(local, id)


@op(out=1, writes=False)
def newest(call: Call, *, count: int) -> tuple[Step, Array]:
    """The observations and flags of `[count, E]` newest steps, as added, and their mask."""
    store = call.state.store
    ago = count - iota((count, len(store.size)))
    raw = not store.layout.takes_stacks
    rows = Reader(store).at(store.ago(ago), ["obs", "next_obs"], raw=raw)
    return rows.data, ago <= store.size[None]


@op(key=None, out=1, writes=False)
def epoch(call: Call, key: Array, *, rule: Rule, size: int) -> StepId:
    anchors = _anchors(call, rule)
    index = iota((math.ceil(call.state.layout.capacity / size) * size,))
    high, low = random.bits(call.key(key), index.shape)
    real = index < anchors.count.sum(dtype=jnp.int32)
    *_, index = lax.sort((jnp.where(real, high >> 1, ~jnp.uint32(0)), low, index), num_keys=2)
    id = call.global_ids(valid_where(real, anchors.id(*locate(anchors.count, index))))
    return jax.tree.map(lambda x: x.reshape(-1, size), id)


@op(id="as ids", offset="as ids", out="as ids", writes=False)
def shift(call: Call, id: StepId, offset: Array, *, clip: bool) -> StepId:
    reader = Reader(call.state.store)
    return call.routed_read(
        lambda *given: call.global_ids(reader.shift(*given, clip=clip)), id, offset
    )


@op(id="as ids", out="as ids", writes=False)
def steps_left(call: Call, id: StepId) -> Array:
    return call.routed_read(Reader(call.state.store).steps_after, id)


@op(id="as ids", min_offset="as ids", key=None, gamma=None, out="as ids", writes=False)
def future(call: Call, id: StepId, min_offset: Array, key: Array, gamma: Any) -> StepId:
    def local(id: StepId, least: Array) -> StepId:
        later = Reader(call.state.store).future(call.key(key), id, gamma=gamma, min_offset=least)
        return call.global_ids(later)

    return call.routed_read(local, id, min_offset)


@op(out=None, writes=False)
def num_anchors(call: Call, *, rule: Rule) -> Array:
    return call.sum(_anchors(call, rule).count.sum(dtype=jnp.int32))


@op(choice=None, out=None, writes=False)
def can_sample(call: Call, choice: Choice) -> Array:
    total = BoundSampler(
        choice.sampler, call.state.entries, _anchors(call, choice.view.rule())
    ).total()
    return call.sum((total > 0).astype(jnp.int32)) > 0


@op(out=None, writes=False)
def size(call: Call) -> Array:
    return call.sum(call.state.store.size.sum(dtype=jnp.int32))


@op(out=None, writes=False)
def obs_stats(call: Call) -> tuple[PyTree, PyTree]:
    return _mean_and_std(call)
