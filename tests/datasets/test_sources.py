"""Several sources at once, their tasks, and `add_to`."""

import jax
import numpy as np
import pytest

from jaxreplay import (
    Buffer,
    Closed,
    Episodes,
    Frames,
    Offload,
    Rate,
    StatefulBuffer,
    Step,
    Transitions,
    Weighted,
    datasets,
    load,
    save,
)
from jaxreplay.datasets._readers import npz
from tests.datasets import lerobot
from tests.datasets.layouts import write_parquet
from tests.datasets.lerobot import CAMERA, X265, numbers_of
from tests.datasets.test_open import DATA, assert_draws_alike, open_files
from tests.datasets.toy import assert_same, held

TASKS = ["fold", "wipe", "fold", "stack", "wipe", "stack"]


@pytest.fixture(scope="module")
def robots(tmp_path_factory):
    a, b = tmp_path_factory.mktemp("a"), tmp_path_factory.mktemp("b")
    lerobot.write(a, 2, TASKS[:3])
    lerobot.write(b, 3, TASKS[3:], first=100, codec="libx265", options=X265 | {"g": "2"})
    lerobot.edit_info(b, splits={"other": "0:1"})
    return a, b


def test_the_joint_table(robots):
    table = datasets.episodes(*robots)
    assert table["index"].tolist() == [*range(6)] and table["task"].tolist() == TASKS
    assert table["source"].tolist() == [0, 0, 0, 1, 1, 1]
    assert np.flatnonzero(table["split/other"]).tolist() == [3]
    table = datasets.episodes([{"obs": [1, 2], "reward": [1, 2]}], robots[0])
    np.testing.assert_array_equal(table["return"], [3, np.nan, np.nan, np.nan])
    assert table["task"].tolist() == ["", *TASKS[:3]]


@pytest.mark.slow
def test_a_weighted_mixture_has_each_rows_frame_and_instruction(robots):
    sampler = Weighted(lambda row: 3.0 - 2 * row.data.extras["source"])
    replay = datasets.open(*robots, episode_extras=["source", "index"], sampler=sampler)
    stored = replay.contents(fields=["extras"])
    assert stored.probability[stored.data.extras["source"] == 0].sum() == pytest.approx(0.75)
    texts = datasets.tasks(*robots)
    assert texts == datasets.tasks(replay) == ["fold", "wipe", "stack"]
    data = jax.device_get(replay.sample(256).data)
    state = data.obs["observation.state"][:, 0].astype(int)
    assert len(set(state)) == 32
    assert_same(numbers_of(data.obs[CAMERA]), state)
    assert_same(data.extras["source"], state // 100)
    assert [texts[i] for i in data.extras["task_index"]] == [TASKS[i] for i in data.extras["index"]]


@pytest.mark.slow
def test_merge_chooses_from_the_joint_table_and_renumbers_tasks(robots, tmp_path):
    steps = held(*datasets.merge(*robots, episodes=[3, 4], skip=CAMERA))
    assert steps.obs["observation.state"].ravel().tolist() == [*range(100, 112)]
    assert steps.extras["task_index"].tolist() == [2] * 5 + [1] * 7
    pairs = [datasets.load(x, episodes=[0], skip=CAMERA) for x in robots]
    assert held(*datasets.merge(*pairs)).extras["task_index"].tolist() == [0] * 5 + [2] * 5
    save(tmp_path, *pairs[0])
    with pytest.raises(ValueError, match="Source 0 has a task_index but no texts"):
        datasets.merge(tmp_path, pairs[1])
    with pytest.raises(ValueError, match="Source 1 has no texts"):
        datasets.tasks(robots[0], tmp_path)
    with pytest.raises(ValueError, match="skip names 'nothing', but no source"):
        datasets.merge(*robots, skip="nothing")


@pytest.mark.slow
def test_open_draws_what_merge_draws():
    sources, options = (DATA[:1], DATA[1:], DATA), {"view": Transitions(2), "episodes": [0, 2, 4]}
    assert_draws_alike(datasets.open(*sources, **options), datasets.merge(*sources, **options))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["npz", "parquet"])
def test_open_files_do_not_grow_with_the_sources(tmp_path, monkeypatch, kind):
    passes, pieces = [], npz._pieces
    monkeypatch.setattr(npz, "_pieces", lambda *x: passes.append(x[0].path) or pieces(*x))
    paths = [tmp_path / f"{i}.{kind}" for i in range(8)]
    for i, path in enumerate(paths):
        obs = np.float32(10 * i + np.arange(10))[:, None].repeat(1100, 1)
        arrays = {"obs": obs, "action": obs[:, 0], "episode": np.zeros(10)}
        np.savez_compressed(path, **arrays) if kind == "npz" else write_parquet(path, arrays)
    replay = datasets.open(*paths)
    for _ in range(40):
        data = replay.sample(16).data
        assert (data.action == data.obs.T).all() and len(open_files(tmp_path)) <= 1
    assert len(passes) <= 6 * len(paths)  # Each is soon unpacked for good.


def example_of(source):
    return datasets.load(source)[1].example


@pytest.mark.slow
@pytest.mark.parametrize("offload", [None, Offload("obs/pixels")])
def test_add_to_ends_open_episodes_and_counts_as_a_starting_state(offload):
    buffer = Buffer(40, 2, view=Transitions(2), frames=Frames())
    example = example_of(DATA).replace(first=False)
    rate = Rate(1, min_size=8, slack=0, timeout=0)
    replay = StatefulBuffer(buffer, example, offload=offload, rate=rate)
    replay.add(jax.tree.map(lambda x: np.zeros((2, *np.shape(x)), np.result_type(x)), example))
    datasets.add_to(replay, DATA)
    want, got = datasets.load(DATA, num_envs=2), jax.device_get(replay.contents())
    for env in range(2):
        steps = jax.tree.map(lambda x, e=env: x[got.mask[:, e], e], got.data.replace(first=None))
        assert steps.truncated[0]
        assert_same(jax.tree.map(lambda x: x[1:], steps), held(*want, env))
    assert replay.sample(4).mask.all()
    with pytest.raises(TimeoutError):
        replay.sample(4)


def test_add_to_refuses_and_changes_nothing():
    replay = StatefulBuffer(Buffer(4), Step(obs=0))
    replay.add(Step(obs=9))
    with pytest.raises(ValueError, match="drop some of the 5 steps.*at least 5"):
        datasets.add_to(replay, [{"obs": [0, 1, 2, 3, 4]}])
    with pytest.raises(ValueError, match="source.action is given, but the example lacks it"):
        datasets.add_to(replay, [{"obs": [0], "action": [1]}])
    with pytest.raises(TypeError, match="add_to takes the arguments.*'capacity'"):
        datasets.add_to(replay, [{"obs": [0]}], capacity=3)
    assert (len(replay), replay.stats().episodes) == (1, 0)
    replay.close()
    with pytest.raises(Closed):
        datasets.add_to(replay, [{"obs": [0]}])


def _fragment(first, view=None):
    """An episode of six steps whose first three were evicted, and then a whole one of two."""
    buffer = Buffer(5, frames=Frames(3), **{"view": view} if view else {})
    steps = Step(first + np.arange(8), truncated=np.isin(np.arange(8), [5, 7]))
    return buffer, buffer.extend(buffer.init(Step(0, truncated=False)), steps)


def _rows(buffer, state):
    rows = jax.device_get(buffer.read(state, buffer.contents(state).id))
    return sorted(rows.data.obs[rows.mask].tolist())


@pytest.mark.slow
def test_merge_invents_no_stack_and_no_start(tmp_path):
    a, b, whole = _fragment(0), _fragment(10), [{"obs": [20], "truncated": [1]}]
    save(tmp_path, *a)
    assert _rows(*a) == [[3, 4, 5], [6, 6, 6], [6, 6, 7]]
    assert _rows(*datasets.merge(whole, tmp_path)) == [*_rows(*a), [20, 20, 20]]
    assert datasets.episodes(a, whole)["timestep"].tolist() == [3, 0, 0]
    buffer, state = datasets.merge(whole, a, view=Episodes(3), frames=None)
    assert (buffer.num_anchors(state), buffer.size(state)) == (2, 6)
    with pytest.raises(ValueError, match=r"starts of 2 .*t\['timestep'\] == 0.*num_envs=2"):
        datasets.merge(a, b)
    assert _rows(*datasets.merge(a, b, num_envs=2)) == _rows(*a) + _rows(*b)
    assert len(_rows(*datasets.merge(a, b, episodes=lambda t: t["timestep"] == 0))) == 4
    with pytest.raises(ValueError, match="to leave them out.$"):
        datasets.add_to(StatefulBuffer(*b), a)


@pytest.mark.slow
def test_shuffled_steps_are_never_read_together(tmp_path):
    order = np.random.default_rng(0).permutation(20)
    file = {"obs": order, "next_obs": order + 100, "reward": order * 1.0, "timeouts": order == 3}
    buffer, state = datasets.load(file, view=Transitions())
    save(tmp_path, buffer, state)
    three, key = Transitions(3), jax.random.key(0)
    replay = StatefulBuffer(buffer, state.example)
    added = StatefulBuffer(buffer, state.example)
    replay.load(tmp_path)
    datasets.add_to(added, file)
    replay.save(tmp_path / ".again")
    for call in (
        lambda: jax.jit(lambda x: buffer.sample(x, key, 2, view=three))(state),
        lambda: buffer.future(state, key, buffer.contents(state).id),
        lambda: buffer.shift(state, buffer.contents(state).id, 1),
        lambda: load(tmp_path / ".again", Buffer(20, view=three)),
        lambda: replay.sample(2, view=three),
        lambda: added.sample(2, view=three),
        lambda: datasets.merge((buffer, state), tmp_path, view=three),
        lambda: StatefulBuffer(*datasets.merge(replay)).sample(2, view=three),
    ):
        with pytest.raises(ValueError, match="jumps='cut'"):
            call()
    assert replay.sample(2).mask.all() and buffer.stats(state).episodes == 2
    buffer, state = datasets.load(tmp_path, jumps="cut", view=three)
    assert (buffer.sample(state, key, 64).data.steps == 1).all()
