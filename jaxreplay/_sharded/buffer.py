"""`ShardedBuffer`: checks each call on global arrays, and says how they are split."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxreplay import _arguments
from jaxreplay._buffer import Buffer
from jaxreplay._config import Config
from jaxreplay._core import inputs, stats
from jaxreplay._core.reading import Source
from jaxreplay._core.state import Layout, State, empty, require_room
from jaxreplay._core.stats import EpisodeStats, Stats
from jaxreplay._options import normalize
from jaxreplay._sample import Sample
from jaxreplay._sharded.shard import Shard
from jaxreplay._step import PyTree, StepId
from jaxreplay._views.view import View

Split = int | None
"""The axis of an argument or result that is split over the devices; `None` if replicated."""


@dataclasses.dataclass(frozen=True, repr=False)
class ShardedBuffer(Config):
    """A `Buffer` whose envs are split over one axis of a mesh. It has the same methods.

    Arrays, `capacity`, `num_envs`, `batch_size` and ids are global. Each device draws an equal
    share of a batch from its own envs, so rows come grouped by device, and a slice of them is not
    a fair sample. `probability` is the true chance of a draw, and `weight` corrects for shards of
    unequal size or priority: always weight the loss by it.

    Attributes:
        buffer: The global configuration. It needs `num_envs`.
        mesh: A mesh with Explicit or Auto axes. The state is replicated over the other axes.
        axis_name: The axis to split the envs over.

    Examples:
        >>> mesh = jax.make_mesh((jax.device_count(),), ("data",))
        >>> buffer = ShardedBuffer(Buffer(64, num_envs=8), mesh, "data")
        >>> state = buffer.add(buffer.init(0.0), jnp.arange(8.0))
        >>> batch = buffer.sample(state, jax.random.key(0), 16)
        >>> batch.data.shape, float(batch.weight.mean())
        ((16,), 1.0)
    """

    buffer: Buffer
    mesh: Mesh
    axis_name: str

    def __post_init__(self) -> None:
        for name, kind in (("buffer", Buffer), ("mesh", Mesh)):
            if not isinstance(getattr(self, name), kind):
                raise TypeError(f"{name} must be a {kind.__name__}, got {getattr(self, name)!r}.")
        _arguments.choice("axis_name", self.axis_name, self.mesh.axis_names)
        if self.buffer.num_envs is None:
            raise ValueError(f"The envs are what is split. Give num_envs, such as {self._devices}.")
        self._share("num_envs", self.buffer.num_envs)
        self._share("capacity", self.buffer.capacity)

    @property
    def _devices(self) -> int:
        return self.mesh.shape[self.axis_name]

    def _share(self, name: str, size: Any) -> int:
        share, rest = divmod(_arguments.integer(name, size), self._devices)
        if rest:
            nearest = " or ".join(str(n * self._devices) for n in (share, share + 1) if n)
            raise ValueError(
                f"{name}={size} does not divide by the {self._devices} devices of the mesh axis "
                f"{self.axis_name!r}. Use {nearest}."
            )
        return share

    @functools.cached_property
    def _local(self) -> Buffer:
        sizes = {
            name: self._share(name, getattr(self.buffer, name)) for name in ("capacity", "num_envs")
        }
        with warnings.catch_warnings(action="ignore"):  # The whole buffer has given them.
            return dataclasses.replace(self.buffer, **sizes)  # type: ignore[arg-type]

    def _layout(self, state: State) -> Layout:
        return inputs.layout_of(self._local._plan, state, self._devices)

    def _resolve(self, state: State, view: View | None) -> tuple[View, Source]:
        return self._local._plan.resolve(self._layout(state), view)

    def _sharding(self, split: Split = 0) -> NamedSharding:
        axes = () if split is None else (None,) * split + (self.axis_name,)
        return NamedSharding(self.mesh, PartitionSpec(*axes))

    def _run(
        self,
        body: Callable[..., Any],
        state: State,
        *args: tuple[Any, Split],
        out: Split = 0,
        **static: Any,
    ) -> Any:
        """Calls a method of `Shard` on every device."""
        self._layout(state)
        values, splits = zip((state, 0), *inputs.owned(args), strict=True)
        try:
            hash(self)
        except TypeError:  # A traced gamma or beta: we are inside the user's jit already.
            return _mapped(self, body, splits, out, tuple(static.items()), values)
        return _compiled(self, body, splits, out, tuple(static.items()), values)

    def _by_id(
        self,
        body: Callable[..., Any],
        state: State,
        id: StepId,
        *args: tuple[Any, Split],
        gives_rows: bool,
        **static: Any,
    ) -> Any:
        """Like `_run`, but ids that do not divide over the devices go to all of them."""
        split = id.env.ndim > 0 and id.env.size > 0 and len(id.env) % self._devices == 0
        rows = [(x, at if split else None) for x, at in ((id, 0), *args)]
        return self._run(
            body, state, *rows, out=0 if split or not gives_rows else None, split=split, **static
        )

    def init(self, example: PyTree) -> State:
        """As `Buffer.init`. Each device allocates only its own part."""
        layout, spec = self._local._layout_for(example), self._sharding().spec
        require_room(layout, next(iter(self._sharding().addressable_devices), None))
        make = functools.partial(empty, layout)
        mapped = jax.shard_map(make, mesh=self.mesh, in_specs=(), out_specs=spec, check_vma=False)
        return jax.jit(mapped, out_shardings=self._sharding())()

    def add(self, state: State, step: PyTree, mask: Any = None) -> State:
        """As `Buffer.add`. Leaves are `[E, ...]`, best sharded along `E` already."""
        step, mask = inputs.steps(self._layout(state), "step", step, mask, self.buffer._envs)
        step = step.extras if state.layout.given.plain else step
        return self._run(Shard.plain, state, (step, 0), (mask, 0), method="add")

    def extend(self, state: State, steps: PyTree, mask: Any = None) -> State:
        """As `Buffer.extend`. Leaves are `[T, E, ...]`, best sharded along `E` already."""
        layout = self._layout(state)
        leading = (inputs.length_of(layout, steps), *self.buffer._envs)
        steps, mask = inputs.steps(layout, "steps", steps, mask, leading)
        steps = steps.extras if layout.given.plain else steps
        return self._run(Shard.plain, state, (steps, 1), (mask, 1), method="extend")

    def sample(
        self,
        state: State,
        key: Array,
        batch_size: int,
        *,
        view: View | None = None,
        beta: Any = None,
    ) -> Sample:
        """As `Buffer.sample`, sharded along `B`. A device with no anchor gives masked rows."""
        key, batch_size = inputs.key_and_size(key, batch_size)
        (view, source), rows = self._resolve(state, view), self._share("batch_size", batch_size)
        args = (key, None), (view, None), (self._local._beta(beta), None)
        return self._run(Shard.sample, state, *args, source=source, rows=rows)

    def num_anchors(self, state: State, *, view: View | None = None) -> Array:
        """As `Buffer.num_anchors`, over all devices."""
        return self._run(Shard.num_anchors, state, out=None, source=self._resolve(state, view)[1])

    def can_sample(self, state: State, *, view: View | None = None) -> Array:
        """As `Buffer.can_sample`: whether any device has an anchor."""
        return self.num_anchors(state, view=view).astype(bool)

    def size(self, state: State) -> Array:
        """As `Buffer.size`, over all devices."""
        return self._run(Shard.size, state, out=None)

    def end_episodes(self, state: State, mask: Any = None) -> State:
        """As `Buffer.end_episodes`."""
        mask = inputs.optional_mask(mask, self.buffer._envs)
        return self._run(Shard.plain, state, (mask, 0), method="end_episodes")

    def clear(self, state: State, *, keep_stats: bool = False) -> State:
        """As `Buffer.clear`."""
        return self._run(Shard.plain, state, method="clear", keep_stats=keep_stats)

    def contents(self, state: State, *, fields: Sequence[str] | None = None) -> Sample:
        """As `Buffer.contents`, sharded along `E`."""
        source, names = self._resolve(state, None)[1], inputs.fields(state.layout, fields)
        return self._run(Shard.contents, state, out=1, source=source, fields=names)

    def read(
        self, state: State, id: StepId, *, view: View | None = None, key: Array | None = None
    ) -> Sample:
        """As `Buffer.read`. Rows cross devices only if the ids are not grouped as sampled."""
        (view, source), id = self._resolve(state, view), inputs.ids("id", id)
        args = (inputs.read_key(view, key), None), (view, None)
        return self._by_id(Shard.read, state, id, *args, gives_rows=True, source=source)

    def epoch(
        self, state: State, key: Array, batch_size: int, *, view: View | None = None
    ) -> StepId:
        """As `Buffer.epoch`. Each device shuffles its own anchors and adds its own filler."""
        key, batch_size = inputs.key_and_size(key, batch_size)
        (view, source), rows = self._resolve(state, view), self._share("batch_size", batch_size)
        view._check_readable("epoch")
        return self._run(Shard.epoch, state, (key, None), out=1, source=source, rows=rows)

    def shift(self, state: State, id: StepId, offset: Any) -> StepId:
        """As `Buffer.shift`."""
        id, offset = inputs.shifts(id, offset)
        return self._by_id(Shard.shift, state, id, (offset, 0), gives_rows=True)

    def write(
        self,
        state: State,
        id: StepId,
        *,
        extras: PyTree = None,
        reward: Any = None,
        action: PyTree = None,
    ) -> State:
        """As `Buffer.write`. Values cross devices only if the ids are not grouped as sampled."""
        id, given = inputs.ids("id", id), {"extras": extras, "reward": reward, "action": action}
        values = inputs.writes(self._layout(state), id, given)
        return self._by_id(Shard.write, state, id, (values, 0), gives_rows=False)

    def update_priorities(self, state: State, anchor: StepId, values: Any) -> State:
        """As `Buffer.update_priorities`. The largest priority so far is that of all devices."""
        self._local._option("priority", "update_priorities")
        anchor = inputs.ids("anchor", anchor)
        values = inputs.priority_values(values, anchor)
        return self._by_id(Shard.update_priorities, state, anchor, (values, 0), gives_rows=False)

    def episode_stats(self, state: State) -> EpisodeStats:
        """As `Buffer.episode_stats`, sharded along `E`."""
        return self._run(Shard.episode_stats, state)

    def obs_stats(self, state: State) -> tuple[PyTree, PyTree]:
        """As `Buffer.obs_stats`, over the observations of all devices."""
        return self._run(Shard.obs_stats, state, out=None)

    def normalize_obs(self, state: State, obs: PyTree) -> PyTree:
        """As `Buffer.normalize_obs`, by the statistics of all devices."""
        return normalize.apply(
            self.obs_stats(state), state.layout.store.schema, self.buffer.frames, inputs.owned(obs)
        )

    def stats(self, state: State) -> Stats:
        """As `Buffer.stats`, over all devices. Every process must call it."""
        tallies = self._run(Shard.tally, state)
        replicated = jax.jit(lambda x: x, out_shardings=self._sharding(None))(tallies)
        return stats.summarise(replicated, state.nbytes)


def _mapped(
    sharded: ShardedBuffer,
    body: Callable[..., Any],
    splits: tuple[Split, ...],
    out: Split,
    static: tuple[tuple[str, Any], ...],
    values: tuple[Any, ...],
) -> Any:
    shardings = tuple(map(sharded._sharding, splits))
    if AxisType.Explicit in sharded.mesh.axis_types:  # There, shard_map moves nothing by itself.
        values = tuple(map(_reshard, values, shardings))
    return jax.shard_map(
        functools.partial(body, Shard(sharded._local, sharded.axis_name), **dict(static)),
        mesh=sharded.mesh,
        in_specs=tuple(sharding.spec for sharding in shardings),
        out_specs=sharded._sharding(out).spec,
        check_vma=False,
    )(*values)


def _reshard(tree: PyTree, sharding: NamedSharding) -> PyTree:
    mesh = sharding.mesh
    explicit = [
        n
        for n, kind in zip(mesh.axis_names, mesh.axis_types, strict=True)
        if kind == AxisType.Explicit
    ]
    spec = PartitionSpec(*(name if name in explicit else None for name in sharding.spec))
    return jax.tree.map(
        lambda x: jax.sharding.reshard(jnp.asarray(x), NamedSharding(mesh, spec)), tree
    )


_compiled = jax.jit(_mapped, static_argnums=range(5))
