"""Detects calls from inside a JAX transformation, where a side effect would happen only once."""

import inspect
import traceback
from types import FrameType
from typing import Any

import jax
import jax.extend.core

_core: Any = jax.extend.core if hasattr(jax.extend.core, "find_top_trace") else jax.core
current_trace = _core.find_top_trace
"""Takes one argument, which it ignores, and returns this thread's trace."""

with jax.core.eval_context():
    EAGER = current_trace(())
    """The trace outside all transformations."""

INSIDE_JIT = (
    "A StatefulBuffer cannot be used inside jit, scan, cond, vmap, grad or another JAX "
    "transformation, which would run the call only while tracing. Call it outside and pass the "
    "batch in, or use StatefulBuffer.jit with the pure methods of its buffer."
)


def require_eager() -> None:
    """Raises inside a transformation, unless the caller is a signal handler that interrupted it."""
    if current_trace(()) in (EAGER, None):  # None while JAX runs a primitive, such as a callback.
        return
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if is_jax(frame) or frame.f_back is None:
            break
        # Python passes a handler the frame that it interrupted, which may land in `*args`.
        for value in frame.f_locals.values():
            if any(x is frame.f_back for x in (value if type(value) is tuple else [value])):
                return
    raise TypeError(INSIDE_JIT)


def is_jax(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith("jax."))
