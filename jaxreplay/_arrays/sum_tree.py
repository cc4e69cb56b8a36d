"""A tree of float32 sums, for drawing leaves in proportion to their values.

A tree is a tuple of levels, leaves first. Floats are stored as bits, whose order is the same for
values that are not negative. The small levels near the root are summed on demand, since storing
each would cost a kernel per assignment. A sum is always recomputed from its children in a fixed
order, so rounding errors never accumulate and equal leaves give an equal tree.
"""

import itertools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay import _xla
from jaxreplay._arrays import random

FAN_OUT = 16
_LARGEST_NOT_KEPT = 256

# Within these bounds the sum of 2**31 masses is finite, and no positive mass is rounded to 0.
SMALLEST_MASS = 2.0**-96
LARGEST_MASS = 2.0**96

Tree = tuple[Array, ...]


def clipped(mass: Array) -> Array:
    """As a leaf: float32, and 0 for NaN or below 0."""
    # Compare the bits, since XLA takes a subnormal float for 0.
    is_positive = (mass.view(f"int{8 * mass.dtype.itemsize}") > 0) & ~jnp.isnan(mass)
    return jnp.where(is_positive, mass.clip(SMALLEST_MASS, LARGEST_MASS), 0).astype(jnp.float32)


def of(leaves: Array) -> Tree:
    """A tree that stores only its leaves, for a single draw."""
    return (jnp.pad(_bits(leaves), (0, -len(leaves) % _xla.ROW)).reshape(-1, _xla.ROW),)


def zeros(leaves: int) -> Tree:
    rows = [leaves // _xla.ROW + 1]
    while rows[-1] * _xla.ROW > FAN_OUT * _LARGEST_NOT_KEPT:
        rows.append(-(-rows[-1] // FAN_OUT))
    return tuple(jnp.zeros((n, _xla.ROW), jnp.uint32) for n in rows)


def _floats(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _bits(floats: Array) -> Array:
    return lax.bitcast_convert_type(floats, jnp.uint32)


def _running_sums(children: Array) -> list[Array]:
    return list(itertools.accumulate(_floats(children)[..., child] for child in range(FAN_OUT)))


def _children(level: Array, node: Array) -> Array:
    return _xla.gather(level, node, FAN_OUT, 0, FAN_OUT, "fused")


def _above(level: Array) -> Array:
    sums = _bits(_running_sums(level.reshape(-1, FAN_OUT))[-1])
    return jnp.pad(sums, (0, -len(sums) % _xla.ROW)).reshape(-1, _xla.ROW)


def _all_levels(tree: Tree) -> list[Array]:
    """Up to the root's children, which are `[FAN_OUT]`."""
    levels = list(tree)
    nodes = tree[-1].size
    while nodes > FAN_OUT:
        levels.append(_above(levels[-1]))
        nodes = -(-nodes // FAN_OUT)
    return [*levels[:-1], levels[-1][0, :FAN_OUT]]


def total(tree: Tree) -> Array:
    return _running_sums(_all_levels(tree)[-1])[-1]


def largest(tree: Tree) -> Array:
    """The largest mass, found by reading every leaf."""
    return _floats(tree[0].max())


def values(tree: Tree, leaf: Array, how: _xla.Access = "scattered") -> Array:
    return _floats(_xla.gather(tree[0], leaf.ravel(), 1, 0, 1, how)).reshape(leaf.shape)


def assign(tree: Tree, leaf: Array, value: Array, mask: Array, *, largest: bool = False) -> Tree:
    """Sets the `[N]` leaves in `mask`. Duplicates must agree, unless the `largest` wins."""
    # The top level depends on every read that the last assignment made.
    node = _xla.once(_xla.after(jnp.where(mask, leaf, -1), tree[-1]))
    with jax.named_scope(_xla.STORE_SCOPE):
        repeats: _xla.Repeats = "largest" if largest else "agree"
        levels = [_xla.scatter(tree[0], node, 1, 0, _bits(value)[:, None], repeats)]
    for level in tree[1:]:
        node >>= FAN_OUT.bit_length() - 1
        below = levels[-1]
        if len(levels) > 1 and level.size <= 2 * len(node):  # Summing it all is cheaper.
            levels.append(_above(below))
        else:
            sums = _bits(_running_sums(_children(below, node))[-1])[:, None]
            level = _xla.written_once_more(level, node, sums)
            levels.append(_xla.scatter(level, node, 1, 0, sums, "agree"))
    return tuple(levels)


def draw(tree: Tree, key: Array, size: int) -> Array:
    """Draws `[size]` leaves.

    Each level gets a fraction of its own, since one float32 cannot tell 2**24 leaves apart.
    """
    levels = _all_levels(tree)
    fractions = jnp.concatenate(random.fractions(key, (-(-len(levels) // 2), size)))
    node = jnp.zeros(size, jnp.int32)
    root = _xla.for_each_row(levels[-1], fractions[0])
    for level, fraction in zip(reversed(levels), fractions, strict=False):
        *sums, whole = _running_sums(root if level.ndim == 1 else _children(level, node))
        # Stopping short of the whole means that rounding cannot lead to an empty child.
        passed = [(part <= fraction * whole) & (part < whole) for part in sums]
        child = sum((p.astype(jnp.int32) for p in passed), jnp.zeros_like(node))
        node = _xla.once(node * FAN_OUT + child)
    return node
