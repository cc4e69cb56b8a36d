"""Puts finished episodes into a buffer that has room for all of them."""

import contextlib
import dataclasses
import functools
import heapq
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxreplay import Buffer, ShardedBuffer, State, Step
from jaxreplay.datasets._columns import INDEX_BYTES, Column
from jaxreplay.datasets._recording import PyTree

# Steps go to the device in blocks, so that neither it nor the host holds them twice. A block may
# visit every env and episode, so their number is bounded to keep the time linear.
_BLOCK_BYTES = 2**23
_MAX_BLOCKS = 64
# No device is too small for less, so that needs no trial.
_TRIAL_BYTES = 2**30

Device = Any
"""`None`, a `jax.Device`, or a `NamedSharding` that `mesh_axis` accepts."""


def mesh_axis(device: Device) -> str | None:
    """The axis that the envs are split over, if any."""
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


def default_num_envs(envs: tuple[int, ...] | None, device: Device) -> int | None:
    """The file's, unless a mesh cannot split them."""
    if (axis := mesh_axis(device)) is None:
        return len(envs) if envs else None
    shards = device.mesh.shape[axis]
    return len(envs) if envs and len(envs) % shards == 0 else shards


def require_room(buffer: Buffer, data: Step, device: Device) -> None:
    """Refuses a dataset that the device cannot hold, before any of it is read."""
    columns = jax.tree.leaves(data)
    length, num_envs = columns[0].shape[0], buffer.num_envs or 1
    nbytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(_example(data))) * length
    if nbytes > _TRIAL_BYTES:
        size = f"The dataset declares {length:,} steps, or {nbytes / 1e9:,.1f} GB."
        fix = "Leave out arrays with skip=, load a part, or choose another device."
        try:
            trial = dataclasses.replace(buffer, capacity=-(-length // num_envs) * num_envs)
        except ValueError as error:
            raise MemoryError(f"{size} No buffer has that many steps. Load a part.") from error
        try:
            jax.block_until_ready(_init(trial, data, device))
        except MemoryError as error:
            raise MemoryError(f"{size} The device cannot hold that. {fix}") from error


def fill(
    buffer: Buffer,
    steps: Step,
    env_stops: np.ndarray,
    *,
    resize: bool,
    device: Device,
    track: Callable[[range], Iterable[int]],
) -> tuple[Any, State]:
    """Adds columns `[N, ...]`, in which each env of the file has one run that ends at a stop."""
    num_envs = buffer.num_envs or 1
    stops = np.flatnonzero(steps.terminated.whole() | steps.truncated.whole()) + 1
    lengths = np.diff(stops, prepend=0)
    is_kept = num_envs in (1, len(env_stops))
    env = np.searchsorted(env_stops[-num_envs:], stops) if is_kept else _deal(lengths, num_envs)
    sizes = np.bincount(env, lengths, num_envs).astype(int)
    slots = sizes
    if buffer.frames is not None and steps.next_obs is not None:
        # Each episode's final observation takes a slot, and each env has one to spare.
        slots = sizes + np.bincount(env, minlength=num_envs) - 1
    needed = int(slots.max())
    if resize:
        buffer = dataclasses.replace(buffer, capacity=needed * num_envs)
    elif -(-buffer.capacity // num_envs) < needed:
        raise ValueError(
            f"capacity={buffer.capacity} would drop some of the {stops[-1]} steps. Give at least "
            f"{needed * num_envs}, or leave it out."
        )

    # With the episodes sorted by env, a step's place leads to its episode, and so to its row.
    order = np.argsort(env, kind="stable")
    sorted_stops = np.cumsum(lengths[order])
    shifts, starts = stops[order] - sorted_stops, np.cumsum(sizes) - sizes
    longest = int(sizes.max())
    row_bytes = sum(x.row_bytes for x in jax.tree.leaves(steps)) + INDEX_BYTES
    blocks = min(-(-longest * num_envs * row_bytes // _BLOCK_BYTES), _MAX_BLOCKS)
    block = -(-longest // blocks)

    placed, state = _init(buffer, steps, device)
    target = device
    if isinstance(placed, ShardedBuffer):
        target = NamedSharding(placed.mesh, PartitionSpec(None, placed.axis_name))
    for start in track(range(0, longest, block)):
        t = np.arange(start, start + block)[:, None]
        mask = t < sizes
        place = (starts + t)[mask]
        rows = place + shifts[np.searchsorted(sorted_stops, place, "right")]
        part = _gather(steps, rows, mask[:, 0] if buffer.num_envs is None else mask)
        state = jax.block_until_ready(_extend(placed, state, *jax.device_put(part, target)))
        del part
    return placed, state


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _extend(buffer: Buffer | ShardedBuffer, state: State, steps: Step, mask: Any) -> State:
    return buffer.extend(state, steps, mask)


def _example(steps: Step) -> PyTree:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(
            x.shape[1:], jax.dtypes.canonicalize_dtype(x.dtype.newbyteorder("="))
        ),
        steps,
    )


def _init(buffer: Buffer, steps: Step, device: Device) -> tuple[Buffer | ShardedBuffer, State]:
    if (axis := mesh_axis(device)) is not None:
        sharded = ShardedBuffer(buffer, device.mesh, axis)
        return sharded, sharded.init(_example(steps))
    with contextlib.nullcontext() if device is None else jax.default_device(device):
        return buffer, jax.device_put(buffer.init(_example(steps)), device)


def _gather(steps: Step, rows: np.ndarray, mask: np.ndarray) -> tuple[Step, np.ndarray]:
    """A block that holds `rows` where `mask` is set, and the mask."""
    order = np.argsort(rows, kind="stable")
    rows, places = rows[order], np.flatnonzero(mask)[order]

    def gather(column: Column) -> np.ndarray:
        block = np.zeros((mask.size, *column.shape[1:]), column.dtype)
        block[places] = column.take(rows)
        return block.reshape(*mask.shape, *column.shape[1:])

    return jax.tree.map(gather, steps), mask


def _deal(lengths: np.ndarray, num_envs: int) -> np.ndarray:
    """An env for each episode. Each in turn goes to the env that has the fewest steps."""
    heap, envs = [(0, env) for env in range(num_envs)], []
    for length in lengths.tolist():
        size, env = heap[0]
        heapq.heapreplace(heap, (size + length, env))
        envs.append(env)
    return np.array(envs)
