"""Decodes arrays whose rows are image files."""

import dataclasses
import functools
import io
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxreplay.datasets._reading import Reading
from jaxreplay.datasets._recording import Part, Unreadable, is_within, require
from jaxreplay.datasets._sources import Lazy, RawArray, Shape

_FORMATS = ("PNG", "JPEG", "TIFF", "WEBP", "BMP")  # For some others, Pillow runs a program.


def decode_images(files: Iterable[Any], mode: str | None = None) -> np.ndarray:
    images = (require("PIL.Image").open(io.BytesIO(x), formats=_FORMATS) for x in files)
    return np.stack([image.convert(mode) if mode else image for image in images])


def with_decoded(parts: Iterable[Part], reading: Reading) -> Iterator[Part]:
    """Replaces the arrays that `encoded` names with `[T, H, W, 3]` images."""
    shapes: dict[str, Shape] = {}
    for part in parts:
        arrays = dict(part.arrays)
        for name, array in part.arrays.items():
            if named := {x for x in reading.encoded if is_within(name, x)}:
                reading.found_encoded |= named
                source = array.encoded if isinstance(array, Unreadable) else array
                if source is None or len(source.shape) == 4:  # Parquet's reader decodes itself.
                    arrays[name] = array if source is None else source
                elif source.shape[:1] > (0,):
                    read = functools.partial(_read, source, f"{part.name}/{name}".lstrip("/"))
                    if name not in shapes:
                        shapes[name] = read(None, slice(0, 1)).shape[1:]
                    arrays[name] = Lazy(
                        (source.shape[0], *shapes[name]),
                        np.dtype(np.uint8),
                        functools.partial(read, shapes[name]),
                        getattr(source, "stream", None),
                    )
        yield dataclasses.replace(part, arrays=arrays)


def _read(source: RawArray, name: str, shape: Shape | None, at: slice) -> np.ndarray:
    rows = source[at]
    try:
        images = decode_images(map(bytes, rows), "RGB")
        if shape not in (None, images.shape[1:]):
            raise ValueError(f"the first was {shape}, and these are {images.shape[1:]}")
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(
            f"encoded names {name!r}, but its rows {at.start} to {at.stop - 1} are not JPEG or PNG "
            f"files of one size ({error}). Leave it out of encoded, or skip that episode."
        ) from error
    return images
