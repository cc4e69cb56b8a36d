"""Decides what a dataset's rows and ends mean, whatever its format."""

import jax
import numpy as np

from jaxreplay import Step
from jaxreplay.datasets import _agents, _doubts, _ends, _marks, _rows
from jaxreplay.datasets._columns import joined
from jaxreplay.datasets._names import Names
from jaxreplay.datasets._table import Table


def interpret(
    data: Step,
    table: Table,
    names: Names,
    doubts: list[str],
    *,
    time_limit: int | None,
    jumps: str | None,
    rows: str | None,
    axes: str | None,
    reads_across_steps: bool,
) -> tuple[Step, np.ndarray]:
    """Returns `data` as steps with their flags, and the step after each env's last."""
    has_axes, length = axes in ("TE", "ET"), jax.tree.leaves(data)[0].shape[0]
    axes_doubt = None if axes else _doubts.about_axes(table, names)
    try:
        marks = _agents.as_team(_marks.read(table, names, length, may_be_envs=axes is None))
        if rows is None and (doubt := _doubts.about_rows(data, marks)):
            # A flat file that says enough about its ends has a plain reading to fall back on.
            is_named = time_limit or marks.given & {"terminated", "truncated"}
            is_settled = is_named or marks.has_for_sure("truncated", "done", "first")
            if table.episodes is not None or not is_settled:
                raise ValueError(doubt)
            doubts.append(doubt)
        if rows in ("arrival", "final") and not marks.has_final:
            data, marks = _rows.as_steps(data, marks, rows, time_limit, has_axes)
        ends = _ends.find(
            data,
            marks,
            doubts,
            time_limit=time_limit,
            jumps=jumps,
            has_axes=has_axes,
            reads_across_steps=reads_across_steps,
        )
    except ValueError as error:
        if axes_doubt is None:
            raise
        raise ValueError(f"{axes_doubt} With a step in each row: {error}") from None
    if table.sequels and data.next_obs is not None:
        _check_final_observations(table, ends, marks.envs)
    doubts += [axes_doubt] if axes_doubt else _doubts.about_ends(data, marks, ends, time_limit)
    steps = data.replace(
        terminated=joined(ends.terminated),
        truncated=joined(ends.truncated),
        continuation=_ends.continuation(data, ends.playing),
    )
    return steps, marks.envs


def _check_final_observations(table: Table, ends: _ends.Ends, env_stops: np.ndarray) -> None:
    """One row more gives the final observation of only the last episode in the rows."""
    inner = ends.truncated & ~ends.cut
    inner[(env_stops if table.episodes is None else np.cumsum(table.episodes)) - 1] = False
    if inner.any():
        raise ValueError(
            "The observations have one row more than the steps, but where a time limit ends an "
            "episode, the next row is a reset and not the final observation. Pass "
            "fields={'next_obs': None}, or give the episodes one by one."
        )
