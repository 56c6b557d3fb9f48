"""Rules for elementwise primitives: arithmetic, comparisons, conversions and bit manipulation."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mjx_rwtq.compiler.dtypes import HALF_DTYPES, get_bit_width, replace_kind
from mjx_rwtq.compiler.errors import make_feature_error
from mjx_rwtq.compiler.ir import Node, Nodes, ScalarGraph, map_nodes
from mjx_rwtq.compiler.primitives import libm
from mjx_rwtq.compiler.primitives.rules import Call, rule

_MAX_UNROLLED_EXPONENT = 8


def _reject_float64(call: Call) -> None:
    if call.dtype == "f64":
        raise make_feature_error(f"'{call.name}' in float64, only in float32")


def _reject_half_dtypes(call: Call) -> None:
    for atom in (*call.equation.invars, *call.equation.outvars):
        if atom.aval.dtype in HALF_DTYPES:
            raise make_feature_error(f"bit operations on {atom.aval.dtype} ('{call.name}')")


@rule("add", "add_any", "sub", "neg", "max", "min", "floor", "fma")
@rule("and", "or", "xor", "not", "lt", "le", "eq")
def _lower_native_op(call: Call, *operands: Nodes) -> Nodes:
    return call.graph.map(call.name.removesuffix("_any"), *operands, dtype=call.dtype)


@rule("mul", ignores="out_dtype")
def _lower_mul(call: Call, a: Nodes, b: Nodes) -> Nodes:
    if any(atom.aval.dtype != call.equation.outvars[0].aval.dtype for atom in call.equation.invars):
        a, b = call.graph.convert(a, call.dtype), call.graph.convert(b, call.dtype)
    return multiply_nodes(call.graph, a, b)


def multiply_nodes(graph: ScalarGraph, a: Nodes, b: Nodes) -> Nodes:
    """Multiply as XLA does: a product with unbroadcast booleans is a select, so `nan * False` is 0."""
    for mask, other in ((a, b), (b, a)) if graph.is_exact else ():
        is_full_size = mask.size == np.broadcast(a, b).size > 0
        if is_full_size and all(map(graph.is_converted_bool, mask.ravel().tolist())):
            zero = graph.constant(0, graph.dtype[mask.flat[0]])
            return graph.where(map_nodes(lambda node: graph.args[node][0], mask), other, zero)
    return graph.map("mul", a, b)


@rule("div", "rem")
def _lower_division(call: Call, a: Nodes, b: Nodes) -> Nodes:
    graph, dtype = call.graph, call.dtype
    if dtype[0] == "f":
        if call.name == "rem":
            _reject_float64(call)
        return graph.map(call.name, a, b)
    # Integer division by 0 or by -1 can trap on the processor, whereas XLA defines the results.
    zero, one = graph.constant(0, dtype), graph.constant(1, dtype)
    all_ones = graph.apply("not", zero)
    is_zero = graph.map("eq", b, zero)
    is_minus_one = graph.map("eq", b, all_ones) if dtype[0] == "i" else is_zero
    result = graph.map(call.name, a, graph.where(graph.map("or", is_zero, is_minus_one), one, b))
    if call.name == "rem":
        return graph.where(is_zero, a, result)
    return graph.where(is_zero, all_ones, graph.where(is_minus_one, graph.map("neg", a), result))


@rule("shift_left", "shift_right_logical", "shift_right_arithmetic")
def _lower_shift(call: Call, x: Nodes, amount: Nodes) -> Nodes:
    graph, unsigned = call.graph, replace_kind(call.dtype, "u")
    kind = {"shift_right_logical": "u", "shift_right_arithmetic": "i"}.get(call.name, call.dtype[0])
    dtype = replace_kind(call.dtype, kind)
    max_amount = graph.constant(get_bit_width(dtype) - 1, unsigned)
    amount = graph.convert(amount, unsigned)
    clamped = graph.convert(graph.map("min", amount, max_amount), dtype)
    shifted = graph.map("shl" if call.name == "shift_left" else "shr", graph.convert(x, dtype), clamped)
    if call.name != "shift_right_arithmetic":
        shifted = graph.where(graph.map("le", amount, max_amount), shifted, graph.constant(0, dtype))
    return graph.convert(shifted, call.dtype)


@rule("convert_element_type", ignores="new_dtype weak_type")
def _lower_convert(call: Call, x: Nodes) -> Nodes:
    return call.graph.convert(x, call.dtype)


@rule("bitcast_convert_type", ignores="new_dtype")
def _lower_bitcast(call: Call, x: Nodes) -> Nodes:
    _reject_half_dtypes(call)
    return call.graph.bitcast(x, call.get_operand_dtype(), call.dtype)


@rule("sqrt", *libm.IDENTITIES, *libm.APPROXIMATIONS)
def _lower_math_function(call: Call, *operands: Nodes, accuracy: Any = None) -> Nodes:
    if accuracy not in (None, *lax.AccuracyMode):
        raise make_feature_error(f"'{call.name}' with accuracy={accuracy}")
    if call.name == "sqrt":
        return call.graph.map("sqrt", *operands)
    if call.name in libm.IDENTITIES:
        return call.tracer.inline_function(libm.IDENTITIES[call.name], *operands)
    _reject_float64(call)
    overrides = libm.FULL_RANGE_TRIGONOMETRY if call.graph.is_exact else {}
    return call.tracer.inline_function(overrides.get(call.name, libm.APPROXIMATIONS[call.name]), *operands)


@rule("gt", "ge")
def _lower_greater(call: Call, a: Nodes, b: Nodes) -> Nodes:
    return call.graph.map("lt" if call.name == "gt" else "le", b, a)


@rule("ne")
def _lower_not_equal(call: Call, a: Nodes, b: Nodes) -> Nodes:
    return call.graph.map("not", call.graph.map("eq", a, b))


@rule("lt_to", "le_to", "eq_to")
def _lower_total_order_comparison(call: Call, *operands: Nodes) -> Nodes:
    keys = (call.graph.to_total_order(x, call.get_operand_dtype()) for x in operands)
    return call.graph.map(call.name.removesuffix("_to"), *keys)


@rule("abs")
def _lower_abs(call: Call, x: Nodes) -> Nodes:
    graph = call.graph
    return graph.map("fabs", x) if call.dtype[0] == "f" else graph.map("max", x, graph.map("neg", x))


@rule("round")
def _lower_round(call: Call, x: Nodes, *, rounding_method: lax.RoundingMethod) -> Nodes:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return call.graph.map("rint", x)
    return call.tracer.inline_function(libm.round_half_away, x)


def _build_integer_power(graph: ScalarGraph, x: Node, exponent: int) -> Node:
    if exponent == 1:
        return x
    if exponent <= 0:
        one = graph.constant(1, graph.dtype[x])
        return graph.apply("div", one, _build_integer_power(graph, x, -exponent)) if exponent else one
    even_power = _build_integer_power(graph, graph.apply("mul", x, x), exponent // 2)
    return graph.apply("mul", x, even_power) if exponent % 2 else even_power


@rule("integer_pow")
def _lower_integer_pow(call: Call, x: Nodes, *, y: int) -> Nodes:
    return map_nodes(lambda base: _build_integer_power(call.graph, base, y), x)


@rule("pow")
def _lower_pow(call: Call, x: Nodes, y: Nodes) -> Nodes:
    def build_power(base: Node, exponent: Node) -> Node:
        value = call.graph.value[exponent]
        if value is not None and abs(value) <= _MAX_UNROLLED_EXPONENT and value == int(value):
            return _build_integer_power(call.graph, base, int(value))
        _reject_float64(call)
        return int(call.tracer.inline_function(libm.power, np.array(base), np.array(exponent)))

    return map_nodes(build_power, x, call.graph.convert(y, call.dtype))


@rule("population_count", "clz", "nextafter")
def _lower_bit_function(call: Call, *operands: Nodes) -> Nodes:
    _reject_half_dtypes(call)
    functions: dict[str, Callable[..., Array]] = {"clz": _count_leading_zeros, "nextafter": _nextafter}
    return call.tracer.inline_function(functions.get(call.name, _count_set_bits), *operands)


@rule("reduce_precision")
def _lower_reduce_precision(call: Call, x: Nodes, *, exponent_bits: int, mantissa_bits: int) -> Nodes:
    return call.tracer.inline_function(_make_rounding_function(exponent_bits, mantissa_bits), x)


def _view_as_unsigned(x: Array) -> Array:
    return lax.bitcast_convert_type(x, f"uint{8 * x.itemsize}")


def _count_set_bits(x: Array) -> Array:
    """Add the counts of adjacent bit fields, doubling the field width until one field remains."""
    counts, bit_width, field_width = _view_as_unsigned(x), 8 * x.itemsize, 1
    while field_width < bit_width:
        mask = jnp.array((2**bit_width - 1) // (2**field_width + 1), counts.dtype)
        counts, field_width = (counts & mask) + ((counts >> field_width) & mask), 2 * field_width
    return counts.astype(x.dtype)


def _count_leading_zeros(x: Array) -> Array:
    bits = _view_as_unsigned(x)
    for k in range((8 * x.itemsize).bit_length() - 1):
        bits |= bits >> 2**k
    return _count_set_bits(~bits).astype(x.dtype)


def _nextafter(x: Array, target: Array) -> Array:
    bits = _view_as_unsigned(x)
    bits = jnp.where((target > x) == (x > 0), bits + 1, bits - 1)
    bits = jnp.where(x == 0, _view_as_unsigned(jnp.copysign(0, target)) + 1, bits)
    result = jnp.where(x == target, target, lax.bitcast_convert_type(bits, x.dtype))
    return jnp.where(jnp.isnan(x) | jnp.isnan(target), jnp.nan, result)


@functools.cache
def _make_rounding_function(exponent_bits: int, mantissa_bits: int) -> Callable[[Array], Array]:
    """Return a function that rounds to nearest, ties to even, and flushes subnormal results to zero."""

    def reduce_precision(x: Array) -> Array:
        info, bits, rounded = jnp.finfo(x.dtype), _view_as_unsigned(x), x
        if (dropped_bits := info.nmant - mantissa_bits) > 0:
            bits += 2 ** (dropped_bits - 1) - 1 + ((bits >> dropped_bits) & 1)
            rounded = lax.bitcast_convert_type(bits >> dropped_bits << dropped_bits, x.dtype)
        if exponent_bits < info.nexp:
            bias = 2 ** (exponent_bits - 1) - 1
            rounded = jnp.where(abs(rounded) >= 2.0 ** (bias + 1), jnp.copysign(jnp.inf, x), rounded)
            rounded = jnp.where(abs(rounded) < 2.0 ** (1 - bias), jnp.copysign(0, x), rounded)
        return jnp.where(jnp.isnan(x), x, rounded)

    return reduce_precision


def _round_to_float16(x: Array) -> Array:
    return jnp.where(abs(x) < 2.0**-14, jnp.rint(x * 2.0**24) * 2.0**-24, _make_rounding_function(5, 10)(x))


HALF_ROUNDING_FUNCTIONS: dict[Any, Callable[[Array], Array]] = dict(
    zip(HALF_DTYPES, (_round_to_float16, _make_rounding_function(8, 7)), strict=True)
)
