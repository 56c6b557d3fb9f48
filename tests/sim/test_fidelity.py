"""`auto` matches C MuJoCo for every model feature, through a correction or a fallback."""

import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from mjx_rwtq import InputError
from mjx_rwtq.sim.backends.selection import make_dynamics, select_backend
from mjx_rwtq.sim.wrappers.vector_env import MjxVectorEnv
from rwtq_envs.task import Snapshot, Task

XML = """
<mujoco>
  <option timestep="0.01" {option}/>
  <worldbody>
    <site name="hook" pos="0 0 1"/>{world}
    <body name="cart">
      <joint name="rail" type="slide" axis="1 0 0" {joint}/><geom size=".1" mass="1" {geom}/>
      <site name="eye"/>
    </body>
  </worldbody>
  <actuator><{actuator} name="push" joint="rail" ctrlrange="-1 1"/></actuator>
  {sections}
</mujoco>
"""
DEFAULTS = dict.fromkeys(["option", "world", "geom", "sections"], "")
DEFAULTS |= {"joint": 'damping="1"', "actuator": "motor"}
ROPE = '<tendon><spatial stiffness="9"><site site="hook"/><site site="eye"/></spatial></tendon>'
BALL = '<body name="ball" pos="0 1 0"><freejoint/><geom type="ellipsoid" size=".1 .2 .3" contype="0"/></body>'


class CartTask(Task):
    def __init__(self, parameters=None, observed_field="sensordata", **fragments):
        self._xml = XML.format(**DEFAULTS | fragments)
        self._parameters, self._observed_field = parameters or {}, observed_field
        self.keyframe = "start" if "<key " in self._xml else None

    def spec(self):
        return mujoco.MjSpec.from_string(self._xml)

    def reset(self, key):
        return Snapshot(self.home.qpos, self.home.qvel, (), self._parameters)

    def observe(self, data, memory):
        return jnp.concatenate([data.qvel, data.qpos, getattr(data, self._observed_field).ravel()])

    def reward(self, before, data, action):
        return 0.0


def roll_out_auto(task, step_count=20):
    """Return the backend that `auto` selects, and its observations under a constant action of 1."""
    backend = select_backend(make_dynamics(task, "auto"), "auto", 1)
    envs = MjxVectorEnv(backend, 1, AutoresetMode.DISABLED)
    envs.reset(seed=0)
    return backend, np.array([envs.step(np.ones((1, 1)))[0][0] for _ in range(step_count)])


def roll_out_mj_step(task, step_count=20):
    model = task.spec().compile()
    data, observations = mujoco.MjData(model), []
    for name, values in task._parameters.items():
        setattr(model, name, values)
    mujoco.mj_setConst(model, data)
    mujoco.mj_resetDataKeyframe(model, data, 0)
    data.ctrl = 1
    for _ in range(step_count):
        mujoco.mj_step(model, data)
        observations.append(
            np.concatenate([data.qvel, data.qpos, getattr(data, task._observed_field).ravel()])
        )
    return np.array(observations)


def test_auto_preserves_actuator_delay():
    _, observations = roll_out_auto(CartTask(actuator='motor delay="0.03" nsample="5"'), 5)
    np.testing.assert_allclose(observations[:, 0], [0, 0, 0, 0.0099, 0.0197], atol=1e-5)


UNSUPPORTED_CASES = {
    "the delay of sensor 0": CartTask(
        sections='<sensor><jointvel joint="rail" delay=".02" nsample="3"/></sensor>'
    ),
    "actearly of actuator 'push'": CartTask(actuator='general dyntype="filter" dynprm=".1" actearly="true"'),
    "the armature of actuator 'push'": CartTask(actuator='motor armature="1"'),
    "the damping of actuator 'push'": CartTask(actuator='motor damping="5"'),
    "the nonlinear damping of joint 'rail'": CartTask(joint='damping="1 50"'),
    "the nonlinear stiffness of joint 'rail'": CartTask(joint='stiffness="1 500"'),
    "disabled actuator groups": CartTask(option='actuatorgroupdisable="0"'),
    "noslip": CartTask(option='noslip_iterations="5"', joint='frictionloss="2"'),
    "ellipsoid fluid model": CartTask(option='viscosity="1" density="1000"', geom='fluidshape="ellipsoid"'),
    "the motion of equality 0": CartTask(
        world=BALL, sections='<equality><connect body1="ball" body2="cart" anchor="0 .3 0"/></equality>'
    ),
    "single free body": CartTask(
        world=BALL.replace("contype", 'conaffinity="0" contype'), option='integrator="implicitfast"'
    ),
    "tendon forces": CartTask(sections=f'{ROPE}<sensor><force site="eye"/></sensor>'),
    "sensor 'joules' of type e_kinetic": CartTask(sections='<sensor><e_kinetic name="joules"/></sensor>'),
    "nonzero gap": CartTask(
        world='<geom type="plane" size="1 1 1" pos="0 0 -.3"/>',
        geom='gap=".5"',
        sections='<sensor><contact body1="cart" data="found dist"/></sensor>',
    ),
    "IMPLICIT": CartTask(option='integrator="implicit"'),
    "data.body_awake": CartTask(observed_field="body_awake"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("cause", "task"), UNSUPPORTED_CASES.items(), ids=UNSUPPORTED_CASES)
def test_unsupported_feature_falls_back_under_auto_and_raises_under_jax(cause, task):
    backend, observations = roll_out_auto(task)
    assert backend.name == "mujoco" and cause in backend.note
    np.testing.assert_allclose(observations, roll_out_mj_step(task), rtol=1e-6, atol=1e-30)
    with pytest.raises(InputError, match=f"{cause}.*--physics mujoco"):
        _ = make_dynamics(task, "jax").reward_term_names


def test_flex_with_ipc_contacts_is_rejected():
    cloth = (
        '<flexcomp name="cloth" type="grid" count="3 3 1" spacing=".1 .1 .1" dim="2" radius=".01">'
        '<contact ipc="true"/><edge equality="true"/></flexcomp>'
    )
    with pytest.raises(InputError, match="ipc contacts cannot be saved"):
        roll_out_auto(CartTask(option='integrator="discrete"', world=cloth))


WALL = '<geom type="plane" size="1 1 1" pos=".099 0 0" zaxis="-1 0 0"/>'


@pytest.mark.slow
def test_unconverged_solver_falls_back_to_c_mujoco():
    floor = '<geom type="plane" size="5 5 1" pos="0 0 -.2"/>'
    stick = '<body pos="0 1 0" euler="0 60 20"><freejoint/><geom type="capsule" size=".1 .2"/></body>'
    task = CartTask(option='iterations="1" ls_iterations="1"', world=floor + stick)
    backend, observations = roll_out_auto(task)
    assert backend.name == "mujoco" and 'iterations="1"' in backend.note
    np.testing.assert_allclose(observations, roll_out_mj_step(task), rtol=1e-4, atol=1e-5)


CORRECTED_CASES = {
    "a keyframe's mocap pose": CartTask(
        world='<body mocap="true"/>',
        sections='<keyframe><key name="start" mpos="1 2 3" mquat="0 1 0 0"/></keyframe>',
        observed_field="xpos",
    ),
    "a servo at its force range": CartTask(
        option='integrator="implicitfast"', actuator='position kp="1e4" kv="500" forcerange="-9 9"'
    ),
    "a servo at its joint's force range": CartTask(
        option='integrator="implicitfast"',
        actuator='position kp="1e4" kv="500"',
        joint='actuatorfrcrange="-9 9"',
    ),
    "a randomized mass in contact": CartTask(
        {"body_mass": np.array([0, 8.0])}, world=WALL, geom='condim="1"', actuator='motor gear="200"'
    ),
    "friction loss added by randomization": CartTask({"dof_frictionloss": np.array([0.5])}),
    "friction loss removed by randomization": CartTask(
        {"dof_frictionloss": np.zeros(1)}, joint='frictionloss="2"'
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("task", CORRECTED_CASES.values(), ids=CORRECTED_CASES)
def test_corrected_feature_matches_c_mujoco_in_kernel(task):
    backend, observations = roll_out_auto(task)
    assert backend.name == "fused", backend.note
    np.testing.assert_allclose(observations, roll_out_mj_step(task), rtol=1e-4, atol=2e-6)
