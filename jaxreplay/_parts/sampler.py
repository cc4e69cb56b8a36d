"""What every sampler provides."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import keystr

from jaxreplay._arguments import described
from jaxreplay._arrays.indexing import zero_unless
from jaxreplay._parts.part import Part, Saved
from jaxreplay._schema import Leaf
from jaxreplay._step import PyTree
from jaxreplay._store import Anchors, Change, EnvAndAge, Layout, Rule, Store


class Sampler(Part):
    """Says how likely each anchor is. By default all are alike, and it keeps no state.

    A subclass is a frozen dataclass of its annotated fields. It defines `draw`, `mass` and `total`
    together, and if it keeps a state, `init` and `observe`. With a field `beta`, samples have
    importance weights as for `Priority`, and `sample(beta=)` replaces it.

    Examples:
        >>> from jaxreplay import Buffer
        >>> class Newest(Sampler):
        ...     def mass(self, state, anchors, env, age):
        ...         return jnp.where((env == 0) & (age == 0), 1.0, 0.0)
        ...     def total(self, state, anchors):
        ...         return jnp.where(anchors.count[0] > 0, 1.0, 0.0)
        ...     def draw(self, state, anchors, key, size):
        ...         return jnp.zeros(size, jnp.int32), jnp.zeros(size, jnp.int32)
        >>> buffer = Buffer(8, sampler=Newest())
        >>> state = buffer.extend(buffer.init(0), [10, 11, 12])
        >>> buffer.sample(state, jax.random.key(0), 2).data.tolist()
        [12, 12]
    """

    _state_is_per_env: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for group in (("draw", "mass", "total"), ("init", "observe"), ("take", "waiting")):
            missing = [name for name in group if not cls._defines(name)]
            if missing and len(missing) < len(group):
                raise TypeError(
                    f"{cls.__name__} lacks {' and '.join(missing)}. A sampler defines "
                    f"{', '.join(group)} together, since they must agree."
                )

    @classmethod
    def _defines(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(Sampler, method)

    def mass(self, state: PyTree, anchors: Anchors, env: Array, age: Array) -> Array:
        """Floats, shaped like `env` and `age`, in proportion to the chances of those anchors."""
        return jnp.ones(env.shape, jnp.float32)

    def total(self, state: PyTree, anchors: Anchors) -> Array:
        """The sum of `mass` over all anchors, as a scalar."""
        return anchors.count.sum(dtype=jnp.int32).astype(jnp.float32)

    def draw(self, state: PyTree, anchors: Anchors, key: Array, size: int) -> EnvAndAge:
        """The `[size]` `env` and `age` of independent draws. One that is no anchor is masked."""
        return anchors.draw(key, (size,))

    def init(self, anchors: Anchors) -> PyTree:
        """Its state: `None`, or a pytree of `[E, ...]` arrays, which is saved with the buffer.

        It is also called after `clear`, and after a load that has no state for this sampler and
        view. Then there may be anchors already.
        """
        return None

    def observe(self, state: PyTree, anchors: Anchors, change: Change) -> PyTree:
        """Its state after a write. `anchors` are those held afterwards."""
        return state

    def take(self, state: PyTree, anchors: Anchors, size: int) -> tuple[PyTree, Array, Array]:
        """For a sampler that consumes: its new state, and the `[size]` `env` and `age` taken.

        `Buffer.take` draws the rows whose age is -1 by the sampler in its field `then`, if it has
        one. It needs a view whose `Rule` has a `lookahead`.
        """
        raise NotImplementedError

    def waiting(self, state: PyTree) -> Array:
        """For a sampler that consumes: how many anchors of each env `take` could give, `[E]`."""
        raise NotImplementedError

    def _result(self, method: str, x: Any, shape: tuple[int, ...], dtype: Any) -> Array:
        x = jnp.asarray(x)
        if x.shape != shape or (dtype == jnp.int32 and x.dtype.kind not in "iu"):
            wanted = Leaf(shape, jnp.dtype(dtype))
            raise ValueError(f"{self!r}.{method} gave {described(x)}, expected {wanted}.")
        return x.astype(dtype)

    def _total(self, own: PyTree, anchors: Anchors) -> Array:
        return self._result("total", self.total(own, anchors), (), jnp.float32)

    def _mass(self, own: PyTree, anchors: Anchors, env: Array, age: Array) -> Array:
        """0 for what is no anchor."""
        mass = self._result("mass", self.mass(own, anchors, env, age), env.shape, jnp.float32)
        return zero_unless(anchors._has(env, age), mass)

    def _drawn(self, own: PyTree, anchors: Anchors, key: Array, size: int) -> tuple[Array, ...]:
        """The env, age and mass of each row."""
        drawn = self.draw(own, anchors, key, size)
        env, age = (self._result("draw", x, (size,), jnp.int32) for x in drawn)
        if self._defines("draw"):
            return env, age, self._mass(own, anchors, env, age)
        return env, age, jnp.full(size, self._total(own, anchors) > 0, jnp.float32)

    def _check_view(self, view: object, rule: Rule) -> None:
        if self._defines("take") and rule.lookahead is None:
            fix = "Give its Rule a lookahead: how many later steps a row reads."
            raise ValueError(f"{self!r} must know when a row of {view!r} can grow no more. {fix}")

    def _arrange(self, layout: Layout) -> Layout:
        if not (self._state_is_per_env and self._defines("init")):
            return layout
        # In a longer write, an anchor could enter and be evicted without the sampler's knowing.
        rule = layout.rules[0]
        reach = rule.before + rule.after + rule.needs_next_obs + layout.history
        room = layout.ring.capacity - reach
        most = 1 if rule.finished_only else max(room // (1 + layout.shares_frames), 1)
        return layout.replace(longest_write=min(layout.longest_write, most))

    def _start(self, store: Store) -> PyTree:
        state = jax.tree.map(_strong, self.init(Anchors(store)))
        for path, x in jax.tree.leaves_with_path(state) if self._state_is_per_env else ():
            if x.shape[:1] != store.size.shape or x.dtype not in _DTYPES:
                raise ValueError(
                    f"{self!r}.init gave state{keystr(path)} as {described(x)}. To be saved and "
                    f"sharded it needs a NumPy dtype, and the env axis {store.size.shape} first."
                )
        return state

    def _checked(self, method: str, old: PyTree, new: PyTree) -> PyTree:
        """`new`, if it is a state like `old`."""
        new = jax.tree.map(_strong, new)
        was, now = (jax.tree.map(described, t) for t in (old, new))
        if was != now:
            raise TypeError(f"{self!r}.{method} must return a state like init's, {was}; got {now}.")
        return new

    def _observed(self, own: PyTree, anchors: Anchors, change: Change) -> PyTree:
        return self._checked("observe", own, self.observe(own, anchors, change))

    def _export(self, own: PyTree, layout: Layout) -> dict[str, Array]:
        return {f"env/{self._form}{keystr(p)}": x for p, x in jax.tree.leaves_with_path(own)}

    def _restore(self, own: PyTree, store: Store, saved: Saved) -> PyTree:
        fresh, anchors = self._start(store), Anchors(store)
        wanted = self._export(fresh, store.layout)
        found = [saved.per_env.get(name.removeprefix("env/")) for name in wanted]
        fits = [*map(described, found)] == [*map(described, wanted.values())]
        if fresh is None or not (saved.same_anchors and fits):
            return fresh
        none = jnp.zeros_like(anchors.count)
        evicted = jnp.maximum(saved.per_env["anchors"] - anchors.count, 0)  # By a smaller ring.
        state = jax.tree.unflatten(jax.tree.structure(fresh), map(jnp.asarray, found))
        return self._observed(state, anchors, Change(none, evicted, none))


_DTYPES = [jnp.dtype(code) for code in "?bBhHiIlLefd"]


def _strong(x: Any) -> Array:
    """A weak type would change at the first write, and with it the program."""
    return jnp.asarray(x, jnp.result_type(x))
