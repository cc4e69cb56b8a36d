"""The protocol of views, and the masking of their rows."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import keystr

from jaxreplay._arrays.indexing import align, clear_unless, zero_unless
from jaxreplay._config import Config
from jaxreplay._sample import Rows, is_rows
from jaxreplay._step import PyTree, StepId, valid_where
from jaxreplay._store import Rule
from jaxreplay.custom._reader import Reader


class View(Config, abc.ABC):
    """Says which steps are anchors, and what row an anchor becomes.

    A subclass is a frozen dataclass of its annotated fields. It defines `rule` and `rows`.

    Examples:
        >>> from jaxreplay import Buffer, Step
        >>> class Starts(View):
        ...     def rule(self):
        ...         return Rule(first_only=True)
        ...     def rows(self, reader, anchor):
        ...         return reader.at(anchor)
        >>> buffer = Buffer(8, view=Starts())
        >>> state = buffer.extend(buffer.init(Step(obs=0)), Step(obs=[10, 11, 12]))
        >>> buffer.sample(state, jax.random.key(0), 2).data.obs.tolist()
        [10, 10]
    """

    saved_name: ClassVar[str]
    """The view's name in saves, by default its class's. A sampler's state loads only under it."""

    @abc.abstractmethod
    def rule(self) -> Rule:
        """Which steps are anchors."""

    @abc.abstractmethod
    def rows(self, reader: Reader, anchor: StepId) -> Rows:
        """What `[B]` anchors become. The buffer masks the rows of those that are invalid."""

    def check(self, example: PyTree) -> None:
        """Raises if the view cannot serve steps like `example`, made of `ShapeDtypeStruct`s."""

    @property
    def zeroes_padding(self) -> bool:
        """Whether `data` is zeroed where `mask` is false. A row with no anchor always is."""
        return True


def mask_rows(
    view: View | None, rows: Rows, valid: Array, name: str = "rows", done: Sequence[Array] = ()
) -> Rows:
    """Zeroes padding and rows that are not `valid`. Refuses shapes that would only broadcast.

    The leaves in `done` are already zero in those rows.
    """
    if not is_rows(rows):
        raise TypeError(f"{view!r}.rows must return Rows, as the reader does; got {type(rows)}.")
    shape = rows.timestep.shape
    leading = [("timestep", shape[: valid.ndim], valid.shape), ("id", rows.id.env.shape, shape)]
    leading += [] if rows.mask is True else [("mask", jnp.shape(rows.mask), shape)]
    values = rows.replace(mask=None, id=None, timestep=None)._asdict()
    for path, x in jax.tree.leaves_with_path(values, is_rows):
        got = jnp.shape(x.timestep if is_rows(x) else x)
        leading.append((path[0].key + keystr(path[1:]), got[: len(shape)], shape))
    for leaf, got, wanted in leading:
        if got != wanted:
            raise ValueError(
                f"{view!r}: {name}.{leaf} starts with the shape {got}, expected {wanted}. To mix "
                "shapes, return Rows of shape [B], and put the longer Rows, whole, in their data."
            )
    valid = jnp.broadcast_to(align(valid, rows.timestep), shape)
    mask = valid & jnp.asarray(rows.mask, bool)
    kept = mask if view is None or view.zeroes_padding else valid

    def cleared(path: Any, x: Any) -> Any:
        if is_rows(x):
            return mask_rows(view, x, mask, f"{name}.data{keystr(path)}")
        is_done = rows.mask is True and any(x is leaf for leaf in done)
        return x if is_done else clear_unless(kept, jnp.asarray(x))

    data = jax.tree.map_with_path(cleared, rows.data, is_leaf=is_rows)
    returns = clear_unless(kept, rows.return_to_go)
    return Rows(data, mask, valid_where(mask, rows.id), zero_unless(mask, rows.timestep), returns)
