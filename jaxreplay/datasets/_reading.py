"""The arguments that say how to read a source, and what one call keeps while it reads."""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay import _arguments
from jaxreplay.datasets._readers.video import Decoders
from jaxreplay.datasets._recording import is_within, require
from jaxreplay.datasets._sources import Spool

Fields = Mapping[str, str | Sequence[str] | None]

ARGUMENTS = (
    "fields",
    "skip",
    "time_limit",
    "jumps",
    "rows",
    "axes",
    "progress",
    "match",
    "encoded",
)


def listed(name: str | Sequence[str] | None) -> list[str]:
    return list(name) if isinstance(name, list | tuple) else [name] if isinstance(name, str) else []


class Reading(contextlib.ExitStack):
    """Has the `ARGUMENTS` of `load`. Leaving it closes the files and releases the locks.

    Attributes:
        warnings: For the public function to issue, at its caller's line.
        found_skip: The entries of `skip` that named something, and likewise `found_encoded`.
        has_several: Whether there are several sources, so that each may lack what those name.
        open_hdf5: The one HDF5 file that is open, by its path.
    """

    def __init__(
        self,
        fields: Fields | None = None,
        skip: str | Sequence[str] = (),
        time_limit: int | None = None,
        jumps: str | None = None,
        rows: str | None = None,
        axes: str | None = None,
        progress: bool = False,
        match: str | None = None,
        encoded: str | Sequence[str] = (),
    ) -> None:
        super().__init__()
        if not isinstance(fields, Mapping | None):
            raise TypeError(f"fields must be a dict such as {{'obs': 'pixels'}}, got {fields!r}.")
        if not isinstance(progress, bool):
            raise TypeError(f"progress must be True or False, got {progress!r}.")
        if time_limit is not None:
            if np.shape(time_limit) or np.asarray(time_limit).dtype.kind not in "iu":
                raise TypeError(f"time_limit must be an int, got {time_limit!r}.")
            if time_limit < 1:
                raise ValueError(f"time_limit must be at least 1, got {time_limit}.")
        _arguments.choice("jumps", jumps, ("cut", "keep", None))
        _arguments.choice("rows", rows, ("departure", "arrival", "final", "dreamer", None))
        _arguments.choice("axes", axes, ("TE", "ET", "T", None))
        _arguments.choice("match", match, ("time", "row", None))
        self.fields = fields or {}
        skipped: Any = [skip] if isinstance(skip, str | os.PathLike) else skip
        self.skip = [os.fspath(x) if isinstance(x, os.PathLike) else x for x in skipped]
        self._skipped_names: dict[str, list[str]] = {}
        for name in (x for x in self.skip if isinstance(x, str)):
            self._skipped_names.setdefault(Path(name).name, []).append(name)
        self.match = match
        self.encoded = _arguments.several("encoded", encoded, str, '"observations/images"')
        self.time_limit = time_limit and int(time_limit)
        self.jumps = jumps
        self.rows = rows
        self.axes = axes
        self.progress = progress
        self.warnings: list[str] = []
        self.found_skip: set[str] = set()
        self.found_encoded: set[str] = set()
        self.has_several = False
        self.open_hdf5: dict[Any, Any] = {}
        self.spool = Spool()
        self.decoders = Decoders(self.spool)

    @staticmethod
    def of(function: str, arguments: dict[str, Any]) -> "Reading":
        if unknown := [name for name in arguments if name not in ARGUMENTS]:
            raise TypeError(f"{function} takes the arguments {ARGUMENTS}, but got {unknown[0]!r}.")
        return Reading(**arguments)

    @staticmethod
    def taken_from(arguments: dict[str, Any]) -> "Reading":
        """Removes its own from `arguments`."""
        return Reading(**{name: arguments.pop(name) for name in ARGUMENTS if name in arguments})

    @property
    def named(self) -> list[str]:
        """The arrays and groups that `fields` names."""
        return [n for value in self.fields.values() for n in listed(value) if isinstance(n, str)]

    def skips_part(self, name: str) -> bool:
        names = (x for key in Path(name).parts for x in self._skipped_names.get(key, ()))
        self.found_skip |= (matches := {x for x in names if is_within(name, x)})
        return bool(matches)

    def skips_file(self, path: Path) -> bool:
        """Whether `skip` has its name, or its path from any folder on."""
        parts = path.resolve().parts, path.absolute().parts
        matches = {
            name
            for name in self._skipped_names.get(path.name, ())
            if any(x[-len(Path(name).parts) :] == Path(name).parts for x in parts)
        }
        self.found_skip |= matches
        return bool(matches)

    def check_all_found(self) -> None:
        for argument, given, found in (
            ("skip", self.skip, self.found_skip),
            ("encoded", self.encoded, self.found_encoded),
        ):
            for name in (x for x in given if x not in found):
                raise ValueError(f"{argument} names {name!r}, but no source has such an array.")

    def close_hdf5(self) -> None:
        while self.open_hdf5:
            self.open_hdf5.popitem()[1].close()

    def close_files(self) -> None:
        """A later read opens them again."""
        self.close_hdf5()
        self.decoders.close()

    def __exit__(self, *exception: Any) -> None:
        self.close_files()
        super().__exit__(*exception)

    def track(self, items: Iterable[Any], title: str) -> Iterable[Any]:
        return require("tqdm.auto").tqdm(items, title, unit=" parts") if self.progress else items
