"""Test cases and reference results for the CPU and GPU network kernels."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from mjx_rwtq.networks.mlp import Mlp
from mjx_rwtq.networks.network import Network

# The arguments of `make_case`.
SHAPES = {
    "critics": (3, 64, (17, 6), (32, 32), 1, True),
    "odd sizes": (2, 37, (35, 6), (50, 83, 5), 7, True),
    "no norm": (1, 1, (3, 1), (16,), 18, False),
    "many blocks": (2, 2400, (2, 2), (8,), 1, False),
}


def make_case(ensemble_size, batch_size, input_widths, hidden_widths, output_size, rms_norm):
    """Return an `Mlp`, random parameters for an ensemble of it, and random inputs."""
    rng, mlp = np.random.default_rng(0), Mlp(hidden_widths, output_size, rms_norm=rms_norm)
    shapes = jax.eval_shape(mlp.init, jax.random.key(0), np.zeros(sum(input_widths), "f"))["params"]
    params = jax.tree.map(
        lambda x: rng.normal(0, len(x) ** -0.5, (ensemble_size, *x.shape)).astype("f"), shapes
    )
    return mlp, params, [rng.normal(size=(batch_size, width)).astype("f") for width in input_widths]


def compute_outputs(mlp, params, inputs, fused=False):
    input_size, ensemble_size = sum(x.shape[-1] for x in inputs), len(jax.tree.leaves(params)[0])
    network = Network("critic", mlp, input_size, mlp.outputs, ensemble_size, "" if fused else "reference")
    outputs = network(params, *inputs)
    assert not (fused and network.xla_reason)
    return outputs


def compute_results(mlp, params, inputs, argnums=(0, 1, 2), fused=False):
    """Return the outputs, followed by the gradients with respect to `argnums` of (params, *inputs)."""

    def compute_loss(params, *inputs):
        outputs = compute_outputs(mlp, params, inputs, fused)
        return jnp.sin(outputs).sum(), outputs

    grads, outputs = jax.jit(jax.grad(compute_loss, argnums, has_aux=True))(params, *inputs)
    return jax.tree.leaves((outputs, grads))


def compute_rounded_results(mantissa_bits, *arguments):
    """Round the hidden layers' operands too. ReLUs flipped by rounding would otherwise mask real errors."""
    with nn.intercept_methods(functools.partial(_round_hidden_operands, mantissa_bits)):
        return compute_results(*arguments)


def compute_relative_errors(actual, expected):
    return [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(actual, expected, strict=True)]


def _round_hidden_operands(mantissa_bits, method, args, kwargs, context):
    layer = context.module
    if not isinstance(layer, nn.Dense) or context.method_name != "__call__":
        return method(*args, **kwargs)
    x, kernel, bias = *args, *(layer.variables["params"][name] for name in ("kernel", "bias"))
    if layer.name != f"dense_{len(layer.parent.hidden)}":
        x, kernel = (jax.lax.reduce_precision(operand, 8, mantissa_bits) for operand in (x, kernel))
    return x @ kernel + bias
