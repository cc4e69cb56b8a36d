"""Reads a dataset's end flags and episode ids into memory."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxreplay.datasets._columns import Column
from jaxreplay.datasets._infer.fields import one_array
from jaxreplay.datasets._infer.names import DISCOUNTS, END_FLAGS, HINTS, TERMINATED, Names
from jaxreplay.datasets._infer.table import Aligned
from jaxreplay.datasets._recording import Text


@dataclasses.dataclass(frozen=True)
class Marks:
    """The arrays that indicate where episodes end.

    Attributes:
        flags: `[N]` bools by field, `[N, A]` before `agents.as_team`. Also `"discount"`, false
            where an unused array of that name is 0; `"active"`, which is `[N, A]`; and `"goal"`,
            for terminations that stay set while the episode continues, as in antmaze.
        names: The name of each flag's source array.
        given: The fields that the caller named, or set to `None`.
        hinted: The fields that were found through `HINTS`.
        envs: The row after each env's last.
        episodes: The row after each episode's last, if parts, ids or `rows` determine it.
        are_whole: Whether there is exactly one episode between two of those.
        breaks: The rows after other certain ends.
        is_continuous: Whether `next_obs` is simply the following observation.
        origin: Maps steps to the table's rows that hold their observations.
    """

    flags: dict[str, np.ndarray]
    names: dict[str, str]
    given: frozenset[str]
    hinted: frozenset[str]
    envs: np.ndarray
    episodes: np.ndarray | None
    are_whole: bool
    breaks: np.ndarray
    is_continuous: bool
    origin: Callable[[np.ndarray], np.ndarray] = np.asarray

    @property
    def length(self) -> int:
        return int(self.envs[-1])

    def any_of(self, *fields: str) -> np.ndarray:
        rows = np.zeros(self.length, bool)
        for field in self.flags.keys() & fields:
            rows |= self.flags[field]
        return rows

    def has(self, *fields: str) -> bool:
        return not self.flags.keys().isdisjoint(fields)

    def has_explicit(self, *fields: str) -> bool:
        """Whether one of the fields was found by a usual name, or named by the caller."""
        return self.has(*(set(fields) - self.hinted))

    def last_rows(self) -> np.ndarray:
        """Returns an `[N]` mask of the rows that end an episode regardless of the end flags."""
        last = np.roll(self.any_of("first"), -1)
        last[self.envs[self.envs > 0] - 1] = True
        last[self.breaks - 1] = True
        if self.episodes is not None:
            last[self.episodes - 1] = True
        return last


def read_marks(table: Aligned, names: Names, length: int, may_be_envs: bool) -> Marks:
    values = {}
    sources = {}
    for field in HINTS:
        if isinstance(name := names.chosen.get(field), str):
            column = table.columns.get(name)
            if field == "episode":
                values[field] = _named_ids(name, column)
            else:
                values[field] = _named(field, name, one_array(field, names, column), may_be_envs)
            sources[field] = name
        for name in names.hints.get(field, ()):
            column = table.columns.get(name)
            if field == "episode" and field not in values and _is_ids(column):
                has_next_obs = "next_obs" in names.chosen  # Jumps show where shuffled rows end.
                hint = _ids(column) if has_next_obs else _named_ids(name, column)
            else:
                hint = None if field in values else _hinted(column)
            if hint is not None:
                values[field] = hint
                sources[field] = name
    hinted = frozenset(values.keys() - names.chosen.keys())
    if not {"alive", "continuation"} & names.given.keys():
        for name, discount in table.columns.items():
            if name.lower() in DISCOUNTS and isinstance(discount, Column) and discount.width == 1:
                values["discount"] = nonzero(discount).ravel()
                sources["discount"] = name

    if "terminated" in names.given and not names.given["terminated"]:
        for name in table.columns.keys() - map(str, names.chosen.values()):
            goal = _hinted(table.columns[name]) if name.lower() in TERMINATED else None
            if goal is not None and (goal[1:] & goal[:-1]).any():
                values["goal"] = goal

    episodes = table.episodes
    if (ids := values.pop("episode", None)) is not None:
        stops = _stops(ids)
        # A table may be split into files at any row, unless each file numbers its own episodes.
        spans_files = not table.are_whole and 1 < len(stops) == ids.max() + 1
        episodes = stops if episodes is None or spans_files else np.union1d(episodes, stops)
    return Marks(
        values,
        sources,
        frozenset(names.given),
        hinted,
        np.cumsum(table.envs or (length,)),
        episodes,
        table.are_whole,
        table.breaks,
        bool(table.next_columns) or table.recording.is_continuous,
    )


def valid_rows(table: Aligned, names: Names) -> np.ndarray:
    name = str(names.chosen["valid"])
    return _named("valid", name, one_array("valid", names, table.columns.get(name)), False)


def _named(field: str, name: str, column: Column, may_be_envs: bool) -> np.ndarray:
    other = f"Name another with fields={{{field!r}: name}}, or none with fields={ {field: None} }."

    def check(rows: np.ndarray) -> np.ndarray:
        if field != "alive" and (odd := rows[(rows != 0) & (rows != 1)]).size:
            raise ValueError(f"{name!r} should hold flags, 0 or 1, but holds {odd[0]}. {other}")
        return rows

    flags = nonzero(column.map(check))
    if (flags == flags[:, :1]).all():
        return flags[:, 0].copy()
    if may_be_envs or field not in END_FLAGS:
        agents = "Pass axes='T' if they are agents. " * (field in END_FLAGS)
        raise ValueError(
            f"{name!r} has shape {column.shape} and its columns differ, but a step has one flag. "
            f"Pass axes='TE' or axes='ET' if the axes are time and env. {agents}{other}"
        )
    return flags


def _hinted(column: object) -> np.ndarray | None:
    if not isinstance(column, Column) or column.width != 1:
        return None
    codes = column.map(lambda x: np.select([x == 0, x == 1], [0, 1], 2).astype(np.uint8)).read_all()
    return codes.ravel() == 1 if codes.max() < 2 else None


def nonzero(column: Column) -> np.ndarray:
    return column.map(lambda x: x.reshape(len(x), column.width) != 0).read_all()


def _is_ids(column: object) -> bool:
    return isinstance(column, Text) or (isinstance(column, Column) and column.width == 1)


def _ids(column: Any) -> np.ndarray | None:
    """Numbers the distinct ids from 0, or returns `None` if episodes are interleaved."""
    values = column.strings().astype(str) if isinstance(column, Text) else column.read_all().ravel()
    distinct, ids = np.unique(values, return_inverse=True)
    runs = len(_stops(ids))
    # Ids may repeat in concatenated datasets, but then the runs are long.
    return None if 2 * runs > len(ids) and len(distinct) < runs else ids


def _named_ids(name: str, column: object) -> np.ndarray:
    if not _is_ids(column) or (ids := _ids(column)) is None:
        raise ValueError(
            f"{name!r} should hold one id for each row, with an episode's rows together. Sort the "
            "rows by episode and pass them in a dict, or pass fields={'episode': None}."
        )
    return ids


def _stops(ids: np.ndarray) -> np.ndarray:
    return np.append(np.flatnonzero(ids[1:] != ids[:-1]) + 1, len(ids))


def in_last_run(flags: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Returns an `[N]` mask of the flags that stay set up to the last row of their episode."""
    rows = np.flatnonzero(flags)
    stop = stops[np.searchsorted(stops, rows, "right")]
    result = np.zeros_like(flags)
    result[rows] = np.searchsorted(rows, stop) - np.arange(len(rows)) == stop - rows
    return result


def at_multiples(period: int | None, ended: np.ndarray) -> np.ndarray:
    """Returns an `[N]` mask of every `period`-th row of each episode."""
    result = np.zeros_like(ended)
    if period:
        stops = np.flatnonzero(ended) + 1
        lengths = np.diff(stops, prepend=0)
        counts = lengths // period
        nth = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        result[np.repeat(stops - lengths, counts) + (nth + 1) * period - 1] = True
    return result
