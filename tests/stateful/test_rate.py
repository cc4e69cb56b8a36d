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
from jaxreplay._stateful.buffer import runner_of
from tests.stateful.test_interrupts import handling

BUFFERS = {
    "steps": Buffer(32, 2),
    "returns": Buffer(32, 2, view=Transitions(2), return_to_go=0.9),
    "queue": Buffer(32, 2, view=Transitions(2), sampler=Queue()),
    "windows": Buffer(32, 2, view=(Steps(), Windows(4))),
}
EXAMPLE = Step(obs=0.0, reward=0.0, terminated=False)
EXAMPLE_2 = Step(obs=0, next_obs=0)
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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
    while sum(x.has_waited for x in tuple(runner_of(replay).limiter._tickets)) < count:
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
    assert full.closed and not ahead().closed


def test_after_close_sampling_needs_min_size_and_something_to_draw():
    few = ahead(min_size=4)
    few.close()
    for call in (few.sample, few.take, few.jit(lambda state, key, _: (state, 0), rows=1)):
        with pytest.raises(Closed, match="after 3 steps.*min_size=4"):
            call(1)
    (emptied := ahead()).trim(last=0)
    emptied.close()
    with pytest.raises(ValueError, match="nothing to sample"):
        emptied.sample(1)


@pytest.mark.parametrize(
    "change",
    [
        lambda replay: replay.sample(2),
        lambda replay: replay.take(2),
        lambda replay: replay.jit(lambda state, key: (state, 0), rows=2)(),
        lambda replay: replay.trim(last=0),
        lambda replay: replay.clear(),
        lambda replay: setattr(replay, "state", replay.buffer.init(0)),
    ],
)
def test_whatever_lets_an_add_go_on_wakes_it(change):
    with ThreadPoolExecutor(1) as pool, ahead(timeout=PATIENCE) as replay:
        adding = pool.submit(replay.add, 4)
        until_waiting(replay)
        change(replay)
        assert adding.result(PATIENCE / 2) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [lambda replay: replay.add(EXAMPLE_2), lambda replay: replay.end_episodes()]
)
def test_whatever_gives_a_learner_something_to_draw_wakes_it(change):
    rate = Rate(1, slack=9, timeout=PATIENCE)
    replay = StatefulBuffer(Buffer(8, view=Transitions(2), sampler=Queue()), EXAMPLE_2, rate=rate)
    replay.add(EXAMPLE_2)
    with ThreadPoolExecutor(1) as pool, replay:
        taking = pool.submit(replay.take, 1)
        until_waiting(replay)
        change(replay)
        assert taking.result(PATIENCE / 2).mask.all()


@pytest.mark.slow
def test_a_queue_at_full_speed_drops_nothing():
    rate = Rate(1, slack=8, timeout=PATIENCE)
    replay, taken = StatefulBuffer(Buffer(32, 1, sampler=Queue()), 0, rate=rate), []

    def act():
        for t in range(1500):
            replay.add([t])

    with ThreadPoolExecutor(1) as pool, replay:
        actor = pool.submit(act)
        while len(taken) < 1500:
            assert replay.waiting()[0] <= 17
            batch = replay.take(8)
            taken += np.asarray(batch.data)[np.asarray(batch.mask)].tolist()
    assert actor.result() is None and taken == list(range(1500))


@pytest.mark.parametrize(
    ("rate", "samples", "adds"),
    [
        ({"rows_per_step": 8, "slack": 40}, 65, 3),
        ({"rows_per_step": 2, "slack": 40}, 65, 9),
        ({"rows_per_step": 16, "slack": 40}, 65, 2),
        ({"rows_per_step": 8, "slack": 4}, 9, 1),
        ({"rows_per_step": 8, "slack": 40, "min_size": 103}, 0, 9),
    ],
)
def test_the_lead_carries_over_to_another_rate(rate, samples, adds, tmp_path):
    saved = StatefulBuffer(Buffer(8), 0, rate=Rate(8, slack=1000))
    saved.extend(np.arange(100))
    saved.sample(8 * 99 - 24)
    saved.save(tmp_path)
    for call, expected in (("sample", samples), ("add", adds)):
        replay = StatefulBuffer(Buffer(8), 0, rate=Rate(**rate, timeout=0))
        replay.load(tmp_path)
        assert sum(goes_through(getattr(replay, call), 1) for _ in range(70)) == expected


def test_a_state_that_is_assigned_below_min_size_starts_the_counts():
    replay = StatefulBuffer(Buffer(900), 0, rate=Rate(1, min_size=500, slack=0, timeout=0))
    replay.add(0)
    replay.state = replay.buffer.extend(replay.buffer.init(0), np.arange(900))
    assert [goes_through(replay.sample, 1) for _ in range(2)] == [True, False]
    replay.state = replay.buffer.extend(replay.buffer.init(0), np.arange(900))
    assert not goes_through(replay.sample, 1)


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
    assert (replay._notes(), len(replay), runner_of(replay).limiter._tickets) == (before, 3, set())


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
