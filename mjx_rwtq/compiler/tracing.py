"""The front end: estimates a jaxpr's size, and interprets it on arrays of nodes to build a `ScalarGraph`."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from mjx_rwtq.compiler import abi, memory
from mjx_rwtq.compiler.dtypes import HALF_DTYPES, NUMPY_TYPES, DType, get_bit_width, get_ir_dtype
from mjx_rwtq.compiler.errors import UnsupportedError
from mjx_rwtq.compiler.ir import Node, Nodes, ScalarGraph, flatten_nodes
from mjx_rwtq.compiler.primitives.control import has_stacked_outputs
from mjx_rwtq.compiler.primitives.elementwise import HALF_ROUNDING_FUNCTIONS
from mjx_rwtq.compiler.primitives.rules import RULES, Call, get_rule
from mjx_rwtq.runtime.jaxprs import bind_equation, convert_to_numpy, get_open_jaxpr, interpret_jaxpr

EXACT_SCOPE = "task"  # Fast-math is disabled inside `jax.named_scope(EXACT_SCOPE)`.

_THREEFRY_OPERATIONS = 110  # Per pair of words.
_MIN_ASSUMED_TABLE_SIZE = 50_000


def trace_jaxpr(jaxpr: Any, max_nodes: int) -> tuple[ScalarGraph, list[Node], list[Node]]:
    """Return the graph of a closed jaxpr, with the nodes of its input words and of its output words."""
    graph = ScalarGraph(max_nodes)
    with np.errstate(all="ignore"):  # Constant folding may divide by zero in a branch that is never taken.
        inputs = [abi.create_input_nodes(graph, aval) for aval in jaxpr.in_avals]
        results = GraphTracer(graph).run_jaxpr(jaxpr, [argument for _, argument in inputs])
        graph.is_exact = True  # Outputs keep the sign of zero.
        outputs = list(map(functools.partial(abi.create_output_nodes, graph), results, jaxpr.out_avals))
        graph.is_exact = False
    return graph, flatten_nodes(words for words, _ in inputs), flatten_nodes(outputs)


def is_in_exact_scope(equation: Any) -> bool:
    """Return whether fast-math is disabled for `equation`, and so for every jaxpr that it calls."""
    return any(scope.name == EXACT_SCOPE for scope in equation.source_info.name_stack.stack)


class GraphTracer:
    """Applies the rule of each equation's primitive to add nodes to `graph`."""

    def __init__(self, graph: ScalarGraph) -> None:
        self.graph = graph
        # Loop bodies are retraced, mostly on unchanged operands, so results are memoized.
        # Both caches reference the equation, which prevents the reuse of its id.
        self._results: dict[tuple[Any, ...], tuple[Any, list[Nodes]]] = {}
        self._expansions: dict[int, tuple[Any, Any]] = {}

    def run_jaxpr(self, jaxpr: Any, arguments: Sequence[Nodes], keep_tables: bool = False) -> list[Nodes]:
        """Return the jaxpr's outputs. Tables among them are scalarized, unless `keep_tables` is set."""
        results = interpret_jaxpr(
            jaxpr, arguments, self._apply_memoized, self.add_constant, self._enter_equation
        )
        return results if keep_tables else [memory.scalarize_table(self.graph, x) for x in results]

    def inline_function(self, function: Callable[..., Any], *arguments: Nodes) -> Nodes:
        """Return the result of an elementwise JAX function."""
        operands = np.broadcast_arrays(*arguments)
        if operands[0].size == 0:
            return operands[0]
        dtypes = tuple(self.graph.dtype[operand.flat[0]] for operand in operands)
        return self.run_jaxpr(_make_elementwise_jaxpr(function, operands[0].shape, dtypes), operands)[0]

    def expand_equation(self, function: Any, equation: Any, operands: Sequence[Nodes]) -> list[Nodes]:
        """Return the results of the JAX function `function(*operands, **equation.params)`."""
        if id(equation) not in self._expansions:
            shapes = [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in equation.invars]
            jaxpr = jax.make_jaxpr(lambda *arrays: function(*arrays, **equation.params))(*shapes)
            self._expansions[id(equation)] = equation, jaxpr
        return self.run_jaxpr(self._expansions[id(equation)][1], operands)

    def add_constant(self, value: Any, aval: Any) -> Nodes:
        """Return constant nodes for `value` with the dtype of `aval`, or a table if it is large."""
        values, dtype = convert_to_numpy(value, aval.dtype), get_ir_dtype(aval.dtype)
        if dtype == "u64" and values.dtype == np.uint32:  # The two words of each PRNG key.
            values = np.array(values, order="C").view(np.uint64)[..., 0]
        if values.size >= memory.MIN_TABLE_SIZE and get_bit_width(dtype) <= 32:
            return memory.create_table(self.graph, values, dtype)
        return self.graph.constants(values, dtype)

    @contextlib.contextmanager
    def _enter_equation(self, equation: Any) -> Iterator[None]:
        """Set the fast-math mode, which also decides whether constant operands keep the sign of zero."""
        was_exact = self.graph.is_exact
        self.graph.is_exact = was_exact or is_in_exact_scope(equation)
        try:
            yield
        except UnsupportedError as error:
            error.record_location(equation)
            raise
        self.graph.is_exact = was_exact

    def _apply_memoized(self, equation: Any, operands: list[Nodes]) -> list[Nodes]:
        key = (id(equation), self.graph.is_exact, *(operand.tobytes() for operand in operands))
        if key not in self._results:
            self._results[key] = equation, self._apply_rule(equation, operands)
        return self._results[key][1]

    def _apply_rule(self, equation: Any, operands: list[Nodes]) -> list[Nodes]:
        rule = get_rule(equation)
        non_tables = [x for x in operands if not memory.is_table(self.graph, x)]
        if len(non_tables) < len(operands) and not rule.accepts_tables:
            if self.graph.is_constant(non_tables):
                return self._constant_fold(equation, operands)
            operands = [memory.scalarize_table(self.graph, x) for x in operands]
        parameters = {name: x for name, x in equation.params.items() if name in rule.handled_parameters}
        result = rule.function(Call(self, equation), *operands, **parameters)
        results = [np.asarray(x, np.int64) for x in (result if isinstance(result, list) else [result])]
        for k, variable in enumerate(equation.outvars):
            if not rule.is_structural and variable.aval.dtype in HALF_DTYPES:
                results[k] = self.inline_function(HALF_ROUNDING_FUNCTIONS[variable.aval.dtype], results[k])
        return results

    def _constant_fold(self, equation: Any, operands: list[Nodes]) -> list[Nodes]:
        """Evaluate `equation` with JAX, so that a scaled or reshaped table is still a table."""
        pairs = zip(operands, equation.invars, strict=True)
        arrays = [memory.get_constant_values(self.graph, x).astype(atom.aval.dtype) for x, atom in pairs]
        with jax.ensure_compile_time_eval(), jax.default_device(jax.local_devices(backend="cpu")[0]):
            results = bind_equation(equation, arrays)
        return [self.add_constant(x, x) for x in results]


@functools.cache
def _make_elementwise_jaxpr(function: Any, shape: tuple[int, ...], dtypes: tuple[DType, ...]) -> Any:
    with jax.enable_x64(any(get_bit_width(dtype) == 64 for dtype in dtypes)):
        return jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(shape, NUMPY_TYPES[d]) for d in dtypes))


def check_dense_size(jaxpr: Any, limit: int) -> None:
    """Count scalar operations quickly, as if no value were zero or constant. A loop body counts once.

    Raises `UnsupportedError` as soon as the count exceeds `limit`, or at an unconditional equation that
    has no rule.
    """
    counts: dict[tuple[int, bool], int] = {}

    def count_jaxpr(jaxpr: Any, is_always_traced: bool) -> int:
        if (key := (id(jaxpr), is_always_traced)) not in counts:
            total = 0
            for equation in _skip_table_equations(get_open_jaxpr(jaxpr)):
                try:
                    count = check_limit(count_equation(equation, is_always_traced))
                except UnsupportedError as error:
                    error.record_location(equation)
                    raise
                total = check_limit(total + count)
            counts[key] = total
        return counts[key]

    def count_equation(equation: Any, is_always_traced: bool) -> int:
        name, parameters = equation.primitive.name, equation.params
        rule = get_rule(equation) if is_always_traced else RULES.get(name)
        if name == "pack" or (rule and rule.is_structural):
            copies = parameters["length"] if name == "scan" and has_stacked_outputs(equation) else 1
            is_always_traced &= name != "cond"  # A constant index selects one branch.
            return copies * sum(count_jaxpr(x, is_always_traced) for x in core.jaxprs_in_params(parameters))
        element_count = sum(math.prod(output.aval.shape) for output in equation.outvars)
        return element_count * _count_operations_per_element(equation)

    def check_limit(count: int) -> int:
        if count > limit:
            raise UnsupportedError(f"the function is too large: over {limit / 1e6:,.1f} million operations")
        return count

    count_jaxpr(jaxpr, True)


def _skip_table_equations(jaxpr: Any) -> Iterator[Any]:
    """Yield all equations except cheap table-to-table transforms. Any large input is assumed to be a table.

    It might be a dynamic value instead, so sorting it, contracting it or passing it to a call still counts.
    """
    tables = set(filter(_is_large, (*jaxpr.constvars, *jaxpr.invars)))
    for equation in jaxpr.eqns:
        large_inputs = list(filter(_is_large, equation.invars))
        if (
            large_inputs
            and all(isinstance(atom, core.Literal) or atom in tables for atom in large_inputs)
            and all(map(_is_large, equation.outvars))
            and _count_operations_per_element(equation) == 1
            and not any(core.jaxprs_in_params(equation.params))
        ):
            tables.update(equation.outvars)
        else:
            yield equation


def _is_large(atom: Any) -> bool:
    return math.prod(getattr(atom.aval, "shape", ())) >= _MIN_ASSUMED_TABLE_SIZE


def _count_operations_per_element(equation: Any) -> int:
    parameters, shapes = equation.params, [atom.aval.shape for atom in equation.invars]
    match equation.primitive.name:
        case "dot_general":
            return math.prod(shapes[0][axis] for axis in parameters["dimension_numbers"][0][0])
        case "conv_general_dilated":
            return math.prod(shapes[1]) // max(shapes[1][parameters["dimension_numbers"].rhs_spec[0]], 1)
        case "cholesky" | "triangular_solve":
            return shapes[0][-1]
        case "sort":
            return shapes[0][parameters["dimension"]].bit_length() ** 2
        case "top_k":
            length = shapes[0][parameters["axis"]]
            return length * length.bit_length() ** 2 // max(2 * parameters["k"], 1)
        case "random_bits" | "random_split":
            return _THREEFRY_OPERATIONS
    return math.prod(parameters.get("window_dimensions", ()))
