"""What comes out of a buffer."""

from collections.abc import Callable
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay import _arguments
from jaxreplay._step import PyTree, StepId, valid_where

Data = TypeVar("Data")


class Rows(NamedTuple):
    """What a `Reader` gives and a view returns: the fields of a `Sample` that come from steps.

    `data` may hold more `Rows`, of other shapes, such as a `[B, L]` history beside a `[B]` step.
    Each is masked by its own `mask` and by the outer one.

    Attributes:
        data: A pytree whose leaves have the shape of `timestep` in front.
        mask: Like `timestep`, false on padding; or `True` if there is none.
        id: Like `timestep`.
        timestep: `[B]` or `[B, L]`. Each step's position in its episode.
        return_to_go: If the buffer has it.

    Examples:
        >>> rows = Rows(data=jnp.ones(2), mask=True, id=None, timestep=jnp.zeros(2, jnp.int32))
        >>> rows.replace(data={"goal": rows.data}).data["goal"].shape
        (2,)
    """

    data: PyTree
    mask: Any
    id: StepId
    timestep: jax.Array
    return_to_go: jax.Array | None = None

    def replace(self, **fields: Any) -> "Rows":
        """Returns a copy with the given fields changed."""
        return self._replace(**fields)


def is_rows(node: Any) -> bool:
    return isinstance(node, Rows)


def map_ids(fn: Callable[[StepId], StepId], rows: Any) -> Any:
    """Changes every id of a `Sample` or of `Rows`, but none that is stored data."""
    data = jax.tree.map(lambda x: map_ids(fn, x) if is_rows(x) else x, rows.data, is_leaf=is_rows)
    rows = rows._replace(data=data, id=fn(rows.id))
    return rows if is_rows(rows) else rows._replace(anchor=fn(rows.anchor))


class Sample(NamedTuple, Generic[Data]):
    """A batch of `B` rows, each one step, one transition, or a sequence of `L` steps.

    Attributes:
        data: `[B, ...]` or `[B, L, ...]`. A `Step`, a `Transition` or the plain item.
        mask: `[B]` or `[B, L]`. False on padding, where `data` is zeros.
        id: Like `mask`. The `StepId` of each step; invalid on padding.
        timestep: Like `mask`. Each step's position in its episode.
        anchor: `[B]`. The `StepId` that was drawn, for `Buffer.update_priorities`.
        probability: `[B]`. The chance of drawing that anchor.
        weight: `[B]`. The importance weight: 1 without priorities, 0 where nothing was drawn.
        return_to_go: Like `data.reward`, if the buffer has `return_to_go`.

    Examples:
        >>> from jaxreplay import Buffer, Windows
        >>> buffer = Buffer(8, view=Windows(4, episodes="pad"))
        >>> batch = buffer.sample(buffer.add(buffer.init(0), 7), jax.random.key(0), 1)
        >>> batch.data.tolist(), batch.first.tolist(), float(batch.density)
        ([[7, 0, 0, 0]], [[True, False, False, False]], 0.25)
        >>> batch.time_major().data.shape
        (4, 1)
    """

    data: Data
    mask: jax.Array
    id: StepId
    timestep: jax.Array
    anchor: StepId
    probability: jax.Array
    weight: jax.Array
    return_to_go: jax.Array | None = None

    @property
    def first(self) -> jax.Array:
        """Like `mask`. True at the first step of an episode."""
        return self.mask & (self.timestep == 0)

    @property
    def density(self) -> jax.Array:
        """`[]`. The share of the batch that is not padding."""
        return self.mask.mean()

    def time_major(self) -> "Sample[Data]":
        """Swaps the batch and time axes, to `[L, B, ...]`. Fields of shape `[B]` stay.

        Nested `Rows`, as `Chunks` gives, are swapped too.
        """
        if not _has_time_axis(self):
            raise ValueError(
                f"time_major needs a time axis, but mask has shape {self.mask.shape}. "
                "Sample with Windows, Episodes or Tape."
            )
        return _time_major(self)

    def __repr__(self) -> str:
        lines = [f"  {name}: {_arguments.described(x)}" for name, x in _named(self).items()]
        return "\n".join(["Sample(", *lines, ")"])


def _has_time_axis(rows: Any) -> bool:
    nested = filter(is_rows, jax.tree.leaves(rows.data, is_rows))
    return rows.mask.ndim > 1 or any(map(_has_time_axis, nested))


def _time_major(rows: Any) -> Any:
    if rows.mask.ndim > 1:
        timed = {name: getattr(rows, name) for name in Rows._fields}
        return rows._replace(**jax.tree.map(lambda x: x.swapaxes(0, 1), timed))
    data = jax.tree.map(lambda x: _time_major(x) if is_rows(x) else x, rows.data, is_leaf=is_rows)
    return rows._replace(data=data)


def _named(sample: Sample) -> dict[str, Any]:
    return {jax.tree_util.keystr(path)[1:]: x for path, x in jax.tree.leaves_with_path(sample)}


def mix(
    *samples: Sample[Data], keep_ids: int | Literal["all"] | None = 0
) -> tuple[Sample[Data], jax.Array]:
    """Interleaves samples evenly, so that any slice of the result has their proportions.

    Args:
        *samples: Samples of one structure, with `B0`, `B1`, ... rows.
        keep_ids: The position of the one sample whose ids stay valid, or `None` for none. The
            other rows then cannot update the wrong buffer. `"all"` is for samples of one state.

    Returns:
        The sample of `B0 + B1 + ...` rows, and for each row the position of its source.

    Examples:
        >>> from jaxreplay import Buffer
        >>> buffer, key = Buffer(8), jax.random.key(0)
        >>> online, offline = (buffer.add(buffer.init(0), item) for item in (10, 20))
        >>> batch, source = mix(buffer.sample(online, key, 2), buffer.sample(offline, key, 2))
        >>> batch.data.tolist(), source.tolist(), batch.anchor.env.tolist()
        ([10, 20, 10, 20], [0, 1, 0, 1], [0, -1, 0, -1])
    """
    if not samples or not all(isinstance(sample, Sample) for sample in samples):
        raise TypeError("mix takes one or more samples as separate arguments: mix(a, b).")
    if isinstance(keep_ids, str):
        _arguments.choice("keep_ids", keep_ids, (*range(len(samples)), "all", None))
    elif keep_ids is not None and _arguments.integer("keep_ids", keep_ids, 0) >= len(samples):
        raise ValueError(f'keep_ids must be below {len(samples)}, "all" or None; got {keep_ids}.')
    for position, sample in enumerate(samples):
        _check_alike(samples[0], sample, position)

    sizes = [len(sample.mask) for sample in samples]
    order = np.argsort(np.concatenate([(np.arange(n) + 0.5) / n for n in sizes]), kind="stable")
    source = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)[order]
    parts = [x if keep_ids in (i, "all") else map_ids(_invalid, x) for i, x in enumerate(samples)]
    return jax.tree.map(lambda *xs: jnp.concatenate(xs)[order], *parts), jnp.asarray(source)


def _invalid(id: StepId) -> StepId:
    return valid_where(jnp.zeros(id.env.shape, bool), id)


def _check_alike(first: Sample, other: Sample, position: int) -> None:
    def rows(sample: Sample) -> dict[str, str]:
        return {name: f"{x.dtype}{list(x.shape[1:])}" for name, x in _named(sample).items()}

    expected, got = rows(first), rows(other)
    for path in expected | got:
        if expected.get(path) != got.get(path):
            raise ValueError(
                f"mix: a row of {path} is {expected.get(path, 'missing')} in sample 0 but "
                f"{got.get(path, 'missing')} in sample {position}. Give the buffers the same "
                "example, view and return_to_go."
            )
