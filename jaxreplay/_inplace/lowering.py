"""Lowers a user's function and arguments for a given device."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreplay._state import State


def states(tree: Any) -> list[State]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, State))
    return [node for node in nodes if isinstance(node, State)]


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
