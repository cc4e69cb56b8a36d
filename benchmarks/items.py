"""`Reservoir` and `Pool`, and the level sampler of jaxued."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import checks
from benchmarks.data import POOL, Fields, Stream
from benchmarks.timing import Loop
from jaxreplay import Pool, Ranked, Reservoir

TEMPERATURE, STALENESS = 1.0, 0.3


def reservoir(stream: Stream, batch_size: int) -> Loop:
    """It starts just full, where it still keeps nearly every new item."""
    store = Reservoir(stream.capacity)

    def body(state: Any, step: Fields, key: jax.Array) -> tuple[Any, Any]:
        state = store.add(state, key, step)
        return state, store.sample(state, key, batch_size)

    def add(state: Any, step: Fields) -> Any:
        return store.add(state, jax.random.key(0), step)

    return Loop(stream, lambda: store.init(stream.example), add, body)


def _levels(stream: Stream, step: Fields) -> Fields:
    """Mazes of 13 by 13 cells. A few repeat, and the others differ in the goal's first number."""
    walls = np.random.default_rng(0).random((POOL, stream.num_envs, 13, 13)) < 0.3
    t = step["action"][:, 0].astype(jnp.int32)
    goal = jnp.stack([jnp.where(step["reward"] < 0.1, 0, t), jnp.arange(len(t))], 1)
    return {"walls": jnp.asarray(walls)[t[0] % POOL], "goal": goal}


def _level_replay(stream: Stream, init: Any, add: Any, replay: Callable[..., Any]) -> Loop:
    def offer(state: Any, step: Fields) -> Any:
        return add(state, _levels(stream, step), step["reward"] + step["action"][:, 0] * 1e-4)

    def body(state: Any, step: Fields, key: jax.Array) -> tuple[Any, Any]:
        return replay(offer(state, step), key, step["obs"][:, 0])

    def check(levels: Fields) -> None:
        known = _levels(stream, stream.first)["walls"], levels["walls"]
        if not (0 < known[1].mean() < 2 * known[0].mean()):
            raise checks.WrongOutput("its levels are no stored ones")
        checks.distinct(np.asarray(levels["goal"]), stream.capacity)

    example = jax.tree.map(lambda x: x[0], _levels(stream, stream.first))

    def mazes(state: Any) -> Any:  # Both libraries rewrite all their bookkeeping at each round.
        return [x for x in jax.tree.leaves(state) if x.ndim == 3]

    return Loop(stream, functools.partial(init, example), offer, body, check=check, store=mazes)


def pool(stream: Stream) -> Loop:
    ranked = Ranked(TEMPERATURE, STALENESS)
    store = Pool(stream.capacity, weights=ranked, evict=ranked, unique=lambda level: level)

    def replay(state: Any, key: jax.Array, scores: jax.Array) -> tuple[Any, Fields]:
        state, batch = store.take(state, key, stream.num_envs)
        return store.update(state, batch.id, scores=scores), batch.data

    return _level_replay(stream, store.init, store.add, replay)


def jaxued(stream: Stream) -> Loop:
    from jaxued.level_sampler import LevelSampler

    vars(jax).setdefault(
        "tree_map", jax.tree.map
    )  # jaxued still uses this name, which JAX removed.
    sampler = LevelSampler(
        stream.capacity,
        staleness_coeff=STALENESS,
        prioritization_params={"temperature": TEMPERATURE},
        duplicate_check=True,
    )

    def replay(state: Any, key: jax.Array, scores: jax.Array) -> tuple[Any, Fields]:
        state, (index, levels) = sampler.sample_replay_levels(state, key, stream.num_envs)
        return sampler.update_batch(state, index, scores), levels

    return _level_replay(stream, sampler.initialize, lambda *x: sampler.insert_batch(*x)[0], replay)
