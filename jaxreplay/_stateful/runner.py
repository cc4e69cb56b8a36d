"""Owns a `StatefulBuffer`'s state, and runs the buffer's ops on it in place.

A donating call deletes the old state before Python has the new one, so `locked` keeps other threads
and signal handlers out. Work that would have to wait in there raises instead, having changed
nothing, and `retry` waits outside and calls it again.
"""

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._config import cached
from jaxreplay._executor import Executor
from jaxreplay._external.store import LeafStore, Lease
from jaxreplay._methods import Methods
from jaxreplay._ops import read
from jaxreplay._ops.op import Op
from jaxreplay._state import State
from jaxreplay._stateful import compiled
from jaxreplay._stateful.devices import replicated
from jaxreplay._stateful.jitted import Jitted, NotReady
from jaxreplay._stateful.rate import Limiter, Rate
from jaxreplay._stateful.signals import entry_point, uninterrupted
from jaxreplay._stateful.staging import Staged, Staging, StepBytes
from jaxreplay._stateful.tracing import INSIDE_JIT
from jaxreplay._step import PyTree

T = TypeVar("T")

NO_SAMPLE = None, None, None


class StoreLostError(RuntimeError):
    """The state was donated to a call that failed."""


class _Held(Exception):
    """Another thread has `Runner.hold`."""


class Runner:
    """The state, the steps that wait to join it, and the counts of keys and of a `Rate`.

    Attributes:
        lock: Covers all of those. Nothing under it compiles, waits for the device or reads a file.
        hold: Whoever has it may use the state without the lock, since no other thread donates it.
            Take it before the lock.
        shapes: The state without its values.
        staged: An add joins it by a single `append`, which is atomic.
        lost: The error message, once the state is known to be lost.
    """

    def __init__(
        self,
        executor: Executor,
        state: State,
        device: Any,
        seed: int,
        leaves: LeafStore,
        rate: Rate | None,
    ) -> None:
        self.executor = executor
        self.leaves = leaves
        self.device = device or jnp.asarray(state.counters).device
        self.lock = threading.RLock()  # Re-entrant, for signal handlers.
        self.hold = threading.RLock()
        self.limiter = Limiter(rate, self.lock)
        self.state: State = jax.device_put(state, self.device)
        self.lost = ""
        self._describe(self.state)
        self.device_set = self.state.counters.devices()
        self.seed = seed
        self.draws = 0  # How many keys have been used.
        self.running = False  # Whether a donating call is in progress.
        self.staging = Staging(StepBytes(state.layout.given, executor.env_shape))
        self.staged: list[Staged] = []
        # Looked up once: hashing the buffer at each call takes longer than a sample's kernels.
        self._advance = functools.cache(functools.partial(compiled.advance, executor))
        self.advance = self._advance(self.staging.packing)
        self.draw = compiled.draw(executor)
        self._single_op = functools.cache(functools.partial(compiled.single_op, executor))
        self.default_choice = self.choose(None, None)
        self._can_sample: tuple[Any, Any] = (lambda: None, None)

    def _describe(self, state: State) -> None:
        layout = state.layout
        self.shapes: State = jax.tree.map(_without_values, state)
        self.choose = cached(functools.partial(self.executor.spec.choose, layout))
        self._kind = type(state), self.device

    # Entering

    def retry(self, attempt: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Calls `attempt` until it needs no program to be compiled, and no other thread's hold."""
        while True:
            try:
                try:
                    return attempt(*args, **kwargs)
                except _Held:
                    with self.hold:
                        return attempt(*args, **kwargs)
            except NotReady as missing:
                prepare = missing.prepare
            except (RuntimeError, ValueError) as error:
                self._raise_if_lost(error)
                raise
            prepare()

    def locked(self, work: Callable[..., T], *args: Any) -> T:
        """Runs `work` atomically. Call it inside `retry`."""
        with self.lock:
            if self.running:  # Called from a function for `jit`, as under `jax.disable_jit`.
                raise TypeError(INSIDE_JIT)
            return uninterrupted(work, *args)

    @entry_point
    def call(
        self, method: Callable[..., Any], /, *args: Any, then: Any = None, **kwargs: Any
    ) -> Any:
        """Calls one of `Methods`, of which only the op runs under the lock.

        `then(result)` runs there too, and gives the result instead.
        """
        return self.retry(method, _Methods(self, then), self.shapes, *args, **kwargs)

    @entry_point
    def call_with_key(self, method: Callable[..., Any], /, **kwargs: Any) -> Any:
        """Like `call`, with the next key, which is used up only if the call succeeds."""
        number = 0
        try:
            with self.lock:
                self.draws = number = self.draws + 1
            return self.call(method, key=self.key(number), **kwargs)
        except BaseException:
            self.give_key_back(number)
            raise

    @contextlib.contextmanager
    def frozen(self, also: Callable[[], None] = lambda: None) -> Iterator[tuple[State, Lease]]:
        """Yields the state with all its steps, which stays valid inside. Adds are still staged.

        `also` runs under the lock at that moment.
        """

        def take() -> tuple[State, Lease]:
            state = self.current_state()
            also()
            return state, self.leaves.lease()

        while True:  # Like `retry`, so that nothing compiles under the hold.
            with self.hold:
                try:
                    found = entry_point(self.locked)(take)
                except NotReady as missing:
                    prepare = missing.prepare
                else:
                    yield found
                    return
            prepare()

    def _raise_if_lost(self, error: Exception) -> None:
        """After an error: if the state is deleted or invalid, records why and raises that."""
        state = self.state
        try:
            jax.block_until_ready(() if self.lost else state)
        except RuntimeError:
            with self.lock:
                if self.state is state:  # Otherwise another thread has only donated it.
                    self.lost = (
                        "This StatefulBuffer lost its store: the state was donated to a call that "
                        "failed on the device, or was deleted. To recover, call load(path) or "
                        f"assign to state. The first error was: {error}"
                    )
                    raise StoreLostError(self.lost) from error

    def with_lease(self, result: T) -> tuple[T, Lease]:
        """A `then` for `call`, if its result may refer to leaves outside the state."""
        return result, self.leaves.lease(result)

    def fetch(self, x: Array) -> Any:
        """Waits for a result, and returns it as Python values. Call it outside the lock."""
        return self.retry(np.asarray, x).tolist()

    def can_sample(self) -> bool:
        """Whether the default view has an anchor to draw. The device is asked once for a state."""

        def ask() -> Array:
            self.flush()
            if self._can_sample[0]() is not self.state.counters:
                answer = self.apply(read.can_sample, self.default_choice)
                self._can_sample = weakref.ref(self.state.counters), answer
            return self._can_sample[1]

        return self.fetch(self.retry(self.locked, ask))

    def to_store_devices(self, tree: PyTree) -> PyTree:
        return jax.tree.map(self._owned_here, tree)

    def _owned_here(self, x: Any) -> Any:
        """Moves a JAX array to the store's devices, and copies NumPy's, as `inputs.owned` does."""
        if isinstance(x, np.ndarray):
            return x.copy()
        elsewhere = isinstance(x, jax.Array) and x.devices() != self.device_set
        return jax.device_put(x, replicated(self.device)) if elsewhere else x

    def key_words(self, number: int) -> tuple[int, int]:
        """Returns the two words of a draw's key. A counter needs no work on the device."""
        return divmod((self.seed * 0x9E3779B97F4A7C15 + number) % 2**64, 2**32)

    def key(self, number: int) -> np.ndarray:
        return np.array(self.key_words(number), np.uint32)

    def give_key_back(self, number: int) -> None:
        with self.lock:
            if number and self.draws == number:  # Unless a later one has been used.
                self.draws -= 1

    def free_tables(self) -> None:
        """If the store is empty, releases its memory until it is next used."""
        found, state = self.retry(self.locked, lambda: (self.apply(read.stored_range), self.state))
        first, size = map(self.fetch, found)
        # After `clear`, the frames of evicted steps may still be needed.
        if not (any(size) or (state.layout.frames and any(first))):
            with self.lock:
                if self.state is state:
                    self.state = state.replace(tables=None)

    # The methods below need the lock.

    def set_state(self, state: State) -> None:
        self._describe(state)
        self.state = state
        self.lost = ""

    def usable_state(self) -> State:
        if self.lost:
            raise StoreLostError(self.lost)
        if self.state.entries["tables"] is None:
            raise NotReady(self._allocate_tables)
        return self.state

    def current_state(self) -> State:
        self.flush()
        return self.usable_state()

    def _allocate_tables(self) -> None:
        """Undoes `free_tables`. It takes the lock itself."""
        shapes = self.shapes.entries["tables"]
        tables = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), shapes)
        with self.lock:
            if (state := self.state).entries["tables"] is None:
                self.state = state.replace(tables=tables)

    def stage(self, add: Staged) -> None:
        if self.lost:
            raise StoreLostError(self.lost)
        self.staged.append(add)

    def apply(self, op: Op, *args: Any, **static: Any) -> Any:
        """Runs an op after the waiting steps. One that writes returns nothing."""
        self.flush()
        if not op.writes:
            return self.run(self._single_op(op), self.usable_state(), *args, **static)
        self.donate(self._single_op(op), *args, **static)
        self.limiter.notice_write()

    def flush(self, count: int | None = None) -> None:
        """Adds the waiting steps to the store, or the `count` oldest."""
        left = len(self.staged) if count is None else count
        while left:
            staging = self.staged[0].staging
            adds = self.staged[: min(_run_length(self.staged, staging), left)]
            advance = self.advance if staging is self.staging else self._advance(staging.packing)
            self.send(advance, staging, adds, 0, NO_SAMPLE, {})
            del self.staged[: len(adds)]  # Other threads may have added more meanwhile.
            left -= len(adds)

    def run_after_adds(self, jitted: compiled.AfterAdds, draw: int, args: Any, kwargs: Any) -> Any:
        """Runs a function that first adds the waiting steps, with the key of draw number `draw`."""
        adds = self.staged[:]
        fused = _run_length(reversed(adds), self.staging)
        self.flush(len(adds) - fused)
        result = self.send(jitted, self.staging, adds[len(adds) - fused :], draw, args, kwargs)
        del self.staged[:fused]
        return result

    def send(
        self, jitted: Any, staging: Staging, adds: list[Staged], draw: int, args: Any, kwargs: Any
    ) -> Any:
        words = staging.words(adds, self.key_words(draw))
        return self.donate(jitted[staging.has_first], words, *args, **kwargs)

    def donate(self, jitted: Jitted, /, *args: Any, **kwargs: Any) -> Any:
        """Passes the state to a function that returns the new state and a result."""
        state = self.usable_state()
        if self.is_held():
            raise _Held
        try:
            self.running = True
            self.state, result = self.run(jitted, state, *args, **kwargs)
        finally:
            self.running = False
        return result

    def run(self, jitted: Jitted, /, *args: Any, **kwargs: Any) -> Any:
        # Equal shardings can be spelled in several ways, and JAX compiles for each.
        kind = args[0].counters.sharding if self.executor.sharding else None
        jitted.require_compiled([self._kind, kind], args, kwargs)
        return jitted.call(*args, **kwargs)

    def is_held(self) -> bool:
        """Whether another thread has the hold. It needs the lock before it can use the state."""
        if is_free := self.hold.acquire(blocking=False):
            self.hold.release()
        return not is_free


class _Methods(Methods):
    """The buffer's methods, which validate their arguments against `Runner.shapes`."""

    def __init__(self, runner: Runner, then: Callable[[Any], Any] | None) -> None:
        self._executor = runner.executor
        self._runner = runner
        self._then = then

    def _run(self, op: Op, state: State, *args: Any, **static: Any) -> Any:
        args = self._runner.to_store_devices(args)

        def apply() -> Any:
            result = self._runner.apply(op, *args, **static)
            return self._then(result) if self._then else result

        return self._runner.locked(apply)


def _without_values(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)


def _run_length(adds: Iterable[Staged], staging: Staging) -> int:
    """How many of the first `adds` one call can take."""
    alike = itertools.takewhile(lambda add: add.staging is staging, adds)
    return len(list(itertools.islice(alike, staging.capacity)))
