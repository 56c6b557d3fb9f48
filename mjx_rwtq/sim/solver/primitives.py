"""C MuJoCo's contacts between primitive geoms. An absent contact has the distance `NO_CONTACT`."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

NO_CONTACT = 1e3  # A distance beyond any margin. MJX multiplies it by zero, so it must be finite.
# A capsule lies on a face if the contact's normal is this near the face's, and its axis this near the plane.
FACE_COSINE, AXIS_SINE = 0.996, 0.0888
_PARALLEL_SINE = 1e-4  # Capsules at a smaller angle get two contacts.
_BISECTION_STEPS = 20
_ENDS = np.array([-1, 1], np.float32)
_QUADRANTS = np.array(list(itertools.product((-1, 1), repeat=2)), np.float32)


class Manifold(NamedTuple):
    """The contacts between two geoms. A normal points from the first to the second."""

    distance: jax.Array
    position: jax.Array  # Midway between the surfaces.
    normal: jax.Array


def normalize(vectors: jax.Array) -> jax.Array:
    """Normalize along the last axis. A zero vector stays zero."""
    return vectors * jax.lax.rsqrt((vectors * vectors).sum(axis=-1, keepdims=True) + 1e-30)


def select_where(condition: jax.Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def select_min(rows: Any, values: jax.Array) -> Any:
    """Return the row of every array in the pytree `rows` at the first minimum of `values`."""
    best = jax.tree.map(lambda x: x[0], (rows, values))
    for index in range(1, len(values)):
        is_smaller = values[index] < best[1]
        best = select_where(is_smaller, jax.tree.map(lambda x, i=index: x[i], (rows, values)), best)
    return best[0]


def clip_segment(offsets: jax.Array, rates: jax.Array) -> jax.Array:
    """Return the interval of `t` in [-1, 1] with all `offsets + t * rates <= 0`, reversed if empty."""
    crossings = -offsets / jnp.where(rates == 0, 1e-20, rates)
    start, end = jnp.where(rates < 0, crossings, -np.inf), jnp.where(rates < 0, np.inf, crossings)
    return jnp.array([start.max(initial=-1), end.min(initial=1)])


def find_nearest_on_segment(
    center: jax.Array, half_axis: jax.Array, other_center: jax.Array, other_half_axis: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return two segments' nearest points, each in [-1, 1], and the vector from the first to the second."""
    offset, crossing = other_center - center, jnp.cross(half_axis, other_half_axis)
    # Cross products keep their precision where the segments are nearly parallel.
    fraction = jnp.clip(jnp.cross(offset, other_half_axis) @ crossing / (crossing @ crossing + 1e-30), -1, 1)
    other_fraction = project_onto_segment(fraction * half_axis - offset, other_half_axis)
    offset += other_fraction * other_half_axis
    fraction = project_onto_segment(offset, half_axis)
    return fraction, other_fraction, offset - fraction * half_axis


def project_onto_segment(offset: jax.Array, half_axis: jax.Array) -> jax.Array:
    """Return a segment's nearest point, in [-1, 1], to the point at `offset` from its center."""
    return jnp.clip(offset @ half_axis / (half_axis @ half_axis + 1e-30), -1, 1)


class Geom(NamedTuple):
    position: jax.Array
    rotation: jax.Array
    size: jax.Array

    @property
    def axis(self) -> jax.Array:
        return self.rotation[:, 2]

    @property
    def half_axis(self) -> jax.Array:
        """The vector from the center of a capsule or a cylinder to one end of its axis."""
        return self.axis * self.size[1]

    def to_local(self, point: jax.Array) -> jax.Array:
        return (point - self.position) @ self.rotation


def collide_plane_capsule(plane: Geom, capsule: Geom) -> Manifold:
    centers = capsule.position - _ENDS[:, None] * capsule.half_axis
    return _collide_plane_points(plane, centers - capsule.size[0] * plane.axis)


def collide_plane_box(plane: Geom, box: Geom) -> Manifold:
    """Test the lower end of each of the box's four diagonals."""
    diagonals = np.column_stack([_QUADRANTS, np.ones(4)]) * box.size @ box.rotation.T
    signs = jnp.where(diagonals @ plane.axis > 0, -1, 1)
    return _collide_plane_points(plane, box.position + signs[:, None] * diagonals)


def collide_plane_cylinder(plane: Geom, cylinder: Geom) -> Manifold:
    """Test the lowest point of each rim, and two more that form an equilateral triangle on the lower rim."""
    axis = jnp.where(cylinder.axis @ plane.axis > 0, -1, 1) * cylinder.axis
    downhill = jnp.cross(axis, jnp.cross(axis, plane.axis))
    radial = jnp.where(downhill @ downhill > 1e-12, normalize(downhill), cylinder.rotation[:, 0])
    basis = jnp.stack([radial, jnp.cross(radial, axis), axis]) * cylinder.size[np.array([0, 0, 1]), None]
    points = np.array([[1, 0, 1], [1, 0, -1], [-0.5, 0.75**0.5, 1], [-0.5, -(0.75**0.5), 1]], np.float32)
    return _collide_plane_points(plane, cylinder.position + points @ basis)


def _collide_plane_points(plane: Geom, points: jax.Array) -> Manifold:
    distances = (points - plane.position) @ plane.axis
    positions = points - distances[:, None] / 2 * plane.axis
    return Manifold(distances, positions, jnp.tile(plane.axis, (len(points), 1)))


def collide_capsules(first: Geom, second: Geom) -> Manifold:
    """Return one contact or, if parallel, one at each end of the overlap with equal normal and distance."""
    offset, crossing = second.position - first.position, jnp.cross(first.axis, second.axis)
    is_parallel = crossing @ crossing <= _PARALLEL_SINE**2
    fraction, _, gap = find_nearest_on_segment(jnp.zeros(3), first.half_axis, offset, second.half_axis)
    overlap = jnp.clip((offset @ first.axis + _ENDS * second.size[1]) / first.size[1], -1, 1)
    fractions = overlap.at[0].set(jnp.where(is_parallel, overlap[0], fraction))
    normal = normalize(jnp.where(gap @ gap > 1e-18, gap, crossing + np.array([1e-9, 0, 0])))
    distance = normal @ gap - first.size[0] - second.size[0]
    midpoint = first.position + (first.size[0] + distance / 2) * normal
    positions = midpoint + fractions[:, None] * first.half_axis
    return _keep_second_if(Manifold(jnp.full(2, distance), positions, jnp.tile(normal, (2, 1))), is_parallel)


def collide_sphere_box(sphere: Geom, box: Geom) -> Manifold:
    centers = box.to_local(sphere.position)[None]
    radius = sphere.size[0]
    return _collide_spheres(box, centers, radius, *jax.vmap(_evaluate_box_sdf, (0, None))(centers, box.size))


def collide_sphere_cylinder(sphere: Geom, cylinder: Geom) -> Manifold:
    centers = cylinder.to_local(sphere.position)[None]
    distances, normals = jax.vmap(_evaluate_cylinder_sdf, (0, None))(centers, cylinder.size)
    return _collide_spheres(cylinder, centers, sphere.size[0], distances, normals)


def collide_capsule_box(capsule: Geom, box: Geom) -> Manifold:
    """Test spheres at the axis's nearest point, and where it leaves the face or edge that it lies along."""
    center, half_axis = box.to_local(capsule.position), capsule.half_axis @ box.rotation
    radius = capsule.size[0]
    # An axis that enters the box is moved out of it first, along the direction of least overlap.
    directions = jnp.vstack([jnp.eye(3), normalize(jnp.cross(np.eye(3), half_axis))])
    overlaps = abs(directions) @ box.size + abs(directions @ half_axis) - abs(directions @ center)
    overlaps = jnp.where(directions.any(axis=1), overlaps, np.inf)
    shift = jnp.where(overlaps.min() > 0, overlaps.min() + radius, 0)
    outward = select_min(directions * _compute_signs(directions @ center)[:, None], overlaps)
    center += shift * outward

    fraction, signs = _find_nearest_box_feature(center, half_axis, box.size)
    on_box = jnp.where(signs == 0, center + fraction * half_axis, signs * box.size)
    is_face, agreement = abs(signs).sum() == 1, signs @ _compute_signs(half_axis)
    is_along_edge = (abs(fraction) == 1) & ((1 - 2 * abs(signs)) @ half_axis**2 > 0)
    heading = jnp.where(is_face | is_along_edge, -fraction, -signs @ (half_axis * abs(half_axis)))
    direction = _compute_signs(heading)
    rates = direction * half_axis
    exits = (box.size - _compute_signs(rates) * on_box) / (abs(rates) + 1e-20)
    is_bounded = (signs == 0) | ~is_face & (signs * rates < 0)
    length = jnp.where(is_bounded, exits, np.inf).min()

    fractions = jnp.array([fraction, jnp.clip(fraction + direction * length, -1, 1)])
    centers = center + fractions[:, None] * half_axis
    distances, normals = jax.vmap(_evaluate_box_sdf, (0, None))(centers, box.size)
    contacts = _collide_spheres(box, centers - shift * outward, radius, distances - shift, normals)
    return _keep_second_if(contacts, is_face | is_along_edge | (abs(agreement) < abs(signs).sum()))


def _find_nearest_box_feature(
    center: jax.Array, half_axis: jax.Array, size: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return a segment's nearest point in [-1, 1], and the signs of the box's face, edge or corner there."""
    ends = center + _ENDS[:, None] * half_axis
    end_gaps = ends - jnp.clip(ends, -size, size)
    end_distances = jnp.where((end_gaps != 0).sum(axis=1) == 1, (end_gaps**2).sum(axis=1), np.inf)

    edge_signs = jnp.vstack([np.insert(_QUADRANTS, axis, 0, axis=1) for axis in range(3)])
    half_edges = (edge_signs == 0) * size
    fractions, edge_fractions, gaps = jax.vmap(find_nearest_on_segment, (None, None, 0, 0))(
        center, half_axis, edge_signs * size, half_edges
    )
    end_signs = jnp.sign(end_gaps)
    signs = jnp.vstack([end_signs, edge_signs + (edge_signs == 0) * jnp.trunc(edge_fractions)[:, None]])
    edge_distances = (1 + 1e-5) * (gaps**2).sum(axis=1)  # A face wins a tie.
    candidates = jnp.concatenate([_ENDS, fractions]), signs
    return select_min(candidates, jnp.concatenate([end_distances, edge_distances]))


def collide_capsule_cylinder(capsule: Geom, cylinder: Geom) -> Manifold:
    """Test a sphere at the axis's nearest point, or one at each end of the part that lies on a cap."""
    center, half_axis = cylinder.to_local(capsule.position), capsule.half_axis @ cylinder.rotation

    def bisect(_: jax.Array, interval: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        fraction, step = interval
        slope = _evaluate_cylinder_sdf(center + fraction * half_axis, cylinder.size)[1] @ half_axis
        return fraction - jnp.sign(slope) * step, step / 2

    fraction, _ = jax.lax.fori_loop(0, _BISECTION_STEPS, bisect, (jnp.float32(0), jnp.float32(0.5)))
    nearest = center + fraction * half_axis
    distance, normal = _evaluate_cylinder_sdf(nearest, cylinder.size)

    norm_squared, projection = half_axis[:2] @ half_axis[:2] + 1e-30, -center[:2] @ half_axis[:2]
    discriminant = projection**2 - norm_squared * (center[:2] @ center[:2] - cylinder.size[0] ** 2)
    chord = jnp.clip((projection + _ENDS * jnp.sqrt(jnp.maximum(discriminant, 0))) / norm_squared, -1, 1)
    ends, cap_normal = center + chord[:, None] * half_axis, jnp.array([0, 0, jnp.sign(normal[2])])
    is_lying = (abs(normal[2]) > FACE_COSINE) & (abs(capsule.axis @ cylinder.axis) < AXIS_SINE)
    is_lying &= chord[0] < chord[1]
    on_cap = ends, ends @ cap_normal - cylinder.size[1], jnp.tile(cap_normal, (2, 1))
    centers, distances, normals = select_where(is_lying, on_cap, (nearest, distance, normal))
    return _keep_second_if(_collide_spheres(cylinder, centers, capsule.size[0], distances, normals), is_lying)


def _evaluate_box_sdf(point: jax.Array, size: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the signed distance from the surface, and its gradient. The box has any number of dimensions."""
    excess = abs(point) - size
    nearest_face = select_min(np.eye(len(size), dtype=np.float32), -excess)
    direction = normalize(jnp.where(excess.max() > 1e-9, jnp.maximum(excess, 0), nearest_face))
    return direction @ excess, direction * _compute_signs(point)


def _evaluate_cylinder_sdf(point: jax.Array, size: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the signed distance from the surface, and its gradient."""
    radial = normalize(point[:2] + np.array([1e-12, 0]))
    distance, normal = _evaluate_box_sdf(jnp.array([radial @ point[:2], point[2]]), size[:2])
    return distance, jnp.append(normal[0] * radial, normal[1])


def _collide_spheres(
    solid: Geom, centers: jax.Array, radius: jax.Array, distances: jax.Array, normals: jax.Array
) -> Manifold:
    """Build contacts from the centers' signed distances and the outward normals, in the solid's frame."""
    positions = centers - (distances[:, None] + radius) / 2 * normals
    gaps = distances - radius
    return Manifold(gaps, solid.position + positions @ solid.rotation.T, -normals @ solid.rotation.T)


def _keep_second_if(contacts: Manifold, condition: jax.Array) -> Manifold:
    is_kept = condition | np.array([True, False])
    return contacts._replace(distance=jnp.where(is_kept, contacts.distance, NO_CONTACT))


def _compute_signs(values: jax.Array) -> jax.Array:
    """Return 1 for positive values and -1 for the others, including zero."""
    return jnp.where(values > 0, 1.0, -1.0)
