"""What the HDF5 formats share."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay.datasets._recording import Arrays, Unreadable, require, unless_numbers
from jaxreplay.datasets._sources import Lazy

Opener = Callable[[], contextlib.AbstractContextManager[Any]]
"""Gives the open file when a dataset is read."""

# Far beyond any real layout, and short of the recursion limit and of an endless walk.
_MAX_DEPTH = 64
_MAX_LINKS_TO_A_GROUP = 64


@contextlib.contextmanager
def opened(path: Path, *, checked: bool = False) -> Iterator[Any]:
    """The file, once it is known to be a finite tree that reads no other file."""
    try:
        with require("h5py").File(path, "r") as file:
            # With thousands of groups, the cache of their headers would grow to hundreds of MB.
            config = file.id.get_mdc_config()
            config.max_size = config.initial_size
            file.id.set_mdc_config(config)
            if not checked:
                _check(path, file)
            yield file
    except OSError as error:
        raise ValueError(f"{path} is damaged, incomplete or being written: {error}") from error


def _check(path: Path, file: Any) -> None:
    h5py = require("h5py")
    visits = collections.Counter[Any]()

    def elsewhere(name: str) -> ValueError:
        return ValueError(
            f"In {path}, {name!r} takes its values from another place, which could be any file on "
            "this machine. If you trust it, copy the values into one file with h5py, and load that."
        )

    def walk(group: Any, prefix: str, parents: tuple[Any, ...]) -> None:
        place = h5py.h5o.get_info(group.id).addr  # Holding its id would keep the group open.
        visits[place] += 1
        if place in parents or len(parents) > _MAX_DEPTH or visits[place] > _MAX_LINKS_TO_A_GROUP:
            raise ValueError(
                f"In {path}, the groups at {prefix!r} form a cycle, or nest or repeat too often. "
                "Write the arrays to a file whose groups are a plain tree."
            )
        for name in group:
            try:
                node = group.get(name)
            except RuntimeError as error:
                raise ValueError(
                    f"In {path}, the link {prefix + name!r} is damaged or part of a cycle. "
                    "Delete it with h5py."
                ) from error
            if isinstance(node, h5py.Group):
                walk(node, f"{prefix}{name}/", (*parents, place))
            elif isinstance(node, h5py.Dataset) and (node.external or node.is_virtual):
                raise elsewhere(prefix + name)

    # Links come first, since following one opens the other file.
    inside = (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT)
    link = file.id.links.visit(lambda name, info: None if info.type in inside else name, info=True)
    if link is not None:
        raise elsewhere(link.decode(errors="replace"))
    walk(file, "", ())


def arrays(group: Any, file: Opener, prefix: str = "") -> Arrays:
    """Every dataset below `group`, not yet read."""
    found: Arrays = {}
    for name, node in group.items():
        if node is None:
            found[prefix + name] = Unreadable("is a broken link")
        elif hasattr(node, "items"):
            found |= arrays(node, file, f"{prefix}{name}/")
        elif hasattr(node, "shape"):
            found[prefix + name] = source(node, file)
    return found


def source(dataset: Any, file: Opener) -> Lazy | Unreadable:
    """Holds the dataset by name: thousands of open ones would each keep a cache."""
    read = functools.partial(_read, file, dataset.name)
    return unless_numbers(dataset.dtype) or Lazy(dataset.shape or (), dataset.dtype, read)


def _read(file: Opener, name: str, index: Any) -> np.ndarray:
    with file() as root:
        return root[name][index]
