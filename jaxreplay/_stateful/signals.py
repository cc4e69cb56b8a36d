"""Holding Python's signal handlers back for a moment."""

import _signal  # `signal` wraps these two functions in enums, which makes them ten times as slow.
import contextlib
import signal
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

# What Ctrl-C, a terminal, a scheduler or a timer sends. Windows has only some of them.
_NAMES = ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "ALRM", "VTALRM", "PROF", "XCPU", "BREAK")
_SIGNALS = [int(number) for name in _NAMES if (number := getattr(signal, f"SIG{name}", None))]


def uninterrupted(work: Callable[[], T]) -> T:
    """Runs `work`, and only then the handlers of any signals that came meanwhile."""
    if threading.current_thread() is not threading.main_thread():
        return work()  # Handlers run in the main thread alone.
    handlers = {n: handler for n in _SIGNALS if callable(handler := _signal.getsignal(n))}
    arrived: dict[int, Any] = {}
    holding = False

    def hold(number: int, frame: Any) -> None:
        if holding:
            arrived[number] = frame
        else:  # So it does no harm if an interrupt leaves it installed.
            handlers[number](number, frame)

    try:
        for number in handlers:
            _signal.signal(number, hold)
        holding = True
        return work()
    finally:
        try:
            for number, handler in handlers.items():
                _signal.signal(number, handler)
        finally:
            holding = False
            if arrived:
                with contextlib.ExitStack() as calls:  # Each runs, even if an earlier one raises.
                    for number, frame in reversed(arrived.items()):
                        calls.callback(handlers[number], number, frame)
