"""Checks that two optimizations leave a task unchanged: recentering, and an inherited `simplify`.

Recentering sets the `free_axes` of `qpos` to zero before each step. `simplify` removes contacts from a model.
"""

import copy

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

import rwtq_envs
from mjx_rwtq.runtime import hardware
from mjx_rwtq.sim.backends.engine import FORCE_FIELDS, DataView, get_data_field
from mjx_rwtq.sim.checked_task import CheckedTask
from mjx_rwtq.sim.task_analysis import TaskAnalysis
from rwtq_envs.task import Task, find_defining_class, is_built_in_class, is_inherited_from_built_in

_JOINT, _EQUALITY = mujoco.mjtJoint, mujoco.mjtEq
# These can be constant at the sampled poses, and still depend on the position elsewhere.
_DISCONTINUOUS_SENSORS = [
    int(getattr(mujoco.mjtSensor, f"mjSENS_{name}"))
    for name in ("RANGEFINDER", "INSIDESITE", "GEOMDIST", "GEOMNORMAL", "GEOMFROMTO", "CONTACT", "USER")
]


def find_unsafe_axes(task: Task, model: mujoco.MjModel, checked_task: CheckedTask) -> dict[int, str]:
    """Return the `task.free_axes` along which a translation has an effect, each with the reason."""
    if not task.free_axes or rwtq_envs.is_gymnasium_task(task):  # The tests verify the built-in tasks.
        return {}
    analysis, reasons = TaskAnalysis(task, checked_task), {}
    for axis in task.free_axes:
        translation = _Translation(model, task.home, axis)
        if reason := translation.find_model_dependence(analysis.parameter_names):
            reasons[axis] = reason
        elif results := analysis.find_changed_results(
            {name: translation.compute_slope(name) for name in analysis.fields}
        ):
            reasons[axis] = f"it affects the task's {results}"
    return reasons


class _Translation:
    """The effect on a model of adding to `qpos[axis]`."""

    def __init__(self, model: mujoco.MjModel, home: mujoco.MjData, axis: int) -> None:
        self._model, self._axis = model, axis
        self._joint = int(np.searchsorted(model.jnt_qposadr, axis, side="right")) - 1
        self._body = model.jnt_bodyid[self._joint]
        self._samples = {
            shift: (self._simulate(home, seed, 0), self._simulate(home, seed, shift))
            for seed, shift in enumerate((1.0, -4.0))
        }

    def compute_slope(self, field: str) -> np.ndarray:
        """Return the change of a field of `MjData` per unit of translation, or NaN where that varies."""
        model = self._model
        first, second = (
            (np.asarray(getattr(shifted, field), float) - getattr(original, field)) / shift
            for shift, (original, shifted) in self._samples.items()
        )
        slope = np.where(abs(first - second) < 1e-7, first.round(7), np.nan)
        if field == "sensordata":
            is_unknown = np.isin(model.sensor_type, _DISCONTINUOUS_SENSORS) | (model.sensor_historyadr >= 0)
            slope[np.repeat(is_unknown, model.sensor_dim)] = np.nan
        # Torques are about the center of mass of the whole kinematic tree.
        return slope * np.nan if field in FORCE_FIELDS and model.body_parentid[self._body] else slope

    def find_model_dependence(self, parameter_names: set[str]) -> str:
        """Describe the first element of the model that makes the dynamics depend on the translation."""
        model, joint, body_slopes = self._model, self._joint, self.compute_slope("xpos")
        is_linear = int(model.jnt_type[joint]) in (_JOINT.mjJNT_SLIDE, _JOINT.mjJNT_FREE)
        if not is_linear or self._axis - model.jnt_qposadr[joint] > 2 or np.isnan(body_slopes).any():
            return "it is not a translation in a fixed direction"
        has_spring = model.jnt_stiffness[joint] or model.jnt_stiffnesspoly[joint].any()
        if model.jnt_limited[joint] or has_spring or "jnt_stiffness" in parameter_names:
            return "its joint has a limit or a spring"
        if model.nflex or model.nplugin:
            return "the model has a flex or a plugin"
        if self.compute_slope("ten_length").any():
            return "a tendon's length depends on it"
        is_motor = (
            (model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT)
            & (model.actuator_gaintype == mujoco.mjtGain.mjGAIN_FIXED)
            & (model.actuator_biastype == mujoco.mjtBias.mjBIAS_NONE)
        )
        if self.compute_slope("actuator_length")[~np.repeat(is_motor, model.actuator_outnum)].any():
            return "an actuator's force depends on it"
        is_moved = body_slopes.any(axis=1)
        if any(self._is_equality_affected(index, is_moved) for index in range(model.neq)):
            return "an equality constraint depends on it"
        for geom in np.flatnonzero(self._find_obstacles(is_moved, body_slopes[self._body])):
            return f"the robot can collide with geom {model.geom(geom).name or int(geom)!r}"
        return ""

    def _is_equality_affected(self, index: int, is_moved: np.ndarray) -> bool:
        model = self._model
        ids = [model.eq_obj1id[index], model.eq_obj2id[index]]
        if int(model.eq_type[index]) in (_EQUALITY.mjEQ_CONNECT, _EQUALITY.mjEQ_WELD):
            uses_sites = model.eq_objtype[index] == mujoco.mjtObj.mjOBJ_SITE
            first, second = is_moved[model.site_bodyid[ids] if uses_sites else ids]
            return first != second
        return model.eq_type[index] == _EQUALITY.mjEQ_JOINT and self._joint in ids

    def _find_obstacles(self, is_body_moved: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """Mask the unmoved geoms that can collide with a moved one, except static parallel planes."""
        model, is_moved = self._model, is_body_moved[self._model.geom_bodyid]
        contype, conaffinity = (
            np.bitwise_or.reduce(bits[is_moved]) for bits in (model.geom_contype, model.geom_conaffinity)
        )
        collides = (model.geom_contype & conaffinity | model.geom_conaffinity & contype) != 0
        collides[model.pair_geom1[is_moved[model.pair_geom2]]] = True
        collides[model.pair_geom2[is_moved[model.pair_geom1]]] = True
        normals = self._samples[1.0][0].geom_xmat[:, 2::3]
        is_static = model.body_mocapid[model.body_rootid[model.geom_bodyid]] < 0
        is_plane = model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE
        return collides & ~is_moved & ~(is_plane & is_static & (abs(normals @ direction) < 1e-9))

    def _simulate(self, home: mujoco.MjData, seed: int, shift: float) -> mujoco.MjData:
        model, data = self._model, mujoco.MjData(self._model)
        data.qpos, data.qvel = home.qpos, np.random.default_rng(seed).normal(size=model.nv)
        mujoco.mj_integratePos(model, data.qpos, data.qvel, 0.1)
        data.qpos[self._axis] += shift
        for compute_fields in mujoco.mj_forward, mujoco.mj_rnePostConstraint, mujoco.mj_subtreeVel:
            compute_fields(model, data)
        return data


def find_simplification_conflict(task: Task, simplified: mujoco.MjModel, checked_task: CheckedTask) -> str:
    """Return why the subclass needs contacts that its inherited `simplify` removes, or an empty string."""
    if is_built_in_class(type(task)) or not is_inherited_from_built_in(task, "simplify"):
        return ""
    model = task.model
    has_lost_contacts = _find_colliding_bodies(model) & ~_find_colliding_bodies(simplified)
    if not has_lost_contacts.any():
        return ""
    relies_on_termination = "terminated" in vars(find_defining_class(task, "simplify"))
    if relies_on_termination and not is_inherited_from_built_in(task, "terminated"):
        return "it overrides terminated, so a fallen robot could sink through the floor"
    if relies_on_termination and not _terminates_on_floor(task, checked_task):
        return "it does not terminate with its trunk on the floor, so it could sink through"
    is_affected = np.zeros(model.nsensor, bool)
    for index in range(model.nsensor):
        if model.sensor_type[index] == mujoco.mjtSensor.mjSENS_TOUCH:
            is_affected[index] = has_lost_contacts[model.site_bodyid[model.sensor_objid[index]]]
        elif model.sensor_type[index] == mujoco.mjtSensor.mjSENS_CONTACT:
            is_affected[index] = not _is_between_colliding_geoms(simplified, index)
    masks = {
        "cfrc_ext": np.repeat(has_lost_contacts, 6),
        "sensordata": np.repeat(is_affected, model.sensor_dim),
    }
    slopes = {name: np.where(mask, np.nan, 0) for name, mask in masks.items() if mask.any()}
    results = TaskAnalysis(task, checked_task).find_changed_results(slopes)
    return f"contacts that it removes affect the task's {results}" if results else ""


def _terminates_on_floor(task: Task, checked_task: CheckedTask) -> bool:
    """Lower the first joint, which must be free, to the floor. Termination may depend on the memory."""
    fallen = copy.copy(task.home)
    fallen.qpos[2] = 0.01
    mujoco.mj_forward(task.model, fallen)
    data = DataView(lambda name: jnp.asarray(get_data_field(fallen, name)))

    def compute_termination() -> jax.Array:
        snapshot = checked_task.reset(jax.random.key(0))
        before = snapshot._replace(memory=checked_task.compute_initial_readout(snapshot.memory, data).memory)
        return checked_task.compute_step_output(before, data, jnp.asarray(task.action_bounds[0])).terminated

    return bool(hardware.jit_unoptimized(compute_termination)())


def _find_colliding_geoms(model: mujoco.MjModel) -> np.ndarray:
    is_in_pair = np.isin(np.arange(model.ngeom), [model.pair_geom1, model.pair_geom2])
    return is_in_pair | (model.geom_contype | model.geom_conaffinity != 0)


def _find_colliding_bodies(model: mujoco.MjModel) -> np.ndarray:
    return np.isin(np.arange(model.nbody), model.geom_bodyid[_find_colliding_geoms(model)])


def _is_between_colliding_geoms(model: mujoco.MjModel, sensor: int) -> bool:
    types = [model.sensor_objtype[sensor], model.sensor_reftype[sensor]]
    ids = [model.sensor_objid[sensor], model.sensor_refid[sensor]]
    return types == [int(mujoco.mjtObj.mjOBJ_GEOM)] * 2 and bool(_find_colliding_geoms(model)[ids].all())
