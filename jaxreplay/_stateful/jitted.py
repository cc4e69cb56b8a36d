"""Runs jitted functions under a lock, and has them compiled outside it."""

import operator
import weakref
from collections.abc import Callable
from typing import Any

import jax

_OF_A_JAX_ARRAY = operator.attrgetter("aval", "committed", "sharding")


class Jitted:
    """`jax.jit` of a function of a state. Its static arguments must be given as lists."""

    def __init__(self, fn: Callable[..., Any], **options: Any) -> None:
        self.call = jax.jit(fn, **options)
        self._static_positions = options.get("static_argnums", ())
        self._static_names = options.get("static_argnames", ())

    def signature(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Calls with equal signatures run one program. Compare them, since hashing is slower."""
        leaves, structure = jax.tree_util.tree_flatten((args[1:], kwargs))
        return [
            [args[i] for i in self._static_positions if i < len(args)],
            [kwargs.get(name) for name in self._static_names],
            structure,
            args[0].counters.sharding,
            *map(_kind, leaves),
        ]


def _kind(x: Any) -> Any:
    if hasattr(x, "committed"):
        return _OF_A_JAX_ARRAY(x)
    return (x.shape, x.dtype) if hasattr(x, "dtype") else type(x)


class NotReady(Exception):
    """The caller must release its locks, call `prepare`, and try again."""

    def __init__(self, prepare: Callable[[], None]) -> None:
        self.prepare = prepare


class Programs:
    """Knows what has been compiled for one buffer.

    JAX has no public way to ask. A call that raises on a cache miss, as under `jax.no_tracing`,
    makes every later call with those arguments take a slow path.
    """

    def __init__(self) -> None:
        self._signatures = weakref.WeakKeyDictionary[Jitted, list[Any]]()

    def run(self, jitted: Jitted, *args: Any, **kwargs: Any) -> Any:
        signature = jitted.signature(args, kwargs)
        if signature in (known := self._signatures.setdefault(jitted, [])):
            return jitted.call(*args, **kwargs)

        def compile() -> None:
            config: Any = jax.config
            if not config.jax_disable_jit:  # Lowering needs no values, so they may be donated.
                jitted.call.lower(*args, **kwargs).compile()
            known.insert(0, signature)

        raise NotReady(compile)
