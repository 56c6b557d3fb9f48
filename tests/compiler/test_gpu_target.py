"""The parts of the NVIDIA target that can be tested without a GPU."""

import dataclasses
import subprocess
import types

import jax
import jax.numpy as jnp
import pytest
from jax.interpreters import mlir

import rwtq_envs
from kernel_checks import disable_fast_math
from mjx_rwtq.compiler import Kernel
from mjx_rwtq.runtime import hardware
from mjx_rwtq.sim.backends import batching, selection
from mjx_rwtq.sim.backends.mjx_engine import make_kernel_engine
from mjx_rwtq.sim.dynamics import Dynamics
from mjx_rwtq.training.executor import make_executor
from mjx_rwtq.training.loops import make_loop
from mjx_rwtq.training.sharding import make_mesh
from ptxas import find_ptxas
from support import make_builtin_backend, make_settings


@pytest.fixture(scope="module")
def cheetah():
    return batching.make_fused_backend(
        Dynamics(rwtq_envs.load("HalfCheetah-v5"), engine=make_kernel_engine), "cuda"
    )


@pytest.mark.slow
@pytest.mark.skipif(not find_ptxas(), reason="needs ptxas: pip install nvidia-cuda-nvcc")
def test_ptxas_assembles_step_and_reset_kernels(cheetah, tmp_path):
    for kernel in cheetah.start, cheetah.step:
        (tmp_path / "kernel.ptx").write_bytes(kernel.code)
        subprocess.run(
            [find_ptxas(), "-arch=sm_90", "kernel.ptx", "-o", "kernel.cubin"], cwd=tmp_path, check=True
        )
        assert (tmp_path / "kernel.cubin").read_bytes().startswith(b"\x7fELF")
        assert b".extern" not in kernel.code


def test_exact_arithmetic_needs_no_external_library(tmp_path):
    def reward(x, key):
        integers = x.astype(jnp.int8) // x.astype(jnp.uint16) + jax.random.permutation(key, 3)
        return (
            jnp.maximum(jnp.sin(x), x % x[0]),
            jnp.linalg.solve(jnp.vander(x), x.astype(jnp.bfloat16)),
            integers,
        )

    code = Kernel(disable_fast_math(reward), jnp.zeros(3), jax.random.key(0), platform="cuda").code
    assert b".extern" not in code
    if find_ptxas():
        (tmp_path / "kernel.ptx").write_bytes(code)
        subprocess.run([find_ptxas(), "-arch=sm_75", "kernel.ptx"], cwd=tmp_path, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [1, 5])
def test_chunk_lowers_to_one_launch_for_all_seeds(cheetah, seeds, monkeypatch):
    monkeypatch.setattr(hardware, "get_platform", lambda: "cuda")
    monkeypatch.setattr(hardware, "try_enable_optimization", lambda *_: False)
    settings = make_settings("HalfCheetah-v5", "gpu", seeds=seeds)
    program = make_executor(make_loop(settings, cheetah), make_mesh(settings, 1))
    text = program.trace_chunk().lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("__gpu$xla.gpu.ptx") == 4  # Step and reset, during and after the warmup.
    assert text.count(f"grid_x={seeds * 1024 // 32},") == 4
    assert "callback" not in text
    assert "bf16" in text


@pytest.mark.slow
def test_launch_config_parses_as_mlir_dictionary(cheetah):
    """XLA parses the configuration as an MLIR dictionary, so the PTX in it must be escaped."""
    keys = jax.ShapeDtypeStruct((40, 2), jnp.uint32)
    snapshots = jax.eval_shape(jax.vmap(cheetah.dynamics.task.reset), keys)
    (launch,) = [
        e
        for e in jax.jit(cheetah.start._run_batch).trace(snapshots).jaxpr.eqns
        if e.primitive.name == "ffi_call"
    ]
    with mlir.make_ir_context():
        config = mlir.ir.DictAttr(mlir.ir.Attribute.parse(launch.params["legacy_backend_config"]))
        assert config["kernel_data"].value.encode() == cheetah.start.code
        assert f".entry {config['name'].value}(".encode() in cheetah.start.code
        assert (config["grid_x"].value, config["block_x"].value) == (2, 32)


@pytest.mark.parametrize(("batch_size", "block_count"), [(1, 1), (1024, 32), (1030, 33), (10**4, 313)])
def test_launch_pads_batch_to_full_warps(batch_size, block_count):
    kernel = Kernel(jnp.negative, jnp.zeros(3), platform="cuda")
    text = jax.jit(kernel).trace(jnp.zeros((batch_size, 3))).lower(lowering_platforms=("cuda",)).as_text()
    assert f"grid_x={block_count},grid_y=1,grid_z=1,block_x=32," in text


@pytest.mark.slow
@pytest.mark.parametrize("is_correct", [True, False])
def test_selection_uses_gpu_kernel_only_if_it_is_correct(is_correct, monkeypatch):
    correct = make_builtin_backend("InvertedPendulum-v5")
    broken = dataclasses.replace(correct, step=lambda state, action: correct.step(state, -action))
    monkeypatch.setattr(batching, "make_fused_backend", lambda *_, **__: correct if is_correct else broken)
    monkeypatch.setattr(hardware, "get_platform", lambda: "cuda")
    device = types.SimpleNamespace(core_count=132, device_kind="mock", client=jax.devices()[0].client)
    monkeypatch.setattr(hardware, "get_device", lambda: device)
    monkeypatch.setattr(hardware, "_fallbacks", {})
    selected = selection.select_backend(correct.dynamics, "auto", num_envs=8)
    assert selected is correct if is_correct else selected.name == "jax"
    assert ("differs" in selected.fallback_reason) != is_correct
