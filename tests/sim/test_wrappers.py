"""`make_vec` against Gymnasium's vector environment, `make_env`, and `make_sb3` on a stub base class."""

import ctypes.util
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import mjx_rwtq
from mjx_rwtq import InputError
from mjx_rwtq.evaluation.evaluator import make_evaluator
from mjx_rwtq.runtime import hardware
from mjx_rwtq.sim.backends import batching
from mjx_rwtq.sim.dynamics import Dynamics
from mjx_rwtq.user_code.source import TaskSource
from support import Slider

DOCS_PATH = Path(__file__).parents[2] / "docs" / "other-trainers.md"
SB3_MODULE = "mjx_rwtq.sim.wrappers.sb3_env"


def assert_trees_close(actual, expected, path=""):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for name in expected:
            assert_trees_close(actual[name], expected[name], f"{path} {name}")
    elif isinstance(expected, tuple) or getattr(expected, "dtype", None) == np.dtype(object):
        for index, (actual_item, expected_item) in enumerate(zip(actual, expected, strict=True)):
            assert_trees_close(actual_item, expected_item, f"{path} {index}")
    elif expected is None:
        assert actual is None, path
    else:
        np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4, err_msg=path)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_autoreset_mode_matches_gymnasium(mode):
    """Without reset noise, the initial states are equal. One hopper times out, and two terminate."""
    options = {"reset_noise_scale": 0.0, "max_episode_steps": 16}
    envs = mjx_rwtq.make_vec("Hopper-v5", 3, "mujoco", autoreset_mode=mode.value, **options)
    reference = gymnasium.make_vec("Hopper-v5", 3, "sync", {"autoreset_mode": mode}, **options)
    assert envs.metadata["autoreset_mode"] is mode
    assert_trees_close(envs.reset(seed=0), reference.reset(seed=0))
    actions, end_counts = np.float32([[0], [-1], [-0.5]]).repeat(3, axis=1), np.zeros(2)
    for _ in range(40):
        step = reference.step(actions)
        assert_trees_close(envs.step(actions), step)
        end_counts += step[2].any(), step[3].any()
        if mode == AutoresetMode.DISABLED and (done := step[2] | step[3]).any():
            with pytest.raises(gymnasium.error.ResetNeeded):
                envs.step(actions)
            assert_trees_close(
                *(vector_env.reset(options={"reset_mask": done}) for vector_env in (envs, reference))
            )
    assert end_counts.all()


@pytest.mark.slow
def test_seed_list_determines_each_initial_state():
    envs = mjx_rwtq.make_vec("InvertedPendulum-v5", 3)
    first, second = envs.reset(seed=[1, 2, 2])[0], envs.reset(seed=[2, None, 1])[0]
    assert (first[1] == first[2]).all() and (first[[1, 0]] == second[[0, 2]]).all()
    assert (second[1] != first).all()
    for seed, message in ([1, 2], r"num_envs \(3\)"), (-1, "non-negative"), ([1, 2, "3"], "integer"):
        with pytest.raises(InputError, match=message):
            envs.reset(seed=seed)


@pytest.mark.parametrize(("name", "value"), [("autoreset_mode", "same_step"), ("render_mode", "rgb")])
def test_make_vec_suggests_nearest_mode(name, value):
    with pytest.raises(InputError, match=r"did you mean '(SameStep|rgb_array)'"):
        mjx_rwtq.make_vec("InvertedPendulum-v5", **{name: value})


@pytest.mark.parametrize(
    ("camera_options", "message"),
    [
        ({"width": 0}, "width must be"),
        ({"camera_id": 7}, "camera_id must be"),
        ({"camera_name": "trak"}, "did you mean 'track'"),
        ({"camera_id": 0, "camera_name": "track"}, "remove one"),
    ],
)
def test_make_vec_rejects_invalid_camera_option(camera_options, message):
    with pytest.raises(InputError, match=message):
        mjx_rwtq.make_vec("Hopper-v5", render_mode="rgb_array", **camera_options)


@pytest.mark.slow
@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs OSMesa")
def test_render_matches_gymnasium():
    script = """
import gymnasium, mjx_rwtq, numpy as np
options = {"render_mode": "rgb_array", "width": 64, "height": 48}
envs = mjx_rwtq.make_vec("InvertedPendulum-v5", 2, **options)
reference = gymnasium.make("InvertedPendulum-v5", **options)
envs.reset(seed=0), reference.reset(seed=0)
qpos = np.array([[0.5, 0.5], [-0.5, 0]])
envs.set_state(qpos, 0 * qpos), reference.unwrapped.set_state(qpos[0], 0 * qpos[0])
first, second = envs.render()
assert (first == reference.render()).all() and (first != second).any()
envs.close(), reference.close()
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"MUJOCO_GL": "osmesa"}, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
def test_jax_env_autoresets_and_keeps_final_observation(x64):
    env = mjx_rwtq.make_env(Slider, 2)

    def step(state, _):
        state = env.step(state, jnp.zeros((2, 1)))
        return state, (state, state.pipeline_state.env_state.world.motion.qpos)

    with jax.enable_x64(x64):
        rollout = jax.jit(lambda key: jax.lax.scan(step, env.reset(key), length=9)[1])
        states, positions = rollout(jax.random.key(0))
    states, positions = jax.device_get((states, positions))
    assert states.obs[:4, 0, 0].tolist() == [1, 2, 0, 1]
    assert states.info["final_obs"][:4, 0, 0].tolist() == [1, 2, 3, 1]
    assert states.done[:4, 0].tolist() == states.info["truncation"][:4, 0].tolist() == [0, 0, 1, 0]
    assert states.info["episode_metrics"]["sum_reward"][:4, 0].tolist() == [1, 2, 3, 1]
    assert len(np.unique(positions[2::3])) == 6


@pytest.mark.slow
def test_jax_env_rescales_actions_and_separates_termination_from_truncation():
    env = mjx_rwtq.make_env("InvertedPendulum-v5", 2)
    state = rescaled_state = env.reset(jax.random.PRNGKey(0))
    while not state.done.any():
        state, rescaled_state = (
            env.step(state, np.full((2, 1), 3.0)),
            env.rescaled().step(rescaled_state, np.ones((2, 1))),
        )
    assert (state.info["final_obs"] == rescaled_state.info["final_obs"]).all()
    assert not state.info["truncation"].any()
    assert (state.metrics["reward_survive"] == state.reward).all()
    with pytest.raises(InputError, match=r"shape \(2, 1\)"):
        env.step(state, np.zeros(2))
    with pytest.raises(InputError, match="takes a key"):
        env.reset(0)


@pytest.mark.slow
def test_docs_examples_run_and_brax_ppo_learns(monkeypatch):
    monkeypatch.setattr(jax, "device_put_replicated", None, raising=False)  # Undoes the docs' patch.
    namespace = {}
    for code in re.findall(r"```python\n(.*?)```", DOCS_PATH.read_text(), re.DOTALL):
        if "stable_baselines3" not in code:
            exec(code, namespace)
    assert namespace["rewards"].shape == (100, 64)
    assert namespace["metrics"]["eval/episode_reward"] > 150  # At most 200; a random policy gets 10.


class StubVecEnv:
    """The inherited part of Stable-Baselines3's `VecEnv`, which cannot be imported without PyTorch."""

    def __init__(self, num_envs, observation_space, action_space):
        self.num_envs, self.metadata = num_envs, {}
        self._reset_seeds()

    def _reset_seeds(self):
        self._seeds = [None] * self.num_envs

    def _reset_options(self):
        pass


def test_sb3_env_reports_episode_ends(monkeypatch):
    monkeypatch.setitem(sys.modules, "stable_baselines3.common.vec_env", SimpleNamespace(VecEnv=StubVecEnv))
    sys.modules.pop(SB3_MODULE, None)
    envs = mjx_rwtq.make_sb3("InvertedPendulum-v5", 2, "mujoco", max_episode_steps=5, reset_noise_scale=0)
    del sys.modules[SB3_MODULE]  # So that a test with the library gets the real base class.
    assert not envs.reset().any()
    final_infos = {}
    for _ in range(5):  # The first environment times out, and the second terminates.
        envs.step_async(np.float32([[0], [3]]))
        observations, rewards, dones, infos = envs.step_wait()
        assert [info["reward_survive"] for info in infos] == rewards.tolist()
        assert ["terminal_observation" in info for info in infos] == dones.tolist()
        assert not observations[dones].any()
        final_infos |= {index: infos[index] for index in np.flatnonzero(dones)}
    assert [final_infos[index]["TimeLimit.truncated"] for index in range(2)] == [True, False]
    assert abs(final_infos[1]["terminal_observation"][1]) > 0.2


def test_make_sb3_gives_install_hint_without_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "stable_baselines3.common.vec_env", None)
    monkeypatch.delitem(sys.modules, SB3_MODULE, raising=False)
    with pytest.raises(InputError, match="pip install stable-baselines3"):
        mjx_rwtq.make_sb3("InvertedPendulum-v5")


def test_make_sb3_rejects_autoreset_mode():
    with pytest.raises(InputError, match="remove autoreset_mode"):
        mjx_rwtq.make_sb3("InvertedPendulum-v5", autoreset_mode="NextStep")


def test_brax_environment_loads_without_private_registry(monkeypatch):
    import brax
    from brax import envs

    monkeypatch.setattr(brax, "envs", SimpleNamespace(get_environment=envs.get_environment))
    assert TaskSource.from_name("brax:hopper", {"healthy_reward": 3}).task.env._healthy_reward == 3


def test_evaluator_reuses_training_backend_only_on_cpu(monkeypatch):
    source = TaskSource.from_name("brax:fast")
    training_backend = batching.make_jax_backend(Dynamics(source.task))
    assert make_evaluator(source, 1, 0, training_backend)._envs.physics == "jax"
    monkeypatch.setattr(hardware, "get_platform", lambda: "cpu" if jax.config.jax_default_device else "cuda")
    assert make_evaluator(source, 1, 0, training_backend)._envs.physics == "fused"
