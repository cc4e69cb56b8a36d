"""Whole episodes, laid end to end."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay import _arguments, _xla
from jaxreplay._arrays import random
from jaxreplay._arrays.indexing import (
    iota,
    locate_by_starts,
    running_max,
    running_sum,
    signed,
    take,
    unsigned,
)
from jaxreplay._schema import Schema
from jaxreplay._step import PyTree, StepId, moved, run_from
from jaxreplay.custom import Reader, Rows, Rule, View


class Tape(View):
    """Whole episodes, drawn independently and concatenated to a fixed length: `[B, length, ...]`.

    There is no padding; `Sample.first` marks the resets. The anchor is the tape's first step. It
    takes no sampler but `Uniform`, and `read` and `epoch` refuse it.

    Attributes:
        length: Steps in a tape.

    Examples:
        >>> from jaxreplay import Buffer, Step
        >>> buffer = Buffer(8, view=Tape(5))
        >>> steps = Step(obs=[10, 11], terminated=[False, True])
        >>> state = buffer.extend(buffer.init(Step(obs=0)), steps)
        >>> buffer.sample(state, jax.random.key(0), 1).data.obs.tolist()
        [[10, 11, 10, 11, 10]]
    """

    length: int

    saved_name = "Tape"

    def __post_init__(self) -> None:
        self._validate(_arguments.integer, "length")

    def rule(self) -> Rule:
        return Rule(first_only=True, finished_only=True, lookahead="episode")

    def check(self, example: PyTree) -> None:
        Schema.of(example).require("Tape", "obs")

    def rows(self, reader: Reader, anchor: StepId) -> Rows:
        key = reader.key()
        length = self.length

        def clipped(steps: Array) -> Array:
            """Where there is no episode, the tape counts as full. The buffer masks it."""
            return jnp.where(steps > 0, jnp.minimum(steps, length), length)

        def extended(key: Array, most: int, tape: _Tape) -> _Tape:
            start, steps = reader.draw_episodes(key, (len(anchor.env), most))
            return jax.vmap(_lay)(*tape, start, clipped(steps))

        def more(carry: tuple[_Tape, Array]) -> tuple[_Tape, Array]:
            tape, index = carry
            return extended(random.fold_in(key, index), max(32, length // 16), tape), index + 1

        def in_rounds(tape: _Tape) -> _Tape:
            return lax.while_loop(lambda c: (c[0][1] < length).any(), more, (tape, jnp.int32(0)))[0]

        # A tape may need `length` episodes, but mostly needs few.
        start = run_from(anchor, length), clipped(reader.steps_after(anchor) + 1)
        tape, _ = _xla.as_needed(in_rounds, lambda tape: extended(key, length, tape), start)
        return reader.at(tape).replace(mask=True)


_Tape = tuple[StepId, Array]
"""`[B, length]` ids, and how many of each row's are filled."""


def _lay(tape: StepId, filled: Array, start: StepId, steps: Array) -> tuple[StepId, Array]:
    """Lays episodes of the given starts and lengths behind the `filled` steps of one tape."""
    length = len(tape.env)
    ends = jnp.minimum(unsigned(filled + running_sum(steps)), length)
    # If the sum can wrap around, it has reached the tape's end before it does.
    ends = signed(running_max(ends) if (len(steps) + 1) * length >= 2**32 else ends)
    t = iota((length,))
    episode, offset = locate_by_starts(jnp.concatenate([filled[None], ends[:-1]]), t)
    laid = moved(StepId(take(start.env, episode), take(start.step, episode)), offset)
    return jax.tree.map(lambda old, new: jnp.where(t < filled, old, new), tape, laid), ends[-1]
