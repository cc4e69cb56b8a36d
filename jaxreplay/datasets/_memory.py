"""Arrays that the caller holds: one mapping of them, or a mapping for each episode."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxreplay.datasets._recording import Arrays, Recording, Unreadable, unless_numbers
from jaxreplay.datasets._sources import Spool


def read(data: Mapping[Any, Any] | Iterable[Any]) -> Recording:
    if isinstance(data, Mapping):
        return Recording([_arrays(data)])
    return Recording(_episodes(data), are_episodes=True)


def _episodes(episodes: Iterable[Any]) -> Iterator[Arrays]:
    spool = Spool()
    for number, episode in enumerate(episodes):
        if not isinstance(episode, Mapping):
            raise TypeError(
                f"path must give a mapping of arrays for each episode, but item {number} is a "
                f"{type(episode).__name__}. Make it a dict such as {{'obs': ..., 'action': ...}}."
            )
        arrays = _arrays(episode)
        if not isinstance(episodes, Sequence):  # A generator may drop its arrays, or reuse them.
            for name, x in arrays.items():
                arrays[name] = spool.keep([x], x.shape, x.dtype) if isinstance(x, np.ndarray) else x
        yield arrays


def _arrays(group: Mapping[Any, Any], prefix: str = "") -> Arrays:
    arrays: Arrays = {}
    for key, value in group.items():
        if hasattr(value, "_asdict"):
            value = value._asdict()
        elif isinstance(value, tuple) and not any(map(np.isscalar, value)):
            value = {f"_index_{i}": x for i, x in enumerate(value)}
        if isinstance(value, Mapping):
            arrays |= _arrays(value, f"{prefix}{key}/")
        elif value is not None:
            arrays[f"{prefix}{key}"] = _array(value)
    return arrays


def _array(value: Any) -> np.ndarray | Unreadable:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        return Unreadable(f"is no array ({error})")
    return unless_numbers(array.dtype) or array
