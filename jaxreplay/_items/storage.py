"""Items in slots, with one array for each leaf. A state has them as `data` and `dtypes`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._arrays import memory
from jaxreplay._arrays.indexing import clear_unless, iota, take, zero_unless
from jaxreplay._ops import inputs
from jaxreplay._sample import Sample
from jaxreplay._schema import Field, check_limits
from jaxreplay._step import PyTree, StepId, valid_where
from jaxreplay._store import refuse_gradients
from jaxreplay._xla import after, as_bits, materialized


def zeros(capacity: int, example: PyTree) -> tuple[PyTree, dict[str, Array]]:
    """Returns `data`, and as `dtypes` a zero for each leaf that is stored as bits, by position."""
    check_limits(example)
    if not (field := Field.of("example", example)).leaves:
        raise ValueError("example has no array. Give one item.")
    if not isinstance(probe := jax.device_put(0), jax.core.Tracer):
        nbytes = capacity * sum(leaf.nbytes for leaf in field.leaves)
        what = f"A store of {capacity:,} items"
        memory.require(min(probe.devices(), key=lambda x: x.id), nbytes, what, "Lower capacity.")
    given = [jnp.zeros(1, leaf.dtype) for leaf in field.leaves]
    stored = as_bits(given)
    data = [
        jnp.zeros((capacity, *x.shape), y.dtype) for x, y in zip(field.leaves, stored, strict=True)
    ]
    dtypes = {str(i): x for i, x in enumerate(given) if x.dtype != stored[i].dtype}
    return field.treedef.unflatten(data), dtypes


def as_items(state: Any, data: PyTree) -> PyTree:
    """Gives rows of `state.data` the dtypes that they were added with."""
    leaves, structure = jax.tree.flatten(data)
    for position, like in state.dtypes.items():
        leaves[int(position)] = leaves[int(position)].view(like.dtype)
    return jax.tree.unflatten(structure, leaves)


def field_of(state: Any) -> Field:
    one = [
        jax.ShapeDtypeStruct(x.shape[1:], state.dtypes.get(str(i), x).dtype)
        for i, x in enumerate(jax.tree.leaves(state.data))
    ]
    return Field.of("example", jax.tree.unflatten(jax.tree.structure(state.data), one))


def check_state(state: Any, store: Any) -> None:
    name = type(store).__name__
    if not isinstance(state, store.State):
        raise TypeError(
            f"state must come from {name}.init, got {type(state).__name__}. It comes first, and "
            "each update returns the next."
        )
    if state.fills.shape != (store.capacity,):
        raise ValueError(
            f"state has slots of shape {state.fills.shape}, but this {name} has a capacity of "
            f"{store.capacity}. Use the {name} that made it, and jax.vmap for a batch of states."
        )


def checked(state: Any, items: PyTree, mask: Any) -> tuple[PyTree, Any]:
    """Returns `[N, ...]` items in the example's dtypes, and their `[N]` mask."""
    field = field_of(state)
    count = inputs.leading_size(field, items)
    items = field.check("items", items, (count,))
    return inputs.owned(
        (items, inputs.one_or_each("mask", True if mask is None else mask, (count,)))
    )


def put(array: Array, slot: Array, values: Any) -> Array:
    """Writes `[N, ...]` values to distinct slots. -1 is skipped."""
    return _at(array, slot).set(values, mode="drop", unique_indices=True)


def count_one(counts: Array, slot: Array) -> Array:
    return _at(counts, slot).add(1, mode="drop", unique_indices=True)


def _at(array: Array, slot: Array) -> Any:
    beyond = iota(slot.shape).astype(jnp.uint32) + len(array)  # Dropped, yet distinct.
    return array.at[jnp.where(slot >= 0, slot.astype(jnp.uint32), beyond)]


def write(data: PyTree, slot: Array, leaves: list[Any]) -> PyTree:
    """Like `put`, for each leaf that is not `None`."""
    leaves = as_bits(refuse_gradients({"items": leaves})["items"])
    slot = after(slot, leaves, axes=1)  # The leaves may have been read from `data`.
    arrays, structure = jax.tree.flatten(data)
    pairs = zip(arrays, leaves, strict=True)
    return jax.tree.unflatten(structure, [x if y is None else put(x, slot, y) for x, y in pairs])


def sample(state: Any, slot: Array, probability: Array) -> Sample[Any]:
    """The items in `[B]` slots. Rows with a probability of 0 are masked."""
    mask = probability > 0
    rows, fills = materialized(jax.tree.map(lambda x: take(x, slot), (state.data, state.fills)))
    data = as_items(state, clear_unless(mask, rows))
    # A write that is computed from these ids must follow the reads.
    id = valid_where(mask, StepId(after(slot, rows, axes=1), fills))
    probability, weight = zero_unless(mask, (probability, jnp.ones_like(probability)))
    return Sample(data, mask, id, jnp.zeros_like(slot), id, probability, weight)
