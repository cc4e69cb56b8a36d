"""Which values a leaf of a given shape and dtype accepts."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._xla import is_key

Shape = tuple[int, ...]

_PAD = (
    "Every step has the same shapes. Pad data whose size varies, such as a graph's nodes and "
    "edges, to its largest size, and store its true size or a mask beside it."
)
_IN_SECONDS = " Give a time as a number, such as x / np.timedelta64(1, 's') for a duration."
_FIXES = {"m": _IN_SECONDS, "M": _IN_SECONDS, "O": f" {_PAD}"}


@dataclasses.dataclass(frozen=True)
class Leaf:
    """The shape and dtype of one array of one step."""

    shape: Shape
    dtype: Any

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@functools.cache
def _kind(dtype: Any) -> str:
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return "key"
    if dtype.kind == "m":  # NumPy counts timedelta64 among the integers.
        return "other"
    kinds = {"bool": np.bool_, "int": np.integer, "float": np.floating, "complex": np.inexact}
    return next((name for name, base in kinds.items() if jnp.issubdtype(dtype, base)), "other")


def is_float(leaf: Any) -> bool:
    return _kind(leaf.dtype) == "float"


def _as_array(name: str, value: Any) -> tuple[Any, bool]:
    """Returns an array, and whether it came from Python numbers, which have no width."""
    if type(value) is np.ndarray and _kind(value.dtype) != "other":
        return value, False
    if isinstance(value, jax.Array):
        return value, not is_key(value) and jax.typeof(value).weak_type
    parts = jax.tree.leaves(value) if isinstance(value, list | tuple) else [value]
    if any(isinstance(part, np.ma.MaskedArray) for part in parts):
        raise TypeError(
            f"{name} is a NumPy masked array, whose mask would be lost. Give x.filled(0), and "
            "store x.mask as another leaf if you need it."
        )
    try:
        traced = any(isinstance(part, jax.core.Tracer) for part in parts)
        array = jnp.asarray(value) if traced else np.asarray(value)
    except (TypeError, ValueError) as error:
        problem = f"{name} is not a rectangular array of numbers: {error}"
        raise ValueError(f"{problem} {_PAD}") from None
    if _kind(array.dtype) == "other":
        got = "None" if value is None else f"{type(value).__name__} ({array.dtype})"
        fix = _FIXES.get(array.dtype.kind, "") if array.ndim or array.dtype != object else ""
        raise TypeError(f"{name} must be an array or a number that fits one, got {got}.{fix}")
    return array, all(type(part) in (bool, int, float, complex) for part in parts)


def leaf_of(name: str, example: Any) -> Leaf:
    """The leaf that stores values like `example`."""
    if not isinstance(example, jax.ShapeDtypeStruct):
        example, _ = _as_array(name, example)
    if is_key(example):
        return Leaf(tuple(example.shape), example.dtype)
    kind = _kind(example.dtype)
    dtype = np.dtype(example.dtype).newbyteorder("=")
    info: Any = {"int": jnp.iinfo, "float": jnp.finfo}.get(kind)
    if kind == "other" or (info and info(dtype).bits not in (8, 16, 32, 64)):
        raise TypeError(f"{name} has dtype {dtype}, which cannot be stored. Use 8 to 64 bits.")
    return Leaf(tuple(example.shape), jax.dtypes.canonicalize_dtype(dtype))


def _known(array: Any) -> np.ndarray | None:
    """The values, if they can be looked at."""
    if isinstance(array, jax.core.Tracer) or not getattr(array, "is_fully_addressable", True):
        return None
    return array if isinstance(array, np.ndarray) else np.asarray(jax.device_get(array))


def _check_shape(name: str, array: Any, leading: Shape, shape: Shape) -> None:
    if array.shape == leading + shape:
        return
    if array.ndim == len(leading + shape) and array.shape[: len(leading)] == leading:
        fix = _PAD
    elif not leading:
        fix = "Give one value, with no leading axis."
        if array.shape[1:] == shape:
            fix += " For a batch of envs, give the Buffer num_envs; for many steps, use extend."
    elif shape[:1] == leading[-1:] and array.shape == leading + shape[1:]:
        fix = (
            f"An axis of {shape[0]} is missing, or the example given to init has kept its env "
            "axis. The example is one step of one env."
        )
    elif array.ndim > 1 and array.shape[:1] == leading[1:] and array.shape[2:] == shape:
        fix = "Time comes first, then envs. If these are [E, T, ...], swap their first two axes."
    elif array.shape == (leading + shape)[1:]:
        fix = f"Its leading axis of {leading[0]} (the env, time or id axis) is missing."
    else:
        fix = f"That is {leading} for time, envs or ids, then {shape} for each; nothing broadcasts."
    raise ValueError(f"{name} has shape {array.shape}, expected {leading + shape}. {fix}")


@functools.cache
def _may_cast(source: Any, target: Any, weak: bool) -> bool:
    kinds = _kind(source), _kind(target)
    if "key" in kinds:
        return False
    if kinds == ("int", "int"):
        is_default = source.itemsize == 8 and target.itemsize >= 4  # NumPy's int64 goes to int32.
        return weak or is_default or np.can_cast(source, target)
    order = ("bool", "int", "float", "complex")
    return order.index(kinds[0]) <= order.index(kinds[1])


@functools.cache
def _narrower_range(source: Any, target: Any) -> tuple[Any, Any] | None:
    """The range of `target`, if `source` has values outside it."""
    infos: dict[str, Any] = {"int": jnp.iinfo, "float": jnp.finfo}
    if _kind(source) not in infos or _kind(target) not in infos:
        return None
    has, fits = (infos[_kind(dtype)](dtype) for dtype in (source, target))
    if float(fits.min) <= float(has.min) and float(has.max) <= float(fits.max):
        return None
    return (fits.min, fits.max) if _kind(target) == "int" else (float(fits.min), float(fits.max))


def _first_misfit(array: Any, target: Any) -> Any:
    """A value that `target` cannot hold, or `None`. It looks only where the range shrinks."""
    limits = _narrower_range(array.dtype, target)
    if limits is None or (values := _known(array)) is None:
        return None
    outside = values[(values < limits[0]) | (values > limits[1])]
    if outside.size and _kind(target) == "float":  # Infinities fit, and some values round down.
        with np.errstate(over="ignore"):
            outside = outside[np.isfinite(outside) & ~np.isfinite(outside.astype(target))]
    return outside[0] if outside.size else None


def cast(name: str, value: Any, leading: Shape, leaf: Leaf) -> Any:
    """Returns `value` as an array of `leading + leaf.shape` and `leaf.dtype`, or says why not."""
    array, weak = _as_array(name, value)
    _check_shape(name, array, leading, leaf.shape)
    if array.dtype == leaf.dtype:
        return array
    if array.size and not _may_cast(array.dtype, leaf.dtype, weak):
        raise TypeError(
            f"{name} has dtype {array.dtype}, expected {leaf.dtype}, and a cast could lose data. "
            "Cast it yourself, or give init an example with the dtype that you add."
        )
    if (misfit := _first_misfit(array, leaf.dtype)) is not None:
        raise ValueError(
            f"{name} holds {misfit}, which does not fit {leaf.dtype}. Give init an example with a "
            "wider dtype (64 bits need jax_enable_x64)."
        )
    return array.astype(leaf.dtype)


def flag_array(name: str, value: Any, leading: Shape) -> Any:
    """Refuses a flag per agent, in a dict or along an axis behind the `leading` ones."""
    if not isinstance(value, Mapping):
        array = value if isinstance(value, jax.ShapeDtypeStruct) else _as_array(name, value)[0]
        if array.shape[: len(leading)] != leading or array.ndim == len(leading):
            return array
    got = "is a dict" if isinstance(value, Mapping) else f"has shape {array.shape}"
    raise ValueError(
        f"{name} {got}, expected {leading}: a flag is one value per env, and an example has "
        "no env axis. With several agents, give the team's flag, and put each agent's own end in "
        "continuation, as 1 - done."
    )


def cast_flag(name: str, value: Any, leading: Shape) -> Any:
    """Returns `value` as booleans of shape `leading`. The numbers 0 and 1 will do."""
    array = flag_array(name, value, leading)
    _check_shape(name, array, leading, ())
    if array.dtype == bool:
        return array
    values = _known(array)
    if values is not None and (others := values[(values != 0) & (values != 1)]).size:
        raise ValueError(f"{name} is a flag, so it must be a bool, 0 or 1; it holds {others[0]}.")
    return array != 0
