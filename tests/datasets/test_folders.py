"""Episode files, groups and generators: what differs between episodes, and what is no data."""

import pickle
import zipfile

import numpy as np
import pytest

from jaxreplay import datasets
from tests.datasets import layouts
from tests.datasets.layouts import episode, gymnasium_episode, join, write_hdf5, write_npz
from tests.datasets.toy import assert_same, held

EPISODES = [episode(0, 3, False), episode(1, 2, True)]
FIRST, SECOND = map(gymnasium_episode, EPISODES)


def test_episodes_may_lie_in_subfolders_among_other_files(tmp_path):
    write_npz(tmp_path / "run 9/trajectory.NPZ", FIRST)
    write_npz(tmp_path / "run 10/trajectory.npz", SECOND)
    write_npz(tmp_path / "run 11/trajectory.npz", {name: x[:0] for name, x in FIRST.items()})
    for name in ("run 9/._trajectory.npz", "notes.txt"):
        (tmp_path / name).write_text("no data")
    assert_same(held(*datasets.load(tmp_path)), join(EPISODES))


def test_an_array_that_is_not_in_every_step_is_left_out():
    episodes = [FIRST | {"start": np.ones((1, 6)), "rare": np.ones(3)}, SECOND | {"start": [[0]]}]
    with pytest.warns(UserWarning, match=r"'start' has shape \(1, 6\).*'rare' is missing"):
        assert_same(held(*datasets.load(episodes)), join(EPISODES))


def test_a_generator_may_reuse_its_arrays():
    def episodes():
        obs = np.zeros(3)
        for _ in range(2):
            yield {"obs": obs}
            obs += 1

    assert held(*datasets.load(episodes())).obs.tolist() == [0, 0, 0, 1, 1, 1]


def test_tuples_stay_tuples(tmp_path):
    arrays = {"observations_0_0": [0, 1], "observations_0_1": [5, 6], "terminated_0": True}
    path = write_hdf5(tmp_path / "a.h5", arrays | {"columns": ["observations"], "num_episodes": 1})
    obs = (np.array([0, 1]), np.array([5, 6]))
    for source in (path, [{"obs": obs}]):
        assert_same(held(*datasets.load(source)).obs, obs)


def test_a_full_path_in_fields_reads_one_group(tmp_path):
    path, _ = layouts.maniskill(EPISODES, tmp_path, dict)
    fields = {"obs": "traj_1/observations", "truncated": None, "extras": None}
    assert_same(held(*datasets.load(path, fields=fields)).obs, SECOND["observations"])


def test_numbered_agents_are_no_episodes(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {f"agent_{i}/obs": np.arange(3) for i in range(2)})
    with pytest.raises(ValueError, match=r"episodes or agents.*\[file\[.agent_0.\].*agent_0/obs"):
        datasets.load(path)


@pytest.mark.parametrize(("name", "fields"), [("states", {}), ("pixels", {"obs": "pixels"})])
def test_numbered_groups_beside_the_observations_are_extras(tmp_path, name, fields):
    path = write_hdf5(tmp_path / "a.h5", {name: [1, 2], "infos/0/x": [3, 4], "timeouts": [0, 1]})
    assert held(*datasets.load(path, fields=fields)).extras["infos"]["0"]["x"].tolist() == [3, 4]


def test_a_folder_of_datasets_is_not_merged(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        layouts.lerobot(EPISODES, tmp_path / name, dict)
    with pytest.raises(ValueError, match=r"holds the datasets \['a', 'b'\]"):
        datasets.load(tmp_path)


def test_an_array_in_fortran_order_keeps_its_rows(tmp_path):
    arrays = FIRST | {"observations": np.asfortranarray(FIRST["observations"])}
    assert_same(held(*datasets.load(write_npz(tmp_path / "a.npz", arrays))), EPISODES[0])


def test_a_changed_byte_is_noticed(tmp_path):
    obs = np.arange(5000.0)
    np.savez(tmp_path / "a.npz", obs=obs)
    data = (tmp_path / "a.npz").read_bytes()
    (tmp_path / "a.npz").write_bytes(data.replace(obs[4000].tobytes(), bytes(8)))
    with pytest.raises(ValueError, match="a.npz is damaged"):
        datasets.load(tmp_path)


def test_a_git_lfs_pointer_is_named(tmp_path):
    (tmp_path / "a.hdf5").write_text("version https://git-lfs.github.com/spec/v1\nsize 1\n")
    for path in (tmp_path, tmp_path / "a.hdf5"):
        with pytest.raises(ValueError, match="a.hdf5 is a Git LFS pointer.*git lfs pull"):
            datasets.load(path)


def test_a_d4rl_name_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    with pytest.raises(FileNotFoundError, match="D4RL name.*qlearning_dataset"):
        datasets.load("halfcheetah-medium-v2")


def test_every_kind_of_pickle_is_named(tmp_path):
    (tmp_path / "old.pkl").write_bytes(pickle.dumps(FIRST, protocol=0))
    (tmp_path / "new.hdf5").write_bytes(pickle.dumps(FIRST))
    np.save(tmp_path / "dict.npy", FIRST)
    np.savez(tmp_path / "dict.npz", FIRST)
    with zipfile.ZipFile(tmp_path / "torch.pt", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(FIRST))
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="pickle.*never loaded"):
            datasets.load(path)
