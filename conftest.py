"""Settings for the tests and the docstring examples."""

import gc
import os
import tempfile

import jax
import pytest
from hypothesis import HealthCheck, Phase, settings

import jaxreplay
from jaxreplay._inplace.targets import stand_in_for_tpu

THOROUGH = bool(os.environ.get("JAXREPLAY_THOROUGH"))

# Wherever libtpu is installed without a TPU, it must not ask a cloud server about this machine.
stand_in_for_tpu()
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share one GPU.
jax.config.update("jax_num_cpu_devices", 4)
gc.set_threshold(100_000)  # Tracing makes many objects, which Python would walk every 700.


def pytest_addoption(parser):
    parser.addoption(
        "--as-shipped",
        action="store_true",
        help="compile as users do, draw few examples, and do not shrink one that fails",
    )


def pytest_configure(config):
    shipped = config.getoption("--as-shipped")
    if not shipped:
        # Most of the time goes into compiling tiny programs, which these settings shorten.
        jax.config.update("jax_disable_most_optimizations", True)
        jax.config.update("jax_traceback_in_locations_limit", 0)
        if jax.__version_info__ >= (0, 10) and "XLA_FLAGS" not in os.environ:
            os.environ["XLA_FLAGS"] = (
                "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters "
                "--xla_cpu_parallel_codegen_split_count=1"
            )
            jax.devices()
            del os.environ["XLA_FLAGS"]  # Subprocesses compile as a user's do.
    # Many tests compile the same programs. The workers share them, for this run only. A run with
    # no workers may compile for an absent device, whose programs JAX cannot read back.
    if worker := getattr(config, "workerinput", None):
        jax.config.update("jax_compilation_cache_dir", worker["compilation_cache"])
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    else:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        config.compilation_cache = folder.name
    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        max_examples=200 if THOROUGH else 6 if shipped else 15,
        phases=[Phase.generate] if shipped else list(Phase),
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["compilation_cache"] = node.config.compilation_cache


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Neighbouring tests share programs, and a few take long. So no worker is left with a queue."""
    from xdist.scheduler import WorkStealingScheduling

    return WorkStealingScheduling(config, log)


@pytest.fixture(autouse=True, scope="session")
def _names_for_examples(doctest_namespace):
    classes = [name for name in jaxreplay.__all__ if name[0].isupper()]
    doctest_namespace.update({name: getattr(jaxreplay, name) for name in classes})
    doctest_namespace.update(jax=jax, jnp=jax.numpy)


@pytest.fixture
def strict():
    """Makes every implicit change of dtype or rank an error."""
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """Each program keeps memory mappings, and a process may have only so many."""
    yield
    jax.clear_caches()
