"""Parquet tables and LeRobot datasets."""

import json

import numpy as np
import pyarrow as pa
import pytest

from jaxreplay import datasets
from tests.datasets.layouts import png, write_parquet
from tests.datasets.toy import assert_same, held

IMAGES = np.random.default_rng(0).integers(256, size=(4, 5, 6, 3), dtype=np.uint8)
STATE = np.arange(8.0).reshape(4, 2)
TABLE = {"obs": STATE, "episode_index": np.array([0, 0, 0, 1])}


def test_a_lerobot_dataset_loads_its_images_and_names_its_videos(tmp_path):
    features = {"observation.top": {"dtype": "image"}, "observation.wrist": {"dtype": "video"}}
    (tmp_path / "meta").mkdir()
    (tmp_path / "meta/info.json").write_text(json.dumps({"features": features}))
    for i, rows in enumerate(([0, 1, 2], [3])):
        table = {
            "observation.top": [png(image) for image in IMAGES[rows]],
            "observation.state": STATE[rows],
            "action": pa.array([[[t, 1.0]] * 3 for t in rows]),
            "timestamp": np.arange(len(rows)) / 4,
            "episode_index": np.full(len(rows), i),
            "task": ["pick"] * len(rows),
        }
        write_parquet(tmp_path / f"data/chunk-000/episode_{i:06}.parquet", table)
    with pytest.warns(UserWarning, match="'task' holds text.*'observation.wrist' is a video"):
        steps = held(*datasets.load(tmp_path))
    assert_same(steps.obs, {"observation.top": IMAGES, "observation.state": STATE})
    assert (steps.action.shape, steps.reward) == ((4, 3, 2), None)
    assert steps.truncated.tolist() == [False, False, True, True]
    assert steps.extras["timestamp"].tolist() == [0, 0.25, 0.5, 0]
    with pytest.warns(UserWarning, match=r"skip=\['observation.wrist'\]"):
        datasets.load(tmp_path, fields={"extras": None})
    assert_same(held(*datasets.load(tmp_path, skip=["observation.wrist", "task"])), steps)


def test_structs_are_groups_and_tensors_keep_their_shape(tmp_path):
    tensor = pa.FixedShapeTensorArray.from_numpy_ndarray(IMAGES)
    obs = pa.StructArray.from_arrays([tensor, pa.array(list(STATE))], ["image", "state"])
    path = write_parquet(tmp_path / "a.parquet", TABLE | {"obs": obs})
    assert_same(held(*datasets.load(path)).obs, {"image": IMAGES, "state": STATE})


def test_an_episode_may_go_on_in_the_next_file(tmp_path):
    for i, rows in enumerate((slice(2), slice(2, 4))):
        write_parquet(tmp_path / f"{i}.parquet", {name: x[rows] for name, x in TABLE.items()})
    assert held(*datasets.load(tmp_path)).truncated.tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    ("column", "reason"),
    [
        ([[0.0], [1.0], [2.0, 3.0], []], "has rows of different shapes"),
        ([0.0, 1.0, None, 3.0], "has missing values"),
        ([{"bytes": b"no image"}] * 4, "holds no images"),
        (pa.array([{"bytes": None}] * 4, pa.struct({"bytes": pa.binary()})), "names files"),
    ],
)
def test_a_column_that_is_no_array_is_named(tmp_path, column, reason):
    path = write_parquet(tmp_path / "a.parquet", TABLE | {"action": column})
    with pytest.raises(ValueError, match=rf"'action' {reason}.*skip=\['action'\]"):
        datasets.load(path)
    assert_same(held(*datasets.load(path, skip=["action"])).obs, STATE)


def test_a_table_cut_short_is_named(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", TABLE)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match="a.parquet is damaged"):
        datasets.load(path)
