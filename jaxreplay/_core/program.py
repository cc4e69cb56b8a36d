"""Programs, and what they need to know of where they run.

A program is a function of a `Place`, the buffer's `Parts`, a state and checked arguments. It runs
on one device, or on each device of a mesh with that device's envs.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
from jax import Array

from jaxreplay._arrays import random
from jaxreplay._parts.part import Option, Part
from jaxreplay._parts.sampler import Sampler
from jaxreplay._step import PyTree, StepId


class Parts(NamedTuple):
    options: tuple[Option, ...]
    samplers: tuple[Sampler, ...]
    """The default view's sampler, and then the one that it hands drawing on to, if any."""

    @property
    def all(self) -> tuple[Part, ...]:
        return (*self.options, *self.samplers)


@dataclasses.dataclass(frozen=True)
class Place:
    """One device with all the envs. `Shard` overrides every method."""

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
    def __init__(self, fn: Callable[..., Any], splits: tuple[Split, ...], out: Split) -> None:
        parameters = inspect.signature(fn).parameters.values()
        self.static = tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        self.fn = jax.jit(fn, static_argnums=0, static_argnames=self.static, inline=True)
        self.splits, self.out = splits, out


def program(*splits: Split, out: Split = 0) -> Callable[[Callable[..., Any]], Program]:
    """`splits` has an entry per argument after the state. Keyword-only arguments are static."""
    return lambda fn: Program(fn, splits, out)
