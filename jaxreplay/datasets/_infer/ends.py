"""Infers where a dataset's episodes end, and whether each terminated or was truncated."""

import dataclasses

import jax
import numpy as np

from jaxreplay import Step
from jaxreplay.datasets import _columns
from jaxreplay.datasets._columns import Column
from jaxreplay.datasets._infer.marks import Marks, at_multiples, in_last_run
from jaxreplay.datasets._infer.names import END_FLAGS


@dataclasses.dataclass(frozen=True)
class Ends:
    """Episode ends as `[N]` bools. Every env's last episode is finished.

    Attributes:
        terminated: The steps that end their episode in a final state.
        truncated: The steps that end it otherwise.
        by_time_limit: The steps that are truncated only because of `time_limit`.
        active: False at terminations, if some of those end no episode. It may be `[N, A]`.
        jumped: Where `next_obs` is not the next `obs`, if that is known.
        is_shuffled: Whether most rows jump, and those jumps end no episode.
    """

    terminated: np.ndarray
    truncated: np.ndarray
    by_time_limit: np.ndarray
    active: np.ndarray | None
    jumped: np.ndarray | None
    is_shuffled: bool


def find_ends(
    data: Step,
    marks: Marks,
    *,
    time_limit: int | None,
    jumps: str | None,
    has_axes: bool,
    reads_across_steps: bool,
) -> Ends:
    marks = _apply_d3rlpy_convention(marks)
    last = marks.last_rows()
    flagged = marks.any_of(*END_FLAGS)
    jumped = None
    if marks.is_continuous:
        jumped = np.zeros(marks.length, bool)
    elif data.next_obs is not None and jumps != "keep":
        has_parts = marks.episodes is not None and (marks.are_whole or not (flagged & ~last).any())
        is_marked = marks.has("truncated", "done", "first") or has_parts or time_limit
        jumped = _jumps(data, with_large=jumps == "cut" or not is_marked)

    if marks.episodes is not None:  # A success flag may be set while the episode continues.
        if jumped is not None:
            flagged &= jumped
        else:
            flagged &= ~in_last_run(flagged, marks.episodes)
            flagged &= marks.any_of("truncated") | (not marks.are_whole)
    elif marks.has("goal"):
        goal = marks.flags["goal"]
        flagged |= goal & (~np.roll(goal, -1) if jumped is None else jumped)
    elif not (marks.has("terminated", "done", "first") or data.next_obs is not None):
        flagged |= ~marks.flags.get("alive", ~flagged)  # No other array marks terminations.
    ended = last | flagged
    marks_time_limits = marks.has("truncated", "done", "first") or (
        marks.episodes is not None and not (flagged & ~last).any()
    )
    is_named = marks.given & {"terminated", "truncated"}
    if not (marks_time_limits or data.next_obs is not None or is_named or time_limit or has_axes):
        raise no_time_limits(offer_rows=True, has_reward=data.reward is not None)
    is_shuffled = False
    if jumped is not None:
        ended |= _truncating_jumps(
            jumped & ~ended, ended, jumps, marks_time_limits, reads_across_steps
        )
        is_shuffled = bool((jumped & ~ended).any())

    at_limit = at_multiples(time_limit, ended)
    final = _final_states(marks, ended, at_limit if time_limit else None)
    final = final | marks.any_of("goal")
    by_time_limit = at_limit & ~ended
    ended |= at_limit
    terminated = final & ended
    active = marks.flags.get("active", ~final if (final & ~ended).any() else None)
    flags = terminated, ended & ~terminated, by_time_limit & ~terminated
    return Ends(*flags, active, jumped, is_shuffled)


def no_time_limits(*, offer_rows: bool, has_reward: bool = True) -> ValueError:
    limit = (
        "Pass time_limit=steps, or fields={'truncated': None} if there was no limit or the flags "
        "mark every end, or fields={'episode': name} if an array holds episode ids."
    )
    final = (
        "If an episode's last row holds only its final observation, as in OGBench, pass "
        "rows='final'."
    )
    arrival = "If its first row is its reset, as in ExORL, pass rows='arrival'."
    advice = [limit, final, arrival] if has_reward else [final, arrival, "Otherwise:", limit]
    return ValueError(
        "The file has neither timeouts nor next observations, so episodes that a time limit ended "
        f"cannot be told apart. {' '.join(advice) if offer_rows else limit}"
    )


def continuation(data: Step, active: np.ndarray | None) -> Column | None:
    """Returns the file's `continuation`, set to 0 at the terminations that end no episode."""
    recorded = data.continuation
    if active is not None and active.ndim > 1:
        if data.reward is not None and data.reward.width != active.shape[1]:
            return recorded  # A team reward needs a single discount.
        active = active.reshape(active.shape if data.reward is None else data.reward.shape)
    if active is None:
        return recorded
    if recorded is None:
        return _columns.joined(active).map(lambda x: x.astype(np.float32))

    def take(rows: np.ndarray) -> np.ndarray:
        return (recorded.take(rows).T * active[rows].T).T  # Either may lack the agents' axis.

    return Column(max(recorded.shape, active.shape, key=len), recorded.dtype, take)


def has_inner_jumps(steps: Step) -> bool:
    """Whether storing each observation once would lose a `next_obs`. The leaves are columns."""
    if steps.next_obs is None:
        return False
    jumped = _jumps(steps, with_large=True)
    return bool((~steps.terminated.read_all() & ~steps.truncated.read_all() & jumped).any())


def _jumps(data: Step, with_large: bool) -> np.ndarray | None:
    pairs = zip(jax.tree.leaves(data.obs), jax.tree.leaves(data.next_obs), strict=True)
    compared = [pair for pair in pairs if with_large or not pair[0].is_large]
    return _columns.jumps(*zip(*compared, strict=True)) if compared else None


def _apply_d3rlpy_convention(marks: Marks) -> Marks:
    """If the file has `episode_terminals`, keeps `terminals` only on each episode's last row."""
    applies = "done" in marks.hinted and marks.names["done"].lower() == "episode_terminals"
    if not applies or "terminated" in marks.given or not marks.has("terminated"):
        return marks
    terminated = marks.flags["terminated"] & marks.any_of("done")
    return dataclasses.replace(marks, flags=marks.flags | {"terminated": terminated})


def _truncating_jumps(
    jumped: np.ndarray,
    ended: np.ndarray,
    jumps: str | None,
    marks_time_limits: bool,
    reads_across_steps: bool,
) -> np.ndarray:
    """Returns the unflagged jumps in the observations that end an episode."""
    is_ambiguous = jumps is None and 2 * jumped.sum() > (~ended).sum()
    if is_ambiguous and reads_across_steps:
        raise ValueError(
            f"In {jumped.sum()} of {len(ended)} rows, the next observation is not the "
            "observation of the following row. Pass jumps='cut' if the rows are not in time "
            "order, or jumps='keep' if they are."
        )
    return np.zeros_like(jumped) if is_ambiguous and marks_time_limits else jumped


def _final_states(marks: Marks, ended: np.ndarray, at_limit: np.ndarray | None) -> np.ndarray:
    """Returns an `[N]` mask of the steps whose target must not bootstrap."""
    knows_limits = at_limit is not None or marks.has("truncated")
    limited = marks.any_of("truncated") | (False if at_limit is None else at_limit)
    if marks.has("terminated"):
        final = marks.flags["terminated"]
    elif marks.has("done"):
        final = marks.flags["done"] & ended & ~limited
    elif at_limit is not None and not marks.has("truncated") and "terminated" not in marks.given:
        final = np.roll(marks.any_of("first"), -1) & ~limited
        final[marks.envs - 1] = False
    else:
        final = np.zeros_like(ended)

    if marks.has("alive"):
        not_alive = ~marks.flags["alive"]
        if "alive" in marks.given:
            return not_alive | (final & ("terminated" in marks.given))
        if "terminated" in marks.given:
            return final
        marks_every_end = not_alive.any() and (not_alive == ended | limited)[:-1].all()
        if marks_every_end:
            return final if marks.has("terminated") else not_alive & ~limited
        if not _flags_override_alive(marks, bool(not_alive.any()), knows_limits):
            return not_alive
        if (not_alive != final).any() and (knows_limits or marks.has("terminated")):
            raise _alive_error(marks.names["alive"], not_alive, final)
    if marks.any_of("done").any() and not knows_limits and not marks.has("terminated"):
        name = marks.names["done"]
        raise ValueError(
            f"{name!r} says where episodes are done, but not whether they terminated or met a time "
            "limit. Pass time_limit=steps if both happen. If all are of one kind, pass "
            f"fields={ {'terminated': name} } or fields={ {'truncated': name} }."
        )
    return final


def _flags_override_alive(marks: Marks, has_zeros: bool, knows_limits: bool) -> bool:
    """Whether the end flags take precedence over an array like `masks`, which may mark padding."""
    if marks.has("terminated"):
        is_unambiguous = "terminated" in marks.hinted  # Unlike `terminals`, these are unambiguous.
        return is_unambiguous or marks.has_explicit("truncated", "done") or not has_zeros
    return marks.has_explicit("done") and (knows_limits or not has_zeros)


def _alive_error(name: str, not_alive: np.ndarray, final: np.ndarray) -> ValueError:
    return ValueError(
        f"{name!r} is 0 at {not_alive.sum():,} steps, but the flags say that {final.sum():,} "
        f"terminate. If it is 0 at the terminations, pass fields={ {'alive': name} }. If it is 0 "
        f"on padding, pass fields={ {'valid': name} }. Otherwise pass fields={ {'alive': None} }."
    )
