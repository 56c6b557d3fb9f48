"""Lowers JAX's Threefry PRNG on a CPU to one shared kernel, with bit-identical results.

XLA compiles a separate loop for every random draw, which is half of the compile time of a robot's programs.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry2x32_p
from jax.interpreters import mlir

from mjx_rwtq.compiler.kernel import Kernel
from mjx_rwtq.runtime import files, hardware, jax_internals, jax_settings

# A known-answer test from Threefry's authors. The input is a key and a counter.
_TEST_INPUT, _EXPECTED_OUTPUT = (0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3), [0xC4923A9C, 0x483DF7A0]


def register_cpu_lowering() -> None:
    """Use the kernel in this package's single-device programs. XLA can neither shard nor export it."""
    if not (default_lowering := jax_internals.get_cpu_lowering(threefry2x32_p)):
        return
    kernel_lowering = mlir.lower_fun(_run_kernel, multiple_results=True)

    def lower_threefry(context: Any, *operands: Any) -> Any:
        module = context.module_context
        is_single_device = getattr(module.axis_context, "num_devices", None) == 1
        is_internal = jax_settings.are_jax_defaults_active() and not module.lowering_parameters.for_export
        is_eligible = is_internal and is_single_device and context.avals_out[0].size
        use_kernel = is_eligible and hardware.try_enable_optimization("random-kernel", _run_self_test)
        return (kernel_lowering if use_kernel else default_lowering)(context, *operands)

    mlir.register_lowering(threefry2x32_p, lower_threefry, platform="cpu")


def _run_kernel(*words: jax.Array) -> list[jax.Array]:
    rows = jnp.stack(jnp.broadcast_arrays(*words), axis=-1)
    return [x.reshape(rows.shape[:-1]) for x in _compile_kernel()(rows.reshape(-1, len(words)))]


@functools.cache
def _run_self_test() -> str:
    """Return an error message, or "" if the kernel passes the known-answer test."""
    with jax.core.eval_context(), jax.default_device("cpu"):
        actual = hardware.jit_unoptimized(_run_kernel)(*np.array(_TEST_INPUT, np.uint32))
    return "" if list(map(int, actual)) == _EXPECTED_OUTPUT else "the kernel's output differs from JAX's"


@functools.cache
def _compile_kernel() -> Kernel:
    return Kernel(
        lambda row: threefry2x32_p.bind(*row),
        jax.ShapeDtypeStruct((4,), jnp.uint32),
        platform="cpu",
        cache_directory=files.get_kernel_cache_directory(),
        single_threaded=True,
    )
