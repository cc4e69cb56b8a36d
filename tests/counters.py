"""Ages a state without the billions of adds. It relies on the private layout."""

import jax
import jax.numpy as jnp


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
