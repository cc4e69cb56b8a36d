"""Which steps of a model are a view's anchors, and what each may become."""

import functools

import jax
import numpy as np

from jaxreplay import Chunks, Episodes, Sample, Steps, Transition, Transitions, Windows
from jaxreplay.custom import Rows as Nested
from tests.model.frames import join, map_stacked
from tests.model.trees import INVALID, is_float, padded, part_at, stack


def declaration(model, view):
    """The declared view whose sampler `view` has, or `view` itself."""
    if view in model.config.declared:
        return view
    alike = [v for v in model.config.declared if type(v) is type(view)]
    return next((v for v in alike if _spacing(v) == _spacing(view)), view)


def _spacing(view):
    """What decides the anchors among views of one class."""
    if not isinstance(view, Windows):
        return getattr(view, "after", None)
    return view.episodes, view.stride, view.include_last, view.episodes == "pad" or view.length


def factor(step, gamma):
    continuation = 1.0 if step.continuation is None else step.continuation
    return gamma * continuation * (0.0 if step.terminated else 1.0)


def anchors(model, view):
    return [r for r in model.records if _is_drawable(model, r) and _is_anchor(model, view, r)]


def _is_released(model, record):
    waits = model.buffer.return_to_go is not None or model.buffer.on_episode_end
    return record.episode.finished or not waits


def _is_drawable(model, record):
    frames = model.buffer.frames
    if frames and frames.stack and not frames.stacked_input:
        oldest = record.timestep - frames.stack + 1
        if (oldest < 0 and frames.pad is None) or not record.episode.steps[
            max(oldest, 0)
        ].has_frame:
            return False
    return _is_released(model, record)


def _is_usable(model, record):
    return model.has_next_obs or record.data.terminated or len(record.rest) > 1


def _window(model, view, record):
    if view.episodes != "cross":
        return record.rest[: view.length]
    held = model.streams[record.id.env].held
    return [r for r in held[held.index(record) :][: view.length] if _is_released(model, r)]


def _is_anchor(model, view, record):
    if isinstance(view, Steps):
        return True
    if isinstance(view, Chunks):
        return len(record.rest) > view.after
    if isinstance(view, Transitions):
        return _is_usable(model, record)
    if not isinstance(view, Windows):
        return record.timestep == 0 and record.episode.finished
    window = _window(model, view, record)
    if (int(record.id.step) if view.episodes == "cross" else record.timestep) % view.stride:
        return False
    if not view.include_last and record.episode.finished and len(window[-1].rest) == 1:
        return False
    return view.episodes == "pad" or len(window) == view.length


class Rows:
    """Builds the rows of samples from a model as it is now, without probability and weight."""

    def __init__(self, model):
        self.model, self.frames = model, model.buffer.frames
        self.moments = model.buffer.normalize and model.obs_stats()
        self.step = functools.cache(self._step)

    def outcomes(self, view, anchor):
        """Pairs of a chance and a row: all that `view` may make of `anchor`."""
        if isinstance(view, Steps):
            return [(1.0, self.step(anchor)._replace(anchor=anchor.id))]
        if isinstance(view, Transitions):
            hindsight = view.hindsight or declaration(self.model, view).hindsight
            return [
                (chance, self._transition(view, anchor, hindsight, goal))
                for chance, goal in self._goals(hindsight, view.gamma, anchor)
                if chance
            ]
        if isinstance(view, Windows):
            return [(1.0, self._window(view, anchor))]
        if isinstance(view, Chunks):
            data = {path: self._chunk(view, anchor, path, x) for path, x in view.offsets}
            return [(1.0, bare(anchor, data)._replace(anchor=anchor.id))]
        assert isinstance(view, Episodes)
        steps = anchor.episode.steps
        last = max(len(steps) - view.length, 0)
        starts = {
            "first": [0],
            "uniform": range(last + 1),
            "balanced": [min(u, last) for u in range(len(steps) + 1)],
        }[view.start]
        return [(1 / len(starts), self.sequence(view, anchor, steps[s:])) for s in starts]

    def sequence(self, view, anchor, records):
        steps = [self.step(record) for record in records[: view.length]]
        return padded(steps, blank(steps[0]), view.length)._replace(anchor=anchor.id)

    def _chunk(self, view, anchor, path, offsets):
        if not isinstance(offsets, int):
            return stack([self._chunk(view, anchor, path, offset) for offset in offsets])
        real = [r for r in anchor.episode.steps if r.held and _is_drawable(self.model, r)]
        nearest = min(real, key=lambda record: abs(record.timestep - anchor.timestep - offsets))
        step = self.step(nearest)
        step = step._replace(data=part_at(step.data, path))
        if nearest.timestep != anchor.timestep + offsets:
            edge = {"data": step.data, "return_to_go": step.return_to_go}
            step = blank(step)._replace(**edge if view.fill == "edge" else {})
        return Nested(*step[:4], step.return_to_go)

    def _window(self, view, anchor):
        stream = self.model.streams[anchor.id.env].held
        earlier = stream if view.episodes == "cross" else anchor.episode.steps
        earlier = [
            r for r in earlier[: earlier.index(anchor)] if r.held and _is_drawable(self.model, r)
        ]
        earlier = earlier[max(len(earlier) - view.before, 0) :]
        steps = [self.step(record) for record in earlier + _window(self.model, view, anchor)]

        def padding(nearest):
            edge = {"data": nearest.data, "return_to_go": nearest.return_to_go}
            return blank(nearest)._replace(**edge if view.fill == "edge" else {})

        steps = [padding(steps[0])] * (view.before - len(earlier)) + steps
        return padded(steps, padding(steps[-1]), view.before + view.length)._replace(
            anchor=anchor.id
        )

    def _step(self, record):
        data = record.data
        if not self.model.plain:
            obs, next_obs = self._observed(record)
            data = data.replace(obs=self.normalized(obs), next_obs=self.normalized(next_obs))
        return bare(record, data)

    def _observed(self, record, hindsight=None, goal=None):
        """The `obs` and recorded `next_obs` of a step: relabelled and stacked, not normalized."""
        if self.frames and self.frames.stacked_input:
            stacks = record.given.obs, record.given.next_obs
            if goal is None:
                return stacks
            if not self.frames.only or hindsight.desired in self.frames.only:
                goal = join(self.frames, [goal] * self.frames.stack)
            return [{**obs, hindsight.desired: goal} for obs in stacks]
        frames = [r.data.obs for r in record.episode.steps[: record.timestep + 1]]
        frames.append(record.data.next_obs)
        if goal is not None:
            frames = [{**frame, hindsight.desired: goal} for frame in frames]
        if not (self.frames and self.frames.stack):
            return frames[-2:]
        before = frames[0] if self.frames.pad == "repeat" else self.model.blank.obs
        frames = [before] * self.frames.stack + frames

        def stacked(frames):
            last = frames[-self.frames.stack :]
            joined = lambda *xs: np.stack(xs, self.frames.axis)  # noqa: E731
            return map_stacked(self.frames, joined, lambda *xs: xs[-1], *last)

        return stacked(frames[:-1]), None if frames[-1] is None else stacked(frames)

    def normalized(self, obs):
        def frame(x, mean, std):
            return ((x - mean) / std).astype(x.dtype) if is_float(x) else x

        def frames(x, *moments):
            return frame(x, *(join(self.frames, [m] * self.frames.stack) for m in moments))

        if not self.moments or obs is None:
            return obs
        if self.frames and self.frames.stack:
            return map_stacked(self.frames, frames, frame, obs, *self.moments)
        return jax.tree.map(frame, obs, *self.moments)

    def _goals(self, hindsight, gamma, anchor):
        if hindsight is None:
            return [(1.0, None)]
        steps = anchor.rest[: hindsight.horizon]
        if hindsight.strategy == "final":
            steps = steps[-1:]
        if hindsight.strategy == "episode":
            earlier = anchor.episode.steps[: anchor.timestep]
            steps = [record for record in earlier if record.held] + steps
        shares = (gamma if hindsight.strategy == "geometric" else 1.0) ** np.arange(len(steps))
        chances = hindsight.fraction * shares / shares.sum()
        goals = [record.data.next_obs[hindsight.achieved] for record in steps]
        return [(1 - hindsight.fraction, None), *zip(chances, goals, strict=True)]

    def _relabelled(self, record, hindsight, goal):
        step, achieved = record.data, record.data.next_obs[hindsight.achieved]
        more = [step] * hindsight.with_step
        step = step.replace(reward=hindsight.reward_fn(achieved, goal, *more))
        if hindsight.terminated_fn is None:
            return step
        terminated = hindsight.terminated_fn(achieved, goal, *more)
        ends = step.terminated | step.truncated
        return step.replace(terminated=terminated, truncated=ends & ~terminated)

    def _transition(self, view, anchor, hindsight, goal):
        reward, discount, taken = 0.0, 1.0, []
        for record in anchor.rest[: min(max(view.n_step, 1), view.max_n_step or view.n_step)]:
            if not _is_usable(self.model, record):
                break
            step = record.data if goal is None else self._relabelled(record, hindsight, goal)
            reward = reward + discount * (0 if step.reward is None else step.reward)
            discount = discount * factor(step, view.gamma)
            taken.append(record)
            if step.terminated:
                break
        obs = self._observed(anchor, hindsight, goal)[0]
        next_obs = self._observed(taken[-1], hindsight, goal)[1]
        if next_obs is None:
            next_obs = self._observed(taken[-1].rest[:2][-1])[0]
        data = Transition(
            obs=self.normalized(obs),
            action=anchor.data.action,
            reward=None if step.reward is None else np.float32(reward + 0 * discount),
            discount=np.float32(discount),
            next_obs=self.normalized(next_obs),
            terminated=step.terminated,
            truncated=step.truncated,
            steps=np.int32(len(taken)),
            extras=anchor.data.extras,
        )
        return bare(anchor, data)._replace(anchor=anchor.id)


def bare(record, data):
    """The fields that a sample has per step."""
    timestep = np.int32(record.timestep)
    return Sample(data, np.True_, record.id, timestep, None, None, None, record.return_to_go)


def blank(row):
    """Padding in the shape of `row`."""
    row = jax.tree.map(np.zeros_like, row)
    return row._replace(id=INVALID)
