"""`StatefulBuffer.batches`: an iterator over shuffled epochs."""

import collections
import functools
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._methods import Methods
from jaxreplay._sample import Sample
from jaxreplay._stateful.batches import Batches, drawn_rows
from jaxreplay._stateful.rate import Ticket
from jaxreplay._stateful.runner import Runner
from jaxreplay._stateful.signals import entry_point
from jaxreplay._step import StepId

Position = tuple[int, int, int]
"""The number of the draw that seeds the orders, an epoch, and how many rows of it are done."""


class _Started(NamedTuple):
    batch: Sample[Any] | Future[Sample[Any]]
    then: Position


class Epochs:
    """An epoch has the anchors that were there when it began. One thread at a time may iterate.

    Attributes:
        position: Where the next batch starts.
    """

    def __init__(
        self,
        runner: Runner,
        batches: Batches,
        size: int,
        epochs: int | None,
        drop_last: bool,
        position: Position,
        arguments: dict[str, Any],
    ) -> None:
        self.position = position
        self._runner = runner
        self._batches = batches
        self._size = size
        self._epochs = epochs
        self._fewest = size if drop_last else 1
        self._arguments = arguments
        self._orders: dict[int, StepId] = {}  # Of this epoch, and of those that are prefetched.
        self._started = collections.deque[_Started]()
        self._resets = batches.resets

    def __iter__(self) -> "Epochs":
        return self

    @entry_point
    def __next__(self) -> Sample[Any]:
        if self._epochs is not None and self.position[1] >= self._epochs:
            raise StopIteration
        batch = self._runner.limiter.admit(self._attempt)
        self.position = self._started.popleft().then
        self._orders.pop(self.position[1] - 1, None)
        return batch

    def _attempt(self, ticket: Ticket) -> Sample[Any]:
        runner = self._runner
        runner.limiter.check(ticket)
        if self._resets != (resets := self._batches.resets):  # The store was cleared or replaced.
            self._started.clear()
            _, epoch, row = self.position
            self._orders = {n: x for n, x in self._orders.items() if n == epoch and row}
            self._resets = resets
        while len(self._started) <= self._batches.prefetch:
            if not (
                started := self._start(self._started[-1].then if self._started else self.position)
            ):
                break
            self._started.append(started)
        if not self._started:
            runner.limiter.starve(ticket)
            raise ValueError(
                f"An epoch has no batch: it needs {self._fewest:,} anchors from row "
                f"{self.position[2]:,} on. Add steps, lower batch_size, or pass drop_last=False."
            )
        try:
            batch = self._started[0].batch
            batch = batch.result() if isinstance(batch, Future) else batch
        except Exception:
            self._started.clear()  # The next call reads it again.
            raise
        if runner.limiter.rate:
            runner.locked(self._batches.count, ticket, drawn_rows(batch))
        return batch

    def _key(self, *numbers: int) -> np.ndarray:
        return np.random.SeedSequence([self._runner.seed, *numbers]).generate_state(2)

    def _order(self, draw: int, epoch: int) -> StepId:
        runner = self._runner
        arguments = self._arguments | {"batch_size": runner.executor.devices}
        id = jax.device_get(runner.call(Methods.epoch, key=self._key(draw, epoch), **arguments))
        return StepId(id.env[id.env >= 0], id.step[id.env >= 0])

    def _start(self, position: Position) -> _Started | None:
        draw, epoch, row = position
        if self._epochs is not None and epoch >= self._epochs:
            return None
        order = self._orders.get(epoch) or self._order(draw, epoch)
        if len(order.env) - row < self._fewest:
            return None
        self._orders[epoch] = order
        stop = row + self._size
        padding = 0, max(stop - len(order.env), 0)
        id = StepId(
            np.pad(order.env[row:stop], padding, constant_values=-1),
            np.pad(order.step[row:stop], padding),
        )
        read = functools.partial(self._runner.call, Methods.read, id, **self._arguments)
        batch, lease = read(key=self._key(draw, epoch, row, 1), then=self._runner.with_lease)
        batch = self._batches.on_its_way(batch._replace(weight=_ones(batch.anchor.env)), lease)
        is_last = len(order.env) - stop < self._fewest
        return _Started(batch, (draw, epoch + 1, 0) if is_last else (draw, epoch, stop))


@jax.jit
def _ones(env: jax.Array) -> jax.Array:
    """An epoch visits all anchors alike, whatever their priorities."""
    return (env >= 0).astype(jnp.float32)
