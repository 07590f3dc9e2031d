"""A reader for the text of an optimised HLO module."""

import dataclasses
import json
import math
import re
from typing import Any, NamedTuple

_HEADER = re.compile(r"(ENTRY )?%?([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"([a-z]\w*)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.-]+)")


class Array(NamedTuple):
    """An array's type and shape, such as bf16[8,768]."""

    dtype: str
    dims: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def bytes(self) -> float:
        bits = re.search(r"\d+", self.dtype)
        return self.size * (int(bits[0]) / 8 if bits else 1)

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.dims))}]"


@dataclasses.dataclass(frozen=True, eq=False)
class Instruction:
    """One line of a computation."""

    name: str
    opcode: str
    results: tuple[Array, ...]  # A tuple's arrays are listed flat.
    operands: tuple["Instruction", ...] = dataclasses.field(repr=False)
    attributes: str  # all that follows the operands

    @property
    def array(self) -> Array:
        """The first result, which for most instructions is the only one."""
        return self.results[0]

    @property
    def bytes(self) -> float:
        return sum(array.bytes for array in self.results)

    def text(self, key: str) -> str:
        """Return an attribute's value without its quotes or braces, or "" if there is no such attribute."""
        match = re.search(rf'\b{key}=(?:"([^"]*)"|\{{([^}}]*)\}}|([^\s,]+))', self.attributes)
        return next(filter(None, match.groups()), "") if match else ""

    def called(self, key: str) -> list[str]:
        """Return the names of the computations that an attribute lists."""
        return _NAME.findall(self.text(key))

    @property
    def backend_config(self) -> dict[str, Any]:
        """The backend's settings, where they are JSON."""
        _, found, rest = self.attributes.partition('backend_config={"')
        return json.JSONDecoder().raw_decode('{"' + rest)[0] if found else {}


class Computation(NamedTuple):
    """A function of a module."""

    instructions: list[Instruction]  # Operands come before their users.
    root: Instruction


class Module(NamedTuple):
    """A whole program."""

    computations: dict[str, Computation]
    entry: str


def parse(text: str) -> Module:
    """Read what `Compiled.as_text` gives."""
    computations, entry, name = {}, "", ""
    known: dict[str, Instruction] = {}
    for line in text.splitlines():
        if header := _HEADER.match(line):
            name, known = header[2], {}
            if header[1]:
                entry = name
        elif name and (match := _INSTRUCTION.match(line)):
            is_root, own, shape, opcode, operands, attributes = match.groups()
            inputs = tuple(known[operand] for operand in _NAME.findall(operands))
            known[own] = Instruction(own, opcode, _arrays(shape), inputs, attributes)
            if is_root:
                root = known[own]
        elif name and line == "}":
            computations[name], name = Computation(list(known.values()), root), ""
    return Module(computations, entry)


def _arrays(shape: str) -> tuple[Array, ...]:
    return tuple(Array(dtype, tuple(map(int, re.findall(r"\d+", dims)))) for dtype, dims in _ARRAY.findall(shape))
