"""A diverged episode never increases a return, in evaluation or in training."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mjx_rwtq
from mjx_rwtq.evaluation.evaluator import (
    EvaluationResult,
    SequentialVectorEnv,
    evaluate_vector_env,
    make_gymnasium_env,
)
from mjx_rwtq.sim.backends import batching, selection
from mjx_rwtq.storage.run_directory import SeedDirectory
from mjx_rwtq.training.collector import Collector
from mjx_rwtq.training.recorder import Recorder
from support import Slider, make_settings

POLICY = mjx_rwtq.load_policy(Path(__file__).parents[1] / "fixtures/format-1/policy.npz")


class UnstableSlider(Slider):
    """An action above 0.5 makes the physics diverge."""

    episode_steps = 200

    def __init__(self, step_reward=-1.0):
        self.step_reward = step_reward

    def inputs(self, data, memory, action):
        return {"qfrc_applied": jnp.where(action > 0.5, 1e9, 0)}

    def reward(self, before, data, action):
        return self.step_reward


@pytest.mark.parametrize(("step_reward", "expected"), [(-1.0, -200), (1.0, 0)])
def test_evaluation_gives_diverged_episode_worst_case_return(step_reward, expected):
    envs = mjx_rwtq.make_vec(UnstableSlider, 2, "mujoco", step_reward=step_reward)
    for first_unstable_step in 0, 2:
        result = evaluate_vector_env(lambda steps, k=first_unstable_step: 1.0 * (steps >= k), envs, 0)
        assert (result.returns, result.to_dict()["diverged_episodes"]) == ([expected] * 2, 2)
    result = evaluate_vector_env(lambda _: [[1.0], [0.0]], envs, 0)
    assert (result.returns, (result + result).diverged_episodes) == ([expected, 200 * step_reward], 2)


def test_gymnasium_evaluation_detects_mujoco_autoreset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes its log file there.
    envs = [make_gymnasium_env("Reacher-v5") for _ in range(2)]
    envs[0].unwrapped.model.actuator_gear[:, 0] = 1e15
    result = evaluate_vector_env(lambda _: np.full((2, 2), 0.1), SequentialVectorEnv(envs), 0)
    assert (result.diverged_episodes, result.lengths) == (1, [1, 50])
    assert result.returns[0] < result.returns[1] < 0


class ScriptedEvaluator:
    episodes = 2

    def evaluate(self, policy, offset=0):
        mean_return, diverged_episodes = policy.metadata["script"]
        return EvaluationResult([mean_return - 0.1, mean_return + 0.1], [1, 1], {}, diverged_episodes)


def test_recorder_ranks_mostly_diverged_evaluation_last_and_leaves_target_unconfirmed(tmp_path):
    best_returns = []
    for steps, script in enumerate([(50, 2), (10, 0), (90, 2), (20, 0), (30, 1)], start=1):
        policy = dataclasses.replace(POLICY, metadata=POLICY.metadata | {"script": script, "steps": steps})
        recorder = Recorder(ScriptedEvaluator(), SeedDirectory(tmp_path), steps - 1, target_return=40)
        recorder.restore(policy)
        recorder.record({"steps": steps}, policy)
        best_returns.append(recorder.best_return)
    assert best_returns == pytest.approx([50, 10, 10, 20, 30]) and not recorder.has_met_target
    has_diverged = [row["eval_diverged_episodes"] > 0 for row in recorder.log.rows]
    assert has_diverged == [True, False, True, False, True]


def test_collector_gives_diverged_step_worst_case_reward():
    backend = batching.make_mujoco_backend(selection.make_dynamics(UnstableSlider(), "mujoco"))
    collector = Collector(make_settings(num_envs=2, stagger_episodes=False), backend)
    key = jax.random.PRNGKey(0)
    state, step = jax.jit(collector.init)(key), jax.jit(collector.step)
    for action in 0.0, 1.0:
        state, transition = step(state, jnp.full((2, 1), action), key)
    assert transition.done.all()
    np.testing.assert_allclose(transition.reward, -1, rtol=1e-4)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_vector_env_names_non_finite_action(value):
    envs = mjx_rwtq.make_vec(Slider, 2, "mujoco")
    envs.reset(seed=0)
    with pytest.raises(mjx_rwtq.InputError, match=rf"actions\[1, 0\] is {value}"):
        envs.step([[0], [value]])
    assert envs.step([[0], [0]])[0].tolist() == [[1], [1]]
