"""Devices, and what holds them, as things that can be pickled."""

import io
import pickle
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding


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


class Portable:
    """Pickles as its `value`, in which each device stands for that of its position."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        _Pickler(file := io.BytesIO()).dump(self._value)
        return pickle.loads, (file.getvalue(),)
