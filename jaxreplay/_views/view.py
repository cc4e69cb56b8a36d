"""What every view provides."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax

from jaxreplay._arrays.random import Random
from jaxreplay._config import Config
from jaxreplay._step import PyTree, StepId
from jaxreplay._store.reader import Reader, Row
from jaxreplay._store.rule import Rule
from jaxreplay._store.schema import Schema


class Setting(NamedTuple):
    """What a view may have to refuse about its buffer."""

    capacity: int  # Of each env.
    prioritised: bool  # For this view.
    full_stacks_only: bool
    return_to_go: bool

    def refuse_full_stacks(self, view: "View") -> None:
        if self.full_stacks_only:
            raise ValueError(
                f"{view!r} holds the first steps of episodes, which Frames(pad=None) leaves out. "
                'Use pad="repeat" or pad="zero".'
            )


class Expansion(NamedTuple):
    """What anchors became. `row` gives the ids and timesteps; `mask` is false on padding."""

    data: PyTree
    row: Row
    mask: jax.Array | bool = True


class View(Config, abc.ABC):
    """Says which steps are anchors, and what an anchor becomes.

    A view is a pytree whose leaves are its `_traced` fields, so that changing one of those
    compiles nothing.
    """

    _traced: ClassVar[tuple[str, ...]] = ()

    _was_passed_in = False  # Whether a transformation has put tracers in place of its values.

    def __init_subclass__(cls) -> None:
        def flatten(view: Any) -> tuple[list[Any], tuple[Any, ...]]:
            names = [f.name for f in dataclasses.fields(view) if f.name not in cls._traced]
            leaves = [(jax.tree_util.GetAttrKey(name), getattr(view, name)) for name in cls._traced]
            return leaves, tuple((name, getattr(view, name)) for name in names)

        def unflatten(static: tuple[Any, ...], leaves: Any) -> View:
            view = object.__new__(cls)
            view._set(**dict(static), **dict(zip(cls._traced, leaves, strict=True)))
            view._set(_was_passed_in=any(isinstance(x, jax.core.Tracer) for x in leaves))
            return view

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    @property
    def _uses_episode_index(self) -> bool:
        return False

    @property
    def _reads_runs(self) -> bool:
        """Whether a row comes from several consecutive steps, which are then best kept together."""
        return True

    @property
    def _randomises(self) -> bool:
        return False

    def _steps_held_whole(self, history: int) -> int:
        """How many steps of an env a full row needs, if each has `history` earlier frames."""
        return 1

    def _check(self, setting: Setting) -> None:
        """Raises if the view cannot work in this buffer."""

    def _check_readable(self, method: str) -> None:
        """Raises if a row is not made from its anchor alone, as `read` and `epoch` assume."""

    @abc.abstractmethod
    def _rule(self, schema: Schema) -> Rule:
        """Which steps are anchors. Raises if the schema lacks something."""

    @abc.abstractmethod
    def _expand(self, reader: Reader, anchor: StepId, random: Random) -> Expansion:
        """What `[B]` anchors become. Rows of invalid anchors are masked by the caller."""
