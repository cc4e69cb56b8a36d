"""Checks what a runner produced, so that no buffer is timed while it returns nonsense."""

import math
from typing import Any

import jax
import numpy as np

from benchmarks.data import POOL, Stream

_NAMES = {"obs": ("obs", "observations"), "action": ("action", "actions", "act"), "mask": ("mask",)}


class WrongOutput(Exception):
    pass


def finite(tree: Any) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not np.isfinite(np.asarray(leaf)).all():
            raise WrongOutput(f"{jax.tree_util.keystr(path) or 'its result'} is not finite")


def distinct(rows: np.ndarray, among: int) -> None:
    """At least half as many as uniform draws give. Priorities and recency cost less than that."""
    found, expected = len(np.unique(rows, axis=0)), -among * math.expm1(-len(rows) / among)
    if found < max(expected / 2, 1):
        raise WrongOutput(f"{len(rows):,} rows have only {found:,} distinct steps")


def batch(stream: Stream, tree: Any) -> None:
    """Its values are finite, its rows are steps of `stream`, and enough of them are distinct."""
    finite(tree)
    leaves = [
        (jax.tree_util.keystr(path[-1:], simple=True), np.asarray(x))
        for path, x in jax.tree.leaves_with_path(tree)
    ]
    obs, action, mask = (
        next((x for n, x in leaves if n in names), None) for names in _NAMES.values()
    )
    if obs is None or action is None:
        raise WrongOutput("its batch has no observations or no actions")
    steps = stream.host_pool
    shape, action = steps["obs"].shape[2:], action.reshape(-1, action.shape[-1])
    obs = obs.reshape(len(action), -1, *shape)[:, -1]  # The newest frame of any stack.
    if mask is not None:
        if mask.mean() < 0.5:
            raise WrongOutput("most of its rows are masked")
        obs, action = obs[mask.ravel()], action[mask.ravel()]
    # An action starts with its time, and its other numbers show its env.
    envs = {
        x.tobytes(): i % stream.num_envs
        for i, x in enumerate(steps["action"][..., 1:].reshape(-1, 5))
    }
    env = np.array([envs.get(x.tobytes(), -1) for x in action[:, 1:]])
    at = action[:, 0].astype(int) % POOL, env
    if not (np.array_equal(obs, steps["obs"][at]) and (action == steps["action"][at])[:, 1:].all()):
        raise WrongOutput("some of its rows are no stored steps")
    distinct(action, stream.num_envs * min(stream.steps, stream.length, stream.episode))


def chunks(stream: Stream, found: dict[str, Any]) -> None:
    """Like `batch`, for two observations and the actions from the second on."""
    batch(stream, {"obs": found["obs"], "action": found["action"][:, 0]})
    if np.mean(np.diff(found["action"][..., 0]) == 1) < 0.5:  # Time starts again at each run.
        raise WrongOutput("its actions do not follow each other")
