"""Compares the colliders' contacts with C MuJoCo's in seeded random poses."""

import itertools

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

from mjx_rwtq.compiler import Kernel
from mjx_rwtq.sim import mjx
from mjx_rwtq.sim.solver.collision import GeomPairs
from mjx_rwtq.sim.solver.corrections import apply_corrections

POSE_COUNT = 100
SIZES = {"plane": "1 1 1", "sphere": ".04", "capsule": ".03 .08", "box": ".12 .08 .05", "cylinder": ".06 .08"}
UP, SIDE = np.eye(3)[2], np.eye(3)[0]


def make_model(first, second):
    heights = np.random.default_rng(0).uniform(size=(11, 11))
    heights[:5, :5] = 0.3  # A plateau, whose triangles are coplanar.
    elevation = " ".join(map(str, heights.ravel()))
    shape = 'hfield="field"' if first == "hfield" else f'size="{SIZES[first]}"'
    return mujoco.MjModel.from_xml_string(f"""
        <mujoco>
          <asset>
            <hfield name="field" nrow="11" ncol="11" size=".3 .3 .03 .2" elevation="{elevation}"/>
          </asset>
          <worldbody>
            <geom type="{first}" {shape}/>
            <body><freejoint/><geom type="{second}" size="{SIZES[second]}"/></body>
          </worldbody>
        </mujoco>""")


def sample_poses(model, direction, spread, tilts):
    """Yield (qpos, contacts), with the second geom moved in from `direction` to a depth of up to 1 cm."""
    rng, data = np.random.default_rng(1), mujoco.MjData(model)

    def collide():
        mujoco.mj_kinematics(model, data)
        mujoco.mj_collision(model, data)
        return np.column_stack([data.contact.dist, data.contact.pos, data.contact.frame[:, :3]])

    while True:
        quaternion = np.array([1.0, *np.eye(3)[rng.integers(3)]]) + rng.choice(tilts) * rng.normal(size=4)
        position = 0.45 * direction + rng.uniform(-spread, spread, 3) * (direction == 0)
        data.qpos = [*position, *quaternion / np.linalg.norm(quaternion)]
        while not len(collide()) and data.qpos[:3] @ direction > -0.1:
            data.qpos[:3] -= 0.002 * direction
        data.qpos[:3] -= rng.uniform(0.001, 0.008) * direction
        if len(contacts := collide()):
            yield np.float32(data.qpos), contacts


def make_collider(model, is_packed):
    """Map a batch of `qpos` to rows of (distance, position, normal). Unused rows have positive distances."""
    with apply_corrections():
        device_model, template_data = mjx.put_model(model), mjx.make_data(model)

    @apply_corrections()
    def collide(qpos):
        data = mjx.kinematics(device_model, template_data.replace(qpos=qpos))
        if not is_packed:
            contact = mjx.collision(device_model, data)._impl.contact
            return jnp.column_stack([contact.dist, contact.pos, contact.frame[:, 0]])
        count, points = GeomPairs(device_model, data).find_contacts()
        depths = jnp.where(jnp.arange(len(points.depth)) < count, points.depth, 1)
        return jnp.column_stack([depths, points.position, points.axes[:, 0]])[:32]

    return jax.jit(Kernel(collide, jnp.zeros(7), platform="cpu") if is_packed else jax.vmap(collide))


def compute_agreement(model, collide, direction, spread, tilts=(0.005, 0.05, 9), tolerance=3e-4):
    """Return the fraction of poses with the same contacts as in C MuJoCo."""
    poses, expected = zip(
        *itertools.islice(sample_poses(model, direction, spread, tilts), POSE_COUNT), strict=True
    )
    matches = []
    for rows, contacts in zip(np.asarray(collide(np.array(poses))), expected, strict=True):
        actual = rows[rows[:, 0] < 0]
        errors = (abs(actual[:, None] - contacts) * [1, 1, 1, 1, 0.05, 0.05, 0.05]).max(axis=2, initial=0)
        matches.append(len(actual) == len(contacts) and (errors < tolerance).any(axis=0).all())
    return np.mean(matches)


@pytest.mark.parametrize(
    ("first", "second", "min_agreement", "tolerance"),
    [
        ("plane", "capsule", 1, 3e-4),
        ("plane", "box", 1, 3e-4),
        ("plane", "cylinder", 1, 3e-4),
        ("sphere", "box", 1, 3e-4),
        ("sphere", "cylinder", 1, 3e-4),
        ("capsule", "capsule", 1, 3e-4),
        ("capsule", "box", 0.95, 3e-4),
        ("capsule", "cylinder", 0.95, 3e-3),  # C MuJoCo clips against a polygon instead of the cap.
    ],
)
def test_primitive_contacts_match_c_mujoco(first, second, min_agreement, tolerance):
    model = make_model(first, second)
    collide = make_collider(model, is_packed=True)
    assert compute_agreement(model, collide, UP, 0.06, tolerance=tolerance) >= min_agreement


def test_parallel_capsules_get_two_contacts():
    model = make_model("capsule", "capsule")
    rows = make_collider(model, is_packed=True)(np.float32([[0.055, 0, 0.03, 1, 0, 0, 0]]))[0]
    np.testing.assert_allclose(
        rows[:, :4], [[-0.005, 0.0275, 0, -0.05], [-0.005, 0.0275, 0, 0.08]], atol=1e-6
    )


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "min_agreement"), [("sphere", 0.97), ("capsule", 0.88)])
def test_height_field_contacts_match_c_mujoco(shape, min_agreement):
    """C MuJoCo adds a contact at a triangle's centroid for some capsules that lie beside it."""
    model = make_model("hfield", shape)
    collide = make_collider(model, is_packed=True)
    for direction, spread in (UP, 0.33), (-UP, 0.33), (SIDE, 0.15):
        agreement = compute_agreement(model, collide, direction, spread, tilts=(0.1, 9))
        assert agreement >= min_agreement, direction


@pytest.mark.slow
def test_height_field_contacts_in_plain_mjx_match_c_mujoco():
    model = make_model("hfield", "sphere")
    assert compute_agreement(model, make_collider(model, is_packed=False), UP, 0.33) >= 0.97
