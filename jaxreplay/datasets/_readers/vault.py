"""Reads flashbax's Vaults: a `[envs, time, ...]` Zarr array for each leaf, in one OCDBT store."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxreplay.datasets._recording import Part, Recording, name_of, require
from jaxreplay.datasets._sources import Lazy, env_slice


def recognizes(folder: Path) -> bool:
    return (folder / "metadata.json").is_file() and (folder / "manifest.ocdbt").is_file()


def read(folder: Path, metadata: dict[str, Any]) -> Recording:
    if "structure_shape" not in metadata or int(metadata.get("version", 0)) != 1:
        raise ValueError(
            f"{folder} is a Vault of version {metadata.get('version')}; 1.2 can be read. "
            "Write it again with flashbax 0.1.3."
        )
    tensorstore = require("tensorstore")
    base = {"driver": "file", "path": f"{folder.resolve()}/"}

    @contextlib.contextmanager
    def reading(name: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(f"{folder} is damaged: its {name!r} cannot be read.") from error

    def source(name: str, length: int | None = None) -> Lazy:
        spec = {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": base, "path": name}}
        with reading(name):
            store = tensorstore.open(spec, read=True).result()
        shape = store.shape if length is None else (store.shape[0], length, *store.shape[2:])
        read = reading(name)(lambda index: store[index].read().result())
        return Lazy(shape, store.dtype.numpy_dtype, read)

    # The arrays are declared with a huge length. `vault_index` is the number of steps written.
    length = int(source("vault_index")[0:1][0])
    arrays = {
        name_of(path): source("".join(f"{getattr(key, 'key', '')}." for key in path), length)
        for path, _ in jax.tree.leaves_with_path(metadata["structure_shape"])
    }
    num_envs = max((x.shape[0] for x in arrays.values()), default=0)
    return Recording(
        [Part({name: env_slice(x, env) for name, x in arrays.items()}) for env in range(num_envs)],
        lengths=(length,) * num_envs if num_envs > 1 else None,
        axes="T",
    )
