"""Compares a kernel's trajectories with C MuJoCo's, on models where unpatched MJX differs or diverges."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from benchmarks.random_models import ModelGenerator, XmlTask, compare_model

from mjx_rwtq.compiler import Kernel
from mjx_rwtq.sim.backends.mjx_engine import MjxEngine, make_kernel_engine
from mjx_rwtq.sim.state import SimState
from rwtq_envs.task import Snapshot

BALL = '<body pos="0 0 .1"><freejoint/><geom size=".1" {}/><site name="skin" size=".11"/></body>'
SLAB = '<geom type="box" size="9 9 .1" pos="0 0 -.1" friction="0"/>'
FIELD = '<asset><hfield name="field" nrow="2" ncol="2" size="1 1 .1 .3" elevation="0 1 1 1"/></asset>'
ARMS = """
    <body><joint name="hub"/><geom size=".1" contype="0"/>
      <body pos=".2 0 0"><joint name="left" damping=".3"/><geom pos=".1 0 0" size=".05" contype="0"/></body>
      <body pos="0 .2 0"><joint name="right" damping=".3"/><geom pos="0 .1 0" size=".05" contype="0"/></body>
    </body>"""
TENDON = """<tendon>
    <fixed name="link" {}><joint joint="left" coef="1"/><joint joint="right" coef="1"/></fixed>
</tendon>"""


def make_xml(world, option="", flags="", sections=""):
    motor = '<actuator><general site="motor" ctrlrange="-1 1"/></actuator>'
    return f"""<mujoco><option {option}><flag {flags}/></option>
        <worldbody><site name="motor"/>{world}</worldbody>{sections}{motor}</mujoco>"""


def simulate(xml, qvel, step_count, qpos=None, parameters=({},), make_engine=make_kernel_engine):
    """Return the final `qpos`, `qvel`, sensors and time per parameter set, of a kernel and of C MuJoCo."""
    task = XmlTask(xml)
    task.frame_skip, qpos = step_count, task.model.qpos0 if qpos is None else qpos
    engine = make_engine(task, task.model)

    def read_outputs(data):
        return jnp.concatenate([data.qpos, data.qvel, data.sensordata, jnp.atleast_1d(data.time)])

    def simulate_one(qvel, parameters):
        physics = engine.start(Snapshot(jnp.float32(qpos), qvel, (), parameters), read_outputs)[0]
        state = SimState(physics, (), None, parameters, engine.compute_derived(parameters))
        return engine.step(state, jnp.zeros(task.model.nu), read_outputs)[1]

    inputs = jax.tree.map(lambda *x: np.float32(x), *[(np.array(qvel), fields) for fields in parameters])
    actual = jax.jit(Kernel(simulate_one, *jax.tree.map(lambda x: x[0], inputs), platform="cpu"))(*inputs)
    expected = []
    for fields in parameters:
        model = task.spec().compile()
        for name, value in fields.items():
            setattr(model, name, value)
        data = mujoco.MjData(model)
        data.qpos, data.qvel = qpos, qvel
        mujoco.mj_step(model, data, step_count)
        expected.append(np.concatenate([data.qpos, data.qvel, data.sensordata, [data.time]]))
    return np.asarray(actual), np.array(expected)


@pytest.mark.slow
@pytest.mark.parametrize("cone", ["pyramidal", "elliptic"])
@pytest.mark.parametrize(("impratio", "lateral_velocity"), [(1, 0.02), (100, 0.02), (100, 0.5)])
def test_sphere_slides_on_box_at_any_friction(cone, impratio, lateral_velocity):
    frictions = [
        {"geom_friction": np.array([[0, 0, 0], [value, 0, 0]])} for value in (0, 1e-4, 3e-4, 1e-3, 0.1, 1)
    ]
    sensor = '<sensor><touch site="skin"/></sensor>'
    xml = make_xml(SLAB + BALL.format(""), f'cone="{cone}" impratio="{impratio}"', sections=sensor)
    actual, expected = simulate(xml, [0.5, lateral_velocity, 0, 0, 0, 0], 500, parameters=frictions)
    # At the four lowest frictions C MuJoCo's sphere falls freely for one step in about 70, in any phase.
    tolerances = np.full((6, 13), 3e-3)
    tolerances[:4, 9] += 9.81 * 0.002
    np.testing.assert_array_less(abs(actual - expected)[:, :13], tolerances)
    np.testing.assert_allclose(actual[-2:, 13], expected[-2:, 13], rtol=0.01)


@pytest.mark.slow
def test_mjx_solver_is_stable_without_friction():
    xml = make_xml(SLAB + BALL.format('friction="0"'))
    np.testing.assert_allclose(*simulate(xml, [0.5, 0, 0, 0, 0, 0], 200, make_engine=MjxEngine), atol=3e-3)


CASES = {
    "sphere below a height field": (
        make_xml('<geom type="hfield" hfield="field" pos="0 0 .7"/>' + BALL.format(""), sections=FIELD),
        [0] * 6,
    ),
    "sphere thrown at a height field's side": (
        make_xml(
            '<geom type="hfield" hfield="field" pos="1.2 .3 .2"/>' + BALL.format(""),
            'gravity="0 0 0"',
            sections=FIELD,
        ),
        [2, 0, 0, 0, 0, 0],
    ),
    "capsule along a capsule": (
        make_xml(
            '<geom type="capsule" size=".05" fromto="-.5 0 0 .5 0 0"/>'
            '<body pos=".1 0 .1"><joint type="slide"/>'
            '<geom type="capsule" size=".05" fromto="-.2 0 0 .2 0 0"/></body>'
        ),
        [0],
    ),
    "rocking box": (
        make_xml(
            '<geom type="plane" size="1 1 1"/>'
            '<body pos="0 0 .1"><freejoint/><geom type="box" size=".2 .1 .1"/></body>'
        ),
        [0, 0, 0, 1, 0.5, 0],
    ),
    "numerics that limit contacts in MJX": (
        make_xml(
            SLAB + '<body pos="0 0 .1"><freejoint/><replicate count="3" euler="0 0 120">'
            '<geom pos=".3 0 0" size=".1"/></replicate></body>',
            'cone="elliptic"',
            sections='<custom><numeric name="max_contact_points" data="1"/>'
            '<numeric name="max_geom_pairs" data="1"/></custom>',
        ),
        [0] * 6,
    ),
    "tendon damping across branches": (
        make_xml(ARMS, 'integrator="implicitfast"', sections=TENDON.format('damping=".2"')),
        [0, 3, 1],
    ),
    "actuator damping across branches": (
        make_xml(
            ARMS,
            'integrator="implicitfast"',
            sections=TENDON.format("") + '<actuator><velocity tendon="link" kv=".2"/></actuator>',
        ),
        [0, 3, 1],
    ),
    "disabled dampers": (
        make_xml(ARMS + BALL.format('contype="0" conaffinity="0"'), flags='damper="disable"'),
        [1] * 9,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("xml", "qvel"), CASES.values(), ids=CASES)
def test_trajectory_matches_c_mujoco(xml, qvel):
    np.testing.assert_allclose(*simulate(xml, qvel, 20 if "link" in xml else 150), atol=2e-4)


@pytest.mark.slow
def test_mjx_solver_ignores_numerics_that_limit_contacts():
    xml, qvel = CASES["numerics that limit contacts in MJX"]
    np.testing.assert_allclose(*simulate(xml, qvel, 150, make_engine=MjxEngine), atol=2e-3)


def test_time_does_not_drift():
    xml = make_xml('<body><joint type="slide" axis="1 0 0"/><geom size=".1"/></body>', 'timestep=".001"')
    assert simulate(xml, [0], 60_000)[0][0, -1] == pytest.approx(60, rel=2e-7)


@pytest.mark.parametrize("seed", [6, 8, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4))])
def test_random_model_matches_c_mujoco(seed):
    difference = compare_model(ModelGenerator(seed).generate_xml())
    assert difference.state_count > 100 and difference.is_acceptable, difference
