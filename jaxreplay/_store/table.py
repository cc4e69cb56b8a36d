"""A pytree per slot, kept in large arrays of bits.

Small leaves share one sheet of words, so that a step costs one write and one gather. Large leaves
gain nothing from that, and get a sheet each.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay import _xla
from jaxreplay._schema import Field, Leaf
from jaxreplay._store.bits import WORD, leaf_from_bits, leaf_to_bits, unit_of

_SMALLEST_APART = 513  # bytes

Sheets = tuple[Array, ...]
Columns = dict[str, Any]
"""A pytree for each name."""


class Sheet:
    """Gives each slot `size` elements. A row holds as many slots as it takes to waste little."""

    def __init__(self, slots: int, size: int, dtype: Any) -> None:
        most = size + max(size // 10, min(size // 2, 6))
        widths = itertools.count(-(-size // _xla.ROW) * _xla.ROW, _xla.ROW)
        width = next(w for w in widths if w <= most * (w // size))
        self.per_row, self.dtype = width // size, dtype
        self._pitch = width // self.per_row
        # Never a whole number of slots, so that `assert_in_place` can tell it from their contents.
        self._shape = _xla.padded_rows(slots // self.per_row + 1, dtype), width

    def zeros(self) -> Array:
        return jnp.zeros(self._shape, self.dtype)

    def read(self, array: Array, slot: Array, start: int, stop: int, bulk: bool = False) -> Array:
        """Elements `start` to `stop` of each slot: `[slot.size, stop - start]`."""
        if start == stop or not slot.size:
            return jnp.zeros((slot.size, stop - start), self.dtype)
        how: _xla.Reading = "bulk" if bulk else "scattered" if slot.ndim == 1 else "runs"
        with jax.named_scope(_xla.STORE_SCOPE):
            return _xla.gather(array, slot.ravel(), self._pitch, start, stop, how)

    def write(self, array: Array, slot: Array, start: int, values: Array) -> Array:
        """Writes `[slot.size, n]` elements from `start` on, to distinct slots. -1 is skipped."""
        with jax.named_scope(_xla.STORE_SCOPE):
            return _xla.scatter(array, slot.ravel(), self._pitch, start, values, "none")


class _Cell(NamedTuple):
    """Where a leaf lives: in which sheet, and in which of a slot's elements there."""

    sheet: int
    start: int
    stop: int
    leaf: Leaf


class Table:
    """`slots` rows with named columns. Its first sheet has the packed words."""

    def __init__(self, slots: int, fields: dict[str, Field]) -> None:
        self.fields, self._cells = fields, {name: list[_Cell]() for name in fields}
        apart, words = [], 0
        for name, field in fields.items():
            for leaf in field.leaves:
                if leaf.nbytes >= _SMALLEST_APART:
                    size = leaf.nbytes // unit_of(leaf).itemsize
                    apart.append(Sheet(slots, size, unit_of(leaf)))
                    cell = _Cell(len(apart), 0, size, leaf)
                else:
                    cell = _Cell(0, words, words := words + math.ceil(leaf.nbytes / 4), leaf)
                self._cells[name].append(cell)
        self._sheets = [Sheet(slots, words, WORD), *apart]

    def zeros(self) -> Sheets:
        return tuple(sheet.zeros() for sheet in self._sheets)

    def read(self, arrays: Sheets, slot: Array, names: Sequence[str], bulk: bool) -> Columns:
        """The named columns, behind the axes of `slot`. A slot out of range reads some row.

        Packed leaves share one gather. In `bulk` each has its own, which XLA drops if it is unused.
        """
        packed = [cell for name in names for cell in self._cells[name] if not (cell.sheet or bulk)]
        low = min((cell.start for cell in packed), default=0)
        high = max((cell.stop for cell in packed), default=0)
        words = self._sheets[0].read(arrays[0], slot, low, high)

        def value(cell: _Cell) -> Array:
            sheet, start, stop, leaf = cell
            if sheet or bulk:
                bits = self._sheets[sheet].read(arrays[sheet], slot, start, stop, bulk)
            else:
                bits = words[:, start - low : stop - low]
            return leaf_from_bits(bits, leaf, slot.shape)

        return {n: self.fields[n].treedef.unflatten(map(value, self._cells[n])) for n in names}

    def write(self, arrays: Sheets, slot: Array, values: Columns) -> Sheets:
        """Writes the leaves of the named columns, except `None`s, as `Sheet.write` does."""
        runs: list[tuple[int, int, list[Array]]] = []  # Neighbours are joined into one write.
        written, end = list(arrays), None
        given = [pair for n in values for pair in zip(self._cells[n], values[n], strict=True)]
        for (sheet, start, stop, leaf), x in sorted(given, key=lambda pair: pair[0][:3]):
            if x is not None and start < stop:
                if (sheet, start) != end:
                    runs.append((sheet, start, []))
                runs[-1][2].append(leaf_to_bits(x, leaf, slot.size, arrays[sheet].dtype))
                end = sheet, stop
        for sheet, start, run in runs:
            written[sheet] = self._sheets[sheet].write(written[sheet], slot, start, jnp.hstack(run))
        return tuple(written)
