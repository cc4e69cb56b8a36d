"""The methods of every buffer. Each validates its arguments, then runs a jitted op."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxreplay import _arguments
from jaxreplay._arrays.random import key_words
from jaxreplay._executor import Executor
from jaxreplay._ops import inputs, read, stats, write
from jaxreplay._ops.op import Op
from jaxreplay._ops.sampling import consumes
from jaxreplay._ops.stats import EpisodeStats, Stats
from jaxreplay._options.normalize import normalized
from jaxreplay._sample import Sample
from jaxreplay._spec import SHUFFLED
from jaxreplay._state import State
from jaxreplay._step import PyTree, StepId
from jaxreplay._views.tape import Tape
from jaxreplay.custom import MassSampler, Sampler, View


def executor_of(buffer: Any) -> Executor:
    if not isinstance(buffer, Methods):
        raise TypeError(f"buffer must be a Buffer or a ShardedBuffer, got {type(buffer).__name__}.")
    return buffer._executor  # noqa: SLF001


class Methods:
    _executor: Executor

    def _run(self, op: Op, state: State, *args: Any, **static: Any) -> Any:
        return self._executor.run(op, state, *args, **static)

    def _run_batch(
        self, op: Op, state: State, key: Any, batch_size: Any, *args: Any, **static: Any
    ) -> Any:
        if isinstance(key, int | np.integer) and not isinstance(batch_size, int | np.integer):
            raise TypeError("key and batch_size are swapped. Give (state, key, batch_size).")
        key = key_words(key)
        batch_size = _arguments.integer("batch_size", batch_size, int(op is read.epoch))
        size = self._executor.per_device("batch_size", batch_size)
        self._executor.check_batch(op, state, key, *args, size=size, **static)
        return self._run(op, state, key, *args, size=size, **static)

    def _choose_by_anchor(self, method: str, state: State, view: Any, fields: Any) -> read.Choice:
        choice = self._executor.choose(state, view, fields=fields)
        if isinstance(choice.view, Tape):
            raise ValueError(
                f"{method} does not serve {choice.view!r}, whose rows join many episodes. Use "
                "sample, or pass view=Steps() or a declared Episodes view."
            )
        return choice

    def _require_order(self, state: State) -> None:
        if self._executor.layout_of(state).given.is_shuffled:
            raise ValueError(SHUFFLED)

    def _require_masses(self, method: str) -> None:
        if not isinstance(self._executor.spec.parts.samplers[-1], MassSampler):
            raise ValueError(f"{method} needs Buffer(..., sampler=Priority()), or Weighted(fn).")

    def _require_normalize(self, method: str) -> None:
        if not self._executor.spec.normalize:
            raise ValueError(f"{method} needs Buffer(..., normalize=Normalize()).")

    def add(self, state: State, step: PyTree, mask: Any = None) -> State:
        """Adds one step per env. It writes in place under a `jit` that donates `state`.

        Args:
            state: The state to add to.
            step: Like the example, with leaves `[E, ...]`.
            mask: `[E]`, or one value for all. An env where it is false stays exactly as it was.

        Examples:
            >>> buffer = Buffer(8, num_envs=2)
            >>> int(buffer.size(buffer.add(buffer.init(0), [10, 20], mask=[True, False])))
            1
        """
        step, mask = inputs.steps(
            self._executor.layout_of(state), "step", step, mask, self._executor.env_shape
        )
        return self._run(write.add, state, step, mask)

    def extend(self, state: State, steps: PyTree, mask: Any = None) -> State:
        """Adds `T` steps per env in bulk, with the same outcome as `T` adds.

        Args:
            state: The state to add to.
            steps: Leaves `[T, E, ...]`, as `scan` returns them. `T` may exceed the capacity.
            mask: `[T, E]`, or one value for all. Steps whose entry is false are skipped.

        Examples:
            >>> buffer = Buffer(3)
            >>> buffer.contents(buffer.extend(buffer.init(0), [0, 1, 2, 3, 4])).data.tolist()
            [2, 3, 4]
        """
        layout = self._executor.layout_of(state)
        leading = (inputs.length_of(layout, steps), *self._executor.env_shape)
        steps, mask = inputs.steps(layout, "steps", steps, mask, leading)
        return self._run(write.extend, state, steps, mask)

    def sample(
        self,
        state: State,
        key: Array,
        batch_size: int,
        *,
        view: View | None = None,
        beta: Any = None,
        sampler: Sampler | None = None,
        fields: Sequence[str] | None = None,
    ) -> Sample[Any]:
        """Draws `batch_size` rows. With no anchor to draw, all are masked.

        Args:
            state: The state to draw from.
            key: A typed or legacy PRNG key.
            batch_size: `B`, a Python int.
            view: A declared view, `Steps()`, or another whose anchors the state can find. One
                with the class and the anchors of the default view keeps its sampler. A
                `Transitions` with no `hindsight` has that of the first declared one.
            beta: Replaces `Priority.beta` for this call. It may be traced.
            sampler: Draws for this call: `Uniform()`, or another that keeps no state.
            fields: Fields of the view's `data`, or paths such as `"obs/state"`. The other leaves
                are `None`, and are read only if one of these needs them.

        Examples:
            >>> buffer = Buffer(8)
            >>> buffer.sample(buffer.add(buffer.init(0), 7), jax.random.key(0), 2).data.tolist()
            [7, 7]
        """
        choice = self._executor.choose(state, view, sampler, beta=beta, fields=fields)
        return self._run_batch(read.sample, state, key, batch_size, choice)

    def take(
        self,
        state: State,
        key: Array,
        batch_size: int,
        *,
        beta: Any = None,
        fields: Sequence[str] | None = None,
    ) -> tuple[State, Sample[Any]]:
        """Like `sample`, but its first rows use up the anchors that wait in a `Queue`.

        Each env gives its oldest first, and envs take turns. Those rows have a `probability` and
        `weight` of 1. The others are drawn by the queue's `then`, or masked if it has none.

        Examples:
            >>> buffer = Buffer(8, num_envs=2, sampler=Queue())
            >>> state = buffer.extend(buffer.init(0), [[10, 20], [11, 21]])
            >>> state, batch = buffer.take(state, jax.random.key(0), 3)
            >>> batch.data.tolist()
            [10, 20, 11]
        """
        if not consumes(self._executor.spec.sampler) or (
            type(batch_size) is int and not batch_size
        ):
            return state, self.sample(state, key, batch_size, beta=beta, fields=fields)
        choice = self._executor.choose(state, None, beta=beta, fields=fields)
        changed, batch = self._run_batch(read.take, state, key, batch_size, choice)
        return state.replace(**changed), batch

    def waiting(self, state: State) -> Array:
        """Returns how many anchors wait in a `Queue`, as `[E]` int32.

        Examples:
            >>> buffer = Buffer(8, num_envs=2, sampler=Queue())
            >>> buffer.waiting(buffer.add(buffer.init(0), [10, 20], mask=[True, False])).tolist()
            [1, 0]
        """
        if not consumes(self._executor.spec.sampler):
            raise ValueError("waiting needs Buffer(..., sampler=Queue()).")
        return self._run(read.waiting, state)

    def num_anchors(self, state: State, *, view: View | None = None) -> Array:
        """Returns how many anchors the view has, as an int32 scalar.

        Examples:
            >>> buffer = Buffer(8, view=Windows(3))
            >>> int(buffer.num_anchors(buffer.extend(buffer.init(0), [0, 1, 2, 3, 4])))
            3
        """
        return self._run(
            read.num_anchors, state, rule=self._executor.choose(state, view).view.rule()
        )

    def can_sample(
        self, state: State, *, view: View | None = None, sampler: Sampler | None = None
    ) -> Array:
        """Returns whether `sample` has an anchor to draw, as a boolean scalar.

        That is when the sampler's total mass is above 0, on any device.

        Examples:
            >>> bool(Buffer(8).can_sample(Buffer(8).init(0)))
            False
        """
        return self._run(read.can_sample, state, self._executor.choose(state, view, sampler))

    def size(self, state: State) -> Array:
        """Returns the steps stored over all envs, as an int32 scalar.

        Examples:
            >>> buffer = Buffer(3)
            >>> int(buffer.size(buffer.extend(buffer.init(0), [0, 1, 2, 3, 4])))
            3
        """
        return self._run(read.size, state)

    def end_episodes(self, state: State, mask: Any = None, *, terminated: Any = False) -> State:
        """Ends the open episodes of the envs in the `[E]` mask, by default all.

        Their last steps then read as truncated. Call it after a forced reset or a resume.

        Args:
            state: The state to change.
            mask: `[E]`, or one value for all. Which envs' episodes end.
            terminated: One value, or `[E]`. Where it is true, it is as if the newest step had been
                added terminated, as when the opponent's move ends a game.

        Examples:
            >>> buffer = Buffer(1)
            >>> state = buffer.end_episodes(buffer.add(buffer.init(Step(0)), Step(7)))
            >>> buffer.contents(state).data.truncated.tolist()
            [True]
        """
        mask = inputs.optional_mask(mask, self._executor.env_shape)
        terminated = inputs.one_or_each("terminated", terminated, self._executor.env_shape)
        return self._run(write.end_episodes, state, mask, terminated)

    def clear(self, state: State, *, keep_stats: bool = False) -> State:
        """Empties the store, so that old ids are stale. It ends no episode.

        Args:
            state: The state to empty.
            keep_stats: Keeps `episode_stats`, `obs_stats` and the priority that new anchors get,
                which otherwise start again.

        Examples:
            >>> buffer = Buffer(8)
            >>> int(buffer.size(buffer.clear(buffer.add(buffer.init(0), 7))))
            0
        """
        keep_stats = _arguments.boolean("keep_stats", keep_stats)
        return self._run(write.clear, state, keep_stats=keep_stats)

    def trim(
        self, state: State, *, last: Any = None, by: str | None = None, at_least: Any = None
    ) -> State:
        """Evicts each env's oldest steps. Give `last`, or `by` and `at_least`; both may be traced.

        It ends no episode, and the steps that are kept keep their stacks of frames. Anchors that
        wait in a `Queue` count as dropped. The work grows with what is evicted.

        Args:
            state: The state to trim.
            last: One int or `[E]`. Keeps at most this many steps of each env.
            by: The path of a scalar leaf, like `"extras/version"`.
            at_least: One number or `[E]`. Evicts from the oldest step up to the first whose leaf is
                not below it. Later steps stay, whatever their leaf.

        Examples:
            >>> buffer = Buffer(8)
            >>> state = buffer.extend(buffer.init({"version": 0}), {"version": [1, 1, 2, 3]})
            >>> int(buffer.size(buffer.trim(state, last=3)))
            3
            >>> int(buffer.size(buffer.trim(state, by="version", at_least=2)))
            2
        """
        layout = self._executor.layout_of(state)
        envs = self._executor.env_shape
        if (by is None) != (at_least is None) or (by is None) == (last is None):
            raise TypeError('trim needs either last=n, or both by="path" and at_least=value.')
        if by is None:
            return self._run(write.trim, state, inputs.steps_to_keep(last, envs))
        field, leaf = inputs.scalar_leaf(layout, by)
        at_least = inputs.number_per_env("at_least", at_least, envs, "biuf")
        return self._run(write.trim_by, state, at_least, field=field, leaf=leaf)

    def contents(self, state: State, *, fields: Sequence[str] | None = None) -> Sample[Any]:
        """Returns everything stored: leaves `[T, E, ...]`, oldest first, masked beyond each size.

        Observations are as stored: not stacked and not normalized. `probability` is each step's
        chance as an anchor of the default view, and `return_to_go` is NaN in open episodes.

        Args:
            state: The state to read.
            fields: Fields of a `Step` or of a plain item, or paths such as `"obs/state"`. Only
                these are read, and the other leaves are `None`.

        Examples:
            >>> buffer = Buffer(3)
            >>> stored = buffer.contents(buffer.extend(buffer.init(0), [10, 11]))
            >>> stored.data.tolist(), stored.mask.tolist()
            ([10, 11, 0], [True, True, False])
        """
        return self._run(read.contents, state, fields=inputs.fields(fields))

    def read(
        self,
        state: State,
        id: StepId,
        *,
        view: View | None = None,
        key: Array | None = None,
        fields: Sequence[str] | None = None,
    ) -> Sample[Any]:
        """Returns the rows of given anchors. Ids that are stale or not anchors are masked.

        Args:
            state: The state to read.
            id: Ids of any shape, which takes the place of `[B]`.
            view: As for `sample`.
            key: Needed if the view randomizes, as hindsight does.
            fields: As for `sample`.

        Examples:
            >>> buffer = Buffer(2)
            >>> state = buffer.extend(buffer.init(0), [10, 11, 12])
            >>> buffer.read(state, StepId(env=[0, 0], step=[0, 2])).mask.tolist()
            [False, True]
        """
        choice = self._choose_by_anchor("read", state, view, fields)
        key = None if key is None else key_words(key)
        return self._run(read.read, state, inputs.ids("id", id), key, choice)

    def epoch(
        self,
        state: State,
        key: Array,
        batch_size: int,
        *,
        view: View | None = None,
        fields: Sequence[str] | None = None,
    ) -> StepId:
        """Returns ids `[ceil(slots / B), B]` for `read`: each anchor once, then invalid filler.

        It reads no step. `fields` is only validated, so that it takes the same arguments as `read`.

        Examples:
            >>> buffer = Buffer(4)
            >>> state = buffer.extend(buffer.init(0), [10, 11, 12])
            >>> batches = buffer.read(state, buffer.epoch(state, jax.random.key(0), 2))
            >>> sorted(batches.data[batches.mask].tolist())
            [10, 11, 12]
        """
        choice = self._choose_by_anchor("epoch", state, view, fields)
        if fields is not None:
            check = functools.partial(self._executor.run, read.sample, size=0)
            jax.eval_shape(check, state, np.zeros(2, np.uint32), choice)
        rule = choice.view.rule()
        return self._run_batch(read.epoch, state, key, batch_size, rule=rule)

    def shift(self, state: State, id: StepId, offset: Any, *, clip: bool = True) -> StepId:
        """Moves ids by `offset` steps, stopping at the first and last stored step of the episode.

        `offset` broadcasts against `id`. Stale ids come back invalid, and without `clip` so do
        those that would leave the stored steps of their episode.

        Examples:
            >>> buffer = Buffer(8)
            >>> state = buffer.extend(buffer.init(0), [10, 11, 12])
            >>> buffer.shift(state, StepId(env=[0, 0], step=[0, 2]), 1).step.tolist()
            [1, 2]
        """
        self._require_order(state)
        id, offset = inputs.with_offsets(id, "offset", offset)
        return self._run(read.shift, state, id, offset, clip=_arguments.boolean("clip", clip))

    def steps_left(self, state: State, id: StepId) -> Array:
        """Returns how many later steps of each id's episode are stored, or -1 if the id is not.

        Examples:
            >>> buffer = Buffer(2)
            >>> state = buffer.extend(buffer.init(0), [10, 11, 12])
            >>> buffer.steps_left(state, StepId(env=[0, 0, 0], step=[0, 1, 2])).tolist()
            [-1, 1, 0]
        """
        return self._run(read.steps_left, state, inputs.ids("id", id))

    def future(
        self, state: State, key: Array, id: StepId, *, gamma: Any = None, min_offset: Any = 0
    ) -> StepId:
        """Draws for each id a stored step of its episode, or an invalid id where there is none.

        The result need not be an anchor: read it with `view=Steps()`.

        Args:
            state: The state to draw from.
            key: A typed or legacy PRNG key.
            id: Ids of any shape, which the result has too.
            gamma: Draws in proportion to `gamma ** offset`; by default uniformly. It may be traced.
            min_offset: The step is at least this much later, from 0. It broadcasts against `id`.

        Examples:
            >>> buffer = Buffer(8)
            >>> state = buffer.extend(buffer.init(0), [10, 11, 12])
            >>> id = StepId(env=[0, 0], step=[1, 2])
            >>> goal = buffer.read(state, buffer.future(state, jax.random.key(0), id, min_offset=1))
            >>> goal.data.tolist(), goal.mask.tolist()
            ([12, 0], [True, False])
        """
        self._require_order(state)
        key = key_words(key)
        offsets = inputs.with_offsets(id, "min_offset", min_offset)
        if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(min_offset)):
            _arguments.integer("min_offset", np.min(np.asarray(min_offset), initial=0), 0)
        gamma = None if gamma is None else _arguments.traceable_number("gamma", gamma, high=1.0)
        return self._run(read.future, state, *offsets, key, gamma)

    def write(
        self,
        state: State,
        id: StepId,
        *,
        extras: PyTree = None,
        reward: Any = None,
        action: PyTree = None,
        mask: Any = None,
    ) -> State:
        """Overwrites fields of stored steps. Stale ids are ignored; of duplicates the last wins.

        Args:
            state: The state to change.
            id: Ids of any shape, which the leaves of the values have in front.
            extras: All of `extras`, or of a plain item, or a sub-tree of it.
            reward: New rewards. Refused with `return_to_go`.
            action: New actions.
            mask: Like `id`, or one value for all. Rows where it is false are ignored.

        Examples:
            >>> buffer = Buffer(2)
            >>> state = buffer.extend(buffer.init({"x": 0, "y": 0}), {"x": [1, 2], "y": [3, 4]})
            >>> state = buffer.write(state, StepId(env=[0], step=[1]), extras={"y": [9]})
            >>> buffer.contents(state).data["y"].tolist()
            [3, 9]
        """
        id = inputs.ids("id", id)
        given = {"extras": extras, "reward": reward, "action": action}
        values = inputs.writes(self._executor.layout_of(state), id, given)
        return self._run(write.write, state, id, inputs.row_mask(mask, id), values)

    def update_priorities(
        self, state: State, anchor: StepId, values: Any, *, mask: Any = None
    ) -> State:
        """Sets anchors' priorities to `(|values| + eps) ** alpha`, or with `Weighted` to `values`.

        Updates that are stale or not for an anchor are ignored, and with `Priority` so are those
        that are not finite. Of duplicates the largest wins.

        Args:
            state: The state to change.
            anchor: `[B]` ids, usually `Sample.anchor`.
            values: `[B]`, usually TD errors.
            mask: `[B]`, or one value for all. Rows where it is false are ignored entirely.

        Examples:
            >>> buffer = Buffer(2, sampler=Priority(alpha=1.0, eps=0.0))
            >>> state = buffer.extend(buffer.init(0), [10, 11])
            >>> state = buffer.update_priorities(state, StepId(env=[0], step=[1]), [-3.0])
            >>> buffer.contents(state).probability.tolist()
            [0.25, 0.75]
        """
        self._require_masses("update_priorities")
        anchor = inputs.ids("anchor", anchor)
        values = inputs.priority_values(values, anchor)
        return self._run(
            write.update_priorities, state, anchor, inputs.row_mask(mask, anchor), values
        )

    def reset_largest_priority(self, state: State) -> State:
        """Lowers the priority that new anchors get to the largest now stored, or to 1 if none is.

        It reads every priority, so call it now and then, as when a target network is updated.

        Examples:
            >>> buffer, first = Buffer(2, sampler=Priority(1.0, eps=0.0)), StepId([0], [0])
            >>> state = buffer.update_priorities(buffer.add(buffer.init(0), 10), first, [0.25])
            >>> state = buffer.add(buffer.reset_largest_priority(state), 11)
            >>> buffer.contents(state).probability.tolist()
            [0.5, 0.5]
        """
        self._require_masses("reset_largest_priority")
        return self._run(write.reset_largest_priority, state)

    def episode_stats(self, state: State) -> EpisodeStats:
        """Returns the `[E]` returns and lengths of each env's open and last finished episode.

        Examples:
            >>> buffer = Buffer(2)
            >>> state = buffer.extend(buffer.init(0), [0, 1, 2, 3, 4])
            >>> int(buffer.episode_stats(state).running_length)
            5
        """
        return self._run(stats.episode_stats, state)

    def obs_stats(self, state: State) -> tuple[PyTree, PyTree]:
        """Returns the mean and clipped standard deviation, each like one stored `obs`.

        They are 0 and 1 before any data, and for leaves that are not floats.

        Examples:
            >>> buffer = Buffer(8, normalize=Normalize())
            >>> state = buffer.extend(buffer.init(Step(0.0)), Step([1.0, 3.0, 5.0]))
            >>> [float(x) for x in buffer.obs_stats(state)]
            [3.0, 2.0]
        """
        self._require_normalize("obs_stats")
        return self._run(read.obs_stats, state)

    def normalize_obs(self, state: State, obs: PyTree) -> PyTree:
        """Normalizes `obs`, with any batch axes, as samples are. Use it when the policy acts.

        Examples:
            >>> buffer = Buffer(8, normalize=Normalize())
            >>> state = buffer.extend(buffer.init(Step(0.0)), Step([1.0, 3.0, 5.0]))
            >>> float(buffer.normalize_obs(state, 7.0))
            2.0
        """
        self._require_normalize("normalize_obs")
        mean_and_std = self.obs_stats(state)
        return normalized(state.layout, mean_and_std, inputs.owned(obs))

    def stats(self, state: State) -> Stats:
        """Returns a summary in Python values. It reads every reward, and cannot be jitted.

        Examples:
            >>> buffer = Buffer(2)
            >>> buffer.stats(buffer.extend(buffer.init(0), [0, 1, 2, 3, 4])).added
            5
        """
        self._executor.layout_of(state, on_host=True)
        return stats.summarize(self._run(stats.tally, state), state.nbytes)


# Python's errors, as for a wrong keyword, then name the class that users know.
for _name, _method in vars(Methods).items():
    if not _name.startswith("_"):
        _method.__qualname__ = f"Buffer.{_name}"
