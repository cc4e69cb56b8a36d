"""Matches a dataset's arrays to the fields of `Step` by name."""

import dataclasses
import itertools
import math
import re
from collections.abc import Collection, Mapping

from jaxreplay.datasets._reading import Fields, Reading, listed
from jaxreplay.datasets._recording import Arrays, Text, Unreadable, is_within
from jaxreplay.datasets._sources import RawArray

OBS = ("observations", "observation", "obs")
STATE = ("states", "state")
ACTION = ("actions", "action", "act", "acts")
TERMINATED = ("terminals", "terminal", "terminated", "terminations", "termination")
# `observations_7` belongs to episode 7, and `observations_7_1` is the second item of its tuple.
NUMBERED = re.compile(r"(?P<name>.+?)_(?P<episode>\d+)(_(?P<position>\d+))?")
# The fields that have one number for each episode.
BOUNDS = ("ends", "starts", "lengths")

# For each field, sets of names in order of preference. `done` is an end of either kind.
_USUAL: dict[str, tuple[tuple[str, ...], ...]] = {
    "obs": (OBS, STATE),
    "next_obs": ((*(f"next_{name}" for name in OBS), "obs_next"),),
    "action": (ACTION,),
    "reward": (("rewards", "reward", "rew", "rews"), ("next.reward",)),
    "terminated": (TERMINATED,),
    "truncated": (("timeouts", "timeout", "truncated", "truncations", "truncation"),),
    "done": (("dones", "done"),),
    "first": (("first", "episode_starts"),),
    "alive": (),
    "episode": (),
    "continuation": (),
    "extras": (),
    "valid": (),
    **dict.fromkeys(BOUNDS, ()),
}
# These names match only if the array's values fit the field. The array also stays an extra.
HINTS: dict[str, tuple[str, ...]] = {
    "terminated": ("is_terminal", "terminateds", "next.terminated"),
    "truncated": ("truncateds", "next.truncated"),
    "done": ("dones_float", "episode_terminals", "episode_ends", "is_last", "next.done"),
    "first": ("is_first",),
    "alive": ("not_done", "not_dones", "masks"),
    "episode": ("episode_index", "episode_id", "episode"),
}
END_FLAGS = ("terminated", "truncated", "done")
DISCOUNTS = ("discount", "discounts")
PADDING = ("masks", "mask", "valids", "valid", "filled")
SUCCESS = ("success", "is_success", "next.success")
_BOOKKEEPING = {"timestamp", "index", "frame_index", "task_index", *DISCOUNTS, *PADDING, *SUCCESS}
_TREES = ("obs", "next_obs", "action", "extras")
# LeRobot's columns have names such as `observation.state`, which together make a dict.
PREFIXES = {"obs": "observation.", "action": "action."}

Name = str | list[str]


@dataclasses.dataclass(frozen=True)
class Names:
    """The assignment of a dataset's arrays to fields.

    Attributes:
        given: The caller's `fields`.
        chosen: The array, group or list of them that holds each field.
        members: For each of those fields, its arrays and their names below "it".
        hints: For a field that is not chosen, the arrays that may hold it.
        bounds: The array that holds each of `BOUNDS`.
        kept: The other arrays that are not skipped.
    """

    given: Fields
    chosen: dict[str, Name]
    members: dict[str, dict[str, str]]
    hints: dict[str, list[str]]
    bounds: dict[str, str]
    kept: list[str]

    @property
    def reference(self) -> str:
        """The array to count steps by. Observations may have an extra row, and a flag only one."""
        return _reference(self.members)


def _reference(members: dict[str, dict[str, str]]) -> str:
    return next(n for f in ("action", "reward", "next_obs", "obs") for n in members.get(f, ()))


def choose(arrays: Arrays, reading: Reading, format_fields: Mapping[str, str | None]) -> Names:
    """Assigns `arrays` to fields. `format_fields` has the names that this format uses for some."""
    given, skip = reading.fields, reading.skip
    for group in skip:
        if isinstance(group, str) and any(is_within(name, group) for name in arrays):
            reading.found_skip.add(group)
        elif not (isinstance(group, str) and (reading.has_several or group in reading.found_skip)):
            _check_exists("skip", group, arrays)
    arrays = {n: x for n, x in arrays.items() if not any(is_within(n, group) for group in skip)}
    chosen = _checked(given, arrays)
    taken = {name for value in chosen.values() for name in listed(value)}
    for field, name in format_fields.items():
        if name and field not in given and name not in taken and name in arrays:
            chosen[field] = name
            taken.add(name)
    unassigned = sorted({name.partition("/")[0] for name in arrays} - taken)
    for field in _USUAL:
        is_unassigned = field not in given and field not in chosen
        if is_unassigned and (found := _find(field, chosen, unassigned, arrays)):
            chosen[field] = found
    if "obs" not in chosen:
        raise _no_observations_error(arrays, unassigned)

    # Two lists pair up by position, under the keys of the observation.
    keys = dict(zip(listed(chosen.get("next_obs")), listed(chosen["obs"]), strict=False))
    members = {
        field: _members(name, arrays, keys if field == "next_obs" else {})
        for field, name in chosen.items()
    }
    bounds = _bounds(chosen, given, arrays, arrays[_reference(members)])
    chosen = {field: name for field, name in chosen.items() if name not in bounds.values()}
    members = {field: members[field] for field in chosen}
    arrays = {name: x for name, x in arrays.items() if name not in bounds.values()}
    used = {name for group in members.values() for name in group}
    unused = [name for name in unassigned if name in arrays and name not in used]
    leading = 1 + (reading.axes in ("TE", "ET"))
    resolved = {*chosen, *given, *(field for field, name in format_fields.items() if not name)}
    _check_none_missed({name: arrays[name] for name in unused}, resolved, leading)
    hints = {
        field: [name for hint in usual for name in unused if name.lower() == hint]
        for field, usual in HINTS.items()
        if field not in chosen and field not in given
    }
    return Names(given, chosen, members, hints, bounds, list(arrays))


def _no_observations_error(arrays: Arrays, unassigned: list[str]) -> ValueError:
    advice = "Name it with fields={'obs': name}, or several in a list"
    likely = [name for name in unassigned if name.lower().startswith(("obs", "state"))]
    advice += f", such as fields={ {'obs': likely[:8]} }." if likely else "."
    numbered = [match for name in unassigned if (match := NUMBERED.fullmatch(name))]
    if (names := sorted({x["name"] for x in numbered})) and {*map(str.lower, names)} & {
        *OBS,
        *STATE,
    }:
        numbers = sorted({int(x["episode"]) for x in numbered})
        advice += (
            " If the numbers count episodes, open the file and pass a list of episodes: "
            f"[{{name: file[f'{{name}}_{{i}}'] for name in {names}}} for i in "
            f"range({numbers[0]}, {numbers[-1] + 1})]"
        )
    return ValueError(
        f"Which array holds the observations? The file has {_listing(arrays)}. {advice}"
    )


def _bounds(
    chosen: dict[str, Name], given: Fields, arrays: Arrays, reference: RawArray | Unreadable
) -> dict[str, str]:
    """Finds `episode_ends` and the like by name. With a row for each step they would be flags."""
    found = {field: str(chosen[field]) for field in BOUNDS if field in chosen}
    taken = {name for value in given.values() for name in listed(value)}
    for field, (name, array) in itertools.product(BOUNDS, arrays.items()):
        is_usual = name.lower() in (f"episode_{field}", f"meta/episode_{field}")
        if is_usual and field not in given and name not in taken:
            shape = getattr(array, "shape", ())
            if len(shape) == 1 and shape != getattr(reference, "shape", ())[:1]:
                found[field] = name
    return found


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


def _find(
    field: str, chosen: dict[str, Name], unassigned: list[str], arrays: Arrays
) -> Name | None:
    obs = chosen.get("obs", "")
    if field == "next_obs" and not (isinstance(obs, str) and obs.lower() in OBS):
        next_names = [_next_name(name, arrays) for name in listed(obs)]
        if all(next_names):
            return next_names[0] if isinstance(obs, str) else next_names
        if isinstance(obs, list) or any(name.lower() in OBS for name in unassigned):
            return None  # The usual next_obs names would belong to another array.
    ranked = ([name for name in unassigned if name.lower() in usual] for usual in _USUAL[field])
    matches = next(filter(None, ranked), [])
    if len(matches) > 1:
        raise ValueError(
            f"Any of {matches} could be {field}. Choose with fields={ {field: matches[0]} }."
        )
    if matches or field not in PREFIXES:
        return matches[0] if matches else None
    parts = (name for name in unassigned if name.lower().startswith(PREFIXES[field]))
    return [name for name in parts if not isinstance(arrays.get(name), Unreadable)]


def _next_name(name: str, arrays: Arrays) -> str:
    wanted = f"next_{name}".lower()
    return next((n[: len(wanted)] for n in arrays if is_within(n.lower(), wanted)), "")


def _members(name: Name, arrays: Arrays, keys: dict[str, str], root: str = "it") -> dict[str, str]:
    if isinstance(name, list):
        groups = (_members(one, arrays, {}, f"{root}/{keys.get(one, one)}") for one in name)
        return {member: path for group in groups for member, path in group.items()}
    if name in arrays:
        return {name: root}
    return {n: root + n.removeprefix(name) for n in arrays if is_within(n, name)}


def _check_none_missed(unused: Arrays, resolved: Collection[str], leading: int) -> None:
    """Raises if an action or reward with an unusual name could silently become an extra."""
    known = _BOOKKEEPING.union(*HINTS.values(), *itertools.chain(*_USUAL.values()))
    actions = {
        name: x
        for name, x in unused.items()
        if name.lower() not in known and not isinstance(x, Text)
    }
    rewards = [name for name, x in actions.items() if _may_be_reward(name, x, leading)]
    for field, unknown in (("action", list(actions)), ("reward", rewards)):
        if unknown and field not in resolved:
            raise ValueError(
                f"No array has a usual name for {field}, but it may be one of {unknown}. Name it "
                f"with fields={{{field!r}: name}}, or pass fields={ {field: None} } if none is."
            )


def _may_be_reward(name: str, array: RawArray | Unreadable, leading: int) -> bool:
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
