"""Arrays as unsigned integers, which no backend rounds, widens or canonicalises on the way."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxreplay._schema import Leaf
from jaxreplay._xla import any_bit, flat_first, is_key

WORD = np.dtype(np.uint32)


def unit_of(leaf: Leaf) -> np.dtype[Any]:
    """The unsigned integer that `leaf` is made of."""
    size = 4 if is_key(leaf) else leaf.dtype.itemsize // (2 if leaf.dtype.kind == "c" else 1)
    return np.dtype(f"uint{8 * size}")


def refuse_gradients(values: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """Returns the leaves of each field, but raises if JAX differentiates one of them.

    No gradient passes through integers, so it would be 0 with no sign that anything is wrong.
    """
    has_floats = any(jnp.issubdtype(x.dtype, jnp.inexact) for x in jax.tree.leaves(values))
    return _undifferentiable(values) if has_floats else values


@jax.custom_jvp
def _undifferentiable(values: Any) -> Any:
    return values


@functools.partial(_undifferentiable.defjvp, symbolic_zeros=True)
def _refuse(primals: Any, tangents: Any) -> Any:
    for path, tangent in jax.tree.leaves_with_path(tangents[0]):
        if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0:
            raise TypeError(
                f"A value that is being differentiated is stored in the buffer (in {path[0].key}), "
                "but no gradient passes through a buffer. Wrap it in jax.lax.stop_gradient. If you "
                "need its gradient, store its inputs and compute it again after sampling."
            )
    return primals[0], tangents[0]


def leaf_to_bits(x: Array, leaf: Leaf, rows: int, storage: Any) -> Array:
    if is_key(leaf):
        x = jax.random.key_data(x)
    elif leaf.dtype.kind == "c":
        x = jnp.stack([x.real, x.imag], axis=-1)
    unit = unit_of(leaf)
    bits = x.astype(unit) if x.dtype == bool else lax.bitcast_convert_type(x, unit)
    bits = bits.reshape(rows, leaf.nbytes // unit.itemsize)
    spare = -leaf.nbytes % storage.itemsize // unit.itemsize
    return (jnp.pad(bits, ((0, 0), (0, spare))) if spare else bits).view(storage)


def leaf_from_bits(bits: Array, leaf: Leaf, leading: tuple[int, ...]) -> Array:
    """Reads `[rows, columns]` unsigned integers as a leaf for each row."""
    unit = unit_of(leaf)
    shape = leading + leaf.shape
    bits = bits.view(unit)[:, : leaf.nbytes // unit.itemsize]
    if is_key(leaf):
        impl = jax.random.key_impl(jnp.zeros((), leaf.dtype))
        return jax.random.wrap_key_data(bits.reshape(*shape, leaf.dtype.itemsize // 4), impl=impl)
    if leaf.dtype.kind == "c":
        parts = lax.bitcast_convert_type(bits, jnp.finfo(leaf.dtype).dtype).reshape(*shape, 2)
        return lax.complex(parts[..., 0], parts[..., 1])
    x = bits != 0 if leaf.dtype == bool else lax.bitcast_convert_type(bits, leaf.dtype)
    return x.reshape(shape)


def flat_bits(tree: Any, axes: int) -> list[Array]:
    """The leaves as unsigned integers, with one axis behind their leading `axes`."""

    def flat(x: Array) -> Array:
        leaf = Leaf(x.shape[axes:], x.dtype)
        bits = leaf_to_bits(x, leaf, math.prod(x.shape[:axes]), unit_of(leaf))
        return bits.reshape(*x.shape[:axes], bits.shape[1])

    return [flat(x) for x in jax.tree.leaves(tree)]


def same_bits(a: list[Array], b: list[Array], axes: int) -> Array:
    """Whether two lists of `flat_bits` are equal, for each entry of their leading `axes`."""
    differs = [
        any_bit(x ^ y).any(tuple(range(axes, x.ndim - 1))) for x, y in zip(a, b, strict=True)
    ]
    return ~functools.reduce(jnp.logical_or, differs)


def _planes(n: int) -> list[slice]:
    """For each bit of a byte, which of `n` booleans it has. The last overlap instead of padding."""
    width = -(-n // 8)
    return [slice(start := min(bit * width, n - width), start + width) for bit in range(8)]


def pack_booleans(x: Array) -> Array:
    """`[N, n]` booleans as `[N, ceil(n / 8)]` bytes. Each bit is a slice, which vectorizes."""
    x = flat_first(x.astype(jnp.uint8))
    planes = [x[:, plane] << bit for bit, plane in enumerate(_planes(x.shape[1]))]
    return functools.reduce(jnp.bitwise_or, planes)


def unpack_booleans(bits: Array, n: int) -> Array:
    pieces = []
    done = 0
    for bit, plane in enumerate(_planes(n)):
        pieces.append(bits[:, done - plane.start :] & np.uint8(1 << bit) != 0)
        done = plane.stop
    return jnp.concatenate(pieces, 1)


def pack(tree: Any) -> Array:
    """Small `[E, ...]` arrays as one `[words, E]`. On a GPU each would cost a kernel per add."""
    leaves = [(x, Leaf(x.shape[1:], x.dtype)) for x in jax.tree.leaves(tree)]
    return jnp.concatenate([leaf_to_bits(x, leaf, len(x), WORD).T for x, leaf in leaves])


def unpack(words: Array, like: Any) -> Any:
    """Undoes `pack` for a tree with the shapes and dtypes of `like`."""
    stop = 0

    def take(x: jax.ShapeDtypeStruct) -> Array:
        nonlocal stop
        leaf = Leaf(x.shape[1:], x.dtype)
        start, stop = stop, stop + math.ceil(leaf.nbytes / 4)
        return leaf_from_bits(words[start:stop].T, leaf, words.shape[1:])

    return jax.tree.map(take, like)
