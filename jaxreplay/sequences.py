"""Returns, advantages and recurrences over the rows of a tape or a window.

All but `segments` and `pack` take one sequence, with time on axis 0; use `jax.vmap` for a batch.
They are parallel scans of depth `log L`, and differentiable. Nothing passes from one episode to
another or out of padding, not even a NaN, in values or in gradients.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay import _arguments
from jaxreplay._arrays.indexing import align, iota, running_sum, zero_unless
from jaxreplay._arrays.returns import against, float_dtype, spread
from jaxreplay._sample import Sample
from jaxreplay._schema import cast_flag
from jaxreplay._step import PyTree, Step, valid_where
from jaxreplay._xla import vary_like

__all__ = ["advantages", "associative_scan", "discounted_returns", "pack", "segments"]


def associative_scan(
    combine: Callable[[PyTree, PyTree], PyTree], elements: PyTree, first: Any
) -> PyTree:
    """Runs an associative recurrence along a sequence, and restarts it at each episode.

    ```
    y[t] = x[t]                     if first[t] or t == 0
    y[t] = combine(y[t - 1], x[t])  otherwise
    ```

    Args:
        combine: `combine(earlier, later)` joins two elements, without a time axis, into one of
            the same shapes and dtypes. It must be associative, and needs no identity.
        elements: `x`, a pytree with leaves `[L, ...]`.
        first: `[L]`, usually `Sample.first`. Pass `first | ~mask` to keep padding apart too.

    Returns:
        `y`, like `elements`.

    Examples:
        The linear recurrence `h[t] = a[t] * h[t - 1] + b[t]`:

        >>> def combine(earlier, later):
        ...     (a0, b0), (a1, b1) = earlier, later
        ...     return a1 * a0, a1 * b0 + b1
        >>> a, b = jnp.full(4, 0.5), jnp.ones(4)
        >>> associative_scan(combine, (a, b), first=[True, False, False, True])[1].tolist()
        [1.0, 1.5, 1.75, 1.0]
    """
    first = _flags("first", first)
    elements = jax.tree.map(jnp.asarray, elements)
    for path, leaf in jax.tree.leaves_with_path(elements):
        if leaf.shape[:1] != first.shape:
            raise ValueError(
                f"elements{jax.tree_util.keystr(path)} has shape {leaf.shape}, but first has "
                f"{len(first)} steps. Put time on axis 0 of every leaf."
            )
    _check_output_type(combine, elements)

    def join(earlier: tuple[Array, PyTree], later: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        restarts = later[0]
        # The discarded branch has a zero cotangent, but zero times a NaN would still get through.
        pair = (earlier[1], later[1])
        pair = _select(restarts, lax.stop_gradient(pair), pair)
        return earlier[0] | restarts, _select(restarts, later[1], combine(*pair))

    return lax.associative_scan(jax.vmap(join), (first, elements))[1]


def discounted_returns(
    steps: Step, next_value: Any = None, mask: Any = None, *, gamma: Any
) -> Array:
    """Computes each step's discounted return, bootstrapping where the sequence ends early.

    ```
    c[t] = gamma * continuation[t] * (1 - terminated[t])
    G[t] = reward[t] + c[t] * next_value[t]  if t is a last step
    G[t] = reward[t] + c[t] * G[t + 1]       otherwise
    ```

    A last step is terminated or truncated, or comes before a `first` step, before padding, or at
    the end of the sequence, where a tape or window may cut an episode off.

    Args:
        steps: Leaves `[L, ...]`: a row of `Sample.data`, or a rollout. Only `reward`,
            `continuation` and the three flags are read, and only `reward` is required.
        next_value: Like `reward`: the value of each step's `next_obs`. It is read only at last
            steps that did not terminate. By default 0.
        mask: `[L]`, false on padding. By default there is none.
        gamma: A scalar from 0 to 1, which may be traced.

    Returns:
        `G`, like `reward` and 0 on padding, in float32, or float64 if an input is.

    Examples:
        >>> steps = Step(obs=None, reward=[1.0, 2.0, 4.0], terminated=[False, True, False])
        >>> discounted_returns(steps, next_value=[10.0, 10.0, 10.0], gamma=0.5).tolist()
        [2.0, 2.0, 9.0]
    """
    sequence = _Sequence.of(steps, mask, gamma, next_value)
    total = sequence.reward
    if next_value is not None:
        total += sequence.bootstrap(next_value, sequence.last)
    return _sum_backwards(total, sequence.decay, sequence.last)


def advantages(
    steps: Step, value: Any, next_value: Any, mask: Any = None, *, gamma: Any, lambda_: Any
) -> Array:
    """Computes generalized advantage estimates. Adding `value` gives the lambda-returns.

    ```
    d[t] = reward[t] + c[t] * next_value[t] - value[t]
    A[t] = d[t]                                 if t is a last step
    A[t] = d[t] + lambda_[t] * c[t] * A[t + 1]  otherwise
    ```

    `c` and last steps are as in `discounted_returns`. No gradient is stopped, so wrap the result
    in `jax.lax.stop_gradient` to use it as a target.

    Args:
        steps: As for `discounted_returns`.
        value: Like `reward`: the value of each step's `obs`.
        next_value: Like `reward`: the value of each step's `next_obs`, which at a truncation is
            the final observation and not the next episode's first. Not read at a termination.
        mask: `[L]`, false on padding. By default there is none.
        gamma: A scalar from 0 to 1, which may be traced.
        lambda_: Likewise. 0 gives one-step errors, and 1 returns minus values. It may also be
            `[L]`, one for each step, as the traces of V-trace and Retrace are.

    Returns:
        `A`, like `reward` and 0 on padding, in float32, or float64 if an input is.

    Examples:
        >>> steps = Step(obs=None, reward=[1.0, 2.0], truncated=[False, True])
        >>> advantages(steps, [1.0, 2.0], [2.0, 8.0], gamma=0.5, lambda_=0.5).tolist()
        [2.0, 4.0]
    """
    sequence = _Sequence.of(steps, mask, gamma, value, next_value)
    error = (
        sequence.reward
        + sequence.bootstrap(next_value, sequence.mask)
        - sequence.read("value", value, sequence.mask)
    )
    if isinstance(lambda_, list | tuple) or getattr(lambda_, "shape", None):
        if (lambda_ := jnp.asarray(lambda_, error.dtype)).shape != sequence.last.shape:
            raise ValueError(
                f"lambda_ must be a scalar or of shape {sequence.last.shape}, got {lambda_.shape}."
            )
        lambda_decay = align(1 - zero_unless(~sequence.last, lambda_), error)
    else:
        lambda_decay = _decay("lambda_", lambda_, error.dtype)
    return _sum_backwards(error, lambda_decay + (1 - lambda_decay) * sequence.decay, sequence.last)


def segments(sample: Sample, length: int, count: int | None = None) -> tuple[Sample, Array]:
    """Splits the episodes in a sample into rows of at most `length` steps, and pads those.

    This is the usual batch of a recurrent learner, made from the same steps as a tape so that the
    two can be compared. A row's part of an episode is split from its start.

    Args:
        sample: A batch-major sample with leaves `[B, L, ...]`.
        length: Steps in a segment.
        count: Rows of the result. Spare rows are masked, and segments that find no row are
            dropped. The default, `B * L`, is always enough, but usually far too many.

    Returns:
        A sample with leaves `[count, length, ...]`, in the order of the steps, and how many
        segments there were. Each keeps the `anchor`, `probability` and `weight` of its row.

    Examples:
        >>> from jaxreplay import Buffer, Tape
        >>> buffer = Buffer(8, view=Tape(4))
        >>> steps = Step(obs=[10, 11, 12], terminated=[False, False, True])
        >>> tape = buffer.sample(buffer.extend(buffer.init(Step(0)), steps), jax.random.key(0), 1)
        >>> batch, needed = segments(tape, length=2)
        >>> batch.data.obs.tolist(), int(needed)
        ([[10, 11], [12, 0], [10, 0], [0, 0]], 3)
    """
    _check_rows("segments", sample)
    count = sample.mask.size if count is None else _arguments.integer("count", count)
    return _segments(sample, _arguments.integer("length", length), count)


def pack(sample: Sample, length: int, count: int) -> tuple[Sample, Array, Array]:
    """Lays the episodes of a sample end to end in rows, so that little padding is left.

    Each goes whole into the first row that has room, the longest first. So tapes can be drawn by
    `Episodes` with any sampler. Short episodes are the ones left over, so choose a `count` at which
    that is rare, and after `take` carry them over to the next call.

    Args:
        sample: A batch-major sample `[B, L, ...]`, with an episode in each row. A part of an
            episode is made one of its own: its timesteps start at 0, and it ends truncated.
        length: Steps in a row of the result.
        count: Rows of the result.

    Returns:
        A sample `[count, length, ...]` with padding at the ends of its rows; each step's row in
        `sample`, `[count, length]` with -1 on padding; and which rows found no room, `[B]`. A row
        has the `anchor` and `probability` of its first episode, and a `weight` of 1: the weight of
        each step is `sample.weight[row]`.

    Examples:
        >>> from jaxreplay import Buffer, Episodes
        >>> buffer = Buffer(8, view=Episodes(2))
        >>> steps = Step(obs=[10, 20, 21], terminated=[True, False, True])
        >>> state = buffer.extend(buffer.init(Step(0)), steps)
        >>> episodes = buffer.read(state, StepId(env=[0, 0], step=[0, 1]))
        >>> tape, row, left_over = pack(episodes, length=4, count=1)
        >>> tape.data.obs.tolist(), row.tolist(), left_over.tolist()
        ([[20, 21, 10, 0]], [[1, 1, 0, -1]], [False, False])
    """
    _check_rows("pack", sample)
    if not sample.mask.size:
        raise ValueError("pack needs a sample with at least one row.")
    return _pack(sample, _arguments.integer("length", length), _arguments.integer("count", count))


def _check_rows(function: str, sample: Any) -> None:
    if not isinstance(sample, Sample):
        raise TypeError(f"sample must be a Sample, got a {type(sample).__name__}.")
    if sample.mask.ndim != 2 or sample.weight.shape != sample.mask.shape[:1]:
        raise ValueError(
            f"{function} needs rows [B, L], but mask has shape {sample.mask.shape} and weight "
            f"{sample.weight.shape}. Sample with Tape, Windows or Episodes, and call time_major() "
            "only afterwards."
        )


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _pack(sample: Sample, length: int, count: int) -> tuple[Sample, Array, Array]:
    position = running_sum(sample.mask, 1) - 1
    steps = position[:, -1] + 1

    def place(used: Array, size: Array) -> tuple[Array, tuple[Array, Array]]:
        row = jnp.where(size <= length - used, iota((count,)), count).min()
        return used + jnp.where(iota((count,)) == row, size, 0), (
            row,
            used.at[row].get(mode="clip"),
        )

    order = jnp.argsort(-steps, stable=True)
    placed = lax.scan(place, vary_like(jnp.zeros(count, jnp.int32), steps), steps[order])[1]
    row, start = (jnp.zeros_like(steps).at[order].set(x, unique_indices=True) for x in placed)

    first, last = position == 0, position == steps[:, None] - 1
    data, timestep = sample.data, sample.timestep
    if isinstance(data, Step):
        if data.truncated is not None:
            ends = last if data.terminated is None else last & ~data.terminated
            data = data.replace(truncated=data.truncated | ends)
        data = data.replace(first=None if data.first is None else data.first | first)
    opening = jnp.where(first & sample.mask, timestep, 0).max(1, keepdims=True)
    own = sample._replace(
        data=data, timestep=jnp.where(timestep == opening + position, position, timestep)
    )
    tapes, source = _rearranged(own, row[:, None], start[:, None] + position, (count, length))
    return tapes._replace(weight=tapes.mask[:, 0].astype(jnp.float32)), source, row == count


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _segments(sample: Sample, length: int, count: int) -> tuple[Sample, Array]:
    time = lax.broadcasted_iota(jnp.int32, sample.mask.shape, 1)
    start = lax.cummax(jnp.where(sample.mask, jnp.where(sample.first, time, 0), time + 1), axis=1)
    position = (time - start) % length
    opened = jnp.cumsum(sample.mask & (position == 0), dtype=jnp.int32)
    segment = opened.reshape(position.shape) - 1
    return _rearranged(sample, segment, position, (count, length))[0], opened[-1]


def _rearranged(
    sample: Sample, to_row: Array, to_column: Array, shape: tuple[int, int]
) -> tuple[Sample, Array]:
    """Moves each real step to a place in `shape`, if that exists. Also returns the old rows."""
    index = iota((sample.mask.size,)).reshape(sample.mask.shape)
    at = jnp.where(sample.mask, to_row, shape[0]), to_column
    source = jnp.full(shape, -1, jnp.int32).at[at].set(index, mode="drop")
    mask = source >= 0
    row, column = jnp.divmod(jnp.maximum(source, 0), sample.mask.shape[1])

    id, *timed = jax.tree.map(
        lambda x: x[row, column], (sample.id, sample.data, sample.timestep, sample.return_to_go)
    )
    anchor, *sampling = jax.tree.map(
        lambda x: x[row[:, 0]], (sample.anchor, sample.probability, sample.weight)
    )
    data, timestep, return_to_go = zero_unless(mask, timed)
    probability, weight = zero_unless(mask[:, 0], sampling)
    id = valid_where(mask, id)
    anchor = valid_where(mask[:, 0], anchor)
    moved = Sample(data, mask, id, timestep, anchor, probability, weight, return_to_go)
    return moved, jnp.where(mask, row, -1)


class _Sequence(NamedTuple):
    """A validated sequence: `[L]` flags, and reward-shaped floats that are finite on padding."""

    mask: Array
    terminated: Array
    last: Array
    reward: Array
    decay: Array  # 1 - gamma * continuation

    @classmethod
    def of(cls, steps: Step, mask: Any, gamma: Any, *values: Any) -> "_Sequence":
        if not isinstance(steps, Step):
            raise TypeError(
                f"steps must be a Step, such as a row of Sample.data; got a {type(steps).__name__}."
            )
        if steps.reward is None or jnp.asarray(steps.reward).ndim == 0:
            raise ValueError(f"steps.reward must have shape [L, ...], got {steps.reward!r}.")
        reward = jnp.asarray(steps.reward)
        floats = [jnp.asarray(x) for x in (steps.continuation, *values) if x is not None]
        dtype = float_dtype(reward, *floats)

        def flags(name: str, given: Any, default: bool = False) -> Array:
            if given is None:
                return jnp.full(len(reward), default)
            return _flags(name, given, len(reward))

        terminated = flags("steps.terminated", steps.terminated)
        ends = terminated | flags("steps.truncated", steps.truncated)
        mask = flags("mask", mask, True)
        continues = mask & ~flags("steps.first", steps.first)
        last = ends | ~mask | ~jnp.append(continues[1:], False)

        decay = _decay("gamma", gamma, dtype)
        if steps.continuation is not None:
            reward, continuation = _with_continuation(reward, jnp.asarray(steps.continuation))
            loss = 1 - continuation.astype(dtype)
            decay += (1 - decay) * zero_unless(mask & ~terminated, loss)
        reward = zero_unless(mask, reward.astype(dtype))
        return cls(mask, terminated, last, reward, jnp.broadcast_to(decay, reward.shape))

    def read(self, name: str, value: Any, where: Array) -> Array:
        """Returns `value` where both `where` and the mask are true, and 0 elsewhere."""
        if (value := jnp.asarray(value)).shape != self.reward.shape:
            raise ValueError(
                f"{name} must have the reward's shape {self.reward.shape}, got {value.shape}."
            )
        return zero_unless(where & self.mask, value.astype(self.reward.dtype))

    def bootstrap(self, next_value: Any, where: Array) -> Array:
        return (1 - self.decay) * self.read("next_value", next_value, where & ~self.terminated)


@jax.jit
def _sum_backwards(total: Array, decay: Array, last: Array) -> Array:
    """`G[t] = total[t] + (1 - decay[t]) * G[t + 1]`, or only `total[t]` at a last step.

    Like `return_to_go`, this scan carries `1 - discount`, which is more precise in float32 for a
    discount near 1. It cannot reuse that option's scan, which treats a discount of 0 as an
    episode's end and so has no gradient there.
    """

    def chain(after: list[Array], before: list[Array]) -> list[Array]:
        return [
            current + (1 - before[1]) * later for current, later in zip(before, after, strict=True)
        ]

    return associative_scan(chain, [total[::-1], decay[::-1]], last[::-1])[0][::-1]


def _decay(name: str, factor: Any, dtype: Any) -> Array:
    return jnp.asarray(1 - _arguments.traceable_number(name, factor, high=1.0), dtype)


def _with_continuation(reward: Array, factor: Array) -> tuple[Array, Array]:
    pairs = zip(factor.shape[:0:-1], reward.shape[:0:-1], strict=False)
    if factor.shape[:1] == reward.shape[:1] and all(
        1 in pair or len(set(pair)) == 1 for pair in pairs
    ):
        return spread(reward, factor, 1), against(factor, reward, 1)
    raise ValueError(
        f"steps.continuation has shape {factor.shape}, but each step's must broadcast "
        f"against its reward, and steps.reward has shape {reward.shape}."
    )


def _flags(name: str, given: Any, length: int | None = None) -> Array:
    shape = jnp.asarray(given).shape
    if len(shape) != 1:
        raise ValueError(
            f"{name} must have shape [L], got {shape}. This function takes one sequence; use "
            "jax.vmap for a batch."
        )
    return jnp.asarray(cast_flag(name, given, shape if length is None else (length,)))


def _select(which: Array, one: PyTree, other: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: jnp.where(which, x, y), one, other)


def _check_output_type(combine: Callable[[PyTree, PyTree], PyTree], elements: PyTree) -> None:
    def describe(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", tree)

    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), elements)
    if (got := describe(jax.eval_shape(combine, one, one))) != describe(one):
        raise ValueError(f"combine must return an element like {describe(one)}, got {got}.")
