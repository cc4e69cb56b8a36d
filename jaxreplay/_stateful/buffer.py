"""`StatefulBuffer`: the public methods, each of which calls `Runner.query` or `Runner.mutate`."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from jaxreplay import _arguments
from jaxreplay._buffer import Buffer
from jaxreplay._executor import Executor
from jaxreplay._external.leaves import ExternalLeaves
from jaxreplay._external.offload import Offload, OffloadedLeaves
from jaxreplay._methods import executor_of
from jaxreplay._ops import inputs
from jaxreplay._ops.stats import EpisodeStats, Stats
from jaxreplay._sample import Sample
from jaxreplay._saving import description
from jaxreplay._saving.chunks import Source
from jaxreplay._saving.loading import load_with_notes
from jaxreplay._saving.saving import save_with_notes
from jaxreplay._saving.shards import known_saves
from jaxreplay._schema import Schema, check_limits
from jaxreplay._sharded import ShardedBuffer
from jaxreplay._state import State
from jaxreplay._stateful import compiled
from jaxreplay._stateful.adds import Adds
from jaxreplay._stateful.batches import Batches
from jaxreplay._stateful.devices import Portable, moved_to, replicated
from jaxreplay._stateful.rate import Limiter, Rate
from jaxreplay._stateful.runner import Runner, StoreLostError
from jaxreplay._stateful.signals import entry_point
from jaxreplay._step import PyTree, StepId
from jaxreplay.custom import Sampler, View

T = TypeVar("T")


def runner_of(replay: "StatefulBuffer") -> Runner:
    return replay._runner  # noqa: SLF001


class StatefulBuffer:
    """A `Buffer` for Python loops: NumPy in, no state or key to pass, and no copy of the store.

    It has the buffer's methods without their `state` and `key`, and `len()`. It copies what it is
    given, so an env may reuse its arrays. Any thread or signal handler may call it, and each call
    happens whole or not at all, Ctrl-C included. Without `offload` it can be pickled and copied.

    Args:
        buffer: A `Buffer`, or a `ShardedBuffer` of this process's devices.
        example: One step of one env, as for `Buffer.init`; or a `State`, which it takes over.
        seed: Seeds the draws.
        device: Where the store lives; by default JAX's default device, or that of the state.
        batch_device: A device or a `NamedSharding` for samples; by default the store's.
        prefetch: How many batches to have on their way. A batch then shows the store as it was up
            to `prefetch` calls of `sample` earlier, but never from before a `clear`, `trim`,
            `load` or an assignment to `state`.
        offload: Keeps large leaves in host memory or in files, rather than in the state.
        rate: Makes threads wait, so that they sample and add at a set ratio.

    Examples:
        >>> replay = StatefulBuffer(Buffer(100), example=np.zeros(3))
        >>> replay.add(np.ones(3))
        >>> len(replay), replay.sample(32).data.shape
        (1, (32, 3))
    """

    @entry_point
    def __init__(
        self,
        buffer: Buffer | ShardedBuffer,
        example: PyTree,
        *,
        seed: int = 0,
        device: Any = None,
        batch_device: Any = None,
        prefetch: int = 0,
        offload: Offload | None = None,
        rate: Rate | None = None,
    ) -> None:
        executor = executor_of(buffer)
        if not isinstance(device, jax.Device | None):
            raise TypeError('device must be a device, such as jax.devices("cpu")[0].')
        if not isinstance(batch_device, jax.Device | NamedSharding | None):
            raise TypeError("batch_device must be a device, or a NamedSharding.")
        sharding = executor.sharding
        if sharding and device:
            raise ValueError("A ShardedBuffer lives on its mesh. Leave device out.")
        if sharding and not sharding.is_fully_addressable:
            raise ValueError("The mesh has other processes' devices. Use the ShardedBuffer itself.")
        if isinstance(seed, bool) or not isinstance(seed, int | np.integer):
            raise TypeError(f"seed must be an int, got {seed!r}.")
        prefetch = _arguments.integer("prefetch", prefetch, 0)
        if rate is not None:
            _arguments.instance("rate", rate, Rate, "Rate(8, slack=1024)")
        external = _external_leaves(executor, example, offload)
        with jax.default_device(device) if device else contextlib.nullcontext():
            is_new = isinstance(external, OffloadedLeaves) or not isinstance(example, State)
            state = buffer.init(external.example if external else example) if is_new else example
        self.buffer: Any = buffer
        self._saves = set(known_saves(buffer) if isinstance(example, State) else ())
        self._options = {"device": device, "batch_device": batch_device, "prefetch": prefetch}
        self._options["rate"] = rate
        self._runner = runner = Runner(
            executor, state, sharding or device, int(seed) % 2**64, external
        )
        self._limiter = Limiter(runner, rate)
        self._adds = Adds(runner, self._limiter)
        self._batches = Batches(runner, self._limiter, batch_device, prefetch)
        if is_new and isinstance(example, State):  # Its leaves move out a chunk at a time.
            with tempfile.TemporaryDirectory() as folder:
                save_with_notes(folder, buffer, example, {}, False, False, known=set())
                self.load(folder)
        elif rate and not is_new:
            self._limiter.start_from(self.size())

    def __enter__(self) -> "StatefulBuffer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @entry_point
    def close(self) -> None:
        """Wakes every waiting call with `Closed`, and refuses later adds with it too.

        The buffer can still be saved and sampled, and sampling no longer waits. Leaving a `with`
        block closes it.
        """
        with self._runner.lock:
            self._limiter.close()

    def _refuse_if_external(self, what: str, fix: str) -> None:
        if external := self._runner.external:
            raise external.refuse(what, fix)

    def _refuse_if_read_only(self, what: str) -> None:
        if (external := self._runner.external) and not isinstance(external, OffloadedLeaves):
            fix = "Its buffer is read-only. Use datasets.load for one that you can change or save."
            raise external.refuse(what, fix)

    def __repr__(self) -> str:
        with contextlib.suppress(TypeError, StoreLostError):  # Error messages may call repr.
            return self._runner.query(lambda _, x: f"StatefulBuffer({self.buffer!r}, {x!r})")
        return f"StatefulBuffer({self.buffer!r})"

    def __len__(self) -> int:
        return self.size()

    def _notes(self) -> dict[str, Any]:
        """What a save or a copy needs to continue with the same random keys and counts."""
        notes: dict[str, Any] = {"seed": self._runner.seed, "draws": self._runner.draws}
        if pending := self._batches.pending():
            notes["prefetched"] = pending
        if self._limiter.rate:
            notes["rate"] = {"added": self._limiter.added, "rows": self._limiter.rows}
        return notes

    def _restore(self, notes: dict[str, Any]) -> None:
        self._runner.seed = notes.get("seed", self._runner.seed)
        self._runner.draws = notes.get("draws", self._runner.draws)
        self._batches.reset(notes.get("prefetched", ()))
        if self._limiter.rate and "rate" in notes:
            self._limiter.start_from(0)
            self._limiter.count(notes["rate"]["added"], notes["rate"]["rows"])

    def _snapshot(self, copy: Callable[[Array], Any]) -> tuple[State, dict[str, Any]]:
        def snapshot(_: Runner, state: State) -> tuple[State, dict[str, Any]]:
            return jax.tree.map(copy, state), self._notes() | {"saves": set(self._saves)}

        self._refuse_if_external("Pickling or copying", "Use save and load, or open it again.")
        return self._runner.mutate(snapshot)

    def __getstate__(self) -> tuple[Any, ...]:
        buffer = Portable(self.buffer) if isinstance(self.buffer, ShardedBuffer) else self.buffer
        return buffer, Portable(self._options), *self._snapshot(np.array)

    def __setstate__(self, pickled: tuple[Any, ...]) -> None:
        buffer, options, state, notes = pickled
        StatefulBuffer.__init__(self, buffer, state, **options)
        self._restore(notes)
        self._saves = notes.get("saves", set())

    def __deepcopy__(self, memo: Any = None) -> "StatefulBuffer":
        copy = object.__new__(type(self))
        copy.__setstate__((self.buffer, self._options, *self._snapshot(jnp.copy)))
        return copy

    __copy__ = __deepcopy__  # Two buffers cannot share a store, since an update deletes it.

    @property
    def state(self) -> State:
        """The current state, valid until the next update. A state assigned to it is taken over."""
        self._refuse_if_external("state", "It lacks the large leaves: use this buffer's methods.")
        return self._runner.query(lambda _, state: state)

    @state.setter
    def state(self, state: State) -> None:
        self._refuse_if_external("Assigning to state", "Use save and load.")
        self._runner.mutate(self._replace_state, Source(None, state, None, 0), None, flush=False)
        self._saves |= known_saves(self.buffer)

    def _replace_state(self, runner: Runner, _: State, source: Source, notes: Any) -> None:
        """`notes` are those of a save, or `None` for a state that was assigned."""
        state = source.state
        if runner.executor.layout_of(state, on_host=True) != runner.layout:
            theirs = description.describe(state.layout.given)
            leaf = description.difference(theirs, runner.layout.given, "the state")
            raise ValueError(
                f"state has another example than this buffer: {leaf or 'its flags or containers'}. "
                "Make a buffer for it: StatefulBuffer(buffer, state)."
            )
        runner.set_state(jax.device_put(state, runner.device))
        runner.staged.clear()
        if runner.external:
            runner.external.wait()
            runner.external = source.external
        if self._limiter.rate and (notes is not None or not self._limiter.added):
            self._limiter.start_from(runner.size(runner.state).item())
        self._restore(notes or {})

    def _to_batch_devices(self, result: T) -> T:
        return moved_to(replicated(self._batches.device), result)

    def add(self, step: PyTree, mask: Any = None, *, env_ids: Any = None) -> None:
        """Adds a step. With `env_ids`, `[n]` distinct envs, leaves and `mask` are `[n, ...]`."""
        if self._runner.external:
            self._refuse_if_read_only("add")
        self._adds.add(step, mask, env_ids)

    def extend(self, steps: PyTree, mask: Any = None, *, env_ids: Any = None) -> None:
        """As `Buffer.extend`: leaves are `[T, E, ...]`, or with `env_ids` `[T, n, ...]`."""
        self._refuse_if_read_only("extend")
        self._adds.extend(steps, mask, env_ids)

    @entry_point
    def sample(
        self,
        batch_size: int,
        *,
        view: View | None = None,
        beta: Any = None,
        sampler: Sampler | None = None,
        fields: Sequence[str] | None = None,
    ) -> Sample[Any]:
        """As `Buffer.sample`, but if `can_sample` is false it raises, or with a `rate` waits."""
        batch_size = _arguments.integer("batch_size", batch_size, 0)
        return self._batches.sample(batch_size, view, beta, sampler, fields)

    def take(
        self, batch_size: int, *, beta: Any = None, fields: Sequence[str] | None = None
    ) -> Sample[Any]:
        """As `Buffer.take`, without prefetching. If it raises, as on Ctrl-C, it takes nothing."""
        return self._batches.take(batch_size, beta, fields)

    def jit(
        self, fn: Callable[..., tuple[State, T]], *, rows: int = 0, **jit_options: Any
    ) -> Callable[..., T]:
        """Compiles a learner's step together with the waiting adds: the fastest Python loop.

        As in any compiled code, a view with no anchor gives a masked batch. The store is donated to
        each call, so it is lost if `fn` fails on the device, as by running out of memory there.
        Later calls then raise a `RuntimeError`, until `load` or an assignment to `state`.

        Args:
            fn: `fn(state, key, *args)` returns `(state, result)`. It uses the pure methods of
                `self.buffer`.
            rows: How many rows each call counts for with a `rate`. Unless it is 0, a call waits
                as `sample` does.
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
        self._refuse_if_external("jit", "Compile the learner with jax.jit, and pass it sample().")
        rows = _arguments.integer("rows", rows, 0)
        limiter = self._limiter
        options = compiled.jit_options(fn, jit_options)
        make = functools.partial(
            compiled.after_adds, self._runner.executor, self._runner.staging.packing, fn
        )
        keeping = make(**options)
        donating = make(**options | {"donate_argnums": (0, *options["donate_argnums"])})

        def run(runner: Runner, _: State, args: Any, kwargs: Any) -> Any:
            if (
                rows
                and limiter.applies
                and not (limiter.allows_sampling() and limiter.can_sample())
            ):
                return None
            jitted = donating if compiled.may_donate() else keeping
            result = runner.run_after_adds(jitted, runner.draws + 1, args, kwargs)
            runner.draws += 1
            limiter.count(rows=rows)
            return (result,)

        def call(*args: Any, **kwargs: Any) -> Any:
            deadline = limiter.deadline()
            while (done := self._runner.mutate(run, args, kwargs, flush=False)) is None:
                limiter.wait(deadline, limiter.can_sample)
            return done[0]

        return call

    def num_anchors(self, *, view: View | None = None) -> int:
        """As `Buffer.num_anchors`."""
        return int(self._runner.fetch(self._runner.query(Runner.num_anchors, view=view)))

    def can_sample(self, *, view: View | None = None, sampler: Sampler | None = None) -> bool:
        """As `Buffer.can_sample`."""
        return self._runner.fetch(self._runner.query(Runner.can_sample, view=view, sampler=sampler))

    def size(self) -> int:
        """As `Buffer.size`."""
        return int(self._runner.fetch(self._runner.query(Runner.size)))

    def waiting(self) -> Array:
        """As `Buffer.waiting`."""
        return self._runner.query(Runner.waiting)

    def end_episodes(
        self, mask: Any = None, *, terminated: Any = False, env_ids: Any = None
    ) -> None:
        """As `Buffer.end_episodes`. With `env_ids`, the other arguments have only those envs."""
        self._refuse_if_read_only("end_episodes")
        self._adds.end_episodes(mask, terminated, env_ids)

    def clear(self, *, keep_stats: bool = False) -> None:
        """As `Buffer.clear`. It drops the prefetched batches too, and resets a `rate`'s counts."""
        self._evict(Runner.clear, keep_stats=keep_stats)

    def trim(self, *, last: Any = None, by: str | None = None, at_least: Any = None) -> None:
        """As `Buffer.trim`. It drops the prefetched batches too."""
        self._evict(Runner.trim, last=last, by=by, at_least=at_least)

    def _evict(self, method: Callable[..., Any], **arguments: Any) -> None:
        def evict(runner: Runner, state: State) -> None:
            method(runner, state, **arguments)
            self._batches.reset()
            if method is Runner.clear:
                self._limiter.start_from(0)

        self._refuse_if_read_only(method.__name__)
        self._runner.mutate(evict)

    def contents(self, *, fields: Sequence[str] | None = None) -> Sample[Any]:
        """As `Buffer.contents`. It stays on the store's device."""
        return self._runner.mutate(
            lambda runner, state: runner.resolved(
                runner.contents(state, fields=fields), stacks=False
            )
        )

    def read(
        self, id: StepId, *, view: View | None = None, fields: Sequence[str] | None = None
    ) -> Sample[Any]:
        """As `Buffer.read`."""

        def read(runner: Runner, state: State) -> Sample[Any]:
            return runner.resolved(
                runner.with_key(state, Runner.read, id=id, view=view, fields=fields)
            )

        return self._to_batch_devices(self._runner.mutate(read))

    def epoch(
        self, batch_size: int, *, view: View | None = None, fields: Sequence[str] | None = None
    ) -> StepId:
        """As `Buffer.epoch`."""
        return self._runner.mutate(
            Runner.with_key, Runner.epoch, batch_size=batch_size, view=view, fields=fields
        )

    def shift(self, id: StepId, offset: Any, *, clip: bool = True) -> StepId:
        """As `Buffer.shift`."""
        return self._to_batch_devices(self._runner.query(Runner.shift, id, offset, clip=clip))

    def steps_left(self, id: StepId) -> Array:
        """As `Buffer.steps_left`."""
        return self._to_batch_devices(self._runner.query(Runner.steps_left, id))

    def future(self, id: StepId, *, gamma: Any = None, min_offset: Any = 0) -> StepId:
        """As `Buffer.future`."""
        later = self._runner.mutate(
            Runner.with_key, Runner.future, id=id, gamma=gamma, min_offset=min_offset
        )
        return self._to_batch_devices(later)

    def write(
        self,
        id: StepId,
        *,
        extras: PyTree = None,
        reward: Any = None,
        action: PyTree = None,
        mask: Any = None,
    ) -> None:
        """As `Buffer.write`."""
        self._refuse_if_read_only("write")
        if external := self._runner.external:
            given = {"extras": extras, "reward": reward, "action": action}
            external.check_write(inputs.writes(external.layout, inputs.ids("id", id), given))
        self._runner.mutate(
            Runner.write, id, extras=extras, reward=reward, action=action, mask=mask
        )

    def update_priorities(self, anchor: StepId, values: Any, *, mask: Any = None) -> None:
        """As `Buffer.update_priorities`."""
        self._runner.mutate(Runner.update_priorities, anchor, values, mask=mask)

    def reset_largest_priority(self) -> None:
        """As `Buffer.reset_largest_priority`."""
        self._runner.mutate(Runner.reset_largest_priority)

    def episode_stats(self) -> EpisodeStats:
        """As `Buffer.episode_stats`."""
        return self._runner.query(Runner.episode_stats)

    def obs_stats(self) -> tuple[PyTree, PyTree]:
        """As `Buffer.obs_stats`."""
        stats = self._runner.query(Runner.obs_stats)
        external = self._runner.external
        return self._to_batch_devices(external.obs_stats(stats) if external else stats)

    @entry_point
    def normalize_obs(self, obs: PyTree) -> PyTree:
        """As `Buffer.normalize_obs`."""
        obs = self._runner.to_store_devices(obs)
        normalize = functools.partial(self._runner.query, Runner.normalize_obs)
        external = self._runner.external
        return self._to_batch_devices(
            external.around(normalize, obs) if external else normalize(obs)
        )

    def stats(self) -> Stats:
        """As `Buffer.stats`."""
        return self._runner.query(Runner.stats)

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        progress: bool = False,
        verify: bool = True,
    ) -> None:
        """As `jaxreplay.save`, with the key. Saving does not change what the run draws."""

        def save(runner: Runner, state: State) -> None:
            options = overwrite, progress, verify
            external: Any = runner.external
            save_with_notes(
                path, self.buffer, state, self._notes(), *options, self._saves, external
            )

        self._refuse_if_read_only("save")
        self._runner.query(save)

    @entry_point
    def load(self, path: str | os.PathLike[str], *, progress: bool = False) -> None:
        """Replaces the contents, and the key if the save has one. A failure changes nothing.

        An empty buffer gives up its memory first. Any other holds both stores for a moment.
        """
        self._refuse_if_read_only("load")
        runner = self._runner
        with runner.lock, jax.default_device(min(runner.device_set, key=lambda device: device.id)):
            with contextlib.suppress(StoreLostError):
                runner.mutate(Runner.free_tables)
            external: Any = runner.external
            loaded = load_with_notes(
                path, self.buffer, runner.user_layout.given, progress, self._saves, external
            )
            runner.mutate(self._replace_state, *loaded, flush=False)


def _external_leaves(executor: Executor, example: PyTree, offload: Any) -> ExternalLeaves | None:
    if offload is None or isinstance(offload, ExternalLeaves):  # The latter from `datasets.open`.
        return offload
    _arguments.instance("offload", offload, Offload, 'Offload("obs/pixels")')
    if isinstance(example, State):
        return OffloadedLeaves(executor, executor.layout_of(example).given, offload)
    check_limits(example)
    return OffloadedLeaves(executor, Schema.of(example), offload)
