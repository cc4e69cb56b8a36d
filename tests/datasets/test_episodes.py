"""The table of episodes, and loading some of them."""

import h5py
import jax
import numpy as np
import pandas as pd
import pytest

from jaxreplay import Frames, Windows, datasets
from tests.datasets.layouts import episode, gymnasium_episode, join, write_hdf5, write_npz
from tests.datasets.test_layouts import LAYOUTS, as_loaded, load, random_episodes
from tests.datasets.toy import assert_same, held

EPISODES = [episode(i, 2 + i % 3, i % 2 == 1) for i in range(6)]
DATA = list(map(gymnasium_episode, EPISODES))


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_lists_its_episodes_and_loads_the_chosen(layout, tmp_path):
    episodes = random_episodes(0)
    (tmp_path / "listed").mkdir()
    source, arguments = layout(episodes, tmp_path / "listed", dict)
    table = datasets.episodes(source, **arguments)
    assert table["index"].tolist() == list(range(len(episodes)))
    assert table["length"].tolist() == [len(e.obs) for e in episodes]
    assert table["return"].tolist() == [e.reward.sum() for e in episodes]
    assert table["terminated"].tolist() == [e.terminated[-1] for e in episodes]
    assert len(pd.DataFrame(table)) == len(episodes)
    (tmp_path / "chosen").mkdir()
    steps = held(
        *load(layout, episodes, tmp_path / "chosen", episodes=lambda t: t["index"] % 3 > 0)
    )
    assert_same(steps, as_loaded(layout, [e for i, e in enumerate(episodes) if i % 3]))


@pytest.mark.parametrize(
    "choice", [[1, 4], [-2, 1], np.arange(6) % 3 == 1, range(1, 6, 3), lambda t: t["length"] == 3]
)
def test_every_kind_of_choice(choice):
    buffer, state = datasets.load(DATA, episodes=choice)
    assert buffer.capacity == 6
    assert_same(held(buffer, state), join([EPISODES[1], EPISODES[4]]))


@pytest.mark.parametrize(
    ("choice", "error", "message"),
    [
        ([], ValueError, "chooses none of the 6"),
        (lambda t: t["return"] < 0, ValueError, "chooses none"),
        ([6], ValueError, "index 6, but there are 6"),
        ([True, False], ValueError, "2 booleans"),
        ([0, 1, 1, 0, 1, 0], ValueError, "twice.*== 1"),
        (3, TypeError, "list of indices"),
        ([0.5], TypeError, "list of indices"),
    ],
)
def test_a_bad_choice_is_named(choice, error, message):
    with pytest.raises(error, match=message):
        datasets.load(DATA, episodes=choice)


@pytest.fixture
def robomimic(tmp_path):
    """`dones` is set while the task is solved, which it may be for a moment."""
    with h5py.File(tmp_path / "demos.hdf5", "w") as file:
        for i, dones in enumerate([[0, 1, 0, 1], [0, 0, 0], [1, 0, 0, 1, 1]]):
            demo = file.create_group(f"data/demo_{i}")
            demo.update({"obs/x": 10.0 * i + np.arange(len(dones)), "dones": dones})
            demo.update(actions=np.ones(len(dones)), rewards=np.float64(dones))
            demo.attrs.update(num_samples=len(dones), model_file="<xml>" * 999, operator=f"é{i}")
        file["data/demo_1"].attrs["length"] = 0.5
        file.update({"mask/train": [b"demo_0", b"demo_2"], "mask/valid": [b"demo_1"]})
    return tmp_path / "demos.hdf5"


@pytest.mark.slow
def test_robomimic_needs_no_arguments(robomimic):
    table = {name: x.tolist() for name, x in datasets.episodes(robomimic).items()}
    np.testing.assert_array_equal(table.pop("file/length"), [np.nan, 0.5, np.nan])
    assert table == {
        "index": [0, 1, 2],
        "source": [0, 0, 0],
        "length": [4, 3, 5],
        "return": [2, 0, 3],
        "terminated": [True, False, True],
        "name": ["data/demo_0", "data/demo_1", "data/demo_2"],
        "num_samples": [4, 3, 5],
        "operator": ["é0", "é1", "é2"],
        "split/train": [True, False, True],
        "split/valid": [False, True, False],
    }
    view = Windows(16, episodes="pad")
    train = datasets.load(robomimic, episodes=lambda t: t["split/train"], view=view)
    assert held(*train).continuation.tolist() == [1, 0, 1, 0, 0, 1, 1, 0, 0]
    valid = datasets.load(robomimic, episodes=lambda t: t["split/valid"], view=view)
    buffer, state = datasets.merge(train, valid, capacity=100)
    assert (buffer.view, buffer.stats(state).episodes) == (view, 3)


def test_episode_extras_repeat_in_each_step(robomimic):
    names = ["index", "return", "split/train"]
    extras = held(*datasets.load(robomimic, episodes=[1, 2], episode_extras=names)).extras
    assert jax.tree.map(np.ndarray.tolist, extras) == {
        "index": [1] * 3 + [2] * 5,
        "return": [0] * 3 + [3] * 5,
        "split": {"train": [False] * 3 + [True] * 5},
    }
    with pytest.raises(ValueError, match="'operator'.*columns of numbers are.*'index'"):
        datasets.load(robomimic, episode_extras="operator")


def test_folders_give_names_splits_and_values_of_each_episode(tmp_path):
    for name, data, more in [
        ("train/a.npz", DATA[0], {"success": [True], "task": "lift"}),
        ("train/b.npz", DATA[1], {"success": False, "task": "stack", "seed": 7}),
        ("holdout/a.npz", DATA[2], {"success": True, "task": b"lift"}),
    ]:
        write_npz(tmp_path / name, data | more)
    table = datasets.episodes(tmp_path)
    assert table["name"].tolist() == ["holdout/a.npz", "train/a.npz", "train/b.npz"]
    assert (
        table["split/holdout"].tolist() == (~table["split/train"]).tolist() == [True, False, False]
    )
    assert table["task"].tolist() == ["lift", "lift", "stack"]
    np.testing.assert_array_equal(table["seed"], [np.nan, np.nan, 7])
    steps = held(*datasets.load(tmp_path, episodes=lambda t: t["success"]))
    assert_same(steps, join([EPISODES[2], EPISODES[0]]))


def test_an_episode_succeeds_if_any_step_does_and_each_reward_has_a_return():
    data = {"obs": np.zeros(4), "reward": np.eye(4, 2), "timeouts": [0, 1, 0, 1]}
    table = datasets.episodes(data | {"infos": {"is_success": [1, 0, 0, 0]}})
    assert table["success"].tolist() == [True, False]
    assert [table[name].tolist() for name in ("return", "return/1")] == [[2, 0], [1, 0]]
    with pytest.raises(TypeError, match="got 'view'"):
        datasets.episodes(data, view=Windows(2))


class Watched:
    """An array that records which of its rows are read."""

    def __init__(self, array):
        self.array, self.shape, self.dtype, self.rows = array, array.shape, array.dtype, set()

    def __getitem__(self, at):
        self.rows |= set(range(len(self.array))[at])
        return self.array[at]


def test_large_leaves_are_read_only_for_the_chosen_episodes():
    pixels = np.arange(9.0)[:, None].repeat(1100, 1)
    data = {"obs": Watched(pixels), "next_obs": Watched(pixels + 1), "depth": Watched(pixels / 3)}
    timeouts = np.arange(9) % 3 == 2
    assert (
        datasets.episodes(data | {"timeouts": timeouts}, fields={"action": None})["length"].tolist()
        == [3] * 3
    )
    assert not any(x.rows for x in data.values())
    datasets.load(
        data | {"timeouts": timeouts}, episodes=[1], fields={"action": None}, frames=Frames()
    )
    assert [x.rows for x in data.values()] == [{3, 4, 5}] * 3


def test_large_leaves_show_the_ends_where_nothing_else_does(tmp_path):
    pixels = np.float32([0, 1, 10, 11, 12])[:, None].repeat(1100, 1)
    path = write_hdf5(tmp_path / "a.h5", {"obs": pixels, "next_obs": pixels + 1})
    assert datasets.episodes(path)["length"].tolist() == [2, 3]
    assert np.flatnonzero(held(*datasets.load(path)).truncated).tolist() == [1, 4]
