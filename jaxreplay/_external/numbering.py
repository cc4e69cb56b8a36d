"""Numbers the frames of new steps on the host, so that each distinct one is kept once.

Two frames get the same number exactly where `FrameLayout.append` would find them equal. The device
compares the numbers in their place, and so stores and evicts what it would without `Offload`.
"""

import functools
import operator
from typing import Any, NamedTuple

import numpy as np

from jaxreplay._store import FrameLayout

Stacks = list[np.ndarray]
"""For each leaf, the bytes `[R, frames, nbytes]` of `R` observations, oldest frame first."""

ZEROS = -1
"""The number of a frame that only pads a stack."""


class Position(NamedTuple):
    """Where the numbering of some envs stands. Each array is `[n, ...]`.

    Attributes:
        count: The frames so far.
        run: Twice the number of the first frame in the newest run, plus 1 if zeros precede it.
        newest: The observation that each env added last, if frames are compared.
    """

    count: np.ndarray  # type: ignore[assignment]
    run: np.ndarray
    newest: Stacks

    def of(self, envs: np.ndarray) -> "Position":
        return Position(self.count[envs], self.run[envs], [x[envs] for x in self.newest])

    def assign(self, envs: np.ndarray, other: "Position") -> None:
        for ours, theirs in zip(
            (*self[:2], *self.newest), (*other[:2], *other.newest), strict=True
        ):
            ours[envs] = theirs


def number(
    frames: FrameLayout | None, position: Position, env: np.ndarray, observed: list[Stacks]
) -> tuple[np.ndarray, np.ndarray]:
    """Advances `position` by `R` steps, which are sorted by their `env` and then by time.

    `observed` has their `obs`, and their `next_obs` if it is recorded. Without `frames`, none is
    compared. Returns the numbers `[R, len(observed), width]`, and which of those frames are new.
    """
    width = frames.width if frames else 1
    is_first: Any = slice(None)
    is_last: Any = slice(None)
    if has_runs := len(env) > 1 and (env[1:] == env[:-1]).any():  # In `add` it has none.
        is_first = np.append(True, env[1:] != env[:-1])
        is_last = np.append(is_first[1:], True)
    written = np.full((len(env), len(observed)), width)
    starts = np.ones(written.shape, bool)
    zeros = np.zeros(written.shape, bool)
    count = position.count[env]
    if frames:
        previous = []
        for newest, last in zip(position.newest, observed[-1], strict=True):
            previous.append(
                np.concatenate([last[:1], last[:-1]]) if has_runs else np.empty_like(last)
            )
            previous[-1][is_first] = newest[env[is_first]]
            newest[env[is_last]] = last[is_last]
        has_none = (count == 0) & is_first if has_runs else count == 0
        _compare(frames, previous, observed, has_none, written, starts, zeros)

    stop = written.cumsum(1)
    if has_runs:
        before = stop[:, -1].cumsum() - stop[:, -1]
        count += before - before[is_first][is_first.cumsum() - 1]
    stop += count[:, None]
    position.count[env[is_last]] = stop[is_last, -1]
    back = np.arange(width - 1, -1, -1)
    numbers = stop[..., None] - 1 - back
    if width > 1:
        run = 2 * (stop - written) + zeros
        run[:, 0] = np.where(starts[:, 0], run[:, 0], position.run[env])
        starts[is_first, 0] = True
        run = run.ravel()[np.maximum.accumulate(starts.ravel() * np.arange(run.size))]
        run = run.reshape(stop.shape)
        position.run[env[is_last]] = run[is_last, -1]
        padding = np.where(run & 1, ZEROS, run >> 1)[..., None]
        numbers = np.where(numbers < (run >> 1)[..., None], padding, numbers)
    return numbers, back < written[..., None]


def _compare(
    frames: FrameLayout,
    previous: Stacks,
    observed: list[Stacks],
    has_none: np.ndarray,
    written: np.ndarray,
    starts: np.ndarray,
    zeros: np.ndarray,
) -> None:
    """Fills in the last three arguments, as `FrameLayout._plan` does."""

    def same(a: Stacks, b: Stacks) -> np.ndarray:
        return functools.reduce(
            operator.and_, ((x == y).all((1, 2)) for x, y in zip(a, b, strict=True))
        )

    def shifted(old: Stacks, new: Stacks) -> np.ndarray:  # An unstacked leaf has one frame.
        return same([x[:, 1:] for x in old], [x[:, :-1] for x in new])

    obs = observed[0]
    starts[:, 0] = has_none | ~(same if frames.has_next_obs else shifted)(previous, obs)
    if frames.width > 1 and starts[:, 0].any():
        zeros[:, 0] = ~np.any([x[:, :-1].any((1, 2)) for x in obs], axis=0)
        written[zeros[:, 0] | shifted(obs, obs), 0] = 1
    written[~starts[:, 0], 0] = not frames.has_next_obs
    if frames.has_next_obs and frames.width > 1:
        starts[:, 1] = ~shifted(obs, observed[1])
        written[~starts[:, 1], 1] = 1
