"""Copies a chunk of a state to the host, or fingerprints it on the device."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._arrays import memory
from jaxreplay._arrays.indexing import iota, unsigned
from jaxreplay._external.references import is_reference
from jaxreplay._external.store import Lease
from jaxreplay._ops import snapshot
from jaxreplay._ops.op import Parts
from jaxreplay._ops.write import empty
from jaxreplay._saving import description
from jaxreplay._saving.chunks import Chunk, Tensors, chunk_length
from jaxreplay._schema import Schema, split_older
from jaxreplay._state import State
from jaxreplay._step import StepId
from jaxreplay._store import Layout
from jaxreplay._xla import as_bits, is_key

# Part of the format: with other constants, a run would reject its own earlier saves.
_POSITION_FACTOR = np.uint32(0x9E3779B1)
_ROUND_FACTORS = np.array([0x85EBCA6B, 0xC2B2AE35, 0x27D4EB2F], np.uint32)

Fingerprints = dict[str, str]
"""64 bits for each tensor."""


class Shard(NamedTuple):
    """The steps of one device: a state, and a lease of the leaves that are kept outside it.

    Attributes:
        layout: That of a state that has all the leaves.
    """

    parts: Parts
    state: State
    lease: Lease
    layout: Layout
    first_env: int

    @property
    def chunk_length(self) -> int:
        return chunk_length(self.layout, self.lease.is_needed)

    def _arguments(self, chunk: Chunk) -> tuple[Any, ...]:
        start, count = chunk.start.astype(np.uint32), chunk.count.astype(np.int32)
        return self.parts, self.state, np.int32(self.first_env), start, count

    def copy(self, chunk: Chunk, length: int, only_priorities: bool = False) -> "Copy":
        """`chunk` has at most `length` steps per env. One `length` compiles once."""
        found = _gather(*self._arguments(chunk), length, only_priorities)
        mask = np.arange(length) < chunk.count[:, None]
        return Copy(jax.device_get(found), mask, self.lease, self.layout.schema)

    def fingerprint(self, chunk: Chunk) -> Callable[[], Fingerprints]:
        """Starts hashing `chunk` on the device. The returned function waits for the result."""
        return functools.partial(_as_text, _hash_steps(*self._arguments(chunk), self.chunk_length))

    def compile(self) -> None:
        """Compiles what a save runs. It reads no array, so the state may have been donated."""
        zeros = np.zeros(self.layout.ring.num_envs, np.int64)
        arguments = self._arguments(Chunk(self.first_env, zeros, zeros))
        length = self.chunk_length
        programs = [snapshot.counters.lower(self.parts, self.state)]
        programs.append(_gather.lower(*arguments, length, False))
        if self.layout.history:
            programs.append(_gather.lower(*arguments, self.layout.history + 1, False))
        if self.lease.is_needed:
            whole = empty.eval_shape(self.layout, self.parts)
            found = _gather.eval_shape(self.parts, whole, *arguments[2:], length, False)
            mask = np.zeros((len(zeros), length), bool)
            programs.append(_hash_copy.lower(_by_name(self.layout.schema, found), mask))
        else:
            programs.append(_hash_steps.lower(*arguments, length))
            if "masses" in self.state.entries:
                programs.append(_gather.lower(*arguments, length, True))
        for program in programs:
            program.compile()


@dataclasses.dataclass
class Copy:
    """`[E, length]` steps on the host, of which those in `mask` are real.

    Leaves that are kept outside the state are read only when they are needed.
    """

    found: dict[str, Any]
    mask: np.ndarray
    lease: Lease
    schema: Schema

    @property
    def nbytes(self) -> int:
        return memory.nbytes(self.found)

    @functools.cached_property
    def _leaves(self) -> dict[str, Any]:
        def real(node: Any) -> Any:
            if not is_reference(node):
                return node
            return jax.tree.map(lambda code: (code.T * self.mask.T).T, node)

        found = jax.tree.map(real, self.found, is_leaf=is_reference)
        return _by_name(self.schema, self.lease.resolve(found, stacks=False))

    def fingerprints(self) -> Fingerprints:
        return _as_text(_hash_copy(self._leaves, self.mask))

    def tensors(self) -> Tensors:
        """The real steps, env by env."""
        rows = slice(None) if self.mask.all() else self.mask.ravel()
        tensors = {name: description.to_tensor(x) for name, x in self._leaves.items()}
        return {name: x.reshape(self.mask.size, *x.shape[2:])[rows] for name, x in tensors.items()}


def _by_name(schema: Schema, found: dict[str, Any]) -> dict[str, Any]:
    named: dict[str, Array] = {}
    for field, tree in found.items():
        # Older frames have `None` for the leaves that are not stacked.
        leaves = (
            schema.fields["obs"].flatten(field, tree)
            if split_older(field)[0]
            else jax.tree.leaves(tree)
        )
        named |= dict(zip(schema.names(field), leaves, strict=True))
    return {name: x for name, x in named.items() if x is not None}


def _as_text(sums: dict[str, Array]) -> Fingerprints:
    return {name: "{:08x}{:08x}".format(*x) for name, x in jax.device_get(sums).items()}


@functools.partial(jax.jit, static_argnums=(5, 6))
def _gather(
    parts: Parts, state: State, first_env: Any, start: Array, _: Array, length: int, only: bool
) -> dict[str, Any]:
    shape = len(start), length
    id = StepId(iota(shape), start[:, None] + unsigned(iota(shape, 1)))
    found = snapshot.steps(parts, state, id, first_env)
    return {name: x for name, x in found.items() if name in snapshot.PRIORITIES or not only}


@functools.partial(jax.jit, static_argnums=5)
def _hash_steps(
    parts: Parts, state: State, first_env: Any, start: Array, count: Array, length: int
) -> dict[str, Array]:
    t = iota((length, len(start)))
    found = snapshot.steps(
        parts, state, StepId(iota(t.shape, 1), start[None] + unsigned(t)), first_env
    )
    return _hash(_by_name(state.layout.schema, found), t < count[None])


@jax.jit
def _hash_copy(leaves: dict[str, Array], mask: Array) -> dict[str, Array]:
    by_time = jax.tree.map(lambda x: x.swapaxes(0, 1), as_bits(leaves))
    return _hash(by_time, mask.T)


def _hash(leaves: dict[str, Array], mask: Array) -> dict[str, Array]:
    """The leaves are `[length, E, ...]`."""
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
