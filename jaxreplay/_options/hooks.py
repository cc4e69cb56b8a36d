"""Functions that rewrite an episode when it finishes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay import _arguments
from jaxreplay._arrays.control import for_each_item
from jaxreplay._arrays.indexing import iota, take, zero_unless
from jaxreplay._parts.part import Option
from jaxreplay._parts.reader import Reader
from jaxreplay._step import Step, StepId, run_from
from jaxreplay._store.layout import Layout
from jaxreplay._store.schema import Schema
from jaxreplay._store.store import Store
from jaxreplay._store.table import Sheets
from jaxreplay._xla import after

WRITABLE = ("reward", "action", "extras")
_STEPS_AT_ONCE = 512


class EpisodeHook(Option):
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

    def _arrange(self, layout: Layout) -> Layout:
        schema = layout.schema
        schema.require("on_episode_end", "obs")

        def trace() -> None:
            mask = jnp.zeros(self.max_length, bool)
            fields = {name: field.zeros(mask.shape) for name, field in schema.recorded}
            flags = dict.fromkeys({"terminated", "truncated", *schema.required_flags}, mask)
            self._changes(schema, Step(**fields, **flags), mask)

        jax.eval_shape(trace)  # So that a wrong `fn` fails at `init`.
        # Step by step, so that it sees its episode before later steps overwrite it.
        return layout.replace(finished_only=True, longest_write=1)

    def _on_episode_end(self, store: Store, steps: Array) -> Store:
        steps = jnp.minimum(steps, self.max_length)
        first = store.ago(steps).step

        def visit(sheets: Sheets, env: Array, _: Array, live: Array) -> Sheets:
            now = store.with_steps(sheets)
            id = run_from(StepId(env, take(first, env)), self.max_length)
            mask = iota(id.env.shape, 1) < take(steps, env)[:, None]
            episodes = zero_unless(mask, Reader(now).at(id, raw=True).data)
            values = jax.vmap(lambda *x: self._changes(store.layout.schema, *x))(episodes, mask)
            return now.overwrite(id, mask & live[:, None], values).tables["steps"]

        chunk = max(1, min(len(steps), _STEPS_AT_ONCE // self.max_length))
        ended = (steps > 0).astype(jnp.int32)
        sheets, done = for_each_item(ended, chunk, visit, store.tables["steps"])
        return store.with_steps(sheets).replace(size=after(store.size, done))
