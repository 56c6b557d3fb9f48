"""Gymnasium's Reacher and Pusher. Each stores its goal position in the last entries of `qpos`."""

import jax
import jax.numpy as jnp

from rwtq_envs.gymnasium_task import GymnasiumTask, Info, apply_weight
from rwtq_envs.task import Data, Memory, Snapshot


class _ArmTask(GymnasiumTask):
    keywords: tuple[str, ...] = ("reward_dist_weight", "reward_control_weight")
    info_keys: tuple[str, ...] = ("reward_dist", "reward_ctrl")
    reward_dist_weight = reward_control_weight = 1.0

    def _control_cost(self, action: jax.Array) -> jax.Array:
        return apply_weight(self.reward_control_weight, jnp.sum(action**2))

    def _start_velocities(self, key: jax.Array) -> jax.Array:
        is_arm = jnp.arange(self.model.nv) < self.model.nu
        return 0.005 * is_arm * jax.random.uniform(key, (self.model.nv,), minval=-1)

    def _place(self, data: Data, body: str) -> jax.Array:
        return data.xpos[self.model.body(body).id]


class Reacher(_ArmTask):
    model_file = "reacher.xml"
    frame_skip = 2
    episode_steps = 50
    settings = {"steps": 2_000_000, "n_step": 1, "longest_hold": 1}  # noqa: RUF012

    def reset(self, key: jax.Array) -> Snapshot:
        arm_key, goal_key, velocity_key = jax.random.split(key, 3)
        arm = 0.1 * jax.random.uniform(arm_key, (2,), minval=-1)
        area, phase = jax.random.uniform(goal_key, (2,))  # Uniform on a disk.
        goal = 0.2 * jnp.sqrt(area) * jnp.array([jnp.cos(2 * jnp.pi * phase), jnp.sin(2 * jnp.pi * phase)])
        return Snapshot(jnp.concatenate([arm, goal]), self._start_velocities(velocity_key))

    def observe(self, data: Data, memory: Memory) -> jax.Array:
        angles, goal = data.qpos[:2], data.qpos[2:]
        return jnp.concatenate([jnp.cos(angles), jnp.sin(angles), goal, data.qvel[:2], self._miss(data)[:2]])

    def reward(self, before: Snapshot, data: Data, action: jax.Array) -> jax.Array:
        return -self._distance_cost(data) - self._control_cost(action)

    def measure(self, last: Info, data: Data, action: jax.Array) -> Info:
        return {"reward_dist": -self._distance_cost(data), "reward_ctrl": -self._control_cost(action)}

    def _distance_cost(self, data: Data) -> jax.Array:
        return apply_weight(self.reward_dist_weight, jnp.linalg.norm(self._miss(data)))

    def _miss(self, data: Data) -> jax.Array:
        """Return the vector from the target to the fingertip."""
        return self._place(data, "fingertip") - self._place(data, "target")


class Pusher(_ArmTask):
    model_file = "pusher_v5.xml"
    frame_skip = 5
    episode_steps = 100
    settings = {"steps": 3_000_000, "gamma": 0.97, "n_step": 3}  # noqa: RUF012
    keywords = (*_ArmTask.keywords, "reward_near_weight")
    info_keys = (*_ArmTask.info_keys, "reward_near")
    reward_near_weight = 0.5
    reward_control_weight = 0.1

    def reset(self, key: jax.Array) -> Snapshot:
        position_key, velocity_key = jax.random.split(key)
        candidates = jax.random.uniform(
            position_key, (32, 2), minval=jnp.array([-0.3, -0.2]), maxval=jnp.array([0, 0.2])
        )
        puck = candidates[jnp.argmax(jnp.linalg.norm(candidates, axis=1) > 0.17)]  # Rejection sampling.
        return Snapshot(jnp.zeros(self.model.nq).at[7:9].set(puck), self._start_velocities(velocity_key))

    def observe(self, data: Data, memory: Memory) -> jax.Array:
        positions = [self._place(data, body) for body in ("tips_arm", "object", "goal")]
        return jnp.concatenate([data.qpos[:7], data.qvel[:7], *positions])

    def reward(self, before: Snapshot, data: Data, action: jax.Array) -> jax.Array:
        to_goal, to_hand = self._distance_costs(data)
        return -to_goal - to_hand - self._control_cost(action)

    def measure(self, last: Info, data: Data, action: jax.Array) -> Info:
        to_goal, to_hand = self._distance_costs(data)
        return {"reward_dist": -to_goal, "reward_near": -to_hand, "reward_ctrl": -self._control_cost(action)}

    def _distance_costs(self, data: Data) -> tuple[jax.Array, jax.Array]:
        hand, puck, goal = (self._place(data, body) for body in ("tips_arm", "object", "goal"))
        to_goal = apply_weight(self.reward_dist_weight, jnp.linalg.norm(puck - goal))
        return to_goal, self.reward_near_weight * jnp.linalg.norm(puck - hand)
