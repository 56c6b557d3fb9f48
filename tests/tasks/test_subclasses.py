"""Settings and simplifications that were tuned for a built-in task do not change a subclass's behavior."""

import logging

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

from mjx_rwtq import InputError
from mjx_rwtq.sim.backends import selection
from mjx_rwtq.sim.backends.mjx_features import get_colliding_pairs
from mjx_rwtq.training import task_defaults
from mjx_rwtq.user_code import fingerprint
from rwtq_envs.ant import Ant
from rwtq_envs.humanoid import Humanoid
from rwtq_envs.parts import servos
from rwtq_envs.planar import HalfCheetah
from rwtq_envs.robots.joystick import Joystick
from support import resolve_settings


@pytest.mark.parametrize(
    ("cls", "tuned"),
    [
        (HalfCheetah, {"episode_steps": 250}),
        (Ant, {"episode_steps": 300}),
        (Humanoid, {"observed_values": 45, "reward_shift": -4}),
    ],
)
def test_tuned_settings_apply_only_to_unmodified_task(cls, tuned):
    assert tuned.items() <= cls(max_episode_steps=1000).settings.items()
    extended = type("Extended", (cls,), {"settings": cls.settings | {"tau": 0.1}})
    for task in cls(ctrl_cost_weight=2.0), type("Subclass", (cls,), {})(), extended():
        assert not tuned.keys() & task.settings.keys()


def test_training_uses_time_limit_of_subclass_and_of_option(caplog):
    class LongCheetah(HalfCheetah):
        episode_steps = 4000

    with caplog.at_level(logging.INFO, "mjx_rwtq"):
        assert "episode_steps" not in task_defaults.compute_task_defaults(LongCheetah(), "cpu")
    assert "LongCheetah inherits these default hyperparameters from HalfCheetah: alpha=0.3" in caplog.text
    assert (
        resolve_settings({"task": "HalfCheetah-v5", "options": {"max_episode_steps": 100}}).episode_steps
        is None
    )


def find_colliding_names(task):
    model = selection.make_dynamics(task, "mujoco", simplified=True).model
    return {frozenset(model.geom(geom).name for geom in pair[:2]) for pair in get_colliding_pairs(model)}


def rename_feet(self):
    spec = Humanoid.spec(self)
    spec.geom("left_foot").name = "left_Foot"
    return spec


@pytest.mark.parametrize(
    ("members", "geom", "collides"),
    [
        ({"spec": rename_feet}, "left_Foot", True),
        ({"terminated": lambda self, data, memory: data.time > 5}, "head", True),
        ({"reward": lambda self, before, data, action: data.qvel[1]}, "head", False),
    ],
    ids=["model", "termination", "reward"],
)
def test_humanoid_simplify_keeps_floor_contacts_that_subclass_needs(members, geom, collides):
    assert ({"floor", geom} in find_colliding_names(type("Subclass", (Humanoid,), members)())) == collides


def test_fingerprint_ignores_change_of_built_in_simplify():
    stored = {"code": "a", "text": "b", "model": "c", "simplified": "old"}
    changed = stored | {"simplified": "new"}
    assert fingerprint.find_task_changes(stored, changed, type("Subclass", (Humanoid,), {})()) == []
    custom_task = type("Custom", (Humanoid,), {"simplify": print})()
    assert fingerprint.find_task_changes(stored, changed, custom_task) == ["model"]


BIPED = """
<mujoco>
  <default><position kp="50"/><joint axis="0 1 0" armature=".1"/></default>
  <worldbody>
    <geom name="floor" type="plane" size="1 1 1"/>{world}
    <body pos="0 0 .5">
      <freejoint/><geom name="trunk" size=".1"/><site name="belly" size=".11"/>
      <body pos="0 .1 0">
        <joint name="left_hip"/><geom name="left" size=".05" pos="0 0 -.45"/><site name="toe" pos="0 0 -.5"/>
      </body>
      <body pos="0 -.1 0"><joint name="right_hip"/><geom name="right" size=".05" pos="0 0 -.45"/></body>
    </body>
  </worldbody>
  <actuator>{actuators}</actuator>
  <sensor><touch name="belly" site="belly"/><touch name="toe" site="toe"/></sensor>
  <keyframe><key name="home" qpos="0 0 .5 1 0 0 0 .1 .1"/></keyframe>
</mujoco>
"""
MOTORS = "".join(f'<motor joint="{side}_hip" gear="10" ctrlrange="-2 3"/>' for side in ("left", "right"))


class Biped(Joystick):
    keyframe, joints, reach, fallen_height = "home", 2, 0.5, 0.2
    soles, sides = (("left",), ("right",)), (("left", "right"),)
    gait, strides_per_second, foot_lift, bend = (0, 0.5), 2.0, 0.05, (0.3,)
    world, actuators = "", '<position joint="left_hip"/><position joint="right_hip"/>'

    def spec(self):
        return mujoco.MjSpec.from_string(BIPED.format(world=self.world, actuators=self.actuators))


def make_biped(**members):
    return type("Subclass", (Biped,), members)()


def test_joystick_simplify_keeps_contacts_with_obstacles():
    world = '<geom name="wall" size="1" pos="3 0 0"/>'
    pairs = [("floor", "left"), ("floor", "right"), ("wall", "left"), ("wall", "right"), ("wall", "trunk")]
    assert find_colliding_names(make_biped(world=world)) == set(map(frozenset, pairs))


@pytest.mark.parametrize(
    ("members", "reason"),
    [
        ({"terminated": lambda self, data, memory: False}, "overrides terminated"),
        ({"fallen_height": 0}, "does not terminate with its trunk on the floor"),
        ({"reward": lambda self, before, data, action: -data.cfrc_ext[1, 5]}, "the task's reward"),
        ({"observe_for_critic": lambda self, data, _: self.sensor(data, "belly")}, "the task's observation"),
        ({"reward": lambda self, _, data, action: data.cfrc_ext[2, 5] + self.sensor(data, "toe")[0]}, None),
    ],
    ids=["termination", "no fall", "trunk force", "trunk sensor", "foot force"],
)
def test_joystick_simplify_is_skipped_if_subclass_needs_removed_contacts(members, reason, caplog):
    assert ({"floor", "trunk"} in find_colliding_names(make_biped(**members))) == bool(reason)
    assert reason in caplog.text if reason else not caplog.text


def compute_joint_torques(task, targets):
    memory = {"actions": jnp.zeros((2, 2)), "delay": 0, "push": jnp.zeros(3)}
    data = mujoco.MjData(task.model)
    data.ctrl = jax.jit(lambda: task.inputs(None, memory, jnp.array(targets))["ctrl"])()
    mujoco.mj_forward(task.model, data)
    return data.qfrc_actuator[6:]


def test_joystick_maps_targets_to_reordered_and_geared_servos():
    task = make_biped(actuators='<position joint="right_hip" gear="2"/><position joint="left_hip"/>')
    expected = [50 * 0.1, 50 * 2**2 * 0.3]
    np.testing.assert_allclose(compute_joint_torques(task, [0.1, 0.3]), expected, rtol=1e-6)


def test_convert_motors_makes_servos_with_same_torque_limits():
    def spec(self):
        servos.convert_motors(spec := Biped.spec(self), stiffness=[40, 60], damping=1)
        return spec

    task = make_biped(actuators=MOTORS, spec=spec)
    np.testing.assert_allclose(compute_joint_torques(task, [0.1, 0.2]), [4, 12], rtol=1e-6)
    np.testing.assert_allclose(compute_joint_torques(task, [-9.0, 9.0]), [-20, 30])
    np.testing.assert_allclose(task.home.ctrl, 0.1)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"actuators": MOTORS}, "'left_hip' needs one position servo.*convert_motors"),
        ({"soles": (("right",), ("left",))}, "'left_hip', which does not move sole 'right'"),
        ({"sides": (("Left", "Right"),)}, "prefix 'Left' in sides matches no joint"),
        ({"sides": (("left_", "right_"),)}, r"match none of \['left', 'right'\]"),
    ],
    ids=["motors", "leg order", "letter case", "unpaired soles"],
)
def test_joystick_rejects_unsuitable_model(members, message):
    with pytest.raises(InputError, match=message):
        _ = selection.make_dynamics(make_biped(**members), "mujoco").output_shapes
