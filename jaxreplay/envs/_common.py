"""Helpers shared by the adapters: identifying envs, and building examples from spaces."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxreplay._step import PyTree


def require(user: str, given: Any, kind: str, attribute: str) -> None:
    if not hasattr(given, attribute):
        raise TypeError(f"{user} needs {kind}, but {type(given).__name__} has no {attribute}.")


def is_a(given: Any, name: str) -> bool:
    """Like `isinstance`, but matches a class name or a package name, so it needs no import."""
    return any(
        name == cls.__name__ or cls.__module__.startswith(f"{name}.") for cls in type(given).__mro__
    )


def as_array(value: Any) -> Any:
    return value if hasattr(value, "shape") else np.asarray(value)


def zeros(name: str, spaces: PyTree) -> PyTree:
    """Returns zeros shaped like a space, or like a pytree of specs."""

    def one(path: Any, space: Any) -> PyTree:
        where = name + jax.tree_util.keystr(path)
        if hasattr(space, "generate_value") and not hasattr(space, "shape"):
            # Only Jumanji's nested spec knows its container class, so let it build a value.
            return zeros(where, jax.eval_shape(space.generate_value))
        parts = getattr(space, "spaces", None)
        if parts is not None and type(space).__name__ != "OneOf":
            return zeros(where, dict(parts) if isinstance(parts, Mapping) else tuple(parts))
        if getattr(space, "shape", None) is None or np.dtype(space.dtype).kind in "OSU":
            raise TypeError(
                f"{where} is a {type(space).__name__}, which is not a numeric array with a fixed "
                "shape. Wrap the env to drop it or to encode it as one."
            )
        return np.zeros(space.shape, space.dtype)

    return jax.tree.map_with_path(one, spaces)


def refuse_jumanji_autoreset(env: Any) -> None:
    """Refuses an autoreset inside Jumanji's dm_env or Gym wrapper, found through `unwrapped`."""
    if hasattr(getattr(env, "unwrapped", None), "next_obs_in_extras"):
        raise ValueError(
            "env has Jumanji's AutoResetWrapper inside another API's wrapper, which hides each "
            "episode's final observation. Remove the AutoResetWrapper."
        )
