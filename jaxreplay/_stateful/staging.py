"""Steps gathered on the host, so that many adds and a sample cost one call and one transfer."""

import dataclasses
import functools
import itertools
import struct
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxreplay._schema import FLAGS, Leaf, Schema, cast
from jaxreplay._stateful.owner import refuse_tracing
from jaxreplay._step import Step
from jaxreplay._store import leaf_from_bits
from jaxreplay._xla import is_key

_MOST_STEPS, _MOST_BYTES = 64, 2**18

HEADER = 3
"""The words before the steps: how many wait, and a key."""


@dataclasses.dataclass(frozen=True)
class Packing:
    """Lays one add, for all envs, into words: a cell for each leaf of the step, and the mask."""

    schema: Schema
    envs: tuple[int, ...]

    @functools.cached_property
    def tree(self) -> tuple[Step, Leaf]:
        fields, flag = {name: f.tree for name, f in self.schema.recorded}, Leaf((), np.dtype(bool))
        one = Step(**{"obs": None} | fields | dict.fromkeys(FLAGS, flag)), flag
        return jax.tree.map(lambda leaf: Leaf(self.envs + leaf.shape, leaf.dtype), one)

    @functools.cached_property
    def sizes(self) -> list[int]:
        """The words of each cell."""
        return [-(-leaf.nbytes // 8) * 2 for leaf in jax.tree.leaves(self.tree)]

    def unpack(self, words: Array, cuts: bool) -> tuple[Step, Array]:
        """The step and its mask. Unless `cuts`, no step has `first`, and none is looked for."""
        cells = (words[None, a:b] for a, b in itertools.pairwise(np.cumsum([0, *self.sizes])))
        step, mask = jax.tree.map(lambda leaf: leaf_from_bits(next(cells), leaf, ()), self.tree)
        return step if cuts else step.replace(first=None), mask


class Staging:
    """The steps that wait for the next compiled call, each as the bytes of its cells.

    A step joins them by one `append`, which no thread or signal can cut in two.
    """

    def __init__(self, packing: Packing) -> None:
        self.packing, self.cuts, self.waiting = packing, False, list[list[bytes]]()
        self._leaves = jax.tree.leaves(packing.tree)
        self._structure: Any = jax.tree.structure(packing.tree)
        self._bytes = 4 * sum(packing.sizes)
        self.room = max(1, min(_MOST_STEPS, _MOST_BYTES // self._bytes))
        self._blank = [bytes(4 * size) for size in packing.sizes]
        self._blank[-1] = b"\1" * len(self._blank[-1])  # Only the mask is true.
        self._forms: dict[Any, list[tuple[int, Leaf]]] = {}

    def put_plain(self, step: Any, mask: Any) -> bool:
        """Stages a step of a form that `cells` has seen, if it is made of NumPy values that fit.

        It raises no error, and needs neither the lock nor signals held back, which a Python loop
        would pay for at each add.
        """
        values, form = jax.tree_util.tree_flatten((step, mask))
        if (places := self._forms.get(form)) is None:
            return False
        cells = self._blank.copy()
        for x, (at, leaf) in zip(values, places, strict=True):
            if not (type(x) is np.ndarray and x.dtype == leaf.dtype and x.shape == leaf.shape):
                if not (type(x) in (np.ndarray, bool, int, float) or isinstance(x, np.generic)):
                    return False
                try:
                    x = cast("", x, (), leaf)
                except (TypeError, ValueError):
                    return False
            cells[at] = x.tobytes().ljust(len(cells[at]), b"\0")
        self.waiting.append(cells)
        return True

    def cells(self, step: Step, mask: Any, envs: Any) -> list[bytes]:
        """Those of a checked step for `envs`, an index into the env axis."""
        leaves, given = self._leaves, self._structure.flatten_up_to((step, mask))
        self.cuts |= step.first is not None
        form = jax.tree.structure((step.extras if self.packing.schema.plain else step, mask))
        self._forms[form] = [(at, leaf) for at, leaf in enumerate(leaves) if given[at] is not None]
        cells = self._blank.copy()
        for at, x in enumerate((*given[:-1], np.True_ if mask is None else mask)):
            if x is not None:
                words = np.asarray(refuse_tracing(jax.random.key_data(x) if is_key(x) else x))
                whole = np.zeros(leaves[at].shape + words.shape[x.ndim :], words.dtype)
                whole[envs] = words
                cells[at] = whole.tobytes().ljust(len(cells[at]), b"\0")
        return cells

    def words(self, steps: int, key: tuple[int, int]) -> np.ndarray:
        """The oldest `steps`, with room for one or for the most, so that few programs compile."""
        spare = bytes(self._bytes * ((1 if steps < 2 else self.room) - steps))
        cells = itertools.chain.from_iterable(self.waiting[:steps])
        return np.frombuffer(b"".join([struct.pack("3I", steps, *key), *cells, spare]), np.uint32)
