"""Loops and branches, in the form that suits each backend."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")


def prefixes(join: Callable[[T, T], T], terms: T, in_parallel: Callable[[T], T]) -> T:
    """The running `join` along axis 0, from zeros. On a CPU a loop is one kernel, not many."""

    def in_turn(terms: T) -> T:
        nothing = jax.tree.map(lambda x: jnp.zeros_like(x[0]), terms)
        return lax.scan(lambda total, term: (join(total, term),) * 2, nothing, terms)[1]

    return lax.platform_dependent(terms, cpu=in_turn, default=in_parallel)


def as_needed(in_rounds: Callable[[T], T], at_once: Callable[[T], T], start: T) -> T:
    """Work that usually finishes early: a CPU does it `in_rounds`, an accelerator `at_once`.

    A GPU would wait for the host after each round, and does all of it as fast.
    """
    return lax.platform_dependent(vary_like(start), cpu=in_rounds, default=at_once)


def shortcut(applies: Array, quick: Callable[[], T], general: Callable[[], T]) -> T:
    """Returns `general()`. On a CPU it runs `quick()` instead if the scalar `applies` is true.

    Both must then give the same result. A GPU would wait for the host to choose, so accelerators
    always run `general`.

    Examples:
        >>> x = jnp.array([3, 3])
        >>> int(shortcut((x == x[0]).all(), lambda: x[0], x.max))
        3
    """

    def chosen() -> T:
        return lax.cond(applies, lambda: vary_like(quick(), applies), general)

    return lax.platform_dependent(cpu=chosen, default=general)


def either(which: Array, if_true: Callable[[T], T], if_false: Callable[[T], T], carry: T) -> T:
    """`lax.cond` as two loops of 0 or 1 iterations. XLA copies an array that both arms write."""
    trips = which.astype(jnp.int32)
    carry = lax.fori_loop(trips, 1, lambda _, carry: if_false(carry), carry)
    return lax.fori_loop(0, trips, lambda _, carry: if_true(carry), carry)


def vary_like(tree: T, *others: Any) -> T:
    """Inside `shard_map`, marks `tree` as differing between devices wherever `others` do."""

    def axes(x: Any) -> frozenset[Any]:
        aval: Any = jax.typeof(x)
        return aval.vma if hasattr(aval, "vma") else aval.manual_axis_type.varying

    traced = [x for x in jax.tree.leaves((tree, others)) if isinstance(x, jax.core.Tracer)]
    wanted = frozenset().union(*map(axes, traced))

    def vary(x: Array) -> Array:
        missing = tuple(wanted - axes(x))
        if hasattr(lax, "pcast"):
            return lax.pcast(x, missing, to="varying")
        return vars(lax)["pvary"](x, missing)  # The name of `pcast` before JAX 0.8.

    return jax.tree.map(vary, tree) if wanted else tree


@jax.custom_batching.custom_vmap
def most_under_vmap(trips: Array) -> Array:
    """One trip count for a whole `vmap`. With one for each element, a loop copies its carry."""
    return trips


@most_under_vmap.def_vmap
def _most_rule(size: int, batched: Any, trips: Array) -> tuple[Array, bool]:
    return most_under_vmap(trips.max(0)), False
