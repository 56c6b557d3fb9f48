"""The built-in robot tasks."""

import mujoco
import numpy as np
import pytest

import mjx_rwtq
import rwtq_envs
from mjx_rwtq.sim.backends import selection
from mjx_rwtq.sim.validation import dry_run
from mjx_rwtq.sim.wrappers.evaluation_env import make_evaluation_env
from mjx_rwtq.sim.wrappers.vector_env import MjxVectorEnv
from robot_models import find_menagerie_root
from rwtq_envs.parts import models
from rwtq_envs.robots.joystick import Joystick

ROBOTS = {
    "Go1Joystick-v0": "unitree_go1",
    "Go1JoystickRough-v0": "unitree_go1",
    "G1Joystick-v0": "unitree_g1",
    "PandaLift-v0": "franka_emika_panda",
}


@pytest.fixture
def task(request, monkeypatch):
    monkeypatch.setenv("MENAGERIE_ROOT", find_menagerie_root(ROBOTS[request.param]))
    return request.param


@pytest.mark.parametrize("task", ["Go1JoystickRough-v0", "G1Joystick-v0", "PandaLift-v0"], indirect=True)
def test_robot_selects_fused_backend(task):
    dynamics = selection.make_dynamics(rwtq_envs.load(task), "auto", simplified=True)
    assert selection.select_backend(dynamics, "auto", num_envs=None).name == "fused"


@pytest.mark.parametrize("task", ["Go1Joystick-v0", "G1Joystick-v0"], indirect=True)
def test_mirror_reflects_foot_positions(task):
    robot = rwtq_envs.load(task)
    dynamics = selection.make_dynamics(robot, "mujoco")
    rng = np.random.default_rng(0)
    observation, angles = rng.normal(size=dynamics.observation_size), rng.uniform(*robot.action_bounds)
    mirrored = dynamics.checked_task.mirror(observation, angles)
    np.testing.assert_allclose(dynamics.checked_task.mirror(*mirrored)[0], observation, atol=1e-6)

    def compute_foot_positions(angles):
        data = mujoco.MjData(robot.model)
        data.qpos[7 : 7 + robot.joints] = angles
        mujoco.mj_kinematics(robot.model, data)
        return data.geom_xpos[robot.feet.geoms].mean(axis=1)

    swapped = compute_foot_positions(mirrored[1]).reshape(-1, 2, 3)[:, ::-1].reshape(-1, 3)
    np.testing.assert_allclose(swapped * [1, -1, 1], compute_foot_positions(angles), atol=1e-4)


@pytest.mark.parametrize("task", ["Go1JoystickRough-v0", "G1Joystick-v0"], indirect=True)
def test_mirror_check_accepts_built_in_robot(task):
    dry_run.validate_task(rwtq_envs.load(task))


@pytest.mark.parametrize("task", ["Go1Joystick-v0"], indirect=True)
def test_mirror_check_rejects_unmirrored_gyro(task):
    class WrongGo1(rwtq_envs.get_task_class(task)):
        def mirror(self, parts):
            return super().mirror(parts) | {"gyro": parts["gyro"]}

    with pytest.raises(mjx_rwtq.InputError, match=r"dynamics of gyro\[[02]\]"):
        dry_run.validate_task(WrongGo1())


@pytest.mark.parametrize("task", ["PandaLift-v0"], indirect=True)
def test_panda_simplify_skips_other_model(task):
    class HeavyLift(rwtq_envs.get_task_class(task)):
        def spec(self):
            spec = super().spec()
            spec.geom("box").density = 2000
            return spec

    assert selection.make_dynamics(HeavyLift(), "mujoco", simplified=True).simplification is None


@pytest.mark.parametrize("task", ["Go1Joystick-v0", "G1Joystick-v0"], indirect=True)
@pytest.mark.parametrize("command", np.eye(3))
def test_guide_moves_stance_foot_opposite_to_command(task, command):
    robot = rwtq_envs.load(task)

    def compute_foot_position(phase):
        data, angle = mujoco.MjData(robot.model), 2 * np.pi * phase
        parts = {"command": command, "clock": np.array([np.sin(angle), np.cos(angle)])}
        data.qpos[7 : 7 + robot.joints] = robot.guide(parts)
        mujoco.mj_kinematics(robot.model, data)
        return data.geom_xpos[robot.feet.geoms[0], :2].mean(axis=0)

    touchdown, liftoff = compute_foot_position(0.44), compute_foot_position(0.92)
    x, y = (touchdown + liftoff) / 2
    velocity = (liftoff - touchdown) * 2 * robot.strides_per_second / robot.overreach
    np.testing.assert_allclose(-velocity, command[:2] + command[2] * np.array([-y, x]), atol=0.15)


@pytest.mark.parametrize("task", ["Go1JoystickRough-v0"], indirect=True)
def test_go1_stands_after_reset_on_rough_terrain(task):
    robot = rwtq_envs.load(task, push_speed=0)
    envs = make_evaluation_env(robot, 8)
    envs.reset(seed=0)
    for _ in range(25):
        _, _, terminated, _, info = envs.step(np.tile(robot.pose, (8, 1)))
        assert not terminated.any()
    assert {"measure_velocity_error", "measure_fall_rate"} <= info.keys()


@pytest.mark.parametrize("task", ["PandaLift-v0"], indirect=True)
def test_panda_succeeds_only_with_cube_at_rendered_goal(task):
    robot = rwtq_envs.load(task)
    envs = make_evaluation_env(robot, 2)
    envs.reset(seed=0)
    qpos, qvel = envs.get_state()
    qpos[0, 9:12] = envs.get_poses()[0, robot.model.nq :][:3]
    envs.set_state(qpos, qvel)
    assert envs.step(np.zeros((2, 8)))[-1]["measure_success_rate"].tolist() == [True, False]


def test_missing_model_error_names_menagerie_root(tmp_path, monkeypatch):
    (tmp_path / "unitree_go1").mkdir()
    monkeypatch.setenv("MENAGERIE_ROOT", str(tmp_path))
    for name in "Go1Joystick-v0", "PandaLift-v0":
        with pytest.raises(mjx_rwtq.InputError, match="set MENAGERIE_ROOT"):
            mjx_rwtq.check(name)


def test_robot_rejects_unknown_option():
    with pytest.raises(mjx_rwtq.InputError, match="push_speed"):
        mjx_rwtq.check("Go1Joystick-v0", options={"push_sped": 1})


@pytest.mark.parametrize("task", ["Go1Joystick-v0"], indirect=True)
def test_mirror_check_rejects_unmirrored_sideways_command(task):
    class WrongGo1(rwtq_envs.get_task_class(task)):
        def mirror(self, parts):
            return super().mirror(parts) | {"command": parts["command"] * np.array([1, 1, -1])}

    with pytest.raises(mjx_rwtq.InputError, match="not the mirrored guide"):
        dry_run.validate_task(WrongGo1())


class SpotJoystick(Joystick):
    """Its model has an `impratio` of 100, and feet whose impedance rises to 1."""

    keyframe = "home"
    joints, reach = 12, (0.3, 0.5, 0.6) * 4
    soles, sides = (
        (("FL",), ("FR",), ("HL",), ("HR",)),
        (("FL", "FR"), ("HL", "HR"), ("fl", "fr"), ("hl", "hr")),
    )
    gait, strides_per_second, foot_lift = (0, 0.5, 0.5, 0), 2.0, 0.08
    bend, fallen_height = (0, 0.2, -0.4), 0.25

    def spec(self):
        return models.menagerie("boston_dynamics_spot")


def test_spot_does_not_diverge_under_random_actions(monkeypatch):
    monkeypatch.setenv("MENAGERIE_ROOT", find_menagerie_root("boston_dynamics_spot"))
    task, rng = SpotJoystick(), np.random.default_rng(0)
    backend = selection.select_backend(
        selection.make_dynamics(task, "auto", simplified=True), "auto", num_envs=None
    )
    assert backend.name == "fused", backend.note
    envs = MjxVectorEnv(backend, 128)
    envs.reset(seed=0)
    for _ in range(100):
        info = envs.step(rng.uniform(*task.action_bounds, (128, 12)))[-1]
        assert not np.any(info.get("diverged", False))
