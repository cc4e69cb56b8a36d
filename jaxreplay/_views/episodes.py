"""Slices of whole episodes."""

import dataclasses
from typing import Literal

import jax.numpy as jnp

from jaxreplay import _arguments
from jaxreplay._arrays import random
from jaxreplay._schema import Schema
from jaxreplay._step import PyTree, StepId, moved
from jaxreplay.custom import Reader, Rows, Rule, View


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

    saved_name = "Episodes"

    def __post_init__(self) -> None:
        _arguments.choice("start", self.start, ("first", "uniform", "balanced"))
        self._validate(_arguments.integer, "length")

    def rule(self) -> Rule:
        return Rule(first_only=True, finished_only=True, lookahead="episode")

    def check(self, example: PyTree) -> None:
        Schema.of(example).require("Episodes", "obs")

    def rows(self, reader: Reader, anchor: StepId) -> Rows:
        if self.start != "first":
            steps = reader.steps_after(anchor) + 1
            latest = jnp.maximum(steps - self.length, 0)
            choices = (steps if self.start == "balanced" else latest) + 1
            start = random.uniform_integers(reader.key(), choices, steps.shape)
            anchor = moved(anchor, jnp.minimum(start, latest))
        return reader.run(anchor, 0, self.length)
