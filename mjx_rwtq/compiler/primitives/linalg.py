"""Rules for matrix products, convolutions and solves. They are unrolled, so zero entries are eliminated."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mjx_rwtq.compiler.errors import make_feature_error
from mjx_rwtq.compiler.ir import Node, Nodes, ScalarGraph
from mjx_rwtq.compiler.primitives.elementwise import multiply_nodes
from mjx_rwtq.compiler.primitives.layout import extract_windows
from mjx_rwtq.compiler.primitives.rules import Call, rule


def _check_precision(precision: Any) -> None:
    """Reject dot algorithms, which prescribe their rounding. Any `lax.Precision` allows float32."""
    if precision is not None and not isinstance(precision, tuple):
        raise make_feature_error(f"matrix multiplication with precision={precision}")


@rule("dot_general", ignores="preferred_element_type")
def _lower_dot(call: Call, left: Nodes, right: Nodes, *, dimension_numbers: Any, precision: Any) -> Nodes:
    _check_precision(precision)
    graph = call.graph
    dtype = "i32" if call.dtype == "bool" else call.dtype  # A boolean product tests for a nonzero count.

    def reshape_operand(x: Nodes, index: int) -> list[list[list[Node]]]:
        """Return nested lists of shape (batch, free, contracted)."""
        x = x if call.get_operand_dtype(index) == dtype else graph.convert(x, dtype)
        contracted, batch = (axes[index] for axes in dimension_numbers)
        free = [axis for axis in range(x.ndim) if axis not in (*contracted, *batch)]
        shape = [math.prod(x.shape[axis] for axis in group) for group in (batch, free, contracted)]
        return x.transpose([*batch, *free, *contracted]).reshape(shape).tolist()

    def build_dot(row: list[Node], column: list[Node]) -> Node:
        if graph.is_exact and len(lhs[0]) == len(rhs[0]) == 1:  # XLA rewrites this as a sum of products.
            terms = multiply_nodes(graph, np.array(row, np.int64), np.array(column, np.int64)).tolist()
            return graph.reduce("add", terms, graph.constant(0, dtype))
        return graph.dot(row, column, dtype)

    lhs, rhs = reshape_operand(left, 0), reshape_operand(right, 1)
    matrices = zip(lhs, rhs, strict=True)
    products = [build_dot(row, column) for rows, columns in matrices for row in rows for column in columns]
    return graph.convert(np.array(products, np.int64), call.dtype).reshape(call.shape)


@rule("conv_general_dilated", ignores="preferred_element_type")
def _lower_convolution(
    call: Call,
    x: Nodes,
    filters: Nodes,
    *,
    dimension_numbers: Any,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    feature_group_count: int,
    batch_group_count: int,
    precision: Any,
) -> Nodes:
    _check_precision(precision)
    if batch_group_count != 1:
        raise make_feature_error(f"convolutions with batch_group_count={batch_group_count}")
    graph, dtype = call.graph, call.dtype
    x = graph.convert(x.transpose(dimension_numbers.lhs_spec), dtype)
    filters = graph.convert(filters.transpose(dimension_numbers.rhs_spec), dtype)
    result = np.empty(call.shape, np.int64)
    view, zero = result.transpose(dimension_numbers.out_spec), graph.constant(0, dtype)
    # The window also spans the channel axis, which has no stride, padding or dilation.
    geometry = (1, *window_strides), ((0, 0), *padding), (1, *lhs_dilation), (1, *rhs_dilation)
    for row, feature in np.ndindex(view.shape[:2]):
        group = np.split(x[row], feature_group_count)[feature * feature_group_count // len(filters)]
        windows = extract_windows(group, zero, filters[feature].shape, *geometry)
        sums = [graph.dot(window, filters[feature].ravel().tolist(), dtype) for window in windows]
        view[row, feature] = np.reshape(sums, view.shape[2:])
    return result


def _subtract_dot(graph: ScalarGraph, value: Node, left: Sequence[Node], right: Sequence[Node]) -> Node:
    return graph.reduce("sub", (graph.apply("mul", a, b) for a, b in zip(left, right, strict=True)), value)


def _divide_by_pivot(graph: ScalarGraph, value: Node, pivot: Node) -> Node:
    """Multiply by the reciprocal, so that all uses of `pivot` share one division."""
    return graph.apply("mul", value, graph.apply("div", graph.constant(1, graph.dtype[pivot]), pivot))


@rule("cholesky")
def _lower_cholesky(call: Call, matrices: Nodes) -> Nodes:
    graph, zero = call.graph, call.graph.constant(0, call.dtype)
    factors = np.full(matrices.shape, zero)
    for batch in np.ndindex(matrices.shape[:-2]):
        rows: list[list[Node]] = []
        for i, entries in enumerate(matrices[batch].tolist()):
            row: list[Node] = []
            for j, above in enumerate(rows):
                remainder = _subtract_dot(graph, entries[j], row, above[:j])
                row.append(_divide_by_pivot(graph, remainder, above[j]))
            row.append(graph.apply("sqrt", _subtract_dot(graph, entries[i], row, row)))
            rows.append(row)
            factors[batch][i, : i + 1] = row
        if graph.is_exact and rows:  # As in JAX, it is all NaN unless the matrix is positive definite.
            is_definite = graph.apply("lt", zero, rows[-1][-1])
            factors[batch] = graph.where(is_definite, factors[batch], graph.constant(np.nan, call.dtype))
    return factors


@rule("triangular_solve", ignores="conjugate_a")
def _lower_triangular_solve(
    call: Call, a: Nodes, b: Nodes, *, left_side: bool, lower: bool, transpose_a: bool, unit_diagonal: bool
) -> Nodes:
    if b.ndim < a.ndim:
        b = b[..., None] if left_side else b[..., None, :]
    solution = b.copy()
    # These views reduce every variant to forward substitution, with one right-hand side per row.
    rhs = solution.swapaxes(-1, -2) if left_side else solution
    if transpose_a == left_side:
        a, lower = a.swapaxes(-1, -2), not lower
    if not lower:
        a, rhs = a[..., ::-1, ::-1], rhs[..., ::-1]
    for position in np.ndindex(rhs.shape[:-1]):
        solved: list[Node] = []
        for i, (row, value) in enumerate(zip(a[position[:-1]].tolist(), rhs[position].tolist(), strict=True)):
            value = _subtract_dot(call.graph, value, row[:i], solved)
            solved.append(value if unit_diagonal else _divide_by_pivot(call.graph, value, row[i]))
        rhs[position] = solved
    return solution.reshape(call.shape)
