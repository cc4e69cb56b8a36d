"""Decodes the frames of a video at given times, with PyAV."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxreplay.datasets._recording import require
from jaxreplay.datasets._sources import File, Shape, refuse_lfs_pointer

# A playlist could name other files or URLs, so only plain containers are opened.
_OPTIONS = {"protocol_whitelist": "file", "format_whitelist": "mov,matroska,avi"}
_MAX_IDLE = 16


class Decoders:
    """Keeps a few videos open between reads. Any thread may call `frames`."""

    def __init__(self) -> None:
        self._idle: list[tuple[File, Any]] = []
        self._lock = threading.Lock()

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop()[1].close()

    @contextlib.contextmanager
    def _opened(self, file: File) -> Iterator[Any]:
        av = require("av")
        path = file.checked()
        with self._lock:
            at = next((i for i, (other, _) in enumerate(self._idle) if other is file), None)
            container = None if at is None else self._idle.pop(at)[1]
        try:
            with contextlib.ExitStack() as on_error:
                if container is None:
                    container = av.open(str(path), options=_OPTIONS)
                    # The reads run side by side.
                    container.streams.video[0].codec_context.thread_count = 1
                on_error.callback(container.close)
                yield container
                on_error.pop_all()
        except (av.FFmpegError, IndexError) as error:
            refuse_lfs_pointer(path)
            raise ValueError(f"{path} is damaged or incomplete: {error}") from error
        with self._lock:
            self._idle.append((file, container))
            if len(self._idle) > _MAX_IDLE:
                self._idle.pop(0)[1].close()

    def frames(self, file: File, times: np.ndarray, tolerance: float, shape: Shape) -> np.ndarray:
        """Returns uint8 `[len(times), H, W, 3]`: the frames within `tolerance` of those seconds."""
        out = np.empty((len(times), *shape), np.uint8)
        with self._opened(file) as container:
            stream = container.streams.video[0]
            frame: Any = None
            for i in np.argsort(times).tolist():
                time = float(times[i])
                if frame is None:
                    container.seek(int((time + tolerance) / stream.time_base), stream=stream)
                    decoded = container.decode(stream)
                if frame is None or frame.time < time - tolerance:
                    frame = next((x for x in decoded if x.time >= time - tolerance), None)
                if frame is None or frame.is_corrupt or not abs(frame.time - time) <= tolerance:
                    raise ValueError(
                        f"{file.path} is damaged or incomplete: it has no frame at {time:.3f} s."
                    )
                pixels = frame.to_ndarray(format="rgb24")
                if pixels.shape != shape:
                    raise ValueError(
                        f"{file.path} has frames of {pixels.shape}, but the dataset's metadata "
                        f"says {shape}. Correct the metadata."
                    )
                out[i] = pixels
        return out
