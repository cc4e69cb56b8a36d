"""Lists the arrays of an HDF5 file, and reads them later by name."""

import collections
import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxreplay.datasets._reading import Reading
from jaxreplay.datasets._recording import Arrays, Unreadable, if_numeric, require, text
from jaxreplay.datasets._sources import SMALL_BYTES, File, Lazy, RawArray, contiguous

# These limits exceed any real layout, and prevent a recursion error or an endless walk.
_MAX_DEPTH = 64
_MAX_LINKS_TO_A_GROUP = 64


class Hdf5:
    """A file that is a finite tree and refers to no other file.

    It uses h5py's low-level interface, which is several times as fast on thousands of groups.
    """

    def __init__(self, file: File, reading: Reading) -> None:
        self.arrays: Arrays = {}
        self._file = file
        self._reading = reading
        self._h5py = require("h5py")
        self._visits = collections.Counter[int]()
        self._has_attributes: set[str] = set()
        with self.opened() as root:
            # Check links first, since following one opens the other file.
            inside = (self._h5py.h5l.TYPE_HARD, self._h5py.h5l.TYPE_SOFT)
            link = root.id.links.visit(lambda n, x: None if x.type in inside else n, info=True)
            if link is not None:
                raise self._external_error(link.decode(errors="replace"))
            self._walk(self._h5py.h5g.open(root.id, b"/"), b"", ())

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        """Yields the `h5py.File`. It stays open until another is, since a folder may hold many."""
        path = self._file.checked()
        try:
            if path not in self._reading.open_hdf5:
                self._reading.close_hdf5()
                self._reading.open_hdf5[path] = root = self._h5py.File(path, "r")
                # With thousands of groups, the cache of their headers would take hundreds of MB.
                config = root.id.get_mdc_config()
                config.max_size = config.initial_size
                root.id.set_mdc_config(config)
            yield self._reading.open_hdf5[path]
        except OSError as error:
            raise ValueError(f"{path} is damaged, incomplete or being written: {error}") from error

    def attributes(self, group: str) -> dict[str, Any]:
        if group not in self._has_attributes:
            return {}
        with self.opened() as root:
            return dict(root[group or "/"].attrs)

    def read(self, name: str | bytes, index: Any) -> np.ndarray:
        with self.opened() as root:
            return root[name][index]

    def _external_error(self, name: str) -> ValueError:
        return ValueError(
            f"In {self._file.path}, {name!r} takes its values from another place, which could be "
            "any file on this machine. If you trust it, copy the values into one file with h5py, "
            "and load that."
        )

    def _walk(self, group: Any, prefix: bytes, parents: tuple[int, ...]) -> None:
        h5py = self._h5py
        path = self._file.path
        info = h5py.h5o.get_info(group)
        self._visits[info.addr] += 1
        repeats = self._visits[info.addr] > _MAX_LINKS_TO_A_GROUP
        if info.addr in parents or len(parents) > _MAX_DEPTH or repeats:
            raise ValueError(
                f"In {path}, the groups at {_decoded(prefix)!r} form a cycle, or nest or repeat "
                "too often. Write the arrays to a file whose groups are a plain tree."
            )
        if info.num_attrs:
            self._has_attributes.add(_decoded(prefix[:-1]))
        members: list[bytes] = []
        group.links.iterate(members.append)
        for member in members:
            name = _decoded(prefix + member)
            try:
                node = h5py.h5o.open(group, member)
            except KeyError:
                self.arrays[name] = Unreadable("is a broken link")
                continue
            except RuntimeError as error:
                raise ValueError(
                    f"In {path}, the link {name!r} is damaged or part of a cycle. Delete it with "
                    "h5py."
                ) from error
            if isinstance(node, h5py.h5g.GroupID):
                self._walk(node, prefix + member + b"/", (*parents, info.addr))
            elif isinstance(node, h5py.h5d.DatasetID):
                self.arrays[name] = self._source(node, prefix + member)

    def _source(self, dataset: Any, name: bytes) -> RawArray | Unreadable:
        h5py = self._h5py
        dtype, is_plain = _dtype(dataset.get_type().encode())
        shape = dataset.shape
        if shape is None:
            return Unreadable("has no shape")
        nbytes = math.prod(shape) * dtype.itemsize
        # External, virtual and chunked arrays have no offset.
        if (offset := dataset.get_offset()) is None or dataset.get_storage_size() != nbytes:
            properties = dataset.get_create_plist()
            if properties.get_external_count() or properties.get_layout() == h5py.h5d.VIRTUAL:
                raise self._external_error(_decoded(name))
        elif is_plain:
            return contiguous(self._file, offset, shape, dtype)
        if is_plain and 0 < nbytes <= SMALL_BYTES and len(shape) < 2:
            dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, values := np.empty(shape, dtype))
            return values
        read = functools.partial(self.read, name)
        if h5py.check_string_dtype(dtype):
            return text(shape, functools.partial(read, ()), Lazy(shape, dtype, read))
        return if_numeric(Lazy(shape, dtype, read))


def _decoded(name: bytes) -> str:
    return name.decode(errors="replace")


@functools.lru_cache(256)
def _dtype(encoded: bytes) -> tuple[np.dtype, bool]:
    """Returns NumPy's dtype, and whether it is numeric and has the bytes that the file has."""
    h5t = require("h5py").h5t
    kind = h5t.decode(encoded)
    return kind.dtype, kind.dtype.kind in "biuf" and kind == h5t.py_create(kind.dtype, True)
