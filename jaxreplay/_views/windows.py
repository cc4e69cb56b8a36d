"""Runs of consecutive steps."""

import dataclasses
from typing import Literal

from jaxreplay import _arguments
from jaxreplay._arrays.indexing import iota
from jaxreplay._arrays.random import Random
from jaxreplay._step import StepId, run_from
from jaxreplay._store.reader import Reader
from jaxreplay._store.rule import Rule
from jaxreplay._store.schema import Schema
from jaxreplay._views.view import Expansion, Setting, View


@dataclasses.dataclass(frozen=True, repr=False)
class Windows(View):
    """`length` consecutive steps of one env: `[B, length, ...]`. The anchor is the first.

    Attributes:
        length: Steps in a window.
        episodes: `"within"` draws full windows inside one episode. `"cross"` draws full windows of
            the stream, with `Sample.first` at the resets. `"pad"` starts one at every step, and
            pads it after the episode's end or the newest step.
        stride: Keeps the anchors whose timestep (for `"cross"`, `id.step`) is a multiple of this.
        include_last: With `"within"`, false leaves out windows that hold an episode's last step.

    Examples:
        >>> import jax
        >>> from jaxreplay import Buffer
        >>> buffer = Buffer(8, view=Windows(3))
        >>> state = buffer.extend(buffer.init(0), [10, 11, 12])
        >>> buffer.sample(state, jax.random.key(0), 1).data.tolist()
        [[10, 11, 12]]
    """

    length: int
    _: dataclasses.KW_ONLY
    episodes: Literal["within", "cross", "pad"] = "within"
    stride: int = 1
    include_last: bool = True

    def __post_init__(self) -> None:
        _arguments.choice("episodes", self.episodes, ("within", "cross", "pad"))
        self._set(
            length=_arguments.integer("length", self.length),
            stride=_arguments.integer("stride", self.stride),
            include_last=_arguments.boolean("include_last", self.include_last),
        )
        if not self.include_last and self.episodes != "within":
            raise ValueError(f'include_last=False needs episodes="within", got "{self.episodes}".')

    def _steps_held_whole(self, history: int) -> int:
        return 1 if self.episodes == "pad" else self.length + history

    def _check(self, setting: Setting) -> None:
        if self.episodes == "cross":
            setting.refuse_full_stacks(self)
        if self.episodes != "pad" and self.length > setting.capacity:
            raise ValueError(
                f"{self!r} is longer than the {setting.capacity} steps that each env holds. Raise "
                'capacity, lower length, or use episodes="pad".'
            )

    def _rule(self, schema: Schema) -> Rule:
        return Rule(
            lag=0 if self.episodes == "pad" else self.length - 1,
            within_episode=self.episodes != "cross",
            stride=self.stride,
            skip_terminated=not self.include_last,
            skip_truncated=not self.include_last,
        )

    def _expand(self, reader: Reader, anchor: StepId, random: Random) -> Expansion:
        row = reader.row(run_from(anchor, self.length))
        if self.episodes != "pad":
            return Expansion(reader.steps(row), row)
        return Expansion(
            reader.steps(row), row, reader.continues(row, iota(row["id"].env.shape, 1))
        )
