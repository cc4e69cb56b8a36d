"""Builds the fields of a `Step` as columns, in the dtypes that JAX stores."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay import Step
from jaxreplay.datasets._columns import Column
from jaxreplay.datasets._dataset import stored_dtype
from jaxreplay.datasets._infer.names import HINTS, PREFIXES, Names
from jaxreplay.datasets._infer.table import Aligned, unreadable
from jaxreplay.datasets._recording import PyTree, Unreadable, nest


def steps(table: Aligned, names: Names) -> Step:
    """Returns the fields other than the flags and the extras, without reading them."""
    groups = (group for field, group in names.members.items() if field != "episode")
    used = {name: table.columns[name] for group in groups for name in group}
    if bad := {name: x for name, x in used.items() if isinstance(x, Unreadable)}:
        raise unreadable(bad)

    def tree(field: str, columns: dict[str, Any]) -> PyTree:
        members = names.members[field].items()
        return nest({path: narrowed(name, columns[name]) for name, path in members})["it"]

    found = {field: tree(field, used) for field in names.chosen if field not in (*HINTS, "valid")}
    for field in found.keys() & {"reward", "continuation"}:
        column = one_array(field, names, found[field])
        if not jnp.issubdtype(column.dtype, jnp.inexact):
            column = column.map(lambda x: x.astype(np.float32))
        found[field] = column.map(np.ravel) if column.width == 1 else column
    if "next_obs" in found:
        found["obs"], found["next_obs"] = _unify_observations(
            found["obs"], found["next_obs"], names
        )
    elif table.next_columns and "next_obs" not in names.given:
        found["next_obs"] = tree("obs", table.next_columns)
    return Step(**found)


def one_array(field: str, names: Names, column: Any) -> Column:
    if not isinstance(column, Column):
        raise ValueError(
            f"{(name := names.chosen[field])!r} is a group, but {field} is one array. Choose one "
            f"with fields={{{field!r}: '{name}/...'}}."
        )
    return column


def others(table: Aligned, names: Names) -> dict[str, Column | Unreadable]:
    """Returns the arrays that belong to no field, without reading them."""
    # `Step` has no field for `alive` or `episode`, so those arrays stay among the extras.
    groups = (group for f, group in names.members.items() if f not in ("alive", "episode"))
    used = {name for group in groups for name in group}
    rest = {name: x for name, x in table.columns.items() if name not in used}
    if "extras" in names.given:  # An unreadable observation still needs its warning.
        lost = ((name, x) for name, x in rest.items() if isinstance(x, Unreadable))
        return {name: x for name, x in lost if name.lower().startswith(PREFIXES["obs"])}
    next_columns = {f"next_{name}": x for name, x in table.next_columns.items() if name in rest}
    return next_columns | rest


def _narrow(array: np.ndarray) -> np.ndarray | Unreadable:
    with np.errstate(over="ignore"):
        narrow = array.astype(stored_dtype(array.dtype), copy=False)
    if narrow.itemsize < array.itemsize:
        lost = (
            narrow != array if array.dtype.kind in "iu" else np.isinf(narrow) & np.isfinite(array)
        )
        if lost.any():
            return Unreadable(f"holds {array[lost][0]}, which needs jax_enable_x64")
    return narrow


def is_narrowed(column: Column) -> bool:
    return stored_dtype(column.dtype).itemsize < column.dtype.itemsize


def overflow(blocks: Iterable[np.ndarray]) -> Unreadable | None:
    return next((x for x in map(_narrow, blocks) if isinstance(x, Unreadable)), None)


def rounding_loss(blocks: Iterable[np.ndarray]) -> Unreadable | None:
    """Says so if 32 bits would lose over 1% of an array's range, as they do of Unix times."""
    low, high, error, largest = np.inf, -np.inf, 0.0, 0.0
    for block in blocks:
        if block.dtype.kind != "f":
            return None
        if not (values := block[np.abs(block) < np.finfo(np.float32).max]).size:
            continue
        low, high = min(low, values.min()), max(high, values.max())
        largest = max(-low, high)
        if high - low > max(1e-5 * largest, 1e-30):  # No later value can bring the loss to 1%.
            return None
        error = max(error, np.abs(values.astype(np.float32) - values).max())
    is_constant = high - low <= 1e-13 * largest  # Up to the rounding of 64 bits.
    if is_constant or error <= 0.01 * (high - low):
        return None
    return Unreadable(
        f"runs from {low} to {high}, which float32 cannot tell apart without jax_enable_x64"
    )


def narrowed(name: str, column: Column) -> Column:
    def narrow(array: np.ndarray) -> np.ndarray:
        if isinstance(result := _narrow(array), Unreadable):
            raise unreadable({name: result})
        return result

    return column.map(narrow)


def _unify_observations(obs: PyTree, next_obs: PyTree, names: Names) -> tuple[PyTree, PyTree]:
    now, then = names.chosen["obs"], names.chosen["next_obs"]
    shapes = [jax.tree.map(lambda x: str(x.shape[1:]), tree) for tree in (obs, next_obs)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"A row of {now!r} is {shapes[0]}, but one of {then!r} is {shapes[1]}. Leave out the "
            "difference with skip=, or pass fields={'next_obs': None}."
        )

    def widen(x: Column, other: Column) -> Column:
        dtype = stored_dtype(np.promote_types(x.dtype, other.dtype))
        return x.map(lambda rows: rows.astype(dtype, copy=False))

    return jax.tree.map(widen, obs, next_obs), jax.tree.map(widen, next_obs, obs)
