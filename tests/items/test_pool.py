"""`Pool` against a plain-Python model, and `Ranked` against its formula."""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxreplay import Pool, Ranked, StepId
from jaxreplay._items import duplicates
from tests.model.comparing import assert_frequencies

KEY = jax.random.key(0)
CAPACITY, ROWS, TRIALS = 5, 7, 20_000
SCORES = np.float32([-np.inf, -1, 0, 0, 1, 1, 2, 3, np.inf, np.nan])


@dataclasses.dataclass(eq=False)
class Item:
    name: int
    value: int
    score: float
    uses: int = 0
    idle: int = 0


class Model:
    """It has the items from the oldest to the newest, and knows nothing of slots."""

    def __init__(self, unique, evict):
        self.items, self.ignored, self.unique, self.evict = [], 0, unique, evict

    def touch(self, item):
        for other in self.items:
            other.idle = 0 if other is item else other.idle + 1

    def add(self, new):
        self.ignored += sum(math.isnan(x.score) for x in new)
        new = [x for x in new if not math.isnan(x.score)]
        if self.unique:
            new = [x for i, x in enumerate(new) if all(y.name != x.name for y in new[i + 1 :])]
            for x in list(new):
                if old := next((y for y in self.items if y.name == x.name), None):
                    old.value, old.score = x.value, x.score
                    self.touch(old)
                    new.remove(x)
        best, free = sorted(new, key=lambda x: -x.score), CAPACITY - len(self.items)
        kept = best[:free]
        lowest = sorted(self.items, key=lambda x: (self.evict(x), -self.items.index(x)))
        for x, old in zip(best[free:], lowest, strict=False):
            if x.score > old.score:
                self.items.remove(old)
                kept.append(x)
        for x in filter(kept.__contains__, new):
            self.items.append(x)
            self.touch(x)


POOLS = {
    "best": (Pool(CAPACITY), lambda x: x.score),
    "unique": (Pool(CAPACITY, unique=lambda item: item["name"]), lambda x: x.score),
    "unique, evict": (
        Pool(
            CAPACITY,
            unique=lambda x: (x["name"] / 2, [x["name"] > 3]),
            evict=lambda s: s.data["value"] % 3 - s.uses,
        ),
        lambda x: x.value % 3 - x.uses,
    ),
}


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize("name", POOLS)
@given(history=st.lists(st.tuples(st.sampled_from("aaaattuurc"), st.integers(0, 999)), min_size=20))
def test_random_histories(name, history):
    pool, evict = POOLS[name]
    state, model = pool.init({"name": 0, "value": 0}), Model(pool.unique, evict)
    values, ids = itertools.count(), {}  # The item of each id that was ever seen.
    for kind, seed in history:
        rng = np.random.default_rng(seed)
        mask, scores = rng.random(ROWS) < rng.choice([0.3, 1]), rng.choice(SCORES, ROWS)
        new = np.array([next(values) for _ in range(ROWS)])
        if kind == "a":
            names = rng.integers(9, size=ROWS)
            state = pool.add(state, {"name": names, "value": new}, scores, mask)
            model.add([Item(*x) for x in zip(names[mask], new[mask], scores[mask], strict=True)])
        elif kind == "t":
            state, batch = pool.take(state, jax.random.key(seed), ROWS, replace=bool(seed % 2))
            for value in np.asarray(batch.data["value"])[np.asarray(batch.mask)]:
                (item,) = (x for x in model.items if x.value == value)
                item.uses += 1
                model.touch(item)
        elif kind == "u":
            known = [*ids, (-1, 0), (CAPACITY, 1)][-9:]
            chosen = [known[i] for i in rng.integers(len(known), size=ROWS)]
            id = StepId(*np.transpose(chosen))
            state = pool.update(state, id, scores=scores, items={"value": new}, mask=mask)
            model.ignored += np.isnan(scores[mask]).sum()
            for i in np.flatnonzero(mask & ~np.isnan(scores)):
                if item := ids.get(chosen[i]):
                    item.score, item.value = scores[i], new[i]
        elif kind == "r":
            state = pool.remove(state, lambda slots: slots.data["value"] % 2 == 0)
            model.items = [x for x in model.items if x.value % 2]
        elif seed % 3 == 0:
            state, model.items = pool.clear(state), []
        slots = jax.device_get(pool.contents(state))
        columns = *slots.data.values(), slots.score, slots.uses, slots.idle, *slots.id
        rows = sorted(zip(*(x[slots.mask].tolist() for x in columns), strict=True))
        items = sorted(model.items, key=dataclasses.astuple)
        assert [row[:5] for row in rows] == [*map(dataclasses.astuple, items)]
        assert (pool.size(state), state.ignored[0]) == (len(items), model.ignored)
        for row, item in zip(rows, items, strict=True):
            assert ids.setdefault(row[5:], item) is item
        assert len(ids) == len(set(ids.values()))


@pytest.mark.parametrize("batch", [1, 4, 60])
def test_it_keeps_the_best_and_on_a_tie_the_older_however_they_are_batched(batch):
    pool, scores = Pool(9), np.random.default_rng(0).integers(12, size=60)
    state = pool.init(0)
    for items in np.arange(60).reshape(-1, batch):
        state = pool.add(state, items, scores[items])
    assert sorted(state.data.tolist()) == sorted(np.argsort(-scores, kind="stable")[:9])


WEIGHTS = np.float32([3, 0, 1e-3, np.nan, 1, -2, 2, 9])


@pytest.fixture(scope="module")
def weighted():
    pool = Pool(8, weights=lambda slots: jnp.asarray(WEIGHTS)[slots.data])
    state = pool.add(pool.init(0), range(8), np.zeros(8))
    chances = np.float64([3, 0, 1e-3, 0, 1, 0, 2, 0])
    return pool, pool.remove(state, np.arange(8) == 7), chances / chances.sum()


@pytest.mark.slow
def test_draws_follow_the_weights(weighted):
    pool, state, chances = weighted
    batch = jax.device_get(pool.sample(state, KEY, TRIALS))
    assert_frequencies(batch.data, chances, "draws")
    np.testing.assert_allclose(batch.probability, chances[batch.data], rtol=1e-6)
    assert batch.mask.all() and (batch.weight == 1).all()
    assert not pool.sample(state, KEY, 2, weights=lambda slots: slots.score).mask.any()
    uniform = Pool(8).sample(state, KEY, TRIALS).data
    assert_frequencies(uniform, np.append(np.full(7, 1 / 7), 0), "uniform")


def test_without_replacement_it_is_successive_draws(weighted):
    pool, state, chances = weighted
    draw = jax.vmap(lambda key: pool.sample(state, key, 10, replace=False))
    batch = jax.device_get(draw(jax.random.split(KEY, TRIALS)))
    assert (batch.mask == (np.arange(10) < 4)).all()
    assert (np.sort(batch.data[:, :4]) == [0, 2, 4, 6]).all()
    pairs = chances[:, None] * chances * (1 - np.eye(8)) / (1 - chances[:, None])
    assert_frequencies(batch.data[:, :2] @ [8, 1], pairs.ravel(), "pairs")


def test_a_large_pool_draws_each_of_few_items():
    pool = Pool(70_001, weights=lambda slots: slots.score)
    chosen = np.array([0, 127, 4096, 70_000])
    state = pool.init(0)
    state = state._replace(mask=~state.mask, score=state.score.at[chosen].set(jnp.arange(1.0, 5)))
    drawn = np.asarray(pool.sample(state, KEY, TRIALS).id.env)
    assert np.isin(drawn, chosen).all()
    assert_frequencies(np.searchsorted(chosen, drawn), np.arange(1, 5) / 10, "draws")


@pytest.mark.parametrize(
    ("temperature", "staleness"), [(1.0, 0.0), (0.3, 0.4), (0.0, 0.1), (2.0, 1.0)]
)
def test_ranked_is_prioritized_level_replay(temperature, staleness):
    pool = Pool(6)
    state = pool.init(0)
    for item, score in enumerate([0.5, -np.inf, 7, 0.5]):
        state = pool.add(state, [item], [score])
    by_rank = np.array([2.0, 4, 1, 3, np.inf, np.inf]) ** (-1 / (temperature or 1e-9))
    want = (1 - staleness) * by_rank / by_rank.sum() + staleness * np.array([3, 2, 1, 0, 0, 0]) / 6

    @jax.jit
    def draw(*numbers):
        return Ranked(*numbers)(pool.contents(state)), pool.sample(
            state, KEY, TRIALS, weights=Ranked(*numbers)
        )

    weights, batch = draw(temperature, staleness)
    np.testing.assert_allclose(weights, want, rtol=1e-5)
    assert_frequencies(batch.data, want, "levels")


def test_ranked_draws_a_single_item_and_nothing_of_none():
    pool = Pool(2, weights=Ranked(staleness=1.0))
    assert not Ranked()(pool.contents(pool.init(0))).any()
    assert pool.sample(pool.add(pool.init(0), [7], [0.0]), KEY, 1).data.tolist() == [7]


def test_duplicates_are_found_whatever_their_hashes(monkeypatch):
    wanted, among = (
        np.float32([[0, np.nan], [1, 2], [2, 1]]),
        np.float32([[1, 2], [-0.0, -np.nan], [1, 2], [3, 3]]),
    )
    find = duplicates.last_equal.__wrapped__
    assert find(wanted, among, np.ones(4, bool)).tolist() == [1, 2, -1]
    monkeypatch.setattr(duplicates, "_hash", lambda leaves: jnp.zeros((len(leaves[0]), 1)))
    monkeypatch.setattr(duplicates, "_MAX_COMPARED", 16)
    assert find(wanted, among, np.arange(4) != 2).tolist() == [1, 0, -1]


@pytest.mark.parametrize("ages", [[2**16, 2**16 - 1, 2**17], [2**30 + 1, 2**30, 2**30 + 2]])
def test_of_equal_scores_the_newest_is_replaced_at_any_age(ages):
    pool = Pool(3)
    state = pool.add(pool.init(0), [10, 11, 12], [1.0] * 3)._replace(age=jnp.array(ages))
    assert pool.add(state, [13], [2.0]).data.tolist() == [10, 13, 12]
