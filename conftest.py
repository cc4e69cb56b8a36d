"""Settings for the tests and the docstring examples."""

import os

import jax
import pytest
from hypothesis import HealthCheck, Phase, settings

import jaxreplay
from jaxreplay._compiled.targets import stand_in_for_tpu

THOROUGH = bool(os.environ.get("JAXREPLAY_THOROUGH"))

# Wherever libtpu is installed without a TPU, it must not ask a cloud server about this machine.
stand_in_for_tpu()
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share one GPU.
jax.config.update("jax_num_cpu_devices", 4)


def pytest_addoption(parser):
    parser.addoption(
        "--as-shipped",
        action="store_true",
        help="compile as users do, draw few examples, and do not shrink one that fails",
    )


def pytest_configure(config):
    shipped = config.getoption("--as-shipped")
    if not (THOROUGH or shipped):
        # Most of the time goes into compiling tiny programs, and each of these saves a good third.
        jax.config.update("jax_disable_most_optimizations", True)
        if jax.__version__.startswith("0.10.") and "XLA_FLAGS" not in os.environ:
            os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false"
            jax.devices()
            del os.environ["XLA_FLAGS"]  # Subprocesses compile as a user's do.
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


def pytest_runtest_setup(item):
    if item.get_closest_marker("thorough") and not THOROUGH:
        pytest.skip("set JAXREPLAY_THOROUGH=1 to run it")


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
