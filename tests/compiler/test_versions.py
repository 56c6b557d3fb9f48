"""Private interfaces are used only with tested versions of JAX, MJX and XLA's FFI."""

import tomllib
from pathlib import Path

import jax
import numpy as np
import pytest
from packaging.requirements import Requirement

from mjx_rwtq import InputError
from mjx_rwtq.compiler import Kernel, UnsupportedError
from mjx_rwtq.compiler.codegen import cpu
from mjx_rwtq.config.placement import Placement
from mjx_rwtq.runtime import hardware, jax_internals
from mjx_rwtq.sim import mjx_internals
from mjx_rwtq.training import processes

X = np.ones(2, np.float32)


@pytest.mark.parametrize(
    ("name", "tested_series"),
    [("jax", jax_internals.TESTED_JAX_VERSIONS), ("mujoco-mjx", (mjx_internals.TESTED_VERSION,))],
)
def test_dependencies_allow_exactly_the_tested_versions(name, tested_series):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (allowed,) = (
        requirement.specifier
        for requirement in map(Requirement, project["dependencies"])
        if requirement.name == name
    )
    series = (f"{major}.{minor}" for major in range(6) for minor in range(30))
    assert tuple(version for version in series if f"{version}.9" in allowed) == tested_series


def test_untested_jax_disables_kernels_optimizations_and_multiprocessing(monkeypatch):
    monkeypatch.setattr(jax, "__version__", "0.100.0")
    monkeypatch.setattr(hardware, "_fallbacks", {})
    monkeypatch.setattr(processes, "_connect_to_coordinator", pytest.fail)
    with pytest.raises(UnsupportedError, match=r"JAX 0\.100\.0 is untested"):
        Kernel(abs, X, platform="cpu")
    assert not hardware.try_enable_optimization("network-kernels", pytest.fail)
    assert "is untested" in hardware.get_fallbacks()["network-kernels"]
    assert jax_internals.import_private_module("compilation_cache") is None
    with pytest.raises(InputError, match="only in one process"):
        processes.join_cluster(Placement(distributed=True))


def test_disable_variable_accepts_removed_optimizations_and_rejects_unknown_ones(monkeypatch):
    monkeypatch.setenv("MJX_RWTQ_WITHOUT", "cuda-graph,narrow-warps")
    assert hardware.try_enable_optimization("network-kernels", lambda: "")
    monkeypatch.setenv("MJX_RWTQ_WITHOUT", "network-kernel")
    with pytest.raises(InputError, match="network-kernels"):
        hardware.try_enable_optimization("network-kernels", lambda: "")


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ("ptr null, i32 0, i32 3 }", "ptr null, i32 7, i32 3 }", "API version"),
        ("icmp eq i32 %major, 0", "icmp eq i32 %major, 7", "does not support this XLA FFI version"),
        ("[18 x ptr]", "[99 x ptr]", "does not support this XLA FFI version"),
        ("%Buffers, %Buffers }", "%Buffers, %Buffers, [99 x ptr] }", "does not support this XLA FFI version"),
    ],
)
def test_ffi_handler_raises_on_abi_mismatch(monkeypatch, original, replacement, message):
    monkeypatch.setattr(cpu, "HANDLER_SOURCE", cpu.HANDLER_SOURCE.replace(original, replacement))
    inputs = jax.numpy.ones((3, 2))
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        # The constant makes the kernel's name unique, because XLA never unregisters a handler.
        Kernel(lambda x: x + float(sum(replacement.encode())), X, platform="cpu")(inputs).block_until_ready()
