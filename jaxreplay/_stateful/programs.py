"""The compiled calls of a `StatefulBuffer`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from jaxreplay._arrays.indexing import signed
from jaxreplay._buffer import Buffer
from jaxreplay._core import reading, writing
from jaxreplay._core.state import State
from jaxreplay._sample import Sample
from jaxreplay._stateful.staging import Packing
from jaxreplay._views.view import View


class Request(NamedTuple):
    batch_size: int
    source: reading.Source


@functools.partial(jax.jit, static_argnums=2, inline=True)
def draw(state: State, key: Array, request: Request, view: View, beta: Any) -> tuple[Sample, Array]:
    """A batch, and how many anchors there were."""
    batch = reading.sample(state, key, request.batch_size, view, request.source, beta)
    return batch, reading.num_anchors(state, request.source.rule)


@functools.lru_cache(maxsize=64)
def advance(buffer: Buffer, packing: Packing, cuts: bool, request: Request | None) -> Any:
    """Adds the waiting steps, and then makes any draw. One array has their number, key and rows."""

    def program(state: State, words: Array, view: View | None, beta: Any) -> tuple[State, Any]:
        rows = words[5:].reshape(-1, packing.cells[-1][1].stop)

        # One add after another, so that results do not depend on when the steps were sent.
        def add(row: Any, state: State) -> State:
            step, mask = packing.unpack(rows[row], cuts)
            return writing.add(state, step, mask, buffer._decay, buffer.on_episode_end)

        state = add(0, state) if len(rows) == 1 else lax.fori_loop(0, signed(words[0]), add, state)
        return state, request and draw(state, words[1:5], request, view, beta)

    return jax.jit(program, donate_argnums=0)


@functools.cache
def update(program: Callable[..., State], static: tuple[str, ...]) -> Any:
    def with_no_result(*args: Any, **kwargs: Any) -> tuple[State, None]:
        return program(*args, **kwargs), None

    return jax.jit(with_no_result, static_argnames=static, donate_argnums=0)


class Call(NamedTuple):
    """An update whose arguments are checked."""

    program: Callable[..., State]
    args: tuple[Any, ...]
    static: dict[str, Any]


class Checks(Buffer):
    """Its updates make their checks, and then return the `Call` instead of making it."""

    def __post_init__(self) -> None:
        """Its fields are those of a buffer, which has checked them."""

    def _update(
        self, program: Callable[..., State], state: State, *args: Any, **static: Any
    ) -> Any:
        return Call(program, args, static)


@jax.jit
def reweigh(probability: Array, beta: Any) -> Array:
    return reading.importance(probability, probability.min(), beta)
