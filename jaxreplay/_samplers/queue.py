"""Anchors that wait until they are taken, once."""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay.custom import Anchors, Change, Sampler, locate, shortcut


class QueueState(NamedTuple):
    """All `[E]`. Saves have them under these names."""

    behind: Array
    """The next anchor to take has age `behind - 1`. At 0 or below, it is yet to be added."""
    growing: Array
    """As in `Anchors`. It is kept so that `waiting` need not read the store."""
    dropped: Array
    next_up: Array
    """True for the env whose turn is next, or for none."""


class Queue(Sampler):
    """Each env's first anchor, and every `stride`-th after it, waits until `Buffer.take` takes it.

    An anchor starts to wait once its row can no longer grow, so a prompt consumer still gets full
    n-step sums and padded windows. `Buffer.waiting` counts those that wait, and
    `Stats.dropped_anchors` those that were evicted first. `Buffer.sample` takes none.

    Attributes:
        then: The sampler of `sample`, and of the rows of `take` for which nothing waits. Without
            one, `sample` is uniform and those rows are masked.
        stride: Counts anchors, evicted ones too, across episodes.

    Examples:
        >>> import jax
        >>> from jaxreplay import Buffer
        >>> buffer, key = Buffer(8, sampler=Queue()), jax.random.key(0)
        >>> state, batch = buffer.take(buffer.extend(buffer.init(0), [10, 11, 12]), key, 2)
        >>> batch.data.tolist(), int(buffer.waiting(state))
        ([10, 11], 1)
        >>> buffer.take(state, key, 2)[1].mask.tolist()
        [True, False]
    """

    then: Sampler | None = None
    _: dataclasses.KW_ONLY
    stride: int = 1

    traced = ("then",)
    saved_name = "Queue"

    def __post_init__(self) -> None:
        if not isinstance(self.then, Sampler | None):
            raise TypeError(
                f"then must be a sampler, such as Uniform(), or None, got {self.then!r}."
            )
        if self.then and type(self.then).take is not Sampler.take:
            raise ValueError(f"then must draw, as Uniform() does, but {self.then!r} consumes.")
        if self.then and not self.then.with_replacement:
            raise ValueError(
                f"A Queue's then cannot be {self.then!r}: it could draw an anchor that also "
                "waited. Give it to sample(sampler=) instead."
            )
        self.check_integers("stride")

    def _due(self, anchors: Array) -> Array:
        """How many of a run of `anchors` are on the stride, given that its first is."""
        return jnp.where(anchors > 0, (anchors - 1) // self.stride + 1, 0)

    def init(self, anchors: Anchors) -> QueueState:
        zeros = jnp.zeros_like(anchors.count)
        return QueueState(anchors.count, anchors.growing, zeros.astype("uint32"), zeros != 0)

    def observe(self, state: QueueState, anchors: Anchors, change: Change) -> QueueState:
        behind = state.behind - change.withdrawn
        # If the anchor that was taken last is invalidated, the next one waits in its place.
        behind = jnp.where(behind <= -self.stride, behind + self.stride, behind) + change.entered
        lost = self._due(behind - anchors.count)
        dropped = state.dropped + lost.astype(jnp.uint32)
        return QueueState(behind - lost * self.stride, anchors.growing, dropped, state.next_up)

    def after_clear(self, state: QueueState, anchors: Anchors) -> QueueState:
        return self.init(anchors)._replace(dropped=state.dropped, next_up=state.next_up)

    def waiting(self, state: QueueState) -> Array:
        return self._due(state.behind - state.growing)

    def num_dropped(self, state: QueueState) -> Array:
        return state.dropped

    def take(
        self, state: QueueState, anchors: Anchors, size: int
    ) -> tuple[QueueState, Array, Array]:
        # An env's `place` counts from the env whose turn it is.
        num_envs = len(state.behind)
        envs = jnp.arange(num_envs, dtype=jnp.int32)
        row = jnp.arange(size, dtype=jnp.int32)
        first = jnp.where(state.next_up, envs, 0).max()
        waiting = _at(jnp.minimum(self.waiting(state), size), _wrapped(envs + first, num_envs))
        least = waiting.min()

        def evenly() -> tuple[Array, Array, Array]:
            shares = size // num_envs + (envs < size % num_envs).astype(jnp.int32)
            return jnp.minimum(least, shares), row // num_envs, row % num_envs

        is_even = (least >= -(-size // num_envs)) | (waiting == least).all()
        shares, turn, place = shortcut(is_even, evenly, lambda: _in_turns(waiting, size))
        served = shares.sum(dtype=jnp.int32)
        env = _wrapped(place + first, num_envs)
        age = jnp.where(row < served, _at(state.behind, env) - 1 - turn * self.stride, -1)

        taken = _at(shares, _wrapped(envs - first + num_envs, num_envs))
        next_up = jnp.where(served > 0, _wrapped(_at(env, served - 1) + 1, num_envs), first)
        behind = state.behind - taken * self.stride
        return state._replace(behind=behind, next_up=envs == next_up), env, age


def _at(array: Array, index: Array) -> Array:
    return array.at[index].get(mode="clip", wrap_negative_indices=False)


def _wrapped(index: Array, size: int) -> Array:
    return jnp.where(index < size, index, index - size)


def _in_turns(waiting: Array, size: int) -> tuple[Array, Array, Array]:
    """Envs take one of `size` rows each, in turn, while they have any waiting.

    Returns how many each gets, and for each row its round and its env.
    """
    by_sorting = functools.partial(_by_sorting, size=size)
    if size * (size + len(waiting)) > 2**20:
        return by_sorting(waiting)
    by_counting = functools.partial(_by_counting, size=size)
    return lax.platform_dependent(waiting, cuda=by_counting, default=by_sorting)


def _by_counting(waiting: Array, size: int) -> tuple[Array, Array, Array]:
    """Compares every row with every round and env. On a GPU that takes half the kernels."""
    row = jnp.arange(size, dtype=jnp.int32)
    ends = jnp.minimum(waiting[None], row[:, None] + 1).sum(1, dtype=jnp.int32)  # Of each round.
    turn = (ends[None] <= row[:, None]).sum(1, dtype=jnp.int32)
    offset = row - jnp.where(turn > 0, _at(ends, turn - 1), 0)
    takes_part = waiting[None] > turn[:, None]
    earlier = takes_part.cumsum(1, dtype=jnp.int32) <= offset[:, None]
    env = earlier.sum(1, dtype=jnp.int32)
    shares = (env[None] == jnp.arange(len(waiting), dtype=jnp.int32)[:, None]).sum(
        1, dtype=jnp.int32
    )
    return shares, turn, env % len(waiting)


def _by_sorting(waiting: Array, size: int) -> tuple[Array, Array, Array]:
    rounds = jnp.int32(0)
    for shift in reversed(range(0, size.bit_length(), 5)):  # The full rounds, 5 bits at a time.
        trial = rounds + (jnp.arange(1, 32, dtype=jnp.int32) << shift)
        rows = jnp.minimum(waiting[None], trial[:, None]).astype(jnp.float32).sum(1)
        rounds += (rows <= size).sum(dtype=jnp.int32) << shift
    shares = jnp.minimum(waiting, rounds)
    has_more = waiting > rounds
    fits = has_more.cumsum(dtype=jnp.int32) <= size - shares.sum(dtype=jnp.int32)
    shares += (has_more & fits).astype(jnp.int32)
    row = jnp.arange(size, dtype=jnp.int32)
    env, turn = locate(shares, row)
    turn = jnp.where(row < shares.sum(dtype=jnp.int32), turn, size)
    return shares, *_sorted(turn, env % len(waiting), size + 1, len(waiting))


def _sorted(major: Array, minor: Array, majors: int, minors: int) -> tuple[Array, Array]:
    """Sorts pairs. One array sorts several times as fast as two."""
    bits = (minors - 1).bit_length()
    if majors << bits > 2**31:
        return lax.sort((major, minor), num_keys=2)  # type: ignore[return-value]
    both = lax.sort(major << bits | minor, is_stable=False)
    return both >> bits, both & (2**bits - 1)
