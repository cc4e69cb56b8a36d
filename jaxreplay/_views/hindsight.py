"""Goal relabelling for `Transitions`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay import _arguments
from jaxreplay._arrays import random
from jaxreplay._arrays.indexing import running_sum, select
from jaxreplay._config import Config
from jaxreplay._schema import Schema, cast, cast_flag, leaf_of
from jaxreplay._step import PyTree, Step, StepId, moved
from jaxreplay.custom import Reader

Goals = dict[str, Any]
"""The new goals of a batch, as the `replace` and `where` of `Reader.at`."""


class Hindsight(Config):
    """Replaces the desired goal of some rows by a goal that their episode achieved.

    The goal comes from the `next_obs` of a step of the same episode, possibly the row's own.
    Storage never changes. It needs a recorded `next_obs` that is a dict with both goals.

    Attributes:
        reward_fn: `reward_fn(achieved, desired)` gives the reward of one step.
        strategy: The step that gives the goal: any from this one on (`"future"`), the last
            (`"final"`), any that is stored (`"episode"`), or one from this one on with weight
            `gamma ** offset` (`"geometric"`).
        fraction: The chance that a row is relabelled. It may be traced.
        horizon: The goal is reached within this many actions; 1 allows the row's own `next_obs`.
        terminated_fn: `terminated_fn(achieved, desired)` gives the termination of one step. An
            episode end that it rejects reads as truncated. Without it, terminations stay.
        achieved: The key of the achieved goal in an observation.
        desired: The key of the desired goal.
        with_step: Both functions get the `Step` as it was stored as a third argument, for action
            costs and the like.

    Examples:
        >>> from jaxreplay import Buffer, Step, Transitions
        >>> hindsight = Hindsight(lambda achieved, desired: achieved == desired, fraction=1.0)
        >>> buffer = Buffer(8, view=Transitions(hindsight=hindsight))
        >>> obs, next_obs = ({"achieved_goal": at, "desired_goal": 9} for at in (0, 1))
        >>> step = Step(obs=obs, reward=0.0, next_obs=next_obs)
        >>> data = buffer.sample(buffer.add(buffer.init(step), step), jax.random.key(0), 1).data
        >>> data.obs["desired_goal"].tolist(), data.reward.tolist()
        ([1], [1.0])
    """

    reward_fn: Callable[..., Any]
    _: dataclasses.KW_ONLY
    strategy: Literal["future", "final", "episode", "geometric"] = "future"
    fraction: float | Array = 0.8
    horizon: int | None = None
    terminated_fn: Callable[..., Any] | None = None
    achieved: str = "achieved_goal"
    desired: str = "desired_goal"
    with_step: bool = False

    def __post_init__(self) -> None:
        _arguments.choice("strategy", self.strategy, ("future", "final", "episode", "geometric"))
        self._validate(_arguments.function, "reward_fn", "terminated_fn")
        self._validate(_arguments.traceable_number, "fraction", high=1.0)
        self._validate(_arguments.integer, "horizon")
        self._validate(_arguments.boolean, "with_step")
        if self.achieved == self.desired:
            raise ValueError(f"achieved and desired must differ, but both are {self.desired!r}.")


def check_goals(hindsight: Hindsight, schema: Schema) -> None:
    schema.require("Hindsight", "next_obs", "reward")
    obs = schema.fields["obs"].tree
    keys = list(obs) if isinstance(obs, Mapping) else []
    for name, key in (("achieved", hindsight.achieved), ("desired", hindsight.desired)):
        if key not in keys:
            raise ValueError(
                f"Hindsight needs obs to be a dict with the key {key!r}, but the keys found "
                f"are {keys}. Name yours with Hindsight(..., {name}=...)."
            )
    if obs[hindsight.achieved] != obs[hindsight.desired]:
        achieved, desired = (
            jax.tree.map(str, obs[k]) for k in (hindsight.achieved, hindsight.desired)
        )
        raise ValueError(
            f"obs[{hindsight.achieved!r}] is {achieved} but obs[{hindsight.desired!r}] is "
            f"{desired}. Hindsight puts one in place of the other, so make them alike."
        )


def draw_goals(hindsight: Hindsight, reader: Reader, anchor: StepId, gamma: Any) -> Goals:
    if not reader.scales_alike(hindsight.achieved, hindsight.desired):
        raise ValueError(
            f"Normalize must scale {hindsight.desired!r} like {hindsight.achieved!r}, also in "
            "normalize_obs, so it has to know of this Hindsight. Add it to the buffer's views: "
            f"Buffer(..., view=(..., Transitions(hindsight={hindsight!r})))."
        )
    key = reader.key()
    last = reader.steps_after(anchor)
    offset = last = last if hindsight.horizon is None else jnp.minimum(last, hindsight.horizon - 1)
    if hindsight.strategy == "geometric":
        offset = random.geometric_integers(key, jnp.log(jnp.asarray(gamma, jnp.float32)), last + 1)
    elif hindsight.strategy != "final":
        first = -reader.steps_before(anchor) if hindsight.strategy == "episode" else 0
        offset = first + random.uniform_integers(key, last - first + 1, last.shape)
    reached = reader.at(moved(anchor, offset), ["next_obs"], raw=True).data.next_obs
    chosen = random.fractions(key, last.shape, stream=1)[0] < hindsight.fraction
    return {"replace": {hindsight.desired: reached[hindsight.achieved]}, "where": chosen}


def relabel(
    hindsight: Hindsight, reader: Reader, anchor: StepId, n: int, goals: Goals
) -> tuple[Step, Array]:
    """`[B, n]` steps under their new goals, and which come before the first new termination."""
    fields = None if hindsight.with_step else ["reward", "continuation", "next_obs"]
    run, used, *_ = reader.run(anchor, 0, n, fields, raw=True)

    def new(name: str, check: Callable[[str, Any], Array], old: Array) -> Array:
        def one(step: Step, goal: PyTree) -> Array:
            more = (step,) if hindsight.with_step else ()
            value = getattr(hindsight, name)(step.next_obs[hindsight.achieved], goal, *more)
            return check(f"{name}'s result", value)

        values = jax.vmap(jax.vmap(one, (0, None)))(run, goals["replace"][hindsight.desired])
        return select(goals["where"], values, old)

    leaf = leaf_of("reward", reader.example.reward)
    reward = new("reward_fn", lambda name, x: cast(name, x, (), leaf), run.reward)
    if hindsight.terminated_fn is None:
        return run.replace(reward=reward), used
    terminated = new("terminated_fn", lambda name, x: cast_flag(name, x, ()), run.terminated)
    truncated = (run.terminated | run.truncated) & ~terminated
    used &= running_sum(terminated, 1) == terminated.astype(jnp.int32)
    return run.replace(reward=reward, terminated=terminated, truncated=truncated), used
