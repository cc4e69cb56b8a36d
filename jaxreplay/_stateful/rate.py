"""`Rate`, and the waiting that keeps actors and a learner at it."""

import contextlib
import dataclasses
import math
import queue
import time
import weakref
from collections.abc import Callable
from typing import Any

from jaxreplay import _arguments
from jaxreplay._config import Config
from jaxreplay._state import State
from jaxreplay._stateful.runner import Runner

# Adds and samples wake the waiting calls. This often, they also notice any other change.
_POLL_SECONDS = 0.05


class Closed(RuntimeError):
    """The `StatefulBuffer` was closed: before an add, or while a call was waiting.

    Examples:
        >>> from jaxreplay import Buffer, StatefulBuffer
        >>> with StatefulBuffer(Buffer(8), 0) as replay:
        ...     replay.add(7)
        >>> try:
        ...     replay.add(8)
        ... except Closed:
        ...     print(len(replay))
        1
    """


class Rate(Config):
    """Makes a `StatefulBuffer`'s threads wait, so that rows are sampled at a set ratio to adds.

    Let `d = rows sampled - rows_per_step * (steps added - min_size)`. Sampling waits while
    `d > slack`, before `min_size` steps have been added, and while it has nothing to draw. Adding
    waits while `d < -slack` and the learner has something to draw. A call that starts may
    overshoot, so both sides never wait at once, whatever the sizes of their calls.

    Attributes:
        rows_per_step: The replay ratio: how many rows are sampled for each step of one env.
        min_size: The steps to add before the first sample.
        slack: How many rows either side may be ahead. With more, threads wait less often.
        timeout: A call that has waited this many seconds raises `TimeoutError` and changes nothing.

    Examples:
        >>> from jaxreplay import Buffer, StatefulBuffer
        >>> replay = StatefulBuffer(Buffer(8), 0, rate=Rate(4, slack=4, timeout=0))
        >>> replay.add(7)
        >>> replay.sample(8).data.shape
        (8,)
        >>> replay.sample(8)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        TimeoutError: Sampling waited 0 s for more steps...
    """

    rows_per_step: float
    _: dataclasses.KW_ONLY
    min_size: int = 1
    slack: float
    timeout: float | None = None

    _is_pytree = False

    def __post_init__(self) -> None:
        self._validate(_arguments.number, "rows_per_step", "slack", "timeout")
        self._validate(_arguments.integer, "min_size")
        if self.rows_per_step == 0:
            raise ValueError("rows_per_step must be above 0. To limit nothing, leave rate out.")


@dataclasses.dataclass(eq=False)
class _Waiter:
    is_sampler: bool
    is_starved: bool = False
    """Whether the ratio lets it sample, but there is nothing for it to draw."""
    # Unlike a condition's, its methods are single C calls, which Ctrl-C cannot leave half done.
    wakeups: queue.SimpleQueue[None] = dataclasses.field(default_factory=queue.SimpleQueue)


class Limiter:
    """Counts the steps and rows of one buffer. The counts change only under the runner's lock."""

    def __init__(self, runner: Runner, rate: Rate | None) -> None:
        self.rate = rate
        self.closed = False
        self.added = 0
        self.rows: float = 0
        self._runner = runner
        self._waiters: set[_Waiter] = set()
        self._last_answer: tuple[Any, bool] = (lambda: None, False)

    @property
    def applies(self) -> bool:
        """Once the buffer is closed, no more steps can come, so the ratio no longer holds."""
        return self.rate is not None and not self.closed

    def _lead(self, rate: Any) -> float:
        return self.rows - rate.rows_per_step * (self.added - rate.min_size)

    def start_from(self, size: int) -> None:
        """Counts steps that came with no counts as if they had been sampled at the ratio."""
        self.added = size
        self.rows = self.rate.rows_per_step * max(size - self.rate.min_size, 0) if self.rate else 0
        self.wake()

    def count(self, steps: int = 0, rows: int = 0) -> None:
        self.added += steps
        self.rows += rows
        self.wake()

    def close(self) -> None:
        self.closed = True
        self.wake()

    def wake(self) -> None:
        for waiter in tuple(self._waiters):
            if self.allows_sampling() if waiter.is_sampler else self._needs_steps():
                waiter.wakeups.put(None)

    def allows_sampling(self) -> bool:
        rate = self.rate
        return (
            not rate
            or self.closed
            or (self.added >= rate.min_size and self._lead(rate) <= rate.slack)
        )

    def _needs_steps(self) -> bool:
        if not self.rate or self.closed or self._lead(self.rate) >= -self.rate.slack:
            return True
        # A learner may wait for what the default view does not: a queue, or a longer window.
        return any(waiter.is_starved for waiter in tuple(self._waiters))

    def allows_adding(self) -> bool:
        if self.closed:
            raise Closed("This buffer is closed, so it takes no more steps.")
        return self._needs_steps() or not self.can_sample()

    def can_sample(self) -> bool:
        """That of the default view. The device is asked once for each state."""

        def ask(runner: Runner, state: State) -> bool:
            if self._last_answer[0]() is not state.counters:
                self._last_answer = weakref.ref(state.counters), runner.can_sample(state).item()
            return self._last_answer[1]

        return self._runner.query(ask)

    def deadline(self) -> float:
        timeout = self.rate.timeout if self.rate else None
        return time.monotonic() + (math.inf if timeout is None else timeout)

    def wait(self, deadline: float, has_rows: Callable[[], bool] | None = None) -> None:
        """Returns once sampling may go on and `has_rows`; or without that, once adding may.

        Call it without the lock, and check again once you hold it.
        """
        waiter = _Waiter(is_sampler=has_rows is not None)
        try:
            self._waiters.add(waiter)
            while not self._is_over(waiter, has_rows):
                if (left := deadline - time.monotonic()) <= 0:
                    raise self._timeout(waiter)
                with contextlib.suppress(queue.Empty):
                    waiter.wakeups.get(timeout=min(left, _POLL_SECONDS))
                    while True:
                        waiter.wakeups.get_nowait()
        finally:
            self._waiters.discard(waiter)

    def _is_over(self, waiter: _Waiter, has_rows: Callable[[], bool] | None) -> bool:
        if self.closed:
            raise Closed("This buffer was closed while the call was waiting.")
        if has_rows is None:
            return self.allows_adding()
        is_allowed = self.allows_sampling()
        was_starved = waiter.is_starved
        waiter.is_starved = is_allowed and not has_rows()
        if waiter.is_starved and not was_starved:
            self.wake()
        return is_allowed and not waiter.is_starved

    def _timeout(self, waiter: _Waiter) -> TimeoutError:
        rate: Any = self.rate
        call, wanted = ("Sampling", "more steps") if waiter.is_sampler else ("Adding", "samples")
        return TimeoutError(
            f"{call} waited {rate.timeout:g} s for "
            f"{'something to draw' if waiter.is_starved else wanted}: {self.rows:,.0f} rows have "
            f"been sampled and {self.added:,} steps added, under {rate!r}. Check that another "
            "thread is at work, or raise timeout."
        )
