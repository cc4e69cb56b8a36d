"""Which arrays of a dataset are which field, by their names."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Mapping, Sequence

from jaxreplay.datasets._recording import Arrays, Unreadable, is_within
from jaxreplay.datasets._sources import Source

OBS = ("observations", "observation", "obs")
STATE = ("states", "state")

# For each field, sets of names in order of preference. `done` is an end of either kind.
_USUAL: dict[str, tuple[tuple[str, ...], ...]] = {
    "obs": (OBS, STATE),
    "next_obs": ((*(f"next_{name}" for name in OBS), "obs_next"),),
    "action": (("actions", "action", "act", "acts"),),
    "reward": (("rewards", "reward", "rew", "rews"), ("next.reward",)),
    "terminated": (("terminals", "terminal", "terminated", "terminations", "termination"),),
    "truncated": (("timeouts", "timeout", "truncated", "truncations", "truncation"),),
    "done": (("dones", "done"),),
    "first": (("first", "episode_starts"),),
    "alive": (),
    "episode": (),
    "continuation": (),
    "extras": (),
}
# Names that count only where the array fits its field. It stays among the extras either way.
HINTS: dict[str, tuple[str, ...]] = {
    "terminated": ("is_terminal", "terminateds", "next.terminated"),
    "truncated": ("truncateds", "next.truncated"),
    "done": ("dones_float", "episode_terminals", "is_last", "next.done"),
    "first": ("is_first",),
    "alive": ("not_done", "not_dones", "masks"),
    "episode": ("episode_index",),
}
END_FLAGS = ("terminated", "truncated", "done")
DISCOUNTS = ("discount", "discounts")
_BOOKKEEPING = {"timestamp", "index", "frame_index", "task_index", "valids", *DISCOUNTS}
_TREES = ("obs", "next_obs", "action", "extras")
# LeRobot's columns have names such as `observation.state`, which together make a dict.
PREFIXES = {"obs": "observation.", "action": "action."}

Name = str | list[str]
Fields = Mapping[str, str | Sequence[str] | None]


@dataclasses.dataclass(frozen=True)
class Names:
    """What the names of a dataset mean.

    Attributes:
        given: The caller's `fields`.
        chosen: The array, group or list of them that holds each field.
        members: For each of those fields, its arrays and their names below "it".
        hints: For a field that is not chosen, the arrays that may hold it.
        kept: The arrays that are not skipped.
    """

    given: Fields
    chosen: dict[str, Name]
    members: dict[str, dict[str, str]]
    hints: dict[str, list[str]]
    kept: list[str]


def choose(
    arrays: Arrays, given: Fields, skip: Sequence[str], explained: Mapping[str, str], leading: int
) -> Names:
    """Chooses among `arrays`, which have `leading` axes in front of a step's.

    `explained` are the names that the format gives a meaning of its own.
    """
    for group in skip:
        _check_exists("skip", group, arrays)
    arrays = {n: x for n, x in arrays.items() if not any(is_within(n, group) for group in skip)}
    chosen = _checked(given, arrays)
    taken = {name for value in chosen.values() for name in listed(value)}
    for field, name in explained.items():
        if field not in given and name not in taken and name in arrays:
            chosen[field] = name
            taken.add(name)
    free = sorted({name.partition("/")[0] for name in arrays} - taken)
    for field in _USUAL:
        is_open = field not in given and field not in chosen
        if is_open and (found := _find(field, chosen, free, arrays)):
            chosen[field] = found
    if "obs" not in chosen:
        likely = [name for name in free if name.lower().startswith("obs")]
        raise ValueError(
            f"Which array holds the observations? The file has {_listing(arrays)}. Name it with "
            "fields={'obs': name}, or several in a list"
            + (f", such as fields={ {'obs': likely} }." if likely else ".")
        )

    # Two lists pair up by position, under the keys of the observation.
    keys = dict(zip(listed(chosen.get("next_obs")), listed(chosen["obs"]), strict=False))
    members = {
        field: _members(name, arrays, keys if field == "next_obs" else {})
        for field, name in chosen.items()
    }
    used = {name for group in members.values() for name in group}
    unused = [name for name in free if name in arrays and name not in used]
    _check_none_missed({name: arrays[name] for name in unused}, {*chosen, *given}, leading)
    hints = {
        field: [name for hint in usual for name in unused if name.lower() == hint]
        for field, usual in HINTS.items()
        if field not in chosen and field not in given
    }
    return Names(given, chosen, members, hints, list(arrays))


def listed(name: str | Sequence[str] | None) -> list[str]:
    return list(name) if isinstance(name, list | tuple) else [name] if isinstance(name, str) else []


def _checked(given: Fields, arrays: Arrays) -> dict[str, Name]:
    chosen: dict[str, Name] = {}
    for field, name in given.items():
        if field not in _USUAL:
            raise ValueError(f"fields has the key {field!r}, which is none of {list(_USUAL)}.")
        if name is None:
            continue
        if isinstance(name, list | tuple) and field not in _TREES:
            raise ValueError(f"fields[{field!r}] is a list, but {field} is one array. Name one.")
        for one in name if isinstance(name, list | tuple) and name else (name,):
            _check_exists(f"fields[{field!r}]", one, arrays)
        chosen[field] = name if isinstance(name, str) else list(name)
    return chosen


def _find(field: str, chosen: dict[str, Name], free: list[str], arrays: Arrays) -> Name | None:
    obs = chosen.get("obs", "")
    if field == "next_obs" and not (isinstance(obs, str) and obs.lower() in OBS):
        sequels = [_sequel(name, arrays) for name in listed(obs)]
        if all(sequels):
            return sequels[0] if isinstance(obs, str) else sequels
        if isinstance(obs, list) or any(name.lower() in OBS for name in free):
            return None  # The usual names would be the sequel of another array than this one.
    ranked = ([name for name in free if name.lower() in usual] for usual in _USUAL[field])
    matches = next(filter(None, ranked), [])
    if len(matches) > 1:
        raise ValueError(
            f"Any of {matches} could be {field}. Choose with fields={ {field: matches[0]} }."
        )
    if matches or field not in PREFIXES:
        return matches[0] if matches else None
    parts = (name for name in free if name.lower().startswith(PREFIXES[field]))
    return [name for name in parts if not isinstance(arrays.get(name), Unreadable)]


def _sequel(name: str, arrays: Arrays) -> str:
    wanted = f"next_{name}".lower()
    return next((n[: len(wanted)] for n in arrays if is_within(n.lower(), wanted)), "")


def _members(name: Name, arrays: Arrays, keys: dict[str, str], root: str = "it") -> dict[str, str]:
    if isinstance(name, list):
        groups = (_members(one, arrays, {}, f"{root}/{keys.get(one, one)}") for one in name)
        return {member: path for group in groups for member, path in group.items()}
    if name in arrays:
        return {name: root}
    return {n: root + n.removeprefix(name) for n in arrays if is_within(n, name)}


def _check_none_missed(unused: Arrays, settled: Collection[str], leading: int) -> None:
    """An action or reward with an unusual name would silently become an extra."""
    known = _BOOKKEEPING.union(*HINTS.values(), *itertools.chain(*_USUAL.values()))
    actions = {name: x for name, x in unused.items() if name.lower() not in known}
    rewards = [name for name, x in actions.items() if _may_be_reward(name, x, leading)]
    for field, unknown in (("action", list(actions)), ("reward", rewards)):
        if unknown and field not in settled:
            raise ValueError(
                f"No array has a usual name for {field}, but it may be one of {unknown}. Name it "
                f"with fields={{{field!r}: name}}, or pass fields={ {field: None} } if none is."
            )


def _may_be_reward(name: str, array: Source | Unreadable, leading: int) -> bool:
    if isinstance(array, Unreadable) or "rew" in name.lower():
        return "rew" in name.lower()
    return array.dtype != bool and bool(array.shape) and math.prod(array.shape[leading:]) == 1


def _check_exists(argument: str, name: object, arrays: Arrays) -> None:
    if not isinstance(name, str) or not any(is_within(other, name) for other in arrays):
        raise ValueError(f"{argument} names {name!r}, but the file has only {_listing(arrays)}.")


def _listing(arrays: Arrays) -> str:
    names = [
        f"{n} (which {x.reason})" if isinstance(x, Unreadable) else n for n, x in arrays.items()
    ]
    return ", ".join(names[:20]) + (f" and {len(names) - 20} more" if names[20:] else "")
