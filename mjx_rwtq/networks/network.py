"""Runs a Flax module, or an ensemble of them: on the fused kernels if they support it, and else on XLA."""

import functools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from mjx_rwtq.errors import InputError
from mjx_rwtq.networks import modes
from mjx_rwtq.networks.kernels import dispatch
from mjx_rwtq.networks.kernels.base import KernelSpec
from mjx_rwtq.networks.mlp import NORM_EPSILON, DenseStack, Mlp, match_dense_stack
from mjx_rwtq.networks.modes import Params
from mjx_rwtq.runtime import hardware


def take_columns(x: jax.Array, columns: np.ndarray) -> jax.Array:
    """Return `x[..., columns]` as concatenated slices, which are cheaper than a gather."""
    runs = np.split(columns, np.flatnonzero(np.diff(columns) != 1) + 1)
    return jnp.concatenate([x[..., int(run[0]) : int(run[-1]) + 1] for run in runs], axis=-1)


class Network:
    """An actor or a critic, which maps [..., input_size] to [..., output_size].

    If `ensemble_size` is not zero, parameters and outputs have a leading axis of that size. Of a wider input,
    the module receives `input_columns`, by default the first ones. They are multiplied by `input_gains`.
    A non-empty `xla_reason` disables the kernels.
    """

    def __init__(
        self,
        name: str,
        module: nn.Module,
        input_size: int,
        output_size: int,
        ensemble_size: int = 0,
        xla_reason: str = "",
        input_gains: ArrayLike = 1,
        input_columns: np.ndarray | None = None,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise InputError(f"the {name} must be an instance of a Flax linen module, not {module!r:.80}")
        self.name, self.module, self.xla_reason = name, module, xla_reason
        self._input_size, self._output_size, self.ensemble_size = input_size, output_size, ensemble_size
        self._allow_kernels, self._input_gains = not xla_reason, np.full(input_size, input_gains, np.float32)
        self._input_columns = np.arange(input_size) if input_columns is None else input_columns

    def create(self, key: jax.Array) -> Params:
        """Return newly initialized parameters."""

        def init_member(key: jax.Array) -> Params:
            return modes.variables_to_params(modes.init_variables(self.module, key, self._input_size))

        return (
            jax.vmap(init_member)(jax.random.split(key, self.ensemble_size))
            if self.ensemble_size
            else init_member(key)
        )

    def __call__(
        self, params: Params, *inputs: jax.Array, key: jax.Array | None = None, train: bool = False
    ) -> jax.Array:
        """Apply to the concatenated `inputs`. Set `train` in the network's own loss; `key` seeds dropout."""
        return self.bind(params)(*inputs, key=key, train=train)

    def bind(self, params: Params) -> Callable[..., jax.Array]:
        """Return `__call__` for `params`. Bind outside a loop, or its gradient saves them at every step."""
        stacked_params = params if self.ensemble_size else jax.tree.map(lambda leaf: leaf[None], params)
        return functools.partial(self._apply_stacked, stacked_params)

    def _apply_stacked(
        self, stacked_params: Params, *inputs: jax.Array, key: jax.Array | None = None, train: bool = False
    ) -> jax.Array:
        if self._input_size < sum(x.shape[-1] for x in inputs):
            inputs = (take_columns(jnp.concatenate(inputs, axis=-1), self._input_columns),)
        batch_shape = inputs[0].shape[:-1]
        matrices = [x.reshape(math.prod(batch_shape), -1) for x in inputs]
        gains = np.split(self._input_gains, np.cumsum([x.shape[1] for x in matrices[:-1]], dtype=int))
        matrices = [x * gain if (gain != 1).any() else x for x, gain in zip(matrices, gains, strict=True)]
        outputs = self._try_kernels(stacked_params, matrices) if self._allow_kernels else None
        if outputs is None:
            outputs = self._apply_on_xla(stacked_params, jnp.concatenate(matrices, axis=-1), key, train)
        outputs = outputs.reshape(len(outputs), *batch_shape, self._output_size)
        return outputs if self.ensemble_size else outputs[0]

    def apply_float32(self, params: Params, x: jax.Array) -> jax.Array:
        """Apply one network to `x` [batch, inputs] in inference mode, in float32 and without the kernels."""
        x = take_columns(x, self._input_columns) if self._input_size < x.shape[1] else x
        return self._apply(self._float32_module, params, x, None, False)

    @functools.cached_property
    def dense_stack(self) -> DenseStack | None:
        return match_dense_stack(self.module, self._input_size)

    def _try_kernels(self, stacked_params: Params, inputs: list[jax.Array]) -> jax.Array | None:
        stack = self.dense_stack
        if stack is None or stack.activation != "relu":
            self.xla_reason = "the kernels support only MLPs with ReLU activations"
            return None
        params = stack.flatten_params(stacked_params)
        spec = KernelSpec(
            input_widths=tuple(x.shape[1] for x in inputs),
            layer_widths=tuple(bias.shape[1] for bias in params[1::2]),
            norm_epsilon=NORM_EPSILON if stack.rms_norm else None,
            is_bfloat16=stack.is_bfloat16,
            ensemble_size=len(params[0]),
            batch_size=len(inputs[0]),
        )
        kernels = dispatch.select_kernels(spec)
        if isinstance(kernels, str):
            self.xla_reason = kernels
            return None
        inputs, params = jax.tree.map(lambda x: x.astype(jnp.float32), (inputs, params))
        return dispatch.apply_kernels(kernels, spec, inputs, params)

    def _apply_on_xla(self, stacked_params: Params, x: jax.Array, key: Any, train: bool) -> jax.Array:
        leaves, structure = jax.tree.flatten(stacked_params)

        def apply_member(module: nn.Module, member: Any, index: jax.Array | int) -> jax.Array:
            member_key = None if key is None else jax.random.fold_in(key, index)
            return self._apply(module, jax.tree.unflatten(structure, member), x, member_key, train)

        if hardware.get_platform() != "cpu":
            return jax.vmap(functools.partial(apply_member, self.module))(leaves, jnp.arange(len(leaves[0])))
        # On a CPU, XLA gains nothing from bfloat16, and one member at a time fits in a core's cache.
        members = zip(*map(jnp.unstack, leaves), strict=True)
        return jnp.stack([apply_member(self._float32_module, member, k) for k, member in enumerate(members)])

    def _apply(self, module: nn.Module, params: Params, x: jax.Array, key: Any, train: bool) -> jax.Array:
        shapes = self._variable_shapes if modes.STATISTICS_KEY in params else {}
        output = modes.apply_module(module, shapes, params, x, key, train)
        if getattr(output, "shape", None) != (len(x), self._output_size):
            raise InputError(
                f"the {self.name} must return one array of shape [batch, {self._output_size}], but for a "
                f"batch of {len(x)} {type(module).__name__} gives {jax.tree.map(jnp.shape, output)}"
            )
        return output.astype(jnp.float32)

    @functools.cached_property
    def _variable_shapes(self) -> Any:
        return jax.eval_shape(lambda: modes.init_variables(self.module, jax.random.key(0), self._input_size))

    @property
    def _float32_module(self) -> nn.Module:
        return self.module.clone(dtype=jnp.float32) if isinstance(self.module, Mlp) else self.module
