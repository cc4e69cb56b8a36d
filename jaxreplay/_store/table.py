"""A pytree per slot, kept as raw bits.

Small leaves share one sheet of words, so that a step costs one write and one gather. Large leaves
gain nothing from that, and get a sheet each. All are unsigned integers, which no backend rounds,
widens or canonicalises on the way.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._step import PyTree
from jaxreplay._store.casting import Leaf
from jaxreplay._store.schema import Field
from jaxreplay._store.sheet import Sheet
from jaxreplay._xla import is_key

_SMALLEST_APART = 513  # bytes


class Place(NamedTuple):
    """Where a leaf lives: in which sheet, and in which of a slot's elements there."""

    sheet: int
    start: int
    stop: int


Sheets = tuple[Array, ...]


def _unit(leaf: Leaf) -> np.dtype[Any]:
    """The unsigned integer that `leaf` is made of."""
    size = 4 if is_key(leaf) else leaf.dtype.itemsize // (2 if leaf.dtype.kind == "c" else 1)
    return np.dtype(f"uint{8 * size}")


def leaf_to_bits(x: Array, leaf: Leaf, rows: int, storage: Any) -> Array:
    if is_key(leaf):
        x = jax.random.key_data(x)
    elif leaf.dtype.kind == "c":
        x = jnp.stack([x.real, x.imag], axis=-1)
    unit = _unit(leaf)
    bits = x.astype(unit) if x.dtype == bool else lax.bitcast_convert_type(x, unit)
    bits = bits.reshape(rows, leaf.nbytes // unit.itemsize)
    spare = -leaf.nbytes % storage.itemsize // unit.itemsize
    return (jnp.pad(bits, ((0, 0), (0, spare))) if spare else bits).view(storage)


def leaf_from_bits(bits: Array, leaf: Leaf, leading: tuple[int, ...]) -> Array:
    """Reads `[rows, columns]` unsigned integers as a leaf for each row."""
    unit, shape = _unit(leaf), leading + leaf.shape
    bits = bits.view(unit)[:, : leaf.nbytes // unit.itemsize]
    if is_key(leaf):
        impl = jax.random.key_impl(jnp.zeros((), leaf.dtype))
        return jax.random.wrap_key_data(bits.reshape(*shape, leaf.dtype.itemsize // 4), impl=impl)
    if leaf.dtype.kind == "c":
        parts = lax.bitcast_convert_type(bits, jnp.finfo(leaf.dtype).dtype).reshape(*shape, 2)
        return lax.complex(parts[..., 0], parts[..., 1])
    x = bits != 0 if leaf.dtype == bool else lax.bitcast_convert_type(bits, leaf.dtype)
    return x.reshape(shape)


@dataclasses.dataclass(frozen=True)
class Table:
    """The layout of `slots` rows with named columns."""

    slots: int
    columns: tuple[tuple[str, Field], ...]

    @functools.cached_property
    def fields(self) -> dict[str, Field]:
        return dict(self.columns)

    @functools.cached_property
    def _plan(self) -> tuple[list[Sheet], dict[str, list[tuple[Leaf, Place]]]]:
        """The sheets, of which the first has the packed words, and each column's leaves."""
        cells: dict[str, list[tuple[Leaf, Place]]] = {name: [] for name in self.fields}
        apart, words = [], 0
        for name, field in self.columns:
            for leaf in field.leaves:
                size = leaf.nbytes // _unit(leaf).itemsize
                sheet = Sheet(self.slots, size, _unit(leaf))
                if leaf.nbytes >= _SMALLEST_APART:
                    apart.append(sheet)
                    place = Place(len(apart), 0, size)
                else:
                    place = Place(0, words, words := words + math.ceil(leaf.nbytes / 4))
                cells[name].append((leaf, place))
        return [Sheet(self.slots, words, np.dtype(np.uint32)), *apart], cells

    def zeros(self) -> Sheets:
        return tuple(sheet.zeros() for sheet in self._plan[0])

    def read(
        self, arrays: Sheets, slot: Array, names: Iterable[str], *, bulk: bool = False
    ) -> dict[str, PyTree]:
        """The named columns, behind the axes of `slot`. A slot out of range reads some row.

        Packed leaves share one gather. In `bulk` each has its own, which XLA drops if it is unused.
        """
        sheets, cells = self._plan[0], {name: self._plan[1][name] for name in names}
        packed = [place for row in cells.values() for _, place in row if place.sheet == 0]
        low = min((place.start for place in packed), default=0)
        high = low if bulk else max((place.stop for place in packed), default=0)
        words = sheets[0].read(arrays[0], slot, low, high)

        def cell(leaf: Leaf, place: Place) -> Array:
            sheet, start, stop = place
            if sheet or bulk:
                bits = sheets[sheet].read(arrays[sheet], slot, start, stop, bulk=bulk)
            else:
                bits = words[:, start - low : stop - low]
            return leaf_from_bits(bits, leaf, slot.shape)

        return {
            name: self.fields[name].treedef.unflatten(cell(*c) for c in row)
            for name, row in cells.items()
        }

    def write(self, arrays: Sheets, slot: Array, values: Mapping[str, Sequence[Any]]) -> Sheets:
        """Writes the leaves of the named columns, except `None`s, as `Sheet.write` does."""
        sheets, cells = self._plan
        pieces = [
            (place, leaf_to_bits(x, leaf, slot.size, sheets[place.sheet].dtype))
            for name, leaves in values.items()
            for (leaf, place), x in zip(cells[name], leaves, strict=True)
            if x is not None and place.start < place.stop
        ]
        runs: list[tuple[Place, list[Array]]] = []  # Neighbours are joined into one write.
        end = None
        for place, bits in sorted(pieces, key=lambda piece: piece[0]):
            if (place.sheet, place.start) != end:
                runs.append((place, []))
            runs[-1][1].append(bits)
            end = (place.sheet, place.stop)
        written = list(arrays)
        for (sheet, start, _), run in runs:
            written[sheet] = sheets[sheet].write(
                written[sheet], slot.ravel(), start, jnp.hstack(run)
            )
        return tuple(written)
