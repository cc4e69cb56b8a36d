"""Draws newer anchors more often."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array

from jaxreplay.custom import Anchors, Sampler, geometric_integers, locate, uniform_integers


class Recent(Sampler):
    """Draws anchors with `age < last` in proportion to `2 ** (-age / half_life)`, over all envs.

    An env's newest anchor has age 0, and the one before it 1. Give at least one of the two
    arguments; both may be traced. Samples have a `weight` of 1, so the bias stays. Older anchors
    are still anchors: `read` gives them with probability 0, and `epoch` includes them.

    Attributes:
        half_life: The age at which an anchor is half as likely as the newest.
        last: How many anchors of each env can be drawn.

    Examples:
        >>> from jaxreplay import Buffer
        >>> buffer = Buffer(3, sampler=Recent(half_life=1, last=2))
        >>> state = buffer.extend(buffer.init(0), [10, 11, 12])
        >>> [round(p, 2) for p in buffer.contents(state).probability.tolist()]
        [0.0, 0.33, 0.67]
    """

    half_life: float | Array | None = None
    _: dataclasses.KW_ONLY
    last: int | Array | None = None

    traced = ("half_life", "last")

    def __post_init__(self) -> None:
        if self.half_life is None and self.last is None:
            raise ValueError("Recent needs half_life, last or both, as in Recent(half_life=1000).")
        self.check_numbers("half_life")
        self.check_integers("last")
        if isinstance(self.half_life, float) and not self.half_life:
            raise ValueError("half_life must be above 0. For the newest anchors alone, use last=1.")

    @property
    def _rate(self) -> Array:
        half_life = jnp.asarray(self.half_life, jnp.float32)
        return -math.log(2) / jnp.maximum(half_life, 2.0**-10)

    def _count(self, anchors: Anchors) -> Array:
        if self.last is None:
            return anchors.count
        return jnp.clip(jnp.asarray(self.last, jnp.int32), 0, anchors.count)

    def _per_env(self, anchors: Anchors) -> Array:
        """The mass of each env: a geometric series."""
        count = self._count(anchors).astype(jnp.float32)
        if self.half_life is None:
            return count
        rate = self._rate
        return jnp.where(rate < 0, jnp.expm1(count * rate) / jnp.expm1(rate), count)

    def mass(self, state: None, anchors: Anchors, env: Array, age: Array) -> Array:
        mass = (age < self._count(anchors).take(env, mode="clip")).astype(jnp.float32)
        if self.half_life is None:
            return mass
        return mass * jnp.exp(age.astype(jnp.float32) * self._rate)

    def total(self, state: None, anchors: Anchors) -> Array:
        return self._per_env(anchors).sum()

    def draw(self, state: None, anchors: Anchors, key: Array, size: int) -> tuple[Array, Array]:
        count = shares = self._count(anchors)
        if self.half_life is not None:  # As integers, which add up exactly on every backend.
            mass = self._per_env(anchors)
            shares = jnp.ceil(mass / jnp.maximum(mass.sum(), 1) * 2**30).astype(jnp.int32)
        env, age = locate(shares, uniform_integers(key, shares.sum(dtype=jnp.int32), (size,)))
        if self.half_life is not None:
            age = geometric_integers(key, self._rate, count.take(env, mode="clip"), stream=1)
        return env, age
