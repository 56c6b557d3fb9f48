"""Export, evaluation and videos."""

import base64
import ctypes.util
import dataclasses
import json
import re
import subprocess
import sys
import zlib
from pathlib import Path

import gymnasium
import imageio.v3 as imageio
import jax
import numpy as np
import onnx
import onnxruntime
import pytest

import mjx_rwtq
from mjx_rwtq import InputError, RunError
from mjx_rwtq.evaluation import evaluator
from mjx_rwtq.storage.checkpoints import load_latest_state
from mjx_rwtq.storage.run_directory import RunDirectory
from mjx_rwtq.training import state
from mjx_rwtq.training.loops import make_loop
from mjx_rwtq.training.policy_extractor import PolicyExtractor
from support import SMALL, make_builtin_backend, read_checkpoint_arrays, write_cart


def test_export_matches_trained_network_on_raw_observations(cli, small_run, tmp_path):
    loop = make_loop(RunDirectory(small_run).load_settings(), make_builtin_backend("InvertedPendulum-v5"))
    trained = state.from_arrays(jax.eval_shape(loop.init, 0), load_latest_state(RunDirectory(small_run), 0))
    observations = np.random.default_rng(0).normal(size=(1000, 4)).astype(np.float32)
    expected = PolicyExtractor(loop).compute_actions(
        loop.get_policy(trained), trained.collection, observations
    )
    assert 1 < abs(expected).max() <= 3

    for name in "policy.npz", "policy.onnx":
        result = cli("export", small_run, "--output", tmp_path / name, "--which", "last", "--json").json
        assert (result["output"], result["steps"]) == (str(tmp_path / name), 3200)
        policy = mjx_rwtq.load_policy(tmp_path / name)
        np.testing.assert_allclose(policy(observations), expected, atol=1e-5, rtol=0)
        assert policy(observations[0].tolist()).shape == (1,)
        assert (policy.metadata["control_period"], policy.metadata["actuators"]) == (0.04, ["slide"])
        assert policy.metadata["observation_parts"] == [{"name": "observation", "size": 4}]
        with pytest.raises(InputError, match=r"has 4 values, but got shape \(5,\)"):
            policy(np.zeros(5))

    onnx.checker.check_model(tmp_path / "policy.onnx", full_check=True)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    signatures = [(tensor.shape, tensor.type) for tensor in (*session.get_inputs(), *session.get_outputs())]
    assert signatures == [(["batch", 4], "tensor(float)"), (["batch", 1], "tensor(float)")]
    assert session.get_modelmeta().custom_metadata_map["task"] == "InvertedPendulum-v5"


@pytest.mark.parametrize("name", ["policy.onnx", "policy.c"])
def test_export_keeps_old_file_if_verification_fails(run_copy, tmp_path, name):
    policy = mjx_rwtq.load_policy(run_copy)
    (run_copy / "best.npz").write_bytes(
        dataclasses.replace(
            policy, arrays=policy.arrays | {"observation_mean": np.ones(4, np.float32)}
        ).to_bytes()
    )
    (tmp_path / name).write_text("old")
    with pytest.raises(RunError, match="differs from the trained policy"):
        mjx_rwtq.export(run_copy, tmp_path / name)
    assert (tmp_path / name).read_text() == "old"


@pytest.mark.slow
def test_export_supports_dqn_with_two_actuators(tmp_path):
    motor = '<motor name="push" joint="rail" gear="10" ctrlrange="-1 1"/>'
    edits = (
        ("    frame_skip", "    levels = -1.0, 0.0, 1.0\n    frame_skip"),
        (motor, motor + motor.replace("push", "pull")),
    )
    run = mjx_rwtq.train(
        **SMALL | {"task": write_cart(tmp_path, *edits), "steps": 320}, algo="dqn", run=tmp_path / "run"
    ).run
    for name in "policy.npz", "policy.onnx":
        assert mjx_rwtq.export(run, tmp_path / name)["max_error"] == 0
        assert mjx_rwtq.load_policy(tmp_path / name)([0.5, 0]) in (0, 1, 2)
    assert mjx_rwtq.export(run, tmp_path / "policy.c")["max_error"] == 0
    assert mjx_rwtq.load_policy(run).metadata["actuators"] == ["push", "pull"]


def test_export_rejects_overwriting_best_policy(run_copy):
    with pytest.raises(InputError, match="belongs to a run"):
        mjx_rwtq.export(run_copy, run_copy / "best.npz", which="last")


def test_export_examples_in_docs_run_without_jax(small_run, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "export.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(examples) == 3
    for suffix in "npz", "onnx":
        mjx_rwtq.export(small_run, tmp_path / f"hopper.{suffix}")
    expected = mjx_rwtq.evaluate(small_run, episodes=1)["mean_return"]
    script = (
        "".join(examples).replace("Hopper-v5", "InvertedPendulum-v5")
        + "import sys; assert 'jax' not in sys.modules"
    )
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert [float(line) for line in process.stdout.split()] == [expected] * 3


def test_eval_matches_gymnasium_episodes(cli, small_run):
    result = cli("eval", small_run, "--episodes", 20, "--seed", 3, "--json").json
    policy, env, expected = mjx_rwtq.load_policy(small_run), gymnasium.make("InvertedPendulum-v5"), []
    for seed in range(3, 23):
        observation, _ = env.reset(seed=seed)
        total, is_done = 0, False
        while not is_done:
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            total, is_done = total + reward, terminated or truncated
        expected.append(total)
    assert (result["returns"], result["episodes"]) == (expected, 20)
    assert (result["mean_return"], result["std_return"]) == pytest.approx(
        (np.mean(expected), np.std(expected))
    )


class FixedLengthEnv(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1)

    def __init__(self, length):
        self.length = length

    def reset(self, **_):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.zeros(1, np.float32), 1.0, self.time == self.length, False, {}


def test_evaluation_does_not_favor_short_episodes():
    envs = gymnasium.vector.SyncVectorEnv([lambda: FixedLengthEnv(10), lambda: FixedLengthEnv(1000)])
    assert evaluator.evaluate_vector_env(lambda observations: observations, envs, 0).mean_return == 505


def test_eval_flags_simulator_gap(cli, small_run, monkeypatch):
    monkeypatch.setattr(
        evaluator.VectorEvaluator, "evaluate", lambda *_: evaluator.EvaluationResult([5000.0], [1000])
    )
    code, out, err = cli("eval", small_run, "--sim", "both", "--episodes", 1)
    assert code == 0 and "MJX and C MuJoCo differ by" in err
    assert re.search(r"C MuJoCo +return .*\nMJX +return 5,000.0 .*length 1,000", out)


def test_play_without_opengl_writes_html_and_rejects_video(cli, small_run, tmp_path, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    length = cli("play", small_run, "--output", tmp_path / "page.html", "--json").json["length"]
    packed = re.search(r'var system = "(.*?)"', (tmp_path / "page.html").read_text())[1]
    scene = json.loads(zlib.decompress(base64.b64decode(packed)))
    assert len(scene["states"]["x"]) == length + 1
    assert list(scene["geoms"]) == ["world", "cart", "pole"]

    code, _, err = cli("play", small_run, "--output", tmp_path / "clip.mp4")
    assert code == 2 and "libosmesa6" in err and not (tmp_path / "clip.mp4").exists()


@pytest.mark.slow
@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs OSMesa")
@pytest.mark.parametrize("name", ["clip.mp4", "clip.gif"])
def test_play_video_shows_motion(small_run, tmp_path, monkeypatch, name):
    monkeypatch.delenv("MUJOCO_GL")
    mjx_rwtq.play(small_run, tmp_path / name, seconds=0.3, width=96, height=64)
    frames = np.array(list(imageio.imiter(tmp_path / name)))[..., :3]
    assert frames.shape[1:] == (64, 96, 3) and len(frames) > 1
    assert frames[0].std() > 5 and (frames[0] != frames[-1]).any()


@pytest.mark.slow
def test_policy_ignores_values_beyond_observed_values(tmp_path):
    run = mjx_rwtq.train(**SMALL, observed_values=3, run=tmp_path / "run").run
    assert read_checkpoint_arrays(run)["buffer_0", "buffer.rows.observation"].shape[-1] == 3
    mjx_rwtq.export(run, tmp_path / "policy.onnx")  # Which checks it against the trained network.
    policy, observation = mjx_rwtq.load_policy(tmp_path / "policy.onnx"), np.float32([0.1, 0.02, 0.3, 0.4])
    assert (
        policy(observation)
        == policy(observation + np.float32([0, 0, 0, 9]))
        != policy(observation + np.float32([0, 0, 9, 0]))
    )
    finetuned = mjx_rwtq.train(init_from=run, run=tmp_path / "finetuned", **SMALL | {"steps": 16}).run
    assert RunDirectory(finetuned).load_settings().observed_values == 3
