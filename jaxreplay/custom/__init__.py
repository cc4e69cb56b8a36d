"""Views and samplers of your own. The built-in ones are written with these same names."""

import importlib as _importlib
import typing as _typing

from jaxreplay._arrays.indexing import locate
from jaxreplay._arrays.random import geometric_integers, uniform_integers
from jaxreplay._sample import Rows
from jaxreplay._store import Change, Rule
from jaxreplay._xla import shortcut
from jaxreplay.custom._reader import Reader
from jaxreplay.custom._sampler import Anchors, MassSampler, Sampler
from jaxreplay.custom._view import View

__all__ = [
    "Anchors",
    "Change",
    "MassSampler",
    "Reader",
    "Rows",
    "Rule",
    "Sampler",
    "View",
    "check",
    "geometric_integers",
    "locate",
    "shortcut",
    "uniform_integers",
]

if _typing.TYPE_CHECKING:
    from jaxreplay._conformance import check


def __getattr__(name: str) -> _typing.Any:
    if name == "check":  # `check` needs `Buffer`, which is built on this module.
        return _importlib.import_module("jaxreplay._conformance").check
    raise AttributeError(f"module 'jaxreplay.custom' has no attribute {name!r}")
