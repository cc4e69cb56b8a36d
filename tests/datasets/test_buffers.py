"""Buffers and saves as sources, and merging."""

import dataclasses
import json
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay
from jaxreplay import (
    Buffer,
    EpisodeHook,
    Frames,
    Priority,
    ShardedBuffer,
    StatefulBuffer,
    Step,
    StepId,
    Steps,
    Transitions,
    Uniform,
    Weighted,
    Windows,
    datasets,
)
from tests.datasets.layouts import episode, gymnasium_episode, join
from tests.datasets.toy import Scripted, assert_same, expected, held, play
from tests.model import CONFIGS, Model, Pure
from tests.model.driving import Operation, apply


def filled(buffer, count=13):
    """Two envs of the toy, whose rings have wrapped and whose last episodes are open."""
    steps = jax.tree.map(lambda *xs: np.stack(xs, 1), *(play(Scripted(e), count) for e in range(2)))
    return buffer, buffer.extend(buffer.init(jax.tree.map(lambda x: x[0, 0], steps)), steps)


def saved(folder, buffer, state):
    jaxreplay.save(folder, buffer, state)
    return folder


KINDS = {"pair": lambda _, *pair: pair, "stateful": lambda _, *x: StatefulBuffer(*x), "save": saved}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_steps_come_back_with_their_options_and_fresh_priorities(kind, tmp_path):
    view = (Transitions(2, gamma=0.5), Windows(2))
    old, state = filled(Buffer(16, 2, view=view, priority=Priority(0.5), return_to_go=0.9))
    state = old.update_priorities(state, StepId([0], [7]), [9.0])
    source = KINDS[kind](tmp_path, old, state)
    table = datasets.episodes(source)
    assert table["env"].tolist() == [0, 0, 0, 0, 1, 1, 1]
    assert table["start"].tolist() == [5, 7, 8, 10, 5, 7, 10]
    assert table["length"].tolist() == [2, 1, 2, 3, 2, 3, 3]
    buffer, state = datasets.load(source)
    assert buffer == old
    for env in range(2):
        assert_same(held(buffer, state, env), expected(13, env, keep=8))
    assert len(np.unique(buffer.contents(state).probability)) == 1
    buffer, state = datasets.load(source, episodes=[4, 5], num_envs=None, view=Steps())
    assert (buffer.view, buffer.capacity, buffer.priority) == (Steps(), 5, old.priority)
    assert_same(held(buffer, state), jax.tree.map(lambda x: x[5:10], expected(13, 1)))


@pytest.mark.parametrize("kind", ["pair", "save"])
@pytest.mark.parametrize(
    "name", [name for name in CONFIGS if "stack" in name or "plain" in name or name == "hooks"]
)
@pytest.mark.slow
def test_random_histories_come_back_as_they_were_added(name, kind, tmp_path):
    config = CONFIGS[name]
    subject, model = Pure(config.buffer, config.example), Model(config)
    for seed in range(4):
        apply(subject, model, Operation("extend", seed, active=0.8))
    source = KINDS[kind](tmp_path, config.buffer, subject.state)
    options = {"view": Steps(), "sampler": None, "on_episode_end": (), "normalize": None}
    buffer, state = datasets.load(source, num_envs=None, frames=None, return_to_go=None, **options)
    records = [record for stream in model.streams for record in stream.held]
    got = held(buffer, state)
    want = [x.given if model.plain else (x.given.obs, x.given.next_obs) for x in records]
    assert_same(
        got if model.plain else (got.obs, got.next_obs), jax.tree.map(lambda *x: np.stack(x), *want)
    )


@pytest.mark.parametrize("kind", KINDS)
def test_keys_odd_dtypes_and_plain_items_come_back(kind, tmp_path):
    items = {"key": jax.random.split(jax.random.key(0), 3), "x": jnp.arange(3, dtype=jnp.bfloat16)}
    old = Buffer(8)
    state = old.extend(old.init(jax.tree.map(lambda x: x[0], items)), items)
    buffer, state = datasets.load(KINDS[kind](tmp_path, old, state))
    data = buffer.contents(state).data
    assert jax.tree.map(lambda a, b: bool((a == b).all()) and a.dtype == b.dtype, data, items) == {
        "key": True,
        "x": True,
    }


@pytest.mark.slow
def test_hooks_run_once_for_each_episode(tmp_path):
    hook = EpisodeHook(lambda steps, mask: steps.replace(reward=2 * steps.reward), 4)
    old, state = filled(Buffer(64, 2, on_episode_end=hook))
    want = expected(13, 1)
    assert_same(held(*datasets.load((old, state)), 1).reward, 2 * want.reward)
    with pytest.raises(ValueError, match="had on_episode_end=.*Pass on_episode_end="):
        datasets.load(saved(tmp_path, old, state))
    assert_same(held(*datasets.load(tmp_path, on_episode_end=hook), 1).reward, 2 * want.reward)
    file = {name: x for name, x in want._asdict().items() if x is not None}
    merged = held(*datasets.merge((old, state), file, num_envs=None))
    assert_same(merged.reward[13:], np.tile(2 * want.reward, 2))


@pytest.mark.slow
def test_a_save_names_only_this_packages_options(tmp_path):
    saved(tmp_path, *filled(Buffer(16, 2, sampler=Weighted(lambda row: row.data.reward))))
    assert len(datasets.episodes(tmp_path)["index"]) == 7
    with pytest.raises(ValueError, match="had sampler=Weighted"):
        datasets.load(tmp_path)
    assert datasets.load(tmp_path, priority=Priority())[0].priority == Priority()
    file = tmp_path / json.loads((tmp_path / "manifest.json").read_text())["files"][-1]["name"]
    file.write_bytes(file.read_bytes()[:-1] + b"\xff")
    with pytest.raises(ValueError, match=f"{file.name} is damaged"):
        datasets.episodes(tmp_path)


FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.slow
@pytest.mark.parametrize("folder", sorted(x.parent for x in FIXTURES.rglob("manifest.json")))
def test_saves_of_every_version_give_what_load_gives(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    frames = Frames(manifest["stack"], stacked_input=True) if manifest.get("stack", 1) > 1 else None
    has_function = "<lambda>" in str(manifest.get("options"))
    options = {"sampler": Uniform()} if has_function else {}
    buffer, state = datasets.load(folder, frames=frames, **options)
    large = dataclasses.replace(buffer, capacity=4 * buffer.capacity)
    loaded = jaxreplay.load(folder, large)
    for env in range(buffer.num_envs) if buffer.num_envs else [None]:
        want = held(large, large.end_episodes(loaded), env)
        assert_same(held(buffer, state, env), want)


@pytest.mark.slow
def test_a_sharded_buffer_stays_on_its_mesh():
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])
    source = filled(ShardedBuffer(Buffer(16, 2), mesh, "data"))
    buffer, state = datasets.load(source)
    assert buffer == ShardedBuffer(Buffer(16, 2), mesh, "data")
    assert_same(held(buffer, state, 1), expected(13, 1, keep=8))
    assert isinstance(datasets.load(source, device=jax.devices("cpu")[0])[0], Buffer)


def test_a_stateful_buffer_is_read_at_one_moment_while_a_thread_adds():
    replay = StatefulBuffer(Buffer(64), Step(obs=0))
    replay.add(Step(obs=0))
    done = threading.Event()

    def add():
        for t in range(1, 10**6):
            replay.add(Step(obs=t))
            if done.wait(0.0005):
                return

    (thread := threading.Thread(target=add)).start()
    try:
        obs = held(*datasets.load(replay)).obs
    finally:
        done.set()
        thread.join()
    assert obs.tolist() == list(range(obs[0], obs[0] + len(obs)))


EPISODES = [episode(i, 3, i == 1) for i in range(3)]


@pytest.mark.slow
def test_merge_joins_no_episodes_and_can_be_added_to():
    view = Transitions(3)
    online = Buffer(8, view=view)
    example = jax.tree.map(lambda x: x[0], EPISODES[0].replace(truncated=None))
    state = online.extend(online.init(example), EPISODES[0].replace(truncated=None))
    others = [gymnasium_episode(e) for e in EPISODES[1:]]
    buffer, state = datasets.merge((online, state), others, (online, state), capacity=20)
    assert buffer == Buffer(20, view=view)
    assert_same(held(buffer, state), join([*EPISODES, EPISODES[0]]))
    assert buffer.read(state, StepId([0] * 3, [1, 2, 3])).data.steps.tolist() == [2, 1, 3]
    assert buffer.size(buffer.add(state, example)) == 13


@pytest.mark.slow
def test_merge_keeps_envs_if_all_sources_agree():
    pair = filled(Buffer(16, 2))
    buffer, state = datasets.merge(pair, pair)
    assert (buffer.num_envs, buffer.capacity) == (2, 32)
    assert_same(held(buffer, state, 1), join([expected(13, 1, keep=8)] * 2))
    assert datasets.merge(pair, datasets.load(pair, num_envs=3))[0].num_envs is None


@pytest.mark.slow
def test_merge_names_what_differs():
    data = gymnasium_episode(EPISODES[0])
    pair = datasets.load([data], view=Windows(2))
    other = data | {"actions": data["actions"][:, :2], "cost": data["rewards"]}
    with pytest.raises(
        ValueError, match=r"0 and 1 .*action is float32\[3\] and float32\[2\].*cost"
    ):
        datasets.merge(pair, [other])
    with pytest.raises(ValueError, match=r"differ in view: Windows\(length=2\) and Steps.*view="):
        datasets.merge(pair, datasets.load([data]))
    assert datasets.merge(pair, datasets.load([data]), view=Windows(3))[0].view == Windows(3)
    with pytest.raises(TypeError, match="at least one"):
        datasets.merge()
    with pytest.raises(TypeError, match=r"pass \(buffer, state\)"):
        datasets.merge(*pair)
    with pytest.raises(ValueError, match="time_limit says how to read another tool's"):
        datasets.load(pair, time_limit=2)
    assert held(*datasets.load(datasets.load([other]), fields={"extras": None})).extras is None
