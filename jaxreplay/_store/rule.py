"""How a view tells the store which steps are its anchors."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
from jax import Array

from jaxreplay import _arguments
from jaxreplay._config import Config


class Rule(Config):
    """Which of the steps held are a view's anchors. By default all are.

    The buffer adds its own conditions: a full stack of frames, and with `return_to_go` or hooks
    a finished episode.

    Attributes:
        before: This many earlier steps must be held too.
        after: And this many later ones.
        within_episode: They must be of the anchor's episode.
        stride: The anchor's timestep is a multiple of this; without `within_episode`, its number.
        min_timestep: The anchor's timestep is at least this.
        first_only: The anchor is its episode's first step.
        finished_only: The last of those steps is of a finished episode.
        include_last: If false, the last of those steps does not end its episode.
        needs_next_obs: The last of those steps terminated, or has a `next_obs`: one that was
            recorded, or the `obs` of the following step.
        lookahead: How many steps after the anchor a row reads if they exist, or `"episode"` for
            all. A `Queue` needs it, to know when a row can no longer grow. `"episode"` also
            keeps an index with which `Reader.steps_after` takes constant time.

    Examples:
        >>> Rule(after=3, stride=2).after
        3
    """

    _: dataclasses.KW_ONLY
    before: int = 0
    after: int = 0
    within_episode: bool = True
    stride: int = 1
    min_timestep: int = 0
    first_only: bool = False
    finished_only: bool = False
    include_last: bool = True
    needs_next_obs: bool = False
    lookahead: int | Literal["episode"] | None = None

    _is_pytree = False

    def __post_init__(self) -> None:
        self._accept(_arguments.integer, "before", "after", "min_timestep", minimum=0)
        self._accept(_arguments.integer, "stride")
        self._accept(_arguments.boolean, "within_episode", "first_only", "finished_only")
        self._accept(_arguments.boolean, "include_last", "needs_next_obs")
        if self.lookahead != "episode":
            self._accept(_arguments.integer, "lookahead", minimum=0)
        if not self.within_episode and (self.first_only or self.min_timestep):
            raise ValueError("first_only and min_timestep need within_episode=True.")
        if self.first_only and (self.before or self.min_timestep):
            raise ValueError("No step comes before a first step. Drop before and min_timestep.")


# An anchor is settled by its *marker*, the step `after` later: when that one is added, the anchor
# either counts or never will. So anchors arrive in order and leave in order, and each env's can be
# numbered by *rank*.


def _earliest(rule: Rule) -> int:
    """The least timestep of a marker."""
    return max(rule.before, rule.min_timestep) + rule.after if rule.within_episode else 0


def cut_withdraws(rule: Rule) -> bool:
    """Whether a cut can take the newest marker back."""
    return rule.needs_next_obs or not rule.include_last


def has_holes(rule: Rule) -> bool:
    """Whether anchors need an index. Without holes, a marker's number is its rank."""
    return rule.first_only or cut_withdraws(rule) or rule.stride > 1 or _earliest(rule) > 0


def marks(rule: Rule, number: Array, timestep: Array, terminated: Array, truncated: Array) -> Array:
    """Which of these steps are markers."""
    marked = timestep == rule.after if rule.first_only else timestep >= _earliest(rule)
    if rule.stride > 1:
        marked &= ((timestep if rule.within_episode else number) - rule.after) % rule.stride == 0
    if not rule.include_last:
        marked &= jnp.logical_not(terminated)
    if cut_withdraws(rule):
        marked &= jnp.logical_not(truncated)
    return marked


WHOLE_EPISODES = Rule(first_only=True, finished_only=True)
"""Its index lists every episode start, so it also tells where any step's episode ends."""
