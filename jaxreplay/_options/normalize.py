"""Running observation statistics."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay import _arguments
from jaxreplay._arrays.indexing import count, unsigned
from jaxreplay._arrays.moments import Moments
from jaxreplay._arrays.returns import float_dtype
from jaxreplay._config import Config
from jaxreplay._options.frames import Frames
from jaxreplay._step import PyTree
from jaxreplay._store.casting import Leaf, is_float
from jaxreplay._store.schema import Field, Schema

ObsMoments = tuple[Moments | None, ...]
"""One entry for each leaf of `obs`; `None` where it is not a float."""


@dataclasses.dataclass(frozen=True, repr=False)
class Normalize(Config):
    """Normalises sampled observations by the mean and deviation of every `obs` ever added.

    Only float leaves change. Storage and `Buffer.contents` stay raw. A leaf that holds NaN, an
    infinity or a number whose square overflows is stored, but left out of the statistics and
    counted in `Stats.ignored_observations`.

    Attributes:
        min_std: The standard deviation is clipped to at least this.
        max_std: And to at most this, which may be infinite.

    Examples:
        >>> from jaxreplay import Buffer, Step
        >>> buffer = Buffer(8, normalize=Normalize())
        >>> state = buffer.extend(buffer.init(Step(obs=0.0)), Step(obs=[1.0, 3.0, 5.0]))
        >>> buffer.read(state, buffer.contents(state).id).data.obs[:3].tolist()
        [-1.0, 0.0, 1.0]
    """

    min_std: float = 0.1
    max_std: float = 10.0

    def __post_init__(self) -> None:
        self._set(min_std=_arguments.number("min_std", self.min_std))
        if self.min_std == 0:
            raise ValueError("min_std must be above 0, or a constant observation divides by zero.")
        if self.max_std != math.inf:
            self._set(max_std=_arguments.number("max_std", self.max_std, low=self.min_std))

    def _stats(self, moments: Moments | None, leaf: Leaf) -> tuple[Array, Array]:
        if moments is None:
            return jnp.zeros(leaf.shape, jnp.float32), jnp.ones(leaf.shape, jnp.float32)
        std = jnp.clip(moments.std(), self.min_std, self.max_std)
        return moments.mean.value[0], jnp.where(moments.count.value[0] > 0, std, 1)


def apply(
    stats: tuple[PyTree, PyTree], schema: Schema, frames: Frames | None, obs: PyTree
) -> PyTree:
    """Normalises frames or stacks of them, behind any batch axes, by a mean and deviation."""
    field, leaves = schema.fields["obs"], []
    for name, leaf, x, mean, std in zip(
        schema.names("obs"),
        field.leaves,
        field.flatten("obs", obs),
        *map(jax.tree.leaves, stats),
        strict=True,
    ):
        if is_float(leaf):
            x = jnp.asarray(x, mean.dtype)
            shape = _shape_against(name, x.shape, leaf, frames)
            x = ((x - mean.reshape(shape)) / std.reshape(shape)).astype(leaf.dtype)
        leaves.append(x)
    return field.treedef.unflatten(leaves)


def _shape_against(
    name: str, shape: tuple[int, ...], leaf: Leaf, frames: Frames | None
) -> tuple[int, ...]:
    """The shape in which one frame's statistics broadcast against `shape`."""
    candidates = [(leaf.shape, leaf.shape)]
    if frames and frames.stack:
        candidates.insert(
            0, (frames._shape(leaf.shape, frames.stack), frames._shape(leaf.shape, 1))
        )
    for ending, stats in candidates:
        if len(shape) >= len(ending) and shape[len(shape) - len(ending) :] == ending:
            return (1,) * (len(shape) - len(ending)) + stats
    raise ValueError(f"{name} has shape {shape}, expected batch axes and then {candidates[0][0]}.")


def no_moments(field: Field) -> ObsMoments:
    if not any(is_float(leaf) for leaf in field.leaves):
        raise ValueError(
            f"normalize changes float leaves only, but obs is {jax.tree.map(str, field.tree)}. "
            "Give init a float example, or drop normalize."
        )
    return tuple(
        Moments.zeros(leaf.shape, float_dtype(leaf)) if is_float(leaf) else None
        for leaf in field.leaves
    )


def observe(moments: ObsMoments, obs: PyTree, live: Array) -> tuple[ObsMoments, Array]:
    """Takes in the `live` ones of `[T, E]` observations, and counts those with a leaf left out."""
    live, merged = live.ravel(), []
    sound = live
    for own, x in zip(moments, jax.tree.leaves(obs), strict=True):
        if own is not None:
            x = x.reshape(live.size, *x.shape[2:]).astype(own.mean.value.dtype)
            usable = jnp.abs(x) < math.sqrt(jnp.finfo(x.dtype).max) / 4
            usable = live & usable.all(tuple(range(1, x.ndim)))
            own, sound = own.merge(Moments.of(x, usable)), sound & usable
        merged.append(own)
    return tuple(merged), unsigned(count(live & ~sound))
