"""The one place in which a `StatefulBuffer`'s state changes: whole, or not at all.

A donating call deletes the old store before Python has the new one, so nothing may come between the
two: no other thread, and no signal handler, whether it raises or uses the buffer.
"""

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
    "while tracing. Call it outside and pass the batch in, or use its method jit."
)


def refuse_tracing(x: T) -> T:
    if isinstance(x, jax.core.Tracer):
        raise TypeError(INSIDE_JIT)
    return x


class Owner:
    """Holds a state. Whoever reads it holds `lock` until the read is dispatched."""

    def __init__(self, state: State) -> None:
        self.lock = threading.RLock()  # Re-entrant, for signal handlers.
        self.running = False
        self.take_over(state)

    def change(self, work: Callable[[], T]) -> T:
        """Runs `work`, which must alter nothing before its `run`, as one step."""
        with self.lock:
            if self.running:  # Only a function that is being traced can get here then.
                raise TypeError(INSIDE_JIT)
            return uninterrupted(work)

    def run(self, program: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Inside `change`: gives the state to a program that returns the new one and a result."""
        try:
            self.running = True
            new, result = program(self.state, *args, **kwargs)
        except BaseException:
            program.clear_cache()  # Or JAX would take its slow path for these arguments for good.
            raise
        finally:
            self.running = False
        refuse_tracing(new.counters)
        self._state = new
        return result

    def show(self, program: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Shows the state to a program, with no signal handler giving it away in between."""
        result = self.change(lambda: program(self.state, *args, **kwargs))
        refuse_tracing(jax.tree.leaves(result)[0])
        return result

    @property
    def state(self) -> State:
        if self._freed is not None:
            uninterrupted(self._allocate)
        return self._state

    def take_over(self, state: State) -> None:
        """Inside `change`."""
        self._state = state
        self._freed: Any = None

    def free_tables(self) -> None:
        """Inside `change`, if no step is held: gives up their memory until it is next needed."""
        tables = self.state.entries["tables"]
        self._freed = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tables)
        self._state = self._state.replace(tables=None)

    def _allocate(self) -> None:
        if self._freed is not None:
            device = self._state.counters.device
            with jax.ensure_compile_time_eval():
                tables = jax.tree.map(lambda x: jnp.zeros_like(x, device=device), self._freed)
            self.take_over(self._state.replace(tables=tables))
