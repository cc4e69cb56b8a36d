"""`Slots`: rings that one thread writes while others read them, with no lock between them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxreplay._external.rings import HostRing


class Frame(NamedTuple):
    """What a slot had before it was overwritten: its reference, and the bytes of each leaf."""

    reference: int
    rows: dict[str, np.ndarray]


Displaced = dict[int, Frame]
"""By slot."""


class Slots:
    """A ring for each leaf of one field, and the reference of the frame that each slot has now.

    A frame that is still needed is set aside before its slot is written. So a reader always finds
    it, and a write that fails or is never committed loses nothing.
    """

    def __init__(self, rings: dict[str, HostRing], count: int) -> None:
        self.rings = rings
        self._references = np.zeros(count, np.uint32)
        self._committed = np.zeros(count, np.uint32)
        self._displaced: Displaced = {}

    def of(self, references: np.ndarray) -> np.ndarray:
        return np.fmod(references - 1, len(self._references) - 1) + 1  # 0 stays 0.

    def read(self, path: str, references: np.ndarray, kept: Displaced) -> np.ndarray:
        """Returns the `[N, bytes]` rows of a leaf. `kept` has what `commit` gave this reader."""
        slots = self.of(references)
        rows = self.rings[path].read(slots)
        # Checked after the read, since a writer changes a slot's reference before its bytes.
        for i in np.flatnonzero(self._references[slots] != references).tolist():
            frames = (found.get(slots[i]) for found in (self._displaced, kept))
            if not (frame := next((x for x in frames if x and x.reference == references[i]), None)):
                raise ValueError(
                    f"A step refers to a frame of {path!r} that was never stored. A view must "
                    "have computed with that leaf, which it may only select and arrange."
                )
            rows[i] = frame.rows[path]
        return rows

    @contextlib.contextmanager
    def overwriting(
        self, references: np.ndarray, is_needed: Callable[[np.ndarray], np.ndarray]
    ) -> Iterator[None]:
        """Inside, the caller writes the rings at the distinct slots of `[N]` new references."""
        slots = self.of(references)
        old = self._committed[slots]
        saved = slots[(old > 0) & (old == self._references[slots]) & is_needed(old)]
        for ring in self.rings.values():
            ring.check()
        if len(saved):
            rows = {path: ring.read(saved) for path, ring in self.rings.items()}
            for i, slot in enumerate(saved.tolist()):
                own = {path: x[i].copy() for path, x in rows.items()}
                self._displaced[slot] = Frame(self._committed[slot], own)
        self._references[slots] = 0
        yield
        self._references[slots] = references

    def commit(self, references: np.ndarray, give: Callable[[Displaced], None]) -> None:
        """Makes a write final, and gives away the frames that it set aside."""
        slots = self.of(references)
        self._committed[slots] = self._references[slots]
        if self._displaced:
            frames = {x: self._displaced[x] for x in self._displaced.keys() & slots.tolist()}
            give(frames)  # Before they are dropped, since a reader looks here first.
            for slot in frames:
                del self._displaced[slot]
