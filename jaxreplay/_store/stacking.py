"""Where the frames of a stack lie in the arrays that users add and sample."""

from typing import NamedTuple, TypeVar

import jax
import numpy as np

from jaxreplay._schema import Leaf

ArrayT = TypeVar("ArrayT", jax.Array, np.ndarray)


class Stacking(NamedTuple):
    """A stack has `size` frames on a new `axis`, or with `channels` joined along a frame's own."""

    size: int
    axis: int
    channels: int | None

    def frame_of(self, stack: Leaf) -> Leaf | None:
        """One frame of such a stack, or `None` if `stack` does not have the shape of one."""
        shape = stack.shape
        if not -len(shape) <= self.axis < len(shape):
            return None
        if shape[axis := self.axis % len(shape)] != self.size * (self.channels or 1):
            return None
        kept = (self.channels,) if self.channels else ()
        return Leaf((*shape[:axis], *kept, *shape[axis + 1 :]), stack.dtype)

    def stack_of(self, frame: Leaf) -> Leaf:
        axis = self._position(len(frame.shape))
        before, after = frame.shape[:axis], frame.shape[axis + bool(self.channels) :]
        return Leaf((*before, self.size * (self.channels or 1), *after), frame.dtype)

    def _position(self, frame_ndim: int) -> int:
        return self.axis % max(frame_ndim + (not self.channels), 1)

    def split(self, stacks: ArrayT, axes: int) -> ArrayT:
        """Turns stacks behind `axes` batch axes into `[..., size, *frame]`."""
        axis = axes + self.axis % (stacks.ndim - axes)
        if self.channels:
            before, after = stacks.shape[:axis], stacks.shape[axis + 1 :]
            stacks = stacks.reshape(*before, self.size, self.channels, *after)
        return _move_axis(stacks, axis, axes)

    def join(self, frames: ArrayT, axes: int) -> ArrayT:
        """Undoes `split`."""
        frame = Leaf(frames.shape[axes + 1 :], frames.dtype)
        moved = _move_axis(frames, axes, axes + self._position(len(frame.shape)))
        return moved.reshape(frames.shape[:axes] + self.stack_of(frame).shape)


def _move_axis(x: ArrayT, source: int, destination: int) -> ArrayT:
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(destination, source)
    return x.transpose(order)
