"""A compile-only H100: XLA compiles for its target config, and ptxas for its architecture."""

import importlib.util
import re
import resource
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax._src import compiler, xla_bridge
from jax.experimental import topologies

_DEVICE_NAME = "NVIDIA H100 80GB HBM3"
_MAX_RESIDENT_THREADS = 132 * 2048
_TARGET_CONFIG = f"""
platform_name: "CUDA"
device_description_str: "{_DEVICE_NAME}"
dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{
  name: "{_DEVICE_NAME}"
  device_vendor: "NVIDIA Corporation"
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.10.0"
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}}
"""


class AssemblyStats(NamedTuple):
    seconds: float  # CPU time.
    spill_bytes: int  # Stores and loads together.
    stack_bytes: int  # The driver reserves one stack frame per resident thread.


def make_devices(count: int) -> list[Any]:
    jax.devices()  # Loads the CUDA plug-in.
    _allow_host_callbacks()
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=_TARGET_CONFIG, topology=f"1x1x{count}"
    )
    return topology.devices


def _allow_host_callbacks() -> None:
    """Patch JAX, which lowers callbacks only for present platforms and binds them only to runnable code."""
    canonicalize, compile_and_load = xla_bridge.canonicalize_platform, compiler.backend_compile_and_load
    xla_bridge.canonicalize_platform = lambda name: "cuda" if name == "gpu" else canonicalize(name)
    compiler.backend_compile_and_load = lambda backend, module, devices, options, callbacks: compile_and_load(
        backend, module, devices, options, callbacks if backend.platform == "cpu" else ()
    )


def assemble_ptx(code: bytes) -> AssemblyStats:
    """Assemble a kernel's PTX with ptxas, as the driver does on first use."""
    packages = importlib.util.find_spec("nvidia").submodule_search_locations
    ptxas = next(path for directory in packages for path in Path(directory).glob("*/bin/ptxas"))
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "kernel.ptx").write_bytes(code)
        start_seconds = _get_child_cpu_seconds()
        report = subprocess.check_output(
            [ptxas, "--verbose", "--gpu-name=sm_90", "kernel.ptx"],
            cwd=directory,
            stderr=subprocess.STDOUT,
            text=True,
        )
    spills = map(int, re.findall(r"(\d+) bytes spill", report))
    frames = map(int, re.findall(r"(\d+) bytes stack frame", report))
    return AssemblyStats(
        _get_child_cpu_seconds() - start_seconds, sum(spills), max(frames) * _MAX_RESIDENT_THREADS
    )


def _get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
