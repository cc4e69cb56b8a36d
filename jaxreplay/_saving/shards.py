"""A state as shards that each lie on one device, whether or not it is sharded."""

import json
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxreplay._buffer import Buffer
from jaxreplay._core.state import State
from jaxreplay._saving.extra import require
from jaxreplay._sharded.buffer import ShardedBuffer

T = TypeVar("T")


def local_buffer(buffer: Any) -> tuple[Buffer, int]:
    """The buffer of one shard, and how many shards there are."""
    if not isinstance(buffer, Buffer | ShardedBuffer):
        raise TypeError(f"buffer must be a Buffer or a ShardedBuffer, got {type(buffer).__name__}.")
    return buffer._local, buffer._devices


def anchors_of(buffer: Buffer) -> str:
    """What decides the anchors of the default view, in words that outlive a release."""
    frames = buffer.frames and (buffer.frames.stack, buffer.frames.pad)
    finished = buffer.return_to_go is not None or bool(buffer.on_episode_end)
    return f"{buffer._views[0]._form}, {frames=}, {finished=}"


def split(buffer: Buffer | ShardedBuffer, state: State) -> dict[int, State]:
    """The shards that this process is to save, by their position. Nothing is copied."""
    if not isinstance(buffer, ShardedBuffer):
        return {0: jax.device_put(state)}
    state = jax.device_put(state, buffer._sharding())

    def on(device: Any) -> State:
        return jax.tree.map(
            lambda x: next(s.data for s in x.addressable_shards if s.device == device), state
        )

    shards = [shard for shard in state.counters.addressable_shards if shard.replica_id == 0]
    return {(shard.index[0].start or 0) // state.words: on(shard.device) for shard in shards}


def leads(buffer: Buffer | ShardedBuffer) -> bool:
    """Whether this process, of those that hold the buffer, does what only one may do."""
    if not isinstance(buffer, ShardedBuffer):
        return True
    return buffer.mesh.devices.flat[0] in buffer._sharding().addressable_devices


def join(buffer: Buffer | ShardedBuffer, build: Callable[[int], State]) -> State:
    """The state whose shard at each position is `build(position)`, made on its own device."""
    if not isinstance(buffer, ShardedBuffer):
        return build(0)
    sharding, devices = buffer._sharding(), buffer._devices
    built: dict[int, State] = {}
    shards = []
    for device, (index,) in sharding.addressable_devices_indices_map((devices,)).items():  # type: ignore[misc]
        if (position := index.start or 0) not in built:
            with jax.default_device(device):
                built[position] = build(position)
        shards.append(jax.device_put(built[position], device))

    def whole(*xs: jax.Array) -> jax.Array:
        shape = (devices * len(xs[0]), *xs[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, sharding, list(xs))

    return jax.tree.map(whole, *shards)


def everywhere(buffer: Buffer | ShardedBuffer, work: Callable[[], Any]) -> list[Any]:
    """The JSON results of `work` on each process of the buffer. If one fails, all raise."""
    if not isinstance(buffer, ShardedBuffer) or buffer._sharding().is_fully_addressable:
        return [work()]
    from jax.experimental.multihost_utils import process_allgather

    failure = None
    try:
        outcome = {"result": work()}
    except Exception as error:
        failure, outcome = error, {"error": f"{type(error).__name__}: {error}"}
    text = json.dumps(outcome).encode()
    padded = text.ljust(int(np.max(process_allgather(np.int32(len(text))))))
    outcomes = [
        json.loads(row.tobytes()) for row in process_allgather(np.frombuffer(padded, np.uint8))
    ]
    if failure:
        raise failure
    for process, outcome in enumerate(outcomes):
        if "error" in outcome:
            raise RuntimeError(f"Process {process} failed with {outcome['error']}")
    return [outcome["result"] for outcome in outcomes]


def shown(items: list[T], label: str, progress: bool) -> Iterable[T]:
    if not progress:
        return items
    return require("tqdm.auto", "progress=True").tqdm(items, desc=label, unit="chunk")
