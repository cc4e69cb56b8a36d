"""Whatever in a file or folder is an episode is loaded, or an error names it."""

import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
import zarr

from jaxreplay import datasets
from tests.datasets import layouts
from tests.datasets.layouts import episode, gymnasium_episode, join, write_hdf5, write_npz
from tests.datasets.toy import assert_same, held

EPISODES = [episode(0, 3, False), episode(1, 2, True), episode(2, 4, True)]
DATA = list(map(gymnasium_episode, EPISODES))


def lengths(source, **reading):
    return datasets.episodes(source, **reading)["length"].tolist()


def assert_loads_all(source, **options):
    assert_same(held(*datasets.load(source, **options)), join(EPISODES))


@pytest.mark.parametrize(
    "groups",
    [
        ["test/demo_0", "train/demo_0", "train/demo_1"],
        ["demo_0", "demo_1_retry", "demo_2_success"],
        ["2024-01-05T10:00:00", "2024-01-05T10:02:13", "2024-01-06T09:00:00"],
        ["a/b/c/traj_9", "a/b/c/traj_10", "best"],
        ["lift", "push", "stack"],
    ],
)
@pytest.mark.parametrize("write", [write_hdf5, write_npz, lambda _, x: x])
def test_every_group_that_holds_steps_is_an_episode(tmp_path, groups, write):
    arrays = {f"{g}/{name}": x for g, e in zip(groups, DATA, strict=True) for name, x in e.items()}
    source = write(tmp_path / "a", arrays | {"config/lr": np.ones(())})
    assert_loads_all(source)
    assert datasets.episodes(source)["name"].tolist() == groups
    assert lengths(source, skip=groups[1]) == [3, 4]


def test_a_file_may_have_a_user_block_and_any_storage(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        for i, options in enumerate([{}, {"compression": "gzip"}, {"dtype": ">f8"}]):
            for name, x in DATA[i].items():
                file.create_dataset(f"demo_{i}/{name}", data=x, **options)
    assert_loads_all(tmp_path / "a.h5")


def test_numbered_arrays_get_the_line_that_loads_them(tmp_path):
    names = {"states": "observations", "actions": "actions"}
    arrays = {f"{name}_{i}": e[x] for i, e in enumerate(DATA) for name, x in names.items()}
    with pytest.raises(ValueError, match="list of episodes") as caught:
        datasets.load(write_hdf5(tmp_path / "a.h5", arrays))
    with h5py.File(tmp_path / "a.h5") as file:
        line = str(caught.value).partition("list of episodes: ")[2]
        assert lengths(eval(line, {"file": file})) == [3, 2, 4]


def test_linked_folders_are_followed_once_and_a_cycle_is_refused(tmp_path):
    for name, data in zip(["all/a/0.npz", "elsewhere/1.npz", "elsewhere/2.npz"], DATA, strict=True):
        write_npz(tmp_path / name, data)
    (tmp_path / "all/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "all/latest").symlink_to(tmp_path / "all/a")
    assert_loads_all(tmp_path / "all")
    (tmp_path / "elsewhere/up").symlink_to(tmp_path / "all")
    with pytest.raises(ValueError, match="up links to a folder that contains it"):
        datasets.load(tmp_path / "all")
    (tmp_path / "elsewhere/up").unlink()
    (tmp_path / "all/3.npz").symlink_to(tmp_path / "gone.npz")
    with pytest.raises(ValueError, match="3.npz is a broken link"):
        datasets.load(tmp_path / "all")


def test_files_may_differ_in_format_and_letter_case(tmp_path):
    first, second, third = (layouts.transitions(e) | {"terminated": e.terminated} for e in EPISODES)
    write_npz(tmp_path / "1.npz", first)
    write_hdf5(tmp_path / "2.hdf", {name.title(): x for name, x in second.items()})
    layouts.write_parquet(tmp_path / "3.PQ", third)
    for name, text in {
        "metadata.json": "[1, 2",
        "1.json": "{}",
        "2.pkl": "",
        "Thumbs.db": "",
    }.items():
        (tmp_path / name).write_text(text)
    assert_loads_all(tmp_path)


@pytest.mark.parametrize(
    ("name", "write", "arrays"),
    [
        ("3.dat", write_hdf5, DATA[0]),
        ("3.pkl", write_npz, DATA[0]),
        ("stats.npz", write_npz, {"mean": np.zeros(2)}),
        ("3.npz", write_npz, {"obs": np.zeros(2), "act": np.zeros(2)}),
    ],
)
def test_a_file_that_is_not_like_the_others_is_named(tmp_path, name, write, arrays):
    for i, data in enumerate(DATA):
        write_npz(tmp_path / f"{i}.npz", data)
    write(tmp_path / name, arrays)
    with pytest.raises(ValueError, match=rf"skip=\['{name}'\]"):
        datasets.load(tmp_path)
    assert_loads_all(tmp_path, skip=name)


FLAT = {"obs": np.arange(9.0), "action": np.ones(9)}


@pytest.mark.parametrize(
    ("more", "fields"),
    [
        ({"episode_ends": [3, 5, 9]}, {}),
        ({"meta": {"episode_ends": [3, 5, 9]}}, {}),
        ({"Episode_Starts": [0, 3, 5], "episode_lengths": [3.0, 2, 4]}, {}),
        ({"stops": [3, 5, 5, 9]}, {"ends": "stops"}),
        ({"at": [0, 3, 5]}, {"starts": "at"}),
        ({"n": [[3], [2], [4]]}, {"lengths": "n"}),
        ({"episode_id": np.repeat([7, 2, 9], [3, 2, 4])}, {}),
        ({"episode": np.repeat([*"cab"], [3, 2, 4])}, {}),
    ],
)
def test_flat_arrays_split_into_their_episodes(more, fields):
    assert lengths(FLAT | more, fields=fields) == [3, 2, 4]


def test_listed_episodes_may_have_a_final_observation_a_flag_and_facts_each():
    data = layouts.departures(join(EPISODES)) | {"episode_lengths": [3, 2, 4]}
    data |= {"observations": join([x["observations"] for x in DATA]), "terminated": [0, 1, 1]}
    assert_loads_all(data | {"seed": [5, 6, 7]})
    assert datasets.episodes(data | {"seed": [5, 6, 7]})["seed"].tolist() == [5, 6, 7]


@pytest.mark.parametrize(
    "more",
    [
        {"episode_ends": [2, 4, 8]},
        {"episode_ends": [5, 3, 9]},
        {"episode_starts": [1, 3, 5]},
        {"episode_lengths": [4.5, 4.5]},
        {"episode_ends": [3, 5, 9], "episode_lengths": [2, 3, 4]},
    ],
)
def test_numbers_that_do_not_cover_the_rows_are_named(more):
    with pytest.raises(ValueError, match=r"'episode_\w+' should hold .* all 9 rows"):
        datasets.load(FLAT | more)


def test_interleaved_ids_are_refused():
    with pytest.raises(ValueError, match="'episode' should hold one id.*Sort"):
        datasets.load(FLAT | {"episode": np.arange(9) % 3, "timeouts": np.arange(9) > 5})


@pytest.mark.parametrize("axes", ["ET", "TE"])
def test_padding_is_named_and_then_left_out(axes):
    obs = np.arange(14.0).reshape(2, 7)
    data = {
        "obs": obs,
        "action": np.ones((2, 6)),
        "reward": np.ones((2, 6)),
        "masks": np.arange(6) < [[6], [3]],
    }
    data = {name: x.T if axes == "TE" else x for name, x in data.items()} | {"seed": [4, 5]}
    with pytest.raises(ValueError, match="fields={'valid': 'masks'}"):
        datasets.load(data, axes=axes)
    reading = {"axes": axes, "fields": {"valid": "masks"}}
    buffer, state = datasets.load(data, num_envs=None, **reading)
    stats = buffer.stats(state)
    assert (stats.size, stats.episodes, stats.terminations) == (9, 2, 0)
    assert held(buffer, state).next_obs.tolist() == [1, 2, 3, 4, 5, 6, 8, 9, 10]
    assert datasets.episodes(data, **reading)["seed"].tolist() == [4, 5]


def test_the_row_before_padding_ends_its_episode():
    data = {"obs": np.zeros((2, 6)), "ok": [[0, 1, 1, 0, 1, 0], [0] * 6]}
    assert lengths(data, axes="ET", fields={"valid": "ok"}) == [2, 1]


def dreamer_rows(start):
    """An episode of three steps. A row has the action that was taken after its observation."""
    row = np.arange(4)
    flags = {"is_first": row == 0, "is_last": row == 3, "is_terminal": row == 3}
    return {
        "obs": start + 1.0 * row,
        "action": np.array([10, 11, 12, 0]),
        "reward": 1.0 * row,
    } | flags


def test_dreamers_rows_have_the_action_that_followed():
    data = dreamer_rows(0) | {"latent": np.arange(4)}
    with pytest.raises(ValueError, match="rows='dreamer'"):
        datasets.load(data)
    steps = held(*datasets.load(data, rows="dreamer"))
    assert [x.tolist() for x in steps[:4]] == [[0, 1, 2], [10, 11, 12], [1, 2, 3], [0, 0, 1]]
    assert (steps.next_obs.tolist(), steps.extras["latent"].tolist()) == ([1, 2, 3], [0, 1, 2])


def test_dreamers_chunks_are_joined_by_their_successors(tmp_path):
    envs = [join([dreamer_rows(start), dreamer_rows(start + 10)]) for start in (0, 100)]
    chunks = [
        (0, "a-zz", 0, 3),
        (1, "b-c", 0, 6),
        (0, "zz-000", 3, 4),
        (1, "c-000", 6, 7),
        (0, "zz-000", 3, 8),
    ]
    for second, (env, ids, start, stop) in enumerate(chunks):
        # The rows beyond the length in the name were never written.
        arrays = {name: np.append(x[start:stop], x[:2]) for name, x in envs[env].items()}
        write_npz(tmp_path / f"20240101T00000{second}F123456-{ids}-{stop - start}.npz", arrays)
    for rows in (None, "dreamer"):
        steps = held(*datasets.load(tmp_path, rows=rows))
        assert steps.obs.tolist() == [0, 1, 2, 10, 11, 12, 100, 101, 102, 110, 111]
        assert steps.action.tolist() == [10, 11, 12] * 3 + [10, 11]
        assert np.flatnonzero(steps.terminated).tolist() == [2, 5, 8]
    with pytest.raises(ValueError, match="Pass rows='dreamer'"):
        datasets.load(tmp_path, rows="arrival")


def test_float64_that_float32_cannot_tell_apart_is_not_stored():
    times = 1.7e9 + 0.03 * np.arange(9)
    data = FLAT | {"episode_ends": [9], "constant": np.full(9, 0.1), "reward": np.full(9, 0.3)}
    data["reward"][0] = 0.1 + 0.2
    with pytest.warns(UserWarning, match=r"'time' runs from 17.*skip=\['time'\]"):
        assert held(*datasets.load(data | {"time": times})).extras.keys() == {"constant"}
    with pytest.raises(ValueError, match="'obs' runs from .*jax_enable_x64"):
        datasets.load(data | {"obs": times})


@pytest.mark.parametrize(
    ("obs", "key"),
    [({"a/b": 0, "a": {"b": 1}}, "obs/a/b"), ({1: 0, "1": 1}, "obs/1"), ({"": 0, "a": 1}, "obs/")],
)
def test_keys_that_would_lose_a_leaf_are_named(obs, key):
    def filled(x):
        return {key: filled(value) for key, value in x.items()} if isinstance(x, dict) else [x]

    with pytest.raises(ValueError, match=f"The key '{key}'"):
        datasets.load([{"obs": filled(obs)}])
    assert held(*datasets.load([{"obs": {".": [3]}}])).obs["."].tolist() == [3]


@pytest.mark.slow
@pytest.mark.parametrize("version", [2, 3])
def test_a_diffusion_policy_store_loads_through_zarr(tmp_path, version):
    root = zarr.open_group(path := tmp_path / "it's.zarr", mode="w", zarr_format=version)
    arrays = {"data/img": np.ones((9, 4, 4)), "data/state": FLAT["obs"], "data/action": np.ones(9)}
    for name, x in (arrays | {"meta/episode_ends": np.array([3, 5, 9])}).items():
        root.create_array(name, data=x, chunks=(2, *x.shape[1:]))
    with pytest.raises(ValueError, match="zarr store") as caught:
        datasets.load(path)
    store = eval(str(caught.value).partition("Pass ")[2].removesuffix(" in its place."))
    steps = held(*datasets.load(store, fields={"obs": ["img", "state"]}, episodes=[1, 2]))
    assert_same(steps.obs, {"img": np.ones((6, 4, 4)), "state": FLAT["obs"][3:]})
    assert np.flatnonzero(steps.truncated).tolist() == [1, 5]
    assert held(*datasets.load(store, fields={"obs": "data/state"})).action.shape == (9,)


def test_a_zarr_array_that_names_the_pickle_codec_is_never_read(tmp_path):
    root = zarr.open_group(tmp_path, mode="w", zarr_format=2)
    root.create_array("obs", data=FLAT["obs"], compressors=None)
    path = tmp_path / "obs/.zarray"
    path.write_text(
        path.read_text().replace('"compressor": null', '"compressor": {"id": "pickle"}')
    )
    with pytest.raises(ValueError, match="pickle"):
        datasets.load(zarr.open(tmp_path, mode="r"))


def test_a_dataframe_may_hold_arrays_text_and_an_index():
    steps = join(EPISODES)
    frame = pd.DataFrame({name: list(x) for name, x in layouts.transitions(steps).items()})
    frame = frame.assign(
        terminated=steps.terminated, task="lift", episode=np.repeat([*"abc"], [3, 2, 4])
    )
    assert_loads_all(frame.set_index("episode"), fields={"extras": None})
    assert_loads_all([x for _, x in frame.groupby("episode")], fields={"extras": None})
    assert datasets.episodes(frame)["task"].tolist() == ["lift"] * 3


def test_memory_mapped_arrays_load(tmp_path):
    arrays = layouts.transitions(join(EPISODES)) | {"terminated": join(EPISODES).terminated}
    for name, x in arrays.items():
        np.save(tmp_path / name, x)
    assert_loads_all({name: np.load(tmp_path / f"{name}.npy", "r") for name in arrays})


def test_more_steps_than_one_env_holds_get_the_true_limit(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("obs", (600_000_000,), np.uint8, chunks=(1000,))
    with pytest.raises(MemoryError, match="600,000,000 steps.*536,870,912 for each env.*num_envs"):
        datasets.load(tmp_path / "a.h5")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces RLIMIT_DATA.")
@pytest.mark.parametrize("megabytes", [1400, 2500])
def test_a_limit_on_the_process_gives_a_memory_error(tmp_path, megabytes):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("obs", (megabytes, 10**6), np.uint8, chunks=(1, 10**6))
    program = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_DATA, (1_500_000_000,) * 2);"
        "from jaxreplay import datasets; datasets.load(sys.argv[1], time_limit=100)"
    )
    result = subprocess.run([sys.executable, "-c", program, tmp_path / "a.h5"], capture_output=True)
    assert result.stderr.splitlines()[-1].startswith(b"MemoryError")
    assert b"datasets.open" in result.stderr
