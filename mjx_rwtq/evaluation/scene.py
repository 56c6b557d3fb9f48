"""What the viewer, videos and web pages share: the poses of an episode, and the camera setup."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np

from mjx_rwtq.errors import InputError
from mjx_rwtq.evaluation.evaluator import SequentialVectorEnv, make_gymnasium_env, run_episodes
from mjx_rwtq.policy.policy import PolicyLike
from mjx_rwtq.runtime.mujoco_state import get_pose, set_pose
from mjx_rwtq.user_code.source import TaskSource


class EpisodePlayer:
    """A single environment with the physics that evaluation uses, which reports its pose at every step."""

    def __init__(self, source: TaskSource) -> None:
        self._envs: Any
        self._get_pose: Callable[[], np.ndarray]
        self.command_ranges: Mapping[str, tuple[float, float]] = {}
        if source.is_gymnasium_task:
            env = make_gymnasium_env(source.id, **source.options)
            task: Any = env.unwrapped
            self._envs, self._get_pose = SequentialVectorEnv([env]), lambda: get_pose(task.data)
        else:
            from mjx_rwtq.sim.wrappers.evaluation_env import make_evaluation_env

            envs = make_evaluation_env(source.task, 1)
            task, self.command_ranges = source.task, source.task.command_ranges
            self._envs, self._get_pose = envs, lambda: envs.get_poses()[0]
        if task.model is None:
            raise InputError(f"{source.id} has no MuJoCo model to render")
        self.model: mujoco.MjModel = task.model
        self.dt: float = task.dt

    def run_episode(self, policy: PolicyLike, seed: int) -> Iterator[tuple[np.ndarray, float]]:
        """Yield the pose and the cumulative reward, after the reset and after each step."""
        for totals in run_episodes(policy, self._envs, seed):
            yield self._get_pose(), float(totals.returns[0])

    def set_command(self, command: np.ndarray) -> None:
        self._envs.set_command(command[None])

    def count_poses(self, seconds: float | None) -> int | None:
        """Return the number of poses within `seconds`: the initial pose, and at least one step."""
        return max(math.floor(seconds / self.dt) + 1, 2) if seconds else None


@dataclass(frozen=True)
class RecordedEpisode:
    model: mujoco.MjModel
    poses: np.ndarray  # [steps + 1, pose_size]
    dt: float
    total_reward: float


def record_episode(
    policy: PolicyLike, source: TaskSource, seed: int, max_seconds: float | None
) -> RecordedEpisode:
    player = EpisodePlayer(source)
    steps = itertools.islice(player.run_episode(policy, seed), player.count_poses(max_seconds))
    poses, returns = zip(*steps, strict=True)
    return RecordedEpisode(player.model, np.array(poses), player.dt, returns[-1])


def find_robot_body(model: mujoco.MjModel) -> int:
    """Return the root body of the first degree of freedom. Static scenery may have earlier bodies."""
    return int(model.body_rootid[model.dof_bodyid[0]]) if model.nv else 0


def set_up_camera(model: mujoco.MjModel, pose: np.ndarray, camera: mujoco.MjvCamera) -> None:
    """Aim `camera` at the robot in `pose`, and adjust the near plane and the floors of `model` in place."""
    data = mujoco.MjData(model)
    set_pose(data, pose)
    mujoco.mj_fwdPosition(model, data)
    center, roots = data.subtree_com[find_robot_body(model)], model.body_rootid
    is_robot = np.isin(roots[model.geom_bodyid], roots[model.dof_bodyid])
    radii = np.linalg.norm(data.geom_xpos - center, axis=1) + model.geom_rbound
    camera.lookat, camera.elevation = center, -15
    camera.distance = 3.8 * radii[is_robot].max() if is_robot.any() else model.stat.extent
    # `znear` is relative to the scene's extent, so a large terrain would put the near plane behind the robot.
    model.vis.map.znear = min(model.vis.map.znear, 0.1 * camera.distance / model.stat.extent)
    # Render planes as infinite, as they are in the physics: a fast robot soon leaves a finite one.
    for floor in np.flatnonzero(model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE):
        model.geom_size[floor] = 0, 0, 1
        if (material := model.geom_matid[floor]) >= 0:
            model.mat_texuniform[material], model.mat_texrepeat[material] = True, 1
