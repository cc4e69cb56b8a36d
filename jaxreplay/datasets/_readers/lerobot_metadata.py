"""Reads the folder `meta` of a LeRobot dataset, of version 2 or 3."""

import collections
import functools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxreplay.datasets._readers import files, parquet
from jaxreplay.datasets._readers.video import Pixels
from jaxreplay.datasets._sources import File

# The columns of version 3 that locate an episode's files, and its statistics.
_LOCATIONS = ("data/", "videos/", "meta/", "stats/", "dataset_")
_PLACEHOLDER = re.compile(r"\{(\w+)(?::(0?\d?d))?\}")
_SPLIT = re.compile(r"\[?\s*(\d*)\s*:\s*(\d*)\s*\]?")
_DEPTH_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}
_MAX_TASKS = 2**24


class Span(NamedTuple):
    """An episode's seconds in a video, and the earliest of any episode in that file."""

    start: float = -math.inf
    stop: float = math.inf
    earliest: float = math.inf


class Metadata:
    """What `info.json` and the list of episodes say.

    Attributes:
        videos: What each camera's frames are decoded to, or `None` if their shape is not given.
        episodes: The entry of each episode that is listed, by its number.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.info = info = files.read_json(path := folder / "meta" / "info.json")
        try:
            features = info.get("features", {}).items()
            self.videos = {name: _pixels(x) for name, x in features if x["dtype"] == "video"}
            splits = {n: _SPLIT.fullmatch(str(x)) for n, x in (info.get("splits") or {}).items()}
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged or lacks an entry: {error}") from error
        self._splits = {
            n: range(int(x[1] or 0), int(x[2] or 2**62)) for n, x in splits.items() if x
        }
        self.episodes: dict[int, dict[str, Any]] = {}
        for path, entry in _entries(folder, "episodes", "episodes/*/[!.]*.parquet"):
            number = _integer(path, entry, "episode_index")
            if entry.get("length") is not None:
                _integer(path, entry, "length")
            if self.episodes.setdefault(number, entry) != entry:
                raise ValueError(f"{path} lists episode {number} twice. Delete the wrong entry.")

    def facts(self, number: int) -> dict[str, Any]:
        entry = self.episodes.get(number, {"episode_index": number})
        facts = {n: x for n, x in entry.items() if n != "length" and not n.startswith(_LOCATIONS)}
        if isinstance(tasks := facts.pop("tasks", None), list):
            facts["task"] = "; ".join(map(str, tasks))
        return facts | {f"split/{name}": number in x for name, x in self._splits.items()}

    def _cell(self, number: int, name: str) -> Any:
        value = self.episodes.get(number, {}).get(name)
        if not (isinstance(value, int | float) and math.isfinite(value)):
            raise LookupError(f"its {name!r} is {'missing' if value is None else repr(value)}")
        return value

    def path(self, number: int, camera: str | None = None) -> Path:
        """An episode's table or video. Raises `LookupError` if a cell that it needs is empty."""
        key, prefix = ("video_path", f"videos/{camera}") if camera else ("data_path", "data")
        known = {"episode_index": number, "video_key": camera}
        known["episode_chunk"] = number // (self.info.get("chunks_size") or 1000)

        def fill(match: re.Match[str]) -> str:
            if match[1] in ("chunk_index", "file_index"):
                return format(int(self._cell(number, f"{prefix}/{match[1]}")), match[2] or "")
            return format(known[match[1]], match[2] or "") if match[1] in known else match[0]

        path = Path(_PLACEHOLDER.sub(fill, str(self.info.get(key) or prefix)))
        if path.is_absolute() or ".." in path.parts:
            raise ValueError(f"In {self.folder}, meta/info.json names {path}, outside the dataset.")
        return self.folder / path

    def span(self, number: int, camera: str) -> Span:
        """Raises as `path` does. In version 2, an episode has its whole file."""
        column = f"videos/{camera}/from_timestamp"
        is_shared = "{file_index" in str(self.info.get("video_path"))
        if not (is_shared or column in self.episodes.get(number, ())):
            return Span()
        start = self._cell(number, column)
        starts = self._starts[self.path(number, camera)]
        stop = starts[np.searchsorted(starts, start, "right")]
        if (column := f"videos/{camera}/to_timestamp") in self.episodes[number]:
            stop = min(stop, self._cell(number, column))
        return Span(start, stop, starts[0])

    @functools.cached_property
    def _starts(self) -> dict[Path, np.ndarray]:
        """Where the episodes of each video start, and then infinity."""
        starts = collections.defaultdict[Path, list[float]](list)
        for number in self.episodes:
            for camera in self.videos:
                try:
                    start = self._cell(number, f"videos/{camera}/from_timestamp")
                    starts[self.path(number, camera)].append(start)
                except LookupError:  # The error is raised later, if this episode is chosen.
                    continue
        return {path: np.sort([*x, math.inf]) for path, x in starts.items()}


def tasks(folder: Path) -> list[str] | None:
    """The texts by their `task_index`, if the dataset has them."""
    texts = {}
    for path, entry in _entries(folder, "tasks", "tasks.parquet"):
        text = entry.get("task", entry.get("__index_level_0__"))
        if (number := _integer(path, entry, "task_index")) > _MAX_TASKS or text is None:
            raise ValueError(f"{path} is damaged: {entry} needs a 'task' and a small 'task_index'.")
        texts[number] = str(text)
    return [texts.get(number, "") for number in range(max(texts) + 1)] if texts else None


def _entries(folder: Path, name: str, tables: str) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yields the rows of version 3's tables, or else the lines of version 2's text file."""
    for path in (paths := sorted(folder.glob(f"meta/{tables}"))):
        with parquet.opened(File(path)) as table:
            names = [n for n in table.schema_arrow.names if not n.startswith("stats/")]
            yield from ((path, entry) for entry in table.read(names).to_pylist())
    if not paths and (path := folder / "meta" / f"{name}.jsonl").is_file():
        yield from ((path, entry) for entry in files.read_json_lines(path))


def _integer(path: Path, entry: dict[str, Any], name: str) -> int:
    if type(value := entry.get(name)) is not int or value < 0:
        raise ValueError(
            f"In {path}, {name!r} is {value!r}. Make it a whole number, without quotes."
        )
    return value


def _pixels(feature: dict[str, Any]) -> Pixels | None:
    about = (feature.get("video_info") or {}) | (feature.get("info") or {})
    if {"video.height", "video.width"} <= about.keys():
        height, width = about["video.height"], about["video.width"]
    elif shape := feature.get("shape"):
        is_channel_first = len(shape) > 2 and shape[0] in (1, 3) and shape[2] not in (1, 3)
        height, width = shape[1:] if is_channel_first else shape[:2]
    else:
        return None
    if not (about.get("is_depth_map") or about.get("video.is_depth_map")):
        return Pixels((int(height), int(width), 3))
    given = {name: about.get(f"video.{name}") for name in _DEPTH_DEFAULTS}
    settings = _DEPTH_DEFAULTS | {name: x for name, x in given.items() if x is not None}
    return Pixels((int(height), int(width), 1), _millimetres(**settings))


def _millimetres(depth_min: float, depth_max: float, shift: float, use_log: Any) -> np.ndarray:
    """The depth of each 12-bit code. They are evenly spaced in metres, or `log(metres + shift)`.

    LeRobot computes in float32, and so rounds a few codes otherwise than float64 would.
    """
    low, high = (math.log(x + shift) if use_log else x for x in (depth_min, depth_max))
    metres = np.arange(4096, dtype=np.float32) * np.float32((high - low) / 4095) + np.float32(low)
    if use_log:
        metres = np.exp(metres, dtype=np.float64).astype(np.float32) - np.float32(shift)
    return np.rint(metres.clip(depth_min, depth_max) * 1000).clip(0, 65535)
