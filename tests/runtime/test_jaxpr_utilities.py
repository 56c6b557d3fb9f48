"""The building blocks that the jaxpr interpreters share."""

import jax
import jax.numpy as jnp
import numpy as np

from mjx_rwtq.runtime import jaxprs


def test_interpret_jaxpr_inlines_calls_and_converts_constants():
    weights, primitives = np.float32([1, -2, 3]), []

    def function(x):
        return jax.checkpoint(jax.nn.relu)(jax.jit(jnp.multiply)(x, weights)) + 0.5

    def interpret(jaxpr, arguments):
        return jaxprs.interpret_jaxpr(
            jaxpr, arguments, apply_equation, lambda value, aval: jaxprs.convert_to_numpy(value, aval.dtype)
        )

    def apply_equation(equation, operands):
        if equation.primitive.name in jaxprs.CALL_PRIMITIVES:
            return interpret(jaxprs.get_called_jaxpr(equation), operands)
        primitives.append(equation.primitive.name)
        return jaxprs.bind_equation(equation, operands)

    (actual,) = interpret(jax.make_jaxpr(function)(weights), [np.ones(3, np.float32)])
    np.testing.assert_array_equal(actual, [1.5, 0.5, 3.5])
    assert primitives == ["mul", "max", "add"]


def test_convert_to_numpy_returns_key_data():
    key = jax.random.key(3)
    np.testing.assert_array_equal(jaxprs.convert_to_numpy(key, key.dtype), np.uint32([0, 3]), strict=True)
