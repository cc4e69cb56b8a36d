"""A mass for each anchor of the default view, in a sum tree.

The tree's leaves form a ring by rank. A leaf is 0 unless its rank is that of an anchor: `follow`
zeroes the leaves of anchors that leave, and `assign` reaches only ids that are anchors.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreplay._arrays import sum_tree
from jaxreplay._arrays.control import for_each_item
from jaxreplay._arrays.indexing import count, iota, signed, take, unsigned
from jaxreplay._step import StepId
from jaxreplay._store.anchors import AnchorIndex, Change
from jaxreplay._store.rule import has_gaps
from jaxreplay._store.store import Span
from jaxreplay._xla import after


class Masses(NamedTuple):
    tree: sum_tree.Tree
    largest: Array
    """`[1]`. The largest mass so far."""
    ignored: Array
    """`[1]`. How many masses were NaN or negative."""

    @staticmethod
    def zeros(slots: int) -> "Masses":
        return Masses(sum_tree.zeros(slots), jnp.ones(1, jnp.float32), jnp.zeros(1, jnp.uint32))

    def of(self, anchors: AnchorIndex, env: Array, age: Array) -> Array:
        how = anchors.store.reading or "scattered"
        return sum_tree.values(self.tree, anchors.slot(env, age), how)

    def draw(self, anchors: AnchorIndex, key: Array, size: int) -> tuple[Array, Array, Array]:
        """The `[size]` env, age and mass of draws in proportion."""
        leaf = sum_tree.draw(self.tree, key, size)
        mass = sum_tree.values(self.tree, leaf)
        # An update of these anchors must come after that read too.
        return *anchors.in_slot(after(leaf, mass, axes=1)), mass

    def assign(self, anchors: AnchorIndex, id: StepId, mass: Array, mask: Array) -> "Masses":
        """Sets the masses of the `[N]` ids in `mask` that are anchors. NaN changes nothing."""
        age = anchors.age(id)
        written = mask & (age >= 0) & ~jnp.isnan(mass)
        leaf = after(anchors.slot(id.env, age), mass, axes=1)
        tree = sum_tree.assign(self.tree, leaf, sum_tree.clipped(mass), written, largest=True)
        return self._replace(tree=tree).tally(mass, mask, written)

    def tally(self, mass: Array, counted: Array, written: Array) -> "Masses":
        """Updates `ignored` by the masses that are `counted`, and `largest` by those `written`."""
        largest = jnp.where(written, sum_tree.clipped(mass), 0).max(initial=0)
        ignored = unsigned(count(counted & ~(mass >= 0)))
        return Masses(self.tree, jnp.maximum(self.largest, largest), self.ignored + ignored)

    def follow(
        self,
        anchors: AnchorIndex,
        old: Span,
        change: Change,
        steps: int | None,
        mass_of: Callable[[StepId], Array] | None,
    ) -> "Masses":
        """Zeroes the anchors that have left since `old`, and gives a mass to those that entered.

        That is `mass_of(id)`, or `largest` in place of NaN or of that function. No env has added
        more than `steps`; it is `None` after a trim, which may evict any number.
        """
        layout = anchors.layout
        rule = anchors.rule
        # Two runs of leaves change: one from the oldest old anchor, and one from the oldest new.
        moved = signed(anchors.span.first - old.first)
        left = jnp.clip(moved, 0, change.evicted + change.withdrawn)
        most_left = steps * layout.slots_per_step + layout.history if steps else 0
        is_every_step = not (has_gaps(rule) or rule.before or rule.after or rule.finished_only)
        if is_every_step and most_left == steps:  # The new anchors overwrite those leaves.
            left = jnp.zeros_like(left)
            most_left = 0
        items = left + jnp.maximum(change.entered, change.withdrawn)

        def visit(masses: Masses, env: Array, item: Array, mask: Array, of: Any = None) -> Masses:
            of = of or (lambda x: take(x, env))  # Gives each item its env's entry of an array.
            in_new_run = item >= of(left)
            offset = item + jnp.where(
                in_new_run, of(anchors.count - change.entered - left), -of(moved)
            )
            offset %= layout.ring.length
            rank = of(anchors.span.first) + unsigned(offset)
            leaf = layout.ranks.slot(anchors.cursor, env, rank, of).ravel()
            is_anchor = (offset < of(anchors.count)).ravel()
            value = self.largest[0]
            if mass_of:
                mass = mass_of(anchors.id_of_rank(env.ravel(), rank.ravel()))
                entered = is_anchor & (mask & in_new_run).ravel()
                masses = masses.tally(mass, entered, entered)
                value = jnp.where(jnp.isnan(mass), value, sum_tree.clipped(mass))
            tree = sum_tree.assign(masses.tree, leaf, jnp.where(is_anchor, value, 0), mask.ravel())
            return masses._replace(tree=tree)

        if steps is None or (rule.finished_only and not rule.first_only):  # Any number may change.
            return for_each_item(items, max(128, 2 * (steps or 1) * len(items)), visit, self)[0]
        most_entered = max(steps + (rule.needs_next_obs or rule.finished_only), 1)
        shape = (most_left + most_entered, len(items))
        return visit(
            self, iota(shape, 1), iota(shape), iota(shape) < items[None], lambda x: x[None]
        )
