"""`Offload`: keeps a buffer's large leaves in host memory or in files, in a ring for each."""

import copy
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay import _arguments
from jaxreplay._config import Config
from jaxreplay._executor import Executor
from jaxreplay._external import numbering, rings
from jaxreplay._external.leaves import OBSERVED, ExternalLeaves, paths_under
from jaxreplay._external.references import encode
from jaxreplay._schema import Schema, Shape
from jaxreplay._step import Step
from jaxreplay._xla import to_numpy

_BLOCK_BYTES = 2**24  # `extend` compares and writes about this much at a time.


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
    """The external leaves of one field, which share their numbers and slots.

    Attributes:
        length: The slots of each env.
        tags: For each slot, the reference to the frame that is in it now.
    """

    rings: dict[str, rings.Ring]
    length: int
    tags: np.ndarray
    position: numbering.Position

    def references(self, numbers: np.ndarray, env: np.ndarray) -> np.ndarray:
        """They repeat after as many whole laps as 32 bits hold."""
        envs = len(self.position.count)
        period = self.length * ((2**32 - 1) // (self.length * envs))
        return (numbers % period * envs + (env + 1)) * (numbers != numbering.ZEROS)

    def slots(self, references: np.ndarray) -> np.ndarray:
        return np.fmod(references - 1, len(self.tags) - 1) + 1  # 0 stays 0.


class Prepared(NamedTuple):
    """Steps with references, and the two calls that make those valid.

    Attributes:
        steps: For the state.
        write: Writes the frames. For one step, that overwrites none that is still needed.
        advance: Uses up their numbers. Call it exactly if the steps reach the state.
    """

    steps: Step
    write: Callable[[], None]
    advance: Callable[[], None]


class OffloadedLeaves(ExternalLeaves):
    name = "offload"

    def __init__(self, executor: Executor, given: Schema, option: Offload) -> None:
        super().__init__(executor, given, paths_under(given, "paths", option.paths))
        self._make_ring: Any = rings.CompressedRing if option.compress else rings.ArrayRing
        if option.folder is not None:
            scratch = rings.Scratch(Path(option.folder).expanduser().absolute())
            self._make_ring = functools.partial(rings.MappedRing, scratch=scratch)
        self._groups = {
            field: self._new_group(field) for field in {x.field for x in self.leaves.values()}
        }

    def _compares(self, field: str) -> bool:
        return field == "obs" and bool(self.layout.frames and self.layout.frames.has_ring)

    def _new_group(self, field: str, reused: dict[str, rings.Ring] | None = None) -> _Group:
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
        return _Group(own, length, np.zeros(slots, np.uint32), position)

    def emptied(self) -> "OffloadedLeaves":
        """Returns one with no frames. It shares this one's space only if that was never used."""
        other = copy.copy(self)
        groups = {
            field: self._new_group(field, None if x.position.count.any() else x.rings)
            for field, x in self._groups.items()
        }
        vars(other).update(_groups=groups)
        return other

    def read(self, path: str, numbers: np.ndarray) -> np.ndarray:
        leaf = self.leaves[path]
        group = self._groups[leaf.field]
        slots = group.slots(numbers)
        if (group.tags[slots] != numbers).any():
            raise ValueError(
                f"A step refers to a frame of {path!r} that is not stored. Either an earlier write "
                "failed, and the last save should be loaded, or a view computes with that leaf, "
                "which it may only select and arrange."
            )
        return (
            group.rings[path]
            .read(slots)
            .view(leaf.frame.dtype)
            .reshape(len(slots), *leaf.frame.shape)
        )

    def prepare(self, steps: Step, mask: Any, envs: np.ndarray, leading: Shape) -> Prepared:
        """Numbers the external leaves of valid steps of `envs`, and changes nothing.

        The steps and their mask have the `leading` axes: `[T, n]`, without those that add lacks.
        """
        self.wait()  # Prefetched batches must be read before their frames are overwritten.
        shape = math.prod(leading) // max(len(envs), 1), len(envs)
        mask = np.ones(shape, bool) if mask is None else np.reshape(np.asarray(mask), shape)
        codes: dict[str, np.ndarray] = {}
        writes: list[Callable[[], None]] = []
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
                found = encode(self._number(field, observed, mask, envs, position, writes))
                codes |= {name: found[:, :, i] for i, name in enumerate(names)}

        def code_of(path: str, field: str, _: Any) -> np.ndarray:
            return self.as_codes(path, codes[field].reshape(*leading, codes[field].shape[-1]))

        def write() -> None:
            with self.lock:
                for step in writes:
                    step()

        def advance() -> None:
            for position, new in positions:
                position.assign(envs, new)

        return Prepared(self.with_references(steps, code_of), write, advance)

    def _as_stacks(self, field: str, tree: Any, shape: Shape, leading: Shape) -> list[np.ndarray]:
        """Views each leaf as `[T, n, frames, ...]`. It has one frame unless the env stacks it."""
        frames = self.layout.frames if field == "obs" else None
        stacks = []
        for position, leaf in enumerate(jax.tree.leaves(tree)):
            x = to_numpy(leaf)
            x = x.reshape(shape + x.shape[len(leading) :])
            if frames and frames.option.stacked_input and frames.stacked[position]:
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
        writes: list[Callable[[], None]],
    ) -> np.ndarray:
        """Returns the references `[T, n, len(observed), width]`, and appends their writes."""
        group = self._groups[field]
        for ring in group.rings.values():
            ring.check()
        frames = self.layout.frames if self._compares(field) else None
        found = np.zeros((*mask.shape, len(observed), frames.width if frames else 1), np.uint32)
        block = max(_BLOCK_BYTES * len(mask) // max(sum(x.nbytes for x in observed[0]), 1), 1)
        for start in range(0, len(mask), block):
            env, t = mask[start : start + block].T.nonzero()
            if len(env):
                rows = (0, ...) if mask.shape == (1, len(env)) else (t + start, env)
                numbers, is_new = numbering.number(frames, position, env, _bytes(observed, rows))
                found[rows] = references = group.references(numbers, envs[env, None, None])
                if numbers.size > group.length:  # Some are overwritten within this block.
                    is_new &= numbers >= position.count[env, None, None] - group.length
                writes.append(
                    functools.partial(self._write, group, observed, rows, references, is_new)
                )
        return found

    def _write(
        self, group: _Group, observed: Any, rows: Any, references: np.ndarray, is_new: np.ndarray
    ) -> None:
        slots = group.slots(references)
        written = slots[is_new]
        group.tags[written] = 0
        for which in np.flatnonzero(is_new.any((0, 2))).tolist():
            (stacks,) = _bytes([observed[which]], rows)
            for path, ring in group.rings.items():
                x = stacks[self.leaves[path].position]
                # A leaf that is not stacked has the newest number.
                at = np.s_[:, which, -x.shape[1] :]
                ring.write(slots[at][is_new[at]], x[is_new[at]])
        group.tags[written] = references[is_new]


def _bytes(observed: list[list[np.ndarray]], rows: Any) -> list[numbering.Stacks]:
    def as_bytes(x: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(x).reshape(*x.shape[:2], -1).view(np.uint8)

    return [[as_bytes(x[rows]) for x in stacks] for stacks in observed]
