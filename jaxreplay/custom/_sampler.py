"""The protocol of samplers."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jaxreplay import _arguments
from jaxreplay._arrays import sum_tree
from jaxreplay._config import Config
from jaxreplay._sample import Rows
from jaxreplay._step import PyTree, StepId
from jaxreplay._store import AnchorIndex, Change, EnvAndAge, Masses


class Anchors:
    """The stored anchors of a view. The buffer makes it, and gives it to a sampler.

    An anchor is named by its `env` and its `age`: an env's newest anchor has age 0, and its oldest
    `count[env] - 1`. No method's work grows with the capacity beyond a logarithm.
    """

    def __init__(self, index: AnchorIndex, masses: Masses | None = None) -> None:
        self._index = index
        self._masses = masses

    @property
    def count(self) -> Array:
        """`[E]` int32. How many anchors each env has."""
        return self._index.count

    @property
    def growing(self) -> Array:
        """`[E]` int32. How many of the newest have a row that later steps may add to."""
        return self._index.growing

    def id(self, env: Array, age: Array) -> StepId:
        """The ids of anchors, for int32 arrays of one shape."""
        return self._index.id(env, age)

    def age(self, id: StepId) -> Array:
        """The age of each id, or -1 if it is not an anchor."""
        return self._index.age(id)

    def draw(self, key: Array, shape: tuple[int, ...]) -> EnvAndAge:
        """The `env` and `age` of independent uniform draws, however unequally envs are filled."""
        return self._index.draw(key, shape)

    def draw_distinct(self, key: Array, size: int) -> EnvAndAge:
        """`[size]` uniform draws without replacement. The age is -1 once the anchors run out."""
        return self._index.draw_distinct(key, size)

    def mass(self, env: Array, age: Array) -> Array:
        """For a `MassSampler`: the stored mass of each anchor."""
        return self._stored().of(self._index, env, age)

    def total_mass(self) -> Array:
        """For a `MassSampler`: the sum of the stored masses."""
        return sum_tree.total(self._stored().tree)

    def draw_by_mass(self, key: Array, size: int) -> EnvAndAge:
        """For a `MassSampler`: the `[size]` `env` and `age` of draws in proportion to mass."""
        return self._stored().draw(self._index, key, size)[:2]

    def _stored(self) -> Masses:
        if self._masses is None:
            raise ValueError(
                "Masses are stored only for a MassSampler, and cannot be read in its init."
            )
        return self._masses


class Sampler(Config):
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

    saved_name: ClassVar[str]
    """The name of its state in saves; by default that of the class. Set it to rename the class."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for group in (("draw", "mass", "total"), ("init", "observe"), ("take", "waiting")):
            missing = [name for name in group if not overrides(cls, name)]
            if missing and len(missing) < len(group):
                raise TypeError(
                    f"{cls.__name__} lacks {' and '.join(missing)}. A sampler defines "
                    f"{', '.join(group)} together, since they must agree."
                )

    def check_numbers(self, *fields: str) -> None:
        """For `__post_init__`: requires each of these fields to be a finite number from 0 up.

        It becomes a Python float. A traced scalar passes, and so does `None` if it is the default.
        """
        self._validate(_arguments.traceable_number, *fields)

    def check_integers(self, *fields: str) -> None:
        """Like `check_numbers`, for integers from 1 up. Only fields in `traced` may be traced."""
        for name in fields:
            traced = name in self.traced
            self._validate(_arguments.traceable_integer if traced else _arguments.integer, name)

    def mass(self, state: PyTree, anchors: Anchors, env: Array, age: Array) -> Array:
        """Floats, shaped like `env` and `age`, in proportion to the chances of those anchors."""
        return jnp.ones(env.shape, jnp.float32)

    def total(self, state: PyTree, anchors: Anchors) -> Array:
        """The sum of `mass` over all anchors, as a scalar."""
        return anchors.count.sum(dtype=jnp.int32).astype(jnp.float32)

    def draw(self, state: PyTree, anchors: Anchors, key: Array, size: int) -> EnvAndAge:
        """The `[size]` `env` and `age` of its draws. A draw of a non-anchor is masked."""
        if self.with_replacement:
            return anchors.draw(key, (size,))
        return anchors.draw_distinct(key, size)

    @property
    def with_replacement(self) -> bool:
        """Whether a batch may have an anchor twice. If not, it cannot be a `Queue`'s `then`."""
        return True

    def init(self, anchors: Anchors) -> PyTree:
        """Returns the sampler's state, which is saved: `None`, or a pytree of `[E, ...]` arrays.

        It is also called after a load that has no state for this sampler and view. Then there may
        be anchors already.
        """
        return None

    def observe(self, state: PyTree, anchors: Anchors, change: Change) -> PyTree:
        """Returns the sampler's state after a write or `trim`, given the anchors stored then."""
        return state

    def after_clear(self, state: PyTree, anchors: Anchors) -> PyTree:
        """Returns the sampler's state after `Buffer.clear`; by default a new one."""
        return self.init(anchors)

    def take(self, state: PyTree, anchors: Anchors, size: int) -> tuple[PyTree, Array, Array]:
        """For a sampler that consumes: its new state, and the `[size]` `env` and `age` taken.

        `Buffer.take` draws the rows whose age is -1 by the sampler in its field `then`, if it has
        one. It needs a view whose `Rule` has a `lookahead`.
        """
        raise NotImplementedError

    def waiting(self, state: PyTree) -> Array:
        """For a sampler that consumes: how many anchors of each env `take` could give, `[E]`."""
        raise NotImplementedError

    def num_dropped(self, state: PyTree) -> Array | int:
        """For a sampler that consumes: `[E]` counts whose sum is `Stats.dropped_anchors`."""
        return 0


def overrides(sampler: Any, method: str, base: type = Sampler) -> bool:
    """Whether a sampler, or its class, has another `method` than `base`."""
    cls = sampler if isinstance(sampler, type) else type(sampler)
    return getattr(cls, method) is not getattr(base, method)


class MassSampler(Sampler):
    """A sampler for which the buffer stores a mass with each anchor, and draws in proportion.

    The buffer owns the masses and their sum tree. It shards and saves them, and zeroes those of
    anchors that leave. A subclass says what mass a new anchor has, and what an update does.

    A positive mass is clipped to `2**-96 .. 2**96`, and an anchor with mass 0 is never drawn. A
    negative mass is 0. NaN leaves the mass as it was, or for a new anchor gives the largest so far.
    Both count in `Stats.ignored_priorities`.

    Examples:
        >>> from jaxreplay import Buffer
        >>> class Squared(MassSampler):
        ...     def initial_mass(self, row):
        ...         return row.data**2
        >>> buffer = Buffer(2, sampler=Squared())
        >>> state = buffer.extend(buffer.init(0), [1, 3])
        >>> [round(p, 2) for p in buffer.contents(state).probability.tolist()]
        [0.1, 0.9]
    """

    def initial_mass(self, row: Rows) -> Any:
        """The scalar mass of a step that becomes an anchor, or `None` for the largest so far.

        `row` is that one step, after hooks and returns: unbatched, not normalized and not stacked.
        """
        return None

    def updated_mass(self, values: Array) -> Array:
        """The masses that `Buffer.update_priorities` sets, for its `[N]` float `values`."""
        return values

    @property
    def exponent(self) -> float | None:
        """If masses are a power of the values, its exponent. `load` rescales by a new one.

        Saved masses are restored if both samplers have an exponent, or neither has.
        """
        return None

    def mass(self, state: PyTree, anchors: Anchors, env: Array, age: Array) -> Array:
        return anchors.mass(env, age)

    def total(self, state: PyTree, anchors: Anchors) -> Array:
        return anchors.total_mass()

    def draw(self, state: PyTree, anchors: Anchors, key: Array, size: int) -> EnvAndAge:
        return anchors.draw_by_mass(key, size)
