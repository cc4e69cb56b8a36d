"""Noticing an env whose stacks are not those that `Frames` rebuilds."""

import warnings
from typing import Any

import jax
import numpy as np

from jaxreplay._options.frames import Frames
from jaxreplay._step import Step

_LOST_LIFE = "If its stack runs on through a lost life, use pad=None, or Frames() for whole stacks."


class StackWatch:
    """Compares the padding of each episode's first stack with `Frames.pad`, and warns once."""

    def __init__(self, frames: Frames | None, envs: tuple[int, ...], opens: bool) -> None:
        self._frames = frames
        self.watching = bool(frames and frames.stacked_input and frames.pad)
        self._opens = np.full(envs, opens)  # Whether each env's next step opens an episode.

    def set_opens(self, opens: Any, mask: Any = None) -> None:
        self._opens = np.where(True if mask is None else np.asarray(mask, bool), opens, self._opens)

    def see(self, step: Step, mask: Any, envs: Any = ..., *, stacklevel: int) -> None:
        """Looks at a checked step for `envs`, an index into the env axis."""
        flags = step.terminated, step.truncated, step.first
        terminated, truncated, first = (np.asarray(False if x is None else x) for x in flags)
        live, before = np.asarray(True if mask is None else mask), self._opens[envs]
        if (opens := live & (before | first)).any():
            for leaf in jax.tree.leaves(step.obs):
                self._compare(np.asarray(leaf)[opens], stacklevel + 2)
        self._opens[envs] = np.where(live, terminated | truncated, before)

    def _compare(self, stacks: np.ndarray, stacklevel: int) -> None:
        frames = self._frames
        assert frames
        stack = np.moveaxis(stacks, frames._stack_axis(stacks.ndim - 2), 0)
        older, newest = stack[:-1], np.broadcast_to(stack[-1], stack[:-1].shape)
        fits = {"repeat": older.tobytes() == newest.tobytes(), "zero": not older.any()}
        if self.watching and not fits[str(frames.pad)]:
            self.watching = False
            fixes = [f'Use pad="{pad}".' for pad in fits if fits[pad]] + [_LOST_LIFE]
            warnings.warn(
                f"At an episode's start the env's stack is not padded as {frames!r} rebuilds it, "
                f"so samples hold stacks that the policy never saw. {fixes[0]}",
                stacklevel=stacklevel,
            )
