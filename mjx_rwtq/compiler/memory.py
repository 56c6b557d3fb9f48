"""IR nodes for values in memory, which can be read at a dynamic (run-time) index.

    array(*values)                   memory that is initialized with `values`
    table()                          a constant array, such as a height field
    buffer()                         uninitialized memory that loops fill
    store(buffer, index, value)      a write to a buffer
    filled(buffer, *loops, *stores)  the buffer, after `loops` have run
    load(memory, index)              a read from an array, a table or a filled buffer

Memory is never written after it has been read, so loads can be reordered like any other node.
Tables are passed to the kernel as one argument of 32-bit words, so its code does not grow with them.
A table is a single node, until a rule needs it scalarized.
"""

import hashlib
import math
from collections.abc import Sequence

import numpy as np

from mjx_rwtq.compiler.dtypes import NUMPY_TYPES, DType, get_bit_width
from mjx_rwtq.compiler.ir import Node, Nodes, ScalarGraph

MIN_TABLE_SIZE = 4096  # A smaller constant has one node per element.
_MAX_SELECT_CHAIN = 8  # A longer chain of selects is slower than a load.


def load_element(graph: ScalarGraph, memory: Node, index: Node) -> Node:
    return graph.intern_node("load", (memory, index), graph.dtype[memory])


def clamp_index(graph: ScalarGraph, index: Node, max_index: int) -> Node:
    return graph.apply("min", graph.apply("max", index, graph.int32(0)), graph.int32(max_index))


def look_up_value(graph: ScalarGraph, index: Node, values: Sequence[Node]) -> Node:
    """Return `values[index]` for a dynamic `index`, which is clamped."""
    first = values[0]
    if all(value == first for value in values):
        return first
    if graph.op[first] == "load":
        memory = graph.args[first][0]
        if all(graph.args[value] == (memory, graph.int32(k)) for k, value in enumerate(values)):
            return load_element(graph, memory, clamp_index(graph, index, len(values) - 1))
    dtype = graph.dtype[first]
    if len(values) <= _MAX_SELECT_CHAIN or get_bit_width(dtype) > 32:
        result = first
        for k, value in enumerate(values[1:], 1):
            result = graph.apply("select", graph.apply("le", graph.int32(k), index), value, result)
        return result
    if get_bit_width(dtype) < 32:  # Memory holds only 32-bit words.
        words = [graph.apply("convert", value, dtype="i32") for value in values]
        return graph.apply("convert", look_up_value(graph, index, words), dtype=dtype)
    array = graph.intern_node("array", tuple(values), dtype)
    graph.lengths[array] = len(values)
    return load_element(graph, array, clamp_index(graph, index, len(values) - 1))


def create_table(graph: ScalarGraph, values: np.ndarray, dtype: DType) -> Nodes:
    """Return a table node as a 0-d array. `dtype` has at most 32 bits."""
    values = np.ascontiguousarray(values, NUMPY_TYPES[dtype])
    identity = dtype, values.shape, hashlib.sha256(values.data).digest()
    node = graph.intern_node("table", (), dtype if get_bit_width(dtype) == 32 else "i32", identity)
    graph.tables[node] = values, dtype
    return np.array(node)


def is_table(graph: ScalarGraph, x: Nodes) -> bool:
    return x.ndim == 0 and int(x) in graph.tables


def scalarize_table(graph: ScalarGraph, x: Nodes) -> Nodes:
    """Expand a table to one constant node per element. Any other array is returned unchanged."""
    return graph.constants(*graph.tables[int(x)]) if is_table(graph, x) else x


def get_constant_values(graph: ScalarGraph, x: Nodes) -> np.ndarray:
    """Return the contents of a table or of an array of constant nodes."""
    if is_table(graph, x):
        return graph.tables[int(x)][0]
    return np.array([graph.value[node] for node in x.flat]).reshape(x.shape)


def slice_table(graph: ScalarGraph, table: Nodes, starts: Sequence[Node], sizes: Sequence[int]) -> Nodes:
    """Load the slice of shape `sizes` at `starts`, which must be in bounds."""
    values, dtype = graph.tables[int(table)]
    strides = [math.prod(values.shape[axis + 1 :]) for axis in range(values.ndim)]
    base_index = graph.dot(starts, [graph.int32(stride) for stride in strides], "i32")

    def load_offset(offset: int) -> Node:
        index = graph.apply("add", base_index, graph.int32(offset))
        if graph.value[index] is not None:
            return graph.constant(values.flat[graph.value[index]], dtype)
        return graph.apply("convert", load_element(graph, int(table), index), dtype=dtype)

    offsets = np.tensordot(np.array(strides), np.indices(sizes), 1)
    return np.array([load_offset(offset) for offset in offsets.ravel().tolist()], np.int64).reshape(sizes)


def encode_table(graph: ScalarGraph, table: Node) -> np.ndarray:
    """Return the table's contents as the flat int32 words that the kernel loads."""
    return graph.tables[table][0].astype(NUMPY_TYPES[graph.dtype[table]]).view(np.int32).ravel()
