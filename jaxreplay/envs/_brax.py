"""The adapter for Brax's API, which MuJoCo Playground and gymnax's Brax wrapper follow too."""

from typing import Any

import jax
import numpy as np

from jaxreplay import _arguments
from jaxreplay._step import PyTree, Step
from jaxreplay.envs._common import as_array, is_a, require
from jaxreplay.envs._gymnax import gymnax_example

_FLAG_ERASED = "MuJoCo Playground's full_reset=True erases the flag that marks a time limit."


def brax_example(env: Any, *, time_limit: int | None = None) -> Step:
    """Returns one step of zeros, shaped like those of `brax_step`, for `Buffer.init`.

    Args:
        env: A Brax or MuJoCo Playground env, batched or not, with all its wrappers.
        time_limit: The value that you pass to `brax_step`. It is checked against the env here.

    Raises:
        ValueError: If `time_limit` is required and missing, or differs from the env's.

    Examples:
        >>> from types import SimpleNamespace
        >>> example = brax_example(SimpleNamespace(observation_size=27, action_size=8))
        >>> example.obs.shape, example.action.shape, example.next_obs
        ((27,), (8,), None)
    """
    require("brax_example", env, "a Brax env", "action_size")
    length = getattr(env, "episode_length", None)
    if time_limit is not None and _arguments.integer("time_limit", time_limit) != length:
        raise ValueError(
            f"time_limit is {time_limit}, but the env's episode_length is {length}. Pass "
            f"time_limit={length}."
        )
    if time_limit is None and length is not None and getattr(env, "_full_reset", False):
        raise ValueError(
            f"{_FLAG_ERASED} Pass time_limit={length} to both brax_example and brax_step."
        )
    if is_a(getattr(env, "unwrapped", env), "GymnaxToBraxWrapper"):
        # This wrapper's sizes count the leaves of a space, and not their elements.
        return gymnax_example(env.unwrapped.env).replace(next_obs=None)
    obs = jax.tree.map(np.zeros, env.observation_size, is_leaf=lambda x: isinstance(x, tuple))
    return Step(obs, np.zeros(env.action_size), 0.0, terminated=False, truncated=False)


def brax_step(obs: PyTree, action: Any, next_state: Any, *, time_limit: int | None = None) -> Step:
    """Returns the step that Brax just took.

    Brax's autoreset overwrites the final observation, so `next_obs` is not recorded: the buffer
    derives it, and the one step that hits a time limit starts no transition.

    Args:
        obs: `[E, ...]`, or without `E` for one env. The observation acted on.
        action: `[E, ...]`. The action taken.
        next_state: What `env.step` returned.
        time_limit: The env's `episode_length`, a Python int. Required for a MuJoCo Playground env
            under `jit`, or with `full_reset=True`. That option erases the truncation flag, so
            with it every end at the limit is a truncation.

    Raises:
        ValueError: If `time_limit` is required and missing.

    Examples:
        >>> from types import SimpleNamespace
        >>> state = SimpleNamespace(reward=1.0, done=1.0, info={"truncation": 1.0})
        >>> step = brax_step(np.zeros(27), np.zeros(8), state)
        >>> bool(step.terminated), bool(step.truncated)
        (False, True)
    """
    require("brax_step", next_state, "the State that a Brax env returned", "done")
    if time_limit is not None:
        time_limit = _arguments.integer("time_limit", time_limit)
    done = as_array(next_state.done) != 0
    info = next_state.info
    # Without Brax's EpisodeWrapper there is no time limit, and no such entry.
    limited = info.get("truncation", 0) != 0
    if "truncated" in info and "terminated" in info:  # gymnax's own limit.
        limited = limited | ((info["truncated"] != 0) & (info["terminated"] == 0))
    if "AutoResetWrapper_done_count" in info and "episode_metrics" in info:
        # An ended episode of length 0 means that the reset replaced the info, except for "steps".
        erased = done & (info["episode_metrics"]["length"] == 0)
        if time_limit is not None:
            limited = limited | (erased & (info["steps"] >= time_limit))
        elif isinstance(erased, jax.core.Tracer):
            raise ValueError(
                f"{_FLAG_ERASED} A traced state does not show whether the env has that option, "
                "so pass the env's episode_length to brax_step as time_limit."
            )
        elif erased.any():
            raise ValueError(
                f"{_FLAG_ERASED} Pass the env's episode_length to brax_step as time_limit."
            )
    truncated = done & limited
    return Step(obs, action, next_state.reward, done & ~truncated, truncated)
