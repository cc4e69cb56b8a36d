"""`StatefulBuffer`: the public methods of a buffer that keeps its own state."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from jaxreplay import _arguments
from jaxreplay._buffer import Buffer
from jaxreplay._executor import Executor
from jaxreplay._external.offload import Offload, OffloadedLeaves
from jaxreplay._external.store import LeafStore
from jaxreplay._methods import Methods, executor_of
from jaxreplay._ops.stats import EpisodeStats, Stats
from jaxreplay._sample import Sample
from jaxreplay._saving import description
from jaxreplay._saving.loading import Loaded, load_with_notes
from jaxreplay._saving.saving import Save, save
from jaxreplay._saving.shards import known_saves
from jaxreplay._schema import Schema, check_limits
from jaxreplay._sharded import ShardedBuffer
from jaxreplay._state import State
from jaxreplay._stateful.adds import Adds
from jaxreplay._stateful.batches import Batches
from jaxreplay._stateful.devices import Portable, moved_to, replicated
from jaxreplay._stateful.epochs import Epochs
from jaxreplay._stateful.jumps import Jumps
from jaxreplay._stateful.learner import learner
from jaxreplay._stateful.rate import Rate
from jaxreplay._stateful.runner import Runner, StoreLostError
from jaxreplay._stateful.saves import Saves
from jaxreplay._stateful.signals import entry_point, uninterrupted
from jaxreplay._step import PyTree, StepId
from jaxreplay.custom import Sampler, View

T = TypeVar("T")


def runner_of(replay: "StatefulBuffer") -> Runner:
    return replay._runner  # noqa: SLF001


def adds_of(replay: "StatefulBuffer") -> Adds:
    return replay._adds  # noqa: SLF001


def with_leaves(
    buffer: Buffer, state: State, leaves: LeafStore, **options: Any
) -> "StatefulBuffer":
    """A buffer whose `state` has references to `leaves`, which never change."""
    replay = StatefulBuffer(buffer, state, jumps="keep", **options)
    runner_of(replay).leaves = leaves
    return replay


class StatefulBuffer:
    """A `Buffer` for Python loops: NumPy in, no state or key to pass, and no copy of the store.

    It has `len()` and the methods of `Buffer` without their `state` and `key`; see there for the
    details of their arguments. It copies what it is given, so an env may reuse its arrays. Any
    thread or signal handler may call it, and each call happens whole or not at all, Ctrl-C
    included. Without `offload` it can be pickled and copied.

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
        jumps: What to do with a step whose `obs` is not its env's previous `next_obs`, in an open
            episode. `"cut"` truncates the episode before it, and `"keep"` does not. By default
            it is cut with one warning, if a view or option reads several steps together and the
            env's steps had been following on from each other.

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
        jumps: Literal["cut", "keep"] | None = None,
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
        _arguments.choice("jumps", jumps, ("cut", "keep", None))
        is_state = isinstance(example, State)
        given = executor.layout_of(example, on_host=True).given if is_state else None
        offloaded = _offloaded(executor, given or example, offload)
        state = example
        if offloaded or not is_state:
            with jax.default_device(device) if device else contextlib.nullcontext():
                state = buffer.init(offloaded.example if offloaded else example)
        self.buffer: Any = buffer
        self._known_saves = set(known_saves(buffer) if is_state else ())
        self._options = {"device": device, "batch_device": batch_device, "prefetch": prefetch}
        self._options |= {"rate": rate, "jumps": jumps}
        leaves = offloaded or LeafStore(state.layout)
        self._runner = Runner(executor, state, sharding or device, int(seed) % 2**64, leaves, rate)
        self._jumps = Jumps(self._runner, jumps)
        self._jumps.forget(is_empty=not is_state)
        self._adds = Adds(self._runner, self._jumps)
        self._batches = Batches(self._runner, batch_device, prefetch)
        self._saves = Saves(self._runner)
        if is_state and offloaded:  # The state's leaves move out a chunk at a time.
            with tempfile.TemporaryDirectory() as folder:
                save(folder, buffer, example)
                self.load(folder)
        elif is_state and rate:
            self._runner.limiter.restart(self.size())

    def __enter__(self) -> "StatefulBuffer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @entry_point
    def close(self) -> None:
        """Wakes every waiting call with `Closed`, and refuses later adds with it too.

        It then waits for a save in the background, and releases a dataset's files. The buffer can
        still be saved and sampled, and sampling no longer waits: below a rate's `min_size` it
        raises `Closed`. Leaving a `with` block closes it.
        """
        self._runner.locked(self._runner.limiter.close)
        self._runner.leaves.close()
        self._saves.finish()

    @property
    def closed(self) -> bool:
        """Whether `close` was called. A learner's thread can loop `while not replay.closed`."""
        return self._runner.limiter.closed

    def __repr__(self) -> str:
        with contextlib.suppress(TypeError, StoreLostError):  # Error messages may call repr.
            return f"StatefulBuffer({self.buffer!r}, {self._current_state()!r})"
        return f"StatefulBuffer({self.buffer!r})"

    def __len__(self) -> int:
        return self.size()

    def _notes(self) -> dict[str, Any]:
        """What a save or a copy needs to continue with the same random keys and counts."""
        notes: dict[str, Any] = {"seed": self._runner.seed, "draws": self._runner.draws}
        if pending := self._batches.pending():
            notes["prefetched"] = pending
        return notes | self._runner.limiter.notes()

    def _restore(self, notes: dict[str, Any]) -> None:
        self._runner.seed = notes.get("seed", self._runner.seed)
        self._runner.draws = notes.get("draws", self._runner.draws)
        self._batches.reset(notes.get("prefetched", ()))
        if "rate" in notes:
            self._runner.limiter.resume(**notes["rate"])

    @entry_point
    def _snapshot(self, copy: Callable[[Array], Any]) -> tuple[State, dict[str, Any]]:
        self._runner.leaves.check_call("Pickling or copying")
        notes: dict[str, Any] = {"saves": set(self._known_saves)}
        with self._runner.frozen(lambda: notes.update(self._notes())) as (state, _):
            return uninterrupted(jax.tree.map, copy, state), notes

    def __getstate__(self) -> tuple[Any, ...]:
        buffer = Portable(self.buffer) if isinstance(self.buffer, ShardedBuffer) else self.buffer
        return buffer, Portable(self._options), *self._snapshot(np.array)

    def __setstate__(self, pickled: tuple[Any, ...]) -> None:
        buffer, options, state, notes = pickled
        StatefulBuffer.__init__(self, buffer, state, **options)
        self._restore(notes)
        self._known_saves = notes.get("saves", set())

    def __deepcopy__(self, memo: Any = None) -> "StatefulBuffer":
        copy = object.__new__(type(self))
        copy.__setstate__((self.buffer, self._options, *self._snapshot(jnp.copy)))
        return copy

    __copy__ = __deepcopy__  # Two buffers cannot share a store, since an update deletes it.

    @property
    def state(self) -> State:
        """The current state, valid until the next update. A state assigned to it is taken over."""
        self._runner.leaves.check_call("state")
        return self._current_state()

    @state.setter
    @entry_point
    def state(self, state: State) -> None:
        runner = self._runner
        runner.leaves.check_call("Assigning to state")
        is_shuffled = runner.executor.layout_of(state, on_host=True).given.is_shuffled
        if state.layout != runner.executor.marked(runner.shapes, is_shuffled).layout:
            theirs = description.describe(state.layout.given)
            leaf = description.difference(theirs, runner.shapes.layout.given, "the state")
            raise ValueError(
                f"state has another example than this buffer: {leaf or 'its flags or containers'}. "
                "Make a buffer for it: StatefulBuffer(buffer, state)."
            )
        self._replace(Loaded(state, runner.leaves, {}), keeps_counts=True)
        self._known_saves |= known_saves(self.buffer)

    @entry_point
    def _current_state(self) -> State:
        runner = self._runner
        return runner.retry(runner.locked, runner.current_state)

    def _replace(self, new: Loaded, keeps_counts: bool = False) -> None:
        """With `keeps_counts`, a rate's counts go on if they have reached its `min_size`."""
        runner, limiter = self._runner, self._runner.limiter
        state = jax.device_put(new.state, runner.device)
        is_counting = keeps_counts and limiter.rate and limiter.added >= limiter.rate.min_size
        size = int(self.buffer.size(state)) if limiter.rate and not is_counting else 0

        def swap() -> None:
            runner.set_state(state)
            runner.staged.clear()
            runner.leaves = new.leaves
            self._jumps.forget()
            if not is_counting:
                limiter.restart(max(size, limiter.added) if keeps_counts else size)
            limiter.notice_write()
            self._restore(new.notes)

        runner.locked(swap)

    def _to_batch_devices(self, result: T) -> T:
        return moved_to(replicated(self._batches.device), result)

    def add(self, step: PyTree, mask: Any = None, *, env_ids: Any = None) -> None:
        """Adds a step. With `env_ids`, `[n]` distinct envs, leaves and `mask` are `[n, ...]`."""
        self._runner.leaves.check_call("add")
        self._adds.add(step, mask, env_ids)

    def extend(self, steps: PyTree, mask: Any = None, *, env_ids: Any = None) -> None:
        """Adds `T` steps of each env. Leaves are `[T, E, ...]`, or with `env_ids` `[T, n, ...]`."""
        self._runner.leaves.check_call("extend")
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
        """Draws `batch_size` rows, with the arguments of `Buffer.sample`.

        If there is nothing to draw it raises, or with a `rate` waits.
        """
        batch_size = _arguments.integer("batch_size", batch_size, 0)
        return self._batches.sample(batch_size, view, beta, sampler, fields)

    def take(
        self, batch_size: int, *, beta: Any = None, fields: Sequence[str] | None = None
    ) -> Sample[Any]:
        """Draws `batch_size` rows, those that wait in a `Queue` first, and uses those up.

        It prefetches nothing. If it raises, as on Ctrl-C, it takes nothing.
        """
        return self._batches.take(_arguments.integer("batch_size", batch_size, 0), beta, fields)

    @entry_point
    def warm_up(self, batch_size: int | None = None, **sample_arguments: Any) -> None:
        """Compiles now what `add` and `save` will need, so that a control loop never stalls.

        It changes no step, count or key. `extend`, `env_ids` and functions from `jit` compile at
        their first use, for which no other thread waits.

        Args:
            batch_size: Also compiles `sample` or `take`, and `update_priorities`, for this size.
            **sample_arguments: Those that `sample` or `take` will get, such as `beta`.

        Examples:
            >>> replay = StatefulBuffer(Buffer(100), 0.0)
            >>> replay.warm_up(32)
            >>> len(replay)
            0
        """
        if batch_size is None and sample_arguments:
            raise TypeError(
                f"{min(sample_arguments)} is for sample. Give warm_up a batch_size too."
            )
        if unknown := sample_arguments.keys() - {"view", "beta", "sampler", "fields"}:
            raise TypeError(f"warm_up takes the arguments of sample, but got {min(unknown)!r}.")
        self._adds.warm_up()
        if batch_size is not None:
            size = _arguments.integer("batch_size", batch_size, 0)
            batch = self._batches.warm_up(size, **sample_arguments)
            if "masses" in self._runner.shapes.entries:  # Values may come from either side.
                for values in (batch.weight, np.zeros(size, np.float32)):
                    self.update_priorities(batch.anchor, values, mask=False)
        self._saves.compile()
        self._runner.can_sample()
        self.size()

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
        self._runner.leaves.check_call("jit")
        rows = _arguments.integer("rows", rows, 0)
        return learner(self._runner, self._jumps, fn, rows, jit_options)

    def num_anchors(self, *, view: View | None = None) -> int:
        """Returns how many steps the view can draw."""
        return self._runner.fetch(self._runner.call(Methods.num_anchors, view=view))

    def can_sample(self, *, view: View | None = None, sampler: Sampler | None = None) -> bool:
        """Returns whether `sample` has anything to draw."""
        return self._runner.fetch(self._runner.call(Methods.can_sample, view=view, sampler=sampler))

    def size(self) -> int:
        """Returns how many steps are stored, over all envs."""
        return self._runner.fetch(self._runner.call(Methods.size))

    def waiting(self) -> Array:
        """Returns how many of each env's anchors wait in a `Queue`, as `[E]`."""
        return self._runner.call(Methods.waiting)

    def end_episodes(
        self, mask: Any = None, *, terminated: Any = False, env_ids: Any = None
    ) -> None:
        """Truncates or terminates the open episodes of the envs in the `[E]` mask, by default all.

        With `env_ids`, the other arguments have only those envs.
        """
        self._runner.leaves.check_call("end_episodes")
        self._adds.end_episodes(mask, terminated, env_ids)

    def clear(self, *, keep_stats: bool = False) -> None:
        """Evicts every step, drops the prefetched batches, and resets a `rate`'s counts."""

        def restart(_: None) -> None:
            self._batches.reset()
            self._runner.limiter.restart(0)

        self._runner.leaves.check_call("clear")
        self._runner.call(Methods.clear, keep_stats=keep_stats, then=restart)

    def trim(self, *, last: Any = None, by: str | None = None, at_least: Any = None) -> None:
        """Evicts all but each env's `last` steps, or its oldest with a `by` below `at_least`.

        It drops the prefetched batches too.
        """
        self._runner.leaves.check_call("trim")
        self._runner.leaves.check_trim(by)
        arguments = {"last": last, "by": by, "at_least": at_least}
        self._runner.call(Methods.trim, **arguments, then=lambda _: self._batches.reset())

    @entry_point
    def contents(self, *, fields: Sequence[str] | None = None) -> Sample[Any]:
        """Returns every stored step as `[T, E, ...]`, oldest first, on the store's device."""
        steps, lease = self._runner.call(
            Methods.contents, fields=fields, then=self._runner.with_lease
        )
        return uninterrupted(lease.resolve, steps, self._runner.device, False)

    @entry_point
    def read(
        self, id: StepId, *, view: View | None = None, fields: Sequence[str] | None = None
    ) -> Sample[Any]:
        """Returns the rows whose anchors are `id`, of any shape. Other ids give masked rows."""
        arguments = {"id": id, "view": view, "fields": fields}
        rows, lease = self._runner.call_with_key(
            Methods.read, **arguments, then=self._runner.with_lease
        )
        return self._to_batch_devices(uninterrupted(lease.resolve, rows, self._runner.device))

    def epoch(
        self, batch_size: int, *, view: View | None = None, fields: Sequence[str] | None = None
    ) -> StepId:
        """Returns every anchor once, shuffled, as `[batches, batch_size]` ids for `read`."""
        arguments = {"batch_size": batch_size, "view": view, "fields": fields}
        return self._runner.call_with_key(Methods.epoch, **arguments)

    @entry_point
    def batches(
        self,
        batch_size: int,
        *,
        epochs: int | None = None,
        drop_last: bool = True,
        position: tuple[int, int, int] | None = None,
        view: View | None = None,
        fields: Sequence[str] | None = None,
    ) -> Epochs:
        """Returns an iterator over shuffled epochs, each with every anchor once.

        It honours `prefetch`, and counts for a `Rate`. Rows that were evicted since their epoch
        began are masked. The others have a `weight` of 1.

        Args:
            batch_size: `B`.
            epochs: How many; by default it never ends.
            drop_last: Leaves out an epoch's last rows if they fill no batch. Otherwise that batch
                is padded with masked rows.
            position: The `position` of an earlier iterator, which is three ints. With the same
                data and seed, this one goes on from there.
            view: As for `read`, and so is `fields`.

        Examples:
            >>> replay = StatefulBuffer(Buffer(8), 0)
            >>> replay.extend([10, 11, 12, 13])
            >>> sorted(x for batch in replay.batches(2, epochs=1) for x in batch.data.tolist())
            [10, 11, 12, 13]
        """
        runner = self._runner
        size = _arguments.integer("batch_size", batch_size)
        runner.executor.per_device("batch_size", size)
        epochs = None if epochs is None else _arguments.integer("epochs", epochs, 0)
        drop_last = _arguments.boolean("drop_last", drop_last)
        arguments: dict[str, Any] = {"view": view, "fields": fields}
        check = functools.partial(self.buffer.epoch, batch_size=size, **arguments)
        jax.eval_shape(check, runner.shapes, runner.key(0))
        if position is None:
            with runner.lock:
                runner.draws += 1
                position = runner.draws, 0, 0
        numbers = np.asarray(position)
        if numbers.shape != (3,) or numbers.dtype.kind not in "iu" or (numbers < 0).any():
            raise TypeError(f"position must be that of an earlier iterator, got {position!r}.")
        start = tuple(numbers.tolist())
        return Epochs(runner, self._batches, size, epochs, drop_last, start, arguments)

    def shift(self, id: StepId, offset: Any, *, clip: bool = True) -> StepId:
        """Returns the ids `offset` steps later in each episode, stopping at its ends if `clip`."""
        return self._to_batch_devices(self._runner.call(Methods.shift, id, offset, clip=clip))

    def steps_left(self, id: StepId) -> Array:
        """Returns how many later steps of each episode are stored, or -1 for a stale id."""
        return self._to_batch_devices(self._runner.call(Methods.steps_left, id))

    def future(self, id: StepId, *, gamma: Any = None, min_offset: Any = 0) -> StepId:
        """Draws a later step of each episode: uniformly, or in proportion to `gamma ** offset`."""
        arguments = {"id": id, "gamma": gamma, "min_offset": min_offset}
        return self._to_batch_devices(self._runner.call_with_key(Methods.future, **arguments))

    def write(
        self,
        id: StepId,
        *,
        extras: PyTree = None,
        reward: Any = None,
        action: PyTree = None,
        mask: Any = None,
    ) -> None:
        """Overwrites `extras`, `reward` or `action` at `id`. Stale or masked ids are ignored."""
        leaves = self._runner.leaves
        leaves.check_call("write")
        given = {"extras": extras, "reward": reward, "action": action}
        leaves.check_write(id, given)
        self._runner.call(Methods.write, id, **given, mask=mask)

    def update_priorities(self, anchor: StepId, values: Any, *, mask: Any = None) -> None:
        """Sets the priorities of a sample's `[B]` anchors from `values`, such as TD errors."""
        self._runner.call(Methods.update_priorities, anchor, values, mask=mask)

    def reset_largest_priority(self) -> None:
        """Lowers the priority that new anchors get to the largest now stored."""
        self._runner.call(Methods.reset_largest_priority)

    def episode_stats(self) -> EpisodeStats:
        """Returns the returns and lengths of each env's open and finished episodes."""
        return self._runner.call(Methods.episode_stats)

    def obs_stats(self) -> tuple[PyTree, PyTree]:
        """Returns the mean and the deviation that `Normalize` uses, each like `obs`."""
        stats = self._runner.call(Methods.obs_stats)
        return self._to_batch_devices(self._runner.leaves.obs_stats(stats))

    @entry_point
    def normalize_obs(self, obs: PyTree) -> PyTree:
        """Normalizes observations as samples are, for a policy that acts."""
        obs = self._runner.to_store_devices(obs)
        normalize = functools.partial(self._runner.call, Methods.normalize_obs)
        return self._to_batch_devices(self._runner.leaves.around(normalize, obs))

    def stats(self) -> Stats:
        """Returns counts of steps, episodes, rewards and bytes. It reads the whole store."""
        return self._runner.call(Methods.stats)

    @entry_point
    def save(
        self,
        path: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        progress: bool = False,
        verify: bool = True,
        wait: bool = True,
    ) -> Future[None] | None:
        """Writes the steps, the key and a rate's counts to a folder. It changes no later draw.

        Args:
            path: As for `jaxreplay.save`, and so are `overwrite`, `progress` and `verify`.
            wait: With `False`, it returns a `Future` once what must be written is copied to the
                host, and writes in the background. A failure is raised by its `result()`, or
                else by the next `save` or `close`. Those wait for it, and so does Python's exit.

        Examples:
            >>> import tempfile
            >>> replay = StatefulBuffer(Buffer(8), 0)
            >>> with tempfile.TemporaryDirectory() as folder, replay:
            ...     saving = replay.save(folder, wait=False)
            ...     replay.add(7)
            >>> saving.done()
            True
        """
        leaves = self._runner.leaves
        leaves.check_call("save")
        options = self._known_saves, overwrite, progress, verify
        new = functools.partial(Save, path, self.buffer, leaves.layout, *options)
        return self._saves.save(new, self._notes, _arguments.boolean("wait", wait))

    @entry_point
    def load(self, path: str | os.PathLike[str], *, progress: bool = False) -> None:
        """Replaces the contents, and the key if the save has one. A failure changes nothing.

        An empty buffer gives up its memory first. Any other holds both stores for a moment.
        """
        self._runner.leaves.check_call("load")
        runner = self._runner
        with contextlib.suppress(StoreLostError):
            runner.free_tables()
        device = min(runner.device_set, key=lambda device: device.id)
        with runner.leaves.writing(), jax.default_device(device):
            old = runner.leaves
            options = old.layout.given, progress, self._known_saves
            self._replace(load_with_notes(path, self.buffer, *options, lambda _: old.emptied()))


def _offloaded(
    executor: Executor, example: Schema | PyTree, offload: Any
) -> OffloadedLeaves | None:
    if offload is None:
        return None
    _arguments.instance("offload", offload, Offload, 'Offload("obs/pixels")')
    if not isinstance(example, Schema):
        check_limits(example)
        example = Schema.of(example)
    return OffloadedLeaves(executor, example, offload)
