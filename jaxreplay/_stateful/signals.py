"""Defers Python's signal handlers while a `StatefulBuffer` changes its state."""

import _signal  # `signal` wraps these two functions in enums, which makes them ten times as slow.
import contextlib
import functools
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax

from jaxreplay._stateful.tracing import EAGER, current_trace, is_jax, require_eager

P = ParamSpec("P")
T = TypeVar("T")

# What Ctrl-C, a terminal, a scheduler or a timer sends. Windows has only some of them.
_NAMES = ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "ALRM", "VTALRM", "PROF", "XCPU", "BREAK")
_SIGNALS = [int(number) for name in _NAMES if (number := getattr(signal, f"SIG{name}", None))]
_MAIN_THREAD = threading.main_thread().ident  # Handlers run only there.


class _Relay:
    """Replaces the handlers during a call. It forwards signals, or queues them if `deferring`."""

    deferring = False
    raised: BaseException | None = None

    def __init__(self) -> None:
        self.handlers = {n: fn for n in _SIGNALS if callable(fn := _signal.getsignal(n))}
        self.pending: dict[int, Any] = {}

    def __call__(self, number: int, frame: Any) -> None:
        # A custom handler may use the buffer, which is unsafe while JAX traces or compiles.
        custom = self.handlers[number] is not signal.default_int_handler
        if self.deferring or (custom and any(is_jax(f) for f, _ in traceback.walk_stack(frame))):
            self.pending[number] = frame
        else:
            self._handle(number, frame)

    def release(self) -> None:
        pending = self.pending
        self.pending = {}
        with contextlib.ExitStack() as calls:  # Each runs, even if an earlier one raises.
            for number, frame in reversed(pending.items()):
                calls.callback(self._handle, number, frame)

    def _handle(self, number: int, frame: Any) -> None:
        try:
            self.handlers[number](number, frame)
        except BaseException as error:
            self.raised = error
            raise

    def restore(self) -> None:
        for number, handler in self.handlers.items():
            if _signal.getsignal(number) is self:  # A handler may have set another.
                _signal.signal(number, handler)


_relay: _Relay | None = None


def entry_point(method: Callable[P, T]) -> Callable[P, T]:
    """Refuses calls from inside a JAX transformation, and relays signals during the call.

    An exception from a handler is raised again at the end, since NumPy and JAX may swallow it.
    """

    @functools.wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        global _relay
        if current_trace(()) is not EAGER:
            require_eager()
            with jax.core.eval_context():
                return call(*args, **kwargs)
        if _relay or threading.get_ident() != _MAIN_THREAD:
            return method(*args, **kwargs)
        relay = _Relay()
        try:
            for number in relay.handlers:
                _signal.signal(number, relay)
            _relay = relay
            return method(*args, **kwargs)
        finally:
            _relay = None
            try:
                relay.restore()
                if relay.pending:
                    relay.release()
            finally:
                if relay.raised:  # It may have interrupted the first `restore`.
                    relay.restore()
                    raise relay.raised from None

    return call


def uninterrupted(work: Callable[..., T], *args: Any) -> T:
    """Inside an entry point: runs `work(*args)`, then the handlers of signals that arrived."""
    if threading.get_ident() != _MAIN_THREAD or (relay := _relay) is None or relay.deferring:
        return work(*args)
    try:
        relay.deferring = True
        return work(*args)
    finally:
        relay.deferring = False
        if relay.pending:
            relay.release()


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Lets Ctrl-C interrupt tracing, during which nothing has been donated yet."""
    if threading.get_ident() != _MAIN_THREAD or (relay := _relay) is None or not relay.deferring:
        yield
        return
    try:
        relay.deferring = False
        yield
    finally:
        relay.deferring = True
