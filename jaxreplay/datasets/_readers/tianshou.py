"""Reads the ring buffers in files from Tianshou's `save_hdf5`, and skips their pickles."""

from typing import Any

from jaxreplay import Frames
from jaxreplay.datasets._readers.hdf5 import Hdf5
from jaxreplay.datasets._readers.layouts import by_group
from jaxreplay.datasets._recording import PICKLED, Arrays, Part, Recording, Unreadable
from jaxreplay.datasets._sources import RawArray, rows


def recognizes(file: Hdf5) -> bool:
    return "maxsize" in file.attributes("")


def read(hdf5: Hdf5) -> Recording:
    with hdf5.opened() as file:
        return _read(file, by_group(hdf5.arrays)["_meta"])


def _read(file: Any, arrays: Arrays) -> Recording:
    is_vector = "_offset" in file
    if is_vector:
        starts = file["_offset"][()]
        lengths = file["_lengths"][()]
        write_indices = file["last_index"][()] + 1 - starts
    else:
        # `last_index` is wrong in a buffer made by `from_data`. `_index` is the older name.
        starts = [0]
        lengths = [file.attrs["_size"]]
        write_indices = [file.attrs.get("_insertion_idx", file.attrs.get("_index"))]

    runs = []
    for start, length, write_index in zip(starts, lengths, write_indices, strict=True):
        start, length, write_index = int(start), int(length), int(min(write_index, length))
        runs += [(start + write_index, start + length), (start, start + write_index)]

    def run(
        name: str, array: RawArray | Unreadable, start: int, stop: int
    ) -> RawArray | Unreadable:
        attributes = getattr(file["_meta"].get(name), "attrs", {})
        if attributes.get("__data_type__") not in ("ndarray", "Tensor"):
            return PICKLED
        return array if isinstance(array, Unreadable) else rows(array, start, stop)

    stack = int(file.attrs.get("stack_num", 1))
    return Recording(
        [Part({name: run(name, x, *ends) for name, x in arrays.items()}) for ends in runs],
        lengths=tuple(map(int, lengths)) if is_vector else None,
        axes="T",
        options={"frames": Frames(stack)} if stack > 1 else {},
    )
