"""The Threefry kernel that replaces JAX's PRNG lowering on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mjx_rwtq.compiler import threefry
from mjx_rwtq.runtime import hardware
from mjx_rwtq.runtime.jax_settings import use_jax_defaults

KEYS = np.random.default_rng(0).integers(2**32, size=(11, 2), dtype=np.uint32)
SAMPLERS = {
    "one number": lambda key: jax.random.bits(key),
    "a matrix": lambda key: jax.random.bits(key, (7, 45)),
    "bytes": lambda key: jax.random.bits(key, (5,), jnp.uint8),
    "keys": lambda key: jax.random.split(key, 3),
    "a folded key": lambda key: jax.random.fold_in(key, 2**31 + 5),
    "in a loop": lambda key: jax.lax.fori_loop(0, 3, lambda k, key: jax.random.fold_in(key, k), key),
}


def lower_sampler(sampler):
    return jax.jit(jax.vmap(sampler)).lower(KEYS)


@pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
def test_threefry_kernel_matches_jax_and_applies_only_to_internal_programs(sampler):
    with use_jax_defaults():
        internal = lower_sampler(sampler)
    external = lower_sampler(sampler)
    assert "@fused_" in internal.as_text() and "@fused_" not in external.as_text()
    np.testing.assert_array_equal(internal.compile()(KEYS), external.compile()(KEYS))


def test_threefry_falls_back_if_self_test_fails(monkeypatch):
    monkeypatch.setattr(hardware, "_fallbacks", {})
    monkeypatch.setattr(threefry, "_run_self_test", threefry._run_self_test.__wrapped__)
    monkeypatch.setattr(threefry, "_EXPECTED_OUTPUT", [0, 0])
    with use_jax_defaults():
        assert "@fused_" not in lower_sampler(SAMPLERS["keys"]).as_text()
    assert hardware.get_fallbacks() == {"random-kernel": "the kernel's output differs from JAX's"}


def test_threefry_kernel_is_skipped_for_empty_sample_and_export():
    with use_jax_defaults():
        assert lower_sampler(lambda key: jax.random.bits(key, (0,))).compile()(KEYS).shape == (11, 0)
        exported = jax.export.export(jax.jit(jax.vmap(SAMPLERS["keys"])))(KEYS)
    assert "@fused_" not in exported.mlir_module()
