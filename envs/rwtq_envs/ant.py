"""Gymnasium's Ant."""

from typing import Any

import jax
import jax.numpy as jnp

from rwtq_envs.gymnasium_task import BodyVelocityTask, Info
from rwtq_envs.task import Data, Memory, Snapshot


class Ant(BodyVelocityTask):
    model_file = "ant.xml"
    keywords = (
        *BodyVelocityTask.keywords,
        *("contact_cost_weight", "contact_force_range", "main_body", "include_cfrc_ext_in_observation"),
    )
    info_keys = (*BodyVelocityTask.info_keys, "reward_contact")
    frame_skip = 5
    settings = {"steps": 24_000_000, "longest_hold": 1, "update_ratio": 1 / 128}  # noqa: RUF012
    # Short training episodes, because an ant on its back still counts as healthy.
    unmodified_settings = {"episode_steps": 300}  # noqa: RUF012
    reset_noise = 0.1
    has_normal_velocities = True
    ctrl_cost_weight = 0.5
    healthy_z_range = (0.2, 1.0)
    contact_cost_weight = 5e-4
    contact_force_range = (-1, 1)
    main_body: int | str = 1
    include_cfrc_ext_in_observation = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if "main_body" in options:
            names = [self.model.body(k).name for k in range(self.model.nbody)]
            if type(self.main_body) not in (int, str) or self.main_body not in (*range(len(names)), *names):
                raise ValueError(
                    f"the option main_body must be a body id below {len(names)} or one of "
                    f"{', '.join(filter(None, names))}, not {self.main_body!r}"
                )

    @classmethod
    def default_options(cls) -> dict[str, Any]:
        return super().default_options() | {"main_body": None}  # None accepts both an id and a name.

    def observe(self, data: Data, memory: Memory) -> jax.Array:
        parts = [self._observed_positions(data), data.qvel]
        if self.include_cfrc_ext_in_observation:
            parts.append(self._contact_forces(data).ravel())
        return jnp.concatenate(parts)

    def reward(self, before: Snapshot, data: Data, action: jax.Array) -> jax.Array:
        costs = self._control_cost(action) + self._contact_cost(data)
        return self._reward_for_speed(before, data) + self._reward_for_health(data, before.memory) - costs

    def measure(self, last: Info, data: Data, action: jax.Array) -> Info:
        return super().measure(last, data, action) | {"reward_contact": -self._contact_cost(data)}

    def _position(self, data: Data, axis: int = 0) -> jax.Array:
        return data.xpos[self.model.body(self.main_body).id, axis]

    def _contact_forces(self, data: Data) -> jax.Array:
        return jnp.clip(data.cfrc_ext[1:], *self.contact_force_range)

    def _contact_cost(self, data: Data) -> jax.Array:
        return self.contact_cost_weight * jnp.sum(self._contact_forces(data) ** 2)
