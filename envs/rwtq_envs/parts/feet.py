"""Foot positions and contact states. They are computed from geometry, so all backends agree."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from rwtq_envs.parts.terrain import Flat
from rwtq_envs.task import Data

_GEOM = mujoco.mjtGeom
_CONTACT_HEIGHT = 0.005  # Meters.


class Steps(NamedTuple):
    """The state of all feet. The field names are checkpoint keys."""

    places: jax.Array  # World positions [feet, 3].
    velocities: jax.Array  # [feet, 3]
    heights: jax.Array  # Of each sole's lowest point above the terrain [feet].
    air_time: jax.Array  # Seconds since the last contact [feet].

    @property
    def in_contact(self) -> jax.Array:
        return self.heights < _CONTACT_HEIGHT


class Feet:
    """Tracks feet above `ground`. `soles` [feet][n] names each foot's spheres, capsules or boxes."""

    def __init__(self, model: mujoco.MjModel, soles: Sequence[Sequence[str]], ground: Flat) -> None:
        self.geoms = np.array([[model.geom(name).id for name in sole] for sole in soles])
        types, sizes = model.geom_type[self.geoms], model.geom_size[self.geoms]
        is_box, is_capsule = types == _GEOM.mjGEOM_BOX, types == _GEOM.mjGEOM_CAPSULE
        for geom in self.geoms[~(is_box | is_capsule | (types == _GEOM.mjGEOM_SPHERE))]:
            raise ValueError(f"the sole {model.geom(geom).name!r} must be a sphere, a capsule or a box")
        # All three shapes are represented as a box with rounded edges.
        self._radii, self._ground = sizes[..., 0] * ~is_box, ground
        self._half_sizes = sizes * is_box[..., None] + (sizes[..., 1] * is_capsule)[..., None] * [0, 0, 1]

    def first(self, data: Data) -> Steps:
        """Return the feet's state in `data`, with zero velocity and air time."""
        centers = data.geom_xpos[self.geoms]
        lowest = centers[..., 2] - self._radii
        if self._half_sizes.any():
            lowest -= (abs(data.geom_xmat[self.geoms, 2]) * self._half_sizes).sum(axis=-1)
        heights = (lowest - self._ground.height(centers)).min(axis=1)
        return Steps(centers.mean(axis=1), jnp.zeros((len(heights), 3)), heights, jnp.zeros_like(heights))

    def after(self, last: Steps, data: Data, dt: float) -> Steps:
        """Return the feet's state in `data`, `dt` seconds after the state `last`."""
        current = self.first(data)
        air_time = jnp.where(current.in_contact, 0, last.air_time + dt)
        return current._replace(velocities=(current.places - last.places) / dt, air_time=air_time)

    def joints_for(self, pose: mujoco.MjData) -> np.ndarray:
        """Return the inverse Jacobian [nv - 6, 3] of the feet at `pose`, which must face along x.

        Its columns are the joint rotations that move all feet 1 m forward, 1 m left, and 1 rad in yaw.
        """
        jacobians = np.zeros((self.geoms.size, 3, len(pose.qvel)))
        for jacobian, geom in zip(jacobians, self.geoms.ravel(), strict=True):
            mujoco.mj_jacGeom(pose.model, pose, jacobian, None, geom)
        stacked = np.concatenate(jacobians)
        return np.linalg.lstsq(stacked[:, 6:], stacked[:, [0, 1, 5]])[0]
