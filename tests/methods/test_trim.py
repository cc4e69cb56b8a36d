"""`trim`. The model's random histories cover it with every view, sampler and option."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreplay import Buffer, Priority, Queue, ShardedBuffer, StatefulBuffer, Step

KEY = jax.random.key(0)
BUFFER = Buffer(16, 2, priority=Priority())
VERSION = np.array([[0, 0, 1, 1, 2, 5], [0, 3, 3, 3, 3, 3]]).T
STEPS = Step(VERSION + 0.5, extras={"version": VERSION, "vector": VERSION[..., None]})


def filled(buffer):
    return buffer.extend(buffer.init(jax.tree.map(lambda x: x[0, 0], STEPS)), STEPS)


def sizes(buffer, state):
    return np.asarray(buffer.contents(state).mask).sum(0).tolist()


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize(
    ("arguments", "kept"),
    [
        ({"last": 2}, [2, 2]),
        ({"last": [0, 2**40]}, [0, 6]),
        ({"last": np.uint32(2**32 - 1)}, [6, 6]),
        ({"by": "extras/version", "at_least": 1}, [4, 5]),
        ({"by": "extras/version", "at_least": [2, 4]}, [2, 0]),
        ({"by": "extras/version", "at_least": 1.5}, [2, 5]),
        ({"by": "extras/version", "at_least": -np.inf}, [6, 6]),
        ({"by": "extras/version", "at_least": 2**32 + 1}, [0, 0]),
        ({"by": "obs", "at_least": 3}, [1, 5]),
    ],
)
def test_it_keeps_the_newest_steps_and_draws_only_those(arguments, kept):
    state = BUFFER.trim(filled(BUFFER), **arguments)
    assert sizes(BUFFER, state) == kept
    batch = jax.device_get(BUFFER.sample(state, KEY, 256))
    drawn = set(zip(batch.id.env[batch.mask], batch.id.step[batch.mask], strict=True))
    assert drawn == {(env, step) for env in (0, 1) for step in range(6 - kept[env], 6)}
    np.testing.assert_allclose(batch.probability[batch.mask] * sum(kept), 1, rtol=1e-6)
    assert BUFFER.episode_stats(state).running_length.tolist() == [6, 6]


@pytest.mark.parametrize(
    ("values", "at_least", "kept"),
    [
        (np.uint32([0, 1, 2**32 - 1]), -1, 3),
        (np.uint32([0, 2**32 - 2, 2**32 - 1]), 2**32 - 1, 1),
        (np.int32([-5, 2**24, 2**24 + 1]), 2**24 + 1, 1),
        (np.int8([-5, 0, 100]), 300, 0),
        (np.float16([0, 0.1, 0.2]), 0.1, 2),
        (np.array([False, True, True]), True, 2),
    ],
)
def test_values_are_compared_exactly(values, at_least, kept):
    buffer = Buffer(4)
    state = buffer.extend(buffer.init({"x": values[0]}), {"x": values})
    assert buffer.size(buffer.trim(state, by="x", at_least=at_least)) == kept


@pytest.mark.parametrize(
    ("versions", "kept"),
    [
        ([5, 5, 5, 1, 5, 2, 5], 7),
        ([1, 2, 5, 1, 1, 1, 1], 5),
        ([1] * 299 + [4, 1], 2),
        ([3] * 256, 0),
    ],
)
def test_it_stops_at_the_first_step_that_is_not_below_the_bound(versions, kept):
    buffer, mask = Buffer(301), np.arange(301) < len(versions)
    state = buffer.extend(buffer.init({"v": 0}), {"v": np.resize(versions, 301)}, mask)
    assert buffer.size(buffer.trim(state, by="v", at_least=4)) == kept


@pytest.mark.slow
def test_the_numbers_may_be_traced_and_sharded():
    def both(buffer, state, last, version):
        return buffer.trim(buffer.trim(state, last=last), by="extras/version", at_least=version)

    each = jax.vmap(lambda *numbers: both(BUFFER, filled(BUFFER), *numbers))
    states = each(jnp.array([3, 9]), jnp.array([0, 2]))
    assert jax.vmap(BUFFER.size)(states).tolist() == [6, 7]
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices()[:2])
    buffer = ShardedBuffer(BUFFER, mesh, "data")
    assert sizes(buffer, both(buffer, filled(buffer), np.array([5, 1]), 1)) == [4, 1]


def test_a_new_value_compiles_nothing_and_prefetched_batches_are_dropped():
    replay = StatefulBuffer(Buffer(8), {"x": 0}, prefetch=2)
    replay.extend({"x": np.arange(8)})
    replay.trim(last=8)
    replay.trim(by="x", at_least=0)
    replay.sample(64)
    with jax.no_tracing():
        replay.trim(last=5)
        replay.trim(by="x", at_least=6)
    assert set(replay.sample(64).data["x"].tolist()) == {6, 7}


def test_waiting_anchors_count_as_dropped():
    buffer = Buffer(8, sampler=Queue())
    state, _ = buffer.take(buffer.extend(buffer.init(0), np.arange(6)), KEY, 1)
    state = buffer.trim(state, last=2)
    assert buffer.stats(state).dropped_anchors == 3
    assert buffer.take(state, KEY, 2)[1].data.tolist() == [4, 5]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either last=n, or both"),
        ({"by": "obs"}, "either last=n, or both"),
        ({"last": 1, "by": "obs", "at_least": 0}, "either last=n, or both"),
        ({"last": -1}, "last must be 0 or more"),
        ({"last": 1.5}, "last must be one int"),
        ({"last": [1, 2, 3]}, r"last must be one int, or \[2\]"),
        ({"by": "version", "at_least": 0}, "'obs', 'extras/version'"),
        ({"by": "extras/vector", "at_least": 0}, "scalar leaf"),
        ({"by": "obs", "at_least": "new"}, "at_least must be one number"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        BUFFER.trim(filled(BUFFER), **arguments)
