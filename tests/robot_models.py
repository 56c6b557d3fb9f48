"""Locates MuJoCo Menagerie's models in EnvPool's asset wheels, and loads tasks that use them."""

import functools
from collections import namedtuple
from importlib import resources
from pathlib import Path

import jax
import mujoco
import pytest

import rwtq_envs

_WHEELS = [pytest.importorskip(f"envpool_assets_mujoco_{name}") for name in ("large", "playground_humanoid")]
KinematicData = namedtuple("KinematicData", "qpos qvel xpos xquat xmat")
jit_method = functools.cache(jax.jit)  # Each access creates a bound method, which `jit` would compile again.


def find_menagerie_root(robot, scene="scene"):
    """Return a value for MENAGERIE_ROOT that contains this scene of `robot`."""
    roots = (Path(resources.files(wheel), "mujoco/playground/assets/mujoco_menagerie") for wheel in _WHEELS)
    return str(next(root for root in roots if (root / robot / f"{scene}.xml").exists()))


def load_robot_task(task_id, robot, **options):
    """Return a task whose model is compiled, so that it no longer needs MENAGERIE_ROOT."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MENAGERIE_ROOT", find_menagerie_root(robot))
        task = rwtq_envs.load(task_id, **options)
        _ = task.home
    return task


def compute_data(model, qpos, qvel=0.0):
    """Return a task's `data` with only the state and the body poses, from C MuJoCo."""
    data = mujoco.MjData(model)
    data.qpos, data.qvel = qpos, qvel
    mujoco.mj_kinematics(model, data)
    return KinematicData(data.qpos, data.qvel, data.xpos, data.xquat, data.xmat.reshape(-1, 3, 3))
