"""Reads what is drawn from a buffer or a sample, as NumPy arrays."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay import (
    Buffer,
    Sample,
    ShardedBuffer,
    State,
    StatefulBuffer,
    Stats,
    Step,
    StepId,
    Transition,
)

AnyBuffer = Buffer | ShardedBuffer | StatefulBuffer


class Held(NamedTuple):
    """The steps that a buffer holds: `[E]` counters and `[E, T]` fields, oldest step first."""

    size: np.ndarray
    oldest: np.ndarray
    mask: np.ndarray
    first: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    probability: np.ndarray
    reward: np.ndarray | None
    plain: bool

    @classmethod
    def of(cls, buffer: AnyBuffer, state: State | None) -> "Held":
        held = jax.device_get(_contents(buffer, state))
        plain = held.data is None

        def by_env(x: np.ndarray) -> np.ndarray:
            return x[None] if held.mask.ndim == 1 else x.swapaxes(0, 1)

        mask, first, terminated, truncated, probability = (
            by_env(x) for x in (held.mask, held.first, *_ends(held), held.probability)
        )
        oldest = by_env(held.id.step)[:, 0].astype(np.int64)
        reward = None if plain or held.data.reward is None else by_env(held.data.reward)
        return cls(
            mask.sum(1), oldest, mask, first, terminated, truncated, probability, reward, plain
        )

    @property
    def open(self) -> np.ndarray:
        """`[E, T]`: the steps at or after which no episode ends."""
        ends = self.terminated | self.truncated
        return self.mask & ~np.logical_or.accumulate(ends[:, ::-1], axis=1)[:, ::-1]

    @property
    def whole(self) -> np.ndarray:
        """`[E, T]`: the steps of whole episodes."""
        return self.mask & ~self.open & np.logical_or.accumulate(self.first, axis=1)


class Rows(NamedTuple):
    """The rows of a sample: `[B]` anchors and `[B, L]` fields."""

    anchor: StepId
    env: np.ndarray
    step: np.ndarray
    mask: np.ndarray
    first: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray

    @classmethod
    def of(cls, sample: Sample) -> "Rows":
        if not isinstance(sample, Sample):
            raise TypeError(f"sample must be a Sample, got a {type(sample).__name__}.")
        shape = sample.anchor.env.shape
        if sample.mask.shape[: len(shape)] != shape:
            raise ValueError(
                f"sample has anchors of shape {shape} but a mask of shape {sample.mask.shape}. "
                "Draw it before calling time_major()."
            )
        anchor = StepId(*(np.ravel(x).astype(np.int64) for x in sample.anchor))
        env, step, mask, first, terminated, truncated = (
            np.asarray(x).reshape(len(anchor.env), -1)
            for x in (*sample.id, sample.mask, sample.first, *_ends(sample))
        )
        if isinstance(sample.data, Transition):  # Unfold it into the steps that it sums.
            steps = np.asarray(sample.data.steps).reshape(-1, 1)
            offset = np.arange(steps.max(initial=1), dtype=np.uint32)
            step, mask, last = step + offset, offset < steps, offset == steps - 1
            first, terminated, truncated = (
                first & (offset == 0),
                terminated & last,
                truncated & last,
            )
            env = np.broadcast_to(env, step.shape)
        ends = terminated & mask, truncated & mask
        return cls(anchor, env, step.astype(np.int64), mask, first & mask, *ends)


def held_and_rows(
    buffer: AnyBuffer, state: State | Sample | None, sample: Sample | None
) -> tuple[Held, Rows | None, Any]:
    """Also returns the state, since a `StatefulBuffer`'s sample may stand in its place."""
    if isinstance(buffer, StatefulBuffer) and isinstance(state, Sample) and sample is None:
        state, sample = None, state
    held = Held.of(buffer, state)  # type: ignore[arg-type]
    rows = None if sample is None else Rows.of(sample)
    if rows is not None and rows.env.max(initial=0) >= len(held.size):
        raise ValueError(
            f"sample has steps of env {rows.env.max()}, but the buffer has {len(held.size)} "
            "envs. Pass the buffer that it was drawn from."
        )
    return held, rows, state


def stats(buffer: AnyBuffer, state: State | None) -> Stats:
    config, state = _pair(buffer, state)
    return buffer.stats() if isinstance(buffer, StatefulBuffer) else config.stats(state)


def _pair(buffer: AnyBuffer, state: State | None) -> tuple[Buffer | ShardedBuffer, State]:
    if isinstance(buffer, StatefulBuffer):
        if state is not None:
            raise TypeError("A StatefulBuffer has its own state. Leave the argument state out.")
        return buffer.buffer, buffer.state
    if not (isinstance(buffer, Buffer | ShardedBuffer) and isinstance(state, State)):
        raise TypeError(
            "buffer and state must be a Buffer and its State, or a StatefulBuffer alone. Got "
            f"{type(buffer).__name__} and {type(state).__name__}."
        )
    return buffer, state


def _contents(buffer: AnyBuffer, state: State | None) -> Sample:
    """With no `data` but flags and rewards, and with none at all for plain items."""
    config, state = _pair(buffer, state)
    if not isinstance(state.example, Step):
        return _without_data(config, state)
    fields = ["terminated", "truncated", *(["reward"] if state.example.reward is not None else [])]
    if isinstance(buffer, StatefulBuffer):  # By its own method, as other threads may be adding.
        return buffer.contents(fields=fields)
    return buffer.contents(state, fields=fields)


@functools.partial(jax.jit, static_argnums=0)
def _without_data(buffer: Buffer | ShardedBuffer, state: State) -> Sample:
    """Compiled, so that the items are never gathered. One array has no `fields` to leave out."""
    return buffer.contents(state)._replace(data=None)


def _ends(sample: Sample) -> tuple[Any, Any]:
    if isinstance(sample.data, Step | Transition):
        return sample.data.terminated, sample.data.truncated
    return (np.zeros(sample.mask.shape, bool),) * 2
