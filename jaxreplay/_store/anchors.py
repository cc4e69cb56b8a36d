"""The anchors of one rule: how many there are, and which step has which rank."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreplay._arrays.indexing import count, iota, signed, take, unsigned
from jaxreplay._step import StepId, moved
from jaxreplay._store.ring import Cursor
from jaxreplay._store.rule import Rule
from jaxreplay._store.store import TERMINATED, TRUNCATED, Span, Store, StoreState


class Anchors(NamedTuple):
    """Every method takes constant time for each id, however sparse the anchors are."""

    store: Store
    state: StoreState
    rule: Rule
    bulk: bool = False

    @property
    def _name(self) -> str:
        return self.store.name(self.rule)

    @property
    def cursor(self) -> Cursor:
        """The cursor that counts ranks."""
        return self.state.indexes[self._name] if self.rule.has_holes else self.state.cursor

    @property
    def span(self) -> Span:
        return self.state.spans.get(self._name) or self.measure()

    def measure(self) -> Span:
        """Finds the span afresh, from the ages between which markers count."""
        state, rule = self.state, self.rule
        oldest = jnp.maximum(state.size - self._without_history() - rule.lag, 0)
        first, stop = self._rank_at(oldest), self.cursor.count
        if rule.finished_only:
            stop = self._rank_at(state.progress.open_steps(oldest))
        elif rule.needs_successor:
            stop = self._rank_at(jnp.minimum(state.progress.open_steps(oldest), 1))
        return Span(first, signed(stop - first))

    def _without_history(self) -> Array | int:
        """How many of the oldest steps have lost some of their earlier frames."""
        if not self.store.history:
            return 0
        later = iota((self.store.history, self.store.ring.num_envs))
        age = self.state.size[None] - later
        row = self.store.read(self.state, self.store.at_age(self.state, age), ["timestep"])
        return count((age > 0) & (row["timestep"] > later), 0)

    def _rank_at(self, age: Array) -> Array:
        id = self.store.at_age(self.state, age)
        if not self.rule.has_holes:
            return id.step
        rank = self.store.read(self.state, id, [self._name])[self._name]
        return jnp.where(age > 0, rank, self.cursor.count)

    def oldest_position(self) -> Array:
        """Where in each env's ring of ranks the oldest step held has its place."""
        return self.store.ranks.position(self.cursor, self._rank_at(self.state.size))

    def select(self, env: Array, rank: Array) -> StepId:
        """The anchor of each rank."""
        if self.rule.has_holes:
            slot = self.store.ranks.slot(self.cursor, env, rank)
            rank = self.store.index_table.read(self.state.arrays[self._name], slot, ["marker"])[
                "marker"
            ]
        return StepId(env, rank - self.rule.lag)

    def rank(self, id: StepId) -> tuple[Array, Array]:
        """The rank of each id, and whether it is an anchor at all."""
        marker = moved(id, self.rule.lag)
        rank, valid = marker.step, self.store.holds(self.state, marker)
        if self.rule.has_holes:
            row = self.store.read(
                self.state, marker, [self._name, "timestep", "end"], bulk=self.bulk
            )
            ends = row["end"] == TERMINATED, row["end"] == TRUNCATED
            rank, valid = row[self._name], valid & self.rule.marks(rank, row["timestep"], *ends)
        first, total = (take(x, id.env) for x in self.span)
        return rank, valid & (rank - first < unsigned(total))


def refresh(store: Store, state: StoreState) -> StoreState:
    """Brings the kept spans up to date. Every change of the store ends with this."""
    kept = [rule for rule in store.rules if store.name(rule) in state.spans]
    return state._replace(spans={store.name(r): Anchors(store, state, r).measure() for r in kept})
