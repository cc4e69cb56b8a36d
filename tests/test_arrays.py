"""The array algorithms, against Python's integers and NumPy's float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.extend.random import threefry_2x32

from jaxreplay._arrays import random, sum_tree
from jaxreplay._arrays.control import for_each_item
from jaxreplay._arrays.indexing import running_sum
from jaxreplay._arrays.moments import Total
from jaxreplay._arrays.random import scale
from jaxreplay._arrays.returns import n_step_sum
from jaxreplay._xla import threefry
from tests.model.comparing import assert_frequencies

pytestmark = pytest.mark.core
RNG = np.random.default_rng(0)


def test_threefry_is_jaxs():
    key, counters = (RNG.integers(2**32, size=n, dtype=np.uint32) for n in (2, 64))
    ours = jax.jit(lambda key, x: jnp.concatenate(threefry(key, x[:32], x[32:])))
    np.testing.assert_array_equal(ours(key, counters), threefry_2x32(key, counters))


def test_scale_is_the_exact_product():
    edges = np.uint32([0, 1, 0xFFFF, 0x10000, 2**31 - 1, 2**31, 2**32 - 1])
    words = np.concatenate(
        [
            np.reshape(np.meshgrid(edges, edges, edges), (3, -1)),
            RNG.integers(2**32, size=(3, 999), dtype=np.uint32),
        ],
        axis=1,
    )
    expected = [(high << 32 | low) * bound >> 64 for high, low, bound in words.T.tolist()]
    assert jax.jit(scale)(*words).tolist() == expected


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_draws_are_uniform_and_independent_between_calls_and_keys(impl):
    @jax.jit
    def pair(key):
        key = random.as_key(random.key_words(key))
        return random.uniform_integers(key, jnp.int32(5), (4000,)) * 3 + random.uniform_integers(
            key, jnp.int32(3), (4000,), 1
        )

    first, second = (np.asarray(pair(jax.random.key(seed, impl=impl))) for seed in (0, 1))
    assert_frequencies(first * 15 + second, np.full(225, 1 / 225), impl)


@pytest.mark.parametrize("half_life", [3.0, 2.0**25, np.inf])
def test_geometric_draws_are_right_in_their_high_and_their_low_digits(half_life):
    bound, rate = 2**27 + 5, np.float32(-np.log(2) / half_life)
    drawn = np.asarray(
        jax.jit(random.geometric_integers)(
            jax.random.key(0), rate, np.full(20_000, bound, np.int32)
        )
    )
    assert drawn.min() >= 0 and drawn.max() < bound
    for digits, unit in ((np.minimum(drawn >> 24, 7), 2**24), (drawn % 8, 1)):
        shares = 2 ** (-np.arange(8) * unit / half_life)
        assert_frequencies(digits, shares / shares.sum(), unit)


@pytest.mark.parametrize("length", [1, 2, 63, 64, 65, 1000, 5000])
def test_running_sum(length):
    x = RNG.integers(1000, size=(length, 2), dtype=np.int32)
    np.testing.assert_array_equal(jax.jit(running_sum)(x), x.cumsum(0))
    np.testing.assert_array_equal(jax.jit(running_sum)(x[:, 0]), x[:, 0].cumsum())


@pytest.mark.parametrize("n", [1, 2, 3, 7])
def test_n_step_sum(n):
    reward, factor = RNG.random((2, 4, n), np.float32)
    weights = np.cumprod(np.pad(factor, ((0, 0), (1, 0)), constant_values=1), axis=1, dtype=float)
    expected = (reward * weights[:, :-1]).sum(1), weights[:, -1]
    np.testing.assert_allclose(jax.jit(n_step_sum)(reward, factor), expected, rtol=1e-5)


def test_a_total_goes_on_growing_past_float32():
    start = Total.of(jnp.float32(2**24))
    assert (
        jax.lax.fori_loop(0, 1000, lambda _, t: t.plus(jnp.float32(1)), start).value == 2**24 + 1000
    )


@jax.jit
@jax.vmap
def _visits(counts):
    def body(seen, group, offset, live):
        return seen.at[jnp.where(live, group, 3), offset].add(1, mode="drop")

    return for_each_item(counts, 32, body, jnp.zeros((3, 99), jnp.int32))[0]


@given(st.lists(st.integers(0, 99), min_size=6, max_size=6))
def test_each_item_is_visited_once_under_vmap(counts):
    counts = np.int32(counts).reshape(2, 3)
    np.testing.assert_array_equal(_visits(counts), np.arange(99) < counts[..., None])


def test_a_tree_depends_on_its_leaves_alone():
    assign, values = jax.jit(sum_tree.assign), np.float32(10 ** RNG.uniform(-6, 6, 1000))
    at_once = assign(sum_tree.zeros(1000), np.arange(1000), values, np.ones(1000, bool))
    tree = assign(sum_tree.zeros(1000), np.arange(1000), values[::-1], np.ones(1000, bool))
    for leaf in RNG.permutation(1000).reshape(-1, 4):
        tree = assign(tree, leaf, values[leaf], np.ones(4, bool))
    jax.tree.map(np.testing.assert_array_equal, tree, at_once)
    assert sum_tree.total(tree) == pytest.approx(values.sum(dtype=float), rel=1e-6)
