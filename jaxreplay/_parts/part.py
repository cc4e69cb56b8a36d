"""What the buffer asks of the parts that may keep arrays of their own: options and samplers.

Every hook has a default that does nothing. `own` is the part's state, or `None` if it has none.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxreplay._config import Config
from jaxreplay._step import PyTree, Step, StepId
from jaxreplay._store import Layout, Rule, Store


class Saved(NamedTuple):
    """What a save has for the envs of one device."""

    manifest: dict[str, Any]
    per_env: dict[str, Any]
    """`[E, ...]`."""
    totals: dict[str, np.ndarray]
    """`[devices, ...]`, with zeros for the saved devices that another takes over."""
    largest: dict[str, np.ndarray]
    """`[1, ...]`, the largest of each total over all saved devices."""
    same_anchors: bool
    """Whether it was saved with this default view, and with options that keep the same anchors."""
    blocks: Callable[[str | None], Iterator[tuple[StepId, np.ndarray, dict[str, np.ndarray]]]]
    """For a kind of file: `[T, E]` ids, which of them are held, and the tensors."""


class Part(Config):
    def _check_view(self, view: object, rule: Rule) -> None:
        """Raises if the part cannot serve this view, whatever the example."""

    def _arrange(self, layout: Layout) -> Layout:
        """Says what the part needs of the store. Raises if the example does not suit it."""
        return layout

    def _start(self, store: Store) -> PyTree:
        """Its state. Every leaf has an axis 0, along which devices can lay theirs."""
        return None

    def _clear(self, own: PyTree, store: Store, keep_stats: bool) -> PyTree:
        return self._start(store)

    def _counts(self, own: PyTree) -> dict[str, Array]:
        """Arrays whose sums are fields of `Stats`."""
        return {}

    def _settings(self) -> dict[str, Any]:
        """Its entries in a save's manifest."""
        return {}

    def _export(self, own: PyTree, layout: Layout) -> dict[str, Array]:
        """What is saved: `[E, ...]` arrays named `env/...`, and `[1, ...]` ones named `all/...`."""
        return {}

    def _export_steps(self, own: PyTree, store: Store, id: StepId) -> dict[str, Array]:
        """What is saved per step."""
        return {}

    def _restore(self, own: PyTree, store: Store, saved: Saved) -> PyTree:
        """Its state after a load, where `own` is what adding the saved steps has made of it."""
        return own


class Write(NamedTuple):
    """What was just written."""

    steps: Step | None
    """`[T, E]`; `None` after a cut alone."""
    live: Array
    """`[T, E]`. Which of them were added."""
    pending: Array
    """`[E]`. How many of the newest steps are new, or were of an open episode."""


class Option(Part):
    """Changes what is stored or read, for every view."""

    def _prepare(self, steps: Step) -> Step:
        """What is stored of `[T, E]` steps."""
        return steps

    def _on_episode_end(self, store: Store, steps: Array) -> Store:
        """The `steps[e]` newest steps have just become a finished episode."""
        return store

    def _on_write(self, own: PyTree, store: Store, write: Write) -> tuple[PyTree, Store]:
        return own, store

    def _pooled(self, own: PyTree, total: Callable[[Array], Array]) -> PyTree:
        """The state to read with, where `total` sums an array over several devices."""
        return own

    def _present(self, own: PyTree, layout: Layout, obs: PyTree, timestep: Array) -> PyTree:
        """Turns the observations of steps with these timesteps into what the user sees."""
        return obs
