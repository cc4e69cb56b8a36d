"""What a program needs to know when it is one of several, each with some of the envs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._arrays import random
from jaxreplay._arrays.indexing import blank_unless
from jaxreplay._core.program import Call
from jaxreplay._step import PyTree, StepId, valid_where
from jaxreplay._xla import either, is_key


@dataclasses.dataclass
class Shard(Call):
    """A call on one device inside `shard_map`."""

    axis: str
    split_ids: bool
    """Whether it is given only its share of a call's ids, or all of them."""

    def sum(self, x: Array) -> Array:
        return lax.psum(x, self.axis)

    def max(self, x: Array) -> Array:
        return lax.pmax(x, self.axis)

    def join(self, tree: PyTree) -> PyTree:
        def everyones(x: Array) -> Array:
            mine = jnp.arange(len(x) * self.devices) // len(x) == self._position
            return self._combine(mine, jnp.concatenate([x] * self.devices))

        return jax.tree.map(everyones, tree)

    def key(self, words: Array) -> Array:
        return random.fold_in(random.as_key(words), ~self._position)

    def outward(self, id: StepId) -> StepId:
        return valid_where(id.env >= 0, id._replace(env=id.env + self._position * self._num_envs))

    def ask(self, answer: Callable[..., Any], id: StepId, *values: Any) -> Any:
        def by_owners(id: StepId, *values: Any) -> Any:
            return self._combine(self._owns(id), answer(self._inward(id), *values))

        def forwarded() -> Any:
            answers, start = by_owners(*self.join((id, *values))), self._position * len(id.env)
            return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, len(id.env)), answers)

        if not self.split_ids:
            return by_owners(id, *values)
        return lax.cond(self._astray(id), forwarded, lambda: answer(self._inward(id), *values))

    def tell(self, update: Callable[..., Any], state: Any, id: StepId, values: PyTree) -> Any:
        def own(state: Any, id: StepId, values: PyTree) -> Any:
            # Only its owner may count a value that is not finite.
            return update(state, self._inward(id), blank_unless(self._owns(id), values))

        def forwarded(state: Any) -> Any:
            return own(state, *self.join((id, values)))

        if not self.split_ids:
            return own(state, id, values)
        return either(self._astray(id), forwarded, lambda state: own(state, id, values), state)

    @property
    def _position(self) -> Array:
        return lax.axis_index(self.axis)

    @property
    def _num_envs(self) -> int:
        return self.state.layout.ring.num_envs

    def _inward(self, id: StepId) -> StepId:
        return id._replace(env=id.env - self._position * self._num_envs)

    def _owns(self, id: StepId) -> Array:
        """Each id has one owner; those that name no env go to the nearest device."""
        return jnp.clip(id.env // self._num_envs, 0, self.devices - 1) == self._position

    def _astray(self, id: StepId) -> Array:
        """Whether any device has an id of another's. Ids as `sample` left them have none."""
        return self.sum(jnp.any((id.env >= 0) & ~self._owns(id)).astype(jnp.int32)) > 0

    def _combine(self, mine: Array, tree: PyTree) -> PyTree:
        """Every entry from the one device on which it is `mine`, bit for bit."""

        def combine(x: Array) -> Array:
            if is_key(x):
                data = combine(jax.random.key_data(x))
                return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
            return self.sum(x[..., None].view(jnp.uint8)).view(x.dtype)[..., 0]

        return jax.tree.map(combine, blank_unless(mine, tree))
