"""The least that any buffer must do: move the bytes."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.data import Fields, Stream
from benchmarks.timing import Loop


def floor(stream: Stream, rows: int, run: int = 1, *, fields: Collection[str] = ()) -> Loop:
    """One write, and one gather of `rows` runs of `run` steps from precomputed indices."""
    nbytes = sum(x.nbytes for name, x in stream.example.items() if not fields or name in fields)
    starts = np.random.default_rng(0).integers(stream.capacity - run, size=(stream.steps, rows, 1))
    index = (starts + np.arange(run)).reshape(stream.steps, -1).astype(np.int32)

    def init() -> Any:
        store = jnp.ones((stream.capacity, -(-nbytes // 4)), jnp.uint32)
        return store, jnp.asarray(index), store[: stream.num_envs], jnp.int32(0)

    def body(state: Any, step: Fields, key: jax.Array) -> tuple[Any, jax.Array]:
        store, index, new, t = state
        store = jax.lax.dynamic_update_slice(store, new, (t % stream.length * stream.num_envs, 0))
        batch = store.at[index[t % stream.steps]].get(mode="promise_in_bounds")
        return (store, index, new, t + 1), batch

    return Loop(stream, init, None, body)
