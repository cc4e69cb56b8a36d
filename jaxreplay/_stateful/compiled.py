"""A `StatefulBuffer`'s jitted functions. Those that donate return the new state and a result."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import Tracer

from jaxreplay._arrays.indexing import signed
from jaxreplay._arrays.random import as_key, key_words
from jaxreplay._config import cached
from jaxreplay._executor import Executor
from jaxreplay._ops import read, write
from jaxreplay._ops.op import Op
from jaxreplay._state import State
from jaxreplay._stateful.jitted import Jitted
from jaxreplay._stateful.staging import HEADER, StepBytes

AfterAdds = list[Jitted]
"""Two functions, indexed by whether the waiting steps may have `first`."""


def may_donate() -> bool:
    """False if JAX checks results for NaN: that error would come after the state was donated."""
    config: Any = jax.config
    return not (config.jax_debug_nans or config.jax_debug_infs)


def after_adds(executor: Executor, packing: StepBytes, fn: Any, **options: Any) -> AfterAdds:
    return [
        Jitted(_after_adds(executor, packing, fn, has_first), **options)
        for has_first in (False, True)
    ]


def _after_adds(
    executor: Executor, packing: StepBytes, fn: Any, has_first: bool
) -> Callable[..., Any]:
    """Adds the waiting steps, then runs `fn`. `words` holds their count, the key and the steps."""

    @functools.wraps(fn)
    def fused(state: State, words: Array, /, *args: Any, **kwargs: Any) -> Any:
        rows = words[HEADER:].reshape(-1, sum(packing.sizes))

        # One add after another, so that results do not depend on when the steps were sent.
        def add(index: Any, state: State) -> State:
            step, mask, envs = packing.unpack(rows[index], has_first)
            if envs is None:
                return executor.run(write.add, state, step, mask)
            return executor.run(write.ON_SOME_ENVS[write.add], state, envs, step, mask)

        single = len(rows) == 1
        new = add(0, state) if single else lax.fori_loop(0, signed(words[0]), add, state)
        result = fn(new, as_key(words[1:HEADER]), *args, **kwargs)
        _check_result(state, result)
        return result[0], result[1]

    return fused


def _check_result(state: State, result: Any) -> None:
    """Refuses a result that cannot replace `state`. This runs while tracing, before donation."""

    def shapes(tree: Any) -> Any:
        return jax.tree.map(lambda x: (jnp.shape(x), jax.typeof(x).dtype), tree)

    if not (isinstance(result, tuple) and len(result) == 2 and type(result[0]) is type(state)):
        problem = str(jax.tree.structure(result))
    elif isinstance(state.counters, Tracer) and not isinstance(result[0].counters, Tracer):
        problem = "a state from outside fn, which would replace the store at every call"
    elif shapes(result[0]) != shapes(state):
        problem = "a state with other shapes or dtypes, such as a batch of states from vmap or scan"
    else:
        return
    raise TypeError(
        "fn must return (state, result), with the state that it was given or one that the "
        f"buffer's methods made of it; got {problem}."
    )


def _draw(executor: Executor, state: State, key: Array, choice: Any, beta: Any, shape: Any) -> Any:
    """Returns a list of batches, and `can_sample`. `choice` is None by default, to save transfers.

    `shape` has the number of batches and their size. They use `key` and the keys that follow it.
    """
    count, size = shape
    choice = choice or executor.choose(state, None)
    choice = choice if beta is None else choice._replace(beta=beta)
    high, low = key_words(key)

    def batch(offset: Any) -> Any:
        words = jnp.stack([high + (low + offset < low), low + offset])
        return executor.run(read.sample, state, words, choice, size=size)

    available = executor.run(read.can_sample, state, choice)
    if count == 1:
        return [executor.run(read.sample, state, key_words(key), choice, size=size)], available
    batches = lax.map(batch, jnp.arange(count, dtype=jnp.uint32))
    return [jax.tree.map(operator.itemgetter(i), batches) for i in range(count)], available


@cached
def draw(executor: Executor) -> Jitted:
    return Jitted(functools.partial(_draw, executor), static_argnums=[4])


@cached
def advance(executor: Executor, packing: StepBytes) -> AfterAdds:
    """Adds the waiting steps, and also samples unless `shape` is None."""

    def advance(state: State, key: Array, choice: Any, beta: Any, shape: Any) -> Any:
        return state, None if shape is None else _draw(executor, state, key, choice, beta, shape)

    return after_adds(executor, packing, advance, donate_argnums=0, static_argnums=[4])


@cached
def single_op(executor: Executor, op: Op) -> Jitted:
    """Jits one op, without the waiting steps. The state is donated to an op that writes."""

    def run(state: State, *args: Any, **static: Any) -> Any:
        result = executor.run(op, state, *args, **static)
        return (result, None) if op.writes else result

    run.__name__ = op.body.__name__
    return Jitted(run, static_argnames=op.static, donate_argnums=(0,) * op.writes)
