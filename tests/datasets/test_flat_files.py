"""D4RL and .npz files: clean, messy and ambiguous."""

import pickle
import sys

import h5py
import jax
import numpy as np
import pytest

from jaxreplay import Episodes, Frames, Transitions, datasets
from jaxreplay.datasets import _columns, _placement
from tests.datasets.toy import assert_same, d4rl_arrays, expected, held

CLEAN = d4rl_arrays()
DONE = CLEAN["terminals"] | CLEAN["timeouts"]


def write(path, arrays):
    if path.suffix.lower() == ".npz":
        with path.open("wb") as file:
            np.savez_compressed(file, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


@pytest.fixture
def load(tmp_path):
    """Loads the clean arrays with some changed, or taken out by `None`."""

    def load(changes=None, name="data.npz", **options):
        arrays = {n: x for n, x in (CLEAN | (changes or {})).items() if x is not None}
        return datasets.load(write(tmp_path / name, arrays), **options)

    return load


def renamed(**names):
    return dict.fromkeys(names) | {new: CLEAN[old] for old, new in names.items()}


MESSY = {
    "clean": {},
    "64 bits": {n: x.astype(np.int64 if n == "actions" else np.float64) for n, x in CLEAN.items()},
    "mixed widths": {"next_observations": CLEAN["next_observations"].astype(np.float16)},
    "big-endian": {"observations": CLEAN["observations"].astype(">f4")},
    "columns": {n: CLEAN[n][:, None] for n in ("rewards", "terminals", "timeouts")},
    "a flag for each agent": {"terminals": np.tile(CLEAN["terminals"][:, None], 3)},
    "integer rewards": {"rewards": CLEAN["rewards"].astype(int)},
    "no timeouts": {"timeouts": None},
    "both flags at once": {"timeouts": DONE},
    "dones and timeouts": {"terminals": None, "dones": DONE},
    "dones and terminals": {"timeouts": None, "dones": DONE},
    "starts": {"timeouts": None, "episode_starts": np.roll(DONE, 1)},
    "other names": renamed(observations="Obs", next_observations="next_obs", rewards="rew"),
    "states": renamed(observations="states", next_observations="next_states"),
}


@pytest.mark.parametrize("name", ["data.hdf5", "data.npz"])
@pytest.mark.parametrize("kind", MESSY)
def test_messy_files_load_like_clean_ones(load, kind, name):
    buffer, state = load(MESSY[kind], name)
    steps = held(buffer, state)
    assert_same(steps, expected(12))
    assert (buffer.capacity, buffer.num_envs) == (12, None)
    assert [x.dtype for x in steps[:3]] == [np.float32, np.int32, np.float32]


@pytest.mark.parametrize("name", ["DATA.HDF5", "data.H5", "data.NPZ", "no extension"])
def test_the_extension_does_not_matter(load, name):
    assert_same(held(*load(name=name)), expected(12))


def test_without_next_observations_none_are_made_up(load):
    assert_same(held(*load({"next_observations": None})), expected(12).replace(next_obs=None))


@pytest.mark.parametrize("name", ["data.hdf5", "data.npz"])
def test_extra_groups_become_extras(load, name):
    more = {"infos/qpos": np.arange(24.0).reshape(12, 2), "state": np.arange(12)}
    steps = held(*load(more, name))
    extras = {"infos": {"qpos": more["infos/qpos"]}, "state": more["state"]}
    assert_same(steps, expected(12).replace(extras=extras))
    assert_same(held(*load(more, name, skip=["infos", "state"])), expected(12))
    assert_same(held(*load(more, name, fields={"extras": None})), expected(12))


@pytest.mark.filterwarnings("error")
def test_d4rl_metadata_is_not_steps(load):
    more = {"metadata/algorithm": "SAC", "metadata/policy/bias": np.zeros(12)}
    assert_same(held(*load(more, "data.hdf5")), expected(12))


@pytest.mark.parametrize(
    ("array", "reason"),
    [
        (np.array(["text"] * 12), "not numbers"),
        (np.arange(5), r"shape \(5,\)"),
        (np.full(12, 2**40), "jax_enable_x64"),
        (np.full(12, 1e300), "jax_enable_x64"),
    ],
)
def test_an_extra_that_cannot_be_kept_is_named(load, array, reason):
    with pytest.warns(UserWarning, match=rf"'odd' .*{reason}.*skip=\['odd'\]") as caught:
        assert_same(held(*load({"odd": array})), expected(12))
    assert caught[0].filename == __file__


class Trap:
    """Makes a file if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_nothing_is_unpickled(load, tmp_path):
    trap = Trap(tmp_path / "sprung")
    with pytest.warns(UserWarning, match="'infos' holds pickled"):
        load({"infos": np.array([trap] * 12)})
    with pytest.raises(ValueError, match="'observations' holds pickled"):
        load({"observations": np.array([trap] * 12)})
    (tmp_path / "pickle.npz").write_bytes(pickle.dumps(trap))
    with pytest.raises(ValueError, match="looks like a pickle"):
        datasets.load(tmp_path / "pickle.npz")
    assert not trap.path.exists()


ONLY_DONES = {"terminals": None, "timeouts": None, "dones": DONE}
BARE = {"timeouts": None, "next_observations": None}


@pytest.mark.parametrize(
    ("changes", "message", "answer"),
    [
        (ONLY_DONES, "time_limit=", {"time_limit": 4}),
        (BARE, "time_limit=", {"time_limit": 4}),
        (
            {"obs": np.zeros(12)},
            "fields={'obs'",
            {"fields": {"obs": "observations"}, "skip": "obs"},
        ),
        (renamed(observations="x"), "fields={'obs'", {"fields": {"obs": "x"}}),
        (renamed(rewards="r"), r"\['r'\].*fields={'reward'", {"fields": {"reward": "r"}}),
    ],
)
def test_an_ambiguity_names_the_argument_that_settles_it(load, changes, message, answer):
    with pytest.raises(ValueError, match=message):
        load(changes)
    steps = held(*load(changes, **answer))
    assert_same(steps.replace(next_obs=None), expected(12).replace(next_obs=None))


def test_flags_can_be_named(load):
    assert_same(held(*load(ONLY_DONES, fields={"terminated": "dones"})).terminated, DONE)
    assert not held(*load(ONLY_DONES, fields={"truncated": "dones"})).terminated.any()
    steps = held(*load(BARE, fields={"truncated": None}))
    assert np.flatnonzero(steps.truncated).tolist() == [11]


def test_time_limit_counts_from_the_last_end(load):
    steps = held(*load(BARE, time_limit=2))
    assert np.flatnonzero(steps.truncated).tolist() == [1, 4, 6, 11]
    assert_same(steps.terminated, CLEAN["terminals"])


def test_grouped_observations_and_vector_rewards(load):
    changes = {"observations": None, "next_observations": None, "rewards": np.ones((12, 2))}
    for name in ("observations", "next_observations"):
        changes |= {f"{name}/env": CLEAN[name][:, 0], f"{name}/rest": CLEAN[name][:, 1:]}
    steps = held(*load(changes, "a.h5"))
    assert_same(steps.next_obs["rest"], CLEAN["next_observations"][:, 1:])
    assert steps.reward.shape == (12, 2)


def test_part_of_a_group_brings_its_own_next_obs(load):
    changes = renamed(observations="obs/a", next_observations="next_obs/a") | {"obs/b": DONE}
    steps = held(*load(changes, fields={"obs": "obs/a", "extras": None}))
    assert_same(steps, expected(12))


@pytest.mark.slow
def test_an_unmarked_join_is_cut(load):
    changes = {"timeouts": np.zeros(12)}
    assert_same(held(*load(changes)), expected(12))
    assert np.flatnonzero(held(*load(changes, jumps="keep")).truncated).tolist() == [11]
    kept = [held(*load(changes, jumps="keep", frames=frames)) for frames in (None, Frames())]
    assert_same(*kept)


def test_nan_is_no_jump(load):
    changes = {n: CLEAN[n] * np.float32([np.nan, 1, 1]) for n in CLEAN if "observations" in n}
    assert_same(held(*load(changes)).truncated, expected(12).truncated)


def test_shuffled_rows_serve_single_steps_and_are_ambiguous_beyond(load):
    backwards = {name: x[::-1] for name, x in CLEAN.items()}
    steps = held(*load(backwards))
    assert np.flatnonzero(steps.truncated).tolist() == [5, 11]  # The timeout, and the last row.
    assert_same(steps.next_obs, backwards["next_observations"])
    for options in ({"view": Transitions(n_step=2)}, {"return_to_go": 0.0}):
        with pytest.raises(ValueError, match="jumps='cut'"):
            load(backwards, **options)
    steps = held(*load(backwards, jumps="cut"))
    assert (steps.terminated | steps.truncated).all()


def test_options_reach_the_buffer_and_the_last_episode_is_drawn(load):
    buffer, state = load(view=Episodes(4), return_to_go=1.0, capacity=20)
    assert (buffer.capacity, buffer.num_anchors(state)) == (20, 5)
    returns = buffer.contents(state).return_to_go[:12]
    assert returns.tolist() == [6, 5, 3, 50, 39, 27, 14, 21, 63, 32, 83, 42]


def test_frames_need_a_slot_for_each_episode(load):
    with pytest.raises(ValueError, match="capacity=15 .* at least 16"):
        load(frames=Frames(2), capacity=15)


def test_whole_episodes_are_shared_out_in_blocks(load, monkeypatch):
    monkeypatch.setattr(_placement, "_BLOCK_BYTES", 200)
    monkeypatch.setattr(_columns, "_BLOCK_BYTES", 30)
    buffer, state = load({"timeouts": None}, num_envs=2, frames=Frames())
    assert buffer.capacity == 2 * (6 + 3 - 1)  # The fuller env has 6 steps in 3 episodes.
    for env, rows in enumerate([[0, 1, 2, 7, 8, 9], [3, 4, 5, 6, 10, 11]]):
        want = jax.tree.map(lambda x, rows=rows: x[rows], expected(12))
        assert_same(held(buffer, state, env), want)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"rewards": np.zeros(11)}, {}, "'rewards': 11"),
        ({"terminals": np.full(12, 0.5)}, {}, "'terminals' should hold flags.*0.5"),
        ({"terminals": np.eye(12, 2)}, {}, "'terminals' has shape .* columns differ"),
        ({"actions": np.full(12, 2**40)}, {}, "'actions' holds 1099511627776.*jax_enable_x64"),
        ({"next_observations": np.zeros((12, 2))}, {}, r"\(3,\).*\(2,\)"),
        ({"rewards": None, "rewards/a": np.zeros(12)}, {}, "'rewards' is a group"),
        ({name: x[:0] for name, x in CLEAN.items()}, {}, "no steps"),
        ({}, {"capacity": 11}, "at least 12"),
        ({}, {"fields": {"observation": "observations"}}, "none of"),
        ({}, {"fields": {"obs": "pixels"}}, "'pixels', but the file has only observations"),
        ({}, {"skip": "infos"}, "skip names 'infos'"),
        ({}, {"time_limit": 0}, "time_limit"),
        ({}, {"jumps": True}, "jumps"),
    ],
)
def test_bad_input_is_named(load, changes, options, message):
    with pytest.raises(ValueError, match=message):
        load(changes, **options)


@pytest.mark.parametrize("name", ["data.hdf5", "data.npz"])
def test_a_file_cut_short_is_named(tmp_path, name):
    path = write(tmp_path / name, CLEAN)
    path.write_bytes(path.read_bytes()[:700])
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        datasets.load(path)


def test_what_is_no_dataset_is_refused(tmp_path):
    (tmp_path / "steps.csv").write_text("obs,reward\n")
    (tmp_path / "notes.txt").write_text("obs,reward\n")
    with pytest.raises(ValueError, match=r"pandas.read_csv\('.*steps.csv'\)"):
        datasets.load(tmp_path / "steps.csv")
    for path in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(ValueError, match="is not a Minari dataset"):
            datasets.load(path)
    with pytest.raises(FileNotFoundError, match="absent.npz"):
        datasets.load(tmp_path / "absent.npz")
    with pytest.raises(TypeError, match="path must be"):
        datasets.load(7)


def test_a_missing_package_names_the_extra(tmp_path, monkeypatch):
    path = write(tmp_path / "data.hdf5", CLEAN)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match=r"h5py.*\.\[datasets\]"):
        datasets.load(path)
