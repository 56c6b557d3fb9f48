"""Reverse-mode derivatives of kernels: a function and its vector-Jacobian product are one kernel each."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

BatchFn = Callable[..., Any]


def batch_with_vjp(
    batch: Callable[..., BatchFn], function: Callable[..., Any], inputs: Any, constants: Any
) -> BatchFn:
    """Return `vmap(function)` with a derivative with respect to its first argument.

    The backward pass recomputes what it needs, so the only residuals are the arguments. A cotangent that is
    not finite becomes zero.

    Args:
        batch: `batch(function, *examples)` returns a batched function, as `Kernel` does.
        function: Maps `(inputs, constants)` to `(outputs, auxiliary)`. Only `outputs` have a derivative.
        inputs: The shapes of one example's float32 arrays.
        constants: The shapes of one example's other arguments.
    """
    function = jax.jit(function)  # Both passes share one trace.

    def compute_vjp(inputs: Any, constants: Any, cotangent: Any) -> Any:
        (gradient,) = jax.vjp(lambda x: function(x, constants)[0], inputs)[1](cotangent)
        return jax.tree.map(lambda x: jnp.where(abs(x) < jnp.inf, x, 0), gradient)

    forward = batch(function, inputs, constants)
    backward = batch(compute_vjp, inputs, constants, function.eval_shape(inputs, constants)[0])
    batched = jax.custom_vjp(lambda inputs, constants: forward(inputs, constants))
    batched.defvjp(
        lambda *arguments: (forward(*arguments), arguments),
        lambda arguments, cotangents: (backward(*arguments, cotangents[0]), None),
    )
    return batched
