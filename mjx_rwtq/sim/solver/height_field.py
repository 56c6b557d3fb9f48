"""C MuJoCo 4.2's contacts between a height field and a sphere or a capsule.

Each triangular prism below the geom is collided, and coincident contacts are merged. The nearest points
give a prism's contact. If its normal points into a neighboring prism, the contact is projected onto the top
face or dropped. The rules and their thresholds were measured on MuJoCo's contacts.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from mjx_rwtq import compiler
from mjx_rwtq.sim import mjx
from mjx_rwtq.sim.mjx_internals import make_frame
from mjx_rwtq.sim.solver.primitives import (
    AXIS_SINE,
    FACE_COSINE,
    NO_CONTACT,
    Manifold,
    clip_segment,
    find_nearest_on_segment,
    normalize,
    select_min,
    select_where,
)

_PARALLEL_COSINE, _CONVEX_SINE = 1 - 1e-5, 1e-5
_MAX_DEPTH_RATIO = 7  # For a projection: the depth below the face's plane over the depth in the prism.
_UP = np.array([0, 0, 1], np.float32)
_MERGE_DISTANCE = 1e-3  # As a fraction of the geom's bounding radius.
_DENSE_CONTACT_COUNT = 8  # For each pair in plain MJX, which keeps the deepest.
# As (column, row): a cell's lower triangle, then the far corners of its neighbors. The upper is rotated.
_STENCIL = np.array([(0, 0), (1, 0), (1, 1), (0, -1), (2, 1), (0, 1)])


class _Prism(NamedTuple):
    """A triangular prism below its top face. Edge `i` starts at corner `i`, counterclockwise."""

    corners: jax.Array  # [3, 3], with the first at the origin.
    neighbor_corners: jax.Array  # [3, 3]: the far corner of the triangle across each edge.
    has_neighbor: jax.Array  # [3]
    field_bounds: jax.Array  # [2, 2]: the lowest and the highest x and y of the whole field.
    thickness: jax.Array  # From the origin to the base.

    @property
    def edges(self) -> jax.Array:
        return jnp.roll(self.corners, -1, axis=0) - self.corners

    @property
    def normal(self) -> jax.Array:
        return normalize(jnp.cross(self.corners[1], self.corners[2]))

    @property
    def wall_normals(self) -> jax.Array:
        return normalize(jnp.cross(self.edges, _UP))

    def compute_wall_distances(self, point: jax.Array) -> jax.Array:
        """Return the signed distances from the three walls, which are positive outside."""
        return ((point - self.corners) * self.wall_normals).sum(axis=1)


class _Witness(NamedTuple):
    """The prism's nearest point to another point."""

    distance: jax.Array  # Negative inside.
    normal: jax.Array
    is_on_edge: jax.Array  # [3]: on that edge or on the wall below it.
    is_on_wall: jax.Array


def _may_overlap(
    prism: _Prism, center: jax.Array, half_axis: jax.Array | None, radius: jax.Array
) -> jax.Array:
    """Run a cheap, conservative overlap test. For a sphere, `half_axis` is None."""
    height = center @ prism.normal
    if half_axis is None:
        clearance = jnp.maximum(height, 0)
        outside = jnp.maximum(prism.compute_wall_distances(center - clearance * prism.normal).max(), 0)
        return clearance**2 + outside**2 < radius**2
    outside = (prism.compute_wall_distances(center) - abs(prism.wall_normals @ half_axis)).max()
    lateral = (prism.corners - center) @ normalize(jnp.cross(half_axis, _UP))
    gaps = jnp.array([height - abs(half_axis @ prism.normal), outside, lateral.min(), -lateral.max()])
    return gaps.max() < radius


def _find_prism_contacts(
    prism: _Prism, center: jax.Array, half_axis: jax.Array | None, radius: jax.Array
) -> Manifold:
    """Return one contact for a sphere and two for a capsule."""
    normal = prism.normal
    plane_depth = radius - center @ normal
    if half_axis is None:
        return jax.tree.map(lambda x: x[None], _find_contact(prism, center, radius, plane_depth))
    nearest = center + _find_nearest_fraction(prism, center, half_axis) * half_axis
    contact = _find_contact(prism, nearest, radius, plane_depth + abs(half_axis @ normal))

    outward = jnp.cross(prism.edges, normal)
    fractions = clip_segment(((center - prism.corners) * outward).sum(axis=1), outward @ half_axis)
    ends = center + fractions[:, None] * half_axis
    on_face = jax.vmap(_project_onto_face, (None, 0))(normal, ends - radius * normal)
    is_lying = (contact.distance < 0) & (fractions[0] <= fractions[1])
    is_lying &= (contact.normal @ normal > FACE_COSINE) & (abs(normalize(half_axis) @ normal) < AXIS_SINE)
    single = contact._replace(distance=jnp.array([contact.distance, NO_CONTACT]))
    return select_where(is_lying & (on_face.distance.min() < 0), on_face, single)


def _find_contact(prism: _Prism, nearest: jax.Array, radius: jax.Array, plane_depth: jax.Array) -> Manifold:
    """Collide a sphere at `nearest`. `plane_depth` is the geom's depth below the top face's plane."""
    witness, normal, edges = _find_witness(prism, nearest), prism.normal, prism.edges
    depth, surface = radius - witness.distance, nearest - radius * witness.normal
    direct = Manifold(-depth, surface + witness.normal * depth / 2, witness.normal)

    neighbor_normals = normalize(jnp.cross(prism.neighbor_corners - prism.corners, edges))
    across = jnp.cross(witness.normal, edges)
    is_over_edge = (across @ normal > 0) & ((across * neighbor_normals).sum(axis=1) > 0)
    is_over_edge &= witness.is_on_edge & (witness.normal @ normal < _PARALLEL_COSINE)
    is_internal = is_over_edge & prism.has_neighbor
    convexity = (jnp.cross(normal, neighbor_normals) * normalize(edges)).sum(axis=1)
    is_coplanar = (neighbor_normals @ normal > _PARALLEL_COSINE) & (convexity < _CONVEX_SINE)
    is_over_rim = witness.is_on_edge & ~prism.has_neighbor & (across @ normal > 0)
    overhang = nearest[:2] - jnp.clip(nearest[:2], *prism.field_bounds)
    is_projected = jnp.where(
        witness.is_on_wall, normalize(overhang) @ witness.normal[:2] < _PARALLEL_COSINE, is_internal.any()
    )

    projected = _project_onto_face(normal, surface)
    is_on_face = prism.compute_wall_distances(surface - projected.distance * normal).max() <= 0
    can_project = is_on_face & (plane_depth <= _MAX_DEPTH_RATIO * depth)
    can_project &= jnp.where(
        witness.is_on_wall,
        (witness.normal @ normal > -_CONVEX_SINE) & (plane_depth < 2 * radius) & ~overhang.any(),
        ~(is_internal & is_coplanar | is_over_rim).any(),
    )

    contact = select_where(is_projected, projected, direct)
    exists = (depth > 0) & (can_project | ~is_projected)
    return contact._replace(distance=jnp.where(exists, contact.distance, NO_CONTACT))


def _project_onto_face(normal: jax.Array, surface_point: jax.Array) -> Manifold:
    distance = surface_point @ normal
    return Manifold(distance, surface_point - normal * distance / 2, normal)


def _find_witness(prism: _Prism, point: jax.Array) -> _Witness:
    normal, offsets, walls = prism.normal, point - prism.corners, prism.compute_wall_distances(point)
    height, no_edge = point @ normal, jnp.zeros(3, bool)
    on_face = _Witness(height, normal, no_edge, jnp.array(False))
    is_over_face = (height >= 0) & ((offsets * jnp.cross(prism.edges, normal)).sum(axis=1) <= 0).all()
    above = select_where(is_over_face, on_face, _find_witness_on_edges(offsets, prism.edges))

    beside = _find_witness_on_edges(offsets * (1 - _UP), prism.edges * (1 - _UP))
    is_beside = height < beside.distance * beside.normal @ normal

    # A point inside exits through the nearest face that no neighbor covers.
    distances = jnp.append(height, jnp.where(prism.has_neighbor, -np.inf, walls))
    distance, direction = select_min((distances, jnp.vstack([normal, prism.wall_normals])), -distances)
    inside = on_face._replace(distance=distance, normal=direction)
    outside = select_where(is_beside, beside._replace(is_on_wall=jnp.array(True)), above)
    return select_where(walls.max() <= 0, select_where(height < 0, inside, above), outside)


def _find_witness_on_edges(offsets: jax.Array, edges: jax.Array) -> _Witness:
    """Find the nearest point on the edges. `offsets` run from the start of each edge to the query point."""
    fractions = jnp.clip((offsets * edges).sum(axis=1) / (edges * edges).sum(axis=1), 0, 1)
    gaps, is_same = offsets - fractions[:, None] * edges, np.eye(3, dtype=bool)
    is_on_edge = is_same | np.roll(is_same, -1, 1) & (fractions == 0)[:, None]
    is_on_edge |= np.roll(is_same, 1, 1) & (fractions == 1)[:, None]
    gap, is_on_edge = select_min((gaps, is_on_edge), (gaps * gaps).sum(axis=1))
    return _Witness(normalize(gap) @ gap, normalize(gap), is_on_edge, jnp.array(False))


def _find_nearest_fraction(prism: _Prism, center: jax.Array, half_axis: jax.Array) -> jax.Array:
    """Return the point in [-1, 1] of a capsule's axis that is nearest to the prism, or deepest in it."""
    starts = jnp.tile(prism.corners, (2, 1))
    edges = jnp.vstack([prism.edges, -(prism.corners[:, 2:] + prism.thickness) * _UP])
    edge_fractions, _, gaps = jax.vmap(find_nearest_on_segment, (None, None, 0, 0))(
        center, half_axis, starts + edges / 2, edges / 2
    )
    ends = np.array([-1, 1], np.float32)
    end_distances = jax.vmap(_find_witness, (None, 0))(prism, center + ends[:, None] * half_axis).distance

    clipped = clip_segment(prism.compute_wall_distances(center), prism.wall_normals @ half_axis)
    inner = clipped + 1e-3 * (clipped[::-1] - clipped)  # Inside the walls despite rounding errors.
    heights = (center + inner[:, None] * half_axis) @ prism.normal
    inner_distances = jnp.where((clipped[0] < clipped[1]) & (heights < 0), heights, np.inf)
    distances = jnp.concatenate([end_distances, jnp.linalg.norm(gaps, axis=1), inner_distances])
    return select_min(jnp.concatenate([ends, edge_fractions, inner]), distances)


class _LocalGeom(NamedTuple):
    """A geom in the field's frame, with x and y relative to the first cell of the window that covers it."""

    first_cell: jax.Array
    center: jax.Array
    half_axis: jax.Array | None
    radius: jax.Array


class HeightFieldCollider:
    """Collides one group of pairs. A prism's index is a flat index into [pair, row, column, triangle]."""

    def __init__(self, model: mjx.Model, data: mjx.Data, key: Any, geoms: jax.Array) -> None:
        field = key.data_ids[0]
        self._model, self._data, self._geoms = model, data, geoms
        self._point_counts = np.array([model.hfield_ncol[field], model.hfield_nrow[field]])
        self._first_point, self._size = model.hfield_adr[field], model.hfield_size[field]
        self._cell_size = 2 * self._size[:2] / (self._point_counts - 1)
        self._window = np.minimum(key.subgrid_size, self._point_counts - 1)
        self._is_capsule = key.types[1] == mjx.GeomType.CAPSULE
        self._local_geoms = jax.vmap(self._localize_geom)(geoms)
        self.prisms_per_pair = 2 * math.prod(self._window.tolist())
        # MuJoCo truncates a pair's contacts. Before merging, most occur twice.
        contacts_per_pair = min(self.prisms_per_pair * (1 + self._is_capsule), 2 * mujoco.mjMAXCONPAIR)
        self.capacity = len(geoms) * contacts_per_pair

    def pack_contacts(self) -> compiler.RowSource:
        """Return a source of (pair index, distance, position, frame). Only nearby prisms cost time."""

        def cull_cell(cell: jax.Array) -> tuple[jax.Array, jax.Array]:
            indices = 2 * cell + np.arange(2)
            return jax.vmap(self._may_collide, (None, 0))(cell, jnp.arange(2)), indices

        def collide_nearby(index: jax.Array) -> tuple[jax.Array, Any]:
            pair, manifold = self.collide_prism(compiler.get_row(nearby, index))
            return manifold.distance < 0, (jnp.full(len(manifold.distance), pair), manifold)

        def drop_duplicate(index: jax.Array) -> tuple[jax.Array, Any]:
            pair, contact = compiler.get_row(contacts, index)

            def test_earlier(earlier: jax.Array, is_duplicate: jax.Array) -> jax.Array:
                other_pair, other = compiler.get_row(contacts, earlier)
                return is_duplicate | (other_pair == pair) & self.is_coincident(pair, contact, other)

            is_duplicate = jax.lax.fori_loop(0, index, test_earlier, jnp.array(False))
            return jax.tree.map(lambda x: x[None], (~is_duplicate, (pair, *self.to_world(pair, contact))))

        prism_count = len(self._geoms) * self.prisms_per_pair
        nearby_count, nearby = compiler.pack(prism_count, (prism_count // 2, cull_cell))
        count, contacts = compiler.pack(self.capacity, (nearby_count, collide_nearby))
        return jnp.minimum(count, self.capacity), drop_duplicate

    def collide_prism(self, index: jax.Array) -> tuple[jax.Array, Manifold]:
        """Return the pair's index, and contacts in the field's axes with positions relative to the geom."""
        pair, axis_signs, prism, center, half_axis, radius = self._load_prism(index >> 1, index & 1)
        distance, position, normal = _find_prism_contacts(prism, center, half_axis, radius)
        return pair, Manifold(distance, (position - center) * axis_signs, normal * axis_signs)

    def is_coincident(self, pair: jax.Array, contact: Manifold, other: Manifold) -> jax.Array:
        tolerance = _MERGE_DISTANCE * compiler.get_row(self._model.geom_rbound[self._geoms[:, 1]], pair)
        return ((contact.position - other.position) ** 2).sum(axis=-1) < tolerance**2

    def to_world(self, pair: jax.Array, contact: Manifold) -> tuple[jax.Array, jax.Array, jax.Array]:
        poses = self._data.geom_xmat[self._geoms[:, 0]], self._data.geom_xpos[self._geoms[:, 1]]
        rotation, center = compiler.get_row(poses, pair)
        return contact.distance, center + rotation @ contact.position, make_frame(rotation @ contact.normal)

    def _localize_geom(self, geoms: jax.Array) -> _LocalGeom:
        (origin, position), (rotation, axes) = self._data.geom_xpos[geoms], self._data.geom_xmat[geoms]
        center, (radius, half_length, _) = (position - origin) @ rotation, self._model.geom_size[geoms[1]]
        half_axis = half_length * axes[:, 2] @ rotation if self._is_capsule else None
        lowest = center[:2] + self._size[:2] - self._model.geom_rbound[geoms[1]]
        first_cell = jnp.clip(lowest / self._cell_size, 0, self._point_counts - 1 - self._window).astype(int)
        corner = jnp.append(first_cell * self._cell_size - self._size[:2], 0)
        return _LocalGeom(first_cell, center - corner, half_axis, radius)

    def _may_collide(self, cell: jax.Array, is_upper: jax.Array) -> jax.Array:
        return _may_overlap(*self._load_prism(cell, is_upper)[2:])

    def _load_prism(self, cell: jax.Array, is_upper: jax.Array) -> tuple[Any, ...]:
        """Load a prism in axes flipped to make it a lower triangle, with the face nearer the geom on top."""
        pair, row, column = _unravel_index(cell, *self._window[::-1])
        geom, sign = compiler.get_row(self._local_geoms, pair), 1 - 2 * is_upper
        origin = jnp.array([column, row]) + is_upper
        points = geom.first_cell + origin + sign * _STENCIL
        clamped = jnp.clip(points, 0, self._point_counts - 1)
        addresses = self._first_point + clamped[:, 1] * self._point_counts[0] + clamped[:, 0]
        get_elevation = functools.partial(compiler.get_row, self._model.hfield_data)
        heights = self._size[2] * jax.vmap(get_elevation)(addresses)

        is_below = 2 * geom.center[2] < heights[:3].min() - self._size[3]
        axis_signs = jnp.array([sign, sign, 1 - 2 * is_below], jnp.float32)
        center = geom.center - jnp.append(
            origin * self._cell_size, jnp.where(is_below, -self._size[3], heights[0])
        )
        corners = jnp.column_stack([_STENCIL * self._cell_size, jnp.where(is_below, 0, heights - heights[0])])
        limits = sign * (np.array([0, 1])[:, None] * (self._point_counts - 1) - points[0]) * self._cell_size
        bounds = jnp.where(is_upper, limits[::-1], limits)
        prism = _Prism(
            corners[:3], corners[3:], (points == clamped)[3:].all(axis=1), bounds, heights[0] + self._size[3]
        )
        half_axis = None if geom.half_axis is None else geom.half_axis * axis_signs
        return pair, axis_signs, prism, center * axis_signs, half_axis, geom.radius


def _unravel_index(index: jax.Array, row_count: int, column_count: int) -> tuple[jax.Array, ...]:
    """Return (pair, row, column). Divides in floating point, since SIMD units have no integer division."""
    rows = ((index + 0.5) * (1 / column_count)).astype(int)
    pair = ((rows + 0.5) * (1 / row_count)).astype(int)
    return pair, rows - pair * row_count, index - rows * column_count


def collide_height_field(model: mjx.Model, data: mjx.Data, key: Any, geoms: jax.Array) -> Any:
    """Return a fixed number of distances, positions and frames for each pair, as MJX's colliders do."""
    collider = HeightFieldCollider(model, data, key, geoms)

    def collide_pair(pair: jax.Array) -> Any:
        prisms = pair * collider.prisms_per_pair + jnp.arange(collider.prisms_per_pair)
        _, contacts = jax.vmap(collider.collide_prism)(prisms)
        contacts = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), contacts)

        def take_deepest(distances: jax.Array, _: None) -> tuple[jax.Array, Any]:
            deepest = compiler.get_row(contacts._replace(distance=distances), distances.argmin())
            remaining = jnp.where(collider.is_coincident(pair, deepest, contacts), NO_CONTACT, distances)
            return remaining, collider.to_world(pair, deepest)

        return jax.lax.scan(take_deepest, contacts.distance, length=_DENSE_CONTACT_COUNT)[1]

    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), jax.vmap(collide_pair)(jnp.arange(len(geoms))))


vars(collide_height_field)["ncon"] = _DENSE_CONTACT_COUNT
