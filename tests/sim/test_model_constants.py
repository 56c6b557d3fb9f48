"""Randomized masses change the model's constants as `mj_setConst` does."""

import functools

import jax
import mujoco
import numpy as np
import pytest

import rwtq_envs
from mjx_rwtq.sim.backends.model_constants import compute_constant_offsets

MIXED_XML = """
<mujoco>
  <worldbody>
    <site name="hook" pos="0 0 1"/>
    <body pos="1 0 0"><geom size=".1"/></body>
    <body><joint name="rail" type="slide" armature=".5"/><geom size=".1"/></body>
    <body><joint name="wheel"/><geom size=".1"/></body>
    <body euler="10 20 30">
      <joint type="ball" armature=".01"/><geom type="box" size=".1 .2 .3" pos=".1 0 0" euler="0 30 0"/>
      <body pos=".3 0 0"><geom size=".05"/><site name="hand"/></body>
    </body>
    <body><freejoint/><geom type="capsule" size=".1 .2"/></body>
  </worldbody>
  <tendon><spatial name="rope" armature=".3"><site site="hook"/><site site="hand"/></spatial></tendon>
  <actuator><motor joint="wheel" gear="3"/><muscle tendon="rope" lengthrange="0 2"/></actuator>
</mujoco>
"""
SPECS = {
    "mixed": lambda: mujoco.MjSpec.from_string(MIXED_XML),
    "ant": lambda: rwtq_envs.load("Ant-v5").spec(),
}


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_constant_offsets_match_mj_setconst(spec):
    rng, spec = np.random.default_rng(0), spec()
    for body in spec.bodies:
        body.simple = all(joint.type == mujoco.mjtJoint.mjJNT_SLIDE for joint in body.joints)
    original, model = spec.compile(), spec.compile()
    fields = "body_mass", "body_inertia", "dof_armature", "actuator_gear"
    parameters = {name: (x := getattr(original, name)) * rng.uniform(0.5, 3, x.shape) for name in fields}
    shift = rng.uniform(-0.05, 0.05, (original.nbody, 3))
    parameters["body_ipos"] = original.body_ipos + shift * (original.body_simple == 0)[:, None]
    for name, values in parameters.items():
        setattr(model, name, values)
    mujoco.mj_setConst(model, mujoco.MjData(model))

    offsets = jax.jit(functools.partial(compute_constant_offsets, original))(parameters)
    assert offsets.keys() >= {"body_subtreemass", "body_invweight0", "dof_invweight0", "tendon_invweight0"}
    for name, offset in offsets.items():
        actual = getattr(original, name) + offset
        np.testing.assert_allclose(actual, getattr(model, name), rtol=2e-4, atol=1e-5, err_msg=name)


def test_constant_offsets_are_empty_for_non_inertial_parameters():
    model = mujoco.MjModel.from_xml_string(MIXED_XML)
    assert not compute_constant_offsets(model, {"geom_friction": model.geom_friction})
