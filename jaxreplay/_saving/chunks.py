"""Divides a state's steps into chunks, and copies or fingerprints a chunk on the device."""

import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._external.offload import OffloadedLeaves
from jaxreplay._external.references import is_reference
from jaxreplay._ops import snapshot
from jaxreplay._ops.op import Parts
from jaxreplay._saving import description
from jaxreplay._saving.storage import require
from jaxreplay._state import State
from jaxreplay._step import StepId
from jaxreplay._store import Layout
from jaxreplay._xla import is_key

T = TypeVar("T")
Tensors = dict[str, np.ndarray]

_MIN_CHUNK_BYTES = 2**16
_MAX_CHUNK_BYTES = 2**23
_TARGET_CHUNKS = 32
_MAX_CHUNKS = 128
_MAX_OFFLOADED_BYTES = 2**25

# Part of the format: with other constants, a run would reject its own earlier saves.
_POSITION_FACTOR = np.uint32(0x9E3779B1)
_ROUND_FACTORS = np.array([0x85EBCA6B, 0xC2B2AE35, 0x27D4EB2F], np.uint32)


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
    for back in itertools.count(1):
        if not any(name.startswith(f"back{back}:") for name in tensors):
            break
        newer = f"back{back - 1}:obs" if back > 1 else "obs"
        fields += [(f"back{back}:obs", newer, 1), (f"back{back}:next_obs", newer, 0)]
    for field, source, shift in fields:
        if leaves := {x: source + x.removeprefix(field) for x in tensors if x.startswith(field)}:
            yield field, leaves, shift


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
            differs = tensors.pop(f"own_{field}")
            for name, source in leaves.items():
                rows = np.roll(tensors[source], shift, axis=0)
                rows[differs] = tensors[name]
                tensors[name] = rows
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


def with_progress_bar(chunks: list[T], label: str, progress: bool) -> Iterable[T]:
    if not progress:
        return chunks
    return require("tqdm.auto", "progress=True").tqdm(chunks, desc=label, unit="chunk")


class Source(NamedTuple):
    """The steps of one shard: a state, and the leaves that are kept outside it."""

    parts: Parts
    state: State
    external: OffloadedLeaves | None
    first_env: int

    @property
    def layout(self) -> Layout:
        return (self.external or self.state).layout

    def leaves(self, id: StepId, mask: Any) -> dict[str, Any]:
        """The tensors of the steps in `mask`. Other rows have any values."""
        found = snapshot.steps(self.parts, self.state, id, self.first_env)
        if self.external:
            masked = functools.partial(_only_in, mask)
            found = jax.tree.map(masked, found, is_leaf=is_reference)
            found = self.external.resolve(found, stacks=False)
        schema = self.layout.schema
        named: dict[str, Array] = {}
        for field, tree in found.items():
            # Older frames, such as `back1:obs`, have `None` for the leaves that are not stacked.
            leaves = (
                schema.fields["obs"].flatten(field, tree) if ":" in field else jax.tree.leaves(tree)
            )
            named |= dict(zip(schema.names(field), leaves, strict=True))
        return {name: x for name, x in named.items() if x is not None}


def _only_in(mask: np.ndarray, node: Any) -> Any:
    if not is_reference(node):
        return node
    return jax.tree.map(lambda code: (np.asarray(code).T * mask.T).T, node)


def fetch(source: Source, chunk: Chunk, length: int, mask: Any = True) -> Tensors:
    """Copies `chunk`, of at most `length` steps per env, to the host.

    `mask` says which of its rows are stored, if not all are.
    """
    env, number = chunk.ids
    padding = (0, length * len(chunk.count) - len(env))  # A fixed shape compiles once.
    id = StepId(
        np.pad(env - source.first_env, padding).astype(np.int32),
        np.pad(number, padding).astype(np.uint32),
    )
    leaves = source.leaves(id, np.pad(np.broadcast_to(mask, env.shape), padding))
    return {name: description.to_tensor(x)[: len(env)] for name, x in leaves.items()}


def fingerprint(source: Source, chunk: Chunk, length: int) -> Callable[[], dict[str, str]]:
    """Starts hashing `chunk` on the device. The returned function waits for 64 bits per tensor."""
    t, env = np.indices((length, len(chunk.count)), np.int32)
    rows = StepId(env, (chunk.start + t).astype(np.uint32)), t < chunk.count
    sums = _hash(source.leaves(*rows), rows[1]) if source.external else _hash_steps(source, *rows)
    return lambda: {name: "{:08x}{:08x}".format(*x) for name, x in jax.device_get(sums).items()}


@jax.jit
def _hash_steps(source: Source, id: StepId, mask: Array) -> dict[str, Array]:
    return _hash(source.leaves(id, mask), mask)


@jax.jit
def _hash(leaves: dict[str, Array], mask: Array) -> dict[str, Array]:
    rows = {name: x.reshape(mask.size, *x.shape[2:]) for name, x in leaves.items()}
    return {name: _hash_words(_words(x), mask.ravel()) for name, x in rows.items()}


def _words(x: Array) -> Array:
    """Returns the bits of each row, as `[rows, words]` of uint32."""
    if is_key(x):
        x = jax.random.key_data(x)
    elif x.dtype.kind == "c":
        x = jnp.stack([x.real, x.imag], axis=-1)
    unit = np.dtype(f"uint{8 * min(x.dtype.itemsize, 4)}")
    x = x.astype(unit) if x.dtype == bool else lax.bitcast_convert_type(x, unit)
    x = x.reshape(len(x), math.prod(x.shape[1:]))
    pieces = 4 // unit.itemsize
    x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % pieces)))
    shifted = [
        piece.astype(jnp.uint32) << (8 * unit.itemsize * i)
        for i, piece in enumerate(jnp.split(x, pieces, axis=1))
    ]
    return functools.reduce(jnp.bitwise_or, shifted)


def _hash_words(words: Array, mask: Array) -> Array:
    """Mixes each word with its position, and returns two sums over the rows in `mask`.

    The mixing is invertible, so changing one word always changes the first sum. It is nonlinear, so
    several changes cancel only by chance. Integer sums are the same on every backend.
    """
    row, column = (lax.broadcasted_iota(jnp.uint32, words.shape, axis) for axis in (0, 1))
    x = words + (row * np.uint32(words.shape[1]) + column) * _POSITION_FACTOR
    for factor in _ROUND_FACTORS:
        x = (x ^ x >> 16) * factor
    x = jnp.where(mask[:, None], x ^ x >> 16, 0)
    terms = (x, x * (x >> 16 | x << 16 | 1))
    zeros = (np.uint32(0), np.uint32(0))
    # One reduction needs no temporary buffer, and on a CPU is several times as fast as two.
    return jnp.stack(lax.reduce(terms, zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), (0, 1)))
