"""Interprets a JAX function as a flat sequence of primitives, with narrower floats widened to float32."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mjx_rwtq.runtime import jaxprs

# Maps (equation, operands, enclosing call equations from the innermost outward) to the equation's results.
EquationRule = Callable[[Any, list[Any], tuple[Any, ...]], Sequence[Any]]


def make_unrolled_jaxpr(function: Callable[..., Any], *arguments: Any) -> Any:
    # With `jit` disabled, JAX unrolls every `scan`.
    with jax.disable_jit(), jax.default_matmul_precision("highest"):
        return jax.make_jaxpr(lambda *arrays: function(*arrays))(*arguments)


def interpret_inlined(
    jaxpr: Any, arguments: Sequence[Any], rule: EquationRule, callers: tuple[Any, ...] = ()
) -> list[Any]:
    """Evaluate each equation with `rule`, inlining calls, and return the outputs."""

    def apply_equation(equation: Any, operands: list[Any]) -> Sequence[Any]:
        if equation.primitive.name in jaxprs.CALL_PRIMITIVES:
            return interpret_inlined(jaxprs.get_called_jaxpr(equation), operands, rule, (equation, *callers))
        return rule(equation, operands, callers)

    def convert_constant(value: Any, aval: Any) -> Any:
        return value if isinstance(value, jax.Array) else np.asarray(value, aval.dtype)

    return jaxprs.interpret_jaxpr(jaxpr, arguments, apply_equation, convert_constant)


def bind_in_float32(equation: Any, *operands: Any, **param_overrides: Any) -> list[Any]:
    """Evaluate `equation` with JAX, in float32 where it specifies a narrower float."""
    primitive, params = equation.primitive, equation.params | param_overrides
    if primitive.name == "reduce_precision":
        return list(operands)
    if primitive.name in ("while", "cond", "bitcast_convert_type"):  # These require their original dtypes.
        arrays = [x.astype(atom.aval.dtype) for x, atom in zip(operands, equation.invars, strict=True)]
    else:
        arrays = [x.astype(np.float32) if _is_narrow_float(x.dtype) else x for x in operands]
        params = {name: np.dtype("float32") if _is_narrow_float(x) else x for name, x in params.items()}
    return jaxprs.bind_equation(equation, arrays, **params)


def call_in_float32(function: Callable[..., jax.Array], *arguments: Any) -> jax.Array:
    """Return `function(*arguments)`, computed in float32 wherever it uses a narrower float."""
    jaxpr, leaves = make_unrolled_jaxpr(function, *arguments), jax.tree.leaves(arguments)
    (result,) = interpret_inlined(
        jaxpr, leaves, lambda equation, inputs, _: bind_in_float32(equation, *inputs)
    )
    return result.astype(np.float32)


def _is_narrow_float(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
