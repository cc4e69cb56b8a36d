"""Every anchor with the same chance, however unequally the envs are filled."""

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._arrays.indexing import iota, locate, running_sum, take, unsigned
from jaxreplay._arrays.random import Random
from jaxreplay._store.store import Span
from jaxreplay._xla import once


def total(span: Span) -> Array:
    return span.count.sum(dtype=jnp.int32)


def _nth(span: Span, index: Array) -> tuple[Array, Array]:
    env, offset = locate(running_sum(span.count) - span.count, index)
    return env, once(take(span.first, env) + unsigned(offset))


def draw(span: Span, random: Random, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The env and rank of independent draws."""
    return _nth(span, random.below(total(span), shape))


def shuffle(span: Span, random: Random, size: int) -> tuple[Array, Array, Array]:
    """The env and rank of every anchor once, in random order, and where the `size` entries end."""
    index = iota((size,))
    real = index < total(span)
    high, low = random.bits((size,))
    *_, index = lax.sort((jnp.where(real, high >> 1, ~jnp.uint32(0)), low, index), num_keys=2)
    return *_nth(span, index), real
