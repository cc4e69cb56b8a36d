"""`open`: a read-only buffer whose large leaves stay in the dataset's own files."""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from jaxreplay import StatefulBuffer, _arguments
from jaxreplay._arrays.memory import aligned_empty
from jaxreplay._executor import Executor
from jaxreplay._external.leaves import ExternalLeaves, leaf_paths, paths_under
from jaxreplay._external.references import computed_with, encode
from jaxreplay._methods import executor_of
from jaxreplay._schema import Schema
from jaxreplay._stateful.buffer import with_leaves
from jaxreplay.datasets import _fill, _load, _tasks
from jaxreplay.datasets._columns import Column, concatenated
from jaxreplay.datasets._dataset import Dataset
from jaxreplay.datasets._reading import Reading


def open(
    source: _load.Source,
    *others: _load.Source,
    lazy: str | Sequence[str] | None = None,
    seed: int = 0,
    prefetch: int = 0,
    batch_device: Any = None,
    **load_arguments: Any,
) -> StatefulBuffer:
    """Returns a read-only buffer that reads or decodes a dataset's large leaves for each batch.

    The other leaves, the index and any priorities are on the device, so views and samplers work as
    they do after `load`. The files must stay as they are: one that changes or goes is an error.

    Args:
        source: What `load` takes, other than a `StatefulBuffer`.
        *others: More sources, each staying in its own files. The rules are those of `merge`.
        lazy: The leaves or subtrees that stay in the files, such as `"obs/pixels"`. `next_obs`
            follows `obs`. By default, videos and the leaves of over 4 kB a step.
        seed: Seeds the draws.
        prefetch: How many batches a thread reads ahead.
        batch_device: A device or a `NamedSharding` for samples.
        **load_arguments: Those of `load`, such as `episodes`, `fields` and `view`.

    Examples:
        >>> pixels = np.ones((5, 64, 64, 3), np.uint8)
        >>> replay = open({"obs": pixels, "episode_ends": [2, 5]})
        >>> replay.sample(8).data.obs.shape, replay.stats().nbytes < pixels.nbytes
        ((8, 64, 64, 3), True)
    """
    if any(isinstance(x, StatefulBuffer) for x in (source, *others)):
        raise TypeError(
            "source is a StatefulBuffer, whose steps may change. Save it and open the folder."
        )
    given = dict(load_arguments)
    choice, extras = given.pop("episodes", None), given.pop("episode_extras", ())
    device = given.pop("device", None)
    with Reading.taken_from(given) as reading:
        datasets = _load.read([source, *others], reading, given, device, stores_all=False)
        datasets = _load.prepared(datasets, reading, choice, extras, reads_large=False)
        if _fill.mesh_axis(device := device or datasets[0].device):
            raise ValueError(
                "A ShardedBuffer is not available with datasets.open. Give device= one device, and "
                "shard the samples with batch_device=."
            )
        buffer = _load.new_buffer(datasets, given, device)
        leaves = _FileLeaves(executor_of(buffer), datasets, lazy, reading)
        buffer, state = _fill.fill(
            buffer,
            list(leaves.with_codes(datasets)),
            leaves.example,
            resize="capacity" not in given,
            device=device,
            track=functools.partial(reading.track, title="Loading"),
            slots_per_step=leaves.slots_per_step,
        )
        _tasks.remember(buffer, datasets[0].tasks)
        options = {"seed": seed, "prefetch": prefetch, "batch_device": batch_device}
        replay = with_leaves(buffer, state, leaves, **options)
        weakref.finalize(leaves, leaves.close_files)
        return replay


class _FileLeaves(ExternalLeaves):
    """A reference counts the frames of the datasets' rows, from 1: a row's `obs`, then `next_obs`.

    Attributes:
        slots_per_step: The frames that a step takes in the state, where none seems to repeat.
    """

    name = "datasets.open"
    refused: ClassVar[dict[str, str]] = (
        ExternalLeaves.refused
        | {"Pickling or copying": "Pass on the arguments, and call datasets.open again."}
        | dict.fromkeys(
            [
                "add",
                "extend",
                "end_episodes",
                "clear",
                "trim",
                "write",
                "save",
                "load",
                "Assigning to state",
            ],
            "Its buffer is read-only. Use datasets.load for one that you can change or save.",
        )
    )

    def __init__(
        self, executor: Executor, datasets: list[Dataset], lazy: Any, reading: Reading
    ) -> None:
        given = Schema.of(_load.common_example(datasets))
        if lazy is None:
            paths = [
                path
                for path, (field, i) in leaf_paths(given).items()
                if any(jax.tree.leaves(getattr(x.steps, field))[i].is_large for x in datasets)
            ]
        else:
            paths = paths_under(
                given, "lazy", _arguments.several("lazy", lazy, str, '"obs/pixels"')
            )
        super().__init__(executor, given, paths)
        self._reading = reading
        self._lock = threading.RLock()  # The columns keep their places in the files.
        self._columns = {
            same[0][:2]: concatenated(*(column for *_, column in same))
            for same in zip(*(self.values(x.steps) for x in datasets), strict=True)
        }
        # The function must not refer to `self`, since it also runs when `self` is deleted.
        self.close_files = functools.partial(_close, reading, [*self._columns.values()])
        frames = self.layout.frames
        self._width = frames.width if frames else 1
        self._length = sum(int(dataset.stops[-1]) for dataset in datasets)
        if 2 * self._width * self._length >= 2**32:
            raise MemoryError(
                f"With stacks of {self._width}, the limit is {2**31 // self._width:,} steps."
            )
        has_obs = any(x.field == "obs" for x in self.leaves.values())
        self.slots_per_step = self.layout.slots_per_step if has_obs else 1

    def with_codes(self, datasets: list[Dataset]) -> Iterator[Dataset]:
        """Yields the datasets with references in place of these leaves."""
        start = 0
        for dataset in datasets:
            steps = self.with_references(dataset.steps, functools.partial(self._codes, start))
            yield dataclasses.replace(dataset, steps=steps)
            start += int(dataset.stops[-1])

    def _codes(self, start: int, path: str, field: str, column: Column) -> Column:
        def take(rows: np.ndarray) -> np.ndarray:
            first = 1 + (2 * (start + rows) + (field == "next_obs")) * self._width
            return self.as_codes(path, encode(first[:, None] + np.arange(self._width)))

        return Column((column.shape[0], *self.code_shape(path)), np.dtype(np.uint32), take)

    def close(self) -> None:
        super().close()
        with self._lock:
            self.close_files()

    def read(self, path: str, numbers: np.ndarray, lease: Any) -> np.ndarray:
        with self._lock:
            return self._read(path, numbers)

    def _read(self, path: str, numbers: np.ndarray) -> np.ndarray:
        leaf = self.leaves[path]
        frames = self.layout.frames
        observation, position = np.divmod(numbers - 1, self._width)
        row, is_next = np.divmod(observation, 2)
        if (row >= self._length).any():
            raise computed_with(path)
        out = aligned_empty((len(numbers), *leaf.frame.shape), leaf.frame.dtype)
        out[numbers == 0] = 0
        try:
            for which, field in enumerate((leaf.field, "next_obs")):
                if (at := (numbers > 0) & (is_next == which)).any():
                    rows, back = np.unique(row[at], return_inverse=True)
                    values = self._columns[path, field].take(rows)
                    if frames and self.layout.takes_stacks and leaf.is_stacked:
                        out[at] = frames.stacking.split(values, 1)[back, position[at]]
                    else:
                        out[at] = values[back]
        finally:
            self._reading.close_hdf5()  # While it is open, no other program could replace it.
        return out


def _close(reading: Reading, columns: list[Column]) -> None:
    reading.close_files()
    for column in columns:
        column.close()
