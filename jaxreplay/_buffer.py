"""`Buffer`: checks each call and hands it to its compiled program."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from jaxreplay import _arguments
from jaxreplay._config import Config
from jaxreplay._core import inputs, reading, stats, writing
from jaxreplay._core.plan import Plan
from jaxreplay._core.state import Layout, State, empty, require_room
from jaxreplay._core.stats import EpisodeStats, Stats
from jaxreplay._drawing.prioritised import Priority
from jaxreplay._options.frames import Frames
from jaxreplay._options.hooks import EpisodeHook
from jaxreplay._options.normalize import Normalize
from jaxreplay._sample import Sample
from jaxreplay._step import PyTree, StepId
from jaxreplay._store.ring import Ring
from jaxreplay._store.schema import Schema
from jaxreplay._views.steps import Steps
from jaxreplay._views.view import View
from jaxreplay._xla import vary_like


@dataclasses.dataclass(frozen=True, repr=False)
class Buffer(Config):
    """A replay buffer. It holds only configuration; the data lives in a `State`.

    Every method but `stats` is pure, and works eagerly and under `jit`, `vmap`, `scan`, `cond`
    and `shard_map`. Below, `E` is `num_envs`, an axis that is left out when that is `None`.

    Attributes:
        capacity: Steps to hold. Each env keeps its newest `ceil(capacity / num_envs)`.
        num_envs: How many envs add side by side; `None` for one stream and no env axis.
        view: What is drawn: a view, or a tuple of them whose first is the default.
        priority: Draws the default view by priority.
        frames: Stores each observation once, and stacks them.
        normalize: Normalises sampled observations.
        return_to_go: A gamma, with which samples carry the discounted reward up to their
            episode's end. Views then draw from finished episodes only.
        on_episode_end: Hooks that run in order when an episode finishes, before `return_to_go`.
            Views then draw from finished episodes only.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jaxreplay import Step, Transitions
        >>> buffer = Buffer(1000, num_envs=2, view=Transitions(n_step=3))
        >>> state = buffer.init(Step(obs=jnp.zeros(4), reward=0.0, next_obs=jnp.zeros(4)))
        >>> obs = jnp.ones((2, 4))
        >>> state = buffer.add(state, Step(obs=obs, reward=jnp.ones(2), next_obs=obs))
        >>> buffer.sample(state, jax.random.key(0), 32).data.next_obs.shape
        (32, 4)
    """

    capacity: int
    num_envs: int | None = None
    _: dataclasses.KW_ONLY
    view: View | tuple[View, ...] = Steps()  # noqa: RUF009 (it is frozen)
    priority: Priority | None = None
    frames: Frames | None = None
    normalize: Normalize | None = None
    return_to_go: float | None = None
    on_episode_end: tuple[EpisodeHook, ...] = ()

    def __post_init__(self) -> None:
        self._set(capacity=_arguments.integer("capacity", self.capacity))
        if self.num_envs is not None:
            self._set(num_envs=_arguments.integer("num_envs", self.num_envs))
        if self.return_to_go is not None:
            gamma = _arguments.traceable_number("return_to_go", self.return_to_go, high=1.0)
            self._set(return_to_go=gamma)
        _arguments.instance("priority", self.priority, Priority)
        _arguments.instance("frames", self.frames, Frames)
        _arguments.instance("normalize", self.normalize, Normalize)
        views = _arguments.several("view", self.view, View, "Transitions()")
        if not views:
            raise ValueError("view is empty. Give at least one, such as Steps().")
        hooks = _arguments.several(
            "on_episode_end", self.on_episode_end, EpisodeHook, "EpisodeHook(fn, max_length)"
        )
        self._set(view=views if len(views) > 1 else views[0], on_episode_end=hooks)
        self._plan.check()
        if doubt := self._plan.doubt():
            warnings.warn(doubt, stacklevel=3)

    @functools.cached_property
    def _plan(self) -> Plan:
        num_envs = self.num_envs or 1
        return Plan(
            ring=Ring(-(-self.capacity // num_envs), num_envs),
            env_axis=self.num_envs is not None,
            views=self.view if isinstance(self.view, tuple) else (self.view,),
            prioritised=self.priority is not None,
            frames=self.frames,
            normalize=self.normalize,
            has_returns=self.return_to_go is not None,
            has_hooks=bool(self.on_episode_end),
        )

    @property
    def _envs(self) -> tuple[int, ...]:
        return () if self.num_envs is None else (self.num_envs,)

    @property
    def _decay(self) -> Any:
        return None if self.return_to_go is None else 1 - self.return_to_go

    def _update(
        self, program: Callable[..., State], state: State, *args: Any, **static: Any
    ) -> State:
        """Every change passes here, where `StatefulBuffer` takes the call over."""
        return program(state, *inputs.owned(args), **static)

    def _layout_for(self, example: PyTree) -> Layout:
        if isinstance(example, State):
            raise TypeError("example is a State. Pass state.example for an empty one like it.")
        layout = self._plan.layout(Schema.of(example))
        for hook in self.on_episode_end:
            hook._check(layout.store.schema)
        return layout

    def _layout(self, state: State) -> Layout:
        return inputs.layout_of(self._plan, state)

    def _resolve(self, state: State, view: View | None) -> tuple[View, reading.Source]:
        return self._plan.resolve(self._layout(state), view)

    def _option(self, name: str, user: str) -> Any:
        if getattr(self, name) is None:
            raise ValueError(f"{user} needs Buffer(..., {name}={name.capitalize()}()).")
        return getattr(self, name)

    def _beta(self, beta: Any) -> Any:
        if beta is None:
            return self.priority and self.priority.beta
        self._option("priority", "beta")
        return _arguments.traceable_number("beta", beta)

    def init(self, example: PyTree) -> State:
        """Returns an empty state.

        Args:
            example: One step of one env: a `Step`, or any other pytree as a plain item. Its
                arrays, Python scalars or `ShapeDtypeStruct`s fix structure, shapes and dtypes.

        Examples:
            >>> buffer = Buffer(8)
            >>> int(buffer.size(buffer.init({"x": 0.0})))
            0
        """
        layout = self._layout_for(example)
        require_room(layout)
        return vary_like(empty(layout), example)

    def add(self, state: State, step: PyTree, mask: Any = None) -> State:
        """Adds one step for each env. It writes in place under a `jit` that donates `state`.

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
        return self._update(writing.add, state, step, mask, self._decay, hooks=self.on_episode_end)

    def extend(self, state: State, steps: PyTree, mask: Any = None) -> State:
        """Adds `T` steps for each env in bulk, with the same outcome as `T` adds.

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
        return self._update(
            writing.extend, state, steps, mask, self._decay, hooks=self.on_episode_end
        )

    def sample(
        self,
        state: State,
        key: Array,
        batch_size: int,
        *,
        view: View | None = None,
        beta: Any = None,
    ) -> Sample:
        """Draws `batch_size` independent rows. With no anchor to draw, all are masked.

        Args:
            state: The state to draw from.
            key: A typed or legacy PRNG key.
            batch_size: `B`, a Python int.
            view: A declared view, `Steps()`, or a `Transitions` with another `n_step` or `gamma`,
                which keeps the priorities and hindsight of the first declared one.
            beta: Replaces `Priority.beta` for this call. It may be traced.

        Examples:
            >>> import jax
            >>> buffer = Buffer(8)
            >>> buffer.sample(buffer.add(buffer.init(0), 7), jax.random.key(0), 2).data.tolist()
            [7, 7]
        """
        view, source = self._resolve(state, view)
        return reading.sample(
            state, *inputs.key_and_size(key, batch_size), view, source, self._beta(beta)
        )

    def num_anchors(self, state: State, *, view: View | None = None) -> Array:
        """Returns how many anchors the view has, as an int32 scalar.

        Examples:
            >>> from jaxreplay import Windows
            >>> buffer = Buffer(8, view=Windows(3))
            >>> int(buffer.num_anchors(buffer.extend(buffer.init(0), [0, 1, 2, 3, 4])))
            3
        """
        return reading.num_anchors(state, self._resolve(state, view)[1].rule)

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
        self._layout(state)
        return reading.size(state)

    def end_episodes(self, state: State, mask: Any = None) -> State:
        """Cuts the open episodes of the envs in the `[E]` mask, by default all.

        Their last steps then read as truncated. Call it after a forced reset or a resume.

        Examples:
            >>> from jaxreplay import Step
            >>> buffer = Buffer(1)
            >>> state = buffer.end_episodes(buffer.add(buffer.init(Step(0)), Step(7)))
            >>> buffer.contents(state).data.truncated.tolist()
            [True]
        """
        self._layout(state)
        mask = inputs.optional_mask(mask, self._envs)
        return self._update(
            writing.end_episodes, state, mask, self._decay, hooks=self.on_episode_end
        )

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
        self._layout(state)
        return self._update(
            writing.clear, state, keep_stats=_arguments.boolean("keep_stats", keep_stats)
        )

    def contents(self, state: State, *, fields: Sequence[str] | None = None) -> Sample:
        """Returns everything held: leaves `[T, E, ...]`, oldest first, masked beyond each size.

        Observations are as stored: not stacked and not normalised. `probability` is each step's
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
        source = self._resolve(state, None)[1]
        return reading.contents(state, source, inputs.fields(state.layout, fields))

    def read(
        self, state: State, id: StepId, *, view: View | None = None, key: Array | None = None
    ) -> Sample:
        """Returns the rows of given anchors. Stale ids, and those that are no anchor, are masked.

        Args:
            state: The state to read.
            id: Ids of any shape, which takes the place of `[B]`.
            view: As for `sample`.
            key: Needed if the view randomises, as hindsight does.

        Examples:
            >>> buffer = Buffer(2)
            >>> state = buffer.extend(buffer.init(0), [10, 11, 12])
            >>> buffer.read(state, StepId(env=[0, 0], step=[0, 2])).mask.tolist()
            [False, True]
        """
        view, source = self._resolve(state, view)
        words = inputs.read_key(view, key)
        return reading.read(state, inputs.ids("id", id), words, view, source, self._beta(None))

    def epoch(
        self, state: State, key: Array, batch_size: int, *, view: View | None = None
    ) -> StepId:
        """Returns ids `[ceil(slots / B), B]` for `read`: each anchor once, then invalid filler.

        Examples:
            >>> import jax
            >>> buffer = Buffer(4)
            >>> state = buffer.extend(buffer.init(0), [10, 11, 12])
            >>> batches = buffer.read(state, buffer.epoch(state, jax.random.key(0), 2))
            >>> sorted(batches.data[batches.mask].tolist())
            [10, 11, 12]
        """
        view, source = self._resolve(state, view)
        view._check_readable("epoch")
        return reading.epoch(state, *inputs.key_and_size(key, batch_size), source.rule)

    def shift(self, state: State, id: StepId, offset: Any) -> StepId:
        """Moves ids by `offset` steps, stopping at the first and last stored step of the episode.

        `offset` broadcasts against `id`. Stale ids come back invalid.

        Examples:
            >>> buffer = Buffer(8)
            >>> state = buffer.extend(buffer.init(0), [10, 11, 12])
            >>> buffer.shift(state, StepId(env=[0, 0], step=[0, 2]), 1).step.tolist()
            [1, 2]
        """
        self._layout(state)
        return reading.shift(state, *inputs.shifts(id, offset))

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
        return self._update(writing.write, state, id, inputs.writes(self._layout(state), id, given))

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
        self._layout(state)
        priority, anchor = (
            self._option("priority", "update_priorities"),
            inputs.ids("anchor", anchor),
        )
        values = inputs.priority_values(values, anchor)
        return self._update(
            writing.update_priorities, state, anchor, values, priority.alpha, priority.eps
        )

    def episode_stats(self, state: State) -> EpisodeStats:
        """Returns the `[E]` returns and lengths of each env's open and last finished episode.

        Examples:
            >>> buffer = Buffer(2)
            >>> state = buffer.extend(buffer.init(0), [0, 1, 2, 3, 4])
            >>> int(buffer.episode_stats(state).running_length)
            5
        """
        self._layout(state)
        return stats.episode_stats(state)

    def obs_stats(self, state: State) -> tuple[PyTree, PyTree]:
        """Returns the mean and clipped standard deviation, each like one stored `obs`.

        They are 0 and 1 before any data, and for leaves that are not floats.

        Examples:
            >>> from jaxreplay import Step
            >>> buffer = Buffer(8, normalize=Normalize())
            >>> state = buffer.extend(buffer.init(Step(0.0)), Step([1.0, 3.0, 5.0]))
            >>> [float(x) for x in buffer.obs_stats(state)]
            [3.0, 2.0]
        """
        self._layout(state)
        return reading.obs_stats(state, self._option("normalize", "obs_stats"))

    def normalize_obs(self, state: State, obs: PyTree) -> PyTree:
        """Normalises `obs`, with any batch axes, as samples are. Use it when the policy acts.

        Examples:
            >>> from jaxreplay import Step
            >>> buffer = Buffer(8, normalize=Normalize())
            >>> state = buffer.extend(buffer.init(Step(0.0)), Step([1.0, 3.0, 5.0]))
            >>> float(buffer.normalize_obs(state, 7.0))
            2.0
        """
        self._layout(state)
        return reading.normalize_obs(
            state, inputs.owned(obs), self._option("normalize", "normalize_obs")
        )

    def stats(self, state: State) -> Stats:
        """Returns a summary in Python values. It reads every reward, and cannot be jitted.

        Examples:
            >>> buffer = Buffer(2)
            >>> buffer.stats(buffer.extend(buffer.init(0), [0, 1, 2, 3, 4])).added
            5
        """
        self._layout(state)
        return stats.summarise(stats.tally(state), state.nbytes)
