"""Fills a buffer with finished episodes, sizing it to store all of them."""

import contextlib
import dataclasses
import heapq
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
from jaxreplay._stateful.compiled import single_op
from jaxreplay.datasets._columns import INDEX_BYTES, Column
from jaxreplay.datasets._dataset import Dataset, as_leaf, one_step
from jaxreplay.datasets._recording import PyTree

# Steps go to the device in blocks, so that neither it nor the host holds them twice. A block may
# visit every env's place in the file, so a large dataset has larger blocks.
_BLOCK_BYTES = 2**23
_MAX_BLOCK_BYTES = 2**25
_TARGET_BLOCKS = 64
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


@dataclasses.dataclass(frozen=True)
class _Segment:
    """Episodes of one dataset that are added together, each to its `env`."""

    steps: Step
    stops: np.ndarray
    lengths: np.ndarray
    env: np.ndarray
    had_hooks: bool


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
    """Adds the chosen episodes of all datasets to a new state."""
    num_envs = buffer.num_envs or 1
    lengths = np.concatenate([x.lengths[x.chosen] for x in datasets])
    total = int(lengths.sum())
    check_memory(buffer, datasets[0].steps, total, device)
    if all(len(x.env_stops) == num_envs for x in datasets):
        env = np.concatenate([x.env[x.chosen] for x in datasets])
    else:
        env = _assign_envs(lengths, num_envs)
    slots = np.bincount(env, lengths, num_envs).astype(int) * slots_per_step
    if buffer.frames is not None and datasets[0].steps.next_obs is not None:
        # Each episode's final observation takes a slot, and each env has one to spare.
        slots += np.bincount(env, minlength=num_envs) - 1
    needed = int(slots.max())
    if resize:
        needed = max(needed, *(steps for _, steps in executor_of(buffer).spec.steps_needed()))
        buffer = dataclasses.replace(buffer, capacity=needed * num_envs)
    elif -(-buffer.capacity // num_envs) < needed:
        raise _too_small(buffer, total, f"at least {needed * num_envs}")
    segments = list(_segments(datasets, env, bool(buffer.on_episode_end)))
    while True:
        with _naming_alternatives():
            placed, state = _add_segments(buffer, segments, example, device, track)
        if (stored := int(placed.size(state))) == total:
            return placed, state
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


def _segments(datasets: Sequence[Dataset], env: np.ndarray, has_hooks: bool) -> Iterator[_Segment]:
    edges = np.cumsum([len(x.chosen) for x in datasets])[:-1]
    for dataset, own in zip(datasets, np.split(env, edges), strict=True):
        had_hooks = np.broadcast_to(dataset.had_hooks & has_hooks, dataset.stops.shape)
        for kind in (True, False):  # An episode that was open is the last of its env.
            if (at := had_hooks[dataset.chosen] == kind).any():
                chosen = dataset.chosen[at]
                yield _Segment(
                    dataset.steps, dataset.stops[chosen], dataset.lengths[chosen], own[at], kind
                )


def _on(device: Device) -> Any:
    return (
        jax.default_device(device) if isinstance(device, jax.Device) else contextlib.nullcontext()
    )


def _add_segments(
    buffer: Buffer,
    segments: list[_Segment],
    example: PyTree,
    device: Device,
    track: Callable[[Iterable[Any]], Iterable[Any]],
) -> tuple[Any, State]:
    num_envs = buffer.num_envs or 1
    sizes = [np.bincount(x.env, x.lengths, num_envs).astype(int) for x in segments]
    longest = int(max(map(np.max, sizes)))
    row_bytes = sum(x.row_bytes for x in jax.tree.leaves(segments[0].steps)) + INDEX_BYTES
    nbytes = longest * num_envs * row_bytes
    blocks = max(min(-(-nbytes // _BLOCK_BYTES), _TARGET_BLOCKS), -(-nbytes // _MAX_BLOCK_BYTES))
    block = -(-longest // blocks)

    placed: Any = buffer
    target = device
    if (axis := mesh_axis(device)) is not None:
        placed = ShardedBuffer(buffer, device.mesh, axis)
        target = NamedSharding(device.mesh, PartitionSpec(None, axis))
    with _on(device):
        state = placed.init(example)
    state = state if axis else jax.device_put(state, device)
    extend = single_op(executor_of(placed), write.extend).call
    for segment, size in zip(segments, sizes, strict=True):
        # With the episodes sorted by env, a step's position gives its episode, and so its row.
        order = np.argsort(segment.env, kind="stable")
        sorted_stops = np.cumsum(segment.lengths[order])
        shifts = segment.stops[order] - sorted_stops
        for start in track(range(0, size.max(), block)):
            t = np.arange(start, start + block)[:, None]
            mask = t < size
            place = (np.cumsum(size) - size + t)[mask]
            rows = place + shifts[np.searchsorted(sorted_stops, place, "right")]
            mask = mask[:, 0] if buffer.num_envs is None else mask
            steps, mask = jax.device_put((_gather(segment.steps, rows, mask), mask), target)
            steps = jax.tree.map(as_leaf, segment.steps, steps)
            state, _ = extend(state, steps, mask, skips_hooks=segment.had_hooks)
            del steps
            jax.block_until_ready(state)
    return placed, state


def _gather(steps: Step, rows: np.ndarray, mask: np.ndarray) -> Step:
    """Returns a block with the given `rows` where `mask` is set."""
    order = np.argsort(rows, kind="stable")
    rows = rows[order]
    places = np.flatnonzero(mask)[order]

    def gather(column: Column) -> np.ndarray:
        block = np.zeros((mask.size, *column.shape[1:]), column.dtype)
        block[places] = column.take(rows)
        return block.reshape(*mask.shape, *column.shape[1:])

    return jax.tree.map(gather, steps)


def _assign_envs(lengths: np.ndarray, num_envs: int) -> np.ndarray:
    """Assigns each episode in turn to the env that has the fewest steps so far."""
    heap = [(0, env) for env in range(min(num_envs, len(lengths)))]
    envs = []
    for length in lengths.tolist():
        size, env = heap[0]
        heapq.heapreplace(heap, (size + length, env))
        envs.append(env)
    return np.array(envs)
