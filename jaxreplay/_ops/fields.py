"""A call's `fields=`: the parts of a view's `data` to read."""

from collections.abc import Iterator

import jax

from jaxreplay._sample import is_rows
from jaxreplay._schema import children, unknown_path
from jaxreplay._step import PyTree


@jax.tree_util.register_static
class Paths(frozenset[str]):
    """A path passes through nested `Rows` to their `data`."""

    def keep(self, data: PyTree, what: str) -> PyTree:
        """`data` with `None` for its other parts. `what` names it in errors."""
        if not (known := list(_paths(data, ""))):
            raise ValueError(f"{what} is one array, which has no fields. Leave fields out.")
        for path in sorted(self.difference(known)):
            raise unknown_path("fields", path, known)
        return self._kept(data, "")

    def _kept(self, node: PyTree, prefix: str) -> PyTree:
        if is_rows(node):
            return node.replace(data=self._kept(node.data, prefix))

        def part(path: str, child: PyTree) -> PyTree:
            if any(f"{path}/".startswith(f"{x}/") for x in self):
                return child
            is_needed = any(x.startswith(f"{path}/") for x in self) and children(child)[0]
            return self._kept(child, f"{path}/") if is_needed else None

        found, treedef = children(node)
        return treedef.unflatten(part(prefix + name, child) for name, child in found.items())


def _paths(node: PyTree, prefix: str) -> Iterator[str]:
    for name, child in children(node.data if is_rows(node) else node)[0].items():
        if child is not None:
            yield prefix + name
            yield from _paths(child, f"{prefix}{name}/")
