"""`StatefulBuffer.jit`: a user's function, in one call with the waiting adds."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreplay._stateful import compiled
from jaxreplay._stateful.jumps import Jumps
from jaxreplay._stateful.rate import Ticket
from jaxreplay._stateful.runner import Runner
from jaxreplay._stateful.signals import entry_point
from jaxreplay._xla import ordering_options


def learner(
    runner: Runner, jumps: Jumps, fn: Callable[..., Any], rows: int, options: dict[str, Any]
) -> Callable[..., Any]:
    limiter = runner.limiter
    options = _jit_options(fn, options)
    make = functools.partial(compiled.after_adds, runner.executor, runner.staging.packing, fn)
    keeping = make(**options)
    donating = make(**options | {"donate_argnums": (0, *options["donate_argnums"])})

    def run(ticket: Ticket | None, args: Any, kwargs: Any) -> Any:
        if ticket:
            limiter.check(ticket)
        jitted = donating if compiled.may_donate() else keeping
        result = runner.run_after_adds(jitted, runner.draws + 1, args, kwargs)
        runner.draws += 1
        jumps.may_be_stale = True
        if limiter.rate:
            limiter.count_rows(rows)
            limiter.notice_write()
        return result

    def attempt(args: Any, kwargs: Any, ticket: Ticket) -> Any:
        limiter.check(ticket)
        if not runner.can_sample():
            limiter.starve(ticket)
        return runner.retry(runner.locked, run, ticket, args, kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        if rows and limiter.rate:
            return limiter.admit(functools.partial(attempt, args, kwargs))
        return runner.retry(runner.locked, run, None, args, kwargs)

    return entry_point(call)


def _jit_options(fn: Callable[..., Any], given: dict[str, Any]) -> dict[str, Any]:
    """Shifts the positions in options for `jax.jit` past the state and the key."""
    options = dict(given)
    bound = functools.partial(fn, None, None)
    try:
        parameters = enumerate(inspect.signature(bound).parameters.values())
    except ValueError:
        raise TypeError(f"fn must take (state, key, *args), got {fn!r}.") from None
    either_way = {i: p.name for i, p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD}
    for kind in ("static", "donate"):
        nums = given.get(f"{kind}_argnums")
        names = given.get(f"{kind}_argnames")
        if names is not None:
            names = [names] if isinstance(names, str) else list(names)
        # As in `jax.jit`, an option that is left out is inferred from the other.
        if nums is None:
            nums = [i for i, name in either_way.items() if name in (names or ())]
        nums = [operator.index(i) for i in (nums if np.iterable(nums) else [nums])]
        if names is None:
            names = [either_way[i] for i in nums if i in either_way]
        unshifted: dict[str, Any] = {f"{kind}_argnums": nums, f"{kind}_argnames": names}
        jax.jit(bound, **unshifted)  # Validates them, with the user's positions in its errors.
        options |= unshifted | {f"{kind}_argnums": [i + 2 if i >= 0 else i for i in nums]}
    if "in_shardings" in options:
        if not isinstance(options["in_shardings"], tuple | list):
            raise TypeError("in_shardings must be a tuple, with an entry per argument.")
        options["in_shardings"] = (None, None, *options["in_shardings"])
    if "out_shardings" in options:
        options["out_shardings"] = (None, options["out_shardings"])
    options["compiler_options"] = ordering_options() | (given.get("compiler_options") or {})
    return options
