"""Jitted functions that run under a lock, and are compiled outside it."""

from collections.abc import Callable
from typing import Any

import jax


class NotReady(Exception):
    """The caller must release its locks, call `prepare`, and try again."""

    def __init__(self, prepare: Callable[[], None]) -> None:
        self.prepare = prepare


class Jitted:
    """`jax.jit` of a function of a state, which knows what it has been compiled for.

    JAX has no public way to ask. A call that raises on a cache miss, as under `jax.no_tracing`,
    makes every later call with those arguments take a slow path. Give static arguments as lists.
    """

    def __init__(self, fn: Callable[..., Any], **options: Any) -> None:
        self.call = jax.jit(fn, **options)
        self._static_positions = options.get("static_argnums", ())
        self._static_names = options.get("static_argnames", ())
        self._compiled: list[list[Any]] = []  # Comparing signatures is faster than hashing them.

    def require_compiled(self, signature: list[Any], args: Any, kwargs: dict[str, Any]) -> None:
        """Raises `NotReady` if this call would compile. `signature` describes the state."""
        leaves, structure = jax.tree_util.tree_flatten((args[1:], kwargs))
        signature += structure, *map(kwargs.get, self._static_names)
        signature += [args[i] for i in self._static_positions if i < len(args)]
        for x in leaves:
            if hasattr(x, "committed"):
                signature += x.aval, x.committed, x.sharding
            else:
                signature.append((x.shape, x.dtype) if hasattr(x, "dtype") else type(x))
        if signature in self._compiled:
            return

        def compile() -> None:
            config: Any = jax.config
            if not config.jax_disable_jit:  # Lowering needs no values, so they may be donated.
                self.call.lower(*args, **kwargs).compile()
            self._compiled.insert(0, signature)

        raise NotReady(compile)
