"""Saves and loads that overlap: in threads, in processes and in signal handlers."""

import concurrent.futures
import contextlib
import itertools
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxreplay import Buffer, Step, load, save
from jaxreplay._saving import storage
from jaxreplay._saving.folder import Draft
from tests.saving.test_folders import BUFFER, NEW, OLD, loaded, url  # noqa: F401
from tests.saving.test_loading import counting, files, held_obs

RUNS = Buffer(16)


def run_state(run, steps):
    """Step `t` is filled with `1000 * run + t`. Steps are so large that a chunk holds 4."""
    state = RUNS.init(Step(np.zeros(4000, np.int32)))
    for t in range(steps):
        state = RUNS.add(state, Step(np.full(4000, 1000 * run + t, np.int32)))
    return state


def whole_run(path):
    """The run whose save is at `path`, after a check that it is all of one save."""
    obs = np.array(held_obs(RUNS, load(path, RUNS)))
    assert (obs == obs[0, 0] + np.arange(16)[:, None]).all()
    return obs[0, 0] // 1000


@pytest.fixture(params=["disk", "url"])
def path(request, tmp_path):
    return tmp_path if request.param == "disk" else request.getfixturevalue("url")


@pytest.mark.slow
def test_threads_save_beside_a_reader_and_a_refused_saver(path):
    states = [run_state(run, 20 + run % 2) for run in range(3)]
    behind, done = run_state(9, 18), threading.Event()
    save(path, RUNS, states[0])

    def saver(state):
        for _ in range(10):
            save(path, RUNS, state, overwrite=True)

    def refused():
        for _ in range(10):
            with pytest.raises(ValueError, match="more steps added"):
                save(path, RUNS, behind)

    def reader():
        seen = {whole_run(path)}
        while not done.is_set():
            seen.add(whole_run(path))
        return seen

    with concurrent.futures.ThreadPoolExecutor(5) as pool:
        reading = pool.submit(reader)
        writing = [pool.submit(refused), *(pool.submit(saver, state) for state in states)]
        concurrent.futures.wait(writing)
        done.set()
    for future in writing:
        future.result()
    assert reading.result() | {whole_run(path)} <= {0, 1, 2}


def test_of_runs_that_start_in_one_folder_at_once_one_wins(tmp_path):
    states = [run_state(run, 20) for run in range(3)]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(save, tmp_path, RUNS, state) for state in states]
    errors = [call.exception() for call in calls]
    assert errors.pop(whole_run(tmp_path)) is None
    assert all("from a different run" in str(error) for error in errors)


@pytest.mark.parametrize("reads", range(1, 4))
def test_a_save_between_any_two_reads_of_a_load(reads, tmp_path, monkeypatch):
    save(tmp_path, BUFFER, counting(BUFFER, 10))
    calls, read = itertools.count(), storage.Disk.read

    def late_read(self, name):
        if next(calls) == reads:
            save(tmp_path, BUFFER, counting(BUFFER, 13))
        return read(self, name)

    monkeypatch.setattr(storage.Disk, "read", late_read)
    assert loaded(tmp_path) == NEW


def test_a_load_that_saves_keep_overtaking_says_so(url, monkeypatch):  # noqa: F811
    save(url, BUFFER, state := counting(BUFFER, 3))
    read = storage.Remote.read

    def late_read(self, name):
        if name.startswith("envs"):
            save(url, BUFFER, state)
        return read(self, name)

    monkeypatch.setattr(storage.Remote, "read", late_read)
    with pytest.raises(RuntimeError, match="Pause the run that saves there"):
        load(url, BUFFER)


@pytest.mark.parametrize("moment", ["write", "stage"])
def test_without_a_lock_an_overtaken_save_fails_and_the_other_stands(moment, path, monkeypatch):
    save(path, BUFFER, counting(BUFFER, 3))
    for kind in (storage.Disk, storage.Remote):
        monkeypatch.setattr(kind, "lock", lambda self: contextlib.nullcontext())
    calls, method = itertools.count(), getattr(Draft, moment)

    def overtaken(*args):
        if next(calls) == (moment == "write"):
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                pool.submit(save, path, BUFFER, counting(BUFFER, 13)).result()
        return method(*args)

    monkeypatch.setattr(Draft, moment, overtaken)
    with pytest.raises(FileNotFoundError, match="Nothing was saved"):
        save(path, BUFFER, counting(BUFFER, 10))
    assert loaded(path) == NEW


def _save_with_a_signal(line, modules, path, state):
    """Raises SIGUSR1 at the `line`-th distinct line of the `modules`. Says if there was one."""
    seen = set()

    def trace(frame, event, arg):
        if not f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}".startswith(modules):
            return None
        if (place := (frame.f_code, frame.f_lineno)) not in seen:
            seen.add(place)
            if len(seen) == line:
                signal.raise_signal(signal.SIGUSR1)
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        save(path, BUFFER, state, overwrite=True)
    except SystemExit:
        pass
    finally:
        sys.settrace(earlier)
    return len(seen) >= line


@pytest.mark.slow
@pytest.mark.parametrize("exits", [False, True])
@pytest.mark.parametrize(
    "modules", ["jaxreplay._saving.folder.Draft", ("jaxreplay._saving.storage", "filelock")]
)
def test_a_signal_handler_may_save_at_any_line_of_a_save(modules, exits, tmp_path):
    old, new = counting(BUFFER, 3), counting(BUFFER, 13)

    def handler(number, frame):
        save(tmp_path, BUFFER, old, overwrite=True)
        assert loaded(tmp_path) == OLD
        if exits:
            sys.exit()

    earlier = signal.signal(signal.SIGUSR1, handler)
    try:
        for line in itertools.count(1):
            save(tmp_path, BUFFER, old, overwrite=True)
            if not _save_with_a_signal(line, modules, tmp_path, new):
                break
            assert loaded(tmp_path) in ([OLD] if exits else [OLD, NEW])
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert line > 30
    assert (loaded(tmp_path), len(files(tmp_path))) == (NEW, 4)


def save_for_ever(folder, run):
    jax.config.update("jax_disable_most_optimizations", True)
    states = [run_state(run, steps) for steps in (20, 25)]
    for number, state in enumerate(itertools.cycle(states)):
        save(folder, RUNS, state, overwrite=True, verify=number % 3 == 0)
        time.sleep(0.01)  # The lock keeps no queue, so a saver that never pauses would hog it.
        if number == 1:
            print(flush=True)


@pytest.mark.slow
def test_processes_save_and_are_killed_at_random_beside_a_reader(tmp_path):
    save(tmp_path, RUNS, run_state(0, 20))
    chance, done, savers = random.Random(0), threading.Event(), []

    def reader():
        seen = set()
        while not done.is_set():
            seen.add(whole_run(tmp_path))
            time.sleep(0.02)  # Leaves the savers some of the processor.
        return seen

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        reading = pool.submit(reader)
        try:
            for runs in ((1, 2, 3), (4, 5)):
                for run in runs:
                    call = f"import {__name__} as t; t.save_for_ever({str(tmp_path)!r}, {run})"
                    command, root = [sys.executable, "-c", call], Path(__file__).parents[2]
                    savers.append(subprocess.Popen(command, stdout=subprocess.PIPE, cwd=root))
                for saver in savers[-len(runs) :]:
                    assert saver.stdout.readline()
                for saver in chance.sample(savers[-len(runs) :], len(runs)):
                    time.sleep(chance.random())
                    saver.kill()
                    assert saver.wait() == -signal.SIGKILL
                    assert whole_run(tmp_path) > 0
        finally:
            done.set()
            for saver in savers:
                saver.kill()
                saver.communicate()
    assert len(reading.result()) > 2
    save(tmp_path, RUNS, run_state(7, 20), overwrite=True)
    assert (whole_run(tmp_path), len(files(tmp_path))) == (7, 6)
