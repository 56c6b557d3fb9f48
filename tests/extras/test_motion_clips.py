"""The clip reader, the reference tables and the clip generator."""

import jax
import make_clips
import mujoco
import numpy as np
import pytest

from robot_models import compute_data, load_robot_task
from rwtq_envs.parts.clip_files import Clip, load_clips
from rwtq_envs.parts.motions import Motions


@pytest.fixture(scope="module")
def home():
    return load_robot_task("G1Velocity-v0", "unitree_g1").home


def make_trajectory(home, times):
    """Return `qpos` with constant rates: 1 m/s along x, 2 rad/s in yaw, and another for each joint."""
    qpos = np.tile(home.qpos, (len(times), 1))
    qpos[:, 0], qpos[:, 3], qpos[:, 6] = times, np.cos(times), np.sin(times)
    qpos[:, 7:] += np.outer(times, np.linspace(-1, 1, 29))
    return qpos


def make_fields(home, layout):
    return make_clips.make_fields(make_trajectory(home, np.arange(10) / 50), home.model, layout)


@pytest.mark.parametrize("layout", ["holosoma", "mjlab"])
def test_layout_round_trips(home, tmp_path, layout):
    np.savez(tmp_path / "clip.npz", **make_fields(home, layout))
    (tmp_path / "._clip.npz").write_text("macOS metadata")
    (clip,) = load_clips(tmp_path, home.model)
    np.testing.assert_allclose(clip.qpos, make_trajectory(home, np.arange(10) / 50), atol=1e-6)


def test_joints_and_root_are_mapped_by_name(home, tmp_path):
    fields, named_fields = make_fields(home, "mjlab"), make_fields(home, "holosoma")
    fields = {name: value if name == "fps" else value[:, ::-1] for name, value in fields.items()}
    fields |= {
        "joint_names": named_fields["joint_names"][::-1],
        "body_names": named_fields["body_names"][:0:-1],
    }
    np.savez(tmp_path / "clip.npz", **fields)
    np.testing.assert_allclose(load_clips(tmp_path, home.model)[0].qpos, named_fields["joint_pos"], atol=1e-6)


@pytest.mark.parametrize(
    ("layout", "field", "corrupt", "message"),
    [
        ("mjlab", "joint_vel", None, "joint_vel is missing"),
        ("mjlab", "joint_pos", lambda x: x[:, :23], r"joint_pos has shape \(10, 23\)"),
        ("mjlab", "joint_pos", lambda x: x[:1], r"joint_pos has shape \(1, 29\)"),
        ("mjlab", "joint_pos", lambda x: x[:, ::-1], "joint_pos puts"),
        ("mjlab", "joint_pos", np.degrees, "joint_pos puts"),
        ("mjlab", "joint_pos", lambda x: x.astype(str), "joint_pos must be numeric"),
        ("mjlab", "body_pos_w", lambda x: x[:, 0], "body_pos_w has shape"),
        ("mjlab", "body_ang_vel_w", lambda x: x[1:], "body_ang_vel_w has shape"),
        ("mjlab", "body_lin_vel_w", lambda x: x * np.nan, r"body_lin_vel_w\[0, 0, 0\] is nan"),
        ("mjlab", "body_quat_w", lambda x: 2 * x, "body_quat_w has a quaternion of norm 2"),
        ("mjlab", "body_quat_w", lambda x: np.roll(x, -1, axis=2), "wxyz in joint_pos and body_quat_w"),
        ("mjlab", "fps", lambda x: 0, "fps must be"),
        ("mjlab", "fps", lambda x: [50, 50], "fps must be"),
        ("mjlab", "fps", lambda x: np.inf, r"fps\[0\] is inf"),
        ("holosoma", "joint_pos", lambda x: x / 2, r"joint_pos\[:, 3:7\] has a quaternion of norm 0.5"),
        ("holosoma", "joint_names", lambda x: ["tail", *x[1:]], "joint_names has the unknown joint 'tail'"),
        ("holosoma", "joint_names", lambda x: x[1:], "joint_names must have 'left_hip_pitch_joint' once"),
        ("holosoma", "joint_names", lambda x: x.astype(object), "joint_names is pickled"),
        ("holosoma", "body_names", lambda x: x[1:], "body_names has shape"),
    ],
)
def test_invalid_clip_error_names_file_and_field(home, tmp_path, layout, field, corrupt, message):
    fields = make_fields(home, layout)
    value = fields.pop(field)
    np.savez(tmp_path / "bad.npz", **fields, **{field: corrupt(value)} if corrupt else {})
    with pytest.raises(ValueError, match=rf"bad\.npz.*{message}"):
        load_clips(tmp_path, home.model)


@pytest.mark.parametrize("size", [0, 1000, -10])
def test_truncated_file_is_rejected(home, tmp_path, size):
    np.savez(path := tmp_path / "bad.npz", **make_fields(home, "mjlab"))
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(ValueError, match=r"bad\.npz.*truncated"):
        load_clips(path, home.model)


def test_unknown_compression_method_is_rejected(home, tmp_path):
    np.savez(path := tmp_path / "bad.npz", **make_fields(home, "mjlab"))
    content = bytearray(path.read_bytes())
    content[content.index(b"PK\x01\x02") + 10] = 77  # The method of the first entry in the central directory.
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"bad\.npz.*joint_pos is pickled or damaged"):
        load_clips(path, home.model)


def test_empty_directory_is_rejected(home, tmp_path):
    with pytest.raises(ValueError, match=rf"{tmp_path.name} contains no \.npz"):
        load_clips(tmp_path, home.model)


@pytest.mark.parametrize("fps", [30, 50, 120])
def test_clip_is_resampled_to_control_rate(home, fps):
    qpos = make_trajectory(home, np.arange(fps + 1) / fps)
    qpos[::2, 3:7] *= -1  # The same orientations.
    motions = Motions([Clip("clip", fps, qpos)], home.model, np.array([7]), 0.02)
    assert motions.lengths.tolist() == [51]
    frame, expected = motions.get_frame(17, 50), make_trajectory(home, np.array([0.34]))[0]
    np.testing.assert_allclose(frame.positions[0], compute_data(home.model, expected).xpos[7], atol=1e-5)
    np.testing.assert_allclose(frame.qvel, [1, 0, 0, 0, 0, 2, *np.linspace(-1, 1, 29)], atol=1e-5)


def test_start_frames_precede_failures_within_their_clip(home):
    clips = [Clip("clip", 50, np.tile(home.qpos, (length, 1))) for length in (130, 2, 400)]
    motions, keys = Motions(clips, home.model, np.array([1]), 0.02), jax.random.split(jax.random.key(0), 2000)
    sample_starts = jax.jit(jax.vmap(motions.sample_start, (0, None)))
    starts, last_frames = jax.device_get(sample_starts(keys, motions.init_failures()))
    assert (starts < last_frames).all()
    assert (last_frames == motions.last_frames[np.searchsorted(motions.last_frames, starts)]).all()
    assert np.mean((starts >= 250) & (starts < 350)) == pytest.approx(100 / 532, abs=0.03)
    failed = np.ones(900, bool)
    failures = jax.jit(motions.update_failures)(motions.init_failures(), np.full(900, 320), failed, failed)
    starts, _ = jax.device_get(sample_starts(keys, failures))
    assert np.mean((starts >= 250) & (starts < 350)) == pytest.approx(0.92, abs=0.03)


@pytest.mark.parametrize("name", ["deep_squat", "march", "lift_left_knee"])
def test_generated_clip_is_feasible(home, name):
    model, data = home.model, mujoco.MjData(home.model)
    qpos = make_clips.solve_poses(make_clips.make_timelines()[name], home)
    assert ((qpos[:, 7:] > model.jnt_range[1:, 0]) & (qpos[:, 7:] < model.jnt_range[1:, 1])).all()
    soles = model.geom_type == mujoco.mjtGeom.mjGEOM_SPHERE
    for data.qpos in qpos[::5]:
        mujoco.mj_fwdPosition(model, data)
        assert not model.geom_bodyid[data.contact.geom].all(axis=1).any(), "self-contact"
        offsets = data.geom_xpos[soles] - home.geom_xpos[soles]
        np.testing.assert_allclose([abs(offsets[:, :2]).max(), offsets[:, 2].min()], 0, atol=1e-3)
