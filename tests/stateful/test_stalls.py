"""While one thread compiles or reads a disk, the others go on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreplay import (
    Buffer,
    Frames,
    Offload,
    Priority,
    Queue,
    Rate,
    StatefulBuffer,
    StepId,
    Transitions,
    Uniform,
    datasets,
)
from jaxreplay._external import rings
from jaxreplay._saving.storage import Disk
from jaxreplay._stateful.buffer import runner_of
from jaxreplay.datasets._readers.video import Decoders
from tests.datasets import lerobot
from tests.stateful.gates import Gate, on_compiling
from tests.stateful.test_offload import assert_own_pixels, step

RATE = Rate(1, slack=10**6, timeout=60)
ID = StepId([0], [0])


def act(replay, start, stop):
    """Enough adds to fill the host's list of them, and a call that needs the device."""
    for t in range(start, stop):
        replay.add(step(t))
    assert replay.stats().added == stop


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        lambda replay, _: replay.sample(13),
        lambda replay, _: replay.take(13),
        lambda replay, _: replay.extend(jax.tree.map(lambda x: np.stack([x]), step(0)), False),
        lambda replay, _: replay.read(ID),
        lambda replay, _: replay.update_priorities(ID, [2.0]),
        lambda replay, _: replay.trim(last=99),
        lambda replay, _: replay.jit(lambda state, key: (state, 13), rows=1)(),
        lambda replay, folder: replay.save(folder),
    ],
    ids=["sample", "take", "extend", "read", "update", "trim", "jit", "save"],
)
def test_no_thread_waits_for_anothers_compiling(call, tmp_path):
    replay = StatefulBuffer(Buffer(7, sampler=Queue(Priority())), step(0), rate=RATE)
    act(replay, 0, 70)
    with on_compiling(lambda _: gate.stop()), (gate := Gate()).stopping(call, replay, tmp_path):
        act(replay, 70, 140)


@pytest.mark.slow
def test_nothing_compiles_under_the_lock_whatever_the_arguments():
    replay, under_lock = StatefulBuffer(Buffer(8), 0.0), []
    learn = replay.jit(lambda state, key, x, n: (state, x * n), static_argnums=1)
    with on_compiling(lambda _: under_lock.append(runner_of(replay).lock._is_owned())):
        x = learn(learn(learn(jnp.ones(2), 2), 2), 3)  # The second `x` is committed to a device.
        for other in (np.ones(3), 1.0, 2.0, 1, x.astype(int)):
            learn(other, 3)
    assert len(under_lock) >= 6 and not any(under_lock)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sampler", "options", "arguments"),
    [
        (Priority(), {"prefetch": 3, "rate": RATE}, {"beta": 0.5}),
        (Queue(Uniform()), {"rate": RATE}, {"fields": ["obs"]}),
        (Uniform(), {"offload": Offload("obs/pixels"), "prefetch": 1}, {}),
    ],
)
def test_after_warm_up_nothing_compiles_and_nothing_differs(sampler, options, arguments, tmp_path):
    def joined(t):
        return step(t).replace(next_obs=step(t + 1).obs)

    def loop(replay, folder):
        drawn = []
        for t in range(150):
            replay.add(joined(t).replace(first=True) if t == 99 else joined(t))
            if t > 70 and t % 7 < 3:
                draw = replay.take if isinstance(sampler, Queue) else replay.sample
                drawn += [draw(4, **arguments), draw(4, **arguments)]
                if sampler == Priority():
                    replay.update_priorities(drawn[-1].anchor, drawn[-1].data.reward)
                    replay.update_priorities(drawn[-2].anchor, np.ones(4))
            if t % 50 == 49:
                replay.save(folder, wait=False).result()
        return jax.device_get((drawn, len(replay)))

    buffer = Buffer(99, view=Transitions(2), frames=Frames(2), sampler=sampler)
    warm, cold = (StatefulBuffer(buffer, joined(0), **options) for _ in range(2))
    jax.clear_caches()
    warm.warm_up(4, **arguments)
    with on_compiling((compiled := []).append):
        drawn = loop(warm, tmp_path / "warm")
    assert not compiled
    jax.tree.map(np.testing.assert_array_equal, drawn, loop(cold, tmp_path / "cold"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"beta": 1.0}, "beta is for sample"), ({"batch_size": 4, "veiw": 0}, "got 'veiw'")],
)
def test_warm_up_names_a_wrong_argument(arguments, message):
    with pytest.raises(TypeError, match=message):
        StatefulBuffer(Buffer(8), 0).warm_up(**arguments)


def offloaded(**options):
    buffer = Buffer(8, sampler=Queue(Uniform()))
    replay = StatefulBuffer(buffer, step(0), offload=Offload("obs/pixels"), rate=RATE, **options)
    act(replay, 0, 8)
    return replay


@pytest.mark.slow
@pytest.mark.parametrize("extends", [False, True])
@pytest.mark.parametrize("call", ["sample", "contents"])
def test_a_slow_read_delays_no_add_and_gets_the_frames_that_it_drew(call, extends, monkeypatch):
    replay, gate = offloaded(), Gate().before(monkeypatch, rings.ArrayRing, "read")
    with gate.stopping(getattr(replay, call), *[16] * (call == "sample")) as reading:
        if extends:
            replay.extend(jax.tree.map(lambda *x: np.stack(x), *map(step, range(8, 28))))
        act(replay, 28 if extends else 8, 40)
        assert_own_pixels(replay.sample(16))
    assert_own_pixels(reading.result())
    assert reading.result().data.obs["x"].max() < 8


def test_a_batch_that_is_drawn_in_the_middle_of_an_extend_has_its_own_frames(monkeypatch):
    replay, gate = offloaded(), Gate()
    write = rings.ArrayRing.write
    monkeypatch.setattr(rings.ArrayRing, "write", lambda *x: write(*x) or gate.stop())
    steps = jax.tree.map(lambda *x: np.stack(x), *map(step, range(8, 16)))
    with gate.stopping(replay.extend, steps):
        assert_own_pixels(batch := replay.sample(16))
    assert batch.data.obs["x"].max() < 8 <= replay.sample(16).data.obs["x"].min()


def test_a_slow_take_delays_no_add_and_takes_each_step_once(monkeypatch):
    replay, gate = offloaded(), Gate().before(monkeypatch, rings.ArrayRing, "read")
    with gate.stopping(replay.take, 6) as taking:
        assert len(replay) == 8
        for t in range(8, 12):
            replay.add(step(t))
    for batch, expected in ((taking.result(), range(6)), (replay.take(6), range(6, 12))):
        assert_own_pixels(batch)
        assert batch.data.obs["x"].tolist() == list(expected)


def test_prefetched_reads_delay_no_add(monkeypatch):
    replay = offloaded(prefetch=3)
    replay.sample(16)
    runner_of(replay).leaves.close()  # It waits for the batches so far.
    with Gate().before(monkeypatch, rings.ArrayRing, "read") as gate:
        batches = [replay.sample(16) for _ in range(2)]
        gate.wait()
        act(replay, 8, 40)
    for batch in batches + [replay.sample(16) for _ in range(6)]:
        assert_own_pixels(batch)


def test_a_read_of_actions_does_not_wait_for_videos(tmp_path, monkeypatch):
    lerobot.write(tmp_path, 3)
    replay = datasets.open(tmp_path, prefetch=2)
    with Gate().before(monkeypatch, Decoders, "frames").stopping(replay.sample, 1):
        assert replay.read(ID, fields=["action"]).data.action.tolist() == [[1, 1]]


@pytest.mark.slow
def test_a_load_delays_no_other_call(tmp_path, monkeypatch):
    replay = StatefulBuffer(Buffer(7, sampler=Queue(Priority())), step(0), rate=RATE)
    act(replay, 0, 3)
    replay.save(tmp_path)
    with Gate().before(monkeypatch, Disk, "read").stopping(replay.load, tmp_path):
        act(replay, 3, 80)
    assert replay.stats().added == 3
