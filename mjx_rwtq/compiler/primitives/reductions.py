"""Rules that combine values along axes: reductions, sliding windows, cumulative operations and sorting."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mjx_rwtq.compiler.dtypes import NUMPY_TYPES, DType
from mjx_rwtq.compiler.ir import Node, Nodes, ScalarGraph, map_nodes
from mjx_rwtq.compiler.primitives.layout import extract_windows
from mjx_rwtq.compiler.primitives.rules import Call, rule

_PADDING_SENTINEL = -1  # No node has this id.


def _get_operation(call: Call) -> str:
    """Return the IR operation with which a primitive such as "reduce_sum" or "cummax" combines two values."""
    name = call.name.removeprefix("cum").split("_")[-1]
    return {"sum": "add", "prod": "mul"}.get(name, name)


def _build_identity(graph: ScalarGraph, op: str, dtype: DType) -> Node:
    """Return the identity element of the operation `op`."""
    if op == "and":
        return graph.apply("not", graph.constant(0, dtype))
    if op not in ("max", "min"):
        return graph.constant(op == "mul", dtype)
    if dtype[0] in "iu":
        limits = np.iinfo(NUMPY_TYPES[dtype])
        return graph.constant(limits.min if op == "max" else limits.max, dtype)
    lowest, highest = (False, True) if dtype == "bool" else (-np.inf, np.inf)
    return graph.constant(lowest if op == "max" else highest, dtype)


def _group_by_output(call: Call, x: Nodes, axes: Sequence[int]) -> list[list[Node]]:
    rows = np.moveaxis(x, axes, range(-len(axes), 0))
    return rows.reshape(math.prod(call.shape), math.prod(x.shape[axis] for axis in axes)).tolist()


@rule(*(f"reduce_{name}" for name in ("sum", "prod", "max", "min", "and", "or", "xor")))
def _lower_reduction(call: Call, x: Nodes, *, axes: Sequence[int]) -> Nodes:
    op = _get_operation(call)
    identity = _build_identity(call.graph, op, call.dtype)

    def reduce_row(row: list[Node]) -> Node:
        needs_identity = not row or (op == "add" and len(row) > 1)  # A sum of negative zeros is +0.
        return call.graph.reduce(op, [identity, *row] if needs_identity else row)

    return np.reshape([reduce_row(row) for row in _group_by_output(call, x, axes)], call.shape)


@rule("reduce", ignores="computation")
def _lower_reduce(call: Call, *operands: Nodes, jaxpr: Any, dimensions: Sequence[int]) -> list[Nodes]:
    return _reduce_variadic(call, jaxpr, (), operands, lambda x: _group_by_output(call, x, dimensions))


def _reduce_variadic(
    call: Call,
    jaxpr: Any,
    constants: Sequence[Any],
    operands: Sequence[Nodes],
    group_fn: Callable[[Nodes], list[list[Node]]],
) -> list[Nodes]:
    """Reduce n arrays jointly with `jaxpr`. `operands` has the arrays, then their n initial values.

    `group_fn(array)` lists the values that contribute to each output element.
    """
    count, results = len(operands) // 2, []
    for rows in zip(*map(group_fn, operands[:count]), strict=True):
        totals = [int(initial) for initial in operands[count:]]
        for values in zip(*rows, strict=True):
            totals = call.run_scalar_jaxpr(jaxpr, constants, [*totals, *values])
        results.append(totals)
    return [np.reshape([totals[k] for totals in results], call.shape) for k in range(count)]


@rule("reduce_window", "reduce_window_sum", "reduce_window_max", "reduce_window_min")
def _lower_reduce_window(
    call: Call,
    *operands: Nodes,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
    jaxpr: Any = None,
    consts: Sequence[Any] = (),
) -> list[Nodes] | Nodes:
    def get_windows(x: Nodes) -> list[list[Node]]:
        geometry = window_dimensions, window_strides, padding, base_dilation, window_dilation
        windows = extract_windows(x, _PADDING_SENTINEL, *geometry)
        return [[node for node in window if node != _PADDING_SENTINEL] for window in windows]

    if jaxpr is not None:
        return _reduce_variadic(call, jaxpr, consts, operands, get_windows)
    op = _get_operation(call)
    identity = _build_identity(call.graph, op, call.dtype)
    return np.reshape([call.graph.reduce(op, row, identity) for row in get_windows(*operands)], call.shape)


@rule("argmax", "argmin", ignores="index_dtype")
def _lower_arg_extremum(call: Call, x: Nodes, *, axes: Sequence[int]) -> Nodes:
    graph = call.graph

    def find_index(row: list[Node]) -> Node:
        """Return the index of the first NaN if there is one, and otherwise that of the first extremum."""
        best, best_index = row[0], graph.constant(0, call.dtype)
        for k, value in enumerate(row[1:], start=1):
            is_no_better = graph.apply("le", *((value, best) if call.name == "argmax" else (best, value)))
            keeps_best = graph.apply("or", is_no_better, graph.is_nan(best))
            best = graph.apply("select", keeps_best, best, value)
            best_index = graph.apply("select", keeps_best, best_index, graph.constant(k, call.dtype))
        return best_index

    return np.reshape([find_index(row) for row in _group_by_output(call, x, axes)], call.shape)


@rule("cumsum", "cumprod", "cummax", "cummin")
def _lower_cumulative(call: Call, x: Nodes, *, axis: int, reverse: bool) -> Nodes:
    op, x = _get_operation(call), x.copy()
    rows = np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
    for k in range(1, len(rows)):
        rows[k] = call.graph.map(op, rows[k - 1], rows[k])
    return x


def _iterate_sorting_network(length: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the pairs of indices that each stage of Batcher's odd-even merge sort compares."""
    for run_length in (2**k for k in range(max(length - 1, 0).bit_length())):
        for distance in (run_length >> k for k in range(run_length.bit_length())):
            low = np.arange(distance % run_length, length - distance)
            low = low[(low - distance % run_length) // distance % 2 == 0]
            low = low[low // (2 * run_length) == (low + distance) // (2 * run_length)]
            yield low, low + distance


def _sort_by_keys(
    graph: ScalarGraph, keys: Sequence[Nodes], values: Sequence[Nodes], axis: int
) -> list[Nodes]:
    """Sort stably, without branches, by NaN-free `keys`. Return the permutation, then the sorted `values`."""
    indices = graph.constants(np.indices(keys[0].shape)[axis], "i32")
    results = [x.copy() for x in (*keys, indices, *values)]
    views = [np.moveaxis(result, axis, 0) for result in results]
    for low, high in _iterate_sorting_network(len(views[0])):
        swap = graph.map("lt", views[len(keys)][high], views[len(keys)][low])
        for key in reversed(views[: len(keys)]):
            pair = key[high], key[low]
            swap = graph.where(graph.map("eq", *pair), swap, graph.map("lt", *pair))
        for view in views:
            a, b = view[low], view[high]
            view[low], view[high] = graph.where(swap, b, a), graph.where(swap, a, b)
    return results[len(keys) :]


def _build_sort_key(graph: ScalarGraph, x: Nodes, dtype: DType) -> Nodes:
    """Return keys for which -0 equals 0 and every NaN sorts last."""
    if dtype[0] != "f":
        return x
    zero = graph.constant(0, dtype)
    x = graph.where(graph.map("eq", x, zero), zero, x)
    x = graph.where(map_nodes(graph.is_nan, x), graph.constant(np.nan, dtype), x)
    return graph.to_total_order(x, dtype)


@rule("sort", ignores="is_stable")
def _lower_sort(call: Call, *operands: Nodes, dimension: int, num_keys: int) -> list[Nodes]:
    keys = [_build_sort_key(call.graph, operands[k], call.get_operand_dtype(k)) for k in range(num_keys)]
    return _sort_by_keys(call.graph, keys, operands, dimension)[1:]


@rule("top_k", ignores="is_stable")
def _lower_top_k(call: Call, x: Nodes, *, k: int, axis: int) -> list[Nodes]:
    descending_key = call.graph.map("not", call.graph.to_total_order(x, call.dtype))
    indices, values = _sort_by_keys(call.graph, [descending_key], [x], axis)
    return [np.take(result, range(k), axis) for result in (values, indices)]
