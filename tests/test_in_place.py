"""No loop copies the store, and the tools that say so can fail."""

import functools
import importlib.util
import os
import types

import chex
import jax
import jax.numpy as jnp
import pytest

import jaxreplay
from jaxreplay import Buffer, Step, Transitions, _xla, assert_in_place
from jaxreplay._inplace import copies, targets
from jaxreplay._inplace.hlo import Array, Hlo
from tests.loops import AS_SHIPPED, NUM_ENVS, UNDER_VMAP, Loop, settings

KEY = jax.random.key(0)
LARGE = 100_000
DONATING = {"donate_argnums": 0, "compiler_options": AS_SHIPPED}


def _scratch(name, capacity, seeds):
    loop = Loop(name, capacity)
    run, init, key = loop.run, loop.init, KEY
    if seeds:
        key = jax.random.split(KEY, seeds)
        run, init = jax.vmap(run), functools.partial(jax.vmap(init), key)
    compiled = jax.jit(run, **DONATING).lower(jax.eval_shape(init), key).compile()
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("name", settings(core=["n-step"]))
@pytest.mark.slow
def test_scratch_memory_does_not_follow_the_capacity(name):
    seeds = 2 if name in UNDER_VMAP else 0
    pairs = [(LARGE, 40_000_000)]
    if name == "long windows":
        # From 2**31 elements on, `_xla.gather` needs one more index column. Check on each side.
        pairs = [(LARGE, 1_000_000), (4_000_000, 40_000_000)]
    for capacities in pairs:
        small, large = (_scratch(name, capacity, seeds) for capacity in capacities)
        assert large < 10_000_000  # At 40M steps, each array of the store takes 160 MB or more.
        # A larger sum tree has more levels. One byte per step would be 1 MB or more.
        assert abs(large - small) <= (2**15 if Loop(name).prioritized else 0)


def _step_depends_on_sample(loop, state, key):
    state, loss = loop.learn(state, key)
    step = loop.step(jax.random.uniform(key, (NUM_ENVS,)))
    return loop.buffer.add(state, step.replace(action=step.action + (loss > 0))), loss


def _nested(loop, state, key):
    state, _ = loop.run(state, key, lambda s, k: (loop.act(s, k), None), steps=3)
    return loop.run(state, key, loop.learn, steps=3)


def _two_of_each(loop, state, key):
    keys = jax.random.split(key, 4)
    anchors = loop.buffer.num_anchors(state)
    state, first = loop.learn(loop.act(loop.act(state, keys[0]), keys[1]), keys[2])
    state, second = loop.learn(state, keys[3])
    return state, (anchors, first, second)


def _rollout(loop, state, key):
    steps = jax.vmap(loop.step)(jax.random.uniform(key, (5, NUM_ENVS)))
    return loop.learn(loop.buffer.extend(state, steps), key)


def _independent(loop, state, key):
    batch = loop.buffer.sample(state, key, 8)
    return loop.act(state, key), batch.data.reward


def _take_then_add(loop, state, key):
    state, batch = loop.buffer.take(state, key, 8)
    return loop.act(state, key), batch


def _program(name, body):
    loop = Loop(name, LARGE)
    return functools.partial(loop.run, body=functools.partial(body, loop)), jax.eval_shape(
        loop.init
    )


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("tape", _step_depends_on_sample),
        pytest.param("rainbow", Loop.warm_up, marks=pytest.mark.core),
        ("rainbow", Loop.sample_then_add),
        ("tape", Loop.sample_then_add),
        ("rainbow", _nested),
        ("rainbow", _two_of_each),
        ("tape", _rollout),
    ],
)
@pytest.mark.slow
def test_usual_loops_need_no_flag(name, body):
    run, state = _program(name, body)
    assert_in_place(jax.jit(run, **DONATING), state, KEY)


@pytest.mark.slow
def test_an_add_may_follow_a_take():
    run, state = _program("queue", _take_then_add)
    assert_in_place(jax.jit(run, **DONATING), state, KEY)


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Only `after` does this elsewhere.")
@pytest.mark.parametrize("name", ["steps", "hindsight"])
def test_jit_runs_the_independent_order_in_place(name):
    run, state = _program(name, _independent)
    assert_in_place(jaxreplay.jit(run, **DONATING), state, KEY)


@pytest.mark.core
class TestAssertInPlaceFails:
    buffer = Buffer(LARGE)
    state = jax.eval_shape(lambda: Buffer(LARGE).init(0.0))

    def test_without_donation(self):
        with pytest.raises(AssertionError, match="1,219,072 bytes.*Donate"):
            assert_in_place(jax.jit(self.buffer.add), self.state, 1.0)

    def test_when_an_old_state_is_kept(self):
        with pytest.raises(AssertionError, match="keep no old state"):
            assert_in_place(lambda state: (state, self.buffer.add(state, 1.0)), self.state)

    @pytest.mark.slow
    @pytest.mark.parametrize("call", ["add", "write"])
    def test_and_names_the_call_that_needs_after(self, call):
        def step(state, key, order):
            keys, buffer = jax.random.split(key), self.buffer
            if call == "add":
                first = buffer.sample(state, keys[0], 8)
                state = buffer.add(order(state, first), 1.0)
            else:
                state = buffer.add(state, 1.0)
                first = buffer.sample(state, keys[0], 8)
            second = buffer.sample(state, keys[1], 8)
            state = order(state, first) if call == "write" else state
            return buffer.write(state, second.id, extras=second.data), first

        assert_in_place(functools.partial(step, order=jaxreplay.after), self.state, KEY)
        unordered = jax.jit(functools.partial(step, order=lambda state, _: state), donate_argnums=0)
        if unordered.lower(self.state, KEY).compile().memory_analysis().temp_size_in_bytes < LARGE:
            assert jax.__version_info__ >= (0, 12)  # Its XLA finds the order itself.
            assert_in_place(unordered, self.state, KEY)
            return
        with pytest.raises(
            AssertionError, match=rf"before buffer.{call} writes.*jaxreplay.after\("
        ):
            assert_in_place(unordered, self.state, KEY)

    def test_for_a_batched_cond_but_not_for_a_mask(self):
        go = jnp.array([True, False])
        states = jax.eval_shape(jax.vmap(lambda _: self.buffer.init(0.0)), go)
        assert_in_place(jax.vmap(lambda s, go: self.buffer.add(s, 1.0, mask=go)), states, go)

        def add_if(state, go):
            return jax.lax.cond(go, lambda: self.buffer.add(state, 1.0), lambda: state)

        with pytest.raises(AssertionError, match="mask="):
            assert_in_place(jax.vmap(add_if), states, go)

    @pytest.mark.filterwarnings("ignore:Some donated buffers")
    def test_for_a_batched_cond_over_a_state_that_starts_shared(self):
        def train(state, key):
            def step(state, key):
                add = functools.partial(self.buffer.add, step=1.0)
                state = jax.lax.cond(jax.random.bernoulli(key), add, lambda s: s, state)
                return state, self.buffer.sample(state, key, 2).data

            return jax.lax.scan(step, state, jax.random.split(key, 9))[1]

        with pytest.raises(AssertionError, match="inside a loop.*mask="):
            assert_in_place(jax.vmap(train, (None, 0)), self.state, jax.random.split(KEY, 3))

    def test_for_a_second_state_that_is_made_inside(self):
        other = Buffer(3 * LARGE)

        def step(states, key):
            new = other.add(states[1], 1.0)
            # The old store is read where the new one says, so no order of the two can help.
            seed = other.sample(new, key, 2).data.sum().astype(jnp.int32)
            batch = other.sample(states[1], jax.random.fold_in(key, seed), 2)
            return (self.buffer.add(states[0], 1.0), new), batch.data

        def train(state):
            states, data = jax.lax.scan(step, (state, other.init(0.0)), jax.random.split(KEY, 9))
            return states[0], data

        with pytest.raises(AssertionError, match="inside a loop.*keep no old state"):
            assert_in_place(train, self.state)

    def test_where_the_program_has_no_array_of_the_store(self):
        with pytest.raises(ValueError, match="No array of the store"):
            assert_in_place(jax.jit(self.buffer.size), self.state)

    def test_without_a_state(self):
        with pytest.raises(ValueError, match="neither takes nor returns"):
            assert_in_place(jnp.sin, 1.0)


def test_a_store_of_zeros_made_inside_may_be_copied():
    buffer, obs = Buffer(LARGE, 4, view=Transitions()), jnp.zeros(200)

    def train(key):
        def step(state, key):
            x = jax.random.normal(key, (4, 200))
            state = buffer.add(state, Step(x, reward=x[:, 0], next_obs=-x))
            return state, buffer.sample(state, key, 8).data

        state = buffer.init(Step(obs, reward=0.0, next_obs=obs))
        return jax.lax.scan(step, state, jax.random.split(key, 9))

    assert_in_place(train, KEY)


def test_an_asynchronous_copy_counts_unless_it_is_a_tpus_caching():
    def found(space):
        program = Hlo(
            "ENTRY %main (p: u32[9,128]) -> u32[9,128] {\n"
            "  %p = u32[9,128]{1,0} parameter(0)\n"
            f"  %a = (u32[9,128]{{1,0{space}}}, u32[9,128]{{1,0}}, u32[]{{:S(2)}}) copy-start(%p)\n"
            f"  ROOT %b = u32[9,128]{{1,0{space}}} copy-done(%a)\n}}"
        )
        return [copy.operation for copy in copies.copies(program, {Array("u32", 9 * 128)})]

    assert (found(""), found(":S(1)")) == (["copy-start"], [])


def test_a_function_from_equinox_gets_a_verdict():
    eqx, buffer = pytest.importorskip("equinox"), Buffer(LARGE)
    state = jax.eval_shape(buffer.init, 0.0)

    def add(state, name):
        return buffer.add(state, float(len(name)))

    assert_in_place(eqx.filter_jit(add, donate="all"), state, "not an array")
    with pytest.raises(AssertionError, match="Donate"):
        assert_in_place(eqx.filter_jit(add), state, "not an array")


@pytest.mark.parametrize(("target", "extra"), [("h100", "cuda13"), ("tpu-v5e", "tpu")])
def test_a_missing_compiler_is_named(target, extra, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=rf'pip install "jax\[{extra}\]=={jax.__version__}"'):
        assert_in_place(Buffer(8).add, Buffer(8).init(0), 1, target=target)


@pytest.mark.parametrize(("platforms", "skips"), [("cpu", "1"), (None, "1"), ("tpu,cpu", None)])
def test_libtpu_asks_no_server_unless_there_is_a_tpu(platforms, skips, monkeypatch):
    def topology(target):
        return types.SimpleNamespace(devices=[os.environ.get("TPU_SKIP_MDS_QUERY")])

    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(jax, "config", types.SimpleNamespace(jax_platforms=platforms))
    monkeypatch.setattr(targets, "missing_compiler", lambda target: None)
    monkeypatch.setattr(targets, "_topology", topology)
    assert jaxreplay.absent_devices("tpu-v5e") == [skips]


@pytest.mark.core
def test_jit_survives_the_loss_of_an_option(monkeypatch):
    known = _xla.ordering._ORDERING_OPTIONS[0]
    monkeypatch.setattr(
        _xla.ordering, "_ORDERING_OPTIONS", (known, "xla_an_option_that_was_dropped")
    )
    monkeypatch.setattr(_xla, "ordering_options", _xla.ordering_options.__wrapped__)

    class Doubler:
        @jaxreplay.jit(static_argnums=0)
        def double(self, x):
            return 2 * x

    assert Doubler().double(4) == 8
    assert _xla.ordering_options() == {known: True}


def test_after_changes_no_value():
    loop = Loop("steps")
    state = loop.act(loop.init(), KEY)
    ordered = jax.jit(lambda s: jaxreplay.after(s, loop.buffer.sample(s, KEY, 4), KEY, 1))(state)
    chex.assert_trees_all_equal(ordered, state)
    with pytest.raises(TypeError, match="state must be"):
        jaxreplay.after(loop.buffer.sample(state, KEY, 4), state)


@pytest.mark.parametrize("fields", [None, ["reward"]])
def test_one_field_of_the_contents_takes_a_few_bytes_for_each_step(fields):
    buffer, obs = Buffer(10**6, 64), jnp.zeros(17)
    state = jax.eval_shape(buffer.init, Step(obs, obs[:6], 0.0, next_obs=obs))
    mean = jax.jit(lambda state: buffer.contents(state, fields=fields).data.reward.mean())
    assert mean.lower(state).compile().memory_analysis().temp_size_in_bytes < 20 * 10**6
