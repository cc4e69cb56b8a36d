"""The one place in which a `StatefulBuffer` changes. A change happens whole or not at all.

A donating call deletes the old store before Python has the new one, so nothing may come between the
two: no other thread, and no signal handler, whether it raises or uses the buffer.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxreplay._core.state import State
from jaxreplay._stateful.signals import uninterrupted

T = TypeVar("T")

INSIDE_JIT = (
    "A StatefulBuffer cannot be used inside jit, scan or cond, which would run the call once, "
    "while tracing. Call it outside and pass the batch in, or use a Buffer."
)

_thread = threading.local()


class _NotCompiled(Exception):
    """Leaves a change before it has begun, so that compiling is not done with signals held."""

    compile: Callable[[], Any]


def donating(fn: Callable[..., tuple[State, Any]], **options: Any) -> Any:
    """`fn(state, ...)` as a program for `Owner.run`. It returns the new state, and a result."""

    def traced(state: State, *args: Any, **static: Any) -> tuple[State, Any]:
        tracing = isinstance(state.parts.counters, jax.core.Tracer)  # Not so with jit disabled.
        if tracing and getattr(_thread, "must_not_compile", False):
            raise _NotCompiled
        return fn(state, *args, **static)

    return jax.jit(traced, donate_argnums=0, **options)


def _unless_compiling(work: Callable[[], T]) -> T:
    _thread.must_not_compile = True
    try:
        return work()
    finally:
        _thread.must_not_compile = False


def refuse_tracing(result: Any) -> None:
    if isinstance(result, jax.core.Tracer):
        raise TypeError(INSIDE_JIT)


class Owner:
    """Holds a state. Whoever reads it holds `lock` until the read is dispatched."""

    def __init__(self, state: State) -> None:
        self.lock = threading.RLock()  # Re-entrant, for signal handlers.
        self._state, self._freed = state, None

    def change(self, work: Callable[[], T]) -> T:
        """Runs `work`, which must alter nothing before its `run`, as one step."""
        with self.lock:
            try:
                return uninterrupted(functools.partial(_unless_compiling, work))
            except _NotCompiled as first_time:
                compile = first_time.compile
            compile()
            return uninterrupted(work)

    def run(self, program: Any, *args: Any, **static: Any) -> Any:
        """Inside `change`: gives the state to a `donating` program, and takes the new one."""
        state = self.state
        try:
            new, result = program(state, *args, **static)
        except _NotCompiled as first_time:
            first_time.compile = lambda: program.lower(state, *args, **static).compile()
            raise
        refuse_tracing(new.parts.counters)
        self._state = new
        return result

    @property
    def state(self) -> State:
        if self._freed is not None:
            uninterrupted(self._allocate)
        return self._state

    def take_over(self, state: State) -> None:
        """Inside `change`."""
        self._state, self._freed = state, None

    def free_tables(self) -> None:
        """Inside `change`, if no step is held: gives up their memory until it is next needed."""
        tables = self.state.parts.tables
        self._freed = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tables)
        self._state = self._state.replace(tables=None)

    def _allocate(self) -> None:
        if self._freed is not None:
            device = self._state.parts.counters.device
            with jax.ensure_compile_time_eval():
                tables = jax.tree.map(lambda x: jnp.zeros_like(x, device=device), self._freed)
            self.take_over(self._state.replace(tables=tables))
