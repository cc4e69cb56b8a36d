"""A `StatefulBuffer`'s samples: drawn in one call with the waiting adds, and prefetched."""

import collections
import operator
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxreplay._config import same_values
from jaxreplay._external.store import Lease
from jaxreplay._methods import Methods
from jaxreplay._ops import read
from jaxreplay._ops.sampling import consumes
from jaxreplay._ops.write import empty
from jaxreplay._sample import Sample
from jaxreplay._state import State
from jaxreplay._stateful import compiled
from jaxreplay._stateful.devices import moved_to
from jaxreplay._stateful.rate import Ticket
from jaxreplay._stateful.runner import Runner
from jaxreplay._stateful.signals import entry_point, uninterrupted
from jaxreplay._store import Layout
from jaxreplay.custom import View

# A larger batch gets its own call: a donating call that ran out of memory would lose the store.
_MAX_FUSED_BYTES = 2**24
# A call costs more than a small batch does, so several of those are prefetched in one.
_MAX_GROUP = 8
_MAX_GROUP_BYTES = 2**20

_Request = tuple[int, Any, Any]
"""What a prefetched batch must match: its size, its `Choice`, and if sharded its `beta`."""


class _Drawn(NamedTuple):
    """One batch that was drawn.

    Attributes:
        batch: As it came from the state, or with no `lease` already on its way to the caller.
        available: A list that the batches of one call share. It has whether there was anything to
            draw: on the device, or as a `bool` once that was fetched.
        number: Of the draw, which determines its key.
    """

    batch: Sample[Any] | Future[Sample[Any]]
    lease: Lease | None
    available: list[Any]
    beta: Any
    number: int


class Batches:
    """Draws for `sample` and `take`.

    Attributes:
        resets: How often batches that were read ahead had to be dropped, as after `clear`.
    """

    def __init__(self, runner: Runner, device: Any, prefetch: int) -> None:
        self.device = device
        self._runner = runner
        self.prefetch = prefetch
        self.resets = 0
        self._prefetched = collections.deque[_Drawn]()
        self._redraw = collections.deque[int]()  # Draws that were prefetched when a save was made.
        self._request: _Request = (0, None, None)
        self._is_annealed = False
        self._known_nbytes: dict[tuple[int, Any], int] = {}

    def _request_of(
        self,
        batch_size: int,
        view: Any = None,
        beta: Any = None,
        sampler: Any = None,
        fields: Any = None,
    ) -> tuple[_Request, Any]:
        """Validates the arguments of `sample`, and also returns `beta`."""
        runner = self._runner
        is_default = view is None and sampler is None and fields is None
        fields = tuple(fields) if isinstance(fields, list) else fields  # So that it can be cached.
        choice = None if is_default else runner.choose(view, sampler, None, fields)
        if beta is not None:
            beta = runner.executor.spec.beta((choice or runner.default_choice).sampler, beta)
        # The weights of a sharded batch cannot be recomputed for another beta.
        return (batch_size, choice, beta if runner.executor.devices > 1 else None), beta

    def sample(self, batch_size: int, *arguments: Any) -> Sample[Any]:
        runner = self._runner
        request, beta = self._request_of(batch_size, *arguments)
        if not runner.limiter.rate:
            return self._batch(None, request, beta)
        batch: Any = None

        def attempt(ticket: Ticket) -> Any:
            nonlocal batch
            batch = batch or self._batch(ticket, request, beta)
            # Another learner may have been counted meanwhile.
            runner.locked(self.count, ticket, drawn_rows(batch))
            return batch

        return runner.limiter.admit(attempt)

    def _batch(self, ticket: Ticket | None, request: _Request, beta: Any) -> Sample[Any]:
        drawn = self._available(ticket, request, beta)
        batch = drawn.batch.result() if isinstance(drawn.batch, Future) else drawn.batch
        if drawn.lease:
            batch = self._delivered(batch, drawn.lease)
        if drawn.beta != beta:
            beta = (request[1] or self._runner.default_choice).beta if beta is None else beta
            batch = batch._replace(weight=_weights(batch.probability, beta))
        return batch

    def count(self, ticket: Ticket, rows: int) -> None:
        self._runner.limiter.check(ticket)
        self._runner.limiter.count_rows(rows)

    def _available(self, ticket: Ticket | None, request: _Request, beta: Any) -> _Drawn:
        """Returns a draw that has rows. One that was prefetched too early is drawn again."""
        runner = self._runner
        nbytes = self._nbytes(*request[:2])
        while True:
            if ticket:
                runner.limiter.check(ticket)
            drawn, is_new = runner.retry(runner.locked, self._next, request, beta, nbytes)
            if type(drawn.available[0]) is not bool:
                drawn.available[0] = runner.fetch(drawn.available[0])
            if drawn.available[0]:
                return drawn
            with runner.lock:
                numbers = [drawn.number, *(x.number for x in self._prefetched)]
                self._drop_prefetched()
                for number in reversed(numbers):
                    runner.give_key_back(number)
            if is_new:
                if ticket:
                    runner.limiter.starve(ticket)
                raise _nothing_to_sample(runner, request[1] or runner.default_choice)

    def _delivered(self, batch: Sample[Any], lease: Lease) -> Sample[Any]:
        if not lease.is_needed:
            return moved_to(self.device, batch)
        # A signal handler's own call could wait for the files that this thread is reading.
        return uninterrupted(_delivered, batch, lease, self.device, self._runner.device)

    def take(self, batch_size: int, beta: Any, fields: Any) -> Sample[Any]:
        runner, limiter = self._runner, self._runner.limiter
        choice = self._choice_to_take(batch_size, beta, fields)
        old: Any = None
        new: Any = None
        number = counted = 0

        def attempt(ticket: Ticket) -> Sample[Any]:
            nonlocal old, new, counted
            while True:  # Repeats if the state changed before the commit.
                limiter.check(ticket)
                old, taken, batch, rows = runner.retry(self._peek, batch_size, choice, number)
                if limiter.rate and batch_size and not rows:
                    limiter.starve(ticket)
                with runner.lock:
                    if runner.state is old:
                        runner.state = new = taken
                        limiter.rows += (counted := rows)
                        limiter.notice_write()
                        return batch

        # Deferred signal handlers run as `_peek` returns, so the commit comes after it. Python runs
        # handlers only at calls and loops: add none between this `try` and the user's code.
        try:
            with runner.lock:
                runner.draws = number = runner.draws + 1
            return limiter.admit(attempt)
        except BaseException:
            with runner.lock:
                if runner.state is new:  # The signal arrived after the commit.
                    runner.state = old
                    limiter.rows -= counted
                runner.give_key_back(number)
            raise

    @entry_point
    def _choice_to_take(self, size: int, beta: Any, fields: Any) -> read.Choice:
        (_, choice, _), beta = self._request_of(size, beta=beta, fields=fields)
        self._nbytes(size, choice)
        choice = choice or self._runner.default_choice
        return choice if beta is None else choice._replace(beta=beta)

    @entry_point
    def _peek(self, size: int, choice: read.Choice, number: int) -> tuple[State, State, Any, int]:
        """Returns the state, what `take` makes of it, the batch and its rows. Nothing changes."""
        runner = self._runner
        args, share = (runner.key(number), choice), size // runner.executor.devices

        def draw() -> tuple[State, dict[str, Any], Sample[Any], Lease]:
            if size and consumes(runner.executor.spec.sampler):
                changed, batch = runner.apply(read.take, *args, size=share)
            else:
                changed, batch = {}, runner.apply(read.sample, *args, size=share)
            return runner.state, changed, batch, runner.leaves.lease(batch)

        def peek() -> tuple[State, State, Sample[Any], int]:
            old, changed, batch, lease = runner.locked(draw)
            rows = drawn_rows(batch) if runner.limiter.rate else 0
            return old, old.replace(**changed), self._delivered(batch, lease), rows

        with runner.hold:  # Or steps that keep coming would make every attempt fail.
            return uninterrupted(peek)

    def warm_up(self, batch_size: int, **arguments: Any) -> Sample[Any]:
        """Runs each program that `sample` or `take` will, without keeping what they change."""
        runner, staging = self._runner, self._runner.staging
        request, beta = self._request_of(batch_size, **arguments)
        nbytes = self._nbytes(*request[:2])
        samplers = runner.executor.spec.parts.samplers
        if consumes(samplers[0]) and arguments.keys() <= {"beta", "fields"}:
            choice = self._choice_to_take(batch_size, beta, arguments.get("fields"))
            batch = runner.retry(self._peek, batch_size, choice, 0)[2]
            if consumes(samplers[-1]):
                return batch
        for count in {1, self._group(nbytes)}:
            args = self._arguments(request, beta, count)
            for adds in ([staging.masked], [staging.masked] * min(2, staging.capacity)):
                if nbytes <= _MAX_FUSED_BYTES:
                    runner.retry(
                        runner.locked, runner.send, runner.advance, staging, adds, 0, args, {}
                    )
            (batch, *_), _ = runner.retry(runner.locked, self._draw_apart, 0, args)
        if self.prefetch and beta is not None:
            _weights(moved_to(self.device, batch.probability), beta)
        return moved_to(self.device, batch)

    def pending(self) -> list[int]:
        """Returns the numbers of the draws whose batches `sample` has yet to return."""
        return [drawn.number for drawn in self._prefetched] + list(self._redraw)

    def reset(self, redraw: Iterable[int] = ()) -> None:
        """Drops the prefetched batches. The next ones use the keys of the draws in `redraw`."""
        self._drop_prefetched()
        self.resets += 1
        self._redraw = collections.deque(redraw)
        self._request = (0, None, None)

    def _drop_prefetched(self) -> None:
        while self._prefetched:
            if isinstance(batch := self._prefetched.pop().batch, Future):
                batch.cancel()

    def _nbytes(self, batch_size: int, choice: Any) -> int:
        """Returns the bytes of a batch with all its leaves, or raises if it cannot fit."""
        if (key := (batch_size, choice and jax.tree.structure(choice))) not in self._known_nbytes:
            runner, executor = self._runner, self._runner.executor
            state = runner.shapes
            if runner.leaves.has_leaves:
                whole = empty.eval_shape(runner.leaves.layout, executor.spec.parts)
                state = whole.replace(counters=state.counters)
            args = state, np.zeros(2, np.uint32), choice or runner.default_choice
            size = executor.per_device("batch_size", batch_size)
            self._known_nbytes[key] = executor.check_batch(read.sample, *args, size=size)
        return self._known_nbytes[key]

    def _group(self, nbytes: int) -> int:
        """At most about half of the prefetched, so that a group is drawn while others are used."""
        most = 1 if self._runner.executor.sharding else min(self.prefetch // 2 + 1, _MAX_GROUP)
        return max(min(most, _MAX_GROUP_BYTES // (nbytes + 1)), 1)

    def _next(self, request: _Request, beta: Any, nbytes: int) -> tuple[_Drawn, bool]:
        """Returns this call's batch and whether it is new. It also draws for the next calls."""
        if not (self.prefetch and self._switch_to(request)):
            return self._draw(request, beta, nbytes)[0], True
        is_new = not self._prefetched
        while (self._redraw or not self._prefetched) and len(self._prefetched) <= self.prefetch:
            self._prefetched += map(self._started, self._draw(request, beta, nbytes))
        group = self._group(nbytes)
        while len(self._prefetched) + group <= self.prefetch + 1:
            self._prefetched += map(self._started, self._draw(request, beta, nbytes, group))
        return self._prefetched.popleft(), is_new

    def _started(self, drawn: _Drawn) -> _Drawn:
        if not (self.device or self._runner.leaves.has_leaves):
            return drawn
        return _Drawn(self.on_its_way(drawn.batch, drawn.lease), None, *drawn[2:])

    def on_its_way(self, batch: Any, lease: Any) -> Sample[Any] | Future[Sample[Any]]:
        """Starts to read a batch's leaves from outside the state, and to move it to its device."""
        args = batch, lease, self.device, self._runner.device
        return self._runner.leaves.in_background(_delivered, *args)

    def _switch_to(self, request: _Request) -> bool:
        """Drops prefetched batches that do not match. Returns whether prefetching is worthwhile."""
        previous = self._request
        if request is previous:  # The call is being tried again.
            return not self._is_annealed
        self._request = request
        differs = annealed = False
        if any(map(operator.is_not, previous, request)):
            old, new = ((size, jax.tree.structure(x)) for size, x, _ in (previous, request))
            differs = old != new
            # With a gamma that changes at each call, every prefetched batch would be dropped.
            annealed = not differs and not same_values(previous, request)
        if differs or annealed:
            self._drop_prefetched()
        self._is_annealed = annealed
        return not annealed

    def _arguments(self, request: _Request, beta: Any, count: int) -> tuple[Any, ...]:
        return request[1], beta, (count, request[0] // self._runner.executor.devices)

    def _draw(self, request: _Request, beta: Any, nbytes: int, count: int = 1) -> list[_Drawn]:
        runner = self._runner
        number = self._redraw[0] if self._redraw else runner.draws + 1
        args = self._arguments(request, beta, count)
        if runner.staged and nbytes <= _MAX_FUSED_BYTES and compiled.may_donate():
            batches, flag = runner.run_after_adds(runner.advance, number, args, {})
        else:
            batches, flag = self._draw_apart(number, args)
        if self._redraw:
            self._redraw.popleft()
        else:
            runner.draws = number + count - 1
        available, lease = [flag], runner.leaves.lease
        return [_Drawn(x, lease(x), available, beta, number + i) for i, x in enumerate(batches)]

    def _draw_apart(self, number: int, args: tuple[Any, ...]) -> Any:
        runner = self._runner
        return runner.run(runner.draw, runner.current_state(), runner.key(number), *args)


def _delivered(batch: Sample[Any], lease: Lease, device: Any, store_device: Any) -> Sample[Any]:
    """Gives a batch the leaves that are kept outside the state, and moves it to its device."""
    return moved_to(device, lease.resolve(batch, device or store_device))


def drawn_rows(batch: Sample[Any]) -> int:
    """The rows that have an anchor."""
    return int(np.count_nonzero(np.asarray(batch.anchor.env) >= 0))


@jax.jit
def _weights(probability: Array, beta: Any) -> Array:
    return read.importance(probability, probability.min(initial=1), beta)


def _nothing_to_sample(runner: Runner, choice: read.Choice) -> ValueError:
    if anchors := runner.fetch(runner.call(Methods.num_anchors, view=choice.view)):
        why = f"{choice.sampler!r} gives a mass of 0 to all {anchors:,} anchors."
    else:
        size = runner.fetch(runner.call(Methods.size))
        why = _why_no_anchor(runner.shapes.layout, choice.view, size)
    return ValueError(f"There is nothing to sample: {why} Check can_sample() first.")


def _why_no_anchor(layout: Layout, view: View, size: int) -> str:
    if not size:
        return "the buffer is empty."
    rule = layout.resolve(view.rule())
    steps = rule.before + 1 + rule.after
    needs = {
        "a finished episode": rule.finished_only,
        "an episode's first step": rule.first_only,
        f"{steps} steps in a row{' of one episode' * rule.within_episode}": steps > 1,
        "the step after it, since next_obs is not recorded": rule.needs_next_obs,
        "all the earlier frames of its stack": layout.history,
    }
    return (
        f"{view!r} has no anchor among the {size:,} stored steps. An anchor needs "
        f"{' and '.join(need for need, applies in needs.items() if applies) or 'more steps'}, "
        f"within the {layout.ring.capacity:,} that each env stores. Add more, or raise capacity."
    )
