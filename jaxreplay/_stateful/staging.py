"""Steps gathered on the host, so that many adds and a sample cost one call and one transfer."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxreplay._stateful.owner import INSIDE_JIT
from jaxreplay._step import Step
from jaxreplay._store.casting import Leaf
from jaxreplay._store.schema import FLAGS, Schema
from jaxreplay._store.table import leaf_from_bits
from jaxreplay._xla import is_key

_MOST_STEPS, _MOST_BYTES = 64, 2**18

HEADER = 3
"""The words before the steps: how many wait, and a key."""


@dataclasses.dataclass(frozen=True)
class Packing:
    """Lays one add, for all envs, into a row of words: the schema's leaves, the flags, the mask."""

    schema: Schema
    envs: tuple[int, ...]

    @functools.cached_property
    def cells(self) -> list[tuple[Leaf, slice]]:
        leaves = [leaf for _, field in self.schema.recorded for leaf in field.leaves]
        leaves += [Leaf((), np.dtype(bool))] * (len(FLAGS) + 1)
        cells, start = [], 0
        for leaf in leaves:
            whole = Leaf(self.envs + leaf.shape, leaf.dtype)
            cells.append((whole, slice(start, start + 2 * math.ceil(whole.nbytes / 8))))
            start = cells[-1][1].stop
        return cells

    @property
    def width(self) -> int:
        return self.cells[-1][1].stop

    def unpack(self, row: Array, cuts: bool) -> tuple[Step, Array]:
        """The step and mask in a row. Unless `cuts`, no row has `first`, and none looks for it."""
        leaves = iter([leaf_from_bits(row[None, at], leaf, ()) for leaf, at in self.cells])
        fields = {
            name: field.treedef.unflatten([next(leaves) for _ in field.leaves])
            for name, field in self.schema.recorded
        }
        step = Step(**{"obs": None} | fields | dict(zip(FLAGS, leaves, strict=False)))
        return step if cuts else step.replace(first=None), next(leaves)


class Staging:
    """Copies checked steps into rows that wait for the next compiled call."""

    def __init__(self, packing: Packing) -> None:
        width = packing.width
        size = max(1, min(_MOST_STEPS, _MOST_BYTES // (4 * width)))
        self.packing, self.waiting, self.cuts = packing, 0, False
        self._fields = [name for name, _ in packing.schema.recorded]
        self._keys = [i for i, (leaf, _) in enumerate(packing.cells) if is_key(leaf)]
        self._words = np.zeros(HEADER + size * width, np.uint32)
        self._rows = self._words[HEADER:].reshape(size, width)
        self._cells = [[_cell(row[at], leaf) for leaf, at in packing.cells] for row in self._rows]

    def values(self, step: Step, mask: Any) -> list[np.ndarray]:
        """What `put` copies. Fetching it may wait for a device, so this comes first."""
        values = jax.tree.leaves([getattr(step, name) for name in self._fields])
        for i in self._keys:
            values[i] = jax.random.key_data(values[i])
        values += [False if (flag := getattr(step, name)) is None else flag for name in FLAGS]
        try:
            return [np.asarray(x) for x in (*values, True if mask is None else mask)]
        except jax.errors.TracerArrayConversionError:
            raise TypeError(INSIDE_JIT) from None

    def put(self, values: list[np.ndarray], step: Step, envs: Any) -> bool:
        """Stages a step for `envs`, an index into the env axis, if there is room."""
        if self.waiting == len(self._rows):
            return False
        cells = self._cells[self.waiting]
        cells[-1][...] = False
        for cell, value in zip(cells, values, strict=True):
            cell[envs] = value
        self.cuts |= step.first is not None
        self.waiting += 1
        return True

    def words(self, key: Any) -> np.ndarray:
        """With room for one step or for all, so that few programs are compiled."""
        if not self.waiting:
            self._cells[0][-1][...] = False
        self._words[0], self._words[1:HEADER] = self.waiting, key
        return self._words[: HEADER + self.packing.width if self.waiting < 2 else None].copy()


def _cell(words: np.ndarray, leaf: Leaf) -> np.ndarray:
    """The words seen as the leaf, or as its key data."""
    raw = words.view(np.uint8)[: leaf.nbytes]
    if is_key(leaf):
        return raw.view(np.uint32).reshape(*leaf.shape, leaf.dtype.itemsize // 4)
    return raw.view(leaf.dtype).reshape(leaf.shape)
