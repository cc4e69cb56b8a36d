"""Chosen leaves at chosen offsets from the anchor."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from jaxreplay import _arguments
from jaxreplay._arrays.indexing import align, count
from jaxreplay._schema import subtrees, unknown_path
from jaxreplay._step import PyTree, Step, StepId, around, moved
from jaxreplay.custom import Reader, Rows, Rule, View


class Chunks(View):
    """For each path, the steps at its own offsets from the anchor, such as 2 images and 16 actions.

    `data` is a dict with the keys of `offsets`. Each value is a `Rows` with its own `data` and
    `mask`: `[B, len(offsets), ...]`, or `[B, ...]` for an int. Nothing else is read.

    Attributes:
        offsets: Maps paths, such as `"obs/pixels"`, to an int or to any ints. A plain item that is
            one array has the path `"item"`. Steps outside the stored part of the anchor's episode
            are padding.
        after: Anchors are the steps that have this many later steps in their episode.
        fill: Padding has the `data` of the nearest real step (`"edge"`), or zeros (`"zero"`).

    Examples:
        >>> buffer = Buffer(8, view=Chunks({"obs": 0, "action": range(3)}))
        >>> state = buffer.extend(buffer.init(Step(0, 0)), Step([10, 11, 12], [20, 21, 22]))
        >>> data = buffer.read(state, StepId(env=[0], step=[1])).data
        >>> data["obs"].data.tolist(), data["action"].data.tolist(), data["action"].mask.tolist()
        ([11], [[21, 22, 22]], [[True, True, False]])
    """

    offsets: Mapping[str, int | Iterable[int]] | tuple[Any, ...]
    _: dataclasses.KW_ONLY
    after: int = 0
    fill: Literal["edge", "zero"] = "edge"

    saved_name = "Chunks"

    def __post_init__(self) -> None:
        self._validate(_as_pairs, "offsets")
        self._validate(_arguments.integer, "after", minimum=0)
        _arguments.choice("fill", self.fill, ("edge", "zero"))

    def __repr__(self) -> str:
        return super().__repr__().replace(repr(self.offsets), repr(dict(self.offsets)))

    @property
    def _all_offsets(self) -> np.ndarray:
        return np.hstack([0, *dict(self.offsets).values()])

    @property
    def before(self) -> int:
        return -int(self._all_offsets.min())

    @property
    def _lookahead(self) -> int:
        return max(int(self._all_offsets.max()), self.after)

    def rule(self) -> Rule:
        return Rule(after=self.after, lookahead=self._lookahead)

    def check(self, example: PyTree) -> None:
        if isinstance(example, Step):  # These two are read whether or not they were given.
            example = example.replace(terminated=False, truncated=False)
        known = _by_path(example)
        for path in sorted(dict(self.offsets).keys() - known.keys()):
            raise unknown_path("The offsets of Chunks", path, list(known))

    def rows(self, reader: Reader, anchor: StepId) -> Rows:
        before, after = (min(x, reader.capacity) for x in (self.before, self._lookahead))
        # Every anchor has `self.after` later steps, so only others need looking for.
        unknown = after if after > self.after else 0
        real = reader.run(anchor, -before, before + 1 + unknown, fields=()).mask
        first = -count(real[:, :before], 1)
        last = count(real[:, before + 1 :], 1) if unknown else jnp.full_like(first, after)

        def chunk(path: str, offsets: Any) -> Rows:
            wanted = jnp.asarray(offsets, jnp.int32)[None]
            nearest = jnp.clip(wanted, align(first, wanted), align(last, wanted))
            id = around(anchor, nearest) if wanted.ndim > 1 else moved(anchor, nearest)
            rows = reader.at(id, [path.partition("/")[0]])
            return rows.replace(data=_by_path(rows.data)[path], mask=nearest == wanted)

        data = {path: chunk(path, offsets) for path, offsets in dict(self.offsets).items()}
        return reader.at(anchor, ()).replace(data=data, mask=True)

    @property
    def zeroes_padding(self) -> bool:
        return self.fill == "zero"


def _by_path(step: PyTree) -> dict[str, PyTree]:
    return dict(subtrees(step)) or {"item": step}


def _as_pairs(name: str, given: Any) -> tuple[tuple[str, Any], ...]:
    """A dict has no hash."""
    given = (
        dict(given) if isinstance(given, tuple) and all(type(x) is tuple for x in given) else given
    )
    if not (isinstance(given, Mapping) and given and all(isinstance(x, str) for x in given)):
        example = '{"obs": [-1, 0], "action": range(16)}'
        raise TypeError(f"{name} must map paths to offsets, as in {example}; got {given!r}.")

    def checked(path: str, value: Any) -> Any:
        label = f"{name}[{path!r}]"
        if not np.iterable(value):
            return _arguments.integer(label, value, -_arguments.INT32_MAX)
        if not (
            offsets := tuple(_arguments.integer(label, x, -_arguments.INT32_MAX) for x in value)
        ):
            raise ValueError(f"{label} is empty. Give at least one offset, or leave the path out.")
        return offsets

    return tuple((path, checked(path, given[path])) for path in sorted(given))
