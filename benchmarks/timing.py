"""Contenders, and how they are timed against each other."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

OURS, FLOOR = "jaxreplay", "floor"


@dataclasses.dataclass
class Contender:
    """`run()` does `steps` steps of the work and waits for them."""

    run: Callable[[], object]
    steps: int
    compile_seconds: float | None = None
    bytes_per_step: float | None = None

    def microseconds(self):
        start = time.perf_counter()
        self.run()
        return (time.perf_counter() - start) / self.steps * 1e6


def compile_donated(fn, *args):
    """Returns the program, and the seconds that tracing and compiling it took from cold."""
    jax.clear_caches()
    start = time.perf_counter()
    program = jax.jit(fn, donate_argnums=0).lower(*args).compile()
    return program, time.perf_counter() - start


@dataclasses.dataclass
class Loop:
    """Compiled work: `body(state, step, key) -> (state, batch)` in a donated scan.

    The batch is part of the carry, so every leaf of it is computed and written at every step.
    `add(state, step)` fills the store first, and `used(batch)` is what a learner needs of a batch.
    """

    stream: Any
    init: Callable[[], Any]
    add: Callable[[Any, Any], Any] | None
    body: Callable[[Any, Any, Any], tuple[Any, Any]]
    steps: int = 1000
    used: Callable[[Any], Any] = lambda batch: batch
    rewind: Callable[[Any], Any] = lambda state: state

    def scan(self, carry, pool, keys):
        def one(carry, x):
            return self.body(carry[0], self.stream.at(pool, x[0]), x[1]), None

        start = (self.rewind(carry[0]), carry[1])
        return jax.lax.scan(one, start, (jnp.arange(self.steps), keys))[0]

    def arguments(self, state):
        """Those of `scan`, with a batch that is only shapes."""
        stream, keys = self.stream, jax.random.split(jax.random.key(0), self.steps)
        batch = jax.eval_shape(self.body, state, stream.at(stream.pool, 0), keys[0])[1]
        return (state, batch), stream.pool, keys

    def contender(self):
        state = self.stream.fill(self.init(), self.add) if self.add else self.init()
        nbytes = sum(x.nbytes for x in jax.tree.leaves(state) if x.ndim)
        (_, batch), *others = self.arguments(state)
        carry = [(state, jax.tree.map(jnp.zeros_like, batch))]
        program, seconds = compile_donated(self.scan, carry[0], *others)

        def run():
            carry[0] = jax.block_until_ready(program(carry[0], *others))

        return Contender(run, self.steps, seconds, nbytes / self.stream.capacity)


def looped(step, steps=200):
    """Times `step(t)` in a Python loop."""

    def run():
        for t in range(steps):
            step(t)

    return Contender(run, steps)


def race(contenders, repeats):
    """Runs them in turn, `repeats` times. A ratio compares two runs of the same turn."""
    for contender in contenders.values():
        contender.run()
    turns = [{name: c.microseconds() for name, c in contenders.items()} for _ in range(repeats)]
    results = {}
    for name, contender in contenders.items():
        ratios = [turn[name] / turn[OURS] for turn in turns]
        results[name] = {
            "microseconds": statistics.median(turn[name] for turn in turns),
            "ratio_quartiles": statistics.quantiles(ratios, method="inclusive"),
            "compile_seconds": contender.compile_seconds,
            "bytes_per_step": contender.bytes_per_step,
        }
    return results
