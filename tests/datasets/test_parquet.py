"""Parquet tables."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from jaxreplay import datasets
from tests.datasets.layouts import png, write_parquet
from tests.datasets.toy import assert_same, held

IMAGES = np.random.default_rng(0).integers(256, size=(4, 5, 6, 3), dtype=np.uint8)
STATE = np.arange(8.0).reshape(4, 2)
TABLE = {"obs": STATE, "episode_index": np.array([0, 0, 0, 1])}


def test_structs_are_groups_and_tensors_keep_their_shape(tmp_path):
    tensor = pa.FixedShapeTensorArray.from_numpy_ndarray(IMAGES)
    obs = pa.StructArray.from_arrays([tensor, pa.array(list(STATE))], ["image", "state"])
    path = write_parquet(tmp_path / "a.parquet", TABLE | {"obs": obs})
    assert_same(held(*datasets.load(path)).obs, {"image": IMAGES, "state": STATE})


@pytest.mark.parametrize("column", ["episode_index", "Episode_Index", "episode_id", "episode"])
@pytest.mark.parametrize(
    ("files", "lengths"),
    [
        ([[0, 0], [0, 1]], [3, 1]),
        ([[0, 0], [0, 0], [0]], [2, 2, 1]),
        ([[0, 0], [0, 1], [0, 0]], [2, 1, 1, 2]),
        ([["b", "b"], ["b", "a", "a"]], [3, 2]),
    ],
)
def test_an_episode_goes_on_in_the_next_file_unless_ids_start_again(
    tmp_path, column, files, lengths
):
    for i, ids in enumerate(files):
        write_parquet(tmp_path / f"{i}.parquet", {"obs": np.zeros(len(ids)), column: ids})
    assert datasets.episodes(tmp_path)["length"].tolist() == lengths


def test_a_table_may_be_a_folder_of_parts(tmp_path):
    write_parquet(tmp_path / "train.parquet/part-0.parquet", TABLE)
    write_parquet(tmp_path / "train.parquet/_metadata", TABLE)
    (tmp_path / "train.parquet/_SUCCESS").touch()
    for path in (tmp_path, tmp_path / "train.parquet"):
        assert_same(held(*datasets.load(path)).obs, STATE)
    assert datasets.episodes(tmp_path)["split/train"].all()


def test_the_index_of_pandas_is_left_out(tmp_path):
    pd.DataFrame({"obs": [0.0, 1, 2], "action": 1, "episode": 0}, [7, 3, 5]).to_parquet(
        tmp_path / "a"
    )
    assert held(*datasets.load(tmp_path / "a")).extras.keys() == {"episode"}


def test_images_are_decoded_only_in_the_chosen_episodes(tmp_path):
    images = [png(x) for x in np.tile(IMAGES, (1, 10, 10, 1))]
    images[1] = {"bytes": b"damaged", "path": None}
    path = write_parquet(tmp_path / "a.parquet", TABLE | {"obs": images})
    assert_same(held(*datasets.load(path, episodes=[1])).obs[:, :5, :6], IMAGES[3:])
    with pytest.raises(ValueError, match="a.parquet, 'obs' holds no images"):
        datasets.load(path)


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
