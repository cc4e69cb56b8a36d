"""Draws anchors in proportion to a function of their step."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxreplay.custom import MassSampler, Rows


class Weighted(MassSampler):
    """Draws the default view's anchors in proportion to `fn(row)`. One with mass 0 is never drawn.

    Positive masses are clipped to `2**-96 .. 2**96`. NaN and negative ones are 0, and count in
    `Stats.ignored_priorities`. `Buffer.update_priorities` replaces masses; `write` and `Hindsight`
    do not change them. Samples have a `weight` of 1, so the bias stays.

    Attributes:
        fn: Gives a scalar when a step becomes an anchor, after hooks and returns. `row` is that
            one step, unbatched, not normalized and not stacked. It has `data`, `id`, `timestep`
            and `return_to_go`.

    Examples:
        >>> from jaxreplay import Buffer, Step
        >>> buffer = Buffer(3, sampler=Weighted(lambda row: row.data.reward))
        >>> steps = Step(obs=[10, 11, 12], reward=[1.0, 0.0, 3.0])
        >>> state = buffer.extend(buffer.init(Step(obs=0, reward=0.0)), steps)
        >>> buffer.contents(state).probability.tolist()
        [0.25, 0.0, 0.75]
    """

    fn: Callable[[Rows], Any]

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"fn must be a function of one row, got {self.fn!r}.")

    def initial_mass(self, row: Rows) -> Array:
        return self.updated_mass(jnp.asarray(self.fn(row), float))

    def updated_mass(self, values: Array) -> Array:
        return jnp.where(jnp.isnan(values), -1, values)
