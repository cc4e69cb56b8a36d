"""Pytrees of NumPy arrays."""

import jax
import numpy as np

from jaxreplay import StepId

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


def stack(trees):
    return jax.tree.map(lambda *leaves: np.array(leaves), *trees)


def padded(trees, filler, length):
    return stack([*trees, *[filler] * (length - len(trees))])


def overlay(old, new):
    """`old`, with the parts that the sub-tree `new` has replaced."""
    if isinstance(new, dict):
        return {key: overlay(old[key], new[key]) if key in new else old[key] for key in old}
    return jax.tree.map(lambda x, y: np.asarray(y, x.dtype), old, new)
