"""`open`: a read-only buffer whose large leaves stay in the dataset's own files."""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Sequence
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
from jaxreplay._step import Step
from jaxreplay.datasets import _fill, _load
from jaxreplay.datasets._columns import Column
from jaxreplay.datasets._dataset import Dataset
from jaxreplay.datasets._reading import ARGUMENTS, Reading


def open(
    source: _load.Source,
    *,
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
    if isinstance(source, StatefulBuffer):
        raise TypeError(
            "source is a StatefulBuffer, whose steps may change. Save it and open the folder."
        )
    given = dict(load_arguments)
    choice, extras = given.pop("episodes", None), given.pop("episode_extras", ())
    device = given.pop("device", None)
    with Reading(**{x: given.pop(x) for x in ARGUMENTS if x in given}) as reading:
        dataset = _load.read(source, reading, given, device, stores_all=False)
        dataset = _load.prepared(dataset, reading, choice, extras, reads_large=False)
        if _fill.mesh_axis(device := device or dataset.device):
            raise ValueError(
                "A ShardedBuffer is not available with datasets.open. Give device= one device, and "
                "shard the samples with batch_device=."
            )
        buffer = _load.new_buffer([dataset], given, device)
        leaves = _FileLeaves(executor_of(buffer), dataset, lazy, reading)
        _load.issue_warnings(reading)
        buffer, state = _fill.fill(
            buffer,
            [dataclasses.replace(dataset, steps=leaves.steps)],
            leaves.example,
            resize="capacity" not in given,
            device=device,
            track=functools.partial(reading.track, title="Loading"),
            slots_per_step=leaves.slots_per_step,
        )
        for column in jax.tree.leaves(dataset.steps):
            column.close()
        options = {"seed": seed, "prefetch": prefetch, "batch_device": batch_device}
        replay = with_leaves(buffer, state, leaves, **options)
        weakref.finalize(leaves, leaves.close_files)
        return replay


class _FileLeaves(ExternalLeaves):
    """A reference counts the frames of the dataset's rows, from 1: a row's `obs`, then `next_obs`.

    Attributes:
        steps: The dataset's columns, with references.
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

    def __init__(self, executor: Executor, dataset: Dataset, lazy: Any, reading: Reading) -> None:
        given = Schema.of(dataset.example)
        if lazy is None:
            columns = {name: jax.tree.leaves(x) for name, x in dataset.steps._asdict().items()}
            paths = [x for x, (field, i) in leaf_paths(given).items() if columns[field][i].is_large]
        else:
            paths = paths_under(
                given, "lazy", _arguments.several("lazy", lazy, str, '"obs/pixels"')
            )
        super().__init__(executor, given, paths)
        self._reading = reading
        self._lock = threading.RLock()  # The columns keep their places in the files.
        self._columns = {(path, field): x for path, field, x in self.values(dataset.steps)}
        # It must not refer to this object, since it also runs when this one is deleted.
        self.close_files = functools.partial(_close, reading, [*self._columns.values()])
        frames = self.layout.frames
        self._width = frames.width if frames else 1
        self._length = int(dataset.stops[-1])
        if 2 * self._width * self._length >= 2**32:
            raise MemoryError(
                f"With stacks of {self._width}, the limit is {2**31 // self._width:,} steps."
            )
        self.steps: Step = self.with_references(dataset.steps, self._codes)
        has_obs = any(x.field == "obs" for x in self.leaves.values())
        self.slots_per_step = self.layout.slots_per_step if has_obs else 1

    def _codes(self, path: str, field: str, _: Column) -> Column:
        def take(rows: np.ndarray) -> np.ndarray:
            first = 1 + (2 * rows + (field == "next_obs")) * self._width
            return self.as_codes(path, encode(first[:, None] + np.arange(self._width)))

        return Column((self._length, *self.code_shape(path)), np.dtype(np.uint32), take)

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
                    if frames and frames.option.stacked_input and leaf.is_stacked:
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
