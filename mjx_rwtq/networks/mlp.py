"""The MLP of the built-in agents, and detection of other modules that compute the same function."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from mjx_rwtq.networks import modes
from mjx_rwtq.networks.modes import Params

NORM_EPSILON = 1e-5


class Mlp(nn.Module):
    """A multilayer perceptron from [batch, inputs] to [batch, outputs]."""

    hidden: tuple[int, ...]  # The width of each hidden layer.
    outputs: int
    output_gain: float = 1.0  # Scales the last layer's initial weights. If small, outputs start near zero.
    activation: str = "relu"  # Or "tanh".
    rms_norm: bool = False  # Whether to apply RMSNorm before each activation.
    dtype: Any = jnp.float32  # Of the hidden layers. Parameters and outputs are always float32.

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden_init = self._make_initializer(1.0 if self.activation == "relu" else 2**0.5)
        for index, width in enumerate(self.hidden):
            x = nn.Dense(width, dtype=self.dtype, kernel_init=hidden_init, name=f"dense_{index}")(x)
            if self.rms_norm:
                x = nn.RMSNorm(NORM_EPSILON, dtype=self.dtype, use_scale=False)(x)
            x = nn.relu(x) if self.activation == "relu" else jnp.tanh(x)
        output_init = self._make_initializer(self.output_gain)
        return nn.Dense(self.outputs, kernel_init=output_init, name=f"dense_{len(self.hidden)}")(x)

    def _make_initializer(self, gain: float) -> nn.initializers.Initializer:
        if self.activation == "tanh":  # The convention for PPO.
            return nn.initializers.orthogonal(gain)
        return nn.initializers.variance_scaling(gain**2, "fan_in", "uniform")


def get_layer_params(params: Params) -> list[Any]:
    """Return the parameters of each layer of an `Mlp`, from input to output."""
    return [params[f"dense_{index}"] for index in range(len(params))]


class DenseStack(NamedTuple):
    """The function that the kernels and exported policies implement, independent of any edit to `Mlp`."""

    paths: list[tuple[str, ...]]  # In the parameter tree: each layer's weight, followed by its bias.
    activation: str
    rms_norm: bool
    is_bfloat16: bool

    def flatten_params(self, params: Params) -> list[Any]:
        return [functools.reduce(operator.getitem, path, params) for path in self.paths]

    def __call__(self, arrays: list[jax.Array], x: Any) -> jax.Array:
        *hidden, last = ({"kernel": w, "bias": b} for w, b in zip(arrays[::2], arrays[1::2], strict=True))
        dtype = jnp.bfloat16 if self.is_bfloat16 else jnp.float32
        for layer in hidden:
            x = nn.Dense(len(layer["bias"]), dtype=dtype).apply({"params": layer}, x)
            if self.rms_norm:
                x = nn.RMSNorm(NORM_EPSILON, dtype=dtype, use_scale=False).apply({}, x)
            x = nn.relu(x) if self.activation == "relu" else jnp.tanh(x)
        return jnp.asarray(nn.Dense(len(last["bias"])).apply({"params": last}, x))


def match_dense_stack(module: nn.Module, input_size: int) -> DenseStack | None:
    """Return the `DenseStack` whose jaxpr equals that of `module`, whatever its class and names, or None."""
    paths: list[tuple[str, ...]] = []

    def init_arrays(key: jax.Array) -> list[Any]:
        params = modes.variables_to_params(modes.init_variables(module, key, input_size))
        flat_params = traverse_util.flatten_dict(params)
        paths.extend(flat_params)  # Recorded here, since JAX sorts the keys of a returned dictionary.
        return list(flat_params.values())

    key = jax.ShapeDtypeStruct((2,), jnp.uint32)
    arrays = jax.eval_shape(init_arrays, key)
    widths = [input_size, *(bias.size for bias in arrays[1::2])]
    expected_shapes = [shape for pair in itertools.pairwise(widths) for shape in (pair, pair[1:])]
    has_statistics = any(path[0] == modes.STATISTICS_KEY for path in paths)
    if len(arrays) < 4 or [array.shape for array in arrays] != expected_shapes or has_statistics:
        return None

    def format_jaxpr(function: Callable[..., jax.Array]) -> str:
        return str(jax.make_jaxpr(function)(arrays, jax.ShapeDtypeStruct((2, input_size), jnp.float32), key))

    def apply(train: bool, arrays: list[jax.Array], x: jax.Array, key: jax.Array) -> jax.Array:
        params = traverse_util.unflatten_dict(dict(zip(paths, arrays, strict=True)))
        return modes.apply_module(module, {}, params, x, key, train)

    jaxpr = format_jaxpr(functools.partial(apply, True))
    stack = DenseStack(paths, "tanh" if "tanh" in jaxpr else "relu", "rsqrt" in jaxpr, "bf16" in jaxpr)
    stack_jaxpr = format_jaxpr(lambda arrays, x, _: stack(arrays, x))
    return stack if jaxpr == stack_jaxpr == format_jaxpr(functools.partial(apply, False)) else None
