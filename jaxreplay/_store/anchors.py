"""The anchors of one rule: how many there are, which step has which rank, and what changed."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxreplay._arrays.indexing import locate, signed, take, unsigned
from jaxreplay._arrays.random import distinct_integers, uniform_integers
from jaxreplay._step import StepId, moved
from jaxreplay._store.rule import Rule, ends_window, has_gaps
from jaxreplay._store.store import Span, Store, flags_of
from jaxreplay._xla import once

EnvAndAge = tuple[Array, Array]


@dataclasses.dataclass(frozen=True)
class Change:
    """What one write or `trim` did to the anchors of the default view. Each field is `[E]` int32.

    Attributes:
        withdrawn: First, ending an episode invalidated this many of the newest, 0 or 1.
        evicted: Then this many of the oldest were overwritten or trimmed.
        entered: And this many are new. They have the ages from 0 up.
    """

    withdrawn: Array
    evicted: Array
    entered: Array


class AnchorIndex:
    """Finds the anchors of a resolved rule, by default that of the default view."""

    def __init__(self, store: Store, rule: Rule | None = None) -> None:
        self.store = store
        self.layout = store.layout
        self.rule = rule or store.layout.rules[0]
        self.name = store.layout.name(self.rule)
        self.cursor = store.indexes.get(self.name, store.cursor)  # This cursor counts ranks.
        self.span = store.spans.get(self.name) or self._measure()
        self.count = self.span.count

    @property
    def growing(self) -> Array:
        """`[E]`. How many of the newest anchors have a row that later steps may add to."""
        rule = self.rule
        lookahead = self.layout.lookahead
        if lookahead <= rule.after:
            return jnp.zeros_like(self.count)
        steps = self.store.open_steps if rule.within_episode else self.store.size
        first = self._rank_at(jnp.maximum(jnp.minimum(steps, lookahead) - rule.after, 0))
        return jnp.clip(signed(self._newest + 1 - first), 0, self.count)

    def id(self, env: Array, age: Array) -> StepId:
        return self.id_of_rank(env, once(self.rank(env, age)))

    def id_of_rank(self, env: Array, rank: Array) -> StepId:
        end = self.store.window_end(self.name, env, rank) if has_gaps(self.rule) else rank
        return moved(StepId(env, end), -self.rule.after)

    def age(self, id: StepId) -> Array:
        """The age of each id, or -1 if it is not an anchor."""
        end = moved(id, self.rule.after)
        rank = end.step
        valid = self.store.holds(end)
        if has_gaps(self.rule):
            row = self.store.read(end, [self.name, "timestep", "end"])
            valid &= ends_window(self.rule, end.step, row["timestep"], *flags_of(row["end"]))
            rank = row[self.name]
        age = signed(take(self._newest, id.env) - rank)
        return jnp.where(valid & self.contains(id.env, age), age, -1)

    def draw(self, key: Array, shape: tuple[int, ...]) -> EnvAndAge:
        return locate(self.count, uniform_integers(key, self.count.sum(dtype=jnp.int32), shape))

    def draw_distinct(self, key: Array, size: int) -> EnvAndAge:
        index = distinct_integers(key, self.count.sum(dtype=jnp.int32), size)
        env, age = locate(self.count, jnp.maximum(index, 0))
        return env, jnp.where(index < 0, -1, age)

    def contains(self, env: Array, age: Array) -> Array:
        is_env = unsigned(env) < len(self.count)
        return is_env & (unsigned(age) < unsigned(take(self.count, env)))

    def rank(self, env: Array, age: Array) -> Array:
        return take(self._newest, env) - unsigned(age)

    def slot(self, env: Array, age: Array) -> Array:
        """An anchor's place in a ring by rank, which it keeps for as long as it is stored."""
        return self.layout.ranks.slot(self.cursor, env, self.rank(env, age))

    def in_slot(self, slot: Array) -> EnvAndAge:
        env, rank = self.layout.ranks.entry(self.cursor, slot)
        return env, signed(take(self._newest, env) - rank)

    @property
    def oldest_position(self) -> Array:
        """`[E]`. The position in the ring by rank that belongs to the oldest step."""
        return self.layout.ranks.position(self.cursor, self._rank_at(self.store.size))

    def change_since(self, old: Span, ended: Store) -> Change:
        """`old` is the span before a write, and `ended` the store before that write appended."""
        next_rank = ended.indexes.get(self.name, ended.cursor).count
        withdrawn = jnp.clip(signed(old.first - next_rank) + old.count, 0, old.count)
        evicted = jnp.clip(signed(self.span.first - old.first), 0, old.count - withdrawn)
        return Change(withdrawn, evicted, self.count - (old.count - withdrawn - evicted))

    @property
    def _newest(self) -> Array:
        return self.span.first + unsigned(self.count) - 1

    def _rank_at(self, ago: Array) -> Array:
        """The rank of each env's first window end among its `ago` newest steps."""
        id = self.store.ago(ago)
        if not has_gaps(self.rule):
            return id.step
        return jnp.where(ago > 0, self.store.read(id, [self.name])[self.name], self.cursor.count)

    def _measure(self) -> Span:
        """Computes the span from the oldest and the newest step that can end a window."""
        store = self.store
        rule = self.rule
        oldest = jnp.maximum(store.drawable_steps - rule.before - rule.after, 0)
        first = self._rank_at(oldest)
        stop = self.cursor.count
        if rule.finished_only:
            stop = self._rank_at(store.progress.open_steps(oldest))
        elif rule.needs_next_obs:
            stop = self._rank_at(jnp.minimum(store.progress.open_steps(oldest), 1))
        return Span(first, signed(stop - first))


def update_spans(store: Store) -> Store:
    """Recomputes the cached spans. Every change of the store ends with this."""
    uncached = store.replace(spans={})
    rules = {store.layout.name(rule): rule for rule in store.layout.rules}
    return store.replace(spans={n: AnchorIndex(uncached, rules[n]).span for n in store.spans})
