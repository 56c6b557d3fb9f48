"""Unitree's G1 with all 29 joints actuated, and Holosoma's servos and default pose."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from rwtq_envs.parts import models, terrain
from rwtq_envs.parts.feet import Feet
from rwtq_envs.task import Data, Memory, Parameters, Task

SIDES = "left", "right"
SOLES = tuple([f"{side}_sole_{k}" for k in range(4)] for side in SIDES)
PELVIS = 1  # The body with the free joint.
JOINT_COUNT = 29

# A leg: hip pitch, roll and yaw; knee; ankle pitch and roll. The waist: yaw, roll and pitch.
# An arm: shoulder pitch, roll and yaw; elbow; wrist roll, pitch and yaw.
DEFAULT_POSE = np.array(
    [*(-0.312, 0, 0, 0.669, -0.363, 0) * 2, 0, 0, 0, 0.2, 0.2, 0, 0.6, 0, 0, 0, 0.2, -0.2, 0, 0.6, 0, 0, 0]
)
_PELVIS_HEIGHT = 0.757  # In the default pose, with the soles on the ground.
_MIN_PELVIS_HEIGHT, _MIN_TILT_COSINE = 0.45, 0.5  # The thresholds of a fall.
_ARMATURES = np.array(  # kg m^2.
    [
        *(0.01017752, 0.025101925, 0.01017752, 0.025101925, 0.00721945, 0.00721945) * 2,
        *(0.01017752, 0.00721945, 0.00721945),
        *((0.003609725,) * 5 + (0.00425,) * 2) * 2,
    ]
)
# With its armature alone, each servo has a natural frequency of 10 Hz and a damping ratio of 2.
_NATURAL_FREQUENCY, _DAMPING_RATIO = 2 * math.pi * 10, 2


def load_g1_spec(soles: Sequence[Sequence[str]] = SOLES) -> mujoco.MjSpec:
    """Load Menagerie's G1 scene, and give each foot's four contact spheres the names in `soles`."""
    spec = models.menagerie("unitree_g1")
    for side, sole in zip(SIDES, soles, strict=True):
        geoms = spec.body(f"{side}_ankle_roll_link").geoms
        spheres = (geom for geom in geoms if geom.type == mujoco.mjtGeom.mjGEOM_SPHERE)
        for geom, name in zip(spheres, sole, strict=True):
            geom.name = name
    return spec


class G1Robot(Task):
    """The base of tasks whose controls are the target angles of all 29 joints, at 50 Hz."""

    keyframe = "stand"
    frame_skip = 4
    ground = terrain.Flat()

    def spec(self) -> mujoco.MjSpec:
        spec = load_g1_spec()
        self.ground.lay(spec)
        spec.option.timestep = 0.005
        for actuator, armature in zip(spec.actuators, _ARMATURES, strict=True):
            joint = spec.joint(actuator.target)  # Its torque limit in Menagerie equals Holosoma's.
            joint.armature, joint.frictionloss = armature, 0
            stiffness = armature * _NATURAL_FREQUENCY**2
            damping = 2 * _DAMPING_RATIO * armature * _NATURAL_FREQUENCY
            actuator.gainprm[0], actuator.biasprm[1:3] = stiffness, (-stiffness, -damping)
            # A compliant servo needs targets beyond the joint's range to produce its torque.
            actuator.inheritrange, actuator.ctrllimited = 0, False
        keyframe = spec.key("stand")
        keyframe.qpos, keyframe.ctrl = [0, 0, _PELVIS_HEIGHT, 1, 0, 0, 0, *DEFAULT_POSE], DEFAULT_POSE
        return spec

    def simplify(self, spec: mujoco.MjSpec) -> str:
        models.keep_sole_contacts(spec, SOLES)
        return "only the feet collide with the ground"

    def terminated(self, data: Data, memory: Memory) -> jax.Array:
        height = data.qpos[2] - self.ground.height(data.qpos[:2])
        return (height < _MIN_PELVIS_HEIGHT) | (data.xmat[PELVIS, 2, 2] < _MIN_TILT_COSINE)

    @functools.cached_property
    def joint_names(self) -> list[str]:
        return [self.model.joint(1 + index).name for index in range(JOINT_COUNT)]

    @functools.cached_property
    def feet(self) -> Feet:
        return Feet(self.model, SOLES, self.ground)

    def sample_parameters(self, key: jax.Array) -> Parameters:
        """Sample one episode's friction, masses, torso center of mass and servo gains, as Holosoma does."""
        model, keys = self.model, iter(jax.random.split(key, 5))

        def sample(low: float, high: float, *shape: int) -> jax.Array:
            return jax.random.uniform(next(keys), shape, minval=low, maxval=high)

        soles = np.array([model.geom(name).id for sole in SOLES for name in sole])
        leg_links = "hip_pitch", "hip_roll", "hip_yaw", "knee"
        links = np.array([PELVIS, *(model.body(f"{s}_{link}_link").id for s in SIDES for link in leg_links)])
        torso = model.body("torso_link").id
        mass_scales = jnp.ones(model.nbody).at[links].set(sample(0.9, 1.2, len(links)))
        mass_scales = mass_scales.at[torso].add(sample(-1, 3) / model.body_mass[torso])
        gain_scales = sample(0.9, 1.1, model.nu, 2)  # Of the stiffness and the damping.
        return {
            "geom_friction": jnp.array(model.geom_friction).at[soles, 0].set(sample(0.5, 1.25)),
            "body_mass": mass_scales * model.body_mass,
            "body_inertia": mass_scales[:, None] * model.body_inertia,
            "body_ipos": jnp.array(model.body_ipos).at[torso].add(sample(-0.05, 0.05, 3)),
            "actuator_gainprm": jnp.array(model.actuator_gainprm).at[:, 0].multiply(gain_scales[:, 0]),
            "actuator_biasprm": jnp.array(model.actuator_biasprm).at[:, 1:3].multiply(gain_scales),
        }


def validate_range(maximum: float, **options: float) -> None:
    """Raise `ValueError` unless the value of each of the `options` is from 0 to `maximum`."""
    for name, value in options.items():
        if not 0 <= value <= maximum:
            raise ValueError(f"{name} must be from 0 to {maximum}, not {value}")
