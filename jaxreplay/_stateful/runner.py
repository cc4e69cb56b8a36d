"""Owns a `StatefulBuffer`'s state, and runs the buffer's ops on it in place.

A donating call deletes the old state before Python has the new one. Nothing may run in between:
`lock` keeps other threads out, and `uninterrupted` defers signal handlers.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._config import cached
from jaxreplay._executor import Executor
from jaxreplay._external.leaves import ExternalLeaves
from jaxreplay._methods import Methods
from jaxreplay._ops.op import Op
from jaxreplay._state import State
from jaxreplay._stateful import compiled
from jaxreplay._stateful.devices import replicated
from jaxreplay._stateful.signals import entry_point, uninterrupted
from jaxreplay._stateful.staging import Packing, Staged, Staging
from jaxreplay._stateful.tracing import INSIDE_JIT
from jaxreplay._step import PyTree
from jaxreplay._store import Layout

T = TypeVar("T")

_NO_SAMPLE = None, None, None


class StoreLostError(RuntimeError):
    """The state was donated to a call that failed."""


class Runner(Methods):
    """A buffer's methods, on a state that stays here. Enter through `query` or `mutate`."""

    lost: str
    """The error message, once the state is known to be lost."""

    def __init__(
        self,
        executor: Executor,
        state: State,
        device: Any,
        seed: int,
        external: ExternalLeaves | None,
    ) -> None:
        self._executor = self.executor = executor
        self.external = external
        self.layout = executor.layout_of(state, on_host=True)
        self.device = device or jnp.asarray(state.counters).device
        self.set_state(jax.device_put(state, self.device))
        self.device_set = self.state.counters.devices()
        self.seed = seed
        self.draws = 0  # How many keys have been used.
        self.lock = threading.RLock()  # Re-entrant, for signal handlers.
        self.running = False  # Whether a donating call is in progress.
        self.staging = Staging(Packing(self.layout.given, executor.env_shape))
        # An add joins it by a single `append`, which is atomic for threads and signal handlers.
        self.staged: list[Staged] = []
        # Looked up once: hashing the buffer at each call takes longer than a sample's kernels.
        self._advance = functools.cache(functools.partial(compiled.advance, executor))
        self.advance = self._advance(self.staging.packing)
        self.draw = compiled.draw(executor)
        self._single_op = functools.cache(functools.partial(compiled.single_op, executor))
        self.choose = cached(functools.partial(executor.spec.choose, self.layout))
        self.default_choice = self.choose(None, None)

    @property
    def user_layout(self) -> Layout:
        """It describes what users add. In `layout`, a leaf that is kept outside is a reference."""
        return (self.external or self).layout

    def resolved(self, tree: T, place: Any = None, stacks: bool = True) -> T:
        """Reads the leaves that `tree` has references to. Call it before any later add."""
        return self.external.resolve(tree, place or self.device, stacks) if self.external else tree

    @entry_point
    def query(self, method: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """For reads: adds the waiting steps, then calls `method(self, state, ...)` under the lock.

        Signal handlers may run between its compiled calls, so that a long `save` can be stopped.
        """
        with self.lock:
            return self._call(method, args, kwargs, flush=True)

    @entry_point
    def mutate(
        self, method: Callable[..., T], /, *args: Any, flush: bool = True, **kwargs: Any
    ) -> T:
        """For writes: like `query`, but runs atomically, deferring signal handlers.

        Ctrl-C still interrupts tracing, so `method` must commit nothing before its compiled call.
        With `flush=False`, the waiting steps are left to `method`.
        """
        with self.lock:
            return uninterrupted(self._call, method, args, kwargs, flush)

    def _call(self, method: Callable[..., T], args: Any, kwargs: Any, flush: bool) -> T:
        if self.running:  # Called from a function for `jit`, as under `jax.disable_jit`.
            raise TypeError(INSIDE_JIT)
        try:
            if flush:
                self.flush()
            return method(self, self.usable_state() if flush else self.state, *args, **kwargs)
        except Exception as error:
            self._raise_if_lost(error)
            raise

    def fetch(self, scalar: Array) -> Any:
        """Waits for a result. Call it outside the lock, so that other threads need not wait."""
        try:
            return np.asarray(scalar).item()
        except Exception as error:  # An asynchronous failure is first seen here.
            with self.lock:
                self._raise_if_lost(error)
            raise

    def _raise_if_lost(self, error: Exception) -> None:
        """After an error: if the state is deleted or invalid, records why and raises that."""
        if self.lost:
            return
        try:
            jax.block_until_ready(self.state)
        except RuntimeError:
            self.lost = (
                "This StatefulBuffer lost its store: the state was donated to a call that failed "
                "on the device, or was deleted. To recover, call load(path) or assign to state. "
                f"The first error was: {error}"
            )
            raise StoreLostError(self.lost) from error

    def stage(self, add: Staged) -> None:
        if self.lost:
            raise StoreLostError(self.lost)
        self.staged.append(add)

    def flush(self) -> None:
        """Adds the waiting steps to the store."""
        if self.staged:
            uninterrupted(self._send_oldest, len(self.staged))

    def usable_state(self) -> State:
        """Returns the state, after allocating its tables again if `free_tables` released them."""
        if self.lost:
            raise StoreLostError(self.lost)
        if self._freed is not None:
            uninterrupted(self._allocate_tables)
        return self.state

    def set_state(self, state: State) -> None:
        self.state = state
        self.lost = ""
        self._freed: Any = None  # The shapes of the tables, while they are released.

    def free_tables(self, state: State) -> None:
        """If the store is empty, releases its memory until it is next used."""
        # After `clear`, the frames of evicted steps may still be needed.
        if self.size(state).item() or (self.layout.frames and state.store.cursor.count.any()):
            return
        tables = state.entries["tables"]
        self._freed = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tables)
        self.state = state.replace(tables=None)

    def _allocate_tables(self) -> None:
        if self._freed is not None:  # A signal handler may have allocated them already.
            device = self.state.counters.device
            tables = jax.tree.map(lambda x: jnp.zeros_like(x, device=device), self._freed)
            self.set_state(self.state.replace(tables=tables))

    def to_store_devices(self, tree: PyTree) -> PyTree:
        return jax.tree.map(self._owned_here, tree)

    def _owned_here(self, x: Any) -> Any:
        """Moves a JAX array to the store's devices, and copies NumPy's, as `inputs.owned` does."""
        if isinstance(x, np.ndarray):
            return x.copy()
        elsewhere = isinstance(x, jax.Array) and x.devices() != self.device_set
        return jax.device_put(x, replicated(self.device)) if elsewhere else x

    def key(self, number: int) -> tuple[int, int]:
        """Returns the two words of a draw's key. A counter needs no work on the device."""
        return divmod((self.seed * 0x9E3779B97F4A7C15 + number) % 2**64, 2**32)

    def with_key(self, state: State, method: Callable[..., T], **kwargs: Any) -> T:
        """Calls `method` with the next key, which is used up only if the call succeeds."""
        result = method(self, state, key=np.array(self.key(self.draws + 1), np.uint32), **kwargs)
        self.draws += 1
        return result

    def run_after_adds(self, jitted: compiled.AfterAdds, draw: int, args: Any, kwargs: Any) -> Any:
        """Runs a function that first adds the waiting steps, with the key of draw number `draw`."""
        adds = self.staged[:]
        fused = self._run_length(reversed(adds), self.staging)
        if fused < len(adds):
            self._send_oldest(len(adds) - fused)
        return self._send(jitted, self.staging, adds[len(adds) - fused :], draw, args, kwargs)

    def _run_length(self, adds: Iterable[Staged], staging: Staging) -> int:
        """How many of the first `adds` one call can take."""
        alike = itertools.takewhile(lambda add: add.staging is staging, adds)
        return len(list(itertools.islice(alike, staging.capacity)))

    def _send_oldest(self, left: int) -> None:
        while left > 0 and self.staged:
            staging = self.staged[0].staging
            adds = self.staged[: min(self._run_length(self.staged, staging), left)]
            advance = self.advance if staging is self.staging else self._advance(staging.packing)
            self._send(advance, staging, adds, 0, _NO_SAMPLE, {})
            left -= len(adds)

    def _send(
        self, jitted: Any, staging: Staging, adds: list[Staged], draw: int, args: Any, kwargs: Any
    ) -> Any:
        words = staging.words(adds, self.key(draw))
        result = self._donate(jitted[staging.has_first], (words, *args), kwargs)
        del self.staged[: len(adds)]  # Other threads may have added more meanwhile.
        return result

    def _donate(self, jitted: Any, args: Any, kwargs: Any) -> Any:
        """Passes the state to a function that returns the new state and a result."""
        state = self.usable_state()
        try:
            self.running = True
            self.state, result = jitted(state, *args, **kwargs)
        except BaseException:
            jitted.clear_cache()  # Or JAX would always take its slow path for these arguments.
            raise
        finally:
            self.running = False
        return result

    def _run(self, op: Op, state: State, *args: Any, **static: Any) -> Any:
        return self.apply(op, *args, **static)

    def apply(self, op: Op, *args: Any, **static: Any) -> Any:
        """An op that writes returns nothing, since the new state stays here."""
        args = self.to_store_devices(args)
        jitted = self._single_op(op)
        if op.writes:
            return self._donate(jitted, args, static)
        # A signal handler may have donated the state since the caller got it.
        return uninterrupted(lambda: jitted(self.usable_state(), *args, **static))
