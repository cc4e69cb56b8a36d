"""Divides a state's steps into chunks, and encodes a chunk as the tensors of a file."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from jaxreplay._saving.storage import require
from jaxreplay._schema import older_name, split_older
from jaxreplay._store import Layout

T = TypeVar("T")
Tensors = dict[str, np.ndarray]
Take = Callable[[np.ndarray], np.ndarray]

_MIN_CHUNK_BYTES = 2**16
_MAX_CHUNK_BYTES = 2**23
_TARGET_CHUNKS = 32
_MAX_CHUNKS = 128
_MAX_OFFLOADED_BYTES = 2**25


def same_rows(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Compares rows bitwise, so that NaN equals NaN."""
    width = math.prod(a.shape[1:])
    bits = f"u{math.gcd(width * a.itemsize, 8)}"
    a, b = (np.ascontiguousarray(x).reshape(len(x), width).view(bits) for x in (a, b))
    return (a == b).all(-1)


def predicted(tensors: Iterable[str]) -> Iterator[tuple[str, dict[str, str], int]]:
    """Yields the fields that are written only in rows where they differ from another field.

    With each come the names of its leaves, mapped to the other's, and by how many rows that one is
    shifted. A field comes after the one that predicts it.
    """
    fields = [("next_obs", "obs", -1)]
    for back in range(1, 1 + max((split_older(name)[0] for name in tensors), default=0)):
        newer = older_name(back - 1, "obs")
        fields += [(older_name(back, "obs"), newer, 1), (older_name(back, "next_obs"), newer, 0)]
    for field, source, shift in fields:
        if leaves := {x: source + x.removeprefix(field) for x in tensors if x.startswith(field)}:
            yield field, leaves, shift


def decoder(is_own: np.ndarray, own: Take, source: Take, shift: int) -> Take:
    """Returns a reader of a predicted leaf's rows, from readers of its own rows and its source."""
    position = np.cumsum(is_own) - 1

    def take(rows: np.ndarray) -> np.ndarray:
        mine = is_own[rows]
        written = own(position[rows[mine]])
        out = np.empty((len(rows), *written.shape[1:]), written.dtype)
        out[mine], out[~mine] = written, source(rows[~mine] - shift)
        return out

    return take


@dataclasses.dataclass(frozen=True)
class Chunk:
    """A file's steps, env by env. Env `first_env + e` has `count[e]` of them, from `start[e]`."""

    first_env: int
    start: np.ndarray
    count: np.ndarray
    tensors: Tensors = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def _first_row(self) -> np.ndarray:
        return np.cumsum(self.count) - self.count

    @functools.cached_property
    def ids(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's env, and its step number over the env's lifetime."""
        env = np.repeat(np.arange(len(self.count)), self.count)
        return env + self.first_env, np.arange(len(env)) + (self.start - self._first_row)[env]

    def rows(self, env: np.ndarray, number: np.ndarray) -> np.ndarray:
        """Returns the row of each step, or -1 if it is not in this chunk."""
        local = np.clip(env - self.first_env, 0, len(self.count) - 1)
        offset = number - self.start[local]
        found = (local == env - self.first_env) & (offset >= 0) & (offset < self.count[local])
        return np.where(found, self._first_row[local] + offset, -1)

    @functools.cached_property
    def ids_hash(self) -> str:
        """Identifies which steps the chunk contains, regardless of their values."""
        numbers = np.concatenate([[self.first_env], self.start, self.count]).astype("<i8")
        return hashlib.sha256(numbers.tobytes()).hexdigest()[:16]

    def encode(self) -> Tensors:
        tensors = self.tensors | {"start": self.start, "count": self.count}
        for field, leaves, shift in predicted(self.tensors):
            differs = np.ones(self.count.sum(), bool)
            here, there = {1: np.s_[1:, :-1], 0: np.s_[:, :], -1: np.s_[:-1, 1:]}[shift]
            same = [
                same_rows(self.tensors[a][here], self.tensors[b][there]) for a, b in leaves.items()
            ]
            differs[here] = ~np.all(same, 0)
            tensors |= {f"own_{field}": differs} | {x: self.tensors[x][differs] for x in leaves}
        return tensors

    @staticmethod
    def decode(first_env: int, tensors: Tensors) -> "Chunk":
        start = tensors.pop("start")
        count = tensors.pop("count")
        for field, leaves, shift in predicted(tensors):
            is_own = tensors.pop(f"own_{field}")
            for name, source in leaves.items():
                own, other = (tensors[x].__getitem__ for x in (name, source))
                tensors[name] = decoder(is_own, own, other, shift)(np.arange(len(is_own)))
        return Chunk(first_env, start, count, tensors)


def chunk_length(layout: Layout, is_offloaded: bool = False) -> int:
    """Returns the steps per env in a chunk, trading the size of files against their number."""
    ring = layout.ring
    leaves = [leaf for _, field in layout.given.recorded for leaf in field.leaves]
    row_bytes = ring.num_envs * (32 + sum(leaf.nbytes for leaf in leaves))
    length = max(ring.capacity // _TARGET_CHUNKS, _MIN_CHUNK_BYTES // row_bytes)
    length = min(length, _MAX_CHUNK_BYTES // row_bytes)
    length = min(max(length, -(-ring.capacity // _MAX_CHUNKS)), ring.capacity)
    # The store may be far larger than memory, and so may a share of it.
    return min(length, max(_MAX_OFFLOADED_BYTES // row_bytes, 1)) if is_offloaded else length


def _indexes(first: np.ndarray, stop: np.ndarray, lag: np.ndarray, length: int) -> list[int]:
    used = stop > first
    spans = set(zip((first + lag)[used] // length, (stop + lag - 1)[used] // length, strict=True))
    return sorted({index for low, high in spans for index in range(low, high + 1)})


def choose_lag(
    first: np.ndarray, stop: np.ndarray, previous: np.ndarray | None, length: int
) -> np.ndarray:
    """Returns the offset that is added to each env's step numbers before dividing them into chunks.

    It aligns envs that step at different rates, so that they need fewer chunks. A new lag rewrites
    every file, so the `previous` one is kept until it needs a quarter more chunks.
    """
    aligned = stop.max() - stop
    if previous is None:
        return aligned
    kept, fewest = (len(_indexes(first, stop, lag, length)) for lag in (previous, aligned))
    return previous if kept <= fewest + fewest // 4 + 1 else aligned


def split_steps(
    first_env: int, first: np.ndarray, stop: np.ndarray, lag: np.ndarray, length: int
) -> dict[int, Chunk]:
    """Divides each env's steps `first` to `stop` into chunks without tensors, keyed by index."""
    chunks = {}
    for index in _indexes(first, stop, lag, length):
        low = index * length - lag
        start, end = (np.clip(x, low, low + length) for x in (first, stop))
        chunks[index] = Chunk(first_env, np.where(end > start, start, 0), end - start)
    return chunks


def with_progress_bar(chunks: Iterable[T], total: int, label: str, progress: bool) -> Iterable[T]:
    if not progress:
        return chunks
    return require("tqdm.auto", "progress=True").tqdm(chunks, label, total, unit="chunk")
