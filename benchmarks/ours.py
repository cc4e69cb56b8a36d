"""jaxreplay in each piece of work, and the floor beneath it."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.timing import Contender, Loop, compile_donated, looped
from jaxreplay import Buffer, StatefulBuffer, Step, Transitions


def compiled(stream, batch_size, steps=1000, *, unequal=False, **options):
    """Add, sample and, with priorities, update. The whole `Sample` is materialised."""
    buffer = Buffer(stream.capacity, stream.num_envs, **options)

    def add(state, step):
        # Unequal envs take from a tenth to all of the steps, so most never fill their ring.
        mask = step["reward"] < jnp.linspace(0.1, 1, stream.num_envs) if unequal else None
        return buffer.add(state, Step(**step), mask)

    def body(state, step, key):
        state = add(state, step)
        batch = buffer.sample(state, key, batch_size)
        if buffer.priority:
            errors = batch.data.reward.reshape(batch_size, -1)[:, 0]
            state = buffer.update_priorities(state, batch.anchor, errors)
        return state, batch

    def used(batch):
        return batch.data, batch.return_to_go, batch.weight if buffer.priority else None

    return Loop(stream, lambda: buffer.init(Step(**stream.example)), add, body, steps, used)


def floor(stream, rows, run=1, steps=1000, *, fields=None):
    """One write, and one gather of `rows` runs of `run` steps from precomputed indices."""
    nbytes = sum(x.nbytes for name, x in stream.example.items() if not fields or name in fields)
    store = jnp.ones((stream.capacity, -(-nbytes // 4)), jnp.uint32)
    starts = np.random.default_rng(0).integers(stream.capacity - run, size=(steps, rows, 1))
    index = jnp.asarray((starts + np.arange(run)).reshape(steps, -1), jnp.int32)
    new = jnp.ones((stream.num_envs, store.shape[1]), jnp.uint32)

    def body(state, step, key):
        store, index, new, t = state
        store = jax.lax.dynamic_update_slice(store, new, (t % stream.length * stream.num_envs, 0))
        return (store, index, new, t + 1), store.at[index[t % steps]].get(mode="promise_in_bounds")

    contender = Loop(
        stream, lambda: (store, index, new, jnp.int32(0)), None, body, steps
    ).contender()
    return Contender(contender.run, steps)


def bulk(state, extend, steps):
    """Times one donated call that adds `steps`."""
    program, seconds = compile_donated(extend, state, steps)
    states = [state]

    def run():
        states[0] = jax.block_until_ready(program(states[0], steps))

    return Contender(run, 1, seconds)


def extend(stream):
    buffer = Buffer(stream.capacity, stream.num_envs, view=Transitions())
    steps = jax.device_put(Step(**stream.whole()))
    return bulk(buffer.init(Step(**stream.example)), buffer.extend, steps)


def stateful(stream, batch_size):
    buffer = Buffer(stream.capacity, stream.num_envs, view=Transitions())
    replay = StatefulBuffer(buffer, Step(**stream.example))
    replay.extend(Step(**stream.whole()))

    def step(t):
        replay.add(Step(**stream.on_host(t)))
        replay.sample(batch_size).data.next_obs.block_until_ready()

    return looped(step)
