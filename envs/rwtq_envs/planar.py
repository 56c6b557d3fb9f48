"""Gymnasium's planar locomotion tasks. `qpos` starts with x, height and pitch, or x and y for Swimmer."""

import jax
import jax.numpy as jnp

from rwtq_envs.gymnasium_task import Info, LocomotionTask, TerminatingLocomotionTask, apply_weight, is_within
from rwtq_envs.task import Data, Memory, Snapshot


class PlanarRunner(LocomotionTask):
    info_keys: tuple[str, ...] = ("x_position", "x_velocity", "reward_forward", "reward_ctrl")
    floor_axes = 1
    free_axes: tuple[int, ...] = (0,)
    frame_skip = 4
    reset_noise = 0.1
    max_observed_speed = jnp.inf

    def observe(self, data: Data, memory: Memory) -> jax.Array:
        velocity = jnp.clip(data.qvel, -self.max_observed_speed, self.max_observed_speed)
        return jnp.concatenate([self._observed_positions(data), velocity])

    def reward(self, before: Snapshot, data: Data, action: jax.Array) -> jax.Array:
        forward = apply_weight(self.forward_reward_weight, (data.qpos[0] - before.qpos[0]) / self.dt)
        return forward + self._reward_for_health(data, before.memory) - self._control_cost(action)


class HalfCheetah(PlanarRunner):
    model_file = "half_cheetah.xml"
    frame_skip = 5
    has_normal_velocities = True
    # With too little early exploration, the policy never leaves a slow gait.
    settings = {"alpha": 0.3, "target_entropy_per_dim": -1}  # noqa: RUF012
    # Short training episodes, because a cheetah on its back wastes the remaining steps.
    unmodified_settings = {"episode_steps": 250}  # noqa: RUF012


class HalfCheetahV4(HalfCheetah):
    info_keys = ("x_position", "x_velocity", "reward_run", "reward_ctrl")
    is_v4 = True

    def info(self, qpos: jax.Array, measured: Info) -> Info:
        return super().info(qpos, measured) | {"reward_run": measured["reward_forward"]}


class Swimmer(PlanarRunner):
    model_file = "swimmer.xml"
    info_keys = (*PlanarRunner.info_keys, "y_position", "y_velocity", "distance_from_origin")
    floor_axes = 2
    free_axes = (0, 1)
    ctrl_cost_weight = 1e-4
    # With a short discount horizon, a fixed pose earns more than swimming.
    settings = {"steps": 2_000_000, "gamma": 0.999, "n_step": 8}  # noqa: RUF012


class _UprightTask(PlanarRunner, TerminatingLocomotionTask):
    keywords = (*TerminatingLocomotionTask.keywords, "healthy_angle_range")
    info_keys = (*PlanarRunner.info_keys, "z_distance_from_origin", "reward_survive")
    reset_noise = 5e-3
    max_observed_speed = 10.0
    ctrl_cost_weight = 1e-3
    healthy_angle_range: tuple[float, float]


class Hopper(_UprightTask):
    model_file = "hopper.xml"
    settings = {"gamma": 0.993}  # noqa: RUF012
    keywords = (*_UprightTask.keywords, "healthy_state_range")
    healthy_state_range = (-100.0, 100.0)
    healthy_z_range = (0.7, jnp.inf)
    healthy_angle_range = (-0.2, 0.2)

    def _is_healthy(self, data: Data) -> jax.Array:
        bounded = is_within(jnp.concatenate([data.qpos[2:], data.qvel]), *self.healthy_state_range)
        return bounded & super()._is_healthy(data) & is_within(data.qpos[2], *self.healthy_angle_range)


class Walker2d(_UprightTask):
    model_file = "walker2d_v5.xml"
    healthy_z_range = (0.8, 2.0)
    healthy_angle_range = (-1.0, 1.0)

    def _is_healthy(self, data: Data) -> jax.Array:
        return super()._is_healthy(data) & is_within(data.qpos[2], *self.healthy_angle_range)


class HopperV4(Hopper):
    info_keys = ("x_position", "x_velocity")
    is_v4 = True


class Walker2dV4(Walker2d):
    model_file = "walker2d.xml"
    info_keys = ("x_position", "x_velocity")
    is_v4 = True
