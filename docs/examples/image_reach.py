"""An actor that finds its goal in an image, with critics that receive the goal's position instead."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import mujoco

from mjx_rwtq.agents import ObservationSpec, Sac
from rwtq_envs.task import Snapshot, Task

MODEL = """<mujoco><option timestep="0.05" gravity="0 0 0"/>
  <default><joint type="slide" damping="1"/><motor gear="2" ctrlrange="-1 1"/></default>
  <worldbody><body><joint name="x" axis="1 0 0"/><joint name="y" axis="0 1 0"/>
    <geom size="0.05" mass="0.001"/></body></worldbody>
  <actuator><motor joint="x"/><motor joint="y"/></actuator></mujoco>"""


class ImageReach(Task):
    episode_steps = 20
    settings = {"steps": "50k", "warmup_steps": "5k", "critic_groups": ["position", "goal"]}  # noqa: RUF012

    def spec(self):
        return mujoco.MjSpec.from_string(MODEL)

    def reset(self, key):
        return Snapshot(jnp.zeros(2), jnp.zeros(2), memory=jax.random.uniform(key, (2,), minval=-1))

    def observe(self, data, goal):
        row, column = jnp.exp(-8 * (jnp.linspace(-1, 1, 8) - goal[:, None]) ** 2)
        return {"position": data.qpos, "image": (255 * jnp.outer(row, column)).astype(jnp.uint8)}

    def observe_for_critic(self, data, goal):
        return {"goal": goal}

    def reward(self, before, data, action):
        return -jnp.linalg.norm(data.qpos - before.memory)


class ConvActor(nn.Module):
    spec: ObservationSpec
    outputs: int

    @nn.compact
    def __call__(self, x):
        groups = self.spec.split(x)  # "image" is [batch, 8, 8], and "position" is [batch, 2].
        features = nn.relu(nn.Conv(4, (3, 3), strides=2)(groups["image"][..., None]))
        x = jnp.hstack([features.reshape(len(x), -1), groups["position"]])
        return nn.Dense(self.outputs)(nn.relu(nn.Dense(64)(x)))


class ConvSac(Sac):
    def make_actor(self, outputs):
        return ConvActor(self.spaces.actor_input, outputs)
