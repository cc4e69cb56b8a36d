"""Finds the episodes among named arrays, which an HDF5 file, an archive or a mapping may hold."""

import collections
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxreplay.datasets._infer.names import ACTION, NUMBERED, OBS, STATE
from jaxreplay.datasets._reading import Reading
from jaxreplay.datasets._recording import (
    Arrays,
    Part,
    Recording,
    Text,
    Unreadable,
    in_numerical_order,
    is_within,
)
from jaxreplay.datasets._sources import whole

EPISODE_WORD = r"(demo(nstration)?|ep(isode)?|traj(ectory)?)"
# Other numbered groups, such as `agent_0`, are parts of a step. A timestamp starts with a digit.
_EPISODE = re.compile(rf"({EPISODE_WORD}|rollout|run)?[-_ ]?\d.*", re.I)

Attributes = Callable[[str], dict[str, Any]]
"""Returns the attributes of a group."""


def read(arrays: Arrays, reading: Reading, attributes: Attributes = lambda _: {}) -> Recording:
    """If `fields` names an array by its full path, the arrays are read as one flat table."""
    if "columns" in arrays and "num_episodes" in arrays:
        return Recording(_d3rlpy_episodes(arrays), "episodes")
    if "meta/episode_ends" in arrays and any(name.startswith("data/") for name in arrays):
        return _diffusion_policy(arrays, reading)
    top = {name.partition("/")[0].lower() for name in arrays}
    is_named = any(is_within(name, group) for group in reading.named for name in arrays)
    if top.isdisjoint(OBS + STATE) and not is_named and (groups := _episodes(arrays, reading)):
        return _grouped(groups, arrays, reading, attributes)
    return _imitation(arrays) or Recording([Part(arrays)])


def by_group(arrays: Arrays) -> dict[str, Arrays]:
    groups = collections.defaultdict[str, Arrays](dict)
    for name, array in arrays.items():
        group, _, rest = name.partition("/")
        if rest:
            groups[group][rest] = array
    return groups


def _is_episode(path: str) -> bool:
    return bool(_EPISODE.fullmatch(path.rpartition("/")[2]))


def _episodes(arrays: Arrays, reading: Reading) -> dict[str, Arrays]:
    """Returns the groups, at any depth, that hold steps or are named like episodes."""
    wanted = {*OBS, *STATE, *ACTION, *(name.partition("/")[0].lower() for name in reading.named)}

    def search(arrays: Arrays, prefix: str) -> Iterator[tuple[str, Arrays]]:
        for name, group in by_group(arrays).items():
            has_steps = any(n.partition("/")[0].lower() in wanted for n in group)
            inner = {} if has_steps else dict(search(group, f"{prefix}{name}/"))
            if has_steps or (_is_episode(name) and not any(map(_is_episode, inner))):
                yield prefix + name, group
            else:
                yield from inner.items()

    found = dict(search(arrays, ""))
    if names := {n.lower() for path, group in found.items() if _is_episode(path) for n in group}:
        # A group of statistics may have an `obs` too, but not the arrays that episodes have.
        return {p: x for p, x in found.items() if not names.isdisjoint(map(str.lower, x))}
    rows = {frozenset(getattr(x, "shape", ())[:1] for x in xs.values()) for xs in found.values()}
    if len(found) > 1 and len(rows) == 1:
        first, *_ = found
        raise ValueError(
            f"The groups {list(found)[:8]} have equally many rows, so they may be episodes or "
            "agents. For episodes, open the file and pass a list of its groups, such as "
            f"[file[{first!r}], ...]. For agents, name their arrays by full paths, such as "
            f"fields={ {'obs': [f'{first}/obs', '...']} }."
        )
    return found


def _grouped(
    groups: dict[str, Arrays], arrays: Arrays, reading: Reading, attributes: Attributes
) -> Recording:
    masks = {
        name.rpartition("/")[2]: array
        for name, array in arrays.items()
        if name.rpartition("/")[0] in ("mask", "data/mask")
    }

    @functools.cache
    def splits() -> dict[str, set[str]]:
        """robomimic lists the names of each split's episodes."""
        return {
            n: set(x.strings().flat) if isinstance(x, Text) else set() for n, x in masks.items()
        }

    def facts(path: str) -> dict[str, Any]:
        name = path.rpartition("/")[2]
        return attributes(path) | {f"split/{n}": name in names for n, names in splits().items()}

    # Isaac Lab leaves a group with few arrays or none for a demonstration that has no steps.
    most = max(map(len, groups.values()))
    kept = (x for x in groups if len(groups[x]) == most or attributes(x).get("num_samples") != 0)
    paths = sorted(kept, key=in_numerical_order)
    parts = [Part(groups[path], path, functools.partial(facts, path)) for path in paths]
    # robomimic's algorithms stop bootstrapping wherever `dones` is set.
    is_robomimic = (
        masks or "env_args" in attributes("data") or "num_samples" in attributes(paths[0])
    )
    fields = {"terminated": "dones"} if is_robomimic and not reading.time_limit else {}
    return Recording(parts, "episodes" if any(map(_is_episode, paths)) else "files", fields=fields)


def _d3rlpy_episodes(arrays: Arrays) -> Iterator[Part]:
    """Splits the arrays of d3rlpy 2 by the numbers in their names."""
    episodes = collections.defaultdict[int, Arrays](dict)
    for name, array in arrays.items():
        if match := NUMBERED.fullmatch(name):
            position = f"/_index_{match['position']}" if match["position"] else ""
            episodes[int(match["episode"])][match["name"] + position] = array
    return (Part(episodes[number]) for number in sorted(episodes))


def _diffusion_policy(arrays: Arrays, reading: Reading) -> Recording:
    """The steps are in the group `data`, whose name `fields` and `skip` may leave out."""
    fields: dict[str, str | None] = {}
    if any(str(x).startswith("data/") for x in (*reading.named, *reading.skip, *reading.encoded)):
        fields = {"obs": "data/state", "action": "data/action", "reward": "data/reward"}
        return Recording([Part(arrays)], fields=fields)
    steps = by_group(arrays)["data"]
    if not any("rew" in name.lower() for name in steps):  # Demonstrations have no rewards.
        fields = {"reward": None}
    others = {name: x for name, x in arrays.items() if not is_within(name, "data")}
    return Recording([Part(others | steps)], fields=fields)


def _imitation(arrays: Arrays) -> Recording | None:
    """The `imitation` package has the `indices` at which its actions split into episodes."""
    found: list[Any] = [arrays.get(name) for name in ("obs", "acts", "indices")]
    if any(isinstance(x, Unreadable | None) or not x.shape for x in found):
        return None
    obs, actions, indices = found
    steps = actions.shape[0]
    if obs.shape[0] != steps + indices.shape[0] + 1:
        return None
    lengths = np.diff([0, *whole(indices).astype(int).ravel(), steps])
    if len(indices.shape) > 1 or (lengths < 0).any():
        raise ValueError(f"'indices' is damaged: it must ascend from 0 to at most {steps}.")
    rest = {name: x for name, x in arrays.items() if name != "indices"}
    # In imitation, `terminal` means complete, so it is set at a time limit too.
    return Recording([Part(rest, lengths=lengths)], fields={"done": "terminal"})
