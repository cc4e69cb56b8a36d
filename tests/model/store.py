"""What a buffer holds, as lists of steps. There are no rings, and nothing is ever overwritten."""

import dataclasses
import functools
import math
import operator
from typing import Any

import jax
import numpy as np

from jaxreplay import Priority, Queue, Recent, Step, StepId, Weighted
from jaxreplay.custom import Rows
from tests.model import frames, views
from tests.model.queue import Line
from tests.model.trees import INVALID, is_float, leaf_at, overlay, padded, row


@dataclasses.dataclass(eq=False)
class Episode:
    steps: list = dataclasses.field(default_factory=list)
    finished: bool = False


@dataclasses.dataclass(eq=False)
class Record:
    """One step that was added. It stays in its episode after it has left the buffer."""

    id: StepId
    data: Any
    episode: Episode
    timestep: int
    held: bool = True
    return_to_go: Any = None
    given: Any = None  # The step as it was added, with any stacks.
    frame: int = 0  # How many frames its env had stored, up to its `obs`.
    has_frame: bool = True  # Also after a trim, until its env overwrites a step.

    @property
    def rest(self):
        """This step and the later ones of its episode."""
        return self.episode.steps[self.timestep :]


@dataclasses.dataclass
class Score:
    count: int = 0
    episode_return: Any = 0.0
    length: int = 0
    start: StepId = INVALID
    running_return: Any = 0.0
    running_length: int = 0


@dataclasses.dataclass
class Stream:
    added: int
    held: list = dataclasses.field(default_factory=list)
    episode: Episode = dataclasses.field(default_factory=Episode)
    score: Score = dataclasses.field(default_factory=Score)
    history: list = dataclasses.field(default_factory=list)
    frames: int = 0

    def drop_oldest(self):
        self.held.pop(0).held = False

    def overwrite_oldest(self):
        self.drop_oldest()
        for record in self.history:
            record.has_frame = record.held


class Model:
    """The buffer of `config`, each of whose envs has added and forgotten `added` steps."""

    def __init__(self, config, added=0, devices=1):
        self.config, self.buffer = config, config.buffer
        self.streams = [Stream(added) for _ in range(self.buffer.num_envs or 1)]
        self.capacity = math.ceil(self.buffer.capacity / len(self.streams))
        self.plain = not isinstance(config.example, Step)
        self.has_next_obs = not self.plain and config.example.next_obs is not None
        self.blank = jax.tree.map(np.zeros_like, self._stored(config.example, 0))
        self.observations = []
        self.priorities, self.largest_priority, self.ignored_priorities = {}, 1.0, 0
        self.sampler, self.queue = self.buffer.sampler or self.buffer.priority, None
        if isinstance(self.sampler, Queue):
            self.sampler, self.queue = self.sampler.then, Line(self, self.sampler.stride, devices)
        self.priority = self.sampler if isinstance(self.sampler, Priority | Weighted) else None

    @property
    def records(self):
        return [record for stream in self.streams for record in stream.held]

    def find(self, ids):
        """The held step, or None, for each of a batch of ids."""
        held = {(int(r.id.env), int(r.id.step)): r for r in self.records}
        return [held.get(id) for id in zip(ids.env.tolist(), ids.step.tolist(), strict=True)]

    def add(self, env, step):
        if not self.plain and step.first:
            self._cut(env)
        self._append(env, step)
        self._after_write(env)

    def _after_write(self, env):
        if self.queue:
            self.queue.after_write(env)
        if self.priority:
            self._current_priorities()

    def trim(self, env, last):
        while len(self.streams[env].held) > last:
            self.streams[env].drop_oldest()
        self._after_write(env)

    def trim_by(self, env, path, at_least):
        held = self.streams[env].held
        fresh = [i for i, record in enumerate(held) if not leaf_at(record.data, path) < at_least]
        self.trim(env, len(held) - min(fresh, default=len(held)))

    def load_into(self, config):
        """Becomes what a save of it gives in a buffer that differs in its capacity only."""
        self.config, self.buffer = config, config.buffer
        self.capacity = math.ceil(self.buffer.capacity / len(self.streams))
        option = self.buffer.frames
        history = option.stack - 1 if option and option.stack and not option.stacked_input else 0
        for env, stream in enumerate(self.streams):
            loaded = stream.held[-self.capacity :]
            older = stream.history[: len(stream.history) - len(loaded)]
            timestep = loaded[0].timestep if loaded else len(stream.episode.steps)
            # A save has the frames of evicted steps, but only for the stacks of its oldest steps.
            needed = min(history, timestep) if loaded == stream.held else 0
            earlier = [record for record in older[len(older) - needed :] if record.has_frame]
            for record in older:
                record.held, record.has_frame = False, record in earlier
            stream.held, stream.history = [], []
            for record in earlier + loaded:
                self._store(stream, record)
                if record in earlier:
                    stream.drop_oldest()
            self._after_write(env)

    def end_episode(self, env, terminated=False):
        self._cut(env, terminated)
        self._after_write(env)

    def _append(self, env, step):
        stream = self.streams[env]
        id = StepId(np.int32(env), np.uint32(stream.added % 2**32))
        timestep = len(stream.episode.steps)
        record = Record(id, self._stored(step, timestep), stream.episode, timestep, given=step)
        stream.added += 1
        stream.episode.steps.append(record)
        self._store(stream, record)
        stream.score.running_length += 1
        if self.plain:
            return
        self.observations.append(record.data.obs)
        if step.reward is not None:
            stream.score.running_return = stream.score.running_return + step.reward
        if step.terminated or step.truncated:
            self._finish(stream)

    def _store(self, stream, record):
        previous = stream.history[-1].given if stream.history else None
        slots = frames.slots(self.buffer.frames, previous, record.given, record.timestep)
        record.frame = stream.frames + slots[0]
        stream.frames = record.frame + slots[1]
        stream.history.append(record)
        stream.held.append(record)
        while not self._fits(stream):
            stream.overwrite_oldest()

    def _stored(self, step, timestep):
        if self.plain:
            return step
        option = self.buffer.frames
        if option and option.stacked_input:
            newest = lambda x: frames.split(option, x)[-1].copy()  # noqa: E731
            obs = [
                frames.map_stacked(option, newest, np.copy, x) for x in (step.obs, step.next_obs)
            ]
            step = step.replace(obs=obs[0], next_obs=obs[1])
        return step.replace(
            terminated=np.bool_(step.terminated),
            truncated=np.bool_(step.truncated and not step.terminated),
            first=None if self.config.example.first is None else np.bool_(timestep == 0),
        )

    def extra_slots(self, stream):
        if not stream.held:
            return 0
        used = stream.frames - stream.held[0].frame + 1
        return used - len(stream.held) - bool(self.buffer.frames and self.has_next_obs)

    def _fits(self, stream):
        slots = len(stream.held) + self.extra_slots(stream)
        return len(stream.held) <= self.capacity and (slots <= self.capacity or not stream.held[1:])

    def _cut(self, env, terminated=False):
        stream = self.streams[env]
        if not stream.episode.steps:
            return
        before, last = self.queue and self.queue.anchors(), stream.episode.steps[-1]
        if not self.plain:
            last.data = last.data.replace(**{"terminated" if terminated else "truncated": np.True_})
        self._finish(stream)
        if self.queue:
            self.queue.forget(env, before - self.queue.anchors())

    def _finish(self, stream):
        episode, score = stream.episode, stream.score
        episode.finished = True
        stream.episode = Episode()
        stream.score = Score(
            score.count + 1, score.running_return, score.running_length, episode.steps[0].id
        )
        held = [record for record in episode.steps if record.held]
        for hook in self.buffer.on_episode_end:
            seen = held[-hook.max_length :]
            steps = padded([record.data for record in seen], self.blank, hook.max_length)
            new = hook.fn(steps, np.arange(hook.max_length) < len(seen))
            for t, record in enumerate(seen):
                self._overwrite(record, **row({f: getattr(new, f) for f in _WRITABLE}, t))
        if self.buffer.return_to_go is not None:
            future = 0.0
            for record in reversed(held):
                factor = views.factor(record.data, self.buffer.return_to_go)
                future = record.data.reward + factor * future
                record.return_to_go = np.float32(future)

    def clear(self, keep_stats):
        for stream in self.streams:
            while stream.held:
                stream.drop_oldest()
            if not keep_stats:
                stream.score = Score()
        if not keep_stats:
            self.observations, self.largest_priority = [], 1.0
        if self.queue:
            self.queue.clear()

    def write(self, ids, mask, **fields):
        for i, record in enumerate(self.find(ids)):
            if record and mask[i]:
                self._overwrite(record, **row(fields, i))

    def _overwrite(self, record, **fields):
        if self.plain:
            record.data = overlay(record.data, fields["extras"])
        else:
            new = {name: overlay(getattr(record.data, name), x) for name, x in fields.items()}
            record.data = record.data.replace(**new)

    def _current_priorities(self):
        anchors = views.anchors(self, self.config.declared[0])
        old = self.priorities
        self.priorities = {r: old[r] if r in old else self._initial_priority(r) for r in anchors}
        return self.priorities

    def _initial_priority(self, record):
        fn = self.priority.fn if isinstance(self.priority, Weighted) else self.priority.initial
        if fn is None:
            return self.largest_priority
        row = Rows(record.data, True, record.id, record.timestep, record.return_to_go)
        priority = self._priority_of(float(fn(row)))
        self.largest_priority = max(self.largest_priority, priority)
        return priority

    def _priority_of(self, value):
        """None if the value is ignored."""
        option = self.priority
        if isinstance(option, Weighted):
            self.ignored_priorities += not value >= 0
            return min(max(value, 2**-96), 2**96) if value > 0 else 0.0
        if not math.isfinite(value):
            self.ignored_priorities += 1
            return None
        return min(max((abs(value) + option.eps) ** option.alpha, 2**-96), 2**96)

    def update_priorities(self, ids, values, mask):
        current, new = self._current_priorities(), {}
        for record, value, used in zip(self.find(ids), values.tolist(), mask, strict=True):
            priority = self._priority_of(value) if used else None
            if record in current and priority is not None:
                new[record] = max(priority, new.get(record, 0))
        current.update(new)
        self.largest_priority = max([self.largest_priority, *new.values()])

    def reset_largest_priority(self):
        self.largest_priority = max(self._current_priorities().values(), default=0) or 1.0

    def sampler_of(self, view):
        return self.sampler if views.declaration(self, view) == self.config.declared[0] else None

    def probabilities(self, view, sampler=None):
        """Each anchor's chance of being drawn."""
        sampler, anchors = sampler or self.sampler_of(view), views.anchors(self, view)
        shares = dict.fromkeys(anchors, 1.0)
        if isinstance(sampler, Priority | Weighted):
            shares = self._current_priorities()
        for i, record in enumerate(anchors if isinstance(sampler, Recent) else ()):
            age = sum(later.id.env == record.id.env for later in anchors[i + 1 :])
            shares[record] = (age < (sampler.last or math.inf)) * 2 ** (
                -age / (sampler.half_life or math.inf)
            )
        total = sum(shares.values()) or 1
        return {record: share / total for record, share in shares.items()}

    def weights(self, view, anchors, sampler=None):
        """The importance weights of a batch of anchors, with None for masked rows."""
        chances = self.probabilities(view, sampler)
        beta = getattr(sampler or self.sampler_of(view), "beta", 0)
        weights = np.array([chances[record] ** -beta if record else 0.0 for record in anchors])
        return weights / (weights.max(initial=0) or 1)

    def shift(self, record, offset, clip=True):
        held = [other for other in record.episode.steps if other.held]
        index = min(max(wanted := held.index(record) + offset, 0), len(held) - 1)
        return held[index].id if clip or index == wanted else INVALID

    def obs_stats(self):
        option = self.buffer.normalize

        def mean(blank, *seen):
            known = seen and is_float(blank)
            return np.mean(seen, 0, np.float64) if known else np.zeros(blank.shape)

        def std(blank, *seen):
            if not (seen and is_float(blank)):
                return np.ones(blank.shape)
            spread = np.std(seen, 0, np.float64, ddof=1) if seen[1:] else np.zeros(blank.shape)
            return np.clip(spread, option.min_std, option.max_std)

        stats = [jax.tree.map(f, self.blank.obs, *self.observations) for f in (mean, std)]
        if option.stats:
            given = option.stats[0], jax.tree.map(lambda x: x.clip(option.min_std), option.stats[1])
            stats = [overlay(x, y) for x, y in zip(stats, given, strict=True)]
        for path in option.skip:
            *outer, key = path.split("/")
            for tree, neutral in zip(stats, (np.zeros_like, np.ones_like), strict=True):
                node = functools.reduce(operator.getitem, outer, tree)
                node[key] = jax.tree.map(neutral, node[key])
        for hindsight in filter(
            None, (getattr(v, "hindsight", None) for v in self.config.declared)
        ):
            for tree in stats:
                tree[hindsight.desired] = tree[hindsight.achieved]
        return tuple(stats)


_WRITABLE = ("reward", "action", "extras")
