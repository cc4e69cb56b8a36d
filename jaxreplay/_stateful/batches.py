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
from jaxreplay._ops import read
from jaxreplay._ops.sampling import consumes
from jaxreplay._sample import Sample
from jaxreplay._state import State
from jaxreplay._stateful import compiled
from jaxreplay._stateful.devices import moved_to
from jaxreplay._stateful.rate import Limiter
from jaxreplay._stateful.runner import Runner
from jaxreplay._store import Layout
from jaxreplay.custom import Sampler, View

# A larger batch gets its own call: a donating call that ran out of memory would lose the store.
_MAX_FUSED_BYTES = 2**24
# A call costs more than a small batch does, so several of those are prefetched in one.
_MAX_GROUP = 8
_MAX_GROUP_BYTES = 2**20

_Request = tuple[int, Any, Any]
"""What a prefetched batch must match: its size, its `Choice`, and if sharded its `beta`."""


class _Available:
    """Whether there was anything to sample. The first call waits for the draw."""

    def __init__(self, runner: Runner, flag: Array) -> None:
        self._runner = runner
        self._flag: Any = flag

    def __call__(self) -> bool:
        if type(flag := self._flag) is not bool:
            self._flag = flag = self._runner.fetch(flag)
        return flag


class _Drawn(NamedTuple):
    batch: Sample[Any] | Future[Sample[Any]]
    available: _Available
    beta: Any
    number: int  # Of the draw, which determines its key.


class Batches:
    def __init__(self, runner: Runner, limiter: Limiter, device: Any, prefetch: int) -> None:
        self.device = device
        self._limiter = limiter
        self._runner = runner
        self._prefetch = prefetch
        self._prefetched = collections.deque[_Drawn]()
        self._redraw = collections.deque[int]()  # Draws that were prefetched when a save was made.
        self._request: _Request = (0, None, None)
        self._known_nbytes: dict[tuple[int, Any], int] = {}

    def sample(
        self, batch_size: int, view: Any, beta: Any, sampler: Any, fields: Any
    ) -> Sample[Any]:
        runner = self._runner
        is_default = view is None and sampler is None and fields is None
        fields = tuple(fields) if isinstance(fields, list) else fields  # So that it can be cached.
        choice = None if is_default else runner.choose(view, sampler, None, fields)
        view, sampler, default_beta, _ = choice or runner.default_choice
        beta = None if beta is None else runner.executor.spec.beta(sampler, beta)
        # The weights of a sharded batch cannot be recomputed for another beta.
        request = batch_size, choice, beta if runner.executor.devices > 1 else None
        if self._limiter.applies:
            drawn = self._when_allowed(request, beta)
        else:
            drawn = runner.mutate(self._next, request, beta, flush=False)
            if not drawn.available():
                runner.mutate(_refuse_empty, view, sampler, drawn.number)
        batch = _finished(drawn)
        if drawn.beta != beta:
            weight = _weights(batch.probability, default_beta if beta is None else beta)
            return batch._replace(weight=weight)
        return batch

    def _when_allowed(self, request: _Request, beta: Any) -> _Drawn:
        limiter = self._limiter
        choice = request[1] or self._runner.default_choice

        def attempt(runner: Runner, state: State) -> _Drawn | None:
            if not limiter.allows_sampling():
                return None
            drawn = self._next(runner, state, request, beta)
            if not drawn.available():
                _give_key_back(runner, drawn.number)
                return None
            limiter.count(rows=drawn_rows(_finished(drawn)))
            return drawn

        def has_rows() -> bool:
            return self._runner.query(lambda x, _: x.apply(read.can_sample, choice)).item()

        deadline = limiter.deadline()
        while (drawn := self._runner.mutate(attempt, flush=False)) is None:
            limiter.wait(deadline, has_rows)
        return drawn

    def take(self, batch_size: int, beta: Any, fields: Any) -> Sample[Any]:
        runner = self._runner
        limiter = self._limiter

        def take(runner: Runner, state: State) -> tuple[State, State, Sample[Any] | None, int]:
            if limiter.applies and not (limiter.allows_sampling() and self._can_take()):
                return state, state, None, 0
            new, batch = runner.with_key(
                state, Runner.take, batch_size=batch_size, beta=beta, fields=fields
            )
            return state, new, self.delivered(batch), drawn_rows(batch) if limiter.rate else 0

        # Deferred signal handlers run as `mutate` returns, so the commit comes after it. Python
        # runs handlers only at calls and loops: add none between the `try` block and the return.
        deadline = limiter.deadline()
        while True:
            old: Any = None
            new: Any = None
            counted = 0
            try:
                with runner.lock:
                    while runner.state is not old:  # Repeats if a handler changed the state.
                        old, new, batch, rows = runner.mutate(take)
                    runner.state = new
                    limiter.rows += (counted := rows)
                    limiter.wake()
            except BaseException:
                with runner.lock:
                    if runner.state is new:  # The signal arrived after the commit.
                        runner.state = old
                        limiter.rows -= counted
                raise
            if batch is not None:
                return batch
            limiter.wait(deadline, self._can_take)

    def _can_take(self) -> bool:
        """Whether `take` would give a row. A queue with no `then` gives only those that wait."""
        samplers = self._runner.executor.spec.parts.samplers
        if consumes(samplers[0]) and np.asarray(self._runner.query(Runner.waiting)).any():
            return True
        return not consumes(samplers[-1]) and self._limiter.can_sample()

    def pending(self) -> list[int]:
        """Returns the numbers of the draws whose batches `sample` has yet to return."""
        return [drawn.number for drawn in self._prefetched] + list(self._redraw)

    def reset(self, redraw: Iterable[int] = ()) -> None:
        """Drops the prefetched batches. The next ones use the keys of the draws in `redraw`."""
        self._prefetched.clear()
        self._redraw = collections.deque(redraw)
        self._request = (0, None, None)

    def _nbytes(self, batch_size: int, choice: Any) -> int:
        """Returns the bytes of a batch on each device, or raises if it cannot fit."""
        if (key := (batch_size, jax.tree.structure(choice))) not in self._known_nbytes:
            runner = self._runner
            args = runner.usable_state(), np.zeros(2, np.uint32), choice or runner.default_choice
            size = runner.executor.per_device("batch_size", batch_size)
            self._known_nbytes[key] = runner.executor.check_batch(read.sample, *args, size=size)
        return self._known_nbytes[key]

    def _next(self, runner: Runner, _: State, request: _Request, beta: Any) -> _Drawn:
        """Returns this call's batch, after drawing those for the next calls."""
        if not (self._prefetch and self._switch_to(request)):
            return self._draw(request, beta)[0]
        if not self._prefetched:
            (drawn,) = self._draw(request, beta)
            if not drawn.available():
                return drawn
            self._prefetched.append(drawn)
        while self._redraw and len(self._prefetched) <= self._prefetch:
            self._prefetched += self._draw(request, beta)
        # At most about half, so that the device draws a group while the others are being used.
        group = min(self._prefetch // 2 + 1, _MAX_GROUP)
        if runner.external or runner.executor.sharding:
            group = 1
        group = max(min(group, _MAX_GROUP_BYTES // (self._nbytes(*request[:2]) + 1)), 1)
        while len(self._prefetched) + group <= self._prefetch + 1:
            self._prefetched += self._draw(request, beta, group)
        return self._prefetched.popleft()

    def _switch_to(self, request: _Request) -> bool:
        """Drops prefetched batches that do not match. Returns whether prefetching is worthwhile."""
        previous = self._request
        self._request = request
        differs = annealed = False
        if any(map(operator.is_not, previous, request)):
            old, new = ((size, jax.tree.structure(x)) for size, x, _ in (previous, request))
            differs = old != new
            # With a gamma that changes at each call, every prefetched batch would be dropped.
            annealed = not differs and not same_values(previous, request)
        if differs or annealed or (self._prefetched and not self._prefetched[0].available()):
            self._prefetched.clear()
        return not annealed

    def _draw(self, request: _Request, beta: Any, count: int = 1) -> list[_Drawn]:
        runner = self._runner
        batch_size, choice, _ = request
        number = self._redraw[0] if self._redraw else runner.draws + 1
        small = self._nbytes(batch_size, choice) <= _MAX_FUSED_BYTES
        args = choice, beta, (count, batch_size // runner.executor.devices)
        if runner.staged and small and compiled.may_donate():
            batches, flag = runner.run_after_adds(runner.advance, number, args, {})
        else:
            runner.flush()
            key = np.array(runner.key(number), np.uint32)
            batches, flag = runner.draw(runner.usable_state(), key, *args)
        if runner.external and self._prefetch:
            batches = [runner.external.in_background(self.delivered, x) for x in batches]
        else:
            batches = list(map(self.delivered, batches))
        if self._redraw:
            self._redraw.popleft()
        else:
            runner.draws = number + count - 1
        available = _Available(runner, flag)
        return [_Drawn(x, available, beta, number + i) for i, x in enumerate(batches)]

    def delivered(self, batch: Sample[Any]) -> Sample[Any]:
        """Gives a batch the leaves that are kept outside the state, and moves it to its device."""
        return moved_to(self.device, self._runner.resolved(batch, self.device))


def _finished(drawn: _Drawn) -> Sample[Any]:
    return drawn.batch.result() if isinstance(drawn.batch, Future) else drawn.batch


def drawn_rows(batch: Sample[Any]) -> int:
    """The rows that have an anchor."""
    return int(np.count_nonzero(np.asarray(batch.anchor.env) >= 0))


@jax.jit
def _weights(probability: Array, beta: Any) -> Array:
    return read.importance(probability, probability.min(initial=1), beta)


def _give_key_back(runner: Runner, number: int) -> None:
    if runner.draws == number:  # Unless a later one has been used.
        runner.draws -= 1


def _refuse_empty(runner: Runner, state: State, view: View, sampler: Sampler, number: int) -> None:
    _give_key_back(runner, number)
    if anchors := int(runner.num_anchors(state, view=view)):
        why = f"{sampler!r} gives a mass of 0 to all {anchors:,} anchors."
    else:
        why = _why_no_anchor(runner.layout, view, int(runner.size(state)))
    raise ValueError(f"There is nothing to sample: {why} Check can_sample() first.")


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
