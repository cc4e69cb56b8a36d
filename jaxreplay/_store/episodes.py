"""Each env's open episode, and the statistics of its last finished one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._arrays.indexing import (
    align,
    count,
    iota,
    running_max,
    signed,
    unsigned,
    zero_unless,
)
from jaxreplay._arrays.moments import Total
from jaxreplay._arrays.returns import float_dtype
from jaxreplay._store.casting import Leaf

# Instead of overflowing, a timestep drops back by this much. It stays above any capacity, so it
# never looks like a start, and it keeps its remainder by 1 to 16 and most other round strides.
FOLD = 2**8 * 3**3 * 5**3 * 7 * 11 * 13


def _plus(timestep: Array, steps: Array) -> Array:
    total = unsigned(timestep) + unsigned(steps)
    return signed(jnp.where(total >= np.uint32(2**31), total - FOLD, total))


def _choose(mask: Array, new: "Finished", old: "Finished") -> "Finished":
    return jax.tree.map(lambda a, b: jnp.where(align(mask, a), a, b), new, old)


class Finished(NamedTuple):
    """The last finished episode; `length` is 0 if there is none."""

    episode_return: Array
    length: Array
    start: Array


class Progress(NamedTuple):
    """All `[E, ...]`. `timestep` is that of the open episode's newest step, or -1 if none is open.

    `start` numbers the open episode's first step, or the next step if none is open.
    """

    timestep: Array
    start: Array
    running_return: Total
    running_length: Array
    count: Array  # type: ignore[assignment]
    last: Finished

    @staticmethod
    def zeros(num_envs: int, reward: Leaf | None) -> "Progress":
        shape, dtype = (num_envs, *(reward.shape if reward else ())), float_dtype(reward)
        length, number = jnp.zeros(num_envs, jnp.int32), jnp.zeros(num_envs, jnp.uint32)
        last = Finished(jnp.zeros(shape, dtype), length, number)
        return Progress(length - 1, number, Total.zeros(shape, dtype), length, number, last)

    @property
    def is_open(self) -> Array:
        return self.timestep >= 0

    def open_steps(self, size: Array) -> Array:
        """How many of the `size` newest steps belong to the open episode."""
        return jnp.minimum(self.timestep, size - 1) + 1

    def without_stats(self) -> "Progress":
        zeros = jax.tree.map(jnp.zeros_like, self)
        return zeros._replace(timestep=self.timestep, start=self.start)

    def timesteps(self, ends: Array) -> Array:
        """The timesteps of `[T, E]` new steps, given which of them end an episode."""
        t = iota(ends.shape)
        after_end = jnp.pad(ends[:-1], ((1, 0), (0, 0)))
        begin = running_max(jnp.where(after_end, t, -1))
        return jnp.where(begin < 0, _plus(self.timestep[None], t + 1), t - begin)

    def cut(self, mask: Array, number: Array) -> "Progress":
        """Finishes the open episodes in `mask`. `number` is that of each env's next step."""
        finished = Finished(self.running_return.value, self.running_length, self.start)
        total, length = zero_unless(~mask, (self.running_return, self.running_length))
        return Progress(
            jnp.where(mask, -1, self.timestep),
            jnp.where(mask, number, self.start),
            total,
            length,
            self.count + unsigned(mask),
            _choose(mask, finished, self.last),
        )

    def advance(self, reward: Array | None, ends: Array, added: Array, number: Array) -> "Progress":
        """Takes in the first `added` of `[T, E]` steps, of which the first has `number`."""
        t = iota(ends.shape)
        # The steps fall in three parts: older episodes, the last one to finish, and the open one.
        opens = jnp.where(ends, t + 1, 0).max(0)
        begins = jnp.where(ends & (t + 1 < opens[None]), t + 1, 0).max(0)

        def part(start: Array, stop: Array) -> tuple[Total, Array, Array]:
            total, length = zero_unless(start == 0, (self.running_return, self.running_length))
            if reward is not None:
                inside = (t >= start[None]) & (t < stop[None])
                total = total.plus(zero_unless(inside, reward.astype(total.value.dtype)).sum(0))
            first = jnp.where(start == 0, self.start, number + unsigned(start))
            return total, _plus(length, stop - start), first

        total, length, first = part(begins, opens)
        last = _choose(opens > 0, Finished(total.value, length, first), self.last)
        total, length, first = part(opens, added)
        timestep = jnp.where(opens > 0, added - opens - 1, _plus(self.timestep, added))
        timestep = jnp.where(added > 0, timestep, self.timestep)
        return Progress(timestep, first, total, length, self.count + unsigned(count(ends, 0)), last)
