"""A pytree per slot, kept in large arrays of bits.

Small leaves share one backing array of words, so that a step costs one write and one gather. But
splitting what was gathered is a second pass, so large leaves get an array each. So do observations
that are read in long runs, which have few cache misses to save.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay import _xla
from jaxreplay._schema import Field, Leaf
from jaxreplay._store.bits import (
    WORD,
    leaf_from_bits,
    leaf_to_bits,
    pack_booleans,
    refuse_gradients,
    unit_of,
    unpack_booleans,
)

# The fewest bytes of a leaf that gets its own array. An observation's may be fewer: only appending
# writes it, so its gather need not be ordered before a `write`, and can be fused with its masking.
_SEPARATE = 513
_SEPARATE_OBS = 257
_SEPARATE_OBS_IN_RUNS = 32
_OBS = ("obs", "next_obs")

_FEWEST_BITS = 32

BackingArrays = tuple[Array, ...]
Columns = dict[str, Any]
"""A pytree for each name."""

WORD_FIELD = Field.single((), jnp.uint32)


class Packing:
    """Gives each slot `size` elements of a backing array, with several slots in a row."""

    def __init__(self, slots: int, size: int, dtype: Any) -> None:
        most = size + max(size // 10, min(size // 2, 6))
        widths = itertools.count(-(-size // _xla.ROW) * _xla.ROW, _xla.ROW)
        width = next(w for w in widths if w <= most * (w // size))
        self.per_row = width // size
        self.dtype = dtype
        self._pitch = width // self.per_row
        # With the spare row, `assert_in_place` can tell this array from a batch of all slots.
        self._shape = _xla.padded_rows(slots // self.per_row + 1, dtype), width

    def zeros(self) -> Array:
        return jnp.zeros(self._shape, self.dtype)

    def read(
        self, array: Array, slot: Array, start: int, stop: int, how: Any = None, fuse: bool = False
    ) -> Array:
        """Elements `start` to `stop` of each slot: `[slot.size, stop - start]`."""
        if start == stop or not slot.size:
            return jnp.zeros((slot.size, stop - start), self.dtype)
        how = how or ("scattered" if slot.ndim == 1 else "runs")
        with jax.named_scope(_xla.STORE_SCOPE):
            return _xla.gather(array, slot.ravel(), self._pitch, start, stop, how, fuse)

    def write(self, array: Array, slot: Array, start: int, values: Array) -> Array:
        """Writes `[slot.size, n]` elements from `start` on, to distinct slots. -1 is skipped."""
        with jax.named_scope(_xla.STORE_SCOPE):
            return _xla.scatter(array, slot.ravel(), self._pitch, start, values, "none")


def _as_stored(leaf: Leaf) -> Leaf:
    """A large boolean leaf takes a bit for each value."""
    is_packed = leaf.dtype == bool and leaf.nbytes >= _FEWEST_BITS
    return Leaf((-(-leaf.nbytes // 8),), np.dtype(np.uint8)) if is_packed else leaf


class _Cell(NamedTuple):
    """Where a leaf lives: in which backing array, and in which of a slot's elements there."""

    array: int
    start: int
    stop: int
    leaf: Leaf


class Table:
    """`slots` rows with named columns. Its first backing array has the packed words."""

    def __init__(self, slots: int, fields: dict[str, Field], long_runs: bool = False) -> None:
        self.fields = fields
        self._cells = {name: list[_Cell]() for name in fields}
        separate = []
        words = 0
        for name, field in fields.items():
            smallest = _SEPARATE
            if name in _OBS:
                smallest = _SEPARATE_OBS_IN_RUNS if long_runs else _SEPARATE_OBS
            for given in field.leaves:
                leaf = _as_stored(given)
                if leaf.nbytes >= smallest:
                    size = leaf.nbytes // unit_of(leaf).itemsize
                    separate.append(Packing(slots, size, unit_of(leaf)))
                    cell = _Cell(len(separate), 0, size, given)
                else:
                    cell = _Cell(0, words, words := words + math.ceil(leaf.nbytes / 4), given)
                self._cells[name].append(cell)
        self._packings = [Packing(slots, words, WORD), *separate]
        self.has_separate_obs = any(cell.array for cell in self._cells.get("obs", ()))

    def zeros(self) -> BackingArrays:
        return tuple(packing.zeros() for packing in self._packings)

    def read(
        self,
        arrays: BackingArrays,
        slot: Array,
        names: Sequence[str],
        how: _xla.Access | None = None,
        keep: Array | None = None,
    ) -> Columns:
        """The named columns, behind the axes of `slot`. A slot out of range reads some row.

        Packed leaves share one gather. In "bulk" or "apart" each has its own, which XLA can drop.
        Booleans are false where `keep` is: on a CPU, masking their bits is several times as fast.
        """
        apart = how in ("bulk", "apart")
        packed = [cell for name in names for cell in self._cells[name] if not (cell.array or apart)]
        low = min((cell.start for cell in packed), default=0)
        high = max((cell.stop for cell in packed), default=0)
        words = self._packings[0].read(arrays[0], slot, low, high, how)

        def value(name: str, cell: _Cell) -> Array:
            array, start, stop, leaf = cell
            if array or apart:
                bits = self._packings[array].read(
                    arrays[array], slot, start, stop, how, name in _OBS
                )
            else:
                bits = words[:, start - low : stop - low]
            if keep is not None and leaf.dtype == bool:
                bits = jnp.where(keep.reshape(-1, 1), bits, 0)
            if (stored := _as_stored(leaf)) == leaf:
                return leaf_from_bits(bits, leaf, slot.shape)
            booleans = unpack_booleans(leaf_from_bits(bits, stored, (slot.size,)), leaf.nbytes)
            return booleans.reshape(slot.shape + leaf.shape)

        return {
            n: self.fields[n].treedef.unflatten(value(n, c) for c in self._cells[n]) for n in names
        }

    def write(self, arrays: BackingArrays, slot: Array, values: Columns) -> BackingArrays:
        """Writes the leaves of the named columns, except `None`s, as `Packing.write` does."""
        values = refuse_gradients(values)
        runs: list[tuple[int, int, list[Array]]] = []  # Neighbours are joined into one write.
        written = list(arrays)
        end = None
        given = [pair for n in values for pair in zip(self._cells[n], values[n], strict=True)]
        for (array, start, stop, leaf), x in sorted(given, key=lambda pair: pair[0][:3]):
            if x is not None and start < stop:
                if (array, start) != end:
                    runs.append((array, start, []))
                if (stored := _as_stored(leaf)) != leaf:
                    x = pack_booleans(x.reshape(slot.size, leaf.nbytes))
                runs[-1][2].append(leaf_to_bits(x, stored, slot.size, arrays[array].dtype))
                end = array, stop
        for array, start, run in runs:
            written[array] = self._packings[array].write(
                written[array], slot, start, jnp.hstack(run)
            )
        return tuple(written)
