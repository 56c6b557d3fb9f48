"""The components for robot tasks in `rwtq_envs.parts`."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

from mjx_rwtq.sim.backends.engine import DataView, get_data_field
from mjx_rwtq.sim.backends.mjx_features import get_colliding_pairs
from rwtq_envs.parts import models, signals, symmetry, terrain
from rwtq_envs.parts.feet import Feet

BIPED = """
<mujoco>
  <worldbody>
    <geom name="floor" type="plane" size="1 1 1"/>
    <body pos="0 0 .5">
      <freejoint/><geom name="trunk" size=".1"/>
      <body pos="0 .1 0">
        <joint name="left_roll" axis="1 0 0"/><joint name="left_pitch" axis="0 1 0"/>
        <geom name="left" size=".05" pos="0 0 -.45"/>
      </body>
      <body pos="0 -.1 0">
        <joint name="right_roll" axis="1 0 0"/><joint name="right_pitch" axis="0 -1 0"/>
        <geom name="right" size=".05" pos="0 0 -.45"/>
      </body>
    </body>
  </worldbody>
  <contact><pair geom1="left" geom2="right"/></contact>
</mujoco>
"""


def make_data(model, angles):
    data = mujoco.MjData(model)
    data.qpos[7:] = angles
    mujoco.mj_forward(model, data)
    return data


def test_rough_terrain_height_matches_height_field():
    ground, spec = terrain.Rough(points=300, band=2), mujoco.MjSpec.from_string(BIPED)
    ground.lay(spec)
    model = spec.compile()
    data, points = make_data(model, 0), np.random.default_rng(0).uniform(-8, 8, (200, 2))
    rays = [
        5 - mujoco.mj_rayHfield(model, data, 0, np.append(xy, 5), np.array([0, 0, -1.0])) for xy in points
    ]
    errors = abs(ground.height(points) - np.array(rays))
    assert np.median(errors) < 1e-4 and errors.max() < 0.03  # MuJoCo's cells are two triangles.


def test_rough_terrain_step_height_increases_with_level():
    ground, steps = terrain.Rough(), []
    for level in range(ground.levels):
        x, y = jax.vmap(ground.start, (0, None))(jax.random.split(jax.random.key(0), 2000), level).T
        heights, neighbors = (ground.height(jnp.stack([x, y + shift], axis=1)) for shift in (0, ground.cell))
        steps.append(float(abs(heights - neighbors).max()))
    assert steps == sorted(steps) and 0.07 < steps[-1] <= ground.step


def test_terrain_scan_rotates_with_body():
    class Ramp(terrain.Flat):
        def height(self, places):
            return places[..., 1]

    facing_y = jnp.array([0, 2, 5, 0.5**0.5, 0, 0, 0.5**0.5])
    np.testing.assert_allclose(Ramp().scan(facing_y, [[1, 0], [0, 1]]), [-2, -3], atol=1e-6)


def test_feet_air_time_accumulates_without_contact():
    model = mujoco.MjModel.from_xml_string(BIPED)
    feet, lifted = Feet(model, [["left"], ["right"]], terrain.Flat()), make_data(model, [0.5, 0, 0, 0])
    steps = feet.after(feet.first(make_data(model, 0)), lifted, 0.1)
    assert steps.in_contact.tolist() == [False, True] and steps.velocities[0, 1] > 0
    assert feet.after(steps, lifted, 0.1).air_time.tolist() == pytest.approx([0.2, 0])


@pytest.mark.parametrize(
    "shape", ['size=".1"', 'type="capsule" size=".05 .2"', 'type="box" size=".2 .1 .02"']
)
def test_feet_height_is_that_of_lowest_point(shape):
    model = mujoco.MjModel.from_xml_string(
        f'<mujoco><worldbody><geom type="plane" size="1 1 1"/>'
        f'<geom name="sole" {shape} pos="0 0 .5" euler="20 30 40"/></worldbody></mujoco>'
    )
    mujoco.mj_forward(model, data := mujoco.MjData(model))
    height = (
        Feet(model, [["sole"]], terrain.Flat())
        .first(DataView(lambda name: get_data_field(data, name)))
        .heights
    )
    assert height[0] == pytest.approx(mujoco.mj_geomDistance(model, data, 0, 1, 9, None), abs=1e-6)


def test_mirrored_joints_produce_mirrored_pose():
    model, angles = mujoco.MjModel.from_xml_string(BIPED), np.array([0.1, 0.2, 0.3, 0.4])
    mirror = symmetry.MirroredJoints(model, [model.joint(k).name for k in range(1, 5)], ("left", "right"))
    feet, mirrored = (make_data(model, pose).geom_xpos[2:] for pose in (angles, mirror(angles)))
    np.testing.assert_allclose(mirrored, symmetry.VECTOR * feet[::-1], atol=1e-9)


def test_keep_contacts_removes_unlisted_pairs():
    spec = mujoco.MjSpec.from_string(BIPED)
    models.keep_contacts(spec, (["left", "right"], ["floor"]))
    assert {pair[:2] for pair in get_colliding_pairs(spec.compile())} == {(0, 2), (0, 3)}
    with pytest.raises(ValueError, match="no geom 'toe'"):
        models.keep_contacts(spec, (["toe"], ["floor"]))


def test_delayed_reads_from_history():
    past = signals.remember(signals.history([0.0], 2), jnp.ones(1))
    assert [signals.delayed(jnp.full(1, 2.0), past, steps).item() for steps in range(3)] == [2, 1, 0]


def test_pushes_match_configured_rate_and_speed():
    pushes, dt, keys = signals.Pushes(speed=2, every=20), 0.02, jax.random.split(jax.random.key(0), 200_000)
    _, states = jax.lax.scan(lambda push, key: (pushes.after(push, key, dt),) * 2, pushes.none(), keys)
    count = (states[:, 2] == pushes.lasts).sum()
    assert count == pytest.approx(200, rel=0.2)
    assert jnp.linalg.norm(states[:, :2], axis=1).sum() * dt / count == pytest.approx(1, rel=0.15)


def test_unavailable_model_error_names_menagerie_root(cli, tmp_path, monkeypatch):
    monkeypatch.delenv("MENAGERIE_ROOT", raising=False)
    monkeypatch.setenv("MENAGERIE_BASE_URL", (tmp_path / "nothing").as_uri())
    monkeypatch.setenv("MENAGERIE_CACHE_DIR", str(tmp_path / "models"))
    result = cli("train", "Go1Joystick-v0")
    assert result.code == 2 and result.err.count("\n") == 1 and "set MENAGERIE_ROOT" in result.err


def test_parts_reject_small_terrain_and_unknown_noise_key():
    with pytest.raises(ValueError, match="increase points"):
        terrain.Rough(points=256)
    with pytest.raises(ValueError, match="'giro'"):
        signals.noisy(jax.random.key(0), {"gyro": jnp.zeros(3)}, {"giro": 0.1})
