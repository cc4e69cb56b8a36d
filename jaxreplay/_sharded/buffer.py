"""`ShardedBuffer`: runs each program on every device of a mesh axis."""

import dataclasses
import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxreplay import _arguments
from jaxreplay._buffer import Buffer, schema_of
from jaxreplay._config import Config
from jaxreplay._core import inputs
from jaxreplay._core.program import Program
from jaxreplay._core.state import State, empty, require_room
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
        make, spec = functools.partial(empty, layout), self._sharding().spec
        mapped = jax.shard_map(
            make, mesh=self.mesh, in_specs=PartitionSpec(), out_specs=spec, check_vma=False
        )
        return jax.jit(mapped, out_shardings=self._sharding())(parts)

    @property
    def _devices(self) -> int:
        return self.mesh.shape[self.axis_name]

    @functools.cached_property
    def _local(self) -> Buffer:
        whole, devices = self.buffer, self._devices
        assert whole.num_envs
        with warnings.catch_warnings(action="ignore"):  # The whole buffer has given them.
            return dataclasses.replace(
                whole, capacity=whole.capacity // devices, num_envs=whole.num_envs // devices
            )

    def _sharding(self, split: int | None = 0) -> NamedSharding:
        return _along(self.mesh, self.axis_name, split)

    def _run(self, program: Program, state: State, *args: Any, **static: Any) -> Any:
        ids = args[0].env if "as ids" in program.splits else None
        split = ids is not None and ids.ndim > 0 and ids.size > 0 and len(ids) % self._devices == 0
        shard = Shard(self._devices, self.axis_name, self._local._ring.num_envs, split)
        values = self._local._parts, state, *inputs.owned(args)
        return _mapped(self.mesh, shard, program, tuple(static.items()), values)


def _along(mesh: Mesh, axis_name: str, split: int | None) -> NamedSharding:
    return NamedSharding(
        mesh, PartitionSpec(*(() if split is None else (None,) * split + (axis_name,)))
    )


@functools.partial(jax.jit, static_argnums=range(4))
def _mapped(
    mesh: Mesh, shard: Shard, program: Program, static: tuple[Any, ...], values: tuple[Any, ...]
) -> Any:
    *shardings, out = (
        _along(mesh, shard.axis, (0 if shard.split_ids else None) if split == "as ids" else split)
        for split in (None, 0, *program.splits, program.out)
    )
    if AxisType.Explicit in mesh.axis_types:  # There, shard_map moves nothing by itself.
        values = tuple(map(_reshard, values, shardings))
    return jax.shard_map(
        functools.partial(program.fn, shard, **dict(static)),
        mesh=mesh,
        in_specs=tuple(sharding.spec for sharding in shardings),
        out_specs=out.spec,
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
