"""Reads LeRobot datasets of versions 2 and 3: Parquet tables, videos and metadata."""

import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay.datasets._readers import files, folders, parquet
from jaxreplay.datasets._reading import Reading
from jaxreplay.datasets._recording import Part, Recording, Text, Unreadable, text
from jaxreplay.datasets._sources import File, Lazy, Source, rows, whole

# The columns of version 3's metadata that locate an episode's files, and its statistics.
_LOCATIONS = ("data/", "videos/", "meta/", "stats/", "dataset_")
_PLACEHOLDER = re.compile(r"\{(\w+)(?::(0?\d?d))?\}")
_TOLERANCE = 0.25  # Of the time between two frames.


def recognizes(folder: Path) -> bool:
    return (folder / "meta" / "info.json").is_file()


def read(folder: Path, reading: Reading) -> Recording:
    return Recording(_Dataset(folder, reading).episodes(), "episodes", axes="T")


class _Dataset:
    def __init__(self, folder: Path, reading: Reading) -> None:
        self._folder = folder
        self._reading = reading
        self._decoders = reading.decoders
        self._video_file = functools.cache(File)
        self._info = info = files.read_json(path := folder / "meta" / "info.json")
        try:
            features = info.get("features", {}).items()
            self._videos = {n: _frame_shape(x) for n, x in features if x["dtype"] == "video"}
            self._tolerance = _TOLERANCE / info["fps"] if any(self._videos.values()) else 0.0
            ranges = {name: x.split(":") for name, x in (info.get("splits") or {}).items()}
            self._splits = {name: range(int(a), int(b)) for name, (a, b) in ranges.items()}
            self._listed = {x["episode_index"]: x for x in self._metadata()}
        except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise ValueError(
                f"{path}, or the list of episodes beside it, is damaged or lacks an entry: {error}"
            ) from error

    def _metadata(self) -> Iterator[dict[str, Any]]:
        if (path := self._folder / "meta" / "episodes.jsonl").is_file():
            lines = path.read_bytes().splitlines()
            yield from (files.read_json(path, line) for line in lines if line.strip())
        for path in sorted(self._folder.glob("meta/episodes/*/[!.]*.parquet")):
            with parquet.opened(File(path)) as table:
                names = [n for n in table.schema_arrow.names if not n.startswith("stats/")]
                yield from table.read(names).to_pylist()

    def episodes(self) -> Iterator[Part]:
        data = self._folder / "data"
        paths = folders.walk(data, self._reading) if data.is_dir() else []
        found = set()
        for path in (path for path in paths if path.suffix.lower() == ".parquet"):
            files.refuse_lfs_pointer(path)
            arrays = parquet.arrays(File(path))
            if isinstance(column := arrays.get("episode_index"), Unreadable | None):
                raise ValueError(f"{path} has no rows, or no column 'episode_index' of numbers.")
            ids = whole(column).ravel()
            edges = [0, *(np.flatnonzero(np.diff(ids)) + 1).tolist(), len(ids)]
            strings = {n: functools.cache(x.read) for n, x in arrays.items() if isinstance(x, Text)}
            # Read now, since the threads that decode videos cannot share the table's stream.
            if self._videos and not isinstance(x := arrays.get("timestamp"), Unreadable | None):
                arrays["timestamp"] = whole(x)
            for start, stop in itertools.pairwise(edges):
                found.add(number := int(ids[start]))
                own = {n: _rows(x, strings.get(n), start, stop) for n, x in arrays.items()}
                part = Part(own, f"episode_{number:06}", functools.partial(self._facts, number))
                for name in self._videos:
                    self._add_video(part, name, number)
                yield part
        total = self._info.get("total_episodes", 0)
        listed = self._listed or range(
            total if isinstance(total, int) and total > len(found) else 0
        )
        for number in listed:
            if number not in found and not self._reading.skips_part(name := f"episode_{number:06}"):
                raise FileNotFoundError(
                    f"The metadata lists episode {number}, which is missing from "
                    f"{self._path('data_path', 'data', number)}. Download it, or pass "
                    f"skip={[name]}."
                )

    def _facts(self, number: int) -> dict[str, Any]:
        entry = self._listed.get(number, {"episode_index": number})
        facts = {n: x for n, x in entry.items() if n != "length" and not n.startswith(_LOCATIONS)}
        if isinstance(tasks := facts.pop("tasks", None), list):
            facts["task"] = "; ".join(map(str, tasks))
        return facts | {f"split/{name}": number in x for name, x in self._splits.items()}

    def _path(self, template: str, prefix: str, number: int, video_key: str = "") -> Path:
        """Fills in a template of `info.json`. `prefix` starts version 3's columns for it."""
        entry = self._listed.get(number, {})
        values = {name: entry.get(f"{prefix}/{name}", 0) for name in ("chunk_index", "file_index")}
        values |= {"episode_index": number, "video_key": video_key}
        values["episode_chunk"] = number // (self._info.get("chunks_size") or 1000)
        path = Path(
            _PLACEHOLDER.sub(
                lambda x: format(values[x[1]], x[2] or "") if x[1] in values else x[0],
                str(self._info.get(template) or prefix),
            )
        )
        if path.is_absolute() or ".." in path.parts:
            raise ValueError(
                f"In {self._folder}, meta/info.json names {path}, outside the dataset."
            )
        return self._folder / path

    def _add_video(self, part: Part, name: str, number: int) -> None:
        shape = self._videos[name]
        if isinstance(timestamps := part.arrays.get("timestamp"), Unreadable | None) or not shape:
            part.arrays[name] = Unreadable("is a video that lacks its timestamps or its shape")
            return
        path = self._path("video_path", f"videos/{name}", number, name)
        if path.is_file():
            self._video_file(path)  # From now on, a change to it is an error.
        else:
            part.missing[name] = path
        start = self._listed.get(number, {}).get(f"videos/{name}/from_timestamp", 0.0)
        times = whole(timestamps).ravel().astype(float) + start

        def read(at: slice) -> np.ndarray:
            return self._decoders.frames(self._video_file(path), times[at], self._tolerance, shape)

        part.arrays[name] = Lazy((len(times), *shape), np.dtype(np.uint8), read, in_parallel=True)


def _frame_shape(feature: dict[str, Any]) -> tuple[int, int, int] | None:
    about = feature.get("info") or feature.get("video_info") or {}
    if {"video.height", "video.width"} <= about.keys():
        return int(about["video.height"]), int(about["video.width"]), 3
    if not (shape := feature.get("shape")):
        return None
    height, width = shape[1:] if shape[0] in (1, 3) and shape[2] not in (1, 3) else shape[:2]
    return int(height), int(width), 3


def _rows(array: Source | Unreadable, strings: Any, start: int, stop: int) -> Source | Unreadable:
    if strings:
        return text((stop - start,), lambda: strings()[start:stop])
    return array if isinstance(array, Unreadable) else rows(array, start, stop)
