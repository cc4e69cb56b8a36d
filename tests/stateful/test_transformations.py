"""A `StatefulBuffer` refuses every call from inside a JAX transformation, and stays whole."""

import copy
import functools
import pickle
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxreplay import Buffer, StatefulBuffer, StepId

TRANSFORMATIONS = {
    "jit": lambda f: jax.jit(f)(1.0),
    "scan": lambda f: lax.scan(lambda x, _: (f(x), None), 1.0, length=2),
    "cond": lambda f: lax.cond(True, f, f, 1.0),
    "while_loop": lambda f: lax.while_loop(lambda x: x < 0, f, 1.0),
    "vmap": lambda f: jax.vmap(f)(np.ones(2, np.float32)),
    "grad": lambda f: jax.grad(f)(1.0),
    "jvp": lambda f: jax.jvp(f, (1.0,), (1.0,)),
    "eval_shape": lambda f: jax.eval_shape(f, 1.0),
    "checkpoint": lambda f: jax.checkpoint(f)(1.0),
}


def _replay(waiting=0):
    replay = StatefulBuffer(Buffer(16), 0.0, prefetch=2)
    replay.extend([0.0, 1.0, 2.0, 3.0])
    replay.sample(8)
    for t in range(waiting):
        replay.add(4.0 + t)
    return replay


def _items(replay):
    contents = jax.device_get(replay.contents())
    return contents.data[contents.mask].tolist()


def _calls(replay, folder):
    """Each way to use the buffer, as a function of a number that may be traced."""
    id, other = StepId([0], [0]), replay.buffer.init(0.0)
    learn = replay.jit(lambda state, key, x: (replay.buffer.add(state, x), x))
    arguments = {
        **dict.fromkeys(("sample", "take", "epoch"), (8,)),
        **dict.fromkeys(("read", "steps_left", "future"), (id,)),
        **dict.fromkeys(("save", "load"), (folder,)),
        "shift": (id, 1),
    }
    methods = [n for n, x in vars(StatefulBuffer).items() if callable(x) and n[0] != "_"]
    calls = {n: lambda x, n=n: getattr(replay, n)(*arguments.get(n, ())) for n in methods}
    return calls | {
        "add": replay.add,
        "extend": lambda x: replay.extend(jnp.ones(2) * x),
        "write": lambda x: replay.write(id, extras=jnp.ones(1) * x),
        "update_priorities": lambda x: replay.update_priorities(id, jnp.ones(1) * x),
        "normalize_obs": replay.normalize_obs,
        "jit": learn,
        "len": lambda x: len(replay),
        "get state": lambda x: replay.state,
        "set state": lambda x: setattr(replay, "state", other),
        "copy": lambda x: copy.copy(replay),
        "pickle": lambda x: pickle.dumps(replay),
        "construct": lambda x: StatefulBuffer(replay.buffer, other),
    }


@pytest.mark.slow
@pytest.mark.parametrize("waiting", [0, 1, 3])
@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_every_call_is_refused(transformation, waiting, tmp_path):
    replay, untouched, accepted = _replay(waiting), _replay(waiting), []
    for name, call in _calls(replay, tmp_path).items():
        for concrete in (False, True):

            def use(x, call=call, concrete=concrete):
                call(7.0 if concrete else x)
                return x

            try:
                TRANSFORMATIONS[transformation](use)
                accepted.append(name)
            except TypeError as error:
                assert "inside jit" in str(error), name
    assert not accepted and not list(tmp_path.iterdir())
    assert _items(replay) == list(range(4 + waiting))
    for _ in range(3):
        assert replay.sample(8).data.tolist() == untouched.sample(8).data.tolist()


def test_a_function_for_jit_cannot_return_the_state_property():
    replay = _replay()
    with pytest.raises(TypeError, match="inside jit"):
        replay.jit(lambda state, key: (replay.state, 0))()
    replay.add(4.0)
    assert _items(replay) == [0, 1, 2, 3, 4]


def test_a_callback_and_repr_may_use_the_buffer():
    replay, seen = _replay(), []

    def collect(x):
        seen.append(repr(replay))
        jax.debug.callback(lambda x: replay.add(np.asarray(x)), x)
        return x

    collect = jax.jit(collect)
    jax.block_until_ready([collect(4.0), jax.effects_barrier(), collect(5.0)])
    jax.effects_barrier()
    assert _items(replay) == [0, 1, 2, 3, 4, 5] and seen == [f"StatefulBuffer({replay.buffer!r})"]


@pytest.mark.parametrize("transformation", ["jit", "grad"])
def test_a_signal_handler_that_interrupts_a_transformation_may_use_the_buffer(transformation):
    replay, seen = _replay(), []

    def handler(value, *_):
        replay.add(value)
        seen.append(_items(replay))
        with pytest.raises(TypeError, match="inside jit"):
            jax.jit(lambda: replay.add(9.0))()

    before = signal.signal(signal.SIGINT, functools.partial(handler, 4.0))
    try:
        TRANSFORMATIONS[transformation](lambda x: signal.raise_signal(signal.SIGINT) or x)
    finally:
        signal.signal(signal.SIGINT, before)
    assert seen == [[0, 1, 2, 3, 4]]
