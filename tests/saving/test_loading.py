"""What a save holds, and what it loads into."""

import dataclasses
import itertools
import shutil
from pathlib import Path
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings

from jaxreplay import (
    Buffer,
    EpisodeHook,
    Frames,
    Normalize,
    Priority,
    Queue,
    Step,
    StepId,
    Transitions,
    Weighted,
    Windows,
    load,
    save,
)
from tests.model import CONFIGS, Model, Pure, apply, compare, examples, operations
from tests.model.features import covering

KEY = jax.random.key(0)


def counting(buffer, steps, start=0):
    return buffer.extend(buffer.init(Step(0)), Step(np.arange(start, start + steps)))


def held_obs(buffer, state):
    held = jax.device_get(buffer.contents(state))
    return held.data.obs[held.mask].tolist()


def files(folder):
    return {f.name: f.stat().st_ino for f in Path(folder).iterdir() if f.name != ".lock"}


@pytest.mark.parametrize("name", covering(CONFIGS))
@settings(max_examples=examples(2))
@given(history=operations())
@pytest.mark.slow
def test_a_resumed_run_is_the_unsaved_one_key_for_key(name, history, tmp_path_factory):
    config, folder = CONFIGS[name], tmp_path_factory.mktemp("save")
    resumed, unsaved = (Pure(config.buffer, config.example) for _ in range(2))
    model, twin = Model(config), Model(config)
    for operation in history:
        apply(resumed, model, operation)
        apply(unsaved, twin, operation)
        if operation.seed % 3 == 0:
            save(folder, config.buffer, resumed.state)
            resumed.state = load(folder, config.buffer)
            chex.assert_trees_all_equal(resumed.sample(1024), unsaved.sample(1024))
    compare(resumed, model)


@pytest.mark.parametrize(
    ("name", "other"),
    [("prioritized frames", 12), ("frames, sequences", 10), ("stacked input", 10)],
)
@settings(max_examples=examples(6))
@given(history=operations())
@pytest.mark.slow
def test_a_run_that_moves_between_two_capacities(name, other, history, tmp_path_factory):
    config, folder = CONFIGS[name], tmp_path_factory.mktemp("save")
    smaller = dataclasses.replace(config.buffer, capacity=other)
    following = itertools.cycle([dataclasses.replace(config, buffer=smaller), config])
    subject, model = Pure(config.buffer, config.example), Model(config)
    for operation in history:
        apply(subject, model, operation)
        if operation.kind in ("trim", "clear") or operation.seed % 4 == 0:
            save(folder, subject.buffer, subject.state, overwrite=True)
            model.load_into(next(following))
            subject.buffer, subject.state = model.buffer, load(folder, model.buffer)
            compare(subject, model)


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize(("steps", "held"), [(0, []), (5, range(5)), (10, range(5, 10))])
def test_saves_hold_the_newest_steps(steps, held, tmp_path):
    buffer = Buffer(5)
    save(tmp_path, buffer, counting(buffer, steps))
    assert held_obs(buffer, load(tmp_path, buffer)) == list(held)


@pytest.mark.slow
def test_a_second_save_leaves_no_trace_of_evicted_steps(tmp_path):
    buffer = Buffer(8)
    save(tmp_path, buffer, counting(buffer, 3))
    first = files(tmp_path)
    resumed = buffer.extend(load(tmp_path, buffer), Step(np.arange(3, 8)))
    chex.assert_trees_all_equal(
        *(buffer.sample(s, KEY, 32) for s in (resumed, counting(buffer, 8)))
    )
    save(tmp_path, buffer, counting(buffer, 13))
    assert held_obs(Buffer(20), load(tmp_path, Buffer(20))) == list(range(5, 13))
    assert first.keys() & files(tmp_path).keys() == {"manifest.json"}


@pytest.mark.slow
@pytest.mark.parametrize(("alpha", "chance"), [(1.0, 3 / 7), (2.0, 9 / 19)])
def test_the_largest_priority_survives_and_follows_alpha(alpha, chance, tmp_path):
    buffer = Buffer(4, priority=Priority(1.0, eps=0.0))
    state = buffer.update_priorities(counting(buffer, 2), StepId([0, 0], [0, 1]), [1.0, 3.0])
    save(tmp_path, buffer, state)
    other = Buffer(4, priority=Priority(alpha, eps=0.0))
    state = other.add(load(tmp_path, other), Step(2))
    assert other.contents(state).probability[2] == pytest.approx(chance)


def _is_odd(row):
    return row.data.obs % 2


def _goes_on(row):
    return ~row.data.truncated


def _chances(buffer, state):
    return buffer.contents(state).probability.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Weighted, lambda fn: Priority(1.0, eps=0.0, initial=fn)])
def test_masses_follow_a_new_function_unless_they_were_edited(kind, tmp_path):
    old, new = (Buffer(4, sampler=kind(fn)) for fn in (_goes_on, _is_odd))
    state = old.extend(old.init(Step(0, action=0)), Step(np.arange(4), action=np.arange(4)))
    first = StepId([0], [0])
    edits = {
        "updated": old.update_priorities(state, first, [1.0]),
        "written": old.write(state, first, action=[7]),
    }
    for name, saved in {"untouched": state, **edits}.items():
        save(tmp_path / name, old, saved)
        save(tmp_path / name, old, load(tmp_path / name, old))  # A resumed run remembers.
        expected = [0.25] * 4 if name in edits else [0, 0.5, 0, 0.5]
        assert _chances(new, load(tmp_path / name, new)) == pytest.approx(expected)

    refilled = old.extend(old.clear(edits["updated"]), Step(np.arange(4), action=np.arange(4)))
    save(tmp_path / "cleared", old, refilled)
    assert _chances(new, load(tmp_path / "cleared", new)) == pytest.approx([0, 0.5, 0, 0.5])


@pytest.mark.slow
def test_an_episode_that_was_ended_later_keeps_its_mass_under_the_same_function(tmp_path):
    buffer, other = (Buffer(4, sampler=Weighted(fn)) for fn in (_goes_on, lambda row: 1.0))
    steps = Step(np.arange(4), action=np.arange(4))
    for name, source, expected in (("same", buffer, [1 / 4] * 4), ("other", other, [1 / 3] * 3)):
        state = source.end_episodes(source.extend(source.init(Step(0, action=0)), steps))
        save(tmp_path / name, source, state)
        chances = _chances(buffer, load(tmp_path / name, buffer))
        assert chances[: len(expected)] == pytest.approx(expected)


@pytest.mark.slow
def test_a_save_of_version_3_keeps_its_masses_under_a_new_function(tmp_path):
    buffer = dataclasses.replace(FIXTURES_3["frames"], sampler=Queue(Weighted(_is_odd)))
    assert _chances(buffer, load(_fixture(3, tmp_path) / "frames", buffer))[:3] == [0.75, 0, 0.25]


@pytest.mark.slow
def test_loads_into_other_capacities_views_and_options(tmp_path):
    t = np.arange(10.0)
    steps = Step(t, reward=np.ones(10), truncated=t == 6, next_obs=np.where(t == 6, 99, t + 1))
    buffer = Buffer(8)
    save(tmp_path, buffer, buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], steps)), steps))
    other = Buffer(
        7,
        view=Windows(2),
        priority=Priority(),
        frames=Frames(),
        normalize=Normalize(),
        return_to_go=0.5,
        on_episode_end=(EpisodeHook(lambda steps, _: steps.replace(reward=-steps.reward), 4),),
    )
    state = load(tmp_path, other)
    held = jax.tree.map(lambda x: x[:6].tolist(), other.contents(state))
    assert held.data.next_obs == [5, 6, 99, 8, 9, 10]
    assert held.id.step == [4, 5, 6, 7, 8, 9]
    assert held.return_to_go[:3] == [1.75, 1.5, 1]
    assert held.probability == [0.5, 0.5, 0, 0, 0, 0]
    assert other.obs_stats(state)[0] == 6


FINISHED_ONLY = {
    "return_to_go": {"return_to_go": 0.5},
    "hook": {"on_episode_end": (EpisodeHook(lambda steps, _: steps, 4),)},
}


@pytest.mark.slow
@pytest.mark.parametrize("option", FINISHED_ONLY)
def test_a_queue_restarts_when_finished_episodes_become_its_anchors(option, tmp_path):
    """The queue counts from the newest anchor, which the option moves from step 5 to step 3."""
    plain = Buffer(8, sampler=Queue())
    finished = dataclasses.replace(plain, **FINISHED_ONLY[option])
    steps = Step(np.arange(6), reward=np.ones(6), terminated=np.arange(6) == 3)
    example = jax.tree.map(lambda x: x[0], steps)
    for source, target, expected in (
        (plain, finished, [0, 1, 2, 3]),
        (finished, plain, [0, 1, 2, 3]),
        (finished, finished, [3]),
    ):
        state = source.extend(source.init(example), steps)
        save(tmp_path, source, source.take(state, KEY, 3)[0], overwrite=True)
        batch = jax.device_get(target.take(load(tmp_path, target), KEY, 4)[1])
        assert batch.data.obs[batch.mask].tolist() == expected


@pytest.mark.slow
@pytest.mark.parametrize("broken", [6, 7, 8, None])
def test_frames_keep_a_next_obs_that_is_not_the_next_obs(broken, tmp_path):
    buffer, frames = Buffer(64, 2), Buffer(128, 2, frames=Frames())
    t = np.arange(12, dtype=np.float32)[:, None, None] + np.zeros((2, 2048), np.float32)
    next_obs, ends = t + 1, np.zeros((12, 2), bool)
    next_obs[3], ends[3] = 99, True
    if broken:
        next_obs[broken, 1, -1] = 99
    steps = Step(t, truncated=ends, next_obs=next_obs)
    state = buffer.extend(buffer.init(jax.tree.map(lambda x: x[0, 0], steps)), steps)
    save(tmp_path, buffer, state)
    assert len(list(tmp_path.glob("steps-*"))) == 12
    assert (frames.contents(load(tmp_path, frames)).data.next_obs[:12] == next_obs).all()


def test_unknown_returns_and_infinities_pass_the_debug_flags(tmp_path):
    buffer, step = Buffer(8, return_to_go=0.5), Step(np.inf, reward=1.0, terminated=False)
    state = buffer.add(buffer.init(step), step)
    with jax.debug_nans(True), jax.debug_infs(True):
        save(tmp_path, buffer, state)
        state = load(tmp_path, buffer)
    state = buffer.add(state, step.replace(terminated=True))
    assert buffer.contents(state).return_to_go[:2].tolist() == [1.5, 1]


@pytest.mark.parametrize("name", ["overwrite", "progress", "verify"])
def test_flags_must_be_booleans(name, tmp_path):
    with pytest.raises(TypeError, match=f"{name} must be True or False"):
        save(tmp_path, Buffer(8), counting(Buffer(8), 3), **{name: "False"})
    assert not list(tmp_path.iterdir())


def test_a_traced_state_is_refused(tmp_path):
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda state: save(tmp_path, Buffer(8), state))(counting(Buffer(8), 3))


class Point(NamedTuple):
    x: float


@pytest.mark.slow
def test_dtypes_and_structure_come_back(tmp_path):
    item = {
        "key": jax.random.key(3),
        "half": (jnp.array([np.nan, 1.5], jnp.bfloat16), None, [np.complex64(1j)]),
        "by number": {2: np.uint8(255), 1: True},
        "nothing": np.zeros((0, 2)),
    }
    buffer = Buffer(2)
    state = buffer.add(buffer.init(item), item)
    save(tmp_path / "a", buffer, state)

    def bits(state):
        data = buffer.contents(state).data
        data["key"] = jax.random.key_data(data["key"])
        return jax.tree.map(lambda x: (x.dtype, x.shape, np.asarray(x).tobytes()), data)

    assert bits(load(tmp_path / "a", buffer)) == bits(state)
    assert type(load(tmp_path / "a", buffer)) is type(state)

    save(tmp_path / "b", buffer, buffer.add(buffer.init(Point(0.0)), Point(2.0)))
    with pytest.raises(ValueError, match="Point.*example"):
        load(tmp_path / "b", buffer)
    assert buffer.contents(load(tmp_path / "b", buffer, Point(0.0))).data.x[0] == 2
    with pytest.raises(ValueError, match=r"item.x is float32\[\] in the save but int32"):
        load(tmp_path / "b", buffer, Point(0))
    with pytest.raises(ValueError, match="has 1 envs"):
        load(tmp_path / "a", Buffer(2, 2))


def test_progress_is_shown_on_request(tmp_path, capsys):
    buffer = Buffer(8)
    save(tmp_path, buffer, counting(buffer, 3), progress=True)
    load(tmp_path, buffer, progress=True)
    shown = capsys.readouterr().err
    assert "save: 100%" in shown and "load: 100%" in shown


FIXTURE = Buffer(
    8,
    2,
    view=Transitions(2, 0.5),
    priority=Priority(1.0, 1.0, 0.0),
    normalize=Normalize(),
    return_to_go=0.5,
)


def fixture_state(shift=0):
    """What the folders in tests/fixtures hold. They are never written again."""
    t = np.arange(6, dtype=np.float32)[:, None] + np.float32([0, 10])
    obs = {"x": t + shift, "image": np.broadcast_to(t[..., None], (6, 2, 3)).astype(np.uint8)}
    steps = Step(
        obs=obs,
        action=t.astype(np.int32),
        reward=np.ones_like(t),
        terminated=t == 3,
        truncated=t == 14,
        next_obs=jax.tree.map(lambda x: x + 1, obs),
        extras=(jnp.asarray(t, jnp.bfloat16),),
    )
    state = FIXTURE.init(jax.tree.map(lambda x: x[0, 0], steps))
    state = FIXTURE.extend(state, steps, mask=t != 15)
    return FIXTURE.update_priorities(state, StepId([0, 1], [2, 4]), [3.0, np.nan])


def _fixture(version, tmp_path):
    source = Path(__file__).parents[1] / "fixtures" / f"version_{version}"
    return shutil.copytree(source, tmp_path / "save")


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize("version", [1, 2])
def test_every_version_opens_whole_and_can_be_saved_over(version, tmp_path):
    folder = _fixture(version, tmp_path)
    state = load(folder, FIXTURE)
    held = FIXTURE.contents(state)
    assert held.data.obs["x"].T.tolist() == [[2, 3, 4, 5], [11, 12, 13, 14]]
    assert held.return_to_go[:, 1].tolist() == [1.875, 1.75, 1.5, 1]
    np.testing.assert_allclose(held.probability.T * 8, [[3, 1, 0, 0], [1, 1, 1, 1]], rtol=1e-6)

    def facts(state):
        stats = dataclasses.replace(FIXTURE.stats(state), nbytes=0)
        calls = FIXTURE.contents, FIXTURE.episode_stats, FIXTURE.obs_stats
        return [
            np.float64(x).round(5).tolist() for c in calls for x in jax.tree.leaves(c(state))
        ], stats

    np.testing.assert_equal(facts(state), facts(fixture_state()))
    save(folder, FIXTURE, state)
    np.testing.assert_equal(facts(load(folder, FIXTURE)), facts(state))


FIXTURES_3 = {
    "frames": Buffer(8, frames=Frames(3), sampler=Queue(Weighted(lambda row: row.data.reward))),
    "stacks": Buffer(8, frames=Frames(3, stacked_input=True)),
}


def fixture_3_state(name):
    """What the folders in tests/fixtures/version_3 and 4 hold. They are never written again."""
    obs = np.array([[7, 8, 9], [8, 9, 1], [9, 1, 2], [0, 0, 3], [0, 3, 4]])
    obs = obs if name == "stacks" else obs[:, -1]
    buffer, steps = FIXTURES_3[name], Step(obs, reward=np.float32([1, 1, 3, 0, 1]))
    state = buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], steps)), steps)
    return buffer.take(buffer.trim(state, last=3), KEY, 1)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "stacks", "chances", "taken"),
    [
        ("frames", [[9, 1, 2], [1, 2, 3], [2, 3, 4]], [3 / 4, 0, 1 / 4], 3),
        ("stacks", [[9, 1, 2], [0, 0, 3], [0, 3, 4]], [1 / 3] * 3, None),
    ],
)
@pytest.mark.parametrize("version", [3, 4])
def test_later_versions_open_whole_and_can_be_saved_over(
    version, name, stacks, chances, taken, tmp_path
):
    buffer, folder = FIXTURES_3[name], _fixture(version, tmp_path) / name
    state = load(folder, buffer)
    rows = buffer.read(state, StepId([0] * 3, [2, 3, 4]))
    assert rows.data.obs.tolist() == stacks
    np.testing.assert_allclose(rows.probability, chances, rtol=1e-6)
    batch = buffer.take(state, KEY, 8)[1]
    assert taken is None or batch.id.step[0] == taken
    chex.assert_trees_all_equal(batch, buffer.take(fixture_3_state(name), KEY, 8)[1])
    save(folder, buffer, fixture_3_state(name))


@pytest.mark.parametrize("version", [1, 2])
def test_every_version_refuses_another_run(version, tmp_path):
    folder = _fixture(version, tmp_path)
    with pytest.raises(ValueError, match=r"other values of obs\['x'\]"):
        save(folder, FIXTURE, fixture_state(shift=0.5))


@pytest.mark.slow
@pytest.mark.core
def test_fingerprints_are_those_of_earlier_releases(tmp_path):
    folder = _fixture(2, tmp_path)
    before = files(folder)
    save(folder, FIXTURE, load(folder, FIXTURE))
    replaced = {name.split("-")[0] for name in before.keys() - files(folder).keys()}
    assert replaced == {"envs", "priorities"}  # What is no anchor now has -1.
