"""One large array of unsigned integers, addressed by slot."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay import _xla


@dataclasses.dataclass(frozen=True)
class Sheet:
    """Gives each slot `size` elements. A row holds as many slots as it takes to waste little."""

    slots: int
    size: int
    dtype: Any

    @property
    def _shape(self) -> tuple[int, int]:
        """The width of a row, and the slots in it."""
        most = self.size + max(self.size // 10, min(self.size // 2, 6))
        widths = itertools.count(-(-self.size // _xla.ROW) * _xla.ROW, _xla.ROW)
        return next((w, w // self.size) for w in widths if w <= most * (w // self.size))

    @property
    def per_row(self) -> int:
        return self._shape[1]

    @property
    def _pitch(self) -> int:
        return self._shape[0] // self.per_row

    def zeros(self) -> Array:
        # Never a whole number of slots, so that `assert_in_place` can tell it from their contents.
        rows = _xla.padded_rows(self.slots // self.per_row + 1, self.dtype)
        return jnp.zeros((rows, self._shape[0]), self.dtype)

    def read(
        self, array: Array, slot: Array, start: int, stop: int, *, bulk: bool = False
    ) -> Array:
        """Elements `start` to `stop` of each slot: `[slot.size, stop - start]`."""
        if start == stop or not slot.size:
            return jnp.zeros((slot.size, stop - start), self.dtype)
        how: _xla.Reading = "bulk" if bulk else "scattered" if slot.ndim == 1 else "runs"
        with jax.named_scope(_xla.STORE_SCOPE):
            return _xla.gather(array, slot.ravel(), self._pitch, start, stop, how)

    def write(self, array: Array, slot: Array, start: int, values: Array) -> Array:
        """Writes `[N, n]` elements from `start` on, to distinct slots. -1 is skipped."""
        with jax.named_scope(_xla.STORE_SCOPE):
            return _xla.scatter(array, slot, self._pitch, start, values, "none")
