"""A `StatefulBuffer`'s `add`, `extend` and `end_episodes`, for all envs or for `env_ids`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._external.offload import OffloadedLeaves, Prepared
from jaxreplay._ops import inputs, write
from jaxreplay._ops.op import Op
from jaxreplay._state import State
from jaxreplay._stateful.rate import Limiter
from jaxreplay._stateful.runner import Runner
from jaxreplay._stateful.signals import entry_point
from jaxreplay._stateful.staging import Packing, Staged, Staging
from jaxreplay._stateful.tracing import EAGER, current_trace
from jaxreplay._step import PyTree, Step
from jaxreplay._xla import is_key

Envs = np.ndarray | None
"""`[n]` distinct envs, or `None` for all."""


class Adds:
    def __init__(self, runner: Runner, limiter: Limiter) -> None:
        self._runner = runner
        self._limiter = limiter
        self._env_shape = runner.executor.env_shape
        self._partial: dict[int, Staging] = {}  # By the number of envs.
        # A sampler of the user's may need to observe all envs together.
        self._serves_some = not runner.executor.sharding and "sampler" not in runner.state.entries

    def add(self, step: PyTree, mask: Any, env_ids: Any) -> None:
        runner = self._runner
        envs = self._envs(env_ids)
        staging = runner.staging if envs is None else self._partial.get(len(envs))
        if len(runner.staged) >= (staging or runner.staging).capacity:
            runner.query(lambda *_: None)  # Sends the waiting steps to the store.
        packed = staging.try_pack(step, mask, envs) if staging and not runner.external else None
        is_free = not (self._limiter.rate or self._limiter.closed or runner.running or runner.lost)
        if packed and is_free and current_trace(()) is EAGER:
            runner.staged.append(packed)
        else:
            self._add(step, mask, envs, packed)

    @entry_point
    def _add(self, step: PyTree, mask: Any, envs: Envs, packed: Staged | None) -> None:
        runner = self._runner
        leading = self._env_shape if envs is None else envs.shape
        if not packed:
            step, mask = inputs.steps(runner.user_layout, "step", step, mask, leading)

        def stage() -> None:
            if not runner.external:
                return runner.stage(packed or self._packed(step, mask, envs))
            prepared = self._prepared(step, mask, envs, leading)
            add = self._packed(prepared.steps, mask, envs)
            prepared.write()
            runner.stage(add)
            prepared.advance()

        self._when_allowed(stage, mask, leading, flush=False)

    def _packed(self, step: Step, mask: Any, envs: Envs) -> Staged:
        step, mask, envs = self._widened(step, mask, envs, axis=0)
        if envs is None:
            return self._runner.staging.pack(step, mask)
        if len(envs) not in self._partial:
            packing = Packing(self._runner.layout.given, envs.shape, is_partial=True)
            self._partial[len(envs)] = Staging(packing)
        return self._partial[len(envs)].pack(step, mask, envs)

    @entry_point
    def extend(self, steps: PyTree, mask: Any, env_ids: Any) -> None:
        runner = self._runner
        envs = self._envs(env_ids)
        layout = runner.user_layout
        leading = (
            inputs.length_of(layout, steps),
            *(self._env_shape if envs is None else envs.shape),
        )
        steps, mask = inputs.steps(layout, "steps", steps, mask, leading)

        def extend() -> None:
            prepared = self._prepared(steps, mask, envs, leading) if runner.external else None
            self._apply(
                write.extend, *self._widened(prepared.steps if prepared else steps, mask, envs, 1)
            )
            if prepared:
                prepared.advance()
                prepared.write()

        self._when_allowed(extend, mask, leading, flush=True)

    @entry_point
    def end_episodes(self, mask: Any, terminated: Any, env_ids: Any) -> None:
        envs = self._envs(env_ids)
        shape = self._env_shape if envs is None else envs.shape
        terminated = inputs.one_or_each("terminated", terminated, shape)
        terminated, mask, envs = self._widened(
            terminated, inputs.optional_mask(mask, shape), envs, 0
        )
        self._runner.mutate(lambda *_: self._apply(write.end_episodes, mask, terminated, envs))

    def _envs(self, env_ids: Any) -> Envs:
        return None if env_ids is None else inputs.env_ids(env_ids, *self._env_shape)

    def _apply(self, op: Op, first: Any, second: Any, envs: Envs) -> None:
        if envs is None:
            self._runner.apply(op, first, second)
        else:
            self._runner.apply(write.ON_SOME_ENVS[op], envs, first, second)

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

    def _prepared(self, steps: Step, mask: Any, envs: Envs, leading: Any) -> Prepared:
        external = self._runner.external
        assert isinstance(external, OffloadedLeaves)
        envs = np.arange(external.layout.ring.num_envs) if envs is None else envs
        return external.prepare(steps, mask, envs, leading)

    def _when_allowed(self, work: Callable[[], None], mask: Any, shape: Any, flush: bool) -> None:
        """Runs `work` atomically, and counts its steps, once the rate allows."""
        limiter = self._limiter
        steps = 0
        if limiter.rate:
            steps = int(np.prod(shape) if mask is None else np.count_nonzero(np.asarray(mask)))

        def attempt(runner: Runner, _: State) -> bool:
            if is_allowed := limiter.allows_adding():
                work()
                limiter.count(steps=steps)
            return is_allowed

        deadline = limiter.deadline()
        while not self._runner.mutate(attempt, flush=flush):
            limiter.wait(deadline)
