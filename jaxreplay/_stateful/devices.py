"""Devices and shardings: moving arrays to them, and pickling them."""

import dataclasses
import io
import pickle
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def whole(place: Any) -> Any:
    """The same devices, each with all of an array."""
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
    return jax.local_devices(backend=platform)[index]


@dataclasses.dataclass
class Portable:
    """Pickles as its `value`, in which each device stands for that of its position."""

    value: Any

    def __reduce__(self) -> tuple[Any, ...]:
        _Pickler(file := io.BytesIO()).dump(self.value)
        return pickle.loads, (file.getvalue(),)
