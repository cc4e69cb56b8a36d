"""`StatefulBuffer.jit`, and a `StatefulBuffer` over a mesh."""

import functools
import pickle
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxreplay import Buffer, Priority, Queue, ShardedBuffer, StatefulBuffer, Step


@pytest.mark.slow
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
        (lambda replay, state: (jax.vmap(lambda: state, axis_size=2)(), 0), TypeError, "shapes"),
        (lambda replay, state: (jax.tree.map(jnp.float32, state), 0), TypeError, "dtypes"),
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


def _failing_callback(x):
    def fail(x):
        raise ValueError("out of luck")

    return jax.pure_callback(fail, jax.ShapeDtypeStruct((), jnp.float32), x.sum())


def _too_large(x):
    """Needs 256 TB, more than can be addressed. On the CPU it fails after the call has returned."""
    column = jnp.arange(2**23)
    return jnp.sort(column[:, None] * column * x[0, 0], 0)[5, 7]


@pytest.mark.parametrize("recover", ["load", "load at once", "assign"])
@pytest.mark.parametrize("failure", [_failing_callback, _too_large])
def test_after_a_failure_on_the_device_calls_say_how_to_recover(failure, recover, tmp_path):
    replay = StatefulBuffer(Buffer(4), 0.0, prefetch=1)
    replay.add(7.0)
    replay.save(tmp_path)
    replay.sample(2)
    learn = replay.jit(lambda state, key, x: (state, failure(x)))
    cause = "out of luck" if failure is _failing_callback else "(?i:out of memory)"
    x = jnp.ones((500, 500))
    with pytest.raises(RuntimeError, match=cause):
        learn(x).block_until_ready()
    calls = (
        lambda: len(replay),
        lambda: replay.add(1.0),
        lambda: replay.sample(2),
        lambda: replay.take(2),
        lambda: replay.state,
        lambda: replay.save(tmp_path),
        lambda: learn(x),
        replay.clear,
    )
    for call in calls if recover != "load at once" else ():
        with pytest.raises(RuntimeError, match=rf"(?s)lost its store.*load\(path\).*{cause}"):
            call()
        assert repr(replay) == f"StatefulBuffer({replay.buffer!r})"
    if recover == "assign":
        replay.state = replay.buffer.add(replay.buffer.init(0.0), 7.0)
    else:
        replay.load(tmp_path)
    replay.add(8.0)
    assert replay.contents().data.tolist() == [7, 8, 0, 0]


def test_a_state_from_outside_the_function_is_refused():
    replay = StatefulBuffer(Buffer(4), 0.0)
    frozen = replay.state
    with pytest.raises(TypeError, match="state from outside fn"):
        replay.jit(lambda state, key: (frozen, 0))()
    replay.add(7.0)
    assert replay.contents().data.tolist() == [7, 0, 0, 0]


def _keyword_only(state, key, x, *, n):
    return state, (x + 1, isinstance(n, int))


def _variadic(state, key, *args, y=None, n=None):
    return state, ([x + 1 for x in (*args, y)], isinstance(args[-1], int), isinstance(n, int))


def _positional_only(state, key, x, /, n, **others):
    return state, (x + 1, others["y"] + 1, isinstance(n, int))


@pytest.mark.parametrize(
    ("fn", "args", "kwargs", "options"),
    [
        (_keyword_only, "x", "n", {"static_argnames": "n", "donate_argnames": "x"}),
        (_keyword_only, "", "xn", {"static_argnames": {"n"}, "donate_argnums": np.int64(0)}),
        (_keyword_only, "x", "n", {"static_argnums": 1}),
        (_keyword_only, "x", "n", {"donate_argnames": "state"}),
        (_keyword_only, "x", "n", {"static_argnums": 0, "donate_argnames": "x"}),
        (_variadic, "xx", "yn", {"donate_argnames": "y", "static_argnames": "n"}),
        (_variadic, "xxn", "yn", {"donate_argnums": np.arange(1, 2), "static_argnums": -1}),
        (_variadic, "xxn", "yn", {"static_argnums": np.int64(2)}),
        (_positional_only, "x", "yn", {"donate_argnums": 0, "static_argnums": 1}),
        (_positional_only, "xn", "y", {"static_argnums": (), "static_argnames": "n"}),
        (_positional_only, "xn", "y", {"donate_argnames": "x"}),
    ],
)
def test_options_mean_what_they_do_in_jax(fn, args, kwargs, options):
    def outcome(compile):
        """The result and the donated arguments. The argument `n` is an int, and others arrays."""
        values = [3 if name == "n" else jnp.zeros(2) for name in args + kwargs]
        named = dict(zip(kwargs, values[len(args) :], strict=True))
        try:
            result = compile()(*values[: len(args)], **named)
        except ValueError:
            return "refused"
        donated = [isinstance(x, jax.Array) and x.is_deleted() for x in values]
        return jax.tree.map(lambda x: x.tolist(), result), donated

    replay = StatefulBuffer(Buffer(4), 0.0)
    expected = outcome(lambda: jax.jit(functools.partial(fn, None, None), **options))
    result = outcome(lambda: replay.jit(fn, **options))
    assert result == (expected if expected == "refused" else (expected[0][1], expected[1]))


def test_errors_of_jax_name_the_users_function_and_argument():
    def learn(state, key, rate):
        return state, 1 if rate else 2

    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"(?s)learn at .*argument rate"):
        StatefulBuffer(Buffer(4), 0.0).jit(learn)(1.0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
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
