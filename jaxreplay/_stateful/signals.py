"""Holding Python's signal handlers back for a moment."""

import _signal  # `signal` wraps these two functions in enums, which makes them ten times as slow.
import contextlib
import functools
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# What Ctrl-C, a terminal, a scheduler or a timer sends. Windows has only some of them.
_NAMES = ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "ALRM", "VTALRM", "PROF", "XCPU", "BREAK")
_SIGNALS = [int(number) for name in _NAMES if (number := getattr(signal, f"SIG{name}", None))]


_MAIN_THREAD = threading.main_thread().ident  # Handlers run only there.


class _Relay:
    """Stands in for the handlers. Unless it is `holding` it passes signals straight on."""

    holding = False
    raised: BaseException | None = None

    def __init__(self) -> None:
        self.handlers = {n: fn for n in _SIGNALS if callable(fn := _signal.getsignal(n))}
        self.arrived: dict[int, Any] = {}

    def __call__(self, number: int, frame: Any) -> None:
        # A handler may use the buffer, which cannot be done in the middle of a trace.
        may_call = self.handlers[number] is not signal.default_int_handler
        if self.holding or (may_call and _inside_jax(frame)):
            self.arrived[number] = frame
        else:
            self._handle(number, frame)

    def release(self) -> None:
        arrived, self.arrived = self.arrived, {}
        with contextlib.ExitStack() as calls:  # Each runs, even if an earlier one raises.
            for number, frame in reversed(arrived.items()):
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


def _inside_jax(frame: Any) -> bool:
    modules = (f.f_globals.get("__name__", "") for f, _ in traceback.walk_stack(frame))
    return any(name.startswith("jax.") for name in modules)


_relay: _Relay | None = None


def relayed(method: Callable[P, T]) -> Callable[P, T]:
    """Makes `method` raise what a handler raised, which NumPy and JAX may drop or disguise."""

    @functools.wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        global _relay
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
                if relay.arrived:
                    relay.release()
            finally:
                if relay.raised:  # Perhaps in the middle of that.
                    relay.restore()
                    raise relay.raised from None

    return call


def uninterrupted(work: Callable[[], T]) -> T:
    """Runs `work`, and only then the handlers of any signals that came meanwhile."""
    if threading.get_ident() != _MAIN_THREAD:
        return work()
    if (relay := _relay) is None:
        return relayed(uninterrupted)(work)
    if relay.holding:
        return work()
    try:
        relay.holding = True
        return work()
    finally:
        relay.holding = False
        if relay.arrived:
            relay.release()


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Lets Ctrl-C through while a change is being traced, which is before it has begun."""
    if threading.get_ident() != _MAIN_THREAD or (relay := _relay) is None or not relay.holding:
        yield
        return
    try:
        relay.holding = False
        yield
    finally:
        relay.holding = True
