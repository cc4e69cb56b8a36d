"""Compile-only devices, for accelerators that are not present."""

import functools
import importlib.util
import os
from typing import Any

import jax

from jaxreplay import _arguments

TARGETS = ("h100", "tpu-v5e")

# Without the first variable, libtpu asks a cloud metadata server what machine it is on.
_NO_TPU = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
}

_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000
}
"""

# Earlier CUDA plugins do not register without a GPU, or cannot parse `_H100`.
_LEAST_JAX_FOR_H100 = (0, 10, 0)

_COMPILERS = {
    "h100": (("jax_cuda13_plugin", "jax_cuda12_plugin"), "cuda13"),
    "tpu-v5e": (("libtpu",), "tpu"),
}


def missing_compiler(target: str) -> str | None:
    """Returns a message that says what to install to compile for `target`, or `None`."""
    modules, extra = _COMPILERS[target]
    if target == "h100" and jax.__version_info__ < _LEAST_JAX_FOR_H100:
        least = ".".join(map(str, _LEAST_JAX_FOR_H100))
        return (
            f"Compiling for h100 without a GPU needs JAX {least} or later, but this is JAX "
            f'{jax.__version__}: pip install "jax[{extra}]>={least}". On a machine with a GPU, '
            "leave target out to compile for that GPU."
        )
    if any(importlib.util.find_spec(module) for module in modules):
        return None
    return (
        f'Compiling for {target} needs its compiler: pip install "jax[{extra}]=={jax.__version__}".'
    )


def stand_in_for_tpu() -> None:
    """Sets `_NO_TPU` unless JAX has found a TPU. libtpu may load when any backend starts."""
    config: Any = jax.config
    if "tpu" not in (config.jax_platforms or ""):  # JAX lists a TPU that it has found.
        os.environ.update(_NO_TPU)


def absent_devices(target: str) -> list[jax.Device]:
    """Returns devices that programs can be compiled for, though not run on, from any machine.

    Make a mesh of them to check a `ShardedBuffer` with `assert_in_place`. Set `JAX_PLATFORMS=cpu`
    before importing JAX, so that it does not look for the hardware itself.

    Args:
        target: `"h100"` gives one GPU and needs `jax[cuda13]`, 0.10.0 or later. `"tpu-v5e"`
            gives four TPUs and needs `jax[tpu]`.

    Examples:
        >>> absent_devices("a100")
        Traceback (most recent call last):
        ValueError: target must be one of 'h100', 'tpu-v5e'; got 'a100'.
    """
    _arguments.choice("target", target, TARGETS)
    if message := missing_compiler(target):
        raise ImportError(message)
    stand_in_for_tpu()
    return list(_topology(target).devices)


@functools.cache
def _topology(target: str) -> Any:
    from jax.experimental.topologies import get_topology_desc

    if target == "h100":
        return get_topology_desc(platform="cuda", topology="1x1x1", target_config=_H100)
    return get_topology_desc(platform="tpu", topology_name="v5e:2x2")
