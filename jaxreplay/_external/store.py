"""`LeafStore`: where a `StatefulBuffer`'s leaves are. By default all are in its state."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from jaxreplay._schema import Shape
from jaxreplay._step import PyTree, Step
from jaxreplay._store import Layout


class Lease:
    """Gives a reader the leaves as they were at one moment, whatever is added meanwhile.

    Take it under the buffer's lock, together with the state. This one has no leaves to give.
    """

    is_needed = False
    """Whether what is read from the state has references."""

    def resolve(self, tree: PyTree, place: Any = None, stacks: bool = True) -> PyTree:
        """Replaces the references in `tree` by their values: on `place`, or else in NumPy.

        Without `stacks`, the observations in it are single frames.
        """
        return tree

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, *exception: object) -> None:
        pass


_NO_LEASE = Lease()


class Written(NamedTuple):
    """Steps as the state stores them. Call `commit` under the lock, if and only if they get in."""

    steps: Step
    commit: Callable[[], None] = lambda: None


class LeafStore:
    """Keeps nothing and refuses nothing. Its subclasses keep some leaves outside the state.

    Attributes:
        layout: That of a state that has all the leaves. It describes what users and saves see.
        state_layout: That of the buffer's state, which has a reference for each leaf kept here.
    """

    has_leaves = False

    def __init__(self, layout: Layout) -> None:
        self.layout = self.state_layout = layout

    def check_call(self, call: str) -> None:
        """Raises if a method or property of the buffer cannot work with these leaves."""

    def check_trim(self, by: Any) -> None:
        """Raises if `trim` was given the path of a leaf that is not in the state."""

    def check_write(self, id: Any, values: dict[str, Any]) -> None:
        """Raises if `write` was given a value for a leaf that is not in the state."""

    def lease(self, tree: PyTree = None) -> Lease:
        """For the references in `tree`, or else for all that the state has."""
        return _NO_LEASE

    def in_background(self, work: Callable[..., Any], *args: Any) -> Any:
        """Returns `work(*args)`, or a `Future` of it if it has leaves to read."""
        return work(*args)

    def writing(self) -> AbstractContextManager[Any]:
        """Lets one thread at a time `write` and commit."""
        return contextlib.nullcontext()

    def write(self, steps: Step, mask: Any, envs: np.ndarray | None, leading: Shape) -> Written:
        """Stores the leaves of valid steps, which have the `leading` axes. Readers see no change
        until the commit."""
        return Written(steps)

    def emptied(self) -> "LeafStore":
        """A store with no steps, to replace this one. Keep `writing` until it has."""
        return self

    def close(self) -> None:
        """Releases threads and files. A later read takes them again."""

    def obs_stats(self, stats: PyTree) -> PyTree:
        """Gives the leaves that it keeps their shapes in a mean or a deviation."""
        return stats

    def around(self, fn: Callable[[PyTree], PyTree], obs: PyTree) -> PyTree:
        """Applies a function of the state's observations, which leaves references as they are."""
        return fn(obs)
