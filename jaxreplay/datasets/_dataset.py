"""What every source becomes: finished episodes over lazy columns."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxreplay import Step
from jaxreplay.datasets._columns import Column, blocks
from jaxreplay.datasets._recording import PyTree


@dataclasses.dataclass(frozen=True)
class Dataset:
    """`N` steps in `K` episodes, of which some are chosen.

    Attributes:
        steps: `[N, ...]` columns, one env after another. The last step of each episode has a flag.
        stops: `[K]`. The row after each episode's last.
        env_stops: The row after each env's last.
        num_envs: The number of envs, if the source has an env axis.
        chosen: The ascending indices of the episodes to store.
        facts: Reads the `[K]` columns that describe the episodes.
        options: The options of `Buffer` that carry over.
        device: Where the store goes by default.
        had_hooks: `[K]`. Whether each episode has been through a buffer's hooks.
        flags: The flags that the example has, or `None` for a plain item, which is in `extras`.
        timesteps: `[K]`. That of each episode's first step: 0, unless its start was evicted.
        is_shuffled: Whether neighbouring rows of an episode are unrelated steps.
        tasks: Reads the text of each `task_index`.
    """

    steps: Step
    stops: np.ndarray
    env_stops: np.ndarray
    num_envs: int | None
    chosen: np.ndarray
    facts: Callable[[], dict[str, np.ndarray]]
    options: dict[str, Any]
    device: Any = None
    had_hooks: np.ndarray | bool = False
    flags: tuple[str, ...] | None = ("terminated", "truncated")
    timesteps: np.ndarray | int = 0
    is_shuffled: bool = False
    tasks: Callable[[], list[str] | None] = lambda: None

    @property
    def first_timesteps(self) -> np.ndarray:
        return np.broadcast_to(self.timesteps, self.stops.shape)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.stops, prepend=0)

    @property
    def env(self) -> np.ndarray:
        return np.searchsorted(self.env_stops, self.stops)

    @property
    def example(self) -> PyTree:
        example = jax.tree.map(one_step, self.steps.replace(terminated=None, truncated=None))
        if self.flags is None:
            return example.extras
        return example.replace(**dict.fromkeys(self.flags, False))

    def chosen_blocks(self, column: Column) -> Iterator[np.ndarray]:
        """Reads a column's values in the chosen episodes, a block at a time."""
        is_chosen = np.isin(np.arange(len(self.stops)), self.chosen)
        for rows in blocks(column):
            if len(rows := rows[is_chosen[np.searchsorted(self.stops, rows, "right")]]):
                yield column.take(rows)

    def close(self) -> None:
        """Closes the files that reading has left open."""
        for column in jax.tree.leaves(self.steps):
            column.close()

    def check_chosen(self) -> None:
        """Raises if a chosen episode lacks a file, or disagrees with its metadata."""

    def storable(self, warnings: list[str], reads_large: bool = True) -> "Dataset":
        """Returns it with only the arrays that a buffer can store, once episodes are chosen."""
        return self


def stored_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype.newbyteorder("=")))


def one_step(column: Column) -> Any:
    one = jax.ShapeDtypeStruct(column.shape[1:], stored_dtype(column.dtype))
    return jax.eval_shape(lambda x: as_leaf(column, x), one) if column.key_impl else one


def as_leaf(column: Column, rows: Any) -> Any:
    """Returns rows of the column as a buffer takes them."""
    return jax.random.wrap_key_data(rows, impl=column.key_impl) if column.key_impl else rows
