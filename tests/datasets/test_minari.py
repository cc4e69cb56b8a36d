"""Datasets that Minari writes here and now, and exports that it reads."""

import json

import gymnasium
import h5py
import jax
import jax.numpy as jnp
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from jaxreplay import Buffer, Frames, Step, datasets
from tests.datasets.toy import Scripted, assert_same, expected, held, play

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:minari"),
    # Its DataCollector drops a temporary folder each time it makes a dataset.
    pytest.mark.filterwarnings("ignore:Implicitly cleaning up:ResourceWarning"),
]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


def collect(record_infos=False):
    collector = minari.DataCollector(Scripted(), record_infos=record_infos)
    play(collector, 12)
    with collector:
        return collector.create_dataset("toy/scripted-v0")


def filled(steps, num_envs=None):
    buffer = Buffer(64, num_envs)
    example = jax.tree.map(lambda x: x[0] if num_envs is None else x[0, 0], steps)
    return buffer, buffer.extend(buffer.init(example), steps)


def test_every_way_to_name_a_dataset(tmp_path):
    dataset, folder = collect(), tmp_path / "toy" / "scripted-v0"
    for source in ("toy/scripted-v0", dataset, folder, folder / "data/main_data.hdf5"):
        assert_same(held(*datasets.load(source)), expected(12))


def test_the_hdf5_file_alone_is_enough(tmp_path):
    collect()
    path = (tmp_path / "toy/scripted-v0/data/main_data.hdf5").rename(tmp_path / "main_data.hdf5")
    assert_same(held(*datasets.load(path)), expected(12))


def test_a_filtered_dataset_gives_its_own_episodes():
    steps = held(*datasets.load(collect().filter_episodes(lambda episode: len(episode) != 4)))
    assert steps.obs[:, 1].tolist() == [0, 0, 0, 2, 3, 3, 4, 4]


def test_an_unknown_id_is_not_downloaded():
    with pytest.raises(FileNotFoundError, match="minari download toy/absent-v0"):
        datasets.load("toy/absent-v0")


def test_a_damaged_dataset_is_named(tmp_path):
    collect()
    (tmp_path / "toy/scripted-v0/data/main_data.hdf5").write_bytes(b"cut")
    for source in ("toy/scripted-v0", tmp_path / "toy/scripted-v0"):
        with pytest.raises(ValueError, match="scripted-v0.* is damaged"):
            datasets.load(source)


def test_infos_survive_there_and_back():
    original = collect(record_infos=True)
    buffer, state = datasets.load(original)
    clock = expected(12).obs[:, 2]
    extras = {"infos": {"clock": clock}, "next_infos": {"clock": clock + 1}}
    assert_same(held(buffer, state), expected(12).replace(extras=extras))
    copy = datasets.to_minari("toy/copy-v0", buffer, state, env=Scripted(), author="A")
    assert (copy.action_space, copy.storage.metadata["author"]) == (spaces.Discrete(2), {"A"})
    for a, b in zip(minari.load_dataset("toy/copy-v0"), original, strict=True):
        assert_same(vars(a), vars(b))


def test_text_is_left_out_on_request_and_an_unflagged_episode_ends():
    episode = EpisodeBuffer(
        observations={"mission": ["go"] * 3, "at": np.float32([0, 1, 0])},
        actions=[0, 1],
        rewards=[1.0, 2.0],
        terminations=[False] * 2,
        truncations=[False] * 2,
    )
    space = spaces.Dict(mission=spaces.Text(5), at=spaces.Box(0, 1, ()))
    minari.create_dataset_from_buffers(
        "text-v0", [episode] * 2, observation_space=space, action_space=spaces.Discrete(2)
    )
    with pytest.raises(ValueError, match=r"skip=\['observations/mission', 'next_obs"):
        datasets.load("text-v0")
    steps = held(
        *datasets.load("text-v0", skip=["observations/mission", "next_observations/mission"])
    )
    assert steps.next_obs["at"].tolist() == [1, 0, 1, 0]
    assert steps.truncated.tolist() == [False, True, False, True]


def test_export_lays_envs_end_to_end():
    envs = [play(Scripted(env), 12) for env in range(2)]
    datasets.to_minari("two-v0", *filled(jax.tree.map(lambda *xs: np.stack(xs, 1), *envs), 2))
    want = jax.tree.map(lambda *xs: np.concatenate(xs), expected(12, 0), expected(12, 1))
    assert_same(held(*datasets.load("two-v0")), want)


@pytest.mark.slow
def test_export_keeps_trees_images_and_odd_dtypes_exactly():
    images = np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
    obs = {"image": images, "pair": (np.arange(4).astype(jnp.bfloat16), np.arange(4) > 1)}
    steps = Step(
        obs=jax.tree.map(lambda x: x[:-1], obs),
        action=np.ones((3, 2), np.int8),
        reward=np.ones(3),
        next_obs=jax.tree.map(lambda x: x[1:], obs),
        continuation=np.full(3, 0.5),
        extras={"value": np.arange(3.0)},
    )
    space = spaces.Dict(
        image=spaces.Box(0, 255, (32, 32, 3), np.uint8),
        pair=spaces.Tuple([spaces.Box(-np.inf, np.inf, ()), spaces.Box(0, 1, (), bool)]),
    )
    datasets.to_minari("tree-v0", *filled(steps))
    assert minari.load_dataset("tree-v0").observation_space == space
    back = held(*datasets.load("tree-v0", fields={"continuation": "infos/continuation"}))
    want = steps.replace(extras={"infos": steps.extras})
    assert_same(back.replace(terminated=None, truncated=None), want)


@pytest.mark.parametrize(
    ("final_obs", "timesteps"),
    [
        ("repeat", [[0, 1, 2, 2], [0, 1, 2, 3, 3], [0, 0], [0, 1, 1], [0, 0]]),
        ("drop_step", [[0, 1, 2, 2], [0, 1, 2, 3], [0, 0], [0, 1, 1]]),
    ],
)
def test_export_without_next_obs_needs_a_choice(final_obs, timesteps):
    buffer, state = filled(play(Scripted(), 11).replace(next_obs=None))
    with pytest.raises(ValueError, match="final_obs="):
        datasets.to_minari("short-v0", buffer, state)
    dataset = datasets.to_minari("short-v0", buffer, state, final_obs=final_obs)
    assert [episode.observations[:, 2].tolist() for episode in dataset] == timesteps
    assert [len(episode) + 1 for episode in dataset] == [len(t) for t in timesteps]
    assert dataset[1].truncations[-1]


def test_a_bad_export_writes_nothing(tmp_path):
    steps = play(Scripted(), 12)
    buffer, state = filled(steps)
    with pytest.raises(ValueError, match="dataset_id must"):
        datasets.to_minari("no version", buffer, state)
    with pytest.raises(ValueError, match=r"observation_space has the shapes \(4,\)"):
        datasets.to_minari("bad-v0", buffer, state, env=gymnasium.spec("CartPole-v1"))
    with pytest.raises(ValueError, match="no steps"):
        datasets.to_minari("bad-v0", buffer, buffer.init(jax.tree.map(lambda x: x[0], steps)))
    with pytest.raises(ValueError, match="action and reward"):
        datasets.to_minari("bad-v0", Buffer(1), Buffer(1).init(0))
    with pytest.raises(ValueError, match="not the next step's obs"):
        datasets.to_minari("bad-v0", *filled(steps.replace(next_obs=steps.obs)))
    assert not list(tmp_path.iterdir())


CALLS = []


def make_env():
    CALLS.append(None)
    return Scripted()


def without_a_space(tmp_path, data_format):
    """A dataset whose action space Minari would take from an env that a function makes."""
    options = {"data_format": data_format, "action_space": Scripted.action_space}
    datasets.to_minari("toy-v0", *filled(play(Scripted(), 12)), **options)
    file = tmp_path / "toy-v0/data/metadata.json"
    metadata = json.loads(file.read_text())
    del metadata["action_space"]
    spec = {"id": "Toy-v0", "entry_point": f"{__name__}:make_env", "additional_wrappers": []}
    file.write_text(json.dumps(metadata | {"env_spec": json.dumps(spec)}))
    CALLS.clear()
    return file.parent


def test_the_env_that_the_metadata_names_is_never_built(tmp_path):
    assert_same(held(*datasets.load(without_a_space(tmp_path, "hdf5"))), expected(12))
    assert not CALLS


def test_tables_without_a_space_load_only_if_trusted(tmp_path):
    folder = without_a_space(tmp_path, "arrow")
    with pytest.raises(ValueError, match=r"lacks a space.*trust.*minari.MinariDataset\("):
        datasets.load(folder)
    assert not CALLS
    assert_same(held(*datasets.load(minari.MinariDataset(folder))), expected(12))


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_metadata_may_have_a_byte_order_mark(tmp_path, data_format):
    datasets.to_minari("toy-v0", *filled(play(Scripted(), 12)), data_format=data_format)
    file = tmp_path / "toy-v0/data/metadata.json"
    file.write_text(file.read_text(), encoding="utf-8-sig")
    assert_same(held(*datasets.load("toy-v0")), expected(12))
    assert datasets.episodes("toy-v0")["id"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("varied", [True, False])
def test_jpeg_images_are_decoded_as_minari_does(varied):
    images = np.random.default_rng(0).integers(256 if varied else 1, size=(3, 32, 40, 3))
    episode = EpisodeBuffer(
        observations=images.astype(np.uint8),
        actions=[0, 1],
        rewards=[1.0, 2.0],
        terminations=[False, True],
        truncations=[False] * 2,
    )
    space = spaces.Box(0, 255, (32, 40, 3), np.uint8)
    dataset = minari.create_dataset_from_buffers(
        "jpeg-v0", [episode] * 2, observation_space=space, action_space=spaces.Discrete(2)
    )
    steps = held(*datasets.load("jpeg-v0", episodes=[1]))
    assert_same(
        (steps.obs, steps.next_obs), (dataset[1].observations[:-1], dataset[1].observations[1:])
    )


@pytest.mark.parametrize(
    ("obs", "key"),
    [
        ({"a/b": 0, "a": {"b": 0}}, "a/b"),
        ({"a/b": 0}, "a/b"),
        ({".": 0}, r"'\.'"),
        ({"": 0}, "obs/"),
    ],
)
def test_export_names_a_key_that_a_file_cannot_hold(obs, key):
    steps = play(Scripted(), 3)
    obs = jax.tree.map(lambda _: steps.reward, obs)
    with pytest.raises(ValueError, match=f"The key .*{key}"):
        datasets.to_minari(
            "bad-v0", *filled(steps.replace(obs=obs, next_obs=None)), final_obs="repeat"
        )


def test_a_dataset_cannot_read_another_file(tmp_path):
    collect()
    (tmp_path / "private").write_bytes(b"abc")
    with h5py.File(tmp_path / "toy/scripted-v0/data/main_data.hdf5", "a") as file:
        file.create_dataset("episode_0/infos/x", (3,), "u1", external=tmp_path / "private")
    with pytest.raises(ValueError, match="'episode_0/infos/x' takes its values from another"):
        datasets.load("toy/scripted-v0")


@pytest.fixture(params=["arrow", "parquet"])
def table_format(request):
    return request.param


@pytest.mark.slow
def test_extras_in_a_table_format_come_back_as_from_hdf5(table_format):
    count = np.arange(12)
    extras = {
        "value": count / 2,
        "policy": {"logits": np.outer(count, [1.0, 2.0]), "greedy": count % 2 == 0},
        "pair": (count.astype(np.uint8), count.reshape(12, 1, 1)),
    }
    steps = play(Scripted(), 12).replace(extras=extras, continuation=np.full(12, 0.5))
    buffer, state = filled(steps)
    dataset = datasets.to_minari("table-v0", buffer, state, data_format=table_format)
    assert dataset[0].infos["value"].tolist() == [0, 0.5, 1, 0]
    datasets.to_minari("hdf5-v0", buffer, state)
    got, want = (held(*datasets.load(name)) for name in ("table-v0", "hdf5-v0"))
    assert_same(got, want)
    assert_same(got.extras["infos"], extras | {"continuation": steps.continuation})
    assert jax.tree.map(np.result_type, got) == jax.tree.map(np.result_type, want)


def test_infos_with_a_row_for_the_reset_are_not_padded(table_format):
    buffer, state = datasets.load(collect(record_infos=True))
    datasets.to_minari("table-v0", buffer, state, data_format=table_format)
    assert_same(held(*datasets.load("table-v0")), held(buffer, state))


def test_what_a_table_format_cannot_hold_is_refused(table_format):
    steps = play(Scripted(), 3).replace(reward=np.ones((3, 2)))
    with pytest.raises(ValueError, match="one reward per step.*'hdf5'"):
        datasets.to_minari("bad-v0", *filled(steps), data_format=table_format)
    buffer, column = Buffer(40_000), np.zeros(40_000)
    state = buffer.extend(buffer.init(Step(0.0, 0.0, 0.0)), Step(column, column, column))
    with pytest.raises(ValueError, match="32,768 steps or more.*'hdf5'"):
        datasets.to_minari("bad-v0", buffer, state, final_obs="repeat", data_format=table_format)


def test_an_episode_that_minari_reads_in_part_is_refused(table_format, monkeypatch):
    column, space = np.zeros(40_000), spaces.Box(0, 1, (), float)
    episode = EpisodeBuffer(
        observations=np.zeros(40_001),
        actions=column,
        rewards=column,
        terminations=column > 0,
        truncations=column > 0,
    )
    minari.create_dataset_from_buffers(
        "long-v0", [episode], observation_space=space, action_space=space, data_format=table_format
    )
    storage = type(minari.load_dataset("long-v0").storage)
    whole = storage.get_episodes

    def in_part(*args):  # As Minari before 0.6 reads an episode of over 32,768 rows.
        for read in whole(*args):
            names = ("actions", "rewards", "terminations", "truncations")
            part = {name: read[name][:32_767] for name in names}
            yield read | part | {"observations": read["observations"][:32_768]}

    monkeypatch.setattr(storage, "get_episodes", in_part)
    with pytest.raises(ValueError, match="of the 40,000 steps"):
        datasets.load("long-v0")


def test_a_failed_export_does_not_block_the_next(tmp_path, monkeypatch):
    buffer, state = filled(play(Scripted(), 12))
    with pytest.raises(ValueError, match="No storage implemented"):
        datasets.to_minari("again-v0", buffer, state, data_format="csv")
    create = minari.create_dataset_from_buffers

    def interrupted(*args, **kwargs):
        create(*args, **kwargs)
        assert not (tmp_path / "again-v0").exists()  # So a kill here blocks nothing either.
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(minari, "create_dataset_from_buffers", interrupted)
        datasets.to_minari("again-v0", buffer, state)
    assert not list(tmp_path.iterdir())
    assert datasets.to_minari("again-v0", buffer, state).id == "again-v0"
    with pytest.raises(ValueError, match="already exists"):
        datasets.to_minari("again-v0", *filled(play(Scripted(), 3)))
    assert list(minari.list_local_datasets()) == ["again-v0"]
    assert_same(held(*datasets.load("again-v0")), expected(12))


def test_an_episode_that_lacks_its_final_observation_is_named(tmp_path):
    collect()
    with h5py.File(tmp_path / "toy/scripted-v0/data/main_data.hdf5", "a") as file:
        file["episode_1/observations"] = file.pop("episode_1/observations")[:-1]
    with pytest.raises(ValueError, match=r"episode_1 lacks its final .*skip=\['episode_1'\]"):
        datasets.load("toy/scripted-v0")
    assert len(held(*datasets.load("toy/scripted-v0", skip="episode_1")).next_obs) == 8


def test_stacks_are_exported_as_they_were_added():
    stacks = np.array([[0, 0], [0, 1], [1, 2]])
    buffer, steps = Buffer(8, frames=Frames(2, stacked_input=True)), np.zeros(2)
    steps = Step(stacks[:2], steps, steps, next_obs=stacks[1:])
    state = buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], steps)), steps)
    assert_same(datasets.to_minari("stacks-v0", buffer, state)[0].observations, stacks)
