"""The samples of a `StatefulBuffer`: drawn with the waiting adds, and ahead of their call."""

import collections
import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxreplay._config import cached, same_values
from jaxreplay._core import memory
from jaxreplay._core.reading import Choice, importance
from jaxreplay._parts import View
from jaxreplay._sample import Sample
from jaxreplay._stateful import programs
from jaxreplay._stateful.devices import moved_to
from jaxreplay._stateful.owner import refuse_tracing
from jaxreplay._stateful.runner import Runner
from jaxreplay._store import Layout

# A larger batch gets a call of its own: if it did not fit, a donating call would lose the store.
_LARGEST_WITH_ADDS = 2**24  # bytes

_Drawn = tuple[Sample[Any], Array, Any]
"""A batch, how many anchors there were, and the `beta` that was asked for."""


class Batches:
    def __init__(self, runner: Runner, device: Any, prefetch: int) -> None:
        self._runner, self.device, self.prefetch = runner, device, prefetch
        self.ahead = collections.deque[_Drawn]()
        self._ahead_for: tuple[Any, ...] = (None, None, None)
        self._bytes: dict[tuple[int, Any], int] = {}
        self._draw_alone = programs.draw(runner.buffer)
        resolve = functools.partial(runner._local._resolve, runner.layout, beta=None)
        self._resolve, self._default = cached(resolve), resolve(None, None)

    def next(self, batch_size: int, view: Any, beta: Any, sampler: Any) -> Sample[Any]:
        runner, ahead = self._runner, self.ahead
        chosen = None if view is None and sampler is None else self._resolve(view, sampler)
        view, sampler, own_beta = chosen or self._default
        beta = None if beta is None else runner._local._beta(sampler, refuse_tracing(beta))
        # The weights of a sharded batch cannot be worked out anew for another beta.
        asked = batch_size, chosen, beta if runner._devices > 1 else None
        draw = functools.partial(self._draw, batch_size, chosen, beta)
        with runner.lock:
            draws_ahead = self.prefetch and self._expect(asked)
            batch, anchors, used = ahead.popleft() if ahead else draw()
            draws = runner.keys["draws"]
        found = anchors.item()  # It waits for the device, and other threads need not.
        with runner.lock:
            if not found:
                runner.take_back(draws)
                why = _why_no_anchor(runner.layout, view, int(runner.call(Runner.size)))
                raise ValueError(f"There is nothing to sample: {why} Check can_sample() first.")
            while draws_ahead and len(ahead) < self.prefetch and self._ahead_for is asked:
                ahead.append(draw())
        if used != beta:
            weight = _weights(batch.probability, own_beta if beta is None else beta)
            batch = batch._replace(weight=weight)
        return batch

    def _expect(self, asked: tuple[Any, ...]) -> bool:
        """Drops the batches ahead that do not serve this call. Returns whether to draw others."""
        before, self._ahead_for = self._ahead_for, asked
        was, now = ((size, jax.tree.structure(chosen)) for size, chosen, _ in (before, asked))
        # Batches drawn ahead with a gamma that changes at each call would all be dropped.
        annealed = was == now and not same_values(before, asked)
        if annealed or was != now or (self.ahead and not self.ahead[0][1].item()):
            self.ahead.clear()
        return not annealed

    def _draw(self, batch_size: int, chosen: Choice | None, beta: Any) -> _Drawn:
        runner, small = self._runner, self.bytes_of(batch_size, chosen) <= _LARGEST_WITH_ADDS
        args = chosen, beta, batch_size // runner._devices
        if runner.staging.waiting and small and programs.may_donate():
            batch, anchors = runner.send(runner.advance, *args)
        else:
            batch, anchors = runner.draw(lambda *_, key: runner.show(self._draw_alone, key, *args))
        return moved_to(self.device, batch), anchors, beta

    def bytes_of(self, batch_size: int, chosen: Choice | None) -> int:
        """Those of a batch, on each device. Refuses one that cannot fit."""
        if (size := self._bytes.get(kind := (batch_size, jax.tree.structure(chosen)))) is None:
            runner, key = self._runner, np.zeros(2, np.uint32)
            rows = runner._per_device("batch_size", batch_size)
            size = memory.nbytes(self._draw_alone.eval_shape(runner.state, key, chosen, None, rows))
            size, what = size // runner._devices, f"A batch of {batch_size:,} rows"
            memory.require(next(iter(runner.device_set)), size, what, "Lower batch_size.")
            self._bytes[kind] = size
        return size


@jax.jit
def _weights(probability: Array, beta: Any) -> Array:
    return importance(probability, probability.min(), beta)


def _why_no_anchor(layout: Layout, view: View, size: int) -> str:
    if not size:
        return "the buffer is empty."
    rule = layout.settle(view.rule())
    steps = rule.before + 1 + rule.after
    needs = {
        "a finished episode": rule.finished_only,
        "an episode's first step": rule.first_only,
        f"{steps} steps in a row{' of one episode' * rule.within_episode}": steps > 1,
        "the step after it, since next_obs is not recorded": rule.needs_next_obs,
        "all the earlier frames of its stack": layout.history,
    }
    return (
        f"{view!r} has no anchor among the {size:,} steps held. One needs "
        f"{' and '.join(need for need, applies in needs.items() if applies) or 'more steps'}, "
        f"within the {layout.ring.capacity:,} that each env keeps. Add more, or raise capacity."
    )
