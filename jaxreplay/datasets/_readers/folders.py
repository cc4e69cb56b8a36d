"""Reads a folder of files. Each ends an episode, unless ids or DreamerV3's names continue it."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from jaxreplay.datasets._readers import files
from jaxreplay.datasets._readers.layouts import EPISODE_WORD
from jaxreplay.datasets._reading import Reading
from jaxreplay.datasets._recording import Part, Recording, Unreadable, in_numerical_order
from jaxreplay.datasets._sources import rows

_EPISODE_FILE = re.compile(rf"{EPISODE_WORD}([-_ ]?\d.*)?", re.I)
_DREAMER_CHUNK = re.compile(r"\d{8}T\w+-(?P<id>\w+)-(?P<successor>\w+)-(?P<length>\d+)")
_OTHER_DATA = {".csv", ".gz", ".npy", ".pickle", ".pkl", ".pt", ".zip"}


def walk(folder: Path, reading: Reading) -> list[Path]:
    """Returns the files below `folder` that are not hidden or skipped. It follows links."""
    seen: set[Path] = set()

    def below(directory: Path, prefix: str, parents: frozenset[Path]) -> Iterator[Path]:
        if (real := directory.resolve()) in parents:
            raise ValueError(f"{directory} links to a folder that contains it. Delete the link.")
        if real in seen:  # Such as `latest`, which links to a run beside it.
            return
        seen.add(real)
        for path in sorted(directory.iterdir(), key=Path.is_symlink):
            if path.name.startswith(".") or reading.skips_part(prefix + path.name):
                continue
            if path.is_dir():
                yield from below(path, f"{prefix}{path.name}/", parents | {real})
            elif path.is_file():
                yield from [] if reading.skips_file(path) else [path]
            elif path.is_symlink() and path.suffix.lower() in ("", *files.SUFFIXES):
                raise ValueError(
                    f"{path} is a broken link, or part of a cycle. Repair or delete it."
                )

    return sorted(below(folder, "", frozenset()), key=lambda path: in_numerical_order(str(path)))


def read(folder: Path, found: list[Path], reading: Reading) -> Recording:
    paths = [path for path in found if path.suffix.lower() in files.SUFFIXES]
    if not paths:
        csv = any(path.suffix.lower() == ".csv" for path in found)
        raise ValueError(
            f"{folder} is not {files.KNOWN}. Read the episodes yourself and pass a list of them, "
            f"each a {'pandas.read_csv(file)' if csv else 'dict of arrays'}."
        )
    _check_none_missed(folder, paths, found)
    if all(_DREAMER_CHUNK.fullmatch(path.stem) for path in paths):
        return Recording(_dreamer_chunks(folder, paths, reading), rows="dreamer")
    members = map(functools.partial(_member, folder, reading), paths)
    first = next(members)
    parts = (part for member in itertools.chain([first], members) for part in member.parts)
    if first.parts_are == "rows":
        are_episodes = all(_EPISODE_FILE.fullmatch(path.stem) for path in paths)
        first = dataclasses.replace(first, parts_are="episodes" if are_episodes else "files")
    return dataclasses.replace(first, parts=parts)


def with_skip_advice(error: ValueError, name: str) -> ValueError:
    advised = ValueError(f"{error}\nTo read the other files, pass skip={[name]}.")
    advised.__cause__ = error.__cause__
    return advised


def _member(folder: Path, reading: Reading, path: Path) -> Recording:
    name = path.relative_to(folder).as_posix()
    try:
        recording = files.read(path, reading)
    except ValueError as error:
        raise with_skip_advice(error, name) from error.__cause__
    if recording.axes:
        raise ValueError(f"{path} is a whole Tianshou buffer. Give its path, not its folder's.")
    parts = [dataclasses.replace(x, name=f"{name}/{x.name}".rstrip("/")) for x in recording.parts]
    return dataclasses.replace(recording, parts=parts)


def _check_none_missed(folder: Path, paths: list[Path], found: list[Path]) -> None:
    """Refuses other files that have a dataset's signature, or that take an episode's place."""

    def pattern(path: Path) -> str:
        return re.sub(r"\d+", "0", path.name.partition(".")[0].lower())

    stems = {path.with_name(path.name.partition(".")[0]) for path in paths}
    patterns = set(map(pattern, paths))
    missed = [
        path.relative_to(folder).as_posix()
        for path in found
        if path.suffix.lower() not in files.SUFFIXES
        and not path.name.startswith("_")  # Spark's and Dask's metadata.
        and path.with_name(path.name.partition(".")[0]) not in stems
        and (
            files.signature(path) in ("hdf5", "parquet")
            or (pattern(path) in patterns and path.suffix.lower() in ("", *_OTHER_DATA))
        )
    ]
    if missed:
        raise ValueError(
            f"In {folder}, {missed[:8]} may hold episodes, but only files that end in "
            f"{', '.join(files.SUFFIXES)} are read. Rename or convert them, or pass "
            f"skip={missed[:8]}."
        )


def _dreamer_chunks(folder: Path, paths: list[Path], reading: Reading) -> Iterator[Part]:
    """Yields each env's chunks in order. A chunk's name has its id, its successor and its rows."""
    named = [(match, path) for path in paths if (match := _DREAMER_CHUNK.fullmatch(path.stem))]
    # A checkpoint saves a chunk that is still open, and a later one saves it again with more rows.
    longest = {x["id"]: (x, path) for x, path in sorted(named, key=lambda x: int(x[0]["length"]))}
    successors = {match["successor"] for match, _ in longest.values()}
    for start, _ in sorted(named, key=lambda x: x[0]["id"] in successors):
        id = start["id"]
        while id in longest:
            match, path = longest.pop(id)
            (part,) = _member(folder, reading, path).parts
            for name, x in part.arrays.items():  # Some versions also save the unused rows.
                if not isinstance(x, Unreadable) and x.shape[:1] > (int(match["length"]),):
                    part.arrays[name] = rows(x, 0, int(match["length"]))
            yield dataclasses.replace(part, follows=id != start["id"])
            id = match["successor"]
