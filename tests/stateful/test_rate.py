"""`Rate` and `close`: who waits, for what, and what ends a wait."""

import _thread
import contextlib
import copy
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxreplay import Buffer, Closed, Queue, Rate, StatefulBuffer, Step, Steps, Transitions, Windows
from tests.stateful.test_interrupts import handling

BUFFERS = {
    "steps": Buffer(32, 2),
    "returns": Buffer(32, 2, view=Transitions(2), return_to_go=0.9),
    "queue": Buffer(32, 2, view=Transitions(2), sampler=Queue()),
    "windows": Buffer(32, 2, view=(Steps(), Windows(4))),
}
EXAMPLE = Step(obs=0.0, reward=0.0, terminated=False)
PATIENCE = 60  # Seconds. Only a test that fails waits this long.


def step(ends=False):
    return Step(obs=np.zeros(2), reward=np.zeros(2), terminated=np.full(2, ends))


def goes_through(call, *args):
    with contextlib.suppress(TimeoutError):
        call(*args)
        return True
    return False


rates = st.builds(
    dict,
    rows_per_step=st.sampled_from([0.25, 1, 3, 40]),
    min_size=st.sampled_from([1, 5, 50]),
    slack=st.sampled_from([0, 0.5, 4, 30]),
)


@pytest.mark.parametrize("name", ["steps", "returns"])
@given(
    settings=rates, prefetch=st.sampled_from([0, 2]), calls=st.lists(st.integers(0, 7), min_size=30)
)
def test_calls_wait_exactly_as_the_inequality_says(name, settings, prefetch, calls):
    rate = Rate(**settings, timeout=0)
    replay = StatefulBuffer(BUFFERS[name], EXAMPLE, rate=rate, prefetch=prefetch)
    added = rows = 0
    for call in calls:
        d = rows - rate.rows_per_step * (added - rate.min_size)
        may_sample = d <= rate.slack and added >= rate.min_size and replay.can_sample()
        may_add = d >= -rate.slack or not replay.can_sample()
        assert may_add or may_sample
        if call < 4:
            mask = [True, call > 0]
            assert goes_through(replay.add, step(ends=call == 3), mask) == may_add
            added += may_add * sum(mask)
        else:
            assert goes_through(replay.sample, 8) == may_sample
            rows += may_sample * 8
    assert replay.stats().added == added


@pytest.mark.parametrize("name", BUFFERS)
@given(settings=rates, prefetch=st.sampled_from([0, 2]), size=st.sampled_from([1, 64]))
def test_no_settings_block_both_sides(name, settings, prefetch, size):
    replay = StatefulBuffer(
        BUFFERS[name], EXAMPLE, rate=Rate(**settings, timeout=PATIENCE), prefetch=prefetch
    )
    draw = {"queue": replay.take, "windows": lambda n: replay.sample(n, view=Windows(4))}

    def act():
        with contextlib.suppress(Closed):
            for t in range(10**6):
                replay.add(step(ends=t % 7 == 6))

    with ThreadPoolExecutor() as pool, replay:
        actor = pool.submit(act)
        batches = [draw.get(name, replay.sample)(size) for _ in range(3)]
    actor.result()
    assert all(batch.mask.any() for batch in batches)


def test_eight_actors_end_within_the_slack_and_one_call():
    rate = Rate(2, min_size=128, slack=100, timeout=PATIENCE)
    replay = StatefulBuffer(Buffer(4096, 64), 0, rate=rate, prefetch=1)

    def act(number):
        with contextlib.suppress(Closed):
            while True:
                replay.add(np.full(8, number), env_ids=8 * number + np.arange(8))

    with ThreadPoolExecutor(8) as pool, replay:
        actors = [pool.submit(act, number) for number in range(8)]
        for _ in range(100):
            batch = replay.sample(32)
            assert (batch.data == batch.id.env // 8).all()
    for actor in actors:
        actor.result()
    assert -100 - 2 * 8 <= 3200 - 2 * (replay.stats().added - 128) <= 100 + 32


def ahead(**options):
    """Its actor has to wait for two rows."""
    replay = StatefulBuffer(Buffer(8), 0, rate=Rate(1, slack=0, **options))
    replay.extend([1, 2, 3])
    return replay


def until_waiting(replay, count=1):
    while len(replay._limiter._waiters) < count:
        threading.Event().wait(0.001)


def test_close_wakes_both_sides_and_leaves_the_steps(tmp_path):
    full, empty = ahead(), StatefulBuffer(Buffer(8), 0, rate=Rate(1, slack=0))
    learn = empty.jit(lambda state, key: (state, 0), rows=1)
    with ThreadPoolExecutor(5) as pool:
        calls = [pool.submit(full.add, 4), pool.submit(full.extend, [4])]
        calls += [pool.submit(empty.sample, 1), pool.submit(empty.take, 1), pool.submit(learn)]
        until_waiting(full, 2)
        until_waiting(empty, 3)
        full.save(tmp_path)
        full.close()
        empty.close()
    assert all(isinstance(call.exception(), Closed) for call in calls)
    with pytest.raises(Closed):
        full.add(4)
    assert [full.sample(64).data.max() for _ in range(2)] == [3, 3]
    with pytest.raises(ValueError, match="nothing to sample"):
        empty.sample(1)


def test_a_buffer_with_no_rate_closes_too():
    with StatefulBuffer(Buffer(8), 0) as replay:
        replay.add(1)
        replay.add(2)
    for call in (lambda: replay.add(3), lambda: replay.extend([3])):
        with pytest.raises(Closed):
            call()
    assert len(replay) == 2


@pytest.mark.parametrize("call", ["add", "sample", "take"])
def test_ctrl_c_ends_a_wait_and_loses_nothing(call):
    replay = ahead(timeout=PATIENCE)
    if call != "add":
        replay.sample(3)
    before = replay._notes()
    thread = threading.Thread(target=lambda: (until_waiting(replay), _thread.interrupt_main()))
    # A shell starts a background job with Ctrl-C ignored.
    with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        thread.start()
        getattr(replay, call)(4)
    thread.join()
    assert (replay._notes(), len(replay), replay._limiter._waiters) == (before, 3, set())


def test_a_compiled_learner_counts_for_its_rows():
    replay = ahead(timeout=0)
    learn = replay.jit(lambda state, key: (state, 7), rows=2)
    with pytest.raises(TimeoutError, match="Adding waited 0 s for samples: 0 rows .* 3 steps"):
        replay.add(4)
    assert [goes_through(learn) for _ in range(3)] == [True, True, False]
    assert replay.jit(lambda state, key: (state, 7))() == 7
    assert goes_through(replay.add, 4)


def test_take_counts_only_the_rows_that_it_fills():
    replay = StatefulBuffer(Buffer(8, sampler=Queue()), 0, rate=Rate(1, slack=1, timeout=0))
    for t in range(5):
        replay.add(t)
        assert replay.take(4).mask.sum() == 1
        with pytest.raises(TimeoutError, match="something to draw"):
            replay.take(4)


def test_a_save_and_a_copy_keep_the_counts_and_clear_resets_them(tmp_path):
    replay = ahead(timeout=0)
    replay.sample(1)
    replay.save(tmp_path)
    loaded = StatefulBuffer(Buffer(8), 0, rate=Rate(1, slack=0, timeout=0))
    loaded.load(tmp_path)
    for other in (loaded, copy.copy(replay)):
        assert [goes_through(other.sample, 1) for _ in range(3)] == [True, True, False]
    replay.clear()
    replay.add(1)
    assert [goes_through(replay.sample, 1) for _ in range(2)] == [True, False]


def test_steps_that_came_with_no_counts_put_neither_side_ahead():
    replay = StatefulBuffer(Buffer(8), ahead().state, rate=Rate(5, slack=0, timeout=0))
    assert [goes_through(replay.add, 4) for _ in range(2)] == [True, False]


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"rows_per_step": 0}, "rows_per_step"),
        ({"slack": -1}, "slack"),
        ({"slack": float("nan")}, "slack"),
        ({"min_size": 0}, "min_size"),
        ({"timeout": -1}, "timeout"),
    ],
)
def test_bad_settings_are_named(arguments, name):
    with pytest.raises(ValueError, match=name):
        Rate(**{"rows_per_step": 1, "slack": 1} | arguments)
