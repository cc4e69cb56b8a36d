"""Reads the steps of this package's own buffers, from a state."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxreplay import Buffer, ShardedBuffer, State, StatefulBuffer, Step, StepId
from jaxreplay._external.store import Lease
from jaxreplay._methods import executor_of
from jaxreplay._ops import read as ops
from jaxreplay._saving.description import key_impl
from jaxreplay._schema import Leaf, Schema
from jaxreplay._stateful.buffer import runner_of
from jaxreplay._xla import is_key, to_numpy
from jaxreplay.datasets import _tasks
from jaxreplay.datasets._columns import Column, joined, jumps
from jaxreplay.datasets._dataset import Dataset
from jaxreplay.datasets._reading import ARGUMENTS, Reading

_READ_BYTES = 2**22
_MAX_ROWS = 2**16


def recognizes(source: Any) -> bool:
    is_pair = isinstance(source, tuple | list) and len(source) == 2 and isinstance(source[1], State)
    if isinstance(source, State | Buffer | ShardedBuffer):
        raise TypeError("A buffer's steps need the buffer and its state: pass (buffer, state).")
    return is_pair or isinstance(source, StatefulBuffer)


def read(source: Any, reading: Reading) -> Dataset:
    lease = Lease()
    if isinstance(source, StatefulBuffer):
        runner = runner_of(source)
        state, lease = reading.enter_context(runner.frozen())
        reading.enter_context(lease)
        buffer, layout = source.buffer, runner.leaves.layout
    else:
        buffer, state = source
        layout = executor_of(buffer).layout_of(state, on_host=True)
    executor = executor_of(buffer)
    schema = layout.given
    first, size = (
        x.astype(np.int64) for x in jax.device_get(executor.run(ops.stored_range, state))
    )
    env_stops = np.cumsum(size)

    def columns(field: str, leaves: tuple[Leaf, ...]) -> list[Column]:
        row_bytes = sum(leaf.nbytes for leaf in leaves) + 1
        block = min(max(_READ_BYTES // row_bytes, 1), _MAX_ROWS, state.layout.capacity)

        @functools.lru_cache(1)  # The leaves of a field are read together.
        def fetch(key: bytes) -> list[np.ndarray]:
            rows = np.frombuffer(key, np.int64)
            env = np.searchsorted(env_stops, rows, "right")
            id = np.stack([env, first[env] + rows - (env_stops - size)[env]])
            id = np.pad(id, ((0, 0), (0, -len(rows) % block)), "edge")  # One shape compiles once.
            found = []
            for env, step in np.split(id, id.shape[1] // block, axis=1):
                part = StepId(env.astype(np.int32), step.astype(np.uint32))
                tree = executor.run(ops.stored, state, part, field=field)
                tree = lease.resolve(tree, stacks=layout.takes_stacks)
                found.append([to_numpy(x) for x in jax.tree.leaves(tree)])
            return [np.concatenate(xs)[: len(rows)] for xs in zip(*found, strict=True)]

        def take(position: int, rows: np.ndarray) -> np.ndarray:
            return fetch(rows.astype(np.int64).tobytes())[position]

        length = int(env_stops[-1])
        return [as_column(x, length, functools.partial(take, i)) for i, x in enumerate(leaves)]

    steps = {name: x.treedef.unflatten(columns(name, x.leaves)) for name, x in schema.recorded}
    kinds = tuple(Leaf((), np.dtype(x)) for x in (bool, bool, np.int32))
    flags = [x.read_all() for x in columns("flags", kinds)]
    schema = dataclasses.replace(schema, is_shuffled=state.layout.given.is_shuffled)
    plain = getattr(buffer, "buffer", buffer)
    options = {x.name: getattr(plain, x.name) for x in dataclasses.fields(plain)}
    dataset = as_dataset(schema, steps, flags, first, size, options, reading)
    return dataclasses.replace(dataset, device=executor.sharding, tasks=_tasks.of_buffer(buffer))


def as_column(leaf: Leaf, length: int, take: Any) -> Column:
    if not is_key(leaf):
        return Column((length, *leaf.shape), leaf.dtype, take)
    data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
    return Column((length, *data.shape), data.dtype, take, key_impl=key_impl(leaf))


def as_dataset(
    schema: Schema,
    fields: dict[str, Any],
    flags: list[np.ndarray],
    first: np.ndarray,
    size: np.ndarray,
    options: dict[str, Any],
    reading: Reading,
) -> Dataset:
    """Truncates each env's open episode. An env has `size` steps, numbered from `first`.

    `flags` has each step's `terminated`, `truncated` and timestep.
    """
    drops_extras = reading.fields.get("extras", "") is None and not schema.plain
    allowed: tuple[str, ...] = (
        "progress",
        *["fields"] * (drops_extras and len(reading.fields) == 1),
    )
    allowed += ("jumps",) * schema.is_shuffled
    for name in () if reading.has_several else ARGUMENTS:
        if name not in allowed and getattr(reading, name):
            raise ValueError(
                f"{name} says how to read another tool's files, but a buffer's steps come back as "
                "they are. Leave it out. Only fields={'extras': None} applies."
            )
    if not size.any():
        raise ValueError("The dataset holds no steps.")
    env_stops = np.cumsum(size)
    terminated, truncated, timesteps = flags
    if schema.is_shuffled and reading.jumps == "cut":
        truncated |= ~terminated & jumps(*(jax.tree.leaves(fields[x]) for x in ("obs", "next_obs")))
        timesteps[:] = 0
    finished = terminated | truncated
    newest = env_stops[size > 0] - 1
    truncated[newest] = ~terminated[newest]
    stops = np.flatnonzero(terminated | truncated) + 1
    env = np.searchsorted(env_stops, stops)
    start = first[env] + np.append(0, stops[:-1]) - (env_stops - size)[env]
    fields = {"obs": None} | fields | ({"extras": None} if drops_extras else {})
    return Dataset(
        Step(**fields, terminated=joined(terminated), truncated=joined(truncated)),
        stops,
        env_stops,
        options["num_envs"],
        np.arange(len(stops)),
        lambda: {"env": env.astype(np.int32), "start": start.astype(np.uint32)},
        {name: x for name, x in options.items() if name not in ("capacity", "num_envs")},
        # An older save does not say whether it had hooks.
        had_hooks=finished[stops - 1] & bool(options.get("on_episode_end", True)),
        flags=None if schema.plain else schema.required_flags,
        timesteps=timesteps[np.append(0, stops[:-1])],
        is_shuffled=schema.is_shuffled and not reading.jumps,
    )
