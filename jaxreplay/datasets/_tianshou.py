"""Files from Tianshou's `save_hdf5`: rings side by side, among pickles that are left alone."""

from typing import Any

from jaxreplay import Frames
from jaxreplay.datasets import _hdf5
from jaxreplay.datasets._recording import PICKLED, Recording, Unreadable
from jaxreplay.datasets._sources import Source, rows


def recognizes(file: Any) -> bool:
    return "_meta" in file and "maxsize" in file.attrs


def read(file: Any, opener: _hdf5.Opener) -> Recording:
    is_vector = "_offset" in file
    if is_vector:
        starts, lengths = file["_offset"][()], file["_lengths"][()]
        turns = file["last_index"][()] + 1 - starts
    else:
        # `last_index` is wrong in a buffer made by `from_data`. `_index` is the older name.
        starts, lengths = [0], [file.attrs["_size"]]
        turns = [file.attrs.get("_insertion_idx", file.attrs.get("_index"))]

    runs = []
    for start, length, turn in zip(starts, lengths, turns, strict=True):
        start, length, turn = int(start), int(length), int(min(turn, length))
        runs += [(start + turn, start + length), (start, start + turn)]

    def run(name: str, array: Source | Unreadable, start: int, stop: int) -> Source | Unreadable:
        attributes = getattr(file["_meta"].get(name), "attrs", {})
        if attributes.get("__data_type__") not in ("ndarray", "Tensor"):
            return PICKLED
        return array if isinstance(array, Unreadable) else rows(array, start, stop)

    arrays = _hdf5.arrays(file["_meta"], opener)
    stack = int(file.attrs.get("stack_num", 1))
    return Recording(
        [{name: run(name, x, *ends) for name, x in arrays.items()} for ends in runs],
        lengths=tuple(map(int, lengths)) if is_vector else None,
        axes="T",
        frames=Frames(stack) if stack > 1 else None,
    )
