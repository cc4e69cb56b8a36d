"""How a view tells the store which steps are its anchors."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
from jax import Array

from jaxreplay import _arguments
from jaxreplay._config import Config


class Rule(Config):
    """Which of the stored steps are a view's anchors. By default all are.

    The buffer adds its own conditions: a full stack of frames, and with `return_to_go` or hooks
    a finished episode.

    Attributes:
        before: This many earlier steps must be stored too.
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
        self._validate(_arguments.integer, "before", "after", "min_timestep", minimum=0)
        self._validate(_arguments.integer, "stride")
        self._validate(_arguments.boolean, "within_episode", "first_only", "finished_only")
        self._validate(_arguments.boolean, "include_last", "needs_next_obs")
        if self.lookahead != "episode":
            self._validate(_arguments.integer, "lookahead", minimum=0)
        if not self.within_episode and (self.first_only or self.min_timestep):
            raise ValueError("first_only and min_timestep need within_episode=True.")
        if self.first_only and (self.before or self.min_timestep):
            raise ValueError("No step comes before a first step. Drop before and min_timestep.")


# An anchor's *window end* is the step `after` later. Adding that step decides whether the anchor
# counts. So anchors enter in order and leave in order, and each env's can be numbered by *rank*.


def rule_key(rule: Rule) -> list[int]:
    """What a resolved rule adds to `Layout.key`."""
    numbers = [rule.before, rule.after, rule.stride, rule.min_timestep]
    flags = [rule.first_only, rule.finished_only, rule.include_last, rule.needs_next_obs]
    return [*numbers, rule.within_episode, *flags]


def _earliest_end(rule: Rule) -> int:
    """The least timestep of a window end."""
    return max(rule.before, rule.min_timestep) + rule.after if rule.within_episode else 0


def depends_on_flags(rule: Rule) -> bool:
    """Whether `end_episodes` can invalidate the newest window."""
    return rule.needs_next_obs or not rule.include_last


def has_gaps(rule: Rule) -> bool:
    """Whether the anchors need an index. Without gaps, a window end's number is its rank."""
    return rule.first_only or depends_on_flags(rule) or rule.stride > 1 or _earliest_end(rule) > 0


def ends_window(
    rule: Rule, number: Array, timestep: Array, terminated: Array, truncated: Array
) -> Array:
    """Which of these steps are the window end of an anchor."""
    ends = timestep == rule.after if rule.first_only else timestep >= _earliest_end(rule)
    if rule.stride > 1:
        ends &= ((timestep if rule.within_episode else number) - rule.after) % rule.stride == 0
    if not rule.include_last:
        ends &= jnp.logical_not(terminated)
    if depends_on_flags(rule):
        ends &= jnp.logical_not(truncated)
    return ends


WHOLE_EPISODES = Rule(first_only=True, finished_only=True)
"""This rule's index lists every episode start, so it also tells where an episode ends."""
