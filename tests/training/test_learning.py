"""End-to-end training, evaluated in the original Gymnasium environments."""

import json
import os
import subprocess

import gymnasium
import pytest

import mjx_rwtq
from support import COMMAND, QUICK_TO_LEARN, SMALL, assert_same_state, format_flags


def train_optimized(**settings):
    """Train in a subprocess with XLA's backend optimizations, which other tests disable and users have."""
    command = [*COMMAND, "train", *format_flags(settings), "--json"]
    return json.loads(subprocess.check_output(command, env=os.environ | {"XLA_FLAGS": ""}))


@pytest.mark.slow
def test_default_settings_solve_inverted_pendulum(tmp_path):
    result = train_optimized(task="InvertedPendulum-v5", run=tmp_path / "run", eval_every="25k")
    assert result["physics"] == "fused"
    mjx_rwtq.export(result["run"], tmp_path / "policy.npz")
    policy, env = mjx_rwtq.load_policy(tmp_path / "policy.npz"), gymnasium.make("InvertedPendulum-v5")
    observation, _ = env.reset(seed=123)
    for _ in range(1000):
        observation, _, terminated, _, _ = env.step(policy(observation))
        assert not terminated

    evaluation = mjx_rwtq.evaluate(policy, episodes=3, sim="both")
    assert evaluation["mjx"]["returns"] == evaluation["mujoco"]["returns"] == [1000] * 3
    assert not evaluation["gap_flagged"]


@pytest.mark.slow
def test_default_settings_learn_half_cheetah(tmp_path):
    result = train_optimized(
        task="halfcheetah", run=tmp_path, steps="1M", target_return=3001, eval_episodes=2
    )
    assert result["best_return"] > 3000  # Random actions return about -280.
    assert mjx_rwtq.evaluate(tmp_path, episodes=2)["mean_return"] == pytest.approx(
        result["best_return"], rel=0.5
    )


@pytest.mark.slow
def test_optimized_program_learns_and_resumes_exactly(tmp_path):
    for run, steps in ("uninterrupted", 51_200), ("resumed", 25_600), ("resumed", 51_200):
        result = train_optimized(**SMALL | QUICK_TO_LEARN | {"steps": steps, "run": tmp_path / run})
    assert result["best_return"] > 100  # Zero actions return about 25.
    assert_same_state(tmp_path / "uninterrupted", tmp_path / "resumed")
