"""`load`."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxreplay import _arguments
from jaxreplay._buffer import Buffer
from jaxreplay._core import snapshot
from jaxreplay._core.state import State
from jaxreplay._parts import Saved
from jaxreplay._saving import cuts, description, shards
from jaxreplay._saving.chunk import Chunk, Tensors, same_rows
from jaxreplay._saving.folder import Folder
from jaxreplay._saving.saved import Save
from jaxreplay._schema import Schema
from jaxreplay._sharded.buffer import ShardedBuffer
from jaxreplay._step import PyTree, StepId
from jaxreplay._store import Layout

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
        example: As for `Buffer.init`. Needed only if steps hold pytree classes of your own. If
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
    return load_with_notes(path, buffer, given, progress)[0]


def load_with_notes(
    path: str | os.PathLike[str],
    buffer: Buffer | ShardedBuffer,
    given: Schema | None,
    progress: bool,
) -> tuple[State, dict[str, Any]]:
    _arguments.boolean("progress", progress)
    folder, leads = Folder(path), shards.leads(buffer)
    found: list[tuple[State, dict[str, Any]]] = []

    def attempt() -> str | None:
        """Loads, and says which save it was; or `None`, if a newer one took its files away."""
        saved = Save(folder)
        try:
            found.append((_state(saved, buffer, given, progress), saved.manifest["notes"]))
        except FileNotFoundError:
            if folder.has_manifest(saved.manifest):
                raise
            return None
        return saved.manifest["sha256"]

    def hold_savers_back() -> None:
        if leads and folder.storage.is_writable():
            locks.enter_context(folder.storage.lock())

    # NaN and infinity are data here: a return that is not known yet is NaN.
    with jax.debug_nans(False), jax.debug_infs(False), contextlib.ExitStack() as locks:
        for number in range(_ATTEMPTS):
            if number == 1:  # Only now, so that a load as a rule writes nothing and stops nobody.
                shards.everywhere(buffer, hold_savers_back)
            loaded = set(shards.everywhere(buffer, attempt))
            if len(loaded) == 1 and None not in loaded:
                return found[0]
            found.clear()
    raise RuntimeError(
        f"In {_ATTEMPTS} attempts, the save in {folder.name} never stayed the same for a whole "
        "load. Pause the run that saves there, and give all processes a folder that they share."
    )


def _state(
    saved: Save, buffer: Buffer | ShardedBuffer, given: Schema | None, progress: bool
) -> State:
    (local, devices), path = shards.local_buffer(buffer), saved.folder.name
    if given is None:
        given = description.rebuild(saved.manifest["schema"])
        given = local.frames._given(given) if local.frames else given
    layout = local._layout_for(given)
    if leaf := description.difference(saved.manifest["schema"], layout.schema):
        raise ValueError(f"The save in {path} has another schema: {leaf}. Use the saved example.")
    if (num_envs := saved.manifest["num_envs"]) != layout.ring.num_envs * devices:
        raise ValueError(
            f"The save in {path} has {num_envs} envs. Use Buffer(num_envs={num_envs})."
        )
    build = functools.partial(_shard, saved, local, layout, devices, progress)
    return shards.join(buffer, build)


def _shard(
    saved: Save, buffer: Buffer, layout: Layout, devices: int, progress: bool, position: int
) -> State:
    ring, length = layout.ring, saved.manifest["chunk_length"]
    envs = slice(position * ring.num_envs, (position + 1) * ring.num_envs)
    counters = {name: x[envs] for name, x in saved.gathered("env/").items()}
    first = counters["added"] - np.minimum(counters["size"], ring.capacity)
    lag = saved.aligned_lag[envs]
    chunks = list(cuts.chunks_of(envs.start, first, counters["added"], lag, length).values())
    chain = _Chain(ring.num_envs) if layout.shares_frames else None

    state = snapshot.start(layout, buffer._parts, counters, first)
    for chunk in shards.shown(chunks, "load", progress):
        tensors = _block(saved, "steps", chunk)
        if chain:
            chain.check(chunk, tensors)
        if saved.manifest["return_to_go"] != buffer.return_to_go:
            tensors.pop("return_to_go", None)
        block = _fields(layout.schema, tensors)
        state = snapshot.append(buffer._parts, state, block, chunk.count.astype(np.int32))
        jax.block_until_ready(state)  # Or blocks would pile up in memory, waiting for their turn.

    def blocks(kind: str | None) -> Iterator[tuple[StepId, np.ndarray, Tensors]]:
        t, env = np.indices((length, ring.num_envs), np.int32)
        for chunk in chunks:
            id = StepId(env, (chunk.start + t).astype(np.uint32))
            yield id, t < chunk.count, _block(saved, kind, chunk) if kind else {}

    # A shard takes over its own totals; if the shards have changed, the first takes them all.
    totals, mine = saved.gathered("all/"), slice(position, position + 1)
    largest = {name: x.max(0, keepdims=True) for name, x in totals.items()}
    for name, x in totals.items():
        totals[name] = (
            x[mine] if len(saved.shards) == devices else np.zeros_like(x) if position else x
        )
    same = saved.manifest.get("anchors") == shards.anchors_of(buffer)
    rest = Saved(saved.manifest, counters, totals, largest, same, blocks)
    return snapshot.finish(buffer._parts, state, rest)


def _block(saved: Save, kind: str, wanted: Chunk) -> Tensors:
    """The steps of `wanted` as `[T, E, ...]` tensors, each env's from row 0."""
    env, number = wanted.ids
    column = env - wanted.first_env
    row, block = number - wanted.start[column], {}
    for entry in saved.entries(kind, wanted):
        chunk = saved.chunk(entry)
        source = chunk.rows(env, number)
        found = source >= 0
        for name, x in chunk.tensors.items():
            if name not in block:
                shape = (saved.manifest["chunk_length"], len(wanted.count), *x.shape[1:])
                block[name] = np.zeros(shape, x.dtype)
            block[name][row[found], column[found]] = x[source[found]]
    return block


class _Chain:
    """Follows the blocks, to see that inside an episode each `next_obs` is the next `obs`."""

    def __init__(self, num_envs: int) -> None:
        self._goes_on = np.zeros(num_envs, bool)
        self._next_obs: Tensors = {}

    def check(self, chunk: Chunk, block: Tensors) -> None:
        ended = block["terminated"] | block["truncated"]
        goes_on = np.concatenate([self._goes_on[None], ~ended[:-1]])
        goes_on &= np.arange(len(ended))[:, None] < chunk.count[None]
        (env,) = np.nonzero(chunk.count)
        last = chunk.count[env] - 1
        self._goes_on[env] = ~ended[last, env]
        for name in [name for name in block if name.startswith("next_obs")]:
            obs, next_obs = block[name.removeprefix("next_")], block[name]
            carried = self._next_obs.setdefault(name, np.zeros_like(obs[0]))
            pairs = (carried[None], obs[:1]), (next_obs[:-1], obs[1:])
            same = np.concatenate([same_rows(*pair, axes=2) for pair in pairs])
            for t, e in np.argwhere(goes_on & ~same):
                raise ValueError(
                    f"In the save, next_obs of step {chunk.start[e] + t - 1} of env "
                    f"{chunk.first_env + e} is not the next step's obs, so Frames would lose one "
                    "of them. Load it without frames."
                )
            carried[env] = next_obs[last, env]


def _fields(schema: Schema, tensors: Tensors) -> dict[str, Any]:
    fields = {}
    for name, field in schema.recorded:
        leaves = [tensors.pop(leaf) for leaf in schema.names(name)]
        fields[name] = field.treedef.unflatten(map(description.from_tensor, leaves, field.leaves))
    return fields | tensors
