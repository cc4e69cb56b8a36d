"""Functions that rewrite an episode when it finishes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay import _arguments
from jaxreplay._arrays.control import for_each_item
from jaxreplay._arrays.indexing import iota, take, zero_unless
from jaxreplay._parts import Option, Reader
from jaxreplay._schema import Schema
from jaxreplay._step import Step, StepId, run_from
from jaxreplay._store import Layout, Sheets, Store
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
        self._accept(_arguments.function, "fn")
        self._accept(_arguments.integer, "max_length")

    def _changes(self, schema: Schema, steps: Step, mask: Array) -> dict[str, Any]:
        """The leaves that `fn` gives new values, with `None` for the others."""
        old = {n: jax.tree.leaves(getattr(steps, n)) for n in WRITABLE if n in schema.fields}
        result = schema.check(f"{self!r}'s result", self.fn(steps, mask), mask.shape)
        pairs = {n: zip(jax.tree.leaves(getattr(result, n)), old[n], strict=True) for n in old}
        return {n: [None if new is was else new for new, was in pairs[n]] for n in old}

    def _arrange(self, layout: Layout) -> Layout:
        layout.schema.require("on_episode_end", "obs")
        store = jax.eval_shape(lambda: Store.zeros(layout))
        jax.eval_shape(self._on_episode_end, store, store.size)  # So that a wrong `fn` fails now.
        # Step by step, so that it sees its episode before later steps overwrite it.
        return layout.replace(finished_only=True, longest_write=1)

    def _on_episode_end(self, store: Store, steps: Array) -> Store:
        steps = jnp.minimum(steps, self.max_length)
        first = store.ago(steps).step

        def visit(sheets: Sheets, env: Array, _: Array, live: Array) -> Sheets:
            now = store.with_sheets(sheets)
            id = run_from(StepId(env, take(first, env)), self.max_length)
            mask = iota(id.env.shape, 1) < take(steps, env)[:, None]
            episodes = zero_unless(mask, Reader(now).at(id, raw=True).data)
            values = jax.vmap(lambda *x: self._changes(store.layout.schema, *x))(episodes, mask)
            return now.overwrite(id, mask & live[:, None], values).tables["steps"]

        chunk = max(1, min(len(steps), _STEPS_AT_ONCE // self.max_length))
        ended = (steps > 0).astype(jnp.int32)
        sheets, done = for_each_item(ended, chunk, visit, store.tables["steps"])
        return store.with_sheets(sheets).replace(size=after(store.size, done))
