"""Reads and validates motion clips: `.npz` files in Holosoma's or mjlab's layout."""

import io
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import mujoco
import numpy as np

_BODY_FIELD_WIDTHS = {"body_pos_w": 3, "body_quat_w": 4, "body_lin_vel_w": 3, "body_ang_vel_w": 3}
_NUMERIC_FIELDS = "fps", "joint_pos", "joint_vel", *_BODY_FIELD_WIDTHS
_NAME_FIELDS = "joint_names", "body_names"
# `zipfile` raises `RuntimeError` for encryption and for an unknown compression method.
_READ_ERRORS = OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error
_MIN_FPS, _MAX_FPS = 1, 10_000
_NORM_TOLERANCE = 0.01
_POSITION_TOLERANCE = 0.05  # Meters. It allows for other revisions of the robot's model.
_COMPARED_FRAME_COUNT = 32

Fields = dict[str, np.ndarray]


class Clip(NamedTuple):
    path: Path
    fps: float
    qpos: np.ndarray  # [frames, nq], in the model's joint order.


def load_clips(path: Path, model: mujoco.MjModel) -> list[Clip]:
    """Load one file, or a directory's `.npz` files in name order, for a `model` of a free joint and hinges.

    An invalid clip raises a `ValueError` that names its file and field.
    """
    if not path.exists():
        hint = "" if path.is_absolute() else f"; a relative path starts at the working directory {Path.cwd()}"
        raise ValueError(f"the clip path {path} does not exist{hint}")
    files = [path]
    if path.is_dir():  # Hidden files are skipped: macOS copies each file's metadata to `._NAME.npz`.
        files = sorted(path.glob("[!.]*.npz", case_sensitive=False))
    if not files:
        raise ValueError(f"the clip directory {path} contains no .npz file")
    clips = []
    for file in files:
        try:
            clips.append(_parse_clip(file, _read_fields(file), model))
        except ValueError as error:
            raise ValueError(f"the clip {file} is invalid: {error}") from error
    return clips


def _read_fields(file: Path) -> Fields:
    try:
        archive = np.lib.npyio.NpzFile(io.BytesIO(file.read_bytes()), allow_pickle=False)
    except _READ_ERRORS as error:
        raise ValueError(f"it is truncated, or not a readable .npz archive ({error})") from error
    fields = {}
    with archive:
        for name in *_NUMERIC_FIELDS, *_NAME_FIELDS:
            if name in archive:
                try:
                    fields[name] = np.asarray(archive[name])
                except _READ_ERRORS as error:
                    raise ValueError(f"{name} is pickled or damaged ({error})") from error
            elif name in _NUMERIC_FIELDS:
                raise ValueError(f"the field {name} is missing")
    return fields


def _parse_clip(file: Path, fields: Fields, model: mujoco.MjModel) -> Clip:
    for name in _NUMERIC_FIELDS:
        if fields[name].dtype.kind not in "iuf":
            raise ValueError(f"{name} must be numeric, but has dtype {fields[name].dtype}")
        if not (is_valid := abs(fields[name].astype(float)) < mujoco.mjMAXVAL).all():
            index = np.argwhere(np.atleast_1d(~is_valid))[0].tolist()
            raise ValueError(
                f"{name}{index} is {fields[name][~is_valid][0]}; it must be finite and below 1e10"
            )
    fps = fields["fps"].ravel()
    if len(fps) != 1 or not _MIN_FPS <= fps[0] <= _MAX_FPS:
        raise ValueError(f"fps must be one number from {_MIN_FPS} to {_MAX_FPS}, not {fps[:4].tolist()}")
    columns = _find_joint_columns(fields, model)
    _validate_shapes(fields, len(columns))
    _validate_quaternions("body_quat_w", fields["body_quat_w"])
    joint_pos = fields["joint_pos"]
    if joint_pos.shape[1] > len(columns):  # Holosoma's layout.
        root, joint_pos = joint_pos[:, :7], joint_pos[:, 7:]
        _validate_quaternions("joint_pos[:, 3:7]", root[:, 3:])
    else:
        root_index = _find_root_body(fields, model)
        root = np.hstack([fields[name][:, root_index] for name in ("body_pos_w", "body_quat_w")])
    qpos = np.hstack([root, joint_pos[:, columns]], dtype=float)
    _validate_kinematics(qpos, fields["body_pos_w"], model)
    return Clip(file, float(fps[0]), qpos)


def _get_names(fields: Fields, field: str) -> list[str]:
    if fields[field].ndim != 1 or fields[field].dtype.kind not in "US":
        raise ValueError(f"{field} must be a vector of strings")
    return fields[field].astype(str).tolist()


def _find_joint_columns(fields: Fields, model: mujoco.MjModel) -> list[int]:
    """Return each hinge's column in the clip. Without `joint_names`, the clip has the model's order."""
    expected = [model.joint(index).name for index in range(1, model.njnt)]
    names = _get_names(fields, "joint_names") if "joint_names" in fields else expected
    for name in names:
        if name not in expected:
            raise ValueError(f"joint_names has the unknown joint {name!r}")
    for name in expected:
        if names.count(name) != 1:
            raise ValueError(f"joint_names must have {name!r} once, not {names.count(name)} times")
    return [names.index(name) for name in expected]


def _find_root_body(fields: Fields, model: mujoco.MjModel) -> int:
    """Return the root's index in the body fields. Without `body_names`, it is the first."""
    root_name = model.body(model.jnt_bodyid[0]).name
    names = _get_names(fields, "body_names") if "body_names" in fields else [root_name]
    if root_name not in names:
        raise ValueError(f"body_names lacks the root body {root_name!r}")
    return names.index(root_name)


def _validate_shapes(fields: Fields, joint_count: int) -> None:
    shape, body_shape = fields["joint_pos"].shape, fields["body_pos_w"].shape
    if shape[1:] not in ((joint_count,), (joint_count + 7,)) or shape[0] < 2:
        raise ValueError(
            f"joint_pos has shape {shape}; expected 2 or more frames of {joint_count} values (mjlab) "
            f"or {joint_count + 7} values (Holosoma)"
        )
    if len(body_shape) != 3 or not body_shape[1]:
        raise ValueError(f"body_pos_w has shape {body_shape}; expected ({shape[0]}, bodies, 3)")
    expected: dict[str, tuple[int, ...]] = {
        "joint_vel": (shape[0], joint_count if shape[1] == joint_count else joint_count + 6),
        **{name: (shape[0], body_shape[1], width) for name, width in _BODY_FIELD_WIDTHS.items()},
        "body_names": (body_shape[1],),
    }
    for name, expected_shape in expected.items():
        if name in fields and fields[name].shape != expected_shape:
            raise ValueError(
                f"{name} has shape {fields[name].shape}; expected {expected_shape}, "
                f"given joint_pos {shape} and body_pos_w {body_shape}"
            )


def _validate_quaternions(label: str, quaternions: np.ndarray) -> None:
    norms = np.linalg.norm(quaternions, axis=-1)
    if (is_invalid := abs(norms - 1) > _NORM_TOLERANCE).any():
        frame = np.argwhere(is_invalid)[0, 0]
        raise ValueError(
            f"{label} has a quaternion of norm {norms[is_invalid][0]:.3g} in frame {frame}, not 1"
        )


def _validate_kinematics(qpos: np.ndarray, body_positions: np.ndarray, model: mujoco.MjModel) -> None:
    """Require a body of the clip near each end of the model's limbs, whatever the order of the bodies.

    This detects another joint order, such as Isaac Lab's, quaternions in xyzw order, and other units.
    """
    data, leaves = mujoco.MjData(model), np.setdiff1d(model.jnt_bodyid, model.body_parentid)
    for frame in np.unique(np.linspace(0, len(qpos) - 1, _COMPARED_FRAME_COUNT).astype(int)):
        data.qpos = qpos[frame]
        mujoco.mj_kinematics(model, data)
        distances = np.linalg.norm(data.xpos[leaves, None] - body_positions[frame], axis=2).min(axis=1)
        if distances.max() > _POSITION_TOLERANCE:
            raise ValueError(
                f"in frame {frame}, joint_pos puts {model.body(leaves[distances.argmax()]).name} "
                f"{distances.max():.2f} m from every position in body_pos_w; use meters, radians, wxyz in "
                "joint_pos and body_quat_w, and either joint_names or the model's joint order"
            )
