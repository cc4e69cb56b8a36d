"""The common output of all readers: named arrays that are not yet assigned to fields."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay import _arguments
from jaxreplay.datasets._sources import RawArray, Shape, whole

PyTree = Any

ALL = ""
"""In `Part.faults`, it stands for every array."""
MINARI_ID = r"\w[-\w/]*-v\d+"
# The entry of a Minari dataset's metadata that lists the infos whose last row is padding.
PADDED_INFOS = "jaxreplay_padded_infos"


@dataclasses.dataclass(frozen=True)
class Unreadable:
    """A placeholder for an array that cannot be loaded. Messages put `reason` after its name.

    Attributes:
        encoded: Its rows, if they may be image files. `load`'s `encoded` has them decoded.
    """

    reason: str
    encoded: Any = dataclasses.field(default=None, kw_only=True, compare=False)


@dataclasses.dataclass(frozen=True)
class Text(Unreadable):
    """An array of text. A buffer cannot store it, but it may identify or describe episodes."""

    shape: Shape
    read: Callable[[], Any]

    def strings(self) -> np.ndarray:
        values = np.ravel(np.asarray(self.read(), object))
        return np.array([*map(as_fact, values)], object).reshape(self.shape)


def text(shape: Shape, read: Callable[[], Any], encoded: RawArray | None = None) -> Text:
    return Text("holds text, not numbers", shape, read, encoded=encoded)


def as_fact(value: Any) -> Any:
    """Returns a number or a string as a Python value, and `None` for anything else."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.item() if value.size == 1 else None
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str | int | float) else None


PICKLED = Unreadable("holds pickled objects, which are never loaded")

Arrays = dict[str, RawArray | Unreadable]
"""Arrays by name, with "/" between groups."""


@dataclasses.dataclass
class Part:
    """A run of rows: a file, a group, or an item of a list.

    Attributes:
        arrays: Its arrays.
        name: Its path inside the dataset.
        facts: Reads what the format says about it, such as `success` or `task`.
        lengths: The rows of each of its episodes, if the format lists them.
        follows: False if it is known not to continue the part before it.
        faults: For arrays that cannot be read, the error to raise if they are needed.
    """

    arrays: Arrays
    name: str = ""
    facts: Callable[[], Mapping[str, Any]] = dict
    lengths: np.ndarray | None = None
    follows: bool = True
    faults: dict[str, Exception] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Recording:
    """The arrays of a dataset, and the metadata that its format provides.

    Attributes:
        parts: To be concatenated: in time order, one env after another.
        parts_are: `"episodes"` if each is exactly one, `"files"` if each ends an episode but may
            hold several, and `"rows"` if an episode may continue in the next.
        lengths: The rows of each env, if the format has envs.
        axes: `"T"` if the format guarantees that a row is one step.
        rows: The format's value of `load`'s `rows`, if it has one.
        fields: Names that mean something else in this format than they usually do. `None`
            says that the format has no such field under an unusual name.
        options: Those of `Buffer` that match how the format's own tool samples.
        is_continuous: Whether the format guarantees that `next_obs` is the following `obs`.
        tasks: Reads the text of each `task_index`.
    """

    parts: Iterable[Part]
    parts_are: Literal["episodes", "files", "rows"] = "rows"
    lengths: tuple[int, ...] | None = None
    axes: str | None = None
    rows: str | None = None
    fields: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_continuous: bool = False
    tasks: Callable[[], list[str] | None] = lambda: None


@functools.cache
def is_numeric(dtype: np.dtype) -> bool:
    return dtype == np.bool_ or (dtype.kind != "m" and jnp.issubdtype(dtype, jnp.number))


def if_numeric(source: RawArray) -> RawArray | Unreadable:
    if source.dtype.kind in "SUT":
        return text(source.shape, functools.partial(whole, source), source)
    if is_numeric(source.dtype):
        return source
    return Unreadable(f"holds {source.dtype}, not numbers", encoded=source)


def in_numerical_order(name: str) -> list[Any]:
    """A sort key by which `demo_2` comes before `demo_10`."""
    return [int(x) if i % 2 else x for i, x in enumerate(re.split(r"(\d+)", name.lower()))]


def require(package: str) -> Any:
    """Imports a package of the `datasets` extra, or says how to install it."""
    return _arguments.require(package, "This dataset", "datasets")


def is_within(name: str, group: str) -> bool:
    return name == group or name.startswith(group + "/")


def name_of(path: tuple[Any, ...]) -> str:
    """Returns the name of a pytree path. Positions are spelled `_index_0`, as in Minari."""
    return "/".join(
        f"_index_{key.idx}" if hasattr(key, "idx") else jax.tree_util.keystr((key,), simple=True)
        for key in path
    )


def flatten(tree: PyTree, is_leaf: Any = None) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf):
        add_named(named, name_of(path), leaf)
    return named


def add_named(named: dict[str, Any], name: str, value: Any) -> None:
    if name in named or "" in name.split("/"):
        raise ValueError(
            f"The key {name!r} is empty, or two keys read like that once they are joined with "
            "'/'. Give each leaf a key of its own."
        )
    named[name] = value


def nest(arrays: Mapping[str, Any]) -> PyTree:
    """Turns names back into dicts and tuples."""
    tree = {}
    groups = dict[str, dict[str, Any]]()
    for name, array in arrays.items():
        head, _, rest = name.partition("/")
        if head in arrays or not rest:
            tree[name] = array
        else:
            groups.setdefault(head, {})[rest] = array
    tree |= {head: nest(group) for head, group in groups.items()}
    positions = [f"_index_{i}" for i in range(len(tree))]
    return tuple(tree[key] for key in positions) if tree and set(positions) == set(tree) else tree
