"""Draws every anchor with the same chance."""

import numpy as np

from jaxreplay.custom import Sampler


class Uniform(Sampler):
    """Draws every anchor with the same chance, however unequally the envs are filled. The default.

    Attributes:
        replace: If false, no anchor is in a batch twice, and every ordered draw is equally likely.
            Rows beyond the number of anchors are masked. When sharded, that holds on each device.

    Examples:
        >>> import jax
        >>> from jaxreplay import Buffer, Priority
        >>> buffer = Buffer(8, sampler=Priority())
        >>> state = buffer.extend(buffer.init(0), [10, 11])
        >>> buffer.sample(state, jax.random.key(0), 2, sampler=Uniform()).probability.tolist()
        [0.5, 0.5]
    """

    replace: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.replace, bool | np.bool_):
            raise TypeError(f"replace must be True or False, got {self.replace!r}.")

    @property
    def with_replacement(self) -> bool:
        return bool(self.replace)
