"""`save(wait=False)`, and what other threads and signal handlers may do during any save."""

import _thread
import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import jax
import numpy as np
import pytest
from hypothesis import given, settings

from jaxreplay import Buffer, Offload, Priority, Rate, StatefulBuffer, Step, load
from jaxreplay._external import offload
from jaxreplay._saving.copying import Shard
from jaxreplay._saving.folder import Draft
from jaxreplay._saving.storage import Disk
from jaxreplay._stateful import saves
from tests.model import CONFIGS, Model, apply, examples, operations
from tests.saving.test_loading import files
from tests.stateful.gates import PATIENCE, Gate
from tests.stateful.test_interrupts import handling
from tests.stateful.test_offload import full_disk, offloadable

BUFFER = Buffer(16, sampler=Priority())  # Its steps are so large that a chunk has 4.


def step(t):
    return Step(np.full(4000, t, np.int32))


def filled(count, **options):
    replay = StatefulBuffer(BUFFER, step(0), **options)
    add(replay, 0, count)
    return replay


def add(replay, start, stop):
    for t in range(start, stop):
        replay.add(step(t))


def saved(folder):
    steps = jax.device_get(BUFFER.contents(load(folder, BUFFER)))
    assert (steps.data.obs == steps.data.obs[:, :1]).all()
    return steps.data.obs[steps.mask, 0].tolist()


def manifest(folder):
    """Without the files' random names. It has the checksum of each."""
    found = json.loads((folder / "manifest.json").read_text())
    return found | {"sha256": None, "files": [x | {"name": None} for x in found["files"]]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "offloads"),
    [("queue, then priorities", False), ("prioritized frames", True), ("stacked input", True)],
)
@settings(max_examples=examples(4))
@given(history=operations())
def test_it_equals_a_blocking_save_at_the_same_moment(name, offloads, history, tmp_path_factory):
    config, folder = CONFIGS[name], tmp_path_factory.mktemp("saves")
    option = Offload(offloadable(config)) if offloads else None
    replay = StatefulBuffer(config.buffer, config.example, offload=option, jumps="keep")
    model = Model(config)
    for start in range(0, len(history), 8):
        with pytest.MonkeyPatch.context() as patch, Gate().before(patch, Draft, "write"):
            replay.save(folder / "blocking")
            future = replay.save(folder / "behind", wait=False)
            for operation in history[start : start + 8]:
                apply(replay, model, operation)
            assert not future.done()
        assert future.result() is None
        assert manifest(folder / "behind") == manifest(folder / "blocking")


@pytest.mark.slow
@pytest.mark.parametrize("option", [None, Offload("obs")])
def test_anything_may_happen_while_it_writes(option, tmp_path, monkeypatch):
    replay = filled(20, offload=option)
    with Gate().before(monkeypatch, Draft, "write"):
        future = replay.save(tmp_path, wait=False)
        add(replay, 20, 60)
        replay.clear()
        add(replay, 60, 70)
    replay.close()
    assert future.done() and saved(tmp_path) == list(range(4, 20))


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("place", [(Disk, "sha256"), (Shard, "copy")], ids=["checking", "copying"])
def test_adds_go_on_during_a_save_and_its_counts_are_of_its_steps(
    place, wait, tmp_path, monkeypatch
):
    replay = filled(18, rate=Rate(1, slack=99))
    replay.save(tmp_path)
    add(replay, 18, 20)
    with Gate().before(monkeypatch, *place).stopping(replay.save, tmp_path, wait=wait):
        add(replay, 20, 30)
    replay.close()
    last = 30 if place[0] is Disk else 20
    assert saved(tmp_path) == list(range(last - 16, last))
    assert manifest(tmp_path)["notes"]["rate"]["added"] == last


def test_it_copies_only_what_changed(tmp_path, monkeypatch):
    replay, copy, sizes = filled(16), Shard.copy, []
    replay.save(tmp_path)
    monkeypatch.setattr(Shard, "copy", lambda *x: (sizes.append((y := copy(*x)).nbytes), y)[1])
    replay.update_priorities(replay.contents().id, np.arange(16.0))
    replay.save(tmp_path, wait=False).result()
    assert sizes == [4 * 4] * 4
    assert BUFFER.contents(load(tmp_path, BUFFER)).probability.argmax() == 15


def test_above_the_bound_it_returns_once_the_rest_fits(tmp_path, monkeypatch):
    monkeypatch.setattr(saves, "_MAX_COPIED_BYTES", 2.5 * 4 * 16_000)
    replay, write, written = filled(16), Draft.write, []

    def counting(draft, stem, tensors):
        if stem == "steps-0-2":
            assert returned.wait(PATIENCE)
        written.append(stem)
        return write(draft, stem, tensors)

    monkeypatch.setattr(Draft, "write", counting)
    returned = threading.Event()
    future = replay.save(tmp_path, wait=False)
    assert [x for x in written if x.startswith("steps")] == ["steps-0-0", "steps-0-1"]
    returned.set()
    assert future.result() is None and saved(tmp_path) == list(range(16))


def test_above_the_bound_an_add_of_offloaded_leaves_waits_for_the_save(tmp_path, monkeypatch):
    monkeypatch.setattr(offload, "_MAX_KEPT_BYTES", 3 * 16_000)
    replay, order = filled(20, offload=Offload("obs")), []
    with ThreadPoolExecutor(1) as pool, Gate().before(monkeypatch, Draft, "stage") as gate:
        monkeypatch.setattr(
            Draft, "keep", lambda x, keep=Draft.keep: order.append("saved") or keep(x)
        )
        replay.save(tmp_path, wait=False)
        gate.wait()
        add(replay, 20, 24)
        adding = pool.submit(lambda: (add(replay, 24, 25), order.append("added")))
        replay.sample(8).data.obs.block_until_ready()
    assert adding.result() and order == ["saved", "added"]


@pytest.mark.parametrize("asks", ["result", "save", "close"])
def test_a_failure_is_raised_once_and_leaves_the_last_save(asks, tmp_path, monkeypatch):
    replay = filled(3)
    replay.save(tmp_path)
    before = files(tmp_path)
    add(replay, 3, 9)
    with monkeypatch.context() as patch:
        patch.setattr(Draft, "stage", full_disk)
        with Gate().before(patch, Draft, "stage"):
            future = replay.save(tmp_path, wait=False)
        wait([future])
    calls = {"result": future.result, "save": lambda: replay.save(tmp_path), "close": replay.close}
    with pytest.raises(OSError, match="No space"):
        calls[asks]()
    assert files(tmp_path) == before and saved(tmp_path) == [0, 1, 2]
    replay.save(tmp_path)
    assert saved(tmp_path) == list(range(9))


def test_a_refusal_is_raised_by_the_call_itself(tmp_path):
    filled(5).save(tmp_path)
    with filled(3) as replay, pytest.raises(ValueError, match="more steps added"):
        replay.save(tmp_path, wait=False)


def test_a_second_save_waits_for_the_first(tmp_path, monkeypatch):
    replay = filled(3)
    with ThreadPoolExecutor(1) as pool, Gate().before(monkeypatch, Draft, "commit") as gate:
        first = replay.save(tmp_path / "a", wait=False)
        gate.wait()
        second = pool.submit(lambda: (replay.save(tmp_path / "b", wait=False), first.done()))
        add(replay, 3, 5)
    assert second.result()[1] and second.result()[0].result() is None
    assert (saved(tmp_path / "a"), saved(tmp_path / "b")) == ([0, 1, 2], [0, 1, 2, 3, 4])


def test_ctrl_c_during_the_copy_lets_the_save_finish(tmp_path, monkeypatch):
    replay = filled(3)
    with Gate().before(monkeypatch, Shard, "copy") as gate:
        threading.Thread(target=lambda: (gate.wait(), _thread.interrupt_main())).start()
        with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
            replay.save(tmp_path, wait=False)
        add(replay, 3, 5)
    replay.close()
    assert saved(tmp_path) == [0, 1, 2] and len(replay) == 5


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("does", ["add", "extend", "save", "save behind"])
def test_a_handler_may_add_or_save_in_the_middle(does, wait, tmp_path, monkeypatch):
    replay, copy, handled = filled(16), Shard.copy, threading.Event()

    def handler(*_):
        handled.set()
        if does == "extend":
            replay.extend(jax.tree.map(lambda x: x[None], step(16)))
        else:
            add(replay, 16, 17 if does.startswith("save") else 26)
        if does.startswith("save"):
            replay.save(tmp_path, wait=does == "save")

    def interrupted(*args):
        if not handled.is_set():
            _thread.interrupt_main(signal.SIGUSR1)
            assert handled.wait(PATIENCE)
        return copy(*args)

    monkeypatch.setattr(Shard, "copy", interrupted)
    with handling(signal.SIGUSR1, handler), replay:
        replay.save(tmp_path, wait=wait)
    has_the_new_step = does.startswith("save") or (does == "extend" and wait)
    assert saved(tmp_path) == list(range(has_the_new_step, 16 + has_the_new_step))
    assert replay.stats().added == (26 if does == "add" else 17)


@pytest.mark.slow
def test_a_thread_keeps_the_callers_64_bit_mode(tmp_path):
    with jax.enable_x64():
        replay = StatefulBuffer(Buffer(2), np.int64(0), offload=Offload("item"), prefetch=1)
        replay.add(2**40)
        replay.save(tmp_path, wait=False).result()
        assert (
            replay.sample(1).data[0]
            == Buffer(2).contents(load(tmp_path, Buffer(2))).data[0]
            == 2**40
        )


_SCRIPT = """
import os, sys, threading
from jaxreplay._saving.folder import Draft
from tests.stateful.test_background import add, filled, full_disk
replay, stage = filled(3), Draft.stage
replay.save(sys.argv[1])
add(replay, 3, 9)
then = {"exit": stage, "fail": full_disk, "kill": lambda *_: os._exit(9)}[sys.argv[2]]
Draft.stage = lambda *args: (threading.main_thread().join(), then(*args))
replay.save(sys.argv[1], wait=False)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("end", "steps"), [("exit", 9), ("fail", 3), ("kill", 3)])
def test_python_waits_for_it_reports_its_failure_and_a_kill_loses_only_it(end, steps, tmp_path):
    run = subprocess.run([sys.executable, "-c", _SCRIPT, tmp_path, end], capture_output=True)
    assert run.returncode == 9 * (end == "kill"), run.stderr
    assert (b"A background save failed" in run.stderr) == (end == "fail")
    assert saved(tmp_path) == list(range(steps))
