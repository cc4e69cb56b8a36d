"""Parts of a pytree by their paths, as users write them: `"obs/pixels"`."""

from collections.abc import Iterator
from typing import Any

import jax
from jax.tree_util import keystr

from jaxreplay._step import PyTree


def names(path: tuple[Any, ...]) -> tuple[str, ...]:
    """A path without its container types, so that a dict can name part of a dataclass."""
    return tuple(keystr((key,), simple=True) for key in path)


def children(tree: PyTree) -> tuple[dict[str, PyTree], Any]:
    """A container's children by name, and a function that joins them. An array has none."""
    if getattr(tree, "stands_for_an_array", False):
        return {}, None
    found, treedef = jax.tree.flatten_with_path(tree, lambda path, _: len(path) == 1, True)
    return {names(path)[0]: child for path, child in found if path}, treedef


def subtrees(tree: PyTree, prefix: str = "") -> Iterator[tuple[str, PyTree]]:
    """Yields the path of each container and array below `tree`, with what it holds."""
    for name, child in children(tree)[0].items():
        if child is not None:
            yield prefix + name, child
            yield from subtrees(child, f"{prefix}{name}/")


def unknown_path(argument: str, path: str, known: list[str]) -> ValueError:
    leaves = [x for x in known if not any(y.startswith(f"{x}/") for y in known)]
    return ValueError(
        f"{argument} has {path!r}, which names no leaf. Give one of "
        f"{', '.join(map(repr, leaves))}, or the path of a container of those."
    )
