"""Turns a recording into a dataset: finds its fields, its rows' meaning and its episode ends."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreplay import Step
from jaxreplay.datasets._columns import Column, joined
from jaxreplay.datasets._dataset import Dataset
from jaxreplay.datasets._infer import agents, ambiguities, fields, rows
from jaxreplay.datasets._infer.ends import Ends, continuation, find_ends
from jaxreplay.datasets._infer.facts import facts
from jaxreplay.datasets._infer.marks import read_marks, valid_rows
from jaxreplay.datasets._infer.names import SUCCESS, Names
from jaxreplay.datasets._infer.table import Aligned, reasons, tabulate, unreadable, without_padding
from jaxreplay.datasets._reading import Reading
from jaxreplay.datasets._recording import ALL, Recording, Unreadable, nest

CheckSize = Callable[[Step, int | None, dict[str, Any]], None]
"""Given the declared columns, envs and options, raises if they are too large to go on."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Recorded(Dataset):
    """A dataset whose arrays are not yet known to be storable.

    Attributes:
        others: The arrays that belong to no field.
        wide: The fields' arrays that have 64 bits.
        faults: By episode, the errors of its `ALL` and of the arrays that are used.
    """

    others: dict[str, Column | Unreadable]
    wide: dict[str, Column]
    faults: dict[int, dict[str, Exception]]

    def close(self) -> None:
        super().close()
        for column in self.others.values():
            if isinstance(column, Column):
                column.close()

    def check_chosen(self) -> None:
        for episode in np.intersect1d(self.chosen, list(self.faults)):
            if error := self.faults[episode].get(ALL):
                raise error

    def storable(self, warnings: list[str], reads_large: bool = True) -> Dataset:
        def blocks(column: Column) -> Any:
            # Every choice of episodes judges a small array alike, and so has the same extras.
            everything = dataclasses.replace(self, chosen=np.arange(len(self.stops)))
            found = (self if column.is_large else everything).chosen_blocks(column)
            return itertools.islice(found, 1 if column.is_large and not reads_large else None)

        for episode in np.intersect1d(self.chosen, list(self.faults)):
            raise next(iter(self.faults[episode].values()))
        for name, column in self.wide.items():
            if reason := fields.rounding_loss(blocks(column)):
                raise unreadable({name: reason})
        kept = {}
        left_out = {}
        for name, x in self.others.items():
            if isinstance(x, Column) and fields.is_narrowed(x) and len(self.chosen):
                x = fields.overflow(blocks(x)) or fields.rounding_loss(blocks(x)) or x
            if isinstance(x, Column):
                kept[name] = fields.narrowed(name, x)
            else:
                left_out[name] = x
        if left_out:
            warnings.append(
                f"Not loaded: {reasons(left_out)}. Pass skip={list(left_out)} to accept that "
                "without this warning."
            )
        return dataclasses.replace(
            self, steps=self.steps.replace(extras=nest(kept) or self.steps.extras)
        )


def interpret(
    recording: Recording, reading: Reading, check_size: CheckSize, reads_across_steps: bool
) -> Dataset:
    table, names = tabulate(recording, reading)
    axes = reading.axes or recording.axes
    has_axes = axes in ("TE", "ET")
    if axes is None:
        ambiguities.check_axes(table, names)
    num_envs = len(table.envs) if table.envs else None
    if "valid" in names.chosen:
        table = without_padding(table, valid_rows(table, names))
    data = fields.steps(table, names)
    others = fields.others(table, names)
    data = data.replace(
        extras=(data.extras, {n: x for n, x in others.items() if isinstance(x, Column)})
    )
    check_size(data, num_envs, recording.options)

    length = jax.tree.leaves(data)[0].shape[0]
    marks = agents.as_team(read_marks(table, names, length, may_be_envs=axes is None))
    if has_axes and not {"valid", "alive"} & marks.given:
        ambiguities.check_padding(table, names, marks)
    if recording.rows and reading.rows not in (None, recording.rows):
        raise ValueError(
            f"These are DreamerV3's chunks, in which a row has the action that followed its "
            f"observation. Pass rows={recording.rows!r}, not rows={reading.rows!r}."
        )
    if (meaning := reading.rows or recording.rows) is None:
        ambiguities.check_rows(data, marks)
    elif meaning != "departure" and not table.next_columns:
        data, marks = rows.as_steps(data, marks, meaning, reading.time_limit, has_axes)
    ends = find_ends(
        data,
        marks,
        time_limit=reading.time_limit,
        jumps=reading.jumps,
        has_axes=has_axes,
        reads_across_steps=reads_across_steps,
    )
    if table.next_columns and data.next_obs is not None:
        _check_final_observations(table, ends, marks.envs)
    ambiguities.check_ends(data, marks, ends, reading.time_limit)
    reading.warnings += ambiguities.time_limit_warnings(marks, ends, reading.time_limit)

    named, columns = data.extras
    stops = np.flatnonzero(ends.terminated | ends.truncated) + 1
    starts = np.append(0, stops[:-1])
    steps = data.replace(
        terminated=joined(ends.terminated),
        truncated=joined(ends.truncated),
        continuation=continuation(data, ends.active),
        extras=named,
    )

    def describe() -> dict[str, np.ndarray]:
        return _successes(columns, starts) | facts(table, marks.origin(starts))

    for column in table.columns.values():
        if isinstance(column, Column):
            column.close()
    return _Recorded(
        steps,
        stops,
        marks.envs,
        num_envs,
        np.arange(len(stops)),
        functools.cache(describe),
        recording.options,
        is_shuffled=ends.is_shuffled,
        tasks=recording.tasks,
        others=others | columns,
        wide=_wide_fields(table, names, marks.origin, int(stops[-1])),
        faults=_faults(
            table, marks.origin(starts), {ALL, *others, *itertools.chain(*names.members.values())}
        ),
    )


def _faults(table: Aligned, first_rows: np.ndarray, used: set[str]) -> dict[int, Any]:
    parts: list[Any] = list(table.recording.parts)
    stops = np.cumsum([part.lengths.sum() for part in parts])
    position = np.searchsorted(stops, table.origin(first_rows), "right").tolist()
    own = [{name: x for name, x in part.faults.items() if name in used} for part in parts]
    return {episode: own[i] for episode, i in enumerate(position) if own[i]}


def _wide_fields(table: Aligned, names: Names, origin: Any, length: int) -> dict[str, Column]:
    stored = (names.members.get(x, ()) for x in ("obs", "action", "reward", "extras"))
    columns: dict[str, Any] = {name: table.columns[name] for group in stored for name in group}
    return {n: x.select(length, origin) for n, x in columns.items() if fields.is_narrowed(x)}


def _successes(columns: dict[str, Column], starts: np.ndarray) -> dict[str, np.ndarray]:
    """An episode succeeded if any of its steps did."""
    for name in sorted(columns, key=lambda name: not name.startswith("next_")):
        column = columns[name]
        if name.rpartition("/")[2].lower() in SUCCESS and column.width == 1:
            succeeded = column.read_all().ravel() > 0
            column.close()
            return {"success": np.logical_or.reduceat(succeeded, starts)}
    return {}


def _check_final_observations(table: Aligned, ends: Ends, env_stops: np.ndarray) -> None:
    """Refuses truncations inside a part: its extra row is only its last episode's final `obs`."""
    inner = ends.truncated & ~ends.by_time_limit
    inner[np.append(table.breaks, env_stops if table.episodes is None else table.episodes) - 1] = (
        False
    )
    if inner.any():
        raise ValueError(
            "The observations have one row more than the steps, but where a time limit ends an "
            "episode, the next row is a reset and not the final observation. Pass "
            "fields={'next_obs': None}, or give the episodes one by one."
        )
