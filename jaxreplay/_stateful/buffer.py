"""`StatefulBuffer`."""

import collections
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay import _arguments
from jaxreplay._buffer import Buffer
from jaxreplay._core import inputs, memory
from jaxreplay._core.state import State
from jaxreplay._core.stats import EpisodeStats, Stats
from jaxreplay._sample import Sample
from jaxreplay._saving import description
from jaxreplay._saving.loading import load_with_notes
from jaxreplay._saving.saving import save_with_notes
from jaxreplay._stateful import programs
from jaxreplay._stateful.owner import Owner, refuse_tracing
from jaxreplay._stateful.programs import Request
from jaxreplay._stateful.signals import relayed
from jaxreplay._stateful.stacks import StackWatch
from jaxreplay._stateful.staging import Packing, Staging
from jaxreplay._step import PyTree, StepId
from jaxreplay._views.view import View

T = TypeVar("T")

# A larger batch gets a call of its own: if it did not fit, a donating call would lose the store.
_LARGEST_WITH_ADDS = 2**24  # bytes


class StatefulBuffer:
    """A `Buffer` for Python loops: NumPy in, no state or key to pass, and no copy of the store.

    It has the buffer's methods without their `state` and `key`, and `len()`. It copies what it is
    given, so an env may reuse its arrays. Any thread or signal handler may call it, and each call
    happens whole or not at all, Ctrl-C included. It can be pickled and copied.

    Args:
        buffer: The configuration.
        example: One step of one env, as for `Buffer.init`; or a `State`, which it takes over.
        seed: Seeds the draws.
        device: Where the store lives; by default JAX's default device, or that of the state.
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
        self.buffer, self._chosen_device, self._batch_device = buffer, device, batch_device
        with jax.default_device(device) if device else contextlib.nullcontext():
            state = example if isinstance(example, State) else buffer.init(example)
        self._layout = buffer._layout(state)
        refuse_tracing(state.parts.counters)
        self._device = device or jnp.asarray(state.parts.counters).device
        self._owner = Owner(jax.device_put(state, self._device))
        self._checks: Any = programs.Checks(
            **{field.name: getattr(buffer, field.name) for field in dataclasses.fields(buffer)}
        )
        self._staging = Staging(Packing(self._layout.given, buffer._envs))
        self._stacks = StackWatch(buffer.frames, buffer._envs)
        self._stacks.set_opens(state is not example)
        self._queue: collections.deque[tuple[Sample, Array, Any]] = collections.deque()
        self._queued_for: tuple[Any, Any] = (None, None)
        # Hashing a buffer or a layout at every call would take longer than a sample's kernels.
        self._resolve = _remembered(buffer._plan.resolve, self._layout)
        self._advance = _remembered(programs.advance, buffer, self._staging.packing)
        self._batch_bytes: dict[tuple[Request, Any], int] = {}

    def __repr__(self) -> str:
        return self._read(lambda state: f"StatefulBuffer({self.buffer!r}, {state!r})")

    def __len__(self) -> int:
        return self.size()

    def _facts(self, state: State, keep: Callable[[Any], Any]) -> dict[str, Any]:
        return {
            "buffer": self.buffer,
            "example": jax.tree.map(keep, state),
            "seed": self._seed,
            "draws": self._draws,
            "device": _name_of(self._chosen_device),
            "batch_device": _name_of(self._batch_device),
            "prefetch": self._prefetch,
        }

    def __getstate__(self) -> dict[str, Any]:
        return self._read(self._facts, np.array)

    def __setstate__(self, facts: dict[str, Any]) -> None:
        facts = facts | {name: _device_named(facts[name]) for name in ("device", "batch_device")}
        draws = facts.pop("draws")
        StatefulBuffer.__init__(self, **facts)
        self._draws = draws

    def __copy__(self) -> "StatefulBuffer":
        """Two buffers cannot share a store, since an update of either deletes it."""
        twin = object.__new__(type(self))
        twin.__setstate__(self._read(self._facts, jnp.copy))
        return twin

    def __deepcopy__(self, memo: Any) -> "StatefulBuffer":
        return self.__copy__()

    @property
    def state(self) -> State:
        """The current state, valid until the next update. A state assigned to it is taken over."""
        return self._read(lambda state: state)

    @state.setter
    def state(self, state: State) -> None:
        self._take_over(state, {})

    def _take_over(self, state: State, notes: dict[str, Any]) -> None:
        if self.buffer._layout(state) != self._layout:
            theirs = description.describe(state.layout.given)
            leaf = description.difference(theirs, self._layout.given, "the state")
            raise ValueError(
                f"state has another example than this buffer: {leaf or 'its flags or containers'}. "
                "Make a buffer for it: StatefulBuffer(buffer, state)."
            )
        refuse_tracing(state.parts.counters)
        state = jax.device_put(state, self._device)

        def replace() -> None:
            self._owner.take_over(state)
            self._staging.waiting = 0
            self._stacks.set_opens(False)
            self._queue.clear()
            self._seed, self._draws = notes.get("seed", self._seed), notes.get("draws", self._draws)

        self._owner.change(replace)

    def _key(self) -> Any:
        """Keys count up under a fixed seed, which costs no work on the device."""
        with self._owner.lock:
            self._draws += 1
            return np.array([*divmod(self._seed, 2**32), *divmod(self._draws, 2**32)], np.uint32)

    def _flush(
        self,
        request: Request | None = None,
        key: Any = None,
        view: View | None = None,
        beta: Any = None,
    ) -> Any:
        """Adds any waiting steps. If there are some, the same call also draws for a `request`."""

        def send() -> Any:
            if not (staging := self._staging).waiting:
                return None
            header = np.array([staging.waiting, *(key if request else (0, 0, 0, 0))], np.uint32)
            words = np.concatenate([header, staging.rows.ravel()])
            program = self._advance(staging.cuts, request)
            drawn = self._owner.run(program, (len(words), _form(view)), words, view, beta)
            staging.waiting = 0
            return drawn

        return self._owner.change(send) if self._staging.waiting else None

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
            program, checked = (
                programs.update(call.program, tuple(call.static)),
                self._here(call.args),
            )
            leaves, tree = jax.tree.flatten(checked)
            form = (tree, *(getattr(x, "shape", None) for x in leaves), *call.static.values())
            run = functools.partial(self._owner.run, program, form, *checked, **call.static)
            self._owner.change(lambda: (run(), then()))
            return call.args

    def _deliver(self, tree: PyTree) -> PyTree:
        return tree if self._batch_device is None else jax.device_put(tree, self._batch_device)

    def _here(self, tree: PyTree) -> PyTree:
        """Moves arrays to the store's device, and copies NumPy's."""

        def place(x: Any) -> Any:
            refuse_tracing(x)
            elsewhere = isinstance(x, jax.Array) and x.device != self._device
            return jax.device_put(x, self._device) if elsewhere else x

        return jax.tree.map(place, inputs.owned(tree))

    @relayed
    def add(self, step: PyTree, mask: Any = None, *, env_ids: Any = None) -> None:
        """Adds a step. With `env_ids`, `[n]` distinct envs, leaves and `mask` are `[n, ...]`."""
        envs: Any = ... if env_ids is None else inputs.env_ids(env_ids, self.buffer.num_envs)
        leading = self.buffer._envs if env_ids is None else envs.shape
        checked, mask = inputs.steps(self._layout, "step", step, mask, leading)
        values = self._staging.values(checked, mask)
        with self._owner.lock:
            if self._stacks.watching:
                self._stacks.see(checked, mask, envs)
            while not self._owner.change(lambda: self._staging.put(values, checked, envs)):
                self._flush()

    @relayed
    def extend(self, steps: PyTree, mask: Any = None) -> None:
        """As `Buffer.extend`: leaves are `[T, E, ...]`."""
        with self._owner.lock:
            checked = self._update(self._checks.extend, steps, mask)[:2]
            if self._stacks.watching:
                checked = jax.device_get(checked)
                for t in range(len(jax.tree.leaves(checked)[0])):
                    self._stacks.see(*jax.tree.map(lambda x, t=t: x[t], checked))

    @relayed
    def sample(self, batch_size: int, *, view: View | None = None, beta: Any = None) -> Sample:
        """As `Buffer.sample`, but raises `ValueError` if the view has no anchor."""
        refuse_tracing(beta)
        view, source = self._resolve(view)
        request = Request(_arguments.integer("batch_size", batch_size), source)
        beta, asked = self.buffer._beta(beta), (request, view)
        with self._owner.lock:
            annealed = False
            if (before := self._queued_for) != asked:
                # Batches drawn ahead with a gamma that changes at each call would all be dropped.
                annealed = before[0] == request and _form(before[1]) == _form(view)
                self._queue.clear()
                self._queued_for = asked
            if self._queue and not self._queue[0][1].item():
                self._queue.clear()
            batch, anchors, drawn_with = (
                self._queue.popleft() if self._queue else self._draw(*asked, beta)
            )
            draws = self._draws
        found = anchors.item()  # It waits for the device, and other threads need not.
        with self._owner.lock:
            if not found:
                self._draws -= self._draws == draws
                why = self.buffer._plan.why_no_anchor(view, source.rule, len(self))
                raise ValueError(f"There is nothing to sample: {why} Check can_sample() first.")
            while len(self._queue) < self._prefetch and not annealed and self._queued_for == asked:
                self._queue.append(self._draw(*asked, beta))
        if source.prioritised and drawn_with != beta:
            batch = batch._replace(weight=programs.reweigh(batch.probability, beta))
        return batch

    def _draw(self, request: Request, view: View, beta: Any) -> tuple[Sample, Array, Any]:
        key, drawn, config = self._key(), None, jax.config
        if (size := self._batch_bytes.get(kind := (request, _form(view)))) is None:
            shapes = programs.draw.eval_shape(self._owner.state, key, request, view, beta)
            size = memory.nbytes(shapes)
            what = f"A batch of {request.batch_size:,} rows"
            memory.require(self._device, size, what, "Lower batch_size.")
            self._batch_bytes[kind] = size
        # With these settings, a NaN in the batch raises an error once the store is given away.
        if size <= _LARGEST_WITH_ADDS and not (config.jax_debug_nans or config.jax_debug_infs):  # type: ignore[attr-defined]
            drawn = self._flush(request, key, view, beta)
        batch, anchors = drawn or self._read(programs.draw, key, request, view, beta)
        refuse_tracing(anchors)
        return self._deliver(batch), anchors, beta

    @relayed
    def _answer(self, method: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """`_read` for a method of the buffer."""
        answer = self._read(method, *self._here(args), **kwargs)
        for x in jax.tree.leaves(answer):
            refuse_tracing(x)
        return answer

    def num_anchors(self, *, view: View | None = None) -> int:
        """As `Buffer.num_anchors`."""
        return int(self._answer(self.buffer.num_anchors, view=view))

    def can_sample(self, *, view: View | None = None) -> bool:
        """As `Buffer.can_sample`."""
        return self.num_anchors(view=view) > 0

    def size(self) -> int:
        """As `Buffer.size`."""
        return int(self._answer(self.buffer.size))

    def end_episodes(self, mask: Any = None) -> None:
        """As `Buffer.end_episodes`."""
        self._update(
            self._checks.end_episodes, mask, then=lambda: self._stacks.set_opens(True, mask)
        )

    def clear(self, *, keep_stats: bool = False) -> None:
        """As `Buffer.clear`. It drops the prefetched batches too."""
        self._update(self._checks.clear, keep_stats=keep_stats, then=self._queue.clear)

    def contents(self, *, fields: Sequence[str] | None = None) -> Sample:
        """As `Buffer.contents`. It stays on the store's device."""
        return self._answer(self.buffer.contents, fields=fields)

    def read(self, id: StepId, *, view: View | None = None) -> Sample:
        """As `Buffer.read`."""
        key = self._key() if self._resolve(view)[0]._randomises else None
        return self._deliver(self._answer(self.buffer.read, id, view=view, key=key))

    def epoch(self, batch_size: int, *, view: View | None = None) -> StepId:
        """As `Buffer.epoch`."""
        return self._answer(self.buffer.epoch, self._key(), batch_size, view=view)

    def shift(self, id: StepId, offset: Any) -> StepId:
        """As `Buffer.shift`."""
        return self._deliver(self._answer(self.buffer.shift, id, offset))

    def write(
        self, id: StepId, *, extras: PyTree = None, reward: Any = None, action: PyTree = None
    ) -> None:
        """As `Buffer.write`."""
        self._update(self._checks.write, id, extras=extras, reward=reward, action=action)

    def update_priorities(self, anchor: StepId, values: Any) -> None:
        """As `Buffer.update_priorities`."""
        self._update(self._checks.update_priorities, anchor, values)

    def episode_stats(self) -> EpisodeStats:
        """As `Buffer.episode_stats`."""
        return self._answer(self.buffer.episode_stats)

    def obs_stats(self) -> tuple[PyTree, PyTree]:
        """As `Buffer.obs_stats`."""
        return self._deliver(self._answer(self.buffer.obs_stats))

    def normalize_obs(self, obs: PyTree) -> PyTree:
        """As `Buffer.normalize_obs`."""
        return self._deliver(self._answer(self.buffer.normalize_obs, obs))

    def stats(self) -> Stats:
        """As `Buffer.stats`."""
        return self._read(self.buffer.stats)

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        progress: bool = False,
        verify: bool = True,
    ) -> None:
        """As `jaxreplay.save`, with the key. It drops the prefetched batches, as a resume would."""

        def save(state: State) -> None:
            notes = {"seed": self._seed, "draws": self._draws}
            save_with_notes(path, self.buffer, state, notes, overwrite, progress, verify)
            self._queue.clear()

        self._read(save)

    @relayed
    def load(self, path: str | os.PathLike[str], *, progress: bool = False) -> None:
        """Replaces the contents, and the key if the save has one. A failure changes nothing.

        An empty buffer gives up its memory first. Any other holds both stores for a moment.
        """
        with self._owner.lock:
            if not len(self):
                self._owner.change(self._owner.free_tables)
            with jax.default_device(self._device):
                self._take_over(*load_with_notes(path, self.buffer, self._layout.given, progress))


def _remembered(fn: Callable[..., Any], *fixed: Any) -> Callable[..., Any]:
    return functools.lru_cache(8)(functools.partial(fn, *fixed))


_form: Any = functools.lru_cache(8)(jax.tree.structure)
"""What a view is but for its traced values."""


def _name_of(device: jax.Device | None) -> tuple[str, int] | None:
    """Devices cannot be pickled."""
    return device and (device.platform, jax.local_devices(backend=device.platform).index(device))


def _device_named(name: tuple[str, int] | None) -> jax.Device | None:
    return name and jax.local_devices(backend=name[0])[name[1]]
