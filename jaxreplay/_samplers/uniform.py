"""Every anchor with the same chance."""

from jaxreplay._parts import Sampler


class Uniform(Sampler):
    """Draws every anchor with the same chance, however unequally the envs are filled. The default.

    Examples:
        >>> import jax
        >>> from jaxreplay import Buffer, Priority
        >>> buffer = Buffer(8, priority=Priority())
        >>> state = buffer.extend(buffer.init(0), [10, 11])
        >>> buffer.sample(state, jax.random.key(0), 2, sampler=Uniform()).probability.tolist()
        [0.5, 0.5]
    """
