"""Runs a buffer's ops on one device. `ShardedExecutor` runs them on a mesh."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay._arrays import memory
from jaxreplay._ops import inputs
from jaxreplay._ops.op import Op
from jaxreplay._ops.read import Choice
from jaxreplay._ops.write import empty
from jaxreplay._schema import Schema, check_limits
from jaxreplay._spec import Spec
from jaxreplay._state import State, from_arrays
from jaxreplay._step import PyTree
from jaxreplay._store import Layout
from jaxreplay._warnings import warn
from jaxreplay._xla import vary_like


@dataclasses.dataclass(frozen=True)
class Executor:
    spec: Spec

    @property
    def devices(self) -> int:
        return 1

    @property
    def sharding(self) -> Any:
        """The sharding of a state that is split over a mesh, or `None`."""
        return None

    @property
    def env_shape(self) -> tuple[int, ...]:
        return () if self.spec.num_envs is None else (self.spec.num_envs * self.devices,)

    def init(self, example: PyTree) -> State:
        return vary_like(empty(self._new_layout(example, None), self.spec.parts), example)

    def _new_layout(self, example: PyTree, device: jax.Device | None) -> Layout:
        """Also refuses a state that the device cannot hold, unless it is only being traced."""
        if isinstance(example, State):
            raise TypeError("example is a State. Pass state.example for an empty one like it.")
        check_limits(example)
        layout = self.spec.layout_for(Schema.of(example))
        if warning := self.spec.check_flags(layout.given):
            warn(warning)
        if not isinstance(probe := jax.device_put(0), jax.core.Tracer):
            device = device or min(probe.sharding.addressable_devices, key=lambda device: device.id)
            needed = empty.eval_shape(layout, self.spec.parts).nbytes
            fix = "Lower capacity, store each observation once with Frames, or use narrower dtypes."
            memory.require(device, needed, f"A store of {layout.capacity:,} steps", fix)
        return layout

    def run(self, op: Op, state: State, *args: Any, **static: Any) -> Any:
        self.layout_of(state)
        return self._launch(op, state, *inputs.owned(args), **static)

    def _launch(self, op: Op, state: State, *args: Any, **static: Any) -> Any:
        return op.on_one_device(self.spec.parts, state, *args, **static)

    @functools.cached_property
    def _known_types(self) -> set[type[State]]:
        return set()

    def layout_of(self, state: Any, *, on_host: bool = False) -> Layout:
        """Raises unless `state` belongs to this buffer. A caller `on_host` cannot be mapped."""
        if not isinstance(state, State):
            got = f"got {type(state).__name__}. It comes first, and each update returns the next."
            raise TypeError(f"state must come from buffer.init(example), {got}")
        if type(state) not in self._known_types:
            if self.spec.layout_for(state.layout.given) != state.layout:
                raise ValueError(
                    "state comes from a Buffer with another capacity, num_envs, view or option. "
                    "Use that buffer, or move the data with jaxreplay.save and jaxreplay.load."
                )
            self._known_types.add(type(state))
        *batch, words, num_envs = state.counters.shape
        if batch or words != state.words * self.devices:
            fix = "Call the method through the ShardedBuffer that made the state, if one did."
            if batch:
                fix = "It is a batch of states. Index one with jax.tree.map(lambda x: x[0], state)"
                fix += "." if on_host else ", or call the method under jax.vmap."
            raise ValueError(
                f"state has envs of shape {(*batch, num_envs * words // state.words)}, expected "
                f"{(num_envs * self.devices,)}. {fix}"
            )
        return state.layout

    def marked(self, state: State, is_shuffled: bool) -> State:
        """Returns the state with a layout that says whether its steps were shuffled."""
        if state.layout.given.is_shuffled == is_shuffled:
            return state
        given = dataclasses.replace(state.layout.given, is_shuffled=is_shuffled)
        return from_arrays(self.spec.layout_for(given), state.arrays)

    def choose(self, state: State, view: Any, sampler: Any = None, **options: Any) -> Choice:
        return self.spec.choose(self.layout_of(state), view, sampler, **options)

    def per_device(self, name: str, size: int) -> int:
        share, rest = divmod(size, self.devices)
        if rest:
            nearest = " or ".join(str(n * self.devices) for n in (share, share + 1) if n)
            devices = f"the {self.devices} devices of the mesh axis"
            raise ValueError(f"{name}={size} does not divide by {devices}. Use {nearest}.")
        return share

    @functools.cached_property
    def _batch_bytes(self) -> dict[Any, int]:
        return {}

    def check_batch(self, op: Op, state: State, *args: Any, **static: Any) -> int:
        """Returns the bytes of an op's result on each device, and raises if they cannot fit.

        Inside a transformation the device is not known, and it returns 0.
        """
        leaves, structure = jax.tree.flatten((state.counters, args))
        if any(isinstance(x, jax.core.Tracer) for x in leaves):
            return 0
        if (key := (op, type(state), structure, *static.items())) not in self._batch_bytes:
            result = jax.eval_shape(functools.partial(self._launch, op, **static), state, *args)
            needed = memory.nbytes(result) // self.devices
            sharding = getattr(state.counters, "sharding", None) or jnp.zeros(()).sharding
            device = next(iter(sharding.addressable_devices))
            what = f"A batch of {static['size'] * self.devices:,} rows"
            memory.require(device, needed, what, "Lower batch_size.")
            self._batch_bytes[key] = needed
        return self._batch_bytes[key]
