"""Looking things up in a finished save."""

import functools
from collections.abc import Iterator

import numpy as np

from jaxreplay._saving.chunk import Chunk, Tensors
from jaxreplay._saving.folder import Entry, Folder


class Save:
    def __init__(self, folder: Folder) -> None:
        self.folder, self.manifest = folder, folder.manifest()
        self._chunks: dict[tuple[str, int], list[Entry]] = {}
        for entry in self.manifest["files"]:
            self._chunks.setdefault((entry["kind"], entry.get("chunk", 0)), []).append(entry)
        self.shard_entries = self._chunks["envs", 0]

    @functools.cached_property
    def shards(self) -> list[Tensors]:
        """The counters and totals of each shard, in the order of their envs."""
        return [self.folder.read(entry) for entry in self.shard_entries]

    def gathered(self, prefix: str) -> Tensors:
        """The tensors under `prefix` of all shards, joined along their first axis."""
        names = [name for name in self.shards[0] if name.startswith(prefix)]
        return {n.removeprefix(prefix): np.concatenate([p[n] for p in self.shards]) for n in names}

    def _listed(self, key: str) -> np.ndarray:
        return np.array([x for entry in self.shard_entries for x in entry[key]], np.int64)

    @functools.cached_property
    def added(self) -> np.ndarray:
        is_first = self.manifest["version"] == 1
        return self.gathered("env/")["added"] if is_first else self._listed("added")

    @functools.cached_property
    def lag(self) -> np.ndarray:
        is_first = self.manifest["version"] == 1
        return np.zeros(self.manifest["num_envs"], np.int64) if is_first else self._listed("lag")

    @functools.cached_property
    def aligned_lag(self) -> np.ndarray:
        """Gives the same cuts as `lag`, with every shard's newest chunk at the same index."""
        lag, length = self.lag.copy(), self.manifest["chunk_length"]
        for envs in (slice(*entry["envs"]) for entry in self.shard_entries):
            lag[envs] -= (self.added[envs] + lag[envs]).max() // length * length
        return lag

    @functools.cached_property
    def writes(self) -> int:
        """How often `write` was called on plain items."""
        is_first = self.manifest["version"] == 1
        return int(max(self.gathered("all/")["writes"] if is_first else self._listed("writes")))

    def entries(self, kind: str, wanted: Chunk) -> Iterator[Entry]:
        """The files that may hold some of the steps of `wanted`."""
        env, number = wanted.ids
        index = (number + self.lag[env]) // self.manifest["chunk_length"]
        for one in np.unique(index):
            envs = env[index == one]
            for entry in self._chunks.get((kind, int(one)), ()):
                if ((entry["envs"][0] <= envs) & (envs < entry["envs"][1])).any():
                    yield entry

    def chunk(self, entry: Entry) -> Chunk:
        return Chunk.decode(entry["envs"][0], self.folder.read(entry))
