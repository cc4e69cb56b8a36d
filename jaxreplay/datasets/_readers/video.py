"""Lists a video's frames from its packets, and decodes chosen ones, with PyAV.

A frame is known by the position of its packet in the file. Seeking by time only gets near it.
"""

import bisect
import contextlib
import itertools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxreplay.datasets._recording import require
from jaxreplay.datasets._sources import File, Lazy, Shape, Spool, refuse_lfs_pointer

# A playlist could name other files or URLs, so only plain containers are opened.
_OPTIONS = {"protocol_whitelist": "file", "format_whitelist": "mov,matroska,avi"}
_MAX_IDLE = 16

FRAME = np.dtype([("time", "f8"), ("position", "i8"), ("keyframe", "i8"), ("seek", "i8")])
"""A frame's seconds, the positions of its packet and of its keyframe, and where to seek."""


class Pixels(NamedTuple):
    """What frames are decoded to. With `depths`, those replace a depth map's 12-bit codes."""

    shape: Shape
    depths: np.ndarray | None = None

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint8 if self.depths is None else np.float32)


class Listing(NamedTuple):
    """A video's `FRAME`s in time order, and the usual seconds between two."""

    frames: Lazy
    period: float

    def time(self, index: int) -> float:
        return float(self.frames[index : index + 1]["time"][0])

    def between(self, start: float, stop: float) -> np.ndarray:
        """The frames from `start` up to `stop` seconds, which may be off by half a frame."""
        indices = range(self.frames.shape[0])
        a, b = (
            bisect.bisect_left(indices, x - self.period / 2, key=self.time) for x in (start, stop)
        )
        return self.frames[a : max(a, b)]


class _Video:
    """An open file. One thread at a time may use it."""

    def __init__(self, file: File) -> None:
        self.file = file
        self._reformatter = require("av.video.reformatter").VideoReformatter()
        self._open()

    def _open(self) -> None:
        self.container = require("av").open(str(self.file.path), options=_OPTIONS)
        if not self.container.streams.video:
            self.container.close()
            raise EOFError("it has no video stream")
        self._stream = self.container.streams.video[0]
        self._stream.codec_context.thread_count = 1  # The reads run side by side.

    def _packets(self) -> Iterator[Any]:
        return (packet for packet in self.container.demux(self._stream) if packet.size)

    def _decoded(self, packets: Iterator[Any]) -> Iterator[Any]:
        """Yields frames in time order, with their packets' positions as `pts`."""
        codec = self._stream.codec_context
        codec.flush_buffers()
        for packet in packets:
            packet.pts = packet.pos
            yield from codec.decode(packet)
        yield from codec.decode(None)

    def list_frames(self) -> np.ndarray:
        def about(x: Any) -> tuple[Any, ...]:
            stamps = [stamp for stamp in (x.pts, x.dts) if stamp is not None] or [0]
            return x.pos or 0, stamps[0], stamps[-1], x.is_keyframe, not x.is_discard

        packets = np.fromiter(map(about, self._packets()), np.dtype((np.int64, 5)))
        position, time, seek, is_key, is_shown = packets.T
        if not is_key.any() or (np.diff(position) <= 0).any():
            raise EOFError("it has no keyframe, or its packets are out of order")
        if self.container.format.name == "avi" and self._stream.codec_context.has_b_frames:
            # AVI has no presentation times, so only decoding shows the order of B-frames.
            shown = [x.pts for x in self._decoded(self._packets_from(position[0], seek[0]))]
            time, is_shown = np.zeros((2, len(position)), np.int64)
            order = np.searchsorted(position, shown)
            time[order], is_shown[order] = seek[: len(order)], 1
        keys = np.flatnonzero(is_key)
        frames = np.flatnonzero(is_shown)
        frames = frames[np.argsort(time[frames], kind="stable")]
        # A frame that is shown before its keyframe also needs the frames before that one.
        key = keys[np.maximum(np.searchsorted(time[keys], time[frames], "right") - 1, 0)]
        seconds = time[frames] * float(self._stream.time_base)
        return np.rec.fromarrays([seconds, position[frames], position[key], seek[key]], FRAME)

    def _packets_from(self, keyframe: int, seek: int) -> Iterator[Any]:
        first = None
        with contextlib.suppress(require("av").FFmpegError):
            self.container.seek(int(seek), stream=self._stream)
            first = next(packets := self._packets(), None)
        if first is None or first.pos > keyframe:  # Some indexes do not reach the first frames.
            self.container.close()
            self._open()
            first = next(packets := self._packets())
        return itertools.dropwhile(lambda x: x.pos < keyframe, itertools.chain([first], packets))

    def decode(self, frames: np.ndarray, pixels: Pixels) -> np.ndarray:
        """Decodes from the first keyframe that `frames` need, up to the last of their packets."""
        out = np.empty((len(frames), *pixels.shape), pixels.dtype)
        rows: dict[int, list[int]] = {}
        for row, position in enumerate(frames["position"].tolist()):
            rows.setdefault(position, []).append(row)
        first, last = frames[frames["keyframe"].argmin()], max(rows)
        packets = self._packets_from(first["keyframe"], first["seek"])
        for frame in self._decoded(itertools.takewhile(lambda x: x.pos <= last, packets)):
            if frame.pts in rows and not frame.is_corrupt:
                image = self._image(frame, pixels)
                for row in rows.pop(frame.pts):
                    out[row] = image
        for row, *_ in rows.values():
            raise EOFError(f"the frame at {frames['time'][row]:.3f} s cannot be decoded")
        return out

    def _image(self, frame: Any, pixels: Pixels) -> np.ndarray:
        if (shape := (frame.height, frame.width, pixels.shape[2])) != pixels.shape:
            raise ValueError(
                f"{self.file.path} has frames of {shape}, but the dataset's metadata says "
                f"{pixels.shape}. Correct the metadata."
            )
        if pixels.depths is None:
            return self._reformatter.reformat(frame, format="rgb24").to_ndarray()
        plane = self._reformatter.reformat(frame, format="gray12le").planes[0]
        codes = np.frombuffer(plane, "<u2").reshape(frame.height, -1)[:, : frame.width]
        return pixels.depths.take(codes, mode="clip")[..., None]


class Decoders:
    """Keeps a few videos open between reads. Any thread may use it."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._listings: dict[File, Listing] = {}
        self._idle: list[_Video] = []
        self._lock = threading.Lock()
        self._listing_lock = threading.Lock()

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().container.close()

    @contextlib.contextmanager
    def _opened(self, file: File, reuse: bool = True) -> Iterator[_Video]:
        av = require("av")
        path = file.checked()
        with self._lock:
            if video := next((x for x in self._idle if x.file is file and reuse), None):
                self._idle.remove(video)
        try:
            video = video or _Video(file)
            try:
                yield video
            except BaseException:
                video.container.close()
                raise
        except (av.FFmpegError, EOFError) as error:
            refuse_lfs_pointer(path)
            raise ValueError(f"{path} is damaged or incomplete: {error}") from error
        with self._lock:
            self._idle.append(video)
            if len(self._idle) > _MAX_IDLE:
                self._idle.pop(0).container.close()

    def listing(self, file: File) -> Listing:
        """The list of frames is made once and kept in the spool, so that memory stays bounded."""
        with self._listing_lock:
            if file not in self._listings:
                with self._opened(file, reuse=False) as video:
                    frames = video.list_frames()
                period = np.median(np.diff(frames["time"])) if len(frames) > 1 else 0
                kept = self._spool.keep([frames], frames.shape, FRAME)
                self._listings[file] = Listing(kept, float(period))
        return self._listings[file]

    def frames(self, file: File, frames: np.ndarray, pixels: Pixels) -> np.ndarray:
        """Returns `[len(frames), H, W, C]` images of `FRAME`s that lie near each other."""
        with self._opened(file) as video:
            return video.decode(frames, pixels)
