"""Reads what a program would do on a GPU from its StableHLO, which needs neither a GPU nor a compilation."""

import collections
import re
from typing import NamedTuple

import jax
from jax.extend.mlir import ir
from jax.interpreters import mlir

PRODUCTS = ("dot_general", "dot", "convolution")
_NOTED = {*PRODUCTS, "all_reduce", "all_gather", "reduce_scatter"}


class Operation(NamedTuple):
    name: str
    operands: list[tuple[str, tuple[int, ...]]]  # types and shapes
    in_loop: bool
    place: str


def operations(function, *arguments):
    """List products and collectives, once for each call that reaches them. `jax.export` refuses a host callback."""
    text = jax.export.export(function, platforms=["cuda"])(*arguments).mlir_module()
    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        functions = {op.name.value: op for op in module.body.operations if op.operation.name == "func.func"}

        def inside(outer, in_loop):
            for op in (op.operation for region in outer.regions for block in region for op in block):
                name = op.name.removeprefix("stablehlo.")
                if name in _NOTED:
                    operands = [(str(x.type.element_type), tuple(x.type.shape)) for x in op.operands]
                    if "algorithm" in op.attributes and "lhs_precision_type = bf16" in str(op.attributes["algorithm"]):
                        operands = [("bf16", shape) for _, shape in operands]  # The compiler narrows them.
                    place = re.search(r'vlp_jax/[^"]+":\d+', str(op.location))
                    yield Operation(name, operands, in_loop, place[0] if place else "")
                callee = functions[op.attributes["callee"].value] if name == "func.call" else op
                yield from inside(callee, in_loop or name == "while")

        return list(inside(functions["main"], False))


def wide_products(found):
    return [op for op in found if op.name in PRODUCTS and any(kind != "bf16" for kind, _ in op.operands)]


def shapes(found, name):
    """How often such operations take each shape. Scalars are left out: counts and losses are summed as those."""
    return collections.Counter(shape for op in found if op.name == name for _, shape in op.operands if shape)


def reduces_once(found, gradients):
    """Whether exactly these gradients are summed over devices, and nothing is inside a loop."""
    expected = collections.Counter(gradient.shape for gradient in gradients if gradient.shape)
    return shapes(found, "all_reduce") == expected and not any(op.in_loop for op in found if op.name == "all_reduce")
