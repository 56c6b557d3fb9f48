"""Gymnasium's Humanoid and HumanoidStandup."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import mujoco

from rwtq_envs.gymnasium_task import BodyVelocityTask, FreeRootTask, Info, Range, make_position_info
from rwtq_envs.task import Data, Memory, Snapshot, is_inherited_from_built_in

_FLOOR_COLLISION_BIT = 2  # A collision bit that the original model does not use.
# The observed fields of `data`, each with the index of its first row that is not always zero.
_OBSERVED_FIELDS = {"cinert": 1, "cvel": 1, "qfrc_actuator": 6, "cfrc_ext": 1}
_FIELD_OPTIONS = tuple(f"include_{field}_in_observation" for field in _OBSERVED_FIELDS)
_TENDON_KEYS = ("tendon_length", "tendon_velocity")


class _HumanoidTask(FreeRootTask):
    frame_skip = 5
    include_cinert_in_observation = include_cvel_in_observation = True
    include_qfrc_actuator_in_observation = include_cfrc_ext_in_observation = True
    # The leading 45 values, the positions and velocities, are the complete state.
    unmodified_settings: Mapping[str, Any] = {"observed_values": 45}

    def observe(self, data: Data, memory: Memory) -> jax.Array:
        parts = [self._observed_positions(data), data.qvel]
        for (field, first_row), option in zip(_OBSERVED_FIELDS.items(), _FIELD_OPTIONS, strict=True):
            if getattr(self, option):
                parts.append(getattr(data, field)[0 if self.is_v4 else first_row :])
        return jnp.concatenate([part.ravel() for part in parts])

    def simplify(self, spec: mujoco.MjSpec) -> str | None:
        if not is_inherited_from_built_in(self, "model_file", "spec"):
            return None
        spec.option.integrator = mujoco.mjtIntegrator.mjINT_EULER
        return "the Euler integrator instead of RK4"

    def measure(self, last: Info, data: Data, action: jax.Array) -> Info:
        return super().measure(last, data, action) | {
            "tendon_length": data.ten_length,
            "tendon_velocity": data.ten_velocity,
            "reward_quadctrl": -self._control_cost(action),
        }


class Humanoid(_HumanoidTask, BodyVelocityTask):
    model_file = "humanoid.xml"
    keywords = (*BodyVelocityTask.keywords, *_FIELD_OPTIONS, "contact_cost_weight", "contact_cost_range")
    info_keys = (*BodyVelocityTask.info_keys, *_TENDON_KEYS, "reward_contact")
    forward_reward_weight = 1.25
    healthy_reward = 5.0
    healthy_z_range = (1.0, 2.0)
    contact_cost_weight = 5e-7
    contact_cost_range = (-jnp.inf, 10.0)
    settings = {"gamma": 0.985}  # noqa: RUF012
    # With the full healthy reward, the policy converges to a slow gait.
    unmodified_settings = {**_HumanoidTask.unmodified_settings, "reward_shift": -0.8 * healthy_reward}  # noqa: RUF012

    def reward(self, before: Snapshot, data: Data, action: jax.Array) -> jax.Array:
        healthy_reward = self._reward_for_health(data, before.memory)
        rewards = self._reward_for_speed(before, data) + healthy_reward
        return rewards - (self._control_cost(action) + self._contact_cost(data))

    def simplify(self, spec: mujoco.MjSpec) -> str | None:
        description = super().simplify(spec)
        terminates_on_fall = (
            is_inherited_from_built_in(self, "terminated", "_is_healthy")
            and self.terminate_when_unhealthy
            and self.healthy_z_range[0] >= Humanoid.healthy_z_range[0]
        )
        if not (description and terminates_on_fall):
            return description
        # An episode ends before anything above the knees can reach the floor.
        for geom in spec.geoms:
            if geom.name == "floor":
                geom.contype = geom.conaffinity = _FLOOR_COLLISION_BIT
            elif "foot" in geom.name or "shin" in geom.name:
                geom.contype |= _FLOOR_COLLISION_BIT
        return f"{description}, and only the feet and shins collide with the floor"

    def measure(self, last: Info, data: Data, action: jax.Array) -> Info:
        return super().measure(last, data, action) | {"reward_contact": -self._contact_cost(data)}

    def _position(self, data: Data, axis: int = 0) -> jax.Array:
        """Return one coordinate of the center of mass."""
        mass = self.model.body_mass
        return jnp.dot(mass / mass.sum(), data.xipos[:, axis])

    def _contact_cost(self, data: Data) -> jax.Array:
        return _compute_force_cost(data, self.contact_cost_weight, self.contact_cost_range)


class HumanoidV4(Humanoid):
    """Also observes the rows that are always zero: the world body's and the root's."""

    keywords = BodyVelocityTask.keywords
    info_keys = (
        *("x_position", "y_position", "distance_from_origin", "x_velocity", "y_velocity"),
        *("forward_reward", "reward_linvel", "reward_quadctrl", "reward_alive"),
    )
    is_v4 = True
    contact_cost_weight = 0.0

    def info(self, qpos: jax.Array, measured: Info) -> Info:
        forward, alive = measured["reward_forward"], measured["reward_survive"]
        renamed = {"forward_reward": forward, "reward_linvel": forward, "reward_alive": alive}
        position = self._get_recentering_offset(qpos) + measured["position"]
        return measured | renamed | make_position_info(position)


class HumanoidStandup(_HumanoidTask):
    model_file = "humanoidstandup.xml"
    keywords = (
        *(*FreeRootTask.keywords, *_FIELD_OPTIONS),
        *("uph_cost_weight", "impact_cost_weight", "impact_cost_range"),
    )
    info_keys = (
        *("x_position", "y_position", "z_distance_from_origin", *_TENDON_KEYS),
        *("reward_linup", "reward_quadctrl", "reward_impact"),
    )
    settings = {"steps": 2_000_000, "gamma": 0.98, "longest_hold": 1}  # noqa: RUF012
    uph_cost_weight = 1.0
    impact_cost_weight = 5e-7
    impact_cost_range = (-jnp.inf, 10.0)

    def reward(self, before: Snapshot, data: Data, action: jax.Array) -> jax.Array:
        return self._rise(data) + 1 - (self._control_cost(action) + self._impact_cost(data))

    def measure(self, last: Info, data: Data, action: jax.Array) -> Info:
        terms = {"reward_linup": self._rise(data), "reward_impact": -self._impact_cost(data)}
        return super().measure(last, data, action) | terms

    def _rise(self, data: Data) -> jax.Array:
        return data.qpos[2] / self.model.opt.timestep

    def _impact_cost(self, data: Data) -> jax.Array:
        return _compute_force_cost(data, self.impact_cost_weight, self.impact_cost_range)


def _compute_force_cost(data: Data, weight: float, limits: Range) -> jax.Array:
    cost = jnp.minimum(weight * jnp.sum(data.cfrc_ext**2), limits[1])
    return cost if limits[0] == -jnp.inf else jnp.maximum(cost, limits[0])
