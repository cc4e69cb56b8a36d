"""`load`: rebuilds a state from a save, one chunk at a time."""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay import _arguments
from jaxreplay._buffer import Buffer
from jaxreplay._executor import Executor
from jaxreplay._external.store import LeafStore
from jaxreplay._methods import executor_of
from jaxreplay._ops import snapshot
from jaxreplay._saving import chunks, description, shards
from jaxreplay._saving.chunks import Chunk, Tensors
from jaxreplay._saving.folder import Checkpoint, Folder
from jaxreplay._schema import Schema, older_name, split_older
from jaxreplay._sharded import ShardedBuffer
from jaxreplay._state import State
from jaxreplay._step import PyTree, Step, StepId
from jaxreplay._store import Layout, stacked_schema
from jaxreplay._warnings import warn

_ATTEMPTS = 20


def load(
    path: str | os.PathLike[str],
    buffer: Buffer | ShardedBuffer,
    example: PyTree = None,
    *,
    progress: bool = False,
) -> State:
    """Returns the state that `save` wrote. It runs no hooks.

    With the same buffer, later samples are the same key for key. The buffer may also have another
    capacity (the newest steps are kept), other views and options, or another number of devices.
    It must have the same `num_envs`. While the folder is being saved to, it returns the old save
    or the new.

    Args:
        path: The save's folder, as a local path or a URL that fsspec serves.
        buffer: The buffer that the state is for.
        example: As for `Buffer.init`. Needed only if steps contain pytree classes of your own. If
            given, the save must match it.
        progress: Shows a progress bar.

    Examples:
        >>> import tempfile
        >>> from jaxreplay import save
        >>> big, small = Buffer(4), Buffer(2)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(folder, big, big.extend(big.init(0), [10, 11, 12]))
        ...     small.contents(load(folder, small)).data.tolist()
        [11, 12]
    """
    given = None if example is None else Schema.of(example)
    return load_with_notes(path, buffer, given, progress, shards.known_saves(buffer)).state


class Loaded(NamedTuple):
    state: State
    leaves: LeafStore
    notes: dict[str, Any]


def load_with_notes(
    path: str | os.PathLike[str],
    buffer: Buffer | ShardedBuffer,
    given: Schema | None,
    progress: bool,
    known: set[str],
    empty_store: Callable[[Layout], LeafStore] = LeafStore,
) -> Loaded:
    """Also adds the save to the run's `known` saves. `empty_store` says where its leaves go."""
    _arguments.boolean("progress", progress)
    executor = executor_of(buffer)
    folder = Folder(path)
    found: list[Loaded] = []

    def attempt() -> str | None:
        """Loads and returns the save's checksum, or `None` if a newer save removed its files."""
        saved = Checkpoint(folder)
        try:
            leaves = empty_store(_checked_layout(saved, executor, given))
            build = functools.partial(_load_shard, saved, executor, leaves, progress)
            state = executor.marked(
                shards.join(executor, build), saved.manifest.get("shuffled", False)
            )
            found.append(Loaded(state, leaves, saved.manifest["notes"]))
        except FileNotFoundError:
            if folder.has_manifest(saved.manifest):
                raise
            return None
        return saved.manifest["sha256"]

    def lock_out_saves() -> None:
        if shards.is_leader(executor) and folder.storage.is_writable():
            locks.enter_context(folder.storage.lock())

    # NaN and infinity are valid data: a return that is not yet known is NaN.
    with jax.debug_nans(False), jax.debug_infs(False), contextlib.ExitStack() as locks:
        for number in range(_ATTEMPTS):
            if number == 1:  # Lock only on a retry, so that most loads write and block nothing.
                shards.all_gather(executor, lock_out_saves)
            loaded = set(shards.all_gather(executor, attempt))
            if len(loaded) == 1 and None not in loaded:
                known.update(loaded)
                return found[0]
            found.clear()
    raise RuntimeError(
        f"The save in {folder.name} changed during each of {_ATTEMPTS} attempts to load it. "
        "Pause the run that saves there, and give all processes a folder that they share."
    )


def _checked_layout(saved: Checkpoint, executor: Executor, given: Schema | None) -> Layout:
    """The layout of a state with all the leaves. Raises if the save does not fit it."""
    path = saved.folder.name
    frames = executor.spec.frames
    fix = "Pass load the example that you gave to init."
    given = given or stacked_schema(frames, description.rebuild(saved.manifest["schema"], fix))
    is_shuffled = saved.manifest.get("shuffled", False)
    layout = executor.spec.layout_for(dataclasses.replace(given, is_shuffled=is_shuffled))
    if leaf := description.difference(saved.manifest["schema"], layout.schema):
        raise ValueError(f"The save in {path} has another schema: {leaf}. Use the saved example.")
    if (num_envs := saved.manifest["num_envs"]) != layout.ring.num_envs * executor.devices:
        raise ValueError(
            f"The save in {path} has {num_envs} envs. Use Buffer(num_envs={num_envs})."
        )
    if frames and layout.takes_stacks and not (frames.pad or _has_stacks(saved, layout)):
        warn(
            f"The save in {path} has single frames, and not the stacks that opened its episodes. "
            "Each is taken to continue the stack before it, unless next_obs shows a reset."
        )
    return layout


def _has_stacks(saved: Checkpoint, layout: Layout) -> bool:
    is_deep = not layout.frames or saved.manifest.get("stack", 1) >= layout.frames.width
    return is_deep and set(shards.stacked_leaves(layout)) <= set(saved.manifest.get("stacked", ()))


def _load_shard(
    saved: Checkpoint, executor: Executor, leaves: LeafStore, progress: bool, position: int
) -> State:
    spec = executor.spec
    layout = leaves.layout
    ring = layout.ring
    length = saved.manifest["chunk_length"]
    envs = slice(position * ring.num_envs, (position + 1) * ring.num_envs)
    counters = {name: x[envs] for name, x in saved.gathered("env/").items()}
    first = counters["added"] - np.minimum(counters["size"], ring.capacity)
    lag = saved.aligned_lag[envs]
    wanted = list(chunks.split_steps(envs.start, first, counters["added"], lag, length).values())

    earlier = _earlier_steps(layout, counters)
    earlier = earlier and _stored(leaves, earlier, earlier["count"])
    state = snapshot.start(leaves.state_layout, spec.parts, counters, first, earlier)
    previous = None
    for chunk in chunks.with_progress_bar(wanted, len(wanted), "load", progress):
        tensors = _read_block(saved, "steps", chunk)
        if saved.manifest["return_to_go"] != spec.return_to_go:
            tensors.pop("return_to_go", None)
        if not _has_stacks(saved, layout):
            tensors = {name: x for name, x in tensors.items() if not split_older(name)[0]}
        block = _fields(layout.schema, tensors)
        count = chunk.count.astype(np.int32)
        if layout.takes_stacks:
            block, previous = snapshot.with_stacks(layout, previous, block, count)
        state = snapshot.append(spec.parts, state, _stored(leaves, block, count), count)
        jax.block_until_ready(state)  # Otherwise queued blocks would accumulate in memory.

    def priorities(from_save: bool) -> Iterator[tuple[StepId, np.ndarray, Tensors]]:
        t, env = np.indices((length, ring.num_envs), np.int32)
        for chunk in wanted:
            block = {"priority": np.full(t.shape, -1, np.float32)}
            if from_save:
                block = _read_block(saved, "priorities", chunk)
            if (
                saved.manifest["version"] < 3
            ):  # Versions 1 and 2 have 0 for steps that are not anchors.
                block["priority"][block["priority"] <= 0] = -1
            id = StepId(env, (chunk.start + t).astype(np.uint32))
            yield jax.tree.map(np.ravel, (id, t < chunk.count, block))

    # Each shard restores its own totals. If the number of shards differs, the first gets them all.
    totals = saved.gathered("all/")
    largest = {name: x.max(0, keepdims=True) for name, x in totals.items()}
    if len(saved.shards) == executor.devices:
        totals = {name: x[position : position + 1] for name, x in totals.items()}
    elif position > 0:
        totals = {name: np.zeros_like(x) for name, x in totals.items()}
    same_anchors = saved.manifest.get("anchors") == shards.anchors_of(spec)
    about = saved.manifest["alpha"], same_anchors, _has_stacks(saved, layout)
    rest = snapshot.Saved(counters, totals, largest, *about, priorities)
    return snapshot.finish(spec.parts, state, rest, envs.start)


def _stored(leaves: LeafStore, block: dict[str, Any], count: Any) -> dict[str, Any]:
    """Writes the external leaves of each env's first `count` steps, and puts in references."""
    steps = Step(**{name: block.get(name) for name in Step._fields})
    mask = np.arange(len(block["timestep"]))[:, None] < count
    steps, commit = leaves.write(steps, mask, None, mask.shape)
    commit()
    return block | {name: x for name, x in steps._asdict().items() if name in block}


def _earlier_steps(layout: Layout, counters: Tensors) -> dict[str, Any] | None:
    """The `[T, E]` evicted steps whose frames the oldest stacks need, if the save has any."""
    if not (layout.history and "earlier:timestep" in counters and counters["earlier"].any()):
        return None
    tensors = {
        n.removeprefix("earlier:"): x for n, x in counters.items() if n.startswith("earlier:")
    }
    timestep = tensors.pop("timestep")
    block = _fields(layout.schema, {name: x.swapaxes(0, 1) for name, x in tensors.items()})
    t = np.arange(len(jax.tree.leaves(block)[0]), dtype=np.int32)[:, None]
    count = np.where(counters["size"] > layout.ring.capacity, 0, counters["earlier"])
    return block | {"timestep": timestep + t, "count": count.astype(np.int32)}


def _read_block(saved: Checkpoint, kind: str, wanted: Chunk) -> Tensors:
    """Returns the steps of `wanted` as `[T, E, ...]` tensors. Each env starts at row 0."""
    env, number = wanted.ids
    column = env - wanted.first_env
    row = number - wanted.start[column]
    block = {}
    for entry in saved.entries(kind, wanted):
        chunk = saved.chunk(entry)
        source = chunk.rows(env, number)
        found = source >= 0
        to, source = (row[found], column[found]), source[found]
        for name, x in chunk.tensors.items():
            if name not in block:
                shape = (saved.manifest["chunk_length"], len(wanted.count), *x.shape[1:])
                block[name] = np.zeros(shape, x.dtype)
            block[name][to] = x[source]
    return block


def _fields(schema: Schema, tensors: Tensors) -> dict[str, Any]:
    """Gathers the tensors of each field, and of its older frames, into a pytree."""
    backs = sorted({0, *(split_older(name)[0] for name in tensors)})
    fields = {}
    for back, (name, field) in itertools.product(backs, schema.recorded):
        names = schema.names(older_name(back, name))
        if any(x in tensors for x in names) or not names:
            pairs = zip(names, field.leaves, strict=True)
            leaves = [
                description.from_tensor(tensors.pop(x), leaf) if x in tensors else None
                for x, leaf in pairs
            ]
            fields[older_name(back, name)] = field.treedef.unflatten(leaves)
    return fields | tensors
