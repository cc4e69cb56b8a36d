"""Random histories, and their application to a buffer and its model side by side."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from tests.model import frames
from tests.model.comparing import compare, compare_take, probes
from tests.model.trees import is_float, leaf_at, row, stack


class Operation(NamedTuple):
    """One call. Its data comes from `seed`, so that one history suits every configuration."""

    kind: str
    seed: int = 0
    active: float = 1.0  # The chance that a mask is true.
    ending: float = 0.25  # The chance that a step ends or cuts an episode.


_KINDS = {"add": 8, "extend": 6, "compare": 4, "update": 4, "write": 2, "cut": 2, "clear": 1}
_KINDS |= {"take": 4, "reset": 2, "trim": 2, "trim by": 2}
_UPDATES = ("add", "extend", "end_episodes", "clear", "trim", "write", "update_priorities")

TAKEN = 6


def examples(usual):
    """How many histories a test draws. JAXREPLAY_THOROUGH raises it, with the profile's 15."""
    return max(usual * settings().max_examples // 15, 1)


def operations():
    """A Hypothesis strategy of histories."""
    operation = st.builds(
        Operation,
        kind=st.sampled_from([kind for kind, share in _KINDS.items() for _ in range(share)]),
        seed=st.integers(0, 2**16),
        active=st.sampled_from([0.8, 1.0, 0.5, 0.2]),
        ending=st.sampled_from([0.25, 0.0, 0.1, 0.5, 1.0]),
    )
    return st.lists(operation, min_size=15, max_size=40)


class Pure:
    """Gives the pure methods of `buffer` a state and keys. `state` may be replaced."""

    def __init__(self, buffer, example):
        self.buffer, self.state = buffer, buffer.init(example)
        self._rng = np.random.default_rng(0)

    def _key(self):
        return self._rng.integers(2**32, size=2, dtype=np.uint32)

    def take(self, size):
        self.state, batch = self.buffer.take(self.state, self._key(), size)
        return batch

    def __getattr__(self, name):
        method = functools.partial(getattr(self.buffer, name), self.state)
        if name in (*_UPDATES, "reset_largest_priority"):
            return lambda *args, **kwargs: setattr(self, "state", method(*args, **kwargs))
        if name in ("sample", "epoch", "future"):
            return functools.partial(method, self._key())
        return functools.partial(method, key=self._key()) if name == "read" else method


def run(subject, model, history, **options):
    """Applies `history`, comparing where it says so and at its end. `options` go to `compare`."""
    for operation in history:
        if operation.kind == "compare":
            compare(subject, model, **options)
        else:
            apply(subject, model, operation)
    compare(subject, model, batches=4, **options)


def apply(subject, model, operation):
    """Makes one change to both."""
    rng, kind = np.random.default_rng(operation.seed), operation.kind
    envs = (lambda tree: row(tree, 0)) if model.buffer.num_envs is None else (lambda tree: tree)
    if kind == "add":
        subject.add(*envs(_advance(model, operation, rng)))
    elif kind == "extend":
        length = rng.choice(model.config.extend_lengths)
        subject.extend(*stack([envs(_advance(model, operation, rng)) for _ in range(length)]))
    elif kind == "cut":
        mask = rng.random(len(model.streams)) < operation.active
        terminated = rng.random(len(mask)) < (0 if model.plain else 0.4)
        subject.end_episodes(envs(mask), terminated=envs(terminated))
        for env in np.flatnonzero(mask):
            model.end_episode(env, terminated[env])
    elif kind == "take" and model.queue:
        compare_take(subject.take(TAKEN), model)
    elif kind == "reset" and model.priority:
        subject.reset_largest_priority()
        model.reset_largest_priority()
    elif kind == "clear":
        keep_stats = bool(rng.integers(2))
        subject.clear(keep_stats=keep_stats)
        model.clear(keep_stats)
    elif kind == "trim":
        sizes = np.array([len(stream.held) for stream in model.streams])
        last = np.maximum(sizes - rng.choice([-1, 0, 1, 1, 2, 3, 5], len(sizes)), 0)
        subject.trim(last=envs(last))
        for env, steps in enumerate(last):
            model.trim(env, steps)
    elif kind == "trim by" and (path := model.config.trimmed_by):
        stored = [[leaf_at(record.data, path) for record in s.held] for s in model.streams]
        at_least = np.float32([rng.choice([*values[:4], 0]) for values in stored])
        at_least += rng.choice([0, 0.25, 1], len(stored))
        subject.trim(by=path, at_least=envs(at_least))
        for env, bound in enumerate(at_least):
            model.trim_by(env, path, bound)
    elif kind == "write" and model.config.writable:
        ids = _some_ids(model, rng)
        fields = _random(model.config.writable, rng, len(ids.env))
        mask = rng.random(len(ids.env)) < operation.active
        subject.write(ids, mask=mask, **fields)
        model.write(ids, mask, **fields)
    elif kind == "update" and model.priority:
        ids = _some_ids(model, rng)
        values = rng.choice(np.float32([0, 0.1, 0.5, 1, 2, -3, 5, 9, np.nan, np.inf]), len(ids.env))
        mask = rng.random(len(ids.env)) < operation.active
        subject.update_priorities(ids, values, mask=mask)
        model.update_priorities(ids, values, mask)


def _some_ids(model, rng):
    ids = probes(model)
    return row(ids, rng.integers(len(ids.env), size=16))


def _random(example, rng, rows):
    def leaf(x):
        numbers = rng.integers(2 if x.dtype == bool else 64, size=(rows, *x.shape))
        # Sums of quarters are exact, in whatever order.
        return (numbers / 4 - 6 if is_float(x) else numbers).astype(x.dtype)

    return jax.tree.map(leaf, example)


def _advance(model, operation, rng):
    """Adds a random step per env to the model, and returns the steps and their mask."""
    count = len(model.streams)
    steps, mask = _random(model.config.example, rng, count), rng.random(count) < operation.active
    if not model.plain:
        chance = 1 - (1 - operation.ending) ** (1 / max(len(model.config.flags), 1))
        steps = steps.replace(**{flag: rng.random(count) < chance for flag in model.config.flags})
        if steps.continuation is not None:
            factors = rng.choice(np.float32([1, 1, 1, 0.5, 0.75, 0]), steps.continuation.shape)
            steps = steps.replace(continuation=factors)
        for env, stream in enumerate(model.streams if model.buffer.frames else ()):
            opens = not stream.episode.steps or (steps.first is not None and steps.first[env])
            previous = stream.history[-1].given if stream.history else None
            frames.share(model.buffer.frames, previous, steps, env, opens, rng)
    for leaf in filter(is_float, jax.tree.leaves(steps)):
        leaf[~mask] = np.nan  # Any trace of a masked step shows.
    for env in np.flatnonzero(mask):
        model.add(env, row(steps, env))
    return steps, mask
