"""Elementwise work and reductions, in the forms that XLA compiles well."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

T = TypeVar("T")


def is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def to_numpy(x: Any) -> np.ndarray:
    """NumPy has no dtype for PRNG keys, so they become their key data."""
    return np.asarray(jax.random.key_data(x) if is_key(x) else x)


def in_this_precision(fn: Callable[..., T]) -> Callable[..., T]:
    """For another thread: `fn` with the caller's 64-bit mode, which may be set for one thread."""
    # Before JAX 0.8 it is experimental.
    mode = vars(jax if hasattr(jax, "enable_x64") else jax.experimental)["enable_x64"]
    enabled = jax.dtypes.canonicalize_dtype(np.int64) == np.int64

    def call(*args: Any) -> T:
        with mode(enabled):
            return fn(*args)

    return call


def threefry(key: Array, x: Array, y: Array) -> tuple[Array, Array]:
    """Threefry-2x32, the cipher of `jax.random`. On a CPU that runs as a loop of many kernels,
    which makes an add and a sample take 1.1 to 1.4 times as long. Unrolled, it is one."""
    keys = (key[0], key[1], key[0] ^ key[1] ^ np.uint32(0x1BD11BDA))
    x, y = x + keys[0], y + keys[1]
    for block in range(1, 6):
        for shift in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
            x = x + y
            y = ((y << shift) | (y >> (32 - shift))) ^ x
        x, y = x + keys[block % 3], y + (keys[(block + 1) % 3] + block)
    return x, y


def any_bit(x: Array) -> Array:
    """Whether any of the unsigned integers along the last axis is not 0.

    A CPU writes out the operand of a plain reduction first. It fuses one of two operands, such as
    two halves, which takes a quarter of the time.
    """
    half = -(-x.shape[-1] // 2)
    halves = x[..., :half], x[..., x.shape[-1] - half :]
    zero = np.zeros((), x.dtype)
    a, b = lax.reduce(halves, (zero, zero), lambda p, q: (p[0] | q[0], p[1] | q[1]), [x.ndim - 1])
    return a | b != 0


def as_bits(tree: Any) -> Any:
    """Narrow floats as integers. XLA moves them by way of float32, which rewrites their NaNs."""

    def bits(x: Array) -> Array:
        narrow = not is_key(x) and jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
        return x.view(f"uint{8 * x.dtype.itemsize}") if narrow else x

    return jax.tree.map(bits, tree)


def from_bits(tree: Any, like: Any) -> Any:
    """Undoes `as_bits(like)`."""
    return jax.tree.map(lambda x, y: x if x.dtype == y.dtype else x.view(y.dtype), tree, like)
