"""Assigns the chosen episodes to a buffer's envs, and reads them as blocks for `extend`."""

import dataclasses
import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay import Step
from jaxreplay._spec import Spec
from jaxreplay.datasets._columns import INDEX_BYTES, Column
from jaxreplay.datasets._dataset import Dataset

# Steps go to the device in blocks, so that neither it nor the host holds them twice. A block may
# visit every env's place in the file, so a large dataset has larger blocks.
_BLOCK_BYTES = 2**23
_MAX_BLOCK_BYTES = 2**25
_TARGET_BLOCKS = 64


@dataclasses.dataclass(frozen=True)
class _Segment:
    """Episodes of one dataset that are added together, each to its `env`."""

    dataset: Dataset
    episodes: np.ndarray
    env: np.ndarray
    had_hooks: bool

    def sizes(self, num_envs: int) -> np.ndarray:
        return np.bincount(self.env, self.dataset.lengths[self.episodes], num_envs).astype(int)


class Block(NamedTuple):
    """`[T, E]` steps in NumPy, their mask, and the columns that they were read from."""

    steps: Step
    mask: np.ndarray
    columns: Step
    had_hooks: bool


class Placement:
    """A *fragment* is an episode whose start was evicted from the buffer that it comes from.

    It keeps its timesteps if it comes first in an empty env. Anywhere else it starts at 0, which is
    refused if that would change a stack or an anchor.

    Attributes:
        total: The number of steps.
        timesteps: `[E]`. That of each env's first step.
    """

    def __init__(
        self, spec: Spec, num_envs: int | None, datasets: Sequence[Dataset], is_empty: bool = True
    ) -> None:
        self._spec = spec
        self._has_env_axis = num_envs is not None
        self._num_envs = envs = num_envs or 1
        self._lengths = lengths = np.concatenate([x.lengths[x.chosen] for x in datasets])
        self._has_next_obs = datasets[0].steps.next_obs is not None
        self.total = int(lengths.sum())
        timesteps = np.concatenate([x.first_timesteps[x.chosen] for x in datasets])
        leads = (timesteps > 0) & spec.needs_episode_starts
        if leads.sum() > envs * is_empty:
            raise _fragments_error(int(leads.sum()), is_empty)
        self._env = env = np.concatenate([x.env[x.chosen] for x in datasets])
        is_crowded = np.bincount(env[leads], minlength=1).max() > 1
        if is_crowded or any(len(x.env_stops) != envs for x in datasets):
            order = np.argsort(~leads, kind="stable")
            env[order] = _assign_envs(lengths[order], envs)
        self._segments = [x for kind in (leads, ~leads) for x in self._split(datasets, kind)]
        self.timesteps = np.zeros(envs, np.int32)
        for segment in reversed(self._segments):
            at, first = np.unique(segment.env, return_index=True)
            episodes = segment.episodes[first]
            self.timesteps[at] = segment.dataset.first_timesteps[episodes]

    def _split(self, datasets: Sequence[Dataset], wanted: np.ndarray) -> Iterator[_Segment]:
        edges = np.cumsum([len(x.chosen) for x in datasets])[:-1]
        own = np.split(self._env, edges), np.split(wanted, edges)
        for dataset, env, is_wanted in zip(datasets, *own, strict=True):
            had_hooks = dataset.had_hooks & bool(self._spec.hooks)
            had_hooks = np.broadcast_to(had_hooks, dataset.stops.shape)[dataset.chosen]
            for kind in (True, False):  # An episode that was open is the last of its env.
                if (at := is_wanted & (had_hooks == kind)).any():
                    yield _Segment(dataset, dataset.chosen[at], env[at], kind)

    def slots(self, per_step: int = 1) -> int:
        """The capacity that the fullest env needs."""
        slots = np.bincount(self._env, self._lengths, self._num_envs).astype(int) * per_step
        if self._spec.frames is not None and self._has_next_obs:
            # Each episode's final observation takes a slot, and each env has one to spare.
            slots += np.bincount(self._env, minlength=self._num_envs) - 1
        return int(slots.max())

    def blocks(self, track: Callable[[Iterable[Any]], Iterable[Any]]) -> Iterator[Block]:
        """All have one shape, so that one program adds them."""
        longest = max(int(x.sizes(self._num_envs).max()) for x in self._segments)
        columns = jax.tree.leaves(self._segments[0].dataset.steps)
        nbytes = longest * self._num_envs * (sum(x.row_bytes for x in columns) + INDEX_BYTES)
        count = max(min(-(-nbytes // _BLOCK_BYTES), _TARGET_BLOCKS), -(-nbytes // _MAX_BLOCK_BYTES))
        block = -(-longest // count)
        for segment in self._segments:
            dataset, size = segment.dataset, segment.sizes(self._num_envs)
            # With the episodes sorted by env, a step's position gives its episode, and so its row.
            episodes = segment.episodes[np.argsort(segment.env, kind="stable")]
            sorted_stops = np.cumsum(dataset.lengths[episodes])
            shifts = dataset.stops[episodes] - sorted_stops
            for start in track(range(0, size.max(), block)):
                t = np.arange(start, start + block)[:, None]
                mask = t < size
                place = (np.cumsum(size) - size + t)[mask]
                rows = place + shifts[np.searchsorted(sorted_stops, place, "right")]
                mask = mask if self._has_env_axis else mask[:, 0]
                yield Block(
                    _gather(dataset.steps, rows, mask), mask, dataset.steps, segment.had_hooks
                )
            dataset.close()


def _fragments_error(count: int, is_empty: bool) -> ValueError:
    return ValueError(
        f"The starts of {count:,} episodes were evicted, and this buffer's views or frames depend "
        "on where episodes start. Pass episodes=lambda t: t['timestep'] == 0 to leave them out"
        f"{f', or num_envs={count} so that each comes first in an env' * is_empty}."
    )


def _gather(steps: Step, rows: np.ndarray, mask: np.ndarray) -> Step:
    """Returns a block with the given `rows` where `mask` is set."""
    order = np.argsort(rows, kind="stable")
    rows = rows[order]
    places = np.flatnonzero(mask)[order]

    def gather(column: Column) -> np.ndarray:
        block = np.zeros((mask.size, *column.shape[1:]), column.dtype)
        block[places] = column.take(rows)
        return block.reshape(*mask.shape, *column.shape[1:])

    return jax.tree.map(gather, steps)


def _assign_envs(lengths: np.ndarray, num_envs: int) -> np.ndarray:
    """Assigns each episode in turn to the env that has the fewest steps so far."""
    heap = [(0, env) for env in range(min(num_envs, len(lengths)))]
    envs = []
    for length in lengths.tolist():
        size, env = heap[0]
        heapq.heapreplace(heap, (size + length, env))
        envs.append(env)
    return np.array(envs)
