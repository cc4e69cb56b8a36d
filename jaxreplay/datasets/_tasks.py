"""The texts of LeRobot's tasks, and one numbering of them for several sources."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from jaxreplay.datasets._columns import Column
from jaxreplay.datasets._dataset import Dataset

Tasks = list[str] | None

_OF_BUFFERS: dict[int, Callable[[], Tasks]] = {}


def remember(buffer: object, read: Callable[[], Tasks]) -> None:
    """Lets a buffer from `load` be a source that still has its texts. Equal buffers may differ."""
    _OF_BUFFERS[id(buffer)] = read = functools.cache(read)
    with contextlib.suppress(ValueError):  # A damaged file matters only when its texts are needed.
        read()
    weakref.finalize(buffer, _OF_BUFFERS.pop, id(buffer), None)


def of_buffer(buffer: object) -> Callable[[], Tasks]:
    return _OF_BUFFERS.get(id(buffer), lambda: None)


def joint(sources: Sequence[Tasks]) -> Tasks:
    if len(sources) == 1:
        return sources[0]
    return list(dict.fromkeys(text for tasks in sources for text in tasks or ())) or None


def renumbered(datasets: Sequence[Dataset]) -> list[Dataset]:
    """Gives equal texts, and only those, one `task_index`."""
    columns = [_column(dataset) for dataset in datasets]
    if len(datasets) == 1 or not any(columns):
        return list(datasets)
    own = [dataset.tasks() for dataset in datasets]
    if (texts := joint(own)) is None:
        return list(datasets)
    numbers = {text: number for number, text in enumerate(texts)}
    result = []
    for position, (dataset, column, tasks) in enumerate(zip(datasets, columns, own, strict=True)):
        if column and tasks is None:
            raise ValueError(
                f"Source {position} has a task_index but no texts for it, so it cannot be told "
                "from those of the others. Give the LeRobot folder that it came from, or leave "
                "task_index out of all sources."
            )
        if column:
            column = _mapped(column, np.array([numbers[x] for x in tasks or ()]), position)
            steps = dataset.steps.replace(extras=dataset.steps.extras | {"task_index": column})
            dataset = dataclasses.replace(dataset, steps=steps)
        result.append(dataclasses.replace(dataset, tasks=lambda: texts))
    return result


def _column(dataset: Dataset) -> Column | None:
    extras = dataset.steps.extras
    column = extras.get("task_index") if type(extras) is dict else None
    return column if isinstance(column, Column) else None


def _mapped(column: Column, numbers: np.ndarray, position: int) -> Column:
    def new(old: np.ndarray) -> np.ndarray:
        if (unknown := old[(old < 0) | (old >= len(numbers))]).size:
            raise ValueError(
                f"Source {position} has steps with the task_index {unknown[0]}, but its metadata "
                f"lists {len(numbers)} tasks. Add the task, or pass skip=['task_index']."
            )
        return numbers[old.astype(int)].astype(old.dtype)

    return column.map(new)
