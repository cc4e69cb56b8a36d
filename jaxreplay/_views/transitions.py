"""One-step and n-step transitions."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay import _arguments
from jaxreplay._arrays.indexing import align, count, iota, zero_unless
from jaxreplay._arrays.returns import against, float_dtype, n_step_sum, spread
from jaxreplay._schema import Schema
from jaxreplay._step import PyTree, Step, StepId, Transition, moved
from jaxreplay._views.hindsight import Hindsight, check_goals, draw_goals, relabel
from jaxreplay.custom import Reader, Rows, Rule, View


class Transitions(View):
    """Up to `n_step` steps from each usable step, folded into a `Transition`: `[B, ...]`.

    It takes fewer steps where the episode or the data ends, and `discount` follows. If `next_obs`
    is not recorded it is the following step's `obs`, and a step that has no following step is
    usable only if it terminated. Steps with no reward give `reward=None`.

    Attributes:
        n_step: The most steps to fold.
        gamma: The discount per step. It may be traced.
        hindsight: Relabels goals, before the steps are folded.
        max_n_step: With it, `n_step` may be traced, and is clipped to `1..max_n_step`.

    Examples:
        >>> from jaxreplay import Buffer, Step
        >>> buffer = Buffer(8, view=Transitions(n_step=2, gamma=0.5))
        >>> steps = Step(obs=[10, 11, 12], reward=[1.0, 2.0, 4.0])
        >>> state = buffer.extend(buffer.init(Step(obs=0, reward=0.0)), steps)
        >>> data = buffer.read(state, StepId(env=[0, 0], step=[0, 1])).data
        >>> data.reward.tolist(), data.discount.tolist(), data.next_obs.tolist()
        ([2.0, 2.0], [0.25, 0.5], [12, 12])
    """

    n_step: int | Array = 1
    gamma: float | Array = 0.99
    _: dataclasses.KW_ONLY
    hindsight: Hindsight | None = None
    max_n_step: int | None = None

    traced = ("gamma",)
    saved_name = "Transitions"

    def __post_init__(self) -> None:
        self._validate(_arguments.instance, "hindsight", kind=Hindsight)
        self._validate(_arguments.traceable_number, "gamma", high=1.0)
        self._validate(_arguments.integer, "max_n_step")
        if self.max_n_step is None and isinstance(self.n_step, jax.core.Tracer):
            raise TypeError("n_step is traced, so give a bound: Transitions(..., max_n_step=10).")
        least = -_arguments.INT32_MAX if self.max_n_step else 1
        self._validate(_arguments.traceable_integer, "n_step", minimum=least)

    def _is_traced(self, name: str) -> bool:
        return self.max_n_step is not None if name == "n_step" else super()._is_traced(name)

    @property
    def _max_steps(self) -> int:
        return self.max_n_step or int(self.n_step)

    def rule(self) -> Rule:
        return Rule(
            needs_next_obs=True, lookahead="episode" if self.hindsight else self._max_steps - 1
        )

    def check(self, example: PyTree) -> None:
        Schema.of(example).require("Transitions", "obs")
        if self.hindsight:
            check_goals(self.hindsight, Schema.of(example))

    def rows(self, reader: Reader, anchor: StepId) -> Rows:
        n = min(self._max_steps, reader.capacity)
        recorded = reader.example.next_obs is not None
        goals = draw_goals(self.hindsight, reader, anchor, self.gamma) if self.hindsight else {}
        first = reader.at(anchor, None if n == 1 else ["obs", "action", "extras"], **goals)
        if self.hindsight:
            run, used = relabel(self.hindsight, reader, anchor, n, goals)
        elif n > 1:
            run, used, id, *_ = reader.run(anchor, 0, n, ["reward", "continuation"])
            if not recorded:
                used &= run.terminated | (~run.truncated & reader.holds(moved(id, 1)))
        else:
            run = jax.tree.map(lambda x: x[:, None], first.data)
            used = jnp.ones_like(run.terminated)
        if self.max_n_step:
            used &= iota(used.shape, 1) < jnp.maximum(jnp.asarray(self.n_step, jnp.int32), 1)

        steps = count(used, 1)
        is_last = iota(used.shape, 1) == steps[:, None] - 1
        terminated, truncated = ((x & is_last).any(1) for x in (run.terminated, run.truncated))
        if not recorded:
            following = moved(anchor, steps - terminated.astype(jnp.int32))
            next_obs = reader.at(following, ["obs"]).data.obs
        elif n > 1:
            next_obs = reader.at(moved(anchor, steps - 1), ["next_obs"], **goals).data.next_obs
        else:
            next_obs = first.data.next_obs
        reward, discount = _fold(run, used, self.gamma)
        step = first.data
        data = step.obs, step.action, reward, discount, next_obs, terminated, truncated, steps
        return first.replace(data=Transition(*data, step.extras), mask=True)


def _fold(run: Step, used: Array, gamma: Any) -> tuple[Any, Array]:
    """The discounted sum of the `used` rewards of `[B, n]` steps, and the discount after them."""
    dtype = float_dtype(run.reward, run.continuation)
    continuation = jnp.ones_like(used) if run.continuation is None else run.continuation
    factor = zero_unless(~run.terminated, jnp.asarray(gamma, dtype) * continuation.astype(dtype))
    factor = jnp.where(align(used, factor), factor, 1)
    reward = jnp.zeros_like(factor) if run.reward is None else run.reward.astype(dtype)
    reward = spread(zero_unless(used, reward), factor, 2)
    total, discount = n_step_sum(reward, against(factor, reward, 2))
    return None if run.reward is None else total, discount.reshape(len(factor), *factor.shape[2:])
