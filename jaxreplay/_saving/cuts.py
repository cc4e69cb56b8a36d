"""Where each env's steps are cut into chunks.

An env's `lag` is added to its step numbers first. It lines up envs that step at different rates, so
that they share as few chunks as envs in lockstep would.
"""

import numpy as np

from jaxreplay._saving.chunk import Chunk
from jaxreplay._store import Layout

_SMALL_CHUNK, _LARGE_CHUNK = 2**16, 2**23  # bytes
_FEW_CHUNKS, _MOST_CHUNKS = 32, 128


def chunk_length(layout: Layout) -> int:
    """Steps of each env in a chunk: a small share of the ring, in few files of a fair size."""
    ring, leaves = layout.ring, [x for _, f in layout.schema.recorded for x in f.leaves]
    row = ring.num_envs * (32 + sum(leaf.nbytes for leaf in leaves))
    length = min(max(ring.capacity // _FEW_CHUNKS, _SMALL_CHUNK // row), _LARGE_CHUNK // row)
    return min(max(length, -(-ring.capacity // _MOST_CHUNKS)), ring.capacity)


def _indexes(first: np.ndarray, stop: np.ndarray, lag: np.ndarray, length: int) -> list[int]:
    held = stop > first
    spans = set(zip((first + lag)[held] // length, (stop + lag - 1)[held] // length, strict=True))
    return sorted({index for low, high in spans for index in range(low, high + 1)})


def choose_lag(
    first: np.ndarray, stop: np.ndarray, last: np.ndarray | None, length: int
) -> np.ndarray:
    """Keeps the `last` lag, and with it the files, until it takes a quarter more chunks."""
    fresh = stop.max() - stop
    if last is None:
        return fresh
    kept, fewest = (len(_indexes(first, stop, lag, length)) for lag in (last, fresh))
    return last if kept <= fewest + fewest // 4 + 1 else fresh


def chunks_of(
    first_env: int, first: np.ndarray, stop: np.ndarray, lag: np.ndarray, length: int
) -> dict[int, Chunk]:
    """Empty chunks for each env's steps `first` to `stop`, by their index."""
    chunks = {}
    for index in _indexes(first, stop, lag, length):
        low = index * length - lag
        start, end = (np.clip(x, low, low + length) for x in (first, stop))
        chunks[index] = Chunk(first_env, np.where(end > start, start, 0), end - start, {})
    return chunks
