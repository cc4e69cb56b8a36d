"""`StatefulBuffer`: the methods. `Runner` runs them."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from jaxreplay import _arguments
from jaxreplay._buffer import Buffer
from jaxreplay._core import inputs
from jaxreplay._core.state import State
from jaxreplay._core.stats import EpisodeStats, Stats
from jaxreplay._parts.sampler import Sampler
from jaxreplay._parts.view import View
from jaxreplay._sample import Sample
from jaxreplay._saving.loading import load_with_notes
from jaxreplay._saving.saving import save_with_notes
from jaxreplay._sharded.buffer import ShardedBuffer
from jaxreplay._stateful import programs
from jaxreplay._stateful.owner import refuse_tracing
from jaxreplay._stateful.places import Portable
from jaxreplay._stateful.runner import Runner, checks_results
from jaxreplay._stateful.signals import relayed
from jaxreplay._step import PyTree, StepId

T = TypeVar("T")


class StatefulBuffer(Runner):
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
        prefetch, seed = _arguments.integer("prefetch", prefetch, 0), _arguments.seed(seed)
        super().__init__(buffer, example, seed, sharding or device, batch_device, prefetch)
        self._chosen_device = device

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

    def add(self, step: PyTree, mask: Any = None, *, env_ids: Any = None) -> None:
        """Adds a step. With `env_ids`, `[n]` distinct envs, leaves and `mask` are `[n, ...]`."""
        staging, plain = self._staging, env_ids is None and not self._stacks.watching
        if len(staging.waiting) >= staging.room:
            self._read(lambda _: None)
        if not (plain and not self._owner.running and staging.put_plain(step, mask)):
            self._add(step, mask, env_ids)

    @relayed
    def _add(self, step: PyTree, mask: Any, env_ids: Any) -> None:
        envs: Any = ... if env_ids is None else inputs.env_ids(env_ids, *self._envs)
        leading = self._envs if env_ids is None else envs.shape
        checked, mask = inputs.steps(self._layout, "step", step, mask, leading)
        cells = self._staging.cells(checked, mask, envs)
        with self._owner.lock:
            if self._stacks.watching:
                self._stacks.see(checked, mask, envs, stacklevel=4)
            self._staging.cuts |= checked.first is not None
            self._owner.change(lambda: self._staging.waiting.append(cells))

    @relayed
    def extend(self, steps: PyTree, mask: Any = None) -> None:
        """As `Buffer.extend`: leaves are `[T, E, ...]`."""
        with self._owner.lock:
            checked = self._update(self._checks.extend, steps, mask)[:2]
            if self._stacks.watching:
                checked = jax.device_get(checked)
                for t in range(len(jax.tree.leaves(checked)[0])):
                    self._stacks.see(*jax.tree.map(lambda x, t=t: x[t], checked), stacklevel=3)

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
        return self._sample(_arguments.integer("batch_size", batch_size), view, beta, sampler)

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

        def program(donate: bool, cuts: bool) -> Any:
            body = programs.after_adds(self.buffer, self._staging.packing, cuts, fn)
            donated = {"donate_argnums": (0,) * donate + options["donate_argnums"]}
            return jax.jit(body, **options | donated)

        keeping, donating = ([program(d, cuts) for cuts in (False, True)] for d in (False, True))

        @relayed
        def call(*args: Any, **kwargs: Any) -> T:
            chosen = keeping if checks_results() else donating
            return self._send(chosen.__getitem__, self._next_key(), *args, **kwargs)

        return call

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
