"""The anchors of one rule: how many there are, which step has which rank, and what changed."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxreplay._arrays import random
from jaxreplay._arrays.indexing import count, iota, signed, split, take, unsigned
from jaxreplay._step import StepId, moved
from jaxreplay._store.ring import Cursor
from jaxreplay._store.rule import Rule, has_holes, marks
from jaxreplay._store.store import Span, Store, flags_of
from jaxreplay._xla import once

EnvAndAge = tuple[Array, Array]


class Anchors:
    """The anchors of a view that are held now. The buffer makes it, and gives it to a sampler.

    An anchor is named by its `env` and its `age`: an env's newest anchor has age 0, and its oldest
    `count[env] - 1`. Each method takes constant time per anchor, however sparse the anchors are.
    """

    def __init__(self, store: Store, rule: Rule | None = None) -> None:
        self._store, self._layout, self._rule = store, store.layout, rule or store.layout.rules[0]
        self._name = store.layout.name(self._rule)
        self._span = store.spans.get(self._name) or self._measure()

    @property
    def count(self) -> Array:
        """`[E]` int32. How many anchors each env has."""
        return self._span.count

    @property
    def growing(self) -> Array:
        """`[E]` int32. How many of the newest have a row that later steps may add to."""
        rule, lookahead = self._rule, self._layout.lookahead
        if lookahead <= rule.after:
            return jnp.zeros_like(self.count)
        steps = self._store.open_steps if rule.within_episode else self._store.size
        first = self._rank_at(jnp.maximum(jnp.minimum(steps, lookahead) - rule.after, 0))
        return jnp.clip(signed(self._newest + 1 - first), 0, self.count)

    def id(self, env: Array, age: Array) -> StepId:
        """The ids of anchors, for int32 arrays of one shape."""
        return moved(self._marker(env, once(self._rank(env, age))), -self._rule.after)

    def age(self, id: StepId) -> Array:
        """The age of each id, or -1 if it is no anchor."""
        marker = moved(id, self._rule.after)
        rank, valid = marker.step, self._store.holds(marker)
        if has_holes(self._rule):
            found = self._store.read(marker, [self._name, "timestep", "end"])
            valid &= marks(self._rule, rank, found["timestep"], *flags_of(found["end"]))
            rank = found[self._name]
        age = signed(take(self._newest, id.env) - rank)
        return jnp.where(valid & self._has(id.env, age), age, -1)

    def draw(self, key: Array, shape: tuple[int, ...]) -> EnvAndAge:
        """The `env` and `age` of independent uniform draws, however unequally envs are filled."""
        return split(self.count, random.below(key, self.count.sum(dtype=jnp.int32), shape))

    def _has(self, env: Array, age: Array) -> Array:
        known = unsigned(env) < self._layout.ring.num_envs
        return known & (unsigned(age) < unsigned(take(self.count, env)))

    @property
    def _cursor(self) -> Cursor:
        """The cursor that counts ranks."""
        return self._store.indexes.get(self._name, self._store.cursor)

    @property
    def _newest(self) -> Array:
        return self._span.first + unsigned(self._span.count) - 1

    def _rank(self, env: Array, age: Array) -> Array:
        return take(self._newest, env) - unsigned(age)

    def _marker(self, env: Array, rank: Array) -> StepId:
        listed = has_holes(self._rule)
        return self._store.marker(self._name, env, rank) if listed else StepId(env, rank)

    def _slot(self, env: Array, age: Array) -> Array:
        """Where an anchor has its place in a ring by rank, for as long as it is held."""
        return self._layout.ranks.slot(self._cursor, env, self._rank(env, age))

    def _in_slot(self, slot: Array) -> EnvAndAge:
        env, rank = self._layout.ranks.entry(self._cursor, slot)
        return env, signed(take(self._newest, env) - rank)

    def _rank_at(self, ago: Array) -> Array:
        """The rank of each env's first marker among its `ago` newest steps."""
        id = self._store.ago(ago)
        if not has_holes(self._rule):
            return id.step
        rank = self._store.read(id, [self._name])[self._name]
        return jnp.where(ago > 0, rank, self._cursor.count)

    def _measure(self) -> Span:
        """Finds the span afresh, from the steps between which markers count."""
        store, rule = self._store, self._rule
        oldest = jnp.maximum(store.size - self._without_history() - rule.before - rule.after, 0)
        first, stop = self._rank_at(oldest), self._cursor.count
        if rule.finished_only:
            stop = self._rank_at(store.progress.open_steps(oldest))
        elif rule.needs_next_obs:
            stop = self._rank_at(jnp.minimum(store.progress.open_steps(oldest), 1))
        return Span(first, signed(stop - first))

    def _without_history(self) -> Array | int:
        """How many of the oldest steps have lost some of their earlier frames."""
        if not self._layout.history:
            return 0
        later = iota((self._layout.history, self._layout.ring.num_envs))
        ago = self._store.size[None] - later
        timestep = self._store.read(self._store.ago(ago), ["timestep"])["timestep"]
        return count((ago > 0) & (timestep > later), 0)


def refresh(store: Store) -> Store:
    """Brings the kept spans up to date. Every change of the store ends with this."""
    bare, layout = store.replace(spans={}), store.layout
    kept = [rule for rule in layout.rules if layout.name(rule) in store.spans]
    return store.replace(spans={layout.name(rule): Anchors(bare, rule)._span for rule in kept})


def oldest_position(store: Store) -> Array:
    """Where in each env's ring of the default view's ranks the oldest step has its place."""
    anchors = Anchors(store)
    return store.layout.ranks.position(anchors._cursor, anchors._rank_at(store.size))


@dataclasses.dataclass(frozen=True)
class Change:
    """What one write did to the anchors of the default view. Each field is `[E]` int32.

    Attributes:
        withdrawn: First a cut took this many of the newest back, 0 or 1.
        evicted: Then this many of the oldest were overwritten.
        entered: And this many are new. They have the ages from 0 up.
    """

    withdrawn: Array
    evicted: Array
    entered: Array
    _moved: Array | int = 0  # How many ranks the oldest anchor has moved on.
    _steps: int = 0  # No env added more.


def change(old: Span, cut: Store, new: Anchors, steps: int) -> Change:
    """The report of a write that began with the span `old`, and left `cut` before it appended."""
    ranks = cut.indexes.get(new._name, cut.cursor).count
    withdrawn = jnp.clip(signed(old.first - ranks) + old.count, 0, old.count)
    moved = signed(new._span.first - old.first)
    evicted = jnp.clip(moved, 0, old.count - withdrawn)
    return Change(withdrawn, evicted, new.count - (old.count - withdrawn - evicted), moved, steps)
