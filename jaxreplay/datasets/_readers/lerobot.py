"""Reads LeRobot datasets: checks the tables against the metadata, and gives steps their frames."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxreplay.datasets._readers import folders, lerobot_metadata, parquet
from jaxreplay.datasets._readers.lerobot_metadata import Metadata, Span
from jaxreplay.datasets._readers.video import FRAME
from jaxreplay.datasets._reading import Reading
from jaxreplay.datasets._recording import ALL, Arrays, Part, Recording, Text, Unreadable, text
from jaxreplay.datasets._sources import File, Lazy, RawArray, rows, whole

_TOLERANCE = 0.25  # Of the time between two steps.


def recognizes(folder: Path) -> bool:
    return (folder / "meta" / "info.json").is_file()


def read(folder: Path, reading: Reading) -> Recording:
    tasks = functools.partial(lerobot_metadata.tasks, folder)
    return Recording(_Episodes(folder, reading).parts(), "episodes", axes="T", tasks=tasks)


def _name(number: int) -> str:
    return f"episode_{number:06}"


class _Run(NamedTuple):
    """Consecutive rows of a table that have one `episode_index`."""

    path: Path
    length: int
    arrays: Arrays


class _Episodes:
    """A fault of one episode is raised only if that episode is chosen."""

    def __init__(self, folder: Path, reading: Reading) -> None:
        self._metadata = Metadata(folder)
        self._reading = reading
        self._video_file = functools.cache(File)

    def _relative(self, path: Path) -> str:
        return path.relative_to(self._metadata.folder).as_posix()

    def _table_path(self, number: int) -> Path | None:
        try:
            return self._metadata.path(number)
        except LookupError:
            return None

    def parts(self) -> Iterator[Part]:
        metadata, reading = self._metadata, self._reading
        runs, unread = self._read_tables()
        total = metadata.info.get("total_episodes")
        total = total if isinstance(total, int) and total > len(runs) else 0
        absent = {}
        for number in metadata.episodes or range(min(total, len(runs) + 1000)):
            if number not in runs and not reading.skips_part(_name(number)):
                path = self._table_path(number)
                if not (path and reading.skips_file(path)):
                    absent[number] = path
        for path in sorted(unread.keys() - absent.values()):
            raise unread[path]
        faults = {}
        if absent:
            missing = self._missing_error(absent)
            faults = {number: unread.get(path, missing) for number, path in absent.items()}
        like = next((x[0].arrays for x in runs.values()), None)
        for number in sorted({*runs, *absent}):
            if reading.skips_part(_name(number)):
                continue
            part = Part({}, _name(number), functools.partial(metadata.facts, number))
            length = metadata.episodes.get(number, {}).get("length")
            if number in runs:
                part.arrays = self._only_run(number, runs[number], length, part)
            elif like and length:  # A missing episode keeps its row in the table.
                part.arrays = {name: _stand_in(name, x, number, length) for name, x in like.items()}
                part.faults[ALL] = faults[number]
            else:
                raise faults[number]
            for camera in metadata.videos:
                self._add_video(part, camera, number)
            yield part

    def _read_tables(self) -> tuple[dict[int, list[_Run]], dict[Any, Exception]]:
        """Returns the runs of each episode, and the error of each file that cannot be read."""
        data = self._metadata.folder / "data"
        runs, unread = collections.defaultdict[int, list[_Run]](list), dict[Any, Exception]()
        for path in folders.walk(data, self._reading) if data.is_dir() else []:
            if path.suffix.lower() == ".parquet":
                try:
                    for number, run in self._runs(path):
                        runs[number].append(run)
                except ValueError as error:
                    unread[path] = folders.with_skip_advice(error, self._relative(path))
        return dict(runs), unread

    def _runs(self, path: Path) -> Iterator[tuple[int, _Run]]:
        arrays = parquet.arrays(File(path), self._reading.spool)
        if isinstance(column := arrays.get("episode_index"), Unreadable | None):
            raise ValueError(f"{path} has no rows, or no column 'episode_index' of numbers.")
        ids = whole(column).ravel()
        edges = [0, *(np.flatnonzero(np.diff(ids)) + 1).tolist(), len(ids)]
        strings = {n: functools.cache(x.read) for n, x in arrays.items() if isinstance(x, Text)}
        # Read now, since the threads that decode videos cannot share the table's stream.
        if self._metadata.videos and not isinstance(
            x := arrays.get("timestamp"), Unreadable | None
        ):
            arrays["timestamp"] = whole(x)
        for start, stop in itertools.pairwise(edges):
            own = {name: _rows(x, strings.get(name), start, stop) for name, x in arrays.items()}
            yield int(ids[start]), _Run(path, stop - start, own)

    def _missing_error(self, absent: dict[int, Path | None]) -> Exception:
        number, path = next(iter(absent.items()))
        others = f", and so are {len(absent) - 1:,} more" * (len(absent) > 1)
        return FileNotFoundError(
            f"The metadata lists episode {number}, which is missing from "
            f"{path or self._metadata.folder}{others}. Download them, choose others with "
            f"episodes=, or pass skip={[*map(_name, itertools.islice(absent, 100))]}."
        )

    def _only_run(self, number: int, runs: list[_Run], length: int | None, part: Part) -> Arrays:
        expected = self._table_path(number)
        run, *others = sorted(runs, key=lambda x: (x.length != length, x.path != expected))
        skip = f"pass skip={[part.name]}"
        for other in others:
            if other.path != run.path:
                skip = f"delete the file, or pass skip={[self._relative(other.path)]}"
            raise ValueError(
                f"{other.path} has {other.length:,} rows of episode {number}, apart from the "
                f"{run.length:,} in {run.path}. If they are left over, {skip}."
            )
        if self._metadata.episodes and number not in self._metadata.episodes:
            part.faults[ALL] = ValueError(
                f"{run.path} has episode {number}, which the metadata does not list. To read the "
                f"others, {skip}."
            )
        elif length not in (None, run.length):
            part.faults[ALL] = ValueError(
                f"{run.path} has {run.length:,} rows of episode {number}, but the metadata says "
                f"{length:,}. To read the others, {skip}."
            )
        return run.arrays

    def _add_video(self, part: Part, camera: str, number: int) -> None:
        pixels, timestamps = self._metadata.videos[camera], part.arrays.get("timestamp")
        if isinstance(timestamps, Unreadable | None) or not pixels:
            part.arrays[camera] = Unreadable("is a video that lacks its timestamps or its shape")
            return
        skip = f"pass skip={[camera]} or skip={[part.name]}"
        try:
            path, span = self._metadata.path(number, camera), self._metadata.span(number, camera)
            file = self._video_file(path)  # From now on, a change to it is an error.
        except LookupError as error:
            part.faults[camera] = ValueError(
                f"The metadata in {self._metadata.folder} does not locate the video of episode "
                f"{number}: {error}. Correct it, or {skip}."
            )
        except FileNotFoundError:
            part.faults[camera] = FileNotFoundError(f"{path} is missing. Download it, or {skip}.")
        reading = self._reading

        @functools.cache
        def frames() -> Lazy:
            matched = _matched(reading, file, span, whole(timestamps), number)
            return reading.spool.keep([matched], matched.shape, FRAME)

        def read(at: slice) -> np.ndarray:
            if camera in part.faults:
                raise part.faults[camera]
            return reading.decoders.frames(file, frames()[at], pixels)

        shape = timestamps.shape[0], *pixels.shape
        part.arrays[camera] = Lazy(shape, pixels.dtype, read, in_parallel=True)


def _matched(
    reading: Reading, file: File, span: Span, timestamps: np.ndarray, number: int
) -> np.ndarray:
    """Returns the `FRAME` of each of an episode's steps."""
    listing = reading.decoders.listing(file)
    # Where a video does not start at 0, the metadata may or may not include its start.
    start = max(listing.time(0) - span.earliest, 0) if listing.frames.shape[0] else 0
    frames = listing.between(start + span.start, start + span.stop)
    steps = timestamps.ravel().astype(float)
    found = (
        f"{file.path} has {len(frames):,} frames for the {len(steps):,} steps of episode {number}"
    )
    skip = f"If it is damaged or incomplete, pass skip={[_name(number)]}."
    if not len(frames):
        raise ValueError(f"{found}. {skip}")
    if reading.match == "row":
        if len(frames) != len(steps):
            raise ValueError(f"{found}, and match='row' needs as many. Pass match='time'. {skip}")
        return frames
    times, steps = frames["time"] - frames["time"][0], steps - steps[0]
    nearest = np.searchsorted((times[1:] + times[:-1]) / 2, steps)
    distance = np.abs(times[nearest] - steps)
    tolerance = _TOLERANCE * np.median(np.diff(steps)) if len(steps) > 1 else np.inf
    if np.isnan(distance).any() or not (reading.match or (distance < tolerance).all()):
        raise ValueError(
            f"{found}, but step {distance.argmax()} is {distance.max():.3f} s from the nearest. "
            "Pass match='time' to take the nearest all the same, or match='row' to give the n-th "
            f"step the n-th frame. {skip}"
        )
    return frames[nearest]


def _rows(
    array: RawArray | Unreadable, strings: Any, start: int, stop: int
) -> RawArray | Unreadable:
    if strings:
        return text((stop - start,), lambda: strings()[start:stop])
    if isinstance(array, Unreadable):
        encoded = array.encoded and rows(array.encoded, start, stop)
        return dataclasses.replace(array, encoded=encoded)
    return rows(array, start, stop)


def _stand_in(name: str, like: RawArray | Unreadable, number: int, length: int) -> Any:
    """A column of an episode that is missing. Its return in the table of episodes is NaN."""
    if isinstance(like, Text):
        return text((length,), lambda: [""] * length)
    if isinstance(like, Unreadable):
        return dataclasses.replace(
            like, encoded=like.encoded and _stand_in("", like.encoded, 0, length)
        )
    is_reward = "reward" in name and like.dtype.kind == "f"
    value = number if name == "episode_index" else np.nan if is_reward else 0
    return np.broadcast_to(np.array(value, like.dtype), (length, *like.shape[1:]))
