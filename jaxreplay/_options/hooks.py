"""Functions that rewrite an episode when it finishes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay import _arguments
from jaxreplay._arrays.control import for_each_item
from jaxreplay._arrays.indexing import iota, take, zero_unless
from jaxreplay._config import Config
from jaxreplay._schema import Schema
from jaxreplay._step import Step, StepId, run_from
from jaxreplay._store import BackingArrays, Store
from jaxreplay._xla import after
from jaxreplay.custom import Reader

WRITABLE = ("reward", "action", "extras")
_STEPS_AT_ONCE = 512


class EpisodeHook(Config):
    """Rewrites `reward`, `action` or `extras` of an episode when it ends.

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
        self._validate(_arguments.function, "fn")
        self._validate(_arguments.integer, "max_length")


def run_hook(hook: EpisodeHook, store: Store, steps: Array) -> Store:
    """Rewrites each env's `steps[e]` newest steps, which have just become a finished episode."""
    steps = jnp.minimum(steps, hook.max_length)
    first = store.ago(steps).step

    def visit(arrays: BackingArrays, env: Array, _: Array, ended: Array) -> BackingArrays:
        now = store.with_table("steps", arrays)
        id = run_from(StepId(env, take(first, env)), hook.max_length)
        mask = iota(id.env.shape, 1) < take(steps, env)[:, None]
        episodes = zero_unless(mask, Reader(now).at(id, raw=True).data)
        values = jax.vmap(lambda *x: _changes(hook, store.layout.schema, *x))(episodes, mask)
        return now.overwrite(id, mask & ended[:, None], values).tables["steps"]

    chunk = max(1, min(len(steps), _STEPS_AT_ONCE // hook.max_length))
    arrays, done = for_each_item((steps > 0).astype(jnp.int32), chunk, visit, store.tables["steps"])
    return store.with_table("steps", arrays).replace(size=after(store.size, done))


def _changes(hook: EpisodeHook, schema: Schema, steps: Step, mask: Array) -> dict[str, Any]:
    """The leaves that the hook gives new values, with `None` for the others."""
    old = {n: jax.tree.leaves(getattr(steps, n)) for n in WRITABLE if n in schema.fields}
    result = schema.check(f"{hook!r}'s result", hook.fn(steps, mask), mask.shape)
    pairs = {n: zip(jax.tree.leaves(getattr(result, n)), old[n], strict=True) for n in old}
    return {n: [None if new is was else new for new, was in pairs[n]] for n in old}
