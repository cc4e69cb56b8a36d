"""A chunk's steps from the device: as tensors, or only as fingerprints that show a change."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._arrays.indexing import is_key
from jaxreplay._core import snapshot
from jaxreplay._core.state import Parts, State
from jaxreplay._saving import description
from jaxreplay._saving.chunk import Chunk, Tensors
from jaxreplay._step import StepId

# Fingerprints are part of the format: with other numbers, a run would disown its earlier saves.
_POSITION, *_ROUNDS = map(np.uint32, (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35, 0x27D4EB2F))


Source = tuple[Parts, State]


def _leaves(source: Source, id: StepId) -> dict[str, Array]:
    schema = source[1].layout.schema
    return {
        name: x
        for field, tree in snapshot.steps(*source, id).items()
        for name, x in zip(schema.names(field), jax.tree.leaves(tree), strict=True)
    }


def tensors(source: Source, first_env: int, chunk: Chunk, length: int) -> Tensors:
    """The rows of `chunk`, from a shard that starts at `first_env`. No env has over `length`."""
    env, number = chunk.ids
    spare = (0, length * len(chunk.count) - len(env))  # One shape compiles once.
    id = StepId(
        np.pad(env - first_env, spare).astype(np.int32), np.pad(number, spare).astype(np.uint32)
    )
    return {name: description.to_tensor(x)[: len(env)] for name, x in _leaves(source, id).items()}


def fingerprints(source: Source, chunk: Chunk, length: int) -> Callable[[], dict[str, str]]:
    """Sets the device to work. The function returned waits for 64 bits of each tensor."""
    start, count = chunk.start.astype(np.uint32), chunk.count.astype(np.uint32)
    sums = _sums(source, start, count, length)
    return lambda: {name: "{:08x}{:08x}".format(*x) for name, x in jax.device_get(sums).items()}


@functools.partial(jax.jit, static_argnums=3)
def _sums(source: Source, start: Array, count: Array, length: int) -> dict[str, Array]:
    shape = (length, len(start))
    t, env = lax.broadcasted_iota(jnp.uint32, shape, 0), lax.broadcasted_iota(jnp.int32, shape, 1)
    live = (t < count[None]).ravel()
    return {
        name: _mixed_sums(_words(x.reshape(t.size, *x.shape[2:])), live)
        for name, x in _leaves(source, StepId(env, start[None] + t)).items()
    }


def _words(x: Array) -> Array:
    """The bits of each row, as `[rows, words]` of uint32."""
    if is_key(x):
        x = jax.random.key_data(x)
    elif x.dtype.kind == "c":
        x = jnp.stack([x.real, x.imag], axis=-1)
    unit = np.dtype(f"uint{8 * min(x.dtype.itemsize, 4)}")
    x = x.astype(unit) if x.dtype == bool else lax.bitcast_convert_type(x, unit)
    x = x.reshape(len(x), math.prod(x.shape[1:]))
    pieces = 4 // unit.itemsize
    x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % pieces)))
    shifted = [
        piece.astype(jnp.uint32) << (8 * unit.itemsize * i)
        for i, piece in enumerate(jnp.split(x, pieces, axis=1))
    ]
    return functools.reduce(jnp.bitwise_or, shifted)


def _mixed_sums(words: Array, live: Array) -> Array:
    """Two sums over the `live` rows, of each word scrambled together with its position.

    The scrambling can be undone, so a change of one word always shows. It is far from linear, so
    changes of several cancel only by chance. Integer sums are alike on every backend.
    """
    row, column = (lax.broadcasted_iota(jnp.uint32, words.shape, axis) for axis in (0, 1))
    x = words + (row * np.uint32(words.shape[1]) + column) * _POSITION
    for factor in _ROUNDS:
        x = (x ^ x >> 16) * factor
    x = jnp.where(live[:, None], x ^ x >> 16, 0)
    terms, zeros = (x, x * (x >> 16 | x << 16 | 1)), (np.uint32(0), np.uint32(0))
    # As one reduction it is one pass with no scratch, and on a CPU several times as fast as two.
    return jnp.stack(lax.reduce(terms, zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), (0, 1)))
