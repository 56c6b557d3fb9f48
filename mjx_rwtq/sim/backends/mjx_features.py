"""Detects model features that MJX does not support, and names the elements that use them."""

from collections.abc import Iterator

import mujoco
import numpy as np

from mjx_rwtq.sim import mjx
from mjx_rwtq.sim.mjx_internals import UnsupportedFeatureError, get_geom_pairs, has_collider

_GEOM, _SENSOR = mujoco.mjtGeom, mujoco.mjtSensor
_ENABLE, _DISABLE = mujoco.mjtEnableBit, mujoco.mjtDisableBit
# MJX accepts a model that sets these fields, but never reads them.
_IGNORED_FIELDS = {
    "actuator_delay": "the delay",
    "actuator_actearly": "actearly",
    "actuator_armature": "the armature",
    "actuator_damping": "the damping",
    "actuator_dampingpoly": "the damping",
    "sensor_delay": "the delay",
    "sensor_interval": "the interval",
    "jnt_stiffnesspoly": "the nonlinear stiffness",
    "dof_dampingpoly": "the nonlinear damping",
    "tendon_stiffnesspoly": "the nonlinear stiffness",
    "tendon_dampingpoly": "the nonlinear damping",
    "geom_adhesion": "the adhesion",
    "pair_adhesion": "the adhesion",
    "geom_surfacevel": "the surface velocity",
}
# For each type field: MuJoCo's enum, and the subset that MJX supports.
_TYPE_FIELDS = {
    "sensor_type": (_SENSOR, mjx.SensorType),
    "eq_type": (mujoco.mjtEq, mjx.EqType),
    "actuator_dyntype": (mujoco.mjtDyn, mjx.DynType),
    "actuator_gaintype": (mujoco.mjtGain, mjx.GainType),
    "actuator_biastype": (mujoco.mjtBias, mjx.BiasType),
    "actuator_trntype": (mujoco.mjtTrn, mjx.TrnType),
}
_ELEMENT_NAMES = {"jnt": "joint", "eq": "equality"}


def require_supported(model: mujoco.MjModel) -> None:
    """Raise for features that MJX silently simulates differently from C MuJoCo."""
    if features := list(dict.fromkeys(_find_ignored_features(model))):
        suffix = f" and {len(features) - 3} more" * (len(features) > 3)
        raise UnsupportedFeatureError(f"MJX does not model {', '.join(features[:3])}{suffix}")


def require_supported_equalities(model: mujoco.MjModel) -> None:
    """Check inactive equalities too, for a task that can activate them through `eq_active`."""
    for index in _find_body_equalities(model):
        raise UnsupportedFeatureError(f"MJX does not model the motion of {_name_element(model, 'eq', index)}")


def make_unsupported_error(model: mujoco.MjModel, error: NotImplementedError) -> UnsupportedFeatureError:
    """Convert MJX's `error`, which names only a type, into one that names the elements of that type."""
    if pairs := _find_unsupported_pairs(model):
        listing = "; ".join(f"{first} with {', '.join(others)}" for first, others in pairs.items())
        hint = "exclude these pairs with contype and conaffinity"
        return UnsupportedFeatureError(f"MJX cannot collide {listing}", hint)
    for field, (enum, supported) in _TYPE_FIELDS.items():
        for index in np.flatnonzero(~_is_in(getattr(model, field), *supported)):
            type_name = enum(int(getattr(model, field)[index])).name.partition("_")[2].lower()
            element = _name_element(model, field, index)
            return UnsupportedFeatureError(f"MJX cannot simulate {element} of type {type_name}")
    return UnsupportedFeatureError(f"MJX cannot simulate this model ({str(error).rstrip('.')})")


def get_colliding_pairs(model: mujoco.MjModel) -> list[tuple[int, int, int]]:
    """Return (geom id, geom id, explicit <pair> id or -1) for every pair that can collide."""
    is_disabled = model.opt.disableflags & (_DISABLE.mjDSBL_CONTACT | _DISABLE.mjDSBL_CONSTRAINT)
    return [] if is_disabled else list(get_geom_pairs(model))


def get_shape_name(model: mujoco.MjModel, geom: int) -> str:
    return _GEOM(int(model.geom_type[geom])).name.removeprefix("mjGEOM_").lower()


def _find_ignored_features(model: mujoco.MjModel) -> Iterator[str]:
    options, sensors = model.opt, model.sensor_type
    for field, description in _IGNORED_FIELDS.items():
        for index in np.unique(np.nonzero(getattr(model, field))[0]):
            yield f"{description} of {_name_element(model, field, index)}"
    for index in _find_body_equalities(model):
        if model.eq_active0[index] and not options.disableflags & _DISABLE.mjDSBL_EQUALITY:
            yield f"the motion of {_name_element(model, 'eq', index)}"
    is_implicit = options.integrator == mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    features = {
        "plugins": model.nplugin,
        "actuators with several inputs": model.nu != model.nactuator,
        "the noslip solver": options.noslip_iterations,
        "disabled actuator groups": options.disableactuator,
        "the ellipsoid fluid model": (options.density or options.viscosity) and model.geom_fluid.any(),
        "the gyroscopic damping of a single free body": is_implicit and _has_gyroscopic_free_body(model),
        "a tendon's force limit under implicitfast": is_implicit and model.tendon_actfrclimited.any(),
        "tendon forces in a force sensor": mujoco.mjtWrap.mjWRAP_SITE in model.wrap_type
        and _is_in(sensors, _SENSOR.mjSENS_FORCE, _SENSOR.mjSENS_TORQUE).any(),
        "rays that hit cylinders or height fields": int(_SENSOR.mjSENS_RANGEFINDER) in sensors
        and _is_in(model.geom_type, _GEOM.mjGEOM_CYLINDER, _GEOM.mjGEOM_HFIELD, _GEOM.mjGEOM_SDF).any(),
        "contact sensors with a nonzero gap": int(_SENSOR.mjSENS_CONTACT) in sensors
        and (model.geom_gap.any() or model.pair_gap.any()),
        "lens distortion": int(_SENSOR.mjSENS_CAMPROJECTION) in sensors and model.cam_distortion.any(),
        "ipc contacts": options.enableflags & _ENABLE.mjENBL_IPC or model.flex_ipc.any(),
        "bodies that start asleep": options.enableflags & _ENABLE.mjENBL_SLEEP
        and int(mujoco.mjtSleepPolicy.mjSLEEP_INIT) in model.tree_sleep_policy,
    }
    yield from (description for description, is_present in features.items() if is_present)


def _find_body_equalities(model: mujoco.MjModel) -> np.ndarray:
    """Return the connect and weld equalities, for which MJX omits the acceleration due to rotation."""
    return np.flatnonzero(_is_in(model.eq_type, mujoco.mjtEq.mjEQ_CONNECT, mujoco.mjtEq.mjEQ_WELD))


def _has_gyroscopic_free_body(model: mujoco.MjModel) -> bool:
    """Return whether a free body with no other joints in its tree has unequal moments of inertia."""
    free_bodies = model.jnt_bodyid[model.jnt_type == mujoco.mjtJoint.mjJNT_FREE]
    inertias = model.body_inertia[free_bodies[model.tree_dofnum[model.body_treeid[free_bodies]] == 6]]
    return not np.allclose(inertias, inertias[:, :1], rtol=1e-3, atol=0)


def _find_unsupported_pairs(model: mujoco.MjModel) -> dict[str, dict[str, None]]:
    """Map each geom's name to an ordered set of the geoms that MJX cannot collide it with."""
    unsupported: dict[str, dict[str, None]] = {}
    for first, second, pair_id in get_geom_pairs(model):
        types = model.geom_type[[first, second]]
        margin = model.pair_margin[pair_id] if pair_id >= 0 else model.geom_margin[[first, second]].sum()
        is_known = has_collider(*types)
        if not is_known or (margin and _is_in(types, _GEOM.mjGEOM_MESH, _GEOM.mjGEOM_HFIELD).any()):
            partner = _name_geom(model, second) + " at a margin" * is_known
            unsupported.setdefault(_name_geom(model, first), {})[partner] = None
    return unsupported


def _name_geom(model: mujoco.MjModel, index: int) -> str:
    shape, name = get_shape_name(model, index), model.geom(index).name
    return f"the {shape}{name and f' {name!r}'} of {_name_element(model, 'body', model.geom_bodyid[index])}"


def _name_element(model: mujoco.MjModel, field: str, index: int | np.integer) -> str:
    """Return the type and name of the element that owns row `index` of `field`."""
    prefix = field.partition("_")[0]
    if prefix == "dof":
        prefix, index = "jnt", model.dof_jntid[index]
    element = _ELEMENT_NAMES.get(prefix, prefix)
    return f"{element} {getattr(model, element)(index).name or int(index)!r}"


def _is_in(values: np.ndarray, *enum_members: int) -> np.ndarray:
    return np.isin(values, list(map(int, enum_members)))
