import collections
import functools
import math
import re
import socket
import subprocess
import sys

import chex
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreplay
from jaxreplay import Buffer, Normalize, Priority, ShardedBuffer, Step, StepId, Windows
from tests.loops import AS_SHIPPED, Loop
from tests.model import CONFIGS, Model, Pure, apply, examples, operations
from tests.model.comparing import assert_close, assert_frequencies, probes

KEY = jax.random.key(0)


def _mesh(shape=(4,), kind=AxisType.Auto):
    names, devices = ("data", "model")[: len(shape)], jax.devices("cpu")[: math.prod(shape)]
    return jax.make_mesh(shape, names, axis_types=(kind,) * len(shape), devices=devices)


def _expected_chances(model, view, devices):
    """For each anchor, its chance `p` unsharded and `q` sharded."""
    p, mass = model.probabilities(view), collections.Counter()
    device = {record: int(record.id.env) * devices // len(model.streams) for record in p}
    for record, chance in p.items():
        mass[device[record]] += chance
    return {record: (p[record], p[record] / mass[device[record]] / devices) for record in p}


@pytest.mark.parametrize(
    ("name", "shape", "kind"),
    [
        ("prioritized frames", (4,), AxisType.Explicit),
        ("queue, then priorities", (2, 2), AxisType.Auto),
        ("hooks", (2, 2), AxisType.Auto),
        ("recent, one reward for two agents", (2,), AxisType.Explicit),
        ("prioritized frames, derived next_obs", (2, 2), AxisType.Explicit),
    ],
)
@hypothesis.settings(max_examples=examples(3))
@given(history=operations())
@pytest.mark.slow
def test_random_histories(name, shape, kind, history):
    config, devices = CONFIGS[name], shape[0]
    sharded = Pure(ShardedBuffer(config.buffer, _mesh(shape, kind), "data"), config.example)
    # The plain buffer, which other tests hold against the model, gives each row's values.
    plain, model, twin = (
        Pure(config.buffer, config.example),
        Model(config, 0, devices),
        Model(config),
    )
    for operation in history:
        apply(sharded, model, operation)
        apply(plain, twin, operation)

    def values(sample):
        return jax.device_get(sample._replace(probability=None, weight=None))

    ids = probes(model)
    assert_close(values(sharded.contents()), values(plain.contents()), "contents")
    for some in (ids, jax.tree.map(lambda x: x[1:], ids)):
        assert_close(values(sharded.read(some)), values(plain.read(some)), "read")
    for call in (lambda b: b.shift(ids, 2), lambda b: b.episode_stats(), lambda b: b.size()):
        assert_close(jax.device_get(call(sharded)), jax.device_get(call(plain)), "counts")
    assert_close(*(jax.device_get(b.steps_left(ids)) for b in (sharded, plain)), "steps_left")
    assert_close(
        *(jax.device_get(b.future(ids, gamma=0, min_offset=1)) for b in (sharded, plain)), "future"
    )
    own = {
        "nbytes": sharded.state.nbytes,
        "dropped_anchors": model.queue.dropped if model.queue else 0,
    }
    assert vars(sharded.stats()) == vars(plain.stats()) | own
    if model.queue:
        assert sharded.waiting().tolist() == [len(model.queue.waiting(e)) for e in range(4)]

    chances = _expected_chances(model, config.declared[0], devices)
    assert sharded.num_anchors() == len(chances)
    epoch = model.find(jax.tree.map(np.ravel, jax.device_get(sharded.epoch(4))))
    assert collections.Counter(filter(None, epoch)) == collections.Counter(list(chances))
    batch = jax.device_get(sharded.sample(2048))
    assert_close(values(batch), values(plain.read(batch.anchor)), "sample")
    anchors = model.find(batch.anchor)
    p, q = np.array([chances.get(record, (0, 0)) for record in anchors]).T
    np.testing.assert_allclose(batch.probability, q, rtol=1e-4)
    weight = np.zeros_like(p)
    if (drawn := p > 0).any():
        importance = p[drawn] ** -getattr(model.sampler, "beta", 0)
        weight[drawn] = p[drawn] / q[drawn] * importance / importance.max()
    np.testing.assert_allclose(batch.weight, weight, rtol=1e-4)
    expected = [q for _, q in chances.values()]
    position = {record: i for i, record in enumerate([*chances, None])}
    found = np.array([position[record] for record in anchors])
    assert_frequencies(found, np.array([*expected, max(1 - sum(expected), 0)]), name)


@pytest.mark.core
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_weighted_mean_is_the_unsharded_one(kind):
    mesh = _mesh(kind=kind)
    buffer = ShardedBuffer(Buffer(16, 4, normalize=Normalize(max_std=math.inf)), mesh, "data")
    obs = np.tile(np.float32([10, 20, 40, 80]), (4, 1))
    mask = np.arange(4)[:, None] < np.array([4, 2, 1, 0])
    with jax.set_mesh(mesh):
        state = jax.jit(buffer.extend)(buffer.init(Step(0.0, 0.0)), Step(obs, obs), mask)
        batch = jax.jit(buffer.sample, static_argnums=2)(state, KEY, 8)
        normalized = buffer.normalize_obs(state, batch.data.action)
    assert batch.data.obs.sharding.is_equivalent_to(NamedSharding(mesh, P("data")), 1)
    assert all(x.sharding.shard_shape(x.shape)[0] == len(x) // 4 for x in jax.tree.leaves(state))
    batch = jax.device_get(batch)
    assert batch.mask.tolist() == [True] * 6 + [False] * 2
    np.testing.assert_allclose((batch.weight * batch.data.action).mean(), obs[mask].mean(), 1e-6)
    expected = (batch.data.action - obs[mask].mean()) / obs[mask].std(ddof=1)
    np.testing.assert_allclose(np.asarray(normalized), expected, rtol=1e-5)
    np.testing.assert_allclose(batch.data.obs, expected * batch.mask, rtol=1e-5)


def test_devices_draw_independently_and_serve_each_view():
    buffer = ShardedBuffer(Buffer(400, 4, view=(Windows(2), Windows(3))), _mesh(), "data")
    state = buffer.extend(buffer.init(0), np.tile(np.arange(100)[:, None], 4))
    data = np.asarray(buffer.sample(state, KEY, 32, view=Windows(3)).data)
    assert len({tuple(rows[:, 0]) for rows in data.reshape(4, 8, 3)}) == 4


@pytest.mark.parametrize("name", ["steps", "windows", "queue", "padded", "chunks"])
@pytest.mark.slow
def test_compiled_loops_gather_no_storage(name):
    loop = Loop(name, 4_000_000, lambda buffer: ShardedBuffer(buffer, _mesh(), "data"))
    state = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(
            x.shape, x.dtype, sharding=NamedSharding(_mesh(), P("data"))
        ),
        jax.eval_shape(loop.init),
    )

    def body(state, key):
        state, loss = loop.add_then_sample(state, key)
        if name == "steps":
            batch = loop.buffer.sample(state, key, 8)
            state = loop.buffer.write(state, batch.id, action=batch.data.action + (loss > 0))
        return state, loss

    run = functools.partial(loop.run, body=body)
    compiled = jax.jit(run, donate_argnums=0).lower(state, KEY).compile(AS_SHIPPED)
    # A device's smallest array, its priorities, takes 4 MB.
    assert compiled.memory_analysis().temp_size_in_bytes < 1_000_000
    lines = re.findall(r"= (.*) (?:all-\w+|all-to-all|collective-\w+)\(", compiled.as_text())
    shapes = [shape for line in lines for shape in re.findall(r"\[([\d,]+)\]", line)]
    assert lines and all(math.prod(map(int, shape.split(","))) <= 64 for shape in shapes)


def test_add_and_extend_exchange_nothing():
    buffer = ShardedBuffer(Buffer(64, 4, priority=Priority()), _mesh(), "data")
    both = jax.jit(lambda state, x: buffer.extend(buffer.add(state, x), x[None]))
    x = jax.device_put(np.zeros(4, np.float32), NamedSharding(_mesh(), P("data")))
    assert not re.search("all-|collective", both.lower(buffer.init(0.0), x).compile().as_text())


def test_sizes_that_do_not_divide_get_the_nearest_that_do():
    shard = functools.partial(ShardedBuffer, mesh=_mesh(), axis_name="data")
    for buffer, message in (
        (Buffer(64, 6), "num_envs=6.*4 or 8"),
        (Buffer(63, 4), "capacity=63.*60 or 64"),
        (Buffer(64), "num_envs"),
    ):
        with pytest.raises(ValueError, match=message):
            shard(buffer)
    buffer = shard(Buffer(64, 4))
    with pytest.raises(ValueError, match="batch_size=2 .*Use 4"):
        buffer.sample(buffer.init(0), KEY, 2)
    with pytest.raises(ValueError, match="'data'"):
        shard(Buffer(64, 4), axis_name="batch")
    with pytest.raises(ValueError, match=r"expected \(4,\)"):
        buffer.add(buffer.init(0), [1])


@pytest.mark.slow
def test_a_save_from_four_devices_loads_on_four_two_and_one(tmp_path):
    plain = Buffer(32, 4, view=Windows(2), priority=Priority(), normalize=Normalize())
    four = ShardedBuffer(plain, _mesh(), "data")
    obs = jax.random.uniform(KEY, (11, 4))
    state = four.extend(four.init(Step(0.0)), Step(obs, terminated=obs > 0.8), obs > 0.2)
    state = four.update_priorities(state, StepId(np.arange(4), np.full(4, 4)), np.arange(4.0) * 3)
    jaxreplay.save(tmp_path, four, state)
    again = jaxreplay.load(tmp_path, four)
    chex.assert_trees_all_equal(four.sample(again, KEY, 64), four.sample(state, KEY, 64))

    def facts(buffer, state):
        state = buffer.add(state, Step(jnp.ones(4)))
        held = jax.device_get(buffer.contents(state))
        within_env = held.probability / held.probability.sum(0)
        return jax.device_get((held.data, held.id, within_env, buffer.obs_stats(state)))

    for other in (ShardedBuffer(plain, _mesh((2, 2)), "data"), plain):
        loaded = jaxreplay.load(tmp_path, other)
        assert_close(facts(other, loaded), facts(four, state), other)
        jaxreplay.save(tmp_path, other, loaded)


@pytest.mark.slow
def test_two_processes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tests.two_processes", f"127.0.0.1:{port}", str(tmp_path)]
    processes = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    buffer = Buffer(16, 4, priority=Priority(1.0, 1.0, 0.0))
    held = buffer.contents(jaxreplay.load(tmp_path, buffer))
    assert held.data.tolist() == (np.arange(2, 6)[:, None] * 10 + np.arange(4)).tolist()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_after_and_fields(kind):
    buffer = ShardedBuffer(Buffer(400_000, 4), _mesh(kind=kind), "data")

    def step(state, key):
        batch = buffer.sample(state, key, 8)
        return buffer.add(jaxreplay.after(state, batch), Step(jnp.ones(4), jnp.arange(4))), batch

    state = buffer.init(Step(0.0, 0))
    with jax.set_mesh(buffer.mesh):
        jaxreplay.assert_in_place(
            jax.jit(step, donate_argnums=0, compiler_options=AS_SHIPPED), state, KEY
        )
        held = buffer.contents(jax.jit(step)(state, KEY)[0], fields=["action"]).data
    assert held.obs is None and np.asarray(held.action)[0].tolist() == [0, 1, 2, 3]
