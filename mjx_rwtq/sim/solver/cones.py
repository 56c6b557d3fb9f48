"""MuJoCo's friction cones. A contact's force is `-hessian @ error`, along its normal and friction axes.

`error` is the acceleration minus the reference acceleration. MuJoCo's stiffness D grows as
`impratio / friction²`, and in float32 a Hessian with such a term rounds away the mass matrix. So each axis
is limited to `MAX_STIFFNESS` times its effective mass, with a relative force error of its reciprocal.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

MAX_STIFFNESS = 2e4  # A higher value reduces the bias of forces, and increases their rounding error.


class Linearization(NamedTuple):
    force: jax.Array
    hessian: jax.Array
    zone: jax.Array  # Booleans that identify the active piece of the piecewise cost.
    is_curved: jax.Array | bool  # Whether the Hessian varies within that piece.


class PyramidalCone(NamedTuple):
    """Two unilateral edges for each friction axis, in series with a spring along the normal.

    The spring limits the normal stiffness at low friction, without changing the friction force.
    """

    friction: jax.Array  # Zero for axes beyond the contact's condim.
    edge_stiffness: jax.Array
    normal_compliance: jax.Array

    @staticmethod
    def create(
        stiffness: jax.Array, friction: jax.Array, impratio: jax.Array, limits: jax.Array
    ) -> "PyramidalCone":
        """Build a cone from a frictionless contact's `stiffness` and the stiffness `limits` [axes]."""
        squared = friction**2
        edges = stiffness * impratio / (2 * squared[0] * (1 + squared[0]) + 1e-20)
        edges = jnp.where(friction > 0, jnp.minimum(edges, limits[1:] / (2 * squared + 1e-20)), 0)
        edges = edges.at[0].set(jnp.where(friction[0] > 0, edges[0], stiffness / 2))
        return PyramidalCone(friction, edges, jnp.maximum(1 / limits[0] - 0.5 / edges.sum(), 0))

    def linearize(self, error: jax.Array) -> Linearization:
        slips, springs = self.friction * abs(error[1:]), self.normal_compliance * self.edge_stiffness
        # An edge is active if it still penetrates after the deeper edges have compressed the spring.
        larger = jnp.maximum(slips[:, None], slips)
        is_leading = slips - error[0] > (larger - slips[:, None]) @ springs
        is_trailing = -slips - error[0] > (larger + slips[:, None]) @ springs
        is_positive = is_leading & ~is_trailing & (error[1:] < 0)
        leading, trailing = (jnp.where(mask, self.edge_stiffness, 0) for mask in (is_leading, is_trailing))

        normal = leading + trailing
        coupling = jnp.where(is_positive, self.friction, -self.friction) * (leading - trailing)
        scale = 1 / (1 + self.normal_compliance * normal.sum())
        first_row = scale * jnp.append(normal.sum(), coupling)
        block = jnp.diag(normal * self.friction**2)
        block -= jnp.outer(self.normal_compliance * first_row[1:], coupling)
        hessian = jnp.vstack([first_row, jnp.column_stack([first_row[1:], symmetrize(block)])])

        # For a sliding contact, the rounding error of `-hessian @ error` would exceed a low friction force.
        spring_offset = (slips[:, None] - slips) @ leading + (slips[:, None] + slips) @ trailing
        sliding = coupling * scale * (slips - error[0] + self.normal_compliance * spring_offset)
        tangential = jnp.where(is_trailing, -2 * self.edge_stiffness * self.friction**2 * error[1:], sliding)
        force = jnp.append(-first_row @ error, tangential)
        return Linearization(force, hessian, jnp.concatenate([is_leading, is_trailing, is_positive]), False)


class EllipticCone(NamedTuple):
    friction: jax.Array  # Zero for axes beyond the contact's condim.
    stiffness: jax.Array
    slope_squared: jax.Array  # Of MuJoCo's regularized cone: friction² / impratio.

    @staticmethod
    def create(
        stiffness: jax.Array, friction: jax.Array, impratio: jax.Array, limits: jax.Array
    ) -> "EllipticCone":
        """Build a cone from a frictionless contact's `stiffness` and the stiffness `limits` [axes]."""
        stiffness = jnp.minimum(stiffness, limits[0])
        at_limit = (stiffness * friction**2 / limits[1:]).max(initial=1e-20)
        return EllipticCone(friction, stiffness, jnp.maximum(friction[0] ** 2 / impratio, at_limit))

    def linearize(self, error: jax.Array) -> Linearization:
        slips = self.friction * error[1:]
        slip = jnp.sqrt(slips @ slips)
        is_sticking = self.slope_squared * error[0] + slip < 0
        is_sliding = (error[0] < slip) & ~is_sticking
        squared, inverse_slip = self.friction**2, 1 / (slip + 1e-20)
        sticking = jnp.diag(self.stiffness * jnp.append(1, squared / self.slope_squared))

        direction = self.friction * slips * inverse_slip
        gradient = jnp.append(1, -direction)
        lateral = (slip - error[0]) * inverse_slip * (jnp.diag(squared) - jnp.outer(direction, direction))
        scale = self.stiffness / (1 + self.slope_squared)
        sliding = scale * (jnp.outer(gradient, gradient) + jnp.pad(lateral, (1, 0)))
        hessian = jnp.select([is_sticking, is_sliding], [sticking, symmetrize(sliding)], 0)
        return Linearization(-hessian @ error, hessian, jnp.array([is_sticking, is_sliding]), is_sliding)


def symmetrize(matrix: jax.Array) -> jax.Array:
    """Mirror the lower triangle, so that a kernel computes only that half."""
    return jnp.where(np.tri(matrix.shape[-1], dtype=bool), matrix, matrix.mT)
