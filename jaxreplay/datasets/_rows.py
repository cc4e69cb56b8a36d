"""Rows that are not yet steps: each episode has one more, for its reset or its last observation."""

import dataclasses

import jax
import numpy as np

from jaxreplay import Step
from jaxreplay.datasets import _columns
from jaxreplay.datasets._ends import no_time_limits
from jaxreplay.datasets._marks import Marks, at_multiples, in_last_run
from jaxreplay.datasets._names import END_FLAGS


def as_steps(
    data: Step, marks: Marks, rows: str, time_limit: int | None, has_axes: bool
) -> tuple[Step, Marks]:
    """Pairs each observation with the next, and with the action and reward between the two."""
    if data.next_obs is not None:
        raise ValueError(
            f"With rows={rows!r} the next row gives next_obs, but the file has an array for it. "
            "Leave rows out, or pass fields={'next_obs': None} to ignore that array."
        )
    kinds = [field for field in (*END_FLAGS, "first") if marks.has(field)]
    is_lone = rows == "final" and len(kinds) == 1
    last = _last_rows(marks, rows, is_lone, time_limit, has_axes)
    stops = np.flatnonzero(last) + 1
    stops -= np.arange(1, len(stops) + 1)
    if not stops[-1]:
        raise ValueError(f"The dataset holds no steps: with rows={rows!r} a step takes two rows.")

    first, offset = np.roll(last, 1), int(rows == "arrival")
    flags = {}
    for field, flag in marks.flags.items():
        if field == "playing" or (offset and field != "first"):
            flags[field] = flag[~first]
        elif field in END_FLAGS and not (is_lone and field not in marks.given & {"terminated"}):
            flags[field] = flag[~last] | (flag & last)[~first]
        elif field in ("alive", "discount"):
            flags[field] = flag[~last]
    envs = marks.envs - np.searchsorted(np.flatnonzero(last), marks.envs)
    episodes = np.unique(stops[stops > 0])
    marks = dataclasses.replace(marks, flags=flags, envs=envs, episodes=episodes, has_final=True)

    leaves, structure = jax.tree.flatten(data.obs)
    pairs = [_columns.paired(column, stops) for column in leaves]
    obs, next_obs = (jax.tree.unflatten(structure, half) for half in zip(*pairs, strict=True))
    rest = jax.tree.map(lambda x: _columns.trimmed(x, stops, offset), data.replace(obs=None))
    return rest.replace(obs=obs, next_obs=next_obs), marks


def _last_rows(
    marks: Marks, rows: str, is_lone: bool, time_limit: int | None, has_axes: bool
) -> np.ndarray:
    last, flagged = marks.last_rows(), marks.any_of(*END_FLAGS)
    if marks.episodes is not None:  # There, a flag may also come early, and stay set or not.
        flagged &= ~in_last_run(flagged | last, marks.episodes)
    elif is_lone:  # An episode of one row would have no step, so a run of flags is one end.
        flagged &= last | ~np.roll(flagged, -1)
    elif rows == "arrival" and marks.has("alive") and not marks.has("terminated", "done", "first"):
        flagged |= ~marks.flags["alive"] & ~np.roll(last | flagged, 1)
    if is_lone or marks.has("truncated", "done", "first") or marks.episodes is not None:
        return last | flagged
    if (flagged & ~last).any() and not (time_limit or has_axes or "truncated" in marks.given):
        raise no_time_limits(offer_rows=False)
    return last | flagged | at_multiples(time_limit and time_limit + 1, last | flagged)
