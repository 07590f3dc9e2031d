"""The kernels that an optimised HLO module launches, with the arithmetic and the memory traffic of each."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator, Mapping

from benchmarks.h100.hlo import Array, Computation, Instruction, Module

Signature = tuple[tuple[int, ...], ...]  # the dimensions of a call's operands, and then of its results

_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all", "add-dependency"}
_FREE |= {"partition-id", "replica-id"}
_COLLECTIVES = {"all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute"}
_SLICES = {"slice", "dynamic-slice", "gather"}
_UPDATES = {"dynamic-update-slice", "scatter"}
_MOVES = _FREE | _SLICES | _UPDATES | {"broadcast", "reshape", "transpose", "copy", "concatenate", "pad", "iota"}


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One kernel, and what a single launch of it does."""

    kind: str
    shape: str
    origin: str  # the JAX operation that XLA names it after, with its modules
    launches: int  # in one run of the program
    bytes: float  # read and written
    flops: float = 0  # of matrix products
    precision: str = "bf16"  # of those products: bf16 for all 16-bit types, tf32 or f32
    operations: float = 0  # of all other arithmetic, one for each element and instruction


@dataclasses.dataclass
class Launches:
    """All that a program asks of a device."""

    kernels: list[Kernel] = dataclasses.field(default_factory=list)
    collective_bytes: float = 0  # of the results of collectives, which are not among the kernels
    caveats: set[str] = dataclasses.field(default_factory=set)  # what could not be counted

    def __add__(self, other: "Launches") -> "Launches":
        collective_bytes = self.collective_bytes + other.collective_bytes
        return Launches(self.kernels + other.kernels, collective_bytes, self.caveats | other.caveats)


def launches_of(module: Module, pallas_flops: Mapping[Signature, float] | None = None, trips: int = 1) -> Launches:
    """List a module's kernels.

    HLO shows neither the products inside a Pallas call, nor the `trips` of a loop whose length depends on the data.
    """
    walk = _Walk(module, pallas_flops or {}, trips)
    walk.visit(module.entry, 1)
    return walk.found


class _Walk:
    """A walk through a module's control flow."""

    def __init__(self, module: Module, pallas_flops: Mapping[Signature, float], trips: int) -> None:
        self._computations, self._pallas_flops, self._open_trips = module.computations, pallas_flops, trips
        self.found = Launches()

    def visit(self, name: str, times: int) -> None:
        """Add the kernels of a computation that runs so many times."""
        for instruction in self._computations[name].instructions:
            opcode = instruction.opcode.removesuffix("-start")
            if opcode.removesuffix("-done") in _COLLECTIVES:
                if not instruction.opcode.endswith("-start"):
                    self.found.collective_bytes += times * instruction.bytes
            elif opcode == "while":
                trips = self._trips(instruction)
                self.visit(instruction.called("body")[0], times * trips)
                if "known_trip_count" not in instruction.attributes:  # Otherwise the host counts.
                    self.visit(instruction.called("condition")[0], times * trips)
            elif opcode in ("call", "async"):
                self.visit(instruction.called("(?:to_apply|calls)")[0], times)
            elif opcode == "conditional":
                self.found.caveats.add("All branches of a conditional are counted.")
                for key in ("branch_computations", "true_computation", "false_computation"):
                    for branch in instruction.called(key):
                        self.visit(branch, times)
            elif not _is_free(instruction):
                self.found.kernels.append(self._kernel(instruction, times))

    def _trips(self, loop: Instruction) -> int:
        known = loop.backend_config.get("known_trip_count")
        if known is None:
            self.found.caveats.add(f"A loop whose length depends on the data is counted {self._open_trips} time(s).")
            return self._open_trips
        return int(known.get("n", 0))

    def _kernel(self, instruction: Instruction, times: int) -> Kernel:
        is_fusion = instruction.opcode.startswith("fusion")
        body = self._computations[instruction.called("calls")[0]] if is_fusion else _alone(instruction)
        shares = _shares_read(body)
        inner = list(self._flattened(body))
        products = [(flops, one) for one in inner if (flops := self._flops(one))]
        written = [array for output in _outputs(body) for array in _without_workspace(output)]
        shape = " ".join(map(str, written))
        if products:
            _, largest = max(products, key=lambda product: product[0])
            shape = " x ".join(str(operand.array) for operand in largest.operands[:2]) + f" -> {written[0]}"
        return Kernel(
            kind=_kind(instruction, inner, has_products=bool(products)),
            shape=shape,
            origin=instruction.text("op_name"),
            launches=times,
            bytes=_bytes_written(body) + sum(one.bytes * shares[one] for one in shares if one.opcode == "parameter"),
            flops=sum(flops for flops, _ in products),
            precision=_precision(largest) if products else "bf16",
            operations=sum(_operations(one) * shares[one] for one in body.instructions),
        )

    def _flattened(self, body: Computation) -> Iterator[Instruction]:
        """Yield a fusion's instructions, with those of the fusions inside it."""
        for instruction in body.instructions:
            if instruction.opcode == "fusion":
                yield from self._flattened(self._computations[instruction.called("calls")[0]])
            else:
                yield instruction

    def _flops(self, instruction: Instruction) -> float:
        """Return the FLOPs of an instruction's matrix products."""
        if instruction.opcode == "dot":
            return _product_flops(instruction, re.findall(r"\d+", instruction.text("lhs_contracting_dims")))
        if instruction.opcode not in ("custom-call", "convolution"):
            return 0
        target = instruction.text("custom_call_target") or instruction.opcode
        if target.startswith("__cublas"):
            numbers = instruction.backend_config["gemm_backend_config"]["dot_dimension_numbers"]
            return _product_flops(instruction, numbers["lhs_contracting_dimensions"])
        if target.startswith("__cudnn$fmha"):
            scores = instruction.backend_config["cudnn_fmha_backend_config"]["intermediate_tensor_shape"]
            products = 5 if target.endswith("Backward") else 2  # The backward pass computes the scores again.
            return products * 2 * instruction.operands[0].array.size * int(scores["dimensions"][-1])
        arrays = (*(operand.array for operand in instruction.operands), *instruction.results)
        signature = tuple(array.dims for array in arrays)
        if signature not in self._pallas_flops:
            self.found.caveats.add(f"Only the bytes of {target} are counted.")
        return self._pallas_flops.get(signature, 0)


def _is_free(instruction: Instruction) -> bool:
    if instruction.opcode == "custom-call":
        return instruction.text("custom_call_target") == "AllocateBuffer"
    return instruction.opcode in _FREE or instruction.opcode.endswith("-done")


def _alone(instruction: Instruction) -> Computation:
    """Return an instruction as a fusion of its own."""
    inputs = [dataclasses.replace(operand, opcode="parameter", operands=()) for operand in instruction.operands]
    root = dataclasses.replace(instruction, operands=tuple(inputs))
    if instruction.opcode == "copy-start":
        root = dataclasses.replace(root, opcode="copy", results=root.results[:1])
    return Computation([*inputs, root], root)


def _kind(instruction: Instruction, inner: list[Instruction], *, has_products: bool) -> str:
    """Name a kernel after the part of it that decides how it runs."""
    for one in inner:
        if one.opcode == "custom-call":
            target = one.text("custom_call_target")
            return "cuBLAS" if target.startswith("__cublas") else target.removeprefix("__")
    if has_products:
        return "product"
    opcodes = {one.opcode for one in inner}
    for opcode in ("sort", "scatter", "reduce", "dynamic-update-slice", "gather"):
        if opcode in opcodes:
            return opcode
    if opcodes <= _MOVES | {"convert"}:
        return "convert" if "convert" in opcodes else "copy"
    return "elementwise" if instruction.opcode.startswith("fusion") else instruction.opcode


def _product_flops(product: Instruction, summed_axes: list[str]) -> float:
    left = product.operands[0].array
    return 2 * product.array.size * math.prod(left.dims[int(axis)] for axis in summed_axes)


def _precision(product: Instruction) -> str:
    if product.operands[0].array.dtype != "f32":
        return "bf16"
    return "f32" if "highest" in product.attributes.lower() else "tf32"


def _operations(instruction: Instruction) -> float:
    if instruction.opcode in _MOVES or instruction.opcode in ("dot", "custom-call", "fusion"):
        return 0
    if instruction.opcode == "reduce":
        return instruction.operands[0].array.size
    return instruction.array.size


# Memory traffic


def _source(instruction: Instruction) -> Instruction:
    """Return the instruction whose bytes these are."""
    while instruction.opcode in ("bitcast", "get-tuple-element"):
        instruction = instruction.operands[0]
    return instruction


def _outputs(body: Computation) -> list[Instruction]:
    outputs = body.root.operands if body.root.opcode == "tuple" else (body.root,)
    return list(dict.fromkeys(map(_source, outputs)))


def _without_workspace(instruction: Instruction) -> tuple[Array, ...]:
    """Return an instruction's results, less the scratch space that NVIDIA's libraries return last."""
    is_library = instruction.text("custom_call_target").startswith(("__cublas", "__cudnn"))
    return instruction.results[:-1] if is_library and len(instruction.results) > 1 else instruction.results


def _updates_in_place(body: Computation) -> list[Instruction]:
    """Return the outputs that overwrite only a part of an operand. XLA does that if all of a kernel's outputs can."""
    outputs = _outputs(body)
    if all(one.opcode in _UPDATES and _source(one.operands[0]).opcode == "parameter" for one in outputs):
        return outputs
    return []


def _update_of(instruction: Instruction) -> Instruction:
    return instruction.operands[-1 if instruction.opcode == "scatter" else 1]


def _bytes_written(body: Computation) -> float:
    if updates := _updates_in_place(body):
        return sum(_update_of(one).bytes for one in updates)
    return sum(array.bytes for output in _outputs(body) for array in _without_workspace(output))


def _shares_read(body: Computation) -> dict[Instruction, float]:
    """Return, for each instruction of a fusion, the share of its elements that the fusion's results depend on."""
    in_place = _updates_in_place(body)
    shares: dict[Instruction, float] = collections.defaultdict(float, {body.root: 1})
    for instruction in reversed(body.instructions):
        share = shares[instruction] = min(1, shares[instruction])
        for place, operand in enumerate(instruction.operands):
            if place == 0 and instruction.opcode in _SLICES:
                shares[operand] += share * instruction.array.size / max(1, operand.array.size)
            elif place == 0 and instruction in in_place:
                if instruction.opcode == "scatter":  # It adds to what is there.
                    shares[operand] += _update_of(instruction).array.size / operand.array.size
            else:
                shares[operand] += share
    return shares
