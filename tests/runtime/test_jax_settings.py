"""The calling program's JAX configuration does not affect results, and is preserved."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import mjx_rwtq
from support import SMALL, write_cart

PROGRAM = """
import sys, jax, mjx_rwtq
task, settings = sys.argv[1], eval(sys.argv[2])
with jax.default_device("cpu"):
    assert mjx_rwtq.check(task, num_envs=16)["matches_mujoco"]
    result = mjx_rwtq.train(**settings | {"task": task}, run="run")
    assert mjx_rwtq.evaluate("run", episodes=2, sim="both")["gap"] < 0.01
    assert mjx_rwtq.play("run", "cart.html")["length"] == 30
assert jax.numpy.zeros(1).dtype == "float64"
"""


@pytest.mark.slow
def test_api_works_with_x64_enabled(tmp_path):
    command = [sys.executable, "-c", PROGRAM, write_cart(tmp_path), repr(SMALL)]
    result = subprocess.run(
        command, env=os.environ | {"JAX_ENABLE_X64": "1"}, cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_vector_env_ignores_later_jax_config_changes(tmp_path):
    def collect_rollout():
        envs.reset(seed=0)
        envs.set_state(*envs.get_state())
        return [envs.step(np.ones((2, 1)))[0] for _ in range(35)]

    enable_x64_edit = "import numpy as np", "import numpy as np\njax.config.update('jax_enable_x64', True)"
    envs = mjx_rwtq.make_vec(write_cart(tmp_path, enable_x64_edit), 2)
    assert not jax.config.jax_enable_x64
    with jax.enable_x64(True), jax.default_prng_impl("rbg"), jax.numpy_rank_promotion("raise"):
        actual = collect_rollout()
    np.testing.assert_array_equal(actual, collect_rollout(), strict=True)


@pytest.mark.parametrize("imports", ["jax, mjx_rwtq", "mjx_rwtq"])
def test_jax_defaults_add_cpu_to_gpu_only_platforms(imports):
    program = (
        f"import {imports}; from mjx_rwtq.runtime.jax_settings import use_jax_defaults\n"
        "with use_jax_defaults(): import jax; print(jax.config.jax_platforms)"
    )
    environment = os.environ | {"JAX_PLATFORMS": "cuda"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment) == b"cuda,cpu\n"
