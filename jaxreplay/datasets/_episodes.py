"""The table of the episodes of one or more datasets, and the choices that are made from it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxreplay.datasets._columns import Column, joined
from jaxreplay.datasets._dataset import Dataset
from jaxreplay.datasets._infer import fields
from jaxreplay.datasets._recording import nest

EpisodeTable = dict[str, np.ndarray]


def table_of(datasets: Sequence[Dataset]) -> EpisodeTable:
    """A source that lacks a column has false for a split, NaN for a number, or no text."""
    tables = [_own_table(x, len(datasets) > 1) for x in datasets]
    counts = [len(dataset.stops) for dataset in datasets]
    table = {}
    for name in dict.fromkeys(name for own in tables for name in own):
        is_text = any(own[name].dtype.kind == "U" for own in tables if name in own)
        missing = "" if is_text else False if name.startswith("split/") else np.nan
        parts = [own.get(name, np.full(n, missing)) for own, n in zip(tables, counts, strict=True)]
        table[name] = np.concatenate([x.astype(str) if is_text else x for x in parts])
    table["index"] = np.arange(sum(counts))
    table.setdefault("source", np.repeat(np.arange(len(counts)), counts))
    if (timesteps := np.concatenate([x.first_timesteps for x in datasets])).any():
        table["timestep"] = timesteps
    return table


def _own_table(dataset: Dataset, is_one_of_several: bool) -> EpisodeTable:
    index = np.arange(len(dataset.stops))
    table = {"index": index, "length": dataset.lengths}
    if (reward := dataset.steps.reward) is not None:
        rewards = reward.read_all().reshape(-1, reward.width)
        reward.close()
        sums = np.add.reduceat(rewards.astype(np.float64), dataset.stops - dataset.lengths)
        table["return"] = sums.sum(axis=1)
        table |= {f"return/{i}": x for i, x in enumerate(sums.T) if reward.width > 1}
    table["terminated"] = dataset.steps.terminated.read_all()[dataset.stops - 1]
    facts = dict(dataset.facts())
    table["name"] = facts.pop("name", index.astype(str))
    taken = {*table, *["source"] * is_one_of_several}
    return table | {f"file/{name}" if name in taken else name: x for name, x in facts.items()}


def _by_source(datasets: Sequence[Dataset], column: np.ndarray) -> list[np.ndarray]:
    return np.split(column, np.cumsum([len(dataset.stops) for dataset in datasets])[:-1])


def choose(datasets: Sequence[Dataset], choice: Any) -> Sequence[Dataset]:
    """Applies `load`'s `episodes`."""
    if choice is None:
        return datasets
    count = sum(len(dataset.stops) for dataset in datasets)
    given = np.asarray(choice(table_of(datasets)) if callable(choice) else choice)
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
    if (times := np.bincount(indices % count, minlength=count)).max() > 1:
        raise ValueError(
            "episodes has an index twice. If its numbers are flags, make them booleans with == 1."
        )
    pairs = zip(datasets, _by_source(datasets, times), strict=True)
    return [dataclasses.replace(dataset, chosen=np.flatnonzero(own)) for dataset, own in pairs]


def with_episode_extras(datasets: Sequence[Dataset], names: Sequence[str]) -> Sequence[Dataset]:
    """Repeats columns of the table in each step's extras."""
    if not names:
        return datasets
    table = table_of(datasets)
    numeric = [name for name, x in table.items() if x.dtype.kind in "biuf"]
    for name in names:
        if name not in numeric:
            raise ValueError(
                f"episode_extras has {name!r}, but the table's columns of numbers are {numeric}. "
                "For text, add 'index' and look it up in datasets.episodes."
            )
        if fields.is_narrowed(joined(table[name])) and (why := fields.rounding_loss([table[name]])):
            raise ValueError(f"episode_extras has {name!r}, which {why.reason}.")
    values = {name: _by_source(datasets, table[name]) for name in names}
    return [_with_extras(x, {n: v[i] for n, v in values.items()}) for i, x in enumerate(datasets)]


def _with_extras(dataset: Dataset, columns: EpisodeTable) -> Dataset:
    extras = {} if dataset.steps.extras is None else dataset.steps.extras
    if type(extras) is not dict:
        raise ValueError("episode_extras adds to a dict, but these steps' extras are not a dict.")
    own = nest({n: fields.narrowed(n, _repeated(x, dataset.stops)) for n, x in columns.items()})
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
