"""A `StatefulBuffer`'s `add`, `extend` and `end_episodes`, for all envs or for `env_ids`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._external.store import Written
from jaxreplay._ops import inputs, write
from jaxreplay._ops.op import Op
from jaxreplay._schema import Shape
from jaxreplay._stateful.jumps import Jumps
from jaxreplay._stateful.rate import Ticket
from jaxreplay._stateful.runner import NO_SAMPLE, Runner
from jaxreplay._stateful.signals import entry_point, is_in_handler, uninterrupted
from jaxreplay._stateful.staging import Staged, Staging, StepBytes
from jaxreplay._stateful.tracing import EAGER, current_trace
from jaxreplay._step import PyTree, Step
from jaxreplay._xla import is_key

Envs = np.ndarray | None
"""`[n]` distinct envs, or `None` for all."""

_MAX_STAGED_BYTES = 2**26  # While another thread holds the state, as a save does.


class Adds:
    def __init__(self, runner: Runner, jumps: Jumps) -> None:
        self._runner = runner
        self._jumps = jumps
        self._env_shape = runner.executor.env_shape
        self._partial: dict[int, Staging] = {}  # By the number of envs.
        # A sampler of the user's may need to observe all envs together.
        self._serves_some = not runner.executor.sharding and "sampler" not in runner.state.entries

    def add(self, step: PyTree, mask: Any, env_ids: Any) -> None:
        runner, limiter = self._runner, self._runner.limiter
        envs = self._envs(env_ids)
        staging = runner.staging if envs is None else self._partial.get(len(envs))
        if len(runner.staged) >= (staging or runner.staging).capacity:
            self._make_room()
        packed = None
        if staging and not runner.leaves.has_leaves:
            packed = staging.try_pack(step, mask, envs)
        commit = packed and self._jumps.all_follow_on(packed, envs)
        is_free = not (limiter.rate or limiter.closed or runner.running or runner.lost)
        if packed and commit and is_free and current_trace(()) is EAGER:
            commit()  # Python runs no signal handler between its assignment and this `append`.
            runner.staged.append(packed)
        elif packed and (commit := commit or self._jumps.follows_on(packed, envs)):
            self._admit(lambda: (lambda: runner.stage(packed), commit), mask, self._shape(envs))
        else:
            self._add(step, mask, envs)

    @entry_point
    def _make_room(self) -> None:
        """Sends the waiting steps to the store, unless that means waiting for another thread."""
        runner = self._runner
        must = len(runner.staged) * runner.staging.nbytes > _MAX_STAGED_BYTES

        def flush() -> None:
            # A signal handler may have interrupted this thread's own save.
            if must or not (runner.is_held() or is_in_handler()):
                runner.flush()

        runner.retry(runner.locked, flush)

    @entry_point
    def _add(self, step: PyTree, mask: Any, envs: Envs) -> None:
        def prepare(step: Step, mask: Any) -> Callable[[], None]:
            return functools.partial(self._runner.stage, self._packed(step, mask, envs))

        self._write("step", step, mask, envs, self._shape(envs), prepare)

    @entry_point
    def extend(self, steps: PyTree, mask: Any, env_ids: Any) -> None:
        envs = self._envs(env_ids)

        def prepare(steps: Step, mask: Any) -> Callable[[], None]:
            return self._applying(write.extend, *self._widened(steps, mask, envs, 1))

        leading = inputs.length_of(self._runner.leaves.layout, steps), *self._shape(envs)
        self._write("steps", steps, mask, envs, leading, prepare)

    @entry_point
    def extend_recorded(self, steps: PyTree, mask: Any, had_hooks: bool, is_shuffled: bool) -> None:
        """Adds a dataset's steps as they are. It cuts at no jump, and waits for no `Rate`."""
        runner = self._runner
        steps, mask = inputs.steps(runner.leaves.layout, "source", steps, mask, mask.shape)
        ticket = Ticket(is_sampler=False)
        ticket.is_excused = True

        def commit(apply: Callable[..., None], written: Written) -> None:
            runner.limiter.check(ticket)
            if is_shuffled:
                runner.set_state(runner.executor.marked(runner.current_state(), True))
            apply(skips_hooks=had_hooks)
            written.commit()
            self._jumps.forget()
            runner.limiter.count_at_ratio(int(mask.sum()))

        def attempt() -> None:
            with runner.leaves.writing():
                written = runner.leaves.write(steps, mask, None, mask.shape)
                runner.locked(
                    commit, self._applying(write.extend, written.steps, mask, None), written
                )

        runner.retry(uninterrupted, attempt)
        runner.can_sample()  # Waits for the device, or blocks would pile up in memory.

    def _write(
        self, name: str, steps: PyTree, mask: Any, envs: Envs, leading: Shape, prepare: Any
    ) -> None:
        """`prepare(steps, mask)` returns what puts the steps in the state, under the lock."""
        runner = self._runner
        steps, mask = inputs.steps(runner.leaves.layout, name, steps, mask, leading)
        steps, remember = self._jumps.cut(steps, mask, envs, leading)

        def write() -> tuple[Callable[[], None], ...]:
            written = runner.leaves.write(steps, mask, envs, leading)
            return prepare(written.steps, mask), written.commit, remember

        self._admit(write, mask, leading)

    @entry_point
    def _admit(self, write: Callable[[], Any], mask: Any, leading: Shape) -> None:
        """Once the rate allows, calls `write`, and under the lock each function that it returns."""
        runner, limiter = self._runner, self._runner.limiter
        steps = 0
        if limiter.rate:
            steps = math.prod(leading) if mask is None else int(np.count_nonzero(np.asarray(mask)))

        def commit(ticket: Ticket, changes: Any) -> None:
            limiter.check(ticket)
            for change in changes:
                change()
            limiter.count_steps(steps)

        def attempt(ticket: Ticket) -> None:
            with runner.leaves.writing():
                limiter.check(ticket)  # Before any leaf is written in vain.
                uninterrupted(lambda: runner.locked(commit, ticket, write()))

        limiter.admit(functools.partial(runner.retry, attempt), runner.can_sample)

    def warm_up(self) -> None:
        runner, staging = self._runner, self._runner.staging
        staging.has_first = True  # Or the first step that has `first` would compile again.
        for adds in ([staging.masked], [staging.masked] * min(2, staging.capacity)):
            runner.retry(
                runner.locked, runner.send, runner.advance, staging, adds, 0, NO_SAMPLE, {}
            )
        self._jumps.warm_up()

    def _packed(self, step: Step, mask: Any, envs: Envs) -> Staged:
        step, mask, envs = self._widened(step, mask, envs, axis=0)
        if envs is None:
            return self._runner.staging.pack(step, mask)
        if len(envs) not in self._partial:
            packing = StepBytes(self._runner.shapes.layout.given, envs.shape, is_partial=True)
            self._partial[len(envs)] = Staging(packing)
        return self._partial[len(envs)].pack(step, mask, envs)

    @entry_point
    def end_episodes(self, mask: Any, terminated: Any, env_ids: Any) -> None:
        envs = self._envs(env_ids)
        terminated = inputs.one_or_each("terminated", terminated, self._shape(envs))
        mask = inputs.optional_mask(mask, self._shape(envs))
        remember = self._jumps.end_episodes(mask, envs)
        terminated, mask, envs = self._widened(terminated, mask, envs, 0)
        end = self._applying(write.end_episodes, mask, terminated, envs)
        self._runner.retry(self._runner.locked, lambda: (end(), remember()))

    def _envs(self, env_ids: Any) -> Envs:
        return None if env_ids is None else inputs.env_ids(env_ids, *self._env_shape)

    def _shape(self, envs: Envs) -> Shape:
        return self._env_shape if envs is None else envs.shape

    def _applying(self, op: Op, first: Any, second: Any, envs: Envs) -> Callable[..., None]:
        args = self._runner.to_store_devices((first, second))
        if envs is None:
            return functools.partial(self._runner.apply, op, *args)
        return functools.partial(self._runner.apply, write.ON_SOME_ENVS[op], envs, *args)

    def _widened(self, tree: PyTree, mask: Any, envs: Envs, axis: int) -> tuple[PyTree, Any, Envs]:
        """Pads the env axis with masked envs: to a power of two, so that few shapes compile, or to
        all envs if that is not many more."""
        if envs is None:
            return tree, mask, None
        width = 1 << max(len(envs) - 1, 0).bit_length()
        places: Any = slice(len(envs))
        if not self._serves_some or 4 * width > self._env_shape[0]:
            (width,), places, widened = self._env_shape, envs, None
        elif width == len(envs):
            return tree, mask, envs
        else:
            others = np.setdiff1d(np.arange(width, dtype=envs.dtype), envs)
            widened = np.concatenate([envs, others])[:width]
        at = (slice(None),) * axis + (places,)

        def pad(x: Any) -> Any:
            shape = (*x.shape[:axis], width, *x.shape[axis + 1 :])
            if is_key(x):
                return jnp.zeros(shape, x.dtype).at[at].set(x)
            (padded := np.zeros(shape, x.dtype))[at] = x
            return padded

        mask = np.ones(jax.tree.leaves(tree)[0].shape[: axis + 1], bool) if mask is None else mask
        return jax.tree.map(pad, tree), pad(mask), widened
