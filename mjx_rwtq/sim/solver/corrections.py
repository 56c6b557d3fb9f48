"""Patches that make MJX's physics match C MuJoCo's."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from mjx_rwtq.sim import mjx, mjx_internals
from mjx_rwtq.sim.mjx_internals import advance_state, get_namespace, patch_entries
from mjx_rwtq.sim.models import compute_dof_masks
from mjx_rwtq.sim.solver.collision import COLLIDERS

_MAX_STIFFNESS = 1e4  # For MJX's solver, as a multiple of a constraint's effective mass.


@contextlib.contextmanager
def apply_corrections() -> Iterator[None]:
    """Patch MJX for the code that is traced inside this context."""
    replacements: dict[str, dict[str, Any]] = {
        "forward": {
            "euler": _integrate_euler,
            "implicit": _integrate_implicit,
            "fwd_position": _compute_position,
        },
        "constraint": {"_kbi": compute_impedance},
        # C MuJoCo ignores the <numeric> elements with which MJX limits contacts.
        "collision_driver": {"_numeric": lambda model, name: -1},
    }
    with contextlib.ExitStack() as stack:
        for module, functions in replacements.items():
            stack.enter_context(patch_entries(get_namespace(module), functions))
        stack.enter_context(patch_entries(mjx_internals.get_collider_table(), COLLIDERS))
        yield


def compute_impedance(
    model: mjx.Model, solref: jax.Array, solimp: jax.Array, violation: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return stiffness, damping and impedance. MJX's is wrong if the impedance decreases with depth."""
    initial, final, _, midpoint, _ = jnp.clip(solimp, mujoco.mjMINIMP, mujoco.mjMAXIMP)
    width, power = solimp[2], jnp.maximum(solimp[4], 1)
    fraction = jnp.minimum(abs(violation) / jnp.maximum(width, mujoco.mjMINVAL), 1)
    is_lower = fraction < midpoint
    offset, span = jnp.where(is_lower, fraction, 1 - fraction), jnp.where(is_lower, midpoint, 1 - midpoint)
    rise = span * (offset / span) ** power
    progress = jnp.where(width > mujoco.mjMINVAL, jnp.where(is_lower, rise, 1 - rise), 0.5)

    time_constant, damping_ratio = solref
    if not model.opt.disableflags & mjx.DisableBit.REFSAFE:
        time_constant = jnp.maximum(time_constant, 2 * model.opt.timestep)
    stiffness = jnp.where(solref[0] > 0, 1 / (time_constant * damping_ratio) ** 2, -solref[0]) / final**2
    damping = jnp.where(solref[1] > 0, 2 / time_constant, -solref[1]) / final
    return stiffness, damping, initial + progress * (final - initial)


def solve_positive_definite(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    """Solve by Cholesky from the leaves to the root, so that a tree's mass matrix has no fill-in."""
    factor = jax.lax.linalg.cholesky(matrix[::-1, ::-1], symmetrize_input=False)
    return jax.scipy.linalg.cho_solve((factor, True), vector[::-1])[::-1]


def _compute_position(model: mjx.Model, data: mjx.Data) -> mjx.Data:
    """Limit the stiffness of pyramidal contacts, or a float32 Hessian would round away the mass matrix."""
    data = mjx.fwd_position(model, data)
    if model.opt.cone != mjx.ConeType.PYRAMIDAL or not data._impl.ncon:
        return data
    inverse_masses = data._impl.efc_J**2 @ (1 / jnp.diag(data._impl.M))
    stiffness = jnp.minimum(data._impl.efc_D, _MAX_STIFFNESS / (inverse_masses + 1e-20))
    return data.tree_replace({"_impl.efc_D": stiffness})


def _integrate_euler(model: mjx.Model, data: mjx.Data) -> mjx.Data:
    """Take an Euler step. Unlike MJX's, it skips implicit damping if the damper flag is disabled."""
    if model.opt.disableflags & (mjx.DisableBit.EULERDAMP | mjx.DisableBit.DAMPER):
        return advance_state(model, data, data.act_dot, data.qacc)
    return _advance_with_damping(model, data, jnp.diag(model.dof_damping))


def _integrate_implicit(model: mjx.Model, data: mjx.Data) -> mjx.Data:
    """Take an implicitfast step. As in C MuJoCo, saturated and cross-branch forces are explicit."""
    actuators = model.actuator_forcelimited & _is_saturated(data.actuator_force, model.actuator_forcerange)
    joints = model.dof_jntid
    dofs = model.jnt_actfrclimited[joints] & _is_saturated(data.qfrc_actuator, model.jnt_actfrcrange[joints])
    moments, tendons = (
        _drop_cross_branch_rows(model, rows) for rows in (data._impl.actuator_moment, data._impl.ten_J)
    )
    moments = jnp.where(actuators[:, None] | dofs, 0, moments)
    implicit_part = data.tree_replace({"_impl.actuator_moment": moments, "_impl.ten_J": tendons})
    derivative = mjx_internals.compute_velocity_derivative(model, implicit_part)
    if derivative is None:
        return advance_state(model, data, data.act_dot, data.qacc)
    is_stored = np.zeros((model.nv, model.nv), bool)
    is_stored[np.repeat(np.arange(model.nv), model.M_rownnz), model.M_colind] = True
    return _advance_with_damping(model, data, jnp.where(is_stored | is_stored.T, -derivative, 0))


def _drop_cross_branch_rows(model: mjx.Model, jacobian: jax.Array) -> jax.Array:
    is_ancestor = compute_dof_masks(model)[model.dof_bodyid] > 0
    magnitudes = abs(jacobian)
    spans_branches = (magnitudes @ np.float32(~(is_ancestor | is_ancestor.T)) * magnitudes).sum(axis=1) > 0
    return jnp.where(spans_branches[:, None], 0, jacobian)


def _advance_with_damping(model: mjx.Model, data: mjx.Data, damping: jax.Array) -> mjx.Data:
    matrix = data._impl.M + model.opt.timestep * damping
    acceleration = solve_positive_definite(matrix, data._impl.M @ data.qacc)
    return advance_state(model, data, data.act_dot, acceleration)


def _is_saturated(values: jax.Array, ranges: jax.Array) -> jax.Array:
    return (values <= ranges[:, 0]) | (values >= ranges[:, 1])
