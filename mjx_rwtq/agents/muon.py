"""Muon (Jordan et al., 2024): momentum that is orthogonalized, so that all directions of a matrix learn."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from mjx_rwtq.networks.modes import Params

_MOMENTUM = 0.85
_ADAM_RATE_SCALE = 0.4
_NEWTON_SCHULZ_COEFFICIENTS, _NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 5


def make_muon(
    learning_rate: optax.Schedule, beta2: float, weight_decay: float, output_size: int
) -> optax.GradientTransformation:
    """Return Muon for the hidden layers' matrices in `params["network"]`, and Adam for everything else."""
    muon = optax.chain(
        optax.trace(_MOMENTUM, nesterov=True),
        optax.stateless_with_tree_map(lambda update, _: orthogonalize(update)),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )
    adam = optax.adam(lambda count: _ADAM_RATE_SCALE * learning_rate(count), _MOMENTUM, beta2)
    partitioned = optax.partition(
        {"muon": muon, "adam": adam}, functools.partial(_label_parameters, output_size)
    )
    return optax.chain(optax.clip_by_global_norm(1.0), partitioned)


def _label_parameters(output_size: int, params: Params) -> Params:
    """The output layer must stay small, so it uses Adam. It is the last matrix with `output_size` columns."""
    matrices = {
        path: x for path, x in jax.tree.leaves_with_path(params) if x.ndim == 2 and path[0].key == "network"
    }
    output_paths = [path for path, matrix in matrices.items() if matrix.shape[1] == output_size][-1:]
    hidden_paths = matrices.keys() - output_paths

    def label_leaf(path: Any, _: jax.Array) -> str:
        return "muon" if path in hidden_paths else "adam"

    return jax.tree.map_with_path(label_leaf, params)


def orthogonalize(matrix: jax.Array) -> jax.Array:
    """Move the singular values of `matrix` toward 1, or toward sqrt(fan_out / fan_in) if that is larger.

    Optax's version multiplies in float32, which takes several times as long as bfloat16 on AMX.
    """
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS

    def multiply(left: jax.Array, right: jax.Array) -> jax.Array:
        return jnp.dot(
            left.astype(jnp.bfloat16), right.astype(jnp.bfloat16), preferred_element_type=jnp.float32
        )

    def run_step(_: jax.Array, x: jax.Array) -> jax.Array:
        # On a CPU, a separate transposition is faster than one that XLA fuses into the product.
        gram = multiply(x, jax.lax.optimization_barrier(x.T.astype(jnp.bfloat16)))
        return a * x + multiply(b * gram + c * multiply(gram, gram), x)

    fan_in, fan_out = matrix.shape
    wide = matrix.T if fan_in > fan_out else matrix
    wide = jax.lax.fori_loop(0, _NEWTON_SCHULZ_STEPS, run_step, wide / (jnp.linalg.norm(wide) + 1e-12))
    return wide.T if fan_in > fan_out else wide * (fan_out / fan_in) ** 0.5
