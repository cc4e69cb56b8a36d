"""The structure, shapes and dtypes of one step, and the checks against them."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from jaxreplay._schema.casting import Leaf, Shape, cast, cast_flag, flag_array, is_float, leaf_of
from jaxreplay._schema.paths import children, names
from jaxreplay._step import PyTree, Step

FLAGS = ("terminated", "truncated", "first")
MAX_LEAVES = 1024
MAX_DEPTH = 64


@dataclasses.dataclass(frozen=True)
class Field:
    """One pytree of a step, such as `obs`."""

    treedef: Any
    leaves: tuple[Leaf, ...]

    @staticmethod
    def of(name: str, example: PyTree) -> "Field":
        found, treedef = jax.tree.flatten_with_path(example)
        return Field(treedef, tuple(leaf_of(name + keystr(path), x) for path, x in found))

    @staticmethod
    def single(shape: Shape, dtype: Any) -> "Field":
        return Field(jax.tree.structure(0), (Leaf(shape, np.dtype(dtype)),))

    @property
    def tree(self) -> PyTree:
        """The pytree, with a `Leaf` for each array."""
        return self.treedef.unflatten(self.leaves)

    @functools.cached_property
    def paths(self) -> tuple[tuple[Any, ...], ...]:
        return tuple(path for path, _ in jax.tree.leaves_with_path(self.tree))

    @functools.cached_property
    def suffixes(self) -> list[str]:
        """The paths as messages show them, such as `['x']`."""
        return [keystr(path) for path in self.paths]

    @property
    def slash_paths(self) -> list[str]:
        """The paths as users write them, such as `sensors/depth`."""
        return ["/".join(names(path)) for path in self.paths]

    def under(self, argument: str, paths: tuple[str, ...]) -> list[bool]:
        """For each leaf of `obs`, whether it is at or below one of the paths in an argument."""
        for path in paths:
            if not any(f"{x}/".startswith(f"{path}/") for x in self.slash_paths):
                known = (
                    ", ".join(map(repr, filter(None, self.slash_paths))) or "none: it is one array"
                )
                raise ValueError(
                    f"{argument} has {path!r}, which is not in obs. Its paths are {known}."
                )
        return [f"{x}/".startswith(tuple(f"{path}/" for path in paths)) for x in self.slash_paths]

    def __reduce__(self) -> tuple[Any, ...]:
        return Field, (self.treedef, self.leaves)

    def flatten(self, name: str, tree: PyTree) -> list[Any]:
        """What `tree` has in place of each leaf, which may be a list of numbers."""
        try:
            return self.treedef.flatten_up_to(tree)
        except (TypeError, ValueError):
            raise self._mismatch(name, tree) from None

    def check(self, name: str, tree: PyTree, leading: Shape) -> PyTree:
        """Returns `tree` cast to this field, with every leaf behind the `leading` axes."""
        cells = zip(self.suffixes, self.flatten(name, tree), self.leaves, strict=True)
        return self.treedef.unflatten([cast(name + at, x, leading, leaf) for at, x, leaf in cells])

    def check_part(self, name: str, tree: PyTree, leading: Shape) -> list[Any]:
        """Like `check` for a sub-tree. Returns one entry for each leaf, `None` if not given."""
        given = self._match(name, tree)
        for i, x in given.items():
            given[i] = cast(name + self.suffixes[i], x, leading, self.leaves[i])
        return [given.get(i) for i in range(len(self.leaves))]

    def find(self, tree: PyTree, position: int) -> Any:
        """What `tree` has at the path of one leaf, or `None`. Its other parts may be anything."""
        for name in names(self.paths[position]):
            tree = children(tree)[0].get(name)
        return tree

    def _match(self, name: str, tree: PyTree) -> dict[int, Any]:
        known = {names(path): i for i, path in enumerate(self.paths)}
        found = jax.tree.leaves_with_path(
            tree, lambda path, x: x is not None and names(path) in known, is_leaf_takes_path=True
        )
        for path, _ in found:
            if names(path) not in known:
                expected = ", ".join(name + at for at in self.suffixes) or "nothing"
                raise ValueError(
                    f"{name}{keystr(path)} is not a leaf of the example given to init, which has "
                    f"{expected} there. Leave it out, or add it to the example."
                )
        return {known[names(path)]: value for path, value in found}

    def _mismatch(self, name: str, tree: PyTree) -> ValueError:
        given = self._match(name, tree)
        if missing := [name + at for i, at in enumerate(self.suffixes) if i not in given]:
            return ValueError(f"Missing {', '.join(missing)}: give every leaf of init's example.")
        return ValueError(
            f"{name} has the structure {jax.tree.structure(tree)}, expected {self.treedef}. "
            "Use the same containers as the example given to init."
        )


def _refuse_mapping(name: str, reward: Any) -> None:
    if isinstance(reward, Mapping):
        raise TypeError(
            f"{name} is a dict, but it must be one array, so that it can be summed. Stack the "
            "values on a last axis, with an entry for each agent or objective, or give their sum "
            "and keep the dict in extras."
        )


def check_limits(example: PyTree) -> None:
    """Refuses an example that is nested too deeply, or that would take too long to compile."""
    found = jax.tree.leaves_with_path(
        example, lambda path, _: len(path) > MAX_DEPTH, is_leaf_takes_path=True
    )
    for path, _ in found:
        if len(path) > MAX_DEPTH:
            raise ValueError(
                f"example{keystr(path[:3])}... is nested more than {MAX_DEPTH} levels deep, which "
                "is the limit. Flatten it."
            )
    if len(found) > MAX_LEAVES:
        raise ValueError(
            f"example has {len(found):,} leaves, and the limit is {MAX_LEAVES:,}, since each takes "
            "time to compile. Stack leaves of one dtype into arrays. A Python list counts as a "
            "leaf for each number: give it as np.array(...)."
        )


def _field(name: str, example: Any) -> Field:
    if name not in ("reward", "continuation"):
        return Field.of(f"example.{name}", example)
    _refuse_mapping(f"example.{name}", example)
    leaf = leaf_of(f"example.{name}", example)
    if leaf.dtype.kind == "c":
        raise TypeError(f"example.{name} must be real, got {leaf}.")
    return Field.single(leaf.shape, leaf.dtype if is_float(leaf) else np.float32)


@dataclasses.dataclass(frozen=True)
class Schema:
    """What a buffer records. A plain item is kept as a step with nothing but `extras`.

    Attributes:
        is_shuffled: Whether the steps came from a file whose rows are not in time order.
    """

    recorded: tuple[tuple[str, Field], ...]
    required_flags: tuple[str, ...]
    plain: bool
    is_shuffled: bool = False

    @staticmethod
    def of(example: PyTree) -> "Schema":
        plain = not isinstance(example, Step)
        if not jax.tree.leaves(example if plain else example.obs):
            raise ValueError(f"example{'' if plain else '.obs'} has no array. Give one step.")
        if plain:
            return Schema((("extras", Field.of("example", example)),), (), plain=True)
        given = {name: x for name, x in example._asdict().items() if x is not None}
        flags = tuple(name for name in FLAGS if name in given)
        for name in flags:
            flag_array(f"example.{name}", given.pop(name), ())
        fields = {name: _field(name, value) for name, value in given.items()}
        if "next_obs" in fields:
            _check_next_obs(fields["obs"], fields["next_obs"])
            fields["next_obs"] = fields["obs"]
        if "continuation" in fields and "reward" in fields:
            _check_continuation(fields["continuation"].leaves[0], fields["reward"].leaves[0])
        return Schema(tuple(fields.items()), flags, plain=False)

    @functools.cached_property
    def fields(self) -> dict[str, Field]:
        return dict(self.recorded)

    @property
    def example(self) -> PyTree:
        """An example that has this schema."""
        trees = {name: field.tree for name, field in self.recorded}
        trees |= dict.fromkeys(self.required_flags, Leaf((), np.dtype(bool)))
        trees = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), trees)
        return trees["extras"] if self.plain else Step(**trees)

    def names(self, field: str) -> list[str]:
        """The paths of a field's leaves, such as `obs['x']`. Any other column is one leaf."""
        back, field = split_older(field)
        if field not in self.fields:
            return [field]
        name = older_name(back, "item" if self.plain else field)
        return [name + at for at in self.fields[field].suffixes]

    @property
    def leaves(self) -> dict[str, Leaf]:
        """Every recorded leaf, by its path."""
        pairs = [zip(self.names(name), field.leaves, strict=True) for name, field in self.recorded]
        return dict(itertools.chain(*pairs))

    def slash_paths(self) -> Iterator[tuple[str, str, int, Leaf]]:
        """Each leaf's path such as `"obs/pixels"`, its field, its position there, and the leaf."""
        for name, field in self.recorded:
            for position, suffix in enumerate(field.slash_paths):
                path = "/".join(filter(None, ("" if self.plain else name, suffix)))
                yield path, name, position, field.leaves[position]

    def with_obs(self, leaves: list[Leaf]) -> "Schema":
        """With these leaves in `obs` and `next_obs`."""
        obs = Field(self.fields["obs"].treedef, tuple(leaves))
        recorded = [(n, obs if n in ("obs", "next_obs") else field) for n, field in self.recorded]
        return dataclasses.replace(self, recorded=tuple(recorded))

    def require(self, user: str, *names: str) -> None:
        for name in names:
            needs = f"{user} needs {name}, but the example given to init is"
            if self.plain:
                fields = ", ".join(f"{field}=..." for field in dict.fromkeys(("obs", *names)))
                raise ValueError(
                    f"{needs} a plain item, whose keys mean nothing to the buffer. Give init and "
                    f"add a Step instead, such as Step({fields}, terminated=...)."
                )
            if name not in self.fields:
                raise ValueError(f"{needs} a Step without it. Record it: Step(..., {name}=...).")

    def check(self, name: str, step: PyTree, leading: Shape) -> Step:
        """Returns what the user gave as a `Step` of arrays in their storage dtypes."""
        fields = self.fields
        if self.plain:
            return Step(None, extras=fields["extras"].check(name, step, leading))
        if not isinstance(step, Step):
            got = f"got {type(step).__name__}. {_how_to_make_a_step(step)}"
            raise TypeError(f"{name} must be a Step, like the example; {got}")
        checked = {}
        for key, value in zip(Step._fields, step, strict=True):
            if value is None:
                if key in fields or key in self.required_flags:
                    raise ValueError(f"{name}.{key} is None, but the example has it. Give it.")
            elif key in FLAGS:
                checked[key] = cast_flag(f"{name}.{key}", value, leading)
            elif key in fields:
                if key in ("reward", "continuation"):
                    _refuse_mapping(f"{name}.{key}", value)
                checked[key] = fields[key].check(f"{name}.{key}", value, leading)
            else:
                raise ValueError(
                    f"{name}.{key} is given, but the example lacks it, so it would be lost. "
                    "Add it to the example given to init, or leave it out."
                )
        return Step(**checked)


def _how_to_make_a_step(given: Any) -> str:
    if type(given) is not tuple:
        return "Name its parts: Step(obs=..., action=..., reward=...)."
    if len(given) == 2 and isinstance(given[0], Step):
        return "An adapter returns a step and a mask: pass both, as in add(*env.step(action))."
    return (
        "What env.step returns lacks the observation and action that led to it. Build the Step "
        "yourself, or step the env through an adapter of jaxreplay.envs."
    )


def _check_next_obs(obs: Field, next_obs: Field) -> None:
    pairs = zip(obs.suffixes, next_obs.leaves, obs.leaves, strict=False)
    for at, got, wanted in ("'s structure", next_obs.treedef, obs.treedef), *pairs:
        if got != wanted:
            but = f"but example.obs{at} is {wanted}. Make them alike."
            raise ValueError(f"example.next_obs{at} is {got}, {but}")


def _check_continuation(continuation: Leaf, reward: Leaf) -> None:
    pairs = zip(reversed(continuation.shape), reversed(reward.shape), strict=False)
    if any(1 not in (c, r) and c != r for c, r in pairs):
        raise ValueError(
            f"example.continuation has shape {continuation.shape}, which does not broadcast "
            f"against the reward's {reward.shape}. Give each one value, or one per agent."
        )


def older_name(back: int, name: str) -> str:
    """The name in saves of a stack's frame that is `back` before its newest, as in `back2:obs`."""
    return f"back{back}:{name}" if back else name


def split_older(name: str) -> tuple[int, str]:
    """Undoes `older_name`."""
    match = re.match(r"back(\d+):", name)
    return (int(match[1]), name[match.end() :]) if match else (0, name)
