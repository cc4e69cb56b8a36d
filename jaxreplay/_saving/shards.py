"""Lets `save` and `load` treat both kinds of buffer as shards, each on one device."""

import itertools
import json
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreplay._config import name_in_saves
from jaxreplay._executor import Executor
from jaxreplay._spec import Spec
from jaxreplay._state import State
from jaxreplay._store import Layout

_KNOWN_SAVES: dict[int, set[str]] = {}


def known_saves(buffer: object) -> set[str]:
    """Returns the manifest checksums of the saves that this very object has loaded or written.

    Buffers compare by value, and an equal buffer is a different run, so the key is the identity.
    """
    if id(buffer) not in _KNOWN_SAVES:
        weakref.finalize(buffer, _KNOWN_SAVES.pop, id(buffer), None)
    return _KNOWN_SAVES.setdefault(id(buffer), set())


def anchors_of(spec: Spec) -> str:
    """Describes what determines the default view's anchors. The text is part of the format."""
    frames = spec.frames and (spec.frames.stack, spec.frames.pad)
    if spec.frames and spec.frames.stacked_input and not spec.frames.pad:
        frames = spec.frames.stack, "repeat"  # Every step is an anchor, unlike in version 2.
    return f"{name_in_saves(spec.views[0])}, {frames=}, finished={spec.finished_only}"


def stacked_leaves(layout: Layout) -> list[str]:
    """The leaves of `obs` whose older frames are saved."""
    if not (layout.frames and layout.frames.width > 1):
        return []
    return list(itertools.compress(layout.schema.names("obs"), layout.frames.stacked))


def split(executor: Executor, state: State) -> dict[int, State]:
    """Returns the shards that this process saves, by position, without copying them."""
    if not executor.sharding:
        return {0: jax.device_put(state)}
    state = jax.device_put(state, executor.sharding)

    def on(device: Any) -> State:
        return jax.tree.map(
            lambda x: next(s.data for s in x.addressable_shards if s.device == device), state
        )

    shards = [shard for shard in state.counters.addressable_shards if shard.replica_id == 0]
    return {(shard.index[0].start or 0) // state.words: on(shard.device) for shard in shards}


def is_leader(executor: Executor) -> bool:
    """Whether this is the one process of the buffer that locks the folder and commits."""
    if not executor.sharding:
        return True
    return executor.sharding.mesh.devices.flat[0] in executor.sharding.addressable_devices


def join(executor: Executor, build: Callable[[int], State]) -> State:
    """Assembles a state from the shards `build(position)`, each built on its own device."""
    if not executor.sharding:
        return build(0)
    sharding = executor.sharding
    devices = executor.devices
    built: dict[int, State] = {}
    shards = []
    for device, (index,) in sharding.addressable_devices_indices_map((devices,)).items():
        if (position := index.start or 0) not in built:
            with jax.default_device(device):
                built[position] = build(position)
        shards.append(jax.device_put(built[position], device))

    def assemble(*xs: jax.Array) -> jax.Array:
        shape = (devices * len(xs[0]), *xs[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, sharding, list(xs))

    return jax.tree.map(assemble, *shards)


def all_gather(executor: Executor, work: Callable[[], Any]) -> list[Any]:
    """Runs `work` on each process and gathers its JSON results. If one process fails, all raise."""
    if not executor.sharding or executor.sharding.is_fully_addressable:
        return [work()]
    from jax.experimental.multihost_utils import process_allgather

    failure = None
    try:
        outcome = {"result": work()}
    except Exception as error:
        failure = error
        outcome = {"error": f"{type(error).__name__}: {error}"}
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
