"""Checks of scalar arguments, so that every error reads alike."""

import importlib
import math
from typing import Any

import jax
import numpy as np

from jaxreplay._config import is_hashable

INT32_MAX = 2**31 - 1


def described(x: Any) -> str:
    """An array as messages show it, such as `float32[3]`."""
    return f"{x.dtype}{list(x.shape)}" if hasattr(x, "dtype") else repr(x)


def integer(name: str, value: Any, minimum: int = 1) -> int:
    """Returns `value` as a Python int. It decides shapes, so it cannot be traced."""
    if type(value) is int and minimum <= value <= INT32_MAX:
        return value
    if isinstance(value, jax.core.Tracer):
        fix = "Close over it, or list it in jax.jit's static_argnames."
        raise TypeError(f"{name} must be a Python int, but it is traced. {fix}")
    if type(value) is not int and (np.ndim(value) or np.asarray(value).dtype.kind not in "iu"):
        hint = f" Write int({value!r})." if isinstance(value, float) and value % 1 == 0 else ""
        raise TypeError(f"{name} must be an int, got {value!r}.{hint}")
    if not minimum <= int(value) <= INT32_MAX:
        raise ValueError(f"{name} must be from {minimum} to {INT32_MAX:,}, got {value}.")
    return int(value)


def number(name: str, value: Any, low: float = 0.0, high: float = math.inf) -> float:
    """Returns `value` as a finite Python float in `[low, high]`."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} must be a Python number, but it is traced. Close over it.")
    if isinstance(value, bool | str) or np.ndim(value) != 0 or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be one number, got {value!r}.")
    if not (math.isfinite(value) and low <= value <= high):
        bounds = f"from {low:g} to {high:g}" if high < math.inf else f"finite and at least {low:g}"
        raise ValueError(f"{name} must be {bounds}, got {value}.")
    return float(value)


def traceable_number(name: str, value: Any, high: float = math.inf) -> Any:
    """Like `number`, but lets a traced scalar through: its value cannot be checked."""
    if not isinstance(value, jax.core.Tracer):
        return number(name, value, high=high)
    if value.shape != ():
        raise ValueError(f"{name} must be a scalar, got shape {value.shape}. Use jax.vmap.")
    return value


def traceable_integer(name: str, value: Any, minimum: int = 1) -> Any:
    """Like `integer`, but lets a traced scalar through."""
    if not isinstance(value, jax.core.Tracer):
        return integer(name, value, minimum)
    if value.shape != () or value.dtype.kind not in "iu":
        raise TypeError(f"{name} must be one integer, got {described(value)}.")
    return value


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def choice(name: str, value: Any, allowed: tuple[Any, ...]) -> Any:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}; got {value!r}.")
    return value


def function(name: str, value: Any) -> Any:
    if not callable(value):
        raise TypeError(f"{name} must be a function, got {value!r}.")
    if not is_hashable(value):
        raise TypeError(f"{name} must be hashable. Wrap it in a plain function.")
    return value


def instance(name: str, value: Any, kind: type, example: str | None = None) -> Any:
    if not isinstance(value, kind):
        noun = kind.__name__
        wanted = f"a {noun.lower()}, such as {example}," if example else f"{noun}(...)"
        raise TypeError(f"{name} must be {wanted} or None, got {value!r}.")
    return value


def several(name: str, value: Any, kind: type, example: str) -> tuple[Any, ...]:
    """Returns one object, or a list or tuple of them, as a tuple."""
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    for one in values:
        if not isinstance(one, kind):
            raise TypeError(f"{name} takes objects such as {example}, got {one!r}.")
    return values


def require(module: str, feature: str, extra: str) -> Any:
    """Imports a module of one of the package's extras, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{feature} needs {module.partition('.')[0]}. In a clone of jaxreplay, run: "
            f'pip install ".[{extra}]"'
        ) from error
