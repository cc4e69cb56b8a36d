"""A loop whose trip count depends on the data."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._arrays.indexing import iota, locate_by_starts, running_sum
from jaxreplay._xla import most_under_vmap, vary_like

T = TypeVar("T")


def for_each_item(
    counts: Array, chunk: int, body: Callable[[T, Array, Array, Array], T], carry: T
) -> tuple[T, Array]:
    """Visits `counts[g]` items of each group `g` in order, `chunk` items at a time.

    The work grows with the sum of `counts`. `body(carry, group, offset, mask)` gets
    `[chunk]` arrays, and must do nothing where `mask` is false. Also returns a value to order
    later writes `after`, since the loop may read arrays that it does not carry.
    """
    ends = running_sum(counts)
    trips = most_under_vmap((ends[-1] + (chunk - 1)) // chunk)

    def visit(loop: tuple[Array, T]) -> tuple[Array, T]:
        index = loop[0] * chunk + iota((chunk,))
        return loop[0] + 1, body(loop[1], *locate_by_starts(ends - counts, index), index < ends[-1])

    start = (jnp.zeros((), jnp.int32), vary_like(carry, counts))
    done, carry = lax.while_loop(lambda loop: loop[0] < trips, visit, start)
    return carry, done
