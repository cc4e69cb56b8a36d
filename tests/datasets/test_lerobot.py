"""LeRobot datasets: their metadata, and the frame that each step gets."""

import json
import sys

import numpy as np
import pytest
from pyarrow import parquet

from jaxreplay import Windows, datasets
from tests.datasets import lerobot
from tests.datasets.layouts import png, write_parquet
from tests.datasets.lerobot import CAMERA, EPISODES, edit_info, edit_table
from tests.datasets.toy import assert_same, held

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


@pytest.fixture(params=[2, 3])
def frames(request, tmp_path):
    return lerobot.write(tmp_path, request.param)


def test_each_step_gets_the_frame_of_its_timestamp(tmp_path, frames):
    steps = held(*datasets.load(tmp_path))
    assert_same(steps.obs, {CAMERA: frames, "observation.state": np.arange(16)[:, None]})
    assert lerobot.numbers_of(steps.obs[CAMERA]).tolist() == list(range(16))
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


@pytest.mark.slow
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
    with pytest.raises(ValueError, match=f"{path} .*is damaged or incomplete"):
        datasets.load(tmp_path)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"features": {"action": {"shape": [2]}}}, "info.json.*lacks an entry: 'dtype'"),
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


def states(folder, **arguments):
    obs = held(*datasets.load(folder, **arguments)).obs
    assert_same(lerobot.numbers_of(obs[CAMERA]), obs["observation.state"].ravel().astype(int))
    return obs["observation.state"].ravel().tolist()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: {n: x[:2] for n, x in t.items()}, "episode 2, which the metadata does not list"),
        (lambda t: t | {"length": [5, 7, 5]}, "4 rows of episode 2, but the metadata says 5"),
        (
            lambda t: t | {f"videos/{CAMERA}/file_index": [0, 1, None]},
            "2: .*file_index' is missing",
        ),
        (
            lambda t: t | {f"videos/{CAMERA}/from_timestamp": [0, 0, None]},
            "2: .*from_timestamp' is missing",
        ),
    ],
)
@pytest.mark.parametrize("call", [datasets.load, datasets.open])
def test_metadata_that_disagrees_names_the_episode(tmp_path, call, edit, message):
    lerobot.write(tmp_path, 3)
    edit_table(tmp_path / EPISODES, edit)
    with pytest.raises(ValueError, match=rf"{message}.*skip=\['episode_000002'\]"):
        call(tmp_path)
    assert (
        states(tmp_path, skip="episode_000002") == states(tmp_path, episodes=[0, 1]) == [*range(12)]
    )


def test_metadata_without_the_columns_of_videos(tmp_path):
    lerobot.write(tmp_path, 3)
    edit_table(tmp_path / EPISODES, lambda t: {n: t[n] for n in t if not n.startswith("videos")})
    with pytest.raises(ValueError, match=rf"episode 0: .*chunk_index.*skip=\['{CAMERA}'\]"):
        datasets.load(tmp_path)
    assert len(held(*datasets.load(tmp_path, skip=CAMERA)).action) == 16


@pytest.mark.parametrize("name", ["chunk-000/a.parquet", "chunk-009/z.parquet"])
def test_a_file_that_is_left_over_is_named(tmp_path, frames, name):
    table = parquet.read_table(min(tmp_path.glob("data/*/*")).parent).slice(6, 2)
    (tmp_path / "data" / name).parent.mkdir(exist_ok=True)
    parquet.write_table(table, tmp_path / "data" / name)
    with pytest.raises(
        ValueError, match=rf"{name} has 2 rows of episode 1.*skip=\['data/{name}'\]"
    ):
        datasets.load(tmp_path)
    assert states(tmp_path, skip=f"data/{name}") == [*range(16)]


@pytest.mark.parametrize("how", ["absent", "pointer"])
def test_only_chosen_episodes_must_be_downloaded(tmp_path, how):
    lerobot.write(tmp_path, 2)
    for path in tmp_path.rglob("episode_00000[02].*"):
        path.unlink() if how == "absent" else path.write_text(POINTER)
    assert states(tmp_path, episodes=[1]) == [*range(5, 12)]
    assert states(tmp_path, episodes=lambda t: t["length"] == 7) == [*range(5, 12)]
    message = "episode_000000', 'episode_000002'" if how == "absent" else "git lfs pull"
    for call in (datasets.episodes, datasets.load, lambda x: datasets.open(x, episodes=[1, 2])):
        with pytest.raises((FileNotFoundError, ValueError), match=message):
            call(tmp_path)


def test_a_table_with_no_footer_is_skipped_by_its_name_or_path(tmp_path, frames):
    path = max(tmp_path.glob("data/*/*.parquet"))
    path.write_bytes(path.read_bytes()[:-20])
    relative = path.relative_to(tmp_path).as_posix()
    with pytest.raises(ValueError, match=rf"(?s)was not closed.*skip=\['{relative}'\]"):
        datasets.load(tmp_path)
    for skip in (relative, path.name, path, [str(path)]):
        assert states(tmp_path, skip=skip) == [*range(12)]


def test_splits_are_read_or_left_out(tmp_path):
    lerobot.write(tmp_path, 2)
    edit_info(tmp_path, splits={"a": "[0:2]", "b": "1:", "c": "all", "d": None})
    table = datasets.episodes(tmp_path)
    splits = {name: x.tolist() for name, x in table.items() if name.startswith("split/")}
    assert splits == {"split/a": [True, True, False], "split/b": [False, True, True]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("indent", [None, 2])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, indent):
    tasks = ["a\u2028b", "déplacer", "c"]
    lerobot.write(tmp_path, 2, tasks)
    for path in (tmp_path / "meta").iterdir():
        lines = path.read_text("utf-8-sig").split("\n")
        lines = [json.dumps(json.loads(x), ensure_ascii=False, indent=indent) for x in lines if x]
        path.write_text("\n\n".join(lines), encoding, newline="\r\n")
    assert datasets.episodes(tmp_path)["task"].tolist() == datasets.tasks(tmp_path) == tasks


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.encode("latin-1"), "Save it as UTF-8"),
        (lambda text: POINTER.encode(), "git lfs pull"),
        (lambda text: text.replace(": 0", ': "0"').encode(), "'episode_index' is '0'"),
        (lambda text: text[:-9].encode(), "is damaged"),
    ],
)
def test_a_list_of_episodes_that_cannot_be_read_names_the_cause(tmp_path, edit, message):
    lerobot.write(tmp_path, 2)
    path = tmp_path / "meta/episodes.jsonl"
    path.write_bytes(edit(path.read_text("utf-8-sig")))
    with pytest.raises(ValueError, match=f"{path}.*{message}"):
        datasets.load(tmp_path)
