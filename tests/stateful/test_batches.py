"""`batches`: each anchor once in an epoch, whatever happens meanwhile."""

import itertools
import pickle

import jax
import numpy as np
import pytest

from jaxreplay import (
    Buffer,
    Offload,
    Priority,
    Rate,
    ShardedBuffer,
    StatefulBuffer,
    StepId,
    Windows,
)
from jaxreplay._external.rings import ArrayRing

BUFFER = Buffer(12, 2, sampler=Priority())
OPTIONS = [{}, {"prefetch": 5}, {"prefetch": 2, "offload": Offload("item")}]


def filled(buffer=BUFFER, **options):
    """It has the items 1 to 11."""
    replay = StatefulBuffer(buffer, 0, **options)
    items = np.arange(12).reshape(6, 2)
    replay.extend(items, items > 0)
    return replay


def items(batches):
    return [x for batch in jax.device_get(list(batches)) for x in batch.data[batch.mask].tolist()]


@pytest.mark.slow
@pytest.mark.parametrize("options", OPTIONS)
def test_each_epoch_has_every_anchor_once_in_a_new_order(options):
    replay = filled(**options)
    replay.update_priorities(StepId([0], [1]), [9.0])
    batches = list(replay.batches(4, epochs=3, drop_last=False))
    epochs = [items(batches[i : i + 3]) for i in (0, 3, 6)] + [items(replay.batches(11, epochs=1))]
    assert len(batches) == 9 and all(sorted(x) == [*range(1, 12)] for x in epochs)
    assert len({*map(tuple, epochs)}) == 4
    assert all((batch.weight == batch.mask).all() for batch in batches)
    dropped = items(itertools.islice(replay.batches(4), 200))
    assert len(dropped) == 800 and all(len({*dropped[i : i + 8]}) == 8 for i in range(0, 800, 8))
    assert 50 < np.bincount(dropped)[1:].min() <= np.bincount(dropped).max() < 95


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("done", [0, 1, 2, 6])
def test_it_goes_on_from_a_position(options, done):
    batches = filled(**options).batches(4, epochs=3)
    items(itertools.islice(batches, done))
    (other := filled()).sample(1)
    resumed = other.batches(4, epochs=3, position=pickle.loads(pickle.dumps(batches.position)))
    assert items(resumed) == (rest := items(batches)) and len(rest) == 24 - 4 * done


@pytest.mark.parametrize("options", OPTIONS)
def test_what_is_evicted_meanwhile_is_masked(options):
    replay = filled(**options)
    batches = replay.batches(4, epochs=2, drop_last=False)
    first = items([next(batches)])
    replay.extend(np.arange(12, 16).reshape(2, 2))
    replay.trim(last=4)
    rest = items(itertools.islice(batches, 2))
    assert sorted(rest) == sorted({*range(8, 12)} - {*first})
    assert sorted(items(batches)) == [*range(8, 16)]


def test_it_counts_for_a_rate_and_a_wait_that_ends_loses_no_batch():
    replay = filled(rate=Rate(1, min_size=6, slack=0, timeout=0), prefetch=2)
    batches = replay.batches(4, epochs=1, drop_last=False)
    drawn = items(itertools.islice(batches, 2))
    with pytest.raises(TimeoutError, match="8 rows have been sampled"):
        next(batches)
    replay.close()
    assert sorted(drawn + items(batches)) == [*range(1, 12)]


def test_a_read_that_fails_is_made_again(monkeypatch):
    batches = filled(**OPTIONS[2]).batches(11, epochs=1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ArrayRing, "read", lambda *_: 1 / 0)
        next(batches)
    assert sorted(items(batches)) == [*range(1, 12)]


@pytest.mark.slow
def test_a_sharded_buffer_and_another_view():
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])
    replay = filled(ShardedBuffer(Buffer(12, 2, view=Windows(2)), mesh, "data"))
    windows = items(replay.batches(4, epochs=1, drop_last=False))
    assert sorted(windows[::2]) == [*range(1, 10)] and windows[1::2] == [
        x + 2 for x in windows[::2]
    ]


def test_wrong_arguments_are_named():
    replay = filled()
    with pytest.raises(ValueError, match="no batch: it needs 12 anchors.*drop_last=False"):
        next(replay.batches(12))
    for arguments in ({"position": 3}, {"epochs": -1}, {"fields": ["x"]}, {"drop_last": 1}):
        with pytest.raises((TypeError, ValueError), match=min(arguments)):
            replay.batches(4, **arguments)
