"""Rules for indexing. A constant index generates no code; a write at a dynamic one is a chain of selects."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax import lax

from mjx_rwtq.compiler import memory
from mjx_rwtq.compiler.dtypes import get_bit_width
from mjx_rwtq.compiler.errors import make_feature_error
from mjx_rwtq.compiler.ir import Node, Nodes, ScalarGraph, map_nodes
from mjx_rwtq.compiler.primitives.rules import Call, rule

_MAX_LOOKUP_SIZE = 100_000  # For arrays other than tables, which have one node per element.
_MIN_GRID_TABLE_SIZE = 64
_HINTS = "indices_are_sorted unique_indices"


def select_by_index(graph: ScalarGraph, index: Node, count: int, get_option: Callable[[int], Nodes]) -> Nodes:
    """Return `get_option(index)`, with `index` clamped to `range(count)`."""
    if graph.value[index] is not None:
        return get_option(min(max(int(graph.value[index]), 0), count - 1))
    if graph.is_converted_bool(index):
        index = graph.args[index][0]
    if graph.dtype[index] == "bool":
        return graph.where(index, get_option(min(1, count - 1)), get_option(0))
    options = np.stack([get_option(k) for k in range(count)], axis=-1)
    selected = [memory.look_up_value(graph, index, values) for values in options.reshape(-1, count).tolist()]
    return np.array(selected, np.int64).reshape(options.shape[:-1])


def _convert_index(graph: ScalarGraph, index: Node) -> Node:
    """Convert to int32 with saturation, so that an out-of-range index stays out of range."""
    dtype = graph.dtype[index]
    if dtype in ("u32", "u64", "i64"):
        index = graph.apply("min", index, graph.constant(2**31 - 1, dtype))
    if dtype == "i64":
        index = graph.apply("max", index, graph.constant(-1, dtype))
    return graph.apply("convert", index, dtype="i32")


def _check_mode(mode: lax.GatherScatterMode) -> None:
    if mode.name not in ("CLIP", "FILL_OR_DROP", "PROMISE_IN_BOUNDS"):
        raise make_feature_error(f"indexing with mode='{mode.name.lower()}'")


@rule("select_n")
def _lower_select_n(call: Call, selector: Nodes, *cases: Nodes) -> Nodes:
    graph = call.graph
    if call.get_operand_dtype() == "bool":
        return graph.where(selector, cases[-1], cases[0])
    indices = map_nodes(functools.partial(_convert_index, graph), selector)
    return map_nodes(
        lambda k, *row: int(select_by_index(graph, k, len(row), row.__getitem__)), indices, *cases
    )


def _convert_grid_to_table(graph: ScalarGraph, x: Nodes, indexed_axis_count: int) -> Nodes:
    """Make a table of a constant that is indexed on several axes. Selecting by axis would load whole rows."""
    is_grid = indexed_axis_count > 1 and x.size >= _MIN_GRID_TABLE_SIZE and graph.is_constant([x])
    if is_grid and get_bit_width(dtype := graph.dtype[x.flat[0]]) <= 32:
        return memory.create_table(graph, memory.get_constant_values(graph, x), dtype)
    return x


def _read_slice(graph: ScalarGraph, x: Nodes, starts: Sequence[Node], sizes: Sequence[int]) -> Nodes:
    """Return the slice of shape `sizes` at `starts`, which are clamped so that the slice is in bounds."""
    if memory.is_table(graph, x):
        shape = memory.get_constant_values(graph, x).shape
        return memory.slice_table(graph, x, _clamp_starts(graph, shape, starts, sizes), sizes)
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        if graph.value[start] is None and x.size > _MAX_LOOKUP_SIZE:
            raise make_feature_error(
                f"a dynamic index among {x.size:,} values; the limit is {_MAX_LOOKUP_SIZE:,}"
            )
        get_slice = functools.partial(_slice_axis, x, axis, size)
        x = select_by_index(graph, start, x.shape[axis] - size + 1, get_slice)
    return x


def _slice_axis(x: Nodes, axis: int, size: int, start: int) -> Nodes:
    return x[(slice(None),) * axis + (slice(start, start + size),)]


def _clamp_starts(
    graph: ScalarGraph, shape: Sequence[int], starts: Sequence[Node], sizes: Sequence[int]
) -> list[Node]:
    return [memory.clamp_index(graph, k, n - size) for k, n, size in zip(starts, shape, sizes, strict=True)]


def _build_all_equal(graph: ScalarGraph, left: Sequence[Node], right: Sequence[Node]) -> Node:
    return graph.reduce("and", map(functools.partial(graph.apply, "eq"), left, right), graph.true)


def _update_slice(
    graph: ScalarGraph, x: Nodes, starts: Sequence[Node], update: Nodes, combine: Callable[[Node, Node], Node]
) -> None:
    """Write `combine(old, update)` to `x` in place at `starts`. An out-of-bounds update is dropped."""
    candidates = []
    for start, length, size in zip(starts, x.shape, update.shape, strict=True):
        valid_starts, value = range(length - size + 1), graph.value[start]
        candidates.append(valid_starts if value is None else [int(value)] * (int(value) in valid_starts))
    for candidate in itertools.product(*candidates):
        is_match = _build_all_equal(graph, starts, [graph.int32(k) for k in candidate])
        window = tuple(slice(k, k + size) for k, size in zip(candidate, update.shape, strict=True))
        x[window] = graph.where(is_match, map_nodes(combine, x[window], update), x[window])


@rule("dynamic_slice", accepts_tables=True)
def _lower_dynamic_slice(call: Call, x: Nodes, *starts: Nodes, slice_sizes: Sequence[int]) -> Nodes:
    graph, indices = call.graph, [_convert_index(call.graph, int(start)) for start in starts]
    dynamic_count = sum(graph.value[index] is None for index in indices)
    return _read_slice(graph, _convert_grid_to_table(graph, x, dynamic_count), indices, slice_sizes)


@rule("dynamic_update_slice")
def _lower_dynamic_update_slice(call: Call, x: Nodes, update: Nodes, *starts: Nodes) -> Nodes:
    graph, x = call.graph, x.copy()
    indices = _clamp_starts(graph, x.shape, [_convert_index(graph, int(k)) for k in starts], update.shape)
    _update_slice(graph, x, indices, update, lambda _, new: new)
    return x


def _iterate_window_starts(
    graph: ScalarGraph, rank: int, indices: Nodes, indexed_axes: Sequence[int], batch_axes: dict[int, int]
) -> Iterator[list[Node]]:
    """Yield the start of each window of a gather or scatter, with an index for every axis of the operand."""
    zero, indices = graph.int32(0), map_nodes(functools.partial(_convert_index, graph), indices)
    for position in np.ndindex(indices.shape[:-1]):
        starts = [zero] * rank
        for axis, start in zip(indexed_axes, indices[position].tolist(), strict=True):
            starts[axis] = start
        for axis, index_axis in batch_axes.items():
            starts[axis] = graph.int32(position[index_axis])
        yield starts


@rule("gather", ignores=_HINTS, accepts_tables=True)
def _lower_gather(
    call: Call,
    x: Nodes,
    indices: Nodes,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    mode: lax.GatherScatterMode,
    fill_value: Any,
) -> Nodes:
    _check_mode(mode)
    graph, dims, aval = call.graph, dimension_numbers, call.equation.invars[0].aval
    batch_axes = dict(zip(dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True))
    windows, indices = [], memory.scalarize_table(graph, indices)
    x = _convert_grid_to_table(graph, x, len(dims.start_index_map))
    for starts in _iterate_window_starts(graph, aval.ndim, indices, dims.start_index_map, batch_axes):
        window = _read_slice(graph, x, starts, slice_sizes)
        if mode == lax.GatherScatterMode.FILL_OR_DROP:
            in_bounds = _build_all_equal(graph, starts, _clamp_starts(graph, aval.shape, starts, slice_sizes))
            window = graph.where(in_bounds, window, call.tracer.add_constant(fill_value, aval))
        windows.append(window)
    window_shape = [call.shape[axis] for axis in dims.offset_dims]
    gathered = np.array(windows, np.int64).reshape([*indices.shape[:-1], *window_shape])
    return np.moveaxis(gathered, range(indices.ndim - 1, gathered.ndim), dims.offset_dims)


@rule("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max", ignores=_HINTS)
def _lower_scatter(
    call: Call,
    x: Nodes,
    indices: Nodes,
    updates: Nodes,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    update_jaxpr: Any,
    update_consts: Sequence[Any],
) -> Nodes:
    _check_mode(mode)
    graph, dims, x = call.graph, dimension_numbers, x.copy()

    def combine(old: Node, new: Node) -> Node:
        return call.run_scalar_jaxpr(update_jaxpr, update_consts, [old, new])[0] if update_jaxpr else new

    window_sizes = (updates.shape[axis] for axis in dims.update_window_dims)
    collapsed_axes = {*dims.inserted_window_dims, *dims.operand_batching_dims}
    sizes = [1 if axis in collapsed_axes else next(window_sizes) for axis in range(x.ndim)]
    windows = np.moveaxis(updates, dims.update_window_dims, range(indices.ndim - 1, updates.ndim))
    batch_axes = dict(zip(dims.operand_batching_dims, dims.scatter_indices_batching_dims, strict=True))
    all_starts = _iterate_window_starts(graph, x.ndim, indices, dims.scatter_dims_to_operand_dims, batch_axes)
    for position, starts in zip(np.ndindex(indices.shape[:-1]), all_starts, strict=True):
        if mode == lax.GatherScatterMode.CLIP:
            starts = _clamp_starts(graph, x.shape, starts, sizes)
        _update_slice(graph, x, starts, windows[position].reshape(sizes), combine)
    return x
