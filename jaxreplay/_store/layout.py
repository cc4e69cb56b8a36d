"""The one static description of a state: what a buffer and an example decide."""

import dataclasses
import functools
import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._arrays.returns import float_dtype
from jaxreplay._schema import Field, Schema
from jaxreplay._store.ring import Ring
from jaxreplay._store.rule import Rule, has_holes
from jaxreplay._store.table import Table

_REVISION = 3
"""Raise it with any change to what the arrays of a state mean."""

_WORD = Field.single((), jnp.uint32)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Each part of a buffer fills in the fields that concern it."""

    given: Schema
    """What the user adds."""
    schema: Schema
    """What is stored of it."""
    ring: Ring
    env_axis: bool
    rules: tuple[Rule, ...] = ()
    """Whose anchors the state can find. The first is that of the default view."""
    stack: int | None = None
    """An observation is read as this many frames."""
    stack_axis: int = 0
    min_timestep: int = 0
    """Earlier steps of an episode cannot be drawn."""
    finished_only: bool = False
    """Steps of an open episode cannot be drawn."""
    shares_frames: bool = False
    has_returns: bool = False
    lookahead: int = 0
    """An anchor's row grows until this many steps follow it. It is 0 unless a sampler asks."""
    longest_write: int = 2**31
    """The most steps per env that may be appended before the parts catch up."""
    part_states: tuple[str, ...] = ()
    """In words, the arrays that the parts keep."""

    def replace(self, **fields: Any) -> "Layout":
        return dataclasses.replace(self, **fields)

    def __reduce__(self) -> tuple[Any, ...]:
        """Without what is cached, so that the version that unpickles it works out its own key."""
        return Layout, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    @functools.cached_property
    def key(self) -> str:
        """A name that differs wherever the same arrays would mean something else."""
        fields = (*self.schema.recorded, *self.columns.items())
        leaves = [(self.schema.names(name), list(map(str, field.leaves))) for name, field in fields]
        rules = list(map(dataclasses.astuple, self.rules))
        facts = leaves, self.ring, rules, self.history, self.lookahead, self.part_states
        digest = hashlib.sha256(repr(facts).encode()).hexdigest()
        return f"jaxreplay_layout_{_REVISION}_{digest[:12]}"

    @property
    def history(self) -> int:
        """How many earlier frames a step needs."""
        return (self.stack or 1) - 1

    def with_env_axis(self, tree: Any, axis: int = 0) -> Any:
        """The user's arrays as programs have them. With jit disabled they may be NumPy's."""
        return jax.tree.map(lambda x: jnp.expand_dims(x, () if self.env_axis else axis), tree)

    def without_env_axis(self, tree: Any, axis: int = 0) -> Any:
        return tree if self.env_axis else jax.tree.map(lambda x: x.squeeze(axis), tree)

    def settle(self, rule: Rule) -> Rule:
        """A view's rule, with the conditions of this buffer."""
        least = rule.before + self.min_timestep if self.min_timestep else 0
        return dataclasses.replace(
            rule,
            min_timestep=max(rule.min_timestep, least),
            finished_only=rule.finished_only or self.finished_only,
            needs_next_obs=rule.needs_next_obs and "next_obs" not in self.schema.fields,
            lookahead=None,
        )

    def name(self, rule: Rule) -> str:
        """The key of a rule's index and span, and the column of its ranks."""
        return f"rank{self.rules.index(rule)}"

    @property
    def indexed(self) -> dict[str, Rule]:
        return {self.name(rule): rule for rule in self.rules if has_holes(rule)}

    @property
    def ranks(self) -> Ring:
        """The ring of every index, and of the priorities."""
        return Ring(self.ring.capacity, self.ring.num_envs)

    @property
    def frame_ring(self) -> Ring:
        return dataclasses.replace(self.ring, capacity=self.ring.capacity + 1)

    @functools.cached_property
    def tables(self) -> dict[str, Table]:
        """`Store` says what they hold."""
        tables = {"steps": Table(self.ring.slots, self.columns)}
        tables |= dict.fromkeys(self.indexed, Table(self.ring.slots, {"marker": _WORD}))
        if self.shares_frames:
            columns = {"obs": self.schema.fields["obs"], "owner": _WORD}
            tables["frames"] = Table(self.frame_ring.slots, columns)
        return tables

    @functools.cached_property
    def columns(self) -> dict[str, Field]:
        """What is kept of each step."""
        fields = self.schema.fields | dict.fromkeys(self.indexed, _WORD)
        fields |= {"timestep": Field.single((), jnp.int32), "end": _WORD}
        if self.shares_frames:
            del fields["obs"], fields["next_obs"]
            fields["frame"] = _WORD
        if self.has_returns:
            terms = [fields[n].leaves[0] for n in ("reward", "continuation") if n in fields]
            shape = np.broadcast_shapes(*(leaf.shape for leaf in terms))
            fields["return_to_go"] = Field.single(shape, float_dtype(terms[0]))
        # What n-step sums and returns read stands together, between the two observations.
        order = ("obs", "action", "extras", *self.indexed, "frame", "return_to_go", "timestep")
        order += ("end", "reward", "continuation", "next_obs")
        return {name: fields[name] for name in order if name in fields}
