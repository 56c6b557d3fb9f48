"""Selects the device's kernels, tests them against NumPy, and exposes them as JAX functions."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from mjx_rwtq.networks.kernels import cpu_kernels, gpu_kernels
from mjx_rwtq.networks.kernels.base import Arrays, DeviceKernels, KernelSpec, sum_partials
from mjx_rwtq.runtime import hardware

_OPTIMIZATION = "network-kernels"
# A layer must fit in a thread's stack, or in a block's registers. XLA is efficient on wider ones.
_MAX_WIDTH = 512
_TEST_BATCH_RANGE = 256, 1024  # In a smaller batch, one ReLU flipped by rounding matters. Larger is slow.
_TOLERANCE = 0.03  # Rounding gradients to bfloat16 costs a fifth of this, and a misplaced tile far more.

jax.tree_util.register_static(KernelSpec)


def select_kernels(spec: KernelSpec) -> DeviceKernels | str:
    """Return the target device's kernels if they pass their self-test, and else the reason to use XLA."""
    if max(spec.widths) > _MAX_WIDTH:
        return f"the kernels support no layer or input wider than {_MAX_WIDTH}"
    if hardware.get_platform() == "cpu":
        kernels = cast(DeviceKernels, cpu_kernels)
        # The CPU's code is the same for any ensemble size, and the minimum batch is the quickest to test.
        spec = dataclasses.replace(cpu_kernels.resolve_precision(spec), ensemble_size=2, batch_size=0)
    elif gpu_kernels.is_device_supported() and spec.batch_size <= gpu_kernels.MAX_BATCH_SIZE:
        kernels = gpu_kernels
    else:
        return "this device has no kernels for such a network"
    if hardware.try_enable_optimization(_OPTIMIZATION, lambda: verify_kernels(kernels, spec)):
        return kernels
    return f"network kernels are unavailable ({hardware.get_fallbacks()[_OPTIMIZATION]})"


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def apply_kernels(kernels: DeviceKernels, spec: KernelSpec, inputs: Arrays, params: Arrays) -> jax.Array:
    """Apply each ensemble member to the same `inputs`, and return [ensemble, batch, outputs].

    `params` alternates weights [ensemble, fan_in, fan_out] and biases [ensemble, fan_out]. All are float32.
    """
    return kernels.run_forward(spec, inputs, params)[0]


def _forward_rule(kernels: DeviceKernels, spec: KernelSpec, inputs: list[Any], params: list[Any]) -> Any:
    """Run the forward pass, specialized to the gradients that JAX's `perturbed` flags request."""
    width = sum(x.value.shape[1] for x in itertools.dropwhile(lambda x: not x.perturbed, inputs))
    needs_param_grads = any(param.perturbed for param in params)
    spec = dataclasses.replace(spec, needs_param_grads=needs_param_grads, input_grad_width=width)
    param_values = [param.value for param in params]
    output, residuals = kernels.run_forward(spec, [x.value for x in inputs], param_values)
    return output, (spec, param_values, residuals)


def _backward_rule(kernels: DeviceKernels, _: KernelSpec, saved: Any, grad: Any) -> tuple[Arrays, list[Any]]:
    spec, params, residuals = saved
    input_grad, param_grads = kernels.run_backward(spec, params, residuals, grad)
    padding = (0, 0), (spec.widths[0] - spec.input_grad_width, 0)
    input_grad = jnp.pad(sum_partials(input_grad, axis=0), padding)
    split_points = list(itertools.accumulate(spec.input_widths))[:-1]
    return jnp.split(input_grad, split_points, axis=1), param_grads or [None] * len(params)


apply_kernels.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)


def apply_elementwise_step[Tree](step: Callable[[Tree, Any], Tree], state: Tree, inputs: Any) -> Tree:
    """Return `step(state, inputs)`, such as an optimizer step, in one GPU launch instead of one per array.

    An output element may depend only on the same element of arrays of its size, on integer scalars, and on
    the 32-bit scalars that `step` closes over, such as a learning rate. Those may be traced values.
    """
    if gpu_kernels.is_device_supported() and hardware.try_enable_optimization(_OPTIMIZATION, _verify_step):
        return gpu_kernels.run_elementwise_step(step, state, inputs)
    return step(state, inputs)


@functools.cache
def _verify_step() -> str:
    def step(rate: Any, state: Any, inputs: Any) -> Any:
        count, *arrays = state
        return [count + 1, *(x + count * rate * y for x, y in zip(arrays, inputs, strict=True))]

    def run_kernel(rate: Any, state: Any, inputs: Any) -> Any:
        return gpu_kernels.run_elementwise_step(functools.partial(step, rate), state, inputs)

    arrays = [np.arange(size, dtype=np.float32) for size in (1, 7, 5000)]
    arguments = np.float32(0.5), [np.int32(3), *arrays], arrays
    with jax.core.eval_context():
        actual = jax.device_get(jax.jit(run_kernel)(*arguments))
    return "" if all(map(np.array_equal, actual, step(*arguments))) else "the optimizer step is wrong"


def verify_kernels(kernels: DeviceKernels, spec: KernelSpec) -> str:
    """Return an error message if the output or any gradient is wrong. It can run inside a JAX trace."""
    spec = dataclasses.replace(spec, needs_param_grads=True, input_grad_width=spec.input_widths[-1])
    batch_size = int(np.clip(spec.batch_size, *_TEST_BATCH_RANGE))
    return _compare_with_numpy(kernels, dataclasses.replace(spec, batch_size=batch_size))


@functools.cache
def _compare_with_numpy(kernels: DeviceKernels, spec: KernelSpec) -> str:
    def run_passes(inputs: Arrays, params: Arrays, output_grad: jax.Array) -> Arrays:
        output, residuals = kernels.run_forward(spec, inputs, params)
        input_grad, param_grads = kernels.run_backward(spec, params, residuals, output_grad)
        return [output, input_grad, *param_grads]

    normal: Any = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    inputs = [normal((spec.batch_size, width)) for width in spec.input_widths]
    params = [normal((spec.ensemble_size, *shape)) / max(shape) ** 0.5 for shape in spec.param_shapes]
    # A nonzero mean avoids cancellation in the sums over the batch.
    output_grad = 1 + normal((spec.ensemble_size, spec.batch_size, spec.widths[-1]))
    with jax.core.eval_context():
        actual = jax.device_get(jax.jit(run_passes)(inputs, params, output_grad))
    pairs = zip(actual, _run_reference(spec, np.hstack(inputs), params, output_grad), strict=True)
    error = np.max([float(np.linalg.norm(a - b)) / (float(np.linalg.norm(b)) + 1) for a, b in pairs])
    return "" if error < _TOLERANCE else f"a network of widths {spec.widths} has an error of {error:.1%}"


def _run_reference(spec: KernelSpec, x: Any, params: list[Any], grad: Any) -> list[np.ndarray]:
    """Return the output, input gradient and parameter gradients in NumPy, which needs no compilation."""
    weights, biases = params[::2], params[1::2]
    bits = 7 if spec.is_bfloat16 else 23 if hardware.get_platform() == "cpu" else 10  # A GPU uses TF32.
    mean: Any = functools.partial(np.mean, axis=-1, keepdims=True)
    activations, norms = [x], []
    for weight, bias in zip(weights[:-1], biases, strict=False):
        linear = _round_mantissa(activations[-1], bits) @ _round_mantissa(weight, bits) + bias
        scale = 1 if spec.norm_epsilon is None else (mean(linear * linear) + spec.norm_epsilon) ** -0.5
        norms.append((linear * scale, scale))
        activations.append(np.maximum(linear * scale, 0))
    output, param_grads = activations[-1] @ weights[-1] + biases[-1], list[np.ndarray]()
    for weight in reversed(weights):
        param_grads[:0] = activations.pop().swapaxes(-1, -2) @ grad, grad.sum(axis=1, keepdims=True)
        grad = grad @ weight.swapaxes(-1, -2)
        if norms:
            normalized, scale = norms.pop()
            grad = grad * (normalized > 0)
            if spec.norm_epsilon is not None:
                grad = scale * (grad - normalized * mean(grad * normalized))
    return [output, grad[..., -spec.input_grad_width :], *param_grads]


def _round_mantissa(x: np.ndarray, bits: int) -> np.ndarray:
    """Round as the kernels round their operands. Otherwise some ReLU inputs would have the opposite sign."""
    mantissa, exponent = np.frexp(x)
    return np.ldexp(np.round(mantissa * 2 ** (bits + 1)), exponent - bits - 1)
