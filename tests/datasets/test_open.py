"""`open` gives the batches that `load` gives, and reads large leaves only for those."""

import copy
import gc
import os
import sys
import threading
from pathlib import Path

import h5py
import jax
import numpy as np
import pytest

import jaxreplay
from jaxreplay import Frames, Priority, StatefulBuffer, Transitions, Windows, datasets, plot
from tests.datasets import layouts, lerobot
from tests.datasets.layouts import episode, gymnasium_episode, write_hdf5
from tests.datasets.test_episodes import Watched
from tests.datasets.test_layouts import LAYOUTS, random_episodes
from tests.datasets.toy import assert_same


def assert_draws_alike(opened, pair, batches=3):
    loaded = StatefulBuffer(*pair)
    for _ in range(batches):
        assert_same(*jax.device_get((opened.sample(16), loaded.sample(16))))


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(layout, tmp_path):
    results = []
    for call, options in ((datasets.open, {"lazy": ["obs", "action"]}), (datasets.load, {})):
        (folder := tmp_path / call.__name__).mkdir()
        source, arguments = layout(random_episodes(0), folder, dict)
        arguments["fields"] = arguments.get("fields", {}) | {"extras": None}
        results.append(call(source, view=Transitions(2), **arguments, **options))
    assert_draws_alike(*results, batches=5)


def wide(number):
    data = gymnasium_episode(episode(number, 5, number == 1))
    pixels = np.random.default_rng(number).integers(256, size=(6, 3, 40, 40), dtype=np.uint8)
    return data | {"observations": {"pixels": pixels, "x": data["observations"]}}


DATA = [wide(i) for i in range(3)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"view": Windows(4, episodes="pad"), "episodes": [0, 2], "episode_extras": "index"},
        {"view": Transitions(3), "frames": Frames(2, axis=-1, pad="zero"), "num_envs": 2},
        {"frames": Frames(3, stacked_input=True, only="pixels"), "return_to_go": 0.5},
    ],
)
def test_views_and_options(options):
    opened = datasets.open(DATA, prefetch=2, **options)
    assert opened.stats().nbytes < 3 * DATA[0]["observations"]["pixels"].nbytes
    assert_draws_alike(opened, datasets.load(DATA, **options))


@pytest.mark.slow
def test_a_save_opens_and_an_opened_dataset_loads(tmp_path):
    pair = datasets.load(DATA, view=Transitions(), frames=Frames(2))
    jaxreplay.save(tmp_path, *pair)
    assert_draws_alike(opened := datasets.open(tmp_path), pair)
    assert_draws_alike(datasets.open(pair), datasets.load(opened))


@pytest.mark.slow
def test_a_large_leaf_is_read_only_for_a_batch():
    pixels = Watched(np.arange(900, dtype=np.float32)[:, None].repeat(1100, 1))
    replay = datasets.open({"obs": pixels, "episode_ends": [300, 900]}, priority=Priority())
    assert not pixels.rows
    replay.update_priorities(jaxreplay.StepId([0], [450]), [1e30])
    assert (replay.sample(4).data.obs == 450).all()
    assert pixels.rows == {450}
    assert plot.overview(replay).axes


@pytest.mark.slow
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("prefetch", [0, 2])
def test_each_step_gets_its_video_frame(tmp_path, version, prefetch):
    frames = lerobot.write(tmp_path, version)
    replay = datasets.open(tmp_path, prefetch=prefetch)
    for size in (1, 4, 64):
        data = replay.sample(size).data
        assert_same(data.obs[lerobot.CAMERA], frames[data.extras["index"]])


@pytest.mark.parametrize("kind", ["hdf5", "chunked", "npz", "stored", "parquet"])
def test_a_file_that_changes_or_goes_is_named(tmp_path, kind):
    path = tmp_path / "data"
    arrays = {"obs": np.ones((4, 1100), np.float32), "episode": np.zeros(4)}
    if kind == "chunked":
        with h5py.File(path, "w") as file:
            file.create_dataset("obs", data=arrays["obs"], compression="gzip")
            file["episode"] = arrays["episode"]
    elif kind == "stored":
        np.savez(path := tmp_path / "data.npz", **arrays)
    else:
        getattr(layouts, f"write_{kind}")(path, arrays)
    replay = datasets.open(path)
    for _ in range(5):
        assert (replay.sample(2).data.obs == 1).all()
    if kind == "chunked":
        h5py.File(path, "a").close()  # The buffer holds no lock on it.
    before = path.stat()
    for size, seconds in ((before.st_size, 1), (before.st_size - 1, 0)):
        os.truncate(path, size)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + seconds * 10**9))
        with pytest.raises(OSError, match=f"{path} has changed"):
            replay.sample(2)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=str(path)):
        replay.sample(2)


def test_a_damaged_video_is_named_and_the_others_still_read(tmp_path):
    frames = lerobot.write(tmp_path, 2)
    path = lerobot.videos(tmp_path)[0]
    path.write_bytes(path.read_bytes()[:-300])
    replay = datasets.open(tmp_path, prefetch=1)
    with pytest.raises(ValueError, match=f"{path} is damaged"):
        replay.sample(64)
    assert_same(replay.read(jaxreplay.StepId([0], [9])).data.obs[lerobot.CAMERA], frames[9:10])


def open_files(folder):
    links = [os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir()]
    return [x for x in links if x.startswith(str(folder))]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It lists the open files in /proc.")
@pytest.mark.parametrize("lazy", [None, "obs"], ids=["videos", "tables too"])
def test_close_and_del_release_the_files_and_the_thread(lazy, tmp_path):
    lerobot.write(tmp_path, 3)
    others = set(threading.enumerate())
    gc.disable()
    try:
        replay = datasets.open(tmp_path, prefetch=2, lazy=lazy)
        for how in ("close", "del"):
            for _ in range(4):
                replay.sample(8)
            threads = set(threading.enumerate()) - others
            assert threads and open_files(tmp_path)
            if how == "close":
                replay.close()
            else:
                del replay
            for thread in threads:
                thread.join(60)
            assert not any(thread.is_alive() for thread in threads) and not open_files(tmp_path)
    finally:
        gc.enable()


def test_it_is_read_only(tmp_path):
    replay = datasets.open(write_hdf5(tmp_path / "a.h5", {"obs": [1, 2], "episode_ends": [2]}))
    for name, arguments in {
        "add": [None],
        "extend": [None],
        "end_episodes": [],
        "clear": [],
        "write": [None],
        "save": [tmp_path / "save"],
        "load": [tmp_path / "save"],
        "jit": [print],
    }.items():
        with pytest.raises(ValueError, match=f"{name} is not available with datasets.open"):
            getattr(replay, name)(*arguments)
    with pytest.raises(ValueError, match="copying is not available.*datasets.open again"):
        copy.copy(replay)
    with pytest.raises(ValueError, match="lazy has 'pixels'.*'obs/pixels'"):
        datasets.open(DATA, lazy="pixels")
    with pytest.raises(TypeError, match="Save it and open the folder"):
        datasets.open(replay)
    assert len(replay) == 2
