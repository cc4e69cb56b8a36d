"""Slices of whole episodes."""

import dataclasses
from typing import Literal

import jax.numpy as jnp

from jaxreplay import _arguments
from jaxreplay._arrays.indexing import iota
from jaxreplay._arrays.random import Random
from jaxreplay._step import StepId, moved, run_from
from jaxreplay._store.reader import Reader
from jaxreplay._store.rule import WHOLE_EPISODES, Rule
from jaxreplay._store.schema import Schema
from jaxreplay._views.view import Expansion, Setting, View


@dataclasses.dataclass(frozen=True, repr=False)
class Episodes(View):
    """A whole episode, then `length` steps of it, padded if it is shorter: `[B, length, ...]`.

    Episodes are equally likely, whatever their length. The anchor is the episode's first step.

    Attributes:
        length: Steps in a row.
        start: Where the slice of an episode of `N` steps starts, with `A = max(N - length, 0)`:
            at 0 (`"first"`), anywhere in `0..A` (`"uniform"`), or at `min(u, A)` for `u` anywhere
            in `0..N` (`"balanced"`), which shows episode ends about as often as other steps.

    Examples:
        >>> import jax
        >>> from jaxreplay import Buffer, Step
        >>> buffer = Buffer(8, view=Episodes(3))
        >>> steps = Step(obs=[10, 11, 20], terminated=[False, True, False])
        >>> state = buffer.extend(buffer.init(Step(obs=0)), steps)
        >>> buffer.sample(state, jax.random.key(0), 1).data.obs.tolist()
        [[10, 11, 0]]
    """

    length: int
    _: dataclasses.KW_ONLY
    start: Literal["first", "uniform", "balanced"] = "first"

    def __post_init__(self) -> None:
        _arguments.choice("start", self.start, ("first", "uniform", "balanced"))
        self._set(length=_arguments.integer("length", self.length))

    @property
    def _uses_episode_index(self) -> bool:
        return True

    @property
    def _randomises(self) -> bool:
        return self.start != "first"

    def _steps_held_whole(self, history: int) -> int:
        return self.length

    def _check(self, setting: Setting) -> None:
        setting.refuse_full_stacks(self)

    def _rule(self, schema: Schema) -> Rule:
        schema.require("Episodes", "obs")
        return WHOLE_EPISODES

    def _expand(self, reader: Reader, anchor: StepId, random: Random) -> Expansion:
        steps = reader.steps_after(anchor) + 1
        if self._randomises:
            latest = jnp.maximum(steps - self.length, 0)
            choices = (steps if self.start == "balanced" else latest) + 1
            anchor = moved(anchor, jnp.minimum(random.below(choices, steps.shape), latest))
        row = reader.row(run_from(anchor, self.length))
        return Expansion(reader.steps(row), row, iota(row["id"].env.shape, 1) < steps[:, None])
