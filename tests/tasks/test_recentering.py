"""Recentering along `free_axes` has no effect on the model or the task, or it is disabled."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import mjx_rwtq
import rwtq_envs
from mjx_rwtq.sim.backends.mujoco_engine import MujocoEngine
from mjx_rwtq.sim.dynamics import Dynamics
from mjx_rwtq.sim.validation.dry_run import validate_task
from rwtq_envs.planar import HalfCheetah
from rwtq_envs.task import Task

MODEL = """
<mujoco>
  <asset><hfield name="hills" nrow="2" ncol="2" size="9 9 1 1"/></asset>
  <worldbody>
    <geom name="floor" type="plane" size="1 1 1" {floor}/><site name="anchor" pos="0 0 2"/>{world}
    <body name="cart" pos="0 0 .1">
      <joint name="x" type="slide" axis="1 0 0" {joint}/><joint name="y" type="slide" axis="0 1 0"/>
      <joint name="z" type="slide" axis="0 0 1"/><joint name="yaw"/>
      <geom name="hull" size=".1"/><site name="top"/>
    </body>
  </worldbody>
  <actuator><motor joint="x" ctrlrange="-1 1"/></actuator>
  <sensor>
    <framepos name="position" objtype="site" objname="top"/><rangefinder name="range" site="top"/>
  </sensor>
  {sections}
</mujoco>
"""


class Cart(Task):
    free_axes = (0, 1)

    def __init__(self, **elements):
        self.elements = dict.fromkeys(("floor", "world", "joint", "sections"), "") | elements

    def spec(self):
        return mujoco.MjSpec.from_string(MODEL.format(**self.elements))

    def observe(self, data, memory):
        return jnp.concatenate([data.qpos[2:], data.qvel, data.site_xpos[1] - data.xpos[1]])

    def reward(self, before, data, action):
        return jnp.tanh((self.sensor(data, "position")[0] - before.qpos[0]) / self.dt)


def find_unsafe_axes(task):
    return Dynamics(task, engine=MujocoEngine).unsafe_axes


def test_recentering_keeps_axes_of_invariant_task():
    assert find_unsafe_axes(Cart(world='<geom size="1" contype="0" conaffinity="0"/>')) == {}


@pytest.mark.parametrize(
    ("elements", "axes"),
    [
        ({"world": '<geom type="box" size=".1 9 1" pos="200 0 0"/>'}, [0, 1]),
        ({"world": '<geom type="plane" size="1 1 1" pos="2 0 0" zaxis="-1 0 0"/>'}, [0]),
        ({"world": '<geom type="hfield" hfield="hills" pos="0 0 -2"/>'}, [0, 1]),
        ({"floor": 'euler="1 0 0"'}, [1]),
        (
            {
                "world": '<geom name="post" size="1" pos="9 0 0" contype="0" conaffinity="0"/>',
                "sections": '<contact><pair geom1="post" geom2="hull"/></contact>',
            },
            [0, 1],
        ),
        ({"joint": 'range="-90 90"'}, [0]),
        ({"joint": 'stiffness="1"'}, [0]),
        ({"sections": '<tendon><spatial><site site="anchor"/><site site="top"/></spatial></tendon>'}, [0, 1]),
        ({"sections": '<equality><weld body1="cart" active="false"/></equality>'}, [0, 1]),
        ({"sections": '<equality><joint joint1="yaw" joint2="y"/></equality>'}, [1]),
        ({"sections": '<actuator><position joint="y" ctrlrange="-1 1"/></actuator>'}, [1]),
    ],
)
def test_recentering_is_off_for_position_dependent_model(elements, axes):
    assert list(find_unsafe_axes(Cart(**elements))) == axes


def test_recentering_is_off_for_second_body_and_for_rotation():
    class BallCart(Cart):
        free_axes = (0, 3)

        def spec(self):
            spec = super().spec()
            ball = spec.worldbody.add_body(pos=[5, 0, 0.1])
            ball.add_freejoint()
            ball.add_geom(name="ball", size=[0.1, 0, 0])
            return spec

    reasons = find_unsafe_axes(BallCart())
    assert "geom 'ball'" in reasons[0] and "not a translation" in reasons[3]


@pytest.mark.parametrize(
    ("method", "function", "result"),
    [
        ("observe", lambda self, data, memory: data.xpos[1, :1] - data.site_xpos[0, :1], "observation"),
        ("observe_for_critic", lambda self, data, memory: self.sensor(data, "position")[:1], "observation"),
        ("reward", lambda self, before, data, action: abs(before.qpos[0] - 500) < 0.1, "reward"),
        ("reward", lambda self, before, data, action: data.qpos[0] - 0.999 * before.qpos[0], "reward"),
        ("reward", lambda self, before, data, action: action[0] * data.qpos[0], "reward"),
        ("terminated", lambda self, data, memory: data.geom_xpos[1, 0] > 1000, "termination"),
        (
            "measures",
            lambda self, data, memory: {"x": jax.lax.cond(data.time > 9, abs, jnp.zeros_like, data.qpos[0])},
            "measures",
        ),
        ("first_memory", lambda self, memory, data: data.qpos[0], "memory"),
        ("inputs", lambda self, data, memory, action: {"ctrl": action - data.qpos[0]}, "inputs"),
    ],
)
def test_recentering_is_off_for_method_that_reads_position(method, function, result):
    task = type("Reader", (Cart,), {method: function})()
    assert find_unsafe_axes(task) == {0: f"it affects the task's {result}"}


def test_dry_run_reports_ignored_axes(caplog):
    validate_task(type("Lidar", (Cart,), {"observe": lambda self, data, _: self.sensor(data, "range")})())
    assert "Ignoring qpos[1] in Lidar.free_axes, because it affects the task's observation" in caplog.text


@pytest.mark.parametrize(
    "task_id", [name for name in rwtq_envs.CATALOG if name[:3] in ("Hal", "Hop", "Wal", "Hum", "Ant", "Swi")]
)
def test_recentering_keeps_axes_of_built_in_task(task_id):
    task = type("Subclass", (rwtq_envs.get_task_class(task_id),), {})()
    assert task.free_axes and find_unsafe_axes(task) == {}


def test_half_cheetah_subclass_stops_at_wall():
    class WalledCheetah(HalfCheetah):
        def spec(self):
            spec = super().spec()
            spec.worldbody.add_geom(
                type=mujoco.mjtGeom.mjGEOM_BOX, size=[0.1, 2, 2], pos=[2, 0, 0], conaffinity=1
            )
            return spec

    envs, data = mjx_rwtq.make_vec(WalledCheetah, 1, "mujoco"), WalledCheetah().home
    data.qvel[0] = 6
    envs.reset(seed=0)
    envs.set_state([data.qpos], [data.qvel])
    for _ in range(20):
        envs.step(np.zeros((1, 6)))
    mujoco.mj_step(data.model, data, nstep=20 * HalfCheetah.frame_skip)
    assert envs.get_state()[0][0, 0] == pytest.approx(data.qpos[0], abs=1e-3) and data.qpos[0] < 1.5
