"""Runs of consecutive steps."""

import dataclasses
from typing import Literal

import jax.numpy as jnp

from jaxreplay import _arguments
from jaxreplay._arrays.indexing import count, iota
from jaxreplay._step import StepId, around
from jaxreplay.custom import Reader, Rows, Rule, View


class Windows(View):
    """Consecutive steps of one env: `[B, before + length, ...]`. The anchor is at index `before`.

    Attributes:
        length: Steps in a window, from the anchor on.
        episodes: `"within"` draws full windows inside one episode. `"cross"` draws full windows of
            the stream, with `Sample.first` at the resets. `"pad"` starts one at every step, and
            pads it after the episode's end or the newest step.
        stride: Keeps the anchors whose timestep (for `"cross"`, `id.step`) is a multiple of this.
        include_last: With `"within"`, false leaves out windows that contain an episode's last step.
        before: Earlier steps to put in front, for burn-in or history. They do not change which
            steps are anchors. One is padding if it is not stored, lacks a full stack of frames or,
            except with `"cross"`, comes before the anchor's episode.
        fill: Padding has zeros (`"zero"`), or the `data` and `return_to_go` of the row's nearest
            real step (`"edge"`). Its `mask` is false either way.

    Examples:
        >>> import jax
        >>> from jaxreplay import Buffer
        >>> buffer = Buffer(8, view=Windows(3))
        >>> state = buffer.extend(buffer.init(0), [10, 11, 12])
        >>> buffer.sample(state, jax.random.key(0), 1).data.tolist()
        [[10, 11, 12]]
        >>> view = Windows(1, before=2, fill="edge")
        >>> batch = buffer.read(state, StepId(env=[0], step=[1]), view=view)
        >>> batch.data.tolist(), batch.mask.tolist()
        ([[10, 10, 11]], [[False, True, True]])
    """

    length: int
    _: dataclasses.KW_ONLY
    episodes: Literal["within", "cross", "pad"] = "within"
    stride: int = 1
    include_last: bool = True
    before: int = 0
    fill: Literal["zero", "edge"] = "zero"

    saved_name = "Windows"

    def __post_init__(self) -> None:
        _arguments.choice("episodes", self.episodes, ("within", "cross", "pad"))
        _arguments.choice("fill", self.fill, ("zero", "edge"))
        self._validate(_arguments.integer, "length", "stride")
        self._validate(_arguments.integer, "before", minimum=0)
        self._validate(_arguments.boolean, "include_last")
        if not self.include_last and self.episodes != "within":
            raise ValueError(f'include_last=False needs episodes="within", got "{self.episodes}".')

    def rule(self) -> Rule:
        return Rule(
            after=0 if self.episodes == "pad" else self.length - 1,
            within_episode=self.episodes != "cross",
            stride=self.stride,
            include_last=self.include_last,
            lookahead=self.length - 1,
        )

    def rows(self, reader: Reader, anchor: StepId) -> Rows:
        run = anchor, -self.before, self.before + self.length
        within = self.episodes != "cross"
        if not self.before and self.episodes != "pad":
            return reader.run(*run).replace(mask=True)
        if self.fill == "zero":
            return reader.run(*run, within_episode=within)
        real = reader.run(*run, fields=(), within_episode=within)
        first = -count(real.mask[:, : self.before], 1)[:, None]
        last = first + count(real.mask, 1)[:, None] - 1
        offset = jnp.clip(iota(real.mask.shape, 1) - self.before, first, last)
        return reader.at(around(anchor, offset)).replace(mask=real.mask)

    @property
    def zeroes_padding(self) -> bool:
        return self.fill == "zero"
