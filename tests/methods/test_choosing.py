"""Draws without replacement, chosen fields, and stacks of some leaves."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreplay import (
    Buffer,
    Frames,
    Queue,
    ShardedBuffer,
    StatefulBuffer,
    Step,
    StepId,
    Transitions,
    Uniform,
    Windows,
    assert_in_place,
    load,
    save,
)
from jaxreplay._arrays.random import distinct_integers, uniform_integers
from tests.loops import AS_SHIPPED
from tests.model.comparing import assert_frequencies

KEY = jax.random.key(0)
DISTINCT = Uniform(replace=False)


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize(("anchors", "size"), [(4, 4), (5, 3), (3, 5), (6, 1)])
def test_every_ordered_draw_is_equally_likely(anchors, size):
    buffer = Buffer(12, 2, sampler=DISTINCT)
    items = np.arange(8).reshape(2, 4).T
    state = buffer.extend(buffer.init(0), items, items < anchors)
    draw = jax.jit(
        lambda keys: jax.lax.map(lambda key: buffer.sample(state, key, size), keys),
        compiler_options=AS_SHIPPED,
    )
    batch = jax.device_get(draw(jax.random.split(KEY, 6000)))
    assert (batch.mask == (np.arange(size) < anchors)).all()
    np.testing.assert_allclose(batch.probability[batch.mask], 1 / anchors, rtol=1e-6)
    orders = list(itertools.permutations(range(anchors), min(size, anchors)))
    found = np.array([orders.index(tuple(row[:anchors])) for row in batch.data.tolist()])
    assert_frequencies(found, np.full(len(orders), 1 / len(orders)), "orders")


@pytest.mark.parametrize("bound", [0, 300, 1000, 1030, 10**5, 2**31 - 1])
def test_it_is_a_fisher_yates_shuffle(bound):
    i = np.arange(1000, dtype=np.int32)
    swaps = i + np.asarray(uniform_integers(KEY, np.maximum(bound - i, 0), (1000,)))
    moved, expected = {}, []
    for here, there in enumerate(swaps[:bound].tolist()):
        expected.append(moved.get(there, there))
        moved[there] = moved.get(here, here)
    drawn = jax.jit(distinct_integers, static_argnums=2)(KEY, np.int32(bound), 1000)
    assert drawn.tolist() == expected + [-1] * (1000 - len(expected))


def test_its_scratch_memory_grows_with_the_batch_alone():
    buffer = Buffer(10**8, sampler=DISTINCT)
    sample = jax.jit(lambda state: buffer.sample(state, KEY, 32_768))
    memory = sample.lower(jax.eval_shape(buffer.init, 0)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 100 * 32_768


@pytest.mark.slow
def test_each_device_draws_without_replacement():
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices()[:2])
    buffer = ShardedBuffer(Buffer(8, 2), mesh, "data")
    state = buffer.extend(
        buffer.init({"x": 0, "y": 0}), dict.fromkeys("xy", np.array([[1, 11], [2, 12]]))
    )
    batch = jax.device_get(buffer.sample(state, KEY, 6, sampler=DISTINCT, fields=["x"]))
    assert np.sort(batch.data["x"].reshape(2, 3)).tolist() == [[0, 1, 2], [0, 11, 12]]
    assert buffer.read(state, StepId([1, 0], [0, 1]), fields="y").data["y"].tolist() == [11, 2]


@pytest.mark.slow
def test_a_python_loop_chooses_fields_in_every_method():
    step = Step(1, action=2, reward=3.0, next_obs=4)
    replay = StatefulBuffer(Buffer(4, view=Transitions(), sampler=Queue()), step, prefetch=1)
    replay.add(step)
    whole = replay.sample(1).data
    ids = replay.epoch(1, fields=["next_obs"])
    for data in (
        replay.sample(1, fields=["next_obs"]).data,
        replay.take(1, fields=["next_obs"]).data,
        replay.read(jax.tree.map(lambda x: x[0], ids), fields=["next_obs"]).data,
    ):
        assert [x.tolist() for x in jax.tree.leaves(data)] == [[4]] and data.obs is None
    assert jax.tree.leaves(replay.sample(1, fields=()).data) == []
    chex.assert_trees_all_equal(replay.sample(1).data, whole)


@pytest.mark.parametrize("frames", [None, Frames(3)])
@pytest.mark.parametrize("size", [100, 10_000])
def test_other_fields_are_not_read(size, frames):
    obs, buffer = jnp.zeros(size, jnp.uint8), Buffer(10_000, view=Windows(8), frames=frames)
    state = jax.eval_shape(buffer.init, Step(obs, 0, 0.0, next_obs=obs, extras=obs))
    sample = jax.jit(lambda state: buffer.sample(state, KEY, 512, fields=["action", "reward"]))
    memory = sample.lower(state).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 512 * 8 * 100


def test_a_write_follows_the_gather_of_every_chosen_field():
    buffer = Buffer(10**6)

    def step(state, key):
        batch = buffer.sample(state, key, 8, fields=["obs", "reward"])
        return buffer.write(state, batch.id, reward=batch.data.reward + 1), batch.data.obs

    assert_in_place(step, jax.eval_shape(buffer.init, Step(jnp.zeros(3), 0, 0.0)), KEY)


@pytest.mark.slow
def test_leaves_that_the_env_does_not_stack_take_no_extra_slots(tmp_path):
    t = np.arange(7)
    obs = {"pixels": np.maximum(t[:, None] - [2, 1, 0], 0), "position": t[:, None] * [10, 20, 30]}
    steps = Step(jax.tree.map(lambda x: x[:-1], obs), next_obs=jax.tree.map(lambda x: x[1:], obs))
    given, built = (
        Buffer(6, frames=Frames(3, stacked_input=x, only="pixels")) for x in (True, False)
    )
    state = given.extend(given.init(jax.tree.map(lambda x: x[0], steps)), steps)
    assert (given.stats(state).size, given.stats(state).extra_slots) == (6, 0)
    save(tmp_path / "given", given, state)
    save(tmp_path / "built", built, load(tmp_path / "given", built))
    for buffer, folder in itertools.product((given, built), ("given", "built")):
        data = buffer.read(load(tmp_path / folder, buffer), StepId(0 * t[:6], t[:6])).data
        chex.assert_trees_all_equal((data.obs, data.next_obs), (steps.obs, steps.next_obs))


def _sample(example, **arguments):
    buffer = Buffer(4)
    return buffer.sample(buffer.init(example), KEY, 1, **arguments)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: _sample(Step(0), fields=["action"]), "one of 'obs', 'terminated', 'truncated'"),
        (lambda: _sample(0, fields=["obs"]), "one array, which has no fields"),
        (lambda: _sample(Step(0), fields=[0]), "fields takes"),
        (lambda: Buffer(4).epoch(Buffer(4).init({"x": 0}), KEY, 1, fields="y"), "one of 'x'"),
        (lambda: Uniform(replace=0), "replace must be True or False"),
        (lambda: Frames(only="x"), "Give stack too"),
        (lambda: Frames(2, only=[]), "only is empty"),
        (lambda: Buffer(4, frames=Frames(2, only="y")).init(Step({"x": 0})), "only has 'y'.*'x'"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
