"""Writes LeRobot datasets with videos, in the layouts of versions 2.1 and 3.0."""

import json
import os

import av
import numpy as np
import pyarrow as pa
from pyarrow import parquet

from tests.datasets.layouts import join, write_parquet

CAMERA = "observation.images.top"
EPISODES = "meta/episodes/chunk-000/file-000.parquet"
FPS = 10
SHAPE = (48, 64, 3)
LENGTHS = (5, 7, 4)
TASKS = ["pick the cup", "déplacer le cube", "pick the cup"]


BITS = 8
X265 = {"x265-params": "log-level=none"}
os.environ.setdefault("SVT_LOG", "1")


def image(number):
    """A frame that shows its number in binary, as stripes that survive any codec."""
    bits = (number >> np.arange(BITS)) & 1
    return np.broadcast_to(np.uint8(255 * bits).repeat(SHAPE[1] // BITS)[:, None], SHAPE).copy()


def numbers_of(images):
    stripes = np.asarray(images).reshape(len(images), SHAPE[0], BITS, -1).mean((1, 3))
    return (stripes > 127) @ (1 << np.arange(BITS))


def write_video(path, numbers, times=None, codec="libx264", options=None, rate=FPS, muxing=None):
    """`times` count frames. Numbers that are arrays are the 12-bit codes of a depth map."""
    path.parent.mkdir(parents=True, exist_ok=True)
    is_depth = np.ndim(numbers) > 1
    with av.open(str(path), "w", options=muxing) as container:
        stream = container.add_stream(codec, rate=rate, options=options or {"g": "4"})
        context = stream.codec_context
        context.height, context.width = SHAPE[:2]
        context.pix_fmt = "gray12le" if is_depth else "yuv420p"
        for i, number in enumerate(numbers):
            if is_depth:
                frame = av.VideoFrame(SHAPE[1], SHAPE[0], "gray12le")
                frame.planes[0].update(np.ascontiguousarray(number, "<u2"))
            else:
                frame = av.VideoFrame.from_ndarray(image(number), "rgb24")
            frame.pts = i if times is None else times[i]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def decoded(path):
    with av.open(str(path)) as container:
        return np.stack([x.to_ndarray(format="rgb24") for x in container.decode(video=0)])


def write(folder, version, tasks=TASKS, first=0, **encoding):
    """Returns every frame, as PyAV decodes it. State and frame are `first` plus the row."""
    rows = np.split(first + np.arange(sum(LENGTHS)), np.cumsum(LENGTHS)[:-1])
    texts = list(dict.fromkeys(tasks))
    tables = [
        {"observation.state": 1.0 * x[:, None], "action": np.ones((len(x), 2)), "index": x}
        | {"timestamp": np.float32((x - x[0]) / FPS), "episode_index": np.full(len(x), i)}
        | {"task_index": np.full(len(x), texts.index(tasks[i]))}
        for i, x in enumerate(rows)
    ]
    listed = [{"episode_index": i, "tasks": [tasks[i]], "length": n} for i, n in enumerate(LENGTHS)]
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
            write_video(folder / info["video_path"].format(**where), rows[i], **encoding)
        lines = [json.dumps(x, ensure_ascii=False) for x in listed]
        (folder / "meta/episodes.jsonl").write_text("\r\n".join([*lines, ""]), encoding="utf-8-sig")
        lines = [json.dumps({"task_index": i, "task": x}) for i, x in enumerate(texts)]
        (folder / "meta/tasks.jsonl").write_text("\n".join(lines))
    else:
        name = "chunk-{chunk_index:03d}/file-{file_index:03d}"
        info["data_path"] = f"data/{name}.parquet"
        info["video_path"] = f"videos/{{video_key}}/{name}.mp4"
        # The tables and the videos are split into files at different episodes.
        for i, (table, video) in enumerate(((slice(2), slice(1)), (slice(2, 3), slice(1, 3)))):
            where = {"chunk_index": 0, "file_index": i, "video_key": CAMERA}
            write_parquet(folder / info["data_path"].format(**where), join(tables[table]))
            path = folder / info["video_path"].format(**where)
            write_video(path, np.concatenate(rows[video]), **encoding)
        columns = {key: [x[key] for x in listed] for key in listed[0]}
        columns |= {"data/chunk_index": [0] * 3, "data/file_index": [0, 0, 1]}
        columns |= {
            f"videos/{CAMERA}/chunk_index": [0] * 3,
            f"videos/{CAMERA}/file_index": [0, 1, 1],
        }
        columns[f"videos/{CAMERA}/from_timestamp"] = [0, 0, LENGTHS[1] / FPS]
        columns[f"videos/{CAMERA}/to_timestamp"] = np.array([5, 7, 11]) / FPS
        write_parquet(folder / EPISODES, columns)
        columns = {"task_index": range(len(texts)), "__index_level_0__": texts}
        parquet.write_table(pa.table(columns), folder / "meta/tasks.parquet")
    (folder / "meta/info.json").write_text(json.dumps(info))
    return np.concatenate([decoded(path) for path in videos(folder)])


def videos(folder):
    return sorted(folder.rglob("*.mp4"))


def edit_info(folder, **entries):
    path = folder / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def edit_table(path, edit):
    parquet.write_table(pa.table(edit(parquet.read_table(path).to_pydict())), path)


def write_one_video(folder, timestamps, suffix="mp4", starts=None, **info):
    """Episodes with these timestamps, whose video the caller writes at the path that it returns."""
    (folder / "meta").mkdir(parents=True)
    features = {CAMERA: {"dtype": "video", "shape": SHAPE, "info": info}}
    about = {"features": features, "video_path": f"video.{suffix}"}
    (folder / "meta/info.json").write_text(json.dumps(about))
    ids = np.repeat(np.arange(len(timestamps)), [*map(len, timestamps)])
    table = {"timestamp": np.float32(np.concatenate(timestamps)), "episode_index": ids}
    write_parquet(folder / "data/0.parquet", table)
    if starts is not None:
        columns = {"episode_index": np.arange(len(timestamps))}
        columns[f"videos/{CAMERA}/from_timestamp"] = starts[:-1]
        columns[f"videos/{CAMERA}/to_timestamp"] = starts[1:]
        write_parquet(folder / EPISODES, columns)
    return folder / about["video_path"]
