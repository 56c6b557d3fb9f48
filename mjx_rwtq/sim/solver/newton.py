"""Solves for MuJoCo's constrained acceleration with Newton's method.

The cost is quadratic while the same constraints are active and no elliptic cone slides. A full step that
stays in that region reaches the minimum, and from the previous solution the first step usually does.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mjx_rwtq.compiler import get_row
from mjx_rwtq.sim import mjx
from mjx_rwtq.sim.solver.contacts import ContactList, ContactTerm
from mjx_rwtq.sim.solver.corrections import solve_positive_definite

_MAX_STEPS, _MAX_LINE_SEARCH_STEPS = 50, 20
_SLOPE_TOLERANCE = 1e-3  # Of a line search, as a fraction of its initial slope.
# As fractions of the cost's magnitude: a decrease that float32 cannot resolve, and an acceptable remainder.
_NEGLIGIBLE_DECREASE, _COST_TOLERANCE = 1e-12, 1e-8
_ROUNDING, _MAX_DAMPING = 1e-7, 1e-2  # Relative to the Hessian's diagonal.


class _LinePoint(NamedTuple):
    """The cost's derivatives at a point of a line search."""

    slope: jax.Array
    curvature: jax.Array
    active_set_changed: jax.Array  # Since the step's start.
    is_curved: jax.Array | bool = False

    def add(self, other: "_LinePoint") -> "_LinePoint":
        return jax.tree.map(operator.add, self, other)


class _ConstraintRows(NamedTuple):
    """The constraints other than contacts. Each one's force is `-stiffness * error`, clamped."""

    stiffness: jax.Array
    min_force: jax.Array
    max_force: jax.Array

    def compute_force(self, error: jax.Array) -> jax.Array:
        is_low, is_high = self._find_clamped(error)
        return jnp.where(is_low, self.min_force, jnp.where(is_high, self.max_force, -self.stiffness * error))

    def compute_curvature(self, error: jax.Array) -> jax.Array:
        return jnp.where(self._find_clamped(error).any(axis=0), 0, self.stiffness)

    def evaluate_line(self, error: jax.Array, rate: jax.Array, length: jax.Array) -> _LinePoint:
        new_error = error + length * rate
        has_changed = (self._find_clamped(error) != self._find_clamped(new_error)).any()
        slope = -self.compute_force(new_error) @ rate
        return _LinePoint(slope, self.compute_curvature(new_error) @ rate**2, has_changed)

    def _find_clamped(self, error: jax.Array) -> jax.Array:
        unclamped_force = -self.stiffness * error
        return jnp.stack([unclamped_force <= self.min_force, unclamped_force >= self.max_force])


def solve_constraints(data: mjx.Data, contacts: ContactList, warm_start: jax.Array) -> tuple[jax.Array, ...]:
    """Return `qacc`, and the forces of the constraint rows in `data`, which exclude contacts."""
    mass, jacobian, rows = data._impl.M, data._impl.efc_J, _make_rows(data)
    inverse_diagonal = 1 / jnp.diag(mass)

    def take_step(state: Any) -> Any:
        acceleration, damping, step_count, _ = state
        error = jacobian @ acceleration - data._impl.efc_aref
        residual = mass @ acceleration - data.qfrc_smooth
        gradient = residual - jacobian.T @ rows.compute_force(error)
        hessian = mass + jacobian.T * rows.compute_curvature(error) @ jacobian
        errors = contacts.tabulate(
            lambda k: contacts.apply_jacobian(contacts[k], acceleration) - contacts[k].reference
        )

        def get_term(k: jax.Array) -> ContactTerm:
            contact, error = contacts[k], get_row(errors, k)
            force, hessian, *_ = contact.cone.linearize(error)
            return ContactTerm(contact.pair, contact.axes, -force, hessian)

        gradient, hessian = contacts.jacobians.add_terms((gradient, hessian), contacts.count, get_term)
        diagonal = jnp.diag(hessian)
        direction = -solve_positive_definite(hessian + jnp.diag(damping * diagonal), gradient)
        rates = contacts.tabulate(lambda k: contacts.apply_jacobian(contacts[k], direction))
        inertia = direction @ mass @ direction

        def evaluate_line(length: jax.Array) -> _LinePoint:
            def add_contact(k: jax.Array, total: _LinePoint) -> _LinePoint:
                cone, (error, rate) = contacts[k].cone, get_row((errors, rates), k)
                force, hessian, zone, is_curved = cone.linearize(error + length * rate)
                has_changed = (zone != cone.linearize(error).zone).any()
                return total.add(_LinePoint(-force @ rate, rate @ hessian @ rate, has_changed, is_curved))

            smooth = _LinePoint(residual @ direction + length * inertia, inertia, *jnp.zeros(2, bool))
            without_contacts = smooth.add(rows.evaluate_line(error, jacobian @ direction, length))
            return contacts.fold(add_contact, without_contacts)

        decrease = -gradient @ direction
        length, active_set_changed, is_curved = _search_line(evaluate_line, decrease)
        magnitude = abs(acceleration @ (residual + data.qfrc_smooth)) + data.qfrc_smooth**2 @ inverse_diagonal
        # The excess cost due to the factorization's rounding errors. With stiff contacts it needs a step.
        remainder = (_ROUNDING + damping) ** 2 * (diagonal * inverse_diagonal).max()
        remainder *= diagonal @ direction**2
        remainder = jnp.where(is_curved, jnp.maximum(remainder, decrease), remainder)
        should_continue = active_set_changed & (decrease > _NEGLIGIBLE_DECREASE * magnitude)
        should_continue |= remainder > _COST_TOLERANCE * magnitude
        # If rounding has made the Hessian indefinite, the step is repeated with Levenberg-Marquardt damping.
        should_retry = ~(decrease >= 0) & (damping < _MAX_DAMPING)
        return (
            jnp.where(should_retry, acceleration, acceleration + length * direction),
            jnp.where(should_retry, 8 * (damping + _ROUNDING), damping),
            step_count + 1,
            (should_continue | should_retry) & (step_count + 1 < _MAX_STEPS),
        )

    acceleration = jax.lax.while_loop(lambda state: state[-1], take_step, (warm_start, 0.0, 0, True))[0]
    return acceleration, rows.compute_force(jacobian @ acceleration - data._impl.efc_aref)


def _make_rows(data: mjx.Data) -> _ConstraintRows:
    """Bound the forces: equalities are bilateral, friction losses bounded, and limits unilateral."""
    rows = data._impl
    is_equality, is_limit = np.arange(rows.nefc) < rows.ne, np.arange(rows.nefc) >= rows.ne + rows.nf
    max_force = jnp.where(is_equality | is_limit, np.inf, rows.efc_frictionloss)
    return _ConstraintRows(rows.efc_D, jnp.where(is_limit, 0, -max_force), max_force)


def _search_line(
    evaluate_line: Callable[[jax.Array], _LinePoint], decrease: jax.Array
) -> tuple[jax.Array, ...]:
    """Return the step length with zero slope, and whether the active set changed or the cost was curved."""

    def narrow_interval(state: Any) -> Any:
        length, has_changed, is_curved, low, high, step_count, _ = state
        point = evaluate_line(length)
        has_changed, is_curved = has_changed | point.active_set_changed, is_curved | point.is_curved
        low, high = jnp.where(point.slope < 0, length, low), jnp.where(point.slope < 0, high, length)
        guess = length - point.slope / point.curvature
        guess = jnp.where((low < guess) & (guess < high), guess, (low + jnp.minimum(high, 3 * low + 2)) / 2)
        should_continue = (has_changed | is_curved) & (abs(point.slope) > _SLOPE_TOLERANCE * decrease)
        should_continue &= step_count + 1 < _MAX_LINE_SEARCH_STEPS
        length = jnp.where(should_continue, guess, length)
        return length, has_changed, is_curved, low, high, step_count + 1, should_continue

    initial: Any = 1.0, False, False, 0.0, np.inf, 0, True
    return jax.lax.while_loop(lambda state: state[-1], narrow_interval, initial)[:3]
