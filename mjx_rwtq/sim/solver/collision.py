"""The table of colliders, and the search for active contacts, with one loop per group of geom pairs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mjx_rwtq import compiler
from mjx_rwtq.compiler import get_row
from mjx_rwtq.sim import mjx
from mjx_rwtq.sim.mjx_internals import get_collider_table, get_contact_groups, get_geom_groups, make_frame
from mjx_rwtq.sim.solver import primitives
from mjx_rwtq.sim.solver.height_field import HeightFieldCollider, collide_height_field
from mjx_rwtq.sim.solver.primitives import Geom, Manifold, normalize

_TYPE = mjx.GeomType
_UNBOUNDED_TYPES = _TYPE.PLANE, _TYPE.HFIELD


def _make_default_frame(normal: jax.Array, first: Geom, second: Geom) -> jax.Array:
    return make_frame(normal)


def _make_capsule_frame(normal: jax.Array, plane: Geom, capsule: Geom) -> jax.Array:
    """Align the friction pyramid with the capsule, which MJX does not do within 30 degrees of upright."""
    projection = capsule.axis - normal * (normal @ capsule.axis)
    tangent = jnp.where(projection @ projection > 1e-12, normalize(projection), plane.rotation[:, 0])
    return jnp.stack([normal, tangent, jnp.cross(normal, tangent)])


def _adapt_collider(
    collide: Callable[[Geom, Geom], Manifold], contact_count: int, frame_fn: Any = _make_default_frame
) -> Callable[..., Any]:
    """Wrap `collide` in the interface of MJX's colliders."""

    def collide_pairs(model: mjx.Model, data: mjx.Data, key: Any, pairs: jax.Array) -> Any:
        def collide_pair(pair: jax.Array) -> Any:
            geoms = [Geom(data.geom_xpos[k], data.geom_xmat[k], model.geom_size[k]) for k in pair]
            distances, positions, normals = collide(*geoms)
            return distances, positions, jax.vmap(frame_fn, (0, None, None))(normals, *geoms)

        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), jax.vmap(collide_pair)(pairs))

    vars(collide_pairs)["ncon"] = contact_count
    return collide_pairs


# These replace the MJX colliders whose contacts differ from C MuJoCo's.
COLLIDERS = {
    (_TYPE.PLANE, _TYPE.CAPSULE): _adapt_collider(primitives.collide_plane_capsule, 2, _make_capsule_frame),
    (_TYPE.PLANE, _TYPE.CYLINDER): _adapt_collider(primitives.collide_plane_cylinder, 4),
    (_TYPE.PLANE, _TYPE.BOX): _adapt_collider(primitives.collide_plane_box, 4),
    (_TYPE.HFIELD, _TYPE.SPHERE): collide_height_field,
    (_TYPE.HFIELD, _TYPE.CAPSULE): collide_height_field,
    (_TYPE.SPHERE, _TYPE.CYLINDER): _adapt_collider(primitives.collide_sphere_cylinder, 1),
    (_TYPE.SPHERE, _TYPE.BOX): _adapt_collider(primitives.collide_sphere_box, 1),
    (_TYPE.CAPSULE, _TYPE.CAPSULE): _adapt_collider(primitives.collide_capsules, 2),
    (_TYPE.CAPSULE, _TYPE.CYLINDER): _adapt_collider(primitives.collide_capsule_cylinder, 2),
    (_TYPE.CAPSULE, _TYPE.BOX): _adapt_collider(primitives.collide_capsule_box, 2),
}


class ContactPoint(NamedTuple):
    pair: jax.Array
    depth: jax.Array  # The distance minus the margin, which is negative.
    position: jax.Array
    axes: jax.Array  # The normal and the first tangent.

    @property
    def frame(self) -> jax.Array:
        return jnp.vstack([self.axes, jnp.cross(*self.axes)])


class GeomPairs:
    """All geom pairs that can collide, ordered by MJX's collision groups, with their contact parameters."""

    def __init__(self, model: mjx.Model, data: mjx.Data) -> None:
        self._model, self._data, self._groups = model, data, get_contact_groups(model, data)

        def concatenate_field(name: str) -> jax.Array:
            return jnp.concatenate([getattr(group, name) for group in self._groups.values()])

        rows = [(*pair[:2], key.condim) for key, pairs in get_geom_groups(model).items() for pair in pairs]
        self.geoms, self.dimensions = np.array(rows)[:, :2], np.array(rows)[:, 2]
        self.bodies = model.geom_bodyid[self.geoms]
        self.margin, self.friction, self.solref, self.solreffriction, self.solimp = map(
            concatenate_field, ("includemargin", "friction", "solref", "solreffriction", "solimp")
        )

    def find_contacts(self) -> tuple[jax.Array, ContactPoint]:
        """Return the number of active contacts, and arrays with a row for every possible contact."""
        sources, capacity, first = [], 0, 0
        for key, group in self._groups.items():
            pairs = np.arange(first, first + len(group.geom))
            is_height_field = get_collider_table()[key.types] is collide_height_field
            row_count, source = (self._collide_height_field if is_height_field else self._collide)(key, pairs)
            sources.append(source)
            capacity, first = capacity + row_count, first + len(pairs)
        return compiler.pack(capacity, *sources)

    def _collide(self, key: Any, pairs: np.ndarray) -> tuple[int, compiler.RowSource]:
        collider, group = get_collider_table()[key.types], self._groups[key]
        nearby_count, nearby = self._cull_pairs(key, pairs)

        def collide_pair(index: jax.Array) -> tuple[jax.Array, ContactPoint]:
            k = get_row(nearby, index)
            distance, position, frame = collider(self._model, self._data, key, get_row(group.geom, k)[None])
            depth = distance - get_row(group.includemargin, k)
            return depth < 0, ContactPoint(jnp.full(len(depth), pairs[0] + k), depth, position, frame[:, :2])

        return len(pairs) * collider.ncon, (nearby_count, collide_pair)

    def _collide_height_field(self, key: Any, pairs: np.ndarray) -> tuple[int, compiler.RowSource]:
        collider = HeightFieldCollider(self._model, self._data, key, self._groups[key].geom)
        count, get_contact = collider.pack_contacts()

        def get_point(index: jax.Array) -> tuple[jax.Array, ContactPoint]:
            is_unique, (k, distance, position, frame) = get_contact(index)
            return is_unique, ContactPoint(pairs[0] + k, distance, position, frame[:, :2])

        return collider.capacity, (count, get_point)

    def _cull_pairs(self, key: Any, pairs: np.ndarray) -> tuple[jax.Array | int, jax.Array]:
        """Return the count of `pairs` whose bounding spheres overlap, and their indices in the group."""
        if key.types[0] in _UNBOUNDED_TYPES:
            return len(pairs), jnp.arange(len(pairs))
        geoms, centers = jnp.asarray(self.geoms[pairs]), self._data.geom_xpos
        max_distances = self._model.geom_rbound[self.geoms[pairs]].sum(axis=1) + self.margin[pairs]

        def test_pair(k: jax.Array) -> tuple[jax.Array, jax.Array]:
            gap = get_row(centers, get_row(geoms, k)[1]) - get_row(centers, get_row(geoms, k)[0])
            return (gap @ gap <= get_row(max_distances, k) ** 2)[None], k[None]

        return compiler.pack(len(pairs), (len(pairs), test_pair))
