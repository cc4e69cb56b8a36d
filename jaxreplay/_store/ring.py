"""The one place that knows about wrap-around."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._arrays.indexing import divide, iota, signed, take, unsigned
from jaxreplay._xla import once


class Cursor(NamedTuple):
    """For each env, `[E]`: how many entries it has appended, and where the next one goes.

    Both are kept because `count` wraps at 2**32, which is no multiple of the capacity.
    """

    count: Array  # type: ignore[assignment]
    position: Array


@dataclasses.dataclass(frozen=True)
class Ring:
    """Maps each env's numbered entries to slots, which are rows of one flat array.

    Time-major slots make envs that move in step write neighbouring rows. Env-major ones make
    consecutive steps neighbours, which suits views that read runs.
    """

    capacity: int
    num_envs: int
    env_major: bool = False

    @property
    def slots(self) -> int:
        return self.capacity * self.num_envs

    def start(self) -> Cursor:
        return Cursor(jnp.zeros(self.num_envs, jnp.uint32), jnp.zeros(self.num_envs, jnp.int32))

    def _slot(self, env: Array, position: Array) -> Array:
        if self.env_major:
            return env * self.capacity + position
        return position * self.num_envs + env

    def slot(self, cursor: Cursor, env: Array, number: Array, of: Any = None) -> Array:
        """The slots of entries that lie within one lap of the cursor.

        `of` spreads an `[E]` array over the entries, if there is a cheaper way than by `env`.
        """
        origin = unsigned(cursor.position) - cursor.count
        position = signed(number + (of(origin) if of else take(origin, env)))
        position = jnp.where(position < 0, position + self.capacity, position)
        position = jnp.where(position >= self.capacity, position - self.capacity, position)
        return once(self._slot(env, position))

    def position(self, cursor: Cursor, number: Array) -> Array:
        """The position of one entry of each env."""
        return (cursor.position + signed(number - cursor.count)) % self.capacity

    def entry(self, cursor: Cursor, slot: Array) -> tuple[Array, Array]:
        """The env and number of the newest entry in each slot."""
        assert not self.env_major
        position, env = divide(slot, self.num_envs)
        age = take(cursor.position, env) - position
        return env, take(cursor.count, env) - unsigned(jnp.where(age > 0, age, age + self.capacity))

    def advance(self, cursor: Cursor, by: Array) -> Cursor:
        """Moves on by `[E]` entries; -1 takes one back."""
        position = lax.rem(cursor.position + by + self.capacity, jnp.int32(self.capacity))
        return Cursor(cursor.count + unsigned(by), position)

    def append(self, cursor: Cursor, offset: Array, live: Array, added: Array) -> Array:
        """The slots for `[T, E]` entries, `offset` past the cursor, of `added` new ones in all.

        Entries that are not `live`, or that later ones would overwrite, get the slot -1, which
        writes skip. So no slot is written twice, and backends cannot differ on who wins.
        """
        position = lax.rem(cursor.position[None] + offset, jnp.int32(self.capacity))
        slot = self._slot(iota(offset.shape, 1), position)
        return jnp.where(live & (offset >= added[None] - self.capacity), slot, -1)
