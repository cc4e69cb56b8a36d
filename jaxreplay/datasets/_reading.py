"""The arguments that say how to read a source, and what one call keeps while it reads."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxreplay import _arguments
from jaxreplay.datasets._readers.video import Decoders
from jaxreplay.datasets._recording import is_within, require

Fields = Mapping[str, str | Sequence[str] | None]

ARGUMENTS = ("fields", "skip", "time_limit", "jumps", "rows", "axes", "progress")


def listed(name: str | Sequence[str] | None) -> list[str]:
    return list(name) if isinstance(name, list | tuple) else [name] if isinstance(name, str) else []


class Reading(contextlib.ExitStack):
    """Has the `ARGUMENTS` of `load`. Leaving it closes the files and releases the locks.

    Attributes:
        warnings: For the public function to issue, at its caller's line.
        skipped_parts: The entries of `skip` that named a file or an episode's group.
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
        self.fields = fields or {}
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        self.time_limit = time_limit and int(time_limit)
        self.jumps = jumps
        self.rows = rows
        self.axes = axes
        self.progress = progress
        self.warnings: list[str] = []
        self.skipped_parts: set[str] = set()
        self.open_hdf5: dict[Any, Any] = {}
        self.decoders = Decoders()

    @property
    def named(self) -> list[str]:
        """The arrays and groups that `fields` names."""
        return [n for value in self.fields.values() for n in listed(value) if isinstance(n, str)]

    def skips_part(self, name: str) -> bool:
        matches = {x for x in self.skip if isinstance(x, str) and is_within(name, x)}
        self.skipped_parts |= matches
        return bool(matches)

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
