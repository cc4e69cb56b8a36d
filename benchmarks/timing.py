"""How a buffer's work is run, and how runs are timed against each other."""

import contextlib
import dataclasses
import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import checks
from benchmarks.data import Fields, Stream
from jaxreplay._inplace import copies
from jaxreplay._inplace.hlo import Array, Hlo

OURS, FLOOR = "jaxreplay", "floor"


@dataclasses.dataclass
class Runner:
    """`run()` does `steps` steps of the work and waits for them.

    `check(result)` raises if the result of a run is wrong.
    """

    run: Callable[[], Any]
    steps: int
    check: Callable[[Any], object]
    compile_seconds: float | None = None
    bytes_per_step: float | None = None
    copies: int = 0
    note: str = ""

    def microseconds(self) -> float:
        start = time.perf_counter()
        self.run()
        return (time.perf_counter() - start) / self.steps * 1e6


def store_arrays(state: Any, stream: Stream) -> set[Array]:
    """Those of a buffer's state that have an entry for every step, such as a sum tree."""
    return {Array.of(x) for x in jax.tree.leaves(state) if x.size >= stream.capacity}


def donated(
    fn: Callable[..., Any], state: Any, *args: Any, steps: int, store: set[Array], check: Any
) -> Runner:
    """Runs `state = fn(state, *args)` in place, and counts copies of `store`."""
    jax.clear_caches()  # So that tracing and compiling are timed from cold.
    start = time.perf_counter()
    compiled = jax.jit(fn, donate_argnums=0).lower(state, *args).compile()
    seconds = time.perf_counter() - start

    def run() -> Any:
        nonlocal state
        return (state := jax.block_until_ready(compiled(state, *args)))

    found = copies.copies(Hlo(compiled.as_text() or ""), store)
    return Runner(run, steps, check, seconds, copies=len(found))


@functools.cache
def _keys(shape: tuple[int, ...]) -> jax.Array:
    return jax.random.split(jax.random.key(0), shape)


@dataclasses.dataclass
class Loop:
    """Compiled work: `body(state, step, key) -> (state, batch)` in a donated scan.

    The batch is part of the carry, so every leaf of it is computed and written at every step.
    `add(state, step)` fills the store first, and `used(batch)` is what a learner needs of a batch.
    `check(batch)` replaces `checks.batch`, and `store(state)` is what must not be copied.
    """

    stream: Stream
    init: Callable[[], Any]
    add: Callable[[Any, Fields], Any] | None
    body: Callable[[Any, Fields, jax.Array], tuple[Any, Any]]
    used: Callable[[Any], Any] = lambda batch: batch
    rewind: Callable[[Any], Any] = lambda state: state
    note: str = ""
    check: Callable[[Any], object] | None = None
    store: Callable[[Any], Any] = lambda state: state

    def scan(self, carry: tuple[Any, Any], pool: Fields, keys: jax.Array) -> tuple[Any, Any]:
        def one(carry: tuple[Any, Any], x: Any) -> tuple[tuple[Any, Any], None]:
            return self.body(carry[0], self.stream.at(pool, x[0]), x[1]), None

        start = (self.rewind(carry[0]), carry[1])
        return jax.lax.scan(one, start, (jnp.arange(len(keys)), keys))[0]

    def arguments(self, state: Any) -> tuple[Any, ...]:
        """Those of `scan`, with a batch that is only shapes."""
        batch = jax.eval_shape(self.body, state, self.stream.first, _keys(()))[1]
        return (state, batch), self.stream.pool, _keys((self.stream.steps,))

    def filled(self) -> Any:
        return self.stream.fill(self.init, self.add) if self.add else jax.jit(self.init)()

    def runner(self) -> Runner:
        state, stream = self.filled(), self.stream
        nbytes = sum(x.nbytes for x in jax.tree.leaves(state) if x.ndim)
        (_, batch), *others = self.arguments(state)
        carry = state, jax.device_put(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), batch))
        store = store_arrays(self.store(state), stream)
        check = self.check or functools.partial(checks.batch, stream)
        runner = donated(
            self.scan, carry, *others, steps=stream.steps, store=store, check=lambda x: check(x[1])
        )
        return dataclasses.replace(runner, bytes_per_step=nbytes / stream.capacity, note=self.note)


Builders = dict[str, Callable[[], Loop | Runner]]


def looped(
    stream: Stream,
    step: Callable[[Fields], Any],
    wait: Callable[[], object] = tuple,
    as_batch: Callable[[Any], Any] = lambda result: result,
) -> Runner:
    """Runs `step` in a Python loop, for a fifth of the steps of a compiled one, and then `wait`."""
    source, steps = stream.on_host(), max(stream.steps // 5, 1)

    def run() -> Any:
        for _ in range(steps):
            result = step(next(source))
        wait()
        return result

    return Runner(run, steps, lambda result: checks.batch(stream, as_batch(result)))


class Result(NamedTuple):
    """`ratio_quartiles` are those of this time over ours, within a repeat."""

    microseconds: float
    ratio_quartiles: list[float]
    compile_seconds: float | None
    bytes_per_step: float | None
    copies: int
    note: str


class Outcome(NamedTuple):
    """A row's results, and why each of the others was skipped or failed."""

    results: dict[str, Result]
    skipped: dict[str, str]


def measure(builders: Builders, repeats: int) -> Outcome:
    """Builds and warms up each, runs them in turn `repeats` times, and checks one more run."""
    runners: dict[str, Runner] = {}
    times: dict[str, list[float]] = {name: [] for name in builders}
    skipped: dict[str, str] = {}

    def start(name: str) -> None:
        with contextlib.redirect_stdout(sys.stderr):  # Some peers print, amid the table.
            built = builders[name]()
        runners[name] = built.runner() if isinstance(built, Loop) else built
        runners[name].run()

    def attempt(action: Callable[[str], object], name: str) -> None:
        try:
            if not skipped.keys() & {name, OURS}:
                action(name)
        except ModuleNotFoundError as error:
            skipped[name] = f"skipped: {error.name} is not installed"
        except Exception as error:
            if name.startswith(OURS):
                raise
            skipped[name] = f"FAILED: {error!r}"

    for name in builders:
        attempt(start, name)
    for repeat in range(repeats):
        # Each leaves the caches to the next, so the order alternates.
        for name in reversed(builders) if repeat % 2 else builders:
            attempt(lambda name: times[name].append(runners[name].microseconds()), name)
    for name in builders:
        attempt(lambda name: runners[name].check(runners[name].run()), name)

    results = {}
    for name in () if OURS in skipped else [name for name in builders if name not in skipped]:
        ratios = [time / ours for time, ours in zip(times[name], times[OURS], strict=True)]
        runner, quartiles = runners[name], statistics.quantiles(ratios, method="inclusive")
        facts = runner.compile_seconds, runner.bytes_per_step, runner.copies, runner.note
        results[name] = Result(statistics.median(times[name]), quartiles, *facts)
    return Outcome(results, skipped)
