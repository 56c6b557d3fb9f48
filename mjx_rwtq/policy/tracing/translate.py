"""Translates an actor's jaxpr into an operation list, and checks that batch rows are independent."""

import functools
import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mjx_rwtq.errors import InputError
from mjx_rwtq.policy.operations import ELEMENTWISE_ARITY, NumpyInterpreter, infer_result_sizes
from mjx_rwtq.policy.tracing.decompositions import DECOMPOSITIONS
from mjx_rwtq.policy.tracing.graph import (
    InputDependent,
    OperationGraph,
    PrimitiveLocation,
    TracedActor,
    UnexportablePrimitiveError,
    WeightDependent,
    fold_constants,
)
from mjx_rwtq.policy.tracing.jaxprs import bind_in_float32, interpret_inlined, make_unrolled_jaxpr
from mjx_rwtq.runtime.source_location import find_equation_location
from mjx_rwtq.user_code.error_reporting import wrap_user_errors

ActorFunction = Callable[[Any, jax.Array], jax.Array]
Shape = tuple[int, ...]

_TEST_BATCH_COUNT = 8
_WEIGHT_NOISE = 0.05  # A weight that is initialized to zero would mask the layers before it.
_TOLERANCE = 1e-4  # Relative to the largest output. The check runs in float64, but on float32 constants.

_ELEMENTWISE = {name: name for name in ELEMENTWISE_ARITY} | {"lt": "less", "eq": "equal"}
_REDUCTIONS = {"reduce_sum": "sum", "reduce_max": "largest", "argmax": "argmax"}
_IDENTITIES = {"copy", "device_put", "stop_gradient", "name", "reduce_precision", "optimization_barrier"}
# The primitives that only rearrange elements, each with the slice of its operands that are indices.
_DATA_MOVEMENTS = {
    **dict.fromkeys(("reshape", "squeeze", "transpose", "broadcast_in_dim", "tile", "rev"), slice(0)),
    **dict.fromkeys(("slice", "split", "unstack", "concatenate", "stack", "pad"), slice(0)),
    "gather": slice(1, 2),
    "scatter": slice(1, 2),
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
    "select_n": slice(1),
}
# JAX compiles a program for each eager call, so the most common data movements run in NumPy.
_NUMPY_DATA_MOVEMENTS: dict[str, Callable[..., np.ndarray]] = {
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(dimensions or range(x.ndim)).reshape(
        new_sizes
    ),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "broadcast_in_dim": lambda x, shape, broadcast_dimensions, **_: np.broadcast_to(
        np.expand_dims(x, [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]), shape
    ),
    "slice": lambda x, start_indices, limit_indices, strides: x[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))
    ],
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "stack": lambda *parts, axis: np.stack(parts, axis),
}
# Operations represent integers as floats, for which these primitives have different semantics.
_UNSUPPORTED_FOR_INTEGERS = {"div", "not", "and", "or", "xor"}


def trace_actor(actor: ActorFunction, params: Any, input_size: int) -> TracedActor:
    """Trace `actor(params, inputs)`, for `inputs` [batch, input_size]. Raise `InputError` if unexportable.

    The result is the trace for a batch of one. The trace for a batch of two must agree with it.
    """
    with wrap_user_errors("the actor"):
        try:
            single, pair = (_translate_actor(actor, params, (rows, input_size)) for rows in (1, 2))
        except UnexportablePrimitiveError as error:
            raise _make_export_error(
                f"it uses the operation {error.args[0]}", "use the operations that docs/export.md lists"
            ) from None

    rng = np.random.default_rng(0)
    noisy_params = jax.tree.map(lambda x: _add_weight_noise(x, rng), params)
    compute_constants = jax.jit(lambda params: [x.compute_weight_constants(params) for x in (single, pair)])
    single_constants, pair_constants = jax.device_get(compute_constants(noisy_params))
    try:
        infer_result_sizes(single.operations, single.static_constants | single_constants, input_size)
    except ValueError as error:
        raise _make_export_error(str(error), "use a smaller network") from None
    _require_independent_rows(
        NumpyInterpreter(single.operations, single.static_constants | single_constants),
        NumpyInterpreter(pair.operations, pair.static_constants | pair_constants),
        pair.locations,
        rng.normal(size=(3, _TEST_BATCH_COUNT, input_size)),
    )
    return single


def _add_weight_noise(x: Any, rng: np.random.Generator) -> Any:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    low = -_WEIGHT_NOISE if x.ndim > 1 else 0  # A vector may be a variance, which must stay positive.
    return (np.asarray(x) + rng.uniform(low, _WEIGHT_NOISE, x.shape)).astype(x.dtype)


def _require_independent_rows(
    single: NumpyInterpreter, pair: NumpyInterpreter, locations: list[PrimitiveLocation], rows: np.ndarray
) -> None:
    """Check `pair`, whose input is two concatenated rows, for values that depend on both rows."""
    a, b, other = rows
    results, new_a, new_b = (pair.compute_results(np.hstack(x)) for x in ((a, b), (other, b), (a, other)))
    mixes_rows = [
        ((abs(x - y) > 0) & (abs(x - z) > 0)).any() for x, y, z in zip(results, new_a, new_b, strict=True)
    ]
    expected = np.hstack([single.compute_results(a)[-1], single.compute_results(b)[-1]])
    is_close = not (abs(results[-1] - expected) > _TOLERANCE * np.nanmax(abs(expected), initial=0)).any()
    if is_close and not mixes_rows[-1]:
        return
    if any(mixes_rows):
        raise _make_export_error(
            f"the operation {locations[mixes_rows.index(True)]} mixes the rows of a batch",
            "operate on the feature axes only, and use running statistics in a BatchNorm",
        )
    raise _make_export_error(
        "its output for a row depends on the size or the order of the batch",
        "do not operate on the batch axis, and draw random numbers only during training",
    )


def _make_export_error(cause: str, hint: str) -> InputError:
    return InputError(f"the actor cannot be exported, because {cause}; {hint}")


def _translate_actor(actor: ActorFunction, params: Any, input_shape: Shape) -> TracedActor:
    """Translate `actor` into operations whose single input vector is the whole flattened batch."""
    jaxpr = make_unrolled_jaxpr(actor, params, jax.ShapeDtypeStruct(input_shape, np.float32))
    graph = OperationGraph(math.prod(input_shape))
    weights = [WeightDependent() for _ in jax.tree.leaves(params)]

    def apply_rule(equation: Any, operands: list[Any], callers: tuple[Any, ...]) -> Sequence[Any]:
        source_location = find_equation_location((equation, *callers))
        graph.location = PrimitiveLocation(equation.primitive.name, source_location)
        return _translate_equation(graph, equation, operands)

    inputs = InputDependent(graph.get_element_ids(0).reshape(input_shape))
    (output,) = interpret_inlined(jaxpr, [*weights, inputs], apply_rule)
    size = jaxpr.out_avals[0].size
    return graph.extract_actor(graph.materialize(_to_input_dependent(graph, output, (size,)), size), weights)


def _translate_equation(graph: OperationGraph, equation: Any, operands: list[Any]) -> Sequence[Any]:
    avals = [variable.aval for variable in equation.outvars]
    if not avals:  # For example, `jax.debug.print`.
        return []
    if not any(isinstance(operand, InputDependent) for operand in operands):
        results = fold_constants(functools.partial(bind_in_float32, equation), *operands)
        return [fold_constants(itemgetter(index), results) for index in range(len(avals))]
    if not any(aval.size for aval in avals):
        return [np.zeros(aval.shape, aval.dtype) for aval in avals]
    try:
        return _emit_equation(graph, equation, operands)
    except NotImplementedError:
        return [_wrap_node(graph, graph.add("unsupported", aval.size), aval.shape) for aval in avals]


def _emit_equation(graph: OperationGraph, equation: Any, operands: list[Any]) -> Sequence[Any]:
    """Add the nodes of an equation that depends on the input, or raise `NotImplementedError`."""
    name, output = equation.primitive.name, equation.outvars[0].aval
    if name in _IDENTITIES:
        return operands
    if name in _DATA_MOVEMENTS:
        indices = operands[_DATA_MOVEMENTS[name]]
        if not any(isinstance(x, InputDependent | WeightDependent) for x in indices):
            return _rearrange_element_ids(graph, equation, operands)
    dtype_kind = getattr(output.dtype, "kind", None)  # None for a random key.
    if dtype_kind in ("c", None) or (dtype_kind in "iu" and name in _UNSUPPORTED_FOR_INTEGERS):
        raise NotImplementedError
    shapes = [atom.aval.shape for atom in equation.invars]
    if name in _ELEMENTWISE:
        return [_emit_elementwise(graph, _ELEMENTWISE[name], operands, shapes, output.shape)]
    if name == "select_n" and len(operands) == 3:  # Its false branch comes first.
        reorder = itemgetter(0, 2, 1)
        return [_emit_elementwise(graph, "where", reorder(operands), reorder(shapes), output.shape)]
    if name in _REDUCTIONS:
        axes, size = equation.params["axes"], output.size
        length = math.prod(shapes[0][axis] for axis in axes)
        last_axes = range(-len(axes), 0)
        x = graph.materialize(operands[0], size * length, lambda x: np.moveaxis(x, axes, last_axes))
        return [_wrap_node(graph, graph.add(_REDUCTIONS[name], size, x, shape=(size, length)), output.shape)]
    if name == "dot_general":
        return [_emit_matmul(graph, operands, shapes, equation.params["dimension_numbers"], output.shape)]
    if name in DECOMPOSITIONS:
        floats = [
            x if isinstance(x, InputDependent) else fold_constants(lambda x: x.astype(np.float32), x)
            for x in operands
        ]
        jaxpr = make_unrolled_jaxpr(
            functools.partial(DECOMPOSITIONS[name], **equation.params),
            *(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes),
        )
        return interpret_inlined(
            jaxpr, floats, lambda inner, args, _: _translate_equation(graph, inner, args)
        )
    raise NotImplementedError


def _rearrange_element_ids(graph: OperationGraph, equation: Any, operands: list[Any]) -> list[InputDependent]:
    """Apply a data movement to the IDs of the elements, instead of their values."""
    name = equation.primitive.name
    index_operands = range(len(operands))[_DATA_MOVEMENTS[name]]
    arrays = [
        x if k in index_operands else _to_input_dependent(graph, x, atom.aval.shape).element_ids
        for k, (x, atom) in enumerate(zip(operands, equation.invars, strict=True))
    ]
    if name in _NUMPY_DATA_MOVEMENTS:
        return [InputDependent(np.asarray(_NUMPY_DATA_MOVEMENTS[name](*arrays, **equation.params)))]
    overrides = {"fill_value": -1} if name == "gather" else {}
    results = [np.asarray(x) for x in bind_in_float32(equation, *arrays, **overrides)]
    if any((element_ids < 0).any() for element_ids in results):  # An index is out of range.
        raise NotImplementedError
    return [InputDependent(element_ids) for element_ids in results]


def _emit_elementwise(
    graph: OperationGraph, name: str, operands: Sequence[Any], shapes: Sequence[Shape], shape: Shape
) -> InputDependent:
    def materialize_operand(x: Any, operand_shape: Shape) -> int:
        if math.prod(operand_shape) == 1 or (isinstance(x, InputDependent) and np.ptp(x.element_ids) == 0):
            return graph.materialize(x, 1, lambda x: x.ravel()[:1])
        size = math.prod(shape)
        return graph.materialize(x, size, lambda x: x.__array_namespace__().broadcast_to(x, shape))

    inputs = list(map(materialize_operand, operands, shapes))
    return _wrap_node(graph, graph.add(name, max(map(graph.get_size, inputs)), *inputs), shape)


def _emit_matmul(
    graph: OperationGraph, operands: list[Any], shapes: list[Shape], dimension_numbers: Any, shape: Shape
) -> InputDependent:
    summed, batch = dimension_numbers
    free = [[axis for axis in range(len(shapes[j])) if axis not in (*summed[j], *batch[j])] for j in (0, 1)]
    a, b = (0, 1) if isinstance(operands[0], InputDependent) else (1, 0)  # Weights are fastest on the right.
    groups, m, k, n = (
        math.prod(shapes[j][axis] for axis in axes[j])
        for j, axes in ((a, batch), (a, free), (a, summed), (b, free))
    )
    left_axes, right_axes = (*batch[a], *free[a], *summed[a]), (*batch[b], *summed[b], *free[b])
    left = graph.materialize(operands[a], groups * m * k, lambda x: x.transpose(*left_axes))
    right = graph.materialize(operands[b], groups * k * n, lambda x: x.transpose(*right_axes))
    node = graph.add("matmul", groups * m * n, left, right, shape=(groups, m, k, n))
    element_ids = graph.get_element_ids(node).reshape(groups, m, n)
    return InputDependent((element_ids.swapaxes(1, 2) if a else element_ids).reshape(shape))


def _to_input_dependent(graph: OperationGraph, x: Any, shape: Shape) -> InputDependent:
    if isinstance(x, InputDependent):
        return x
    return _wrap_node(graph, graph.materialize(x, math.prod(shape)), shape)


def _wrap_node(graph: OperationGraph, node: int, shape: Shape) -> InputDependent:
    return InputDependent(np.broadcast_to(graph.get_element_ids(node), math.prod(shape)).reshape(shape))
