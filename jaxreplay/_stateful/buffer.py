"""`StatefulBuffer`: the methods. `Runner` runs them."""

import contextlib
import functools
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
from jaxreplay._parts import Sampler, View
from jaxreplay._sample import Sample
from jaxreplay._saving import description
from jaxreplay._saving.loading import load_with_notes
from jaxreplay._saving.saving import save_with_notes
from jaxreplay._sharded.buffer import ShardedBuffer
from jaxreplay._stateful import programs
from jaxreplay._stateful.batches import Batches
from jaxreplay._stateful.devices import Portable, moved_to, whole
from jaxreplay._stateful.runner import Runner
from jaxreplay._stateful.signals import relayed
from jaxreplay._stateful.stacks import StackWatch
from jaxreplay._step import PyTree, StepId

T = TypeVar("T")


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
            raise ValueError("The mesh has other processes' devices. Use the ShardedBuffer itself.")
        if isinstance(seed, bool) or not isinstance(seed, int | np.integer):
            raise TypeError(f"seed must be an int, got {seed!r}.")
        prefetch = _arguments.integer("prefetch", prefetch, 0)
        with jax.default_device(device) if device else contextlib.nullcontext():
            state = example if isinstance(example, State) else buffer.init(example)
        self.buffer: Any = buffer
        self._options = {"device": device, "batch_device": batch_device, "prefetch": prefetch}
        self._runner = Runner(buffer, state, sharding or device, int(seed) % 2**64)
        self._batches = Batches(self._runner, batch_device, prefetch)
        self._stacks = StackWatch(buffer._local.frames, buffer._envs, opens=state is not example)

    def __repr__(self) -> str:
        return self._runner.call(lambda _, state: f"StatefulBuffer({self.buffer!r}, {state!r})")

    def __len__(self) -> int:
        return self.size()

    def _snapshot(self, keep: Callable[[Array], Any]) -> tuple[State, dict[str, int]]:
        return self._runner.update(lambda own, state: (jax.tree.map(keep, state), {**own.keys}))

    def __getstate__(self) -> tuple[Any, ...]:
        buffer = Portable(self.buffer) if isinstance(self.buffer, ShardedBuffer) else self.buffer
        return buffer, Portable(self._options), *self._snapshot(np.array)

    def __setstate__(self, facts: tuple[Any, ...]) -> None:
        buffer, options, state, keys = facts
        StatefulBuffer.__init__(self, buffer, state, **options)
        self._runner.keys = keys

    def __deepcopy__(self, memo: Any = None) -> "StatefulBuffer":
        twin = object.__new__(type(self))
        twin.__setstate__((self.buffer, self._options, *self._snapshot(jnp.copy)))
        return twin

    __copy__ = __deepcopy__  # Two buffers cannot share a store, since an update deletes it.

    @property
    def state(self) -> State:
        """The current state, valid until the next update. A state assigned to it is taken over."""
        return self._runner.call(lambda _, state: state)

    @state.setter
    def state(self, state: State) -> None:
        self._take_over(state, {})

    def _take_over(self, state: State, keys: dict[str, int]) -> None:
        runner = self._runner
        if runner._layout(state) != runner.layout:
            theirs = description.describe(state.layout.given)
            leaf = description.difference(theirs, runner.layout.given, "the state")
            raise ValueError(
                f"state has another example than this buffer: {leaf or 'its flags or containers'}. "
                "Make a buffer for it: StatefulBuffer(buffer, state)."
            )
        state = runner.placed(state)

        def replace() -> None:
            runner.take_over(state)
            runner.staging.waiting.clear()
            runner.keys |= keys
            self._stacks.set_opens(False)
            self._batches.ahead.clear()

        runner.change(replace)

    def _for_learner(self, result: T) -> T:
        """Moves it to the devices of the batches."""
        return moved_to(whole(self._batches.device), result)

    def add(self, step: PyTree, mask: Any = None, *, env_ids: Any = None) -> None:
        """Adds a step. With `env_ids`, `[n]` distinct envs, leaves and `mask` are `[n, ...]`."""
        runner, plain = self._runner, env_ids is None and not self._stacks.watching
        if len(runner.staging.waiting) >= runner.staging.room:
            runner.call(lambda *_: None)
        if not (plain and not runner.running and runner.staging.put_plain(step, mask)):
            self._add(runner, step, mask, env_ids)

    @relayed
    def _add(self, runner: Runner, step: PyTree, mask: Any, env_ids: Any) -> None:
        envs: Any = ... if env_ids is None else inputs.env_ids(env_ids, *runner._envs)
        leading = runner._envs if env_ids is None else envs.shape
        checked, mask = inputs.steps(runner.layout, "step", step, mask, leading)
        with runner.lock:
            cells = runner.staging.cells(checked, mask, envs)
            if self._stacks.watching:
                self._stacks.see(checked, mask, envs, stacklevel=4)
            runner.change(lambda: runner.staging.waiting.append(cells))

    @relayed
    def extend(self, steps: PyTree, mask: Any = None) -> None:
        """As `Buffer.extend`: leaves are `[T, E, ...]`."""
        with self._runner.lock:
            checked = self._runner.update(Runner.extend, steps, mask)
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
        return self._batches.next(_arguments.integer("batch_size", batch_size), view, beta, sampler)

    def take(self, batch_size: int, *, beta: Any = None) -> Sample[Any]:
        """As `Buffer.take`. It draws nothing ahead, and masks rows that have no anchor."""

        def take(runner: Runner, state: State) -> Sample[Any]:
            self._batches.bytes_of(_arguments.integer("batch_size", batch_size), None)
            state, batch = runner.draw(Runner.take, batch_size=batch_size, beta=beta)
            runner.take_over(state)
            return batch

        return moved_to(self._batches.device, self._runner.update(take))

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
        runner, options = self._runner, programs.jit_options(fn, jit_options)
        make = functools.partial(programs.after_adds, self.buffer, runner.staging.packing, fn)
        keeping = make(**options)
        donating = make(**options | {"donate_argnums": (0, *options["donate_argnums"])})

        @relayed
        def call(*args: Any, **kwargs: Any) -> T:
            program = donating if programs.may_donate() else keeping
            return runner.send(program, *args, **kwargs)

        return call

    def num_anchors(self, *, view: View | None = None) -> int:
        """As `Buffer.num_anchors`."""
        return int(self._runner.call(Runner.num_anchors, view=view))

    def can_sample(self, *, view: View | None = None) -> bool:
        """As `Buffer.can_sample`."""
        return self.num_anchors(view=view) > 0

    def size(self) -> int:
        """As `Buffer.size`."""
        return int(self._runner.call(Runner.size))

    def waiting(self) -> Array:
        """As `Buffer.waiting`."""
        return self._runner.call(Runner.waiting)

    def end_episodes(self, mask: Any = None, *, terminated: Any = False) -> None:
        """As `Buffer.end_episodes`."""
        opened = functools.partial(self._stacks.set_opens, True, mask)
        self._runner.update(Runner.end_episodes, mask, terminated=terminated, then=opened)

    def clear(self, *, keep_stats: bool = False) -> None:
        """As `Buffer.clear`. It drops the prefetched batches too."""
        self._runner.update(Runner.clear, keep_stats=keep_stats, then=self._batches.ahead.clear)

    def contents(self, *, fields: Sequence[str] | None = None) -> Sample[Any]:
        """As `Buffer.contents`. It stays on the store's device."""
        return self._runner.call(Runner.contents, fields=fields)

    def read(self, id: StepId, *, view: View | None = None) -> Sample[Any]:
        """As `Buffer.read`."""
        return self._for_learner(self._runner.draw(Runner.read, id=id, view=view))

    def epoch(self, batch_size: int, *, view: View | None = None) -> StepId:
        """As `Buffer.epoch`."""
        return self._runner.draw(Runner.epoch, batch_size=batch_size, view=view)

    def shift(self, id: StepId, offset: Any, *, clip: bool = True) -> StepId:
        """As `Buffer.shift`."""
        return self._for_learner(self._runner.call(Runner.shift, id, offset, clip=clip))

    def steps_left(self, id: StepId) -> Array:
        """As `Buffer.steps_left`."""
        return self._for_learner(self._runner.call(Runner.steps_left, id))

    def future(self, id: StepId, *, gamma: Any = None, min_offset: Any = 0) -> StepId:
        """As `Buffer.future`."""
        later = self._runner.draw(Runner.future, id=id, gamma=gamma, min_offset=min_offset)
        return self._for_learner(later)

    def write(
        self, id: StepId, *, extras: PyTree = None, reward: Any = None, action: PyTree = None
    ) -> None:
        """As `Buffer.write`."""
        self._runner.update(Runner.write, id, extras=extras, reward=reward, action=action)

    def update_priorities(self, anchor: StepId, values: Any) -> None:
        """As `Buffer.update_priorities`."""
        self._runner.update(Runner.update_priorities, anchor, values)

    def reset_largest_priority(self) -> None:
        """As `Buffer.reset_largest_priority`."""
        self._runner.update(Runner.reset_largest_priority)

    def episode_stats(self) -> EpisodeStats:
        """As `Buffer.episode_stats`."""
        return self._runner.call(Runner.episode_stats)

    def obs_stats(self) -> tuple[PyTree, PyTree]:
        """As `Buffer.obs_stats`."""
        return self._for_learner(self._runner.call(Runner.obs_stats))

    def normalize_obs(self, obs: PyTree) -> PyTree:
        """As `Buffer.normalize_obs`."""
        return self._for_learner(self._runner.call(Runner.normalize_obs, self._runner.here(obs)))

    def stats(self) -> Stats:
        """As `Buffer.stats`."""
        return self._runner.call(Runner.stats)

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        progress: bool = False,
        verify: bool = True,
    ) -> None:
        """As `jaxreplay.save`, with the key. It drops the prefetched batches, as a resume would."""

        def save(runner: Runner, state: State) -> None:
            save_with_notes(path, self.buffer, state, {**runner.keys}, overwrite, progress, verify)
            self._batches.ahead.clear()

        self._runner.call(save)

    @relayed
    def load(self, path: str | os.PathLike[str], *, progress: bool = False) -> None:
        """Replaces the contents, and the key if the save has one. A failure changes nothing.

        An empty buffer gives up its memory first. Any other holds both stores for a moment.
        """
        runner = self._runner
        with runner.lock, jax.default_device(min(runner.device_set, key=lambda device: device.id)):
            if not len(self):
                runner.change(runner.free_tables)
            self._take_over(*load_with_notes(path, self.buffer, runner.layout.given, progress))
