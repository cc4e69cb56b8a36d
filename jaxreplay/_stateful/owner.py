"""The one place in which a `StatefulBuffer` changes. A change happens whole or not at all.

A donating call deletes the old store before Python has the new one, so nothing may come between the
two: no other thread, and no signal handler, whether it raises or uses the buffer.
"""

import threading
from collections.abc import Callable, Hashable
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


class _NotCompiled(Exception):
    """Leaves a change before it has begun, so that compiling is not done with signals held."""


def refuse_tracing(result: Any) -> None:
    if isinstance(result, jax.core.Tracer):
        raise TypeError(INSIDE_JIT)


class Owner:
    """Holds a state. Whoever reads it holds `lock` until the read is dispatched."""

    def __init__(self, state: State) -> None:
        self.lock = threading.RLock()  # Re-entrant, for signal handlers.
        self._state, self._freed = state, None
        self._compiled: set[tuple[Any, Hashable]] = set()

    def change(self, work: Callable[[], T]) -> T:
        """Runs `work`, which must alter nothing before its `run`, as one step."""
        with self.lock:
            while True:
                try:
                    return uninterrupted(work)
                except _NotCompiled as first_time:
                    program, form, args, static = first_time.args
                program.lower(self.state, *args, **static).compile()
                self._compiled.add((program, form))

    def run(self, program: Any, form: Hashable, *args: Any, **static: Any) -> Any:
        """Inside `change`: donates the state to a program that returns the new one and a result.

        Calls whose arguments have the same `form` share one compilation.
        """
        if (program, form) not in self._compiled:
            raise _NotCompiled(program, form, args, static)
        new, result = program(self.state, *args, **static)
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
