"""Episode-aware replay buffers for JAX: pure, compiled and exactly distributed."""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from jaxreplay import _old_pickles, custom  # noqa: F401
from jaxreplay._buffer import Buffer
from jaxreplay._external.offload import Offload
from jaxreplay._inplace.targets import absent_devices
from jaxreplay._inplace.tools import after, assert_in_place, jit
from jaxreplay._items.pool import Pool
from jaxreplay._items.ranked import Ranked
from jaxreplay._items.reservoir import Reservoir
from jaxreplay._ops.stats import EpisodeStats, Stats
from jaxreplay._options.hooks import EpisodeHook
from jaxreplay._options.normalize import Normalize
from jaxreplay._sample import Sample, mix
from jaxreplay._samplers.priority import Priority
from jaxreplay._samplers.queue import Queue
from jaxreplay._samplers.recent import Recent
from jaxreplay._samplers.uniform import Uniform
from jaxreplay._samplers.weighted import Weighted
from jaxreplay._saving.loading import load
from jaxreplay._saving.saving import save
from jaxreplay._sharded import ShardedBuffer
from jaxreplay._state import State
from jaxreplay._stateful.buffer import StatefulBuffer
from jaxreplay._stateful.rate import Closed, Rate
from jaxreplay._step import Step, StepId, Transition
from jaxreplay._store import Frames
from jaxreplay._views.chunks import Chunks
from jaxreplay._views.episodes import Episodes
from jaxreplay._views.hindsight import Hindsight
from jaxreplay._views.steps import Steps
from jaxreplay._views.tape import Tape
from jaxreplay._views.transitions import Transitions
from jaxreplay._views.windows import Windows

__version__ = "0.4.0"

__all__ = [
    "Buffer",
    "Chunks",
    "Closed",
    "EpisodeHook",
    "EpisodeStats",
    "Episodes",
    "Frames",
    "Hindsight",
    "Normalize",
    "Offload",
    "Pool",
    "Priority",
    "Queue",
    "Ranked",
    "Rate",
    "Recent",
    "Reservoir",
    "Sample",
    "ShardedBuffer",
    "State",
    "StatefulBuffer",
    "Stats",
    "Step",
    "StepId",
    "Steps",
    "Tape",
    "Transition",
    "Transitions",
    "Uniform",
    "Weighted",
    "Windows",
    "absent_devices",
    "after",
    "assert_in_place",
    "jit",
    "load",
    "mix",
    "save",
]

if _TYPE_CHECKING:
    from jaxreplay import datasets, envs, plot, sequences, testing  # noqa: F401


def __getattr__(name: str) -> _Any:
    if name in ("datasets", "envs", "plot", "sequences", "testing"):
        return _importlib.import_module(f"jaxreplay.{name}")
    raise AttributeError(f"module 'jaxreplay' has no attribute {name!r}")
