"""Each step gets its own frame, whatever the codec, the container and the order of reading."""

import itertools

import numpy as np
import pytest

from jaxreplay import datasets
from jaxreplay.datasets import _load
from jaxreplay.datasets._readers import video
from jaxreplay.datasets._reading import Reading
from tests.datasets import lerobot
from tests.datasets.lerobot import CAMERA, X265, numbers_of, write_one_video, write_video
from tests.datasets.toy import held

CODECS = {
    "av1": ("libsvtav1", {"preset": "12"}),
    "h264": ("libx264", {}),
    "h264, open groups": ("libx264", {"x264-params": "open-gop=1:b-adapt=0:scenecut=0"}),
    "hevc": ("libx265", X265),
    "mpeg4": ("mpeg4", {}),
    "vp9": ("libvpx-vp9", {"deadline": "realtime"}),
}
CONTAINERS = {
    "mp4": ("mp4", None),
    "fragmented": ("mp4", {"movflags": "frag_keyframe+empty_moov"}),
    "mkv": ("mkv", None),
    "avi": ("avi", None),
}
TIMES = np.arange(40) / 30


def numbers(folder, **arguments):
    """Those of each step's frame: read in one go, and in any order. It compiles nothing."""
    with Reading(**arguments) as reading:
        (dataset,) = _load.read([folder], reading, {}, None, stores_all=False)
        column = dataset.steps.obs[CAMERA]
        images, rng = column.read_all(), np.random.default_rng(0)
        for rows in np.array_split(rng.permutation(len(images)), len(images) * 2 // 3):
            np.testing.assert_array_equal(column.take_unordered(rows), images[rows])
    return numbers_of(images).tolist()


@pytest.mark.parametrize(
    ("codec", "container"),
    [
        pytest.param(*x, marks=() if "h264, open groups" in x or "mp4" in x else pytest.mark.slow)
        for x in itertools.product(CODECS, CONTAINERS)
        if x not in (("av1", "avi"), ("hevc", "avi"))
    ],
)
def test_every_frame_in_any_order(tmp_path, codec, container):
    (name, options), (suffix, muxing) = CODECS[codec], CONTAINERS[container]
    path = write_one_video(tmp_path, [TIMES], suffix)
    for group, b_frames, start in [(2, 1, 0), (2, 0, 2), (7, 3, 2), (12, 2, 0), (100, 3, 45)]:
        start *= container != "avi"  # It has no start time.
        own = options | {"g": str(group), "bf": str(b_frames)}
        write_video(path, range(40), start + np.arange(40), name, own, 30, muxing)
        assert numbers(tmp_path) == list(range(40)), (group, b_frames, start)


@pytest.mark.parametrize("included", [False, True])
@pytest.mark.parametrize("start", [0, 2, 45])
def test_episodes_share_a_file_that_may_start_late(tmp_path, start, included):
    starts = (np.array([0, 15, 16, 40]) + start * included) / 30 + [0, 0.01, -0.01, 0]
    path = write_one_video(tmp_path, [TIMES[:15], TIMES[:1], 7 + TIMES[:24]], starts=starts)
    write_video(path, range(40), start + np.arange(40), rate=30)
    assert numbers(tmp_path) == numbers(tmp_path, match="row") == list(range(40))


def test_no_step_gets_a_frame_of_another_episode(tmp_path):
    path = write_one_video(tmp_path, [TIMES[:6], TIMES[:4]], starts=np.array([0, 4, 8]) / 30)
    write_video(path, range(8), rate=30)
    with pytest.raises(ValueError, match="4 frames for the 6 steps of episode 0.*match='time'"):
        numbers(tmp_path)
    with pytest.raises(ValueError, match="match='row' needs as many"):
        numbers(tmp_path, match="row")
    assert numbers(tmp_path, match="time") == [0, 1, 2, 3, 3, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("rate", [60, 25])
def test_steps_at_another_rate_get_the_nearest_frame(tmp_path, rate):
    steps = np.arange(10) / 10 + np.append(0, np.full(9, 0.002))
    write_video(write_one_video(tmp_path, [steps]), range(rate), rate=rate)
    assert numbers(tmp_path) == np.rint(steps * rate).tolist()


def test_a_frame_must_be_within_a_quarter_of_a_step(tmp_path):
    for name, late in (("near", 0.023), ("far", 0.027)):
        steps = np.arange(10) / 10 + late * (np.arange(10) == 4)
        write_video(write_one_video(tmp_path / name, [steps]), range(10), rate=10)
    assert numbers(tmp_path / "near") == list(range(10))
    with pytest.raises(ValueError, match="step 4 is 0.027 s from the nearest"):
        datasets.load(tmp_path / "far")


def test_a_slow_clock_asks_how_to_match(tmp_path):
    write_video(write_one_video(tmp_path, [TIMES * 0.92]), range(40), rate=30)
    replay = datasets.open(tmp_path)
    for call in (lambda: datasets.load(tmp_path), lambda: replay.sample(1)):
        with pytest.raises(ValueError, match="match='time' .* match='row'"):
            call()
    assert numbers(tmp_path, match="row") == list(range(40))
    assert numbers(tmp_path, match="time") == np.rint(np.arange(40) * 0.92).tolist()
    with pytest.raises(ValueError, match="match must be"):
        datasets.load(tmp_path, match="nearest")


@pytest.mark.parametrize(
    ("info", "millimetres"),
    [
        ({"is_depth_map": True}, [10, 1377, 1380, 1384, 10000]),
        (
            {"video.is_depth_map": True, "video.use_log": False, "video.depth_max": 4.105},
            [10, 1010, 1012, 1014, 4105],
        ),
    ],
)
def test_depth_is_in_millimetres(tmp_path, info, millimetres):
    codes = np.array([0, 1000, 1002, 1004, 4095])[:, None, None] + np.zeros(lerobot.SHAPE[:2], int)
    options = {"x265-params": "lossless=1:log-level=none"}
    write_video(write_one_video(tmp_path, [TIMES[:5]], **info), codes, None, "libx265", options, 30)
    depth = held(*datasets.load(tmp_path)).obs[CAMERA]
    assert (depth.shape, depth.dtype) == ((5, *lerobot.SHAPE[:2], 1), np.float32)
    assert (millimetres == depth.T).all()


def test_a_video_is_listed_once_and_only_if_it_is_sampled(tmp_path, monkeypatch):
    lerobot.write(tmp_path, 3)
    listed, list_frames = [], video._Video.list_frames
    monkeypatch.setattr(
        video._Video, "list_frames", lambda x: listed.append(x.file.path) or list_frames(x)
    )
    replay = datasets.open(tmp_path, episodes=[1, 2])
    assert not listed
    for _ in range(3):
        replay.sample(64)
        replay.close()
    assert listed == lerobot.videos(tmp_path)[1:]
