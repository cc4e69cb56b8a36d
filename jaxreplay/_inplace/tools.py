"""Tools that keep XLA from copying the store, and that detect when it does."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from jaxreplay import _xla
from jaxreplay._inplace import copies, lowering
from jaxreplay._inplace.hlo import Array, Hlo
from jaxreplay._inplace.targets import absent_devices
from jaxreplay._items.pool import PoolState
from jaxreplay._state import State

S = TypeVar("S")

_DONATE_FIX = "Donate the argument that holds the state: jax.jit(fn, donate_argnums=...)."
_MASK_FIX = (
    "A cond that returns the state, under vmap, or a where over the state rebuilds it. Call add "
    "unconditionally and give it the condition as mask=, and likewise write and update_priorities."
)
_ORDER_FIX = (
    "A read of the store is not known to finish before {call} writes it. Give that call "
    "jaxreplay.after(state, *batches) as its state, with every batch that was sampled or read "
    "since the last write, and keep no old state. If a cond updates the state, on a GPU, compile "
    "the outermost function with jaxreplay.jit."
)


def after(state: S, *earlier: Any) -> S:
    """Returns the same state, ordered after `earlier`, so that a write may follow a sample.

    XLA copies the store unless it can see that a sample is finished before the next write begins.

    Args:
        state: That of a buffer, a `Reservoir` or a `Pool`.
        *earlier: Samples, or other pytrees of arrays, that were read from it.

    Examples:
        >>> from jaxreplay import Buffer
        >>> buffer = Buffer(1000)
        >>> def step(state, key):
        ...     batch = buffer.sample(state, key, 32)
        ...     return buffer.add(after(state, batch), 1.0), batch
        >>> assert_in_place(step, buffer.init(0.0), jax.random.key(0))
    """
    if not lowering.is_state(state):
        raise TypeError(
            f"state must be a buffer's state, got {type(state).__name__}. It comes first."
        )
    arrays = [x for x in jax.tree.leaves(earlier) if isinstance(x, jax.core.Tracer)]
    if not arrays:
        return state
    if isinstance(state, State):
        return cast(S, state.replace(counters=_xla.after(state.counters, arrays)))
    name = "mask" if isinstance(state, PoolState) else "seen"  # Every write depends on it.
    return cast(Any, state)._replace(**{name: _xla.after(getattr(state, name), arrays)})


class _Jitted:
    """A `jax.jit` that is created at first use, since probing compiler options starts a backend."""

    def __init__(self, fn: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._user_options = options.pop("compiler_options", None) or {}
        self._jit = functools.partial(jax.jit, fn, **options)
        self._jit()  # Bad arguments fail here, as they do for `jax.jit`.

    @functools.cached_property
    def _jitted(self) -> Any:
        return self._jit(compiler_options=_xla.ordering_options() | self._user_options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._jitted(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else self._jitted.__get__(instance, owner)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_jit", "_jitted"):
            raise AttributeError(name)
        return getattr(self._jitted, name)


def jit(fn: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """`jax.jit`, with the compiler option that lets a loop on a CPU sample before it adds.

    JAX accepts compiler options only on the outermost `jit`. Arguments are those of `jax.jit`;
    donate the state as you would there. `after` does the same on every backend, with no option.

    Examples:
        >>> from jaxreplay import Buffer
        >>> buffer = Buffer(1000)
        >>> @jit(donate_argnums=0)
        ... def step(state, key):
        ...     batch = buffer.sample(state, key, 32)
        ...     return buffer.add(state, 1.0), batch
        >>> state, batch = step(buffer.init(0.0), jax.random.key(0))
        >>> int(buffer.size(state))
        1
    """
    return functools.partial(jit, **options) if fn is None else _Jitted(fn, options)


def assert_in_place(
    fn: Callable[..., Any], *args: Any, target: str | jax.Device | None = None
) -> None:
    """Compiles `fn(*args)` and fails if it would copy the store of a state. It runs nothing.

    A jitted `fn` is checked as it is. Any other is compiled by `jax.jit`, donating the arguments
    that hold a state. Copies are recognized by their size, so use the capacity that you train
    with; `jax.eval_shape(buffer.init, example)` gives a state that takes no memory.

    Args:
        fn: A training step, or a whole loop, that takes, makes or returns a state.
        *args: Its arguments, as arrays or `ShapeDtypeStruct`s.
        target: `"h100"`, `"tpu-v5e"` or a device to compile for, which need not be present: see
            `absent_devices`. By default the device that would run `fn`.

    Raises:
        AssertionError: With the bytes copied and the likely fix.

    Examples:
        >>> from jaxreplay import Buffer
        >>> buffer = Buffer(1000)
        >>> assert_in_place(buffer.add, buffer.init(0.0), 1.0)
    """
    device = (
        target if target is None or isinstance(target, jax.Device) else absent_devices(target)[0]
    )
    lowered = lowering.lower(fn, args, device)
    arrays = copies.stores(Hlo(lowered.as_text(dialect="hlo", debug_info=True)))
    states = lowering.states((args, lowered.out_info))
    arrays |= {Array.of(x) for state in states for x in lowering.bulk(state)}
    if not (arrays or states):
        raise ValueError("fn neither takes nor returns a buffer's state. Pass it as an argument.")

    found = arrays and copies.copies(Hlo(lowered.compile().as_text() or ""), arrays)
    if not found:
        return
    given = [x for x in jax.tree.leaves(lowered.args_info) if not _xla.is_key(x)]
    undonated = {Array.of(x) for x in given if not x.donated}
    if any(copy.operation == "select" for copy in found):
        fix = _MASK_FIX
    elif any(copy.array in undonated and not copy.in_loop for copy in found):
        fix = _DONATE_FIX
    else:
        # A copy for one write makes XLA copy for the earlier writes too, so the last is the cause.
        writers = [f"buffer.{copy.writer}" for copy in found if copy.writer]
        fix = _ORDER_FIX.format(call=writers[-1] if writers else "the next add, write or update")
    nbytes = sum(copy.array.nbytes for copy in found)
    where = " inside a loop" if any(copy.in_loop for copy in found) else ""
    raise AssertionError(
        f"The store is copied{where}: {nbytes:,} bytes in {len(found)} places. {fix}"
    )
