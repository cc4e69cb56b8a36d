"""Writes LeRobot datasets with videos, in the layouts of versions 2.1 and 3.0."""

import json

import av
import numpy as np

from tests.datasets.layouts import join, write_parquet

CAMERA = "observation.images.top"
FPS = 10
SHAPE = (48, 64, 3)
LENGTHS = (5, 7, 4)
TASKS = ["pick the cup", "déplacer le cube", "pick the cup"]


def write_video(path, numbers, times=None, keyframes=4):
    """Frame `i` has a brightness of `8 * numbers[i]`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=FPS, options={"g": str(keyframes)})
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt = *SHAPE[:2], "yuv420p"
        for i, number in enumerate(numbers):
            frame = av.VideoFrame.from_ndarray(np.full(SHAPE, 8 * number, np.uint8), "rgb24")
            frame.pts = i if times is None else times[i]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def decoded(path):
    with av.open(str(path)) as container:
        return np.stack([x.to_ndarray(format="rgb24") for x in container.decode(video=0)])


def write(folder, version):
    """Returns every frame, as PyAV decodes it. The state of a step is its row in the dataset."""
    rows = np.split(np.arange(sum(LENGTHS)), np.cumsum(LENGTHS)[:-1])
    tables = [
        {"observation.state": 1.0 * x[:, None], "action": np.ones((len(x), 2)), "index": x}
        | {"timestamp": np.float32((x - x[0]) / FPS), "episode_index": np.full(len(x), i)}
        for i, x in enumerate(rows)
    ]
    listed = [{"episode_index": i, "tasks": [TASKS[i]], "length": n} for i, n in enumerate(LENGTHS)]
    info = {"fps": FPS, "total_episodes": 3, "splits": {"train": "0:2", "test": "2:3"}}
    info["features"] = {CAMERA: {"dtype": "video", "shape": SHAPE}, "action": {"dtype": "float32"}}
    (folder / "meta").mkdir(parents=True)
    if version == 2:
        name = "episode_{episode_index:06d}"
        info["chunks_size"] = 2
        info["data_path"] = f"data/chunk-{{episode_chunk:03d}}/{name}.parquet"
        info["video_path"] = f"videos/chunk-{{episode_chunk:03d}}/{{video_key}}/{name}.mp4"
        for i, table in enumerate(tables):
            where = {"episode_chunk": i // 2, "episode_index": i, "video_key": CAMERA}
            write_parquet(folder / info["data_path"].format(**where), table)
            write_video(folder / info["video_path"].format(**where), rows[i])
        lines = [json.dumps(x, ensure_ascii=False) for x in listed]
        (folder / "meta/episodes.jsonl").write_text("\r\n".join([*lines, ""]), encoding="utf-8-sig")
    else:
        name = "chunk-{chunk_index:03d}/file-{file_index:03d}"
        info["data_path"] = f"data/{name}.parquet"
        info["video_path"] = f"videos/{{video_key}}/{name}.mp4"
        # The tables and the videos are split into files at different episodes.
        for i, (table, video) in enumerate(((slice(2), slice(1)), (slice(2, 3), slice(1, 3)))):
            where = {"chunk_index": 0, "file_index": i, "video_key": CAMERA}
            write_parquet(folder / info["data_path"].format(**where), join(tables[table]))
            write_video(folder / info["video_path"].format(**where), np.concatenate(rows[video]))
        columns = {key: [x[key] for x in listed] for key in listed[0]}
        columns |= {"data/chunk_index": [0] * 3, "data/file_index": [0, 0, 1]}
        columns |= {
            f"videos/{CAMERA}/chunk_index": [0] * 3,
            f"videos/{CAMERA}/file_index": [0, 1, 1],
        }
        columns[f"videos/{CAMERA}/from_timestamp"] = [0, 0, LENGTHS[1] / FPS]
        write_parquet(folder / "meta/episodes/chunk-000/file-000.parquet", columns)
    (folder / "meta/info.json").write_text(json.dumps(info))
    return np.concatenate([decoded(path) for path in videos(folder)])


def videos(folder):
    return sorted(folder.rglob("*.mp4"))
