"""Running observation statistics."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay import _arguments
from jaxreplay._arrays.indexing import count, unsigned
from jaxreplay._arrays.moments import Moments
from jaxreplay._arrays.returns import float_dtype
from jaxreplay._config import Config
from jaxreplay._schema import Leaf, Schema, cast, is_float, leaf_of
from jaxreplay._step import PyTree
from jaxreplay._store import Layout, Stacking


class Normalize(Config):
    """Normalizes sampled observations by the mean and deviation of every `obs` ever added.

    Only float leaves change. Storage and `Buffer.contents` stay raw. A leaf that holds NaN, an
    infinity or a number whose square overflows is stored, but left out of the statistics and
    counted in `Stats.ignored_observations`. With `Hindsight`, the desired goal is scaled by the
    statistics of the achieved goal, so that equal goals stay equal.

    Attributes:
        min_std: The standard deviation is clipped to at least this.
        max_std: And to at most this.
        skip: Paths inside `obs` to leave as they are, such as `"legal"` or `"sensors/mask"`.
        stats: `(mean, std)` to use in place of running statistics, each like `obs` or as
            `Buffer.obs_stats` gives them. They never change, so samples of buffers with equal
            `stats` can be mixed.

    Examples:
        >>> from jaxreplay import Buffer, Step
        >>> buffer = Buffer(8, normalize=Normalize())
        >>> state = buffer.extend(buffer.init(Step(obs=0.0)), Step(obs=[1.0, 3.0, 5.0]))
        >>> buffer.read(state, buffer.contents(state).id).data.obs[:3].tolist()
        [-1.0, 0.0, 1.0]
    """

    min_std: float = 1e-4
    max_std: float = math.inf
    skip: tuple[str, ...] = ()
    stats: tuple[PyTree, PyTree] | None = None

    def __post_init__(self) -> None:
        self._validate(_arguments.number, "min_std")
        self._validate(_arguments.several, "skip", kind=str, example='"legal"')
        if self.min_std == 0:
            raise ValueError("min_std must be above 0, or a constant observation divides by zero.")
        if self.max_std != math.inf:
            self._validate(_arguments.number, "max_std", low=self.min_std)
        self._validate(_mean_and_std, "stats")

    @functools.cached_property
    def _values(self) -> tuple[Any, ...]:
        """Arrays compare by value here, so that a `Buffer` stays hashable. Tracers have no hash."""
        leaves, structure = jax.tree.flatten(self.stats)
        arrays = [(x.shape, x.tobytes()) if isinstance(x, np.ndarray) else [id(x)] for x in leaves]
        return self.min_std, self.max_std, self.skip, structure, *arrays

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Normalize) and self._values == other._values

    def __hash__(self) -> int:
        return hash(self._values)


def _mean_and_std(name: str, stats: Any) -> tuple[PyTree, PyTree]:
    """Returns copies on the host, except for values that are traced."""
    if not (isinstance(stats, tuple | list) and len(stats) == 2):
        raise TypeError(f"{name} must be a pair (mean, std), as obs_stats gives; got {stats!r}.")

    def checked(path: Any, x: Any) -> Any:
        if isinstance(x, jax.core.Tracer):
            return x
        leaf_of(at := name + jax.tree_util.keystr(path), x)
        x = np.array(x, np.float64)
        if not np.isfinite(x).all() or (path[0].idx == 1 and (x < 0).any()):
            raise ValueError(f"{at} is {x}, but a mean must be finite, and a std also at least 0.")
        return x

    return jax.tree.map_with_path(checked, tuple(stats))


def fixed_mean_and_std(normalize: Normalize, layout: Layout) -> tuple[PyTree, PyTree]:
    """`normalize.stats` in the form of `obs_stats`. Raises if they do not fit `obs`."""
    obs = layout.schema.fields["obs"]

    def given(which: int, source: int) -> Array:
        name = f"Normalize.stats[{which}]{obs.suffixes[source]}"
        frame, added = obs.leaves[source], layout.given.fields["obs"].leaves[source]
        value = obs.find(normalize.stats[which], source) if normalize.stats else None
        shape = None if value is None or isinstance(value, dict) else leaf_of(name, value).shape
        if shape not in (frame.shape, added.shape):
            raise ValueError(
                f"{name} {'is no array' if shape is None else f'has shape {shape}'}, but "
                f"obs{obs.suffixes[source]} is {added}. Give a mean and a std that are each like "
                "obs, or add that leaf to skip."
            )
        return jnp.asarray(cast(name, value, (), Leaf(shape, float_dtype(frame))))

    def of(source: int) -> tuple[Array, Array]:
        return given(0, source), jnp.clip(given(1, source), normalize.min_std, normalize.max_std)

    return _for_each_leaf(layout, of)


def _for_each_leaf(
    layout: Layout, of: Callable[[int], tuple[Array, Array]]
) -> tuple[PyTree, PyTree]:
    """The mean and deviation of `obs`, given `of(source)`. Other leaves get 0 and 1."""
    obs = layout.schema.fields["obs"]
    pairs = [
        of(source) if source >= 0 else (jnp.zeros(x.shape, "f4"), jnp.ones(x.shape, "f4"))
        for source, x in zip(layout.scale_sources, obs.leaves, strict=True)
    ]
    mean, std = map(obs.treedef.unflatten, zip(*pairs, strict=True))
    return mean, std


def scale_sources(
    normalize: Normalize, schema: Schema, goals: list[tuple[Any, Any]]
) -> tuple[int, ...]:
    """`Layout.scale_sources`, given the keys of each `Hindsight`'s achieved and desired goal."""
    obs = schema.fields["obs"]
    skipped = obs.under("skip", normalize.skip)
    own = [i if is_float(leaf) and not skipped[i] else -1 for i, leaf in enumerate(obs.leaves)]
    if max(own) < 0:
        why = f"obs is {jax.tree.map(str, obs.tree)}{', and skip has the floats' * any(skipped)}"
        fix = "Give init a float example, or drop normalize."
        raise ValueError(f"normalize changes float leaves only, but {why}. {fix}")

    positions = obs.treedef.unflatten(range(len(own)))
    pairs = [
        (*keys, *pair)
        for keys in goals
        for pair in zip(*(jax.tree.leaves(positions[key]) for key in keys), strict=True)
    ]
    sources = list(own)
    for achieved, desired, source, target in pairs:
        if (own[source] < 0) != (own[target] < 0):
            raise ValueError(
                f"skip has only one of the goals {achieved!r} and {desired!r}, which "
                "Hindsight needs on one scale. Skip both or neither."
            )
        sources[target] = own[source]
    for _, desired, source, target in pairs:
        if sources[source] != sources[target]:
            raise ValueError(
                f"The views put several achieved goals in place of {desired!r}, so Normalize "
                "has no one scale for it. Add the goals to its skip."
            )
    return tuple(sources)


class ObsStatistics(NamedTuple):
    moments: tuple[Moments | None, ...]
    """For each leaf of `obs`; `None` if it is not normalized."""
    ignored: Array
    """`[1]`. How many observations had a leaf that was left out."""

    @staticmethod
    def zeros(layout: Layout) -> "ObsStatistics":
        leaves = zip(layout.schema.fields["obs"].leaves, layout.scale_sources, strict=True)
        moments = [Moments.zeros(x.shape, float_dtype(x)) if i >= 0 else None for x, i in leaves]
        return ObsStatistics(tuple(moments), jnp.zeros(1, jnp.uint32))

    def update(self, obs: PyTree, mask: Array) -> "ObsStatistics":
        """Takes in the `[T, E]` observations in `mask`."""
        all_usable = mask = mask.ravel()
        merged = []
        for moments, x in zip(self.moments, jax.tree.leaves(obs), strict=True):
            if moments is not None:
                x = x.reshape(mask.size, *x.shape[2:]).astype(moments.mean.value.dtype)
                usable = jnp.abs(x) < math.sqrt(jnp.finfo(x.dtype).max) / 4
                usable = mask & usable.all(tuple(range(1, x.ndim)))
                moments = moments.merge(Moments.of(x, usable))
                all_usable &= usable
            merged.append(moments)
        return ObsStatistics(tuple(merged), self.ignored + unsigned(count(mask & ~all_usable)))

    def mean_and_std(
        self, normalize: Normalize, layout: Layout, total: Callable[[Array], Array] | None
    ) -> tuple[PyTree, PyTree]:
        """Each like one stored `obs`. With several devices, `total` sums an array over them."""

        def of(source: int) -> tuple[Array, Array]:
            moments: Any = self.moments[source]
            moments = moments.pooled(total) if total else moments
            std = jnp.clip(moments.std(), normalize.min_std, normalize.max_std)
            return moments.mean.value[0], jnp.where(moments.count.value[0] > 0, std, 1)

        return _for_each_leaf(layout, of)


def normalized(layout: Layout, mean_and_std: tuple[PyTree, PyTree], obs: PyTree) -> PyTree:
    """Normalizes frames or stacks of them, behind any batch axes."""

    def scaled(
        name: str, leaf: Leaf, source: int, is_stack: bool, x: Any, mean: Array, std: Array
    ) -> Array:
        if source < 0:
            return x
        x = jnp.asarray(x, mean.dtype)
        stacking = frames.stacking if frames and frames.option.stack and is_stack else None
        mean, std = (_aligned(name, x, stats, leaf, stacking) for stats in (mean, std))
        x = (x - mean) / std
        if leaf.dtype.itemsize < 4:  # Divided by a small deviation, a float16 can overflow.
            largest = float(jnp.finfo(leaf.dtype).max)
            x = jnp.where(jnp.isfinite(x), jnp.clip(x, -largest, largest), x)
        return x.astype(leaf.dtype)

    field = layout.schema.fields["obs"]
    frames = layout.frames
    stacked = frames.stacked if frames else [False] * len(field.leaves)
    static = layout.schema.names("obs"), field.leaves, layout.scale_sources, stacked
    arrays = field.flatten("obs", obs), *map(jax.tree.leaves, mean_and_std)
    return field.treedef.unflatten(map(scaled, *static, *arrays))


def _aligned(name: str, x: Array, stats: Array, frame: Leaf, stacking: Stacking | None) -> Array:
    """The statistics of a frame or a stack, in the shape that broadcasts against `x`."""
    candidates = [stats]
    if stacking and stats.shape == frame.shape:
        candidates.insert(0, stacking.join(jax.lax.broadcast(stats, (stacking.size,)), 0))
    for one in candidates:
        if x.ndim >= one.ndim and x.shape[x.ndim - one.ndim :] == one.shape:
            return one.reshape((1,) * (x.ndim - one.ndim) + one.shape)
    expected = candidates[0].shape
    raise ValueError(f"{name} has shape {x.shape}, expected batch axes and then {expected}.")
