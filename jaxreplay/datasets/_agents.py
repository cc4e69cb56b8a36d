"""Flags with a column per agent, as the flags of the team."""

import dataclasses

import numpy as np

from jaxreplay.datasets._marks import Marks
from jaxreplay.datasets._names import END_FLAGS


def as_team(marks: Marks) -> Marks:
    """An episode ends once every agent has. `"playing"` is false from an agent's termination on."""
    own = {f: x.reshape(len(x), -1) for f, x in marks.flags.items() if f in END_FLAGS}
    widths = {x.shape[1] for x in own.values()} - {1}
    if not widths:
        return marks
    if len(widths) > 1:
        shapes = {marks.names[field]: x.shape for field, x in own.items()}
        raise ValueError(f"The flags {shapes} differ in their agents. Leave one out with skip=.")
    never = np.zeros((marks.length, widths.pop()), bool)
    terminated, truncated, done = (own.get(field, never) | never for field in END_FLAGS)
    flagged, last = terminated | truncated | done, marks.last_rows()

    # An agent's flag may be set once, or stay set.
    ended, over = np.zeros(marks.length, bool), never[0].copy()
    for row in np.flatnonzero(flagged.any(axis=1) | last).tolist():
        over |= flagged[row]
        ended[row] = over.all()
        if ended[row] or last[row]:
            over[:] = False

    fell = terminated if "terminated" in own else done & ~truncated
    stops = np.flatnonzero(ended | last) + 1
    fallen = np.concatenate([np.logical_or.accumulate(x) for x in np.split(fell, stops[:-1])])
    team = {
        "terminated": ended & fallen.all(axis=1),
        "truncated": ended & ~fallen.all(axis=1),
        "done": ended,
    }
    if own.keys() == {"done"}:  # Those who last to the end may have met a time limit.
        fallen[ended] &= np.roll(fallen & ~(ended | last)[:, None], 1, axis=0)[ended]
    flags = marks.flags | {field: team[field] for field in own} | {"playing": ~fallen}
    return dataclasses.replace(marks, flags=flags)
