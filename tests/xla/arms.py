"""Runs another platform's arm of every `platform_dependent` on the device at hand."""

import contextlib
import sys

import jax
import pytest

PLATFORMS = ("cpu", "cuda", "tpu")


@contextlib.contextmanager
def arms_of(platform):
    """Yields the set of places, as file and line, whose arm was chosen."""
    places = set()

    def choose(*args, default, **arms):
        caller = sys._getframe(1)
        places.add((caller.f_code.co_filename, caller.f_lineno))
        return arms.get(platform, default)(*args)

    jax.clear_caches()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(jax.lax, "platform_dependent", choose)
            yield places
    finally:
        jax.clear_caches()
