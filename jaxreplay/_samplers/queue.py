"""Anchors that wait until they are taken, once."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay import _arguments
from jaxreplay._arrays.indexing import count, divide, iota, locate, running_sum, take
from jaxreplay._parts import Sampler
from jaxreplay._store import Anchors, Change, Store
from jaxreplay._xla import shortcut


class Line(NamedTuple):
    """All `[E]`."""

    behind: Array
    """The anchor that is due next has age `behind - 1`. From 0 down, it is yet to come."""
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

    def __post_init__(self) -> None:
        self._accept(_arguments.instance, "then", kind=Sampler, example="Uniform()")
        if self.then and self.then._defines("take"):
            raise ValueError(f"then must draw, as Uniform() does, but {self.then!r} consumes.")
        self._accept(_arguments.integer, "stride")

    def _due(self, anchors: Array) -> Array:
        """How many of so many anchors, from one that is due, are due."""
        return jnp.where(anchors > 0, (anchors - 1) // self.stride + 1, 0)

    def init(self, anchors: Anchors) -> Line:
        none = jnp.zeros_like(anchors.count)
        return Line(anchors.count, anchors.growing, none.astype(jnp.uint32), none.astype(bool))

    def observe(self, state: Line, anchors: Anchors, change: Change) -> Line:
        behind = state.behind - change.withdrawn
        # If a cut took back the anchor that was taken last, the next one waits in its place.
        behind = jnp.where(behind <= -self.stride, behind + self.stride, behind) + change.entered
        lost = self._due(behind - anchors.count)
        dropped = state.dropped + lost.astype(jnp.uint32)
        return Line(behind - lost * self.stride, anchors.growing, dropped, state.next_up)

    def waiting(self, state: Line) -> Array:
        return self._due(state.behind - state.growing)

    def take(self, state: Line, anchors: Anchors, size: int) -> tuple[Line, Array, Array]:
        # Envs are numbered by their place in the line, from the one whose turn it is.
        num_envs, envs = len(state.behind), iota(state.behind.shape)
        first = jnp.where(state.next_up, envs, 0).max()
        waiting = take(jnp.minimum(self.waiting(state), size), _wrapped(envs + first, num_envs))
        least, row = waiting.min(), iota((size,))
        shares, turn, place = shortcut(
            (least >= -(-size // num_envs)) | (waiting == least).all(),
            lambda: (
                jnp.minimum(least, size // num_envs + (envs < size % num_envs).astype(jnp.int32)),
                *divide(row, num_envs),
            ),
            lambda: _in_turns(waiting, size),
        )
        served = shares.sum(dtype=jnp.int32)
        env = _wrapped(place + first, num_envs)
        age = jnp.where(row < served, take(state.behind, env) - 1 - turn * self.stride, -1)

        taken = take(shares, _wrapped(envs - first + num_envs, num_envs))
        next_up = jnp.where(served > 0, _wrapped(take(env, served - 1) + 1, num_envs), first)
        behind = state.behind - taken * self.stride
        return state._replace(behind=behind, next_up=envs == next_up), env, age

    def _clear(self, own: Line, store: Store, keep_stats: bool) -> Line:
        return self._start(store)._replace(dropped=own.dropped, next_up=own.next_up)

    def _counts(self, own: Line) -> dict[str, Array]:
        return {"dropped_anchors": own.dropped}


def _wrapped(index: Array, size: int) -> Array:
    return jnp.where(index < size, index, index - size)


def _in_turns(waiting: Array, size: int) -> tuple[Array, Array, Array]:
    """Envs take one of `size` rows each, in turn, while they have any.

    Returns how many each gets, and for each row its round and its env.
    """
    rounds = jnp.int32(0)
    for shift in reversed(range(0, size.bit_length(), 5)):  # The full rounds, 5 bits at a time.
        trial = rounds + ((iota((31,)) + 1) << shift)
        rows = jnp.minimum(waiting[None], trial[:, None]).astype(jnp.float32).sum(1)
        rounds += count(rows <= size) << shift
    shares, more = jnp.minimum(waiting, rounds), waiting > rounds
    shares += (more & (running_sum(more) <= size - shares.sum(dtype=jnp.int32))).astype(jnp.int32)
    row = iota((size,))
    env, turn = locate(running_sum(shares) - shares, row)
    turn = jnp.where(row < shares.sum(dtype=jnp.int32), turn, size)
    return shares, *_sorted(turn, env, size + 1, len(waiting))


def _sorted(major: Array, minor: Array, majors: int, minors: int) -> tuple[Array, Array]:
    """Sorts pairs. One array sorts several times as fast as two."""
    bits = (minors - 1).bit_length()
    if majors << bits > 2**31:
        return lax.sort((major, minor), num_keys=2)  # type: ignore[return-value]
    both = lax.sort(major << bits | minor, is_stable=False)
    return both >> bits, both & (2**bits - 1)
