"""Gathers what a file says about its episodes, as columns with a row for each."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxreplay.datasets._infer.table import Aligned
from jaxreplay.datasets._recording import Part, Text, as_fact
from jaxreplay.datasets._sources import whole

_SPLIT = re.compile(r"(train|training|val|valid|validation|test|eval|evaluation)(\.\w+|-.*)?", re.I)
_MAX_TEXT = 1000  # Longer text, such as robomimic's XML of the scene, describes no episode.


def facts(table: Aligned, first_rows: np.ndarray) -> dict[str, np.ndarray]:
    """`first_rows` has each episode's first row among those of the table."""
    parts: list[Any] = list(table.recording.parts)
    stops = np.cumsum(np.concatenate([part.lengths for part in parts]))
    listed = list(_listed(parts, table.per_episode))
    rows = [listed[i] for i in np.searchsorted(stops, table.origin(first_rows), "right")]
    names = dict.fromkeys(name for row in rows for name in row)
    found = {name: _column(name, [as_fact(row.get(name)) for row in rows]) for name in names}
    for name, column in table.columns.items():
        if isinstance(column, Text) and name not in found:
            values = column.strings()
            if np.isin(np.flatnonzero(values[1:] != values[:-1]) + 1, first_rows).all():
                found[name] = _column(name, values[first_rows].tolist())
    return {name: x for name, x in found.items() if x is not None}


def _listed(parts: list[Part], per_episode: list[str]) -> Iterator[dict[str, Any]]:
    """Yields the facts of each episode that the parts list."""
    paths = [tuple(part.name.split("/")) for part in parts]
    # `holdout/` is a split if it lies beside `train/`.
    parents = {path[:i] for path in paths for i, x in enumerate(path[:-1]) if _SPLIT.fullmatch(x)}
    for part, path in zip(parts, paths, strict=True):
        common = {"name": part.name or None} | dict(part.facts())
        for i, name in enumerate(path):
            if match := _SPLIT.fullmatch(name):
                common[f"split/{match[1].lower()}"] = True
            elif path[:i] in parents and i < len(path) - 1:
                common[f"split/{name}"] = True
        arrays: Any = {name: part.arrays[name] for name in per_episode if name in part.arrays}
        values = {
            n: (x.strings() if isinstance(x, Text) else whole(x)).ravel() for n, x in arrays.items()
        }
        for i in range(np.size(part.lengths)):  # type: ignore[arg-type]
            yield common | {name: x[i] for name, x in values.items()}


def _column(name: str, values: list[Any]) -> np.ndarray | None:
    """Where an episode lacks a value, it has false for a split, NaN for a number, or no text."""
    present = [x for x in values if x is not None]
    if any(isinstance(x, str) for x in present):
        strings = ["" if x is None else str(x) for x in values]
        return np.array(strings) if max(map(len, strings)) <= _MAX_TEXT else None
    missing = False if name.startswith("split/") else np.nan
    return np.array([missing if x is None else x for x in values]) if present else None
