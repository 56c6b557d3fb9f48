"""The device that programs are compiled for, and the optimizations that passed their self-test on it."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax

from mjx_rwtq.errors import InputError, make_unknown_name_error
from mjx_rwtq.runtime import jax_internals, nvidia

_log = logging.getLogger(__name__)

# Each depends on an unstable interface of XLA or of the driver, and has a portable fallback.
GPU_OPTIMIZATIONS = ("network-kernels",)
OPTIMIZATIONS = (*GPU_OPTIMIZATIONS, "random-kernel")
_REMOVED_OPTIMIZATIONS = ("cuda-graph", "narrow-warps")  # Disabling one of these has no effect.

_compile_only_devices: list[Any] = []  # A stack.
_fallbacks: dict[str, str] = {}


def get_device() -> Any:
    """Return the device that programs are compiled for."""
    device = _compile_only_devices[-1] if is_compile_only() else jax.config.values["jax_default_device"]
    return jax.local_devices(backend=device)[0] if isinstance(device, str | None) else device


def get_platform() -> str:
    """Return a name such as "cpu" or "cuda". JAX reports "gpu" for every vendor."""
    version = get_device().client.platform_version.lower()  # If compile-only, it may name only the GPU model.
    return "cuda" if "cuda" in version or "nvidia" in version else get_device().platform


def get_all_devices() -> list[Any]:
    """Return the devices that a run may use, across all processes."""
    return get_device().client.devices() if is_compile_only() else jax.devices()


def get_device_name() -> str:
    return "CPU" if get_platform() == "cpu" else get_device().device_kind


def use_cpu_device() -> contextlib.AbstractContextManager[Any]:
    """Make the CPU the default device. On a GPU, each step would queue behind half a second of training."""
    try:
        return jax.default_device(jax.local_devices(backend="cpu")[0])
    except RuntimeError as error:
        raise InputError("evaluation needs JAX's CPU backend; set JAX_PLATFORMS=cuda,cpu") from error


def jit_unoptimized(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Apply `jax.jit` to a cheap function. On a CPU, skipping optimization saves most of the compile time."""
    compiler_options = {"xla_backend_optimization_level": 0} if get_platform() == "cpu" else None
    return jax.jit(function, compiler_options=compiler_options, **options)


def is_cpu_requested() -> bool:
    """Return whether the user selected the CPU, or hid all GPUs."""
    platforms = jax.config.values["jax_platforms"] or jax.config.values.get("jax_platform_name") or ""
    return platforms.startswith("cpu") or (not platforms and nvidia.are_gpus_hidden())


def initialize_jax() -> None:
    """Start JAX's backends. Raise `InputError` if a GPU is present or requested, but JAX cannot use it."""
    nvidia.set_environment_defaults()
    platforms = jax.config.values["jax_platforms"]
    if not platforms and nvidia.are_gpus_hidden() and nvidia.get_installed_cuda_versions():
        jax.config.update("jax_platforms", "cpu")  # Otherwise the CUDA plug-in prints a traceback.
    try:
        if jax.default_backend() != "cpu" or is_cpu_requested():
            return
        platform_mismatch = platforms and f"JAX_PLATFORMS is {platforms}, but JAX found only the CPU"
        causes = [nvidia.diagnose_unused_gpu() or platform_mismatch]
    except RuntimeError as error:
        causes = [str(error).splitlines()[0][:300]]
        if not is_cpu_requested():
            causes.append(nvidia.diagnose_unused_gpu())
    if any(causes):
        raise InputError(f"{': '.join(filter(None, causes))}. To use the CPU, set JAX_PLATFORMS=cpu")


def get_allocatable_bytes(gpu: Any) -> int | None:
    """Return what JAX can still allocate, given its pool's limit and other processes, or None if unknown."""
    stats = gpu.memory_stats() or {}
    in_use, limits = stats.get("bytes_in_use", 0), []
    if stats.get("bytes_limit"):
        limits.append(stats["bytes_limit"] - in_use)
    if get_platform() == "cuda" and (free_bytes := nvidia.get_free_bytes(gpu.local_hardware_id)) is not None:
        limits.append(free_bytes + max(stats.get("pool_bytes", 0) - in_use, 0))
    return min(limits, default=None)


def is_compile_only() -> bool:
    return bool(_compile_only_devices)


@contextlib.contextmanager
def compile_only_device(device: Any) -> Iterator[None]:
    """Target a device that XLA can compile for, but that need not be present to run programs."""
    _compile_only_devices.append(device)
    try:
        yield
    finally:
        _compile_only_devices.pop()


def try_enable_optimization(name: str, self_test: Callable[[], str]) -> bool:
    """Return whether to use an optimization. `self_test` returns an error message, or "" if it passes."""
    disabled_names = os.environ.get("MJX_RWTQ_WITHOUT", "").replace(",", " ").split()
    for unknown_name in set(disabled_names) - {*OPTIMIZATIONS, *_REMOVED_OPTIMIZATIONS}:
        raise make_unknown_name_error("optimization in MJX_RWTQ_WITHOUT", unknown_name, OPTIMIZATIONS)
    if name in disabled_names:
        _fallbacks[name] = "disabled by MJX_RWTQ_WITHOUT"
        return False
    try:
        message = jax_internals.get_untested_reason() or ("" if is_compile_only() else self_test())
    except jax.errors.JaxRuntimeError as error:
        message = str(error).splitlines()[0][:200]
    if message and message != _fallbacks.get(name):
        _log.warning("Disabling the %s optimization, which failed its self-test: %s.", name, message)
        _fallbacks[name] = message
    return not message


def get_fallbacks() -> dict[str, str]:
    """Return the reason for each optimization that this process has disabled."""
    return dict(_fallbacks)
