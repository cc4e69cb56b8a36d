"""`Offload`: keeps a buffer's large leaves in host memory or in files, in a ring for each."""

import contextlib
import copy
import dataclasses
import functools
import math
import os
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np

from jaxreplay import _arguments
from jaxreplay._config import Config
from jaxreplay._executor import Executor
from jaxreplay._external import numbering, rings
from jaxreplay._external.leaves import OBSERVED, ExternalLease, ExternalLeaves, paths_under
from jaxreplay._external.references import decode, encode, is_reference
from jaxreplay._external.slots import Displaced, Slots
from jaxreplay._external.store import Lease, Written
from jaxreplay._schema import Schema, Shape
from jaxreplay._step import PyTree, Step
from jaxreplay._xla import to_numpy

_BLOCK_BYTES = 2**24  # `extend` compares and writes about this much at a time.
_MAX_KEPT_BYTES = 2**30  # Of overwritten frames, for one reader of the whole buffer.


class Offload(Config):
    """Keeps large leaves of a `StatefulBuffer` outside its state, and reads them for each batch.

    The index, the priorities and the other leaves stay on the device, and every method returns what
    it would without `Offload`. With `Frames`, each frame is kept once.

    Attributes:
        paths: The leaves or subtrees, such as `"obs/pixels"`. `next_obs` follows `obs`.
        folder: Keeps them in files there, rather than in host memory. It is scratch space, which is
            reserved at the start: only a save resumes a run.
        compress: Compresses each frame in host memory, without loss.

    Examples:
        >>> from jaxreplay import Buffer, StatefulBuffer
        >>> step = Step(obs={"pixels": np.ones((84, 84), np.uint8), "speed": 0.0})
        >>> replay = StatefulBuffer(Buffer(1000), step, offload=Offload("obs/pixels"))
        >>> replay.add(step)
        >>> replay.sample(2).data.obs["pixels"].shape, replay.stats().nbytes < 20_000
        ((2, 84, 84), True)
    """

    paths: str | Sequence[str]
    folder: str | os.PathLike[str] | None = None
    compress: bool = False

    _is_pytree = False

    def __post_init__(self) -> None:
        self._validate(_arguments.several, "paths", kind=str, example='"obs/pixels"')
        self._validate(_arguments.boolean, "compress")
        if not self.paths:
            raise ValueError('paths is empty. Name the leaves to offload, such as "obs/pixels".')
        if not isinstance(self.folder, str | os.PathLike | None):
            raise TypeError(f"folder must be a path on this machine, got {self.folder!r}.")
        if self.folder is not None and "://" in str(self.folder):
            raise ValueError(f"folder must be on this machine, but {self.folder} is a URL.")
        if self.folder is not None and self.compress:
            raise ValueError("compress works in host memory. Give folder or compress, not both.")


@dataclasses.dataclass
class _Group:
    """The external leaves of one field, which share their numbers and `length` slots per env."""

    slots: Slots
    length: int
    position: numbering.Position

    def references(self, numbers: np.ndarray, env: np.ndarray) -> np.ndarray:
        """References wrap at a multiple of the ring's length, so that each keeps its slot."""
        envs = len(self.position.count)
        period = self.length * ((2**32 - 1) // (self.length * envs))
        return (numbers % period * envs + (env + 1)) * (numbers != numbering.ZEROS)


class _Lease(ExternalLease):
    """An add does not wait for a reader. It gives the reader the frames that it overwrites.

    Attributes:
        kept: Those frames, for each field.
        reading: Held by a reader of the whole buffer, so that an add can wait for it to finish.
    """

    def __init__(self, leaves: "OffloadedLeaves", tree: PyTree, leases: set[Any]) -> None:
        super().__init__(leaves)
        self.kept: dict[str, Displaced] = {leaf.field: {} for leaf in leaves.leaves.values()}
        self.nbytes = 0
        self.reading = threading.RLock()
        self._tree = tree
        self._leases = leases
        leases.add(weakref.ref(self, leases.discard))

    @functools.cached_property
    def _references(self) -> np.ndarray:
        """Fetches the references to the host, which waits for the device."""
        codes = jax.tree.leaves([*filter(is_reference, jax.tree.leaves(self._tree, is_reference))])
        return decode(np.concatenate([np.zeros(0, np.uint32), *(np.ravel(x) for x in codes)]))

    def needs(self, references: np.ndarray) -> np.ndarray | bool:
        return self._tree is None or np.isin(references, self._references)

    def keep(self, field: str, frames: Displaced) -> None:
        """A slot's first frame is the one that it had when the lease was taken."""
        for slot in frames.keys() - self.kept[field].keys():
            self.kept[field][slot] = frames[slot]
            self.nbytes += sum(map(len, frames[slot].rows.values()))

    def __enter__(self) -> Lease:
        self.reading.acquire()
        return self

    def __exit__(self, *exception: object) -> None:
        self._leases.discard(weakref.ref(self))
        self.reading.release()


class OffloadedLeaves(ExternalLeaves):
    name = "offload"
    refused: ClassVar[dict[str, str]] = ExternalLeaves.refused | dict.fromkeys(
        ("Assigning to state", "Pickling or copying"), "Use save and load."
    )

    def __init__(self, executor: Executor, given: Schema, option: Offload) -> None:
        super().__init__(executor, given, paths_under(given, "paths", option.paths))
        self._writing = threading.RLock()
        self._leases: set[weakref.ref[_Lease]] = set()
        self._make_ring: Any = rings.CompressedRing if option.compress else rings.ArrayRing
        if option.folder is not None:
            scratch = rings.Scratch(Path(option.folder).expanduser().absolute())
            self._make_ring = functools.partial(rings.MappedRing, scratch=scratch)
        self._groups = {
            field: self._new_group(field) for field in {x.field for x in self.leaves.values()}
        }

    def _compares(self, field: str) -> bool:
        return field == "obs" and bool(self.layout.frames and self.layout.frames.has_ring)

    def _new_group(self, field: str, reused: dict[str, rings.HostRing] | None = None) -> _Group:
        layout = self.layout
        envs = layout.ring.num_envs
        per_step = 1 + (field == "obs" and "next_obs" in layout.given.fields)
        length = (layout.ring.length + 1) * per_step
        newest = []
        if layout.frames and self._compares(field):
            # With the spare frames, one add overwrites none that the device still refers to.
            length = layout.frames.ring.length + 2 * layout.frames.most_per_step
            for leaf, is_stacked in zip(
                layout.frames.frame.leaves, layout.frames.stacked, strict=True
            ):
                width = layout.frames.width if is_stacked else 1
                newest.append(np.zeros((envs, width, leaf.nbytes), np.uint8))
        slots = 1 + length * envs
        leaves = {path: x for path, x in self.leaves.items() if x.field == field}
        own = reused or {path: self._make_ring(slots, x.frame.nbytes) for path, x in leaves.items()}
        position = numbering.Position(np.zeros(envs, np.int64), np.zeros(envs, np.int64), newest)
        return _Group(Slots(own, slots), length, position)

    def emptied(self) -> "OffloadedLeaves":
        """An empty store with these settings. It reuses the rings if they were never written."""
        other = copy.copy(self)
        groups = {
            field: self._new_group(field, None if x.position.count.any() else x.slots.rings)
            for field, x in self._groups.items()
        }
        vars(other).update(_groups=groups, _leases=set())
        return other

    def lease(self, tree: PyTree = None) -> Lease:
        return _Lease(self, tree, self._leases)

    def _readers(self) -> list[_Lease]:
        return [lease for ref in tuple(self._leases) if (lease := ref())]

    def read(self, path: str, numbers: np.ndarray, lease: _Lease) -> np.ndarray:
        leaf = self.leaves[path]
        rows = self._groups[leaf.field].slots.read(path, numbers, lease.kept[leaf.field])
        return rows.view(leaf.frame.dtype).reshape(len(numbers), *leaf.frame.shape)

    def writing(self) -> contextlib.AbstractContextManager[Any]:
        for lease in self._readers():
            if lease.nbytes > _MAX_KEPT_BYTES:
                with lease.reading:
                    pass
        return self._writing

    def write(self, steps: Step, mask: Any, envs: np.ndarray | None, leading: Shape) -> Written:
        envs = np.arange(self.layout.ring.num_envs) if envs is None else envs
        shape = math.prod(leading) // max(len(envs), 1), len(envs)
        mask = np.ones(shape, bool) if mask is None else np.reshape(np.asarray(mask), shape)
        codes: dict[str, np.ndarray] = {}
        written: dict[str, list[np.ndarray]] = {field: [] for field in self._groups}
        positions: list[tuple[numbering.Position, numbering.Position]] = []
        for field, group in self._groups.items():
            names = [
                x
                for x in (OBSERVED if field == "obs" else [field])
                if getattr(steps, x) is not None
            ]
            if names:
                observed = [
                    self._as_stacks(field, getattr(steps, x), shape, leading) for x in names
                ]
                positions.append((group.position, position := group.position.of(envs)))
                found = encode(self._number(field, observed, mask, envs, position, written[field]))
                codes |= {name: found[:, :, i] for i, name in enumerate(names)}

        def code_of(path: str, field: str, _: Any) -> np.ndarray:
            return self.as_codes(path, codes[field].reshape(*leading, codes[field].shape[-1]))

        def commit() -> None:
            for position, new in positions:
                position.assign(envs, new)
            for field, blocks in written.items():
                for references in blocks:
                    give = functools.partial(self._give_to_readers, field)
                    self._groups[field].slots.commit(references, give)

        return Written(self.with_references(steps, code_of), commit)

    def _as_stacks(self, field: str, tree: Any, shape: Shape, leading: Shape) -> list[np.ndarray]:
        """Views each leaf as `[T, n, frames, ...]`. It has one frame unless the env stacks it."""
        frames = self.layout.frames if field == "obs" else None
        stacks = []
        for position, leaf in enumerate(jax.tree.leaves(tree)):
            x = to_numpy(leaf)
            x = x.reshape(shape + x.shape[len(leading) :])
            if frames and self.layout.takes_stacks and frames.stacked[position]:
                stacks.append(frames.stacking.split(x, 2))
            else:
                stacks.append(x[:, :, None])
        return stacks

    def _number(
        self,
        field: str,
        observed: list[list[np.ndarray]],
        mask: np.ndarray,
        envs: np.ndarray,
        position: numbering.Position,
        written: list[np.ndarray],
    ) -> np.ndarray:
        """Writes the new frames, and appends their references to `written`.

        Returns the references `[T, n, len(observed), width]`.
        """
        group = self._groups[field]
        frames = self.layout.frames if self._compares(field) else None
        found = np.zeros((*mask.shape, len(observed), frames.width if frames else 1), np.uint32)
        block = max(_BLOCK_BYTES * len(mask) // max(sum(x.nbytes for x in observed[0]), 1), 1)
        for start in range(0, len(mask), block):
            env, t = mask[start : start + block].T.nonzero()
            if len(env):
                rows = (0, ...) if mask.shape == (1, len(env)) else (t + start, env)
                stacks = _bytes(observed, rows)
                numbers, is_new = numbering.number(frames, position, env, stacks)
                found[rows] = references = group.references(numbers, envs[env, None, None])
                if numbers.size > group.length:  # Some are overwritten within this block.
                    is_new &= numbers >= position.count[env, None, None] - group.length
                written.append(references[is_new])
                # The ring has spare slots for one step. More may overwrite frames that are stored.
                is_needed = self._is_being_read if len(mask) == 1 else lambda old: old > 0
                with group.slots.overwriting(written[-1], is_needed):
                    self._write(group.slots, stacks, group.slots.of(references), is_new)
        return found

    def _write(
        self, slots: Slots, observed: list[numbering.Stacks], to: np.ndarray, is_new: np.ndarray
    ) -> None:
        for which in np.flatnonzero(is_new.any((0, 2))).tolist():
            for path, ring in slots.rings.items():
                x = observed[which][self.leaves[path].position]
                # A leaf that is not stacked has the newest number.
                at = np.s_[:, which, -x.shape[1] :]
                ring.write(to[at][is_new[at]], x[is_new[at]])

    def _is_being_read(self, references: np.ndarray) -> np.ndarray:
        needs = (lease.needs(references) for lease in self._readers())
        return functools.reduce(np.logical_or, needs, np.zeros(len(references), bool))

    def _give_to_readers(self, field: str, frames: Displaced) -> None:
        for lease in self._readers():
            lease.keep(field, frames)


def _bytes(observed: list[list[np.ndarray]], rows: Any) -> list[numbering.Stacks]:
    def as_bytes(x: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(x).reshape(*x.shape[:2], -1).view(np.uint8)

    return [[as_bytes(x[rows]) for x in stacks] for stacks in observed]
