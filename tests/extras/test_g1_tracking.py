"""G1Tracking-v0. Kinematics come from C MuJoCo."""

import jax
import make_clips
import mujoco
import numpy as np
import pytest

import mjx_rwtq
from mjx_rwtq.evaluation.evaluator import EpisodeTotals
from mjx_rwtq.user_code.source import TaskSource
from robot_models import compute_data, find_menagerie_root, jit_method, load_robot_task
from rwtq_envs.task import Snapshot, StepOutcomes

LAST_FRAME = 9  # Of the first clip.
MAX_TERMS = {
    **dict.fromkeys(["anchor_position", "anchor_orientation"], 0.5),
    **dict.fromkeys(["body_position", "body_orientation", "linear_velocity", "angular_velocity"], 1),
    **dict.fromkeys(["action_rate", "joint_limits"], 0),
}


@pytest.fixture(scope="module")
def clip_directory(tmp_path_factory):
    directory, home = tmp_path_factory.mktemp("clips"), load_robot_task("G1Velocity-v0", "unitree_g1").home
    for index, length in enumerate([LAST_FRAME + 1, 60, 20]):
        qpos = home.qpos + np.outer(np.arange(length), np.full(36, 0.004))
        qpos[:, 3:7] = np.array([5, 1, -1, 3]) / 6
        np.savez(directory / f"{index}.npz", **make_clips.make_fields(qpos, home.model, "holosoma"))
    return directory


@pytest.fixture(scope="module")
def task(clip_directory):
    return load_robot_task("G1Tracking-v0", "unitree_g1", clips=str(clip_directory), noise=0)


@pytest.fixture(scope="module")
def memory(task):
    shapes = jax.eval_shape(task.reset, jax.random.PRNGKey(0)).memory
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes) | {"last_frame": LAST_FRAME}


def get_state(task, frame):
    reference = jit_method(task.motions.get_frame)(frame, LAST_FRAME)
    return np.array(reference.qpos, float), np.array(reference.qvel, float)


def compute_terms(task, memory, qpos, qvel):
    terms = jit_method(task.reward)(
        Snapshot(None, None, memory), compute_data(task.model, qpos, qvel), np.zeros(29)
    )
    return {name: float(value) for name, value in terms.items()}


def test_next_frame_has_maximum_reward_and_zero_observed_error(task, memory):
    qpos, qvel = get_state(task, 1)
    assert compute_terms(task, memory, qpos, qvel) == pytest.approx(MAX_TERMS, abs=1e-4)
    data = compute_data(task.model, qpos, qvel)
    observation = jit_method(task.observe)(data, memory)
    np.testing.assert_allclose(observation["anchor_position"], 0, atol=1e-6)
    np.testing.assert_allclose(observation["anchor_orientation"], np.eye(3)[:2], atol=1e-6)
    np.testing.assert_allclose(jit_method(task.inputs)(data, memory, 0.1)["ctrl"], qpos[7:] + 0.1, atol=1e-6)


def test_drift_lowers_only_anchor_rewards(task, memory):
    (qpos, qvel), yaw = get_state(task, 1), 0.5
    anchor_position = compute_data(task.model, qpos).xpos[task.bodies[0]]
    mujoco.mju_mulQuat(qpos[3:7], np.array([np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)]), qpos[3:7].copy())
    qpos[:3] += anchor_position - compute_data(task.model, qpos).xpos[task.bodies[0]] + [0.3, 0, 0]
    expected = {"anchor_position": 0.5 / np.e, "anchor_orientation": 0.5 * np.exp(-25 * np.sin(yaw / 2) ** 2)}
    assert compute_terms(task, memory, qpos, qvel) == pytest.approx(MAX_TERMS | expected, abs=1e-4)


@pytest.mark.parametrize(
    ("height_errors", "expected_length", "expected_success", "expected_error"),
    [
        ([0.1] * 9 + [0.2] * 5, 14, True, 0.1),
        ([0.1] * 9 + [0.3] * 5, 10, True, 0.1),
        ([0.1] * 8 + [0.28] * 6, 9, False, 0.12),
        ([0.1] * 8, 8, False, 0.1),
    ],
)
def test_measures_cover_only_the_clip(
    task, memory, height_errors, expected_length, expected_success, expected_error
):
    totals = EpisodeTotals(1)
    for frame, height_error in enumerate(height_errors, 1):
        data = compute_data(task.model, get_state(task, frame)[0] + height_error * np.eye(36)[2])
        memory = jax.device_get(jit_method(task.next_memory)(memory, data, np.zeros(29)))
        info = {
            f"measure_{name}": np.array([x]) for name, x in jit_method(task.measures)(data, memory).items()
        }
        totals.add_step(np.zeros(1), np.array([jit_method(task.terminated)(data, memory)]), info)
    assert (totals.lengths[0], totals.measures["success_rate"][0]) == (expected_length, expected_success)
    assert totals.measures["body_position_error"][0] == pytest.approx(expected_error, abs=1e-5)


def test_reference_holds_final_pose(task, memory):
    qpos, _ = get_state(task, LAST_FRAME)
    assert compute_terms(task, memory | {"frame": np.int32(30)}, qpos, 0) == pytest.approx(
        MAX_TERMS, abs=1e-4
    )


def test_only_evaluation_starts_evenly_at_first_frames(task):
    @jax.jit
    def sample_frames(shared_state):
        def sample_frame(key):
            return task.apply_shared_state(shared_state, key, task.reset(key)).memory["frame"]

        return jax.vmap(sample_frame)(jax.random.split(jax.random.PRNGKey(0), 30))

    assert sorted(sample_frames(task.get_evaluation_shared_state()).tolist()) == sorted([0, 10, 70] * 10)
    assert len(set(sample_frames(task.init_shared_state()).tolist())) > 3
    assert task.episode_steps == 59


def test_only_terminations_count_as_failures(task):
    snapshot = Snapshot(None, None, {"frame": np.array([55, 3, 60]), "last_frame": np.array([69, 9, 9])})
    outcomes = StepOutcomes(np.ones(3, bool), np.array([True, False, True]), snapshot)
    assert jit_method(task.update_shared_state)(task.init_shared_state(), outcomes)["failures"].tolist() == [
        1,
        1,
    ]


def test_fingerprint_detects_changed_clips(clip_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("MENAGERIE_ROOT", find_menagerie_root("unitree_g1"))
    stored = TaskSource.from_name("G1Tracking-v0", {"clips": str(clip_directory / "0.npz")}).fingerprint
    fields, options = dict(np.load(clip_directory / "0.npz")), {"clips": str(tmp_path)}
    for expected in "", "input data":
        np.savez_compressed(tmp_path / "copy.npz", **fields)
        assert (
            TaskSource.from_stored("G1Tracking-v0", stored, None, options).describe_changes(stored)
            == expected
        )
        fields["joint_pos"][3, 10] += 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "--option clips=PATH"), ({"clips": "absent"}, "absent .* working directory")],
)
def test_missing_clips_raise_input_error(monkeypatch, options, message):
    monkeypatch.setenv("MENAGERIE_ROOT", find_menagerie_root("unitree_g1"))
    with pytest.raises(mjx_rwtq.InputError, match=message):
        mjx_rwtq.check("G1Tracking-v0", options=options)
