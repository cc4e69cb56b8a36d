"""Refusing at once what no device could hold. A CPU would promise the memory, and be killed."""

import os
from typing import Any

import jax


def nbytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def require(device: jax.Device, needed: int, what: str, fix: str) -> None:
    limit = (device.memory_stats() or {}).get("bytes_limit")
    if device.platform == "cpu" and hasattr(os, "sysconf"):
        limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if limit and needed > limit:
        raise MemoryError(
            f"{what} takes {needed / 1e9:,.1f} GB, but {device} has {limit / 1e9:,.1f} GB. {fix}"
        )
