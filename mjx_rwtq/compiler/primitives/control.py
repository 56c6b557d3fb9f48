"""Rules for control flow. Calls are inlined, conditionals become selects, and loops remain loops."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mjx_rwtq.compiler.errors import make_feature_error
from mjx_rwtq.compiler.ir import TOP_SCOPE, Node, Nodes, ScalarGraph, WhileLoop, flatten_nodes, map_nodes
from mjx_rwtq.compiler.memory import clamp_index, load_element, scalarize_table
from mjx_rwtq.compiler.packing import group_by_source
from mjx_rwtq.compiler.primitives.indexing import select_by_index
from mjx_rwtq.compiler.primitives.rules import Call, rule
from mjx_rwtq.runtime.jaxprs import CALL_PRIMITIVES

_StepFunction = Callable[[Node, Sequence[Nodes]], list[Nodes]]  # A scan's body, of an index and the carries.

_MAX_FOLDED_SCAN_LENGTH = 256  # A longer scan over constants is faster to run than to constant-fold.
_IGNORED_CALL_PARAMETERS = {
    "jit": "name inline keep_unused donated_invars compiler_options_kvs ctx_mesh "
    "in_layouts out_layouts in_shardings out_shardings",
    "custom_jvp_call": "jvp_jaxpr_fun num_consts symbolic_zeros",
    "custom_vjp_call": "fwd_jaxpr_thunk bwd out_trees num_consts symbolic_zeros",
    **dict.fromkeys(("checkpoint", "remat2"), "differentiated policy prevent_cse"),
    "composite": "name version attributes",
}

_control_flow_rule = functools.partial(rule, is_structural=True, accepts_tables=True)


def _lower_call(call: Call, *operands: Nodes, jaxpr: Any = None, call_jaxpr: Any = None) -> list[Nodes]:
    return call.tracer.run_jaxpr(jaxpr or call_jaxpr, operands, keep_tables=True)


for _name in (*CALL_PRIMITIVES, "composite"):
    _control_flow_rule(_name, ignores=_IGNORED_CALL_PARAMETERS.get(_name, ""))(_lower_call)


@rule("platform_index")
def _lower_platform_index(call: Call, *, platforms: Sequence[Any]) -> Nodes:
    if platforms[-1] is not None:
        raise make_feature_error("lax.platform_dependent without a default")
    return np.array(call.graph.int32(len(platforms) - 1))


@_control_flow_rule("cond", ignores="branches_platforms")
def _lower_cond(call: Call, index: Nodes, *operands: Nodes, branches: Sequence[Any]) -> list[Nodes]:
    @functools.cache
    def trace_branch(branch: int) -> list[Nodes]:
        return call.tracer.run_jaxpr(branches[branch], operands)

    def select_output(output: int) -> Nodes:
        return select_by_index(call.graph, int(index), len(branches), lambda k: trace_branch(k)[output])

    return [select_output(output) for output in range(len(call.equation.outvars))]


def _build_loop(
    graph: ScalarGraph,
    operands: Sequence[Nodes],
    carries: list[Nodes],
    condition_fn: Callable[..., Node],
    body_fn: Callable[..., list[Nodes]],
) -> tuple[Node, list[Nodes]]:
    """Build a loop with a minimal set of variables, and return its node and its final carries.

    This is optimistic value numbering. It assumes that constants in `carries` stay constant and that equal
    values stay equal, then retraces the body and splits the equivalence classes until none changes.
    `operands` holds every outer value that the loop reads. Both functions take each carry as an argument.
    """

    def unflatten(nodes: Sequence[Node]) -> list[Nodes]:
        remaining = iter(nodes)
        return [np.fromiter(remaining, np.int64, carry.size).reshape(carry.shape) for carry in carries]

    outer_scope = max((graph.scope[node] for node in flatten_nodes(operands)), default=TOP_SCOPE)
    scope, initial = graph.create_scope(), flatten_nodes(carries)
    variables = [graph.add_node("variable", (), graph.dtype[node], scope) for node in initial]
    stays_constant = [graph.value[node] is not None for node in initial]
    classes: Sequence[Hashable] = initial
    current, updated = initial, None
    while True:
        representatives: dict[Hashable, Node] = {}
        refined = [
            initial[k] if stays_constant[k] else representatives.setdefault(classes[k], variable)
            for k, variable in enumerate(variables)
        ]
        if updated is not None and refined == current:
            break
        current, updated = refined, flatten_nodes(body_fn(*unflatten(refined)))
        stays_constant = [c and a == b for c, a, b in zip(stays_constant, initial, updated, strict=True)]
        classes = list(zip(current, updated, strict=True))

    loop = WhileLoop(scope, condition_fn(*unflatten(initial)), condition_fn(*unflatten(updated)))
    node = graph.add_node("loop", (), "bool", outer_scope)
    graph.loops[node] = loop
    results = {}
    for variable, start, update in zip(current, initial, updated, strict=True):
        if variable != start and variable not in results:
            loop.initial[variable], loop.update[variable] = start, update
            results[variable] = graph.add_node("result", (node, variable), graph.dtype[variable], outer_scope)
    return node, unflatten([results.get(variable, variable) for variable in current])


@_control_flow_rule("while")
def _lower_while(
    call: Call, *operands: Nodes, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int
) -> list[Nodes]:
    graph, carry_start = call.graph, cond_nconsts + body_nconsts
    carries = [scalarize_table(graph, x) for x in operands[carry_start:]]

    def trace_predicates(*state: Nodes) -> Nodes:
        """Return the predicate. Under `vmap`, there is one per row of the carries."""
        return call.tracer.run_jaxpr(cond_jaxpr, [*operands[:cond_nconsts], *state])[0]

    def trace_condition(*state: Nodes) -> Node:
        return graph.reduce("or", flatten_nodes([trace_predicates(*state)]), graph.false)

    def trace_body(*old: Nodes) -> list[Nodes]:
        new = call.tracer.run_jaxpr(body_jaxpr, [*operands[cond_nconsts:carry_start], *old])
        if cond_jaxpr.out_avals[0].size <= 1:
            return new
        is_active = trace_predicates(*old).T
        return [graph.where(is_active, a.T, b.T).T for a, b in zip(new, old, strict=True)]

    return _build_loop(graph, operands, carries, trace_condition, trace_body)[1]


@_control_flow_rule("scan", ignores="unroll ft_out")
def _lower_scan(
    call: Call,
    *operands: Nodes,
    jaxpr: Any,
    length: int,
    reverse: bool,
    ft_in: Any = None,
    num_consts: int = 0,
    num_carry: int = 0,
) -> list[Nodes]:
    if ft_in is not None:  # Since JAX 0.11, it replaces the two counts.
        num_consts, num_carry, *_ = map(len, ft_in.unpack())
    graph, direction = call.graph, -1 if reverse else 1
    arrays = [scalarize_table(graph, x) for x in operands[num_consts:]]
    carries, inputs = arrays[:num_carry], [x[::direction] for x in arrays[num_carry:]]

    def trace_step(index: Node, carries: Sequence[Nodes]) -> list[Nodes]:
        row = [np.asarray(select_by_index(graph, index, length, x.__getitem__)) for x in inputs]
        return call.tracer.run_jaxpr(jaxpr, [*operands[:num_consts], *carries, *row])

    is_foldable = length <= _MAX_FOLDED_SCAN_LENGTH and graph.is_constant(operands)
    if length > 1 and not is_foldable and not has_stacked_outputs(call.equation):
        return _build_counted_loop(graph, operands, carries, length, trace_step)
    rows = []
    for index in range(length):
        results = trace_step(graph.int32(index), carries)
        carries = results[:num_carry]
        rows.append(results[num_carry:])
    return carries + [
        np.array([row[k] for row in rows], np.int64)[::direction].reshape(variable.aval.shape)
        for k, variable in enumerate(call.equation.outvars[num_carry:])
    ]


def _build_counted_loop(
    graph: ScalarGraph, operands: Sequence[Nodes], carries: list[Nodes], length: int, step_fn: _StepFunction
) -> list[Nodes]:
    flag_index = _find_active_flag(graph, carries, step_fn)
    end, one = graph.int32(length), graph.int32(1)

    def trace_condition(index: Nodes, *state: Nodes) -> Node:
        is_active = graph.true if flag_index is None else int(state[flag_index])
        return graph.apply("and", graph.apply("lt", int(index), end), is_active)

    def trace_body(index: Nodes, *state: Nodes) -> list[Nodes]:
        active_state = [np.array(graph.true) if k == flag_index else x for k, x in enumerate(state)]
        return [graph.map("add", index, one), *step_fn(int(index), active_state)]

    initial = [np.array(graph.int32(0)), *carries]
    return _build_loop(graph, operands, initial, trace_condition, trace_body)[1][1:]


def _find_active_flag(graph: ScalarGraph, carries: list[Nodes], step_fn: _StepFunction) -> int | None:
    """Return the index of a boolean carry that makes the body a no-op once false, for an early exit.

    Differentiable code expresses a `while` loop in this form, as a scan over a `cond`.
    """

    def create_symbol(node: Node) -> Node:
        return graph.add_node("variable", (), graph.dtype[node])

    for index, carry in enumerate(carries):
        if carry.shape == () and graph.dtype[int(carry)] == "bool":
            state = [map_nodes(create_symbol, x.copy()) for x in carries]
            state[index] = np.array(graph.false)
            if flatten_nodes(step_fn(create_symbol(graph.int32(0)), state)) == flatten_nodes(state):
                return index
    return None


def has_stacked_outputs(scan_equation: Any) -> bool:
    """Return whether a scan has per-iteration outputs, which require it to be unrolled."""
    pairs = zip(scan_equation.outvars, scan_equation.params["jaxpr"].out_avals, strict=True)
    return any(stacked.aval.ndim > row.ndim for stacked, row in pairs)


class _SourceLoop(NamedTuple):
    node: Node
    slots: list[Node]  # The destination index of each candidate row of one iteration.
    rows: list[Nodes]  # Those rows, for each leaf of the pytree.


@rule("pack", accepts_tables=True)
def _lower_pack(call: Call, *operands: Nodes, bodies: tuple[Any, ...], capacity: int) -> list[Nodes]:
    """Build a loop for each source. It stores every row, and advances only past those whose mask is true."""
    row_count, loops = np.array(call.graph.int32(0)), []
    for source in group_by_source(bodies, operands):
        row_count, loop = _build_source_loop(call, operands, source, row_count)
        loops.append(loop)
    results = [row_count]
    for leaf_index, variable in enumerate(call.equation.outvars[1:]):
        array = np.empty(variable.aval.shape, np.int64)
        for field in np.ndindex(array.shape[1:]):
            values = [loop.rows[leaf_index][:, *field].tolist() for loop in loops]
            array[:, *field] = _build_column(call.graph, capacity, loops, values)
        results.append(array)
    return results


def _build_source_loop(
    call: Call, operands: Sequence[Nodes], source: tuple[Any, list[Nodes], Nodes], row_count: Nodes
) -> tuple[Nodes, _SourceLoop]:
    graph, (body, captured, count), traces = call.graph, source, []

    def trace_condition(index: Nodes, _: Nodes) -> Node:
        return graph.apply("lt", int(index), int(count))

    def trace_body(index: Nodes, slot: Nodes) -> list[Nodes]:
        mask, *rows = call.tracer.run_jaxpr(body, [*captured, index])
        slots = [int(slot)]
        for is_selected in mask.tolist():
            slots.append(graph.apply("add", slots[-1], graph.apply("convert", is_selected, dtype="i32")))
        traces.append((slots[:-1], rows))
        return [graph.map("add", index, graph.int32(1)), np.array(slots[-1])]

    initial = [np.array(graph.int32(0)), row_count]
    node, (_, row_count) = _build_loop(graph, [*operands, row_count], initial, trace_condition, trace_body)
    return row_count, _SourceLoop(node, *traces[-1])


def _build_column(
    graph: ScalarGraph, capacity: int, loops: list[_SourceLoop], values: list[list[Node]]
) -> list[Node]:
    """Return one scalar field of every row. A field that is equal in all rows, such as 0, needs no buffer."""
    first, scope = values[0][0], graph.scope[loops[-1].node]
    if graph.scope[first] <= scope and all(value == first for row in values for value in row):
        return [first] * capacity
    buffer, stores = graph.add_node("buffer", (), graph.dtype[first], scope), []
    graph.lengths[buffer] = capacity + 1  # The extra slot receives the writes to a full list.
    for loop, loop_values in zip(loops, values, strict=True):
        for slot, value in zip(loop.slots, loop_values, strict=True):
            args = buffer, clamp_index(graph, slot, capacity), value
            stores.append(graph.add_node("store", args, "bool", graph.loops[loop.node].scope))
    loop_nodes = [loop.node for loop in loops]
    filled = graph.add_node("filled", (buffer, *loop_nodes, *stores), graph.dtype[first], scope)
    return [load_element(graph, filled, graph.int32(k)) for k in range(capacity)]
