"""The compiled calls of a `StatefulBuffer`. Those that donate return the state and a result."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

from jaxreplay._arrays.indexing import signed
from jaxreplay._arrays.random import as_key, key_words
from jaxreplay._config import cached
from jaxreplay._core import reading, writing
from jaxreplay._core.program import Program
from jaxreplay._core.state import State
from jaxreplay._methods import Methods
from jaxreplay._stateful.signals import interruptible
from jaxreplay._stateful.staging import HEADER, Packing
from jaxreplay._xla import ordering_options

AfterAdds = list[Callable[..., Any]]
"""A jitted function for steps with no `first`, and one that looks for it."""


def may_donate() -> bool:
    """Not if a NaN in a result raises an error, which would be after the store is given away."""
    config: Any = jax.config
    return not (config.jax_debug_nans or config.jax_debug_infs)


def after_adds(buffer: Methods, packing: Packing, fn: Any, **options: Any) -> AfterAdds:
    return [jax.jit(_after_adds(buffer, packing, fn, cuts), **options) for cuts in (False, True)]


def _after_adds(buffer: Methods, packing: Packing, fn: Any, cuts: bool) -> Callable[..., Any]:
    """Adds the waiting steps, and then runs `fn`. One array has their number, the key and them."""

    @functools.wraps(fn)
    def program(state: State, words: Array, /, *args: Any, **kwargs: Any) -> Any:
        rows = words[HEADER:].reshape(-1, sum(packing.sizes))

        # One add after another, so that results do not depend on when the steps were sent.
        def add(index: Any, state: State) -> State:
            return buffer._run(writing.add, state, *packing.unpack(rows[index], cuts))

        with interruptible():
            alone = len(rows) == 1
            new = add(0, state) if alone else lax.fori_loop(0, signed(words[0]), add, state)
            result = fn(new, as_key(words[1:HEADER]), *args, **kwargs)
        if not (isinstance(result, tuple) and len(result) == 2 and type(result[0]) is type(state)):
            raise TypeError(
                "fn must return (state, result), with the state that it was given or one that the "
                f"buffer's methods made of it; got {jax.tree.structure(result)}."
            )
        return result[0], result[1]

    return program


@interruptible()
def _draw(buffer: Methods, state: State, key: Array, chosen: Any, beta: Any, size: int) -> Any:
    """A batch, and how many anchors there were. The buffer's own choice needs no transfer."""
    choice = chosen or buffer._choose(state, None)
    choice = choice if beta is None else choice._replace(beta=beta)
    batch = buffer._run(reading.sample, state, key_words(key), choice, size=size)
    return batch, buffer._run(reading.num_anchors, state, rule=choice.view.rule())


@cached
def draw(buffer: Methods) -> Any:
    return jax.jit(functools.partial(_draw, buffer), static_argnums=4)


@cached
def advance(buffer: Methods, packing: Packing) -> AfterAdds:
    """Adds the waiting steps, and for a `size` also draws."""

    def advance(state: State, key: Array, chosen: Any, beta: Any, size: int | None) -> Any:
        return state, size and _draw(buffer, state, key, chosen, beta, size)

    return after_adds(buffer, packing, advance, donate_argnums=0, static_argnums=4)


@cached
def alone(buffer: Methods, program: Program) -> Any:
    """One program, with no waiting steps. One that writes is given the state."""

    def alone(state: State, *args: Any, **static: Any) -> Any:
        with interruptible():
            result = buffer._run(program, state, *args, **static)
        return (result, None) if program.writes else result

    alone.__name__ = program.body.__name__
    return jax.jit(alone, static_argnames=program.static, donate_argnums=(0,) * program.writes)


def jit_options(fn: Callable[..., Any], given: dict[str, Any]) -> dict[str, Any]:
    """Moves the positions in options for `jax.jit` past the state and the key."""
    options, names = dict(given), dict(enumerate(inspect.signature(fn).parameters))

    def listed(name: str) -> list[Any]:
        value = given.get(name)
        return [] if value is None else [value] if isinstance(value, int | str) else list(value)

    for kind in ("static", "donate"):
        positions = [i + 2 if i >= 0 else i for i in listed(f"{kind}_argnums")]
        named = listed(f"{kind}_argnames")
        options[f"{kind}_argnums"] = (*positions, *(i for i in names if names[i] in named))
        options[f"{kind}_argnames"] = (*named, *(names[i] for i in positions if i in names))
    if "in_shardings" in options:
        if not isinstance(options["in_shardings"], tuple | list):
            raise TypeError("in_shardings must be a tuple, with an entry per argument.")
        options["in_shardings"] = (None, None, *options["in_shardings"])
    if "out_shardings" in options:
        options["out_shardings"] = (None, options["out_shardings"])
    options["compiler_options"] = ordering_options() | (given.get("compiler_options") or {})
    return options
