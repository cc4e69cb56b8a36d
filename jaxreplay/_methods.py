"""The methods of every buffer. Each checks its arguments, and has its program run."""

import abc
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import numpy as np
from jax import Array

from jaxreplay import _arguments
from jaxreplay._arrays.random import key_words
from jaxreplay._core import inputs, reading, stats, writing
from jaxreplay._core.program import Program
from jaxreplay._core.reading import Choice
from jaxreplay._core.state import State
from jaxreplay._core.stats import EpisodeStats, Stats
from jaxreplay._options.normalize import Normalize
from jaxreplay._parts import Sampler, View
from jaxreplay._sample import Sample
from jaxreplay._samplers.priority import Priority
from jaxreplay._step import PyTree, StepId
from jaxreplay._store import Layout

if TYPE_CHECKING:
    from jaxreplay._buffer import Buffer

T = TypeVar("T")


class Methods(abc.ABC):
    """A subclass says how a program is run."""

    _local: "Buffer"
    """The buffer of one device."""
    _devices = 1

    @abc.abstractmethod
    def _launch(self, program: Program, state: State, *args: Any, **static: Any) -> Any: ...

    def _run(self, program: Program, state: State, *args: Any, **static: Any) -> Any:
        self._layout(state)
        return self._launch(program, state, *inputs.owned(args), **static)

    @property
    def _envs(self) -> tuple[int, ...]:
        return () if self._local.num_envs is None else (self._local.num_envs * self._devices,)

    def _per_device(self, name: str, size: int) -> int:
        share, rest = divmod(size, self._devices)
        if rest:
            nearest = " or ".join(str(n * self._devices) for n in (share, share + 1) if n)
            devices = f"the {self._devices} devices of the mesh axis"
            raise ValueError(f"{name}={size} does not divide by {devices}. Use {nearest}.")
        return share

    def _layout(self, state: Any) -> Layout:
        """The layout of `state`, if the state belongs to this buffer."""
        if not isinstance(state, State):
            got = f"got {type(state).__name__}. It comes first, and each update returns the next."
            raise TypeError(f"state must come from buffer.init(example), {got}")
        if type(state) not in self._local._served:
            if self._local._layout_for(state.layout.given) != state.layout:
                raise ValueError(
                    "state comes from a Buffer with another capacity, num_envs, view or option. "
                    "Use that buffer, or move the data with jaxreplay.save and jaxreplay.load."
                )
            self._local._served.add(type(state))
        *batch, found, num_envs = state.counters.shape
        if batch or found != state.words * self._devices:
            raise ValueError(
                f"state holds envs of shape {(*batch, num_envs * found // state.words)}, expected "
                f"{(num_envs * self._devices,)}. Call the method under jax.vmap for a batch of "
                "states, and through its ShardedBuffer for a sharded one."
            )
        return state.layout

    def _choose(self, state: State, view: Any, sampler: Any = None, beta: Any = None) -> Choice:
        return self._local._resolve(self._layout(state), view, sampler, beta)

    def _by_anchor(self, user: str, state: State, view: Any) -> Choice:
        """For the methods that name each row by its anchor."""
        choice = self._choose(state, view)
        if choice.view._joins_anchors:
            raise ValueError(
                f"{user} does not serve {choice.view!r}, whose rows join many episodes. Use "
                "sample, or pass view=Steps() or a declared Episodes view."
            )
        return choice

    def _key_and_size(self, key: Any, batch_size: Any) -> tuple[Array, int]:
        """The key's words, and the rows of each device."""
        if isinstance(key, int | np.integer) and not isinstance(batch_size, int | np.integer):
            raise TypeError("key and batch_size are swapped. Give (state, key, batch_size).")
        key, batch_size = key_words(key), _arguments.integer("batch_size", batch_size)
        return key, self._per_device("batch_size", batch_size)

    def _needs(self, user: str, kind: type[T]) -> T:
        for part in self._local._parts.all:
            if isinstance(part, kind):
                return part
        raise ValueError(f"{user} needs Buffer(..., {kind.__name__.lower()}={kind.__name__}()).")

    def add(self, state: State, step: PyTree, mask: Any = None) -> State:
        """Adds one step per env. It writes in place under a `jit` that donates `state`.

        Args:
            state: The state to add to.
            step: Like the example, with leaves `[E, ...]`.
            mask: `[E]`. An env whose entry is false is left exactly as it was.

        Examples:
            >>> buffer = Buffer(8, num_envs=2)
            >>> int(buffer.size(buffer.add(buffer.init(0), [10, 20], mask=[True, False])))
            1
        """
        step, mask = inputs.steps(self._layout(state), "step", step, mask, self._envs)
        return self._run(writing.add, state, step, mask)

    def extend(self, state: State, steps: PyTree, mask: Any = None) -> State:
        """Adds `T` steps per env in bulk, with the same outcome as `T` adds.

        Args:
            state: The state to add to.
            steps: Leaves `[T, E, ...]`, as `scan` returns them. `T` may exceed the capacity.
            mask: `[T, E]`. Steps whose entry is false are skipped.

        Examples:
            >>> buffer = Buffer(3)
            >>> buffer.contents(buffer.extend(buffer.init(0), [0, 1, 2, 3, 4])).data.tolist()
            [2, 3, 4]
        """
        layout = self._layout(state)
        leading = (inputs.length_of(layout, steps), *self._envs)
        steps, mask = inputs.steps(layout, "steps", steps, mask, leading)
        return self._run(writing.extend, state, steps, mask)

    def sample(
        self,
        state: State,
        key: Array,
        batch_size: int,
        *,
        view: View | None = None,
        beta: Any = None,
        sampler: Sampler | None = None,
    ) -> Sample[Any]:
        """Draws `batch_size` independent rows. With no anchor to draw, all are masked.

        Args:
            state: The state to draw from.
            key: A typed or legacy PRNG key.
            batch_size: `B`, a Python int.
            view: A declared view, `Steps()`, or another whose anchors the state can find. A
                `Transitions` with another `n_step` or `gamma` keeps the sampler and hindsight of
                the first declared one.
            beta: Replaces `Priority.beta` for this call. It may be traced.
            sampler: Draws for this call: `Uniform()`, or another that keeps no state.

        Examples:
            >>> buffer = Buffer(8)
            >>> buffer.sample(buffer.add(buffer.init(0), 7), jax.random.key(0), 2).data.tolist()
            [7, 7]
        """
        choice = self._choose(state, view, sampler, beta)
        key, size = self._key_and_size(key, batch_size)
        return self._run(reading.sample, state, key, choice, size=size)

    def take(
        self, state: State, key: Array, batch_size: int, *, beta: Any = None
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
        if not self._local._parts.samplers[0]._defines("take"):
            return state, self.sample(state, key, batch_size, beta=beta)
        choice = self._choose(state, None, None, beta)
        key, size = self._key_and_size(key, batch_size)
        changed, batch = self._run(reading.take, state, key, choice, size=size)
        return state.replace(**changed), batch

    def waiting(self, state: State) -> Array:
        """Returns how many anchors wait in a `Queue`, as `[E]` int32.

        Examples:
            >>> buffer = Buffer(8, num_envs=2, sampler=Queue())
            >>> buffer.waiting(buffer.add(buffer.init(0), [10, 20], mask=[True, False])).tolist()
            [1, 0]
        """
        if not self._local._parts.samplers[0]._defines("take"):
            raise ValueError("waiting needs Buffer(..., sampler=Queue()).")
        return self._run(reading.waiting, state)

    def num_anchors(self, state: State, *, view: View | None = None) -> Array:
        """Returns how many anchors the view has, as an int32 scalar.

        Examples:
            >>> buffer = Buffer(8, view=Windows(3))
            >>> int(buffer.num_anchors(buffer.extend(buffer.init(0), [0, 1, 2, 3, 4])))
            3
        """
        return self._run(reading.num_anchors, state, rule=self._choose(state, view).view.rule())

    def can_sample(self, state: State, *, view: View | None = None) -> Array:
        """Returns whether the view has an anchor, as a boolean scalar.

        Examples:
            >>> bool(Buffer(8).can_sample(Buffer(8).init(0)))
            False
        """
        return self.num_anchors(state, view=view).astype(bool)

    def size(self, state: State) -> Array:
        """Returns the steps held over all envs, as an int32 scalar.

        Examples:
            >>> buffer = Buffer(3)
            >>> int(buffer.size(buffer.extend(buffer.init(0), [0, 1, 2, 3, 4])))
            3
        """
        return self._run(reading.size, state)

    def end_episodes(self, state: State, mask: Any = None, *, terminated: Any = False) -> State:
        """Cuts the open episodes of the envs in the `[E]` mask, by default all.

        Their last steps then read as truncated. Call it after a forced reset or a resume.

        Args:
            state: The state to change.
            mask: `[E]`. Which envs' episodes end.
            terminated: One value, or `[E]`. Where it is true, it is as if the newest step had been
                added terminated, as when the opponent's move ends a game.

        Examples:
            >>> buffer = Buffer(1)
            >>> state = buffer.end_episodes(buffer.add(buffer.init(Step(0)), Step(7)))
            >>> buffer.contents(state).data.truncated.tolist()
            [True]
        """
        mask = inputs.optional_mask(mask, self._envs)
        terminated = inputs.one_or_per_env("terminated", terminated, self._envs)
        return self._run(writing.end_episodes, state, mask, terminated)

    def clear(self, state: State, *, keep_stats: bool = False) -> State:
        """Empties the store, so that old ids are stale. It ends no episode.

        Args:
            state: The state to empty.
            keep_stats: Keeps `episode_stats` and `obs_stats`, which otherwise start again.

        Examples:
            >>> buffer = Buffer(8)
            >>> int(buffer.size(buffer.clear(buffer.add(buffer.init(0), 7))))
            0
        """
        keep_stats = _arguments.boolean("keep_stats", keep_stats)
        return self._run(writing.clear, state, keep_stats=keep_stats)

    def contents(self, state: State, *, fields: Sequence[str] | None = None) -> Sample[Any]:
        """Returns everything held: leaves `[T, E, ...]`, oldest first, masked beyond each size.

        Observations are as stored: not stacked and not normalized. `probability` is each step's
        chance as an anchor of the default view, and `return_to_go` is NaN in open episodes.

        Args:
            state: The state to read.
            fields: Names of `Step` fields, or of a plain item's keys or attributes. Only these
                are read, and the others are `None`.

        Examples:
            >>> buffer = Buffer(3)
            >>> held = buffer.contents(buffer.extend(buffer.init(0), [10, 11]))
            >>> held.data.tolist(), held.mask.tolist()
            ([10, 11, 0], [True, True, False])
        """
        return self._run(reading.contents, state, fields=inputs.fields(self._layout(state), fields))

    def read(
        self, state: State, id: StepId, *, view: View | None = None, key: Array | None = None
    ) -> Sample[Any]:
        """Returns the rows of given anchors. Stale ids, and those that are no anchor, are masked.

        Args:
            state: The state to read.
            id: Ids of any shape, which takes the place of `[B]`.
            view: As for `sample`.
            key: Needed if the view randomizes, as hindsight does.

        Examples:
            >>> buffer = Buffer(2)
            >>> state = buffer.extend(buffer.init(0), [10, 11, 12])
            >>> buffer.read(state, StepId(env=[0, 0], step=[0, 2])).mask.tolist()
            [False, True]
        """
        choice, key = self._by_anchor("read", state, view), None if key is None else key_words(key)
        return self._run(reading.read, state, inputs.ids("id", id), key, choice)

    def epoch(
        self, state: State, key: Array, batch_size: int, *, view: View | None = None
    ) -> StepId:
        """Returns ids `[ceil(slots / B), B]` for `read`: each anchor once, then invalid filler.

        Examples:
            >>> buffer = Buffer(4)
            >>> state = buffer.extend(buffer.init(0), [10, 11, 12])
            >>> batches = buffer.read(state, buffer.epoch(state, jax.random.key(0), 2))
            >>> sorted(batches.data[batches.mask].tolist())
            [10, 11, 12]
        """
        rule = self._by_anchor("epoch", state, view).view.rule()
        key, size = self._key_and_size(key, batch_size)
        return self._run(reading.epoch, state, key, rule=rule, size=size)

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
        id, offset = inputs.with_offsets(id, "offset", offset)
        return self._run(reading.shift, state, id, offset, clip=_arguments.boolean("clip", clip))

    def steps_left(self, state: State, id: StepId) -> Array:
        """Returns how many later steps of each id's episode are held, or -1 if the id is not.

        Examples:
            >>> buffer = Buffer(2)
            >>> state = buffer.extend(buffer.init(0), [10, 11, 12])
            >>> buffer.steps_left(state, StepId(env=[0, 0, 0], step=[0, 1, 2])).tolist()
            [-1, 1, 0]
        """
        return self._run(reading.steps_left, state, inputs.ids("id", id))

    def future(
        self, state: State, key: Array, id: StepId, *, gamma: Any = None, min_offset: Any = 0
    ) -> StepId:
        """Draws for each id a held step of its episode, or an invalid id where there is none.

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
        key, offsets = key_words(key), inputs.with_offsets(id, "min_offset", min_offset)
        if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(min_offset)):
            _arguments.integer("min_offset", np.min(np.asarray(min_offset), initial=0), 0)
        gamma = None if gamma is None else _arguments.traceable_number("gamma", gamma, high=1.0)
        return self._run(reading.future, state, *offsets, key, gamma)

    def write(
        self,
        state: State,
        id: StepId,
        *,
        extras: PyTree = None,
        reward: Any = None,
        action: PyTree = None,
    ) -> State:
        """Overwrites fields of stored steps. Stale ids are ignored; of duplicates the last wins.

        Args:
            state: The state to change.
            id: Ids of any shape, which the leaves of the values have in front.
            extras: All of `extras`, or of a plain item, or a sub-tree of it.
            reward: New rewards. Refused with `return_to_go`.
            action: New actions.

        Examples:
            >>> buffer = Buffer(2)
            >>> state = buffer.extend(buffer.init({"x": 0, "y": 0}), {"x": [1, 2], "y": [3, 4]})
            >>> state = buffer.write(state, StepId(env=[0], step=[1]), extras={"y": [9]})
            >>> buffer.contents(state).data["y"].tolist()
            [3, 9]
        """
        id, given = inputs.ids("id", id), {"extras": extras, "reward": reward, "action": action}
        return self._run(writing.write, state, id, inputs.writes(self._layout(state), id, given))

    def update_priorities(self, state: State, anchor: StepId, values: Any) -> State:
        """Sets the priorities of anchors to `(|values| + eps) ** alpha`.

        Updates that are stale, not finite or not for an anchor are ignored. Of duplicates the
        largest wins.

        Args:
            state: The state to change.
            anchor: `[B]` ids, usually `Sample.anchor`.
            values: `[B]`, usually TD errors.

        Examples:
            >>> buffer = Buffer(2, priority=Priority(alpha=1.0, eps=0.0))
            >>> state = buffer.extend(buffer.init(0), [10, 11])
            >>> state = buffer.update_priorities(state, StepId(env=[0], step=[1]), [-3.0])
            >>> buffer.contents(state).probability.tolist()
            [0.25, 0.75]
        """
        self._needs("update_priorities", Priority)
        anchor = inputs.ids("anchor", anchor)
        values = inputs.priority_values(values, anchor)
        return self._run(writing.update_priorities, state, anchor, values)

    def reset_largest_priority(self, state: State) -> State:
        """Lowers the priority that new anchors get to the largest now held, or to 1 if none is.

        It reads every priority, so call it now and then, as when a target network is updated.

        Examples:
            >>> buffer, first = Buffer(2, priority=Priority(1.0, eps=0.0)), StepId([0], [0])
            >>> state = buffer.update_priorities(buffer.add(buffer.init(0), 10), first, [0.25])
            >>> state = buffer.add(buffer.reset_largest_priority(state), 11)
            >>> buffer.contents(state).probability.tolist()
            [0.5, 0.5]
        """
        self._needs("reset_largest_priority", Priority)
        return self._run(writing.reset_largest_priority, state)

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
        return self._run(reading.obs_stats, state, self._needs("obs_stats", Normalize))

    def normalize_obs(self, state: State, obs: PyTree) -> PyTree:
        """Normalizes `obs`, with any batch axes, as samples are. Use it when the policy acts.

        Examples:
            >>> buffer = Buffer(8, normalize=Normalize())
            >>> state = buffer.extend(buffer.init(Step(0.0)), Step([1.0, 3.0, 5.0]))
            >>> float(buffer.normalize_obs(state, 7.0))
            2.0
        """
        normalize = self._needs("normalize_obs", Normalize)
        return normalize._apply(self.obs_stats(state), state.layout, inputs.owned(obs))

    def stats(self, state: State) -> Stats:
        """Returns a summary in Python values. It reads every reward, and cannot be jitted.

        Examples:
            >>> buffer = Buffer(2)
            >>> buffer.stats(buffer.extend(buffer.init(0), [0, 1, 2, 3, 4])).added
            5
        """
        return stats.summarise(self._run(stats.tally, state), state.nbytes)
