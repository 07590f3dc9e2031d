"""Translates a tower into an ONNX graph, by tracing the very code that trains it.

The tower's function reads one example. `jax.vmap` gives it a batch axis of a symbolic size, and each primitive of the
traced program then becomes an operation or a few. What depends on the weights alone is computed at once.
A model that needs a further primitive adds a function to `_RULES`, at the end of this file.

jax2onnx does this for far more primitives, but it would replace our Orbax with an older one.
"""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend.core import Literal

from vlp_jax.export.onnx_graph import Graph, Operand
from vlp_jax.export.portable import Tower

OUTPUT = "vectors"
_LARGEST_FILE = 2**31 - 2**24  # Protocol Buffers hold 2 GiB, of which the graph itself takes a little.
_INNER_PROGRAMS = ("jaxpr", "call_jaxpr")  # the parameters of `jit` and of functions with a gradient of their own

Rule = Callable[..., Operand]  # of the graph, the equation and its operands


def write_tower(tower: Tower, path: Path) -> None:
    """Write a tower for batches of any size. The weights of a very large one go into a second file, PATH.data."""
    names = ["batch", *{size: None for spec in tower.inputs.values() for size in spec.shape if isinstance(size, str)}]
    symbols = dict(zip(names, jax.export.symbolic_shape(", ".join(names)), strict=True))
    graph = Graph(path.stem)
    inputs, specs = [], []
    for name, (shape, dtype) in tower.inputs.items():
        sizes = tuple(symbols[size] if isinstance(size, str) else size for size in ("batch", *shape))
        node = graph.add_input(name, sizes, dtype)
        inner_type = jax.dtypes.canonicalize_dtype(dtype)  # Ids are int64 in other tools, and int32 in JAX.
        inputs.append(node if inner_type == dtype else graph.cast(node, inner_type))
        specs.append(jax.ShapeDtypeStruct(sizes, inner_type))

    weights = {name: np.asarray(weight, np.float32) for name, weight in tower.weights.items()}
    shapes = jax.tree.map(lambda weight: jax.ShapeDtypeStruct(weight.shape, weight.dtype), weights)
    traced = jax.make_jaxpr(jax.vmap(tower.function, (None, *[0] * len(inputs))))(shapes, *specs)
    (vectors,) = _translate(graph, traced, [*jax.tree.leaves(weights), *inputs])
    graph.set_output(OUTPUT, vectors)
    is_huge = graph.stored_bytes > _LARGEST_FILE
    onnx.save_model(graph.model, path, save_as_external_data=is_huge, location=f"{path.name}.data")


def _translate(graph: Graph, traced: Any, operands: Sequence[Operand]) -> list[Operand]:
    """Add a traced program to the graph, and return its results."""
    values: dict[Any, Operand] = dict(zip(traced.jaxpr.constvars, map(np.asarray, traced.consts), strict=True))
    values |= zip(traced.jaxpr.invars, operands, strict=True)

    def value_of(variable: Any) -> Operand:
        dtype = variable.aval.dtype
        return np.asarray(variable.val, dtype) if isinstance(variable, Literal) else values[variable]

    for equation in _needed(traced.jaxpr):
        results = _apply(graph, equation, list(map(value_of, equation.invars)))
        values |= zip(equation.outvars, results, strict=True)
    return list(map(value_of, traced.jaxpr.outvars))


def _needed(program: Any) -> list[Any]:
    """Return the equations that a program's results depend on."""
    wanted = {id(variable) for variable in program.outvars}
    equations = []
    for equation in reversed(program.eqns):
        if any(id(variable) in wanted for variable in equation.outvars):
            wanted.update(map(id, equation.invars))
            equations.append(equation)
    return equations[::-1]


def _apply(graph: Graph, equation: Any, operands: list[Operand]) -> list[Operand]:
    name = equation.primitive.name
    if name in ("jit", "custom_jvp_call", "custom_vjp_call"):
        inner = next(equation.params[key] for key in _INNER_PROGRAMS if key in equation.params)
        return _translate(graph, inner, operands)
    has_fixed_sizes = name != "dim_as_value" and all(isinstance(size, int) for size in _shape(equation))
    if has_fixed_sizes and all(isinstance(operand, np.ndarray) for operand in operands):
        results = equation.primitive.bind(*operands, **equation.params)
        return list(map(np.asarray, results if equation.primitive.multiple_results else [results]))
    if name not in _RULES:
        raise NotImplementedError(f"JAX's {name} has no translation into ONNX. Add one to {__name__}.")
    return [_RULES[name](graph, equation, *operands)]


def _shape(equation: Any) -> tuple[Any, ...]:
    return equation.outvars[0].aval.shape


def _dtype(equation: Any) -> np.dtype:
    return equation.outvars[0].aval.dtype


# Operations on each element.


def _chain(*operations: str) -> Rule:
    """Return the rule for a primitive that is one of ONNX's operations, or several in a row."""

    def rule(graph: Graph, equation: Any, *operands: Operand) -> Operand:
        for operation in operations:
            operands = (graph.add(operation, operands, _shape(equation)),)
        return operands[0]

    return rule


def _power(graph: Graph, equation: Any, x: Operand) -> Operand:
    exponent = equation.params.get("y", 2)
    if exponent < 1:
        return graph.add("Pow", [x, np.array(exponent, _dtype(equation))], x.shape)
    return functools.reduce(lambda product, _: graph.add("Mul", [product, x], x.shape), range(exponent - 1), x)


def _select(graph: Graph, equation: Any, condition: Operand, otherwise: Operand, then: Operand) -> Operand:
    return graph.add("Where", [condition, then, otherwise], _shape(equation))


# Sums and products.


def _reduction(operation: str) -> Rule:
    def rule(graph: Graph, equation: Any, x: Operand) -> Operand:
        return graph.add(operation, [x, graph.sizes(equation.params["axes"])], _shape(equation), keepdims=0)

    return rule


def _argmax(graph: Graph, equation: Any, x: Operand) -> Operand:
    (axis,) = equation.params["axes"]
    return graph.cast(graph.add("ArgMax", [x], _shape(equation), axis=axis, keepdims=0), _dtype(equation))


def _dot_general(graph: Graph, equation: Any, left: Operand, right: Operand) -> Operand:
    """Bring both sides into the form of stacked matrices, and multiply those."""
    (left_summed, right_summed), (left_stacked, right_stacked) = equation.params["dimension_numbers"]
    left_free = [axis for axis in range(len(left.shape)) if axis not in (*left_summed, *left_stacked)]
    right_free = [axis for axis in range(len(right.shape)) if axis not in (*right_summed, *right_stacked)]
    stack = tuple(left.shape[axis] for axis in left_stacked)
    rows = tuple(left.shape[axis] for axis in left_free)
    if stack or not rows:  # A single matrix on the right goes with any number of axes on the left.
        rows = (math.prod(rows),)
    inner = math.prod(left.shape[axis] for axis in left_summed)
    columns = math.prod(right.shape[axis] for axis in right_free)
    left = graph.transpose(left, [*left_stacked, *left_free, *left_summed])
    right = graph.transpose(right, [*right_stacked, *right_summed, *right_free])
    left, right = graph.reshape(left, (*stack, *rows, inner)), graph.reshape(right, (*stack, inner, columns))
    return graph.reshape(graph.add("MatMul", [left, right], (*stack, *rows, columns)), _shape(equation))


# Shapes and indexing.


def _reshape(graph: Graph, equation: Any, x: Operand) -> Operand:
    order = equation.params.get("dimensions") if equation.primitive.name == "reshape" else None
    return graph.reshape(graph.transpose(x, order or ()), _shape(equation))


def _broadcast(graph: Graph, equation: Any, x: Operand) -> Operand:
    sizes = dict(zip(equation.params["broadcast_dimensions"], x.shape, strict=True))
    spread = tuple(sizes.get(axis, 1) for axis in range(len(_shape(equation))))
    return graph.expand(graph.reshape(x, spread), _shape(equation))


def _iota(graph: Graph, equation: Any) -> Operand:
    shape, counted = _shape(equation), equation.params["dimension"]
    end = graph.reshape(graph.sizes([shape[counted]]), ())
    counts = graph.cast(graph.add("Range", [np.array(0), end, np.array(1)], (shape[counted],)), _dtype(equation))
    return graph.expand(graph.reshape(counts, tuple(s if a == counted else 1 for a, s in enumerate(shape))), shape)


def _size_as_value(graph: Graph, equation: Any) -> Operand:
    return graph.cast(graph.reshape(graph.sizes([equation.params["dim"]]), ()), _dtype(equation))


def _slice(graph: Graph, equation: Any, x: Operand) -> Operand:
    params, axes = equation.params, range(len(x.shape))
    bounds = params["start_indices"], params["limit_indices"], axes, params["strides"] or [1 for _ in axes]
    return graph.add("Slice", [x, *map(graph.sizes, bounds)], _shape(equation))


def _concatenate(graph: Graph, equation: Any, *parts: Operand) -> Operand:
    return graph.add("Concat", parts, _shape(equation), axis=equation.params["dimension"])


def _stack(graph: Graph, equation: Any, *parts: Operand) -> Operand:
    axis = equation.params["axis"]
    slices = [graph.reshape(part, (*part.shape[:axis], 1, *part.shape[axis:])) for part in parts]
    return graph.add("Concat", slices, _shape(equation), axis=axis)


def _gather(graph: Graph, equation: Any, x: Operand, indices: Operand) -> Operand:
    """Translate indexing with arrays, in which each axis of `x` is either indexed, batched or taken whole."""
    numbers, slice_sizes = equation.params["dimension_numbers"], equation.params["slice_sizes"]
    batched, indexed = list(numbers.operand_batching_dims), list(numbers.start_index_map)
    if len(indices.shape) == 1:  # JAX slices an axis of a symbolic size so.
        starts, sizes = graph.cast(indices, np.int64), graph.sizes([slice_sizes[axis] for axis in indexed])
        bounds = [starts, graph.add("Add", [starts, sizes], starts.shape), graph.sizes(indexed)]
        return graph.reshape(graph.add("Slice", [x, *bounds], slice_sizes), _shape(equation))
    whole = [axis for axis in range(len(x.shape)) if axis not in (*batched, *indexed)]
    if any(slice_sizes[axis] != 1 for axis in indexed) or any(slice_sizes[axis] != x.shape[axis] for axis in whole):
        raise NotImplementedError(f"A gather of slices has no translation into ONNX. Add one to {__name__}.")

    last = len(indices.shape) - 1
    index_axes = list(numbers.start_indices_batching_dims)
    index_axes += [axis for axis in range(last) if axis not in index_axes]
    x = graph.transpose(x, [*batched, *indexed, *whole])
    indices = graph.cast(graph.transpose(indices, [*index_axes, last]), np.int64)
    shape = (*indices.shape[:-1], *x.shape[len(batched) + len(indexed) :])
    picked = graph.add("GatherND", [x, indices], shape, batch_dims=len(batched))

    # The result's axes are those of the indices and the uncollapsed ones of `x`, which JAX interleaves.
    kept = [axis for axis in range(len(slice_sizes)) if axis not in (*batched, *numbers.collapsed_slice_dims)]
    index_places = [axis for axis in range(len(_shape(equation))) if axis not in numbers.offset_dims]
    places = [index_places[axis] for axis in index_axes] + [numbers.offset_dims[kept.index(axis)] for axis in whole]
    return graph.reshape(graph.transpose(picked, np.argsort(places).tolist()), _shape(equation))


_SAME_MEANING = {
    **{name: name.capitalize() for name in ("add", "sub", "mul", "div", "neg", "max", "min", "exp", "tanh", "erf")},
    **{"sqrt": "Sqrt", "logistic": "Sigmoid", "and": "And", "or": "Or", "not": "Not"},
    **{"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"},
}
_RULES: dict[str, Rule] = {
    **{name: _chain(operation) for name, operation in _SAME_MEANING.items()},
    "rsqrt": _chain("Sqrt", "Reciprocal"),
    "ne": _chain("Equal", "Not"),
    "stop_gradient": lambda graph, equation, x: x,
    "convert_element_type": lambda graph, equation, x: graph.cast(x, _dtype(equation)),
    "square": _power,
    "integer_pow": _power,
    "select_n": _select,
    "reduce_sum": _reduction("ReduceSum"),
    "reduce_max": _reduction("ReduceMax"),
    "argmax": _argmax,
    "dot_general": _dot_general,
    "reshape": _reshape,
    "squeeze": _reshape,
    "transpose": lambda graph, equation, x: graph.transpose(x, equation.params["permutation"]),
    "broadcast_in_dim": _broadcast,
    "iota": _iota,
    "dim_as_value": _size_as_value,
    "slice": _slice,
    "concatenate": _concatenate,
    "stack": _stack,
    "gather": _gather,
}
