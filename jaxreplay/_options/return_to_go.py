"""Reward-to-go, written into an episode's steps once it finishes."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxreplay._arrays.control import for_each_item
from jaxreplay._arrays.indexing import align, take, unsigned
from jaxreplay._arrays.returns import against, discounted_sums
from jaxreplay._step import StepId
from jaxreplay._store.store import GOES_ON, Store, StoreState
from jaxreplay._store.table import Arrays

# Each turn sums its steps from zero, so this also bounds the rounding of a long episode.
_MOST_AT_ONCE = 512


def fill(store: Store, state: StoreState, pending: Array, decay: Any, added: int) -> StoreState:
    """Fills in those of the `pending[e]` newest steps whose episode has finished.

    `decay` is `1 - gamma`. On average as many steps finish as are `added`, so that is how many
    each turn of the loop takes. They are walked newest first, one env after another; each env's
    run starts at an episode's end, which stops the sum from leaking between them.
    """
    leaf = store.table.fields["return_to_go"].leaves[0]
    decay = jnp.asarray(decay, leaf.dtype)
    still_open = state.progress.open_steps(state.size)
    newest = state.cursor.count - unsigned(still_open) - 1

    def visit(
        carry: tuple[Arrays, Array], env: Array, back: Array, live: Array
    ) -> tuple[Arrays, Array]:
        now, id = state.with_steps(carry[0]), StepId(env, take(newest, env) - unsigned(back))
        row = store.read(now, id, ["end", "reward", "continuation"])
        reward = row["reward"].astype(leaf.dtype)
        kept = against(row.get("continuation", jnp.ones_like(live)).astype(leaf.dtype), reward, 1)
        lost = jnp.where(align(row["end"] == GOES_ON, kept), (1 - kept) + kept * decay, 1)
        returns = discounted_sums(reward, lost, carry[1])
        return store.overwrite(now, id, live, {"return_to_go": [returns]}).arrays["steps"], returns[
            -1
        ]

    steps = jnp.maximum(jnp.minimum(pending, state.size) - still_open, 0)
    start = (state.arrays["steps"], jnp.zeros(leaf.shape, leaf.dtype))
    (arrays, _), _ = for_each_item(steps, min(max(added, 64), _MOST_AT_ONCE), visit, start)
    return state.with_steps(arrays)
