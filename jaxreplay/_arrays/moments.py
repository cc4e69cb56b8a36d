"""Running sums, means and variances that stay accurate in float32."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreplay._arrays.indexing import align, zero_unless


class Total(NamedTuple):
    """A sum and its rounding error. Alone, a float32 sum stops growing after 2**24 terms."""

    value: Array
    error: Array

    @staticmethod
    def zeros(shape: tuple[int, ...], dtype: Any) -> "Total":
        return Total(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    @staticmethod
    def of(value: Array) -> "Total":
        return Total(value, jnp.zeros_like(value))

    @staticmethod
    def unstacked(x: Any) -> "Total":
        return Total(jnp.asarray(x[..., 0]), jnp.asarray(x[..., 1]))

    def plus(self, term: Array) -> "Total":
        rough = self.value + term
        added = rough - self.value
        error = self.error + ((self.value - (rough - added)) + (term - added))
        error = jnp.where(jnp.isfinite(rough), error, 0)
        value = rough + error
        return Total(value, jnp.where(jnp.isfinite(value), error - (value - rough), 0))


class Moments(NamedTuple):
    """Of the values so far: how many, their mean, and their squared distances from it."""

    count: Total  # type: ignore[assignment]
    mean: Total
    squares: Total

    @staticmethod
    def zeros(shape: tuple[int, ...], dtype: Any) -> "Moments":
        """Every array has a leading axis of 1, along which devices can lay theirs."""
        return Moments(*(Total.zeros((1, *s), dtype) for s in ((), shape, shape)))

    @staticmethod
    def of(values: Array, mask: Array) -> "Moments":
        """The moments of `values[mask]`, for `[N, ...]` and `[N]` arrays."""
        count = mask.astype(values.dtype).sum(keepdims=True)

        def average(x: Array) -> Array:
            return zero_unless(mask, x).sum(0, keepdims=True) / align(jnp.maximum(count, 1), x)

        # A second pass recovers the digits that the first loses far from zero.
        rough = average(values)
        rest = average(values - rough)
        squares = zero_unless(mask, (values - rough - rest) ** 2).sum(0, keepdims=True)
        return Moments(Total.of(count), Total(rough, rest), Total.of(squares))

    def merge(self, other: "Moments") -> "Moments":
        """Chan's formula for the moments of two sets of values together."""
        count = self.count.plus(other.count.value)
        share = align(other.count.value / jnp.maximum(count.value, 1), self.mean.value)
        coarse, fine = other.mean.value - self.mean.value, other.mean.error - self.mean.error
        gap = coarse + fine
        between = gap * share * align(self.count.value, gap) * gap
        mean = self.mean.plus(coarse * share).plus(fine * share)
        return Moments(count, mean, self.squares.plus(other.squares.value + between))

    def pooled(self, total: Callable[[Array], Array]) -> "Moments":
        """The moments of several sets together, where `total` sums an array over the sets."""
        count = total(self.count.value)
        value, error = self.mean
        own = align(self.count.value, value)
        share = own / align(jnp.maximum(count, 1), value)
        rough = total(share * value)
        rest = total(share * (value - rough + error))
        squares = total(self.squares.value + own * (value - rough + error - rest) ** 2)
        return Moments(Total.of(count), Total.of(rough).plus(rest), Total.of(squares))

    def std(self) -> Array:
        """With the divisor `n - 1`; 0 for fewer than two values."""
        squares = jnp.nan_to_num(self.squares.value[0])  # The sum of squares may have overflowed.
        return jnp.sqrt(squares / jnp.maximum(self.count.value[0] - 1, 1))
