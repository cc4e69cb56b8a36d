"""Calls a sampler with its state and anchors, and validates what it returns."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import keystr

from jaxreplay._arguments import described
from jaxreplay._arrays.indexing import take, zero_unless
from jaxreplay._arrays.returns import float_dtype
from jaxreplay._schema import Leaf
from jaxreplay._step import PyTree, StepId
from jaxreplay._store import AnchorIndex, Change, Store
from jaxreplay._xla import materialized
from jaxreplay.custom import Anchors, MassSampler, Reader, Sampler
from jaxreplay.custom._sampler import overrides

_SAVED_DTYPES = [jnp.dtype(code) for code in "?bBhHiIlLefd"]


def consumes(sampler: Sampler) -> bool:
    return overrides(sampler, "take")


def keeps_state(sampler: Sampler) -> bool:
    return overrides(sampler, "init") or isinstance(sampler, MassSampler)


class BoundSampler:
    """A sampler with its entries of a state. Methods that change its state return the new entry."""

    def __init__(self, sampler: Sampler, entries: dict[str, Any], index: AnchorIndex) -> None:
        self.sampler = sampler
        self.index = index
        self.entry = "queue" if consumes(sampler) else "sampler"
        self.state = entries.get(self.entry) if overrides(sampler, "init") else None
        self.masses = entries.get("masses") if isinstance(sampler, MassSampler) else None
        self.anchors = Anchors(index, self.masses)

    def total(self) -> Array:
        return self._checked("total", self.sampler.total(self.state, self.anchors), (), jnp.float32)

    def mass(self, env: Array, age: Array) -> Array:
        """The masses by env and age, with 0 where there is no anchor."""
        mass = self.sampler.mass(self.state, self.anchors, env, age)
        mass = self._checked("mass", mass, env.shape, jnp.float32)
        return zero_unless(self.index.contains(env, age), mass)

    def draw(self, key: Array, size: int) -> tuple[Array, Array, Array]:
        """The env, age and mass of each row."""
        sampler = self.sampler
        if self.masses and not any(overrides(sampler, x, MassSampler) for x in ("draw", "mass")):
            return self.masses.draw(self.index, key, size)  # Fast path: reads the drawn leaves.
        drawn = sampler.draw(self.state, self.anchors, key, size)
        env, age = (self._checked("draw", x, (size,), jnp.int32) for x in drawn)
        if overrides(sampler, "draw") or not sampler.with_replacement:
            return env, age, self.mass(env, age)
        return env, age, jnp.full(size, self.total() > 0, jnp.float32)

    def init(self) -> dict[str, PyTree]:
        state = jax.tree.map(_strongly_typed, self.sampler.init(Anchors(self.index)))
        envs = self.index.count.shape
        for path, x in jax.tree.leaves_with_path(state):
            if x.shape[:1] != envs or x.dtype not in _SAVED_DTYPES:
                raise ValueError(
                    f"{self.sampler!r}.init gave state{keystr(path)} as {described(x)}. To be "
                    f"saved and sharded it needs a NumPy dtype, and the env axis {envs} first."
                )
        return {} if state is None else {self.entry: state}

    def observe(self, change: Change) -> dict[str, PyTree]:
        if self.state is None:
            return {}
        return self._new_entry("observe", self.sampler.observe(self.state, self.anchors, change))

    def after_clear(self) -> dict[str, PyTree]:
        if self.state is None:
            return {}
        return self._new_entry("after_clear", self.sampler.after_clear(self.state, self.anchors))

    def take(self, size: int) -> tuple[dict[str, PyTree], Array, Array]:
        state, env, age = self.sampler.take(self.state, self.anchors, size)
        return self._new_entry("take", state), env, age

    def _checked(self, method: str, x: Any, shape: tuple[int, ...], dtype: Any) -> Array:
        x = jnp.asarray(x)
        if x.shape != shape or (dtype == jnp.int32 and x.dtype.kind not in "iu"):
            wanted = Leaf(shape, jnp.dtype(dtype))
            raise ValueError(f"{self.sampler!r}.{method} gave {described(x)}, expected {wanted}.")
        return x.astype(dtype)

    def _new_entry(self, method: str, new: PyTree) -> dict[str, PyTree]:
        new = jax.tree.map(_strongly_typed, new)
        was, now = (jax.tree.map(described, tree) for tree in (self.state, new))
        if was != now:
            raise TypeError(
                f"{self.sampler!r}.{method} must return a state like init's, {was}; got {now}."
            )
        return {} if new is None else {self.entry: new}


def initial_masses(sampler: Any, store: Store, id: StepId, first_env: Any = 0) -> Array | None:
    """What a `MassSampler` gives `[N]` new anchors. `first_env` is the first on this device."""
    env = id.env if store.cursor.env is None else take(store.cursor.env, id.env)
    rows = Reader(store).at(id, raw=True).replace(id=id._replace(env=env + first_env))

    def mass_of(row: Any) -> Array | None:
        if (mass := sampler.initial_mass(row)) is None:
            return None
        if jnp.shape(mass := jnp.asarray(mass)) != ():
            raise ValueError(
                f"{sampler!r} must give one number for a row, got {described(mass)}. The row is a "
                "single step, with no batch axis: reduce its arrays to a scalar."
            )
        return mass.astype(float_dtype(mass))

    return materialized(jax.vmap(mass_of)(rows))


def _strongly_typed(x: Any) -> Array:
    """A weak type would change at the first write, and the program would compile again."""
    return jnp.asarray(x, jnp.result_type(x))
