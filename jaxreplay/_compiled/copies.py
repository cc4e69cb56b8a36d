"""Which instructions of a compiled program copy a store. Its arrays are known by dtype and size."""

from collections.abc import Set
from typing import NamedTuple

from jaxreplay._compiled.hlo import FREE, Array, Hlo, Instruction
from jaxreplay._xla import STORE_SCOPE

_IN_PLACE = ("scatter", "dynamic-update-slice")


class Copy(NamedTuple):
    array: Array
    operation: str
    in_loop: bool


def stores(unoptimised: Hlo) -> set[Array]:
    """The large arrays that the program reads or writes, also those made or batched inside it."""
    return {
        instruction.operands[0].results[0]
        for computation in unoptimised.computations.values()
        for instruction in computation.values()
        if instruction.operation in ("gather", "scatter") and STORE_SCOPE in instruction.attributes
    }


def copies(program: Hlo, arrays: Set[Array]) -> list[Copy]:
    """Everything that makes one of `arrays` anew, other than filling it with a constant."""
    if all(arrays.isdisjoint(instruction.results) for instruction in program.walk()):
        raise ValueError(
            "No array of the store appears in the compiled program, so there is nothing to check. "
            "Make fn return the state or a sample, since XLA drops what is not used."
        )
    in_loops = {i.name for loop in program.loops() for i in program.walk(loop.called[0])}
    found = []
    for instruction in program.walk():
        in_loop = instruction.name in in_loops
        for array, maker in _makers(program, instruction):
            # Outside loops, a broadcast gives each element of a `vmap` its own store.
            needed = maker.operation == "broadcast" and not in_loop
            if array in arrays and not (needed or _is_harmless(program, maker)):
                found.append(Copy(array, maker.operation, in_loop))
    return found


def _makers(program: Hlo, instruction: Instruction) -> list[tuple[Array, Instruction]]:
    """Each result, and what computed it before any writes in place."""
    if instruction.operation != "fusion":
        return [(array, instruction) for array in instruction.results[:1]]
    root, makers = program.roots[instruction.called[0]], []
    for maker in root.operands if root.operation == "tuple" else (root,):
        array = maker.results[0]
        # Inside a fusion, reshapes and the transposes around a TPU's scatter move nothing.
        while maker.operation in (*_IN_PLACE, "bitcast", "reshape", "fusion"):
            if maker.operation == "fusion":
                maker = program.roots[maker.called[0]]
            else:
                maker = maker.operands[0]
        makers.append((array, maker))
    return makers


def _is_harmless(program: Hlo, maker: Instruction) -> bool:
    if maker.operation in (*FREE, *_IN_PLACE) or maker.operation.endswith("-done"):
        return True
    return _is_constant(program, maker) or _is_caching(maker)


def _is_constant(program: Hlo, maker: Instruction) -> bool:
    if maker.operation in ("copy", "copy-start", "bitcast", "reshape"):
        return _is_constant(program, maker.operands[0])
    if maker.operation == "fusion":
        return all(_is_constant(program, inner) for _, inner in _makers(program, maker))
    return maker.operation == "broadcast" and maker.operands[0].results[0].size == 1


def _is_caching(maker: Instruction) -> bool:
    """A TPU moves arrays of a few megabytes into its fast memory and back as it sees fit."""
    if maker.operation == "copy-start":
        return maker.on_chip[0] != maker.on_chip[1]
    if maker.operation == "slice-start":
        return maker.on_chip[1] and not maker.on_chip[0]
    return maker.operation == "custom-call" and '"ConcatBitcast"' in maker.attributes
