"""NumPy's `.npz` archives: flat arrays, or imitation's, which `indices` splits into episodes."""

import contextlib
import functools
import itertools
import math
import zipfile
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from jaxreplay.datasets._columns import joined
from jaxreplay.datasets._recording import PICKLED, Arrays, Recording, Unreadable, unless_numbers
from jaxreplay.datasets._sources import PIECE_BYTES, Shape, Stream, rows


def read(path: Path) -> Recording:
    with _opened(path) as archive:
        members = archive.namelist()
        arrays: Arrays = {
            member.removesuffix(".npy"): _source(path, archive, member)
            for member in members
            if member.endswith(".npy")
        }
    if not arrays:
        if any(member.endswith(".pkl") for member in members):
            raise ValueError(
                f"{path} is a zip archive of pickles, as torch.save writes, and those are never "
                "loaded. If you trust it, load it yourself and pass its arrays in a dict."
            )
        raise ValueError(f"{path} is a zip archive with no NumPy array in it, so it is no .npz.")
    return _split(arrays) or Recording([arrays])


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{path} is damaged or incomplete: {error}") from error


def _header(file: IO[bytes]) -> tuple[Shape, bool, np.dtype]:
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def _source(path: Path, archive: zipfile.ZipFile, member: str) -> Stream | Unreadable:
    with archive.open(member) as file:
        try:
            shape, is_fortran, dtype = _header(file)
        except ValueError as error:
            return Unreadable(f"is damaged ({error})")
        offset = file.tell()
    if dtype.hasobject:
        return PICKLED
    pieces = functools.partial(_pieces, path, member, offset, shape, dtype, is_fortran)
    return unless_numbers(dtype) or Stream(shape, dtype, pieces)


def _pieces(
    path: Path, member: str, offset: int, shape: Shape, dtype: np.dtype, is_fortran: bool
) -> Generator[np.ndarray]:
    total = math.prod(shape) * dtype.itemsize
    size = total if is_fortran else PIECE_BYTES  # In Fortran order, a row is spread over it all.
    with _opened(path) as archive, archive.open(member) as file:
        file.read(offset)
        for start in range(0, total, size):
            data = file.read(wanted := min(size, total - start))
            if len(data) < wanted:
                raise EOFError(f"{member} holds less than its shape {shape} needs")
            piece = np.frombuffer(data, dtype)
            yield piece.reshape(shape, order="F").ravel() if is_fortran else piece


def _split(arrays: Arrays) -> Recording | None:
    """imitation's episodes, if the arrays are laid out as it does."""
    streams = {name: x for name, x in arrays.items() if isinstance(x, Stream) and x.shape}
    if not {"obs", "acts", "indices"} <= streams.keys():
        return None
    count, steps = streams["indices"].shape[0] + 1, streams["acts"].shape[0]
    if streams["obs"].shape[0] != steps + count:
        return None
    edges = [0, *joined(streams["indices"]).whole().astype(int).ravel().tolist(), steps]
    if sorted(edges) != edges or len(edges) != count + 1:
        raise ValueError(f"'indices' is damaged: it must ascend from 0 to at most {steps}.")

    def episode(i: int, start: int, stop: int) -> Arrays:
        by_rows = {
            count: (i, i + 1),
            steps: (start, stop),
            steps + count: (start + i, stop + i + 1),
        }
        part = arrays | {
            name: rows(x, *by_rows[x.shape[0]])
            for name, x in streams.items()
            if x.shape[0] in by_rows
        }
        del part["indices"]
        return part

    parts = (episode(i, *ends) for i, ends in enumerate(itertools.pairwise(edges)))
    # Its `terminal` says that the episode is whole, which is also so at a time limit.
    fields = {"done": "terminal"} if "terminal" in arrays else {}
    return Recording(parts, are_episodes=True, fields=fields)
