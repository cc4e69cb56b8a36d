"""Aligns the arrays of all parts, or of all envs, as columns of one length."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxreplay.datasets import _columns
from jaxreplay.datasets._columns import Column
from jaxreplay.datasets._infer.names import END_FLAGS, Names, choose
from jaxreplay.datasets._reading import Reading
from jaxreplay.datasets._recording import Arrays, Part, Recording, Text, Unreadable, text
from jaxreplay.datasets._sources import RawArray, env_slice, whole

_MISSING = Unreadable("is missing or differently shaped in some episodes")


@dataclasses.dataclass(frozen=True)
class Aligned:
    """A dataset's lazy columns. All the stops are indices of the row after a last one.

    Attributes:
        columns: By name, each `[N, ...]`.
        next_columns: Each row's successor, for arrays that have an extra row in every episode.
        per_episode: The arrays that have one value for each episode, not for each step.
        recording: Its parts are a list, and each has rows and the `lengths` of its episodes.
        envs: The rows of each env, if there is an env axis.
        episodes: The stops of the episodes, or of the files, if the format determines them.
        are_whole: Whether there is exactly one episode between two of those.
        breaks: Other stops at which an episode certainly ends.
        origin: Maps rows to those of the parts, which may have padding between them.
    """

    columns: dict[str, Column | Unreadable]
    next_columns: dict[str, Column]
    per_episode: list[str]
    recording: Recording
    envs: tuple[int, ...] | None
    episodes: np.ndarray | None
    are_whole: bool
    breaks: np.ndarray
    origin: Callable[[np.ndarray], np.ndarray] = np.asarray


def tabulate(recording: Recording, reading: Reading) -> tuple[Aligned, Names]:
    parts = [x for x in reading.track(recording.parts, "Opening") if not reading.skips_part(x.name)]
    _unify_letter_case(parts)
    _check_no_stray_part(parts)
    examples = {name: x for part in parts for name, x in part.arrays.items()}
    if not examples:
        raise ValueError("The dataset holds no steps.")
    axes = reading.axes if reading.axes in ("TE", "ET") else None
    if axes and (recording.axes or recording.parts_are != "rows" or len(parts) > 1):
        raise ValueError(
            f"axes={axes!r} is for one set of arrays, but this dataset comes in episodes or keeps "
            "its envs itself. Leave axes out, or join the arrays and pass them in one dict."
        )
    names = choose(examples, reading, recording.fields)
    fields = {name for group in names.members.values() for name in group}
    rows = functools.partial(_rows, axis=int(axes == "ET"))
    _check_fields(parts, fields, names.reference)
    num_envs = _num_envs(parts[0].arrays, {*names.members["obs"], names.reference}, axes)
    parts = [part for part in parts if rows(part.arrays.get(names.reference))]
    if not parts:
        raise ValueError("The dataset holds no steps.")
    lengths = np.array([rows(part.arrays[names.reference]) for part in parts])
    is_listed = bool(names.bounds) or any(part.lengths is not None for part in parts)
    has_episodes = is_listed or recording.parts_are != "rows"
    units = [_episode_lengths(x, rows(x.arrays[names.reference]), names, num_envs) for x in parts]
    parts = [dataclasses.replace(x, lengths=n) for x, n in zip(parts, units, strict=True)]
    if has_episodes:
        _expand_end_flags(parts, names)

    def extra_rows(name: str) -> np.ndarray:
        return np.array([rows(part.arrays.get(name)) for part in parts]) - lengths

    finals = np.array([1 if num_envs else len(x) for x in units])
    obs = names.members["obs"]
    has_final = "next_obs" not in names.chosen and all((extra_rows(n) == finals).all() for n in obs)
    stops = np.cumsum(np.concatenate(units))
    columns: dict[str, Column | Unreadable] = {}
    next_columns = {}
    per_episode = []
    for name in names.kept:
        extra = extra_rows(name)
        is_longer = has_final and (name in obs or name not in fields) and (extra == finals).all()
        sources = [part.arrays.get(name, _MISSING) for part in parts]
        if extra.any() and not is_longer:
            i = int(np.flatnonzero(extra)[0])
            if name not in fields and (has_episodes or axes) and _is_per_episode(sources, units):
                per_episode.append(name)
                continue
            if all(hasattr(x, "shape") for x in sources):
                if name in fields:
                    counts = {n: rows(parts[i].arrays.get(n)) for n in sorted(fields)}
                    raise _uneven_rows_error(counts, i, parts)
                shape = getattr(sources[i], "shape", None)
                sources = [Unreadable(f"has shape {shape}, not {lengths[i]} rows")]
        columns[name] = column = _column(sources, axes, num_envs)
        if is_longer and isinstance(column, Column):
            columns[name], next_columns[name] = _columns.paired(column, stops)
    table = Aligned(
        columns,
        next_columns,
        per_episode,
        dataclasses.replace(recording, parts=parts),
        recording.lengths if num_envs is None else (int(lengths[0]),) * num_envs,
        np.unique(stops[stops > 0]) if has_episodes else None,
        is_listed or recording.parts_are == "episodes",
        np.cumsum(lengths)[:-1][np.array([not part.follows for part in parts[1:]], bool)],
    )
    return table, names


def without_padding(table: Aligned, valid: np.ndarray) -> Aligned:
    """Keeps the rows where `valid` is true. The row before padding ends its episode."""
    kept = np.flatnonzero(valid)
    if not len(kept):
        raise ValueError(
            "The dataset holds no steps: the array in fields['valid'] is 0 everywhere."
        )

    def select(column: Any) -> Any:
        if isinstance(column, Text):
            return text((len(kept),), lambda: column.strings()[kept])
        return column.select(len(kept), kept.take) if isinstance(column, Column) else column

    def moved(stops: np.ndarray) -> np.ndarray:
        return np.setdiff1d(np.searchsorted(kept, stops), 0)

    envs = table.envs and np.diff(np.searchsorted(kept, np.cumsum([0, *table.envs]))).tolist()
    return dataclasses.replace(
        table,
        columns={name: select(x) for name, x in table.columns.items()},
        next_columns={name: select(x) for name, x in table.next_columns.items()},
        envs=tuple(envs) if envs else None,
        episodes=None if table.episodes is None else moved(table.episodes),
        breaks=moved(np.append(table.breaks, np.flatnonzero(valid[:-1] & ~valid[1:]) + 1)),
        origin=kept.take,
    )


def unreadable(bad: dict[str, Unreadable]) -> ValueError:
    return ValueError(f"{reasons(bad)}. To load the rest, pass skip={list(bad)}.")


def reasons(bad: dict[str, Unreadable]) -> str:
    return "; ".join(f"{name!r} {why.reason}" for name, why in bad.items())


def _rows(array: RawArray | Unreadable | None, axis: int = 0) -> int:
    shape = getattr(array, "shape", ())
    return shape[axis] if len(shape) > axis else 0


def _unify_letter_case(parts: list[Part]) -> None:
    """Gives names that differ only in case their first spelling, unless a part has both."""
    spellings: dict[str, str] = {}
    for part in parts:
        usual = [spellings.setdefault(name.lower(), name) for name in part.arrays]
        if len(set(usual)) == len(usual):
            part.arrays = dict(zip(usual, part.arrays.values(), strict=True))


def _label(i: int, parts: list[Part]) -> str:
    return repr(parts[i].name) if parts[i].name else f"episode {i}"


def _check_no_stray_part(parts: list[Part]) -> None:
    counts = collections.Counter(frozenset(part.arrays) for part in parts if part.arrays)
    usual = max(counts, key=lambda names: (counts[names], len(names)), default=frozenset())
    for i, part in enumerate(parts):
        if part.arrays and usual.isdisjoint(part.arrays):
            raise _stray_part_error(sorted(usual), i, parts)


def _stray_part_error(wanted: list[str], i: int, parts: list[Part]) -> ValueError:
    fix = f"pass skip={[parts[i].name]}" if parts[i].name else "leave it out"
    return ValueError(
        f"{_label(i, parts)} has the arrays {list(parts[i].arrays)[:8]}, but the other episodes "
        f"have {wanted[:8]}. If it is not an episode, {fix}. Otherwise load it by itself, with "
        "its own fields=, and use datasets.merge."
    )


def _check_fields(parts: list[Part], fields: set[str], reference: str) -> None:
    """Raises for an unreadable field, or for a part that has steps but lacks some fields."""
    for i, arrays in enumerate(part.arrays for part in parts):
        if bad := {n: x for n, x in arrays.items() if n in fields and isinstance(x, Unreadable)}:
            raise unreadable(bad)
        if arrays and fields.isdisjoint(arrays):
            raise _stray_part_error(sorted(fields), i, parts)
        if not _rows(arrays.get(reference)):
            rows = {name: _rows(arrays.get(name)) for name in sorted(fields)}
            is_scalar = getattr(arrays.get(reference), "shape", None) == ()
            if is_scalar or max(rows.values()) > (reference in arrays):  # A reset is not a step.
                raise _uneven_rows_error(rows, i, parts)


def _uneven_rows_error(rows: dict[str, int], i: int, parts: list[Part]) -> ValueError:
    where = f" in {_label(i, parts)}" if len(parts) > 1 else ""
    scalars = [name for name in rows if getattr(parts[i].arrays.get(name), "shape", None) == ()]
    if scalars and not parts[i].name:
        return ValueError(
            f"{scalars[0]!r} is a single number{where}, but a list must hold episodes. If it holds "
            "steps, stack them, and pass jax.tree.map(lambda *x: np.stack(x), *steps)."
        )
    return ValueError(
        f"Every field needs one row per step, but the rows are {rows}{where}. Choose other "
        "arrays with fields=, or leave one out with skip=. If one has a number for each episode, "
        "name it in fields as 'ends', 'starts' or 'lengths'."
    )


def _episode_lengths(part: Part, rows: int, names: Names, num_envs: int | None) -> np.ndarray:
    """Returns the rows of a part's episodes. Unless those are listed, of its envs or of itself."""
    if num_envs and names.bounds:
        raise ValueError(
            f"{list(names.bounds.values())} count rows that lie end to end, which axes= does not "
            "have. Mark the padding with an array that fields={'valid': name} names, and skip "
            "those."
        )
    found = part.lengths
    for field, name in names.bounds.items():
        array = part.arrays.get(name, _MISSING)
        if isinstance(array, Unreadable):
            raise unreadable({name: array})
        numbers = whole(array).ravel()
        edges = {"ends": np.append(0, numbers), "starts": np.append(numbers, rows)}
        edges["lengths"] = np.append(0, np.cumsum(numbers))
        lengths = np.diff(edges[field].astype(float))
        fits = (
            edges[field][0] == 0 and lengths.sum() == rows and (lengths == abs(lengths // 1)).all()
        )
        if not fits or (found is not None and not np.array_equal(found, lengths)):
            raise ValueError(
                f"{name!r} should hold the {field} of episodes that cover all {rows:,} rows, and "
                "agree with any other such array, but it holds "
                f"{np.array2string(numbers, threshold=8)}. Starts count from 0, and an end is the "
                f"row after the last. To ignore it, pass skip={[name]}."
            )
        found = lengths.astype(int)
    return np.full(num_envs or 1, rows) if found is None else found


def _has_one_per_episode(array: RawArray | Unreadable, count: int) -> bool:
    return getattr(array, "shape", None) in ((count,), (count, 1), *[()] * (count == 1))


def _is_per_episode(sources: list[Any], units: list[np.ndarray]) -> bool:
    pairs = zip(sources, units, strict=True)
    return all(x is _MISSING or _has_one_per_episode(x, len(lengths)) for x, lengths in pairs)


def _expand_end_flags(parts: list[Part], names: Names) -> None:
    """Expands a flag for each episode to one for each row, set only on the episode's last."""
    flags = [n for f in END_FLAGS for n in (*names.members.get(f, ()), *names.hints.get(f, ()))]
    for part in parts:
        lengths: Any = part.lengths
        for name in flags:
            flag = part.arrays.get(name, _MISSING)
            is_short = _has_one_per_episode(flag, len(lengths)) and _rows(flag) != lengths.sum()
            if is_short and not isinstance(flag, Unreadable):
                values = np.zeros(lengths.sum(), flag.dtype)
                values[np.cumsum(lengths)[lengths > 0] - 1] = whole(flag).ravel()[lengths > 0]
                part.arrays[name] = values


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
    if not axes and all(isinstance(x, Text) and len(x.shape) == 1 for x in sources):
        shape = (sum(x.shape[0] for x in sources),)
        return text(shape, lambda: np.concatenate([x.strings() for x in sources]))
    for source in sources:
        if isinstance(source, Text):
            return Unreadable(source.reason)
        if isinstance(source, Unreadable):
            return source
    if num_envs is None:
        return _MISSING if len({x.shape[1:] for x in sources}) > 1 else _columns.joined(*sources)
    (source,) = sources
    if len(source.shape) < 2 or source.shape[int(axes == "TE")] != num_envs:
        return Unreadable(f"has shape {source.shape}, without the axis of {num_envs} envs")
    if axes == "TE":
        return _columns.interleaved(source)
    return _columns.joined(*(env_slice(source, env) for env in range(num_envs)))
