"""Running observation statistics."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import keystr

from jaxreplay import _arguments
from jaxreplay._arrays.indexing import count, unsigned
from jaxreplay._arrays.moments import Moments, Total
from jaxreplay._arrays.returns import float_dtype
from jaxreplay._parts import Option, Saved, Write
from jaxreplay._schema import Leaf, Shape, is_float
from jaxreplay._step import PyTree
from jaxreplay._store import Layout, Store


class Statistics(NamedTuple):
    moments: tuple[Moments | None, ...]  # Per leaf of `obs`; `None` where it is left as it is.
    ignored: Array  # [1]


class Normalize(Option):
    """Normalizes sampled observations by the mean and deviation of every `obs` ever added.

    Only float leaves change. Storage and `Buffer.contents` stay raw. A leaf that holds NaN, an
    infinity or a number whose square overflows is stored, but left out of the statistics and
    counted in `Stats.ignored_observations`.

    Attributes:
        min_std: The standard deviation is clipped to at least this.
        max_std: And to at most this, which may be infinite.
        skip: Paths inside `obs` to leave as they are, such as `"legal"` or `"sensors/mask"`.

    Examples:
        >>> from jaxreplay import Buffer, Step
        >>> buffer = Buffer(8, normalize=Normalize())
        >>> state = buffer.extend(buffer.init(Step(obs=0.0)), Step(obs=[1.0, 3.0, 5.0]))
        >>> buffer.read(state, buffer.contents(state).id).data.obs[:3].tolist()
        [-1.0, 0.0, 1.0]
    """

    min_std: float = 0.1
    max_std: float = 10.0
    skip: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self._accept(_arguments.number, "min_std")
        self._accept(_arguments.several, "skip", kind=str, example='"legal"')
        if self.min_std == 0:
            raise ValueError("min_std must be above 0, or a constant observation divides by zero.")
        if self.max_std != math.inf:
            self._accept(_arguments.number, "max_std", low=self.min_std)

    def _chosen(self, layout: Layout) -> list[bool]:
        """For each leaf of `obs`, whether it is normalized."""
        obs = layout.schema.fields["obs"]
        paths = [keystr(path, simple=True, separator="/") for path in obs.paths]
        inside = {skip: [f"{path}/".startswith(f"{skip}/") for path in paths] for skip in self.skip}
        for skip, found in inside.items():
            if not any(found):
                known = ", ".join(map(repr, paths)) if any(paths) else "none: it is one array"
                raise ValueError(f"skip has {skip!r}, which is not in obs. Its paths are {known}.")
        columns = zip(obs.leaves, *inside.values(), strict=True)
        return [is_float(leaf) and not any(skipped) for leaf, *skipped in columns]

    def _arrange(self, layout: Layout) -> Layout:
        layout.schema.require("normalize", "obs")
        if not any(self._chosen(layout)):
            obs = jax.tree.map(str, layout.schema.fields["obs"].tree)
            why = f"obs is {obs}{', and skip has the floats' if self.skip else ''}"
            fix = "Give init a float example, or drop normalize."
            raise ValueError(f"normalize changes float leaves only, but {why}. {fix}")
        return layout

    def _start(self, store: Store) -> Statistics:
        layout = store.layout
        leaves = zip(layout.schema.fields["obs"].leaves, self._chosen(layout), strict=True)
        moments = [Moments.zeros(x.shape, float_dtype(x)) if used else None for x, used in leaves]
        return Statistics(tuple(moments), jnp.zeros(1, jnp.uint32))

    def _on_write(self, own: Statistics, store: Store, write: Write) -> tuple[Statistics, Store]:
        if write.steps is None:
            return own, store
        sound = live = write.live.ravel()
        merged = []
        for moments, x in zip(own.moments, jax.tree.leaves(write.steps.obs), strict=True):
            if moments is not None:
                x = x.reshape(live.size, *x.shape[2:]).astype(moments.mean.value.dtype)
                usable = jnp.abs(x) < math.sqrt(jnp.finfo(x.dtype).max) / 4
                usable = live & usable.all(tuple(range(1, x.ndim)))
                moments, sound = moments.merge(Moments.of(x, usable)), sound & usable
            merged.append(moments)
        return Statistics(tuple(merged), own.ignored + unsigned(count(live & ~sound))), store

    def _pooled(self, own: Statistics, total: Callable[[Array], Array]) -> Statistics:
        return own._replace(moments=tuple(m and m.pooled(total) for m in own.moments))

    def _stats(self, own: Statistics, layout: Layout) -> tuple[PyTree, PyTree]:
        """The mean and the deviation, each like one stored `obs`."""

        def of(moments: Moments | None, leaf: Leaf) -> tuple[Array, Array]:
            if moments is None:
                return jnp.zeros(leaf.shape, jnp.float32), jnp.ones(leaf.shape, jnp.float32)
            std = jnp.clip(moments.std(), self.min_std, self.max_std)
            return moments.mean.value[0], jnp.where(moments.count.value[0] > 0, std, 1)

        obs = layout.schema.fields["obs"]
        mean, std = zip(*map(of, own.moments, obs.leaves), strict=True)
        return obs.treedef.unflatten(mean), obs.treedef.unflatten(std)

    def _present(self, own: Statistics, layout: Layout, obs: PyTree, timestep: Array) -> PyTree:
        return self._apply(self._stats(own, layout), layout, obs)

    def _apply(self, stats: tuple[PyTree, PyTree], layout: Layout, obs: PyTree) -> PyTree:
        """Normalizes frames or stacks of them, behind any batch axes."""

        def scaled(name: str, leaf: Leaf, chosen: bool, x: Any, mean: Array, std: Array) -> Array:
            if not chosen:
                return x
            x = jnp.asarray(x, mean.dtype)
            shape = _shape_against(name, x.shape, leaf, layout)
            return ((x - mean.reshape(shape)) / std.reshape(shape)).astype(leaf.dtype)

        field = layout.schema.fields["obs"]
        known = layout.schema.names("obs"), field.leaves, self._chosen(layout)
        arrays = field.flatten("obs", obs), *map(jax.tree.leaves, stats)
        return field.treedef.unflatten(map(scaled, *known, *arrays))

    def _clear(self, own: Statistics, store: Store, keep_stats: bool) -> Statistics:
        return own if keep_stats else self._start(store)

    def _counts(self, own: Statistics) -> dict[str, Array]:
        return {"ignored_observations": own.ignored}

    def _export(self, own: Statistics, layout: Layout) -> dict[str, Array]:
        return {"all/ignored_observations": own.ignored} | {
            f"all/{part}:{name}": jnp.stack(total, axis=-1)
            for name, moments in zip(layout.schema.names("obs"), own.moments, strict=True)
            for part, total in (moments._asdict().items() if moments else ())
        }

    def _restore(self, own: Statistics, store: Store, saved: Saved) -> Statistics:
        def restored(name: str, held: Moments | None) -> Moments | None:
            if held is None or f"count:{name}" not in saved.totals:
                return held
            moments = Moments(*(Total.unstacked(saved.totals[f"{x}:{name}"]) for x in held._fields))
            if len(moments.count.value) > 1:
                moments = moments.pooled(lambda x: x.sum(0, keepdims=True))
            # A save of version 1 may have taken in a NaN. Those of the steps held serve then.
            mean, squares = moments.mean.value, moments.squares.value
            return moments if np.isfinite(mean).all() and not np.isnan(squares).any() else held

        ignored = saved.totals.get("ignored_observations", own.ignored)
        moments = tuple(map(restored, store.layout.schema.names("obs"), own.moments))
        return Statistics(moments, jnp.asarray(ignored).sum(keepdims=True, dtype=jnp.uint32))


def _shape_against(name: str, shape: Shape, leaf: Leaf, layout: Layout) -> Shape:
    """The shape in which one frame's statistics broadcast against `shape`."""
    candidates = [(leaf.shape, leaf.shape)]
    if layout.stack:
        stack, stats = (leaf.stacked(layout.stack_axis, size).shape for size in (layout.stack, 1))
        candidates.insert(0, (stack, stats))
    for ending, stats in candidates:
        if len(shape) >= len(ending) and shape[len(shape) - len(ending) :] == ending:
            return (1,) * (len(shape) - len(ending)) + stats
    raise ValueError(f"{name} has shape {shape}, expected batch axes and then {candidates[0][0]}.")
