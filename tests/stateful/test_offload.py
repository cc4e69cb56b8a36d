"""`Offload` changes no result, and a fault in its storage is an error that loses nothing else."""

import errno
import functools
import gc
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
from pathlib import Path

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
    Hindsight,
    Normalize,
    Offload,
    Priority,
    ShardedBuffer,
    StatefulBuffer,
    Step,
    StepId,
    Transitions,
    Weighted,
    custom,
    datasets,
    plot,
)
from jaxreplay._external import offload, rings
from jaxreplay._external.leaves import leaf_paths
from jaxreplay._methods import executor_of
from jaxreplay._schema import Schema
from tests.counters import with_frames_before_the_wrap
from tests.model import CONFIGS, Model, examples, operations, run
from tests.model.features import covering


@functools.cache
def offloadable(config):
    """The leaves that the configuration's options, writes and trims let be offloaded."""
    paths, schema = [], Schema.of(config.example)
    for path, (field, _) in leaf_paths(schema).items():
        try:
            offload.OffloadedLeaves(executor_of(config.buffer), schema, Offload(path))
        except ValueError:
            continue
        if field not in (config.writable or ()) and path != config.trimmed_by:
            paths.append(path)
    return paths


OFFLOADED = covering({name: config for name, config in CONFIGS.items() if offloadable(config)})


def storage(number, folder):
    return [{}, {"compress": True}, {"folder": folder}][number % 3]


@pytest.mark.slow
@pytest.mark.parametrize("name", OFFLOADED)
@settings(max_examples=examples(3))
@given(history=operations())
def test_random_histories(name, history, tmp_path_factory):
    config = CONFIGS[name]
    options = storage(history[0].seed, tmp_path_factory.mktemp("scratch"))
    offload = Offload(offloadable(config), **options)
    subject = StatefulBuffer(config.buffer, config.example, offload=offload, jumps="keep")
    with_frames_before_the_wrap(subject, history[-1].seed % 30)
    run(subject, Model(config), history, samples_when_empty=False)


def assert_same(a, b):
    chex.assert_trees_all_equal_shapes_and_dtypes(a, b)
    jax.tree.map(np.testing.assert_array_equal, *jax.device_get((a, b)))


def assert_alike(a, b):
    assert_same(a.contents(), b.contents())
    assert vars(a.stats()) | {"nbytes": 0} == vars(b.stats()) | {"nbytes": 0}
    if b.can_sample():
        assert_same(a.sample(16), b.sample(16))


def pixels(rng, *leading):
    """Few distinct frames, zeros among them, so that every comparison comes out both ways."""
    return (rng.integers(3, size=(*leading, 1, 1)) * np.arange(1, 7).reshape(2, 3)).astype(np.uint8)


FRAMES = {
    "none": None,
    "single": Frames(),
    "stacks": Frames(3, pad="zero", axis=-1),
    "one": Frames(1, axis=1, only="pixels"),
    "given": Frames(3, stacked_input=True, axis=1, only="pixels"),
    "given beside": Frames(3, stacked_input=True, only="x"),
}


def random_steps(rng, frames, has_next_obs, length):
    def obs():
        stack = frames.stack if frames and frames.stacked_input else 1
        sequence = {
            "pixels": pixels(rng, length + stack, 2),
            "x": rng.random((length + stack, 2)) < 0.1,
        }
        for name, x in sequence.items():
            is_stack = stack > 1 and name in frames.only
            windows = [x[i : i + length + 1] for i in range(stack)]
            axis = 2 + (frames.axis if is_stack and x.ndim > 2 else 0)
            sequence[name] = np.stack(windows, axis) if is_stack else windows[-1]
        return sequence

    jumps = rng.random((length + 1, 2)) < 0.2
    first, other = obs(), obs()
    now = jax.tree.map(lambda a, b: np.where(jumps.T, b.T, a.T).T[:-1], first, other)
    then = jax.tree.map(lambda x: x[1:], first) if has_next_obs else None
    extras = {"depth": rng.random((length, 2, 3)).astype(jnp.bfloat16)}
    ends = rng.random((length, 2)) < 0.15
    return Step(now, reward=rng.random((length, 2)), terminated=ends, next_obs=then, extras=extras)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "has_next_obs"),
    [*((kind, True) for kind in FRAMES), ("stacks", False), ("given", False)],
)
def test_every_result_and_save_is_that_of_a_buffer_without_it(
    kind, has_next_obs, tmp_path, monkeypatch
):
    monkeypatch.setattr(offload, "_BLOCK_BYTES", 200)
    rng, frames = np.random.default_rng(0), FRAMES[kind]
    buffer = Buffer(24, 2, view=Transitions(2, gamma=0.5), frames=frames, priority=Priority())
    example = jax.tree.map(lambda x: x[0, 0], random_steps(rng, frames, has_next_obs, 1))
    option = Offload(["next_obs/pixels", "extras"], **storage(len(kind), tmp_path / "scratch"))
    options = {"prefetch": 2, "jumps": "cut" if has_next_obs else None}
    ours, plain = (StatefulBuffer(buffer, example, offload=x, **options) for x in (option, None))
    for round in range(12):
        steps, mask = random_steps(rng, frames, has_next_obs, 30), rng.random((30, 2)) < 0.9
        for replay in (ours, plain):
            if round % 3 == 0:
                replay.extend(steps, mask)
            for t in range(5):
                replay.add(jax.tree.map(lambda x, t=t: x[t], steps), mask[t])
            if round in (4, 10):
                replay.trim(last=3)
            if round == 7:
                replay.clear()
        assert_alike(ours, plain)
        if round > 8:  # Each loads what the other saved.
            ours.save(tmp_path / "a")
            plain.save(tmp_path / "b")
            ours.load(tmp_path / "b")
            plain.load(tmp_path / "a")
            assert_alike(ours, plain)
    files = [json.loads((tmp_path / x / "manifest.json").read_text())["files"] for x in "ab"]
    assert [x.get("fingerprints") for x in files[0]] == [x.get("fingerprints") for x in files[1]]
    copies = [datasets.load(replay) for replay in (ours, plain)]
    assert_same(*(buffer.contents(state) for buffer, state in copies))


def step(t):
    obs = {"pixels": np.full((8, 8), t, np.uint8), "x": np.float32(t)}
    return Step(obs, reward=0.0, extras={"t": t})


def filled(count=5, buffer=Buffer(8), **options):  # noqa: B008
    replay = StatefulBuffer(buffer, step(0), offload=Offload("obs/pixels", **options))
    for t in range(count):
        replay.add(step(t))
    return replay


def assert_own_pixels(batch):
    np.testing.assert_array_equal(batch.data.obs["pixels"].max((-1, -2)), batch.data.obs["x"])


@pytest.mark.parametrize("prefetch", [0, 3])
@pytest.mark.slow
def test_no_batch_has_another_steps_pixels_while_threads_add(prefetch, tmp_path):
    option = Offload("obs/pixels", tmp_path)
    replay = StatefulBuffer(Buffer(8, frames=Frames(2)), step(0), prefetch=prefetch, offload=option)
    replay.add(step(0))

    def act():
        for t in range(400):
            replay.add(step(t % 256))

    threads = [threading.Thread(target=act) for _ in range(2)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        assert_own_pixels(replay.sample(8))
    assert replay.stats().added == 801


@pytest.mark.slow
def test_other_leaves_can_be_normalized_weighted_written_and_plotted():
    buffer = Buffer(8, normalize=Normalize(), sampler=Weighted(lambda row: row.data.obs["x"]))
    ours, plain = filled(buffer=buffer), StatefulBuffer(buffer, step(0))
    for t in range(5):
        plain.add(step(t))
    for replay in (ours, plain):
        replay.write(StepId([0], [1]), extras={"t": [9]})
    assert_alike(ours, plain)
    assert_same(ours.obs_stats(), plain.obs_stats())
    assert_same(ours.normalize_obs(step(3).obs), plain.normalize_obs(step(3).obs))
    assert ours.sample(2, fields=["reward"]).data.obs is None
    assert plot.overview(ours).axes
    assert ours.sample(2).data.obs["pixels"].devices() == {jax.devices()[0]}


@pytest.mark.slow
def test_a_state_is_taken_over_and_a_plain_item_is_called_item():
    buffer = Buffer(4)
    state = buffer.extend(buffer.init(np.zeros(3)), np.eye(3))
    replay = StatefulBuffer(buffer, state, offload=Offload("item"))
    assert_same(replay.contents(), buffer.contents(state))


@pytest.mark.parametrize("name", ["version_1", "version_2", "version_3"])
@pytest.mark.slow
def test_saves_of_every_version_load(name):
    folder = min(
        x.parent for x in (Path(__file__).parents[1] / "fixtures" / name).rglob("manifest.json")
    )
    buffer, state = datasets.load(folder)
    buffer = Buffer(64, buffer.num_envs, frames=Frames(2))
    ours, plain = (StatefulBuffer(buffer, state.example, offload=x) for x in (Offload("obs"), None))
    for replay in (ours, plain):
        replay.load(folder)
    assert_alike(ours, plain)


GOALS = Step({"achieved_goal": 0.0, "desired_goal": 0.0}, 0, 0.0)


@pytest.mark.parametrize(
    ("buffer", "example", "path", "message"),
    [
        (Buffer(8), step(0), "obs/pixel", "'obs/pixel', but .* 'obs/pixels', 'obs/x', 'extras/t'"),
        (Buffer(8), step(0), "reward", "'reward', but"),
        (Buffer(8, normalize=Normalize()), step(0), "obs", "Normalize on 'obs/x'"),
        (Buffer(8, on_episode_end=EpisodeHook(lambda x, _: x, 2)), step(0), "obs", "EpisodeHook"),
        (
            Buffer(
                8, sampler=Weighted(lambda row: sum(x.sum() for x in jax.tree.leaves(row.data.obs)))
            ),
            step(0),
            "obs/pixels",
            "Weighted.*reads 'obs/pixels'",
        ),
        (
            Buffer(8, view=Transitions(hindsight=Hindsight(lambda a, b: a - b))),
            GOALS.replace(next_obs=GOALS.obs),
            "obs/desired_goal",
            "Hindsight on 'obs/desired_goal'",
        ),
    ],
)
def test_what_needs_the_leaf_on_the_device_is_refused(buffer, example, path, message):
    with pytest.raises(ValueError, match=message):
        StatefulBuffer(buffer, example, offload=Offload(path))


def test_what_needs_the_whole_state_is_refused():
    replay = StatefulBuffer(Buffer(8), step(0), offload=Offload("extras"))
    for call, name in [
        (lambda: replay.state, "state"),
        (lambda: setattr(replay, "state", Buffer(8).init(step(0))), "Assigning"),
        (lambda: replay.jit(lambda state, key: (state, 0)), "jit"),
        (lambda: pickle.dumps(replay), "Pickling or copying"),
        (lambda: replay.trim(by="extras/t", at_least=0), "trim by 'extras/t'"),
        (lambda: replay.write(StepId([0], [0]), extras={"t": [1]}), "write to 'extras/t'"),
    ]:
        with pytest.raises(ValueError, match=f"{name}.* is not available with offload"):
            call()
    mesh = jax.make_mesh((1,), ("data",))
    with pytest.raises(ValueError, match="ShardedBuffer is not available"):
        StatefulBuffer(ShardedBuffer(Buffer(8, 1), mesh, "data"), step(0), offload=Offload("obs"))
    with pytest.raises(ValueError, match="folder or compress, not both"):
        Offload("obs", "here", True)
    with pytest.raises(MemoryError, match="Give Offload a folder"):
        StatefulBuffer(Buffer(10**6), np.zeros(10**8, np.uint8), offload=Offload("item"))


class Differences(custom.View):
    def rule(self):
        return custom.Rule(after=1)

    def rows(self, reader, anchor):
        rows = reader.at(anchor)
        later = reader.at(reader.shift(anchor, 1)).data.obs
        return rows.replace(data=jax.tree.map(jnp.subtract, later, rows.data.obs))


def test_a_view_that_computes_with_the_leaf_gets_an_error():
    with pytest.raises(ValueError, match="'obs/pixels'.*select and arrange"):
        filled(buffer=Buffer(8, view=Differences())).sample(16)


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "zstandard", None)
    with pytest.raises(ImportError, match=r"needs zstandard.*\[offload\]"):
        filled(compress=True)


@pytest.mark.slow
def test_a_folder_serves_one_buffer_and_holds_nothing_else(tmp_path):
    replay = filled(folder=tmp_path / "scratch")
    with pytest.raises(ValueError, match="in use by another buffer"):
        filled(folder=tmp_path / "scratch")
    assert_own_pixels(replay.sample(8))
    del replay
    assert_own_pixels(filled(folder=tmp_path / "scratch").sample(8))
    gc.collect()
    assert not list(tmp_path.glob("scratch/*.offload"))
    (tmp_path / "scratch/notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="other files, such as notes.txt"):
        filled(folder=tmp_path / "scratch")


@pytest.mark.slow
def test_what_a_killed_process_left_is_reused(tmp_path):
    program = (
        "import os, sys, jaxreplay as j;"
        "r = j.StatefulBuffer(j.Buffer(8), 0, offload=j.Offload('item', sys.argv[1])); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    assert len(list(tmp_path.glob("*.offload"))) == 1
    replay = filled(folder=tmp_path)
    assert len(list(tmp_path.glob("*.offload"))) == 1
    assert_own_pixels(replay.sample(8))


def test_a_full_disk_is_an_error_at_creation(tmp_path):
    frames = 2 * shutil.disk_usage(tmp_path).total // 10**6
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(OSError, match=rf"reserve .* {tmp_path}"),
    ):
        patch.setattr(os, "posix_fallocate", full_disk, raising=False)
        StatefulBuffer(Buffer(frames), np.zeros(10**6, np.uint8), offload=Offload("item", tmp_path))
    assert not list(tmp_path.glob("*.offload"))


def full_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_failed_write_adds_nothing_and_spoils_no_earlier_step(tmp_path, monkeypatch):
    replay = filled(20, folder=tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=rf"No space.*{tmp_path}"):
        patch.setattr(rings.MappedRing, "_write_at", full_disk)
        replay.add(step(99))
    assert_own_pixels(replay.contents())
    replay.add(step(20))
    assert replay.contents().data.obs["pixels"][:, 0, 0].tolist() == list(range(13, 21))


@pytest.mark.parametrize("successes", [0, 1, 3])
def test_an_extend_that_fails_halfway_changes_nothing(successes, tmp_path, monkeypatch):
    monkeypatch.setattr(offload, "_BLOCK_BYTES", 200)
    replay, write_at = filled(20, folder=tmp_path / "scratch"), rings.MappedRing._write_at
    writes = iter([write_at] * successes)
    steps = jax.tree.map(lambda *x: np.stack(x), *map(step, range(30, 45)))
    before = replay.contents()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(rings.MappedRing, "_write_at", lambda *x: next(writes, full_disk)(*x))
        replay.extend(steps)
    assert_same(replay.contents(), before)
    replay.save(tmp_path / "save")
    for t in range(20, 31):
        replay.add(step(t))
        assert_own_pixels(replay.contents())
    replay.load(tmp_path / "save")
    assert_same(replay.contents(), before)


def test_a_file_system_that_cannot_reserve_space_is_written_to(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    monkeypatch.setattr(os, "posix_fallocate", unsupported, raising=False)
    assert_own_pixels(filled(folder=tmp_path).contents())


@pytest.mark.slow
def test_a_file_that_is_cut_short_is_named_and_the_last_save_recovers(tmp_path):
    replay = filled(folder=tmp_path / "scratch")
    replay.save(tmp_path / "save")
    (file,) = tmp_path.glob("scratch/*.offload")
    os.truncate(file, 10)
    for call in (
        lambda: replay.sample(4),
        lambda: replay.add(step(5)),
        lambda: replay.save(tmp_path / "save"),
    ):
        with pytest.raises(OSError, match=f"{file.name} was cut short"):
            call()
    replay.load(tmp_path / "save")
    assert len(replay) == 5
    assert_own_pixels(replay.contents())
    gc.collect()
    assert not file.exists()


def test_a_failed_load_changes_nothing(tmp_path):
    filled(7).save(tmp_path)
    max(tmp_path.glob("steps-*")).write_bytes(b"damaged")
    replay = filled(3)
    with pytest.raises(ValueError, match="damaged"):
        replay.load(tmp_path)
    assert len(replay) == 3
    assert_own_pixels(replay.contents())


@pytest.mark.slow
def test_frames_that_are_not_cached_are_read_ahead_up_to_the_end_of_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(rings, "_waits_for_disk", lambda *_: True)
    ring = rings.MappedRing(5, 3000, rings.Scratch(tmp_path))  # Frames straddle pages.
    frames = np.random.default_rng(0).integers(256, size=(4, 3000), dtype=np.uint8)
    ring.write(np.arange(1, 5), frames)
    np.testing.assert_array_equal(ring.read(np.array([4, 1, 4, 3])), frames[[3, 0, 3, 2]])
