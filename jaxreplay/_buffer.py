"""`Buffer`: a replay buffer's configuration."""

import dataclasses
import functools
import warnings

from jaxreplay import _arguments
from jaxreplay._config import Config
from jaxreplay._executor import Executor
from jaxreplay._methods import Methods
from jaxreplay._options.hooks import EpisodeHook
from jaxreplay._options.normalize import Normalize
from jaxreplay._samplers.priority import Priority
from jaxreplay._spec import UNIFORM, Spec
from jaxreplay._state import State
from jaxreplay._step import PyTree
from jaxreplay._store import Frames
from jaxreplay._views.steps import Steps
from jaxreplay.custom import Sampler, View


class Buffer(Config, Methods):
    """A replay buffer. It has only configuration; the data lives in a `State`.

    Every method but `stats` is pure, and works eagerly and under `jit`, `vmap`, `scan`, `cond`
    and `shard_map`. Below, `E` is `num_envs`, an axis that is left out when that is `None`.

    Attributes:
        capacity: Steps to store. Each env keeps its newest `ceil(capacity / num_envs)`.
        num_envs: How many envs add side by side; `None` for one stream and no env axis.
        view: What is drawn: a view, or a tuple of them whose first is the default.
        priority: Another way to write `sampler=Priority()`.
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
        self._validate(_arguments.integer, "capacity", "num_envs")
        self._validate(_arguments.traceable_number, "return_to_go", high=1.0)
        for name, kind in (("priority", Priority), ("frames", Frames), ("normalize", Normalize)):
            self._validate(_arguments.instance, name, kind=kind)
        self._validate(_arguments.instance, "sampler", kind=Sampler, example="Queue()")
        hook = "EpisodeHook(fn, max_length)"
        self._validate(_arguments.several, "on_episode_end", kind=EpisodeHook, example=hook)
        if self.priority and self.sampler:
            raise ValueError(
                "Give priority or sampler, not both: priority=p means sampler=p. To draw by "
                "priority after a queue, use sampler=Queue(then=Priority())."
            )
        views = _arguments.several("view", self.view, View, "Transitions()")
        if not views:
            raise ValueError("view is empty. Give at least one, such as Steps().")
        vars(self)["view"] = views if len(views) > 1 else views[0]
        if warning := self._executor.spec.check():
            warnings.warn(warning, stacklevel=3)

    @functools.cached_property
    def _executor(self) -> Executor:  # type: ignore[override]
        per_env = -(-self.capacity // (self.num_envs or 1))
        views = self.view if isinstance(self.view, tuple) else (self.view,)
        sampler = self.sampler or self.priority or UNIFORM
        options = self.frames, self.normalize, self.return_to_go, self.on_episode_end
        return Executor(Spec(per_env, self.num_envs, views, sampler, *options))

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
        return self._executor.init(example)
