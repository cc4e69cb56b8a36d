"""`Buffer`: its configuration, and from that its parts, its layout and each call's view."""

import dataclasses
import functools
import warnings
from typing import Any

import jax

from jaxreplay import _arguments
from jaxreplay._config import Config, cached, same_values
from jaxreplay._core.program import Program
from jaxreplay._core.reading import Choice
from jaxreplay._core.state import Parts, State, empty, require_room
from jaxreplay._methods import Methods
from jaxreplay._options.frames import Frames
from jaxreplay._options.hooks import EpisodeHook
from jaxreplay._options.normalize import Normalize
from jaxreplay._options.return_to_go import ReturnToGo
from jaxreplay._parts import Sampler, View
from jaxreplay._samplers.priority import Priority
from jaxreplay._samplers.uniform import Uniform
from jaxreplay._schema import Schema
from jaxreplay._step import PyTree
from jaxreplay._store import WHOLE_EPISODES, Layout, Ring, Rule, Store
from jaxreplay._views.steps import Steps
from jaxreplay._xla import vary_like

# Slots are int32, with room for a dropped write and a frame more; timesteps must outgrow a ring.
MAX_SLOTS, MAX_PER_ENV = 2**31 - 2**24, 2**29

_UNIFORM = Uniform()


class Buffer(Config, Methods):
    """A replay buffer. It holds only configuration; the data lives in a `State`.

    Every method but `stats` is pure, and works eagerly and under `jit`, `vmap`, `scan`, `cond`
    and `shard_map`. Below, `E` is `num_envs`, an axis that is left out when that is `None`.

    Attributes:
        capacity: Steps to hold. Each env keeps its newest `ceil(capacity / num_envs)`.
        num_envs: How many envs add side by side; `None` for one stream and no env axis.
        view: What is drawn: a view, or a tuple of them whose first is the default.
        priority: Draws the default view by priority. It means the same as `sampler=priority`.
        frames: Stores each observation once, and stacks them.
        normalize: Normalizes sampled observations.
        return_to_go: A gamma, with which samples carry the discounted reward up to their
            episode's end. Views then draw from finished episodes only.
        on_episode_end: Hooks that run in order when an episode finishes, before `return_to_go`.
            Views then draw from finished episodes only.
        sampler: How likely each anchor of the default view is. Other views stay uniform.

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
    view: View | tuple[View, ...] = Steps()
    priority: Priority | None = None
    frames: Frames | None = None
    normalize: Normalize | None = None
    return_to_go: float | None = None
    on_episode_end: tuple[EpisodeHook, ...] = ()
    sampler: Sampler | None = None

    _is_pytree = False

    def __post_init__(self) -> None:
        self._accept(_arguments.integer, "capacity", "num_envs")
        self._accept(_arguments.traceable_number, "return_to_go", high=1.0)
        for name, kind in (("priority", Priority), ("frames", Frames), ("normalize", Normalize)):
            self._accept(_arguments.instance, name, kind=kind)
        self._accept(_arguments.instance, "sampler", kind=Sampler, example="Queue()")
        hook = "EpisodeHook(fn, max_length)"
        self._accept(_arguments.several, "on_episode_end", kind=EpisodeHook, example=hook)
        if self.priority and self.sampler:
            raise ValueError(
                "Give priority or sampler, not both: priority=p means sampler=p. To draw by "
                "priority after a queue, use sampler=Queue(then=Priority())."
            )
        views = _arguments.several("view", self.view, View, "Transitions()")
        if not views:
            raise ValueError("view is empty. Give at least one, such as Steps().")
        vars(self)["view"] = views if len(views) > 1 else views[0]

        ring = self._ring
        if ring.capacity > MAX_PER_ENV or ring.slots + ring.num_envs > MAX_SLOTS:
            raise ValueError(
                f"capacity and num_envs give {ring.slots:,} steps, {ring.capacity:,} per env. "
                f"32-bit indices address {MAX_SLOTS - ring.num_envs:,}, and {MAX_PER_ENV:,} for "
                "each env. Lower capacity, or use several buffers."
            )
        for position, view in enumerate(views):
            self._check(view, _UNIFORM if position else self._parts.samplers[0])
        if doubt := self._doubt():
            warnings.warn(doubt, stacklevel=3)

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
        layout = self._layout_for(schema_of(example))
        require_room(layout, self._parts)
        return vary_like(empty(layout, self._parts), example)

    @property
    def _local(self) -> "Buffer":  # type: ignore[override]
        return self

    def _launch(self, program: Program, state: State, *args: Any, **static: Any) -> Any:
        return program.on_one_device(self._parts, state, *args, **static)

    @property
    def _ring(self) -> Ring:
        return Ring(-(-self.capacity // (self.num_envs or 1)), self.num_envs or 1)

    @property
    def _views(self) -> tuple[View, ...]:
        return self.view if isinstance(self.view, tuple) else (self.view,)

    @functools.cached_property
    def _parts(self) -> Parts:
        """Options run in this order, when steps are written and when they are read."""
        gamma, sampler = self.return_to_go, self.sampler or self.priority or _UNIFORM
        returns = None if gamma is None else ReturnToGo(gamma, 1 - gamma)
        options = self.frames, self.normalize, *self.on_episode_end, returns
        then = getattr(sampler, "then", None) if sampler._defines("take") else None
        return Parts(tuple(filter(None, options)), (sampler, then) if then else (sampler,))

    @functools.cached_property
    def _served(self) -> set[type[State]]:
        """The types of state that have been found to fit."""
        return set()

    def _layout_for(self, given: Schema) -> Layout:
        return _layout(self, given)

    def _check(self, view: View, sampler: Sampler) -> None:
        """Refuses a view that cannot work here, whatever the example."""
        if not isinstance(rule := view.rule(), Rule):
            raise TypeError(f"{view!r}.rule must return a Rule, got {rule!r}.")
        if rule.before + 1 + rule.after > self._ring.capacity:
            raise ValueError(
                f"{view!r} is longer than the {self._ring.capacity} steps that each env holds. "
                'Raise capacity, shorten it, or for Windows use episodes="pad".'
            )
        for part in (*self._parts.options, sampler):
            part._check_view(view, rule)
        if view._joins_anchors and sampler != _UNIFORM:
            raise ValueError(
                f"{type(view).__name__} takes no priorities, and no sampler but Uniform(); got "
                f"{sampler!r}. Drop it, or declare another view first."
            )

    def _doubt(self) -> str | None:
        """Why some view will have few anchors or none, if the configuration alone shows it."""
        capacity, history = self._ring.capacity, self.frames._history if self.frames else 0
        why = f"each env holds only {capacity} steps. Raise capacity, which is shared by all envs."
        if history >= capacity:
            return f"{self.frames!r} stacks {history + 1} steps, but {why}"
        for view in self._views:
            if view._steps_held_whole(history) > capacity:
                return f"{view!r} draws what is held whole, but {why}"
        return None

    def _resolve(self, layout: Layout, view: Any, sampler: Any, beta: Any) -> Choice:
        view, is_default = (self._views[0], True) if view is None else self._find(layout, view)
        if sampler is None:
            sampler = self._parts.samplers[-1] if is_default else _UNIFORM
        elif _arguments.instance("sampler", sampler, Sampler, "Uniform()")._defines("init"):
            raise ValueError(
                f"{sampler!r} keeps a state, so it cannot be given to one call. Declare it before "
                f"init: Buffer(..., sampler={sampler!r})."
            )
        else:
            self._check(view, sampler)
        return Choice(view, sampler, self._beta(sampler, beta))

    def _beta(self, sampler: Sampler, beta: Any) -> Any:
        own = getattr(sampler, "beta", None)
        if beta is None:
            return own
        if own is None and not hasattr(self._parts.samplers[-1], "beta"):
            raise ValueError("beta needs Buffer(..., priority=Priority()).")
        beta = _arguments.traceable_number("beta", beta)
        return None if own is None else beta

    def _find(self, layout: Layout, view: Any) -> tuple[View, bool]:
        """The view to use, and whether it is the default one or stands for it."""
        if not isinstance(view, View):
            raise TypeError(f"view must be one view, such as Steps(), or None; got {view!r}.")
        views, form = self._views, jax.tree.structure(view)
        alike = [i for i, own in enumerate(views) if {form} == {jax.tree.structure(own)}]
        if same := [i for i in alike if same_values(views[i], view)]:
            return view, same[0] == 0
        if alike and view._was_passed_in:  # It has become the argument of a jitted function.
            if alike[0] == 0 and alike[1:] and self._parts.samplers[0] != _UNIFORM:
                raise ValueError(
                    f"view is traced, so it may be {views[0]!r}, which has the priorities or "
                    f"sampler, or {views[alike[1]]!r}. Close over it, or list it in jax.jit's "
                    "static_argnames."
                )
            return view, alike[0] == 0
        for position, own in enumerate(views):
            if variant := view._as_variant_of(own):
                return variant, position == 0
        self._check(view, _UNIFORM)
        view.check(layout.schema.example)
        if layout.settle(view.rule()) not in layout.rules:
            fix = f"Declare it before init: Buffer(..., view={(*views, view)!r})."
            raise ValueError(f"This state cannot serve {view!r}. {fix}")
        return view, False


def schema_of(example: PyTree) -> Schema:
    if isinstance(example, State):
        raise TypeError("example is a State. Pass state.example for an empty one like it.")
    return Schema.of(example)


@cached
def _layout(buffer: Buffer, given: Schema) -> Layout:
    layout, parts = Layout(given, given, buffer._ring, buffer.num_envs is not None), buffer._parts
    for option in parts.options:
        layout = option._arrange(layout)

    for view in buffer._views:
        view.check(layout.schema.example)
    asked = [view.rule() for view in (*buffer._views, Steps())]
    rules = [layout.settle(rule) for rule in asked]
    rules += [WHOLE_EPISODES for rule in asked if rule.lookahead == "episode"]
    runs = layout.history or any(rule.before or rule.after or rule.lookahead != 0 for rule in asked)
    ring = dataclasses.replace(layout.ring, env_major=bool(runs))
    layout = layout.replace(rules=tuple(dict.fromkeys(rules)), ring=ring)
    if parts.samplers[0]._defines("take") and (ahead := asked[0].lookahead):
        # Without a recorded next_obs, the last step of a row needs the one after it.
        ahead = MAX_PER_ENV if ahead == "episode" else ahead + rules[0].needs_next_obs
        layout = layout.replace(lookahead=min(ahead, MAX_PER_ENV))

    for sampler in parts.samplers:
        layout = sampler._arrange(layout)

    states = jax.eval_shape(lambda: [part._start(Store.zeros(layout)) for part in parts.all])
    described = [
        f"{part._form if isinstance(part, Sampler) else type(part).__name__}: "
        f"{[(jax.tree_util.keystr(path), x.shape, x.dtype.name) for path, x in leaves]}"
        for part, own in zip(parts.all, states, strict=True)
        if (leaves := jax.tree.leaves_with_path(own))
    ]
    return layout.replace(part_states=tuple(described))
