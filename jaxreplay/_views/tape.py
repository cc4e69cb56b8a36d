"""Whole episodes, laid end to end."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay import _arguments
from jaxreplay._arrays.indexing import (
    iota,
    locate,
    running_max,
    running_sum,
    signed,
    take,
    unsigned,
)
from jaxreplay._arrays.random import Random
from jaxreplay._drawing import uniform
from jaxreplay._step import StepId, moved, run_from
from jaxreplay._store.reader import Reader
from jaxreplay._store.rule import WHOLE_EPISODES, Rule
from jaxreplay._store.schema import Schema
from jaxreplay._views.view import Expansion, Setting, View
from jaxreplay._xla import vary_like


@dataclasses.dataclass(frozen=True, repr=False)
class Tape(View):
    """Whole episodes, drawn independently, laid end to end and cut: `[B, length, ...]`.

    There is no padding; `Sample.first` marks the resets. The anchor is the tape's first step. It
    takes no priorities, and `read` and `epoch` refuse it.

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

    def __post_init__(self) -> None:
        self._set(length=_arguments.integer("length", self.length))

    @property
    def _uses_episode_index(self) -> bool:
        return True

    def _check(self, setting: Setting) -> None:
        setting.refuse_full_stacks(self)
        if setting.prioritised:
            raise ValueError(
                "Tape takes no priorities. Drop priority, or declare another view before it."
            )

    def _check_readable(self, method: str) -> None:
        raise ValueError(
            f"{method} does not serve Tape, whose rows join many episodes. Use sample, or pass "
            "view=Steps() or a declared Episodes view."
        )

    def _rule(self, schema: Schema) -> Rule:
        schema.require("Tape", "obs")
        return WHOLE_EPISODES

    def _expand(self, reader: Reader, anchor: StepId, random: Random) -> Expansion:
        episodes = reader.episodes

        def draw(random: Random, most: int, tape: StepId, filled: Array) -> tuple[StepId, Array]:
            env, rank = uniform.draw(episodes.span, random, (len(filled), most))
            start = episodes.select(env, rank)
            steps = signed(reader.episode_stop(env, rank + 1) - start.step)
            return jax.vmap(_lay)(tape, filled, start, steps)

        def in_rounds(tape: StepId, filled: Array) -> StepId:
            def more(carry: tuple[StepId, Array, Array]) -> tuple[StepId, Array, Array]:
                tape, filled, turn = carry
                return *draw(
                    random.branch(turn), max(32, self.length // 16), tape, filled
                ), turn + 1

            start = (tape, filled, jnp.int32(0))
            return lax.while_loop(lambda carry: carry[1].min() < self.length, more, start)[0]

        def at_once(tape: StepId, filled: Array) -> StepId:
            return draw(random, self.length, tape, filled)[0]

        first = jnp.minimum(reader.steps_after(anchor) + 1, self.length)
        # Without an anchor there is nothing to lay, and the caller masks the row.
        filled = jnp.where(episodes.span.count.any(), first, self.length)
        start = vary_like((run_from(anchor, self.length), filled), anchor, filled)
        # A tape may need `length` episodes but mostly needs few. A GPU would wait for the host
        # after each round, and draws them all as fast.
        tape = lax.platform_dependent(*start, cpu=in_rounds, default=at_once)
        row = reader.row(tape)
        return Expansion(reader.steps(row), row)


def _lay(tape: StepId, filled: Array, start: StepId, steps: Array) -> tuple[StepId, Array]:
    """Lays episodes of the given starts and lengths behind the `filled` steps of one tape."""
    length = len(tape.env)
    ends = jnp.minimum(unsigned(filled + running_sum(jnp.minimum(steps, length))), length)
    # If the sum can wrap around, it has reached the tape's end before it does.
    ends = signed(running_max(ends) if (len(steps) + 1) * length >= 2**32 else ends)
    t = iota((length,))
    episode, offset = locate(jnp.concatenate([filled[None], ends[:-1]]), t)
    laid = moved(StepId(take(start.env, episode), take(start.step, episode)), offset)
    return jax.tree.map(lambda old, new: jnp.where(t < filled, old, new), tape, laid), ends[-1]
