"""A `StatefulBuffer` under real signals and threads."""

import contextlib
import faulthandler
import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxreplay
from jaxreplay import Buffer, EpisodeHook, Priority, StatefulBuffer, Step
from jaxreplay._stateful.signals import entry_point, uninterrupted

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="It needs POSIX signals.")


@contextlib.contextmanager
def handling(number, handler):
    before, hook, ignored = signal.signal(number, handler), sys.unraisablehook, []
    sys.unraisablehook = ignored.append  # An interrupt may land in a finalizer.
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(number, before)
        sys.unraisablehook = hook
    assert {x.exc_type for x in ignored} <= {KeyboardInterrupt}


def _held(replay):
    held = jax.device_get(replay.contents())
    return held.data[held.mask].tolist()


def _work(replay, t):
    """Each way in which a step gets into the store."""
    if t % 7:
        replay.add(t)
    else:
        replay.extend([t])
    if t % 4:
        batch = replay.sample(4)
        replay.update_priorities(batch.anchor, batch.weight)


def _warm(capacity=100_000):
    """It has compiled what `_work` calls."""
    replay = StatefulBuffer(Buffer(capacity, priority=Priority()), 0)
    replay.add(0)
    replay.add(1)
    for t in (7, *range(2, 10)):
        _work(replay, t)
    replay.clear()
    for t in range(10):
        _work(replay, t)
    return replay


@pytest.mark.slow
@pytest.mark.core
def test_200_interrupts_at_random_moments():
    replay, rng, t, returned, interrupts = _warm(), random.Random(0), 10, set(range(10)), 0
    armed = []

    def interrupt(number, frame):
        # Python drops an exception that is raised in a finaliser, so the timer repeats.
        if armed:
            signal.raise_signal(signal.SIGINT)

    with handling(signal.SIGINT, signal.default_int_handler), handling(signal.SIGALRM, interrupt):
        while interrupts < 200:
            try:
                armed.append(True)
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 3e-3), 0.5)
                while True:
                    _work(replay, (t := t + 1))
                    returned.add(t)
            except KeyboardInterrupt:
                armed.clear()
                signal.setitimer(signal.ITIMER_REAL, 0)
                interrupts += 1
    held = _held(replay)
    assert held == sorted(set(held)) and returned <= set(held) and len(returned) > 50
    assert replay.sample(4).mask.all()


def test_a_take_that_is_interrupted_takes_nothing():
    replay = StatefulBuffer(Buffer(64, sampler=jaxreplay.Queue()), 0)
    rng, taken, added, armed = random.Random(0), [], 0, False

    def interrupt(number, frame):
        if armed and frame.f_code is not take_until_interrupted.__code__:
            raise KeyboardInterrupt

    def take_until_interrupted():
        nonlocal armed
        try:
            armed = True
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-3), 1e-3)
            for _ in range(16):
                taken.append(replay.take(4))
        except KeyboardInterrupt:
            return 1
        finally:
            armed = False
            signal.setitimer(signal.ITIMER_REAL, 0)
        return 0

    replay.take(4)
    interrupts = 0
    with handling(signal.SIGALRM, interrupt):
        while interrupts < 300:
            for _ in range(64 - int(replay.waiting())):
                replay.add(added)
                added += 1
            interrupts += take_until_interrupted()
    items = np.concatenate([batch.data for batch in jax.device_get(taken)]).tolist()
    assert items == list(range(added - int(replay.waiting())))


@pytest.mark.parametrize("raises", [False, True])
def test_a_handler_sees_the_queue_as_it_was_before_the_take_that_it_interrupts(raises):
    armed, seen = [signal.SIGUSR1], []

    class Signalling(jaxreplay.Steps):
        def rows(self, reader, anchor):
            if armed:
                signal.raise_signal(armed.pop())
            return super().rows(reader, anchor)

    def handler(number, frame):
        seen.append(int(replay.waiting()))
        replay.extend([9, 10])
        if raises:
            sys.exit()

    replay = StatefulBuffer(Buffer(4, view=Signalling(), sampler=jaxreplay.Queue()), 0)
    replay.extend([7, 8])
    with handling(signal.SIGUSR1, handler):
        if raises:
            with pytest.raises(SystemExit):
                replay.take(2)
        assert [replay.take(2).data.tolist() for _ in range(2)] == [[7, 8], [9, 10]]
    assert seen == [2]


def test_ctrl_c_from_another_thread_waits_for_the_change_and_handlers_return():
    done = []

    def work():
        sender = threading.Thread(target=os.kill, args=(os.getpid(), signal.SIGINT))
        sender.start()
        sender.join()
        signal.raise_signal(signal.SIGUSR1)
        done.append("work")

    with (
        handling(signal.SIGINT, signal.default_int_handler),
        handling(signal.SIGUSR1, lambda *_: done.append("handler")),
    ):
        with pytest.raises(KeyboardInterrupt):
            entry_point(uninterrupted)(work)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert done == ["work", "handler"]


def test_a_handler_that_c_code_installed_stays(tmp_path):
    replay, seen = StatefulBuffer(Buffer(4), 0), []
    with handling(signal.SIGUSR1, lambda *_: seen.append(1)), open(tmp_path / "log", "w") as log:
        faulthandler.register(signal.SIGUSR1, log, chain=True)
        try:
            entry_point(signal.raise_signal)(signal.SIGUSR1)
            assert len(replay) == 0
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
    assert seen == [1, 1] and (tmp_path / "log").read_text().count("Current thread") == 2


def test_an_interrupt_that_a_library_disguises_or_drops_is_raised_all_the_same():
    replay = StatefulBuffer(Buffer(4), 0.0)

    class Careless:
        def __array__(self, *args, **kwargs):
            with contextlib.suppress(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
            raise ValueError("as JAX does when comparing static arguments")

    with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        replay.add(Careless())
    assert len(replay) == 0


@pytest.mark.slow
def test_a_handler_may_save_at_any_moment(tmp_path):
    replay, rng, t, saves = _warm(2000), random.Random(0), 9, []

    def save(number, frame):
        replay.save(tmp_path / str(len(saves)))
        saves.append(t)

    with handling(signal.SIGALRM, save):
        for n in range(30):
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 2e-3))
            while len(saves) == n:
                _work(replay, (t := t + 1))
    assert _held(replay) == list(range(t + 1))[-2000:]
    for n, at in enumerate(saves):
        held = _held(
            StatefulBuffer(replay.buffer, jaxreplay.load(tmp_path / str(n), replay.buffer))
        )
        assert held in (list(range(at))[-2000:], list(range(at + 1))[-2000:])


@pytest.mark.slow
def test_a_handler_may_write_at_any_moment_of_a_read():
    replay, rng, added = _warm(), random.Random(0), list(range(10))

    def write(number, frame):
        replay.extend([len(added)])
        added.append(len(added))

    def read():
        anchor = replay.sample(4).anchor
        assert (replay.read(anchor).data == anchor.step - first).all() and len(replay)

    first = replay.contents().id.step[0]
    read()
    with handling(signal.SIGALRM, write):
        for n in range(10, 300):
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-3))
            while len(added) == n:
                read()
    assert _held(replay) == added


def test_tracing_a_take_can_be_interrupted():
    traces = []

    class Slow(jaxreplay.Steps):
        def rows(self, reader, anchor):
            traces.append(None)
            if len(traces) == 1:
                signal.raise_signal(signal.SIGINT)
                pytest.fail("The signal was held back.")
            return super().rows(reader, anchor)

    replay = StatefulBuffer(Buffer(4, view=Slow(), sampler=jaxreplay.Queue()), 0)
    replay.extend([7, 8])
    with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        replay.take(2)
    assert replay.take(2).data.tolist() == [7, 8]


@pytest.mark.slow
@pytest.mark.parametrize("adds_waiting", [True, False])
def test_a_handler_may_use_the_buffer_while_a_call_is_traced(adds_waiting):
    armed, seen = [], []

    def reward(achieved, desired):
        if armed:
            signal.raise_signal(armed.pop())
        return 0.0

    goals = {"achieved_goal": 0, "desired_goal": 0}
    step = Step(goals, reward=0.0, next_obs=goals)
    view = jaxreplay.Transitions(hindsight=jaxreplay.Hindsight(reward))
    replay = StatefulBuffer(Buffer(8, view=view), step)
    replay.add(step)
    assert adds_waiting or len(replay)
    armed.append(signal.SIGUSR1)
    with handling(signal.SIGUSR1, lambda *_: seen.append(replay.sample(2).mask.tolist())):
        assert replay.sample(2).mask.all()
    assert seen == [[True, True]]


def test_compiling_can_be_interrupted():
    traces = []

    def hook(steps, mask):
        if traces:
            traces.pop()
            signal.raise_signal(signal.SIGINT)
            pytest.fail("The signal was held back.")
        return steps

    replay = StatefulBuffer(Buffer(8, on_episode_end=(EpisodeHook(hook, 2),)), Step(0))
    replay.add(Step(7, terminated=True))
    traces.append(True)
    with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        replay.sample(1)
    assert replay.sample(1).data.obs.tolist() == [7]


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize("prefetch", [0, 2])
def test_three_actors_and_a_learner(prefetch):
    buffer = Buffer(3 * 2001, 3, priority=Priority())
    replay = StatefulBuffer(buffer, 0, prefetch=prefetch)
    replay.add([0, 0, 0])
    learned = threading.Event()

    def act(env):
        for t in range(1, 2001):
            replay.add([t], env_ids=[env])
            if t % 200 == 0:  # Or the actors could finish while the learner compiles.
                learned.clear()
                assert learned.wait(60)

    def learn():
        batch = replay.sample(16)
        assert (batch.data == batch.id.step).all()
        replay.update_priorities(batch.anchor, batch.data)

    learn()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            actors, batches = [pool.submit(act, env) for env in range(3)], 0
            while not all(actor.done() for actor in actors):
                learn()
                learned.set()
                batches += 1
            assert [actor.result() for actor in actors] == [None] * 3 and batches > 1
    finally:
        sys.setswitchinterval(interval)
    np.testing.assert_array_equal(replay.contents().data, np.arange(2001)[:, None].repeat(3, 1))
