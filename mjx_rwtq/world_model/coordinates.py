"""A model's generalized coordinates, in a form that does not depend on where a floating robot is or faces."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from mjx_rwtq.sim import mjx_internals
from mjx_rwtq.sim.mjx_internals import multiply_quaternions

_JOINT = mujoco.mjtJoint
_IDENTITY = np.array([1, 0, 0, 0], np.float32)


def invert_quaternion(quaternion: jax.Array) -> jax.Array:
    return quaternion * np.array([1, -1, -1, -1], np.float32)


def rotate_vectors(vectors: jax.Array, quaternion: jax.Array) -> jax.Array:
    """Rotate `vectors`, [..., 3]."""
    return (vectors[..., None, :] * mjx_internals.convert_quaternion_to_matrix(quaternion)).sum(axis=-1)


class Coordinates:
    """Displacements, [nv], between values of `qpos`, and features of `qpos` and `qvel`.

    The root is the free joint of the largest kinematic tree, or the world if that tree is fixed. Translations
    and linear velocities of all free joints are expressed in the root's frame.
    """

    def __init__(self, model: mujoco.MjModel, uses_world_pose: bool) -> None:
        """`uses_world_pose` is whether position and heading affect the dynamics, as with obstacles."""
        self._model, self._uses_world_pose = model, uses_world_pose
        types, starts, dofs = model.jnt_type, model.jnt_qposadr, model.jnt_dofadr
        is_free, is_ball = types == _JOINT.mjJNT_FREE, types == _JOINT.mjJNT_BALL
        self._is_scalar = ~(is_free | is_ball)
        is_unbounded = ~model.jnt_limited.astype(bool) & (model.jnt_stiffness == 0)
        self._is_periodic = is_unbounded & (types == _JOINT.mjJNT_HINGE)
        self._is_invariant = is_unbounded & self._find_horizontal_root_slides() & (not uses_world_pose)
        # The addresses in `qpos` and in `qvel` of each free translation, and of each quaternion.
        self._translations = np.column_stack([starts, dofs])[is_free]
        self._rotations = np.vstack([self._translations + 3, np.column_stack([starts, dofs])[is_ball]])
        root_joint = model.dof_jntid[model.tree_dofadr[model.tree_dofnum.argmax()]]
        self._root = starts[root_joint] if is_free[root_joint] else None

    def get_root_pose(self, qpos: jax.Array) -> tuple[jax.Array, jax.Array]:
        if (start := self._root) is None:
            return jnp.zeros(3), jnp.array(_IDENTITY)
        return qpos[start : start + 3], qpos[start + 3 : start + 7]

    def get_origin(self, qpos: jax.Array) -> jax.Array:
        """Return the point that the robot moves with: its root, or the translation of its root slides."""
        model, slides = self._model, self._is_invariant
        axes = jax.vmap(rotate_vectors)(
            np.float32(model.jnt_axis[slides]), np.float32(model.body_quat[model.jnt_bodyid[slides]])
        )
        return self.get_root_pose(qpos)[0] + (qpos[model.jnt_qposadr[slides], None] * axes).sum(axis=0)

    def to_root_frame(self, qpos: jax.Array, vectors: jax.Array) -> jax.Array:
        return rotate_vectors(vectors, invert_quaternion(self.get_root_pose(qpos)[1]))

    def to_world_frame(self, qpos: jax.Array, vectors: jax.Array) -> jax.Array:
        return rotate_vectors(vectors, self.get_root_pose(qpos)[1])

    def localize_tangent(self, qpos: jax.Array, tangent: jax.Array) -> jax.Array:
        """Rotate the linear parts of a displacement or a velocity, [nv], into the root's frame."""
        for _, dof in self._translations:
            tangent = tangent.at[dof : dof + 3].set(self.to_root_frame(qpos, tangent[dof : dof + 3]))
        return tangent

    def globalize_tangent(self, qpos: jax.Array, tangent: jax.Array) -> jax.Array:
        """Invert `localize_tangent`."""
        for _, dof in self._translations:
            tangent = tangent.at[dof : dof + 3].set(self.to_world_frame(qpos, tangent[dof : dof + 3]))
        return tangent

    def add(self, qpos: jax.Array, displacement: jax.Array) -> jax.Array:
        """Move `qpos`. A rotation is a Cayley vector, which is smooth at zero and needs no trigonometry."""
        linear_qpos, linear_dofs = self._get_linear_indices()
        qpos = qpos.at[linear_qpos].add(displacement[linear_dofs])
        for start, dof in self._rotations:
            rotation = jnp.append(1.0, displacement[dof : dof + 3] / 2)
            quaternion = multiply_quaternions(qpos[start : start + 4], rotation)
            qpos = qpos.at[start : start + 4].set(quaternion * jax.lax.rsqrt(jnp.sum(quaternion**2)))
        return qpos

    def subtract(self, qpos: jax.Array, origin: jax.Array) -> jax.Array:
        """Invert `add`: return the displacement from `origin` to `qpos`."""
        linear_qpos, linear_dofs = self._get_linear_indices()
        displacement = jnp.zeros(self._model.nv).at[linear_dofs].set((qpos - origin)[linear_qpos])
        for start, dof in self._rotations:
            rotation = multiply_quaternions(
                invert_quaternion(origin[start : start + 4]), qpos[start : start + 4]
            )
            cosine = jnp.copysign(
                jnp.maximum(abs(rotation[0]), 0.1), rotation[0]
            )  # Bounded near a rotation of 180 degrees.
            displacement = displacement.at[dof : dof + 3].set(2 * rotation[1:] / cosine)
        return displacement

    def compute_features(self, qpos: jax.Array, qvel: jax.Array) -> list[jax.Array]:
        model, (origin, orientation) = self._model, self.get_root_pose(qpos)
        angles = qpos[model.jnt_qposadr[self._is_periodic]]
        features = [qpos[model.jnt_qposadr[self._is_scalar & ~self._is_periodic & ~self._is_invariant]]]
        features += [jnp.sin(angles), jnp.cos(angles), self.localize_tangent(qpos, qvel)]
        for start, _ in self._rotations:
            quaternion = qpos[start : start + 4]
            if start - 3 == self._root:  # Only the direction of gravity matters, unless the world pose does.
                axes = jnp.eye(3)[0 if self._uses_world_pose else 2 :]
                features += [self.to_root_frame(qpos, axes), origin[: 3 * self._uses_world_pose]]
                continue
            if start - 3 in self._translations[:, 0]:
                quaternion = multiply_quaternions(invert_quaternion(orientation), quaternion)
                features.append(self.to_root_frame(qpos, qpos[start - 3 : start] - origin))
            features.append(mjx_internals.convert_quaternion_to_matrix(quaternion))
        return features

    def _get_linear_indices(self) -> np.ndarray:
        """Return the indices in `qpos` and in `qvel` of the coordinates that are not rotations."""
        scalars = np.column_stack([self._model.jnt_qposadr, self._model.jnt_dofadr])[self._is_scalar]
        return np.vstack([scalars, *(self._translations + axis for axis in range(3))]).T

    def _find_horizontal_root_slides(self) -> np.ndarray:
        model = self._model
        is_root = (model.body_parentid[model.jnt_bodyid] == 0) & (model.ntree == 1)
        is_horizontal = (model.jnt_axis[:, 2] == 0) & (model.body_quat[model.jnt_bodyid, 1:3] == 0).all(
            axis=1
        )
        return is_root & is_horizontal & (model.jnt_type == _JOINT.mjJNT_SLIDE)
