"""Steps gathered on the host, so that many adds and a sample cost one call and one transfer."""

import dataclasses
import functools
import itertools
import math
import struct
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxreplay._stateful.owner import INSIDE_JIT
from jaxreplay._step import Step
from jaxreplay._store.casting import Leaf, cast
from jaxreplay._store.schema import FLAGS, Schema
from jaxreplay._store.table import leaf_from_bits
from jaxreplay._xla import is_key

_MOST_STEPS, _MOST_BYTES = 64, 2**18

HEADER = 3
"""The words before the steps: how many wait, and a key."""


@dataclasses.dataclass(frozen=True)
class Packing:
    """Lays one add, for all envs, into words: the schema's leaves, the flags, the mask."""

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

    def unpack(self, words: Array, cuts: bool) -> tuple[Step, Array]:
        """The step and its mask. Unless `cuts`, no step has `first`, and none is looked for."""
        leaves = iter([leaf_from_bits(words[None, at], leaf, ()) for leaf, at in self.cells])
        fields = {
            name: field.treedef.unflatten([next(leaves) for _ in field.leaves])
            for name, field in self.schema.recorded
        }
        step = Step(**{"obs": None} | fields | dict(zip(FLAGS, leaves, strict=False)))
        return step if cuts else step.replace(first=None), next(leaves)


class Staging:
    """The steps that wait for the next compiled call, each as the bytes of its cells.

    A step joins them by one `append`, which no thread or signal can cut in two.
    """

    def __init__(self, packing: Packing) -> None:
        self.packing, self.cuts = packing, False
        self.waiting: list[list[bytes]] = []
        self.room = max(1, min(_MOST_STEPS, _MOST_BYTES // (4 * packing.width)))
        self._leaves = [_as_words(leaf) for leaf, _ in packing.cells]
        self._blank: list[bytes] = []  # Each cell and then its padding. Only the mask is true.
        for leaf, at in packing.cells:
            self._blank += bytes(leaf.nbytes), bytes(4 * (at.stop - at.start) - leaf.nbytes)
        self._blank[-2] = np.ones(packing.envs, bool).tobytes()
        self._forms = (
            {} if any(is_key(leaf) for leaf, _ in packing.cells) else dict(self._each_form())
        )

    def _each_form(self) -> Iterator[tuple[Any, tuple[list[tuple[int, Leaf]], bool]]]:
        """For each structure of a step and a mask: the cell of each leaf, and if it has `first`."""
        schema, index = self.packing.schema, itertools.count()
        fields = {name: jax.tree.map(lambda _: next(index), f.tree) for name, f in schema.recorded}
        flags = {name: next(index) for name in FLAGS}
        choices = [[i] if name in schema.required_flags else [i, None] for name, i in flags.items()]
        for *given, mask in itertools.product(*choices, [next(index), None]):
            step = (
                fields["extras"]
                if schema.plain
                else Step(**fields, **dict(zip(FLAGS, given, strict=True)))
            )
            cells, form = jax.tree.flatten((step, mask))
            yield form, ([(2 * i, self._leaves[i]) for i in cells], flags["first"] in cells)

    def put_plain(self, step: Any, mask: Any) -> bool:
        """Stages a step if it is made of NumPy values that fit, as most are. It raises no error.

        It needs neither the lock nor signals held back, which a Python loop would pay for per add.
        """
        values, form = jax.tree_util.tree_flatten((step, mask))
        if (known := self._forms.get(form)) is None:
            return False
        cells = self._blank.copy()
        for x, (at, leaf) in zip(values, known[0], strict=True):
            if not (type(x) is np.ndarray and x.dtype == leaf.dtype and x.shape == leaf.shape):
                if not (type(x) in (np.ndarray, bool, int, float) or isinstance(x, np.generic)):
                    return False
                try:
                    x = cast("", x, (), leaf)
                except (TypeError, ValueError):
                    return False
            cells[at] = x.tobytes()
        if known[1]:
            self.cuts = True
        self.waiting.append(cells)
        return True

    def cells(self, step: Step, mask: Any, envs: Any) -> list[bytes]:
        """Those of a checked step for `envs`, an index into the env axis."""
        values = jax.tree.leaves([getattr(step, name) for name, _ in self.packing.schema.recorded])
        values = [jax.random.key_data(x) if is_key(x) else x for x in values]
        values += [False if (flag := getattr(step, name)) is None else flag for name in FLAGS]
        cells = self._blank.copy()
        for i, x in enumerate((*values, True if mask is None else mask)):
            whole = np.zeros(self._leaves[i].shape, self._leaves[i].dtype)
            try:
                whole[envs] = np.asarray(x)
            except jax.errors.TracerArrayConversionError:
                raise TypeError(INSIDE_JIT) from None
            cells[2 * i] = whole.tobytes()
        return cells

    def words(self, steps: int, key: tuple[int, int]) -> np.ndarray:
        """The oldest `steps`, with room for one or for the most, so that few programs compile."""
        spare = bytes(4 * self.packing.width * ((1 if steps < 2 else self.room) - steps))
        cells = itertools.chain.from_iterable(self.waiting[:steps])
        return np.frombuffer(b"".join([struct.pack("3I", steps, *key), *cells, spare]), np.uint32)


def _as_words(leaf: Leaf) -> Leaf:
    """The leaf, or its key data."""
    return (
        Leaf((*leaf.shape, leaf.dtype.itemsize // 4), np.dtype(np.uint32)) if is_key(leaf) else leaf
    )
