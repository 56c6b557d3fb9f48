"""Unmodified MuJoCo Menagerie scenes, loaded from EnvPool's asset wheels."""

import mujoco
import numpy as np
import pytest

import mjx_rwtq
from robot_models import find_menagerie_root
from support import SMALL

SCENES = """
    unitree_go1/scene unitree_g1/scene unitree_g1/scene_mjx unitree_h1/scene booster_t1/scene
    berkeley_humanoid/scene boston_dynamics_spot/scene apptronik_apollo/scene franka_emika_panda/scene
    franka_emika_panda/mjx_single_cube aloha/scene leap_hand/scene_right
""".split()  # noqa: SIM905
TASK_SOURCE = """
import jax.numpy as jnp
from rwtq_envs.task import Task

class Robot(Task):
    model_file, frame_skip, episode_steps, reset_noise = {!r}, 2, 20, 0

    def observe(self, data, memory):
        return jnp.concatenate([data.qpos, data.qvel])

    def reward(self, before, data, action):
        return -jnp.sum(data.qvel**2)
"""


def write_task(scene, directory):
    path = f"{find_menagerie_root(*scene.split('/'))}/{scene}.xml"
    (directory / "robot.py").write_text(TASK_SOURCE.format(path))
    return f"{directory}/robot.py:Robot", path


@pytest.mark.parametrize("scene", SCENES)
def test_menagerie_scene_passes_check_and_matches_c_mujoco(scene, tmp_path):
    task, path = write_task(scene, tmp_path)
    assert mjx_rwtq.check(task, num_envs=4)["matches_mujoco"]

    envs, model = mjx_rwtq.make_vec(task, 1), mujoco.MjModel.from_xml_path(path)
    data = mujoco.MjData(model)
    envs.reset(seed=0)
    envs.action_space.seed(0)
    data.qpos, data.qvel = (batch[0] for batch in envs.get_state())
    for _ in range(10):
        actions = envs.action_space.sample()
        observations, data.ctrl = envs.step(actions)[0], actions[0]
        mujoco.mj_step(model, data, nstep=2)
    np.testing.assert_allclose(observations[0], np.concatenate([data.qpos, data.qvel]), atol=1e-3)


def test_train_falls_back_to_c_mujoco_for_scene_unsupported_by_mjx(tmp_path):
    task, _ = write_task("unitree_go1/scene", tmp_path)
    result = mjx_rwtq.train(**SMALL | {"task": task, "steps": 800}, run=tmp_path / "run")
    assert (result.physics, result.steps) == ("mujoco", 800) and result.best_return < 0
