"""Each env's open episode, and the statistics of its last finished one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._arrays.indexing import (
    count,
    iota,
    running_max,
    select,
    signed,
    unsigned,
    zero_unless,
)
from jaxreplay._arrays.moments import Total
from jaxreplay._arrays.returns import float_dtype
from jaxreplay._schema import Leaf

# Instead of overflowing, a timestep drops back by this much. It stays above any capacity, so it
# never looks like a start, and it keeps its remainder by 1 to 16 and most other round strides.
FOLD = 2**8 * 3**3 * 5**3 * 7 * 11 * 13


def _plus(timestep: Array, steps: Array) -> Array:
    total = unsigned(timestep) + unsigned(steps)
    return signed(jnp.where(total >= np.uint32(2**31), total - FOLD, total))


class Progress(NamedTuple):
    """All `[E, ...]`. Saves have them under these names."""

    open_timestep: Array
    """The timestep of the open episode's newest step, or -1 if none is open."""
    open_start: Array
    """The number of the open episode's first step, or of the next step if none is open."""
    running_return: Total
    running_length: Array
    episodes: Array
    last_return: Array
    last_length: Array
    """Of the last finished episode; 0 if there is none."""
    last_start: Array

    @staticmethod
    def zeros(num_envs: int, reward: Leaf | None) -> "Progress":
        total = Total.zeros((num_envs, *(reward.shape if reward else ())), float_dtype(reward))
        length = jnp.zeros(num_envs, jnp.int32)
        number = jnp.zeros(num_envs, jnp.uint32)
        return Progress(length - 1, number, total, length, number, total.value, length, number)

    @property
    def is_open(self) -> Array:
        return self.open_timestep >= 0

    def open_steps(self, size: Array) -> Array:
        """How many of the `size` newest steps belong to the open episode."""
        return jnp.minimum(self.open_timestep, size - 1) + 1

    def without_stats(self) -> "Progress":
        return Progress(*self[:2], *jax.tree.map(jnp.zeros_like, self[2:]))

    def timesteps(self, ends: Array) -> Array:
        """The timesteps of `[T, E]` new steps, given which of them end an episode."""
        t = iota(ends.shape)
        after_end = jnp.pad(ends[:-1], ((1, 0), (0, 0)))
        begin = running_max(jnp.where(after_end, t, -1))
        return jnp.where(begin < 0, _plus(self.open_timestep[None], t + 1), t - begin)

    def _last(self, mask: Array, total: Total, length: Array, start: Array) -> tuple[Array, ...]:
        """The three `last_` fields, once this episode has finished in the envs of `mask`."""
        return select(mask, (total.value, length, start), self[-3:])

    def finish(self, mask: Array, number: Array) -> "Progress":
        """Finishes the open episodes in `mask`. `number` is that of each env's next step."""
        last = self._last(mask, self.running_return, self.running_length, self.open_start)
        timestep, start = select(mask, (-1, number), (self.open_timestep, self.open_start))
        total, length = zero_unless(~mask, (self.running_return, self.running_length))
        return Progress(timestep, start, total, length, self.episodes + unsigned(mask), *last)

    def advance(self, reward: Array | None, ends: Array, added: Array, number: Array) -> "Progress":
        """Accounts for the first `added` of `[T, E]` steps, of which the first has `number`."""
        t = iota(ends.shape)
        # The steps fall in three parts: older episodes, the last one to finish, and the open one.
        opens = jnp.where(ends, t + 1, 0).max(0)
        begins = jnp.where(ends & (t + 1 < opens[None]), t + 1, 0).max(0)

        def part(start: Array, stop: Array) -> tuple[Total, Array, Array]:
            total, length = zero_unless(start == 0, (self.running_return, self.running_length))
            if reward is not None:
                inside = (t >= start[None]) & (t < stop[None])
                total = total.plus(zero_unless(inside, reward.astype(total.value.dtype)).sum(0))
            first = jnp.where(start == 0, self.open_start, number + unsigned(start))
            return total, _plus(length, stop - start), first

        last = self._last(opens > 0, *part(begins, opens))
        total, length, start = part(opens, added)
        timestep = jnp.where(opens > 0, added - opens - 1, _plus(self.open_timestep, added))
        timestep = jnp.where(added > 0, timestep, self.open_timestep)
        episodes = self.episodes + unsigned(count(ends, 0))
        return Progress(timestep, start, total, length, episodes, *last)
