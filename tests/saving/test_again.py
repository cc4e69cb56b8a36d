"""Saving over an earlier save: what is kept, repaired and refused."""

import copy
import gc
import json
import pickle
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreplay import (
    Buffer,
    Frames,
    Priority,
    StatefulBuffer,
    Step,
    StepId,
    Transitions,
    load,
    save,
)
from jaxreplay._saving import chunks
from jaxreplay._saving.copying import Shard
from jaxreplay._saving.shards import known_saves
from jaxreplay._saving.storage import Disk
from tests.saving.test_loading import counting, files, held_obs


@pytest.mark.slow
@pytest.mark.parametrize("verify", [True, False])
def test_saving_again_writes_only_what_changed(verify, tmp_path):
    buffer = Buffer(3200, priority=Priority())
    step = Step(np.zeros((1, 256), np.float32), extras=np.zeros(1))

    def extend(state, steps):
        return buffer.extend(state, jax.tree.map(lambda x: x.repeat(steps, 0), step))

    def written(state):
        before = files(tmp_path)
        save(tmp_path, buffer, state, verify=verify)
        new = files(tmp_path).items() - before.items()
        return sorted(name.rsplit("-", 1)[0] for name, _ in new if name[:4] in ("step", "prio"))

    state = extend(buffer.init(jax.tree.map(lambda x: x[0], step)), 3200)
    assert len(written(state)) == 64
    assert written(state) == []
    state = extend(state, 150)
    assert written(state) == [f"{k}-0-{i}" for k in ("priorities", "steps") for i in (1, 32, 33)]
    assert not list(tmp_path.glob("*-0-0-*"))
    state = buffer.write(state, StepId([0], [1234]), extras=[1.0])
    state = buffer.update_priorities(state, StepId([0], [555]), [0.5])
    assert written(state) == ["priorities-0-5", "steps-0-12"]
    chex.assert_trees_all_equal(buffer.contents(load(tmp_path, buffer)), buffer.contents(state))


class TestRefusals:
    buffer = Buffer(8)

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("make", "message"),
        [
            (lambda b: counting(b, 2), "more steps added"),
            (lambda b: counting(b, 6, start=100), "other values of obs"),
            (lambda b: b.extend(b.init(Step(0.0)), Step(np.ones(9))), "another schema: obs"),
        ],
    )
    def test_another_run_needs_overwrite(self, make, message, tmp_path):
        save(tmp_path, self.buffer, counting(self.buffer, 4))
        before, state = files(tmp_path), make(self.buffer)
        with pytest.raises(ValueError, match=f"{message}.*overwrite=True"):
            save(tmp_path, self.buffer, state)
        assert files(tmp_path) == before
        save(tmp_path, self.buffer, state, overwrite=True)
        assert held_obs(self.buffer, load(tmp_path, self.buffer)) == held_obs(self.buffer, state)
        assert before.keys() & files(tmp_path).keys() == {"manifest.json"}

    def test_plain_items_may_differ_only_after_a_write(self, tmp_path):
        state = self.buffer.add(self.buffer.init(0), 1)
        save(tmp_path, self.buffer, state)
        with pytest.raises(ValueError, match="other values of item"):
            save(tmp_path, self.buffer, self.buffer.add(self.buffer.init(0), 2))
        save(tmp_path, self.buffer, self.buffer.write(state, StepId([0], [0]), extras=[2]))
        assert self.buffer.contents(load(tmp_path, self.buffer)).data[0] == 2

    @pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
    def test_other_files_are_never_overwritten(self, name, tmp_path):
        (tmp_path / name).write_text("{}")
        for path in (tmp_path, tmp_path / name):
            with pytest.raises(ValueError, match=name):
                save(path, self.buffer, counting(self.buffer, 1), overwrite=True)
        assert [(f.name, f.read_text()) for f in tmp_path.iterdir()] == [(name, "{}")]

    @pytest.mark.parametrize("pattern", ["manifest*", "steps*", "envs*"])
    @pytest.mark.parametrize("harm", ["flip", "shorten", "remove"])
    def test_a_harmed_file_is_named_and_can_be_replaced(self, pattern, harm, tmp_path):
        state = counting(self.buffer, 4)
        save(tmp_path, self.buffer, state)
        (file,) = tmp_path.glob(pattern)
        data = file.read_bytes()
        file.write_bytes(data.replace(b"4", b"5") if harm == "flip" else data[:-3])
        if harm == "remove":
            file.unlink()
        with pytest.raises((ValueError, FileNotFoundError), match=file.name):
            load(tmp_path, self.buffer)
        save(tmp_path, self.buffer, state, overwrite=True)
        assert held_obs(self.buffer, load(tmp_path, self.buffer)) == [0, 1, 2, 3]

    def test_a_newer_version(self, tmp_path):
        save(tmp_path, self.buffer, counting(self.buffer, 4))
        file = tmp_path / "manifest.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 99}))
        with pytest.raises(ValueError, match="manifest.json has format version 99"):
            load(tmp_path, self.buffer)


class TestSaveWithNoStepToCompare:
    """After 30 steps, `Buffer(8)` has evicted all of the first 5."""

    @staticmethod
    def refused():
        return pytest.raises(ValueError, match="neither loaded nor wrote.*overwrite=True")

    @pytest.mark.slow
    @pytest.mark.parametrize("verify", [True, False])
    def test_another_run_needs_overwrite(self, verify, tmp_path):
        first, second = Buffer(8), Buffer(8)
        save(tmp_path, first, counting(first, 5))
        before, state = files(tmp_path), counting(second, 30)
        with self.refused():
            save(tmp_path, second, state, verify=verify)
        assert files(tmp_path) == before
        save(tmp_path, second, state, overwrite=True)
        assert held_obs(second, load(tmp_path, second)) == list(range(22, 30))

    @pytest.mark.parametrize("how", ["wrote", "loaded", "nothing added"])
    def test_the_same_run_goes_on(self, how, tmp_path):
        buffer = Buffer(8)
        steps = 0 if how == "nothing added" else 5
        save(tmp_path, buffer if how == "wrote" else Buffer(8), counting(buffer, steps))
        if how == "loaded":
            load(tmp_path, buffer)
        save(tmp_path, buffer, counting(buffer, 30))
        assert held_obs(buffer, load(tmp_path, buffer)) == list(range(22, 30))

    def test_a_run_knows_saves_and_not_folders(self, tmp_path):
        buffer = Buffer(8)
        save(tmp_path, buffer, counting(buffer, 5))
        save(tmp_path, Buffer(8), counting(buffer, 5, start=100), overwrite=True)
        with self.refused():
            save(tmp_path, buffer, counting(buffer, 30))

    @pytest.mark.parametrize("why", ["unverified", "damaged", "written", "empty obs", "cleared"])
    def test_ids_that_were_not_compared_prove_nothing(self, why, tmp_path):
        buffer = Buffer(8)
        first, second = counting(buffer, 4), counting(buffer, 5, start=100)
        if why == "written":
            first, second = (buffer.add(buffer.init(0), x) for x in (1, 2))
            second = buffer.write(second, StepId([0], [0]), extras=[3])
        elif why == "empty obs":
            steps = (Step(np.zeros(0), action) for action in (1, 2))
            first, second = (buffer.add(buffer.init(step), step) for step in steps)
        elif why == "cleared":  # Its statistics would be lost.
            first = buffer.clear(first, keep_stats=True)
        save(tmp_path, Buffer(8), first)
        if why == "damaged":
            next(tmp_path.glob("steps-*")).write_bytes(b"")
        with self.refused():
            save(tmp_path, buffer, second, verify=why != "unverified")

    def test_compared_steps_identify_a_run_with_a_new_buffer(self, tmp_path):
        for steps, verify in ((4, True), (5, True), (5, False)):
            save(tmp_path, Buffer(8), counting(Buffer(8), steps), verify=verify)
        assert held_obs(Buffer(8), load(tmp_path, Buffer(8))) == list(range(5))

    @pytest.mark.parametrize("how", ["wrote", "load", "init", "assign", "copy", "pickle"])
    def test_a_stateful_buffer_is_a_run(self, how, tmp_path):
        buffer = Buffer(8)
        replay = StatefulBuffer(buffer, counting(buffer, 5))
        replay.save(tmp_path)
        if how in ("load", "assign"):
            replay = StatefulBuffer(buffer, Step(0))
        if how == "load":
            replay.load(tmp_path)
        elif how == "assign":
            replay.state = load(tmp_path, buffer)
        elif how == "init":
            replay = StatefulBuffer(buffer, load(tmp_path, buffer))
        elif how != "wrote":
            replay = copy.copy(replay) if how == "copy" else pickle.loads(pickle.dumps(replay))
        stranger = StatefulBuffer(buffer, Step(0))
        for run in (stranger, replay):
            run.extend(Step(np.arange(30)))
        with self.refused():
            stranger.save(tmp_path)
        replay.save(tmp_path)
        assert held_obs(buffer, load(tmp_path, buffer)) == list(range(22, 30))

    def test_a_collected_buffer_leaves_nothing_to_one_at_its_address(self):
        buffer = Buffer(8)
        known = weakref.ref(known_saves(buffer))
        assert known() is known_saves(buffer)
        del buffer
        gc.collect()
        assert known() is None


WIDE = Buffer(128)


def _wide(steps, changed=None):
    """Steps so large that `WIDE` has 32 chunks of 4."""
    obs = np.arange(steps, dtype=np.float32)[:, None] + np.zeros(4096, np.float32)
    if changed is not None:
        obs[changed, 7] = -1
    return WIDE.extend(WIDE.init(Step(obs[0])), Step(obs))


@pytest.mark.parametrize("changed", [6, 50, 129], ids=["oldest", "middle", "newest"])
def test_one_other_number_in_any_chunk_is_another_run(changed, tmp_path):
    save(tmp_path, WIDE, _wide(130))
    before = files(tmp_path)
    with pytest.raises(ValueError, match="other values of obs"):
        save(tmp_path, WIDE, _wide(134, changed))
    assert files(tmp_path) == before


@pytest.mark.parametrize(
    ("harm", "verify"), [("flip", True), ("shorten", False), ("remove", False), ("remove", True)]
)
def test_damage_is_repaired(harm, verify, tmp_path):
    save(tmp_path, WIDE, state := _wide(130))
    for file in (*tmp_path.glob("steps-0-9-*"), *tmp_path.glob("envs-*")):
        data = file.read_bytes()
        file.write_bytes(data[:-1] + bytes([data[-1] ^ 1] * (harm == "flip")))
        if harm == "remove":
            file.unlink()
    save(tmp_path, WIDE, state, verify=verify)
    assert held_obs(WIDE, load(tmp_path, WIDE)) == held_obs(WIDE, state)


def test_without_verify_no_file_is_read_and_only_changes_are_fetched(tmp_path, monkeypatch):
    save(tmp_path, WIDE, _wide(130))
    read, fetched, state = set(), [], _wide(134)
    with monkeypatch.context() as patch:
        plain_read, plain_fetch = Disk.read, Shard.copy
        patch.setattr(Disk, "read", lambda self, name: read.add(name) or plain_read(self, name))
        patch.setattr(Disk, "sha256", lambda self, name: read.add(name))
        patch.setattr(Shard, "copy", lambda *a: fetched.append(a) or plain_fetch(*a))
        save(tmp_path, WIDE, state, verify=False)
    assert (read, len(fetched)) == ({"manifest.json"}, 3)
    assert held_obs(WIDE, load(tmp_path, WIDE)) == held_obs(WIDE, state)
    for other, message in ((_wide(130), "more steps"), (_wide(134, 50), "other values")):
        with pytest.raises(ValueError, match=message):
            save(tmp_path, WIDE, other, verify=False)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float32", "complex64", "bool", "int64"])
def test_changes_that_cancel_in_a_plain_sum_are_found(dtype, tmp_path):
    with jax.enable_x64(dtype == "int64"):
        buffer, ids = Buffer(4), StepId([0, 0], [0, 1])
        first = np.array([[1, 0, 0, 1, 0], [0, 0, 1, 0, 1]]).astype(jnp.dtype(dtype))
        state = buffer.extend(buffer.init(first[0]), first)
        changes = [first, first[::-1], first[:, ::-1], first, np.zeros_like(first)]
        for items in changes + ([first, -first] if dtype != "bool" else []):
            state = buffer.write(state, ids, extras=items)
            save(tmp_path, buffer, state, verify=False)
            assert (buffer.contents(load(tmp_path, buffer)).data[:2] == items).all()


@pytest.mark.slow
def test_envs_at_unequal_rates_need_few_files_and_few_changes(tmp_path):
    envs, capacity = 256, 256
    buffer, rate = Buffer(envs * capacity, envs), np.linspace(0.5, 1, envs)

    @jax.jit
    def add(state, count):
        return buffer.add(state, Step(count[0]), mask=count[1] > count[0])

    @jax.jit
    def run(state, counts):
        return jax.lax.scan(lambda state, count: (add(state, count), None), state, counts)[0]

    def advance(state, start, stop):
        t = np.arange(start, stop + 1)[:, None]
        count = np.int32(t * rate)
        return run(state, np.stack([count[:-1], count[1:]], axis=1))

    t = 16 * capacity
    state, changed = advance(buffer.init(Step(0)), 0, t), []
    save(tmp_path, buffer, state)
    assert len(files(tmp_path)) <= 32 + 3
    for start in range(t, t + 2 * capacity, 32):
        before, state = files(tmp_path), advance(state, start, start + 32)
        save(tmp_path, buffer, state)
        assert len(files(tmp_path)) <= 42 + 2
        changed.append(len(files(tmp_path).keys() - before.keys()))
        chex.assert_trees_all_equal(buffer.contents(load(tmp_path, buffer)), buffer.contents(state))
    assert changed[0] <= 14
    assert max(changed) > 32  # The envs were lined up anew on the way.


def test_a_million_atari_frames_need_few_files():
    buffer = Buffer(1_000_000, 64, view=Transitions(3), priority=Priority(), frames=Frames(stack=4))
    frame = np.zeros((84, 84), np.uint8)
    state = jax.eval_shape(lambda: buffer.init(Step(frame, 0, 0.0, False, next_obs=frame)))
    assert 100 < 1_000_000 / 64 / chunks.chunk_length(state.layout) <= 128
