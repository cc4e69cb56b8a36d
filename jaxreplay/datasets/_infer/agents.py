"""Reduces per-agent end flags to one set of flags for the team."""

import dataclasses

import numpy as np

from jaxreplay.datasets._infer.marks import Marks
from jaxreplay.datasets._infer.names import END_FLAGS


def as_team(marks: Marks) -> Marks:
    """Ends an episode when all its agents have ended.

    Adds the flag `"active"`, which is false from an agent's termination on.
    """
    per_agent = {f: x.reshape(len(x), -1) for f, x in marks.flags.items() if f in END_FLAGS}
    widths = {x.shape[1] for x in per_agent.values()} - {1}
    if not widths:
        return marks
    if len(widths) > 1:
        shapes = {marks.names[field]: x.shape for field, x in per_agent.items()}
        raise ValueError(f"The flags {shapes} differ in agent count. Leave one out with skip=.")
    all_false = np.zeros((marks.length, widths.pop()), bool)
    terminated, truncated, done = (
        per_agent.get(field, all_false) | all_false for field in END_FLAGS
    )
    flagged = terminated | truncated | done
    last = marks.last_rows()

    # An agent's flag may be set once, or stay set.
    ended = np.zeros(marks.length, bool)
    has_ended = all_false[0].copy()
    for row in np.flatnonzero(flagged.any(axis=1) | last).tolist():
        has_ended |= flagged[row]
        ended[row] = has_ended.all()
        if ended[row] or last[row]:
            has_ended[:] = False

    terminates = terminated if "terminated" in per_agent else done & ~truncated
    stops = np.flatnonzero(ended | last) + 1
    has_terminated = np.concatenate(
        [np.logical_or.accumulate(x) for x in np.split(terminates, stops[:-1])]
    )
    team = {
        "terminated": ended & has_terminated.all(axis=1),
        "truncated": ended & ~has_terminated.all(axis=1),
        "done": ended,
    }
    if per_agent.keys() == {"done"}:  # Agents that last to the end may have hit a time limit.
        has_terminated[ended] &= np.roll(has_terminated & ~(ended | last)[:, None], 1, axis=0)[
            ended
        ]
    flags = marks.flags | {field: team[field] for field in per_agent} | {"active": ~has_terminated}
    return dataclasses.replace(marks, flags=flags)
