"""Reads and writes of large arrays, in each platform's form, against NumPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxreplay import Buffer, Frames, Priority, Step, Transitions, Windows, _xla
from jaxreplay._arrays import sum_tree
from jaxreplay._arrays.returns import discounted_sums
from jaxreplay._store.table import Packing
from tests.model.comparing import assert_frequencies
from tests.xla.arms import PLATFORMS, arms_of

RNG = np.random.default_rng(0)


@pytest.fixture(scope="module", params=PLATFORMS)
def platform(request):
    with arms_of(request.param):
        yield request.param


def _bits(dtype, *shape):
    return RNG.integers(np.iinfo(dtype).max, size=shape, dtype=dtype, endpoint=True)


@pytest.mark.parametrize(
    ("size", "dtype"),
    [(1, np.uint32), (3, np.uint32), (43, np.uint32), (529, np.uint8), (1024, np.uint16)],
)
def test_whole_and_partial_writes_change_their_elements_alone(platform, size, dtype):
    packing, start, stop = Packing(300, size, np.dtype(dtype)), size // 3, size // 2 + 1
    expected, part = _bits(dtype, 300, size), _bits(dtype, 40, stop - start)
    order, some = np.int32(RNG.permutation(300)), np.int32(RNG.permutation(300)[:40])
    some[::3] = -1

    @jax.jit
    def written(whole, part, order, some):
        array = packing.write(packing.write(packing.zeros(), order, 0, whole), some, start, part)
        return packing.read(array, order, 0, size), packing.read(array, order[:1], start, stop)

    got, one = written(expected[order], part, order, some)
    expected[some[some >= 0], start:stop] = part[some >= 0]
    assert_array_equal(got, expected[order])
    assert_array_equal(one, expected[order[:1], start:stop])


@pytest.mark.parametrize("size", [8, 43])  # One divides the width of an array, and one does not.
def test_parts_of_thousands_of_slots(platform, size):
    packing, values = Packing(2000, size, np.dtype(np.uint32)), _bits(np.uint32, 2000, 4)
    slot = np.int32(RNG.permutation(2000))
    array = packing.write(packing.zeros(), slot, 3, values)
    assert_array_equal(
        packing.read(array, slot, 2, 6, "runs"), np.pad(values[:, :3], [(0, 0), (1, 0)])
    )


def test_thousands_of_slots_under_vmap(platform):
    packing, values = Packing(5000, 3, np.dtype(np.uint32)), _bits(np.uint32, 2, 3, 5000, 3)
    slot = np.int32(RNG.permutation(5000))

    def written(values):
        array = packing.write(packing.zeros(), slot, 0, values)
        return packing.read(array, np.arange(5000, dtype=np.int32), 1, 3, "bulk")

    got = jax.jit(jax.vmap(jax.vmap(written)))(values)
    assert_array_equal(got, values[:, :, np.argsort(slot), 1:])


def test_skipped_writes_keep_what_scatter_is_promised(platform, monkeypatch):
    seen = []

    def watching(scatter):
        def watched(array, index, values, dimensions, **how):
            jax.debug.callback(lambda index: seen.append((np.asarray(index), how)), index)
            return scatter(array, index, values, dimensions, **how)

        return watched

    for name in ("scatter", "scatter_min", "scatter_max"):
        monkeypatch.setattr(jax.lax, name, watching(getattr(jax.lax, name)))
    packing = Packing(9, 5, np.dtype(np.uint32))
    packing.write(packing.zeros(), np.int32([-1, 4, -1, 0, -1]), 0, np.ones((5, 5), np.uint32))
    jax.effects_barrier()
    assert seen
    for index, how in seen:
        assert not how.get("unique_indices") or len(np.unique(index, axis=0)) == len(index)
        assert (index >= 0).all() or (how["mode"] == "drop" and platform != "tpu")


@pytest.mark.slow
def test_a_tree_of_three_kept_levels_draws_its_leaves(platform):
    leaf, value = np.int32([5, 5, 70_001, 299_999, 8]), np.float32([1, 4, 2, 2, 9])

    @jax.jit
    def drawn(key):
        tree = sum_tree.assign(sum_tree.zeros(300_000), leaf, value + 9, value > 9)
        tree = sum_tree.assign(tree, leaf, value, value < 9, largest=True)
        found = sum_tree.draw(tree, key, 999)
        return found, sum_tree.values(tree, found), sum_tree.total(tree).repeat(999)

    found, values, total = map(np.asarray, drawn(jax.random.key(0)))
    assert set(zip(found, values, total, strict=True)) == {
        (5, 4, 8),
        (70_001, 2, 8),
        (299_999, 2, 8),
    }
    assert_frequencies(
        np.unique(found, return_inverse=True)[1], np.array([0.5, 0.25, 0.25]), platform
    )


def test_discounted_sums(platform):
    reward, decay = np.float32([1, 2, 4, 8, 16]), np.float32([0.5, 0.5, 1, 0.75, 0.5])
    assert jax.jit(discounted_sums)(reward, decay, np.float32(6)).tolist() == [4, 4, 4, 9, 20.5]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32])
def test_padding_and_bookkeeping_take_at_most_15_percent_or_64_bytes(dtype):
    buffer = Buffer(10**6, 64, view=Windows(4), priority=Priority())
    for size in (*range(1, 140, 3), *range(140, 3000, 97), 84 * 84):
        obs = jax.ShapeDtypeStruct((size,), dtype)
        data = 2 * size * np.dtype(dtype).itemsize + 8
        held = jax.eval_shape(buffer.init, Step(obs, 0, 0.0, next_obs=obs)).nbytes / 10**6
        assert held <= max(1.15 * data, data + 64), size


def test_a_million_atari_steps_take_little_more_than_their_frames():
    stack = jax.ShapeDtypeStruct((4, 84, 84), np.uint8)
    frames = Frames(4, stacked_input=True)
    buffer = Buffer(10**6, 64, view=Transitions(3), frames=frames, priority=Priority())
    state = jax.eval_shape(buffer.init, Step(stack, 0, 0.0, False, False, stack))
    assert state.nbytes <= 1.025 * 10**6 * 84 * 84
    assert all(x.shape[-1] % _xla.ROW == 0 for x in state.bulk)
