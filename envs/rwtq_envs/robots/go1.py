"""Velocity tracking with a trotting gait for Unitree's Go1, a 13 kg quadruped."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from rwtq_envs.parts import models, terrain
from rwtq_envs.robots.joystick import Joystick
from rwtq_envs.task import Snapshot

_STIFFNESS = 45  # N m/rad. With the model's 100, every change of a target causes a torque spike.


class Go1Joystick(Joystick):
    settings = Joystick.settings | {"alpha": 0.002}  # The reference action is nearly a gait.
    keyframe = "home"
    joints, reach = 12, (0.3, 0.5, 0.6) * 4
    soles = ("FR",), ("FL",), ("RR",), ("RL",)
    sides = ("FL", "FR"), ("RL", "RR")
    gait, strides_per_second, foot_lift = (0, 0.5, 0.5, 0), 2.5, 0.06
    bend, overreach = (0, 0.28, -0.56), 1.5
    fallen_height = 0.15

    def spec(self) -> mujoco.MjSpec:
        spec = models.menagerie("unitree_go1")
        self.ground.lay(spec)
        for actuator in spec.actuators:
            actuator.gainprm[0], actuator.biasprm[1] = _STIFFNESS, -_STIFFNESS
        return spec


class Go1JoystickRough(Go1Joystick):
    """Rough terrain with a curriculum. The policy gets no height scan, as the robot has no such sensor."""

    ground = terrain.Rough()
    scan = np.array([(x, y) for x in np.linspace(-0.36, 0.36, 5) for y in (-0.2, 0, 0.2)])
    reach = (0.3, 0.7, 0.85) * 4
    strides_per_second, foot_lift = 2.0, 0.11
    bend = 0, 0.42, -0.84

    def restart(self, key: jax.Array, ended: Snapshot) -> Snapshot:
        """Go up a terrain level after good tracking, or else down. After the top level, sample any level."""
        level_key, key = jax.random.split(key)
        succeeded = (ended.memory["mean_error"] < 0.25) & ~ended.memory["has_fallen"]
        level = jnp.maximum(ended.memory["level"] + jnp.where(succeeded, 1, -1), 0)
        random_level = jax.random.randint(level_key, (), 0, self.ground.levels)
        return self.start(key, jnp.where(level < self.ground.levels, level, random_level))
