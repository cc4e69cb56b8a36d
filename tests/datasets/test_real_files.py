"""Files as other tools and people really write them."""

import io
import shutil

import h5py
import jax
import numpy as np
import pyarrow as pa
import pytest
import zarr
from PIL import Image
from pyarrow import parquet

from jaxreplay import Frames, datasets
from tests.datasets.toy import assert_same, held

IMAGES = np.random.default_rng(0).integers(256, size=(3, 6, 8, 3), dtype=np.uint8)


def _encoded(kind):
    for image in IMAGES:
        Image.fromarray(image).save(file := io.BytesIO(), kind)
        yield file.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
@pytest.mark.parametrize("storage", ["padded", "variable", "strings", "list", "parquet"])
def test_encoded_images(tmp_path, storage, kind):
    files, source = list(_encoded(kind)), tmp_path / "episode_0"
    arrays = {"obs/top": files, "episode": [0] * 3}
    if storage == "list":
        source = arrays
    elif storage == "parquet":
        parquet.write_table(pa.table(arrays), source)
    else:
        rows = [np.frombuffer(x.ljust(999 * (storage == "padded"), b"\0"), "u1") for x in files]
        with h5py.File(source, "w") as file:
            file["episode"] = arrays["episode"]
            if storage == "variable":
                file.create_dataset("obs/top", (3,), h5py.vlen_dtype(np.uint8))
                for i, row in enumerate(rows):
                    file["obs/top"][i] = row
            else:
                file["obs/top"] = rows if storage == "padded" else np.array(files)
    want = np.stack([Image.open(io.BytesIO(x)) for x in files])
    assert_same(held(*datasets.load(source, encoded="obs")).obs["top"], want)
    batch = jax.device_get(datasets.open(source, encoded="obs/top", lazy="obs").sample(8))
    assert_same(batch.data.obs["top"], want[batch.id.step])


def test_encoded_names_what_is_wrong():
    arrays = {"obs": np.ones((3, 40), np.uint8), "episode": [0] * 3}
    with pytest.raises(ValueError, match="encoded names 'obs', but its rows 0 to 0 are not JPEG"):
        datasets.load(arrays, encoded="obs")
    with pytest.raises(ValueError, match="encoded names 'top', but the file has only obs, episode"):
        datasets.load(arrays, encoded="top")


def test_uneven_lists_that_start_empty(tmp_path):
    table = {"obs": [1, 2, 3], "action": [0] * 3, "tags": [[], [1], [2, 3]], "episode": [0] * 3}
    parquet.write_table(pa.table(table), path := tmp_path / "a.parquet")
    with pytest.raises(ValueError, match=r"'tags' has rows of different shapes.*skip=\['tags'\]"):
        datasets.load(path)
    assert held(*datasets.load(path, skip="tags")).obs.tolist() == [1, 2, 3]


def test_dones_that_all_come_at_one_length_below_the_limit_ask():
    def file(*lengths):
        dones = np.concatenate([np.arange(n) == n - 1 for n in lengths])
        return {"obs": np.arange(len(dones)), "dones": dones}

    with pytest.raises(
        ValueError, match="3 episodes terminate.*time_limit=5.*'terminated': 'dones'"
    ):
        datasets.episodes(file(5, 5, 5), time_limit=10)
    assert not datasets.episodes(file(5, 5, 5), time_limit=5)["terminated"].any()
    for lengths in [(5, 5), (5, 5, 4), (5, 5, 5, 10)]:
        table = datasets.episodes(file(*lengths), time_limit=10)
        assert table["terminated"].tolist() == [n < 10 for n in lengths]


def test_a_zarr_store_that_moves_and_a_mapped_array_that_is_written_again(tmp_path):
    pixels = np.ones((4, 5000), np.uint8)
    zarr.open_group(tmp_path / "a.zarr", mode="w")["obs"] = pixels
    np.save(tmp_path / "b.npy", pixels)
    sources = zarr.open(tmp_path / "a.zarr")["obs"], np.load(tmp_path / "b.npy", "r")[:, 1:]
    moved, rewritten = (datasets.open({"obs": x, "episode_ends": [4]}) for x in sources)
    assert moved.sample(2).data.obs.all() and rewritten.sample(2).data.obs.all()
    shutil.move(tmp_path / "a.zarr", tmp_path / "c.zarr")
    np.save(tmp_path / "b.npy", np.zeros((5, 5000), np.uint8))
    with pytest.raises(FileNotFoundError, match="a.zarr"):
        moved.sample(2)
    with pytest.raises(OSError, match="b.npy has changed"):
        rewritten.sample(2)


def test_open_takes_the_capacities_that_load_takes():
    episodes = [{"obs": np.arange(11)[:, None] + np.zeros(1100), "action": [0] * 10}] * 4
    for call in (datasets.load, datasets.open):
        with pytest.raises(ValueError, match="at least 43"):
            call(episodes, frames=Frames(2), capacity=42)
    assert len(datasets.open(episodes, frames=Frames(2), capacity=43)) == 40


def test_episodes_on_the_first_axis_with_final_observations():
    arrays = {"states": np.zeros((3, 6, 4)), "actions": np.ones((3, 5, 2))}
    with pytest.raises(ValueError, match="axes='ET'"):
        datasets.episodes(arrays)
    assert datasets.episodes(arrays, axes="ET")["length"].tolist() == [5] * 3


@pytest.mark.parametrize("action", [np.ones(7), 1])
def test_a_list_of_transitions_says_to_stack_them(action):
    obs = {"state": np.zeros((1, 9)), "wrist": np.zeros((1, 8, 8, 3), np.uint8)}
    step = {"observations": obs, "actions": action, "next_observations": obs}
    steps = [step | {"rewards": 0.0, "masks": 1.0, "dones": False}] * 3
    with pytest.raises(ValueError, match="If it holds steps, stack them"):
        datasets.episodes(steps)
    assert datasets.episodes(jax.tree.map(lambda *x: np.stack(x), *steps))["length"] == [3]


def test_push_t():
    shapes = {"action": [2], "img": [9, 9, 3], "keypoint": [9, 2], "n_contacts": [1], "state": [5]}
    data = {name: np.ones((5, *shape), np.float32) for name, shape in shapes.items()}
    store = {"data": data, "meta": {"episode_ends": np.array([2, 5])}}
    steps = held(*datasets.load(store, fields={"obs": ["img", "state"]}))
    assert steps.reward is None and steps.extras.keys() == {"keypoint", "n_contacts"}


@pytest.mark.parametrize("arrays", [{}, {"initial_state/pose": np.ones((1, 7))}])
def test_a_demonstration_with_no_samples_is_left_out(tmp_path, arrays):
    whole = {"obs/x": np.ones((2, 3)), "actions": np.ones((2, 1))}
    with h5py.File(path := tmp_path / "demos.hdf5", "w") as file:
        for i, own in enumerate([whole | arrays, arrays, whole | arrays]):
            (demo := file.create_group(f"data/demo_{i}")).update(own)
            demo.attrs["num_samples"] = 2 * (i != 1)
    assert datasets.episodes(path)["name"].tolist() == ["data/demo_0", "data/demo_2"]
