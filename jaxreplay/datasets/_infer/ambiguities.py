"""Refuses datasets that can be read in two ways. Each error names the argument that chooses one."""

import jax
import numpy as np

from jaxreplay import Step
from jaxreplay.datasets._columns import Column
from jaxreplay.datasets._infer.ends import Ends
from jaxreplay.datasets._infer.marks import Marks, in_last_run, nonzero
from jaxreplay.datasets._infer.names import END_FLAGS, PADDING, Names
from jaxreplay.datasets._infer.table import Aligned

# The number of episodes whose first rows are inspected.
_SAMPLE = 16


def check_axes(table: Aligned, names: Names) -> None:
    """Raises if all fields share a second axis, as in a rollout of several envs."""
    shapes = {
        field: [x.shape for name in group if isinstance(x := table.columns[name], Column)]
        for field, group in names.members.items()
        if field != "extras"
    }
    leading = {shape[:2] for group in shapes.values() for shape in group}
    others = {x[:2] for field, group in shapes.items() if field != "obs" for x in group}
    is_deep = all(len(x) > 2 for field in ("obs", "action") for x in shapes.get(field, ()))
    if is_deep and table.episodes is None:  # Observations may have one more step than the others.
        leading -= {(x[0], x[1] + 1) for x in others if len(x) > 1} - others
    if len(leading) != 1 or len(both := leading.pop()) < 2 or both[1] < 2:
        return
    # Observations and actions alone may just be vectors of one size.
    if shapes.keys() <= {"obs", "next_obs", "action"} and (
        "action" not in shapes or all(len(shape) == 2 for shape in shapes["obs"])
    ):
        return
    envs = (
        "Pass axes='TE' if these are time and env, or axes='ET' for env (or episode) and time."
        if table.episodes is None
        else "If the second is the env axis, pass each env's episodes one by one."
    )
    raise ValueError(
        f"Every field starts with the axes {list(both)}. {envs} Pass axes='T' if the second "
        "belongs to a step, as that of agents does."
    )


def check_padding(table: Aligned, names: Names, marks: Marks) -> None:
    """Raises if an array such as `masks` is 0 only in the last rows of the envs."""
    named = {*map(str, names.chosen.values())}
    flagged = marks.any_of("terminated", "done")
    for name, column in table.columns.items():
        is_usual = name.lower() in PADDING and name not in named
        if is_usual and isinstance(column, Column) and column.width == 1:
            zeros = ~nonzero(column).ravel()
            # A single 0 may be the termination that a flag confirms.
            is_confirmed = flagged[zeros].all() and not np.roll(flagged | zeros, 1)[zeros].any()
            if not is_confirmed and (in_last_run(zeros, marks.envs) == zeros).all():
                raise ValueError(
                    f"{name!r} is 0 only in the last rows of episodes. If those are padding, pass "
                    f"fields={ {'valid': name} }. If it is 0 at terminations, pass "
                    f"fields={ {'alive': name} }. Otherwise pass fields={ {'valid': None} }."
                )


def check_rows(data: Step, marks: Marks) -> None:
    """Raises if each episode seems to have one more row than it has steps."""
    if data.next_obs is not None or "next_obs" in marks.given:
        return
    if rlds_names := [x for x in marks.names.values() if x.lower() in ("is_first", "is_last")]:
        evidence = f"The file has {rlds_names[0]!r}"
    elif marks.has("discount") and not marks.has(*END_FLAGS):
        evidence = f"The file has {marks.names['discount']!r} and no flags"
    elif _starts_with_placeholders(data, marks):
        evidence = "Episodes start with an action and a reward of 0"
    else:
        return
    raise ValueError(
        f"{evidence}, so a row may not be a step. Pass rows='arrival' if an episode's first row is "
        "its reset and has no action, as in ExORL and DreamerV2; rows='dreamer' if it has the "
        "first action but no reward, as in DreamerV3; rows='final' if its last row holds only its "
        "final observation, as in RLDS; or rows='departure' if each row has an observation and the "
        "action and reward that followed."
    )


def _starts_with_placeholders(data: Step, marks: Marks) -> bool:
    actions = jax.tree.leaves(data.action)
    # A scalar action of 0 is common, so it suggests a placeholder only in dm_env's layout.
    is_informative = marks.has("discount") or any(
        x.dtype.kind == "f" and x.width > 1 for x in actions
    )
    if data.reward is None or not actions or not is_informative:
        return False
    rows = np.flatnonzero(np.roll(marks.last_rows() | marks.any_of(*END_FLAGS), 1))[:_SAMPLE]
    if any(x.take(rows).any() for x in (data.reward, *actions)):
        return False
    return any(x.take(rows[rows < marks.length - 1] + 1).any() for x in actions)


def check_ends(data: Step, marks: Marks, ends: Ends, time_limit: int | None) -> None:
    lengths = np.diff(np.flatnonzero(ends.terminated | ends.truncated), prepend=-1)
    if marks.has("terminated") and "terminated" not in marks.given and not marks.has("alive"):
        _check_terminals(data, marks, ends, lengths)
    if time_limit and not marks.has("terminated", "truncated", "alive"):
        _check_time_limit(marks, ends, lengths, time_limit)
    if marks.has("terminated", "done", "alive") or "terminated" in marks.given:
        return
    if marks.has("discount") and (~marks.flags["discount"] & ~ends.terminated).any():
        name = marks.names["discount"]
        raise ValueError(
            f"{name!r} is 0 at some steps, and no flag says why. Pass fields={ {'alive': name} } "
            f"if those are terminations, fields={ {'continuation': name} } if it is the env's own "
            "discount, or fields={'continuation': None} if it is neither."
        )
    if (
        marks.has("first")
        and not (time_limit or marks.has("truncated"))
        and len({*lengths[:-1]}) > 1
    ):
        raise ValueError(
            f"{marks.names['first']!r} says where episodes start, but not how they end. Their "
            f"lengths differ: pass time_limit=steps (the longest has {lengths.max()}) to make the "
            "shorter ones terminate, or fields={'terminated': None} if none did."
        )


def _check_time_limit(marks: Marks, ends: Ends, lengths: np.ndarray, limit: int) -> None:
    """Raises if the episodes that the limit makes terminate look as if they had met a lower one."""
    terminated = lengths[ends.terminated[ends.terminated | ends.truncated]]
    if len(terminated) > 2 and terminated.min() == lengths.max() < limit:
        name = marks.names.get("done")
        fix = f"fields={ {'terminated': name} }" if name else "an array of terminations"
        raise ValueError(
            f"With time_limit={limit}, {len(terminated):,} episodes terminate, each after exactly "
            f"{terminated[0]} steps. If that is the limit, pass time_limit={terminated[0]}. If "
            f"they do terminate, pass {fix}."
        )


def _check_terminals(data: Step, marks: Marks, ends: Ends, lengths: np.ndarray) -> None:
    name = marks.names["terminated"]
    flags = ends.terminated
    consecutive = flags[:-1] & flags[1:] & ~marks.last_rows()[:-1]
    if ends.jumped is not None:
        consecutive &= ~ends.jumped[:-1]
    else:  # Two consecutive flags may just be an episode of one step.
        consecutive = consecutive[:-1] & consecutive[1:] & ~flags.all()
    if consecutive.any() and marks.episodes is None and not marks.has("done"):
        raise ValueError(
            f"{name!r} is set on consecutive rows. If it stays set while the episode continues, as "
            f"in D4RL's antmaze, pass fields={ {'terminated': None} }: those steps then get a "
            f"discount of 0. If each ends an episode, pass fields={ {'terminated': name} }."
        )
    is_only_flag = name.lower() in ("terminals", "terminal") and not marks.has("truncated", "done")
    is_regular = len(lengths) > 1 and lengths.min() == lengths.max()
    ends_all = not ends.truncated.any() and lengths.max() > 1 and "truncated" not in marks.given
    if is_only_flag and ends_all and (is_regular or data.reward is None):
        evidence = f"each after {lengths[0]} steps" if is_regular else "and there is no reward"
        raise ValueError(
            f"{name!r} ends every episode, {evidence}. If it only marks where a trajectory stops, "
            f"as in OGBench, pass fields={ {'truncated': name} }. If they are terminations, pass "
            f"fields={ {'terminated': name} }."
        )


def time_limit_warnings(marks: Marks, ends: Ends, limit: int | None) -> list[str]:
    """The caller's `time_limit` is followed even where the file says otherwise."""
    is_marked = marks.has("truncated", "done", "first") or marks.episodes is not None
    if not ends.by_time_limit.any() or not (is_marked or ends.jumped is not None):
        return []
    return [
        f"time_limit={limit} truncated episodes at {ends.by_time_limit.sum():,} steps where the "
        "file shows that they continue. Raise it, or leave it out."
    ]
