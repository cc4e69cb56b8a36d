"""`Rate`, and the waiting that keeps actors and a learner at it."""

import contextlib
import dataclasses
import queue
import time
from collections.abc import Callable
from typing import Any, TypeVar

from jaxreplay import _arguments
from jaxreplay._config import Config
from jaxreplay._stateful.signals import wait_for

T = TypeVar("T")


class Closed(RuntimeError):
    """The `StatefulBuffer` was closed: before an add, while a call waited, or below `min_size`.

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


class _NotYet(Exception):
    """The call must wait, and then try again."""


class Ticket:
    """One call that adds or samples, from its first attempt to its last.

    Attributes:
        changes: `Limiter`'s count of changes to the store, when this attempt began.
        is_starved: The ratio lets it sample, but since the last change it found nothing to draw.
        is_excused: It may add whatever the ratio, since there is nothing to draw.
    """

    changes = 0
    is_starved = False
    is_excused = False
    has_waited = False

    def __init__(self, is_sampler: bool) -> None:
        self.is_sampler = is_sampler
        # Unlike a condition's, its methods are single C calls, which Ctrl-C cannot leave half done.
        self.wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def is_woken(self, seconds: float | None) -> bool:
        woken = False
        with contextlib.suppress(queue.Empty):
            woken = self.wakeups.get(timeout=seconds)
            while True:
                self.wakeups.get_nowait()
        return woken


class Limiter:
    """Counts the steps and rows of one buffer, and makes calls wait. Change it under `lock`."""

    def __init__(self, rate: Rate | None, lock: Any) -> None:
        self.rate = rate
        self.closed = False
        self.added = 0
        self.rows: float = 0
        self._lock = lock
        self._changes = 0
        self._tickets: set[Ticket] = set()

    def admit(self, attempt: Callable[[Ticket], T], can_sample: Any = None) -> T:
        """Calls `attempt` until `check` and `starve` let it finish, and waits in between.

        An add gives `can_sample`, which asks the device. Call this without the lock.
        """
        ticket = Ticket(is_sampler=can_sample is None)
        start = time.monotonic()
        try:
            self._tickets.add(ticket)  # Before the attempt, so that it misses no change.
            while True:
                ticket.changes = self._changes
                try:
                    return attempt(ticket)
                except _NotYet:
                    pass
                ticket.is_excused = not (ticket.is_sampler or can_sample())
                if not ticket.is_excused:
                    self._wait(ticket, time.monotonic() - start)
        finally:
            self._tickets.discard(ticket)

    def _wait(self, ticket: Ticket, waited: float) -> None:
        rate: Any = self.rate
        left = None if rate.timeout is None else rate.timeout - waited
        ticket.has_waited = True
        if (left is not None and left <= 0) or not wait_for(ticket.is_woken, left):
            call, wanted = (
                ("Sampling", "more steps") if ticket.is_sampler else ("Adding", "samples")
            )
            raise TimeoutError(
                f"{call} waited {rate.timeout:g} s for "
                f"{'something to draw' if ticket.is_starved else wanted}: {self.rows:,.0f} rows "
                f"have been sampled and {self.added:,} steps added, under {rate!r}. Check that "
                "another thread is at work, or raise timeout."
            )

    def check(self, ticket: Ticket) -> None:
        """Ends the attempt unless the counts let the call go on."""
        if not self.closed:
            if not (ticket.is_excused or self._allows(ticket)):
                raise _NotYet
        elif ticket.has_waited:
            raise Closed("This buffer was closed while the call was waiting.")
        elif not ticket.is_sampler:
            raise Closed("This buffer is closed, so it takes no more steps.")
        elif self.rate and self.added < self.rate.min_size:
            added = f"{self.added:,} steps, and sampling needs min_size={self.rate.min_size}"
            raise Closed(f"This buffer was closed after {added}.")

    def starve(self, ticket: Ticket) -> None:
        """For a sampler that found nothing to draw: ends the attempt, if more steps may come."""
        with self._lock:
            if self.rate and not (self.closed and not ticket.has_waited):
                ticket.is_starved = ticket.changes == self._changes
                self._wake(lambda other: not other.is_sampler)
                raise _NotYet

    def _allows(self, ticket: Ticket) -> bool:
        if (rate := self.rate) is None:
            return True
        if ticket.is_sampler:
            return self.added >= rate.min_size and self._lead(rate) <= rate.slack
        # A learner may wait for what the default view does not: a queue, or a longer window.
        return self._lead(rate) >= -rate.slack or any(x.is_starved for x in tuple(self._tickets))

    def _lead(self, rate: Rate) -> float:
        return self.rows - rate.rows_per_step * (self.added - rate.min_size)

    def _wake(self, which: Callable[[Ticket], bool]) -> None:
        for ticket in filter(which, tuple(self._tickets)):
            ticket.wakeups.put(True)

    def count_rows(self, rows: int) -> None:
        self.rows += rows
        if self.rate:
            self._wake(self._allows)

    def count_steps(self, steps: int) -> None:
        """A starved learner lets one add through, and must then look again."""
        self.added += steps
        self._changes += 1
        for ticket in tuple(self._tickets):
            ticket.is_starved = False
        self.count_rows(0)

    def notice_write(self) -> None:
        """Any write may give a learner something to draw, or take its last anchor."""
        if self.rate:
            self.count_steps(0)
            self._wake(lambda ticket: not ticket.is_sampler)

    def close(self) -> None:
        self.closed = True
        self._wake(lambda _: True)

    def restart(self, added: int, lead: float = 0) -> None:
        """Counts `added` steps, and as many rows as put the learner `lead` ahead."""
        self.added, self.rows = added, 0
        if (rate := self.rate) and added >= rate.min_size:
            self.rows = lead + rate.rows_per_step * (added - rate.min_size)
        self.notice_write()

    def count_at_ratio(self, steps: int) -> None:
        """Counts steps as if the learner had already sampled its rows for them."""
        is_counting = self.rate and self.added >= self.rate.min_size
        self.restart(self.added + steps, self._lead(self.rate) if self.rate and is_counting else 0)

    def notes(self) -> dict[str, Any]:
        """What `resume` needs."""
        if (rate := self.rate) is None:
            return {}
        settings = [rate.rows_per_step, rate.min_size, rate.slack]
        return {"rate": {"added": self.added, "rows": self.rows, "settings": settings}}

    def resume(self, added: int, rows: float, settings: list[Any] | None = None) -> None:
        """Under another `Rate` than the one that counted, the lead carries over within the slack.

        Saves before version 4 have no `settings`.
        """
        if (rate := self.rate) is None:
            return
        ours = [rate.rows_per_step, rate.min_size, rate.slack]
        ratio, min_size, _ = settings or ours
        lead = rows - ratio * max(added - min_size, 0)
        self.restart(added, lead if settings == ours else min(max(lead, -rate.slack), rate.slack))
