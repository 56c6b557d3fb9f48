"""G1Velocity-v0 and G1VelocityRough-v0, against Holosoma's values. Kinematics come from C MuJoCo."""

import jax
import mujoco
import numpy as np
import pytest

import rwtq_envs
from mjx_rwtq.evaluation.evaluator import EpisodeTotals
from robot_models import compute_data, jit_method, load_robot_task
from rwtq_envs.parts import signals, terrain
from rwtq_envs.robots.g1_robot import DEFAULT_POSE
from rwtq_envs.task import Snapshot


@pytest.fixture(scope="module")
def task():
    return load_robot_task("G1Velocity-v0", "unitree_g1", noise=0)


@pytest.fixture(scope="module")
def memory(task):
    shapes = jax.eval_shape(task.reset, jax.random.PRNGKey(0)).memory
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes) | {"last_action": DEFAULT_POSE}


def compute_terms(task, memory, qpos, qvel=0.0, action=DEFAULT_POSE):
    terms = jit_method(task.reward)(
        Snapshot(None, None, memory), compute_data(task.model, qpos, qvel), action
    )
    return {name: float(value) for name, value in terms.items()}


def test_servos_match_holosoma(task):
    joints = [0, 3, 4, 15, 21]  # Hip pitch, knee, ankle pitch, shoulder pitch and wrist yaw.
    stiffness, damping = -task.model.actuator_biasprm[joints, 1:3].T
    np.testing.assert_allclose(stiffness, [40.17924, 99.09843, 28.50125, 14.25062, 16.77833], rtol=1e-6)
    np.testing.assert_allclose(damping, [2.557890, 6.308802, 1.814446, 0.907223, 1.068142], rtol=1e-6)
    assert task.model.jnt_actfrcrange[1:][joints, 1].tolist() == [88, 139, 50, 25, 5]
    assert task.dt == pytest.approx(0.02)


def test_legs_collide_only_when_crossed(task):
    def count_self_contacts(hip_roll):
        data = mujoco.MjData(task.model)
        data.qpos = task.home.qpos
        data.qpos[[8, 14]] = -hip_roll, hip_roll
        mujoco.mj_fwdPosition(task.model, data)
        return np.count_nonzero(task.model.geom_bodyid[data.contact.geom].all(axis=1))

    assert count_self_contacts(0) == 0
    assert count_self_contacts(0.2) > 0


def test_reward_terms_match_hand_computed_values(task, memory):
    qpos, qvel, roll = task.home.qpos.copy(), np.zeros(35), 0.1
    qpos[2:5] = 5, np.cos(roll / 2), np.sin(roll / 2)
    qpos[7 + 12] = 0.2  # The waist's yaw.
    qvel[[0, 3, 5]] = 0.5, 0.3, 0.25
    memory = memory | {"command": np.array([1.0, 0, 0.5])}
    expected = {
        "linear_tracking": 2 * np.exp(-1),
        "yaw_tracking": 1.5 * np.exp(-0.25),
        "foot_height": 0,
        "alive": 10,
        "roll_pitch_rate": -0.5 * 0.09,
        "tilt": -0.5 * 10 * np.sin(roll) ** 2,
        "action_rate": -0.5 * 2 * 29 * 0.2**2,
        "pose": -0.5 * 0.5 * 50 * 0.2**2,
        "close_feet": 0,
        "foot_tilt": -0.5 * 5 * 2 * np.sin(roll),
    }
    assert compute_terms(task, memory, qpos, qvel, DEFAULT_POSE + 0.05) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("forward", "phase", "heights"), [(0, 0.5, [0, 0]), (1, 0.5, [0.09, 0]), (1, 0.125, [0.0141, 0.0759])]
)
def test_foot_height_reward_follows_gait_phase(task, memory, forward, phase, heights):
    memory = memory | {"command": np.array([forward, 0.0, 0]), "phase": phase}
    expected = 5 * np.exp(-np.sum((np.array(heights) + 0.0017) ** 2) / 0.008)
    assert compute_terms(task, memory, task.home.qpos)["foot_height"] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(("hip_roll", "expected"), [(0, 0), (0.1, -5), (0.5, -5)])
def test_close_feet_penalty_includes_crossed_feet(task, memory, hip_roll, expected):
    qpos = task.home.qpos.copy()
    qpos[[3, 6, 8, 14]] = np.cos(1), np.sin(1), -hip_roll, hip_roll
    assert compute_terms(task, memory, qpos)["close_feet"] == expected


@pytest.mark.parametrize(("height", "pitch", "expected"), [(0.5, 1, False), (0.4, 0, True), (0.7, 1.1, True)])
def test_fall_terminates(task, memory, height, pitch, expected):
    qpos = task.home.qpos.copy()
    qpos[[2, 3, 5]] = height, np.cos(pitch / 2), np.sin(pitch / 2)
    assert task.terminated(compute_data(task.model, qpos), memory) == expected


def test_tracking_measures_divide_by_time_limit(task, memory):
    totals, reward_sum = EpisodeTotals(1), 0.0
    next_memory, compute_measures = jit_method(task.next_memory), jit_method(task.measures)
    for speed in 0.1, 0.7, 0.3:
        data = compute_data(task.model, task.home.qpos, speed * np.eye(35)[0])
        memory = jax.device_get(next_memory(memory, data, DEFAULT_POSE))
        info = {f"measure_{name}": np.array([x]) for name, x in compute_measures(data, memory).items()}
        totals.add_step(np.zeros(1), np.zeros(1, bool), info)
        reward_sum += 2 * np.exp(-4 * speed**2)
    assert totals.measures["linear_tracking_reward"] == pytest.approx(reward_sum / 1000, rel=1e-5)
    assert totals.measures["yaw_tracking_reward"] == pytest.approx(3 * 1.5 / 1000, rel=1e-5)
    assert totals.measures["velocity_error"] == pytest.approx(1.1 / 3, rel=1e-5)


def test_mirror_matches_observation_of_mirrored_state(task, memory):
    @jax.jit
    def observe(data, memory):
        groups = task.observe(data, memory) | task.observe_for_critic(data, memory)
        return {name: value.ravel() for name, value in groups.items()}

    def mirror_joints(values):
        legs, arms = np.roll(values[:12], 6), np.roll(values[15:], 7)
        signs = [-1 if "roll" in name or "yaw" in name else 1 for name in task.joint_names]
        return signs * np.concatenate([legs, values[12:15], arms])

    rng = np.random.default_rng(0)
    qpos, qvel, action = task.home.qpos + rng.normal(0, 0.2, 36), rng.normal(size=35), rng.normal(size=29)
    memory = memory | {"command": np.array([0.1, 0.2, 0.3]), "phase": 0.1, "last_action": action}
    parts = observe(compute_data(task.model, qpos, qvel), memory) | {"action": action}
    qpos = np.concatenate([qpos[:7] * [1, -1, 1, 1, -1, 1, -1], mirror_joints(qpos[7:])])
    qvel = np.concatenate([qvel[:6] * [1, -1, 1, -1, 1, -1], mirror_joints(qvel[6:])])
    memory |= {"command": np.array([0.1, -0.2, -0.3]), "phase": 0.6, "last_action": mirror_joints(action)}
    expected = observe(compute_data(task.model, qpos, qvel), memory) | {"action": mirror_joints(action)}
    actual = jit_method(task.mirror)(parts)
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name].ravel(), value, atol=1e-4, err_msg=name)


def test_push_replaces_velocity():
    pushes, velocity = signals.VelocityPushes(1.0, (10, 11)), np.array([30.0, -30.0])
    state, accelerations = {"acceleration": np.zeros(2), "remaining_steps": 5}, []
    advance_state = jax.jit(pushes.advance_state)
    for _ in range(20):
        state = advance_state(state, np.zeros(2, np.uint32), velocity, 0.02)
        accelerations.append(np.array(state["acceleration"]))
        velocity = velocity + 0.02 * accelerations[-1]
    assert np.flatnonzero(np.any(accelerations, axis=1)).tolist() == [4, 14]
    assert abs(velocity).max() <= 1


def test_terrain_has_holosoma_mix():
    heights = terrain.Tiles(scale=0.5).heights
    tiles = (heights.max() - heights)[240:640, 240:640].reshape(5, 80, 5, 80)  # The tiles of the spawns.
    min_depths, max_depths = tiles.min(axis=(1, 3)), tiles.max(axis=(1, 3))
    is_rough = min_depths > 0
    assert (np.sum(max_depths == 0), is_rough.sum()) == (5, 15)
    assert min_depths[is_rough] == pytest.approx(0.0125)
    assert (max_depths[is_rough].max(), max_depths[~is_rough].max()) == pytest.approx((0.035, 0.015))


@pytest.mark.parametrize("option", ["penalty_scale", "push_speed", "noise", "longest_delay", "terrain_scale"])
def test_negative_option_is_rejected(option):
    with pytest.raises(ValueError, match=option):
        rwtq_envs.load("G1VelocityRough-v0", **{option: -1})
