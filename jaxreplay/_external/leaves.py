"""`ExternalLeaves`: which leaves are outside the state, and how a batch gets them back."""

import abc
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import partial_eval

from jaxreplay._executor import Executor
from jaxreplay._external.references import Reference, computed_with, decode, is_reference
from jaxreplay._external.store import LeafStore, Lease
from jaxreplay._ops import inputs
from jaxreplay._schema import Leaf, Schema
from jaxreplay._step import PyTree, Step, StepId
from jaxreplay._store import Stacking, Store
from jaxreplay._xla import in_this_precision, is_key
from jaxreplay.custom import MassSampler, Reader

OBSERVED = ("obs", "next_obs")


class External(NamedTuple):
    """One leaf that is kept outside the state."""

    field: str
    position: int
    """Among the leaves of its field."""
    frame: Leaf
    """What one reference stands for."""
    is_stacked: bool
    """Whether `Frames` stacks it."""


def leaf_paths(schema: Schema) -> dict[str, tuple[str, int]]:
    """The field and position of each leaf that can be kept outside, by its path."""
    return {
        path or "item": (name, position)
        for path, name, position, leaf in schema.slash_paths()
        if name in ("obs", "action", "extras") and not is_key(leaf)
    }


def paths_under(schema: Schema, argument: str, given: Sequence[str]) -> list[str]:
    """The paths of the leaves at or below those that the user gave."""
    known = leaf_paths(schema)
    wanted = [
        f"{x}/" if schema.plain else f"{x}/".replace("next_obs/", "obs/", x.startswith("next_obs"))
        for x in given
    ]
    for path, prefix in zip(given, wanted, strict=True):
        if not any(f"{x}/".startswith(prefix) for x in known):
            raise ValueError(
                f"{argument} has {path!r}, but the leaves that can be kept outside the state are "
                f"{', '.join(map(repr, known))}."
            )
    return [x for x in known if f"{x}/".startswith(tuple(wanted))]


class ExternalLease(Lease):
    """Reads leaves that never change."""

    is_needed = True

    def __init__(self, leaves: "ExternalLeaves") -> None:
        self.leaves = leaves

    def resolve(self, tree: PyTree, place: Any = None, stacks: bool = True) -> PyTree:
        return self.leaves.resolve(tree, place, stacks, self)


class ExternalLeaves(LeafStore, abc.ABC):
    """The leaves at `paths` of steps like `given`. A subclass says where they are.

    Attributes:
        leaves: By path.
        example: The example for the state, with references.
    """

    has_leaves = True
    name: str
    """How messages call the feature."""
    refused: ClassVar[dict[str, str]] = {
        "state": "The state lacks the large leaves: use this buffer's methods.",
        "jit": "Compile the learner with jax.jit, and pass it sample().",
    }
    """The calls that cannot work, and what to do instead."""

    def __init__(self, executor: Executor, given: Schema, paths: Sequence[str]) -> None:
        super().__init__(layout := executor.spec.layout_for(given))
        self.executor = executor
        self.leaves: dict[str, External] = {}
        for path, (field, position) in leaf_paths(given).items():
            if path in paths:
                is_stacked = field == "obs" and bool(layout.frames and layout.frames.option.stack)
                is_stacked = is_stacked and layout.frames.stacked[position]  # type: ignore[union-attr]
                frame = layout.schema.fields[field].leaves[position]
                self.leaves[path] = External(field, position, frame, is_stacked)
        self._check_options()
        example = Step(None, extras=given.example) if given.plain else given.example
        example = self.with_references(example, self._example_code)
        self.example = example.extras if given.plain else example
        self.state_layout = executor.spec.layout_for(Schema.of(self.example))
        self._prefetcher = _prefetcher()

    @abc.abstractmethod
    def read(self, path: str, numbers: np.ndarray, lease: Any) -> np.ndarray:
        """Returns `[N, ...]` frames, and zeros for the number 0. Raises for one that is unknown."""

    def refuse(self, what: str, fix: str) -> ValueError:
        return ValueError(f"{what} is not available with {self.name}. {fix}")

    def _check_options(self) -> None:
        spec = self.executor.spec
        if self.executor.sharding:
            raise self.refuse("A ShardedBuffer", "Use a Buffer, and shard with batch_device=.")
        if spec.hooks:
            raise self.refuse("EpisodeHook", "Change the steps before they are stored.")
        goals = tuple(f"obs/{key}/" for keys in spec.goals for key in keys)
        on_device = "Keep that leaf on the device"
        for path, leaf in self.leaves.items():
            if f"{path}/".startswith(goals):
                raise self.refuse(f"Hindsight on {path!r}", f"{on_device}.")
            if (
                leaf.field == "obs"
                and spec.normalize
                and self.layout.scale_sources[leaf.position] >= 0
            ):
                raise self.refuse(f"Normalize on {path!r}", f"{on_device}, or add it to skip=.")
        if self.layout.masses_from_rows and (read := self._read_by(spec.parts.samplers[-1])):
            what = f"{spec.parts.samplers[-1]!r}, whose function reads {read!r},"
            raise self.refuse(what, f"{on_device}, or add the number that it needs as an extra.")

    def _read_by(self, sampler: Any) -> str | None:
        """The path of a leaf on which a `MassSampler`'s mass for a new anchor depends."""
        assert isinstance(sampler, MassSampler)
        id = StepId(np.zeros((), np.int32), np.zeros((), np.uint32))
        row = jax.eval_shape(lambda: Reader(Store.zeros(self.layout)).at(id, raw=True))
        jaxpr = jax.make_jaxpr(sampler.initial_mass)(row).jaxpr
        _, used = partial_eval.dce_jaxpr(jaxpr, True)
        data = jax.tree.unflatten(jax.tree.structure(row), used).data
        step = Step(None, extras=data) if self.layout.given.plain else data
        return next((path for path, _, is_used in self.values(step) if is_used), None)

    def check_call(self, call: str) -> None:
        if call in self.refused:
            raise self.refuse(call, self.refused[call])

    def check_trim(self, by: Any) -> None:
        if by is not None:
            field, position = inputs.scalar_leaf(self.layout, by)
            field = "obs" if field in OBSERVED else field
            if any(leaf[:2] == (field, position) for leaf in self.leaves.values()):
                raise self.refuse(f"trim by {by!r}", "Keep that leaf on the device.")

    def check_write(self, id: Any, values: dict[str, Any]) -> None:
        given = inputs.writes(self.layout, inputs.ids("id", id), values)
        for path, leaf in self.leaves.items():
            if leaf.field in given and given[leaf.field][leaf.position] is not None:
                fix = "Keep the leaves that change on the device."
                raise self.refuse(f"write to {path!r}", fix)

    def lease(self, tree: PyTree = None) -> Lease:
        return ExternalLease(self)

    def _example_code(self, path: str, field: str, _: Any) -> Any:
        return jax.ShapeDtypeStruct(self.code_shape(path), np.uint32)

    def _stacking(self, path: str) -> Stacking | None:
        frames = self.layout.frames
        return frames.stacking if frames and self.leaves[path].is_stacked else None

    def _frame_code(self, path: str) -> Leaf:
        """A frame's code. Where a stack's axis is not simply in front, it has a frame's axes."""
        shape: list[int] = []
        if (stacking := self._stacking(path)) and (stacking.axis or stacking.channels):
            shape = [1] * len(self.leaves[path].frame.shape)
            if stacking.channels:
                shape[stacking.axis] = stacking.channels
        return Leaf(tuple(shape), np.dtype(np.uint32))

    def code_shape(self, path: str) -> tuple[int, ...]:
        """The shape of the codes for one step, which has a stack of them with `stacked_input`."""
        width = self.layout.frames.width if self.layout.frames else 1
        return self.as_codes(path, np.zeros(width, np.uint32)).shape

    def as_codes(self, path: str, codes: np.ndarray) -> np.ndarray:
        """Arranges the `[..., width]` codes of the frames that were added as the state's leaf."""
        stacking = self._stacking(path) if self.layout.takes_stacks else None
        shape = self._frame_code(path).shape
        codes = codes if stacking else codes[..., -1]
        each = codes.reshape(codes.shape + (1,) * len(shape)) + np.zeros(shape, np.uint32)
        return stacking.join(each, codes.ndim - 1) if stacking else each

    def values(self, step: Step) -> list[tuple[str, str, Any]]:
        """The path, the field and the value of each external leaf that `step` has."""
        found = []
        self.with_references(step, lambda *x: found.append(x))
        return found

    def with_references(self, step: Step, code_of: Callable[[str, str, Any], Any]) -> Step:
        """Replaces each external leaf by a reference to `code_of(path, field, value)`."""
        changed: dict[str, list[Any]] = {}
        fields = self.layout.given.fields
        for path, leaf in self.leaves.items():
            for name in OBSERVED if leaf.field == "obs" else (leaf.field,):
                if (tree := getattr(step, name)) is not None:
                    leaves = changed.setdefault(name, fields[name].flatten(name, tree))
                    leaves[leaf.position] = Reference(
                        path, code_of(path, name, leaves[leaf.position])
                    )
        return step.replace(
            **{name: fields[name].treedef.unflatten(x) for name, x in changed.items()}
        )

    def resolve(self, tree: PyTree, place: Any, stacks: bool, lease: Lease) -> PyTree:
        """As `Lease.resolve`. Leaves that `tree` has no reference to are not read."""
        nodes, structure = jax.tree.flatten(tree, is_reference)
        for path in self.leaves:
            at = [i for i, x in enumerate(nodes) if is_reference(x) and x.path == path]
            codes = {i: np.asarray(nodes[i].code) for i in at if nodes[i].code is not None}
            values = self._read_together(path, codes, stacks, lease) if codes else {}
            values = values if place is None else jax.device_put(values, place)
            for i in at:
                nodes[i] = values.get(i)
        return jax.tree.unflatten(structure, nodes)

    def _read_together(
        self, path: str, codes: dict[int, np.ndarray], stacks: bool, lease: Lease
    ) -> dict[int, Any]:
        """`obs` and `next_obs` share most frames, which are then decoded once."""
        found = {i: self._one_for_each_frame(path, code, stacks) for i, code in codes.items()}
        numbers = decode(np.concatenate([code.ravel() for code, _ in found.values()]))
        frames = self.read(path, numbers, lease)
        values = {}
        for i, (code, stacking) in found.items():
            own = frames[: code.size].reshape(code.shape + frames.shape[1:])
            values[i] = stacking.join(own, code.ndim - 1) if stacking else own
            frames = frames[code.size :]
        return values

    def _one_for_each_frame(
        self, path: str, code: np.ndarray, stacks: bool
    ) -> tuple[np.ndarray, Stacking | None]:
        """Undoes `as_codes`. Also returns how to join the frames, if they are of a stack."""
        one = self._frame_code(path)
        stacking = self._stacking(path) if stacks and one.shape else None
        stack = stacking.stack_of(one).shape if stacking else ()
        if stacking and code.shape[-len(stack) :] == stack:
            code = stacking.split(code, code.ndim - len(stack))
        else:
            stacking = None
        if code.dtype != np.uint32 or code.shape[code.ndim - len(one.shape) :] != one.shape:
            raise computed_with(path)
        first: Any = (..., *[0] * len(one.shape))
        return code[first], stacking

    def in_background(self, work: Callable[..., Any], *args: Any) -> Future[Any]:
        return self._prefetcher.submit(in_this_precision(work), *args)

    def close(self) -> None:
        prefetcher, self._prefetcher = self._prefetcher, _prefetcher()
        prefetcher.shutdown()

    def obs_stats(self, stats: PyTree) -> PyTree:
        def widened(x: Any) -> Any:
            return (
                jnp.broadcast_to(x.code, self.leaves[x.path].frame.shape) if is_reference(x) else x
            )

        return jax.tree.map(widened, stats, is_leaf=is_reference)

    def around(self, fn: Callable[[PyTree], PyTree], obs: PyTree) -> PyTree:
        result = fn(self.with_references(Step(obs), lambda path, field, x: x).obs)
        return jax.tree.map(
            lambda x: x.code if is_reference(x) else x, result, is_leaf=is_reference
        )


def _prefetcher() -> ThreadPoolExecutor:
    """A pool of one thread, which starts at the first use and ends with the pool."""
    return ThreadPoolExecutor(1, "jaxreplay-prefetch")
