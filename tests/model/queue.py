"""A queue, as lists of the steps that have been anchors."""

import numpy as np

from jaxreplay import Chunks, Transitions, Windows
from tests.model import views


class Line:
    """`groups` are the envs that take turns with each other: all, or those of each device."""

    def __init__(self, model, stride, groups):
        self.model, self.stride, self.view = model, stride, model.config.declared[0]
        size = len(model.streams) // groups
        self.turns = [list(range(start, start + size)) for start in range(0, size * groups, size)]
        self.dropped = 0
        self.clear()

    def clear(self):
        self.seen, self.done = [[] for _ in self.model.streams], set()

    def _due(self, env):
        return [record for record in self.seen[env][:: self.stride] if record not in self.done]

    def anchors(self):
        return set(views.anchors(self.model, self.view))

    def forget(self, env, withdrawn):
        self.seen[env] = [record for record in self.seen[env] if record not in withdrawn]

    def after_write(self, env):
        anchors = [r for r in views.anchors(self.model, self.view) if r.id.env == env]
        self.seen[env] += [record for record in anchors if record not in self.seen[env]]
        lost = set(self._due(env)) - set(anchors)
        self.done |= lost
        self.dropped += len(lost)

    def _is_complete(self, record):
        view = self.view
        if record.episode.finished:
            return True
        if isinstance(view, Transitions):
            needed = (view.max_n_step or view.n_step) + (not self.model.has_next_obs)
            return not view.hindsight and len(record.rest) >= needed
        if isinstance(view, Chunks):
            return len(record.rest) > max(np.max(offsets) for _, offsets in view.offsets)
        padded = isinstance(view, Windows) and view.episodes == "pad"
        return not padded or len(record.rest) >= view.length

    def waiting(self, env):
        return [record for record in self._due(env) if self._is_complete(record)]

    def take(self, size):
        """The anchor that each row takes, or None."""
        return [self._next(envs) for envs in self.turns for _ in range(size // len(self.turns))]

    def _next(self, envs):
        for i, env in enumerate(envs):
            for record in self.waiting(env):
                envs[:] = envs[i + 1 :] + envs[: i + 1]
                self.done.add(record)
                return record
        return None
