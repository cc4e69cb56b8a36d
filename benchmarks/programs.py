"""What the loops compile to for accelerators that need not be present. Nothing is run or timed."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax

from benchmarks import ours, report, rows
from benchmarks.data import Stream
from benchmarks.rows import BATCH
from benchmarks.timing import OURS, Builders, Loop, store_arrays
from jaxreplay import Transitions, absent_devices
from jaxreplay._inplace import copies, lowering
from jaxreplay._inplace.hlo import Hlo
from jaxreplay._inplace.targets import TARGETS

__all__ = ["LOOPS", "TARGETS", "inspect", "tabulate"]

_COLUMNS = "Kernels | Loops | Copies per step | Copies per call | Scratch, MB | Bytes per step"


def _atari() -> Builders:
    return rows.ROWS["frame stacks"].work(Stream(16, image=(84, 84)))


def _priorities(name: str) -> Builders:
    builders: dict[str, Any] = rows.ROWS[name].builders()

    def with_gpu_tree() -> Loop:
        # flashbax takes its CPU form wherever it finds no GPU.
        kinds = ("trajectory", "item")
        checks = [f"flashbax.buffers.prioritised_{kind}_buffer.validate_device" for kind in kinds]
        with mock.patch(checks[0]), mock.patch(checks[1]):
            return builders["flashbax"](platform="gpu")

    return builders | {"flashbax": with_gpu_tree}


LOOPS: dict[str, Callable[[], dict[str, Any]]] = {
    "transitions": rows.ROWS["transitions, 64 envs"].builders,
    "3-step": rows.ROWS["3-step transitions"].builders,
    "windows": rows.ROWS["windows inside episodes"].builders,
    "prioritized": partial(_priorities, "prioritized"),
    "prioritized 3-step": partial(_priorities, "prioritized 3-step"),
    "recent": rows.ROWS["recent"].builders,
    "queue": rows.ROWS["queue"].builders,
    "return-to-go": lambda: {
        OURS: partial(ours.compiled, Stream(), BATCH, view=Transitions(), return_to_go=0.99)
    },
    "tape": rows.ROWS["tape"].builders,
    "Atari frames": _atari,
    "4,096 envs, batch of 32,768": rows.ROWS["4,096 envs, batch of 32,768"].builders,
}


class Facts(NamedTuple):
    """Kernels and loops are those of one step. Copies are of arrays that hold every step."""

    kernels: int
    loops: int
    copies_per_step: int
    copies_per_call: int
    scratch: int
    bytes_per_step: float


def inspect(loop: Loop, target: str) -> Facts:
    device, whole = absent_devices(target)[0], loop.body

    def body(state: Any, step: Any, key: Any) -> tuple[Any, Any]:
        state, batch = whole(state, step, key)
        return state, loop.used(batch)

    loop, state = dataclasses.replace(loop, body=body), jax.eval_shape(loop.init)
    scan = jax.jit(loop.scan, donate_argnums=0)
    compiled: Any = lowering.lower(scan, loop.arguments(state), device).compile()
    program, capacity = Hlo(compiled.as_text()), loop.stream.capacity
    found = copies.copies(program, store_arrays(state, loop.stream))
    # The outermost loops are the scan and any that convert an array at the call's boundary.
    step = max((x.called[0] for x in program.loops()), key=lambda x: len(program.kernels(x)))
    held: Any = lowering.lower(jax.jit(lambda x: x), (state,), device).compile().memory_analysis()
    return Facts(
        kernels=len(program.kernels(step)),
        loops=len(program.loops(step)),
        copies_per_step=sum(copy.in_loop for copy in found),
        copies_per_call=sum(not copy.in_loop for copy in found),
        scratch=compiled.memory_analysis().temp_size_in_bytes,
        bytes_per_step=held.argument_size_in_bytes / capacity,
    )


def _cells(build: Callable[[], Loop] | None, target: str) -> list[str]:
    if build is None:
        return ["-"] * len(Facts._fields)
    try:
        *counts, scratch, bytes_per_step = inspect(build(), target)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return ["-"] * 4 + ["does not fit", "-"]
    return [*map(str, counts), f"{scratch / 1e6:,.1f}", f"{bytes_per_step:,.0f}"]


def tabulate(targets: Sequence[str], only: Sequence[str], path: Path) -> None:
    for target in targets:
        absent_devices(target)  # A missing compiler is named before any work, or any backend.
    with path.open("w") as file:
        write = partial(report.write_line, file)
        write(f"Compiled with JAX {jax.__version__}, and not run. Each cell is ours : flashbax's.")
        for target in targets:
            write(f"\n| {target} | {_COLUMNS} |")
            write("|---" + "|--:" * len(Facts._fields) + "|")
            for name in rows.chosen(LOOPS, only):
                builders = LOOPS[name]()
                peer = builders.get("flashbax") or builders.get("flashbax item")
                pairs = zip(_cells(builders[OURS], target), _cells(peer, target), strict=True)
                write(report.line([name, *(" : ".join(pair) for pair in pairs)]))
