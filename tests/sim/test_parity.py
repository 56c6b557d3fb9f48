"""Compares the built-in tasks with Gymnasium's implementations."""

import functools

import jax
import mujoco
import numpy as np
import pytest
from benchmarks import parity
from gymnasium.vector import AutoresetMode
from scipy import stats

import mjx_rwtq
import rwtq_envs
from mjx_rwtq.evaluation.evaluator import make_gymnasium_env
from mjx_rwtq.sim.backends.batching import make_fused_backend
from mjx_rwtq.sim.wrappers.vector_env import MjxVectorEnv
from physics_checks import assert_packed_step_matches_c_mujoco
from rwtq_envs.task import Task
from support import GYMNASIUM_TASKS, make_builtin_backend, patch_lanes

STATE_COUNT = 256


@functools.cache
def make_kernel_envs(task, num_envs=STATE_COUNT):
    return MjxVectorEnv(make_builtin_backend(task), num_envs, AutoresetMode.DISABLED)


def assert_steps_match(task, envs):
    env = make_gymnasium_env(task)
    assert envs.single_action_space == env.action_space
    assert envs.single_observation_space.shape == env.observation_space.shape
    if task == "Ant-v5":  # Sampled steps rarely terminate unless the initial height is large.
        env.unwrapped.init_qpos[2] = 1.0
    transitions = parity.record_reference_steps(env, envs.num_envs)
    result = parity.compute_errors(envs, transitions, parity.count_force_observations(task))
    assert result.is_good, result
    assert transitions.terminated.any() or type(rwtq_envs.load(task)).terminated is Task.terminated

    env.reset()
    env.unwrapped.set_state(transitions.qpos[9], transitions.qvel[9])
    np.testing.assert_allclose(
        envs.set_state(transitions.qpos, transitions.qvel)[9], env.unwrapped._get_obs(), atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("task", [task for task in GYMNASIUM_TASKS if task != "Humanoid-v4"])
def test_kernel_step_matches_gymnasium(task):
    assert_steps_match(task, make_kernel_envs(task))


@pytest.mark.slow
@pytest.mark.parametrize("task", ["Walker2d-v5", "Ant-v5", "HumanoidStandup-v5"])
def test_single_lane_gpu_code_matches_c_mujoco_on_cpu(task):
    dynamics = make_builtin_backend(task).dynamics
    with patch_lanes("one"):
        assert_packed_step_matches_c_mujoco(make_fused_backend(dynamics, "cpu"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "state_count"),
    [("HalfCheetah-v5", STATE_COUNT), ("InvertedPendulum-v5", STATE_COUNT), ("Humanoid-v4", 64)],
)
def test_plain_mjx_step_matches_gymnasium(task, state_count):
    assert_steps_match(task, mjx_rwtq.make_vec(task, state_count, "jax", AutoresetMode.DISABLED))


@pytest.mark.slow
@pytest.mark.parametrize(("task", "axis_count"), [("HalfCheetah-v5", 1), ("Humanoid-v5", 2), ("Ant-v5", 2)])
def test_kernel_step_is_precise_far_from_origin(task, axis_count):
    transitions = parity.record_reference_steps(make_gymnasium_env(task), STATE_COUNT)
    transitions.qpos[:, :axis_count] += 900
    result = parity.compute_errors(make_kernel_envs(task), transitions, parity.count_force_observations(task))
    assert result.is_good, result


@pytest.mark.slow
def test_pusher_step_matches_gymnasium_in_contact():
    """Random actions never reach the puck. Contacts with a cylinder are found iteratively, less exactly."""
    env = make_gymnasium_env("Pusher-v5")
    model, data, jacobian = env.unwrapped.model, env.unwrapped.data, np.zeros((3, 11))

    def move_to_puck(observation):
        mujoco.mj_jacBody(model, data, jacobian, None, model.body("tips_arm").id)
        torque = jacobian[:, :7].T @ (observation[17:20] - observation[14:17])
        return np.clip(15 * torque - observation[7:14] / 2, -2, 2)

    def is_touching(qpos):
        env.unwrapped.set_state(qpos, np.zeros(model.nv))
        return any(0 not in pair for pair in data.contact.geom)  # Geom 0 is the table.

    transitions = parity.record_reference_steps(env, 4 * STATE_COUNT, move_to_puck)
    is_pushed = np.array([is_touching(qpos) for qpos in transitions.qpos])
    assert is_pushed.sum() > 30
    pushing = parity.ReferenceSteps(*(array[is_pushed] for array in transitions))
    result = parity.compute_errors(make_kernel_envs("Pusher-v5", len(pushing.qpos)), pushing)
    assert result.median < 1e-3 and result.p99 < 1e-2, result


@pytest.mark.slow
@pytest.mark.parametrize("task", ["Humanoid-v5", "Ant-v5"])
def test_rewards_match_over_consecutive_steps(task):
    """The velocity reward of these tasks depends on a position from the previous step."""
    env, envs = make_gymnasium_env(task), make_kernel_envs(task)
    env.reset(seed=0)
    envs.reset(seed=0)
    data, repetitions = env.unwrapped.data, (STATE_COUNT, 1)
    envs.set_state(np.tile(data.qpos, repetitions), np.tile(data.qvel, repetitions))
    for action in np.random.default_rng(0).uniform(-0.4, 0.4, (5, *env.action_space.shape)):
        assert envs.step(np.tile(action, repetitions))[1][0] == pytest.approx(env.step(action)[1], abs=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("task", [task for task in GYMNASIUM_TASKS if task.endswith("v5")])
def test_reset_distribution_matches_gymnasium(task):
    env, loaded_task = make_gymnasium_env(task), rwtq_envs.load(task)
    expected = []
    for seed in range(1000):
        env.reset(seed=seed)
        expected.append(env.unwrapped.state_vector())
    snapshots = jax.jit(jax.vmap(loaded_task.reset))(jax.random.split(jax.random.key(0), 1000))
    assert stats.ks_2samp(np.hstack(snapshots[:2]), np.array(expected)).pvalue.min() > 1e-4
    assert loaded_task.episode_steps == env.spec.max_episode_steps
