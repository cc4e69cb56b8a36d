"""Private names that pickles of earlier releases contain, and what they stand for now."""

import sys
import types
from typing import Any, NoReturn

from jaxreplay._samplers.priority import Priority
from jaxreplay._state import HOW_TO_MIGRATE
from jaxreplay._store import Frames


class _Unused:
    """Stands for what a buffer had cached."""

    def __new__(cls, *_: object) -> "_Unused":
        return super().__new__(cls)


def _refuse_state(name: str) -> NoReturn:
    if name not in ("_restore", "_unpickle"):
        raise AttributeError(name)
    raise ValueError(f"This state was pickled by an earlier jaxreplay. {HOW_TO_MIGRATE}")


_MOVED: dict[str, dict[str, Any]] = {
    "_core": {},
    "_core.plan": {"Plan": _Unused},
    "_core.state": {"__getattr__": _refuse_state},
    "_drawing": {},
    "_drawing.prioritised": {"Priority": Priority},
    "_options.frames": {"Frames": Frames},
}

for _name, _members in _MOVED.items():
    _module = sys.modules[f"jaxreplay.{_name}"] = types.ModuleType(f"jaxreplay.{_name}")
    vars(_module).update(_members, __path__=[])
