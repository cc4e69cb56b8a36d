"""`StatefulBuffer`."""

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxreplay import _arguments
from jaxreplay._buffer import Buffer
from jaxreplay._core import inputs, memory
from jaxreplay._core.state import State
from jaxreplay._core.stats import EpisodeStats, Stats
from jaxreplay._parts.sampler import Sampler
from jaxreplay._parts.view import View
from jaxreplay._sample import Sample
from jaxreplay._saving import description
from jaxreplay._saving.loading import load_with_notes
from jaxreplay._saving.saving import save_with_notes
from jaxreplay._sharded.buffer import ShardedBuffer
from jaxreplay._stateful import programs
from jaxreplay._stateful.owner import Owner, refuse_tracing
from jaxreplay._stateful.places import Portable
from jaxreplay._stateful.signals import relayed
from jaxreplay._stateful.stacks import StackWatch
from jaxreplay._stateful.staging import Packing, Staging
from jaxreplay._step import PyTree, StepId
from jaxreplay._store.layout import Layout

T = TypeVar("T")

# A larger batch gets a call of its own: if it did not fit, a donating call would lose the store.
_LARGEST_WITH_ADDS = 2**24  # bytes


class StatefulBuffer:
    """A `Buffer` for Python loops: NumPy in, no state or key to pass, and no copy of the store.

    It has the buffer's methods without their `state` and `key`, and `len()`. It copies what it is
    given, so an env may reuse its arrays. Any thread or signal handler may call it, and each call
    happens whole or not at all, Ctrl-C included. It can be pickled and copied.

    Args:
        buffer: A `Buffer`, or a `ShardedBuffer` of this process's devices.
        example: One step of one env, as for `Buffer.init`; or a `State`, which it takes over.
        seed: Seeds the draws.
        device: Where the store lives; by default JAX's default device, or that of the state.
        batch_device: A device or a `NamedSharding` for samples; by default the store's.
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
        buffer: Buffer | ShardedBuffer,
        example: PyTree,
        *,
        seed: int = 0,
        device: Any = None,
        batch_device: Any = None,
        prefetch: int = 0,
    ) -> None:
        if not isinstance(buffer, Buffer | ShardedBuffer):
            raise TypeError(f"buffer must be a Buffer or a ShardedBuffer, got {buffer!r}.")
        if not isinstance(device, jax.Device | None):
            raise TypeError('device must be a device, such as jax.devices("cpu")[0].')
        if not isinstance(batch_device, jax.Device | NamedSharding | None):
            raise TypeError("batch_device must be a device, or a NamedSharding.")
        sharding = buffer._sharding() if isinstance(buffer, ShardedBuffer) else None
        if sharding and device:
            raise ValueError("A ShardedBuffer lives on its mesh. Leave device out.")
        if sharding and not sharding.is_fully_addressable:
            raise ValueError(
                "The mesh has devices of other processes. Use the ShardedBuffer itself."
            )
        self._prefetch = _arguments.integer("prefetch", prefetch, 0)
        self._seed, self._draws = _arguments.seed(seed), 0
        self.buffer, self._chosen_device, self._batch_device = buffer, device, batch_device
        with jax.default_device(device) if device else contextlib.nullcontext():
            state = example if isinstance(example, State) else buffer.init(example)
        self._layout = buffer._layout(state)
        refuse_tracing(state.counters)
        self._device: Any = sharding or device or jnp.asarray(state.counters).device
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
        self._advance = _remembered(programs.advance, buffer, self._staging.packing)
        self._program = _remembered(programs.update, buffer)
        self._draw_alone = programs.draw(buffer)
        self._batch_bytes: dict[tuple[int, Any], int] = {}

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
            "device": self._chosen_device,
            "batch_device": self._batch_device,
            "prefetch": self._prefetch,
        }

    def __getstate__(self) -> dict[str, Any]:
        facts = self._read(self._facts, np.array)
        placed = ["device", "batch_device"] + ["buffer"] * isinstance(self.buffer, ShardedBuffer)
        return facts | {name: Portable(facts[name]) for name in placed}

    def __setstate__(self, facts: dict[str, Any]) -> None:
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
        refuse_tracing(state.counters)
        state = jax.device_put(state, self._device)

        def replace() -> None:
            self._owner.take_over(state)
            self._staging.waiting = 0
            self._stacks.set_opens(False)
            self._ahead.clear()
            self._seed, self._draws = notes.get("seed", self._seed), notes.get("draws", self._draws)

        self._owner.change(replace)

    def _key(self) -> Any:
        """Keys count up from a place that the seed decides, which costs no work on the device."""
        with self._owner.lock:
            self._draws += 1
            number = (self._seed * 0x9E3779B97F4A7C15 + self._draws) % 2**64
            return np.array(divmod(number, 2**32), np.uint32)

    def _send(self, program: Callable[[bool], Any], key: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs a program that adds the waiting steps first."""

        def send() -> Any:
            staging = self._staging
            result = self._owner.run(program(staging.cuts), staging.words(key), *args, **kwargs)
            staging.waiting = 0
            return result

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
    def add(self, step: PyTree, mask: Any = None, *, env_ids: Any = None) -> None:
        """Adds a step. With `env_ids`, `[n]` distinct envs, leaves and `mask` are `[n, ...]`."""
        envs: Any = ... if env_ids is None else inputs.env_ids(env_ids, *self._envs)
        leading = self._envs if env_ids is None else envs.shape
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
    def sample(
        self,
        batch_size: int,
        *,
        view: View | None = None,
        beta: Any = None,
        sampler: Sampler | None = None,
    ) -> Sample[Any]:
        """As `Buffer.sample`, but raises `ValueError` if the view has no anchor."""
        refuse_tracing(beta)
        batch_size = _arguments.integer("batch_size", batch_size)
        chosen = None if view is None and sampler is None else self._resolve(view, sampler)
        view, sampler = chosen or self._resolve(None, None)
        beta = None if beta is None else self.buffer._beta(beta, sampler)
        # The weights of a sharded batch cannot be worked out anew for another beta.
        asked = batch_size, chosen, beta if self.buffer._devices > 1 else None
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
                why = _why_no_anchor(self._layout, view, len(self))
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
        key, args = self._key(), (chosen, beta, batch_size // self.buffer._devices)
        if self._staging.waiting and small and not _checks_results():
            batch, anchors = self._send(self._advance, key, *args)
        else:
            batch, anchors = self._read(self._draw_alone, key, *args)
        refuse_tracing(anchors)
        return self._deliver(batch, batch=True), anchors, beta

    def _bytes_of(self, batch_size: int, chosen: programs.Chosen) -> int:
        """Those of a batch, on each device. Refuses one that cannot fit."""
        if (size := self._batch_bytes.get(kind := (batch_size, _form(chosen)))) is None:
            key, rows = np.zeros(2, np.uint32), self.buffer._per_device("batch_size", batch_size)
            shapes = self._draw_alone.eval_shape(self._owner.state, key, chosen, None, rows)
            size, what = (
                memory.nbytes(shapes) // self.buffer._devices,
                f"A batch of {batch_size:,} rows",
            )
            memory.require(next(iter(self._devices)), size, what, "Lower batch_size.")
            self._batch_bytes[kind] = size
        return size

    @relayed
    def take(self, batch_size: int, *, beta: Any = None) -> Sample[Any]:
        """As `Buffer.take`. It draws nothing ahead, and masks rows that have no anchor."""

        def take() -> Sample[Any]:
            self._flush()
            state, batch = self.buffer.take(self._owner.state, self._key(), batch_size, beta=beta)
            refuse_tracing(batch.mask)
            self._owner.take_over(state)
            return batch

        self._read(lambda _: self._bytes_of(_arguments.integer("batch_size", batch_size), None))
        return self._deliver(self._owner.change(take), batch=True)

    def jit(self, fn: Callable[..., tuple[State, T]], **jit_options: Any) -> Callable[..., T]:
        """Compiles a learner's step together with the waiting adds: the fastest Python loop.

        As in any compiled code, a view with no anchor gives a masked batch. The store is given to
        each call, so it is lost if `fn` fails on the device, as by running out of memory there.

        Args:
            fn: `fn(state, key, *args)` returns `(state, result)`. It uses the pure methods of
                `self.buffer`.
            **jit_options: Those of `jax.jit`. Their positions count `*args`.

        Returns:
            A function that takes `*args`, updates the store in place, and returns `result`.

        Examples:
            >>> replay = StatefulBuffer(Buffer(100), 0.0)
            >>> @replay.jit
            ... def learn(state, key, mean):
            ...     batch = replay.buffer.sample(state, key, 32)
            ...     return state, mean + 0.5 * (batch.data.mean() - mean)
            >>> replay.add(4.0)
            >>> float(learn(0.0))
            2.0
        """
        if not callable(fn):
            raise TypeError(f"fn must be a function, got {fn!r}.")
        options = programs.jit_options(fn, jit_options)

        @functools.cache
        def program(donate: bool, cuts: bool) -> Any:
            body = programs.after_adds(self.buffer, self._staging.packing, cuts, fn)
            donated = {"donate_argnums": (0,) * donate + options["donate_argnums"]}
            return jax.jit(body, **options | donated)

        program(True, False)  # Bad options fail here.

        @relayed
        def call(*args: Any, **kwargs: Any) -> T:
            with self._owner.lock:
                donating = functools.partial(program, not _checks_results())
                return self._send(donating, self._key(), *args, **kwargs)

        return call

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

    def waiting(self) -> Array:
        """As `Buffer.waiting`."""
        return self._answer(self.buffer.waiting)

    def end_episodes(self, mask: Any = None, *, terminated: Any = False) -> None:
        """As `Buffer.end_episodes`."""
        self._update(
            self._checks.end_episodes,
            mask,
            terminated=terminated,
            then=lambda: self._stacks.set_opens(True, mask),
        )

    def clear(self, *, keep_stats: bool = False) -> None:
        """As `Buffer.clear`. It drops the prefetched batches too."""
        self._update(self._checks.clear, keep_stats=keep_stats, then=self._ahead.clear)

    def contents(self, *, fields: Sequence[str] | None = None) -> Sample[Any]:
        """As `Buffer.contents`. It stays on the store's device."""
        return self._answer(self.buffer.contents, fields=fields)

    def read(self, id: StepId, *, view: View | None = None) -> Sample[Any]:
        """As `Buffer.read`."""
        return self._deliver(self._answer(self.buffer.read, id, view=view, key=self._key()))

    def epoch(self, batch_size: int, *, view: View | None = None) -> StepId:
        """As `Buffer.epoch`."""
        return self._answer(self.buffer.epoch, self._key(), batch_size, view=view)

    def shift(self, id: StepId, offset: Any, *, clip: bool = True) -> StepId:
        """As `Buffer.shift`."""
        return self._deliver(self._answer(self.buffer.shift, id, offset, clip=clip))

    def steps_left(self, id: StepId) -> Array:
        """As `Buffer.steps_left`."""
        return self._deliver(self._answer(self.buffer.steps_left, id))

    def future(self, id: StepId, *, gamma: Any = None, min_offset: Any = 0) -> StepId:
        """As `Buffer.future`."""
        options = self._here({"gamma": gamma, "min_offset": min_offset})
        return self._deliver(self._answer(self.buffer.future, self._key(), id, **options))

    def write(
        self, id: StepId, *, extras: PyTree = None, reward: Any = None, action: PyTree = None
    ) -> None:
        """As `Buffer.write`."""
        self._update(self._checks.write, id, extras=extras, reward=reward, action=action)

    def update_priorities(self, anchor: StepId, values: Any) -> None:
        """As `Buffer.update_priorities`."""
        self._update(self._checks.update_priorities, anchor, values)

    def reset_largest_priority(self) -> None:
        """As `Buffer.reset_largest_priority`."""
        self._update(self._checks.reset_largest_priority)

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
            self._ahead.clear()

        self._read(save)

    @relayed
    def load(self, path: str | os.PathLike[str], *, progress: bool = False) -> None:
        """Replaces the contents, and the key if the save has one. A failure changes nothing.

        An empty buffer gives up its memory first. Any other holds both stores for a moment.
        """
        with self._owner.lock:
            if not len(self):
                self._owner.change(self._owner.free_tables)
            with jax.default_device(min(self._devices, key=lambda device: device.id)):
                self._take_over(*load_with_notes(path, self.buffer, self._layout.given, progress))


def _remembered(fn: Callable[..., Any], *fixed: Any) -> Callable[..., Any]:
    return functools.lru_cache(16)(functools.partial(fn, *fixed))


_form: Any = functools.lru_cache(8)(jax.tree.structure)
"""What a view is but for its traced values."""


def _whole(place: Any) -> Any:
    """The same devices, each with all of an array."""
    return NamedSharding(place.mesh, PartitionSpec()) if isinstance(place, NamedSharding) else place


def _checks_results() -> bool:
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
