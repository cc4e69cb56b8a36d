"""Finds the instructions that copy a store, whose arrays are identified by dtype and size."""

import re
from collections.abc import Iterator, Set
from typing import NamedTuple

from jaxreplay._inplace.hlo import FREE, Array, Hlo, Instruction
from jaxreplay._ops.op import OP_SCOPE
from jaxreplay._xla import STORE_SCOPE

_IN_PLACE = ("scatter", "dynamic-update-slice")


class Copy(NamedTuple):
    array: Array
    operation: str
    in_loop: bool
    writer: str | None
    """The buffer's method that writes to the copy, if the program shows it."""


def stores(unoptimised: Hlo) -> set[Array]:
    """Returns the store arrays that the program accesses, including those created inside it."""
    return {
        instruction.operands[0].results[0]
        for computation in unoptimised.computations.values()
        for instruction in computation.values()
        if instruction.operation in ("gather", "scatter") and STORE_SCOPE in instruction.attributes
    }


def copies(program: Hlo, arrays: Set[Array]) -> list[Copy]:
    """Returns the instructions that rebuild one of `arrays`, in order, but no constant fill."""
    if all(arrays.isdisjoint(instruction.results) for instruction in program.walk()):
        raise ValueError(
            "No array of the store appears in the compiled program, so there is nothing to check. "
            "Make fn return the state or a sample, since XLA drops what is not used."
        )
    in_loops = {i.name for loop in program.loops() for i in program.walk(loop.called[0])}
    found = []
    for instruction in program.walk():
        in_loop = instruction.name in in_loops
        for array, producer in _producers(program, instruction):
            # Outside loops, a broadcast gives each element of a `vmap` its own store.
            needed = producer.operation == "broadcast" and not in_loop
            if array in arrays and not (needed or _is_harmless(program, producer)):
                writer = next(_writers(program, instruction, array), None)
                found.append(Copy(array, producer.operation, in_loop, writer))
    return found


def _writers(program: Hlo, source: Instruction, array: Array) -> Iterator[str]:
    """Yields the ops that are the first to write to the `array` that `source` gives."""
    for user in program.walk():
        if array in user.results and any(operand is source for operand in user.operands):
            if op := re.search(rf"{OP_SCOPE}(\w+)", user.attributes):
                yield op[1].removesuffix("_by")  # To users, `trim_by` is `trim`.
            elif user.operation in FREE:
                yield from _writers(program, user, array)


def _producers(program: Hlo, instruction: Instruction) -> list[tuple[Array, Instruction]]:
    """Pairs each result with the instruction that produced it, skipping in-place writes."""
    if instruction.operation != "fusion":
        return [(array, instruction) for array in instruction.results[:1]]
    root = program.roots[instruction.called[0]]
    producers = []
    for producer in root.operands if root.operation == "tuple" else (root,):
        array = producer.results[0]
        # Inside a fusion, reshapes and the transposes around a TPU's scatter move nothing.
        while producer.operation in (*_IN_PLACE, "bitcast", "reshape", "fusion"):
            if producer.operation == "fusion":
                producer = program.roots[producer.called[0]]
            else:
                producer = producer.operands[0]
        producers.append((array, producer))
    return producers


def _is_harmless(program: Hlo, producer: Instruction) -> bool:
    if producer.operation in (*FREE, *_IN_PLACE) or producer.operation.endswith("-done"):
        return True
    return _is_constant(program, producer) or _is_caching(producer)


def _is_constant(program: Hlo, producer: Instruction) -> bool:
    if producer.operation in ("copy", "copy-start", "bitcast", "reshape"):
        return _is_constant(program, producer.operands[0])
    if producer.operation == "fusion":
        return all(_is_constant(program, inner) for _, inner in _producers(program, producer))
    return producer.operation == "broadcast" and producer.operands[0].results[0].size == 1


def _is_caching(producer: Instruction) -> bool:
    """Whether the instruction only moves an array into or out of a TPU's on-chip memory."""
    if producer.operation == "copy-start":
        return producer.on_chip[0] != producer.on_chip[1]
    if producer.operation == "slice-start":
        return producer.on_chip[1] and not producer.on_chip[0]
    return producer.operation == "custom-call" and '"ConcatBitcast"' in producer.attributes
