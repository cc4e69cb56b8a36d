"""What XLA's own H100 and TPU compilers make of the loops. Nothing is run.

They need `JAX_PLATFORMS=cpu` and one process, since libtpu serves only one at a time.
"""

import functools
import importlib
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

import jaxreplay
from benchmarks import programs
from jaxreplay import (
    Buffer,
    Frames,
    Hindsight,
    Priority,
    ShardedBuffer,
    Step,
    Transitions,
    absent_devices,
    assert_in_place,
)
from jaxreplay._inplace import copies, lowering
from jaxreplay._inplace.hlo import Array, Hlo
from jaxreplay._inplace.targets import TARGETS, missing_compiler
from tests.items import loops as item_loops
from tests.loops import SETTINGS, Loop

KEY = jax.random.key(0)


def _needs(target):
    reason = missing_compiler(target)
    if os.environ.get("JAX_PLATFORMS") != "cpu" or "PYTEST_XDIST_WORKER" in os.environ:
        reason = reason or f"Compiling for {target} needs JAX_PLATFORMS=cpu, and no -n."
    return pytest.mark.skipif(bool(reason), reason=reason or "")


H100, TPU = (pytest.param(target, marks=_needs(target)) for target in TARGETS)
on_both, on_h100, on_tpu = (
    pytest.mark.parametrize("target", t) for t in ([H100, TPU], [H100], [TPU])
)

# Loops whose length follows the data: returns, hooks, and masses of whole episodes or trims.
INNER_LOOPS = {"padded": 2, "tape": 2, "weighted": 3}


@pytest.mark.parametrize("version", ["0.7.2", "0.9.2"])
def test_an_old_jax_is_told_the_least_version_for_h100(version, monkeypatch):
    monkeypatch.setattr(jax, "__version__", version)
    monkeypatch.setattr(jax, "__version_info__", tuple(map(int, version.split("."))))
    buffer = Buffer(1000)
    with pytest.raises(ImportError, match=f"needs JAX 0.10.0 or later, but this is JAX {version}"):
        assert_in_place(buffer.add, buffer.init(0.0), 1.0, target="h100")


def _lean(target, fn, *args, loops=None, scratch=2**24):
    """Compiles `fn`, and checks for copies, for loops such as a gather row by row, and scratch."""
    lowered = lowering.lower(fn, args, absent_devices(target)[0])
    compiled = lowered.compile()
    program, (state,) = Hlo(compiled.as_text()), lowering.states(args)
    levels = state.entries["masses"].tree[:2] if "masses" in state.entries else ()
    arrays = copies.stores(Hlo(lowered.as_text(dialect="hlo", debug_info=True)))
    assert copies.copies(program, arrays | {Array.of(x) for x in (*state.bulk, *levels)}) == []
    assert loops is None or len(program.loops()) == loops
    assert compiled.memory_analysis().temp_size_in_bytes < scratch
    return compiled.memory_analysis()


@on_both
@pytest.mark.parametrize("name", SETTINGS)
def test_every_view_and_option(target, name):
    # One byte per step would break the bound on scratch. A TPU lays small stores out apart.
    capacity = {"steps": 3000, "padded": 100_000, "rainbow": 100_000}.get(name, 8_000_000)
    loop = Loop(name, capacity)
    _lean(
        target,
        loop.run,
        jax.eval_shape(loop.init),
        KEY,
        loops=1 + INNER_LOOPS.get(name, 0),
        scratch=8_000_000,
    )


@on_both
@pytest.mark.parametrize(
    ("name", "seeds"),
    [
        ("rainbow", 3),
        ("padded", 8),
        ("cross", 32),
        ("derived next_obs", 64),
    ],
)
def test_vmap_over_seeds(target, name, seeds):
    loop, keys = Loop(name, 100_000), jax.random.split(KEY, seeds)
    _lean(
        target, jax.vmap(loop.run), jax.eval_shape(jax.vmap(loop.init), keys), keys, scratch=2**25
    )


@on_both
@pytest.mark.parametrize("name", ["steps", "hindsight", "long windows"])
def test_after_orders_a_sample_before_an_add(target, name):
    loop = Loop(name, 100_000)
    run = functools.partial(loop.run, body=loop.sample_then_add)
    assert_in_place(run, jax.eval_shape(loop.init), KEY, target=target)


@on_both
def test_a_warm_up_cond_around_a_priority_update(target):
    loop = Loop("derived next_obs", 100_000)
    run = jaxreplay.jit(functools.partial(loop.run, body=loop.warm_up), donate_argnums=0)
    assert_in_place(run, jax.eval_shape(loop.init), KEY, target=target)


@on_h100
@pytest.mark.parametrize("name", item_loops.NAMES)
def test_stores_of_items(target, name):
    loop, device = item_loops.Loop(name, 100_000), absent_devices(target)[0]
    state = jax.eval_shape(loop.init)
    assert_in_place(loop.run, state, KEY, target=device)
    assert len(Hlo(lowering.lower(loop.run, (state, KEY), device).compile().as_text()).loops()) == 1


@on_tpu
@pytest.mark.parametrize("name", ["rainbow", "padded", "tape"])
def test_sharded_over_four_devices(target, name):
    mesh = Mesh(np.array(absent_devices(target)), ("data",))
    loop = Loop(name, 4_000_000, lambda buffer: ShardedBuffer(buffer, mesh, "data"))
    _lean(target, loop.run, jax.eval_shape(loop.init), KEY)


def _one_call(buffer, obs, batch_size):
    """A step that is called from Python, with every method that writes or draws."""
    example = Step(obs, 0, 0.0, False, False, obs, first=False)
    envs = (buffer.num_envs,) if buffer.num_envs else ()
    steps = jax.eval_shape(
        lambda: jax.tree.map(
            lambda x: jnp.zeros(envs + x.shape, x.dtype),
            jax.eval_shape(buffer.init, example).example,
        )
    )

    def step(state, steps, key):
        state = buffer.add(state, steps)
        batch = buffer.sample(state, key, batch_size)
        state = buffer.write(jaxreplay.after(state, batch), batch.id, action=batch.data.action + 1)
        if buffer.priority:
            state = buffer.update_priorities(state, batch.anchor, batch.data.reward)
        return state, batch

    return step, jax.eval_shape(buffer.init, example), steps, KEY


@on_both
@pytest.mark.parametrize(
    ("size", "dtype", "num_envs", "batch_size"),
    [
        (1, jnp.float32, None, 1),
        (31, jnp.float32, 1024, 256),
        (100, jnp.float32, 64, 2048),
        (6137, jnp.bool_, 64, 32),
        (700, jnp.bfloat16, 2, 32),
        (529, jnp.uint8, 64, 32),
    ],
)
def test_rows_of_any_width(target, size, dtype, num_envs, batch_size):
    buffer = Buffer(400_000, num_envs, view=Transitions(2))
    _lean(target, *_one_call(buffer, jax.ShapeDtypeStruct((size,), dtype), batch_size), loops=0)


@on_tpu
def test_two_million_atari_steps_with_priorities_fit_one_device(target):
    buffer = Buffer(2_000_000, 16, view=Transitions(3), priority=Priority(), frames=Frames(4))
    memory = _lean(
        target, *_one_call(buffer, jax.ShapeDtypeStruct((84, 84), jnp.uint8), 32), scratch=2**25
    )
    assert memory.argument_size_in_bytes < 1.025 * 2_000_000 * 84 * 84


@on_both
def test_contents_of_one_field_takes_a_few_bytes_for_each_step(target):
    buffer, obs = Buffer(10**6, 64), jnp.zeros(17)
    state = jax.eval_shape(buffer.init, Step(obs, obs[:6], 0.0, next_obs=obs))
    mean = jax.jit(lambda state: buffer.contents(state, fields=["reward"]).data.reward.mean())
    _lean(target, mean, state, scratch=24 * 10**6)


KERNELS = {  # With JAX 0.12.1.
    "transitions": 10,
    "3-step": 15,
    "windows": 17,
    "prioritized 3-step": 30,
    "recent": 14,
    "queue": 18,
    "tape": 27,
    "Atari frames": 19,
    "4,096 envs, batch of 32,768": 14,
}


@on_h100
@pytest.mark.parametrize("name", KERNELS)
def test_kernels_do_not_rise(target, name):
    facts = programs.inspect(programs.LOOPS[name]()["jaxreplay"](), target)
    assert facts.kernels <= KERNELS[name] and facts.scratch < 10**6
    assert (facts.loops, facts.copies_per_step, facts.copies_per_call) == (0, 0, 0)


@on_tpu
def test_thousands_of_envs(target):
    facts = programs.inspect(programs.LOOPS["4,096 envs, batch of 32,768"]()["jaxreplay"](), target)
    assert (facts.loops, facts.copies_per_step, facts.copies_per_call) == (0, 0, 0)
    assert facts.bytes_per_step < 1.15 * 4 * 207


@on_both
@pytest.mark.parametrize("name", ["rainbow", "sac", "dqn", "hindsight", "contrastive"])
def test_the_examples_train_in_place(target, name):
    gymnax = pytest.importorskip("gymnax")
    example = importlib.import_module(f"jaxreplay.examples.{name}")
    buffer = functools.partial(Buffer, 200_000, example.NUM_ENVS)
    if name == "sac":
        mesh = Mesh(np.array(absent_devices(target)), ("data",))
        given = (ShardedBuffer(buffer(view=Transitions()), mesh, "data"),)
    elif name == "hindsight":
        hindsight = Hindsight(example.reward, terminated_fn=example.reached)
        given = (buffer(view=Transitions(hindsight=hindsight)), 20)
    elif name == "contrastive":
        given = (buffer(), 1000)
    elif name == "rainbow":
        options = {"view": Transitions(3), "priority": Priority(), "frames": Frames()}
        given = (buffer(**options), gymnax.make("Breakout-MinAtar")[0], 1000)
    else:
        given = (buffer(view=Transitions(5)), gymnax.make("CartPole-v1")[0], 1000)
    run = jax.eval_shape(functools.partial(example.start, *given), KEY)
    updates = () if given[-1] == 1000 else (1000,)
    assert_in_place(functools.partial(example.train_round, *given, *updates), run, target=target)


@on_both
class TestTheGuardFails:
    buffer = Buffer(10**7)
    state = jax.eval_shape(buffer.init, 0.0)

    def test_without_donation(self, target):
        with pytest.raises(AssertionError, match="Donate"):
            assert_in_place(jax.jit(self.buffer.add), self.state, 1.0, target=target)

    def test_when_an_old_state_is_kept(self, target):
        with pytest.raises(AssertionError, match="keep no old state"):
            assert_in_place(lambda s: (s, self.buffer.add(s, 1.0)), self.state, target=target)

    def test_for_a_state_on_a_mesh_of_other_devices(self, target):
        buffer = ShardedBuffer(Buffer(64, 4), Mesh(np.array(jax.devices()), ("data",)), "data")
        with pytest.raises(ValueError, match="absent_devices"):
            assert_in_place(buffer.add, buffer.init(0.0), np.ones(4), target=target)
