"""Signs that a dataset does not mean what it seems to. Each doubt names what settles it."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxreplay import Step
from jaxreplay.datasets._columns import Column
from jaxreplay.datasets._ends import Ends
from jaxreplay.datasets._marks import Marks
from jaxreplay.datasets._names import END_FLAGS, Names
from jaxreplay.datasets._table import Table

# How many episodes a check of values looks at.
_SAMPLE = 16


def about_axes(table: Table, names: Names) -> str | None:
    """Whether all fields share a second axis, as those of a rollout of several envs do."""
    shapes = {
        field: [x.shape for name in group if isinstance(x := table.columns[name], Column)]
        for field, group in names.members.items()
        if field != "extras"
    }
    leading = {shape[:2] for group in shapes.values() for shape in group}
    if len(leading) != 1 or len(both := leading.pop()) < 2 or both[1] < 2:
        return None
    # Observations and actions alone may just be vectors of one size.
    if shapes.keys() <= {"obs", "next_obs", "action"} and (
        "action" not in shapes or all(len(shape) == 2 for shape in shapes["obs"])
    ):
        return None
    envs = (
        "Pass axes='TE' if these are time and env, or axes='ET' for env (or episode) and time."
        if table.episodes is None
        else "If the second is of envs, give each env's episodes one by one."
    )
    return (
        f"Every field starts with the axes {list(both)}. {envs} Pass axes='T' if the second "
        "belongs to a step, as that of agents does."
    )


def about_rows(data: Step, marks: Marks) -> str | None:
    """Whether each episode seems to have a row more than it has steps."""
    if data.next_obs is not None or "next_obs" in marks.given:
        return None
    if signs := [name for name in marks.names.values() if name.lower() in ("is_first", "is_last")]:
        sign = f"The file has {signs[0]!r}"
    elif marks.has("discount") and not marks.has(*END_FLAGS) and marks.episodes is not None:
        sign = f"The episodes have {marks.names['discount']!r} and no flags"
    elif _starts_with_placeholders(data, marks):
        sign = "Episodes start with an action and a reward of 0"
    else:
        return None
    return (
        f"{sign}, so a row may not be a step. Pass rows='arrival' if an episode's first row is its "
        "reset, as in ExORL and Dreamer; rows='final' if its last row holds only its final "
        "observation, as in RLDS; or rows='departure' if each row has an observation and the "
        "action and reward that followed."
    )


def _starts_with_placeholders(data: Step, marks: Marks) -> bool:
    actions = jax.tree.leaves(data.action)
    # A single 0 is an everyday action, unless the layout is dm_env's.
    is_telling = marks.has("discount") or any(x.dtype.kind == "f" and x.width > 1 for x in actions)
    if data.reward is None or not actions or not is_telling:
        return False
    rows = np.flatnonzero(np.roll(marks.last_rows() | marks.any_of(*END_FLAGS), 1))[:_SAMPLE]
    if any(x.take(rows).any() for x in (data.reward, *actions)):
        return False
    return any(x.take(rows[rows < marks.length - 1] + 1).any() for x in actions)


def about_ends(data: Step, marks: Marks, ends: Ends, time_limit: int | None) -> Iterator[str]:
    lengths = np.diff(np.flatnonzero(ends.terminated | ends.truncated), prepend=-1)
    if marks.has("terminated") and "terminated" not in marks.given and not marks.has("alive"):
        yield from _about_terminals(data, marks, ends, lengths)
    if ends.cut.any():
        yield from _about_time_limit(data, marks, ends, time_limit)

    says_how = marks.has("terminated", "done", "alive") or "terminated" in marks.given
    if (
        marks.has("discount")
        and not says_how
        and (~marks.flags["discount"] & ~ends.terminated).any()
    ):
        name = marks.names["discount"]
        yield (
            f"{name!r} is 0 at some steps, but was loaded only as an extra. Pass "
            f"fields={ {'alive': name} } if those are terminations, "
            f"fields={ {'continuation': name} } if it is the env's own discount, or "
            "fields={'continuation': None} if it is neither."
        )
    elif (
        marks.has("first")
        and not (says_how or time_limit or marks.has("truncated"))
        and len(set(lengths[:-1])) > 1
    ):
        yield (
            f"{marks.names['first']!r} says where episodes start, but not how they end, so all "
            "were loaded as truncated. Their lengths differ: pass time_limit=steps (the longest "
            f"has {lengths.max()}) to make the shorter ones terminate, or "
            "fields={'terminated': None} if none did."
        )


def _about_terminals(data: Step, marks: Marks, ends: Ends, lengths: np.ndarray) -> Iterator[str]:
    name, flags = marks.names["terminated"], ends.terminated
    as_loaded = f"If they are terminations, pass fields={ {'terminated': name} }."
    running = flags[:-1] & flags[1:] & ~marks.last_rows()[:-1]
    if ends.jumped is not None:
        running &= ~ends.jumped[:-1]
    else:  # Two in a row are just an episode of one step.
        running = running[:-1] & running[1:] & ~flags.all()
    if running.any() and marks.episodes is None and not marks.has("done"):
        yield (
            f"{name!r} is set on several rows running, which were loaded as episodes of one step. "
            "If the episode goes on there, as in D4RL's antmaze, pass fields={'terminated': None}, "
            f"which keeps the array as an extra. {as_loaded}"
        )
    is_lone = name.lower() in ("terminals", "terminal") and not marks.has("truncated", "done")
    is_regular = len(lengths) > 1 and lengths.min() == lengths.max()
    ends_all = not ends.truncated.any() and lengths.max() > 1
    if (
        is_lone
        and ends_all
        and (is_regular or data.reward is None)
        and "truncated" not in marks.given
    ):
        sign = f"each after {lengths[0]} steps" if is_regular else "and there is no reward"
        yield (
            f"{name!r} ends every episode, {sign}. If it only marks where a trajectory stops, as "
            f"in OGBench, pass fields={ {'truncated': name} }. {as_loaded}"
        )


def _about_time_limit(data: Step, marks: Marks, ends: Ends, limit: int | None) -> Iterator[str]:
    cuts = f"time_limit={limit} cut episodes at {ends.cut.sum():,} steps"
    if marks.has("truncated", "done", "first") or marks.episodes is not None:
        doubt = f"{cuts} before the ends that the file marks. Raise it, or leave it out."
        if marks.has("done") and not marks.has("terminated", "truncated"):
            name = marks.names["done"]
            doubt += f" If {name!r} marks only terminations, pass fields={ {'terminated': name} }."
        yield doubt
    elif ends.jumped is not None:
        yield f"{cuts} where next_obs shows that they go on. Raise it, or leave it out."
    elif ends.terminated.any() and _is_smooth_at_cuts(jax.tree.leaves(data.obs)[0], ends):
        yield (
            f"{cuts} where the observations show no reset. If the flags mark every end, as in "
            "D4RL's kitchen, pass fields={'truncated': None} in its place."
        )


def _is_smooth_at_cuts(obs: Column, ends: Ends) -> bool:
    """Whether `obs` changes across a cut as it does in a step, and less than at a reset."""
    cuts = np.flatnonzero(ends.cut)[:_SAMPLE]
    resets = np.flatnonzero(ends.terminated[:-1])[:_SAMPLE]
    before = np.maximum(cuts - 1, 0)
    rows = np.unique(np.concatenate([before, cuts, cuts + 1, resets, resets + 1]))
    values = obs.take(rows).reshape(len(rows), -1).astype(np.float32)

    def change(at: np.ndarray) -> float:
        position = np.searchsorted(rows, at)
        return float(np.median(np.abs(values[position + 1] - values[position]).sum(axis=1)))

    with np.errstate(all="ignore"):
        is_like_a_step = 0 < change(cuts) <= 2 * change(before)
        return is_like_a_step and (not len(resets) or change(resets) > 2 * change(cuts))
