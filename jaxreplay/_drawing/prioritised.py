"""Anchors in proportion to their priorities.

The leaves of a sum tree form a ring by rank. A leaf is positive exactly while its rank is in the
span: `follow` keeps it so, and updates reach only ranks that the store calls anchors.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreplay import _arguments
from jaxreplay._arrays import sum_tree
from jaxreplay._arrays.control import for_each_item
from jaxreplay._arrays.indexing import count, iota, signed, take, unsigned
from jaxreplay._arrays.random import Random
from jaxreplay._config import Config
from jaxreplay._step import StepId
from jaxreplay._store.anchors import Anchors
from jaxreplay._store.store import Span
from jaxreplay._xla import after

# Within these bounds 2**31 priorities have a finite sum, and anchors that are all 0 stay drawable.
SMALLEST, LARGEST = 2.0**-96, 2.0**96


@dataclasses.dataclass(frozen=True, repr=False)
class Priority(Config):
    """Draws the default view's anchors in proportion to `(|value| + eps) ** alpha`.

    A new anchor gets the largest priority so far, at first 1. Other views stay uniform.

    Attributes:
        alpha: How much priorities count; 0 is uniform.
        beta: `Sample.weight` is `probability ** -beta` over the batch's largest.
        eps: Keeps anchors with a value of 0 in play.

    Examples:
        >>> from jaxreplay import Buffer
        >>> buffer = Buffer(2, priority=Priority(alpha=1.0, eps=0.0))
        >>> state = buffer.extend(buffer.init(0), [10, 11])
        >>> ids = buffer.contents(state).id
        >>> state = buffer.update_priorities(state, ids, [1.0, 3.0])
        >>> buffer.read(state, ids).probability.tolist()
        [0.25, 0.75]
    """

    alpha: float = 0.6
    beta: float = 0.4
    eps: float = 1e-6

    def __post_init__(self) -> None:
        self._set(
            alpha=_arguments.traceable_number("alpha", self.alpha),
            beta=_arguments.traceable_number("beta", self.beta),
            eps=_arguments.traceable_number("eps", self.eps),
        )


class Priorities(NamedTuple):
    tree: sum_tree.Tree
    largest: Array  # [1]
    ignored: Array  # [1], the updates that were not finite.

    @staticmethod
    def zeros(slots: int) -> "Priorities":
        return Priorities(sum_tree.zeros(slots), jnp.ones(1, jnp.float32), jnp.zeros(1, jnp.uint32))

    @property
    def total(self) -> Array:
        return sum_tree.total(self.tree)

    def draw(self, anchors: Anchors, random: Random, size: int) -> tuple[StepId, Array, Array]:
        """Draws anchors, and returns them with their priorities and the sum of all."""
        leaf, priority, total = sum_tree.draw(self.tree, random, size)
        leaf = after(leaf, priority, axes=1)  # So an update of these anchors follows that read too.
        return anchors.select(*anchors.store.ranks.entry(anchors.cursor, leaf)), priority, total

    def of(self, anchors: Anchors, env: Array, rank: Array) -> Array:
        leaf = anchors.store.ranks.slot(anchors.cursor, env, rank)
        return sum_tree.values(self.tree, leaf, "bulk" if anchors.bulk else "scattered")

    def assign(self, anchors: Anchors, id: StepId, priority: Array, live: Array) -> "Priorities":
        """Sets the priorities of those `[N]` ids that are `live` and anchors."""
        rank, valid = anchors.rank(id)
        live &= valid
        leaf = anchors.store.ranks.slot(anchors.cursor, id.env, rank)
        tree = sum_tree.assign(
            self.tree, after(leaf, priority, axes=1), priority, live, largest=True
        )
        largest = jnp.maximum(self.largest, jnp.where(live, priority, 0).max(initial=0))
        return self._replace(tree=tree, largest=largest)

    def update(
        self, anchors: Anchors, id: StepId, values: Array, alpha: Any, eps: Any
    ) -> "Priorities":
        finite = jnp.isfinite(values)
        priority = jnp.clip((jnp.abs(values) + eps) ** alpha, SMALLEST, LARGEST)
        updated = self.assign(anchors, id, priority.astype(jnp.float32), finite)
        return updated._replace(ignored=self.ignored + unsigned(count(~finite)))

    def follow(self, old: Span, settled: Array, anchors: Anchors, steps: int) -> "Priorities":
        """Zeros the leaves that left the span since `old`, and starts those that entered it.

        At most `steps` steps were added to each env. Ranks from `settled` on were given out anew:
        a cut may have taken one back.
        """
        store, rule, new = anchors.store, anchors.rule, anchors.span
        # All offsets count from the new span's first rank.
        old_first = signed(old.first - new.first)
        old_stop = old_first + old.count
        start = jnp.maximum(jnp.minimum(old_stop, signed(settled - new.first)), 0)
        changed = jnp.maximum(jnp.maximum(old_stop, new.count) - start, 0)
        evicted = jnp.clip(-old_first, 0, old.count)
        most_evicted = steps * (1 + store.shares_frames) + store.history if steps else 0
        if not (rule.has_holes or rule.lag or rule.finished_only or most_evicted > steps):
            evicted, most_evicted = jnp.zeros_like(evicted), 0  # New anchors take those leaves.

        def visit(tree: sum_tree.Tree, env: Array, item: Array, live: Array) -> sum_tree.Tree:
            gone = take(evicted, env)
            offset = item + jnp.where(item < gone, take(old_first, env), take(start, env) - gone)
            offset = store.ranks.within_lap(offset)
            leaf = store.ranks.slot(anchors.cursor, env, take(new.first, env) + unsigned(offset))
            value = jnp.where(offset < take(new.count, env), self.largest[0], 0)
            return sum_tree.assign(tree, leaf, value, live)

        items, num_envs = evicted + changed, store.ring.num_envs
        if rule.finished_only and not rule.first_only:  # Whole episodes enter at once.
            tree, _ = for_each_item(items, max(128, 2 * steps * num_envs), visit, self.tree)
        else:
            most = most_evicted + max(steps + (rule.needs_successor or rule.finished_only), 1)
            env, item = (iota((most, num_envs), axis).ravel() for axis in (1, 0))
            tree = visit(self.tree, env, item, item < take(items, env))
        return self._replace(tree=tree)
