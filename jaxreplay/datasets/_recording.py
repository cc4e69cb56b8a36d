"""What every format is read into: named arrays, which have no meaning yet."""

import dataclasses
import importlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay import Frames
from jaxreplay.datasets._sources import Source

PyTree = Any

MINARI_ID = r"\w[-\w/]*-v\d+"
# The entry of a Minari dataset's metadata that lists the infos whose last row is padding.
PADDED_INFOS = "jaxreplay_padded_infos"


@dataclasses.dataclass(frozen=True)
class Unreadable:
    """Stands for an array that cannot be loaded. `reason` follows its name in a sentence."""

    reason: str


PICKLED = Unreadable("holds pickled objects, which are never loaded")

Arrays = dict[str, Source | Unreadable]
"""By name, with "/" between groups."""


@dataclasses.dataclass(frozen=True)
class Recording:
    """The arrays of a dataset, and what its format says about them.

    Attributes:
        parts: Runs of rows, to be laid end to end: in time order, one env after another.
        are_episodes: Whether each part is an episode.
        lengths: The rows of each env, if the format has envs.
        axes: `"T"` if the format leaves no doubt that a row is one step.
        fields: Names that mean something else in this format than they usually do.
        frames: The stacking that the format's own tool applies when it samples.
    """

    parts: Iterable[Arrays]
    are_episodes: bool = False
    lengths: tuple[int, ...] | None = None
    axes: str | None = None
    fields: Mapping[str, str] = dataclasses.field(default_factory=dict)
    frames: Frames | None = None


def unless_numbers(dtype: np.dtype) -> Unreadable | None:
    if dtype == np.bool_ or jnp.issubdtype(dtype, jnp.number):
        return None
    return Unreadable(f"holds {dtype}, not numbers")


def in_numerical_order(name: str) -> list[Any]:
    """A sort key by which `demo_2` comes before `demo_10`."""
    return [int(x) if i % 2 else x for i, x in enumerate(re.split(r"(\d+)", name.lower()))]


def check_choice(name: str, value: Any, *allowed: str) -> None:
    if value is not None and value not in allowed:
        raise ValueError(f"{name} must be one of {(*allowed, None)}; got {value!r}.")


def require(package: str) -> Any:
    """Imports a package of the extra."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f'This needs {package}. In a clone of jaxreplay, run: pip install ".[datasets]"'
        ) from error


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
