"""Gymnasium's InvertedPendulum and InvertedDoublePendulum."""

import jax
import jax.numpy as jnp

from rwtq_envs.gymnasium_task import GymnasiumTask, Info
from rwtq_envs.task import Data, Memory, Snapshot


class InvertedPendulum(GymnasiumTask):
    model_file = "inverted_pendulum.xml"
    keywords = ("reset_noise_scale",)
    info_keys = ("reward_survive",)
    frame_skip = 2
    settings = {"steps": 500_000}  # noqa: RUF012

    def observe(self, data: Data, memory: Memory) -> jax.Array:
        return jnp.concatenate([data.qpos, data.qvel])

    def reward(self, before: Snapshot, data: Data, action: jax.Array) -> jax.Array:
        return 1.0 - self.terminated(data, before.memory)

    def terminated(self, data: Data, memory: Memory) -> jax.Array:
        return abs(data.qpos[1]) > 0.2

    def measure(self, last: Info, data: Data, action: jax.Array) -> Info:
        return {"reward_survive": 1.0 - self.terminated(data, ())}


class InvertedDoublePendulum(GymnasiumTask):
    model_file = "inverted_double_pendulum.xml"
    keywords = ("reset_noise_scale", "healthy_reward")
    info_keys = ("reward_survive", "distance_penalty", "velocity_penalty")
    frame_skip = 5
    reset_noise = 0.1
    has_normal_velocities = True
    healthy_reward = 10.0
    settings = {"steps": 2_000_000}  # noqa: RUF012

    def observe(self, data: Data, memory: Memory) -> jax.Array:
        cart, angles = data.qpos[:1], data.qpos[1:]
        clipped = jnp.clip(jnp.concatenate([data.qvel, data.qfrc_constraint[:1]]), -10, 10)
        return jnp.concatenate([cart, jnp.sin(angles), jnp.cos(angles), clipped])

    def reward(self, before: Snapshot, data: Data, action: jax.Array) -> jax.Array:
        distance, lower_pole, upper_pole = self._costs(data)
        costs = distance + lower_pole + upper_pole
        return self._reward_for_health(data, before.memory) - costs

    def terminated(self, data: Data, memory: Memory) -> jax.Array:
        return data.site_xpos[0, 2] <= 1

    def measure(self, last: Info, data: Data, action: jax.Array) -> Info:
        distance, lower_pole, upper_pole = self._costs(data)
        penalties = {"distance_penalty": -distance, "velocity_penalty": -lower_pole - upper_pole}
        return penalties | {"reward_survive": self._reward_for_health(data, ())}

    def _costs(self, data: Data) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return the costs of the tip's distance from upright and of each pole's angular velocity."""
        x, _, height = data.site_xpos[0]
        return 0.01 * x**2 + (height - 2) ** 2, 1e-3 * data.qvel[1] ** 2, 5e-3 * data.qvel[2] ** 2

    def _reward_for_health(self, data: Data, memory: Memory) -> jax.Array:
        return self.healthy_reward * (self.is_v4 | ~self.terminated(data, memory))
