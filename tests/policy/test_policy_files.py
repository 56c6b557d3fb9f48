"""Policy file formats. Never regenerate a fixture: add a directory for each new format."""

import io
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import mjx_rwtq
from mjx_rwtq import InputError
from mjx_rwtq.policy import policy as policy_module

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
FORMAT_2 = FORMAT_1.parent / "policy-format-2"
EXPECTED = json.loads((FORMAT_1 / "expected.json").read_text())


@pytest.mark.parametrize("source", ["policy.npz", "policy.onnx", "sac-rwtq"])
def test_format_1_fixture_returns_recorded_actions(source):
    policy = mjx_rwtq.load_policy(FORMAT_1 / source)
    np.testing.assert_allclose(policy(EXPECTED["observations"]), EXPECTED["actions"], atol=1e-5)


def rewrite_npz(path, directory=FORMAT_1, **overrides):
    with np.load(directory / "policy.npz") as original:
        np.savez(path, **dict(original) | overrides)
    return path


def make_metadata_json(**overrides):
    return json.dumps(mjx_rwtq.load_policy(FORMAT_1 / "policy.npz").metadata | overrides)


def test_load_policy_rejects_newer_format(tmp_path):
    model = onnx.load(FORMAT_1 / "policy.onnx")
    onnx.helper.set_model_props(model, {"mjx_rwtq": make_metadata_json(format_version=99)})
    onnx.save(model, tmp_path / "new.onnx")
    for source in (
        tmp_path / "new.onnx",
        rewrite_npz(tmp_path / "new.npz", metadata=make_metadata_json(format_version=99)),
    ):
        with pytest.raises(InputError, match=r"format 99.*upgrade"):
            mjx_rwtq.load_policy(source)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"weight_0": np.zeros((3, 4))}, "weight_0 has shape"),
        ({"bias_0": np.zeros(1)}, "bias_0 has shape"),
        ({"observation_mean": np.zeros(())}, "observation_mean has shape"),
        ({"bias_0": np.full(4, np.nan)}, "bias_0 contains"),
        ({"action_high": np.array([np.inf])}, "action_high contains"),
        ({"action_high": np.array(["3"])}, "action_high contains"),
        ({"action_high": np.array([-9.0])}, "exceeds action_high"),
        ({"observation_scale": np.zeros(4)}, "not positive"),
        ({"weight_7": np.zeros(4)}, "no layer for weight_7"),
        ({"metadata": make_metadata_json(activation="gelu")}, "activation is 'gelu'"),
        ({"metadata": make_metadata_json(output="sigmoid")}, "output is 'sigmoid'"),
        ({"metadata": make_metadata_json(observation_clip=-1)}, "observation_clip is -1"),
        ({"metadata": make_metadata_json(control_period="0.02")}, "control_period is '0.02'"),
        ({"metadata": make_metadata_json(actuators=[1])}, r"actuators is \[1\]"),
        (
            {"metadata": make_metadata_json(observation_parts=[{"name": "a", "size": "4"}])},
            "observation_parts is",
        ),
        ({"metadata": make_metadata_json(observation_parts=[{"name": "a", "size": 3}])}, "do not sum"),
        ({"metadata": "[]"}, "list"),
    ],
)
def test_load_policy_rejects_invalid_arrays_and_metadata(tmp_path, overrides, cause):
    with pytest.raises(InputError, match=f"corrupt.*{cause}"):
        mjx_rwtq.load_policy(rewrite_npz(tmp_path / "bad.npz", **overrides))


def test_evaluate_rejects_policy_with_wrong_action_shape(tmp_path):
    path = rewrite_npz(tmp_path / "bad.npz", metadata=make_metadata_json(task="InvertedPendulumDiscrete-v0"))
    with pytest.raises(InputError, match=r"actions have shape \(1,\), but .* takes \(\)"):
        mjx_rwtq.evaluate(path)


def test_load_policy_rejects_onnx_model_with_nan(tmp_path):
    model = onnx.load(FORMAT_1 / "policy.onnx")
    mean = model.graph.initializer[0]
    mean.CopyFrom(onnx.numpy_helper.from_array(np.full(4, np.nan, np.float32), mean.name))
    onnx.save(model, tmp_path / "bad.onnx")
    with pytest.raises(InputError, match="corrupt"):
        mjx_rwtq.load_policy(tmp_path / "bad.onnx")


class TouchOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_load_policy_executes_no_code_from_file(tmp_path):
    payload = TouchOnUnpickle(tmp_path / "marker")
    (tmp_path / "pickle.npz").write_bytes(pickle.dumps(payload))
    for source in tmp_path / "pickle.npz", rewrite_npz(tmp_path / "inside.npz", weight_0=np.array([payload])):
        with pytest.raises(InputError, match="corrupt or is not"):
            mjx_rwtq.load_policy(source)
    assert not payload.path.exists()
    with pytest.raises(InputError, match="does not name a task"):
        mjx_rwtq.evaluate(
            rewrite_npz(tmp_path / "import.npz", metadata=make_metadata_json(task="this:Hopper-v5"))
        )


def test_format_1_round_trips_unchanged(tmp_path):
    mjx_rwtq.export(FORMAT_1 / "policy.npz", tmp_path / "again.npz")
    before, after = (dict(np.load(path)) for path in (FORMAT_1 / "policy.npz", tmp_path / "again.npz"))
    assert list(before) == list(after)
    for name in before:
        np.testing.assert_array_equal(before[name], after[name], strict=True)


def test_format_1_matches_reference_formula_bitwise():
    policy = mjx_rwtq.load_policy(FORMAT_1 / "policy.npz")
    arrays, clip = policy.arrays, policy.metadata["observation_clip"]
    batch = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
    for observation in batch, *batch:
        x = ((observation - arrays["observation_mean"]) / arrays["observation_scale"]).clip(-clip, clip)
        for weight, bias in policy.layers[:-1]:
            x = x @ weight + bias
            x /= np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + policy.metadata["rms_norm_epsilon"])
            x = np.maximum(x, 0)
        weight, bias = policy.layers[-1]
        np.testing.assert_array_equal(policy(observation), 3 * np.tanh(x @ weight + bias), strict=True)


@pytest.mark.parametrize("name", ["policy.npz", "policy.onnx"])
def test_format_2_fixture_returns_recorded_actions(name):
    policy, expected = (
        mjx_rwtq.load_policy(FORMAT_2 / name),
        json.loads((FORMAT_2 / "expected.json").read_text()),
    )
    assert policy.metadata["format_version"] == 2
    np.testing.assert_allclose(policy(expected["observations"]), expected["actions"], atol=1e-5)


def test_format_2_exports_and_evaluates_without_jax(tmp_path):
    script = f"""
import sys, mjx_rwtq
mjx_rwtq.export({str(FORMAT_2 / "policy.npz")!r}, "policy.onnx")
for source in {str(FORMAT_2 / "policy.npz")!r}, "policy.onnx":
    print(mjx_rwtq.evaluate(source, episodes=1)["mean_return"])
assert "jax" not in sys.modules
"""
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    npz_return, onnx_return = map(float, process.stdout.split())
    assert npz_return == onnx_return > 0


def encode_operations(*operations):
    entries = [{"name": name, "inputs": inputs, "shape": shape} for name, inputs, *shape in operations]
    return {"operations": json.dumps(entries)}


SUM_INPUT = "sum", ["input"], 1, 4
DOUBLINGS = ("concat", ["input", "input"]), *(("concat", [k, k]) for k in range(40))
REPEATED_READS = *DOUBLINGS[:15], *[("matmul", [14, "c"], 1, 1, 2**17, 1)] * 1025


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (encode_operations(("eval", ["input"])), "operation 0, 'eval', is unknown"),
        (encode_operations(SUM_INPUT, ("abs", [1])), "operation 1, 'abs', reads 1, which is neither"),
        (encode_operations(SUM_INPUT, ("abs", [-1])), "reads -1"),
        (encode_operations(SUM_INPUT, ("abs", [[0]])), r"reads \[0\]"),
        (encode_operations(SUM_INPUT, ("add", [0, "missing"])), "reads 'missing'"),
        (encode_operations(("abs", ["action_low"])), "does not depend on the observation"),
        (encode_operations(SUM_INPUT, ("add", [0])), "is incompatible"),
        (encode_operations(("add", ["input", "c"])) | {"c": np.zeros(3, np.float32)}, r"sizes \[4, 3\]"),
        (encode_operations(("sum", ["input"], 1, 5)), "is incompatible"),
        (encode_operations(("sum", ["input"], -1, -4)), r"has the invalid shape \(-1, -4\)"),
        (encode_operations(("matmul", ["input", "input"], 1, 1, 4, 10**12)), "is incompatible"),
        (encode_operations(("concat", ["input", "action_low"])), "is incompatible"),
        (encode_operations(("take", ["input", "c"])) | {"c": np.array([4])}, "is incompatible"),
        (encode_operations(("take", ["input", "c"])) | {"c": np.array([-1])}, "is incompatible"),
        (encode_operations(("take", ["input", "input"])), "constant integer indices"),
        (encode_operations(SUM_INPUT, ("add", [0, "c"])) | {"c": np.array(["1"])}, "not float32"),
        (
            encode_operations(SUM_INPUT, ("add", [0, "c"])) | {"c": np.float32([np.nan])},
            "c contains non-finite",
        ),
        (encode_operations(*DOUBLINGS, ("sum", [40], 1, 2**43)), "the limit is 16,777,216"),
        (encode_operations(*REPEATED_READS) | {"c": np.zeros(2**17, np.float32)}, "the limit is 134,217,728"),
        (encode_operations(("abs", ["input"])), "does not return action_size"),
        (encode_operations(), "does not return action_size"),
        ({"operations": "[" * 100_000}, "while decoding a JSON array"),
        ({"operations": np.zeros(1)}, "JSON"),
        ({"probe_actions": np.zeros((3, 1))}, "probe_actions has shape"),
    ],
)
def test_load_policy_rejects_invalid_operations(tmp_path, overrides, cause):
    with pytest.raises(InputError, match=f"corrupt.*{cause}"):
        mjx_rwtq.load_policy(rewrite_npz(tmp_path / "bad.npz", FORMAT_2, **overrides))


def test_load_policy_rejects_small_file_with_huge_arrays(tmp_path, monkeypatch):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**15,)})
    with zipfile.ZipFile(rewrite_npz(tmp_path / "huge_header.npz", FORMAT_2), "a") as archive:
        archive.writestr("huge.npy", header.getvalue())
    with pytest.raises(InputError, match="corrupt"):
        mjx_rwtq.load_policy(tmp_path / "huge_header.npz")

    monkeypatch.setattr(policy_module, "_MAX_DECOMPRESSION_GROWTH", 10**6)
    np.savez_compressed(tmp_path / "compressed.npz", **np.load(FORMAT_2 / "policy.npz"), huge=np.zeros(10**6))
    with pytest.raises(InputError, match=r"corrupt.*would decompress to 8,0"):
        mjx_rwtq.load_policy(tmp_path / "compressed.npz")
