"""`Reservoir` against Algorithm R in Python's integers, and its frequencies."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreplay import Reservoir
from jaxreplay._arrays import random
from tests.model.comparing import assert_frequencies

pytestmark = pytest.mark.core
KEY = jax.random.key(0)
TRIALS = 20_000


def after_seeing(reservoir, count):
    """A state whose slots have -1, as if `count` items had been added."""
    state = reservoir.init(0)
    seen = jnp.array(divmod(count, 2**32), jnp.uint32)
    return state._replace(data=state.data - 1, seen=seen)


@pytest.mark.slow
@pytest.mark.parametrize(
    "masks",
    [["1111111"], ["1", "1", "111", "11"], ["0101", "0000", "11011", "1"], ["10" * 7 + "0" * 120]],
)
def test_every_subset_is_equally_likely_however_the_items_come(masks):
    reservoir = Reservoir(3)

    def kept(key):
        state, added = reservoir.init(0), 0
        for i, text in enumerate(masks):
            mask = np.array([x == "1" for x in text])
            items = np.where(mask, added + np.cumsum(mask) - 1, 99)
            state, added = (
                reservoir.add(state, jax.random.fold_in(key, i), items, mask),
                added + mask.sum(),
            )
        return jnp.sort(state.data)

    subsets = {x: i for i, x in enumerate(itertools.combinations(range(7), 3))}
    found = jax.jit(jax.vmap(kept))(jax.random.split(KEY, TRIALS)).tolist()
    assert_frequencies([subsets[tuple(x)] for x in found], np.full(35, 1 / 35), "subsets")


@pytest.mark.parametrize("seen", [0, 2**24 - 9, 2**31 - 9, 2**32 - 9, 3 * 2**32, 2**40])
def test_it_is_algorithm_r_at_any_count(seen):
    reservoir, count = Reservoir(2**21), 2**14
    mask = np.arange(count) % 5 > 0
    state = reservoir.add(after_seeing(reservoir, seen), KEY, np.arange(count), mask)
    high, low = (x.tolist() for x in random.bits(KEY, (count,), 1))
    want = {}
    for n, item in enumerate(np.flatnonzero(mask).tolist(), seen + 1):
        slot = n - 1 if n <= 2**21 else (high[item] << 32 | low[item]) * n >> 64
        want |= {slot: item} if slot < 2**21 else {}
    data = np.asarray(state.data)
    assert {slot: data[slot] for slot in np.flatnonzero(data >= 0)} == want
    assert want or seen == 2**40
    assert np.flatnonzero(state.fills).tolist() == sorted(want) and state.fills.max() <= 1
    assert state.seen.tolist() == list(divmod(n, 2**32))
    assert reservoir.size(state) == min(n, 2**21)


def test_a_wide_product_is_exact():
    edges = [
        0,
        1,
        2**32 - 1,
        2**32,
        2**63,
        2**64 - 1,
        *np.random.default_rng(0).integers(2**63, size=9).tolist(),
    ]
    pairs = list(itertools.product(edges, [2 * x + 1 & 2**64 - 1 for x in edges]))
    words = jnp.array([[*divmod(a, 2**32), *divmod(b, 2**32)] for a, b in pairs], jnp.uint32)
    high, low = (x.tolist() for x in random.scale_wide(*words.T))
    assert [a << 32 | b for a, b in zip(high, low, strict=True)] == [a * b >> 64 for a, b in pairs]


def test_single_items_and_pairs_beyond_32_bits():
    """Each of two new items stays with a chance of `capacity / n`, and both at about its square."""
    seen, capacity = 2**32 + 5, 2**30
    state = jax.eval_shape(
        Reservoir(capacity).init, 0
    )  # Too large to make, so only its slots are drawn.
    words = random.bits(KEY, (TRIALS, 2), 1)
    beyond, slot = random.scale_wide(*words, jnp.uint32(1), jnp.array([6, 7], jnp.uint32))
    is_kept = np.asarray((beyond == 0) & (slot < len(state.fills)))
    chance = capacity / (seen + 2)
    chances = [math.prod(x) for x in itertools.product([1 - chance, chance], repeat=2)]
    assert_frequencies(is_kept @ [2, 1], np.array(chances), "pairs")


def test_samples_are_uniform_over_what_is_kept_and_ids_go_stale():
    reservoir = Reservoir(5)
    state = reservoir.add(reservoir.init(0), KEY, [10, 11, 12])
    batch = reservoir.sample(state, KEY, TRIALS)
    assert_frequencies(np.asarray(batch.data) - 10, np.full(3, 1 / 3), "samples")
    assert batch.mask.all() and (batch.probability == np.float32(1 / 3)).all()
    assert (batch.id.env == batch.data - 10).all() and (batch.id.step == 1).all()
    state = reservoir.clear(state)
    assert not any(
        x.any() for x in (reservoir.sample(state, KEY, 3).data, reservoir.contents(state).mask)
    )
    stored = reservoir.contents(reservoir.add(state, KEY, [20]))
    assert stored.data.tolist() == [20, 0, 0, 0, 0] and stored.id.step.tolist() == [2, 0, 0, 0, 0]
