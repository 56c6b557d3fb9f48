"""Queries NVIDIA's driver for information that JAX does not expose. This module must not import JAX."""

import ctypes
import importlib.util
import os
import subprocess
from pathlib import Path
from typing import Any

# The minimum driver version and compute capability of each of JAX's CUDA builds, newest first.
_CUDA_REQUIREMENTS = {13: (580, 7.5), 12: (525, 5.2)}
_MIN_DRIVER, _MIN_CAPABILITY = _CUDA_REQUIREMENTS[min(_CUDA_REQUIREMENTS)]
MIN_KERNEL_CAPABILITY = 7.5  # The minimum compute capability for the physics kernel's PTX.
_ALLOCATOR_VARIABLES = (
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
)
_QUERY_COMMAND = ("nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader")


def set_environment_defaults() -> None:
    """Set the variables that JAX and the driver read on first use of a GPU, unless the user has."""
    if not any(os.environ.get(name) for name in _ALLOCATOR_VARIABLES):  # JAX would preallocate a fixed 75%.
        os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", XLA_PYTHON_CLIENT_MEM_FRACTION="0.95")
    # Only the driver's cache holds the assembled PTX kernels. This is its maximum size.
    os.environ.setdefault("CUDA_CACHE_MAXSIZE", str(2**32))


def are_gpus_hidden() -> bool:
    """Return whether the user or a job scheduler has hidden all GPUs from this process."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")


def get_installed_cuda_versions() -> list[int]:
    return [cuda for cuda in _CUDA_REQUIREMENTS if importlib.util.find_spec(f"jax_cuda{cuda}_plugin")]


def get_visible_gpus() -> list[str]:
    """Return the UUIDs of the GPUs that this process may use, in JAX's device order."""
    count, uuids = ctypes.c_int(), []
    try:
        _call_driver("cuInit", 0)
        _call_driver("cuDeviceGetCount", ctypes.byref(count))
        for ordinal in range(count.value):
            _call_driver("cuDeviceGetUuid_v2", uuid := ctypes.create_string_buffer(16), _get_handle(ordinal))
            uuids.append(uuid.raw.hex())
    except OSError:
        return []
    return uuids


def get_free_bytes(ordinal: int) -> int | None:
    """Return the GPU memory that no process has allocated, or None if the driver call fails."""
    context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    try:
        # A device's primary context is the one that XLA uses.
        _call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), _get_handle(ordinal))
        _call_driver("cuCtxPushCurrent_v2", context)
        try:
            _call_driver("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        finally:
            _call_driver("cuCtxPopCurrent_v2", ctypes.byref(context))
    except OSError:
        return None
    return free.value


def diagnose_unused_gpu() -> str:
    """Return why JAX found no GPU and how to fix that, or "" if the machine has none."""
    try:
        result = subprocess.run(_QUERY_COMMAND, capture_output=True, text=True, timeout=60, check=False)
    except subprocess.TimeoutExpired:
        return "nvidia-smi timed out; restart the machine"
    except OSError:  # A container may have the device files without nvidia-smi.
        is_present = any(os.access(path, os.R_OK) for path in Path("/dev").glob("nvidia[0-9]*"))
        return _diagnose_jax_installation("an NVIDIA GPU", list(_CUDA_REQUIREMENTS)) if is_present else ""
    if result.returncode:
        return _diagnose_driver_error(" ".join((result.stdout + result.stderr).split()))
    rows = [[field.strip() for field in line.rsplit(",", 2)] for line in result.stdout.splitlines()]
    if not (rows := [row for row in rows if len(row) == 3]):
        return ""
    name, driver, capability = min(rows, key=lambda row: _parse_version(row[2]))
    gpu = f"{name} (driver {driver}, compute capability {capability})"
    cuda_versions = [
        cuda
        for cuda, (min_driver, min_capability) in _CUDA_REQUIREMENTS.items()
        if _parse_version(driver) >= min_driver and _parse_version(capability) >= min_capability
    ]
    if cuda_versions:
        kernel_warning = explain_missing_kernel(capability).capitalize()
        return ". ".join(filter(None, [_diagnose_jax_installation(gpu, cuda_versions), kernel_warning]))
    if _parse_version(capability) < _MIN_CAPABILITY:
        return f"{gpu} is too old for JAX; use a GPU of compute capability {MIN_KERNEL_CAPABILITY} or higher"
    return f"the driver of {gpu} is too old for JAX; upgrade it to {_MIN_DRIVER} or newer"


def explain_missing_kernel(capability: str) -> str:
    """Return why a GPU of this compute capability cannot run the physics kernel, or "" if it can."""
    if _parse_version(capability) >= MIN_KERNEL_CAPABILITY:
        return ""
    return f"the physics kernel needs compute capability {MIN_KERNEL_CAPABILITY}, but found {capability}"


def _diagnose_driver_error(output: str) -> str:
    if "compute_cap" in output:  # Old drivers do not know this query field.
        return f"NVIDIA's driver is too old for JAX; upgrade it to {_MIN_DRIVER} or newer"
    is_present = "mismatch" in output or ("No devices" not in output and _has_nvidia_pci_device())
    hint = "restart the machine if the driver was just upgraded, or else reinstall it"
    return f"NVIDIA's driver does not work ({output[:200]}); {hint}" if is_present else ""


def _diagnose_jax_installation(gpu: str, cuda_versions: list[int]) -> str:
    """Explain the failure when the GPU and its driver support JAX's builds for `cuda_versions`."""
    installed = get_installed_cuda_versions()
    install_command = f"`pip install 'mjx-rwtq[cuda{cuda_versions[0]}]'`"
    if not installed:
        return f"{gpu} is present, but JAX has no CUDA plug-in; run {install_command}"
    if not set(installed) & set(cuda_versions):
        hint = f"run `pip uninstall jax-cuda{installed[0]}-plugin jax-cuda{installed[0]}-pjrt`"
        return f"{gpu} cannot run JAX's CUDA {installed[0]} build; {hint} and {install_command}"
    if (requested := os.environ.get("CUDA_VISIBLE_DEVICES")) and not get_visible_gpus():
        return f"{gpu} is present, but CUDA_VISIBLE_DEVICES={requested} names no GPU; correct or unset it"
    return (
        f"JAX could not initialize {gpu}; see its message, unset LD_LIBRARY_PATH if it points to another "
        "CUDA installation, and check that no other process has exclusive use of the GPU"
    )


def _has_nvidia_pci_device() -> bool:
    return any(path.read_text().strip() == "0x10de" for path in Path("/sys/bus/pci/devices").glob("*/vendor"))


def _parse_version(version: str) -> float:
    """Parse "580.65.06" or "9.0" as major.minor. An unknown version satisfies every minimum."""
    try:
        return float(".".join(version.split(".")[:2]))
    except ValueError:
        return float("inf")


def _get_handle(ordinal: int) -> ctypes.c_int:
    _call_driver("cuDeviceGet", ctypes.byref(handle := ctypes.c_int()), ordinal)
    return handle


def _call_driver(name: str, *arguments: Any) -> None:
    function = getattr(ctypes.CDLL("libcuda.so.1"), name, None)
    if function is None or function(*arguments):
        raise OSError(f"{name} failed")
