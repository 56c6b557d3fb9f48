"""GPU discovery, memory queries and assignment to processes, with a fake nvidia-smi and driver."""

import ctypes
import os
import subprocess
import types
from pathlib import Path

import pytest

from mjx_rwtq import InputError
from mjx_rwtq.compiler.codegen.gpu import GpuTarget
from mjx_rwtq.runtime import hardware, nvidia
from mjx_rwtq.sim.backends import selection
from mjx_rwtq.training import processes
from support import COMMAND, SMALL, format_flags, make_builtin_backend

H100 = "NVIDIA H100, 580.65.06, 9.0"
VERSION_MISMATCH = "Failed to initialize NVML: FakeDriver/library version mismatch"


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Return a function that puts a fake nvidia-smi on PATH. It omits the GPU's name unless queried."""

    def install_fake(output, exit_code=0):
        executable = tmp_path / "nvidia-smi"
        fields = 'case "$1" in --query-gpu=driver*) first=2;; *) first=1;; esac'
        executable.write_text(f"#!/bin/sh\n{fields}\necho '{output}' | cut -d, -f$first-\nexit {exit_code}\n")
        executable.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    return install_fake


@pytest.mark.parametrize(
    ("output", "exit_code", "extra"),
    [
        (H100, 0, "cuda13"),
        ("Tesla T4, 595.1, 7.5", 0, "cuda13"),
        ("NVIDIA B200, 580.65.06, 10.0", 0, "cuda13"),
        ("NVIDIA A100, 535.104.05, 8.0", 0, "cuda12"),
        (f"{H100}\nTesla V100, 580.65.06, 7.0", 0, "cuda12"),
        ("No devices were found", 6, ""),
    ],
)
def test_environment_script_selects_cuda_by_driver_and_gpu(nvidia_smi, output, exit_code, extra):
    nvidia_smi(output, exit_code)
    script = Path(__file__).parents[2] / "scripts" / "environment.sh"
    command = ["bash", "-euo", "pipefail", "-c", f"source '{script}'; cuda_extra"]
    assert subprocess.check_output(command, text=True).strip() == extra


@pytest.mark.parametrize(
    ("output", "exit_code", "installed", "message"),
    [
        (H100, 0, [], "no CUDA plug-in; run `pip install 'mjx-rwtq[cuda13]'`"),
        ("NVIDIA A100, 535.104.05, 8.0", 0, [], "mjx-rwtq[cuda12]"),
        ("Tesla V100, 580.65.06, 7.0", 0, [13], "cannot run JAX's CUDA 13 build"),
        ("NVIDIA A100, 515.65, 8.0", 0, [12], "upgrade it to 525"),
        ('Field "compute_cap" is not a valid field to query.', 2, [12], "upgrade it to 525"),
        ("Tesla K80, 525.1, 3.7", 0, [12], "use a GPU of compute capability 7.5"),
        ("Tesla V100, 580.65.06, 7.0", 0, [], "kernel needs compute capability 7.5, but found 7.0"),
        (VERSION_MISMATCH, 18, [13], "restart the machine"),
        (H100, 0, [13], "JAX could not initialize NVIDIA H100"),
    ],
)
def test_diagnose_unused_gpu_gives_cause_and_fix(
    nvidia_smi, monkeypatch, output, exit_code, installed, message
):
    nvidia_smi(output, exit_code)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(nvidia, "get_installed_cuda_versions", lambda: installed)
    assert message in nvidia.diagnose_unused_gpu()


def test_select_names_compute_capability_of_kernel(monkeypatch):
    dynamics = make_builtin_backend("InvertedPendulum-v5").dynamics
    monkeypatch.setattr(hardware, "get_platform", lambda: "cuda")
    monkeypatch.setattr(hardware, "get_device", lambda: types.SimpleNamespace(compute_capability="7.0"))
    with pytest.raises(InputError, match=r"needs compute capability 7\.5, but found 7\.0"):
        selection.select_backend(dynamics, "fused", 1)
    assert f"sm_{10 * nvidia.MIN_KERNEL_CAPABILITY:.0f}" == GpuTarget.identity


def test_diagnose_unused_gpu_is_empty_without_devices(nvidia_smi):
    nvidia_smi("No devices were found", 6)
    assert nvidia.diagnose_unused_gpu() == ""


@pytest.mark.slow
@pytest.mark.skipif(bool(nvidia.get_visible_gpus()), reason="JAX would find this machine's real GPU")
@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({}, "NVIDIA H100"),
        ({"JAX_PLATFORMS": "cuda"}, "NVIDIA H100"),
        # These pass the GPU check, and fail on --devices.
        ({"JAX_PLATFORMS": "cpu"}, "JAX sees 1"),
        ({"CUDA_VISIBLE_DEVICES": ""}, "JAX sees 1"),
    ],
)
def test_train_uses_cpu_on_gpu_machine_only_if_requested(nvidia_smi, tmp_path, variables, message):
    nvidia_smi(H100)
    unset = {"JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES"}
    environment = {name: value for name, value in os.environ.items() if name not in unset} | variables
    command = [*COMMAND, "train", *format_flags(SMALL), "--devices", "2", "--run", tmp_path / "run"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 2 and message in result.stderr.splitlines()[-1]
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "user_variables", [{}, {"XLA_CLIENT_MEM_FRACTION": "0.5"}, {"CUDA_CACHE_MAXSIZE": "7"}]
)
def test_environment_defaults_keep_user_values(monkeypatch, user_variables):
    monkeypatch.setattr(os, "environ", dict(user_variables))
    nvidia.set_environment_defaults()
    assert user_variables.items() <= os.environ.items() and "CUDA_CACHE_MAXSIZE" in os.environ
    allocates_on_demand = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") == "false"
    assert allocates_on_demand == ("XLA_CLIENT_MEM_FRACTION" not in user_variables)


class FakeDriver:
    """Reports two GPUs, each with 1,000 free bytes."""

    def __getattr__(self, name):
        return lambda *_: 0

    def cuDeviceGetCount(self, count):
        count._obj.value = 2

    def cuDeviceGet(self, handle, ordinal):
        handle._obj.value = ordinal

    def cuDeviceGetUuid_v2(self, uuid, handle):
        uuid.raw = bytes([handle.value]) * 16

    def cuMemGetInfo_v2(self, free, total):
        free._obj.value = 1000


@pytest.mark.parametrize(("limit", "expected"), [(10_000, 1200), (900, 800)])
def test_allocatable_bytes_respect_pool_limit_and_other_processes(monkeypatch, limit, expected):
    monkeypatch.setattr(ctypes, "CDLL", lambda _: FakeDriver())
    monkeypatch.setattr(hardware, "get_platform", lambda: "cuda")
    stats = {"bytes_limit": limit, "bytes_in_use": 100, "pool_bytes": 300}
    assert (
        hardware.get_allocatable_bytes(types.SimpleNamespace(memory_stats=lambda: stats, local_hardware_id=1))
        == expected
    )
    assert nvidia.get_visible_gpus() == ["00" * 16, "01" * 16]


@pytest.mark.parametrize(
    ("gpus_by_process", "expected"),
    [
        ("abcd efgh", [[0, 1, 2, 3]] * 2),  # One process on each node.
        ("abcd abcd", [[0, 1], [2, 3]]),
        ("ab cd ab cd", [[0], [0], [1], [1]]),
        ("a b", [[0], [0]]),  # The scheduler has assigned the GPUs already.
        ("abcd ef", [[0, 1], [0, 1]]),
    ],
)
def test_gpu_assignment_splits_shared_gpus(gpus_by_process, expected):
    gpus_by_process = [list(gpus) for gpus in gpus_by_process.split()]
    assert [list(processes.assign_gpus(gpus_by_process, k)) for k in range(len(gpus_by_process))] == expected


def test_gpu_assignment_rejects_more_processes_than_gpus():
    with pytest.raises(InputError, match="one of 2 that see 1 GPUs"):
        processes.assign_gpus([["a"], ["a"]], 0)
