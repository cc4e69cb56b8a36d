"""`Reservoir`: a uniform sample of all items so far, by Vitter's Algorithm R."""

import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay import _arguments
from jaxreplay._arrays import random
from jaxreplay._arrays.indexing import count, iota, is_last, running_sum, signed, unsigned
from jaxreplay._config import Config, PublicName
from jaxreplay._items import storage
from jaxreplay._sample import Sample
from jaxreplay._step import PyTree
from jaxreplay._xla import once, vary_like


class ReservoirState(NamedTuple):
    data: PyTree
    dtypes: dict[str, Array]
    fills: Array
    seen: Array

    def __reduce__(self) -> tuple[Any, ...]:
        return PublicName("jaxreplay:Reservoir.State"), tuple(self)


class Reservoir(Config):
    """Keeps a fair sample of everything that was added: each subset is equally likely.

    Its methods are pure, and their work does not grow with the capacity. A state is a named tuple
    of `data`, the items as `[capacity, ...]`; `fills`, how often each slot was filled; and `seen`,
    the high and the low 32 bits of the number of items so far. Floats of under 32 bits are in
    `data` as integers, and `dtypes` remembers theirs. An id is a slot and its `fills`.

    Attributes:
        capacity: How many items it keeps.

    Examples:
        >>> reservoir, key = Reservoir(2), jax.random.key(0)
        >>> state = reservoir.add(reservoir.init(0), key, [7, 7, 7])
        >>> int(reservoir.size(state)), reservoir.sample(state, key, 3).data.tolist()
        (2, [7, 7, 7])
    """

    capacity: int

    State: ClassVar[type[ReservoirState]] = ReservoirState
    _is_pytree = False

    def __post_init__(self) -> None:
        self._validate(_arguments.integer, "capacity")

    def init(self, example: PyTree) -> ReservoirState:
        """Returns an empty state for items like `example`, which is any pytree.

        Examples:
            >>> Reservoir(8).init({"x": jnp.zeros(3)}).data["x"].shape
            (8, 3)
        """
        counts = (jnp.zeros(size, jnp.uint32) for size in (self.capacity, 2))
        return vary_like(ReservoirState(*storage.zeros(self.capacity, example), *counts), example)

    def add(
        self, state: ReservoirState, key: Array, items: PyTree, mask: Any = None
    ) -> ReservoirState:
        """Offers `[N, ...]` items, where the `[N]` mask is true. `N` may exceed the capacity.

        Examples:
            >>> reservoir = Reservoir(8)
            >>> state = reservoir.add(reservoir.init(0), jax.random.key(0), [5, 6], [False, True])
            >>> state.seen.tolist()
            [0, 1]
        """
        storage.check_state(state, self)
        items, mask = storage.checked(state, items, mask)
        return _add(state, random.key_words(key), items, mask)

    def sample(self, state: ReservoirState, key: Array, batch_size: int) -> Sample[Any]:
        """Draws `[batch_size, ...]` items uniformly, with replacement, or masked rows if none.

        Examples:
            >>> Reservoir(8).sample(Reservoir(8).init(0), jax.random.key(0), 2).mask.tolist()
            [False, False]
        """
        storage.check_state(state, self)
        size = _arguments.integer("batch_size", batch_size, 0)
        return _sample(state, random.key_words(key), size)

    def size(self, state: ReservoirState) -> Array:
        """Returns how many items are kept, as an int32 scalar.

        Examples:
            >>> int(Reservoir(8).size(Reservoir(8).init(0)))
            0
        """
        storage.check_state(state, self)
        return _size(state)

    def contents(self, state: ReservoirState) -> Sample[Any]:
        """Returns every slot, as `[capacity, ...]`. Those that are empty are masked.

        Examples:
            >>> reservoir = Reservoir(2)
            >>> reservoir.contents(reservoir.add(reservoir.init(0), jax.random.key(0), [5])).data
            Array([5, 0], dtype=int32)
        """
        storage.check_state(state, self)
        return _in_slots(state, iota((self.capacity,)))

    def clear(self, state: ReservoirState) -> ReservoirState:
        """Forgets all items, and how many there were.

        Examples:
            >>> reservoir = Reservoir(2)
            >>> state = reservoir.add(reservoir.init(0), jax.random.key(0), [5])
            >>> int(reservoir.size(reservoir.clear(state)))
            0
        """
        storage.check_state(state, self)
        return state._replace(seen=state.seen * 0)


def _size(state: ReservoirState) -> Array:
    (high, low), capacity = state.seen, len(state.fills)
    return signed(jnp.where(high > 0, capacity, jnp.minimum(low, capacity)))


def _plus(seen: Array, more: Array) -> tuple[Array, Array]:
    low = seen[1] + unsigned(more)
    return seen[0] + unsigned(low < seen[1]), low


@functools.partial(jax.jit, inline=True)
def _add(state: ReservoirState, key: Array, items: PyTree, mask: Array) -> ReservoirState:
    """The n-th item takes slot `n - 1`, or if there is none a random one of `n`, if that exists."""
    if not len(mask):
        return state
    capacity = len(state.fills)
    high, low = _plus(state.seen, running_sum(mask))
    beyond, slot = random.scale_wide(*random.bits(random.as_key(key), mask.shape, 1), high, low)
    is_filling = (high == 0) & (low <= capacity)
    is_kept = mask & (is_filling | ((beyond == 0) & (slot < capacity)))
    slot = once(jnp.where(is_kept, signed(jnp.where(is_filling, low - 1, slot)), -1))
    slot = once(jnp.where(is_last(slot), slot, -1))
    return state._replace(
        data=storage.write(state.data, slot, jax.tree.leaves(items)),
        fills=storage.count_one(state.fills, slot),
        seen=jnp.stack(_plus(state.seen, count(mask))),
    )


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _sample(state: ReservoirState, key: Array, size: int) -> Sample[Any]:
    return _in_slots(state, random.uniform_integers(random.as_key(key), _size(state), (size,)))


@functools.partial(jax.jit, inline=True)
def _in_slots(state: ReservoirState, slot: Array) -> Sample[Any]:
    size = _size(state)
    chance = 1 / jnp.maximum(size, 1).astype(jnp.float32)
    return storage.sample(state, slot, jnp.where(slot < size, chance, 0))
