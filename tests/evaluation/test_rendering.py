"""Level of detail in web pages and videos: large height fields and meshes."""

import base64
import ctypes.util
import json
import re
import zlib

import imageio.v3 as imageio
import mujoco
import numpy as np
import pytest
import trimesh

from mjx_rwtq.evaluation.scene import RecordedEpisode
from mjx_rwtq.evaluation.video import crop_height_fields, decimate_meshes, render_video
from mjx_rwtq.evaluation.web_page import render_html


def make_slope_episode(radius):
    """Return two poses of a red ball on a rough green slope. The slope is a separate static body."""
    model = mujoco.MjModel.from_xml_string(f"""
        <mujoco>
          <asset><hfield name="hill" nrow="512" ncol="600" size="{radius} {radius} {radius / 4} 1"/></asset>
          <worldbody>
            <body name="ground" pos="1 0 0" euler="0 0 90">
              <geom type="hfield" hfield="hill" rgba="0 1 0 1"/>
            </body>
            <body><freejoint/><geom size=".2" rgba="1 0 0 1"/></body>
          </worldbody>
        </mujoco>""")
    bumps = np.random.default_rng(0).uniform(0, 0.2 / radius, (512, 600))
    model.hfield("hill").data = np.linspace(0, 0.9, 600) + bumps
    poses = [[1, y, 0.9 * (y + radius) / 8 + 0.3, 1, 0, 0, 0] for y in (-radius / 2, radius / 2)]
    return RecordedEpisode(model, np.array(poses), 0.04, 0.0)


def test_render_html_covers_terrain_with_full_detail_near_robot():
    episode = make_slope_episode(radius=6)
    encoded = re.search(r'var system = "(.*?)"', render_html(episode).decode())[1]
    strips = json.loads(zlib.decompress(base64.b64decode(encoded)))["geoms"]["ground"]
    assert len(strips) > 1 and all(len(strip["vert"]) < 2**16 for strip in strips)
    meshes = [trimesh.Trimesh(strip["vert"], strip["face"], process=False) for strip in strips]
    assert sum(mesh.triangles_cross[:, 2].sum() / 2 for mesh in meshes) == pytest.approx(12 * 12)

    points = np.concatenate([mesh.vertices for mesh in meshes])
    columns, rows = ((points[:, :2] + 6) / 12 * [599, 511]).round().astype(int).T
    np.testing.assert_allclose(
        points[:, 2], 1.5 * episode.model.hfield("hill").data[rows, columns], atol=1e-5
    )
    assert set(columns) >= set(range(60, 540)) and set(rows) >= set(range(175, 335))
    assert len(points) < 512 * 600 / 2


def test_crop_height_fields_preserves_surface_near_path():
    model = make_slope_episode(radius=60).model
    data, position = mujoco.MjData(model), np.array([11.0, -20, 30])

    def measure_depths():
        mujoco.mj_kinematics(model, data)
        origins = position + np.array([[0, 0, 0], [1.9, 0, 0], [-1.9, 1.9, 0], [5, 0, 0]])
        return [mujoco.mj_rayHfield(model, data, 0, origin, np.array([0.0, 0, -1])) for origin in origins]

    expected = measure_depths()
    crop_height_fields(data, position[None], margin=2)
    assert min(expected) > 0 and measure_depths() == pytest.approx([*expected[:3], -1])
    assert model.hfield_nrow[0] * model.hfield_ncol[0] < 500


def test_decimate_meshes_preserves_shape_with_fewer_faces():
    sphere, spec = trimesh.creation.icosphere(4), mujoco.MjSpec()
    spec.add_mesh(name="sphere", uservert=sphere.vertices.ravel(), userface=sphere.faces.ravel())
    body = spec.worldbody.add_body()
    body.add_freejoint()
    body.add_geom(type=mujoco.mjtGeom.mjGEOM_MESH, meshname="sphere")
    model = spec.compile()
    decimate_meshes(model, cell_size=0.25)
    decimated = trimesh.Trimesh(model.mesh_vert, model.mesh_face[: model.mesh_facenum[0]])
    assert len(decimated.faces) < len(sphere.faces) / 5
    assert decimated.volume == pytest.approx(sphere.volume, rel=0.05)


@pytest.mark.slow
@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs OSMesa")
def test_render_video_keeps_robot_and_terrain_in_view(monkeypatch, capsys):
    monkeypatch.setenv("MUJOCO_GL", "osmesa")
    frames = imageio.imread(render_video(make_slope_episode(radius=60), ".gif", 64, 64), index=None)
    assert len(frames) == 2 and "100%  frame 2 of 2" in capsys.readouterr().err
    for frame in frames:
        assert frame[32, 32, 0] > frame[32, 32, 1] and frame[-1, 0, 1] > frame[-1, 0, 0]
