"""The table of a dataset's episodes, and the choices that are made from it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxreplay.datasets._columns import Column, joined
from jaxreplay.datasets._dataset import Dataset
from jaxreplay.datasets._infer import fields
from jaxreplay.datasets._recording import nest

Table = dict[str, np.ndarray]


def table_of(dataset: Dataset) -> Table:
    index = np.arange(len(dataset.stops))
    table = {"index": index, "length": dataset.lengths}
    if (reward := dataset.steps.reward) is not None:
        rewards = reward.read_all().reshape(-1, reward.width)
        sums = np.add.reduceat(rewards.astype(np.float64), dataset.stops - dataset.lengths)
        table["return"] = sums.sum(axis=1)
        table |= {f"return/{i}": x for i, x in enumerate(sums.T) if reward.width > 1}
    table["terminated"] = dataset.steps.terminated.read_all()[dataset.stops - 1]
    facts = dict(dataset.facts())
    table["name"] = facts.pop("name", index.astype(str))
    return table | {f"file/{name}" if name in table else name: x for name, x in facts.items()}


def choose(dataset: Dataset, choice: Any) -> Dataset:
    """Applies `load`'s `episodes`."""
    if choice is None:
        return dataset
    count = len(dataset.stops)
    given = np.asarray(choice(table_of(dataset)) if callable(choice) else choice)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "biu"):
        raise TypeError(
            "episodes must be a list of indices, a boolean for each episode, or a function from "
            f"the table of episodes to either; got {given.dtype}{list(given.shape)}."
        )
    if given.dtype == bool and len(given) != count:
        raise ValueError(f"episodes has {len(given):,} booleans, but there are {count:,} episodes.")
    indices = np.flatnonzero(given) if given.dtype == bool else given.astype(np.int64)
    if not len(indices):
        raise ValueError(f"episodes chooses none of the {count:,} episodes. See datasets.episodes.")
    if (outside := indices[(indices < -count) | (indices >= count)]).size:
        raise ValueError(f"episodes has the index {outside[0]}, but there are {count:,} episodes.")
    if len(chosen := np.unique(indices % count)) < len(indices):
        raise ValueError(
            "episodes has an index twice. If its numbers are flags, make them booleans with == 1."
        )
    return dataclasses.replace(dataset, chosen=chosen)


def with_episode_extras(dataset: Dataset, names: Sequence[str]) -> Dataset:
    """Repeats columns of the table in each step's extras."""
    if not names:
        return dataset
    table = table_of(dataset)
    numeric = [name for name, x in table.items() if x.dtype.kind in "biuf"]
    extras = {} if dataset.steps.extras is None else dataset.steps.extras
    if type(extras) is not dict:
        raise ValueError("episode_extras adds to a dict, but these steps' extras are not a dict.")
    added = {}
    for name in names:
        if name not in numeric:
            raise ValueError(
                f"episode_extras has {name!r}, but the table's columns of numbers are {numeric}. "
                "For text, add 'index' and look it up in datasets.episodes."
            )
        column = joined(values := table[name])
        if fields.is_narrowed(column) and (why := fields.rounding_loss([values])):
            raise ValueError(f"episode_extras has {name!r}, which {why.reason}.")
        added[name] = fields.narrowed(name, _repeated(values, dataset.stops))
    own = nest(added)
    moved = {f"step_{name}" if name in own else name: x for name, x in extras.items()}
    if len(moved) < len(extras):
        raise ValueError(
            f"episode_extras needs the names {list(own)}. Skip the extras that have them."
        )
    return dataclasses.replace(dataset, steps=dataset.steps.replace(extras=moved | own))


def _repeated(values: np.ndarray, stops: np.ndarray) -> Column:
    return Column(
        (int(stops[-1]),), values.dtype, lambda rows: values[np.searchsorted(stops, rows, "right")]
    )
