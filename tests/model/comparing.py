"""Asserts that everything a buffer reports is what the model says."""

import collections

import jax
import numpy as np
from scipy import stats

from jaxreplay import EpisodeStats, StepId, Tape, Uniform
from tests.model import views
from tests.model.trees import INVALID, is_float, only, padded, row, stack

BATCH_SIZE = 1024
_TOLERANCE = 2e-4
_FALSE_ALARM = 1e-9


def compare(subject, model, *, batches=1, samples_when_empty=True):
    """Compares all that can be read from `subject`, drawing `batches` batches of each view."""
    rows = views.Rows(model)
    _compare_contents(subject, model)
    _compare_shift(subject, model)
    if model.config.neighbours:
        _compare_neighbours(subject, model)
    if model.queue:
        waiting = [np.int32(len(model.queue.waiting(env))) for env in range(len(model.streams))]
        assert_close(jax.device_get(subject.waiting()), _for_each_env(model, waiting), "waiting")
    if model.config.fields:
        _compare_fields(subject, model, rows)
    _compare_episode_stats(subject, model)
    _compare_stats(subject, model)
    if model.buffer.normalize:
        got = jax.tree.map(np.float64, jax.device_get(subject.obs_stats()))
        assert_close(got, jax.tree.map(np.float64, model.obs_stats()), "obs_stats")
    for view in (*model.config.declared, *model.config.undeclared):
        chances = model.probabilities(view)
        assert int(subject.num_anchors(view=view)) == len(chances), view
        assert bool(subject.can_sample(view=view)) == any(chances.values()), view
        outcomes = None
        if not isinstance(view, Tape):
            outcomes = {anchor: rows.outcomes(view, anchor) for anchor in chances}
            _compare_epoch(subject, model, view)
            _compare_read(subject, model, view, outcomes)
        if any(chances.values()) or samples_when_empty:
            drawn = [jax.device_get(subject.sample(BATCH_SIZE, view=view)) for _ in range(batches)]
            _compare_samples(drawn, model, view, rows, outcomes)
        for sampler in model.config.samplers if chances and outcomes else ():
            drawn = [jax.device_get(subject.sample(BATCH_SIZE, view=view, sampler=sampler))]
            _compare_samples(drawn, model, view, rows, outcomes, sampler)


def compare_take(batch, model):
    """Takes as many rows from the model's queue, and compares them."""
    batch, view = jax.device_get(batch), model.config.declared[0]
    taken, anchors = model.queue.take(len(batch.weight)), model.find(batch.anchor)
    waited = np.array([record is not None for record in taken])
    assert [a if t else None for a, t in zip(anchors, taken, strict=True)] == taken
    assert (batch.probability[waited] == 1).all() and (batch.weight[waited] == 1).all()
    drawn = [anchor for anchor, t in zip(anchors, taken, strict=True) if not t]
    if not model.sampler:
        _assert_masked(row(batch, ~waited), view)
    elif len(model.queue.turns) == 1:
        assert all(drawn) or not any(model.probabilities(view).values())
        _compare_chances(row(batch, ~waited), model, view, drawn)
    if any(anchors):
        rows, real = views.Rows(model), np.array([record is not None for record in anchors])
        _identify(
            row(batch, real),
            [r for a in filter(None, anchors) for _, r in rows.outcomes(view, a)],
            view,
        )


def assert_close(got, expected, what):
    assert jax.tree.structure(got) == jax.tree.structure(expected), what
    for (path, x), y in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(expected), strict=True):
        name = f"{what}: {jax.tree_util.keystr(path)}"
        assert (x.dtype, x.shape) == (y.dtype, y.shape), name
        assert _close(x, y).all(), f"{name} is\n{x}\nbut the model has\n{y}"


def _close(x, y):
    if not is_float(x):
        return x == y
    return (abs(x - y) <= _TOLERANCE * (1 + abs(y))) | (np.isnan(x) & np.isnan(y))


def _for_each_env(model, values, axis=0):
    if model.buffer.num_envs is None:
        return values[0]
    return jax.tree.map(lambda *xs: np.stack(xs, axis), *values)


def _compare_contents(subject, model):
    chances = model.probabilities(model.config.declared[0])
    unknown = None if model.buffer.return_to_go is None else model.blank.reward + np.float32("nan")
    if unknown is not None and model.blank.continuation is not None:
        unknown = unknown + model.blank.continuation

    def entry(record):
        return views.bare(record, record.data)._replace(
            probability=np.float32(chances.get(record, 0)),
            return_to_go=record.return_to_go if record.episode.finished else unknown,
        )

    got = jax.device_get(subject.contents())._replace(anchor=None, weight=None)
    data = views.Sample(model.blank, np.False_, INVALID, np.int32(0), None, np.float32(0), None)
    filler = views.blank(data._replace(return_to_go=unknown))
    held = [padded([entry(r) for r in s.held], filler, model.capacity) for s in model.streams]
    assert_close(got, _for_each_env(model, held, axis=1), "contents")
    assert int(subject.size()) == len(model.records)


def probes(model):
    """A fixed number of ids: all held, and some that are stale, yet to come or of no env."""
    ages = range(-1, model.capacity + 3)
    ids = [(e, s.added - age) for e, s in enumerate(model.streams) for age in ages]
    ids += [(env, model.streams[-1].added - 1) for env in (-1, -2, len(model.streams))]
    ids += [(-1, 0)] * (-len(ids) % 4)
    return StepId(np.int32([e for e, _ in ids]), np.uint32([step % 2**32 for _, step in ids]))


def _compare_shift(subject, model):
    ids = probes(model)
    offsets = np.random.default_rng(ids.step).choice(
        np.int32([-(2**31), -3, -2, -1, 0, 1, 2, 3, 2**31 - 1]), len(ids.env)
    )
    for clip in (True, False) if model.config.neighbours else (True,):
        pairs = zip(model.find(ids), offsets.tolist(), strict=True)
        expected = [model.shift(r, offset, clip) if r else INVALID for r, offset in pairs]
        assert_close(
            jax.device_get(subject.shift(ids, offsets, clip=clip)), stack(expected), "shift"
        )


def _compare_neighbours(subject, model):
    ids = probes(model)
    records = model.find(ids)
    left = np.int32([len(record.rest) - 1 if record else -1 for record in records])
    assert_close(jax.device_get(subject.steps_left(ids)), left, "steps_left")
    many = jax.tree.map(lambda x: np.repeat(x[:, None], 256, axis=1), ids)
    for gamma, least in ((None, 1), (0.5, 0), (0.0, 2), (1.0, 0)):
        drawn = jax.device_get(subject.future(many, gamma=gamma, min_offset=least))
        for i, choices in enumerate(left + 1 - least):
            assert (drawn.env[i] == (ids.env[i] if choices > 0 else -1)).all()
            if choices > 0:
                shares = (1.0 if gamma is None else gamma) ** np.arange(choices)
                offsets = np.int64(drawn.step[i] - many.step[i]) - least
                assert offsets.min() >= 0 and offsets.max() < choices
                assert_frequencies(offsets, shares / shares.sum(), f"future, {gamma=}")


def _compare_episode_stats(subject, model):
    reward = None if model.plain else model.blank.reward
    zero = np.float32(0) if reward is None else reward

    def of(stream):
        score = stream.score
        return EpisodeStats(
            newest=stream.held[-1].id if stream.held else INVALID,
            ended=np.bool_(any(record.episode.finished for record in stream.held[-1:])),
            count=np.uint32(score.count),
            episode_return=zero + score.episode_return,
            length=np.int32(score.length),
            start=score.start,
            running_return=zero + score.running_return,
            running_length=np.int32(score.running_length),
        )

    expected = _for_each_env(model, [of(stream) for stream in model.streams])
    assert_close(jax.device_get(subject.episode_stats()), expected, "episode_stats")


def _compare_stats(subject, model):
    got, records = subject.stats(), model.records
    steps = [] if model.plain else [record.data for record in records]
    assert got.size == len(records)
    assert got.capacity == model.capacity * len(model.streams)
    assert got.added == sum(stream.added for stream in model.streams)
    assert got.episodes == sum(r.timestep == 0 and r.episode.finished for r in records)
    assert got.ignored_priorities == model.ignored_priorities
    assert got.terminations == sum(step.terminated for step in steps)
    assert model.plain or got.truncations == sum(step.truncated for step in steps)
    assert got.dropped_anchors == (model.queue.dropped if model.queue else 0)
    assert got.extra_slots == sum(map(model.extra_slots, model.streams))
    terminated = sum(step.terminated for step in steps) / max(len(steps), 1)
    assert abs(got.terminated_fraction - terminated) < 1e-6
    rewards = [float(x) for s in steps if s.reward is not None for x in np.ravel(s.reward)]
    assert sum(got.reward_histogram.values()) == len(rewards)
    if len(set(rewards)) <= 50:
        assert got.reward_histogram == collections.Counter(rewards)


def _compare_epoch(subject, model, view):
    anchors, ids = model.probabilities(view), jax.device_get(subject.epoch(4, view=view))
    assert ids.env.shape[1:] == (4,)
    ids = jax.tree.map(np.ravel, ids)
    assert set(model.find(row(ids, slice(len(anchors))))) == set(anchors), view
    assert (ids.env[len(anchors) :] == -1).all(), view


def _compare_read(subject, model, view, outcomes):
    ids = probes(model)
    got = jax.device_get(subject.read(ids, view=view))
    anchors = [record if record in outcomes else None for record in model.find(ids)]
    served = np.array([record is not None for record in anchors])
    assert model.find(got.anchor) == anchors, f"the anchors read by {view}"
    _compare_chances(got, model, view, anchors)
    _assert_masked(row(got, ~served), view)
    if served.any():
        _identify(row(got, served), [r for pairs in outcomes.values() for _, r in pairs], view)


def _assert_masked(batch, view):
    for path, x in jax.tree.leaves_with_path(batch, lambda x: isinstance(x, StepId)):
        is_blank = (x.env == -1).all() if isinstance(x, StepId) else not x.any()
        assert is_blank, f"{view}: {jax.tree_util.keystr(path)} of a masked row"


def _compare_chances(batch, model, view, anchors, sampler=None):
    chances = model.probabilities(view, sampler)
    expected = [chances.get(record, 0) for record in anchors], model.weights(view, anchors, sampler)
    for got, wanted in zip((batch.probability, batch.weight), expected, strict=True):
        assert np.allclose(got, wanted, rtol=_TOLERANCE, atol=1e-37), f"{view}: {got} {wanted}"


def _compare_samples(batches, model, view, rows, outcomes, sampler=None):
    chances = model.probabilities(view, sampler)
    if not any(chances.values()):
        return _assert_masked(batches[0], view)
    if not (sampler or model.sampler_of(view) or Uniform()).with_replacement:
        for batch in batches:
            _compare_distinct(batch, model, view, outcomes, sampler)
        return None
    for batch in batches:
        anchors = model.find(batch.anchor)
        assert all(map(chances.get, anchors)), f"{view} drew what is no anchor, or has no mass"
        _compare_chances(batch, model, view, anchors, sampler)
    drawn = jax.tree.map(lambda *xs: np.concatenate(xs), *batches)
    if isinstance(view, Tape):
        return _compare_tapes(drawn, model, view, rows)
    pairs = [(chances[a] * chance, r) for a in chances for chance, r in outcomes[a]]
    found, twin = _identify(drawn, [r for _, r in pairs], view)
    expected = np.bincount(twin, [chance for chance, _ in pairs], len(pairs))
    assert_frequencies(found, expected, view)
    assert_frequencies(found[: BATCH_SIZE // 4], expected, f"the first rows of {view}")


def _compare_distinct(batch, model, view, outcomes, sampler):
    """The batch is larger than the buffer, so it has each anchor once and then masked rows."""
    anchors, real = model.find(batch.anchor), np.arange(len(batch.weight)) < len(outcomes)
    assert set(anchors[: len(outcomes)]) == set(outcomes), view
    _compare_chances(batch, model, view, anchors, sampler)
    _assert_masked(row(batch, ~real), view)
    _identify(row(batch, real), [r for pairs in outcomes.values() for _, r in pairs], view)


def _compare_fields(subject, model, rows):
    view, names = model.config.declared[0], model.config.fields

    def chosen(sample):
        return sample._replace(data=only(sample.data, names))

    anchors = model.probabilities(view)
    got = jax.device_get(subject.read(probes(model), fields=names))
    assert set(model.find(got.anchor)) - {None} == set(anchors)
    if anchors:
        candidates = [chosen(r) for anchor in anchors for _, r in rows.outcomes(view, anchor)]
        _identify(row(got, got.anchor.env >= 0), candidates, view)


def _compare_tapes(drawn, model, view, rows):
    chances, starts = model.probabilities(view), []
    for i in range(16):
        opening = model.find(row(row(drawn.id, i), drawn.first[i]))
        assert opening and set(opening) <= set(chances), f"{view} has a partial episode"
        records = [record for start in opening for record in start.episode.steps]
        assert len(records) >= view.length
        got = row(drawn, i)._replace(probability=None, weight=None)
        assert_close(got, rows.sequence(view, opening[0], records), view)
    position = {record: i for i, record in enumerate(chances)}
    for ids in (drawn.anchor, row(drawn.id, drawn.first)):
        starts = np.array([position[record] for record in model.find(ids)])
        assert_frequencies(starts, np.array(list(chances.values())), view)


def assert_frequencies(found, chances, what):
    """Asserts that each index of `chances` is as frequent in `found` as chance allows."""
    counts, chances = np.bincount(found, minlength=len(chances)), np.minimum(chances, 1)
    below = stats.binom.cdf(counts, len(found), chances)
    above = stats.binom.sf(counts - 1, len(found), chances)
    message = f"{what}: drew {counts}, expected {np.round(chances * len(found), 1)}"
    assert np.minimum(below, above).min() > _FALSE_ALARM, message


def _flat(batch):
    columns = [x.reshape(len(x), -1) for x in jax.tree.leaves(batch)]
    inexact = np.concatenate([np.full(x.shape[1], is_float(x)) for x in columns])
    return np.concatenate(columns, axis=1, dtype=np.float64), inexact


def _identify(batch, candidates, view):
    """For each row, and for each candidate, the index of the first candidate that equals it."""
    batch = batch._replace(probability=None, weight=None)
    assert_close(jax.tree.map(np.zeros_like, row(batch, 0)), _zeros(candidates[0]), view)
    (got, inexact), (expected, _) = _flat(batch), _flat(stack(candidates))
    slack = _TOLERANCE * (1 + abs(expected)) * inexact
    known = {}

    def index(vector, i):
        key = vector.tobytes()
        if key not in known:
            misses = (~(abs(expected - vector) <= slack)).sum(axis=1)
            known[key] = misses.argmin()
            if misses.min():
                assert_close(row(batch, i), candidates[known[key]], f"{view}, nearest row")
        return known[key]

    return tuple(np.array([index(v, i) for i, v in enumerate(x)]) for x in (got, expected))


def _zeros(tree):
    return jax.tree.map(np.zeros_like, tree)
