"""Ages a state without the billions of adds. It relies on the private layout."""

import jax
import jax.numpy as jnp

from jaxreplay._stateful.buffer import runner_of


def with_fields(state, value, *endings):
    """Sets every array whose path has one of these endings."""

    def aged(path, x):
        return jnp.full_like(x, value) if jax.tree_util.keystr(path).endswith(endings) else x

    tree = {"store": state.store, "normalize": state.entries.get("normalize")}
    return state.replace(**{k: v for k, v in jax.tree.map_with_path(aged, tree).items() if v})


def with_counters(state, added):
    """An empty state as if each env had added, and cleared, that many steps."""
    ranks = [f".indexes['{name}'].count" for name in state.store.indexes]
    return with_fields(state, jnp.uint32(added), ".cursor.count", ".first", ".open_start", *ranks)


def with_frames_before_the_wrap(replay, frames):
    """Ages an empty buffer with `Offload`, so that its 32-bit references run out in `frames`."""
    for group in runner_of(replay).leaves._groups.values():
        count, run, _ = group.position
        count[:] = 2**32 // len(count) - group.length - frames
        run[:] = 2 * count + 1  # As at the start, zeros come before the first frame.
