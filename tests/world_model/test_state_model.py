"""With a perfect prediction, an imagined step must equal C MuJoCo's."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from mjx_rwtq.sim.backends import batching
from mjx_rwtq.sim.backends.mujoco_engine import MujocoEngine
from mjx_rwtq.sim.dynamics import Dynamics, scale_action
from mjx_rwtq.world_model.selection import make_world_model, record_predicted_fields
from mjx_rwtq.world_model.surrogate import Smoothing
from rwtq_envs.task import Snapshot, Task

pytestmark = pytest.mark.slow

COUNT = 32
XML = """
<mujoco>
  <option timestep="0.005"/>
  <worldbody>
    <geom type="plane" size="0 0 1"/>
    <body name="trunk" pos="0 0 .15"><freejoint/><geom type="box" size=".1 .1 .1"/>
      <body pos=".2 0 0"><joint name="hip" axis="0 1 0" range="-60 60" damping="1"/>
        <geom type="capsule" fromto="0 0 0 0 0 -.1" size=".05"/><site name="foot" pos="0 0 -.1" size=".1"/>
      </body>
      <body pos="-.2 0 0"><joint type="ball" damping=".1"/><geom size=".05" pos="0 0 .1"/></body>
    </body>
    <body pos="0 .5 .1"><freejoint/><geom size=".1"/></body>
  </worldbody>
  <actuator><position joint="hip" kp="20" timeconst=".05" ctrlrange="-1 1"/></actuator>
  <sensor><touch name="touch" site="foot"/><velocimeter site="foot"/></sensor>
</mujoco>
"""


class Hopper3d(Task):
    """It reads computed and predicted fields, a randomized parameter, and task state of several dtypes."""

    frame_skip = 4

    def spec(self):
        return mujoco.MjSpec.from_string(XML)

    def reset(self, key):
        noise = jax.random.uniform(key, (self.model.nv + 1,), minval=-1)
        memory = {"key": key, "count": 0, "is_down": False, "height": jnp.float16(0)}
        parameters = {
            "body_mass": (2 + noise[0]) * self.model.body_mass,
            "dof_damping": self.model.dof_damping,
        }
        return Snapshot(self.home.qpos, noise[1:], memory, parameters)

    def next_memory(self, memory, data, action):
        is_down, height = self.sensor(data, "touch")[0] > 1, jnp.float16(data.qpos[2])
        return {
            "key": jax.random.split(memory["key"])[0],
            "count": memory["count"] + 1,
            "is_down": is_down,
            "height": height,
        }

    def observe(self, data, memory):
        noise = jax.random.normal(memory["key"])
        scalars = jnp.array([noise, memory["count"], memory["is_down"], data.time])
        return jnp.concatenate([scalars, data.qpos, data.qvel, data.act, data.site_xpos[0], data.ctrl])

    def observe_for_critic(self, data, memory):
        return {"forces": 0.01 * data.cfrc_ext, "sensors": 0.01 * data.sensordata}

    def reward(self, before, data, action):
        progress = (data.qpos[0] - before.qpos[0]) * before.parameters["body_mass"][1]
        return {"progress": progress, "effort": -(action[0] ** 2)}

    def terminated(self, data, memory):
        return memory["is_down"]


@pytest.fixture(scope="module")
def dynamics():
    return record_predicted_fields(Dynamics(Hopper3d(), engine=MujocoEngine))


@pytest.fixture(scope="module")
def world_model(dynamics):
    return make_world_model(dynamics, dynamics.observation_spec, use_kernels=True)


@pytest.fixture(scope="module")
def transition(dynamics):
    backend, keys = batching.make_mujoco_backend(dynamics), jax.random.split(jax.random.key(0), COUNT)
    action = jnp.linspace(-1, 1, COUNT)[:, None]
    step = jax.jit(lambda state: backend.step(state, scale_action(dynamics.task, action)))
    state = jax.jit(lambda: backend.start(jax.vmap(dynamics.checked_task.reset)(keys)))()
    for _ in range(5):
        state = step(state).world
    return state, action, step(state)


def test_model_predicts_only_fields_that_state_does_not_determine(dynamics, world_model):
    assert dynamics.recorded_fields == ("cfrc_ext", "sensordata")
    assert world_model.logit_size == 6 * dynamics.model.nbody + 1  # The velocimeter is computed.


def test_perfect_prediction_reproduces_simulator_step(world_model, transition):
    before, action, expected = transition

    @jax.jit
    def imagine_step():
        state = world_model.pack_state(before, before.observation)
        outcome = world_model.pack_outcome(expected.world, None, None, None)
        target = world_model.compute_target(state, outcome)
        prediction = jnp.hstack([target.values, 2 * target.labels - 1])
        smoothing = Smoothing(jnp.ones(world_model.margin_size), jnp.float32(1))
        recorded = world_model.pack_state(expected.world, expected.world.observation)
        return world_model.imagine_step(state, action, prediction, smoothing), recorded

    step, recorded = imagine_step()
    assert 0 < expected.terminated.sum() < COUNT
    np.testing.assert_array_equal(step.terminated, expected.terminated)
    np.testing.assert_array_equal(step.state.words, recorded.words)
    np.testing.assert_allclose(step.state.values, recorded.values, atol=2e-4)
    np.testing.assert_allclose(step.reward, expected.reward, atol=1e-4)
    np.testing.assert_allclose(
        step.penalty, np.maximum(-expected.terms["progress"], 0) + action[:, 0] ** 2, atol=1e-4
    )
    # A velocity sensor lags by one substep in MuJoCo, and not in the model.
    np.testing.assert_allclose(step.state.observation[:, :-3], recorded.observation[:, :-3], atol=1e-4)
    np.testing.assert_allclose(step.state.observation[:, -3:], recorded.observation[:, -3:], atol=0.02)


def test_features_ignore_position_and_heading(world_model, transition):
    state, action, _ = transition
    qpos, qvel, rotation = (
        np.array(state.motion.qpos),
        np.array(state.motion.qvel),
        Rotation.from_rotvec([0, 0, 2]),
    )
    for start, dof in (0, 0), (12, 10):
        qpos[:, start : start + 3] = rotation.apply(qpos[:, start : start + 3]) + np.array([3, -2, 0])
        orientation = Rotation.from_quat(qpos[:, start + 3 : start + 7], scalar_first=True)
        qpos[:, start + 3 : start + 7] = (rotation * orientation).as_quat(scalar_first=True)
        qvel[:, dof : dof + 3] = rotation.apply(qvel[:, dof : dof + 3])
    moved = state._replace(motion=state.motion._replace(qpos=qpos, qvel=qvel))
    compute_features = jax.jit(
        lambda x: world_model.compute_features(world_model.pack_state(x, x.observation), action)
    )
    np.testing.assert_allclose(compute_features(moved), compute_features(state), atol=2e-3)
