"""Warnings that point at the user's line, however deep in the package they are issued."""

import inspect
import traceback
import warnings


def warn(message: str) -> None:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames]
    outside = (level for level, package in enumerate(packages, 1) if package != "jaxreplay")
    warnings.warn(message, stacklevel=next(outside, 1))
