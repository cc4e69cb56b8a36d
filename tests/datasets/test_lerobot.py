"""LeRobot datasets: their metadata, and the frame that each step gets."""

import json
import sys

import numpy as np
import pytest

from jaxreplay import Windows, datasets
from tests.datasets import lerobot
from tests.datasets.layouts import png, write_parquet
from tests.datasets.lerobot import CAMERA
from tests.datasets.toy import assert_same, held


@pytest.fixture(params=[2, 3])
def frames(request, tmp_path):
    return lerobot.write(tmp_path, request.param)


def edit_info(folder, **entries):
    path = folder / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def test_each_step_gets_the_frame_of_its_timestamp(tmp_path, frames):
    steps = held(*datasets.load(tmp_path))
    assert_same(steps.obs, {CAMERA: frames, "observation.state": np.arange(16)[:, None]})
    assert np.round(steps.obs[CAMERA].mean((1, 2, 3)) / 8).tolist() == list(range(16))
    assert np.flatnonzero(steps.truncated).tolist() == [4, 11, 15]


def test_the_table_has_tasks_and_splits_that_a_batch_leads_back_to(tmp_path, frames):
    table = datasets.episodes(tmp_path)
    assert table["task"].tolist() == lerobot.TASKS
    assert table["split/train"].tolist() == (~table["split/test"]).tolist() == [True, True, False]
    assert table["length"].tolist() == list(lerobot.LENGTHS)
    buffer, state = datasets.load(
        tmp_path,
        episodes=lambda t: t["task"] == "pick the cup",
        episode_extras=["index"],
        view=Windows(16, episodes="pad"),
    )
    steps = held(buffer, state)
    rows = [*range(5), *range(12, 16)]
    assert_same(steps.extras["step_index"], np.array(rows))
    assert steps.extras["index"].tolist() == [0] * 5 + [2] * 4
    assert_same(steps.obs[CAMERA], frames[rows])


def test_a_missing_table_is_named(tmp_path, frames):
    path = sorted(tmp_path.glob("data/*/*.parquet"))[-1]
    path.unlink()
    with pytest.raises(FileNotFoundError, match=rf"{path}.*skip=\['episode_000002'\]"):
        datasets.load(tmp_path)
    assert len(held(*datasets.load(tmp_path, skip=["episode_000002"])).action) == 12


def test_a_missing_video_is_named_if_it_is_needed(tmp_path, frames):
    (path := lerobot.videos(tmp_path)[0]).unlink()
    with pytest.raises(FileNotFoundError, match=rf"{path} is missing.*skip=\['{CAMERA}'\]"):
        datasets.load(tmp_path)
    assert held(*datasets.load(tmp_path, skip=CAMERA)).obs.keys() == {"observation.state"}
    assert_same(held(*datasets.load(tmp_path, episodes=[1, 2])).obs[CAMERA], frames[5:])


@pytest.mark.parametrize("damage", ["cut short", "too few frames", "a dropped frame", "playlist"])
def test_a_damaged_video_is_named(tmp_path, frames, damage):
    path = lerobot.videos(tmp_path)[0]
    if damage == "cut short":
        path.write_bytes(path.read_bytes()[:-300])
    elif damage == "playlist":
        path.write_text(f"ffconcat version 1.0\nfile {lerobot.videos(tmp_path)[1].name}\n")
    else:
        lerobot.write_video(path, range(4), [0, 1, 3, 4] if damage == "a dropped frame" else None)
    with pytest.raises(ValueError, match=f"{path} is damaged or incomplete"):
        datasets.load(tmp_path)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"features": {"action": {"shape": [2]}}}, "info.json.*lacks an entry: 'dtype'"),
        ({"splits": {"train": "all"}}, "info.json.*damaged"),
        ({"video_path": "../{video_key}.mp4"}, "outside the dataset"),
        (
            {"features": {CAMERA: {"dtype": "video", "shape": [8, 8, 3]}}},
            r"frames of \(48, 64, 3\)",
        ),
    ],
)
def test_wrong_metadata_is_named(tmp_path, entries, message):
    lerobot.write(tmp_path, 2)
    edit_info(tmp_path, **entries)
    with pytest.raises(ValueError, match=message):
        datasets.load(tmp_path)


def test_without_pyav_only_the_videos_are_out_of_reach(tmp_path, monkeypatch):
    lerobot.write(tmp_path, 2)
    monkeypatch.setitem(sys.modules, "av", None)
    assert len(datasets.episodes(tmp_path)["index"]) == 3
    with pytest.raises(ImportError, match=r"needs av.*\[datasets\]"):
        datasets.load(tmp_path)


def test_images_and_text_may_be_in_the_tables(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(4, 5, 6, 3), dtype=np.uint8)
    (tmp_path / "meta").mkdir()
    (tmp_path / "meta/info.json").write_text(json.dumps({"features": {}}))
    table = {"observation.top": list(map(png, images)), "episode_index": [0, 0, 0, 1]}
    write_parquet(tmp_path / "data/chunk-000/file-000.parquet", table | {"task": [*"aaab"]})
    with pytest.warns(UserWarning, match="'task' holds text"):
        assert_same(held(*datasets.load(tmp_path)).obs, {"observation.top": images})
    assert datasets.episodes(tmp_path)["task"].tolist() == ["a", "b"]
