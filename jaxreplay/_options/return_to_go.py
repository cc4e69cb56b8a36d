"""Reward-to-go, written into an episode's steps once it finishes."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxreplay._arrays.control import for_each_item
from jaxreplay._arrays.indexing import align, take, unsigned
from jaxreplay._arrays.returns import against, discounted_sums, spread
from jaxreplay._step import StepId
from jaxreplay._store import CONTINUES, BackingArrays, Store

# Each chunk is summed from zero, so this also bounds the rounding error of a long episode.
_LARGEST_CHUNK = 512


def write_returns(store: Store, decay: Any, pending: Array, num_added: int) -> Store:
    """Sums the rewards of those of each env's `pending[e]` newest steps that have finished.

    `decay` is `1 - gamma`. Steps are visited newest first, one env after another. Each env's run
    starts at an episode's end, so no sum leaks between envs. On average as many steps finish as
    are added, so `num_added` sets the size of a chunk.
    """
    leaf = store.layout.columns["return_to_go"].leaves[0]
    decay = jnp.asarray(decay, leaf.dtype)
    newest = store.ago(store.open_steps + 1).step

    def visit(carry: Any, env: Array, back: Array, mask: Array) -> tuple[BackingArrays, Array]:
        now = store.with_table("steps", carry[0])
        id = StepId(env, take(newest, env) - unsigned(back))
        step = now.read(id, ["end", "reward", "continuation"])
        kept = step.get("continuation", jnp.ones_like(mask)).astype(leaf.dtype)
        reward = spread(step["reward"].astype(leaf.dtype), kept, 1)
        kept = against(kept, reward, 1)
        lost = jnp.where(align(step["end"] == CONTINUES, kept), (1 - kept) + kept * decay, 1)
        returns = discounted_sums(reward, lost, carry[1])
        return now.overwrite(id, mask, {"return_to_go": [returns]}).tables["steps"], returns[-1]

    steps = jnp.maximum(jnp.minimum(pending, store.size) - store.open_steps, 0)
    start = (store.tables["steps"], jnp.zeros(leaf.shape, leaf.dtype))
    (arrays, _), _ = for_each_item(steps, min(max(num_added, 64), _LARGEST_CHUNK), visit, start)
    return store.with_table("steps", arrays)
