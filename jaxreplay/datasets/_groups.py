"""HDF5 files of plain arrays: flat as D4RL's are, or with a group or a number for each episode."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

from jaxreplay.datasets import _hdf5
from jaxreplay.datasets._names import OBS, STATE
from jaxreplay.datasets._recording import Arrays, Recording, in_numerical_order, is_within

# Other numbered groups, such as `agent_0`, are parts of a step.
_EPISODE = re.compile(r"(demo(nstration)?|ep(isode)?|traj(ectory)?|rollout|run)?[-_ ]?\d+", re.I)
# `observations_7` is of episode 7, and `observations_7_1` is the second of a tuple.
_NUMBERED = re.compile(r"(?P<name>.+?)_(?P<episode>\d+)(_(?P<position>\d+))?")


def read(file: Any, opener: _hdf5.Opener, named: Iterable[str] = ()) -> Recording:
    """`named` is what the caller's `fields` name. A full path there asks for the file as it is."""
    if "columns" in file and "num_episodes" in file:
        return Recording(_numbered(_hdf5.arrays(file, opener)), are_episodes=True)
    is_flat = any(name.lower() in OBS + STATE for name in file) or any(n in file for n in named)
    if not is_flat and (groups := _episode_groups(file)):
        return Recording((_hdf5.arrays(file[name], opener) for name in groups), are_episodes=True)
    # `metadata` describes the policy that collected the data, down to its weights.
    arrays = _hdf5.arrays(file, opener).items()
    return Recording([{name: x for name, x in arrays if not is_within(name, "metadata")}])


def _episode_groups(file: Any) -> list[str]:
    """The groups, at the root or one level down, that are named as episodes."""
    for parent in ("", *(f"{name}/" for name in file)):
        with contextlib.suppress(AttributeError):  # An array, or a broken link.
            members = file.get(parent or "/").items()
            if names := [n for n, x in members if _EPISODE.fullmatch(n) and hasattr(x, "items")]:
                return [parent + name for name in sorted(names, key=in_numerical_order)]
    return []


def _numbered(arrays: Arrays) -> Iterator[Arrays]:
    """The episodes of d3rlpy 2, which puts their numbers in the names of the arrays."""
    episodes: dict[int, Arrays] = {}
    for name, array in arrays.items():
        if match := _NUMBERED.fullmatch(name):
            position = f"/_index_{match['position']}" if match["position"] else ""
            episodes.setdefault(int(match["episode"]), {})[match["name"] + position] = array
    return (episodes[number] for number in sorted(episodes))
