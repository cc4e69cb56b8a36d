"""Defers Python's signal handlers while a `StatefulBuffer` changes its state."""

import _signal  # `signal` wraps these two functions in enums, which makes them ten times as slow.
import contextlib
import ctypes
import functools
import math
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jaxreplay._stateful.tracing import EAGER, current_trace, is_jax, require_eager

P = ParamSpec("P")
T = TypeVar("T")

# What Ctrl-C, a terminal, a scheduler or a timer sends. Windows has only some of them.
_NAMES = ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "ALRM", "VTALRM", "PROF", "XCPU", "BREAK")
_SIGNALS = [int(number) for name in _NAMES if (number := getattr(signal, f"SIG{name}", None))]
_MAIN_THREAD = threading.main_thread().ident  # Handlers run only there.
_RESPONSE_SECONDS = 0.2

# Unlike `CDLL`, it keeps the GIL. A `struct sigaction` has 152 bytes on Linux, and fewer elsewhere.
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: 0
_Action = ctypes.c_uint64 * 32


def _set_handler(number: int, handler: Any) -> None:
    """Replaces Python's handler alone. `signal` also removes one that C code has put over it."""
    _sigaction(number, None, action := _Action())
    try:
        _signal.signal(number, handler)
    finally:
        _sigaction(number, action, None)


class _Relay:
    """Replaces the handlers during a call. It forwards signals, or queues them if `deferring`."""

    deferring = False
    running = 0  # How many handlers.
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
            self.running += 1
            self.handlers[number](number, frame)
        except BaseException as error:
            self.raised = error
            raise
        finally:
            self.running -= 1

    def restore(self) -> None:
        for number, handler in self.handlers.items():
            if _signal.getsignal(number) is self:  # A handler may have set another.
                _set_handler(number, handler)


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
                _set_handler(number, relay)
            _relay = relay
            return method(*args, **kwargs)
        finally:
            _relay = None
            try:
                relay.restore()
                if relay.pending:
                    relay.release()
            finally:
                if relay.raised:  # A handler may have interrupted the first `restore`.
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


def is_in_handler() -> bool:
    """Whether the caller is a signal handler that has interrupted a buffer's call."""
    return threading.get_ident() == _MAIN_THREAD and bool(_relay and _relay.running)


def wait_for(get: Callable[[float | None], T], seconds: float | None = None) -> T:
    """Calls `get(timeout)` until it is true, or `seconds` have passed, and lets handlers run.

    A signal ends a wait on a lock only on POSIX, and a notebook's stop button may send none.
    """
    if threading.get_ident() != _MAIN_THREAD:
        return get(seconds)
    deadline = math.inf if seconds is None else time.monotonic() + seconds
    while True:
        uninterrupted(lambda: None)  # Runs the handlers that were put off while JAX was at work.
        left = max(deadline - time.monotonic(), 0)
        if (result := get(min(left, _RESPONSE_SECONDS))) or left <= _RESPONSE_SECONDS:
            return result
