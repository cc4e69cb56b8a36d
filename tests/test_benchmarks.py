"""The benchmarks run, compare equal work and keep their results. No time is asserted."""

import itertools
import json
import subprocess
import sys

import jax
import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import checks, device, learner, ours, report, rows
from benchmarks.data import MAX_RUNS, Stream
from benchmarks.timing import FLOOR, OURS, Loop, Runner, measure
from tests.pages import ROOT

SCALE = 0.001
pytestmark = pytest.mark.slow


def _idle():
    return Runner(tuple, 1, checks.finite)


def _failing(after_runs):
    runs = itertools.count()
    return Runner(lambda: 1 / (next(runs) < after_runs), 1, checks.finite)


def _main(folder, *args):
    command.main([*args, "--scale", str(SCALE), "--repeats", "2", "--out", str(folder)])


def _written(folder):
    stem = folder / jax.default_backend()
    return stem.with_suffix(".md").read_text(), json.loads(stem.with_suffix(".json").read_text())


def test_chosen_rows_run(tmp_path):
    _main(tmp_path, "across episodes", "Python loop, 1 env", "--peer", "none")
    table, results = _written(tmp_path)
    assert {work: list(row) for work, row in results.items()} == {
        "windows across episodes": [OURS, FLOOR],
        "Python loop, 1 env": [OURS],
    }
    assert all(f"| {work} |" in table for work in results)


@pytest.mark.parametrize("name", rows.ROWS)
def test_each_row_has_something_to_compare_with(name):
    assert {OURS} < rows.ROWS[name].builders(SCALE).keys()


def test_the_device_check_names_rows_that_exist():
    names = {item[1] for item in device.ITEMS.values() if item[0] == "benchmarks"}
    assert names and names <= rows.ROWS.keys()


def test_the_device_check_selects_every_test_that_it_names():
    items = [item for item in device.ITEMS.values() if item[0] == "pytest"]
    command = [*items[0], *(item[-1] for item in items[1:]), "--collect-only"]
    outcome, last_line = device._run(command, 120)
    assert outcome == "ok" and "tests collected" in last_line and "deselected" not in last_line


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="It needs a machine with only a CPU.")
def test_the_device_check_refuses_a_cpu_and_starts_nothing_past_its_deadline(tmp_path, capsys):
    out = tmp_path / "device.md"
    with pytest.raises(SystemExit):
        device.main(["--out", str(out)])
    assert "only a CPU" in capsys.readouterr().err and not out.exists()
    with pytest.raises(SystemExit):
        device.main(["--cpu", "--minutes", "0", "--out", str(out)])
    assert out.read_text().startswith("# Backend cpu, device cpu")
    assert out.read_text().count("NOT RUN") == len(device.ITEMS)


def test_choosing_rows(tmp_path, capsys):
    assert rows.chosen(rows.ROWS, ["prioritized"]) == ["prioritized"]
    assert len(rows.chosen(rows.ROWS, ["windows"])) == 2
    with pytest.raises(SystemExit):
        _main(tmp_path, "tape", "no such row")
    assert "no row matches 'no such row'" in capsys.readouterr().err


def test_a_peer_that_fails_is_skipped_by_name():
    builders = {
        OURS: _idle,
        "absent": lambda: __import__("no_such_peer"),
        "at the start": lambda: _failing(0),
        "while timed": lambda: _failing(2),
        "wrong": lambda: Runner(lambda: np.nan, 1, checks.finite),
        "sound": _idle,
    }
    outcome = measure(builders, 3)
    assert list(outcome.results) == [OURS, "sound"]
    text = report.lines("work", outcome)
    assert "| absent |  |  |  | skipped: no_such_peer is not installed |" in text
    assert "| at the start |  |  |  | FAILED: ZeroDivisionError" in text
    assert "| while timed |  |  |  | FAILED: ZeroDivisionError" in text


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x | {"weight": np.float32("inf")}, r"\['weight'\] is not finite"),
        (lambda x: jax.tree.map(lambda x: x[[0] * len(x)], x), "only 1 distinct"),
        (lambda x: jax.tree.map(np.zeros_like, x), "no stored steps"),
        (lambda x: x | {"obs": np.roll(x["obs"], 1, 0)}, "no stored steps"),
        (lambda x: x | {"mask": x["terminated"]}, "masked"),
    ],
)
def test_a_batch_that_is_wrong_is_noticed(spoil, message):
    stream = Stream(4, 400)
    batch = jax.tree.map(np.concatenate, stream.whole())
    checks.batch(stream, batch)
    with pytest.raises(checks.WrongOutput, match=message):
        checks.batch(stream, spoil(batch))


@pytest.mark.parametrize("name", ["prioritized 3-step", "chunks", "reservoir", "level replay"])
def test_our_loops_pass_the_checks(name):
    assert OURS in measure({OURS: rows.ROWS[name].builders(0.01)[OURS]}, 2).results


def test_our_failure_ends_the_run_and_keeps_earlier_rows(tmp_path, monkeypatch):
    sound = rows.Row(lambda stream: {OURS: _idle, "peer": _idle})
    broken = rows.Row(lambda stream: {OURS: lambda: _failing(0)})
    monkeypatch.setattr(rows, "ROWS", {"sound": sound, "broken": broken})
    with pytest.raises(ZeroDivisionError):
        _main(tmp_path)
    table, results = _written(tmp_path)
    assert "| sound |" in table and list(results) == ["sound"]


@pytest.mark.parametrize(
    ("quartiles", "words"),
    [
        ([2.451, 2.549, 18.96], "2.5x faster (2.5-19)"),
        ([0.5, 0.64, 0.8], "1.6x slower (1.2-2.0)"),
        ([0.9, 0.98, 1.1], "level (0.91-1.1)"),
        ([99.7, 127.0, 1234.0], "130x faster (100-1,200)"),
    ],
)
def test_ratios_have_two_digits_and_say_who_is_slower(quartiles, words):
    assert report.comparison(quartiles) == words


@pytest.mark.parametrize("keeps_old_store", [False, True])
def test_copies_of_a_store_are_counted(keeps_old_store):
    stream = Stream(1, 100, steps=4)

    def body(store, step, key):
        return store.at[jax.random.randint(key, (), 0, 100)].add(1), store if keeps_old_store else 0

    loop = Loop(stream, lambda: jax.numpy.zeros(stream.capacity), None, body)
    assert bool(loop.runner().copies) == keeps_old_store


def test_unequal_envs_hold_as_many_steps_as_the_peer():
    stream = rows.ROWS["transitions, unequal envs"].stream.scaled(0.01)

    def counts(stream):
        start = np.zeros(stream.num_envs, np.int32)
        return stream.fill(lambda: start, lambda count, step: count + step.get("mask", 1))

    unequal, equal = counts(stream), counts(stream.equal())
    assert unequal.sum() == equal.sum()
    assert unequal.max() > 8 * unequal.min() > 0
    assert equal.max() + MAX_RUNS * stream.steps <= stream.length


def test_the_queue_row_takes_exactly_the_steps_just_added():
    stream = Stream(4, 40)
    loop = ours.queue(stream)
    _, batch = jax.jit(loop.body)(loop.filled(), stream.first, jax.random.key(0))
    assert batch.mask.all()
    np.testing.assert_array_equal(np.sort(batch.data.reward), np.sort(stream.first["reward"]))


@pytest.mark.parametrize("one_call", [True, False])
def test_the_learner_row_learns(one_call, monkeypatch):
    monkeypatch.setattr(learner, "learning", lambda stream, step, sample: step)
    stream, weights = Stream(2, 20), np.zeros((17, learner.OUTPUTS), np.float32)
    step = ours.learning(stream, 8, one_call=one_call)
    assert step(weights, stream.first).sum() > 0  # All rewards and observations are positive.


def test_the_stalls_are_timed():
    command = [sys.executable, "-m", "benchmarks.stalls", "--megabytes", "10"]
    assert len(subprocess.check_output(command, cwd=ROOT).splitlines()) == 13
