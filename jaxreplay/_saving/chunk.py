"""A chunk: runs of consecutive steps of neighbouring envs, as they lie in one file."""

import dataclasses
import functools
import hashlib
import math

import numpy as np

Tensors = dict[str, np.ndarray]


def same_rows(a: np.ndarray, b: np.ndarray, axes: int = 1) -> np.ndarray:
    """Which rows, on the first `axes`, are equal bit for bit, so that a NaN equals itself."""
    rows, width = a.shape[:axes], math.prod(a.shape[axes:])
    bits = f"u{math.gcd(width * a.itemsize, 8)}"
    a, b = (np.ascontiguousarray(x).reshape(*rows, width).view(bits) for x in (a, b))
    return (a == b).all(-1)


def _next_names(tensors: Tensors) -> list[str]:
    return [name for name in tensors if name.startswith("next_obs")]


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Env `first_env + e` has `count[e]` rows, from its step `start[e]` on. Rows go env by env."""

    first_env: int
    start: np.ndarray
    count: np.ndarray
    tensors: Tensors

    @functools.cached_property
    def _first_row(self) -> np.ndarray:
        return np.cumsum(self.count) - self.count

    @functools.cached_property
    def ids(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's env, and its step number over the env's lifetime."""
        env = np.repeat(np.arange(len(self.count)), self.count)
        return env + self.first_env, np.arange(len(env)) + (self.start - self._first_row)[env]

    def rows(self, env: np.ndarray, number: np.ndarray) -> np.ndarray:
        """The row of each step, or -1 if it is not in this chunk."""
        own = np.clip(env - self.first_env, 0, len(self.count) - 1)
        offset = number - self.start[own]
        found = (own == env - self.first_env) & (offset >= 0) & (offset < self.count[own])
        return np.where(found, self._first_row[own] + offset, -1)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of which steps the rows are, and not of their values."""
        numbers = np.concatenate([[self.first_env], self.start, self.count]).astype("<i8")
        return hashlib.sha256(numbers.tobytes()).hexdigest()[:16]

    def _next_differs(self) -> np.ndarray:
        """The rows whose `next_obs` is not the `obs` of the following row."""
        differs = np.zeros(self.count.sum(), bool)
        differs[-1] = True
        for name in _next_names(self.tensors):
            obs = self.tensors[name.removeprefix("next_")]
            differs[:-1] |= ~same_rows(self.tensors[name][:-1], obs[1:])
        return differs

    def encode(self) -> Tensors:
        tensors = self.tensors | {"start": self.start, "count": self.count}
        if names := _next_names(self.tensors):
            tensors["own_next_obs"] = differs = self._next_differs()
            tensors |= {name: tensors[name][differs] for name in names}
        return tensors

    @staticmethod
    def decode(first_env: int, tensors: Tensors) -> "Chunk":
        start, count = tensors.pop("start"), tensors.pop("count")
        differs = tensors.pop("own_next_obs", None)
        for name in _next_names(tensors):
            next_obs = np.roll(tensors[name.removeprefix("next_")], -1, axis=0)
            next_obs[differs] = tensors[name]
            tensors[name] = next_obs
        return Chunk(first_env, start, count, tensors)
