"""`ShardedBuffer`: runs each op on every device of a mesh axis."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxreplay import _arguments
from jaxreplay._arrays import random
from jaxreplay._arrays.indexing import clear_unless
from jaxreplay._buffer import Buffer
from jaxreplay._config import Config
from jaxreplay._executor import Executor
from jaxreplay._methods import Methods, executor_of
from jaxreplay._ops.op import Call, Op, Parts
from jaxreplay._ops.write import empty
from jaxreplay._state import State
from jaxreplay._step import PyTree, StepId, valid_where
from jaxreplay._xla import either, is_key


class ShardedBuffer(Config, Methods):
    """A `Buffer` whose envs are split over one axis of a mesh. It has the same methods.

    Arrays, `capacity`, `num_envs`, `batch_size` and ids are global. Each device draws an equal
    share of a batch from its own envs, so rows come grouped by device, and a slice of them is not
    a fair sample. `probability` is the true chance of a draw, and `weight` corrects for shards of
    unequal size or priority: always weight the loss by it. A `Queue` serves each device's rows
    from its own envs. Ids cross devices only if they are not grouped as they were sampled. With
    several processes, each makes every call.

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

    _is_pytree = False

    def __post_init__(self) -> None:
        for name, kind in (("buffer", Buffer), ("mesh", Mesh)):
            if not isinstance(getattr(self, name), kind):
                raise TypeError(f"{name} must be a {kind.__name__}, got {getattr(self, name)!r}.")
        _arguments.choice("axis_name", self.axis_name, self.mesh.axis_names)
        if self.buffer.num_envs is None:
            devices = self.mesh.shape[self.axis_name]
            raise ValueError(f"The envs are what is split. Give num_envs, such as {devices}.")
        self._executor.per_device("num_envs", self.buffer.num_envs)
        self._executor.per_device("capacity", self.buffer.capacity)

    @functools.cached_property
    def _executor(self) -> Executor:  # type: ignore[override]
        num_envs = (self.buffer.num_envs or 0) // self.mesh.shape[self.axis_name]
        spec = dataclasses.replace(executor_of(self.buffer).spec, num_envs=num_envs)
        return ShardedExecutor(spec, self.mesh, self.axis_name)

    def init(self, example: PyTree) -> State:
        """As `Buffer.init`. Each device allocates only its own part."""
        return self._executor.init(example)


@dataclasses.dataclass(frozen=True)
class ShardedExecutor(Executor):
    mesh: Mesh
    axis: str

    @property
    def devices(self) -> int:
        return self.mesh.shape[self.axis]

    @property
    def sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, P(self.axis))

    def init(self, example: PyTree) -> State:
        layout = self._new_layout(example, next(iter(self.sharding.addressable_devices), None))
        make = _on_each(self.mesh, functools.partial(empty, layout), P(), P(self.axis))
        return jax.jit(make, out_shardings=self.sharding)(self.spec.parts)

    def _launch(self, op: Op, state: State, *args: Any, **static: Any) -> Any:
        values = self.spec.parts, state, *args
        return _mapped(self.mesh, self.axis, op, tuple(static.items()), values)


def _spec(axis: str | None, split: int | None) -> P:
    return P() if split is None else P(*[None] * split, axis)


def _on_each(mesh: Mesh, fn: Callable[..., Any], in_specs: Any, out_specs: P) -> Callable[..., Any]:
    return jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


@functools.partial(jax.jit, static_argnums=range(4))
def _mapped(mesh: Mesh, axis: str, op: Op, static: Any, values: PyTree) -> Any:
    devices = mesh.shape[axis]
    ids = values[2].env if "as ids" in op.splits else None
    split_ids = ids is not None and ids.ndim > 0 and ids.size > 0 and len(ids) % devices == 0
    declared = None, 0, *op.splits, op.out
    *splits, out = ((0 if split_ids else None) if x == "as ids" else x for x in declared)

    def body(parts: Parts, state: State, *args: Any) -> Any:
        return op.body(
            ShardCall(parts, state, devices, axis=axis, split_ids=split_ids), *args, **dict(static)
        )

    def placed(tree: PyTree, split: int | None) -> PyTree:
        is_explicit = mesh.axis_types[mesh.axis_names.index(axis)] == AxisType.Explicit
        sharding = NamedSharding(mesh, _spec(axis if is_explicit else None, split))
        return jax.tree.map(lambda x: jax.sharding.reshard(jnp.asarray(x), sharding), tree)

    if AxisType.Explicit in mesh.axis_types:  # On such a mesh, shard_map moves no data.
        values = tuple(map(placed, values, splits))
    return _on_each(mesh, body, tuple(_spec(axis, x) for x in splits), _spec(axis, out))(*values)


@dataclasses.dataclass(kw_only=True)
class ShardCall(Call):
    """A call on one device inside `shard_map`."""

    axis: str
    split_ids: bool
    """Whether it is given only its share of a call's ids, or all of them."""

    def sum(self, x: Array) -> Array:
        return lax.psum(x, self.axis)

    def max(self, x: Array) -> Array:
        return lax.pmax(x, self.axis)

    def join(self, tree: PyTree) -> PyTree:
        def joined(x: Array) -> Array:
            is_local = jnp.arange(len(x) * self.devices) // len(x) == lax.axis_index(self.axis)
            return self._combine(is_local, jnp.concatenate([x] * self.devices))

        return jax.tree.map(joined, tree)

    def key(self, words: Array) -> Array:
        return random.fold_in(random.as_key(words), ~lax.axis_index(self.axis))

    @property
    def first_env(self) -> Array:
        return lax.axis_index(self.axis) * self.state.layout.ring.num_envs

    def global_ids(self, id: StepId) -> StepId:
        return valid_where(id.env >= 0, id._replace(env=id.env + self.first_env))

    def routed_read(self, read: Callable[..., Any], id: StepId, *values: Any) -> Any:
        def from_owners(id: StepId, *values: Any) -> Any:
            return self._combine(self._owns(id), read(self._local_ids(id), *values))

        def forwarded() -> Any:
            results = from_owners(*self.join((id, *values)))
            start = lax.axis_index(self.axis) * len(id.env)
            return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, len(id.env)), results)

        if not self.split_ids:
            return from_owners(id, *values)
        return lax.cond(self._any_remote(id), forwarded, lambda: read(self._local_ids(id), *values))

    def routed_write(
        self, write: Callable[..., Any], state: Any, id: StepId, mask: Array, values: PyTree
    ) -> Any:
        def local(state: Any, rows: Any = (id, mask, values)) -> Any:
            id, mask, values = rows
            return write(state, self._local_ids(id), mask & self._owns(id), values)

        def forwarded(state: Any) -> Any:
            return local(state, self.join((id, mask, values)))

        return (
            either(self._any_remote(id), forwarded, local, state)
            if self.split_ids
            else local(state)
        )

    def _local_ids(self, id: StepId) -> StepId:
        return id._replace(env=id.env - self.first_env)

    def _owns(self, id: StepId) -> Array:
        """Each id has one owner; those that name no env go to the nearest device."""
        device = jnp.clip(id.env // self.state.layout.ring.num_envs, 0, self.devices - 1)
        return device == lax.axis_index(self.axis)

    def _any_remote(self, id: StepId) -> Array:
        """Whether any device was given an id of another. Ids as `sample` returns them never are."""
        return self.sum(jnp.any((id.env >= 0) & ~self._owns(id)).astype(jnp.int32)) > 0

    def _combine(self, is_local: Array, tree: PyTree) -> PyTree:
        """Takes every entry from the one device on which it `is_local`, bit for bit."""

        def combine(x: Array) -> Array:
            if is_key(x):
                data = combine(jax.random.key_data(x))
                return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
            return self.sum(x[..., None].view(jnp.uint8)).view(x.dtype)[..., 0]

        return jax.tree.map(combine, clear_unless(is_local, tree))
