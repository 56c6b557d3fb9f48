"""The Stable-Baselines3 adapter, compared with `DummyVecEnv` and trained with SB3's PPO.

PyTorch takes gigabytes, so no test script installs it. These tests run if the `sb3` extra is installed.
"""

import re
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import mjx_rwtq

pytest.importorskip("stable_baselines3")
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv


def assert_dicts_close(actual, expected):
    assert [row.keys() for row in actual] == [row.keys() for row in expected]
    for actual_row, expected_row in zip(actual, expected, strict=True):
        for name in expected_row:
            np.testing.assert_allclose(actual_row[name], expected_row[name], atol=1e-4, rtol=1e-4)


def test_make_sb3_matches_dummy_vec_env():
    options = {"reset_noise_scale": 0.0, "max_episode_steps": 16}
    envs = mjx_rwtq.make_sb3("Hopper-v5", 2, "mujoco", **options)
    reference = DummyVecEnv([lambda: gymnasium.make("Hopper-v5", **options)] * 2)
    np.testing.assert_allclose(envs.reset(), reference.reset())
    actions, truncation_flags = np.float32([[0, 0, 0], [-1, -1, -1]]), set()
    for _ in range(40):
        (*actual, actual_infos), (*expected, infos) = envs.step(actions), reference.step(actions)
        assert_dicts_close([dict(enumerate(actual)), *actual_infos], [dict(enumerate(expected)), *infos])
        assert_dicts_close(envs.reset_infos, reference.reset_infos)
        truncation_flags |= {info["TimeLimit.truncated"] for info in infos if "terminal_observation" in info}
    assert truncation_flags == {False, True}
    assert envs.get_attr("action_space", 1) == reference.get_attr("action_space", 1)


def test_make_sb3_seed_applies_to_next_reset():
    envs, observations = mjx_rwtq.make_sb3("InvertedPendulum-v5", 2), []
    for seed in 1, 2:
        envs.seed(seed)
        observations.append(envs.reset())
    assert (observations[0][1] == observations[1][0]).all() and (envs.reset() != observations[1]).all()


def test_documented_ppo_example_learns():
    page = (Path(__file__).parents[2] / "docs" / "other-trainers.md").read_text()
    (code,) = (
        block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "stable_baselines3" in block
    )
    namespace = {"mjx_rwtq": mjx_rwtq}
    exec(code, namespace)
    assert evaluate_policy(namespace["model"], namespace["envs"], 64)[0] > 150  # Random: 10. Maximum: 200.
