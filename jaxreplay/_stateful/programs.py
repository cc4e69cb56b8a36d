"""The compiled calls of a `StatefulBuffer`. Those that donate return the state and a result."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from jaxreplay._arrays.indexing import signed
from jaxreplay._arrays.random import as_key, key_words
from jaxreplay._buffer import Buffer
from jaxreplay._core import reading, writing
from jaxreplay._core.program import Program
from jaxreplay._core.state import State
from jaxreplay._methods import Methods
from jaxreplay._parts.sampler import Sampler
from jaxreplay._parts.view import View
from jaxreplay._sample import Sample
from jaxreplay._stateful.signals import interruptible
from jaxreplay._stateful.staging import HEADER, Packing
from jaxreplay._xla import ordering_options

Chosen = tuple[View, Sampler] | None
"""`None` stands for the buffer's own, which are then constants and need no transfer."""


def after_adds(buffer: Methods, packing: Packing, cuts: bool, fn: Callable[..., Any]) -> Any:
    """Adds the waiting steps, and then runs `fn`. One array has their number, the key and them."""

    @functools.wraps(fn)
    def program(state: State, words: Array, /, *args: Any, **kwargs: Any) -> tuple[State, Any]:
        staged = words[HEADER:].reshape(-1, packing.width)

        # One add after another, so that results do not depend on when the steps were sent.
        def add(index: Any, state: State) -> State:
            return buffer._run(writing.add, state, *packing.unpack(staged[index], cuts))

        with interruptible():
            state = (
                add(0, state)
                if len(staged) == 1
                else lax.fori_loop(0, signed(words[0]), add, state)
            )
            returned = fn(state, as_key(words[1:HEADER]), *args, **kwargs)
        if not (
            isinstance(returned, tuple) and len(returned) == 2 and type(returned[0]) is type(state)
        ):
            raise TypeError(
                "fn must return (state, result), with the state that it was given or one that the "
                f"buffer's methods made of it; got {jax.tree.structure(returned)}."
            )
        return returned[0], returned[1]

    return program


def _draw(
    buffer: Methods, state: State, key: Array, chosen: Chosen, beta: Any, size: int
) -> tuple[Sample[Any], Array]:
    """A batch, and how many anchors there were."""
    view, sampler = chosen or buffer._choose(state)
    beta = getattr(sampler, "beta", None) if beta is None else beta
    batch = buffer._run(reading.sample, state, key_words(key), view, sampler, beta, size=size)
    return batch, buffer._run(reading.num_anchors, state, rule=view.rule())


@functools.lru_cache(maxsize=64)
def draw(buffer: Methods) -> Any:
    return jax.jit(functools.partial(_draw, buffer), static_argnums=4)


@functools.lru_cache(maxsize=64)
def advance(buffer: Methods, packing: Packing, cuts: bool) -> Any:
    """Adds the waiting steps, and for a `size` also draws."""

    def advance(state: State, key: Array, chosen: Chosen, beta: Any, size: int | None) -> Any:
        return state, size and _draw(buffer, state, key, chosen, beta, size)

    return jax.jit(after_adds(buffer, packing, cuts, advance), donate_argnums=0, static_argnums=4)


@functools.lru_cache(maxsize=256)
def update(buffer: Methods, program: Program) -> Any:
    def update(state: State, *args: Any, **static: Any) -> tuple[State, None]:
        with interruptible():
            return buffer._run(program, state, *args, **static), None

    return jax.jit(update, static_argnames=program.static, donate_argnums=0)


def jit_options(fn: Callable[..., Any], given: dict[str, Any]) -> dict[str, Any]:
    """Moves the positions in options for `jax.jit` past the state and the key."""
    options, names = dict(given), list(inspect.signature(fn).parameters)

    def listed(name: str) -> list[Any]:
        value = options.pop(name, None)
        return [] if value is None else [value] if isinstance(value, int | str) else list(value)

    for kind in ("static", "donate"):
        positions = [i + 2 if i >= 0 else i for i in listed(f"{kind}_argnums")]
        named = listed(f"{kind}_argnames")
        options[f"{kind}_argnums"] = (*positions, *(names.index(n) for n in named if n in names))
        options[f"{kind}_argnames"] = (
            *named,
            *(names[i] for i in positions if 0 <= i < len(names)),
        )
    if "in_shardings" in options:
        if not isinstance(options["in_shardings"], tuple | list):
            raise TypeError("in_shardings must be a tuple, with an entry per argument.")
        options["in_shardings"] = (None, None, *options["in_shardings"])
    if "out_shardings" in options:
        options["out_shardings"] = (None, options["out_shardings"])
    return options | {
        "compiler_options": ordering_options() | (given.get("compiler_options") or {})
    }


class Call(NamedTuple):
    """An update whose arguments are checked."""

    program: Program
    args: tuple[Any, ...]
    static: dict[str, Any]


class Checks(Methods):
    """Its methods make their checks, and then return the `Call` instead of making it."""

    def __init__(self, buffer: Methods) -> None:
        self._buffer = buffer

    @property
    def _local(self) -> Buffer:
        return self._buffer._local

    @property
    def _devices(self) -> int:
        return self._buffer._devices

    def _run(self, program: Program, state: State, *args: Any, **static: Any) -> Call:
        return Call(program, args, static)


@jax.jit
def reweigh(probability: Array, beta: Any) -> Array:
    return reading.importance(probability, probability.min(), beta)
