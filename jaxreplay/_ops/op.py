"""Ops: pure functions of a `Call` and validated arguments.

An op runs on one device, or on each device of a mesh with that device's envs.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
from jax import Array

from jaxreplay._arrays import random
from jaxreplay._options.hooks import EpisodeHook
from jaxreplay._options.normalize import Normalize
from jaxreplay._state import State
from jaxreplay._step import PyTree, StepId
from jaxreplay.custom import Sampler


class Parts(NamedTuple):
    """What ops need of a buffer's configuration, beyond its layout."""

    samplers: tuple[Sampler, ...]
    """The default view's sampler, followed by its `then` if it is a queue that has one."""
    normalize: Normalize | None
    hooks: tuple[EpisodeHook, ...]
    decay: Any
    """`1 - return_to_go`, computed before gamma is rounded to float32; or `None`."""


@dataclasses.dataclass
class Call:
    """What an op works on. Here one device has all the envs; `ShardCall` overrides every method."""

    parts: Parts
    state: State
    devices: int = 1

    def sum(self, x: Array) -> Array:
        return x

    def max(self, x: Array) -> Array:
        return x

    def join(self, tree: PyTree) -> PyTree:
        """Concatenates the arrays of all devices along axis 0."""
        return tree

    def key(self, words: Array) -> Array:
        """This device's own key."""
        return random.as_key(words)

    @property
    def first_env(self) -> Any:
        """The number that the user knows this device's first env by."""
        return 0

    def global_ids(self, id: StepId) -> StepId:
        """Converts ids of this device's envs to those that the user sees."""
        return id

    def routed_read(self, read: Callable[..., Any], id: StepId, *values: Any) -> Any:
        """`read(id, *values)`, with each entry from the device that has its env."""
        return read(id, *values)

    def routed_write(
        self, write: Callable[..., Any], state: Any, id: StepId, mask: Array, values: PyTree
    ) -> Any:
        """`write(state, id, mask, values)`, with each entry on the device that has its env."""
        return write(state, id, mask, values)


Split = int | Literal["as ids"] | None
"""The axis of an argument or result that devices split; `None` if each has all of it. Ids are split
if their axis 0 divides evenly."""


OP_SCOPE = "jaxreplay_op_"
"""With an op's name, the `named_scope` by which `assert_in_place` says which call copies."""


class Op:
    def __init__(
        self, body: Callable[..., Any], splits: tuple[Split, ...], out: Split, writes: bool
    ) -> None:
        def on_one_device(parts: Parts, state: State, *args: Any, **static: Any) -> Any:
            return self.body(Call(parts, state), *args, **static)

        on_one_device.__name__ = body.__name__
        self.body = jax.named_scope(OP_SCOPE + body.__name__)(body)
        self.splits = splits
        self.out = out
        self.writes = writes
        self.static = inspect.getfullargspec(body).kwonlyargs
        self.on_one_device = jax.jit(on_one_device, static_argnames=self.static, inline=True)


def op(*, out: Split = 0, writes: bool, **splits: Split) -> Callable[[Callable[..., Any]], Op]:
    """Declares an op. One that `writes` returns the new state, and may be donated the old one.

    `splits` says how devices split each argument after the call, and `out` the result.
    Keyword-only arguments are static.
    """

    def declare(body: Callable[..., Any]) -> Op:
        names = inspect.getfullargspec(body).args[1:]
        return Op(body, tuple(splits[name] for name in names), out, writes)

    return declare
