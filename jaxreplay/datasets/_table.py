"""Lines up the arrays of all parts, or of all envs, as columns of one length."""

import dataclasses
from typing import Any

import numpy as np

from jaxreplay.datasets import _columns
from jaxreplay.datasets._columns import Column
from jaxreplay.datasets._names import END_FLAGS, Names
from jaxreplay.datasets._recording import Arrays, Recording, Unreadable
from jaxreplay.datasets._sources import Lazy, Source, lane

_MISSING = Unreadable("is missing or differently shaped in some episodes")


@dataclasses.dataclass(frozen=True)
class Table:
    """A dataset's columns, none of them read.

    Attributes:
        columns: By name, each `[N, ...]`.
        sequels: What follows each row, for arrays that have one row more in every episode.
        envs: The rows of each env, if there is an env axis.
        episodes: The rows of each episode, if the parts are episodes.
    """

    columns: dict[str, Column | Unreadable]
    sequels: dict[str, Column]
    envs: tuple[int, ...] | None
    episodes: np.ndarray | None


def tabulate(recording: Recording, parts: list[Arrays], names: Names, axes: str | None) -> Table:
    time_axis = int(axes == "ET")
    fields = {name for group in names.members.values() for name in group}
    # Observations may have a row more, and a flag may be one for the episode.
    measure = next(
        name
        for field in ("action", "reward", "next_obs", "obs")
        for name in names.members.get(field, ())
    )
    _check_fields(parts, fields, measure)
    num_envs = _num_envs(parts[0], {*names.members["obs"], measure}, axes)
    parts = [part for part in parts if _rows(part.get(measure), time_axis)]
    if not parts:
        raise ValueError("The dataset holds no steps.")
    lengths = np.array([_rows(part[measure], time_axis) for part in parts])
    if recording.are_episodes:
        flags = [n for f in END_FLAGS for n in (*names.members.get(f, ()), *names.hints.get(f, ()))]
        for part, length in zip(parts, lengths.tolist(), strict=True):
            part.update({n: _on_last_row(part[n], length) for n in flags if n in part})

    def surplus(name: str) -> np.ndarray:
        return np.array([_rows(part.get(name), time_axis) for part in parts]) - lengths

    obs = names.members["obs"]
    has_final = "next_obs" not in names.chosen and all((surplus(n) == 1).all() for n in obs)
    stops = np.cumsum(lengths if num_envs is None else lengths.repeat(num_envs))
    columns: dict[str, Column | Unreadable] = {}
    sequels = {}
    for name in names.kept:
        more = surplus(name)
        is_longer = has_final and (name in obs or name not in fields) and (more == 1).all()
        sources = [part.get(name, _MISSING) for part in parts]
        if more.any() and not is_longer and all(map(_is_readable, sources)):
            i = int(np.flatnonzero(more)[0])
            if name in fields:
                raise _uneven(
                    {n: _rows(parts[i].get(n), time_axis) for n in sorted(fields)}, i, parts
                )
            shape = getattr(sources[i], "shape", None)
            sources = [Unreadable(f"has shape {shape}, not {lengths[i]} rows")]
        columns[name] = column = _column(sources, axes, num_envs)
        if is_longer and isinstance(column, Column):
            columns[name], sequels[name] = _columns.paired(column, stops)
    envs = recording.lengths if num_envs is None else (int(lengths[0]),) * num_envs
    return Table(columns, sequels, envs, lengths if recording.are_episodes else None)


def unreadable(bad: dict[str, Unreadable]) -> ValueError:
    return ValueError(f"{reasons(bad)}. To load the rest, pass skip={list(bad)}.")


def reasons(bad: dict[str, Unreadable]) -> str:
    return "; ".join(f"{name!r} {why.reason}" for name, why in bad.items())


def _is_readable(array: Source | Unreadable) -> bool:
    return not isinstance(array, Unreadable)


def _rows(array: Source | Unreadable | None, axis: int) -> int:
    shape = getattr(array, "shape", ())
    return shape[axis] if len(shape) > axis else 0


def _check_fields(parts: list[Arrays], fields: set[str], measure: str) -> None:
    """Only a part that is empty throughout may be passed over."""
    for i, part in enumerate(parts):
        if bad := {n: x for n, x in part.items() if n in fields and isinstance(x, Unreadable)}:
            raise unreadable(bad)
        rows = {name: _rows(part.get(name), 0) for name in sorted(fields)}
        if not rows[measure] and max(rows.values()) > 1:
            raise _uneven(rows, i, parts)


def _uneven(rows: dict[str, int], i: int, parts: list[Arrays]) -> ValueError:
    where = f" in episode {i}" if len(parts) > 1 else ""
    return ValueError(
        f"Every field needs one row per step, but the rows are {rows}{where}. Choose other "
        "arrays with fields=, or leave one out with skip=."
    )


def _on_last_row(flag: Source | Unreadable, length: int) -> Source | Unreadable:
    """A flag that the episode has as a whole, as one of its last row."""
    if isinstance(flag, Unreadable) or flag.shape not in ((), (1,)):
        return flag
    index: Any = slice(0, 1) if flag.shape else ()
    value = np.ravel(flag[index])
    return Lazy(
        (length,), value.dtype, lambda at: value * (np.arange(at.start, at.stop) == length - 1)
    )


def _num_envs(part: Arrays, names: set[str], axes: str | None) -> int | None:
    if axes not in ("TE", "ET"):
        return None
    shapes = {name: getattr(part[name], "shape", ()) for name in sorted(names)}
    sizes = {shape[axes.index("E")] if len(shape) > 1 else 0 for shape in shapes.values()}
    if len(sizes) > 1 or 0 in sizes:
        raise ValueError(
            f"axes={axes!r} needs a time and an env axis in front of every field, but the shapes "
            f"are {shapes}. Leave axes out if a row is one step."
        )
    return sizes.pop()


def _column(sources: list[Any], axes: str | None, num_envs: int | None) -> Column | Unreadable:
    for source in sources:
        if isinstance(source, Unreadable):
            return source
    if num_envs is None:
        return _MISSING if len({x.shape[1:] for x in sources}) > 1 else _columns.joined(*sources)
    (source,) = sources
    if len(source.shape) < 2 or source.shape[int(axes == "TE")] != num_envs:
        return Unreadable(f"has shape {source.shape}, without the axis of {num_envs} envs")
    if axes == "TE":
        return _columns.interleaved(source)
    return _columns.joined(*(lane(source, env) for env in range(num_envs)))
