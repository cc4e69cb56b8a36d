"""What a dataset's flags and ids say about its episodes, read into memory."""

import dataclasses

import numpy as np

from jaxreplay.datasets._columns import Column
from jaxreplay.datasets._fields import one_array
from jaxreplay.datasets._names import DISCOUNTS, END_FLAGS, HINTS, Names
from jaxreplay.datasets._table import Table


@dataclasses.dataclass(frozen=True)
class Marks:
    """The evidence of where episodes end.

    Attributes:
        flags: `[N]` bools by field, `[N, A]` before `_agents.as_team`. Also `"discount"`, false
            where an unused array of that name is 0, and `"playing"`, which is `[N, A]`.
        names: The array that each came from.
        given: The fields that the caller named, or set to `None`.
        hinted: The fields that were found by a hint.
        envs: The row after each env's last.
        episodes: The row after each episode's last, if parts, ids or `rows` tell.
        has_final: Whether `next_obs` is simply the following observation.
    """

    flags: dict[str, np.ndarray]
    names: dict[str, str]
    given: frozenset[str]
    hinted: frozenset[str]
    envs: np.ndarray
    episodes: np.ndarray | None
    has_final: bool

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

    def has_for_sure(self, *fields: str) -> bool:
        """Whether one of them has a usual name, or was named."""
        return self.has(*(set(fields) - self.hinted))

    def last_rows(self) -> np.ndarray:
        """`[N]`: the rows that end an episode whatever the end flags say."""
        last = np.roll(self.any_of("first"), -1)
        last[self.envs[self.envs > 0] - 1] = True
        if self.episodes is not None:
            last[self.episodes - 1] = True
        return last


def read(table: Table, names: Names, length: int, may_be_envs: bool) -> Marks:
    values, sources = {}, {}
    for field in HINTS:
        if isinstance(name := names.chosen.get(field), str):
            column = one_array(field, names, table.columns.get(name))
            values[field], sources[field] = _named(field, name, column, may_be_envs), name
        for name in names.hints.get(field, ()):
            if field not in values and (hint := _hinted(field, table.columns[name])) is not None:
                values[field], sources[field] = hint, name
    hinted = frozenset(values.keys() - names.chosen.keys())
    if not {"alive", "continuation"} & names.given.keys():
        for name, discount in table.columns.items():
            if name.lower() in DISCOUNTS and isinstance(discount, Column) and discount.width == 1:
                values["discount"], sources["discount"] = _nonzero(discount).ravel(), name

    episodes = None if table.episodes is None else np.cumsum(table.episodes)
    if (changes := values.pop("episode", None)) is not None:
        episodes = changes if episodes is None else np.union1d(episodes, changes)
    envs = np.cumsum(table.envs or (length,))
    return Marks(
        values, sources, frozenset(names.given), hinted, envs, episodes, bool(table.sequels)
    )


def _named(field: str, name: str, column: Column, may_be_envs: bool) -> np.ndarray:
    other = f"Name another with fields={{{field!r}: name}}, or none with fields={ {field: None} }."
    if field == "episode":
        if column.width != 1 or (stops := _stops(column)) is None:
            raise ValueError(
                f"{name!r} should hold one id for each row, with an episode's rows together. Sort "
                "the rows by episode, and pass them in a dict."
            )
        return stops

    def check(rows: np.ndarray) -> np.ndarray:
        if field != "alive" and (odd := rows[(rows != 0) & (rows != 1)]).size:
            raise ValueError(f"{name!r} should hold flags, 0 or 1, but holds {odd[0]}. {other}")
        return rows

    flags = _nonzero(column.map(check))
    if (flags == flags[:, :1]).all():
        return flags[:, 0].copy()
    if may_be_envs or field not in END_FLAGS:
        agents = "Pass axes='T' if they are agents. " * (field in END_FLAGS)
        raise ValueError(
            f"{name!r} has shape {column.shape} and its columns differ, but a step has one flag. "
            f"Pass axes='TE' or axes='ET' if the axes are time and env. {agents}{other}"
        )
    return flags


def _hinted(field: str, column: object) -> np.ndarray | None:
    if not isinstance(column, Column) or column.width != 1:
        return None
    if field == "episode":
        return _stops(column)
    codes = column.map(lambda x: np.select([x == 0, x == 1], [0, 1], 2).astype(np.uint8)).whole()
    return codes.ravel() == 1 if codes.max() < 2 else None


def _nonzero(column: Column) -> np.ndarray:
    return column.map(lambda x: x.reshape(len(x), column.width) != 0).whole()


def _stops(column: Column) -> np.ndarray | None:
    """The row after each run of one id, or `None` if the episodes' rows are mixed."""
    ids = column.whole().ravel()
    stops = np.append(np.flatnonzero(ids[1:] != ids[:-1]) + 1, len(ids))
    # Ids may come again where datasets were put together, but then the runs are long.
    is_mixed = 2 * len(stops) > len(ids) and len(np.unique(ids)) < len(stops)
    return None if is_mixed else stops


def in_last_run(flags: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """`[N]`: the flags that stay set up to the last row of their episode."""
    rows = np.flatnonzero(flags)
    stop = stops[np.searchsorted(stops, rows, "right")]
    result = np.zeros_like(flags)
    result[rows] = np.searchsorted(rows, stop) - np.arange(len(rows)) == stop - rows
    return result


def at_multiples(period: int | None, ended: np.ndarray) -> np.ndarray:
    """`[N]`: every `period`-th row of each episode."""
    result = np.zeros_like(ended)
    if period:
        stops = np.flatnonzero(ended) + 1
        lengths = np.diff(stops, prepend=0)
        counts = lengths // period
        nth = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        result[np.repeat(stops - lengths, counts) + (nth + 1) * period - 1] = True
    return result
