"""`target_entropy` is an error that names `target_entropy_per_dim`, except in a stored run."""

import shutil
from pathlib import Path

import pytest

import mjx_rwtq
from mjx_rwtq import InputError
from mjx_rwtq.agents import Sac, Td3, user_algorithm
from mjx_rwtq.config import toml_file
from mjx_rwtq.storage.run_directory import RunDirectory
from mjx_rwtq.user_code.definition import Definition
from mjx_rwtq.user_code.fingerprint import hash_source
from support import make_settings, make_spaces, resolve_settings, write_cart

FIXTURES = Path(__file__).parents[1] / "fixtures"
MESSAGE = "target_entropy has been renamed to target_entropy_per_dim"


@pytest.mark.parametrize("arguments", [["--target-entropy", "-6"], ["--target-entropy=-6"]])
def test_cli_rejects_old_flag(cli, arguments):
    result = cli("train", "Hopper-v5", *arguments, "--print-config")
    assert result.code == 2
    assert "--target-entropy has been renamed to --target-entropy-per-dim" in result.err


def test_cli_rejects_prefix_of_new_flag(cli):
    result = cli("train", "Hopper-v5", "--target-entropy-per", "-6", "--print-config")
    assert result.code == 2 and "did you mean '--target-entropy-per-dim'" in result.err


def test_api_rejects_old_keyword():
    with pytest.raises(InputError, match=MESSAGE):
        mjx_rwtq.train("Hopper-v5", target_entropy=-6)


def test_config_file_rejects_old_key(tmp_path):
    current_config = toml_file.format_config(make_settings())
    for text in "target-entropy = -6", current_config.replace("\ntarget_entropy_per_dim", "\ntarget_entropy"):
        (tmp_path / "settings.toml").write_text(text)
        with pytest.raises(InputError, match=MESSAGE):
            resolve_settings({"task": "Hopper-v5"}, config=tmp_path / "settings.toml")


def test_task_settings_reject_old_key(tmp_path):
    task = write_cart(tmp_path, ("frame_skip = 5", 'settings = {"target_entropy": -1}'))
    with pytest.raises(InputError, match=f"Cart.settings: {MESSAGE}"):
        resolve_settings({"task": task})


@pytest.mark.parametrize("annotations", [{}, {"target_entropy": float}])
def test_sac_subclass_rejects_old_attribute(annotations):
    algo = type("Custom", (Sac,), {"target_entropy": -0.3, "__annotations__": annotations})
    with pytest.raises(InputError, match=MESSAGE):
        resolve_settings({"task": "Hopper-v5", "algo": algo})


def test_settings_reject_read_of_old_attribute():
    class Custom(Sac):
        def create_actor(self, key):
            return {"entropy": self.settings.target_entropy}

    with pytest.raises(InputError, match=MESSAGE):
        user_algorithm.compute_algorithm_fingerprint(
            resolve_settings({"task": "Hopper-v5", "algo": Custom}), make_spaces(4, 1)
        )


@pytest.mark.parametrize("run", ["format-1/sac-rwtq", "format-5/own-algorithm/run", "format-6/sac-rwtq"])
def test_stored_run_migrates_value(run):
    assert RunDirectory(FIXTURES / run).load_settings().target_entropy_per_dim == -0.5


def test_stored_run_migrates_task_defaults():
    run = FIXTURES / "format-6/sac-rwtq"
    assert RunDirectory(run).load_settings().task_defaults["target_entropy_per_dim"] == -0.5
    copied = resolve_settings({"task": "Humanoid-v5"}, config=run / "config.toml")
    assert copied.target_entropy_per_dim == make_settings("Humanoid-v5").target_entropy_per_dim != -0.5


def test_stored_run_migrates_algorithm_defaults(tmp_path):
    run = shutil.copytree(FIXTURES / "format-5/own-algorithm/run", tmp_path / "run")
    config = run / "config.toml"
    config.write_text(config.read_text() + "target_entropy = -0.3\n")  # In [algorithm.defaults].
    assert RunDirectory(run).load_settings().algo.defaults["target_entropy_per_dim"] == -0.3


def test_stored_run_keeps_custom_setting_of_td3_subclass(tmp_path):
    class Custom(Td3):
        target_entropy = 0.5

    text = toml_file.format_config(
        resolve_settings({"task": "Hopper-v5", "algo": Custom, "target_entropy": 2})
    )
    (tmp_path / "config.toml").write_text("format_version = 6\n" + text.partition("\n")[2])
    assert toml_file.ConfigFile(tmp_path / "config.toml").read_values()["target_entropy"] == 2


def test_source_fingerprint_ignores_rename(tmp_path):
    def compute_fingerprint(name, value):
        key = name.replace("_", "-")
        (tmp_path / "custom.py").write_text(f"{name} = self.settings.{name} + {{{key!r}: {value}}}")
        return hash_source(Definition.from_name(f"{tmp_path}/custom.py:Custom", ""))

    stored = compute_fingerprint("target_entropy", 1)
    assert compute_fingerprint("target_entropy_per_dim", 1) == stored
    assert compute_fingerprint("target_entropy_per_dim", 2) != stored
