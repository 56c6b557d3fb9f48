"""The constants that `mj_setConst` derives from randomized model fields, computed in JAX."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from mjx_rwtq.sim.mjx_internals import UnsupportedFeatureError
from mjx_rwtq.sim.models import compute_subtree_masks
from rwtq_envs.task import Parameters

_INERTIAL_FIELDS = "body_mass", "body_inertia", "body_ipos", "dof_armature", "body_pos", "tendon_armature"
_SLIDE_ONLY = 2  # A value of `body_simple`. Such a body's inverse weights depend only on its mass.
_GEOM = mujoco.mjtGeom


def compute_constant_offsets(model: mujoco.MjModel, parameters: Parameters) -> Parameters:
    """Return the new value minus the value in `model` for each constant that `parameters` affect."""
    if mujoco.mjtWrap.mjWRAP_SITE in model.wrap_type:
        for name in parameters.keys() & {"body_pos", "qpos0", "geom_pos", "geom_size"}:
            raise UnsupportedFeatureError(f"a spatial tendon's constants follow {name} only in C MuJoCo")
    constants = _compute_inverse_weights(model, parameters)
    if "geom_size" in parameters:
        if model.nhfield:
            raise UnsupportedFeatureError("MJX collides height fields only with geoms of a fixed size")
        constants["geom_rbound"] = _compute_bounding_radii(model, parameters["geom_size"])
    if "qpos0" in parameters and model.ntendon:
        shift = (parameters["qpos0"] - model.qpos0)[model.jnt_qposadr[model.dof_jntid]]
        constants["tendon_length0"] = model.tendon_length0 + _ReferenceJacobians(model).tendon @ shift
    return {name: value - getattr(model, name) for name, value in constants.items()}


def _compute_bounding_radii(model: mujoco.MjModel, sizes: jax.Array) -> jax.Array:
    radii = {
        _GEOM.mjGEOM_SPHERE: sizes[:, 0],
        _GEOM.mjGEOM_CAPSULE: sizes[:, 0] + sizes[:, 1],
        _GEOM.mjGEOM_CYLINDER: jnp.linalg.norm(sizes[:, :2], axis=1),
        _GEOM.mjGEOM_ELLIPSOID: sizes.max(axis=1),
        _GEOM.mjGEOM_BOX: jnp.linalg.norm(sizes, axis=1),
    }
    return jnp.select([model.geom_type == shape for shape in radii], list(radii.values()), model.geom_rbound)


def _compute_inverse_weights(model: mujoco.MjModel, parameters: Parameters) -> Parameters:
    """Compute the constants that depend on the mass matrix. They set the softness of constraints."""
    has_muscles = (model.actuator_gaintype == mujoco.mjtGain.mjGAIN_MUSCLE).any()
    if not parameters.keys() & {*_INERTIAL_FIELDS, *["actuator_gear"] * bool(has_muscles)}:
        return {}
    jacobians = _ReferenceJacobians(model)
    mass, inertia, body_ipos, armature, body_pos, tendon_armature = (
        parameters.get(name, getattr(model, name)) for name in _INERTIAL_FIELDS
    )
    com_jacobians = jacobians.compute_com_jacobians(body_ipos)
    if "body_pos" in parameters:
        com_jacobians += jacobians.compute_shift_correction(body_pos - model.body_pos)
    tendon_inertia = jacobians.tendon.T * tendon_armature @ jacobians.tendon
    mass_matrix = tendon_inertia + jacobians.compute_mass_matrix(mass, inertia, com_jacobians, armature)
    inverse = jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(mass_matrix), jnp.eye(model.nv))

    def project_inverse(rows: jax.Array | np.ndarray) -> jax.Array:
        return (rows @ inverse * rows).sum(axis=-1)

    is_slide_only, inverse_mass = model.body_simple == _SLIDE_ONLY, 1 / jnp.maximum(mass, mujoco.mjMINVAL)
    linear, angular = (project_inverse(rows).mean(axis=1) for rows in (com_jacobians, jacobians.angular))
    constants = {
        "body_subtreemass": compute_subtree_masks(model) @ mass,
        "body_invweight0": jnp.column_stack([jnp.where(is_slide_only, inverse_mass, linear), angular]),
        "dof_invweight0": jnp.where(
            is_slide_only[model.dof_bodyid],
            inverse_mass[model.dof_bodyid],
            _make_dof_averaging_matrix(model) @ jnp.diag(inverse),
        ),
        "tendon_invweight0": project_inverse(jacobians.tendon),
    }
    if has_muscles:
        gear = parameters.get("actuator_gear", model.actuator_gear)[:, 0] / model.actuator_gear[:, 0]
        constants["actuator_acc0"] = abs(gear) * jnp.linalg.norm(jacobians.actuator @ inverse, axis=1)
    return constants


class _ReferenceJacobians:
    """The body, tendon and actuator Jacobians at `qpos0`, which do not depend on masses."""

    def __init__(self, model: mujoco.MjModel) -> None:
        self._model, data = model, mujoco.MjData(model)
        mujoco.mj_fwdPosition(model, data)
        self._xmat, self._ximat = data.xmat.reshape(-1, 3, 3), data.ximat.reshape(-1, 3, 3)
        self.linear, self.angular = np.zeros((2, model.nbody, 3, model.nv))
        for body in range(model.nbody):
            mujoco.mj_jacBody(model, data, self.linear[body], self.angular[body], body)
        self.tendon, self.actuator = np.zeros((model.ntendon, model.nv)), np.zeros((model.nu, model.nv))
        for dof, data.qvel in enumerate(np.eye(model.nv)):
            mujoco.mj_fwdVelocity(model, data)
            self.tendon[:, dof], self.actuator[:, dof] = data.ten_velocity, data.actuator_velocity

    def compute_shift_correction(self, shifts: jax.Array) -> jax.Array:
        """Return the change in `linear` when bodies move by `shifts` [nbody, 3] in their parents' frames."""
        subtrees, parent_frames = compute_subtree_masks(self._model), self._xmat[self._model.body_parentid]
        offsets = subtrees.T @ jnp.einsum("bij,bj->bi", parent_frames, shifts)
        return jnp.cross(self.angular, offsets[..., None] - offsets[self._model.dof_bodyid].T, axis=1)

    def compute_com_jacobians(self, body_ipos: jax.Array) -> jax.Array:
        offsets = jnp.einsum("bij,bj->bi", self._xmat, body_ipos)
        return self.linear + jnp.cross(self.angular, offsets[..., None], axis=1)

    def compute_mass_matrix(
        self, mass: jax.Array, inertia: jax.Array, com_jacobians: jax.Array, armature: jax.Array
    ) -> jax.Array:
        local_angular = self._ximat.mT @ self.angular
        rows = jnp.concatenate([com_jacobians, local_angular], axis=1).reshape(-1, self._model.nv)
        weights = jnp.column_stack([mass, mass, mass, inertia]).ravel()
        return rows.T * weights @ rows + jnp.diag(armature)


def _make_dof_averaging_matrix(model: mujoco.MjModel) -> np.ndarray:
    """Average over the three rotations of a ball or free joint, and over a free joint's translations."""
    first_dof = model.jnt_dofadr[model.dof_jntid]
    group = first_dof + (np.arange(model.nv) - first_dof) // 3
    is_same_group = group == group[:, None]
    return is_same_group / is_same_group.sum(axis=1, keepdims=True)
