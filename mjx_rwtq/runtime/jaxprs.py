"""Building blocks for jaxpr interpreters. A jaxpr may be open or closed: JAX versions differ on that."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

# Primitives that only call the jaxpr in their `jaxpr` or `call_jaxpr` parameter, so it can be inlined.
CALL_PRIMITIVES = frozenset(
    {"jit", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
)


def get_open_jaxpr(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def get_called_jaxpr(equation: Any) -> Any:
    """Return the jaxpr that an equation of `CALL_PRIMITIVES` calls."""
    return equation.params.get("jaxpr") or equation.params["call_jaxpr"]


def interpret_jaxpr[T](
    jaxpr: Any,
    arguments: Sequence[T],
    apply_equation: Callable[[Any, list[T]], Sequence[T]],
    convert_constant: Callable[[Any, Any], T],
    equation_context: Callable[[Any], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> list[T]:
    """Evaluate `jaxpr` on values of any type, and return its outputs.

    `apply_equation(equation, operands)` returns a value for each output of an equation, calls included.
    `convert_constant(value, aval)` converts a literal at every use, and a closed-over constant at its first.
    `equation_context(equation)` encloses both the conversion of the operands and `apply_equation`.
    """
    open_jaxpr = get_open_jaxpr(jaxpr)
    constants = dict(zip(open_jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=True))
    values = dict(zip(open_jaxpr.invars, arguments, strict=True))

    def read_atom(atom: Any) -> T:
        if isinstance(atom, core.Literal):
            return convert_constant(atom.val, atom.aval)
        if atom not in values:
            values[atom] = convert_constant(constants[atom], atom.aval)
        return values[atom]

    for equation in open_jaxpr.eqns:
        with equation_context(equation):
            results = apply_equation(equation, [read_atom(atom) for atom in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [read_atom(atom) for atom in open_jaxpr.outvars]


def bind_equation(equation: Any, operands: Sequence[Any], **overrides: Any) -> list[Any]:
    """Evaluate `equation` with JAX, with `overrides` replacing its parameters, and return its outputs."""
    results = equation.primitive.bind(
        *operands, **equation.primitive.get_bind_params(equation.params | overrides)
    )
    return list(results) if equation.primitive.multiple_results else [results]


def convert_to_numpy(constant: Any, dtype: Any) -> np.ndarray:
    """Convert a jaxpr's constant, even during tracing. PRNG keys become their uint32 key data."""
    if not isinstance(dtype, np.dtype) and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            return np.asarray(jax.random.key_data(constant))
    return np.asarray(constant, dtype)
