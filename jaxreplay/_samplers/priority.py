"""Draws anchors in proportion to their priorities."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxreplay.custom import MassSampler, Rows


class Priority(MassSampler):
    """Draws the default view's anchors in proportion to `(|value| + eps) ** alpha`.

    No priority is below `2**-96`, so every anchor can be drawn. Other views stay uniform.

    Attributes:
        alpha: How much priorities count; 0 is uniform.
        beta: `Sample.weight` is `probability ** -beta` over the batch's largest.
        eps: Keeps anchors with a value of 0 likely enough to be drawn again.
        initial: `initial(row)` gives a new anchor's value, from a `row` as for `Weighted`. Without
            it, or if that value is not finite, the anchor gets the largest priority so far, at
            first 1.

    Examples:
        >>> from jaxreplay import Buffer
        >>> buffer = Buffer(2, sampler=Priority(alpha=1.0, eps=0.0))
        >>> state = buffer.extend(buffer.init(0), [10, 11])
        >>> ids = buffer.contents(state).id
        >>> state = buffer.update_priorities(state, ids, [1.0, 3.0])
        >>> buffer.read(state, ids).probability.tolist()
        [0.25, 0.75]
    """

    alpha: float = 0.6
    beta: float = 0.4
    eps: float = 1e-6
    initial: Callable[[Rows], Any] | None = None

    traced = ("alpha", "beta", "eps")

    def __post_init__(self) -> None:
        self.check_numbers("alpha", "beta", "eps")
        if not (self.initial is None or callable(self.initial)):
            raise TypeError(f"initial must be a function of one row, got {self.initial!r}.")

    def initial_mass(self, row: Rows) -> Array | None:
        if self.initial is None:
            return None
        return self.updated_mass(jnp.asarray(self.initial(row), float))

    def updated_mass(self, values: Array) -> Array:
        priority = jnp.maximum((jnp.abs(values) + self.eps) ** self.alpha, 2.0**-96)
        return jnp.where(jnp.isfinite(values), priority, jnp.nan)

    @property
    def exponent(self) -> float:
        return self.alpha
