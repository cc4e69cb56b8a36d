"""The fields of a `Step` as columns, in the dtypes that JAX would hold them in."""

from typing import Any

import jax
import numpy as np

from jaxreplay import Step
from jaxreplay.datasets._columns import Column, blocks
from jaxreplay.datasets._names import HINTS, PREFIXES, Names
from jaxreplay.datasets._recording import PyTree, Unreadable, nest
from jaxreplay.datasets._table import Table, reasons, unreadable


def steps(table: Table, names: Names) -> Step:
    """The fields other than the flags and the extras. Nothing is read."""
    used = {name: table.columns[name] for group in names.members.values() for name in group}
    if bad := {name: x for name, x in used.items() if isinstance(x, Unreadable)}:
        raise unreadable(bad)

    def tree(field: str, columns: dict[str, Any]) -> PyTree:
        members = names.members[field].items()
        return nest({path: _storable(name, columns[name]) for name, path in members})["it"]

    found = {field: tree(field, used) for field in names.chosen if field not in HINTS}
    for field in found.keys() & {"reward", "continuation"}:
        column = one_array(field, names, found[field])
        found[field] = column.map(np.ravel) if column.width == 1 else column
    if "next_obs" in found:
        found["obs"], found["next_obs"] = _alike(found["obs"], found["next_obs"], names)
    elif table.sequels and "next_obs" not in names.given:
        found["next_obs"] = tree("obs", table.sequels)
    return Step(**found)


def one_array(field: str, names: Names, column: Any) -> Column:
    if not isinstance(column, Column):
        raise ValueError(
            f"{(name := names.chosen[field])!r} is a group, but {field} is one array. Choose one "
            f"with fields={{{field!r}: '{name}/...'}}."
        )
    return column


def others(table: Table, names: Names) -> dict[str, Column | Unreadable]:
    """The arrays that are no field. Nothing is read."""
    # A Step has no place of its own for `alive` and `episode`, so they stay.
    groups = (group for f, group in names.members.items() if f not in ("alive", "episode"))
    used = {name for group in groups for name in group}
    rest = {name: x for name, x in table.columns.items() if name not in used}
    if "extras" in names.given:  # An observation that is lost still needs its warning.
        lost = ((name, x) for name, x in rest.items() if isinstance(x, Unreadable))
        return {name: x for name, x in lost if name.lower().startswith(PREFIXES["obs"])}
    sequels = {f"next_{name}": x for name, x in table.sequels.items() if name in rest}
    return sequels | rest


def extras(arrays: dict[str, Column | Unreadable], doubts: list[str]) -> PyTree:
    """The arrays that can be stored. A doubt names the others."""
    kept, left_out = {}, {}
    for name, column in arrays.items():
        if isinstance(column, Unreadable):
            left_out[name] = column
        elif why := _first_misfit(column):
            left_out[name] = why
        else:
            kept[name] = _storable(name, column)
    if left_out:
        doubts.append(
            f"Not loaded: {reasons(left_out)}. Pass skip={list(left_out)} to accept that without "
            "this warning."
        )
    return nest(kept) or None


def _stored_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype.newbyteorder("=")))


def _narrowed(array: np.ndarray) -> np.ndarray | Unreadable:
    with np.errstate(over="ignore"):
        narrow = array.astype(_stored_dtype(array.dtype), copy=False)
    if narrow.itemsize < array.itemsize:
        lost = (
            narrow != array if array.dtype.kind in "iu" else np.isinf(narrow) & np.isfinite(array)
        )
        if lost.any():
            return Unreadable(f"holds {array[lost][0]}, which needs jax_enable_x64")
    return narrow


def _first_misfit(column: Column) -> Unreadable | None:
    if _stored_dtype(column.dtype).itemsize < column.dtype.itemsize:
        for rows in blocks(column):
            if isinstance(why := _narrowed(column.take(rows)), Unreadable):
                return why
    return None


def _storable(name: str, column: Column) -> Column:
    def narrow(array: np.ndarray) -> np.ndarray:
        if isinstance(result := _narrowed(array), Unreadable):
            raise unreadable({name: result})
        return result

    return column.map(narrow)


def _alike(obs: PyTree, next_obs: PyTree, names: Names) -> tuple[PyTree, PyTree]:
    now, then = names.chosen["obs"], names.chosen["next_obs"]
    shapes = [jax.tree.map(lambda x: str(x.shape[1:]), tree) for tree in (obs, next_obs)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"A row of {now!r} is {shapes[0]}, but one of {then!r} is {shapes[1]}. Leave out the "
            "difference with skip=, or pass fields={'next_obs': None}."
        )

    def widen(x: Column, other: Column) -> Column:
        dtype = _stored_dtype(np.promote_types(x.dtype, other.dtype))
        return x.map(lambda rows: rows.astype(dtype, copy=False))

    return jax.tree.map(widen, obs, next_obs), jax.tree.map(widen, next_obs, obs)
