"""Observations stored once, and stacked as they are read."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay import _arguments
from jaxreplay._arrays.indexing import blank_unless, iota
from jaxreplay._parts import Option
from jaxreplay._schema import Field, Leaf, Schema
from jaxreplay._step import PyTree, Step
from jaxreplay._store import Layout, Rule


class Frames(Option):
    """Stores each observation once, and can return stacks of the last few.

    A recorded `next_obs` still comes back exactly, also at an episode's end; inside an episode it
    must equal the next `obs`. Each env then has `capacity + 1` frames, of which each step takes
    one and each episode one more. A step whose earlier frames are overwritten is no anchor.

    Attributes:
        stack: Returns `obs` and `next_obs` as this many frames, oldest first.
        pad: What comes before an episode's start: its first frame (`"repeat"`) or zeros
            (`"zero"`). With `None`, steps that would need padding are no anchors.
        axis: Where the stack's axis goes, among those of a frame.
        stacked_input: The env gives stacks on that axis; only the newest frame is kept.

    Examples:
        >>> from jaxreplay import Buffer, StepId
        >>> buffer = Buffer(8, frames=Frames(stack=2))
        >>> state = buffer.extend(buffer.init(Step(obs=0)), Step(obs=[10, 11]))
        >>> buffer.read(state, StepId(env=[0, 0], step=[0, 1])).data.obs.tolist()
        [[10, 10], [10, 11]]
    """

    stack: int | None = None
    _: dataclasses.KW_ONLY
    pad: Literal["repeat", "zero"] | None = "repeat"
    axis: int = 0
    stacked_input: bool = False

    def __post_init__(self) -> None:
        _arguments.choice("pad", self.pad, ("repeat", "zero", None))
        self._accept(_arguments.integer, "stack")
        self._accept(_arguments.integer, "axis", minimum=-32)
        self._accept(_arguments.boolean, "stacked_input")
        if self.stack is None and (self.stacked_input or self.axis != 0 or self.pad != "repeat"):
            raise ValueError("pad, axis and stacked_input describe a stack. Give stack too.")

    @property
    def _history(self) -> int:
        return (self.stack or 1) - 1

    def _stack_axis(self, frame_ndim: int) -> int:
        """The stack's axis counted from the end, where batch axes do not move it."""
        return self.axis if self.axis < 0 else self.axis - frame_ndim - 1

    def _check_view(self, view: object, rule: Rule) -> None:
        if self.pad is None and (rule.first_only or not rule.within_episode):
            fix = 'Frames(pad=None) leaves those out. Use pad="repeat" or pad="zero".'
            raise ValueError(f"{view!r} holds the first steps of episodes. {fix}")

    def _arrange(self, layout: Layout) -> Layout:
        layout.given.require("Frames", "obs")
        obs, leaves = layout.given.fields["obs"], []
        for at, leaf in zip(obs.suffixes, obs.leaves, strict=True):
            shape, ndim = list(leaf.shape), len(leaf.shape) + (not self.stacked_input)
            fits = -ndim <= self.axis < ndim
            if not fits or (self.stacked_input and shape.pop(self.axis) != self.stack):
                raise ValueError(
                    f"example.obs{at} is {leaf}, which does not fit {self!r}. Set axis "
                    "and stack to the position and size of the stack's axis."
                )
            leaves.append(Leaf(tuple(shape), leaf.dtype))
        return layout.replace(
            schema=_with_obs(layout.given, leaves),
            stack=self.stack,
            stack_axis=self.axis,
            min_timestep=self._history if self.pad is None else 0,
            shares_frames="next_obs" in layout.given.fields,
        )

    def _given(self, stored: Schema) -> Schema:
        """The schema of the steps of which `stored` is kept."""
        stored.require("Frames", "obs")
        if not self.stacked_input:
            return stored
        leaves = stored.fields["obs"].leaves
        return _with_obs(stored, [x.stacked(self.axis, self.stack) for x in leaves])

    def _prepare(self, steps: Step) -> Step:
        if not self.stacked_input:
            return steps

        def newest(x: Array) -> Array:
            return jnp.moveaxis(x, self._stack_axis(x.ndim - 3), 0)[-1]

        obs, next_obs = jax.tree.map(newest, (steps.obs, steps.next_obs))
        return steps.replace(obs=obs, next_obs=next_obs)

    def _present(self, own: None, layout: Layout, obs: PyTree, timestep: Array) -> PyTree:
        if self.stack is None:
            return obs
        at = timestep.ndim  # Where the reader has put the stack.
        if self.pad == "zero":
            back = self._history - iota((*timestep.shape, self.stack), -1)
            obs = blank_unless(back <= timestep[..., None], obs)
        return jax.tree.map(lambda x: jnp.moveaxis(x, at, self._stack_axis(x.ndim - at - 1)), obs)


def _with_obs(schema: Schema, leaves: list[Leaf]) -> Schema:
    obs = Field(schema.fields["obs"].treedef, tuple(leaves))
    recorded = [(n, obs if n in ("obs", "next_obs") else field) for n, field in schema.recorded]
    return dataclasses.replace(schema, recorded=tuple(recorded))
