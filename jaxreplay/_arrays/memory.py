"""Refuses arrays that exceed a device's memory. On a CPU the OS would kill the process instead."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def nbytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """A host array that JAX's CPU backend can take over without a copy."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def require(device: jax.Device | None, needed: int, what: str, fix: str) -> None:
    """`None` stands for the host."""
    is_host = device is None or device.platform == "cpu"
    limit = _host_limit() if is_host else (device.memory_stats() or {}).get("bytes_limit")  # type: ignore[union-attr]
    if limit and needed > limit:
        raise MemoryError(
            f"{what} takes {needed / 1e9:,.1f} GB, but {device or 'the host'} has "
            f"{limit / 1e9:,.1f} GB. {fix}"
        )


def _host_limit() -> int | None:
    """The least of the machine's memory, and of the limits on this process and its cgroups."""
    if sys.platform == "win32":
        return None
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for file in _cgroup_limits():
        with contextlib.suppress(OSError, ValueError):  # The file may be missing, or say "max".
            limits.append(int(file.read_text()))
    return min(limit for limit in limits if limit > 0)


def _cgroup_limits() -> Iterator[Path]:
    """The files that may limit the process's cgroup or one around it, in versions 2 and 1."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            if not controllers:
                yield _CGROUPS / group / "memory.max"
            elif "memory" in controllers.split(","):
                yield _CGROUPS / "memory" / group / "memory.limit_in_bytes"
