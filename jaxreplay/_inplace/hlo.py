"""A parser for XLA's HLO text format."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_HEADER = re.compile(r"(ENTRY )?%?([\w.\-]+) (\(.*)?\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*)")
_ARRAY = re.compile(r"\b([a-z]\w*)\[([\d,]*)\](\{[^}]*\})?")
_CALLED = re.compile(r"\b(?:calls|body|to_apply|\w+_computations?)=(\{[^}]*\}|[%\w.\-]+)")
_NAME = re.compile(r"[\w.\-]+")

FREE = frozenset(
    {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
    | {"while", "conditional", "call", "partition-id", "replica-id", "add-dependency"}
)
"""Operations that launch no kernel: they name or regroup arrays, or call other computations."""


class Array(NamedTuple):
    dtype: str
    size: int

    @staticmethod
    def of(x: Any) -> "Array":
        """Returns the dtype and size of one device's shard of a numeric array."""
        sharding = getattr(x, "sharding", None)
        shape = sharding.shard_shape(x.shape) if sharding else x.shape
        dtype = f"{x.dtype.kind}{8 * x.dtype.itemsize}".replace("i", "s").replace("b8", "pred")
        return Array(dtype, math.prod(shape))

    @property
    def nbytes(self) -> int:
        return self.size * int(re.sub(r"\D", "", self.dtype) or 8) // 8


class Instruction(NamedTuple):
    name: str
    results: tuple[Array, ...]
    on_chip: tuple[bool, ...]  # For each result, whether it is in a TPU's on-chip memory.
    operation: str
    operands: tuple["Instruction", ...]
    called: tuple[str, ...]
    attributes: str

    def __repr__(self) -> str:
        return self.name


class Hlo:
    """The instructions of each computation, by name. `entry` names the outermost."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, dict[str, Instruction]] = {"": {}}
        self.roots: dict[str, Instruction] = {}
        self.entry = name = ""
        for line in text.splitlines():
            if header := _HEADER.match(line):
                name = header[2]
                self.computations[name] = {}
                self.entry = name if header[1] else self.entry
            elif match := _INSTRUCTION.match(line):
                instruction = _instruction(self.computations[name], *match.groups())
                self.computations[name][instruction.name] = instruction
                if line.lstrip().startswith("ROOT"):
                    self.roots[name] = instruction

    def walk(self, computation: str | None = None) -> Iterator[Instruction]:
        """Yields a computation's instructions, and those inside its loops and branches."""
        for instruction in self.computations[computation or self.entry].values():
            yield instruction
            for called in instruction.called if instruction.operation in FREE else ():
                yield from self.walk(called)

    def loops(self, computation: str | None = None) -> list[Instruction]:
        return [i for i in self.walk(computation) if i.operation == "while"]

    def kernels(self, computation: str | None = None) -> list[Instruction]:
        return [i for i in self.walk(computation) if i.operation not in FREE]


def _instruction(
    earlier: dict[str, Instruction], name: str, shapes: str, operation: str, rest: str
) -> Instruction:
    arrays = _ARRAY.findall(shapes)
    operands, _, attributes = rest.partition("), ")
    return Instruction(
        name,
        tuple(Array(t, math.prod(map(int, filter(None, s.split(","))))) for t, s, _ in arrays),
        tuple("S(1)" in layout for *_, layout in arrays),
        operation,
        tuple(earlier[word] for word in _NAME.findall(operands) if word in earlier),
        tuple(word for names in _CALLED.findall(attributes) for word in _NAME.findall(names)),
        attributes,
    )
