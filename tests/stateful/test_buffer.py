import copy
import dataclasses
import pickle
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings

import jaxreplay
from jaxreplay import Buffer, Episodes, Frames, Priority, StatefulBuffer, Step, StepId, Transitions
from jaxreplay._stateful import buffer as stateful
from tests.model import CONFIGS, Model, examples, operations, run


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hooks, frames", "queue, no reward"])
@settings(max_examples=examples(6))
@given(history=operations())
def test_random_histories(name, history):
    config = CONFIGS[name]
    subject = StatefulBuffer(config.buffer, config.example, jumps="keep")
    run(subject, Model(config), history, samples_when_empty=False)


@pytest.mark.core
def test_copies_what_it_is_given_and_never_the_store():
    replay, item = StatefulBuffer(Buffer(200), np.zeros(2)), np.zeros(2, np.float32)
    address = replay.state.bulk[0].unsafe_buffer_pointer()
    for t in range(150):  # More than is staged at once.
        item[:] = t
        replay.add(item)
    items = np.full((3, 2), 150, np.float32)
    replay.extend(items)
    items[:] = -1
    replay.sample(4)
    assert replay.contents().data[:153, 0].tolist() == [*range(151), 150, 150]
    assert replay.state.bulk[0].unsafe_buffer_pointer() == address


def test_every_dtype_passes_the_host_bit_for_bit():
    item = {
        "key": jax.random.split(jax.random.key(1), 3),
        "half": jnp.array([np.nan, 1.5, -0.0], jnp.bfloat16),
        "odd": np.full((3, 7), 255, np.uint8),
        "flag": np.array([True, False, True]),
        "big": np.full(3, 16777217, np.int32),
    }
    replay = StatefulBuffer(Buffer(3, 3), jax.tree.map(lambda x: x[0], item))
    replay.add(item)
    held = jax.tree.map(lambda x: x[0], replay.contents().data)
    assert (held.pop("key") == item.pop("key")).all()
    assert all(
        np.asarray(held[name]).tobytes() == np.asarray(x).tobytes() for name, x in item.items()
    )


@pytest.mark.parametrize(
    ("field", "value", "error"),
    [
        ("obs", np.zeros(3, np.float32), "shape"),
        ("obs", np.float64([1e39, 0]), "does not fit"),
        ("action", np.float32(0), "dtype"),
        ("action", np.int64(2**31), "does not fit"),
        ("terminated", 2, "flag"),
        ("terminated", None, "is None"),
        ("reward", 0.0, "lacks it"),
    ],
)
def test_plain_numpy_steps_are_checked_like_any_other(field, value, error):
    step = Step(np.float64([1.5, 2]), np.int64(3), terminated=False)
    replay = StatefulBuffer(Buffer(2), step)
    with pytest.raises((TypeError, ValueError), match=f"step.{field}.*{error}"):
        replay.add(step.replace(**{field: value}))
    replay.add(step)
    replay.add(step.replace(obs=np.float32([[4, 5], [6, 7]])[:, 0], terminated=1.0, first=True))
    replay.add(step, mask=False)
    held = replay.contents().data
    assert (held.obs.tolist(), held.action.tolist()) == ([[1.5, 2], [4, 6]], [3, 3])
    assert (held.truncated.tolist(), held.terminated.tolist()) == ([True, False], [False, True])


def test_env_ids_serve_the_envs_that_answered():
    replay = StatefulBuffer(Buffer(6, 3), Step(0))
    replay.add(Step([20, 0]), env_ids=[2, 0])
    replay.add(Step([21, 10], first=[True, False]), env_ids=np.array([2, 1]), mask=[True, False])
    replay.add(Step(np.zeros(0, np.int32)), env_ids=[])
    held = replay.contents()
    assert held.data.obs.tolist() == [[0, 0, 20], [0, 0, 21]]
    assert held.mask.tolist() == [[True, False, True], [False, False, True]]
    assert held.data.truncated[:, 2].tolist() == [True, False]
    for ids, message in (([0, 0], "distinct"), ([0, 3], "0 to 2"), ([0], "shape")):
        with pytest.raises(ValueError, match=message):
            replay.add(Step([1, 2]), env_ids=ids)
    assert len(replay) == 3


def test_errors_lose_nothing():
    replay = StatefulBuffer(Buffer(4, priority=Priority()), 0)
    with pytest.raises(ValueError, match="nothing to sample"):
        replay.sample(2)
    replay.add(7)
    with pytest.raises(TypeError, match="step has dtype"):
        replay.add(0.5)
    with pytest.raises(ValueError, match="values has shape"):
        replay.update_priorities(StepId([0], [0]), [1.0, 2.0])
    assert replay.sample(2).data.tolist() == [7, 7]


def _filled(**options):
    replay = StatefulBuffer(Buffer(100, priority=Priority(1.0, 0.5)), 0, **options)
    replay.extend(np.arange(100))
    return replay


def test_the_seed_decides_the_draws():
    a, b, c = (_filled(seed=seed).sample(16).data.tolist() for seed in (1, 1, 2))
    assert a == b != c


@pytest.mark.slow
def test_store_and_batches_lie_on_their_devices():
    host, learner = jax.devices("cpu")[1], jax.devices()[0]
    replay = _filled(device=host, batch_device=learner, prefetch=2)
    for _ in range(4):
        batch = replay.sample(8)
        replay.update_priorities(batch.anchor, batch.weight + 1)
        replay.write(replay.shift(batch.id, 0), extras=replay.read(batch.id).data)
        replay.add(batch.data[0])
    assert {x.device for x in jax.tree.leaves(batch)} == {learner}
    assert {x.device for x in jax.tree.leaves(replay.state)} == {host}


@pytest.mark.slow
def test_prefetched_batches_are_new_of_the_right_size_and_of_bounded_age():
    replay = _filled(prefetch=3)
    batches = [tuple(replay.sample(size).data.tolist()) for size in (16, 16, 16, 16, 16, 8, 16)]
    assert [len(batch) for batch in batches] == [16] * 5 + [8, 16]
    assert len(set(batches)) == 7
    replay.extend(np.arange(100, 200))
    is_new = [bool(replay.sample(16).data.min() >= 100) for _ in range(4)]
    assert is_new == sorted(is_new) and not is_new[0] and is_new[3]
    replay.clear()
    with pytest.raises(ValueError, match="nothing to sample"):
        replay.sample(16)
    replay.add(-1)
    assert replay.sample(16).data.tolist() == [-1] * 16


def test_batches_that_are_prefetched_together_are_those_drawn_one_by_one():
    plain, prefetching = _filled(seed=3), _filled(seed=3, prefetch=8)
    for _ in range(20):
        assert prefetching.sample(8).data.tolist() == plain.sample(8).data.tolist()


@pytest.mark.slow
def test_a_prefetched_batch_gets_the_beta_and_gamma_of_its_call():
    step = Step(0, reward=0.0, next_obs=0)
    buffer = Buffer(2, view=Transitions(), priority=Priority(1.0, 0.0, 0.0))
    replay = StatefulBuffer(buffer, step, prefetch=2)
    replay.add(step)
    replay.add(step)
    replay.update_priorities(StepId([0, 0], [0, 1]), [1.0, 4.0])
    for beta, gamma in ((0.0, 0.5), (0.5, 0.5), (1.0, 0.25)):
        batch = replay.sample(64, beta=beta, view=Transitions(gamma=gamma))
        chex.assert_trees_all_close(jnp.unique(batch.weight).min(), jnp.float32(4.0**-beta))
        assert (batch.data.discount == gamma).all()


@pytest.mark.parametrize(
    "call",
    [
        lambda replay: replay.read(3),
        lambda replay: replay.epoch(0),
        lambda replay: replay.take(2, beta=-1),
        lambda replay: replay.future(StepId([0], [0]), gamma=3),
        lambda replay: jax.jit(lambda g: replay.future(StepId([0], [0]), gamma=g))(0.5),
        lambda replay: jax.jit(lambda: replay.sample(16))(),
        lambda replay: (replay.add(0, mask=False), jax.jit(lambda: replay.sample(16))()),
        lambda replay: jax.jit(lambda: replay.take(16))(),
        lambda replay: replay.jit(lambda state, key: state)(),
    ],
)
def test_a_refused_call_uses_no_key(call):
    untouched, refused = _filled(), _filled()
    with pytest.raises((TypeError, ValueError), match="must|inside jit"):
        call(refused)
    chex.assert_trees_all_equal(refused.sample(16), untouched.sample(16))


@pytest.mark.slow
def test_a_resumed_run_draws_what_an_unsaved_one_does(tmp_path):
    unsaved, saved, resumed = _filled(seed=3), _filled(seed=3), _filled(seed=4)
    for replay in (unsaved, saved):
        replay.update_priorities(replay.sample(8).anchor, np.arange(8.0))
        replay.add(100)
    saved.save(tmp_path)
    resumed.add(5)
    resumed.load(tmp_path)
    chex.assert_trees_all_equal(unsaved.sample(8), saved.sample(8), resumed.sample(8))
    with pytest.raises(FileNotFoundError):
        resumed.load(tmp_path / "nowhere")
    assert len(resumed) == 100


def _saved_and_loaded(replay, folder, prefetch):
    replay.save(folder)
    resumed = _filled(prefetch=prefetch)
    resumed.sample(8)
    resumed.load(folder)
    return resumed


@pytest.mark.slow
@pytest.mark.parametrize("adding", [False, True])
@pytest.mark.parametrize(
    "resume",
    [
        _saved_and_loaded,
        lambda replay, *args: _saved_and_loaded(copy.copy(replay), *args),
        lambda replay, *_: copy.copy(replay),
        lambda replay, *_: pickle.loads(pickle.dumps(replay)),
    ],
)
@pytest.mark.parametrize("prefetch", [2, 5])
def test_saving_changes_nothing_in_a_run_that_prefetches(resume, adding, prefetch, tmp_path):
    def draws(replay, steps):
        batches, ids = [], []
        for t in steps:
            if adding:
                replay.add(100 + t)
            batches.append(replay.sample(8).data.tolist())
            ids.append(replay.epoch(50).step.tolist())  # Its keys lie between those of the batches.
        return batches, ids

    uninterrupted, saved = (_filled(seed=3, prefetch=prefetch) for _ in range(2))
    assert draws(uninterrupted, range(3)) == draws(saved, range(3))
    resumed = resume(saved, tmp_path, prefetch)
    batches, ids = draws(uninterrupted, range(3, 12))
    assert draws(saved, range(3, 12)) == (batches, ids)
    resumed_batches, resumed_ids = draws(resumed, range(3, 12))
    redrawn = prefetch if adding else 0  # These are drawn from a store that has newer steps.
    assert (resumed_batches[redrawn:], resumed_ids) == (batches[redrawn:], ids)


@pytest.mark.parametrize("how", ["assign", "load"])
def test_a_new_state_drops_the_prefetched_batches_and_the_waiting_steps(how, tmp_path):
    replay = _filled(prefetch=2)
    replay.sample(8)
    replay.add(100)
    state = replay.buffer.add(replay.buffer.init(0), -1)
    if how == "assign":
        replay.state = state
    else:
        jaxreplay.save(tmp_path, replay.buffer, state)
        replay.load(tmp_path)
    assert [replay.sample(8).data.tolist() for _ in range(3)] == [[-1] * 8] * 3


def test_takes_over_a_state_of_its_own_buffer_only():
    replay = _filled()
    replay.state = replay.buffer.add(replay.buffer.init(0), 7)
    assert replay.sample(1).data.tolist() == [7]
    for state in (replay.buffer.init(0.0), dataclasses.replace(replay.buffer, capacity=4).init(0)):
        with pytest.raises(ValueError, match="another"):
            replay.state = state


def test_env_ids_add_nothing_for_envs_that_an_earlier_staged_step_had():
    replay = StatefulBuffer(Buffer(30, 3), 0)
    for _ in range(2):
        replay.add([1, 2, 3])
        replay.add([4, 5, 6])
        assert replay.can_sample()
        replay.add([7], env_ids=[0])
        replay.add([8], env_ids=[1])
        held = replay.contents()
    assert [held.data[held.mask[:, e], e].tolist() for e in range(3)] == [
        [1, 4, 7] * 2,
        [2, 5, 8] * 2,
        [3, 6] * 2,
    ]


def test_the_state_stays_valid_until_the_next_update():
    replay = _filled()
    state = replay.state
    replay.sample(32), replay.contents(), len(replay)
    assert replay.buffer.size(state) == 100


@pytest.mark.slow
@pytest.mark.parametrize("waiting", [0, 1, 3])
def test_a_call_inside_jit_or_a_batch_beyond_memory_loses_nothing(waiting):
    replay = StatefulBuffer(Buffer(9, priority=Priority()), np.zeros(1000))
    replay.add(np.ones(1000))
    ids = replay.sample(2).anchor
    calls = (
        lambda x: replay.sample(2),
        lambda x: replay.add(x * np.ones(1000)),
        lambda x: replay.update_priorities(ids, x * np.ones(2)),
        lambda x: replay.clear(),
        lambda x: replay.contents(),
    )
    for n, call in enumerate(calls, 1):
        for _ in range(waiting):
            replay.add(np.ones(1000))
        with pytest.raises(TypeError, match="inside jit"):
            jax.jit(call)(1.0)
        with pytest.raises(MemoryError, match="Lower batch_size"):
            replay.sample(2**31 - 1)
        assert len(replay) == min(1 + n * waiting, 9)
    assert (replay.sample(2).data == 1).all()


@pytest.mark.slow
def test_a_nan_that_jax_is_asked_to_find_loses_nothing():
    replay = StatefulBuffer(Buffer(4), 0.0)
    replay.add(np.nan)
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        replay.sample(2)
    assert len(replay) == 1


def test_is_built_from_a_state():
    buffer = Buffer(4)
    replay = StatefulBuffer(buffer, buffer.extend(buffer.init(0), [10, 11]))
    replay.add(12)
    assert replay.contents().data.tolist() == [10, 11, 12, 0]
    with pytest.raises(ValueError, match=r"item is float32\[\] in the state but int32"):
        replay.state = buffer.init(0.0)


@pytest.mark.slow
def test_an_empty_buffer_gives_up_its_store_to_load(tmp_path, monkeypatch):
    buffer, stores = Buffer(12_345), []
    jaxreplay.save(tmp_path, buffer, buffer.add(buffer.init(0), 7))
    shape, load = jax.eval_shape(buffer.init, 0).bulk[0].shape, stateful.load_with_notes

    def counting(*args):
        loaded = load(*args)
        stores.append(sum(x.shape == shape for x in jax.live_arrays()))
        return loaded

    monkeypatch.setattr(stateful, "load_with_notes", counting)
    replay = StatefulBuffer(buffer, 0)
    with pytest.raises(FileNotFoundError):
        replay.load(tmp_path / "nowhere")
    replay.add(3)
    assert replay.sample(1).data.tolist() == [3]
    replay.clear()
    replay.load(tmp_path)
    assert stores == [1] and replay.sample(1).data.tolist() == [7]


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_is_an_independent_buffer(clone):
    device = jax.devices("cpu")[1]
    replay = _filled(seed=5, device=device)
    replay.sample(4)
    replay.add(100)
    twin = clone(replay)
    chex.assert_trees_all_equal(replay.sample(16), twin.sample(16))
    replay.add(101)
    twin.add(-1)
    assert [r.contents().data[-2:].tolist() for r in (replay, twin)] == [[100, 101], [100, -1]]
    assert twin.sample(1).data.device == device


def test_the_pickle_of_an_earlier_release_is_refused_with_the_way_to_migrate():
    with pytest.raises(ValueError, match="earlier jaxreplay.*jaxreplay.save"):
        pickle.loads(Path(__file__).with_name("released.pickle").read_bytes())


def test_prefetch_draws_once_for_each_call_while_gamma_is_annealed(monkeypatch):
    step, draws = Step(0, reward=0.0, next_obs=0), []
    replay = StatefulBuffer(Buffer(2, view=Transitions()), step, prefetch=1)
    replay.add(step)
    draw = replay._batches._draw

    def counted(request, *args):
        drawn = draw(request, *args)  # It raises until its program is compiled.
        draws.append(request[1].view.gamma)
        return drawn

    monkeypatch.setattr(replay._batches, "_draw", counted)
    for gamma in (0.1, 0.2, 0.3, 0.3):
        replay.sample(4, view=Transitions(gamma=gamma))
    assert draws == [0.1] * 2 + [0.2, 0.3] + [0.3] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "warning", "why"),
    [
        (
            {"view": Episodes(9)},
            "Episodes.* needs 9 steps per env, but each env stores 2",
            "an episode's first step, within the 2",
        ),
        (
            {"frames": Frames(4)},
            "Frames.* needs 4 steps.* stores 2",
            "earlier frames.*within the 2",
        ),
    ],
)
def test_a_ring_too_short_for_its_view_is_named(options, warning, why):
    with pytest.warns(UserWarning, match=warning) as caught:
        replay = StatefulBuffer(Buffer(8, 4, **options), Step(0))
    assert len(caught) == 1
    replay.extend(Step(np.zeros((9, 4), int), truncated=np.arange(9)[:, None] + np.zeros(4) == 8))
    with pytest.raises(ValueError, match=f"nothing to sample.*{why}"):
        replay.sample(1)


@pytest.mark.slow
def test_a_loop_compiles_once_and_then_stays_out_of_jaxs_python():
    replay, compilations, calls = _filled(), [], []

    def iteration():
        replay.add(1)
        replay.update_priorities(replay.sample(11).anchor, np.ones(11))

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            compilations.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        iteration()
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert compilations.count("jit(advance)") == compilations.count("jit(update_priorities)") == 1
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_name))
    try:
        iteration()
    finally:
        sys.setprofile(None)
    assert "locked" in calls and "cache_miss" not in calls
