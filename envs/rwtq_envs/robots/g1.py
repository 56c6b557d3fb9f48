"""Velocity tracking for Unitree's G1, a 33 kg humanoid. Its waist and arms hold a fixed pose."""

import jax
import jax.numpy as jnp
import mujoco

from rwtq_envs.robots import g1_robot
from rwtq_envs.robots.joystick import Joystick
from rwtq_envs.task import Data, Named, Snapshot

# Per leg: hip pitch, roll and yaw; knee; ankle pitch and roll.
_LEG_POSE = -0.25, 0, 0, 0.5, -0.25, 0
_STIFFNESS = 200, 250, 150, 250, 60, 60  # The model has 500. With 100, a hip sags under the body.
_DAMPING = 6, 7, 4, 7, 3, 3


class G1Joystick(Joystick):
    settings = Joystick.settings | {"guidance": 0.007}  # The reference action does not balance.
    keyframe = "stand"
    joints, reach = 12, (0.4, 0.25, 0.2, 0.5, 0.35, 0.2) * 2
    soles = g1_robot.SOLES
    sides = (g1_robot.SIDES,)
    gait, strides_per_second, foot_lift = (0, 0.5), 2.0, 0.05
    bend = -0.3, 0, 0, 0.6, -0.3, 0
    fallen_height = 0.5

    def spec(self) -> mujoco.MjSpec:
        spec = g1_robot.load_g1_spec(self.soles)
        self.ground.lay(spec)
        for actuator, stiffness, damping in zip(spec.actuators, _STIFFNESS * 2, _DAMPING * 2, strict=False):
            actuator.gainprm[0], actuator.biasprm[1:3] = stiffness, (-stiffness, -damping)
        keyframe = spec.key(self.keyframe)
        keyframe.ctrl = [*_LEG_POSE, *_LEG_POSE, *list(keyframe.ctrl)[self.joints :]]
        keyframe.qpos = [0, 0, 0.77, 1, 0, 0, 0, *keyframe.ctrl]
        return spec

    def reward(self, before: Snapshot, data: Data, action: jax.Array) -> Named:
        left_y, right_y = self.feet.first(data).places @ data.xmat[1, :, 1]
        foot_spacing = -5 * jnp.maximum(0.18 - (left_y - right_y), 0)  # The legs do not collide in training.
        upright = 1.5 * jnp.exp(-5 * jnp.linalg.norm(data.xmat[1, 2, :2]))
        return super().reward(before, data, action) | {"apart": foot_spacing, "upright": upright}
