"""A lifting task for Franka Emika's Panda arm: grasp a cube and hold it at a goal position."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from rwtq_envs.parts import models
from rwtq_envs.task import Data, Memory, Named, Snapshot, Task, is_inherited_from_built_in

_ARM, _CUBE = 7, slice(9, 12)  # The arm's joint count, and the cube's position in `qpos`.
_PADS = "left_finger_pad", "right_finger_pad"
_MAX_OPENING = 0.04
# The lower and upper bounds of the cube's x, y and yaw, and of the goal's x, y and z.
_RESET_BOUNDS = np.array([(0.45, -0.2, -np.pi, 0.4, -0.2, 0.15), (0.7, 0.2, np.pi, 0.7, 0.2, 0.4)])
_SUCCESS_RADIUS = 0.03


class PandaLift(Task):
    """An action is the velocity in rad/s of each of the 7 arm joint targets, and a finger's opening in m."""

    keyframe = "home"
    settings = {"steps": 2_000_000}  # noqa: RUF012
    frame_skip, episode_steps = 8, 100
    action_range = (-1.0,) * _ARM + (0.0,), (1.0,) * _ARM + (_MAX_OPENING,)

    def spec(self) -> mujoco.MjSpec:
        return models.menagerie("franka_emika_panda", "mjx_single_cube")

    def simplify(self, spec: mujoco.MjSpec) -> str | None:
        if not is_inherited_from_built_in(self, "spec"):
            return None
        models.keep_contacts(spec, (_PADS, ["box", "floor"]), (["box"], ["floor"]))
        for name in _PADS:
            # A flat pad resists the cube's twisting. A sphere needs torsional friction (condim 4) for that.
            pad = spec.geom(name)
            pad.type, pad.size, pad.condim = mujoco.mjtGeom.mjGEOM_SPHERE, [pad.size[1], 0, 0], 4
        # MJX lacks the gyroscopic damping that MuJoCo gives a free body. Isotropic inertia needs none.
        cube, body = self.model.body("box"), spec.body("box")
        body.explicitinertial, body.ipos, body.mass = True, cube.ipos, cube.mass[0]
        body.inertia = [cube.inertia.mean()] * 3
        return "spherical finger pads, isotropic cube inertia, and no collisions of the hand with the floor"

    def reset(self, key: jax.Array) -> Snapshot:
        samples = jax.random.uniform(key, (6 + _ARM,))
        x, y, yaw, *goal = _RESET_BOUNDS[0] + (_RESET_BOUNDS[1] - _RESET_BOUNDS[0]) * samples[:6]
        arm = self.home.qpos[:_ARM] + 0.1 * (samples[6:] - 0.5)
        cube = x, y, self.home.qpos[_CUBE][2], jnp.cos(yaw / 2), 0, 0, jnp.sin(yaw / 2)
        qpos = jnp.array([*arm, _MAX_OPENING, _MAX_OPENING, *cube])
        return Snapshot(qpos, jnp.zeros(self.model.nv), {"targets": arm, "goal": jnp.array(goal)})

    def inputs(self, data: Data, memory: Memory, action: jax.Array) -> Named:
        ctrl = jnp.append(self.targets(memory, action), action[_ARM])
        return {"ctrl": ctrl, "mocap_pos": memory["goal"][None]}

    def next_memory(self, memory: Memory, data: Data, action: jax.Array) -> Memory:
        return memory | {"targets": self.targets(memory, action)}

    def observe(self, data: Data, memory: Memory) -> Named:
        cube, cube_axes = data.qpos[_CUBE], data.xmat[self.model.body("box").id]
        gripper, axes = self.gripper(data)
        cos, sin = cube_axes[:, 0] @ axes[:, :2]
        return {
            "joint_angles": data.qpos[: _ARM + 1],
            "joint_speeds": data.qvel[: _ARM + 1],
            "targets_ahead": memory["targets"] - data.qpos[:_ARM],
            "gripper_height": gripper[2],
            "gripper_axes": axes[:, 1:],
            "to_cube": (cube - gripper) @ axes,
            # The cosine and sine of 4 * yaw, because the cube is symmetric under a 90 degree rotation.
            "cube_turn": jnp.array([1 - 8 * (cos * sin) ** 2, 4 * cos * sin * (cos**2 - sin**2)]),
            "cube_to_goal": memory["goal"] - cube,
        }

    def reward(self, before: Snapshot, data: Data, action: jax.Array) -> Named:
        cube, (gripper, axes) = data.qpos[_CUBE], self.gripper(data)
        to_cube, to_goal = jnp.linalg.norm(cube - gripper), jnp.linalg.norm(before.memory["goal"] - cube)
        is_held = (to_cube < 0.025) & (data.qpos[_ARM] < 0.024) & (data.qpos[_ARM] > 0.015)
        return {
            "reach": _compute_proximity(to_cube, 0.2),
            "hold": 1.0 * is_held,
            "lift": is_held * jnp.minimum(cube[2] / 0.12, 1),
            "carry": is_held * (2 * _compute_proximity(to_goal, 0.3) + _compute_proximity(to_goal, 0.05)),
            "downward": -0.5 * (1 + axes[2, 2]),
            "calm": -0.02 * jnp.sum(action[:_ARM] ** 2),
        }

    def measures(self, data: Data, memory: Memory) -> Named:
        return {"success_rate": jnp.linalg.norm(memory["goal"] - data.qpos[_CUBE]) < _SUCCESS_RADIUS}

    def targets(self, memory: Memory, action: jax.Array) -> jax.Array:
        """Integrate the action into the arm's joint targets [7]."""
        low, high = self.model.actuator_ctrlrange[:_ARM].T
        return jnp.clip(memory["targets"] + self.dt * action[:_ARM], low, high)

    def gripper(self, data: Data) -> tuple[jax.Array, jax.Array]:
        """Return the grasp point [3] and its rotation matrix [3, 3], whose z axis points out of the hand."""
        site = self.model.site("gripper").id
        return data.site_xpos[site], data.site_xmat[site]


def _compute_proximity(distance: jax.Array, scale: float) -> jax.Array:
    return 1 - jnp.tanh(distance / scale)
