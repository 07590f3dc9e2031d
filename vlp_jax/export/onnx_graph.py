"""An ONNX graph in the making, with the few operations on shapes that the translation of JAX's primitives needs.

An operand is either a `Node`, which is computed when the graph runs, or a NumPy array, which is stored in it.
A size is an int, or one of JAX's symbolic sizes, such as `batch` or `regions + 1`.
"""

import ast
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 18
_IR_VERSION = 8  # The oldest that has this opset, so that old runtimes load it.
_ARITHMETIC = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul"}
_FUNCTIONS = {"mod": "Mod", "max": "Max", "min": "Min"}

Shape = tuple[Any, ...]


class Node(NamedTuple):
    """The output of one of the graph's operations, or an input."""

    name: str
    shape: Shape


Operand = Node | np.ndarray


class Graph:
    """A graph to which operations are added in the order in which they run."""

    def __init__(self, name: str) -> None:
        self.model = helper.make_model(
            helper.make_graph([], name, [], []),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=_IR_VERSION,
            producer_name="vlp_jax",
        )
        self._graph = self.model.graph
        self._numbers = itertools.count()
        self._stored: dict[int, tuple[str, np.ndarray]] = {}  # It keeps each array alive, or its id could recur.
        self._sizes: dict[str, Node] = {}  # each symbolic size, as a vector of one int64

    def add_input(self, name: str, shape: Shape, dtype: type) -> Node:
        self._graph.input.append(_value_info(name, shape, dtype))
        node = Node(name, shape)
        for axis, size in enumerate(shape):
            if not isinstance(size, int) and str(size) not in self._sizes:
                self._sizes[str(size)] = self.add("Shape", [node], (1,), start=axis, end=axis + 1)
        return node

    def set_output(self, name: str, value: Operand) -> None:
        self._graph.node.append(helper.make_node("Identity", [self._name(value)], [name]))
        self._graph.output.append(_value_info(name, value.shape, np.float32))

    def add(self, operation: str, operands: Sequence[Operand], shape: Shape, **attributes: Any) -> Node:
        """Add one of ONNX's operations, whose result has this shape."""
        name = f"{operation}_{next(self._numbers)}"
        self._graph.node.append(helper.make_node(operation, list(map(self._name, operands)), [name], **attributes))
        return Node(name, tuple(shape))

    def cast(self, x: Operand, dtype: Any) -> Node:
        return self.add("Cast", [x], x.shape, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, x: Operand, shape: Shape) -> Operand:
        if tuple(x.shape) == tuple(shape):
            return x
        if isinstance(x, np.ndarray):
            return x.reshape(shape)
        if sum(not isinstance(size, int) for size in shape) == 1:
            return self.add("Reshape", [x, self.sizes([s if isinstance(s, int) else -1 for s in shape])], shape)
        return self.add("Reshape", [x, self.sizes(shape)], shape)

    def transpose(self, x: Operand, axes: Sequence[int]) -> Operand:
        if list(axes) == sorted(axes):
            return x
        if isinstance(x, np.ndarray):
            return x.transpose(axes)
        return self.add("Transpose", [x], tuple(x.shape[axis] for axis in axes), perm=list(axes))

    def expand(self, x: Operand, shape: Shape) -> Operand:
        """Repeat the axes of size 1."""
        return x if tuple(x.shape) == tuple(shape) else self.add("Expand", [x, self.sizes(shape)], shape)

    def sizes(self, sizes: Sequence[Any]) -> Operand:
        """Return sizes as a vector of int64."""
        if all(isinstance(size, int | np.integer) for size in sizes):
            return np.array(sizes, np.int64)
        parts = [self._size(ast.parse(str(size), mode="eval").body) for size in sizes]
        return self.add("Concat", parts, (len(sizes),), axis=0)

    def _size(self, expression: ast.expr) -> Operand:
        """Return the value of a size. JAX prints a symbolic one as an expression in the names of axes."""
        if isinstance(expression, ast.Name):
            return self._sizes[expression.id]
        if isinstance(expression, ast.BinOp):
            operands = [self._size(expression.left), self._size(expression.right)]
            return self.add(_ARITHMETIC[type(expression.op)], operands, (1,))
        if isinstance(expression, ast.Call):
            return self.add(_FUNCTIONS[ast.unparse(expression.func)], list(map(self._size, expression.args)), (1,))
        return np.array([ast.literal_eval(expression)], np.int64)

    def _name(self, operand: Operand) -> str:
        if isinstance(operand, Node):
            return operand.name
        if id(operand) not in self._stored:
            name = f"constant_{next(self._numbers)}"
            self._graph.initializer.add().CopyFrom(numpy_helper.from_array(operand, name))
            self._stored[id(operand)] = name, operand
        return self._stored[id(operand)][0]

    @property
    def stored_bytes(self) -> int:
        return sum(array.nbytes for _, array in self._stored.values())


def _value_info(name: str, shape: Shape, dtype: type) -> onnx.ValueInfoProto:
    sizes = [size if isinstance(size, int) else str(size) for size in shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), sizes)
