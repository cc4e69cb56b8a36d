"""`Ranked`: the weights of prioritized level replay."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay import _arguments
from jaxreplay._arrays.indexing import iota
from jaxreplay._config import Config


class Ranked(Config):
    """A `weights` or `evict` function for a `Pool`, by the rank of each score and by `idle`.

    It gives `1 - staleness` times the normalized `rank ** (-1 / temperature)`, plus `staleness`
    times the normalized `idle`. The best item has rank 1, and equal scores rank in slot order.

    Attributes:
        temperature: Lower values favour the best more. It may be traced.
        staleness: From 0 to 1. It may be traced.

    Examples:
        >>> pool = Pool(3)
        >>> state = pool.add(pool.init(0), [10, 11, 12], scores=[9.0, 5.0, 1.0])
        >>> (11 * Ranked()(pool.contents(state))).round().tolist()
        [6.0, 3.0, 2.0]
    """

    temperature: float | Array = 1.0
    staleness: float | Array = 0.0

    traced = ("temperature", "staleness")

    def __post_init__(self) -> None:
        self._validate(_arguments.traceable_number, "temperature")
        self._validate(_arguments.traceable_number, "staleness", high=1.0)

    def __call__(self, slots: Any) -> Array:
        """Returns `[capacity]` weights that sum to 1, or zeros if no slot has an item."""
        position = iota(slots.mask.shape)
        # Integers in the order of the scores, the best first. A CPU sorts those twice as fast.
        bits = jnp.where(slots.score == 0, 0, -slots.score).view(jnp.int32)
        key = jnp.where(
            slots.mask, bits ^ (bits >> 31 & _arguments.INT32_MAX), _arguments.INT32_MAX
        )
        _, order = lax.sort((key, position), num_keys=1)
        rank = jnp.zeros_like(position).at[order].set(position + 1, unique_indices=True)
        temperature, share = (
            jnp.asarray(x, jnp.float32) for x in (self.temperature, self.staleness)
        )
        by_rank = jnp.where(rank > 1, rank.astype(jnp.float32) ** (-1 / temperature), 1)
        by_rank, by_idle = (
            jnp.where(slots.mask, x.astype(jnp.float32), 0) for x in (by_rank, slots.idle)
        )
        by_rank /= jnp.maximum(by_rank.sum(), 1)
        by_idle = jnp.where(by_idle.any(), by_idle / jnp.maximum(by_idle.sum(), 1), by_rank)
        return (1 - share) * by_rank + share * by_idle
