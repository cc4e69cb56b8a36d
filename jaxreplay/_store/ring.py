"""The one place that knows about wrap-around."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._arrays.indexing import align, divide, iota, signed, take, unsigned
from jaxreplay._xla import once


class Cursor(NamedTuple):
    """For each env, `[E]`: how many entries it has appended, and where the next one goes.

    Both are kept because `count` wraps at 2**32, which is not a multiple of the capacity. In a
    state that has the counters of only some envs, `env` says which those are.
    """

    count: Array  # type: ignore[assignment]
    position: Array
    env: Array | None = None


@dataclasses.dataclass(frozen=True)
class Ring:
    """Maps each env's numbered entries to slots, which are rows of one flat array.

    Time-major slots make envs that add together write neighbouring rows. Env-major ones make
    consecutive steps neighbours, which suits views that read runs. Behind its `capacity` newest
    entries, an env keeps `spare` older ones.
    """

    capacity: int
    num_envs: int
    env_major: bool = False
    spare: int = 0

    @property
    def length(self) -> int:
        return self.capacity + self.spare

    @property
    def slots(self) -> int:
        return self.length * self.num_envs

    def start(self) -> Cursor:
        return Cursor(jnp.zeros(self.num_envs, jnp.uint32), jnp.zeros(self.num_envs, jnp.int32))

    def _slot(self, env: Array, position: Array) -> Array:
        if self.env_major:
            return env * self.length + position
        return position * self.num_envs + env

    def slot(self, cursor: Cursor, env: Array, number: Array, of: Any = None) -> Array:
        """The slots of entries that lie within one lap of the cursor.

        `of(x)` stands for `x[env]`, where the caller has a cheaper way than that gather.
        """
        origin = unsigned(cursor.position) - cursor.count
        position = signed(number + (of(origin) if of else take(origin, env)))
        position = jnp.where(position < 0, position + self.length, position)
        position = jnp.where(position >= self.length, position - self.length, position)
        if cursor.env is not None:
            env = of(cursor.env) if of else take(cursor.env, env)
        return once(self._slot(env, position))

    def position(self, cursor: Cursor, number: Array) -> Array:
        """The position of one entry of each env."""
        return (cursor.position + signed(number - cursor.count)) % self.length

    def entry(self, cursor: Cursor, slot: Array) -> tuple[Array, Array]:
        """The env and number of the newest entry in each slot."""
        assert not self.env_major
        position, env = divide(slot, self.num_envs)
        age = take(cursor.position, env) - position
        return env, take(cursor.count, env) - unsigned(jnp.where(age > 0, age, age + self.length))

    def advance(self, cursor: Cursor, by: Array) -> Cursor:
        """Moves on by `[E]` entries; -1 removes the newest."""
        position = lax.rem(cursor.position + by + self.length, jnp.int32(self.length))
        return Cursor(cursor.count + unsigned(by), position, cursor.env)

    def append(self, cursor: Cursor, offset: Array, mask: Array, added: Array) -> Array:
        """The slots for `[T, E, ...]` entries, `offset` past the cursor, of `added` new ones.

        Entries outside `mask`, or that later ones would overwrite, get the slot -1, which writes
        skip. So no slot is written twice, and backends cannot differ on which write wins.
        """
        start, added = (align(x[None], offset) for x in (cursor.position, added))
        env = iota(offset.shape, 1) if cursor.env is None else align(cursor.env[None], offset)
        slot = self._slot(env, lax.rem(start + offset, jnp.int32(self.length)))
        return jnp.where(mask & (offset >= added - self.length), slot, -1)
