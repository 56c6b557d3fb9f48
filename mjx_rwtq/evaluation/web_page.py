"""Renders an episode as an HTML page for Brax's 3D viewer. Writing the page requires no OpenGL."""

import contextlib
import io
import json
from collections.abc import Iterator
from typing import Any

import mujoco
import numpy as np
import trimesh

from mjx_rwtq.evaluation.scene import RecordedEpisode, find_robot_body
from mjx_rwtq.runtime.mujoco_state import set_pose

BraxGeom = dict[str, object]
_MAX_VERTICES = 2**16 - 1  # The viewer's vertex indices have 16 bits.
_DETAIL_MARGIN = 2.0  # Meters around the robot's path in which a height field has full resolution.
_COARSE_RESOLUTION = 128  # The approximate number of rows, and of columns, that are kept elsewhere.


def render_html(episode: RecordedEpisode) -> bytes:
    with contextlib.redirect_stdout(io.StringIO()):  # Brax imports MJX, which prints that Warp is missing.
        from brax.io import html

    model, data = episode.model, mujoco.MjData(episode.model)
    links = [model.body(body).name or f"link {body}" for body in range(1, model.nbody)]
    frames, robot_path = [], []
    for pose in episode.poses:
        set_pose(data, pose)
        mujoco.mj_kinematics(model, data)
        frames.append({"pos": data.xpos[1:].round(4).tolist(), "rot": data.xquat[1:].round(4).tolist()})
        robot_path.append(data.xpos[find_robot_body(model)].copy())
    geoms: dict[str, list[BraxGeom]] = {}
    for geom in map(model.geom, np.flatnonzero(model.geom_rgba[:, 3])):
        link = int(geom.bodyid[0]) - 1
        transform = {"link_idx": link, "pos": geom.pos.tolist(), "rot": geom.quat.tolist()}
        for brax_geom in _convert_geom(data, geom, np.array(robot_path)):
            brax_geom |= transform | {"rgba": geom.rgba.tolist()}
            geoms.setdefault([*links, "world"][link], []).append(brax_geom)
    # Brax's converter requires Brax's model type, which cannot represent every MuJoCo model.
    scene = {"opt": {"timestep": episode.dt}, "link_names": links, "geoms": geoms, "states": {"x": frames}}
    return html.render_from_json(json.dumps(scene), height="100vh", colab=False, base_url=None).encode()


def _convert_geom(data: mujoco.MjData, geom: Any, robot_path: np.ndarray) -> list[BraxGeom]:
    """Convert `geom` for the viewer. Height fields and ellipsoids, which it lacks, become meshes."""
    model, type_name = data.model, mujoco.mjtGeom(int(geom.type[0])).name.removeprefix("mjGEOM_").title()
    if type_name == "Hfield":
        local_path = (robot_path - data.geom_xpos[geom.id]) @ data.geom_xmat[geom.id].reshape(3, 3)
        return list(_triangulate_height_field(model.hfield(int(geom.dataid[0])), local_path))
    if type_name == "Mesh":
        mesh = int(geom.dataid[0])
        vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
        faces = model.mesh_face[model.mesh_faceadr[mesh] :][: model.mesh_facenum[mesh]]
        surface = trimesh.Trimesh(vertices, faces)
        surface = surface if len(surface.vertices) <= _MAX_VERTICES else surface.convex_hull
    elif type_name == "Ellipsoid":
        surface = trimesh.creation.icosphere(2).apply_scale(geom.size)
    elif type_name == "Plane":
        return [{"name": type_name, "size": [0, 0, 0]}]  # Size 0 means infinite.
    else:
        return [] if type_name == "Sdf" else [{"name": type_name, "size": geom.size.tolist()}]
    return [_make_mesh(surface.vertices, surface.faces)]


def _triangulate_height_field(field: Any, robot_path: np.ndarray) -> Iterator[BraxGeom]:
    """Yield one mesh per strip of rows. The meshes and `robot_path` [steps, 3] are in the geom's frame."""
    x, columns = _select_grid_lines(field.size[0], int(field.ncol[0]), robot_path[:, 0])
    y, rows = _select_grid_lines(field.size[1], int(field.nrow[0]), robot_path[:, 1])
    grid = np.stack([*np.meshgrid(x, y), field.size[2] * field.data[np.ix_(rows, columns)]], axis=-1)
    rows_per_strip = _MAX_VERTICES // len(columns)
    for first_row in range(0, len(rows) - 1, rows_per_strip - 1):  # Adjacent strips share a row.
        strip = grid[first_row : first_row + rows_per_strip]
        index = np.arange(strip[..., 0].size).reshape(strip.shape[:2])
        a, b, c, d = index[:-1, :-1], index[:-1, 1:], index[1:, 1:], index[1:, :-1]
        yield _make_mesh(strip.reshape(-1, 3), np.stack([a, b, c, a, c, d], axis=-1).reshape(-1, 3))


def _select_grid_lines(radius: float, count: int, path: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the coordinates and the indices of the grid lines to keep along one axis."""
    positions = np.linspace(-radius, radius, count)
    is_kept = (path.min() - _DETAIL_MARGIN <= positions) & (positions <= path.max() + _DETAIL_MARGIN)
    is_kept[:: max(count // _COARSE_RESOLUTION, 1)] = is_kept[-1] = True
    return positions[is_kept], np.flatnonzero(is_kept)


def _make_mesh(vertices: np.ndarray, faces: np.ndarray) -> BraxGeom:
    return {"name": "Mesh", "vert": vertices.round(5).tolist(), "face": faces.tolist()}
