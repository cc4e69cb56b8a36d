"""`Pool`: keeps the items with the best scores, and draws by weights that it computes each time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay import _arguments
from jaxreplay._arrays import random, sum_tree
from jaxreplay._arrays.indexing import count, iota, is_last, running_sum, take, unsigned
from jaxreplay._config import Config, PublicName
from jaxreplay._items import storage
from jaxreplay._items.duplicates import last_equal
from jaxreplay._ops import inputs
from jaxreplay._sample import Sample
from jaxreplay._schema import Leaf, cast, cast_flag
from jaxreplay._step import PyTree, StepId, valid_where
from jaxreplay._xla import after, vary_like

_FLOAT = Leaf((), jnp.dtype(jnp.float32))


class PoolState(NamedTuple):
    data: PyTree
    dtypes: dict[str, Array]
    fills: Array
    mask: Array
    score: Array
    uses: Array
    idle: Array
    age: Array
    ignored: Array

    def __reduce__(self) -> tuple[Any, ...]:
        return PublicName("jaxreplay:Pool.State"), tuple(self)


class Slots(NamedTuple):
    data: PyTree
    mask: Array
    id: StepId
    score: Array
    uses: Array
    idle: Array


class Pool(Config):
    """Keeps the items with the best scores, and draws them by any function of what it stores.

    Its methods are pure. Each may read every slot's bookkeeping, so it is meant for up to about
    100,000 items. A state is a named tuple. It has `data`, `dtypes` and `fills` as a `Reservoir`'s
    has; `mask`, `score`, `uses` and `idle` as `contents` gives them; `age`, the items added since
    each was; and `ignored`, the `[1]` count of scores that were NaN.

    Attributes:
        capacity: How many items it keeps.
        weights: A function from `contents` to `[capacity]` weights, by which items are drawn. By
            default all are equal.
        evict: Likewise. Items with the lowest values are replaced first; by default by score.
        unique: A function from one item to any pytree. Items for which it is equal are one.

    Examples:
        >>> pool = Pool(2, weights=lambda slots: slots.score > 6)
        >>> state = pool.add(pool.init(0), [10, 11, 12], scores=[5.0, 1.0, 9.0])
        >>> sorted(state.data.tolist()), pool.sample(state, jax.random.key(0), 2).data.tolist()
        ([10, 12], [12, 12])
    """

    capacity: int
    _: dataclasses.KW_ONLY
    weights: Callable[[Slots], Any] | None = None
    evict: Callable[[Slots], Any] | None = None
    unique: Callable[[PyTree], PyTree] | None = None

    State: ClassVar[type[PoolState]] = PoolState
    _is_pytree = False

    def __post_init__(self) -> None:
        self._validate(_arguments.integer, "capacity")
        self._validate(_callable, "weights", "evict", "unique")

    def init(self, example: PyTree) -> PoolState:
        """Returns an empty state for items like `example`, which is any pytree.

        Examples:
            >>> Pool(8).init({"x": jnp.zeros(3)}).data["x"].shape
            (8, 3)
        """
        dtypes = ("uint32", "bool", "float32", "int32", "int32", "int32")
        counters = [*(jnp.zeros(self.capacity, x) for x in dtypes), jnp.zeros(1, jnp.uint32)]
        state = PoolState(*storage.zeros(self.capacity, example), *counters)
        return vary_like(state, example)

    def add(self, state: PoolState, items: PyTree, scores: Any, mask: Any = None) -> PoolState:
        """Offers `[N, ...]` items with `[N]` scores, where the `[N]` mask is true.

        With `unique`, a later item first replaces the data and score of an equal one, which keeps
        its id. The best of the others fill the free slots. Of the rest, the k-th best replaces the
        k-th lowest by `evict`, if its score is higher. By default that keeps exactly the best of
        all that were offered, and on a tie the older. An item whose score is NaN is left out.

        Examples:
            >>> pool = Pool(2, unique=lambda item: item["level"])
            >>> state = pool.add(pool.init({"level": 0}), {"level": [7, 7]}, [2.0, 1.0])
            >>> state.score[state.mask].tolist()
            [1.0]
        """
        storage.check_state(state, self)
        items, mask = storage.checked(state, items, mask)
        state, scores, mask = _with_scores(state, scores, mask)
        if not len(mask):
            return state
        if self.unique:
            new, old = (jax.vmap(self._identity)(x) for x in (items, self.contents(state).data))
            mask &= last_equal(new, new, mask) == iota(mask.shape)
            slot = jnp.where(mask, last_equal(new, old, state.mask), -1)
            state = _write(state, slot, items, scores)
            mask &= slot < 0
        order = self._evaluated("evict", self.evict, state) if self.evict else state.score
        return _insert(state, order, items, scores, mask)

    def _identity(self, item: PyTree) -> PyTree:
        found = jax.tree.map(jnp.asarray, self.unique and self.unique(item))
        if not any(x.size for x in jax.tree.leaves(found)):
            raise ValueError(f"unique must return what identifies an item, got {found!r}.")
        return found

    def _evaluated(self, name: str, fn: Callable[[Slots], Any], state: PoolState) -> Array:
        return jnp.asarray(
            cast(f"The result of {name}", fn(self.contents(state)), state.mask.shape, _FLOAT)
        )

    def sample(
        self,
        state: PoolState,
        key: Array,
        batch_size: int,
        *,
        weights: Callable[[Slots], Any] | None = None,
        replace: bool = True,
    ) -> Sample[Any]:
        """Draws `[batch_size, ...]` items in proportion to their weights, as they are now.

        Args:
            state: The state to draw from.
            key: A typed or legacy PRNG key.
            batch_size: A Python int.
            weights: Replaces the pool's. A weight of 0, below 0 or NaN is never drawn.
            replace: With `False`, each row is drawn from the items that are left, and is masked if
                none is. `probability` is then an item's chance to come first.

        Examples:
            >>> pool = Pool(4)
            >>> state = pool.add(pool.init(0), [7], [1.0])
            >>> pool.sample(state, jax.random.key(0), 2, replace=False).mask.tolist()
            [True, False]
        """
        storage.check_state(state, self)
        fn = self.weights if weights is None else _callable("weights", weights)
        mass = self._evaluated("weights", fn, state) if fn else state.mask.astype(jnp.float32)
        size = _arguments.integer("batch_size", batch_size, 0)
        return _sample(
            state, random.key_words(key), mass, size, _arguments.boolean("replace", replace)
        )

    def take(
        self,
        state: PoolState,
        key: Array,
        batch_size: int,
        *,
        weights: Callable[[Slots], Any] | None = None,
        replace: bool = True,
    ) -> tuple[PoolState, Sample[Any]]:
        """Like `sample`, and also returns the state, with `uses` and `idle` updated.

        Examples:
            >>> pool = Pool(1)
            >>> state, _ = pool.take(pool.add(pool.init(0), [7], [1.0]), jax.random.key(0), 3)
            >>> state.uses.tolist()
            [3]
        """
        batch = self.sample(state, key, batch_size, weights=weights, replace=replace)
        return state._replace(**_taken(state.uses, state.idle, state.mask, batch.id.env)), batch

    def update(
        self,
        state: PoolState,
        id: StepId,
        *,
        scores: Any = None,
        items: PyTree = None,
        mask: Any = None,
    ) -> PoolState:
        """Overwrites scores, items or a sub-tree of them, which have the shape of `id` in front.

        Rows are ignored where `mask` is false, the id is stale or the score is NaN. Of duplicates
        the last wins.

        Examples:
            >>> pool = Pool(1)
            >>> state = pool.add(pool.init(0), [7], [1.0])
            >>> pool.update(state, pool.contents(state).id, scores=[2.0]).score.tolist()
            [2.0]
        """
        storage.check_state(state, self)
        if scores is None and items is None:
            raise ValueError("update has nothing to write. Give scores or items.")
        id = inputs.ids("id", id)
        mask = inputs.row_mask(mask, id)
        if scores is not None:
            state, scores, mask = _with_scores(state, scores, mask)
        leaves = storage.field_of(state).check_part("items", items, id.env.shape)
        rows = jax.tree.map(
            lambda x: x.reshape(id.env.size, *x.shape[id.env.ndim :]),
            inputs.owned((id, mask, scores, leaves)),
        )
        return _update(state, *rows)

    def remove(self, state: PoolState, where: Any) -> PoolState:
        """Frees the slots in `where`: `[capacity]` booleans, or a function of `contents` to those.

        Examples:
            >>> pool = Pool(2)
            >>> state = pool.add(pool.init(0), [7, 8], [1.0, 2.0])
            >>> int(pool.size(pool.remove(state, lambda slots: slots.data == 7)))
            1
        """
        slots = self.contents(state)
        where = cast_flag("where", where(slots) if callable(where) else where, slots.mask.shape)
        return state._replace(mask=state.mask & ~where)

    def contents(self, state: PoolState) -> Slots:
        """Returns the `slots` that `weights` and `evict` get: a named tuple of `[capacity, ...]`.

        It has `data`, `mask`, `id`, `score`, `uses` (the rows that `take` has given of an item) and
        `idle` (the items added or taken since it was). Where `mask` is false, they mean nothing.

        Examples:
            >>> pool = Pool(2)
            >>> pool.contents(pool.add(pool.init(0), [7, 8], [2.0, 1.0])).idle.tolist()
            [1, 0]
        """
        storage.check_state(state, self)
        id = valid_where(state.mask, StepId(iota(state.mask.shape), state.fills))
        data = storage.as_items(state, state.data)
        return Slots(data, state.mask, id, state.score, state.uses, state.idle)

    def size(self, state: PoolState) -> Array:
        """Returns how many items are kept, as an int32 scalar.

        Examples:
            >>> int(Pool(8).size(Pool(8).init(0)))
            0
        """
        storage.check_state(state, self)
        return count(state.mask)

    def clear(self, state: PoolState) -> PoolState:
        """Removes all items, so that their ids are stale.

        Examples:
            >>> pool = Pool(2)
            >>> int(pool.size(pool.clear(pool.add(pool.init(0), [7], [1.0]))))
            0
        """
        return self.remove(state, lambda slots: slots.mask)


def _callable(name: str, value: Any) -> Any:
    if not callable(value):
        raise TypeError(f"{name} must be a function, such as Ranked(), got {value!r}.")
    return value


def _with_scores(state: PoolState, scores: Any, mask: Any) -> tuple[PoolState, Array, Array]:
    """Validates the scores, and counts and masks those that are NaN."""
    scores = lax.stop_gradient(
        jnp.asarray(inputs.owned(cast("scores", scores, mask.shape, _FLOAT)))
    )
    is_nan = jnp.isnan(scores)
    return (
        state._replace(ignored=state.ignored + unsigned(count(mask & is_nan))),
        scores,
        mask & ~is_nan,
    )


def _plus(counts: Array, more: Array) -> Array:
    return counts + jnp.minimum(more, _arguments.INT32_MAX - counts)


def _restarted(counts: Array, slot: Array) -> Array:
    """Each of `[N]` slots in turn zeroes its own count, and adds 1 to the others. -1 is none."""
    total = count(slot >= 0)
    later = total - running_sum(slot >= 0)
    return storage.put(_plus(counts, total), jnp.where(is_last(slot), slot, -1), later)


@functools.partial(jax.jit, inline=True)
def _write(state: PoolState, slot: Array, items: PyTree, scores: Array) -> PoolState:
    return state._replace(
        data=storage.write(state.data, slot, jax.tree.leaves(items)),
        score=storage.put(state.score, slot, scores),
        idle=_restarted(state.idle, slot),
    )


def _lowest(keys: list[Array], size: int) -> Array:
    """The first `size` positions in the order of `keys`, which have no NaN. Later keys break ties.

    On a CPU, a `top_k` for each key takes a tenth of the time of one sort by all of them.
    """
    below, tied = jnp.zeros(keys[0].shape, bool), jnp.ones(keys[0].shape, bool)
    for key in keys:
        value = jnp.where(below, -jnp.inf, jnp.where(tied, key, jnp.inf))
        bound = -lax.top_k(-value, size)[0].min()
        below, tied = below | (tied & (key < bound)), tied & (key == bound)
    found = lax.top_k(jnp.where(below, 2, tied.astype(jnp.float32)), size)[1]
    return lax.sort((*(key[found] for key in keys), found), num_keys=len(keys))[-1]


@functools.partial(jax.jit, inline=True)
def _insert(state: PoolState, order: Array, items: PyTree, scores: Array, mask: Array) -> PoolState:
    pairs = min(len(mask), len(order))
    # Free slots come first and NaN last. Of equal values the newest comes first.
    is_nan = jnp.isnan(order)
    keys = [jnp.where(is_nan, 2, 1), jnp.where(is_nan, 0, order), *jnp.divmod(state.age, 2**16)]
    target = _lowest([jnp.where(state.mask, x, 0).astype(jnp.float32) for x in keys], pairs)
    best = lax.sort((jnp.where(mask, -scores, jnp.nan), iota(mask.shape)), num_keys=1)[-1][:pairs]
    wins = mask[best] & (~state.mask[target] | (scores[best] > state.score[target]))
    slot = storage.put(jnp.full(mask.shape, -1, jnp.int32), best, jnp.where(wins, target, -1))
    return _write(state, slot, items, scores)._replace(
        fills=storage.count_one(state.fills, slot),
        mask=storage.put(state.mask, slot, True),
        uses=storage.put(state.uses, slot, 0),
        age=_restarted(state.age, slot),
    )


@functools.partial(jax.jit, inline=True)
def _update(state: PoolState, id: StepId, mask: Array, scores: Any, leaves: list[Any]) -> PoolState:
    mask &= (unsigned(id.env) < len(state.mask)) & take(state.mask, id.env)
    slot = jnp.where(mask & (take(state.fills, id.env) == id.step), id.env, -1)
    slot = jnp.where(is_last(slot), slot, -1)
    score = state.score if scores is None else storage.put(state.score, slot, scores)
    return state._replace(data=storage.write(state.data, slot, leaves), score=score)


@functools.partial(jax.jit, static_argnums=(3, 4), inline=True)
def _sample(state: PoolState, key: Array, mass: Array, size: int, replace: bool) -> Sample[Any]:
    mass = jnp.where(state.mask, sum_tree.clipped(lax.stop_gradient(mass)), 0)
    tree, key = sum_tree.of(mass), random.as_key(key)
    if replace and size:
        slot = sum_tree.draw(tree, key, size)
    else:  # The order in which exponential clocks with these rates ring.
        coarse, fine = random.fractions(key, mass.shape)
        time = -jnp.log1p(-jnp.minimum(coarse + (fine + 2.0**-25) * 2.0**-24, 1 - 2.0**-24))
        slot = lax.top_k(jnp.log(mass) - jnp.log(time), min(size, len(mass)))[1]
        slot = jnp.pad(slot, (0, size - len(slot)), constant_values=-1)
    drawn = jnp.where(slot >= 0, take(mass, slot), 0)
    chance = jnp.maximum(
        drawn / jnp.maximum(sum_tree.total(tree), sum_tree.SMALLEST_MASS), 2.0**-126
    )
    return storage.sample(state, slot, jnp.where(drawn > 0, chance, 0))


@functools.partial(jax.jit, inline=True)
def _taken(uses: Array, idle: Array, mask: Array, slot: Array) -> dict[str, Array]:
    rows = jnp.zeros_like(uses).at[slot].add(1, mode="drop", wrap_negative_indices=False)
    # An add may follow, and must come after the reads that gave these slots.
    return {"uses": _plus(uses, rows), "idle": _restarted(idle, slot), "mask": after(mask, slot)}
