"""Discounted sums along an axis."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._xla import prefixes

Run = tuple[Array, Array]
"""Of consecutive steps: their discounted sum, and their joint decay."""


def float_dtype(*arrays: Any) -> Any:
    """The dtype to sum in: float32, or float64 if any of the arrays is."""
    wide = any(x is not None and x.dtype == jnp.float64 for x in arrays)
    return jnp.dtype(jnp.float64 if wide else jnp.float32)


def against(factor: Array, reward: Array, leading: int) -> Array:
    """Inserts axes behind the `leading` ones, so that `factor` broadcasts against `reward`."""
    return jnp.expand_dims(factor, tuple(range(leading, leading + reward.ndim - factor.ndim)))


def spread(reward: Array, factor: Array, leading: int) -> Array:
    """A team's `reward`, once per agent that `factor` has behind the `leading` axes."""
    shape = np.broadcast_shapes(reward.shape[leading:], factor.shape[leading:])
    return jnp.broadcast_to(against(reward, factor, leading), reward.shape[:leading] + shape)


def discounted_sums(reward: Array, decay: Array, before: Array) -> Array:
    """`G[i] = reward[i] + (1 - decay[i]) * G[i - 1]` along axis 0, with `G[-1] = before`.

    It takes `decay = 1 - discount` because float32 rounds a discount of 0.9999 badly enough to
    move a long sum in its fourth digit. A decay of 1 lets nothing through, not even a NaN.
    """

    def chain(total: Array, decay: Array, earlier: Array) -> Array:
        return jnp.where(decay == 1, total, earlier + (total - decay * earlier))

    def join(earlier: Run, later: Run) -> Run:
        decay = jnp.where(earlier[1] == 1, 1, chain(later[1], later[1], earlier[1]))
        return chain(*later, earlier[0]), decay

    total, decay = prefixes(join, (reward, decay), functools.partial(lax.associative_scan, join))
    return chain(total, decay, before[None])


def n_step_sum(reward: Array, factor: Array) -> tuple[Array, Array]:
    """Along axis 1: the sum of each reward times the factors before it, and all factors' product.

    Halving keeps it elementwise, so a short run is one kernel and a long one still compiles fast.
    """
    while (n := reward.shape[1]) > 1:
        if n % 2:
            padding = ((0, 0), (0, 1)) + ((0, 0),) * (reward.ndim - 2)
            reward, factor = jnp.pad(reward, padding), jnp.pad(factor, padding, constant_values=1)
        (r0, r1), (f0, f1) = (
            [lax.slice_in_dim(x, start, None, 2, axis=1) for start in (0, 1)]
            for x in (reward, factor)
        )
        reward, factor = r0 + f0 * r1, f0 * f1
    return reward[:, 0], factor[:, 0]
