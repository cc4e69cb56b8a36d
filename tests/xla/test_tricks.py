"""Each trick of `_xla`, beside the same program without it."""

import contextlib
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry2x32_p

from jaxreplay import Buffer, Priority, ShardedBuffer, Step, Tape, _xla, assert_in_place
from jaxreplay._arrays.returns import discounted_sums
from jaxreplay._inplace import copies
from jaxreplay._inplace.hlo import FREE, Array, Hlo
from tests.loops import AS_SHIPPED, Loop

KEY = jax.random.key(0)
pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="They are a CPU's programs.")


@contextlib.contextmanager
def without(name, plain):
    trick = vars(_xla)[name]
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        for module in [m for n, m in sys.modules.items() if n.startswith("jaxreplay.")]:
            if vars(module).get(name) is trick:
                patch.setattr(module, name, plain)
        yield
    jax.clear_caches()


def _compiled(fn, *args):
    return jax.jit(fn, compiler_options=AS_SHIPPED).lower(*args).compile()


def _sample(**options):
    buffer = Buffer(64_000, 64, **options)
    state = jax.eval_shape(buffer.init, Step(jnp.zeros(40)))
    return _compiled(lambda state, key: buffer.sample(state, key, 64), state, KEY)


def _ciphers():
    return _sample().as_text().count("shift-left(")


def _loops():
    return len(Hlo(_sample().as_text()).loops())


def _kernels_of_returns():
    x = jnp.zeros(512)
    return len(Hlo(_compiled(lambda x: discounted_sums(x, x, x[0]), x).as_text()).kernels())


def _kernels_with_equal_envs():
    program = Hlo(_sample().as_text())
    quickest = [
        min(len(program.kernels(arm)) for arm in i.called)
        for i in program.computations[program.entry].values()
        if i.operation == "conditional"
    ]
    return len(
        [i for i in program.computations[program.entry].values() if i.operation not in FREE]
    ) + sum(quickest)


def _bytes_for_a_tape():
    return _sample(view=Tape(1000)).memory_analysis().temp_size_in_bytes


def _changed_bits():
    buffer, nan = Buffer(1), np.array([0x7D], np.uint8)
    state = buffer.add(buffer.init(jnp.float8_e5m2(0)), nan.view(jnp.float8_e5m2)[0])
    return np.asarray(buffer.sample(state, KEY, 1).data).view(np.uint8)[0] != nan[0]


def _copies(fn, *args):
    try:
        assert_in_place(jax.jit(fn, donate_argnums=0, compiler_options=AS_SHIPPED), *args)
    except AssertionError:
        return True
    return False


def _copies_in(name, body):
    loop = Loop(name, 1_000_000)
    run = functools.partial(loop.run, body=functools.partial(body, loop))
    return _copies(run, jax.eval_shape(loop.init), KEY)


def _copies_of_upper_levels():
    loop = Loop("derived next_obs", 1_000_000)
    state, run = jax.eval_shape(loop.init), functools.partial(loop.run, body=loop.warm_up)
    compiled = jax.jit(run, donate_argnums=0).lower(state, KEY).compile(AS_SHIPPED)
    levels = {Array.of(x) for x in state.entries["masses"].tree[1:]}
    return len(copies.copies(Hlo(compiled.as_text()), levels))


def _write_back(loop, state, key):
    """The write depends on only one of the sample's reads."""
    batch = loop.buffer.sample(state, key, 8)
    return loop.buffer.write(state, batch.id, action=batch.data.action + 1), batch.data.reward


def _copies_under_vmap():
    loop, keys = Loop("padded", 100_000), jax.random.split(KEY, 2)
    return _copies(jax.vmap(loop.act), jax.eval_shape(jax.vmap(loop.init), keys), keys)


def _copies_when_sharded():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",))
    buffer = ShardedBuffer(Buffer(200_000, 2, priority=Priority()), mesh, "data")

    def update(state, key):
        return buffer.update_priorities(state, buffer.sample(state, key, 8).anchor, jnp.ones(8))

    return _copies(update, jax.eval_shape(buffer.init, 0), KEY)


class _NoReads(_xla.Reads):
    def before(self, x):
        return x


TRICKS = {
    "once": (lambda x: x, _ciphers),
    "threefry": (lambda key, x, y: threefry2x32_p.bind(key[0], key[1], x, y), _loops),
    "prefixes": (lambda join, terms, in_parallel: in_parallel(terms), _kernels_of_returns),
    "shortcut": (lambda applies, quick, general: general(), _kernels_with_equal_envs),
    "as_needed": (lambda in_rounds, at_once, start: at_once(start), _bytes_for_a_tape),
    "as_bits": (lambda tree: tree, _changed_bits),
    "after": (lambda x, *_, **__: x, lambda: _copies_in("steps", Loop.sample_then_add)),
    "Reads": (_NoReads, lambda: _copies_in("n-step", _write_back)),
    "written_once_more": (lambda array, *_: array, _copies_of_upper_levels),
    "most_under_vmap": (lambda trips: trips, _copies_under_vmap),
    "either": (jax.lax.cond, _copies_when_sharded),
}
"""What could stand in each one's place, and a cost that then rises.

`tests/test_accelerators.py` fails without those for a GPU or TPU, `tests/test_in_place.py` without
`ordering_options`, and `tests/core/test_transforms.py` without `vary_like`. `_prefetched` saves
only time, which the benchmarks measure.
"""


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.core] * (x == "either")) for x in TRICKS]
)
@pytest.mark.slow
def test_it_costs_more_without(name):
    if name == "either" and jax.__version_info__ >= (0, 11):
        pytest.skip("From JAX 0.11 on, XLA does not copy for a conditional on a CPU.")
    plain, cost = TRICKS[name]
    ours = cost()
    with without(name, plain):
        assert cost() > ours
