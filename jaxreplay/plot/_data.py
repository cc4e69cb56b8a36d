"""Fetches the data to plot from a buffer or a sample, as NumPy arrays."""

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
from jaxreplay._methods import executor_of
from jaxreplay._sample import is_rows
from jaxreplay._stateful.buffer import runner_of

AnyBuffer = Buffer | ShardedBuffer | StatefulBuffer


class StoredSteps(NamedTuple):
    """A buffer's stored steps: `[E]` counters and `[E, T]` fields, oldest step first."""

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
    def of(cls, buffer: AnyBuffer, state: State | None) -> "StoredSteps":
        stored = jax.device_get(_contents(buffer, state))
        plain = stored.data is None

        def by_env(x: np.ndarray) -> np.ndarray:
            return x[None] if stored.mask.ndim == 1 else x.swapaxes(0, 1)

        mask, first, terminated, truncated, probability = (
            by_env(x) for x in (stored.mask, stored.first, *_ends(stored), stored.probability)
        )
        oldest = by_env(stored.id.step)[:, 0].astype(np.int64)
        reward = None if plain or stored.data.reward is None else by_env(stored.data.reward)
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


class DrawnRows(NamedTuple):
    """The rows of a sample: `[B]` anchors and `[B, L]` fields."""

    anchor: StepId
    env: np.ndarray
    step: np.ndarray
    mask: np.ndarray
    first: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray

    @classmethod
    def of(cls, sample: Sample) -> "DrawnRows":
        check_sample(sample)
        anchor = StepId(*(np.ravel(x).astype(np.int64) for x in sample.anchor))
        env, step, mask, first, terminated, truncated = (
            np.asarray(x).reshape(len(anchor.env), -1)
            for x in (*sample.id, sample.mask, sample.first, *_ends(sample))
        )
        if isinstance(sample.data, Transition):  # Unfold it into the steps that it sums.
            steps = np.asarray(sample.data.steps).reshape(-1, 1)
            offset = np.arange(steps.max(initial=1), dtype=np.uint32)
            step = step + offset
            mask = offset < steps
            last = offset == steps - 1
            first = first & (offset == 0)
            terminated = terminated & last
            truncated = truncated & last
            env = np.broadcast_to(env, step.shape)
        ends = terminated & mask, truncated & mask
        return cls(anchor, env, step.astype(np.int64), mask, first & mask, *ends)


def check_sample(sample: Sample) -> None:
    if not isinstance(sample, Sample):
        raise TypeError(f"sample must be a Sample, got a {type(sample).__name__}.")
    shape = sample.anchor.env.shape
    nested = filter(is_rows, jax.tree.leaves(sample.data, is_rows))
    for mask in (sample.mask, *(rows.mask for rows in nested)):
        if mask.shape[: len(shape)] != shape:
            raise ValueError(
                f"sample has anchors of shape {shape} but a mask of shape {mask.shape}. "
                "Draw it before calling time_major()."
            )


def stored_and_rows(
    buffer: AnyBuffer, state: State | Sample | None, sample: Sample | None
) -> tuple[StoredSteps, DrawnRows | None, Any]:
    """Returns the steps, rows and state. With a `StatefulBuffer`, `state` may be the sample."""
    if isinstance(buffer, StatefulBuffer) and isinstance(state, Sample) and sample is None:
        state, sample = None, state
    stored = StoredSteps.of(buffer, state)  # type: ignore[arg-type]
    rows = None if sample is None else DrawnRows.of(sample)
    if rows is not None and rows.env.max(initial=0) >= len(stored.size):
        raise ValueError(
            f"sample has steps of env {rows.env.max()}, but the buffer has {len(stored.size)} "
            "envs. Pass the buffer that it was drawn from."
        )
    return stored, rows, state


def stats(buffer: AnyBuffer, state: State | None) -> Stats:
    config, state = _resolve_buffer(buffer, state)
    return buffer.stats() if isinstance(buffer, StatefulBuffer) else config.stats(state)


def _resolve_buffer(buffer: AnyBuffer, state: State | None) -> tuple[Buffer | ShardedBuffer, State]:
    if isinstance(buffer, StatefulBuffer):
        if state is not None:
            raise TypeError("A StatefulBuffer has its own state. Leave the argument state out.")
        return buffer.buffer, runner_of(buffer).shapes
    if not (isinstance(buffer, Buffer | ShardedBuffer) and isinstance(state, State)):
        raise TypeError(
            "buffer and state must be a Buffer and its State, or a StatefulBuffer alone. Got "
            f"{type(buffer).__name__} and {type(state).__name__}."
        )
    executor_of(buffer).layout_of(state, on_host=True)
    return buffer, state


def _contents(buffer: AnyBuffer, state: State | None) -> Sample:
    """Returns `contents` with only the flags and rewards, or with no `data` for plain items."""
    config, state = _resolve_buffer(buffer, state)
    if not isinstance(state.example, Step):
        if isinstance(buffer, StatefulBuffer):
            with runner_of(buffer).frozen() as (state, _):  # Threads may be adding.
                return _without_data(config, state)
        return _without_data(config, state)
    fields = ["terminated", "truncated", *(["reward"] if state.example.reward is not None else [])]
    if isinstance(buffer, StatefulBuffer):  # The method locks out threads that are adding.
        return buffer.contents(fields=fields)
    return buffer.contents(state, fields=fields)


@functools.partial(jax.jit, static_argnums=0)
def _without_data(buffer: Buffer | ShardedBuffer, state: State) -> Sample:
    """Drops `data` under `jit`, so that it is never gathered. A bare array has no `fields`."""
    return buffer.contents(state)._replace(data=None)


def _ends(sample: Sample) -> tuple[Any, Any]:
    if isinstance(sample.data, Step | Transition):
        return sample.data.terminated, sample.data.truncated
    return (np.zeros(sample.mask.shape, bool),) * 2
