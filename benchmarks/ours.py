"""jaxreplay in each piece of work."""

from typing import Any

import jax

from benchmarks import checks, learner
from benchmarks.data import Fields, Stream
from benchmarks.timing import Loop, Runner, donated, looped, store_arrays
from jaxreplay import (
    Buffer,
    Chunks,
    Queue,
    Sample,
    State,
    StatefulBuffer,
    Step,
    Transitions,
    Weighted,
)


def _step(fields: Fields) -> Step:
    return Step(**{name: x for name, x in fields.items() if name != "mask"})


def compiled(stream: Stream, batch_size: int, trim: int | None = None, **options: Any) -> Loop:
    """Add, sample and, with masses, update. The whole `Sample` is computed.

    With `trim`, each add is followed by a trim that evicts that many steps of each env.
    """
    buffer, example = Buffer(stream.capacity, stream.num_envs, **options), _step(stream.example)

    def add(state: State, step: Fields) -> State:
        state = buffer.add(state, _step(step), step.get("mask"))
        return state if trim is None else buffer.trim(state, last=stream.length - trim)

    def body(state: State, step: Fields, key: jax.Array) -> tuple[State, Sample]:
        state = add(state, step)
        batch = buffer.sample(state, key, batch_size)
        if buffer.priority or isinstance(buffer.sampler, Weighted):
            errors = batch.data.reward.reshape(batch_size, -1)[:, 0]
            state = buffer.update_priorities(state, batch.anchor, errors)
        return state, batch

    def used(batch: Sample) -> Any:
        return batch.data, batch.return_to_go, batch.weight if buffer.priority else None

    return Loop(stream, lambda: buffer.init(example), add, body, used)


def queue(stream: Stream) -> Loop:
    """Add, and take as many steps. The store is filled in the same way, so no backlog waits."""
    buffer = Buffer(stream.capacity, stream.num_envs, view=Transitions(), sampler=Queue())

    def body(state: State, step: Fields, key: jax.Array) -> tuple[State, Sample]:
        return buffer.take(buffer.add(state, Step(**step)), key, stream.num_envs)

    def add(state: State, step: Fields) -> State:
        return body(state, step, jax.random.key(0))[0]

    example = Step(**stream.example)
    return Loop(stream, lambda: buffer.init(example), add, body, lambda x: (x.data, x.mask))


def extend(stream: Stream) -> Runner:
    buffer = Buffer(stream.capacity, stream.num_envs, view=Transitions())
    state, steps = buffer.init(Step(**stream.example)), jax.device_put(Step(**stream.whole()))

    def check(state: State) -> None:
        checks.batch(stream, buffer.sample(state, jax.random.key(0), 256))

    return donated(
        buffer.extend, state, steps, steps=1, store=store_arrays(state, stream), check=check
    )


def chunks(stream: Stream, batch_size: int) -> Loop:
    """Two observations and the 16 actions from the second on."""
    view = Chunks({"obs": [0, 1], "action": range(1, 17)}, after=16)
    buffer = Buffer(stream.capacity, stream.num_envs, view=view)

    def add(state: State, step: Fields) -> State:
        return buffer.add(state, _step(step).replace(next_obs=None))

    def body(state: State, step: Fields, key: jax.Array) -> tuple[State, Sample]:
        state = add(state, step)
        return state, buffer.sample(state, key, batch_size)

    def check(batch: Sample) -> None:
        checks.chunks(stream, {name: rows.data for name, rows in batch.data.items()})

    example = _step(stream.example).replace(next_obs=None)
    return Loop(stream, lambda: buffer.init(example), add, body, check=check)


def _full(stream: Stream, prefetch: int = 0, **options: Any) -> StatefulBuffer:
    buffer = Buffer(stream.capacity, stream.num_envs, **options)
    fill = jax.jit(lambda steps: buffer.extend(buffer.init(Step(**stream.example)), steps))
    return StatefulBuffer(buffer, fill(Step(**stream.whole())), prefetch=prefetch)


def stateful(stream: Stream, batch_size: int, **options: Any) -> Runner:
    """Add, sample and, with priorities, update, in a Python loop that waits for each batch."""
    replay = _full(stream, **options)

    def step(fields: Fields) -> Sample:
        replay.add(Step(**fields))
        batch = replay.sample(batch_size)
        batch.data.next_obs.block_until_ready()
        if replay.buffer.priority:
            replay.update_priorities(batch.anchor, batch.data.reward)
        return batch

    return looped(stream, step, lambda: jax.block_until_ready(replay.state))


def learning(
    stream: Stream, batch_size: int, *, one_call: bool = True, prefetch: int = 0
) -> Runner:
    """Add, sample and a gradient step, as `one_call` of `replay.jit` or as separate calls."""
    replay, update = _full(stream, prefetch, view=Transitions()), jax.jit(learner.update)

    def learn(state: State, key: jax.Array, weights: jax.Array) -> tuple[State, jax.Array]:
        batch = replay.buffer.sample(state, key, batch_size)
        return state, learner.update(weights, batch.data._asdict())

    def separately(weights: jax.Array) -> jax.Array:
        batch = replay.sample(batch_size).data
        return update(weights, {name: getattr(batch, name) for name in names})

    names, advance = list(stream.example), replay.jit(learn) if one_call else separately

    def step(weights: jax.Array, fields: Fields) -> jax.Array:
        replay.add(Step(**fields))
        return advance(weights)

    return learner.learning(stream, step, lambda: replay.sample(batch_size))
