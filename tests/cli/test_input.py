"""Flags, config files and input errors."""

import contextlib
import itertools
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rwtq_envs
from mjx_rwtq import InputError
from mjx_rwtq.cli.main import main
from mjx_rwtq.config import overrides, reference_docs, settings, toml_file
from mjx_rwtq.config.identifiers import ALGORITHMS
from mjx_rwtq.storage.run_directory import RunDirectory
from support import GYMNASIUM_TASKS, make_settings, resolve_settings


@pytest.mark.parametrize("text", ["1000000", "1_000_000", "1e6", "1M", "1m", "1000k", "0.001B", 1e6, 10**6])
def test_integer_parser_accepts_common_notations(text):
    assert overrides.parse_settings({"steps": text}) == {"steps": 10**6}


def test_integer_parser_parses_or_rejects_short_strings():
    for letters in itertools.product("1_.e-k ", repeat=4):
        with contextlib.suppress(InputError):
            assert overrides.parse_settings({"steps": "".join(letters)})["steps"] >= 1


@given(
    st.sampled_from(sorted(settings.FIELDS)),
    st.text("0123456789_.,eEkM+-/ naif", max_size=8) | st.floats() | st.booleans(),
)
def test_parse_settings_errors_name_the_setting(name, value):
    try:
        assert name in overrides.parse_settings({name: value})
    except InputError as error:
        assert name in str(error)


@pytest.mark.parametrize("text", ["64,32", "64x32", "64 32", "[64, 32]", " (64, 32,) ", [64, "32"]])
def test_widths_parser_accepts_common_notations(text):
    assert overrides.parse_settings({"actor_layers": text}) == {"actor_layers": (64, 32)}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("True", True),
        ("1_000", 1000),
        ("0.8,inf", [0.8, float("inf")]),
        ("(1, False,)", [1, False]),
        ("[[1], [2]]", [[1], [2]]),
        ("(left foot)", ["left foot"]),
        ("f(x) y", "f(x) y"),
    ],
)
def test_option_value_is_parsed_as_literal(text, expected):
    assert repr(overrides.parse_settings({"options": [f"a={text}"]})["options"]["a"]) == repr(expected)


def test_settings_give_defaults_of_other_families():
    ppo = make_settings(algo="ppo")
    assert ppo.tau == ppo.values["tau"] == settings.FIELDS["tau"].default
    assert "tau" not in ppo.get_used_values() | ppo.get_rates() and not hasattr(ppo, "missing")


def test_bind_rates_changes_only_attributes_of_copy():
    original = make_settings(gamma=0.9)
    bound = original.bind_rates({"gamma": "tracer"})
    assert (bound.gamma, bound.values["gamma"], original.gamma) == ("tracer", 0.9, 0.9)


@pytest.mark.parametrize(("text", "task"), [("hopper", "Hopper-v5"), ("WALKER2D-V4", "Walker2d-v4")])
def test_parse_task_ignores_case_and_default_version(text, task):
    assert overrides.parse_settings({"task": text}) == {"task": task}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "did you mean 'train'"),
        ("train", "no task was given"),
        ("train Hoper-v5", "did you mean 'Hopper-v5'"),
        ("train hopper --stpes 5", "did you mean '--steps'"),
        ("train hopper --algo sacrwtq", "did you mean 'sac-rwtq'"),
        ("train hopper --steps 0", "steps must be from 1"),
        ("train hopper --steps -5", "steps must be from 1"),
        ("train hopper --steps 1.5", "an integer"),
        ("train hopper --steps 10.000", "an integer"),
        ("train hopper --steps _e1", "an integer"),
        ("train hopper --steps 9999", "ends within the warm-up (10,000)"),
        ("train hopper --reducer min --rho 0.9", "but the reducer is min"),
        ("train hopper --steps 1e30", "steps must be from 1"),
        ("train hopper --preset paper --steps 1e10", "steps must be at most"),
        ("train hopper --num-envs 1e9", "num_envs must be from 1"),
        ("train hopper --gamma nan", "finite number"),
        ("train hopper --gamma 1.5", "at most 1"),
        ("train hopper --learning-rate 0", "above 0"),
        ("train hopper --max-seconds inf", "finite number"),
        ("train hopper --buffer-size 10", "at least num_envs x n_step"),
        ("train hopper --preset paper --bins 51", "needs normalize_rewards"),
        ("train hopper --algo dqn", "needs discrete actions"),
        ("train InvertedPendulumDiscrete --algo td3", "needs continuous actions"),
        ("train hopper --config nowhere.toml", "cannot read nowhere.toml"),
        ("train hopper --init-from nowhere", "nowhere does not exist"),
        ("eval nowhere", "cannot read nowhere"),
        ("eval ~nobody-here/run", "cannot read ~nobody-here"),
        ("eval .", "not a run directory"),
        ("eval . --episodes 0", "episodes must be from 1"),
        ("export . --output policy.pt", ".npz or .onnx"),
        ("export .", "--output"),
        ("play . --output clip.avi", ".mp4 or .gif or .html"),
        ("report . --output out", "not a run directory"),
        ("bias nowhere", "does not exist"),
    ],
)
def test_cli_input_error_is_one_line_and_writes_nothing(cli, tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(tmp_path)
    code, out, err = cli(*command.split())
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not any(tmp_path.iterdir())


def test_cli_help_and_errors_import_no_slow_modules():
    script = """
import contextlib, sys
from mjx_rwtq.cli.main import main
for command in ["tasks --json", "train hopper --gamma 2", "eval nowhere", "--help", "train --help"]:
    with contextlib.suppress(SystemExit):
        main(command.split())
assert not {"jax", "mujoco", "gymnasium", "onnx", "matplotlib"} & set(sys.modules)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "Humanoid-v5" in process.stdout and "--no-save-buffer" in process.stdout


def test_flags_override_config_with_bom_and_crlf(tmp_path):
    path = tmp_path / "my settings.toml"
    path.write_bytes(
        'task = "hopper"\r\nsteps = "2M"\r\nbatch-size = 64 # caf\u00e9\r\ngamma = 0.9\r\n'.encode(
            "utf-8-sig"
        )
    )
    actual = resolve_settings({"gamma": "0.95"}, None, path, None)
    assert (actual.task, actual.steps, actual.batch_size, actual.gamma) == ("Hopper-v5", 2_000_000, 64, 0.95)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"gama = 0.9", "did you mean 'gamma'"),
        (b"[train]\ngamma = 0.9", r"remove the heading \[train\]"),
        (b"steps = 1M", "line 1"),
        (b"gamma = true", "gamma must be"),
        (b"num_envs = 4\nnum-envs = 8", "set twice"),
        ("gamma = 0.9".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_config_file_errors_name_the_cause(tmp_path, content, message):
    (tmp_path / "bad.toml").write_bytes(content)
    with pytest.raises(InputError, match=f"bad.toml.*{message}"):
        toml_file.ConfigFile(tmp_path / "bad.toml").read_values()


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_saved_config_round_trips_on_any_device(tmp_path, preset, device):
    for task in GYMNASIUM_TASKS:
        for algo in (algo for algo in ALGORITHMS if ("dqn" in algo) == bool(rwtq_envs.CATALOG[task].levels)):
            resolved = make_settings(task, device, algo=algo, preset=preset)
            RunDirectory(tmp_path).save(resolved, {})
            assert RunDirectory(tmp_path).load_settings() == resolved
            assert resolve_settings({}, None, tmp_path / "config.toml", None) == resolved


def test_paper_preset_matches_paper():
    actual = make_settings("Humanoid-v4", "gpu", preset="paper")
    assert (actual.gamma, actual.tau, actual.learning_rate, actual.alpha) == (0.99, 0.005, 3e-4, 0.05)
    assert (actual.batch_size, actual.buffer_size, actual.steps, actual.update_ratio) == (
        256,
        10**6,
        10**7,
        1,
    )
    assert actual.value_network and not actual.simplified_physics and not actual.normalize_observations


def test_settings_page_is_up_to_date():
    page = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    assert [name for name in settings.FIELDS if f"`{name}`" not in page] == []
    assert page == reference_docs.render_settings_page(), "run scripts/generate_docs"


def test_help_shows_resolved_defaults(cli, capsys):
    with pytest.raises(SystemExit):
        main(["train", "Hopper-v5", "--algo", "td3", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "discount factor (default: 0.993)" in text and "number of critics (default: 2)" in text
    assert "per update (default: 128; on a GPU 1024)" in text


def test_print_config_does_not_start_run(cli, tmp_path):
    printed = cli("train", "hopper", "--gamma", "0.9", "--run", tmp_path / "run", "--print-config")
    assert printed.code == 0 and not (tmp_path / "run").exists()
    (tmp_path / "printed.toml").write_text(printed.out)
    assert resolve_settings({}, config=tmp_path / "printed.toml") == make_settings("Hopper-v5", gamma=0.9)
    assert cli("train", "hopper", "--print-config", "--json").json["gamma"] == 0.993


def test_algo_flag_resets_defining_settings_of_run_config(tmp_path):
    RunDirectory(tmp_path).save(make_settings(gamma=0.9), {})

    def resolve_with_flags(**overrides):
        actual = resolve_settings(overrides, None, tmp_path / "config.toml", None)
        return actual.critics, actual.reducer, actual.policy_delay, actual.gamma

    assert resolve_with_flags(algo="sac") == (2, "min", 2, 0.9)
    assert resolve_with_flags(algo="ddpg") == (1, "min", 1, 0.9)
    assert resolve_with_flags(rho=0.75) == (3, "fixed", 2, 0.9)
    with pytest.raises(InputError, match="values of the fast preset"):
        resolve_with_flags(preset="paper")


@pytest.mark.parametrize(
    "overrides",
    [{"normalize_rewards": False}, {"value_network": True, "policy_delay": 1, "learn_alpha": False}],
)
def test_default_bins_yield_to_incompatible_overrides(overrides):
    assert make_settings("Hopper-v5").bins > 1
    assert make_settings("Hopper-v5", **overrides).bins == 1
    with pytest.raises(InputError, match="bins"):
        make_settings("Hopper-v5", bins=32, **overrides)
