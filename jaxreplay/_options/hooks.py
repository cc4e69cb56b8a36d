"""Functions that rewrite an episode when it finishes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay import _arguments
from jaxreplay._arrays.control import for_each_item
from jaxreplay._arrays.indexing import iota, take, unsigned, zero_unless
from jaxreplay._config import Config
from jaxreplay._step import Step, StepId, run_from
from jaxreplay._store.reader import Reader
from jaxreplay._store.schema import Schema
from jaxreplay._store.store import Store, StoreState
from jaxreplay._store.table import Arrays
from jaxreplay._xla import after

WRITABLE = ("reward", "action", "extras")
_STEPS_AT_ONCE = 512


@dataclasses.dataclass(frozen=True, repr=False)
class EpisodeHook(Config):
    """Rewrites `reward`, `action` or `extras` of an episode when it ends or is cut.

    Attributes:
        fn: `fn(steps, mask)` gets the episode's last stored steps as a `Step` with leaves
            `[max_length, ...]`, oldest first and then padded, with raw single-frame observations.
            It returns a `Step` of the same shapes, of which only those three fields are stored.
        max_length: The most steps that `fn` sees. Earlier ones stay as they are.

    Examples:
        >>> from jaxreplay import Buffer
        >>> def share(steps, mask):
        ...     return steps.replace(reward=mask * steps.reward.sum() / mask.sum())
        >>> buffer = Buffer(2, on_episode_end=(EpisodeHook(share, max_length=10),))
        >>> steps = Step(obs=[0, 1], reward=[0.0, 6.0], terminated=[False, True])
        >>> state = buffer.extend(buffer.init(Step(obs=0, reward=0.0)), steps)
        >>> buffer.contents(state).data.reward.tolist()
        [3.0, 3.0]
    """

    fn: Callable[[Step, Array], Step]
    max_length: int

    def __post_init__(self) -> None:
        _arguments.function("fn", self.fn)
        self._set(max_length=_arguments.integer("max_length", self.max_length))

    def _changes(self, schema: Schema, steps: Step, mask: Array) -> dict[str, Any]:
        """The leaves that `fn` gives new values, with `None` for the others."""
        name, before = f"{self!r}'s result", jax.tree.map(lambda x: x, steps)
        result = schema.check(name, self.fn(steps, mask), mask.shape)
        return {
            field: [
                None if new is old else new
                for old, new in zip(
                    *(jax.tree.leaves(getattr(s, field)) for s in (before, result)), strict=True
                )
            ]
            for field in WRITABLE
            if field in schema.fields
        }

    def _check(self, schema: Schema) -> None:
        """Traces `fn` once, so that a wrong one fails at `init`."""

        def trace() -> None:
            mask = jnp.zeros(self.max_length, bool)
            fields = {name: field.zeros(mask.shape) for name, field in schema.recorded}
            flags = dict.fromkeys({"terminated", "truncated", *schema.required_flags}, mask)
            self._changes(schema, Step(**fields, **flags), mask)

        jax.eval_shape(trace)

    def _run(self, store: Store, state: StoreState, steps: Array) -> StoreState:
        """Runs on the `steps[e]` newest steps of each env that has any."""
        steps = jnp.minimum(steps, self.max_length)
        first = state.cursor.count - unsigned(steps)

        def visit(arrays: Arrays, env: Array, _: Array, live: Array) -> Arrays:
            now = state.with_steps(arrays)
            id, reader = (
                run_from(StepId(env, take(first, env)), self.max_length),
                Reader(store, now),
            )
            mask = iota(id.env.shape, 1) < take(steps, env)[:, None]
            episodes = zero_unless(mask, reader.steps(reader.row(id)))
            values = jax.vmap(lambda *x: self._changes(store.schema, *x))(episodes, mask)
            return store.overwrite(now, id, mask & live[:, None], values).arrays["steps"]

        chunk = max(1, min(store.ring.num_envs, _STEPS_AT_ONCE // self.max_length))
        arrays, done = for_each_item(
            (steps > 0).astype(jnp.int32), chunk, visit, state.arrays["steps"]
        )
        return state.with_steps(arrays)._replace(size=after(state.size, done))
