"""Converts rows to steps where each episode has an extra row: its reset or final observation."""

import dataclasses

import jax
import numpy as np

from jaxreplay import Step
from jaxreplay.datasets import _columns
from jaxreplay.datasets._infer.ends import no_time_limits
from jaxreplay.datasets._infer.marks import Marks, at_multiples, in_last_run
from jaxreplay.datasets._infer.names import END_FLAGS


def as_steps(
    data: Step, marks: Marks, rows: str, time_limit: int | None, has_axes: bool
) -> tuple[Step, Marks]:
    """Pairs each observation with the next, and with the action and reward between the two.

    `data.extras` is a pair: those that `fields` names, and the other arrays by name.
    """
    if data.next_obs is not None:
        raise ValueError(
            f"With rows={rows!r} the next row gives next_obs, but the file has an array for it. "
            "Leave rows out, or pass fields={'next_obs': None} to ignore that array."
        )
    kinds = [field for field in (*END_FLAGS, "first") if marks.has(field)]
    is_only_flag = rows == "final" and len(kinds) == 1
    last = _last_rows(marks, rows, is_only_flag, time_limit, has_axes)
    stops = np.flatnonzero(last) + 1
    stops -= np.arange(1, len(stops) + 1)
    if not stops[-1]:
        raise ValueError(f"The dataset holds no steps: with rows={rows!r} a step takes two rows.")

    first = np.roll(last, 1)
    offset = int(rows != "final")
    flags = {}
    for field, flag in marks.flags.items():
        if field == "active" or (offset and field != "first"):
            flags[field] = flag[~first]
        elif field in END_FLAGS and not (
            is_only_flag and field not in marks.given & {"terminated"}
        ):
            flags[field] = flag[~last] | (flag & last)[~first]
        elif field in ("alive", "discount"):
            flags[field] = flag[~last]
    envs = marks.envs - np.searchsorted(np.flatnonzero(last), marks.envs)
    episodes = np.unique(stops[stops > 0])
    marks = dataclasses.replace(
        marks,
        flags=flags,
        envs=envs,
        episodes=episodes,
        breaks=episodes,
        is_continuous=True,
        origin=lambda steps: steps + np.searchsorted(stops, steps, "right"),
    )

    leaves, structure = jax.tree.flatten(data.obs)
    pairs = [_columns.paired(column, stops) for column in leaves]
    obs, next_obs = (jax.tree.unflatten(structure, half) for half in zip(*pairs, strict=True))
    rest = jax.tree.map(lambda x: _columns.trimmed(x, stops, offset), data.replace(obs=None))
    if rows == "dreamer":  # Only the reward, the flags and the discount precede the observation.
        with_reward = {name for field, name in marks.names.items() if field != "first"}
        action, (named, others) = jax.tree.map(
            lambda x: _columns.trimmed(x, stops, 0), (data.action, data.extras)
        )
        others |= {name: x for name, x in rest.extras[1].items() if name in with_reward}
        rest = rest.replace(action=action, extras=(named, others))
    return rest.replace(obs=obs, next_obs=next_obs), marks


def _last_rows(
    marks: Marks, rows: str, is_only_flag: bool, time_limit: int | None, has_axes: bool
) -> np.ndarray:
    last = marks.last_rows()
    flagged = marks.any_of(*END_FLAGS)
    if marks.episodes is not None:  # A flag may be set before a known episode's last row.
        flagged &= ~in_last_run(flagged | last, marks.episodes) & (not marks.are_whole)
    elif is_only_flag:  # An episode of one row would have no step, so a run of flags is one end.
        flagged &= last | ~np.roll(flagged, -1)
    elif rows != "final" and marks.has("alive") and not marks.has("terminated", "done", "first"):
        flagged |= ~marks.flags["alive"] & ~np.roll(last | flagged, 1)
    if is_only_flag or marks.has("truncated", "done", "first") or marks.episodes is not None:
        return last | flagged
    if (flagged & ~last).any() and not (time_limit or has_axes or "truncated" in marks.given):
        raise no_time_limits(offer_rows=False)
    return last | flagged | at_multiples(time_limit and time_limit + 1, last | flagged)
