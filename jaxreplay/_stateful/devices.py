"""Devices and shardings: moving arrays to them, and pickling them."""

import dataclasses
import io
import pickle
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def replicated(place: Any) -> Any:
    """Returns a placement on the same devices, with a whole copy of an array on each."""
    return NamedSharding(place.mesh, PartitionSpec()) if isinstance(place, NamedSharding) else place


def moved_to(place: Any, tree: Any) -> Any:
    return tree if place is None else jax.device_put(tree, place)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, jax.Device):
            return _device, (value.platform, jax.local_devices(backend=value.platform).index(value))
        if isinstance(value, NamedSharding):
            return NamedSharding, (value.mesh, value.spec)
        if isinstance(value, Mesh):
            return Mesh, (value.devices.tolist(), value.axis_names, value.axis_types)
        return NotImplemented


def _device(platform: str, index: int) -> jax.Device:
    """Pickles refer to this function by its module and name, so neither may change."""
    return jax.local_devices(backend=platform)[index]


@dataclasses.dataclass
class Portable:
    """Pickles as `value`, with each device replaced by its platform and local index."""

    value: Any

    def __reduce__(self) -> tuple[Any, ...]:
        _Pickler(file := io.BytesIO()).dump(self.value)
        return pickle.loads, (file.getvalue(),)
