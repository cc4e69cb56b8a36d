"""`StatefulBuffer`."""

import collections
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxreplay import _arguments
from jaxreplay._arrays.indexing import signed
from jaxreplay._buffer import Buffer
from jaxreplay._core import inputs, reading, writing
from jaxreplay._core.state import State
from jaxreplay._core.stats import EpisodeStats, Stats
from jaxreplay._sample import Sample
from jaxreplay._saving.loading import load_with_notes
from jaxreplay._saving.saving import save_with_notes
from jaxreplay._stateful.staging import Packing, Staging
from jaxreplay._step import PyTree, StepId
from jaxreplay._views.view import View


class StatefulBuffer:
    """A `Buffer` for Python loops: NumPy in, no state or key to pass, and no copy of the store.

    It has the buffer's methods without their `state` and `key`, and `len()`. It copies what it is
    given, so an env may reuse its arrays.

    Args:
        buffer: The configuration.
        example: One step of one env, as for `Buffer.init`.
        seed: Seeds the draws.
        device: Where the store lives; by default JAX's default device.
        batch_device: Where samples go; by default they stay with the store.
        prefetch: How many batches to have on their way. A batch then shows the store as it was up
            to `prefetch` calls of `sample` earlier, but never from before a `clear` or `load`.

    Examples:
        >>> replay = StatefulBuffer(Buffer(100), example=np.zeros(3))
        >>> replay.add(np.ones(3))
        >>> len(replay), replay.sample(32).data.shape
        (1, (32, 3))
    """

    def __init__(
        self,
        buffer: Buffer,
        example: PyTree,
        *,
        seed: int = 0,
        device: Any = None,
        batch_device: Any = None,
        prefetch: int = 0,
    ) -> None:
        if not isinstance(buffer, Buffer):
            raise TypeError(f"buffer must be a Buffer, got {buffer!r}.")
        for name, value in (("device", device), ("batch_device", batch_device)):
            if value is not None and not isinstance(value, jax.Device):
                raise TypeError(f'{name} must be a device, such as jax.devices("cpu")[0].')
        self._prefetch = _arguments.integer("prefetch", prefetch, 0)
        self._seed, self._draws = _arguments.seed(seed), 0
        self.buffer = buffer
        self._in_place = _InPlace(
            **{f.name: getattr(buffer, f.name) for f in dataclasses.fields(buffer)}
        )
        with jax.default_device(device) if device else contextlib.nullcontext():
            state = buffer.init(example)
        self._device, self._batch_device = state.parts.counters.device, batch_device
        self._state, self._layout = jax.device_put(state, self._device), state.layout
        self._staging = Staging(Packing(self._layout.given, buffer._envs))
        self._queue: collections.deque[tuple[Sample, Array, Any]] = collections.deque()
        self._queued_for: Any = None
        # Hashing a buffer or a layout at every call would take longer than a sample's kernels.
        self._resolve = _remembered(buffer._plan.resolve, self._layout)
        self._program = _remembered(_program, buffer, self._staging.packing)

    def __repr__(self) -> str:
        return f"StatefulBuffer({self.buffer!r}, {self.state!r})"

    def __len__(self) -> int:
        return self.size()

    @property
    def state(self) -> State:
        """The current state, valid until the next update. A state assigned to it is taken over."""
        if self._staging.waiting:
            self._advance(None, None, None)
        return self._state

    @state.setter
    def state(self, state: State) -> None:
        if self.buffer._layout(state) != self._layout:
            raise ValueError(f"state has another example than this buffer: {state!r}.")
        self._state = jax.device_put(state, self._device)
        self._staging.waiting = 0
        self._queue.clear()

    def _next_key(self) -> list[int]:
        """Keys count up under a fixed seed, which costs no work on the device."""
        self._draws += 1
        return [*divmod(self._seed, 2**32), *divmod(self._draws, 2**32)]

    def _key(self) -> Any:
        return np.array(self._next_key(), np.uint32)

    def _advance(self, request: Any, view: View | None, beta: Any) -> Any:
        """Adds the staged steps and then, if there is a `request`, samples: all in one call."""
        staging = self._staging
        header = [staging.waiting, *(self._next_key() if request else (0, 0, 0, 0))]
        program = self._program(staging.cuts, request)
        words = np.concatenate([np.array(header, np.uint32), staging.rows.ravel()])
        self._state, drawn = program(self._state, words, view, beta)
        staging.waiting = 0
        return drawn

    def _deliver(self, tree: PyTree) -> PyTree:
        return tree if self._batch_device is None else jax.device_put(tree, self._batch_device)

    def _here(self, tree: PyTree) -> PyTree:
        return _beside(self._state, tree)

    def add(self, step: PyTree, mask: Any = None, *, env_ids: Any = None) -> None:
        """Adds a step. With `env_ids`, `[n]` distinct envs, leaves and `mask` are `[n, ...]`."""
        envs: Any = ... if env_ids is None else inputs.env_ids(env_ids, self.buffer.num_envs)
        leading = self.buffer._envs if env_ids is None else envs.shape
        checked, mask = inputs.steps(self._layout, "step", step, mask, leading)
        if self._staging.is_full:
            self._advance(None, None, None)
        self._staging.put(checked, mask, envs)

    def extend(self, steps: PyTree, mask: Any = None) -> None:
        """As `Buffer.extend`: leaves are `[T, E, ...]`."""
        self._state = self._in_place.extend(self.state, steps, mask)

    def sample(self, batch_size: int, *, view: View | None = None, beta: Any = None) -> Sample:
        """As `Buffer.sample`, but raises `ValueError` if the view has no anchor."""
        view, source = self._resolve(view)
        request = (_arguments.integer("batch_size", batch_size), source)
        beta = self.buffer._beta(beta)
        if self._queued_for != (request, view):
            self._queue.clear()
            self._queued_for = (request, view)

        def draw() -> tuple[Sample, Array, Any]:
            batch, anchors = self._advance(request, view, beta)
            return self._deliver(batch), anchors, beta

        if self._queue and not self._queue[0][1].item():
            self._queue.clear()
        batch, anchors, drawn_with = self._queue.popleft() if self._queue else draw()
        if not anchors.item():
            self._draws -= 1
            raise ValueError(
                f"There is nothing to sample: {view!r} has no anchor among the {len(self)} steps "
                "held. Add more first, or check can_sample()."
            )
        while len(self._queue) < self._prefetch:
            self._queue.append(draw())
        if source.prioritised and drawn_with != beta:
            batch = batch._replace(weight=_reweigh(batch.probability, beta))
        return batch

    def num_anchors(self, *, view: View | None = None) -> int:
        """As `Buffer.num_anchors`."""
        return int(self.buffer.num_anchors(self.state, view=view))

    def can_sample(self, *, view: View | None = None) -> bool:
        """As `Buffer.can_sample`."""
        return self.num_anchors(view=view) > 0

    def size(self) -> int:
        """As `Buffer.size`."""
        return int(np.asarray(self.state.parts.counters)[0].sum())

    def end_episodes(self, mask: Any = None) -> None:
        """As `Buffer.end_episodes`."""
        self._state = self._in_place.end_episodes(self.state, mask)

    def clear(self, *, keep_stats: bool = False) -> None:
        """As `Buffer.clear`. It drops the prefetched batches too."""
        self._state = self._in_place.clear(self.state, keep_stats=keep_stats)
        self._queue.clear()

    def contents(self, *, fields: Sequence[str] | None = None) -> Sample:
        """As `Buffer.contents`. It stays on the store's device."""
        return self.buffer.contents(self.state, fields=fields)

    def read(self, id: StepId, *, view: View | None = None) -> Sample:
        """As `Buffer.read`."""
        key = self._key() if self._resolve(view)[0]._randomises else None
        return self._deliver(self.buffer.read(self.state, self._here(id), view=view, key=key))

    def epoch(self, batch_size: int, *, view: View | None = None) -> StepId:
        """As `Buffer.epoch`."""
        return self.buffer.epoch(self.state, self._key(), batch_size, view=view)

    def shift(self, id: StepId, offset: Any) -> StepId:
        """As `Buffer.shift`."""
        return self._deliver(self.buffer.shift(self.state, *self._here((id, offset))))

    def write(
        self, id: StepId, *, extras: PyTree = None, reward: Any = None, action: PyTree = None
    ) -> None:
        """As `Buffer.write`."""
        self._state = self._in_place.write(
            self.state, id, extras=extras, reward=reward, action=action
        )

    def update_priorities(self, anchor: StepId, values: Any) -> None:
        """As `Buffer.update_priorities`."""
        self._state = self._in_place.update_priorities(self.state, anchor, values)

    def episode_stats(self) -> EpisodeStats:
        """As `Buffer.episode_stats`."""
        return self.buffer.episode_stats(self.state)

    def obs_stats(self) -> tuple[PyTree, PyTree]:
        """As `Buffer.obs_stats`."""
        return self._deliver(self.buffer.obs_stats(self.state))

    def normalize_obs(self, obs: PyTree) -> PyTree:
        """As `Buffer.normalize_obs`."""
        return self._deliver(self.buffer.normalize_obs(self.state, self._here(obs)))

    def stats(self) -> Stats:
        """As `Buffer.stats`."""
        return self.buffer.stats(self.state)

    def save(
        self, path: str | os.PathLike[str], *, overwrite: bool = False, progress: bool = False
    ) -> None:
        """As `jaxreplay.save`, with the key. It drops the prefetched batches, as a resume would."""
        notes = {"seed": self._seed, "draws": self._draws}
        save_with_notes(path, self.buffer, self.state, notes, overwrite, progress)
        self._queue.clear()

    def load(self, path: str | os.PathLike[str], *, progress: bool = False) -> None:
        """Replaces the contents, and the key if the save has one. A failure changes nothing."""
        with jax.default_device(self._device):
            self.state, notes = load_with_notes(path, self.buffer, self._layout.given, progress)
        self._seed, self._draws = notes.get("seed", self._seed), notes.get("draws", self._draws)


def _remembered(fn: Callable[..., Any], *fixed: Any) -> Callable[..., Any]:
    return functools.lru_cache(8)(functools.partial(fn, *fixed))


def _beside(state: State, tree: PyTree) -> PyTree:
    """Moves arrays to the store's device, and copies NumPy's, which JAX may read later."""
    device = state.parts.counters.device

    def place(x: Any) -> Any:
        if isinstance(x, jax.Array):
            return x if x.device == device else jax.device_put(x, device)
        return x.copy() if isinstance(x, np.ndarray) else x

    return jax.tree.map(place, tree)


class _InPlace(Buffer):
    """The same checks and programs, but each update takes over the state that it is given."""

    def _update(
        self, program: Callable[..., State], state: State, *args: Any, **static: Any
    ) -> State:
        return _donating(program, tuple(static))(state, *_beside(state, args), **static)


@functools.cache
def _donating(program: Callable[..., State], static: tuple[str, ...]) -> Callable[..., State]:
    return jax.jit(program, static_argnames=static, donate_argnums=0)


@functools.lru_cache(maxsize=64)
def _program(buffer: Buffer, packing: Packing, cuts: bool, request: Any) -> Callable[..., Any]:
    def advance(state: State, words: Array, view: View | None, beta: Any) -> tuple[State, Any]:
        rows = words[5:].reshape(-1, packing.cells[-1][1].stop)

        # One add after another, so that results do not depend on when the steps were sent.
        def add(row: Any, state: State) -> State:
            step, mask = packing.unpack(rows[row], cuts)
            return writing.add(state, step, mask, buffer._decay, buffer.on_episode_end)

        if len(rows):
            state = (
                add(0, state) if len(rows) == 1 else lax.fori_loop(0, signed(words[0]), add, state)
            )
        if request is None:
            return state, None
        batch_size, source = request
        batch = reading.sample(state, words[1:5], batch_size, view, source, beta)
        return state, (batch, reading.num_anchors(state, source.rule))

    return jax.jit(advance, donate_argnums=0)


@jax.jit
def _reweigh(probability: Array, beta: Any) -> Array:
    return reading.importance(probability, probability.min(), beta)
