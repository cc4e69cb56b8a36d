"""LeRobot datasets of a moving pattern, and the readers of their frames."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxreplay import datasets

CAMERA = "observation.images.top"
CODECS = {
    "AV1": ("libsvtav1", {"preset": "12"}),
    "H.264": ("libx264", {}),
    "HEVC": ("libx265", {"x265-params": "log-level=none", "preset": "fast"}),
}


def write(
    folder: Path, codec: str, length: int, episodes: int = 1, size: tuple[int, int] = (480, 640)
) -> None:
    """Equal episodes with a video each, encoded as by LeRobot: a keyframe in two, at CRF 30."""
    import av
    import pyarrow as pa
    from pyarrow import parquet

    for name in ("meta", "data"):
        (folder / name).mkdir(parents=True)
    features = {CAMERA: {"dtype": "video", "shape": [*size, 3]}}
    info = {"fps": 30, "features": features, "video_path": "{episode_index}.mp4"}
    (folder / "meta/info.json").write_text(json.dumps(info))
    blocks = np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8)
    pattern = blocks.repeat(16, 0).repeat(16, 1)[: size[0], : size[1]]
    os.environ["SVT_LOG"] = "1"
    with av.open(str(folder / "0.mp4"), "w") as container:
        name, options = CODECS[codec]
        stream: Any = container.add_stream(name, 30, options | {"g": "2", "crf": "30"})
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = *size, "yuv420p"
        for t in range(length):
            frame = av.VideoFrame.from_ndarray(np.roll(pattern, t, 1), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    for i in range(episodes):
        table = {"timestamp": np.arange(length) / 30, "episode_index": np.full(length, i)}
        table["action"] = np.ones(length, np.float32)
        parquet.write_table(pa.table(table), folder / f"data/{i}.parquet")
        if i:
            shutil.copy(folder / "0.mp4", folder / f"{i}.mp4")


def _pyav(path: Path) -> Callable[[float], np.ndarray]:
    """It keeps its video open, and lets the decoder choose its threads."""
    import av

    container = av.open(str(path))
    stream: Any = container.streams.video[0]

    def decode(seconds: float) -> np.ndarray:
        for earlier in (0, 0.1):  # In HEVC, a seek may land on a keyframe that comes too late.
            container.seek(int((seconds - earlier + 0.001) / stream.time_base), stream=stream)
            frames: Any = container.decode(stream)
            frame = next(x for x in frames if x.time > seconds - 0.001)
            if frame.time < seconds + 0.001:
                break
        return frame.to_ndarray(format="rgb24")

    return decode


def _lerobot(path: Path) -> Callable[[float], np.ndarray]:
    """The function that its dataset calls for each item, with its default backend."""
    from lerobot.datasets.video_utils import decode_video_frames

    def decode(seconds: float) -> np.ndarray:
        frames = decode_video_frames(path, [seconds], 1e-4, return_uint8=True)
        return frames[0].permute(1, 2, 0).numpy()

    return decode


def readers(folder: Path, batch_size: int) -> dict[str, Callable[[], Any]]:
    """Each reads a batch of random frames of the first episode. Those that differ are left out."""
    replay = datasets.open(folder, episodes=[0])
    data = jax.device_get(replay.sample(batch_size).data)
    ours = next(x for _, x in sorted(data.obs.items()) if x.ndim == 4)
    times = np.asarray(replay.contents(fields=["extras"]).data.extras["timestamp"], float)
    rng = np.random.default_rng(0)

    def batch(decode: Callable[[float], np.ndarray]) -> Callable[[], Any]:
        return lambda: np.stack([*map(decode, rng.choice(times, batch_size).tolist())])

    calls: dict[str, Any] = {"`open`": lambda: jax.block_until_ready(replay.sample(batch_size))}
    for name, make in (("a PyAV loop", _pyav), ("LeRobot", _lerobot)):
        try:
            decode = make(min(folder.rglob("*.mp4")))
            theirs = np.stack([*map(decode, data.extras["timestamp"].tolist())])
            # Another build of FFmpeg may round colours otherwise.
            np.testing.assert_allclose(theirs.astype(int), ours, atol=3)
            calls[name] = batch(decode)
        except Exception as error:
            print(f"| {name} is left out | {str(error).strip().splitlines()[0]} |")
    return calls
