"""Contacts as constraints: their axes, Jacobians, friction cones and reference accelerations.

A contact's Jacobian is never stored. Its entries are products of the contact's axes, as wrenches about
`get_origin`, with the signed twists of the degrees of freedom.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from mjx_rwtq import compiler
from mjx_rwtq.compiler import get_row
from mjx_rwtq.sim import mjx
from mjx_rwtq.sim.models import compute_dof_masks
from mjx_rwtq.sim.solver.collision import ContactPoint, GeomPairs
from mjx_rwtq.sim.solver.cones import MAX_STIFFNESS, EllipticCone, PyramidalCone, symmetrize
from mjx_rwtq.sim.solver.corrections import compute_impedance

_Sums = tuple[jax.Array, jax.Array]  # A gradient and a Hessian.


class ContactTerm(NamedTuple):
    """A contact's contribution to the cost's gradient and Hessian, in the contact's axes."""

    pair: jax.Array
    axes: jax.Array
    gradient: jax.Array
    hessian: jax.Array


class PerContactJacobians:
    """Maps each contact to joint space separately. `twists` [nv, 6] are about `origin`.

    `signs` [pairs, nv] is 1 for a degree of freedom that moves only the second body, and -1 for the first.
    """

    def __init__(self, twists: jax.Array, origin: jax.Array, signs: np.ndarray) -> None:
        self._twists, self._origin, self._signs = twists, origin, signs
        self._is_coupled = abs(signs).T @ abs(signs) > 0
        self.accumulator_count = np.tril(self._is_coupled).sum() + self._is_coupled.trace()

    def get_origin(self, pair: jax.Array) -> jax.Array:
        return self._origin

    def compute_twist(self, pair: jax.Array, rates: jax.Array) -> jax.Array:
        """Return the twist of the pair's second body relative to its first, for joint `rates` [nv]."""
        return (get_row(self._signs, pair) * rates) @ self._twists

    def add_terms(self, sums: _Sums, count: jax.Array, get_term: Callable[[jax.Array], ContactTerm]) -> _Sums:
        def add_term(index: jax.Array, sums: _Sums) -> _Sums:
            pair, axes, gradient, hessian = get_term(index)
            jacobian = axes @ self._twists.T * get_row(self._signs, pair)
            total_gradient = sums[0] + gradient @ jacobian
            return total_gradient, sums[1] + jacobian.T @ (hessian @ jacobian) * self._is_coupled

        return jax.lax.fori_loop(0, count, add_term, sums)


class BodyPairJacobians:
    """Sums the contacts between the same two bodies in six dimensions, then maps the sums to joint space.

    The sums are about `anchors` [pairs, 3]. Rounding errors grow with a contact's squared distance from it.
    """

    def __init__(self, twists: jax.Array, origin: jax.Array, signs: np.ndarray, anchors: jax.Array) -> None:
        distinct, first_pairs, groups = np.unique(signs, axis=0, return_index=True, return_inverse=True)
        self._groups, self._origins = np.eye(len(distinct), dtype=np.float32)[groups], anchors[first_pairs]
        shifts = jnp.cross(twists[:, :3], self._origins[:, None] - origin)
        self._jacobians = ((twists + jnp.pad(shifts, ((0, 0), (0, 0), (3, 0)))) * distinct[..., None]).mT
        self.accumulator_count = len(distinct) * (21 + 6)

    def get_origin(self, pair: jax.Array) -> jax.Array:
        return get_row(self._groups, pair) @ self._origins

    def compute_twist(self, pair: jax.Array, rates: jax.Array) -> jax.Array:
        return get_row(self._groups, pair) @ (self._jacobians @ rates)

    def add_terms(self, sums: _Sums, count: jax.Array, get_term: Callable[[jax.Array], ContactTerm]) -> _Sums:
        def add_term(index: jax.Array, sums: _Sums) -> _Sums:
            pair, axes, gradient, hessian = get_term(index)
            group = get_row(self._groups, pair)[:, None]
            return sums[0] + group * (gradient @ axes), sums[1] + group[:, None] * (axes.T @ (hessian @ axes))

        zeros = jnp.zeros((len(self._origins), 6)), jnp.zeros((len(self._origins), 6, 6))
        gradients, hessians = jax.lax.fori_loop(0, count, add_term, zeros)
        return (
            sums[0] + jnp.einsum("gs,gsf->f", gradients, self._jacobians),
            sums[1] + jnp.einsum("gse,gsf->ef", self._jacobians, symmetrize(hessians) @ self._jacobians),
        )


class ContactConstraint(NamedTuple):
    pair: jax.Array
    axes: jax.Array  # [axes, 6]: a unit force along the normal and each tangent, then torques about them.
    cone: PyramidalCone | EllipticCone
    reference: jax.Array  # The acceleration along each axis at which the force is zero.


class ContactList:
    """The active contacts as constraints. All are padded to the model's largest condim."""

    def __init__(self, model: mjx.Model, data: mjx.Data) -> None:
        self._model, self._data, self.pairs = model, data, GeomPairs(model, data)
        self.count, self.points = self.pairs.find_contacts()
        self._axis_count = max(self.pairs.dimensions.max(), 2)
        roots, geoms, bodies = model.body_rootid[model.dof_bodyid], self.pairs.geoms, self.pairs.bodies
        origin = data.subtree_com[roots[0]]  # Shared by all trees, since a contact may join two.
        angular, linear = jnp.split(data.cdof, 2, axis=1)
        twists = jnp.hstack([angular, linear + jnp.cross(angular, origin - data.subtree_com[roots])])
        first, second = compute_dof_masks(model)[bodies.T]
        moving_geoms = np.where(second.any(axis=1), geoms[:, 1], geoms[:, 0])
        signs, anchors = second - first, data.geom_xpos[moving_geoms]
        # The cost of a loop over contacts is proportional to the accumulators that it carries.
        per_contact = PerContactJacobians(twists, origin, signs)
        per_bodies = BodyPairJacobians(twists, origin, signs, anchors)
        is_cheaper = per_bodies.accumulator_count < per_contact.accumulator_count
        self.jacobians = per_bodies if is_cheaper else per_contact
        self._constraints = self.tabulate(self._make_constraint)

    def __getitem__(self, index: jax.Array) -> ContactConstraint:
        point, (lever, cone, reference) = get_row((self.points, self._constraints), index)
        return ContactConstraint(point.pair, self._compute_axes(point, lever), cone, reference)

    def tabulate(self, compute_row: Callable[[jax.Array], Any]) -> Any:
        return compiler.tabulate(len(self.points.pair), self.count, compute_row)

    def fold(self, accumulate: Callable[[jax.Array, Any], Any], initial: Any) -> Any:
        return jax.lax.fori_loop(0, self.count, accumulate, initial)

    def apply_jacobian(self, contact: ContactConstraint, rates: jax.Array) -> jax.Array:
        return contact.axes @ self.jacobians.compute_twist(contact.pair, rates)

    def compute_force(self, index: jax.Array, acceleration: jax.Array) -> jax.Array:
        """Return [2, 3]: the force and the torque on the second geom, in the contact's frame."""
        contact = self[index]
        error = self.apply_jacobian(contact, acceleration) - contact.reference
        return jnp.pad(contact.cone.linearize(error).force, (0, 6 - len(error))).reshape(2, 3)

    def compute_body_forces(self, acceleration: jax.Array) -> jax.Array:
        """Return [nbody, 6]: the total contact wrench on each body, in the layout of `xfrc_applied`."""
        origin = self._data.xipos[-1]

        def accumulate(index: jax.Array, wrenches: jax.Array) -> jax.Array:
            point = get_row(self.points, index)
            force, torque = self.compute_force(index, acceleration) @ point.frame
            wrench = jnp.concatenate([force, torque + jnp.cross(point.position - origin, force)])
            first, second = jax.nn.one_hot(get_row(self.pairs.bodies, point.pair), len(wrenches))
            return wrenches + jnp.outer(second - first, wrench)

        force, torque = jnp.split(self.fold(accumulate, jnp.zeros((self._model.nbody, 6))), 2, axis=1)
        return jnp.hstack([force, torque + jnp.cross(origin - self._data.xipos, force)])

    def _compute_axes(self, point: ContactPoint, lever: jax.Array) -> jax.Array:
        frame = point.frame
        axes = jnp.vstack([jnp.hstack([jnp.cross(lever, frame), frame]), jnp.pad(frame, ((0, 0), (0, 3)))])
        return axes[: self._axis_count]

    def _make_constraint(self, index: jax.Array) -> tuple[Any, ...]:
        model, pairs, point = self._model, self.pairs, get_row(self.points, index)
        solref, solimp = get_row((pairs.solref, pairs.solimp), point.pair)
        spring, damper, impedance = compute_impedance(model, solref, solimp, point.depth)
        cone, dampers = self._make_cone(point.pair, impedance), jnp.full(self._axis_count, damper)
        if isinstance(cone, EllipticCone):
            friction_solref = get_row(pairs.solreffriction, point.pair)
            friction_solref = jnp.where(friction_solref.any(), friction_solref, solref)
            dampers = dampers.at[1:].set(compute_impedance(model, friction_solref, solimp, point.depth)[1])
        lever = point.position - self.jacobians.get_origin(point.pair)
        axes = self._compute_axes(point, lever)
        velocity = axes @ self.jacobians.compute_twist(point.pair, self._data.qvel)
        return lever, cone, (-dampers * velocity).at[0].add(-spring * impedance * point.depth)

    def _make_cone(self, pair: jax.Array, impedance: jax.Array) -> PyramidalCone | EllipticCone:
        model, pairs = self._model, self.pairs
        has_friction = np.arange(1, self._axis_count) < pairs.dimensions[:, None]
        frictions = jnp.maximum(pairs.friction[:, : self._axis_count - 1], mujoco.mjMINMU) * has_friction
        inverse_masses = model.body_invweight0[pairs.bodies, 0].sum(axis=1)
        tables = inverse_masses, frictions, self._compute_stiffness_limits()
        cone_type = EllipticCone if model.opt.cone == mjx.ConeType.ELLIPTIC else PyramidalCone

        def create_cone(
            impedance: jax.Array, inverse_mass: jax.Array, friction: jax.Array, limits: jax.Array
        ) -> Any:
            stiffness = impedance / jnp.maximum(inverse_mass * (1 - impedance), mujoco.mjMINVAL)
            return cone_type.create(stiffness, friction, model.opt.impratio, limits)

        cone = create_cone(impedance, *get_row(tables, pair))
        if cone_type is EllipticCone:
            return cone
        # Use the compliance of the pair's stiffest contact: a constant, which a kernel omits if it is zero.
        max_impedance = jnp.minimum(pairs.solimp[:, :2].max(axis=1), mujoco.mjMAXIMP)
        stiffest = jax.vmap(create_cone)(max_impedance, *tables)
        return cone._replace(normal_compliance=get_row(stiffest.normal_compliance, pair))

    def _compute_stiffness_limits(self) -> jax.Array:
        """Return [pairs, axes]. Rotation counts too: a wheel with a fixed center has a moving rim."""
        model, geoms, bodies = self._model, self.pairs.geoms, self.pairs.bodies
        linear, angular = model.body_invweight0[bodies, 0], model.body_invweight0[bodies, 1]
        offsets = jnp.linalg.norm(model.geom_pos[geoms] - model.body_ipos[bodies], axis=-1)
        levers = offsets + model.geom_rbound[geoms]
        linear = jnp.maximum(linear, 0.1 * angular * levers**2).sum(axis=1)
        inverse_masses = jnp.column_stack([linear] * 3 + [angular.sum(axis=1)] * 3)[:, : self._axis_count]
        # Bodies of one tree share most of their mobility, and a contact between them may be jammed.
        is_one_tree = np.equal(*model.body_rootid[bodies.T])[:, None]
        return MAX_STIFFNESS * np.where(is_one_tree, 10, 1) / (inverse_masses + 1e-10)
