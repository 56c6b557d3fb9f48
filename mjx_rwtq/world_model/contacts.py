"""Features of the geoms that can collide. From joint angles alone, a network learns contacts slowly."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.scipy.ndimage import map_coordinates

from mjx_rwtq.sim.backends.mjx_features import get_colliding_pairs

_GEOM = mujoco.mjtGeom
_GROUND_TYPES = int(_GEOM.mjGEOM_PLANE), int(_GEOM.mjGEOM_HFIELD)
_CLEARANCE_SCALE = 0.03  # In m. The features saturate at a few times this height.


class ContactGeometry:
    """The heights of geoms above the ground, and the offsets between bodies of different kinematic trees."""

    def __init__(self, model: mujoco.MjModel) -> None:
        self._model = model
        pairs = np.array(get_colliding_pairs(model), int).reshape(-1, 3)[:, :2]
        is_static = model.body_treeid[model.geom_bodyid] < 0
        is_ground = is_static & np.isin(model.geom_type, _GROUND_TYPES)
        pairs = np.where(is_ground[pairs[:, 1:]], pairs[:, ::-1], pairs)  # Any ground comes first.
        self._ground_pairs = pairs[is_ground[pairs[:, 0]]]
        self.limb_geoms = self._select_one_per_body(self._ground_pairs)[:, 1]
        pairs = pairs[~is_ground[pairs[:, 0]]]
        trees, has_obstacle = model.body_rootid[model.geom_bodyid[pairs]], is_static[pairs].any(axis=1)
        self._object_pairs = self._select_one_per_body(pairs[(trees[:, 0] != trees[:, 1]) & ~has_obstacle])
        is_tilted = model.opt.gravity[:2].any() or model.geom_quat[self._ground_pairs[:, 0], 1:3].any()
        is_anchored = (model.body_treeid[_list_anchor_bodies(model)] < 0).any()
        self.uses_world_pose = bool(has_obstacle.any() or is_anchored or is_tilted or model.opt.wind.any())

    def compute_features(self, positions: jax.Array, rotations: jax.Array) -> list[jax.Array]:
        """`positions` and `rotations` are `geom_xpos` and `geom_xmat`."""
        first, second = self._object_pairs.T
        features = [((positions[first] - positions[second])[:, :, None] * rotations[second]).sum(axis=1)]
        for ground in np.unique(self._ground_pairs[:, 0]):
            geoms = self._ground_pairs[self._ground_pairs[:, 0] == ground, 1]
            axes = rotations[ground].T  # Everything below is in the ground's frame.
            centers = ((positions[geoms] - positions[ground])[:, None] * axes).sum(axis=-1)
            orientations = (axes[:, :, None] * rotations[geoms][:, None]).sum(axis=-2)
            points = self._find_lowest_points(geoms, centers, orientations)
            features.append(jnp.tanh((points[:, 2] - self._get_heights(ground, points)) / _CLEARANCE_SCALE))
        return features

    def _select_one_per_body(self, pairs: np.ndarray) -> np.ndarray:
        return pairs[np.unique(self._model.geom_bodyid[pairs], axis=0, return_index=True)[1]]

    def _find_lowest_points(self, geoms: np.ndarray, centers: jax.Array, rotations: jax.Array) -> jax.Array:
        """Return one point per sphere, one per end of a capsule, and the bottom of others' bounding boxes."""
        types, sizes = self._model.geom_type[geoms], self._model.geom_size[geoms]
        is_capsule = types == _GEOM.mjGEOM_CAPSULE
        is_round = (is_capsule | (types == _GEOM.mjGEOM_SPHERE))[:, None]
        offsets, half_sizes = np.split(self._model.geom_aabb[geoms] * ~is_round, 2, axis=1)
        depths = (abs(rotations[:, 2]) * half_sizes).sum(axis=1, keepdims=True) + sizes[:, :1] * is_round
        points = centers + (rotations * offsets[:, None]).sum(axis=-1) - depths * np.array([0, 0, 1])
        half_axes = rotations[:, :, 2] * (sizes[:, 1] * is_capsule)[:, None]
        return jnp.concatenate([points + half_axes, (points - half_axes)[np.flatnonzero(is_capsule)]])

    def _get_heights(self, ground: int, points: jax.Array) -> jax.Array | float:
        model = self._model
        if model.geom_type[ground] == _GEOM.mjGEOM_PLANE:
            return 0.0
        field = model.hfield(model.geom_dataid[ground])
        last_indices = np.array(field.data.shape) - 1
        # The slope under a point is too noisy to be a useful gradient.
        indices = (jax.lax.stop_gradient(points[:, 1::-1]) / field.size[1::-1] + 1) / 2 * last_indices
        return field.size[2] * map_coordinates(field.data, list(indices.T), order=1, mode="nearest")


def _list_anchor_bodies(model: mujoco.MjModel) -> np.ndarray:
    """Return the bodies that equality constraints, spatial tendons and reference sites attach to."""
    objects = np.column_stack([model.eq_obj1id, model.eq_obj2id])
    references = model.actuator_trnid[model.actuator_trntype == mujoco.mjtTrn.mjTRN_SITE, 1]
    sites = [
        *objects[model.eq_objtype == mujoco.mjtObj.mjOBJ_SITE].ravel(),
        *model.wrap_objid[model.wrap_type == mujoco.mjtWrap.mjWRAP_SITE],
        *references[references >= 0],
    ]
    bodies = objects[model.eq_objtype == mujoco.mjtObj.mjOBJ_BODY]
    return np.append(bodies, model.site_bodyid[np.array(sites, int)])
