"""A point in 3D that is rewarded only while it is within 5 cm of a random goal."""

import jax
import jax.numpy as jnp
import mujoco

from rwtq_envs.task import Snapshot, Task

MODEL = """
<mujoco>
  <option timestep="0.05" gravity="0 0 0"/>
  <default><joint type="slide" damping="1"/><motor gear="2" ctrlrange="-1 1"/></default>
  <worldbody><body>
    <joint name="x" axis="1 0 0"/><joint name="y" axis="0 1 0"/><joint name="z" axis="0 0 1"/>
    <geom size="0.05" mass="0.001"/>
  </body></worldbody>
  <actuator><motor joint="x"/><motor joint="y"/><motor joint="z"/></actuator>
</mujoco>
"""


def is_at_goal(position, goal):
    return jnp.linalg.norm(position - goal, axis=-1) < 0.05


class SparseReach(Task):
    episode_steps = 25
    settings = {"steps": "150k", "gamma": 0.95}  # noqa: RUF012

    def spec(self):
        return mujoco.MjSpec.from_string(MODEL)

    def reset(self, key):
        position, goal = jax.random.uniform(key, (2, 3), minval=-1)
        return Snapshot(position, jnp.zeros(3), memory={"goal": goal})

    def observe(self, data, memory):
        return {"position": data.qpos, "goal": memory["goal"]}

    def reward(self, before, data, action):
        return is_at_goal(data.qpos, before.memory["goal"]).astype(float)

    def measures(self, data, memory):
        return {"success": is_at_goal(data.qpos, memory["goal"])}
