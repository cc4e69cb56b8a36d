"""Checks of what users pass to a buffer's methods, before anything is compiled or donated."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay import _arguments
from jaxreplay._arrays.returns import float_dtype
from jaxreplay._schema import Leaf, Shape, cast, cast_flag, field_names, leaf_of
from jaxreplay._step import PyTree, Step, StepId
from jaxreplay._store import Layout


def owned(tree: PyTree) -> PyTree:
    """Copies NumPy's arrays. JAX may read them after the call, when the caller has moved on."""
    return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, tree)


def steps(layout: Layout, name: str, given: PyTree, mask: Any, leading: Shape) -> tuple[Step, Any]:
    return layout.given.check(name, given, leading), optional_mask(mask, leading)


def optional_mask(mask: Any, leading: Shape) -> Any:
    return None if mask is None else cast_flag("mask", mask, leading)


def one_or_per_env(name: str, flag: Any, envs: Shape) -> Any:
    per_env = isinstance(flag, Mapping) or leaf_of(name, flag).shape
    return cast_flag(name, flag, envs if per_env else ()) | np.zeros(envs, bool)


def length_of(layout: Layout, given: PyTree) -> int:
    """The size of the time axis of what `extend` was given."""
    name = "extras" if layout.given.plain else "obs"
    tree = given.obs if isinstance(given, Step) and name == "obs" else given
    try:
        leaves = layout.given.fields[name].treedef.flatten_up_to(tree)
    except (TypeError, ValueError):
        leaves = jax.tree.leaves(tree)
    # If something is wrong, any length will do: the full check then says what.
    first: Any = leaves[0] if leaves else None
    return len(first) if isinstance(first, list | tuple) or np.ndim(first) else 1


def integers(name: str, value: Any, dtype: Any, shape: Shape | None = None) -> Any:
    """Integers of any width, as `dtype`."""
    if isinstance(value, jax.Array) and value.dtype == dtype and shape in (None, value.shape):
        return value
    leaf = leaf_of(name, value)
    if isinstance(value, jax.Array) and leaf.dtype.kind in "iu":
        value = value.astype(dtype)
    elif leaf.dtype.kind in "iu" and not isinstance(value, list | tuple):
        value = np.asarray(value, np.int64)
    return cast(name, value, leaf.shape if shape is None else shape, Leaf((), np.dtype(dtype)))


def ids(name: str, id: Any) -> StepId:
    if not isinstance(id, StepId):
        got = type(id).__name__
        raise TypeError(f"{name} must be a StepId, such as a sample's anchor or id; got {got}.")
    env = integers(f"{name}.env", id.env, np.int32)
    return StepId(env, integers(f"{name}.step", id.step, np.uint32, env.shape))


def priority_values(values: Any, anchor: StepId) -> Any:
    leaf = leaf_of("values", values)
    if leaf.shape != anchor.env.shape:
        raise ValueError(
            f"values has shape {leaf.shape}, but anchor has shape {anchor.env.shape}. Give one "
            "value per anchor; reduce over time or action axes first."
        )
    return cast("values", values, leaf.shape, Leaf((), float_dtype(leaf)))


def writes(layout: Layout, id: StepId, given: dict[str, Any]) -> dict[str, Any]:
    """The leaves to write for each field, with `None` for those left alone."""
    given = {name: value for name, value in given.items() if value is not None}
    if not given:
        raise ValueError("write has nothing to write. Give extras, reward or action.")
    if "reward" in given and layout.has_returns:
        raise ValueError(
            "write cannot change reward in a buffer with return_to_go, which would then be wrong. "
            "Change rewards in an EpisodeHook, or write them to extras."
        )
    schema = layout.schema
    for name in given.keys() - schema.fields.keys():
        schema.require("write", name)
    return {n: schema.fields[n].check_part(n, value, id.env.shape) for n, value in given.items()}


def with_offsets(id: Any, name: str, offset: Any) -> tuple[StepId, Any]:
    """Ids and offsets, broadcast to one shape."""
    id, offset = ids("id", id), integers(name, offset, np.int32)
    try:
        shape = np.broadcast_shapes(offset.shape, id.env.shape)
    except ValueError:
        raise ValueError(
            f"{name} has shape {offset.shape}, which does not broadcast against the ids' "
            f"{id.env.shape}. Give a scalar, or one value per id."
        ) from None
    return jax.tree.map(lambda x: jnp.broadcast_to(x, shape), (id, offset))


def fields(layout: Layout, given: Any) -> frozenset[str] | None:
    if given is None:
        return None
    names = _arguments.several("fields", given, str, '"reward"')
    example = layout.given.example
    if not layout.given.plain:
        example = example.replace(terminated=False, truncated=False)
    if not (known := field_names(example)):
        raise ValueError("The item is one array, which has no fields. Leave fields out.")
    for name in names:
        _arguments.choice("Each of fields", name, tuple(known))
    return frozenset(names)


def env_ids(value: Any, num_envs: int | None = None) -> np.ndarray:
    if num_envs is None:
        raise ValueError("env_ids needs a Buffer with num_envs.")
    envs = np.asarray(value)
    if envs.ndim != 1 or (envs.size and envs.dtype.kind not in "iu"):
        raise TypeError(f"env_ids must be a list of ints, got {value!r}. Pass booleans as mask.")
    distinct = set(envs.tolist())
    if len(distinct) < len(envs) or not all(0 <= env < num_envs for env in distinct):
        raise ValueError(f"env_ids must be distinct and from 0 to {num_envs - 1}, got {value!r}.")
    return envs.astype(np.intp)
