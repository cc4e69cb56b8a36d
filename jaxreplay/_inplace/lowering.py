"""Lowers a user's function and arguments for a given device."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreplay._items.pool import PoolState
from jaxreplay._items.reservoir import ReservoirState
from jaxreplay._state import State
from jaxreplay._xla import is_key


def is_state(node: Any) -> bool:
    return isinstance(node, State | ReservoirState | PoolState)


def states(tree: Any) -> list[Any]:
    return list(filter(is_state, jax.tree.leaves(tree, is_state)))


def bulk(state: Any) -> list[Any]:
    """The arrays that must never be copied. A pool's calls may copy one number for each slot."""
    if isinstance(state, State):
        return state.bulk
    leaves = [jax.eval_shape(_without_keys, _shape_of(x)) for x in jax.tree.leaves(state.data)]
    if isinstance(state, PoolState):
        return [x for x in leaves if x.size > math.prod(state.fills.shape)]
    return [*leaves, state.fills]


def _shape_of(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _without_keys(x: Any) -> Any:
    return jax.random.key_data(x) if is_key(x) else x


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def _abstract_for(device: jax.Device, x: Any) -> Any:
    """Returns `x`'s shape and dtype, keeping its sharding only if the mesh suits `device`."""
    if not _is_array(x):
        return x
    sharding = getattr(x, "sharding", None)
    mesh = getattr(sharding, "mesh", None)
    if not isinstance(mesh, jax.sharding.Mesh):
        sharding = sharding if mesh and mesh.size > 1 else None
    elif mesh.devices.flat[0].device_kind != device.device_kind:
        if mesh.size > 1:
            raise ValueError(
                f"An argument is sharded over {mesh.devices.flat[0].device_kind} devices, but "
                f"target is {device.device_kind}. Make the mesh of absent_devices(target)."
            )
        sharding = None
    weak = getattr(x, "weak_type", False)
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding, weak_type=weak)


def lower(
    fn: Callable[..., Any], args: tuple[Any, ...], device: jax.Device | None
) -> jax.stages.Lowered:
    """Lowers `fn`. If it is not jitted yet, the arguments that contain a state are donated."""
    jitted: Any = fn
    if not hasattr(fn, "lower"):
        jitted = jax.jit(fn, donate_argnums=[i for i, arg in enumerate(args) if states(arg)])
    leaves, structure = jax.tree.flatten(args)
    if device is not None:
        leaves = [_abstract_for(device, x) for x in leaves]
    found = []

    def lower_with(arrays: dict[int, Any]) -> None:
        given = [arrays.get(i, x) for i, x in enumerate(leaves)]
        with jax.default_device(device) if device else contextlib.nullcontext():
            found.append(jitted.lower(*jax.tree.unflatten(structure, given)))

    if hasattr(jitted, "trace"):
        lower_with({})
    else:  # Equinox treats a `ShapeDtypeStruct` as a constant, but a tracer as an array.
        jax.eval_shape(lower_with, {i: x for i, x in enumerate(leaves) if _is_array(x)})
    return getattr(found[0], "lowered", found[0])  # Equinox and NNX wrap JAX's.
