"""Evaluates a jaxpr with its exact values, and with surrogate gradients for its thresholds.

A comparison of two floats gets a probability: the sigmoid of their difference, the margin, over a width.
Probabilities follow logical and layout operations. Where a boolean becomes a number or selects one, the
result gets the probability's derivative (a straight-through estimator).

A reward such as `exp(-error)` is flat where the error is large, so `exp` gets a derivative with a heavy tail.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from mjx_rwtq.runtime.jaxprs import bind_equation, interpret_jaxpr

_SIGNS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}
# Each maps the probabilities of its operands as it maps their values.
_LINEAR_PRIMITIVES = {
    *("add", "sub", "mul", "neg", "reduce_sum", "max", "min", "copy", "stage"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev"),
    *("slice", "split", "unstack", "concatenate", "stack"),
}
_LOGICAL_RULES: dict[str, Callable[..., jax.Array]] = {
    "not": lambda x, **_: 1 - x,
    "and": lambda x, y, **_: x * y,
    "or": lambda x, y, **_: x + y - x * y,
    "reduce_and": lambda x, axes, **_: x.min(axes, initial=1),
    "reduce_or": lambda x, axes, **_: x.max(axes, initial=0),
}
# These wrap around at their comparisons, as a phase or an angle does, so the jump is not a change.
_OPAQUE_FUNCTIONS = {"remainder", "floor_divide", "divmod"}


class Smoothing(NamedTuple):
    widths: jax.Array  # Of the sigmoid of each margin.
    exp_tail: jax.Array  # The derivative of `exp(-x)` is `-(1 + exp_tail * x) ** (-1 / exp_tail)`.


class _Value(NamedTuple):
    array: Any
    is_variable: bool = False  # Whether it depends on a float argument.
    probability: Any = None  # The smooth version of a boolean, or of a number that was converted from one.


def evaluate_with_surrogates(
    jaxpr: Any, arguments: Sequence[jax.Array], smoothing: Smoothing | None
) -> tuple[list[jax.Array], jax.Array]:
    """Return the outputs of `jaxpr`, and the margins of its comparisons as one vector.

    Without `smoothing` the gradients are meaningless, but the margins can be counted.
    """
    margins: list[jax.Array] = []

    def compute_probability(margin: jax.Array) -> jax.Array:
        start = sum(x.size for x in margins)
        margins.append(stop_gradient(margin).ravel())
        width = (
            1 if smoothing is None else smoothing.widths[start : start + margin.size].reshape(margin.shape)
        )
        return jax.nn.sigmoid(margin / width)

    def interpret(jaxpr: Any, inputs: Sequence[_Value]) -> list[_Value]:
        return interpret_jaxpr(jaxpr, inputs, apply_equation, lambda value, _: _Value(value))

    def apply_equation(equation: Any, operands: list[_Value]) -> list[_Value]:
        name, is_variable = equation.primitive.name, any(x.is_variable for x in operands)
        if is_variable and name == "jit" and equation.params["name"] not in _OPAQUE_FUNCTIONS:
            return interpret(equation.params["jaxpr"], operands)
        results = [_Value(x, is_variable) for x in bind_equation(equation, [x.array for x in operands])]
        has_probability = any(x.probability is not None for x in operands)
        if is_variable and name in _SIGNS and (has_probability or _is_float(operands[0].array)):
            left, right = (x.array if _is_float(x.array) else _get_probability(x) for x in operands)
            return [results[0]._replace(probability=compute_probability(_SIGNS[name] * (left - right)))]
        if is_variable and name == "exp" and smoothing:
            return [
                results[0]._replace(array=_compute_heavy_tailed_exp(operands[0].array, smoothing.exp_tail))
            ]
        if is_variable and name == "sqrt":
            return [results[0]._replace(array=_compute_safe_sqrt(operands[0].array))]
        return _propagate_probabilities(equation, operands, results) if has_probability else results

    outputs = interpret(jaxpr, [_Value(x, _is_float(x)) for x in arguments])
    return [jnp.asarray(x.array) for x in outputs], jnp.concatenate([jnp.zeros(0), *margins])


def _propagate_probabilities(equation: Any, operands: list[_Value], results: list[_Value]) -> list[_Value]:
    name, first, result = equation.primitive.name, operands[0], results[0]
    if name == "convert_element_type":
        is_new_float = _is_float(result.array) and not _is_float(first.array)
        array = _add_gradient(result.array, first.probability) if is_new_float else result.array
        return [_Value(array, True, first.probability)]
    if name == "select_n" and first.probability is not None and _is_boolean(first.array):
        if not _is_float(result.array):
            return results
        # A `where` may guard an invalid branch, which has no meaningful difference.
        difference = jnp.nan_to_num(stop_gradient(operands[2].array - operands[1].array), posinf=0, neginf=0)
        return [_Value(_add_gradient(result.array, first.probability * difference), True)]
    if name == "ne" and not operands[1].is_variable and _is_zero_literal(equation.invars[1]):
        return [result._replace(probability=first.probability)]
    if _is_float(result.array):  # It already has the derivative of its operands.
        return results
    if name in _LOGICAL_RULES and _is_boolean(first.array):
        probabilities = [_LOGICAL_RULES[name](*map(_get_probability, operands), **equation.params)]
    elif name in _LINEAR_PRIMITIVES:
        probabilities = bind_equation(equation, list(map(_get_probability, operands)))
    else:
        return results
    return [x._replace(probability=p) for x, p in zip(results, probabilities, strict=True)]


def _is_float(array: Any) -> bool:
    return jax.dtypes.issubdtype(jax.typeof(array).dtype, jnp.floating)


def _is_boolean(array: Any) -> bool:
    return jax.dtypes.issubdtype(jax.typeof(array).dtype, jnp.bool)


def _is_zero_literal(atom: Any) -> bool:
    return bool(getattr(atom, "val", 1) == 0)


def _get_probability(value: _Value) -> jax.Array:
    return jnp.asarray(value.array, jnp.float32) if value.probability is None else value.probability


@jax.custom_jvp
def _add_gradient(array: jax.Array, surrogate: jax.Array) -> jax.Array:
    """Return `array`, with the derivative of `array + surrogate`. The forward pass omits `surrogate`."""
    return array


@_add_gradient.defjvp
def _add_gradient_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return primals[0], (tangents[0] + tangents[1]).astype(primals[0].dtype)


@jax.custom_jvp
def _compute_heavy_tailed_exp(x: jax.Array, tail: jax.Array) -> jax.Array:
    return jnp.exp(x)


@_compute_heavy_tailed_exp.defjvp
def _compute_heavy_tailed_exp_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    x, tail = primals[0], jnp.maximum(primals[1], 1e-3)
    return jnp.exp(x), tangents[0] * jnp.exp(jnp.where(x < 0, -jnp.log1p(-tail * x) / tail, x))


@jax.custom_jvp
def _compute_safe_sqrt(x: jax.Array) -> jax.Array:
    """Have a derivative of 0 at 0. Otherwise the norm of a zero vector would make every gradient NaN."""
    return jnp.sqrt(x)


@_compute_safe_sqrt.defjvp
def _compute_safe_sqrt_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    root = jnp.sqrt(primals[0])
    return root, tangents[0] * jnp.where(root > 0, 0.5 / root, 0)
