"""The state of a buffer: its arrays, and a type that remembers their layout."""

import dataclasses
import functools
import hashlib
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._core import memory
from jaxreplay._drawing.prioritised import Priorities
from jaxreplay._options.frames import Frames
from jaxreplay._options.normalize import ObsMoments, no_moments, observe
from jaxreplay._step import PyTree
from jaxreplay._store import counters
from jaxreplay._store.anchors import Anchors
from jaxreplay._store.rule import Rule
from jaxreplay._store.schema import Schema
from jaxreplay._store.store import Store, StoreState
from jaxreplay._store.table import Arrays

_REVISION = 2
"""Raise it with any change to what the arrays of a state mean."""


@dataclasses.dataclass(frozen=True)
class Layout:
    """Everything static about a state. `given` is the schema of what the user adds."""

    given: Schema
    store: Store
    env_axis: bool
    frames: Frames | None
    prioritised: Rule | None
    normalized: bool

    def __reduce__(self) -> tuple[Any, ...]:
        """Without what is cached, so that the version that unpickles it works out its own key."""
        return Layout, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    @functools.cached_property
    def key(self) -> str:
        """A name that differs wherever the same arrays would mean something else."""
        store = self.store
        leaves = [(name, list(map(str, field.leaves))) for name, field in store.table.columns]
        names = [store.schema.names(name) for name in store.schema.fields]
        obs = [str(leaf) for leaf in store.frame_ring.obs.leaves] if store.shares_frames else None
        facts = leaves, names, obs, store.ring, store.rules, store.history, self.prioritised
        return (
            f"jaxreplay_layout_{_REVISION}_{hashlib.sha256(repr(facts).encode()).hexdigest()[:12]}"
        )

    @functools.cached_property
    def counters(self) -> StoreState:
        """The shapes and dtypes of the store's counters."""
        return jax.eval_shape(self.store.zeros)._replace(arrays={})

    @functools.cached_property
    def counter_words(self) -> int:
        return len(jax.eval_shape(counters.pack, self.counters))


class Parts(NamedTuple):
    counters: jax.Array
    tables: dict[str, Arrays]
    priorities: Priorities | None
    moments: ObsMoments | None
    ignored_observations: jax.Array | None
    writes: jax.Array | None  # Plain items only: `save` must know if they can have changed.


class _Keyed(NamedTuple):
    arrays: dict[str, Parts]


class State(_Keyed):
    """What a `Buffer` holds: an immutable pytree of fixed-shape arrays, whose layout is private.

    The name is public for type annotations. Every leaf has at least one axis, so that
    `shard_map` can lay the states of several devices side by side.

    Examples:
        >>> from jaxreplay import Buffer
        >>> buffer = Buffer(8)
        >>> buffer.add(buffer.init(0.0), 1.0)  # doctest: +ELLIPSIS
        State(1 of 8 steps, 1 env, ... bytes; item: float32[])
    """

    # Each layout gets a subclass. A named tuple with only arrays in it is the one kind of pytree
    # that Flax, Orbax and pickle all restore without being told about it. The dict in it has the
    # layout's key, so they refuse to restore the arrays of another layout.
    __slots__ = ()
    layout: ClassVar[Layout]

    @property
    def example(self) -> PyTree:
        """One step as `ShapeDtypeStruct`s, fit for `Buffer.init`.

        Examples:
            >>> from jaxreplay import Buffer
            >>> Buffer(8).init({"x": jnp.zeros(3)}).example
            {'x': ShapeDtypeStruct(shape=(3,), dtype=float32)}
        """
        return self.layout.given.example

    @property
    def nbytes(self) -> int:
        """The bytes of all its arrays, over all devices.

        Examples:
            >>> from jaxreplay import Buffer
            >>> jax.eval_shape(Buffer(10**6).init, jnp.zeros(6)).nbytes // 10**6
            32
        """
        return memory.nbytes(self)

    @property
    def parts(self) -> Parts:
        if self.layout.key not in self.arrays:
            raise ValueError(f"This state was restored from another layout. {_MIGRATE}")
        return self.arrays[self.layout.key]

    @property
    def store(self) -> StoreState:
        return _unpack(self.parts.counters, self.layout)._replace(arrays=self.parts.tables)

    @property
    def priorities(self) -> Priorities | None:
        return self.parts.priorities

    @property
    def moments(self) -> ObsMoments | None:
        return self.parts.moments

    @property
    def writes(self) -> jax.Array | None:
        return self.parts.writes

    def replace(self, store: StoreState | None = None, **parts: Any) -> "State":
        if store is not None:
            parts |= {"counters": counters.pack(store._replace(arrays={})), "tables": store.arrays}
        return type(self)({self.layout.key: self.parts._replace(**parts)})

    def observed(self, obs: PyTree, live: jax.Array) -> "State":
        """With any statistics brought up to date for the `live` ones of `[T, E]` observations."""
        if self.moments is None or self.parts.ignored_observations is None:
            return self
        moments, ignored = observe(self.moments, obs, live)
        return self.replace(
            moments=moments, ignored_observations=self.parts.ignored_observations + ignored
        )

    def anchors(self, rule: Rule) -> Anchors:
        return Anchors(self.layout.store, self.store, rule)

    @property
    def bulk(self) -> list[Any]:
        """The arrays that grow with the capacity, apart from the sum tree's upper levels."""
        return jax.tree.leaves((self.parts.tables, self.priorities and self.priorities.tree[0]))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.layout, self.arrays)

    def __repr__(self) -> str:
        store, size = self.layout.store, self.parts.counters
        if not all(hasattr(x, "dtype") for x in jax.tree.leaves(self)):
            return f"State({store.ring.slots:,} steps, with leaves that are not arrays)"
        known = isinstance(size, np.ndarray) or (
            isinstance(size, jax.Array)
            and not isinstance(size, jax.core.Tracer)
            and not size.is_deleted()
            and size.is_fully_addressable
        )
        shape = (-1, self.layout.counter_words, store.ring.num_envs)  # Sizes are the first words.
        held = f"{np.asarray(size).reshape(shape)[:, 0].sum():,}" if known else "?"
        envs = size.size // self.layout.counter_words
        leaves = [
            f"{name}: {leaf}"
            for key, field in store.schema.recorded
            for name, leaf in zip(store.schema.names(key), field.leaves, strict=True)
        ]
        shown = ", ".join(leaves[:8]) + (f" and {len(leaves) - 8} more" if leaves[8:] else "")
        return (
            f"State({held} of {store.ring.capacity * envs:,} steps, {envs} "
            f"env{'s' * (envs != 1)}, {self.nbytes:,} bytes; {shown})"
        )


@functools.cache
def state_type(layout: Layout) -> type[State]:
    return type("State", (State,), {"__slots__": (), "layout": layout, "__module__": __name__})


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _unpack(words: jax.Array, layout: Layout) -> StoreState:
    return counters.unpack(words, layout.counters)


_MIGRATE = (
    "Restore it with the version of jaxreplay and the Buffer that made it, write it with "
    "jaxreplay.save, and read that with jaxreplay.load."
)


def _unpickle(layout: Layout, arrays: dict[str, Parts]) -> State:
    return state_type(layout)(arrays)


def __getattr__(name: str) -> Any:
    if name == "_restore":  # The first name that a pickled state of that version asks for.
        raise ValueError(f"This state was pickled by jaxreplay 0.1. {_MIGRATE}")
    raise AttributeError(name)


def require_room(layout: Layout, device: jax.Device | None = None) -> None:
    """Refuses a state that the device cannot hold, unless it is only being traced."""
    if not isinstance(probe := jax.device_put(0), jax.core.Tracer):
        memory.require(
            device or min(probe.sharding.addressable_devices, key=lambda device: device.id),
            empty.eval_shape(layout).nbytes,
            f"A store of {layout.store.ring.slots:,} steps",
            "Lower capacity, store each observation once with Frames, or use narrower dtypes.",
        )


@functools.partial(jax.jit, static_argnums=0, inline=True)
def empty(layout: Layout) -> State:
    store, now = layout.store, layout.store.zeros()
    parts = Parts(
        counters.pack(now._replace(arrays={})),
        now.arrays,
        Priorities.zeros(store.ring.slots) if layout.prioritised else None,
        no_moments(store.schema.fields["obs"]) if layout.normalized else None,
        jnp.zeros(1, jnp.uint32) if layout.normalized else None,
        jnp.zeros(1, jnp.uint32) if store.schema.plain else None,
    )
    return state_type(layout)({layout.key: parts})
