"""Compares the CPU's network kernels with the same `Mlp` on XLA, and tests when they are selected."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mjx_rwtq.compiler.codegen.cpu import CpuTarget
from mjx_rwtq.networks.kernels import cpu_kernels, dispatch
from mjx_rwtq.networks.mlp import Mlp
from mjx_rwtq.networks.network import Network
from mjx_rwtq.runtime import hardware
from network_cases import (
    SHAPES,
    compute_outputs,
    compute_relative_errors,
    compute_results,
    compute_rounded_results,
    make_case,
)

CASES = [pytest.param(shape, marks=[pytest.mark.slow] if shape == "odd sizes" else []) for shape in SHAPES]


@pytest.mark.parametrize("shape", CASES)
def test_cpu_kernels_match_xla(shape):
    mlp, *arguments = make_case(*SHAPES[shape])
    fused = compute_results(mlp, *arguments, fused=True)
    assert max(compute_relative_errors(fused, compute_results(mlp, *arguments))) < 1e-5


@pytest.mark.skipif(not CpuTarget().features.get("avx512bf16"), reason="this CPU has no bfloat16")
@pytest.mark.parametrize("shape", SHAPES)
def test_cpu_bfloat16_rounds_only_operands(shape):
    mlp, *arguments = make_case(*SHAPES[shape])
    expected = compute_rounded_results(7, mlp, *arguments)
    output_error, *grad_errors = compute_relative_errors(
        compute_results(mlp.clone(dtype=jnp.bfloat16), *arguments, fused=True), expected
    )
    assert output_error < 1e-4 and 0 < max(grad_errors) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("argnum", [0, 1, 2], ids=["params", "first input", "second input"])
def test_cpu_kernels_match_xla_for_single_gradient(argnum):
    mlp, *arguments = make_case(*SHAPES["critics"])
    fused = compute_results(mlp, *arguments, argnum, fused=True)
    assert max(compute_relative_errors(fused, compute_results(mlp, *arguments, argnum))) < 1e-5


def test_cpu_kernels_without_avx512_match_xla_in_float32(monkeypatch):
    target = CpuTarget()
    target.group_size = 8
    target.features.update({name: False for name in target.features if name.startswith("avx512")})
    monkeypatch.setattr(cpu_kernels, "_get_target", lambda: target)
    mlp, *arguments = make_case(*SHAPES["odd sizes"])
    fused = compute_results(mlp.clone(dtype=jnp.bfloat16), *arguments, fused=True)
    assert max(compute_relative_errors(fused, compute_results(mlp, *arguments))) < 1e-5


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_cpu_kernels_confine_nan_to_its_row(dtype):
    mlp, params, inputs = make_case(*SHAPES["critics"])
    inputs[0][5, 3] = np.nan
    outputs = compute_outputs(mlp.clone(dtype=dtype), params, inputs, fused=True)
    assert (np.isnan(outputs[..., 0]) == (np.arange(64) == 5)).all()


def test_network_truncates_input_with_any_batch_shape():
    network = Network("actor", Mlp((16,), 2), 3, 2)
    x = np.random.default_rng(0).normal(size=(2, 7, 5)).astype("f")
    params = network.create(jax.random.key(0))
    for actual in network(params, x), jax.vmap(network, (None, 0))(params, x):
        np.testing.assert_allclose(actual, network.module.apply({"params": params}, x[..., :3]), atol=1e-5)


class ResidualMlp(Mlp):
    def __call__(self, x):
        return super().__call__(x) + x[:, :2]


class ClippedMlp(Mlp):
    """Differs from `Mlp` only on extreme inputs, so a numerical comparison would not detect it."""

    def __call__(self, x):
        return super().__call__(jnp.clip(x, -1e6, 1e6))


def uses_kernels(module):
    network = Network("actor", module, 5, 2)
    params = jax.eval_shape(network.create, jax.random.key(0))
    is_fused = "ffi_call" in str(jax.make_jaxpr(network)(params, np.ones((4, 5), "f")))
    assert is_fused != bool(network.xla_reason)
    return is_fused


@pytest.mark.parametrize(
    ("module", "is_fused"),
    [
        (Mlp((16,), 2), True),
        (nn.Sequential([nn.Dense(16), nn.relu, nn.Dense(2)]), True),
        (Mlp((513,), 2), False),
        (Mlp((16,), 2, activation="tanh"), False),
        (ResidualMlp((16,), 2), False),
        (ClippedMlp((16,), 2), False),
        (nn.Sequential([nn.Dense(16), nn.leaky_relu, nn.Dense(2)]), False),
        (nn.Sequential([nn.Dense(16), nn.relu, nn.Dropout(0.1), nn.Dense(2)]), False),
    ],
    ids=["built-in", "sequential", "wide", "tanh", "residual", "clipped", "leaky", "dropout"],
)
def test_network_uses_kernels_only_for_relu_mlps(module, is_fused):
    assert uses_kernels(module) == is_fused


def test_network_skips_incorrect_or_disabled_kernels(monkeypatch):
    monkeypatch.setattr(hardware, "_fallbacks", {})
    with monkeypatch.context() as patch:
        patch.setenv("MJX_RWTQ_WITHOUT", "network-kernels")
        assert not uses_kernels(Mlp((16,), 2))
    monkeypatch.setattr(dispatch, "_compare_with_numpy", dispatch._compare_with_numpy.__wrapped__)
    monkeypatch.setattr(cpu_kernels, "_pad_batch", lambda layout, batch: 1.1 * batch)
    assert not uses_kernels(Mlp((16,), 2))
    assert "has an error of" in hardware.get_fallbacks()["network-kernels"]
