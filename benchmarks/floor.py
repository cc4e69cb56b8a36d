"""The least that any buffer must do: move the bytes."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.data import Fields, Stream
from benchmarks.timing import Loop, Runner
from jaxreplay import _xla


def _by_rows(store: jax.Array, start: jax.Array, run: int) -> jax.Array:
    return store.at[start[:, None] + np.arange(run)].get(mode="promise_in_bounds")


def _by_runs(store: jax.Array, start: jax.Array, run: int) -> jax.Array:
    width = store.shape[1]
    return jax.vmap(lambda x: jax.lax.dynamic_slice(store.ravel(), [x * width], [run * width]))(
        start
    )


def _as_the_store_does(store: jax.Array, start: jax.Array, run: int) -> jax.Array:
    """On a CPU it first touches each cache line."""
    slot = (start[:, None] + np.arange(run)).ravel()
    return _xla.gather(store, slot, store.shape[1], 0, store.shape[1], "scattered")


def floor(stream: Stream, rows: int, run: int = 1, *, fields: Collection[str] = ()) -> Runner:
    """One write, and one gather of `rows` runs of `run` steps from precomputed indices.

    Which gather is fastest depends on the sizes and on the version of JAX, so each is tried.
    """
    nbytes = sum(x.nbytes for name, x in stream.example.items() if not fields or name in fields)
    starts = np.random.default_rng(0).integers(stream.capacity - run, size=(stream.steps, rows))

    def init() -> Any:
        store = jnp.ones((stream.capacity, -(-nbytes // 4)), jnp.uint32)
        return store, jnp.asarray(starts, jnp.int32), store[: stream.num_envs], jnp.int32(0)

    def runner(gather: Callable[..., jax.Array]) -> Runner:
        def body(state: Any, step: Fields, key: jax.Array) -> tuple[Any, jax.Array]:
            store, starts, new, t = state
            at = t % stream.length * stream.num_envs, 0
            store = jax.lax.dynamic_update_slice(store, new, at)
            return (store, starts, new, t + 1), gather(store, starts[t % stream.steps], run)

        return Loop(
            stream, init, None, body, check=lambda x: np.testing.assert_array_equal(x, 1)
        ).runner()

    runners = map(runner, (_by_rows, _by_runs, _as_the_store_does))
    return min(runners, key=lambda x: min(x.microseconds() for _ in range(5)))
