"""Fills a buffer with finished episodes, sizing it to store all of them."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxreplay import Buffer, ShardedBuffer, State, Step
from jaxreplay._arrays import memory
from jaxreplay._methods import executor_of
from jaxreplay._ops import write
from jaxreplay._spec import SHUFFLED
from jaxreplay._stateful.compiled import single_op
from jaxreplay.datasets._dataset import Dataset, as_leaf, one_step
from jaxreplay.datasets._placement import Block, Placement
from jaxreplay.datasets._recording import PyTree

_ENV_BYTES = 2**8  # What an env takes, in the store and while filling it, even if it gets no step.

_TOO_LARGE = (
    "Use datasets.open, which leaves large arrays in their files; or choose a part with episodes=, "
    "leave out arrays with skip=, or choose another device."
)

Device = Any
"""`None`, a `jax.Device`, or a `NamedSharding` that `mesh_axis` accepts."""


def mesh_axis(device: Device) -> str | None:
    """Returns the mesh axis that the envs are sharded over, if any."""
    if device is None or isinstance(device, jax.Device):
        return None
    if not isinstance(device, NamedSharding):
        raise TypeError(
            f'device must be a device, such as jax.devices("cpu")[0], or a NamedSharding; got '
            f"{device!r}."
        )
    if len(device.spec) != 1 or not isinstance(axis := device.spec[0], str):
        raise ValueError(
            f"device has the spec {device.spec}, but the envs are split over one axis of the mesh. "
            f"Give it PartitionSpec({device.mesh.axis_names[0]!r})."
        )
    return axis


def default_num_envs(num_envs: int | None, device: Device) -> int | None:
    """Returns the source's number of envs, or the mesh axis's size if that does not divide it."""
    if (axis := mesh_axis(device)) is None:
        return num_envs
    shards = device.mesh.shape[axis]
    return num_envs if num_envs and num_envs % shards == 0 else shards


def check_memory(buffer: Buffer, columns: Step, length: int, device: Device) -> None:
    """Refuses `length` steps like `columns` if the device cannot hold them, without reading any."""
    if buffer.frames is not None:
        columns = columns.replace(next_obs=None)
    nbytes = memory.nbytes(jax.tree.map(one_step, columns)) * length
    if buffer.frames is not None and buffer.frames.stacked_input:
        nbytes //= buffer.frames.stack or 1
    axis = mesh_axis(device)
    one = device or _default_device()
    if axis:  # Only this process's own devices can tell their memory.
        one = min(device.addressable_devices, key=lambda x: x.id)
    what = f"The dataset declares {length:,} steps, or {nbytes / 1e9:,.1f} GB. Its store"
    memory.require(one, nbytes // (device.mesh.shape[axis] if axis else 1), what, _TOO_LARGE)
    num_envs = buffer.num_envs or 1
    memory.require(one, num_envs * _ENV_BYTES, f"A store of {num_envs:,} envs", "Lower num_envs.")
    try:
        dataclasses.replace(buffer, capacity=max(length, buffer.capacity))
    except ValueError as error:
        raise MemoryError(
            f"The dataset declares {length:,} steps, but {error} Pass a larger num_envs, or load "
            "a part."
        ) from error


def _default_device() -> jax.Device:
    return next(iter(jax.device_put(0).devices()))


def fill(
    buffer: Buffer,
    datasets: Sequence[Dataset],
    example: PyTree,
    *,
    resize: bool,
    device: Device,
    track: Callable[[Iterable[Any]], Iterable[Any]],
    slots_per_step: int = 1,
) -> tuple[Any, State]:
    """Adds the chosen episodes of all datasets to a new state.

    With `slots_per_step`, the state gets more slots than a capacity that is given, but the same
    capacities are refused.
    """
    num_envs, spec = buffer.num_envs or 1, executor_of(buffer).spec
    is_shuffled = any(dataset.is_shuffled for dataset in datasets)
    if is_shuffled and spec.reads_several_steps:
        raise ValueError(SHUFFLED)
    total = sum(int(x.lengths[x.chosen].sum()) for x in datasets)
    check_memory(buffer, datasets[0].steps, total, device)
    placement = Placement(spec, buffer.num_envs, datasets)
    if not resize and spec.capacity < placement.slots():
        raise _too_small(buffer, total, f"at least {placement.slots() * num_envs}")
    needed = placement.slots(slots_per_step)
    if resize or needed > spec.capacity:
        needed = max(needed, *(steps for _, steps in spec.steps_needed()))
        buffer = dataclasses.replace(buffer, capacity=needed * num_envs)
    while True:
        with _naming_alternatives():
            blocks = placement.blocks(track)
            placed, state = _add_blocks(buffer, blocks, placement.timesteps, example, device)
        if (stored := int(placed.size(state))) == total:
            return placed, executor_of(placed).marked(state, is_shuffled)
        # `Frames` had to store some observations whole, which takes more slots.
        if not resize:
            raise _too_small(buffer, total, "more")
        needed = math.ceil(needed * max(1.02 * total / max(stored, 1), 1.1))
        buffer = dataclasses.replace(buffer, capacity=needed * num_envs)
        del state


def _too_small(buffer: Buffer, steps: int, wanted: str) -> ValueError:
    return ValueError(
        f"capacity={buffer.capacity} would drop some of the {steps} steps. Give {wanted}, or leave "
        "it out."
    )


@contextlib.contextmanager
def _naming_alternatives() -> Iterator[None]:
    """What else the process holds may leave too little memory for a store that would fit alone."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "out of memory" not in str(error).lower():
            raise
        raise MemoryError(f"The dataset does not fit in memory. {_TOO_LARGE} ({error})") from error


def _on(device: Device) -> Any:
    return (
        jax.default_device(device) if isinstance(device, jax.Device) else contextlib.nullcontext()
    )


def _add_blocks(
    buffer: Buffer, blocks: Iterable[Block], timesteps: np.ndarray, example: PyTree, device: Device
) -> tuple[Any, State]:
    placed: Any = buffer
    target = device
    if (axis := mesh_axis(device)) is not None:
        placed = ShardedBuffer(buffer, device.mesh, axis)
        target = NamedSharding(device.mesh, PartitionSpec(None, axis))
    with _on(device):
        state = placed.init(example)
    state = state if axis else jax.device_put(state, device)
    executor = executor_of(placed)
    if timesteps.any():
        state, _ = single_op(executor, write.open_episodes).call(state, timesteps)
    for block in blocks:
        steps, mask = jax.device_put((block.steps, block.mask), target)
        steps = jax.tree.map(as_leaf, block.columns, steps)
        state, _ = single_op(executor, write.extend).call(
            state, steps, mask, skips_hooks=block.had_hooks
        )
        del steps, block
        jax.block_until_ready(state)
    return placed, state
