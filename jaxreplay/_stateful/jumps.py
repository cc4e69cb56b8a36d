"""Finds the steps that do not follow on from their env's previous step, on the host."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay._external.references import is_reference
from jaxreplay._ops import read
from jaxreplay._schema import Shape
from jaxreplay._stateful.runner import Runner
from jaxreplay._stateful.staging import Staged
from jaxreplay._step import Step
from jaxreplay._warnings import warn
from jaxreplay._xla import to_numpy

_SMALL_BYTES = 4000
_RECALLED = 3  # Steps: the newest may be an episode's first, which is compared with nothing.

Commit = Callable[[], None]


def _nothing() -> None:
    pass


class _Steps(NamedTuple):
    """`[T, n]` arrays. The bytes of a leaf of an observation are one element."""

    obs: list[np.ndarray]
    next_obs: list[np.ndarray]
    first: np.ndarray
    ends: np.ndarray
    mask: np.ndarray


class Jumps:
    """Remembers three things of each env: its last `next_obs`, whether its episode is open, and
    whether the last step that was compared followed on.

    Attributes:
        applies: Whether anything is compared.
        may_be_stale: Whether a function from `replay.jit` has run, which may have added steps.
    """

    def __init__(self, runner: Runner, mode: str | None) -> None:
        self._runner = runner
        self._cuts_all = mode == "cut"
        self._has_warned = False
        self.may_be_stale = False
        layout = runner.leaves.layout
        if mode == "cut":
            layout.given.require('jumps="cut"', "next_obs")
        recorded = layout.given.fields.get("next_obs")
        sizes = {i: x.nbytes for i, x in enumerate(recorded.leaves if recorded else ()) if x.nbytes}
        self._sizes = {i: n for i, n in sizes.items() if n < _SMALL_BYTES} or sizes
        matters = mode == "cut" or (mode is None and runner.executor.spec.reads_several_steps)
        self.applies = matters and bool(sizes)
        envs = (runner.executor.env_shape or (1,))[0] * self.applies
        self._next_obs = [np.zeros(envs, f"V{size}") for size in self._sizes.values()]
        self._newer: list[bytes] = []  # From `all_follow_on`, and not yet copied into those.
        self._flags = bytearray(3 * envs)
        self._is_open, self._followed, self._is_known = np.ndarray((3, envs), bool, self._flags)
        self._all = _bits(b"\1" * envs)
        step, mask, _ = runner.staging.cells
        self._obs_cells = [self._compared(x) for x in (step.obs, step.next_obs) if self.applies]
        self._flag_cells = operator.itemgetter(step.first, step.terminated, step.truncated, mask)

    def forget(self, is_empty: bool = False) -> None:
        """The state was replaced. An env's newest steps are read from it at the env's next add."""
        self._is_open[:] = self._followed[:] = False
        self._is_known[:] = is_empty

    def end_episodes(self, mask: Any, envs: np.ndarray | None) -> Commit:
        if not self.applies:
            return _nothing
        ended = np.arange(len(self._is_open)) if envs is None else envs
        ended = ended if mask is None else ended[np.ravel(mask)]
        return lambda: self._is_open.__setitem__(ended, False)

    def cut(
        self, steps: Step, mask: Any, envs: np.ndarray | None, leading: Shape
    ) -> tuple[Step, Commit]:
        """Returns valid steps, which have the `leading` axes, with `first` at each jump to cut.

        Call the function under the lock, if and only if the steps get in.
        """
        if not self.applies:
            return steps, _nothing
        at = slice(None) if envs is None else envs
        obs, next_obs = (self._compared(x) for x in (steps.obs, steps.next_obs))
        if not self._cuts_all and any(isinstance(x, jax.Array) for x in obs + next_obs):
            return steps, lambda: self._is_open.__setitem__(at, False)
        block = self._block(steps, obs, next_obs, mask, len(self._is_open[at]))
        if not self._is_known[at].all():
            self._recall(at)
        cuts, commit = self._follow(block, at)
        if cuts.any() and self.may_be_stale:
            self._recall(at)
            cuts, commit = self._follow(block, at)
        if not cuts.any():
            return steps, commit
        if not (self._cuts_all or self._has_warned):
            self._has_warned = True
            env = np.arange(len(self._is_open))[at][cuts.any(0)][0]
            warn(
                f"A step of env {env} has an obs that is not the next_obs before it, in an open "
                "episode, as after a reset or steps that were left out. The episode is truncated "
                'at each such jump. Pass StatefulBuffer jumps="cut" or jumps="keep" to choose.'
            )
        return steps.replace(first=(block.first | cuts).reshape(leading)), commit

    def follows_on(self, add: Staged, envs: np.ndarray | None) -> Commit | None:
        """Like `cut` for a packed add, or `None` if that needs more than the commit."""
        at = slice(None) if envs is None else envs
        shape = 1, len(self._is_open if envs is None else envs)
        flags = (np.ndarray(shape, bool, x) for x in self._flag_cells(add.cells))
        first, terminated, truncated, mask = flags
        obs, next_obs = (self._as_leaves([add.cells[i] for i in x], shape) for x in self._obs_cells)
        cuts, commit = self._follow(_Steps(obs, next_obs, first, terminated | truncated, mask), at)
        return None if cuts.any() or not self._is_known[at].all() else commit

    def all_follow_on(self, add: Staged, envs: np.ndarray | None) -> Commit | None:
        """The usual case of `follows_on`: every env adds a step, and none jumps.

        Its commit is a single statement, so it needs no lock. A flag has a byte for each env.
        """
        if not self.applies or envs is not None:
            return None if self.applies else _nothing
        cells, everyone, n = add.cells, self._all, len(self._is_open)
        first, terminated, truncated, mask = map(_bits, self._flag_cells(cells))
        flags = _bits(self._flags)
        if mask & flags >> 16 * n != everyone:  # Some are masked, or not known.
            return None
        compared = flags & everyone & ~first
        previous = self._newer or [x.tobytes() for x in self._next_obs]
        for i, old, size in zip(self._obs_cells[0], previous, self._sizes.values(), strict=True):
            if cells[i] != old:  # As after an episode's end.
                pair = (np.ndarray((n, size), np.uint8, x) for x in (cells[i], old))
                if _bits(np.not_equal(*pair).any(1).tobytes()) & compared:
                    return None
        flags = (flags | compared << 8 * n | everyone) ^ (terminated | truncated)
        new = flags.to_bytes(3 * n, "little"), [cells[i] for i in self._obs_cells[1]]

        def commit() -> None:
            self._flags[:], self._newer = new

        return commit

    def warm_up(self) -> None:
        if self.applies:
            self._recall(np.zeros(0, int))

    def _compared(self, obs: Any) -> list[Any]:
        leaves = jax.tree_util.tree_leaves(obs, is_reference)
        return [leaves[i] for i in self._sizes]

    def _as_leaves(self, buffers: Sequence[Any], shape: Shape) -> list[np.ndarray]:
        pairs = zip(buffers, self._sizes.values(), strict=True)
        return [np.ndarray(shape, f"V{size}", x) for x, size in pairs]

    def _block(self, steps: Step, obs: list[Any], next_obs: list[Any], mask: Any, n: int) -> _Steps:
        flat = [[to_numpy(x).tobytes() for x in leaves] for leaves in (obs, next_obs)]
        shape = len(flat[0][0]) // max(n * self._next_obs[0].itemsize, 1), n
        both = self._as_leaves(flat[0], shape), self._as_leaves(flat[1], shape)
        first, terminated, truncated, mask = (
            np.full(shape, default) if x is None else np.asarray(x).reshape(shape)
            for x, default in zip(
                (steps.first, steps.terminated, steps.truncated, mask),
                (False, False, False, True),
                strict=True,
            )
        )
        return _Steps(*both, first, terminated | truncated, mask)

    def _follow(self, steps: _Steps, at: Any) -> tuple[np.ndarray, Commit]:
        """Returns which of the steps to cut before, and what remembers them."""
        with self._runner.lock:
            for known, newer in zip(self._next_obs, self._newer, strict=False):
                known[:] = np.ndarray(known.shape, known.dtype, newer)
            self._newer = []
        follows, next_obs = np.ones_like(steps.mask), []
        for known, obs, new in zip(self._next_obs, steps.obs, steps.next_obs, strict=True):
            previous, last = _latest(known[at], new, steps.mask)
            follows &= obs == previous
            next_obs.append(last)
        was_open, is_open = _latest(self._is_open[at], ~steps.ends, steps.mask)
        is_compared = (was_open & steps.mask) > steps.first
        trusted, followed = _latest(self._followed[at], follows, is_compared)
        jumps = is_compared > follows

        def commit() -> None:
            self._is_open[at], self._followed[at] = is_open, followed
            for known, last in zip(self._next_obs, next_obs, strict=True):
                known[at] = last

        return jumps if self._cuts_all else jumps & trusted, commit

    def _recall(self, at: Any) -> None:
        """Reads the newest steps of these envs from the state, where it has any."""
        runner = self._runner

        def newest() -> Any:
            steps, mask = runner.apply(read.newest, count=_RECALLED)
            observed = [self._compared(x) for x in (steps.obs, steps.next_obs)]
            return steps, observed, mask, runner.leaves.lease(observed)

        steps, observed, mask, lease = runner.retry(runner.locked, newest)
        obs, next_obs = lease.resolve(observed, stacks=runner.leaves.layout.takes_stacks)
        block = self._block(steps, obs, next_obs, mask, len(self._is_open))
        block = jax.tree.map(lambda x: x[:, at], block)
        self._is_open[at] &= ~block.mask.any(0)
        self._follow(block, at)[1]()
        self._is_known[at] = True


def _bits(flags: bytes | bytearray) -> int:
    return int.from_bytes(flags, "little")


def _latest(before: np.ndarray, values: np.ndarray, mask: np.ndarray) -> tuple[Any, np.ndarray]:
    """Of `[T, n]` values, each env's latest in `mask`: before each step, and after all of them."""
    if len(values) == 1:
        return before, np.where(mask[0], values[0], before)
    rows = np.arange(len(values) + 1)[:, None]
    latest = np.maximum.accumulate(rows * np.insert(mask, 0, True, 0))
    found = np.take_along_axis(np.concatenate([before[None], values]), latest, 0)
    return found[:-1], found[-1]
