"""Lists the arrays of an `.npz` archive."""

import contextlib
import functools
import io
import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from typing import IO

import numpy as np

from jaxreplay.datasets._recording import PICKLED, Arrays, Unreadable, if_numeric
from jaxreplay.datasets._sources import (
    PIECE_BYTES,
    SMALL_BYTES,
    File,
    Index,
    Lazy,
    RawArray,
    Shape,
    Spool,
    Stream,
    contiguous,
)


def arrays(file: File, spool: Spool) -> Arrays:
    with _opened(file) as archive:
        members = archive.namelist()
        found: Arrays = {
            member.removesuffix(".npy"): _source(file, archive, member, spool)
            for member in members
            if member.endswith(".npy")
        }
    if found:
        return found
    path = file.path
    if any(member.endswith(".pkl") for member in members):
        raise ValueError(
            f"{path} is a zip archive of pickles, as torch.save writes, and those are never "
            "loaded. If you trust it, load it yourself and pass its arrays in a dict."
        )
    if {".zgroup", "zarr.json"} & {*members}:
        store = f"zarr.storage.ZipStore({str(path)!r}, mode='r')"
        raise ValueError(f"{path} is a zarr store. Pass zarr.open({store}, mode='r') in its place.")
    raise ValueError(f"{path} is a zip archive with no NumPy array in it, so it is not an .npz.")


@contextlib.contextmanager
def _opened(file: File) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(file.path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{file.path} is damaged or incomplete: {error}") from error


def _header(member: IO[bytes]) -> tuple[Shape, bool, np.dtype]:
    is_short = np.lib.format.read_magic(member) == (1, 0)
    size = member.read(2 if is_short else 4)
    return _parsed(size + member.read(min(int.from_bytes(size, "little"), 2**16)), is_short)


@functools.lru_cache(1024)  # The episodes of a folder have few distinct headers.
def _parsed(header: bytes, is_short: bool) -> tuple[Shape, bool, np.dtype]:
    parse = np.lib.format.read_array_header_1_0 if is_short else np.lib.format.read_array_header_2_0
    return parse(io.BytesIO(header))


def _source(
    file: File, archive: zipfile.ZipFile, member: str, spool: Spool
) -> RawArray | Unreadable:
    with archive.open(member) as opened:
        try:
            shape, is_fortran, dtype = _header(opened)
        except ValueError as error:
            return Unreadable(f"is damaged ({error})")
        offset = opened.tell()
        nbytes = math.prod(shape) * dtype.itemsize
        info = archive.getinfo(member)
        if dtype.hasobject:
            return PICKLED
        if len(shape) < 2 and 0 < nbytes == info.file_size - offset <= SMALL_BYTES:
            return if_numeric(np.frombuffer(opened.read(), dtype).reshape(shape))
    direct = None
    if info.compress_type == zipfile.ZIP_STORED and not is_fortran:
        read = functools.partial(_read_stored, file, info.header_offset, offset, shape, dtype)
        direct = Lazy(shape, dtype, read) if info.file_size >= offset + nbytes else None
    pieces = functools.partial(_pieces, file, member, offset, shape, dtype, is_fortran)
    return if_numeric(Stream(file, shape, dtype, pieces, spool, direct))


def _read_stored(
    file: File, header: int, offset: int, shape: Shape, dtype: np.dtype, index: Index
) -> np.ndarray:
    # A member's data follows a header of 30 bytes, whose last four are the sizes of two fields.
    sizes = struct.unpack("<2H", np.fromfile(file.path, np.uint8, 4, offset=header + 26).tobytes())
    return contiguous(file, header + 30 + sum(sizes) + offset, shape, dtype)[index]


def _pieces(
    file: File,
    member: str,
    offset: int,
    shape: Shape,
    dtype: np.dtype,
    is_fortran: bool,
    wanted: Callable[[], int],
) -> Generator[np.ndarray]:
    total = math.prod(shape) * dtype.itemsize
    size = -(-PIECE_BYTES // dtype.itemsize) * dtype.itemsize
    size = total if is_fortran else size  # In Fortran order, a row spans the array.
    with _opened(file) as archive, archive.open(member) as opened:
        opened.read(offset)
        for start in range(0, total, size):
            data = opened.read(needed := min(size, total - start))
            if len(data) < needed:
                raise EOFError(f"{member} holds less than its shape {shape} needs")
            piece = np.frombuffer(data, dtype)
            yield piece.reshape(shape, order="F").ravel() if is_fortran else piece
