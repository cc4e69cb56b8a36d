"""Pytrees of NumPy arrays."""

import jax
import numpy as np

from jaxreplay import StepId
from jaxreplay.custom import Rows

INVALID = StepId(np.int32(-1), np.uint32(0))


def is_float(leaf):
    return leaf.dtype.kind == "f"


def row(tree, index):
    return jax.tree.map(lambda x: x[index], tree)


def by_path(tree):
    """Each leaf under its path, such as `"extras/version"`."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}


def leaf_at(tree, path):
    return by_path(tree)[path]


def part_at(tree, path):
    for name in path.split("/"):
        is_position = name.isdigit()
        tree = (
            getattr(tree, name)
            if hasattr(tree, "_fields")
            else tree[int(name) if is_position else name]
        )
    return tree


def only(tree, paths, prefix=""):
    """`None` in place of each part of named tuples, dicts and tuples that no path asks for."""
    if prefix[:-1] in paths:
        return tree
    if prefix and not any(path.startswith(prefix) for path in paths):
        return None
    if isinstance(tree, Rows):
        return tree._replace(data=only(tree.data, paths, prefix))
    if isinstance(tree, dict):
        return {name: only(x, paths, f"{prefix}{name}/") for name, x in tree.items()}
    if hasattr(tree, "_fields"):
        return type(tree)(**only(tree._asdict(), paths, prefix))
    return tuple(only(x, paths, f"{prefix}{i}/") for i, x in enumerate(tree))


def stack(trees):
    return jax.tree.map(lambda *leaves: np.array(leaves), *trees)


def padded(trees, filler, length):
    return stack([*trees, *[filler] * (length - len(trees))])


def overlay(old, new):
    """`old`, with the parts that the sub-tree `new` has replaced."""
    if isinstance(new, dict):
        return {key: overlay(old[key], new[key]) if key in new else old[key] for key in old}
    return jax.tree.map(lambda x, y: np.asarray(y, x.dtype), old, new)
