"""Renders an episode as a video, with MuJoCo's renderer.

MuJoCo selects its OpenGL backend once, on import, and a wrong choice can crash the process. Each candidate
therefore runs in a subprocess, which reads the pickled arguments of `_write_video` from a file.
"""

import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import imageio.v2 as imageio
import mujoco
import numpy as np

from mjx_rwtq.errors import InputError
from mjx_rwtq.evaluation.scene import RecordedEpisode, find_robot_body, set_up_camera
from mjx_rwtq.runtime.console import open_progress_display
from mjx_rwtq.runtime.mujoco_state import set_pose

_MAX_FRAME_RATES = {".mp4": 50, ".gif": 25}  # A GIF's frame duration is a multiple of 10 ms.
_PROGRESS_LINE = re.compile(r"frame (\d+) of (\d+)")
_TERRAIN_MARGIN = 3  # Around the robot's path, in camera distances.
_MIN_CROPPED_POINTS = 2**16  # A smaller height field is cheap to render in full.


def render_video(episode: RecordedEpisode, suffix: str, width: int, height: int) -> bytes:
    """Return the content of a video file. `suffix` is ".mp4" or ".gif"."""
    default_backends = ["egl", "osmesa", "glfw"] if sys.platform == "linux" else ["glfw"]
    backends = [requested] if (requested := os.environ.get("MUJOCO_GL")) else default_backends
    with tempfile.TemporaryDirectory() as directory:
        arguments_file, output = Path(directory, "arguments.pickle"), Path(directory, f"video{suffix}")
        arguments_file.write_bytes(pickle.dumps((episode, output, width, height)))
        for backend in backends:
            if not (cause := _run_renderer(backend, arguments_file)):
                return output.read_bytes()
    raise InputError(
        f"{suffix} output needs OpenGL, and MUJOCO_GL={'/'.join(backends)} failed ({cause}); "
        "install EGL or OSMesa (`apt install libegl1 libgl1` or `apt install libosmesa6`), or write an .html"
    )


def _run_renderer(gl_backend: str, arguments_file: Path) -> str:
    """Run `_write_video` in a subprocess, and show its progress. Return the error message, or ""."""
    command = [sys.executable, "-m", __name__, str(arguments_file)]
    environment = os.environ | {"MUJOCO_GL": gl_backend, "PYTHONPATH": os.pathsep.join(sys.path)}
    last_line = "the renderer crashed"
    with (
        open_progress_display() as show_progress,
        subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process,
    ):
        for line in filter(None, map(str.strip, process.stdout or ())):
            if match := _PROGRESS_LINE.fullmatch(line):
                show_progress(int(match[1]) / int(match[2]), line)
            else:
                last_line = line
    return last_line[:150] if process.returncode else ""


def _write_video(episode: RecordedEpisode, output: Path, width: int, height: int) -> None:
    model, data, suffix = episode.model, mujoco.MjData(episode.model), output.suffix
    model.vis.global_.offwidth, model.vis.global_.offheight = width, height
    camera, robot_body = mujoco.MjvCamera(), find_robot_body(model)
    set_up_camera(model, episode.poses[0], camera)
    tracked_axes = 3 if model.nhfield else 2  # On flat ground the camera's height is fixed, so jumps show.
    fps = min(_MAX_FRAME_RATES[suffix], round(1 / episode.dt))
    poses = episode.poses[np.arange(0, len(episode.poses), 1 / (fps * episode.dt)).astype(int)]
    _reduce_detail(data, poses, camera, height)
    options = {"duration": 1000 / fps, "loop": 0} if suffix == ".gif" else {"fps": fps, "macro_block_size": 2}
    with mujoco.Renderer(model, height, width) as renderer, imageio.get_writer(output, **options) as writer:
        for frame_number, pose in enumerate(poses, start=1):
            set_pose(data, pose)
            mujoco.mj_fwdPosition(model, data)
            camera.lookat[:tracked_axes] = data.subtree_com[robot_body, :tracked_axes]
            renderer.update_scene(data, camera)
            writer.append_data(renderer.render())
            print(f"frame {frame_number} of {len(poses)}", flush=True)


def _reduce_detail(data: mujoco.MjData, poses: np.ndarray, camera: mujoco.MjvCamera, height: int) -> None:
    """Reduce the triangle count, which dominates software rendering. The model is then unfit to simulate."""
    model, positions = data.model, []
    for pose in poses:
        set_pose(data, pose)
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        positions.append(data.subtree_com[find_robot_body(model)].copy())
    crop_height_fields(data, np.array(positions), _TERRAIN_MARGIN * camera.distance)
    pixel_size = 2 * camera.distance * np.tan(np.radians(model.vis.global_.fovy) / 2) / height
    decimate_meshes(model, pixel_size)
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT


def crop_height_fields(data: mujoco.MjData, positions: np.ndarray, margin: float) -> None:
    """Crop each large static height field to the bounding box of `positions`, plus `margin` meters."""
    model = data.model
    geoms = np.flatnonzero(model.geom_type == mujoco.mjtGeom.mjGEOM_HFIELD)
    for geom in geoms.tolist():
        field, body = model.geom_dataid[geom], model.geom_bodyid[geom]
        is_shared = np.count_nonzero(model.geom_dataid[geoms] == field) > 1
        is_static = model.body_weldid[body] == 0 and model.body_mocapid[model.body_rootid[body]] < 0
        if is_static and not is_shared and model.hfield(field).data.size >= _MIN_CROPPED_POINTS:
            local_xy = ((positions - data.geom_xpos[geom]) @ data.geom_xmat[geom].reshape(3, 3))[:, :2]
            _crop_height_field(model, geom, local_xy.min(axis=0) - margin, local_xy.max(axis=0) + margin)


def _crop_height_field(model: mujoco.MjModel, geom: int, lower: np.ndarray, upper: np.ndarray) -> None:
    """Crop to the rectangle with the (x, y) corners `lower` and `upper`, in the frame of `geom`."""
    field = model.geom_dataid[geom]
    heights, radius = model.hfield(field).data.copy(), model.hfield_size[field, :2].copy()
    cell_count = np.array(heights.shape[::-1]) - 1
    cell_size = 2 * radius / cell_count
    first = np.clip(np.floor((lower + radius) / cell_size), 0, cell_count - 1).astype(int)
    last = np.clip(np.ceil((upper + radius) / cell_size), first + 1, cell_count).astype(int)
    cropped = heights[first[1] : last[1] + 1, first[0] : last[0] + 1]

    model.hfield_nrow[field], model.hfield_ncol[field] = cropped.shape
    model.hfield_data[model.hfield_adr[field] :][: cropped.size] = cropped.ravel()
    model.hfield_size[field, :2] = model.geom_size[geom, :2] = (last - first) * cell_size / 2
    offset = np.append((first + last) * cell_size / 2 - radius, 0)
    mujoco.mju_rotVecQuat(rotated_offset := np.empty(3), offset, model.geom_quat[geom])
    model.geom_pos[geom] += rotated_offset
    model.geom_sameframe[geom] = mujoco.mjtSameFrame.mjSAMEFRAME_NONE
    if (material := model.geom_matid[geom]) >= 0 and not model.mat_texuniform[material]:
        model.mat_texrepeat[material] *= (last - first) / cell_count  # Keeps the texture's scale.


def decimate_meshes(model: mujoco.MjModel, cell_size: float) -> None:
    """Simplify the meshes of moving bodies by vertex clustering, on a grid of `cell_size` meters."""
    is_mesh = model.geom_type == mujoco.mjtGeom.mjGEOM_MESH
    is_moving = model.body_weldid[model.geom_bodyid] > 0
    for mesh in np.unique(model.geom_dataid[is_mesh & is_moving]):
        vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
        _, representatives, clusters = np.unique(
            np.floor(vertices / cell_size), axis=0, return_index=True, return_inverse=True
        )
        rows = model.mesh_faceadr[mesh] + np.arange(model.mesh_facenum[mesh])
        model.mesh_face[rows] = faces = representatives[clusters[model.mesh_face[rows]]]
        kept_rows = rows[(faces != np.roll(faces, 1, axis=1)).all(axis=1)]
        for array in model.mesh_face, model.mesh_facenormal, model.mesh_facetexcoord:
            array[rows[: len(kept_rows)]] = array[kept_rows]
        model.mesh_facenum[mesh] = len(kept_rows)


if __name__ == "__main__":
    _write_video(*pickle.loads(Path(sys.argv[1]).read_bytes()))
