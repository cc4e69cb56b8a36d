"""How a `StatefulBuffer` runs its programs: with the steps that wait, and with batches ahead."""

import collections
import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxreplay._buffer import Buffer
from jaxreplay._core import inputs, memory
from jaxreplay._core.state import State
from jaxreplay._parts.view import View
from jaxreplay._sample import Sample
from jaxreplay._saving import description
from jaxreplay._sharded.buffer import ShardedBuffer
from jaxreplay._stateful import programs
from jaxreplay._stateful.owner import Owner, refuse_tracing
from jaxreplay._stateful.signals import relayed
from jaxreplay._stateful.stacks import StackWatch
from jaxreplay._stateful.staging import Packing, Staging
from jaxreplay._step import PyTree
from jaxreplay._store.layout import Layout

T = TypeVar("T")

# A larger batch gets a call of its own: if it did not fit, a donating call would lose the store.
_LARGEST_WITH_ADDS = 2**24  # bytes


class Runner:
    def __init__(
        self,
        buffer: Buffer | ShardedBuffer,
        example: PyTree,
        seed: int,
        device: Any,
        batch_device: Any,
        prefetch: int,
    ) -> None:
        self.buffer: Any = buffer
        self._batch_device, self._prefetch = batch_device, prefetch
        self._seed, self._draws = seed, 0
        with (
            jax.default_device(device)
            if isinstance(device, jax.Device)
            else contextlib.nullcontext()
        ):
            state = example if isinstance(example, State) else buffer.init(example)
        self._layout = buffer._layout(state)
        refuse_tracing(state.counters)
        self._device: Any = device or jnp.asarray(state.counters).device
        self._owner = Owner(jax.device_put(state, self._device))
        self._devices = self._owner.state.counters.devices()
        self._checks, self._envs = programs.Checks(buffer), buffer._envs
        self._staging = Staging(Packing(self._layout.given, self._envs))
        self._stacks = StackWatch(buffer._local.frames, self._envs)
        self._stacks.set_opens(state is not example)
        self._ahead: collections.deque[tuple[Sample[Any], Array, Any]] = collections.deque()
        self._ahead_for: tuple[Any, ...] = (None, None)
        # Hashing a buffer or a layout at every call would take longer than a sample's kernels.
        self._resolve = _remembered(buffer._local._resolve, self._layout)
        self._default, self._sharded = self._resolve(None, None), buffer._devices > 1
        self._advance = _remembered(programs.advance, buffer, self._staging.packing)
        self._program = _remembered(programs.update, buffer)
        self._draw_alone = programs.draw(buffer)
        self._batch_bytes: dict[tuple[int, Any], int] = {}

    def _take_over(self, state: State, notes: dict[str, Any]) -> None:
        if self.buffer._layout(state) != self._layout:
            theirs = description.describe(state.layout.given)
            leaf = description.difference(theirs, self._layout.given, "the state")
            raise ValueError(
                f"state has another example than this buffer: {leaf or 'its flags or containers'}. "
                "Make a buffer for it: StatefulBuffer(buffer, state)."
            )
        refuse_tracing(state.counters)
        state = jax.device_put(state, self._device)

        def replace() -> None:
            self._owner.take_over(state)
            self._staging.waiting.clear()
            self._stacks.set_opens(False)
            self._ahead.clear()
            self._seed, self._draws = notes.get("seed", self._seed), notes.get("draws", self._draws)

        self._owner.change(replace)

    def _next_key(self) -> tuple[int, int]:
        """Keys count up from a place that the seed decides, which costs no work on the device."""
        with self._owner.lock:
            self._draws += 1
            return divmod((self._seed * 0x9E3779B97F4A7C15 + self._draws) % 2**64, 2**32)

    def _key(self) -> Any:
        return np.array(self._next_key(), np.uint32)

    def _send(self, program: Callable[[bool], Any], key: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Runs a program that adds the waiting steps first."""
        staging = self._staging

        def run(steps: int, program: Callable[[bool], Any], /, *args: Any, **kwargs: Any) -> Any:
            result = self._owner.run(
                program(staging.cuts), staging.words(steps, key), *args, **kwargs
            )
            del staging.waiting[:steps]  # Other threads may have added more meanwhile.
            return result

        def send() -> Any:
            steps = len(staging.waiting)
            while steps > staging.room:
                run(staging.room, self._advance, None, None, None)
                steps -= staging.room
            return run(steps, program, *args, **kwargs)

        return self._owner.change(send)

    def _flush(self) -> None:
        if self._staging.waiting:
            self._send(self._advance, (0, 0), None, None, None)

    @relayed
    def _read(self, method: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Calls `method` with the state, which nobody can give away meanwhile."""
        with self._owner.lock:
            self._flush()
            return method(self._owner.state, *args, **kwargs)

    @relayed
    def _update(
        self, check: Any, *args: Any, then: Callable[[], Any] = tuple, **kwargs: Any
    ) -> Any:
        """Runs one of the buffer's updates in place, and returns its checked arguments."""
        with self._owner.lock:
            call = self._read(check, *args, **kwargs)
            program, checked = self._program(call.program), self._here(call.args)
            run = functools.partial(self._owner.run, program, *checked, **call.static)
            self._owner.change(lambda: (run(), then()))
            return call.args

    def _deliver(self, tree: PyTree, *, batch: bool = False) -> PyTree:
        place = self._batch_device if batch else _whole(self._batch_device)
        return tree if place is None else jax.device_put(tree, place)

    def _here(self, tree: PyTree) -> PyTree:
        """Moves arrays to the store's devices, and copies NumPy's."""

        def place(x: Any) -> Any:
            refuse_tracing(x)
            elsewhere = isinstance(x, jax.Array) and x.devices() != self._devices
            return jax.device_put(x, _whole(self._device)) if elsewhere else x

        return jax.tree.map(place, inputs.owned(tree))

    @relayed
    def _answer(self, method: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """`_read` for a method of the buffer."""
        answer = self._read(method, *self._here(args), **kwargs)
        for x in jax.tree.leaves(answer):
            refuse_tracing(x)
        return answer

    def _sample(self, batch_size: int, view: Any, beta: Any, sampler: Any) -> Sample[Any]:
        refuse_tracing(beta)
        chosen = None if view is None and sampler is None else self._resolve(view, sampler)
        view, sampler = chosen or self._default
        beta = None if beta is None else self.buffer._beta(beta, sampler)
        # The weights of a sharded batch cannot be worked out anew for another beta.
        asked = batch_size, chosen, beta if self._sharded else None
        with self._owner.lock:
            annealed = False
            if (before := self._ahead_for) != asked:
                # Batches drawn ahead with a gamma that changes at each call would all be dropped.
                annealed = before[0] == batch_size and _form(before[1]) == _form(chosen)
                self._ahead.clear()
                self._ahead_for = asked
            if self._ahead and not self._ahead[0][1].item():
                self._ahead.clear()
            batch, anchors, drawn_with = (
                self._ahead.popleft() if self._ahead else self._draw(batch_size, chosen, beta)
            )
            draws = self._draws
        found = anchors.item()  # It waits for the device, and other threads need not.
        with self._owner.lock:
            if not found:
                self._draws -= self._draws == draws
                why = _why_no_anchor(self._layout, view, int(self._read(self.buffer.size)))
                raise ValueError(f"There is nothing to sample: {why} Check can_sample() first.")
            while len(self._ahead) < self._prefetch and not annealed and self._ahead_for == asked:
                self._ahead.append(self._draw(batch_size, chosen, beta))
        if drawn_with != beta:
            batch = batch._replace(
                weight=programs.reweigh(batch.probability, self.buffer._beta(beta, sampler))
            )
        return batch

    def _draw(
        self, batch_size: int, chosen: programs.Chosen, beta: Any
    ) -> tuple[Sample[Any], Array, Any]:
        small = self._bytes_of(batch_size, chosen) <= _LARGEST_WITH_ADDS
        key, args = self._next_key(), (chosen, beta, batch_size // self.buffer._devices)
        if self._staging.waiting and small and not checks_results():
            batch, anchors = self._send(self._advance, key, *args)
        else:
            batch, anchors = self._read(self._draw_alone, np.array(key, np.uint32), *args)
        refuse_tracing(anchors)
        return self._deliver(batch, batch=True), anchors, beta

    def _bytes_of(self, batch_size: int, chosen: programs.Chosen) -> int:
        """Those of a batch, on each device. Refuses one that cannot fit."""
        if (size := self._batch_bytes.get(kind := (batch_size, _form(chosen)))) is None:
            key, rows = np.zeros(2, np.uint32), self.buffer._per_device("batch_size", batch_size)
            shapes = self._draw_alone.eval_shape(self._owner.state, key, chosen, None, rows)
            size = memory.nbytes(shapes) // self.buffer._devices
            what = f"A batch of {batch_size:,} rows"
            memory.require(next(iter(self._devices)), size, what, "Lower batch_size.")
            self._batch_bytes[kind] = size
        return size


def _remembered(fn: Callable[..., Any], *fixed: Any) -> Callable[..., Any]:
    return functools.lru_cache(16)(functools.partial(fn, *fixed))


_form: Any = functools.lru_cache(8)(jax.tree.structure)
"""What a view is but for its traced values."""


def _whole(place: Any) -> Any:
    """The same devices, each with all of an array."""
    return NamedSharding(place.mesh, PartitionSpec()) if isinstance(place, NamedSharding) else place


def checks_results() -> bool:
    """Whether a NaN in a result raises an error, which would be after the store is given away."""
    config: Any = jax.config
    return config.jax_debug_nans or config.jax_debug_infs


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
