"""What every format is read into: named arrays, which have no meaning yet."""

import dataclasses
import importlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxreplay import Frames

PyTree = Any

MINARI_ID = r"\w[-\w/]*-v\d+"
# The entry of a Minari dataset's metadata that lists the infos whose last row is padding.
PADDED_INFOS = "jaxreplay_padded_infos"


@dataclasses.dataclass(frozen=True)
class Unreadable:
    """Stands for an array that cannot be loaded. `reason` follows its name in a sentence."""

    reason: str


PICKLED = Unreadable("holds pickled objects, which are never loaded")

Arrays = dict[str, np.ndarray | Unreadable]


@dataclasses.dataclass(frozen=True)
class Recording:
    """The arrays of a file.

    Attributes:
        arrays: By name, with "/" between groups. Rows are in time order, one env after another.
        lengths: The rows of each env, if the file has an env axis.
        frames: The stacking that the file's own tool applies when it samples.
    """

    arrays: Arrays
    lengths: tuple[int, ...] | None = None
    frames: Frames | None = None


def require(package: str) -> Any:
    """Imports a package of the extra."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f'This format needs {package}. In a clone of jaxreplay, run: pip install ".[datasets]"'
        ) from error


def length_of(tree: PyTree) -> int:
    return len(jax.tree.leaves(tree)[0])


def is_within(name: str, group: str) -> bool:
    return name == group or name.startswith(group + "/")


def name_of(path: tuple[Any, ...]) -> str:
    """The name of a pytree path. Positions are spelled `_index_0`, as Minari spells them."""
    return "/".join(
        f"_index_{key.idx}" if hasattr(key, "idx") else jax.tree_util.keystr((key,), simple=True)
        for key in path
    )


def flatten(tree: PyTree, is_leaf: Any = None) -> dict[str, Any]:
    return {name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)}


def nest(arrays: Mapping[str, Any]) -> PyTree:
    """Turns names back into dicts and tuples."""
    tree, groups = {}, dict[str, dict[str, Any]]()
    for name, array in arrays.items():
        head, _, rest = name.partition("/")
        if head in arrays or not rest:
            tree[name] = array
        else:
            groups.setdefault(head, {})[rest] = array
    tree |= {head: nest(group) for head, group in groups.items()}
    positions = [f"_index_{i}" for i in range(len(tree))]
    return tuple(tree[key] for key in positions) if tree and set(positions) == set(tree) else tree
