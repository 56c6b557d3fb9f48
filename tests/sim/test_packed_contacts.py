"""Compares packed contacts with C MuJoCo, on model features that the built-in tasks do not use."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

from mjx_rwtq.sim.backends.batching import make_fused_backend
from mjx_rwtq.sim.backends.mjx_engine import make_kernel_engine
from mjx_rwtq.sim.dynamics import Dynamics
from mjx_rwtq.sim.solver.contacts import BodyPairJacobians, ContactTerm, PerContactJacobians
from physics_checks import assert_packed_step_matches_c_mujoco
from rwtq_envs.task import Task
from support import make_task_backend

XML = """
<mujoco>
  <option timestep="0.004" {option}/>
  <default><geom {geoms}/></default>
  <worldbody>
    <geom name="floor" type="plane" size="5 5 1"/>
    <body name="trunk" pos="0 0 .14" euler="5 10 0">
      <freejoint/><geom type="capsule" fromto="-.2 0 0 .2 0 0" size=".06"/><site name="imu" size=".2"/>
      <body name="leg" pos=".2 0 0">
        <joint name="hip" axis="0 1 0" range="-20 20" damping=".3" {joints}/>
        <geom name="leg" type="capsule" fromto="0 0 0 .2 0 -.05" size=".04"/>
      </body>
      <body pos="-.2 0 0">
        <joint name="tail" axis="0 0 1" armature=".02" {joints}/><geom pos="-.1 0 -.04" size=".07" {tail}/>
      </body>
    </body>
    <body name="ball" pos=".05 .03 .28"><freejoint/><geom name="ball" size=".08"/></body>
  </worldbody>
  <actuator>
    <motor joint="hip" gear="6" ctrlrange="-1 1"/><motor joint="tail" gear="3" ctrlrange="-1 1"/>
  </actuator>
  <sensor><accelerometer site="imu"/><gyro site="imu"/>{sensors}</sensor>
  {sections}
</mujoco>
"""
PAIR = """<contact>
    <pair geom1="floor" geom2="leg" friction=".3 .9" solreffriction=".05 1" solref=".03 .8" margin=".01"/>
</contact>"""
CONTACT_SENSORS = """
    <touch site="imu"/>
    <contact geom1="ball" data="found force torque dist pos normal tangent linvel angvel" reduce="maxforce"/>
    <contact geom2="floor" num="3" data="found force dist" reduce="mindist"/>
"""
EQUALITY = '<equality><joint joint1="hip" joint2="tail"/></equality>'


class Creature(Task):
    frame_skip = 4

    def __init__(self, **fragments):
        self.fragments = (
            dict.fromkeys(["option", "geoms", "joints", "tail", "sensors", "sections"], "") | fragments
        )

    def spec(self):
        return mujoco.MjSpec.from_string(XML.format(**self.fragments))

    def observe(self, data, memory):
        return jnp.concatenate([data.qpos, data.qvel, data.sensordata / 100, data.cfrc_ext.ravel() / 100])

    def reward(self, before, data, action):
        return data.qpos[2]


class RandomFrictionCreature(Creature):
    def reset(self, key):
        friction = jax.random.uniform(key, (self.model.ngeom, 3), minval=0.2) * self.model.geom_friction
        return super().reset(key)._replace(parameters={"geom_friction": friction})


@pytest.mark.slow
@pytest.mark.parametrize(
    "task",
    [
        Creature(geoms='condim="1"'),
        Creature(tail='condim="6" friction="1 .05 .02"', geoms='condim="1"', sections=PAIR),
        Creature(geoms='condim="4" friction=".7 .03"', option='integrator="implicitfast" impratio="3"'),
        Creature(joints='frictionloss="1.5"', sections=EQUALITY, option='integrator="RK4"'),
        RandomFrictionCreature(),
        Creature(
            option='cone="elliptic" impratio="10"', tail='condim="6"', sections=PAIR, sensors=CONTACT_SENSORS
        ),
        Creature(option='iterations="6" ls_iterations="8"'),
    ],
    ids=[
        "frictionless",
        "mixed dimensions",
        "torsion",
        "equality and friction loss",
        "randomized",
        "elliptic cone and contact sensors",
        "few iterations",
    ],
)
def test_packed_step_matches_c_mujoco_with_sensors_and_forces(task):
    forces = assert_packed_step_matches_c_mujoco(make_task_backend(task))[:, -6 * task.model.nbody :]
    assert (abs(forces).max(axis=1) > 0.01).mean() > 0.5


@pytest.mark.parametrize("jacobians_cls", [PerContactJacobians, BodyPairJacobians])
def test_add_terms_matches_dense_jacobians(jacobians_cls):
    normal = np.random.default_rng(0).normal
    signs = np.array([[1, 1, 0, 0], [1, 0, 1, 0], [1, 1, 0, 0], [0, -1, 1, 0]], np.float32)
    pairs, twists, axes = np.array([0, 0, 2, 3, 1]), normal(size=(4, 6)), normal(size=(5, 3, 6))
    gradients, roots, rates = normal(size=(5, 3)), normal(size=(5, 3, 3)), normal(size=4)
    terms, dense = ContactTerm(pairs, axes, gradients, roots @ roots.mT), axes @ twists.T * signs[pairs, None]
    origin = jnp.ones(3)
    anchors = [jnp.tile(origin, (4, 1))] if jacobians_cls is BodyPairJacobians else []
    jacobians = jacobians_cls(jnp.asarray(twists), origin, signs, *anchors)

    gradient, hessian = jacobians.add_terms(
        (jnp.ones(4), jnp.eye(4)), 4, lambda k: ContactTerm(*(jnp.asarray(x)[k] for x in terms))
    )
    assert np.allclose(gradient, 1 + np.einsum("ka,kaf->f", gradients[:4], dense[:4]), atol=1e-4)
    assert np.allclose(hessian, np.eye(4) + (dense.mT @ terms.hessian @ dense)[:4].sum(axis=0), atol=1e-3)
    assert np.allclose(axes[3] @ jacobians.compute_twist(3, rates), dense[3] @ rates, atol=1e-4)


class BallRing(Creature):
    """Every ball rests on the floor, so the list of contacts is full."""

    def __init__(self, ball_count):
        geom = '<geom pos="1 0 0" size=".05"/>'
        balls = f'<replicate count="{ball_count}" euler="0 0 {360 / ball_count}">{geom}</replicate>'
        self.xml = (
            '<mujoco><worldbody><geom type="plane" size="5 5 1"/><body pos="0 0 .048">'
            f'<joint name="lift" type="slide"/><joint type="ball"/>{balls}</body></worldbody>'
            '<actuator><motor joint="lift" ctrlrange="-1 1"/></actuator></mujoco>'
        )

    def spec(self):
        return mujoco.MjSpec.from_string(self.xml)


@pytest.mark.slow
def test_contact_list_holds_every_possible_contact():
    task = BallRing(100)
    assert task.home.ncon == 100
    assert_packed_step_matches_c_mujoco(make_task_backend(task))


@pytest.mark.slow
def test_kernel_size_grows_only_by_geom_positions():
    small_size, large_size = (
        make_fused_backend(Dynamics(BallRing(count), engine=make_kernel_engine), "cuda").step.code.count(b";")
        for count in (20, 100)
    )
    assert (large_size - small_size) / 80 < 25  # With MJX's rows, over 1,000 statements per geom.
