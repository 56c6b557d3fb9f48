"""A task's inputs and parameters have the same effect on every backend as in a plain C MuJoCo loop."""

import copy

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from mjx_rwtq.runtime.mujoco_state import set_pose
from mjx_rwtq.sim.backends import selection
from mjx_rwtq.sim.models import get_model_field
from mjx_rwtq.sim.wrappers.vector_env import MjxVectorEnv
from rwtq_envs.task import Snapshot, Task

ARM = """
<mujoco>
  <option timestep="0.005"/>
  <worldbody>
    <geom type="plane" size="1 1 1"/>
    <body mocap="true" pos="0 1 1"><geom size=".1"/></body>
    <body pos="0 0 .23">
      <joint name="shoulder" axis="0 1 0" damping=".1"/>
      <geom type="capsule" fromto="0 0 0 .2 0 0" size=".03"/>
      <body pos=".2 0 0">
        <joint name="elbow" axis="0 1 0" damping=".1"/>
        <geom size=".05" pos=".2 0 0"/><site name="hand" pos=".2 0 0"/>
      </body>
    </body>
    <body pos="0 -1 .049"><joint name="wheel"/><joint type="slide"/><geom size=".05" condim="1"/></body>
  </worldbody>
  <tendon>
    <fixed name="sum" stiffness="1" damping=".01" range="-.2 .6" springlength="0">
      <joint joint="shoulder" coef="1"/><joint joint="elbow" coef=".5"/>
    </fixed>
    <fixed name="wheel"><joint joint="wheel" coef="1"/></fixed>
  </tendon>
  <equality><tendon tendon1="wheel" tendon2="sum" active="false"/></equality>
  <actuator><motor joint="shoulder"/><motor joint="elbow"/></actuator>
  <sensor><force site="hand"/></sensor>
</mujoco>
"""


class Arm(Task):
    frame_skip, action_range = 4, ([-1, -1, 0], [1, 1, 2])

    def spec(self):
        return mujoco.MjSpec.from_string(ARM)

    def make_parameters(self):
        model = self.model
        scaled_fields = "geom_size", "body_pos", "tendon_stiffness", "tendon_damping", "tendon_range"
        return {name: 1.1 * getattr(model, name) for name in scaled_fields} | {
            "gravity": np.array([1, 0, -8]),
            "qpos0": np.array([0.1, -0.1, 0.05, 0]),
            "geom_pos": model.geom_pos + 0.01 * (model.geom_bodyid > 1)[:, None],
            "tendon_armature": np.array([0.01, 0.002]),
            "tendon_frictionloss": np.array([0.05, 0]),
            "tendon_lengthspring": np.full((2, 2), 0.1),
        }

    def reset(self, key):
        return Snapshot(jnp.full(4, 0.01), jnp.zeros(4), {"gain": 3.0}, self.make_parameters())

    def inputs(self, data, memory, action):
        return {
            "ctrl": memory["gain"] * (action[:2] - data.qpos[:2]) - 0.1 * data.qvel[:2],
            "xfrc_applied": jnp.zeros((5, 6)).at[3, 2].set(-4 * action[2]),
            "qfrc_applied": jnp.array([0, 0, 0.01, 0]) * jnp.sin(30 * data.time),
            "mocap_pos": jnp.array([[0.4, 0, 0.55 - data.time]]),
            "mocap_quat": jnp.array([[0.6, 0.8, 0, 0]]),
            "eq_active": jnp.array([data.time > 0.1025]),
        }

    def observe(self, data, memory):
        return {"positions": data.qpos, "velocities": 0.1 * data.qvel, "other": self.read_other_fields(data)}

    def read_other_fields(self, data):
        parts = data.xpos[1], data.xquat[1], 0.01 * data.sensordata, 0.01 * data.cfrc_ext[3]
        return jnp.concatenate(parts)

    def reward(self, before, data, action):
        return action[2]


class OpenLoopArm(Arm):
    """Its inputs do not depend on the state, so C MuJoCo runs all substeps in one host call."""

    def inputs(self, data, memory, action):
        return {"xfrc_applied": jnp.zeros((5, 6)).at[3, :3].set(action)}


def make_backend(task, physics):
    return selection.select_backend(selection.make_dynamics(task, physics), physics, 1)


def make_envs(task, physics):
    return MjxVectorEnv(make_backend(task, physics), 1, AutoresetMode.DISABLED)


def simulate_plain_mujoco(task, actions):
    model = copy.copy(task.model)
    for name, values in task.make_parameters().items():
        get_model_field(model, name)[:] = values
    mujoco.mj_setConst(model, mujoco.MjData(model))
    data = mujoco.MjData(model)
    data.mocap_pos, data.qpos = task.home.mocap_pos, 0.01
    for action in actions:
        for _ in range(task.frame_skip):
            for name, values in task.inputs(data, {"gain": 3.0}, action).items():
                getattr(data, name)[:] = values
            mujoco.mj_step(model, data)
        mujoco.mj_rnePostConstraint(model, data)
        yield np.concatenate(list(task.observe(data, None).values()))


@pytest.mark.parametrize(
    ("task_class", "physics"),
    [
        (Arm, "mujoco"),
        (OpenLoopArm, "mujoco"),
        pytest.param(Arm, "fused", marks=pytest.mark.slow),
        pytest.param(Arm, "jax", marks=pytest.mark.slow),
    ],
)
def test_inputs_and_parameters_match_plain_mujoco(task_class, physics):
    assert_matches_plain_mujoco(task_class(), physics)


def assert_matches_plain_mujoco(task, physics):
    actions = np.random.default_rng(0).uniform(*task.action_bounds, (20, 3)).astype(np.float32)
    envs = make_envs(task, physics)
    envs.reset(seed=0)
    actual = [envs.step(action[None])[0][0] for action in actions]
    np.testing.assert_allclose(actual, list(simulate_plain_mujoco(task, actions)), atol=2e-3)


class Ball(Task):
    action_range = [-1] * 3, [1] * 3

    def spec(self):
        spec = mujoco.MjSpec.from_string(
            '<mujoco><asset><hfield name="h" nrow="90" ncol="70" size="1.5 2 .05 .1"/></asset><worldbody>'
            '<geom type="hfield" hfield="h" euler="3 0 20"/>'
            '<body pos="0 0 .1"><freejoint/><geom size=".02"/></body></worldbody></mujoco>'
        )
        heights = np.random.default_rng(0).uniform(size=(30, 14))
        spec.hfields[0].userdata = np.kron(heights, np.ones((3, 5))).ravel()
        return spec

    def inputs(self, data, memory, action):
        return {"qfrc_applied": jnp.pad(0.1 * action, (0, 3))}

    def observe(self, data, memory):
        return data.qvel[:3]

    def reward(self, before, data, action):
        return 0.0


@pytest.mark.slow
def test_sphere_height_field_contact_matches_c_mujoco():
    task, rng, positions = Ball(), np.random.default_rng(0), []
    data = mujoco.MjData(task.model)
    for _ in range(200):
        data.qpos[:3] = *rng.uniform(-1, 1, 2), 0.15
        while not (mujoco.mj_forward(task.model, data) or data.ncon):
            data.qpos[2] -= 0.003
        positions.append(data.qpos - [0, 0, rng.uniform(0, 0.003), 0, 0, 0, 0])

    def step_once(physics):
        backend = make_backend(task, physics)
        states = jax.jit(backend.start)(Snapshot(np.float32(positions), jnp.zeros((200, 6))))
        return jax.jit(backend.step)(states, jnp.zeros((200, 3))).world.observation

    errors = abs(step_once("fused") - step_once("mujoco")).max(axis=1)
    assert np.percentile(errors, 90) < 1e-4


@pytest.mark.parametrize(("task_class", "expected"), [(Arm, [0.4, 0, 0.53]), (OpenLoopArm, [0, 1, 1])])
def test_pose_has_mocap_position_from_inputs(task_class, expected):
    envs = make_envs(task := task_class(), "mujoco")
    envs.reset(seed=0)
    envs.step(np.zeros((1, 3)))
    set_pose(data := mujoco.MjData(task.model), envs.get_poses()[0])
    np.testing.assert_allclose(data.mocap_pos[0], expected, atol=1e-6)
    np.testing.assert_array_equal(data.qpos, envs.get_state()[0][0])
