"""Compares the GPU's network kernels, emulated on the CPU, with the same `Mlp` on XLA."""

import functools
import operator
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import emulated_gpu
from mjx_rwtq.agents import make_agent
from mjx_rwtq.compiler.codegen import gpu
from mjx_rwtq.compiler.codegen.builder import Index
from mjx_rwtq.networks.kernels import dispatch, gpu_block, gpu_kernels
from mjx_rwtq.networks.kernels.base import KernelSpec
from mjx_rwtq.networks.kernels.gpu_builder import SimtBuilder
from mjx_rwtq.replay import Batch
from mjx_rwtq.runtime import hardware
from network_cases import (
    SHAPES,
    compute_outputs,
    compute_relative_errors,
    compute_results,
    compute_rounded_results,
    make_case,
)
from ptxas import find_ptxas
from support import make_settings, make_spaces

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the emulator needs glibc's ucontext")

GPU_SHAPES = {
    "critics": SHAPES["critics"],
    "odd sizes": SHAPES["odd sizes"],
    "no norm": SHAPES["no norm"],
    "long batch": (1, 600, (2, 2), (8,), 1, False),
    "wide": (1, 20, (17, 6), (256, 128), 32, True),
    "widest": (1, 3, (270, 17), (512,), 70, True),
}
SPEC = KernelSpec((5, 2), (16, 3), norm_epsilon=1e-5, is_bfloat16=True, ensemble_size=2, batch_size=9)


@pytest.fixture
def emulated_kernels(monkeypatch):
    monkeypatch.setattr(gpu_kernels, "launch_kernel", emulated_gpu.launch_kernel)
    monkeypatch.setattr(dispatch, "select_kernels", lambda spec: gpu_kernels)


@pytest.fixture
def emulated_device(monkeypatch):
    device = types.SimpleNamespace(compute_capability="9.0")
    monkeypatch.setattr(gpu_kernels, "launch_kernel", emulated_gpu.launch_kernel)
    monkeypatch.setattr(hardware, "get_device", lambda: device)
    monkeypatch.setattr(hardware, "get_platform", lambda: "cuda")
    monkeypatch.setattr(hardware, "_fallbacks", {})
    return device


@pytest.fixture
def untested_device(emulated_device, monkeypatch):
    """Target an emulated GPU whose self-test runs again, and is forgotten afterward."""
    monkeypatch.setattr(dispatch, "_compare_with_numpy", dispatch._compare_with_numpy.__wrapped__)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "bits", "tolerance", "multiprocessor_count"),
    [(jnp.bfloat16, 7, 0.02, 0), (jnp.float32, 10, 0.003, 132)],
    ids=["bfloat16, large blocks", "float32, small blocks"],
)
@pytest.mark.parametrize("shape", GPU_SHAPES)
def test_gpu_kernels_round_only_operands(
    emulated_kernels, monkeypatch, shape, dtype, bits, tolerance, multiprocessor_count
):
    monkeypatch.setattr(gpu_block, "_MULTIPROCESSOR_COUNT", multiprocessor_count)
    mlp, *arguments = make_case(*GPU_SHAPES[shape])
    actual = compute_results(mlp.clone(dtype=dtype), *arguments, fused=True)
    output_error, *grad_errors = compute_relative_errors(
        actual, compute_rounded_results(bits, mlp, *arguments)
    )
    assert output_error < 1e-3 and max(grad_errors) < tolerance


@pytest.mark.slow
@pytest.mark.parametrize("argnum", [0, 1, 2], ids=["params", "first input", "second input"])
def test_gpu_kernels_match_xla_for_single_gradient(emulated_kernels, argnum):
    mlp, *arguments = make_case(*SHAPES["critics"])
    actual = compute_results(mlp, *arguments, argnum, fused=True)
    assert max(compute_relative_errors(actual, compute_rounded_results(10, mlp, *arguments, argnum))) < 0.003


def test_gpu_kernels_under_vmap_use_three_launches_and_are_bit_identical(emulated_kernels, monkeypatch):
    mlp, params, inputs = make_case(6, 80, *SHAPES["critics"][2:])
    seeds = jax.tree.map(lambda x: x.reshape(2, -1, *x.shape[1:]), (params, inputs))

    def run_seed(params, inputs):
        return compute_results(mlp.clone(dtype=jnp.bfloat16), params, inputs, fused=True)

    per_seed = [run_seed(*jax.tree.map(lambda x, k=k: x[k], seeds)) for k in range(2)]
    monkeypatch.setattr(gpu_block, "_MULTIPROCESSOR_COUNT", 0)  # A larger ensemble gets larger blocks.
    assert str(jax.make_jaxpr(jax.vmap(run_seed))(*seeds)).count("pure_callback") == 3
    for actual, *expected in zip(jax.vmap(run_seed)(*seeds), *per_seed, strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_gpu_kernels_confine_nan_to_its_row(emulated_kernels):
    mlp, params, inputs = make_case(*SHAPES["critics"])
    inputs[0][5, 3] = np.nan
    outputs = compute_outputs(mlp.clone(dtype=jnp.bfloat16), params, inputs, fused=True)
    assert (np.isnan(outputs[..., 0]) == (np.arange(64) == 5)).all()


def make_test_agent(settings, use_kernels):
    return make_agent(settings, make_spaces(5, 2), "" if use_kernels else "reference")


def test_optimizer_kernel_uses_one_launch_per_step_and_matches_xla(emulated_device):
    settings = make_settings(decay_steps=5, warmup_steps=0, update_ratio=1, weight_decay=0.3)
    rng, shapes = np.random.default_rng(0), {"kernel": (3, 701), "bias": (1024,), "odd": (7,), "log": ()}
    params, *gradients = (
        {name: rng.normal(size=(2, *shape)).astype("f") for name, shape in shapes.items()} for _ in range(4)
    )

    def train(use_kernels, params, gradients):
        adam = make_test_agent(settings, use_kernels).build_optimizer("critic", l2=0.1)
        trained, target = adam.init(params), params
        for gradient in gradients:
            trained, target = adam.step_with_target(trained, target, gradient)
        return trained, target

    fused, reference = (jax.jit(jax.vmap(functools.partial(train, flag))) for flag in (True, False))
    assert str(fused.trace(params, gradients).jaxpr).count("pure_callback") == 3
    assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6)
    jax.tree.map(assert_close, fused(params, gradients), reference(params, gradients))


def take_adam_step(apply_step, rates, params, gradient):
    """Take an AdamW step and update a target network, in a function that closes over `rates`."""
    learning_rate, beta2, weight_decay, tau = rates
    adam = optax.adamw(lambda count: learning_rate / (1 + count), b2=beta2, weight_decay=2 * weight_decay)

    def step(state, gradient):
        params, adam_state, target = state
        updates, adam_state = adam.update(gradient, adam_state, params)
        params = optax.apply_updates(params, updates)
        return params, adam_state, optax.incremental_update(params, target, tau)

    return apply_step(step, (params, adam.init(params), gradient), gradient)


@pytest.mark.parametrize(
    "axes_by_level",
    [[], [(0, 0)], [(None, 0)], [(0, None)], [(None, 0), (0, 0)], [(0, 0), (None, 0)]],
    ids=["no vmap", "batched", "shared", "only rates batched", "outer rates", "inner rates"],
)
def test_elementwise_step_closes_over_traced_scalars_in_one_launch(emulated_device, axes_by_level):
    """`axes_by_level` has the `vmap` axes of the rates and of the arrays, from the innermost `vmap`."""
    rng, rate_shape, array_shape = np.random.default_rng(0), (), ()
    fused = functools.partial(take_adam_step, dispatch.apply_elementwise_step)
    reference = functools.partial(take_adam_step, operator.call)
    for size, (rate_axis, array_axis) in enumerate(axes_by_level, start=2):
        fused, reference = (jax.vmap(f, (rate_axis, array_axis, array_axis)) for f in (fused, reference))
        rate_shape = rate_shape if rate_axis is None else (size, *rate_shape)
        array_shape = array_shape if array_axis is None else (size, *array_shape)
    rates = list(rng.uniform(0.1, 0.9, (4, *rate_shape)).astype("f"))
    arrays = [[rng.normal(size=array_shape + shape).astype("f") for shape in ((1030,), ())] for _ in range(2)]

    traced = jax.jit(fused).trace(rates, *arrays)
    assert str(traced.jaxpr).count("pure_callback") == 1 and not hardware.get_fallbacks()
    assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6)
    jax.tree.map(assert_close, traced.lower().compile()(rates, *arrays), jax.jit(reference)(rates, *arrays))


def test_elementwise_step_does_not_broadcast_shared_scalar(emulated_device):
    """A broadcast would be another launch."""

    def scale(rate, x):
        return dispatch.apply_elementwise_step(lambda state, _: rate * state, x, ())

    jaxpr = jax.make_jaxpr(jax.vmap(scale, (None, 0)))(np.float32(2), np.ones((3, 5), "f"))
    (call,) = (equation for equation in jaxpr.eqns if equation.primitive.name == "custom_vmap_call")
    assert [atom.aval.shape for atom in call.invars] == [(3, 5), ()]
    with pytest.raises(TypeError, match=r"32-bit scalar, not .*\[5\]"):
        jax.eval_shape(scale, np.ones(5, "f"), np.ones(5, "f"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides", [{"bins": 8}, {"preset": "paper"}, {"algo": "td3"}], ids=["default", "algorithm 1", "td3"]
)
def test_agent_update_gradients_match_xla(emulated_device, overrides):
    sizes = {"actor_layers": "16", "critic_layers": "16", "batch_size": 24, "precision": "float32"}
    settings, rng = make_settings(**sizes | overrides), np.random.default_rng(0)
    shape = settings.policy_delay, settings.batch_size
    batches = Batch(*(rng.uniform(size=shape + width).astype("f") for width in [(5,), (2,), (), (), (5,)]))

    def compute_adam_moments(use_kernels):
        agent, key = make_test_agent(settings, use_kernels), jax.random.key(0)
        learner, _ = jax.jit(lambda: agent.update(agent.init(key), batches, agent.make_draws(key)))()
        return jax.tree.leaves([learner.actor.optimizer[0].mu, learner.critic.optimizer[0].mu])

    actual, expected = compute_adam_moments(True), compute_adam_moments(False)
    assert not hardware.get_fallbacks()
    assert (
        0
        < max(
            compute_relative_errors(*([np.concatenate(leaves, axis=None)] for leaves in (actual, expected)))
        )
        < 0.01
    )


def test_select_kernels_works_inside_trace(untested_device):
    selected = []
    jax.eval_shape(lambda: selected.append(dispatch.select_kernels(SPEC)))
    assert selected == [gpu_kernels] and not hardware.get_fallbacks()


def test_self_test_detects_missing_barriers(untested_device, monkeypatch):
    monkeypatch.setattr(SimtBuilder, "emit_barrier", lambda ir: None)
    assert isinstance(dispatch.select_kernels(SPEC), str)
    assert "widths (7, 16, 3)" in hardware.get_fallbacks()["network-kernels"]


def test_emulator_detects_out_of_bounds_read(untested_device, monkeypatch):
    monkeypatch.setattr(Index, "clamp_to_range", lambda index, end: index)
    with pytest.raises(jax.errors.JaxRuntimeError, match="invalid accesses"):
        dispatch.verify_kernels(gpu_kernels, SPEC)


def test_select_kernels_rejects_old_gpu(emulated_device):
    emulated_device.compute_capability = "7.5"
    assert isinstance(dispatch.select_kernels(SPEC), str)


def test_select_kernels_respects_disable_variable(emulated_device, monkeypatch):
    monkeypatch.setenv("MJX_RWTQ_WITHOUT", "network-kernels")
    assert isinstance(dispatch.select_kernels(SPEC), str)


@pytest.mark.skipif(not find_ptxas(), reason="needs ptxas: pip install nvidia-cuda-nvcc")
@pytest.mark.parametrize("name", gpu_kernels.PASS_EMITTERS)
@pytest.mark.parametrize(("layer_widths", "is_bfloat16"), [((256, 256, 32), True), ((400, 300, 1), False)])
def test_gpu_kernels_assemble_without_spills(name, layer_widths, is_bfloat16, tmp_path):
    layout = gpu_block.GpuLayout(
        (17, 6), layer_widths, 1e-5, is_bfloat16, 3, 1024, needs_param_grads=True, input_grad_width=6
    )
    source = gpu_kernels.PASS_EMITTERS[name](layout).render_kernel()
    (tmp_path / "kernel.ptx").write_bytes(gpu.compile_ptx(source, f"sm_{gpu_kernels.MIN_ARCHITECTURE}"))
    command = [find_ptxas(), "-v", "-arch=sm_90", "kernel.ptx", "-o", "kernel.cubin"]
    report = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stderr
    assert " 0 bytes spill stores" in report
