"""Go1 with Isaac Lab's reward terms for flat ground, and no reference action, gait reward or settings."""

import jax
import jax.numpy as jnp

from rwtq_envs.robots.go1 import Go1Joystick
from rwtq_envs.task import Data, Named, Snapshot, Task

_ACTION_SCALE = 0.25  # Isaac Lab's unit of an action, in rad.


class IsaacGo1(Go1Joystick):
    settings = {}  # noqa: RUF012
    guide = Task.guide

    def reward(self, before: Snapshot, data: Data, action: jax.Array) -> Named:
        command, last_feet = before.memory["command"], before.memory["feet"]
        velocity, gyro = self.velocity(data), data.qvel[3:6]
        is_touchdown = self.feet.first(data).in_contact & (last_feet.air_time > 0)
        air_time = jnp.sum((last_feet.air_time - 0.5) * is_touchdown) * (jnp.linalg.norm(command[:2]) > 0.1)
        return {
            "track_lin_vel_xy": 1.5 * jnp.exp(-jnp.sum((velocity[:2] - command[:2]) ** 2) / 0.25),
            "track_ang_vel_z": 0.75 * jnp.exp(-((gyro[2] - command[2]) ** 2) / 0.25),
            "lin_vel_z": -2 * velocity[2] ** 2,
            "ang_vel_xy": -0.05 * jnp.sum(gyro[:2] ** 2),
            "dof_torques": -2e-4 * jnp.sum(data.actuator_force**2),
            "dof_acc": -2.5e-7 * jnp.sum(((data.qvel - before.qvel)[6:] / self.dt) ** 2),
            "action_rate": -0.01 * jnp.sum(((action - before.memory["actions"][0]) / _ACTION_SCALE) ** 2),
            "feet_air_time": 0.25 * air_time,
            "flat_orientation": -2.5 * jnp.sum(data.xmat[1, 2, :2] ** 2),
        }
