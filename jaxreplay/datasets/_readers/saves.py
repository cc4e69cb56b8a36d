"""Reads the steps in a folder that `jaxreplay.save` wrote, without loading its state."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np

import jaxreplay
from jaxreplay._saving import chunks, description
from jaxreplay._saving.folder import FORMAT, MANIFEST, Checkpoint, Entry, Folder
from jaxreplay._saving.storage import require
from jaxreplay._schema import Leaf, older_name
from jaxreplay._store import stacked_schema, stacking_of, takes_stacks
from jaxreplay._xla import is_key
from jaxreplay.datasets._columns import Column, joined
from jaxreplay.datasets._dataset import Dataset
from jaxreplay.datasets._readers.buffers import as_column, as_dataset
from jaxreplay.datasets._reading import Reading
from jaxreplay.datasets._sources import File, Lazy, whole


def recognizes(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() and f'"{FORMAT}"'.encode() in (
        folder / MANIFEST
    ).read_bytes()


def read(folder: Path, reading: Reading, given: dict[str, Any]) -> Dataset:
    saved = Checkpoint(Folder(folder))
    manifest = saved.manifest
    counters = saved.gathered("env/")
    size = counters["size"].astype(np.int64)
    first = counters["added"] - size
    if not size.any():
        raise ValueError("The dataset holds no steps.")

    files = [_Tensors(saved, folder, x) for x in manifest["files"] if x["kind"] == "steps"]
    tensors = {name: joined(*(x.lazy(name) for x in files)) for name in files[0].names}
    for field, leaves, shift in chunks.predicted(tensors):
        is_own = tensors[f"own_{field}"].read_all()
        for name, source in leaves.items():
            own = tensors[name]
            take = chunks.decoder(is_own, own.take, tensors[source].take, shift)
            tensors[name] = Column((len(is_own), *own.shape[1:]), own.dtype, take)

    # The files hold all envs for a stretch of time, but a dataset has one env after another.
    env, number = (np.concatenate(x) for x in zip(*(x.ids() for x in files), strict=True))
    order = np.lexsort((number, env))
    order = order[(number >= first[env])[order]]

    options = _options(manifest)
    stored = description.rebuild(manifest["schema"], "Load it, and pass (buffer, state) instead.")
    stack = manifest.get("stack", 1)
    frames: Any = options.get("frames") or given.get("frames") if stack > 1 else None
    if stack > 1 and not (takes_stacks(frames) and frames.stack == stack):
        raise ValueError(
            f"The save in {folder} has stacks. Pass the frames= that it was saved with."
        )
    schema = stacked_schema(frames, stored)

    def column(name: str, frame: Leaf, leaf: Leaf) -> Column:
        def take(rows: np.ndarray) -> np.ndarray:
            names = [*(older_name(n, name) for n in range(stack - 1, 0, -1) if frame != leaf), name]
            found = [tensors[x].take_unordered(order[rows]) for x in names]
            found = found if is_key(leaf) else [description.from_tensor(x, leaf) for x in found]
            is_stack = frames and frame != leaf
            return stacking_of(frames).join(np.stack(found, 1), 1) if is_stack else found[0]

        return as_column(leaf, len(order), take)

    steps = {
        name: x.treedef.unflatten(
            map(column, schema.names(name), stored.fields[name].leaves, x.leaves)
        )
        for name, x in schema.recorded
    }
    flags = [tensors[name].read_all()[order] for name in ("terminated", "truncated", "timestep")]
    schema = dataclasses.replace(schema, is_shuffled=manifest.get("shuffled", False))
    return as_dataset(schema, steps, flags, first, size, options, reading)


class _Tensors:
    """One file of steps. Its checksum is verified once, and then its tensors are read in slices."""

    def __init__(self, saved: Checkpoint, folder: Path, entry: Entry) -> None:
        self._first_env = entry["envs"][0]
        self._file = File(folder / entry["name"])
        if saved.folder.storage.sha256(entry["name"]) != entry["sha256"]:
            raise ValueError(f"{self._file.path} is damaged: it does not match its checksum.")
        with self._opened() as file:
            self.names = list(file.keys())
            self._shapes = {n: tuple(file.get_slice(n).get_shape()) for n in self.names}
            self._dtypes = {n: _DTYPES[file.get_slice(n).get_dtype()] for n in self.names}

    def _opened(self) -> Any:
        return require("safetensors").safe_open(self._file.checked(), "np")

    def _read(self, name: str, index: slice) -> np.ndarray:
        with self._opened() as file:
            return file.get_slice(name)[index]

    def lazy(self, name: str) -> Lazy:
        return Lazy(self._shapes[name], self._dtypes[name], functools.partial(self._read, name))

    def ids(self) -> tuple[np.ndarray, np.ndarray]:
        return chunks.Chunk(
            self._first_env, whole(self.lazy("start")), whole(self.lazy("count"))
        ).ids


_DTYPES = {"BOOL": np.dtype(bool)} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}")
    for kind in "iuf"
    for size in (1, 2, 4, 8)[kind == "f" :]
}


def _options(manifest: dict[str, Any]) -> dict[str, Any]:
    if (described := manifest.get("options")) is None:  # Versions 1 and 2 record only these two.
        num_envs = manifest["num_envs"] if manifest["num_envs"] > 1 else None
        return {"num_envs": num_envs, "return_to_go": manifest["return_to_go"]}
    defaults = {field.name: field.default for field in dataclasses.fields(jaxreplay.Buffer)}
    return defaults | {
        n: description.rebuild_option(vars(jaxreplay), x) for n, x in described.items()
    }
