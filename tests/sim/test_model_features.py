"""Common model features compile into a kernel that matches C MuJoCo."""

import jax.numpy as jnp
import mujoco
import pytest
from gymnasium.vector import AutoresetMode

from mjx_rwtq.sim.validation.backend_check import BackendComparison, ErrorPercentiles
from mjx_rwtq.sim.validation.reference_samples import ReferenceSampler
from mjx_rwtq.sim.wrappers.evaluation_env import make_evaluation_backend
from mjx_rwtq.sim.wrappers.vector_env import MjxVectorEnv
from rwtq_envs.task import Task
from support import make_task_backend

LINKAGE = """
<option integrator="implicitfast"/>
<worldbody>
  <site name="hook" pos=".3 0 .4"/>
  <body name="upper">
    <joint name="shoulder" type="ball" damping=".1" range="0 40"/>
    <geom type="capsule" fromto="0 0 0 .2 0 0" size=".03"/>
    <body pos=".2 0 0">
      <joint name="elbow" axis="0 1 0" frictionloss=".05" armature=".01"/>
      <geom type="capsule" fromto="0 0 0 .2 0 0" size=".03"/><site name="hand" pos=".2 0 0"/>
    </body>
  </body>
  <body pos="0 1 0"><joint name="gear" armature=".01"/><geom size=".05"/></body>
</worldbody>
<tendon>
  <spatial name="rope" range="0 .55" damping=".1"><site site="hook"/><site site="hand"/></spatial>
  <fixed name="sum" stiffness="1"><joint joint="elbow" coef="1"/><joint joint="gear" coef=".5"/></fixed>
</tendon>
<equality><joint joint1="gear" joint2="elbow"/></equality>
<actuator>
  <position joint="elbow" kp="5" kv=".1" timeconst=".05" ctrlrange="-1 1"/>
  <intvelocity joint="gear" actrange="-1 1" ctrlrange="-1 1"/>
  <motor tendon="rope" gear="3" ctrlrange="-1 0"/>
</actuator>
<sensor>
  <accelerometer site="hand"/><gyro site="hand"/><tendonpos tendon="sum"/>
  <ballquat joint="shoulder"/><subtreecom body="upper"/><subtreelinvel body="upper"/>
</sensor>
"""
PILE = """
<worldbody>
  <geom type="plane" size="1 1 1"/>
  <body pos="0 0 .05"><freejoint name="crate"/><geom type="box" size=".3 .3 .05"/></body>
  <body pos=".1 0 .15"><freejoint/><geom size=".05"/><site name="skin" size=".06"/></body>
  <body pos="-.1 0 .14"><freejoint/><geom type="capsule" size=".04 .1" euler="90 0 0" condim="1"/></body>
</worldbody>
<actuator><motor joint="crate" gear="50 0 0 0 0 0" ctrlrange="-1 1"/></actuator>
<sensor><touch site="skin"/></sensor>
"""


class RandomizedTask(Task):
    frame_skip = 2
    reset_noise = 1e-3

    def __init__(self, xml):
        self._xml = xml

    def spec(self):
        return mujoco.MjSpec.from_string(f"<mujoco>{self._xml}</mujoco>")

    def reset(self, key):
        fields = "body_mass", "body_inertia", "geom_friction", "dof_damping", "actuator_gear"
        shifted = {"body_ipos": self.model.body_ipos + 0.01 * (self.model.body_mass > 0)[:, None]}
        scaled = {name: 0.7 * getattr(self.model, name) for name in fields}
        return super().reset(key)._replace(parameters=scaled | shifted)

    def observe(self, data, memory):
        return jnp.concatenate([data.qpos, data.qvel, data.act, data.sensordata, data.xmat[1].ravel()])

    def reward(self, before, data, action):
        return 0.0


@pytest.mark.slow
@pytest.mark.parametrize("xml", [LINKAGE, PILE], ids=["linkage", "pile"])
def test_kernel_matches_c_mujoco_with_randomization(xml):
    task = RandomizedTask(xml)
    kernel, reference = make_task_backend(task), make_evaluation_backend(task)
    sample = ReferenceSampler(reference).sample_rollouts()
    outputs = BackendComparison(kernel, sample).actual.outputs
    assert compute_errors(outputs.world.observation, sample.outputs.world.observation).is_acceptable

    observations = []
    for backend in kernel, reference:
        envs = MjxVectorEnv(backend, 16, AutoresetMode.DISABLED)
        envs.reset(seed=0)
        envs.action_space.seed(0)
        observations.append(envs.step(envs.action_space.sample())[0])
    assert compute_errors(*observations).median < 1e-4


def compute_errors(actual, expected):
    return ErrorPercentiles.from_errors((abs(actual - expected) / (1 + abs(expected))).max(axis=1))
