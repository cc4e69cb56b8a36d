"""The one static description of a state: what a buffer and an example decide."""

import dataclasses
import functools
import hashlib
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._arrays.returns import float_dtype
from jaxreplay._schema import Field, Schema
from jaxreplay._store.frames import FrameLayout, takes_stacks
from jaxreplay._store.ring import Ring
from jaxreplay._store.rule import Rule, has_gaps, rule_key
from jaxreplay._store.table import WORD_FIELD, Table

REVISION = 5
"""Raise it with any change to what the arrays of a state mean."""


@dataclasses.dataclass(frozen=True)
class Layout:
    given: Schema
    """What the user adds."""
    schema: Schema
    """Like `given`, with single frames in place of stacks."""
    ring: Ring
    env_axis: bool
    frames: FrameLayout | None
    finished_only: bool
    """Steps of an open episode cannot be drawn."""
    has_returns: bool
    scale_sources: tuple[int, ...]
    """With `Normalize`: for each leaf of `obs`, the leaf whose statistics scale it, or -1."""
    long_runs: bool = False
    """Whether the default view's rows are long windows."""
    rules: tuple[Rule, ...] = ()
    """The rules whose anchors the state can find, the default view's first."""
    lookahead: int = 0
    """An anchor's row grows until this many steps follow it. It is 0 without a queue."""
    masses_from_rows: bool = False
    """Whether the sampler reads the step of each new anchor."""
    longest_write: int = 2**31
    """The most steps per env that may be appended before hooks and samplers see them."""
    other_arrays: tuple[str, ...] = ()
    """The names, shapes and dtypes of the state's arrays beside the store."""

    def replace(self, **fields: Any) -> "Layout":
        return dataclasses.replace(self, **fields)

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves out the cached properties."""
        return Layout, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    @functools.cached_property
    def key(self) -> str:
        """A name that differs wherever the same arrays would mean something else."""
        fields = (*self.schema.recorded, *self.columns.items())
        facts = {
            "leaves": [(self.schema.names(n), list(map(str, field.leaves))) for n, field in fields],
            "ring": (self.ring.capacity, self.ring.num_envs, self.ring.env_major),
            "long_runs": self.long_runs,
            "rules": list(map(rule_key, self.rules)),
            "frames": self.frames and (self.frames.history, self.frames.width, self.frames.stacked),
            "lookahead": self.lookahead,
            "other_arrays": self.other_arrays,
            "masses_from_rows": self.masses_from_rows,
        }
        digest = hashlib.sha256(json.dumps(facts).encode()).hexdigest()
        return f"jaxreplay_layout_{REVISION}_{digest[:12]}"

    @property
    def signature(self) -> tuple[int, ...]:
        """The shape of an array of 210 bytes that spells out the last 16 bits of `key`.

        Checkpointers that store no names, such as Equinox's, compare only shapes and dtypes. An
        array of size 0 could have any shape, but Orbax does not save those.
        """
        shape = [1] * 16
        for digit, prime in zip(self.key[-4:], (2, 3, 5, 7), strict=True):
            shape[int(digit, 16)] *= prime
        return 1, *shape

    @property
    def capacity(self) -> int:
        """The most steps that all envs together store."""
        return self.ring.capacity * self.ring.num_envs

    @property
    def history(self) -> int:
        """How many earlier steps a step's stack is built from."""
        return self.frames.history if self.frames else 0

    @property
    def takes_stacks(self) -> bool:
        """Whether observations are added as stacks."""
        return takes_stacks(self.frames.option if self.frames else None)

    @property
    def slots_per_step(self) -> int:
        """The most that one step takes, and so the most steps that it evicts."""
        return self.frames.most_per_step if self.frames else 1

    def with_env_axis(self, tree: Any, axis: int = 0) -> Any:
        """The user's arrays as ops take them. With jit disabled they may be NumPy's."""
        return jax.tree.map(lambda x: jnp.expand_dims(x, () if self.env_axis else axis), tree)

    def without_env_axis(self, tree: Any, axis: int = 0) -> Any:
        return tree if self.env_axis else jax.tree.map(lambda x: x.squeeze(axis), tree)

    def resolve(self, rule: Rule) -> Rule:
        """A view's rule, with the conditions that this buffer adds."""
        unpadded = self.frames.min_timestep if self.frames else 0
        return dataclasses.replace(
            rule,
            min_timestep=max(rule.min_timestep, rule.before + unpadded if unpadded else 0),
            finished_only=rule.finished_only or self.finished_only,
            needs_next_obs=rule.needs_next_obs and "next_obs" not in self.schema.fields,
            lookahead=None,
        )

    def name(self, rule: Rule) -> str:
        """The key of a rule's index and span, and the column of its ranks."""
        return f"rank{self.rules.index(rule)}"

    @property
    def indexed(self) -> dict[str, Rule]:
        return {self.name(rule): rule for rule in self.rules if has_gaps(rule)}

    @property
    def ranks(self) -> Ring:
        """The ring of every index, and of the masses."""
        return dataclasses.replace(self.ring, env_major=False)

    @functools.cached_property
    def tables(self) -> dict[str, Table]:
        """`Store` says what they hold."""
        tables = {"steps": Table(self.ring.slots, self.columns, self.long_runs)}
        tables |= dict.fromkeys(self.indexed, Table(self.ring.slots, {"window_end": WORD_FIELD}))
        if self.frames and self.frames.has_ring:
            tables["frames"] = self.frames.table
        return tables

    @property
    def has_separate_obs(self) -> bool:
        return any(table.has_separate_obs for table in self.tables.values())

    @functools.cached_property
    def columns(self) -> dict[str, Field]:
        """What a step's row holds."""
        fields = self.schema.fields | dict.fromkeys(self.indexed, WORD_FIELD)
        fields |= {"timestep": Field.single((), jnp.int32), "end": WORD_FIELD}
        if self.frames and self.frames.has_ring:
            fields = {n: x for n, x in fields.items() if n not in ("obs", "next_obs")}
            fields |= self.frames.columns
        if self.has_returns:
            terms = [fields[n].leaves[0] for n in ("reward", "continuation") if n in fields]
            shape = np.broadcast_shapes(*(leaf.shape for leaf in terms))
            fields["return_to_go"] = Field.single(shape, float_dtype(terms[0]))
        # The columns that n-step sums and returns read are neighbours, between the observations.
        order = ("obs", "action", "extras", *self.indexed, "depth", "frame", "return_to_go")
        order += ("timestep", "end", "reward", "continuation", "next_obs")
        return {name: fields[name] for name in order if name in fields}
