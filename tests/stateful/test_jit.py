"""`StatefulBuffer.jit`, and a `StatefulBuffer` over a mesh."""

import pickle
import signal

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxreplay import Buffer, Priority, Queue, ShardedBuffer, StatefulBuffer, Step


@pytest.mark.core
def test_one_call_adds_what_waits_and_runs_in_place():
    replay, traces = StatefulBuffer(Buffer(200, sampler=Queue()), 0), []
    address = replay.state.bulk[0].unsafe_buffer_pointer()

    @replay.jit
    def learn(state, key, total):
        traces.append(None)
        state, batch = replay.buffer.take(state, key, 100)
        return state, (total + batch.data.sum(), jax.random.bits(key))

    total, added, bits = jnp.int32(0), 0, set()
    for waiting in (0, 1, 0, 3, 70, 1, 0):
        for _ in range(waiting):
            replay.add(added := added + 1)
        total, drawn = learn(total)
        bits.add(int(drawn))
        assert total == added * (added + 1) // 2 and len(replay) == added
    assert len(bits) == 7 and len(traces) == 2
    assert replay.state.bulk[0].unsafe_buffer_pointer() == address


@pytest.mark.parametrize(
    "options",
    [
        {"static_argnums": 1, "donate_argnums": (0,)},
        {"static_argnames": "size", "donate_argnames": ["x"]},
    ],
)
def test_options_count_the_users_arguments(options):
    replay = StatefulBuffer(Buffer(4), 0.0)

    def fn(state, key, x, size):
        return state, x + replay.buffer.sample(state, key, size).data.sum()

    learn = replay.jit(fn, **options)
    replay.add(1.0)
    assert learn(x := jnp.zeros(()), 3) == 3 and x.is_deleted()
    assert learn(jnp.zeros(()), size=2) == 2


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda replay, state: state, TypeError, r"must return \(state, result\)"),
        (lambda replay, state: (0, state), TypeError, r"must return \(state, result\)"),
        (lambda replay, state: (state, replay.add(5.0)), TypeError, "inside jit"),
        (lambda replay, state: (state, len(replay)), TypeError, "inside jit"),
        (lambda replay, state: signal.raise_signal(signal.SIGINT), KeyboardInterrupt, None),
        (
            lambda replay, state: (state, jnp.log(-replay.buffer.size(state))),
            FloatingPointError,
            "nan",
        ),
    ],
)
def test_a_function_that_fails_loses_nothing(body, error, message):
    replay = StatefulBuffer(Buffer(4), 0.0)
    replay.add(7.0)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with jax.debug_nans(error is FloatingPointError), pytest.raises(error, match=message):
            replay.jit(lambda state, key: body(replay, state))()
    finally:
        signal.signal(signal.SIGINT, before)
    assert replay.contents().data.tolist() == [7, 0, 0, 0]


def test_errors_of_jax_name_the_users_function_and_argument():
    def learn(state, key, rate):
        return state, 1 if rate else 2

    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"(?s)learn at .*argument rate"):
        StatefulBuffer(Buffer(4), 0.0).jit(learn)(1.0)


@pytest.mark.parametrize(
    "kind", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=pytest.mark.slow)]
)
def test_a_sharded_store(kind, tmp_path):
    mesh, learners = (
        jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices()[i : i + 2]) for i in (0, 2)
    )
    buffer = ShardedBuffer(Buffer(16, 2, sampler=Queue(Priority(1.0, 1.0, 0.0))), mesh, "data")
    rows = NamedSharding(learners, P("data"))
    replay = StatefulBuffer(buffer, Step(0), batch_device=rows, prefetch=1)
    replay.add(Step([0, 10]))
    replay.add(Step([11]), env_ids=[1])
    batch = replay.take(4)
    assert batch.data.obs.sharding == rows and batch.data.obs.tolist() == [0, 0, 10, 11]
    replay.update_priorities(batch.anchor, [1.0, 1.0, 1.0, 2.0])
    replay.save(tmp_path)

    loaded = StatefulBuffer(buffer, Step(0))
    loaded.load(tmp_path)
    for one in (replay, loaded, pickle.loads(pickle.dumps(replay))):
        for beta in (1.0, 0.0):
            batch = jax.device_get(one.sample(64, beta=beta))
            weights = dict(zip(batch.data.obs.tolist(), batch.weight.tolist(), strict=True))
            assert weights == pytest.approx({0: 0.5, 10: 1.5, 11: 1.5 / 2**beta})
    replay.add(Step([1, 12]))
    assert replay.jit(lambda state, key: (state, buffer.waiting(state)))().tolist() == [1, 1]
    assert replay.state.counters.sharding.is_equivalent_to(NamedSharding(mesh, P("data")), 2)
    with pytest.raises(ValueError, match="Leave device out"):
        StatefulBuffer(buffer, Step(0), device=jax.devices()[0])
