"""Where the episodes of a dataset end, and how."""

import dataclasses

import jax
import numpy as np

from jaxreplay import Step
from jaxreplay.datasets import _columns
from jaxreplay.datasets._columns import Column
from jaxreplay.datasets._marks import Marks, at_multiples, in_last_run
from jaxreplay.datasets._names import END_FLAGS


@dataclasses.dataclass(frozen=True)
class Ends:
    """`[N]` bools, such that every env's last episode is finished.

    Attributes:
        terminated: The steps that end their episode in a final state.
        truncated: The steps that end it otherwise.
        cut: The truncated steps of which only `time_limit` tells.
        playing: False at terminations, if the episode goes on after some. May be `[N, A]`.
        jumped: Where `next_obs` is not the next `obs`, if that is known.
    """

    terminated: np.ndarray
    truncated: np.ndarray
    cut: np.ndarray
    playing: np.ndarray | None
    jumped: np.ndarray | None


def find(
    data: Step,
    marks: Marks,
    doubts: list[str],
    *,
    time_limit: int | None,
    jumps: str | None,
    has_axes: bool,
    reads_across_steps: bool,
) -> Ends:
    marks = _as_d3rlpy_means_it(marks)
    jumped = None
    if marks.has_final:
        jumped = np.zeros(marks.length, bool)
    elif data.next_obs is not None and jumps != "keep":
        jumped = _jumps(data)

    last, flagged = marks.last_rows(), marks.any_of(*END_FLAGS)
    if marks.episodes is not None:  # Flags of success stay set while the episode goes on.
        flagged &= ~in_last_run(flagged, marks.episodes) if jumped is None else jumped
    elif not (marks.has("terminated", "done", "first") or data.next_obs is not None):
        flagged |= ~marks.flags.get("alive", ~flagged)  # Nothing else could show a termination.
    ended = last | flagged
    marks_time_limits = marks.has("truncated", "done", "first") or (
        marks.episodes is not None and not (flagged & ~last).any()
    )
    is_named = marks.given & {"terminated", "truncated"}
    if not (marks_time_limits or data.next_obs is not None or is_named or time_limit or has_axes):
        raise no_time_limits(offer_rows=True, has_reward=data.reward is not None)
    if jumped is not None:
        ended |= _cuts(jumped & ~ended, ended, jumps, marks_time_limits, reads_across_steps)

    at_limit = at_multiples(time_limit, ended)
    final = _final_states(marks, ended, at_limit if time_limit else None, has_axes, doubts)
    cut = at_limit & ~ended
    ended |= at_limit
    terminated = final & ended
    playing = marks.flags.get("playing", ~final if (final & ~ended).any() else None)
    return Ends(terminated, ended & ~terminated, cut & ~terminated, playing, jumped)


def no_time_limits(*, offer_rows: bool, has_reward: bool = True) -> ValueError:
    limit = (
        "Pass time_limit=steps, or fields={'truncated': None} if there was no limit or the flags "
        "mark every end, or fields={'episode': name} if an array holds episode ids."
    )
    final = (
        "If an episode's last row holds only its final observation, as in OGBench, pass "
        "rows='final'."
    )
    arrival = "If its first row is its reset, as in ExORL and Dreamer, pass rows='arrival'."
    advice = [limit, final, arrival] if has_reward else [final, arrival, "Otherwise:", limit]
    return ValueError(
        "The file has neither timeouts nor next observations, so episodes that a time limit ended "
        f"cannot be told apart. {' '.join(advice) if offer_rows else limit}"
    )


def continuation(data: Step, playing: np.ndarray | None) -> Column | None:
    """The file's own, set to 0 at the terminations that end no episode."""
    own = data.continuation
    if playing is not None and playing.ndim > 1:
        if data.reward is not None and data.reward.width != playing.shape[1]:
            return own  # One reward for the team takes one discount.
        playing = playing.reshape(playing.shape if data.reward is None else data.reward.shape)
    if playing is None:
        return own
    if own is None:
        return _columns.joined(playing).map(lambda x: x.astype(np.float32))

    def take(rows: np.ndarray) -> np.ndarray:
        return (own.take(rows).T * playing[rows].T).T  # Either may lack the agents' axis.

    return Column(max(own.shape, playing.shape, key=len), own.dtype, take)


def has_inner_jumps(steps: Step) -> bool:
    """Whether storing each observation once would lose a `next_obs`. The leaves are columns."""
    if steps.next_obs is None:
        return False
    return bool((_jumps(steps) & ~steps.terminated.whole() & ~steps.truncated.whole()).any())


def _jumps(data: Step) -> np.ndarray:
    return _columns.jumps(jax.tree.leaves(data.obs), jax.tree.leaves(data.next_obs))


def _as_d3rlpy_means_it(marks: Marks) -> Marks:
    """Beside `episode_terminals`, `terminals` counts only on an episode's last row."""
    applies = "done" in marks.hinted and marks.names["done"].lower() == "episode_terminals"
    if not applies or "terminated" in marks.given or not marks.has("terminated"):
        return marks
    terminated = marks.flags["terminated"] & marks.any_of("done")
    return dataclasses.replace(marks, flags=marks.flags | {"terminated": terminated})


def _cuts(
    jumped: np.ndarray,
    ended: np.ndarray,
    jumps: str | None,
    marks_time_limits: bool,
    reads_across_steps: bool,
) -> np.ndarray:
    """Which of the unmarked jumps end an episode."""
    in_doubt = jumps is None and 2 * jumped.sum() > (~ended).sum()
    if in_doubt and reads_across_steps:
        raise ValueError(
            f"In {jumped.sum()} of {len(ended)} rows, the next observation is not the "
            "observation of the following row. Pass jumps='cut' if the rows are not in time "
            "order, or jumps='keep' if they are."
        )
    return np.zeros_like(jumped) if in_doubt and marks_time_limits else jumped


def _final_states(
    marks: Marks, ended: np.ndarray, at_limit: np.ndarray | None, has_axes: bool, doubts: list[str]
) -> np.ndarray:
    """`[N]`: the steps after which nothing is bootstrapped."""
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
        dead = ~marks.flags["alive"]
        if "alive" in marks.given:
            return dead | (final & ("terminated" in marks.given))
        if "terminated" in marks.given:
            return final
        if dead.any() and (dead == ended | limited)[:-1].all():  # It marks ends of both kinds.
            return final if marks.has("terminated") else dead & ~limited
        if not _flags_outrank_alive(marks, bool(dead.any()), knows_limits):
            return dead
        if (dead != final).any() and (knows_limits or marks.has("terminated")):
            doubts.append(_about_alive(marks.names["alive"], dead, final))
    if marks.any_of("done").any() and not knows_limits and not marks.has("terminated"):
        name = marks.names["done"]
        doubt = (
            f"{name!r} says where episodes are done, but not whether they terminated or met a time "
            "limit. Pass time_limit=steps if both happen. If all are of one kind, pass "
            f"fields={ {'terminated': name} } or fields={ {'truncated': name} }."
        )
        if not has_axes:
            raise ValueError(doubt)
        doubts.append(f"{doubt} They were loaded as terminations.")
    return final


def _flags_outrank_alive(marks: Marks, has_zeros: bool, knows_limits: bool) -> bool:
    """`masks` may also mark padding, so it decides only what the flags leave open."""
    if marks.has("terminated"):
        is_plain = "terminated" in marks.hinted  # Unlike `terminals`, these names mean one thing.
        return is_plain or marks.has_for_sure("truncated", "done") or not has_zeros
    return marks.has_for_sure("done") and (knows_limits or not has_zeros)


def _about_alive(name: str, dead: np.ndarray, final: np.ndarray) -> str:
    return (
        f"{name!r} is 0 at {dead.sum():,} steps, but {final.sum():,} were loaded as terminated, as "
        f"the flags say. If it is 0 at the terminations, pass fields={ {'alive': name} }. If it "
        "means something else, such as padding, pass fields={'alive': None}."
    )
