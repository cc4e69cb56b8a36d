"""`Weighted`, `Priority(initial=)`, and samplers with masses from outside the package."""

import ast
import sys
import types
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay
from jaxreplay import (
    Buffer,
    Priority,
    Queue,
    ShardedBuffer,
    StatefulBuffer,
    StepId,
    Weighted,
    custom,
    load,
    save,
)
from tests.model.comparing import assert_frequencies

KEY = jax.random.key(0)
BY_VALUE = Weighted(lambda row: row.data)
SAMPLERS = Path(jaxreplay.__file__).parent / "_samplers"


def filled(buffer, values):
    return buffer.extend(buffer.init(0.0), np.float32(values))


def chances(buffer, state):
    return np.asarray(buffer.contents(state).probability, float)


def ids(*steps):
    return StepId([0] * len(steps), list(steps))


def sharded(buffer):
    return ShardedBuffer(buffer, jax.make_mesh((2,), ("data",), devices=jax.devices()[:2]), "data")


@pytest.mark.slow
@pytest.mark.core
def test_anchors_are_drawn_in_proportion_and_never_with_mass_0():
    buffer = Buffer(8, sampler=BY_VALUE)
    state = filled(buffer, [9, 0, 1, 0, -2, 3, np.nan, 4, 0])
    batch = jax.device_get(buffer.sample(state, KEY, 8192))
    assert set(batch.data) == {1, 3, 4} and (batch.weight == 1).all()
    assert_frequencies(batch.data.astype(int), np.array([0, 1, 0, 3, 4]) / 8, "Weighted")
    assert np.array_equal(batch.probability, batch.data / 8)
    assert (buffer.stats(state).ignored_priorities, buffer.num_anchors(state)) == (2, 8)
    assert (buffer.epoch(state, KEY, 4).env == 0).all()


@pytest.mark.slow
def test_rounding_never_lands_on_a_mass_of_0():
    rng = np.random.default_rng(0)
    values = (rng.random(70_000) < 0.01) * 10.0 ** rng.uniform(-6, 6, 70_000)
    buffer = Buffer(70_000, sampler=BY_VALUE)
    batch = buffer.sample(filled(buffer, values), KEY, 2**20)
    assert batch.mask.all() and (batch.data > 0).all()


def test_positive_masses_are_clipped():
    buffer = Buffer(2, sampler=BY_VALUE)
    for values in ([1e-45, 2.0**-96], [np.inf, 2.0**96]):
        assert chances(buffer, filled(buffer, values)).tolist() == [0.5, 0.5]


@pytest.mark.slow
def test_updates_replace_masses_and_writes_do_not():
    buffer = Buffer(4, sampler=BY_VALUE)
    state = buffer.write(filled(buffer, [1, 1, 0, 1]), ids(0), extras=[9.0])
    state = buffer.update_priorities(
        state, ids(1, 2, 3, 2, 0), [0, 3, np.nan, 8, -1], mask=[1, 1, 1, 0, 0]
    )
    assert chances(buffer, state).tolist() == [0.25, 0, 0.75, 0]
    assert buffer.stats(state).ignored_priorities == 1
    replay = StatefulBuffer(buffer, state)
    replay.update_priorities(ids(0, 2), [0.0, 0.0])
    assert not replay.can_sample()
    with pytest.raises(ValueError, match="mass of 0 to all 4 anchors"):
        replay.sample(1)


def test_a_masked_write_never_wins_among_duplicates():
    buffer = Buffer(2)
    state = buffer.write(
        filled(buffer, [1, 2]), ids(0, 0, 1), extras=[7.0, 8.0, 9.0], mask=[1, 0, 0]
    )
    assert buffer.contents(state).data.tolist() == [7, 2]


@pytest.mark.slow
def test_load_restores_masses_and_calls_fn_only_where_the_save_has_none(tmp_path):
    calls = []

    def fn(row):
        jax.debug.callback(calls.append, row.data)
        return row.data

    buffer = Buffer(3, sampler=BY_VALUE)
    save(
        tmp_path / "masses",
        buffer,
        buffer.update_priorities(filled(buffer, [1, 1, 2]), ids(0, 1), [0, 6]),
    )
    watched = Buffer(3, sampler=Weighted(fn))
    assert chances(watched, load(tmp_path / "masses", watched)).tolist() == [0, 0.75, 0.25]
    assert not calls
    for name, other in {"none": Buffer(3), "priorities": Buffer(3, priority=Priority())}.items():
        save(tmp_path / name, other, filled(other, [1, 0, 3]))
        assert chances(buffer, load(tmp_path / name, buffer)).tolist() == [0.25, 0, 0.75]
        np.testing.assert_allclose(chances(other, load(tmp_path / "masses", other)), 1 / 3, 1e-6)


@pytest.mark.slow
def test_a_device_with_no_mass_gives_masked_rows_and_rows_have_global_ids(tmp_path):
    plain = Buffer(8, 4, sampler=Weighted(lambda row: row.id.env == 3))
    buffer = sharded(plain)
    save(tmp_path, uniform := Buffer(8, 4), filled(uniform, [[0, 1, 2, 3]]))
    for state in (filled(buffer, [[0, 1, 2, 3]]), load(tmp_path, buffer)):
        batch = buffer.sample(state, KEY, 4)
        assert batch.data.tolist() == [0, 0, 3, 3] and batch.mask.tolist() == [0, 0, 1, 1]
        assert buffer.can_sample(state)


def test_it_fills_the_rows_of_a_queue():
    buffer = Buffer(4, sampler=Queue(BY_VALUE))
    assert buffer.take(filled(buffer, [0, 5]), KEY, 4)[1].data.tolist() == [0, 5, 5, 5]


def test_initial_priorities_are_treated_as_updates():
    buffer = Buffer(4, priority=Priority(2.0, eps=1.0, initial=lambda row: row.data))
    state = buffer.add(filled(buffer, [0, -2, 1]), np.nan)
    np.testing.assert_allclose(chances(buffer, state) * 23, [1, 9, 4, 9], rtol=1e-6)
    assert buffer.stats(state).ignored_priorities == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Weighted(3), "fn must be a function"),
        (lambda: Priority(initial=1.0), "initial must be a function"),
        (
            lambda: Buffer(4, sampler=BY_VALUE).init(np.zeros(3)),
            r"Weighted.*one number.*float32\[3\]",
        ),
        (lambda: Buffer(4).sample(Buffer(4).init(0), KEY, 1, sampler=BY_VALUE), "keeps a state"),
        (lambda: Buffer(4).write(Buffer(4).init(0), ids(0), extras=[1], mask=[1, 1]), "mask"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("file", sorted(SAMPLERS.glob("[a-z]*.py")), ids=lambda file: file.stem)
def test_a_built_in_sampler_uses_public_names_alone(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxreplay"):
            assert node.module == "jaxreplay.custom"
            assert {alias.name for alias in node.names} <= set(custom.__all__)
        if isinstance(node, ast.Attribute) and node.attr.startswith("_"):
            assert not hasattr(custom.MassSampler, node.attr), node.attr


@pytest.mark.slow
def test_a_copy_of_priority_works_outside_the_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", mine := types.ModuleType("mine"))
    exec((SAMPLERS / "priority.py").read_text(), vars(mine))
    assert not issubclass(mine.Priority, Priority)

    def run(cls):
        buffer = sharded(Buffer(8, 2, sampler=cls(0.5, initial=lambda row: row.data)))
        state = filled(buffer, np.arange(12).reshape(6, 2))
        state = buffer.update_priorities(state, StepId([1, 0], [5, 2]), [100.0, np.inf])
        save(tmp_path / cls.__module__, buffer, buffer.trim(state, last=3))
        other = sharded(Buffer(8, 2, sampler=cls(1.0, 1.0, 0.0)))
        state = load(tmp_path / cls.__module__, other)
        return other.sample(state, KEY, 4096), other.stats(state).ignored_priorities

    batch, ignored = jax.device_get(run(mine.Priority))
    chex.assert_trees_all_equal((batch, ignored), run(Priority))
    expected = np.zeros(12)
    expected[6::2], expected[7::2] = np.array([6, 8, 10]) / 48, np.array([7, 9, 100]) / 232
    assert_frequencies(batch.data.astype(int), expected, "a copy of Priority")
    assert ignored == 1


def test_a_subclass_may_mix_the_stored_masses_with_its_own():
    class HalfUniform(custom.MassSampler):
        def initial_mass(self, row):
            return row.data + 1

        def mass(self, state, anchors, env, age):
            return anchors.mass(env, age) / anchors.total_mass() + 1 / anchors.count.sum()

        def total(self, state, anchors):
            return 2.0 * anchors.count.any()

        def draw(self, state, anchors, key, size):
            keys = jax.random.split(key, 3)
            draws = anchors.draw_by_mass(keys[0], size), anchors.draw(keys[1], (size,))
            return jnp.where(jax.random.bernoulli(keys[2], 0.5, (size,)), *map(jnp.stack, draws))

    buffer = Buffer(2, sampler=HalfUniform())
    drawn = np.asarray(buffer.sample(filled(buffer, [0, 2]), KEY, 4096).data, int)
    assert_frequencies(drawn, np.array([3, 0, 5]) / 8, "HalfUniform")


@pytest.mark.parametrize(("keep_stats", "chance"), [(False, 1 / 3), (True, 1e6 / (1e6 + 2))])
def test_clear_resets_the_largest_priority_with_the_statistics(keep_stats, chance):
    buffer = Buffer(3, sampler=Priority(1.0, eps=0.0))
    state = buffer.update_priorities(buffer.add(buffer.init(0), 0), StepId([0], [0]), [1e6])
    state = buffer.extend(buffer.clear(state, keep_stats=keep_stats), [1, 2])
    state = buffer.update_priorities(state, StepId([0, 0], [1, 2]), [1.0, 1.0])
    assert buffer.contents(buffer.add(state, 3)).probability[2] == pytest.approx(chance)
