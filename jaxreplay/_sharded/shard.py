"""What one device does in each call of a `ShardedBuffer`: the plain method, and a few sums."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._arrays.indexing import blank_unless, zero_unless
from jaxreplay._arrays.random import Random
from jaxreplay._buffer import Buffer
from jaxreplay._core import reading, stats, writing
from jaxreplay._core.reading import Source
from jaxreplay._core.state import State
from jaxreplay._sample import Sample
from jaxreplay._step import PyTree, StepId, valid_where
from jaxreplay._views.view import View
from jaxreplay._xla import is_key


@dataclasses.dataclass(frozen=True)
class Shard:
    """Runs inside `shard_map`. `buffer` has this device's envs; ids that pass are global."""

    buffer: Buffer
    axis: str

    @property
    def _num_envs(self) -> int:
        return self.buffer._plan.ring.num_envs

    def _sum(self, x: Any) -> Any:
        return lax.psum(x, self.axis)

    def _globalise(self, id: StepId) -> StepId:
        first = lax.axis_index(self.axis) * self._num_envs
        return valid_where(id.env >= 0, id._replace(env=id.env + first))

    def _owns(self, id: StepId) -> Array:
        """Each id has one owner; those that name no env go to the nearest device."""
        owner = jnp.clip(id.env // self._num_envs, 0, lax.axis_size(self.axis) - 1)
        return owner == lax.axis_index(self.axis)

    def _localise(self, id: StepId) -> StepId:
        return id._replace(env=id.env - lax.axis_index(self.axis) * self._num_envs)

    def _combine(self, mine: Array, tree: PyTree) -> PyTree:
        """Every row from the one device on which it is `mine`, bit for bit."""

        def combine(x: Array) -> Array:
            if is_key(x):
                data = combine(jax.random.key_data(x))
                return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
            return self._sum(x[..., None].view(jnp.uint8)).view(x.dtype)[..., 0]

        return jax.tree.map(combine, blank_unless(mine, tree))

    def _astray(self, id: StepId) -> Array:
        """Whether any device has a row of another's. Rows as `sample` left them have none."""
        return self._sum(jnp.any((id.env >= 0) & ~self._owns(id)).astype(jnp.int32)) > 0

    def _everyones(self, rows: PyTree) -> PyTree:
        """The rows of all devices."""
        size, devices = len(jax.tree.leaves(rows)[0]), lax.axis_size(self.axis)
        mine = jnp.arange(size * devices) // size == lax.axis_index(self.axis)
        return self._combine(mine, jax.tree.map(lambda x: jnp.concatenate([x] * devices), rows))

    def _ask_owners(self, ask: Callable[..., Any], split: bool, id: StepId, *values: Any) -> Any:
        """Has each row answered by the device that owns it. `split` rows are sharded."""

        def ask_all(id: StepId, *values: Any) -> Any:
            return self._combine(self._owns(id), ask(id, *values))

        def forwarded() -> Any:
            answers, size = ask_all(*self._everyones((id, *values))), len(id.env)
            start = lax.axis_index(self.axis) * size
            return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), answers)

        if not split:
            return ask_all(id, *values)
        return lax.cond(self._astray(id), forwarded, lambda: ask(id, *values))

    def _tell_owners(
        self, update: Callable[..., State], split: bool, state: State, id: StepId, values: PyTree
    ) -> State:
        """Runs `update(state, id, values)` so that each row reaches the device that owns it."""
        if not split:
            return update(state, id, values)
        # Loops of one turn or none, since XLA copies an array that both arms of a cond write.
        astray = self._astray(id).astype(jnp.int32)
        state = lax.fori_loop(astray, 1, lambda _, s: update(s, id, values), state)
        return lax.fori_loop(
            0, astray, lambda _, s: update(s, *self._everyones((id, values))), state
        )

    def _pooled(self, state: State) -> State:
        """The state with every device's observation statistics."""
        if state.moments is None:
            return state
        return state.replace(moments=tuple(m and m.pooled(self._sum) for m in state.moments))

    def _share(self, state: State, source: Source) -> Array:
        """This device's share of the anchors' priorities, over the share of rows that it draws."""
        mass = reading.mass(state, source)
        return mass / self._sum(mass) * lax.axis_size(self.axis)

    def _shared(self, sample: Sample, share: Array) -> Sample:
        """Restates a local sample with global ids, its true chance `q` and the weight `p / q`."""
        return sample._replace(
            id=self._globalise(sample.id),
            anchor=self._globalise(sample.anchor),
            probability=sample.probability / lax.axis_size(self.axis),
            weight=jnp.where(sample.anchor.env >= 0, share, 0),
        )

    def _with_importance(self, sample: Sample, source: Source, beta: Any) -> Sample:
        if not source.prioritised:
            return sample
        drawn, unsharded = sample.anchor.env >= 0, sample.weight * sample.probability
        smallest = lax.pmin(jnp.where(drawn, unsharded, jnp.inf).min(initial=jnp.inf), self.axis)
        weight = sample.weight * reading.importance(unsharded, smallest, beta)
        return sample._replace(weight=zero_unless(drawn, weight))

    def _own_key(self, key: Array) -> Array:
        keys = jnp.stack(Random(key).bits((lax.axis_size(self.axis),)), axis=1)
        return keys[lax.axis_index(self.axis)]

    def plain(self, *args: Any, method: str, **static: Any) -> Any:
        """A method that needs nothing from other devices."""
        return getattr(self.buffer, method)(*args, **static)

    def sample(
        self, state: State, key: Array, view: View, beta: Any, *, source: Source, rows: int
    ) -> Sample:
        local = reading.sample(self._pooled(state), self._own_key(key), rows, view, source, beta)
        return self._with_importance(self._shared(local, self._share(state, source)), source, beta)

    def read(
        self,
        state: State,
        id: StepId,
        key: Array | None,
        view: View,
        *,
        source: Source,
        split: bool,
    ) -> Sample:
        pooled, share = self._pooled(state), self._share(state, source)
        beta = self.buffer._beta(None)
        key = None if key is None else self._own_key(key)

        def ask(id: StepId) -> Sample:
            local = reading.read(pooled, self._localise(id), key, view, source, beta)
            return self._shared(local, share)

        return self._with_importance(self._ask_owners(ask, split, id), source, beta)

    def shift(self, state: State, id: StepId, offset: Array, *, split: bool) -> StepId:
        def ask(id: StepId, offset: Array) -> StepId:
            return self._globalise(self.buffer.shift(state, self._localise(id), offset))

        return self._ask_owners(ask, split, id, offset)

    def write(self, state: State, id: StepId, values: dict[str, Any], *, split: bool) -> State:
        def update(state: State, id: StepId, values: dict[str, Any]) -> State:
            return writing.write(state, self._localise(id), values)

        return self._tell_owners(update, split, state, id, values)

    def update_priorities(self, state: State, id: StepId, values: Array, *, split: bool) -> State:
        def update(state: State, id: StepId, values: Array) -> State:
            # Only its owner counts a value that is not finite.
            own = zero_unless(self._owns(id), values)
            return self.buffer.update_priorities(state, self._localise(id), own)

        new = self._tell_owners(update, split, state, id, values)
        assert new.priorities is not None
        largest = lax.pmax(new.priorities.largest, self.axis)
        return new.replace(priorities=new.priorities._replace(largest=largest))

    def contents(self, state: State, *, source: Source, fields: frozenset[str] | None) -> Sample:
        return self._shared(reading.contents(state, source, fields), jnp.float32(1))

    def epoch(self, state: State, key: Array, *, source: Source, rows: int) -> StepId:
        return self._globalise(reading.epoch(state, self._own_key(key), rows, source.rule))

    def num_anchors(self, state: State, *, source: Source) -> Array:
        return self._sum(reading.num_anchors(state, source.rule))

    def size(self, state: State) -> Array:
        return self._sum(self.buffer.size(state))

    def episode_stats(self, state: State) -> stats.EpisodeStats:
        local = self.buffer.episode_stats(state)
        return local._replace(
            newest=self._globalise(local.newest), start=self._globalise(local.start)
        )

    def obs_stats(self, state: State) -> tuple[PyTree, PyTree]:
        return self.buffer.obs_stats(self._pooled(state))

    def tally(self, state: State) -> dict[str, Any]:
        return stats.tally(state)
