"""Anchors in proportion to their priorities.

The leaves of a sum tree form a ring by rank. A leaf is positive exactly while its rank is that of
an anchor: `observe` keeps it so, and updates reach only ids that the store calls anchors.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay import _arguments
from jaxreplay._arrays import sum_tree
from jaxreplay._arrays.control import for_each_item
from jaxreplay._arrays.indexing import count, iota, take, unsigned, zero_unless
from jaxreplay._arrays.sum_tree import Tree
from jaxreplay._parts import Sampler, Saved
from jaxreplay._step import StepId
from jaxreplay._store import Anchors, Change, EnvAndAge, Layout, Store, has_holes
from jaxreplay._xla import after

# Within these bounds 2**31 priorities have a finite sum, and anchors that are all 0 stay drawable.
SMALLEST, LARGEST = 2.0**-96, 2.0**96


class Priorities(NamedTuple):
    tree: Tree
    largest: Array  # [1]
    ignored: Array  # [1], the updates that were not finite.


class Priority(Sampler):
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

    traced = ("alpha", "beta", "eps")
    _state_is_per_env = False

    def __post_init__(self) -> None:
        self._accept(_arguments.traceable_number, "alpha", "beta", "eps")

    def mass(self, state: Priorities, anchors: Anchors, env: Array, age: Array) -> Array:
        how: Any = "bulk" if anchors._store.bulk else "scattered"
        return sum_tree.values(state.tree, anchors._slot(env, age), how)

    def total(self, state: Priorities, anchors: Anchors) -> Array:
        return sum_tree.total(state.tree)

    def draw(self, state: Priorities, anchors: Anchors, key: Array, size: int) -> EnvAndAge:
        return anchors._in_slot(sum_tree.draw(state.tree, key, size))

    def init(self, anchors: Anchors) -> Priorities:
        tree = sum_tree.zeros(anchors._layout.ring.slots)
        return Priorities(tree, jnp.ones(1, jnp.float32), jnp.zeros(1, jnp.uint32))

    def observe(self, state: Priorities, anchors: Anchors, change: Change) -> Priorities:
        layout, rule, steps = anchors._layout, anchors._rule, change._steps
        # The leaves to visit are two runs: from the oldest that there was, and from the oldest new.
        gone = jnp.clip(change._moved, 0, change.evicted + change.withdrawn)
        most_gone = steps * (1 + layout.shares_frames) + layout.history if steps else 0
        waits = rule.before or rule.after or rule.finished_only
        if not (has_holes(rule) or waits or most_gone > steps):
            gone, most_gone = jnp.zeros_like(gone), 0  # New anchors take those leaves.
        items = gone + jnp.maximum(change.entered, change.withdrawn)

        def visit(tree: Tree, env: Array, item: Array, live: Array, of: Any = None) -> Tree:
            of = of or (lambda x: take(x, env))  # Spreads an `[E]` array over the items.
            held, kept = of(anchors.count), of(anchors.count - change.entered - gone)
            offset = item + jnp.where(item < of(gone), -of(change._moved), kept)
            offset %= layout.ring.capacity
            rank = of(anchors._span.first) + unsigned(offset)
            leaf = layout.ranks.slot(anchors._cursor, env, rank, of)
            value = jnp.where(offset < held, state.largest[0], 0)
            return sum_tree.assign(tree, leaf.ravel(), value.ravel(), live.ravel())

        if rule.finished_only and not rule.first_only:  # Whole episodes enter at once.
            tree, _ = for_each_item(items, max(128, 2 * steps * len(items)), visit, state.tree)
        else:
            most_new = max(steps + (rule.needs_next_obs or rule.finished_only), 1)
            item, env = (iota((most_gone + most_new, len(items)), axis) for axis in (0, 1))
            tree = visit(state.tree, env, item, item < items[None], lambda x: x[None])
        return state._replace(tree=tree)

    def _drawn(self, own: Priorities, anchors: Anchors, key: Array, size: int) -> tuple[Array, ...]:
        """Spares the way from the anchors back to their leaves."""
        if (type(self).draw, type(self).mass) != (Priority.draw, Priority.mass):
            return super()._drawn(own, anchors, key, size)
        leaf = sum_tree.draw(own.tree, key, size)
        mass = sum_tree.values(own.tree, leaf)
        # So that an update of these anchors follows that read too.
        return *anchors._in_slot(after(leaf, mass, axes=1)), mass

    def _update(self, own: Priorities, store: Store, id: StepId, values: Array) -> Priorities:
        finite = jnp.isfinite(values)
        priority = jnp.clip((jnp.abs(values) + self.eps) ** self.alpha, SMALLEST, LARGEST)
        own = _assign(own, store, id, priority.astype(jnp.float32), finite)
        return own._replace(ignored=own.ignored + unsigned(count(~finite)))

    def _agree(self, own: Priorities, most: Callable[[Array], Array], reset: bool) -> Priorities:
        """Gives all devices the `most` of their largest priorities: so far, or with `reset` now."""
        largest = most(sum_tree.largest(own.tree)[None] if reset else own.largest)
        return own._replace(largest=jnp.where(largest > 0, largest, 1) if reset else largest)

    def _clear(self, own: Priorities, store: Store, keep_stats: bool) -> Priorities:
        return own._replace(tree=self._start(store).tree)

    def _counts(self, own: Priorities) -> dict[str, Array]:
        return {"ignored_priorities": own.ignored}

    def _settings(self) -> dict[str, Any]:
        return {"alpha": self.alpha}

    def _export(self, own: Priorities, layout: Layout) -> dict[str, Array]:
        return {"all/largest_priority": own.largest, "all/ignored_priorities": own.ignored}

    def _export_steps(self, own: Priorities, store: Store, id: StepId) -> dict[str, Array]:
        anchors = Anchors(store)
        age = anchors.age(id)
        return {"priority": zero_unless(age >= 0, self.mass(own, anchors, id.env, age))}

    def _restore(self, own: Priorities, store: Store, saved: Saved) -> Priorities:
        alpha = saved.manifest["alpha"]
        if alpha is not None:
            largest = self._rescaled(saved.largest["largest_priority"], alpha)
            ignored = saved.totals["ignored_priorities"].sum(keepdims=True, dtype=np.uint32)
            own = Priorities(own.tree, jnp.asarray(largest), jnp.asarray(ignored))
        unsaved = np.float32(own.largest[0])
        for id, live, tensors in saved.blocks(None if alpha is None else "priorities"):
            priority = tensors.get("priority", np.zeros(live.shape, np.float32))
            priority = np.where(priority > 0, self._rescaled(priority, alpha), unsaved)
            flat = jax.tree.map(np.ravel, (id, priority, live))
            own = jax.block_until_ready(_assign_in_place(own, store, *flat))
        return own

    def _rescaled(self, priority: np.ndarray, alpha: float | None) -> np.ndarray:
        """Priorities that were saved under another `alpha`, under this one."""
        if not alpha or alpha == self.alpha:
            return priority
        with np.errstate(over="ignore"):
            scaled = priority.astype(np.float64) ** (self.alpha / alpha)
        return np.clip(scaled, SMALLEST, LARGEST).astype(np.float32)


def _assign(own: Priorities, store: Store, id: StepId, priority: Array, live: Array) -> Priorities:
    """Sets the priorities of those `[N]` ids that are `live` and anchors."""
    anchors = Anchors(store)
    age = anchors.age(id)
    live, leaf = live & (age >= 0), after(anchors._slot(id.env, age), priority, axes=1)
    tree = sum_tree.assign(own.tree, leaf, priority, live, largest=True)
    largest = jnp.maximum(own.largest, jnp.where(live, priority, 0).max(initial=0))
    return own._replace(tree=tree, largest=largest)


_assign_in_place = jax.jit(_assign, donate_argnums=0)
