"""Steps gathered on the host, so that many adds and a sample cost one call and one transfer."""

import dataclasses
import functools
import itertools
import struct
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxreplay._schema import FLAGS, Leaf, Schema, cast
from jaxreplay._step import Step
from jaxreplay._store import leaf_from_bits
from jaxreplay._xla import to_numpy

_MAX_STEPS = 64
_MAX_BYTES = 2**18

HEADER = 3
"""The words before the steps: one for the number of steps, and two for a key."""


@dataclasses.dataclass(frozen=True)
class StepBytes:
    """Packs one add into uint32 words: a cell for each leaf of the step, and one for the mask.

    If the add `is_partial`, it has only some of the buffer's envs, and a last cell for their ids.
    """

    schema: Schema
    envs: tuple[int, ...]
    is_partial: bool = False

    @functools.cached_property
    def tree(self) -> tuple[Step, Leaf, Leaf | None]:
        fields = {name: field.tree for name, field in self.schema.recorded}
        flag = Leaf((), np.dtype(bool))
        ids = Leaf((), np.dtype(np.int32)) if self.is_partial else None
        one = Step(**{"obs": None} | fields | dict.fromkeys(FLAGS, flag)), flag, ids
        return jax.tree.map(lambda leaf: Leaf(self.envs + leaf.shape, leaf.dtype), one)

    @functools.cached_property
    def sizes(self) -> list[int]:
        """The number of words in each cell."""
        return [-(-leaf.nbytes // 8) * 2 for leaf in jax.tree.leaves(self.tree)]

    def unpack(self, words: Array, has_first: bool) -> tuple[Step, Array, Array | None]:
        """Returns the step, mask and envs. Without `has_first`, `add` has less to do."""
        cells = (words[None, a:b] for a, b in itertools.pairwise(np.cumsum([0, *self.sizes])))
        step, *rest = jax.tree.map(lambda leaf: leaf_from_bits(next(cells), leaf, ()), self.tree)
        return step if has_first else step.replace(first=None), *rest


class Staged(NamedTuple):
    """One add that waits for the next compiled call, as the bytes of its cells."""

    staging: "Staging"
    cells: list[bytes]


class Staging:
    """Converts adds of one `StepBytes` to bytes, and those to the words of a call."""

    def __init__(self, packing: StepBytes) -> None:
        self.packing = packing
        self.has_first = False  # Whether any step so far has had `first`.
        self._structure: Any = jax.tree.structure(packing.tree)
        self.cells = jax.tree.unflatten(self._structure, range(len(packing.sizes)))
        """The position of each leaf of the step, of the mask and of the envs among the cells."""
        self._leaves = jax.tree.leaves(packing.tree)
        self.nbytes = 4 * sum(packing.sizes)
        self.capacity = max(1, min(_MAX_STEPS, _MAX_BYTES // self.nbytes))
        self._blank = [bytes(4 * size) for size in packing.sizes]
        mask = -1 - packing.is_partial
        self._blank[mask] = b"\1" * len(self._blank[mask])  # Only the mask is true.
        self._known_structures: dict[Any, list[tuple[int, Leaf]]] = {}

    def try_pack(self, step: Any, mask: Any, envs: np.ndarray | None = None) -> Staged | None:
        """Fast path: packs a step of valid NumPy values whose structure `pack` has seen.

        Returns `None` for any other step. It raises no error, takes no lock and defers no signal.
        """
        values, structure = jax.tree_util.tree_flatten((step, mask, envs))
        if (places := self._known_structures.get(structure)) is None:
            return None
        cells = self._blank.copy()
        for x, (at, leaf) in zip(values, places, strict=True):
            is_numpy = type(x) is np.ndarray or isinstance(x, np.generic)
            if not (is_numpy and x.dtype == leaf.dtype and x.shape == leaf.shape):
                if not (is_numpy or type(x) in (bool, int, float)):
                    return None
                try:
                    x = cast("", x, (), leaf)
                except (TypeError, ValueError):
                    return None
            cells[at] = x.tobytes().ljust(len(cells[at]), b"\0")
        return Staged(self, cells)

    def pack(self, step: Step, mask: Any, envs: np.ndarray | None = None) -> Staged:
        """Packs a validated step."""
        given = self._structure.flatten_up_to((step, mask, envs))
        self.has_first |= step.first is not None
        structure = jax.tree.structure(
            (step.extras if self.packing.schema.plain else step, mask, envs)
        )
        places = [(at, leaf) for at, leaf in enumerate(self._leaves) if given[at] is not None]
        self._known_structures[structure] = places
        cells = self._blank.copy()
        for at, _ in places:
            cells[at] = to_numpy(given[at]).tobytes().ljust(len(cells[at]), b"\0")
        return Staged(self, cells)

    @property
    def masked(self) -> Staged:
        """An add that changes nothing."""
        return Staged(self, [bytes(len(cell)) for cell in self._blank])

    def words(self, adds: list[Staged], key: tuple[int, int]) -> np.ndarray:
        """Packs `adds`, padded to 1 or to `capacity` so that two shapes compile."""
        padding = bytes(self.nbytes * ((1 if len(adds) < 2 else self.capacity) - len(adds)))
        cells = itertools.chain.from_iterable(add.cells for add in adds)
        header = struct.pack("3I", len(adds), *key)
        return np.frombuffer(b"".join([header, *cells, padding]), np.uint32)
