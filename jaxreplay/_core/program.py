"""Programs: pure functions of a `Call` and checked arguments.

A program runs on one device, or on each device of a mesh with that device's envs.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, Literal

import jax
from jax import Array

from jaxreplay._arrays import random
from jaxreplay._core.state import Parts, State
from jaxreplay._step import PyTree, StepId


@dataclasses.dataclass
class Call:
    """What a program works on. Here one device has all the envs; `Shard` overrides every method."""

    parts: Parts
    state: State
    devices: int

    def sum(self, x: Array) -> Array:
        return x

    def max(self, x: Array) -> Array:
        return x

    def join(self, tree: PyTree) -> PyTree:
        """The arrays of all devices, joined along axis 0."""
        return tree

    def key(self, words: Array) -> Array:
        """This device's own key."""
        return random.as_key(words)

    def outward(self, id: StepId) -> StepId:
        """Ids of this device's envs, as the user knows them."""
        return id

    def ask(self, answer: Callable[..., Any], id: StepId, *values: Any) -> Any:
        """`answer(id, *values)`, each entry from the device that has its env."""
        return answer(id, *values)

    def tell(self, update: Callable[..., Any], state: Any, id: StepId, values: PyTree) -> Any:
        """`update(state, id, values)`, each entry on the device that has its env."""
        return update(state, id, values)


Split = int | Literal["as ids"] | None
"""The axis of an argument or result that devices split; `None` if each has all of it. Ids are split
if their axis 0 divides evenly."""


class Program:
    def __init__(self, body: Callable[..., Any], splits: tuple[Split, ...], out: Split) -> None:
        def on_one_device(parts: Parts, state: State, *args: Any, **static: Any) -> Any:
            return body(Call(parts, state, devices=1), *args, **static)

        on_one_device.__name__ = body.__name__
        self.body, self.splits, self.out = body, splits, out
        self.static = inspect.getfullargspec(body).kwonlyargs
        self.writes = body.__annotations__["return"] is State
        self.on_one_device = jax.jit(on_one_device, static_argnames=self.static, inline=True)


def program(*splits: Split, out: Split = 0) -> Callable[[Callable[..., Any]], Program]:
    """`splits` has an entry per argument after the call. Keyword-only arguments are static."""
    return lambda body: Program(body, splits, out)
