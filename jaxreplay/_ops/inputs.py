"""Validates the arguments of a buffer's methods, before anything is compiled or donated."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay import _arguments
from jaxreplay._arrays.returns import float_dtype
from jaxreplay._ops.fields import Paths
from jaxreplay._schema import Field, Leaf, Shape, cast, cast_flag, leaf_of
from jaxreplay._step import PyTree, Step, StepId
from jaxreplay._store import Layout
from jaxreplay._xla import is_key


def owned(tree: PyTree) -> PyTree:
    """Copies NumPy's arrays. JAX reads them asynchronously, and the caller may overwrite them."""
    return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, tree)


def steps(layout: Layout, name: str, given: PyTree, mask: Any, leading: Shape) -> tuple[Step, Any]:
    return layout.given.check(name, given, leading), optional_mask(mask, leading)


def optional_mask(mask: Any, leading: Shape) -> Any:
    return None if mask is None else one_or_each("mask", mask, leading)


def row_mask(mask: Any, id: StepId) -> Any:
    return np.ones(id.env.shape, bool) if mask is None else one_or_each("mask", mask, id.env.shape)


def number_per_env(name: str, value: Any, envs: Shape, kinds: str) -> Any:
    """One number or `[E]` of them, as `[E]`. `kinds` has the NumPy kinds that are allowed."""
    if not isinstance(value, jax.Array):
        value = np.asarray(value)
    kind = "f" if jnp.issubdtype(value.dtype, jnp.floating) else value.dtype.kind
    if kind not in kinds or value.shape not in ((), envs):
        wanted = (
            f"one {'number' if 'f' in kinds else 'int'}{f', or {list(envs)} of them' * bool(envs)}"
        )
        raise TypeError(f"{name} must be {wanted}, got {_arguments.described(value)}.")
    if isinstance(value, jax.Array):
        return jnp.broadcast_to(value.astype(jnp.uint8) if kind == "b" else value, envs)
    if kind != "f":  # JAX would wrap a 64-bit integer around.
        fitting = [t for t in (np.int32, np.uint32) if (value.astype(t) == value).all()]
        value = value.astype(
            [*fitting, np.int64 if jax.config.read("jax_enable_x64") else float][0]
        )
    return np.broadcast_to(value, envs)


def steps_to_keep(last: Any, envs: Shape) -> Any:
    if not isinstance(last, jax.Array) and np.asarray(last).dtype.kind in "iu":
        if np.min(last) < 0:
            raise ValueError(f"last must be 0 or more, got {last}.")
        last = np.minimum(np.asarray(last, np.uint64), _arguments.INT32_MAX)
    last = number_per_env("last", last, envs, "iu")
    if last.dtype.itemsize > 4 or last.dtype == np.uint32:
        last = last.clip(0, _arguments.INT32_MAX)
    return last.astype(np.int32)


def scalar_leaf(layout: Layout, path: Any) -> tuple[str, int]:
    """The field, and the position among its leaves, of a path such as `"extras/version"`."""
    known = {
        at: (name, position)
        for at, name, position, leaf in layout.given.slash_paths()
        if leaf.shape == () and not is_key(leaf) and leaf.dtype.kind != "c"
    }
    if not isinstance(path, str) or path not in known:
        scalars = ", ".join(map(repr, known)) or "none. Record one, as in extras"
        raise ValueError(
            f"by must be the path of a scalar leaf, got {path!r}. There are: {scalars}."
        )
    return known[path]


def one_or_each(name: str, flag: Any, shape: Shape) -> Any:
    """A flag of this shape, or one that stands for all, as booleans of this shape."""
    if not shape or isinstance(flag, Mapping) or leaf_of(name, flag).shape:
        return cast_flag(name, flag, shape)
    return cast_flag(name, flag, ()) | np.zeros(shape, bool)


def length_of(layout: Layout, given: PyTree) -> int:
    """The size of the time axis of what `extend` was given."""
    name = "extras" if layout.given.plain else "obs"
    tree = given.obs if isinstance(given, Step) and name == "obs" else given
    return leading_size(layout.given.fields[name], tree)


def leading_size(field: Field, tree: PyTree) -> int:
    try:
        leaves = field.treedef.flatten_up_to(tree)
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
    id = ids("id", id)
    offset = integers(name, offset, np.int32)
    try:
        shape = np.broadcast_shapes(offset.shape, id.env.shape)
    except ValueError:
        raise ValueError(
            f"{name} has shape {offset.shape}, which does not broadcast against the ids' "
            f"{id.env.shape}. Give a scalar, or one value per id."
        ) from None
    return jax.tree.map(lambda x: jnp.broadcast_to(x, shape), (id, offset))


def fields(given: Any) -> Paths | None:
    return None if given is None else Paths(_arguments.several("fields", given, str, '"reward"'))


def env_ids(value: Any, num_envs: int | None = None) -> np.ndarray:
    if num_envs is None:
        raise ValueError("env_ids needs a Buffer with num_envs.")
    envs = np.asarray(value)
    if envs.ndim != 1 or (envs.size and envs.dtype.kind not in "iu"):
        raise TypeError(f"env_ids must be a list of ints, got {value!r}. Pass booleans as mask.")
    distinct = set(envs.tolist())
    if len(distinct) < len(envs) or not all(0 <= env < num_envs for env in distinct):
        raise ValueError(f"env_ids must be distinct and from 0 to {num_envs - 1}, got {value!r}.")
    return envs.astype(np.int32)
