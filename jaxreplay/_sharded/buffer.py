"""`ShardedBuffer`: runs each program on every device of a mesh axis."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxreplay import _arguments
from jaxreplay._buffer import Buffer, schema_of
from jaxreplay._config import Config
from jaxreplay._core.program import Program
from jaxreplay._core.state import Parts, State, empty, require_room
from jaxreplay._methods import Methods
from jaxreplay._sharded.shard import Shard
from jaxreplay._step import PyTree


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
            raise ValueError(f"The envs are what is split. Give num_envs, such as {self._devices}.")
        self._per_device("num_envs", self.buffer.num_envs)
        self._per_device("capacity", self.buffer.capacity)

    def init(self, example: PyTree) -> State:
        """As `Buffer.init`. Each device allocates only its own part."""
        layout, parts = self._local._layout_for(schema_of(example)), self._local._parts
        require_room(layout, parts, next(iter(self._sharding().addressable_devices), None))
        make, sharding = functools.partial(empty, layout), self._sharding()
        return jax.jit(_on_each(self.mesh, make, P(), sharding.spec), out_shardings=sharding)(parts)

    @property
    def _devices(self) -> int:  # type: ignore[override]
        return self.mesh.shape[self.axis_name]

    @functools.cached_property
    def _local(self) -> Buffer:  # type: ignore[override]
        shares = {n: getattr(self.buffer, n) // self._devices for n in ("capacity", "num_envs")}
        with warnings.catch_warnings(action="ignore"):  # The whole buffer has given them.
            return dataclasses.replace(self.buffer, **shares)

    def _sharding(self, split: int | None = 0) -> NamedSharding:
        return NamedSharding(self.mesh, _spec(self.axis_name, split))

    def _launch(self, program: Program, state: State, *args: Any, **static: Any) -> Any:
        values = self._local._parts, state, *args
        return _mapped(self.mesh, self.axis_name, program, tuple(static.items()), values)


def _spec(axis: str | None, split: int | None) -> P:
    return P() if split is None else P(*[None] * split, axis)


def _on_each(mesh: Mesh, fn: Callable[..., Any], in_specs: Any, out_specs: P) -> Callable[..., Any]:
    return jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


@functools.partial(jax.jit, static_argnums=range(4))
def _mapped(mesh: Mesh, axis: str, program: Program, static: Any, values: PyTree) -> Any:
    devices, ids = mesh.shape[axis], values[2].env if "as ids" in program.splits else None
    split_ids = ids is not None and ids.ndim > 0 and ids.size > 0 and len(ids) % devices == 0
    asked = None, 0, *program.splits, program.out
    *splits, out = ((0 if split_ids else None) if x == "as ids" else x for x in asked)

    def body(parts: Parts, state: State, *args: Any) -> Any:
        return program.body(Shard(parts, state, devices, axis, split_ids), *args, **dict(static))

    def placed(tree: PyTree, split: int | None) -> PyTree:
        is_explicit = mesh.axis_types[mesh.axis_names.index(axis)] == AxisType.Explicit
        sharding = NamedSharding(mesh, _spec(axis if is_explicit else None, split))
        return jax.tree.map(lambda x: jax.sharding.reshard(jnp.asarray(x), sharding), tree)

    if AxisType.Explicit in mesh.axis_types:  # There, shard_map moves nothing by itself.
        values = tuple(map(placed, values, splits))
    return _on_each(mesh, body, tuple(_spec(axis, x) for x in splits), _spec(axis, out))(*values)
