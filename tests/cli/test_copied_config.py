"""A run's settings, passed on by `--config` or `--init-from`."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import mjx_rwtq
from mjx_rwtq import InputError
from mjx_rwtq.config import overrides, toml_file
from mjx_rwtq.storage.checkpoints import load_latest_state
from mjx_rwtq.storage.run_directory import RunDirectory
from mjx_rwtq.training import builder
from mjx_rwtq.training.loops import make_loop
from mjx_rwtq.user_code.source import TaskSource
from support import SMALL, make_builtin_backend, make_settings, resolve_settings


@pytest.fixture
def resolve_copy(tmp_path):
    def resolve_copy(source, *edits, run=None, **flags):
        text = toml_file.format_config(source)
        for old, new in edits:
            assert old in text
            text = text.replace(old, new)
        (tmp_path / "copy.toml").write_text(text)
        return resolve_settings(flags, run, tmp_path / "copy.toml", None)

    return resolve_copy


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize("task", ["InvertedPendulum-v5", "HalfCheetah-v5", "HumanoidStandup-v5"])
def test_run_config_keeps_overrides_and_drops_defaults_for_another_task(resolve_copy, task, device):
    overrides = {"algo": "sac", "seed": 3, "learning_rate": 1e-4, "critic_layers": "32,32"}
    humanoid, expected = make_settings("Humanoid-v5", device, **overrides), make_settings(task, **overrides)
    assert (humanoid.reward_shift, humanoid.observed_values) == (-4, 45)
    assert resolve_copy(humanoid, task=task) == resolve_copy(humanoid, ("Humanoid-v5", task)) == expected


def test_run_config_drops_task_specific_values_for_another_task(resolve_copy):
    units = {"reward_shift": 2, "observed_values": 5, "target_return": 3000, "episode_steps": 99}
    hopper = make_settings("Hopper-v5", **units)
    assert resolve_copy(hopper, task="Walker2d-v5") == make_settings("Walker2d-v5")
    assert resolve_copy(hopper, task="Walker2d-v5", reward_shift=1).reward_shift == 1
    assert resolve_copy(hopper, task="Hopper-v4") == make_settings("Hopper-v4", **units)


def test_run_config_of_old_format_drops_task_specific_values(resolve_copy):
    text = toml_file.format_config(humanoid := make_settings("Humanoid-v5"))
    old = (
        (text[: text.index("task =")], "format_version = 3\n"),
        (text[text.index("written_for") :], ""),
    )
    assert resolve_copy(humanoid, *old) == humanoid
    other = resolve_copy(humanoid, *old, task="InvertedPendulum-v5")
    assert (other.observed_values, other.reward_shift, other.steps) == (0, 0, 500_000)


def test_run_config_without_platform_takes_it_from_first_launch(tmp_path):
    run, config = RunDirectory(tmp_path), tmp_path / "config.toml"
    run.save(make_settings("Humanoid-v5", "gpu"), {"starts": [{"device": "NVIDIA H100"}, {"device": "cpu"}]})
    config.write_text(config.read_text().replace('resolved_on = "gpu"', ""))
    assert run.load_settings().resolved_on == "gpu"
    assert resolve_settings({"task": "Hopper-v5"}, config=config) == make_settings("Hopper-v5")


def test_run_config_keeps_explicit_sizes_that_equal_defaults_of_other_platform(resolve_copy):
    sizes = {"num_envs": 1024, "batch_size": 1024, "update_ratio": "1/128"}
    assert resolve_copy(make_settings(**sizes), task="Hopper-v5") == make_settings("Hopper-v5", **sizes)


def test_resume_keeps_platform_of_defaults():
    assert (
        overrides.resolve_resume_settings(make_settings(device="gpu"), {"steps": 10**6}).resolved_on == "gpu"
    )


def test_run_config_is_recognized_without_metadata(resolve_copy):
    text = toml_file.format_config(hopper := make_settings("Hopper-v5"))
    assert resolve_copy(hopper, (text[text.index("written_for") :], "")) == hopper


@pytest.mark.parametrize("key", ["written_for", "task_defaults", "algorithm"])
@pytest.mark.parametrize("version", [6, toml_file.FORMAT_VERSION])
def test_config_rejects_malformed_metadata(tmp_path, key, version):
    (tmp_path / "config.toml").write_text(f"format_version = {version}\n{key} = [1]")
    with pytest.raises(InputError, match=f"{key}.? has been edited"):
        toml_file.ConfigFile(tmp_path / "config.toml")


def test_run_config_drops_observation_groups_for_another_task(resolve_copy):
    groups = {"actor_groups": "pose", "critic_groups": "pose,contacts"}
    hopper = make_settings("Hopper-v5", **groups)
    assert resolve_copy(hopper) == hopper and hopper.critic_groups == ("pose", "contacts")
    assert resolve_copy(hopper, task="Walker2d-v5") == make_settings("Walker2d-v5")
    assert resolve_copy(hopper, ("Hopper-v5", "Walker2d-v5")) == make_settings("Walker2d-v5", **groups)


@pytest.mark.parametrize(
    "change", [{}, {"task": "Walker2d-v5"}, {"options": {"healthy_reward": 2.0}}], ids=str
)
def test_finetune_inherits_observation_groups(change):
    source, renamed = make_settings("Hopper-v5", actor_groups="pose"), {"actor_groups": ("joints",)}
    inherited = overrides.resolve_finetune_settings(source, change)
    # An inherited None replaces the task's default, which would select other inputs.
    assert (inherited["actor_groups"], inherited["critic_groups"]) == (("pose",), None)
    if change:
        assert overrides.resolve_finetune_settings(source, change | renamed)["actor_groups"] == ("joints",)
    else:
        with pytest.raises(InputError, match=r"actor_groups is \('pose',\), not \('joints',\)"):
            overrides.resolve_finetune_settings(source, renamed)


def test_run_config_edit_equals_flag(resolve_copy):
    hopper = make_settings("Hopper-v5")
    assert resolve_copy(hopper, ("rho = 0.5", "rho = 0.9")) == make_settings("Hopper-v5", rho=0.9)
    assert resolve_copy(hopper, ('algo = "sac-rwtq"', 'algo = "sac"')) == make_settings(
        "Hopper-v5", algo="sac"
    )
    assert resolve_copy(hopper, ("\nsteps = 10000000", '\nsteps = "50M"')) == make_settings(
        "Hopper-v5", steps="50M"
    )
    assert resolve_copy(hopper, ("\nsteps = 10000000", "")) == hopper
    assert resolve_copy(hopper, ('reducer = "random-weighted"', "")) == hopper
    assert resolve_copy(hopper, ("rho = 0.5", "rho = 0.9"), algo="sac") == make_settings(
        "Hopper-v5", algo="sac", rho=0.9
    )
    assert (
        resolve_copy(hopper, ('algo = "sac-rwtq"', 'algo = "sac"'), ("critics = 3", "critics = 5")).critics
        == 5
    )
    with pytest.raises(InputError, match="values of the fast preset"):
        resolve_copy(hopper, ('preset = "fast"', 'preset = "paper"'))


def test_config_rejects_unused_rho(resolve_copy, tmp_path):
    with pytest.raises(InputError, match="but the reducer is min"):
        resolve_copy(make_settings(), ("rho = 0.5", "rho = 0.9"), ('"random-weighted"', '"min"'))
    (tmp_path / "own.toml").write_text('task = "hopper"\nreducer = "mean"\nrho = 0.9')
    with pytest.raises(InputError, match="but the reducer is mean"):
        resolve_settings({}, None, tmp_path / "own.toml", None)
    assert resolve_copy(make_settings(rho=0.9), reducer="min") == make_settings(reducer="min")


def test_run_config_budget_is_replaced_by_flags(resolve_copy, tmp_path):
    humanoid = make_settings("Humanoid-v5")
    assert resolve_copy(humanoid, steps="50M").decay_steps == 50_000_000
    assert resolve_copy(humanoid, steps="1M").decay_steps == 10_000_000
    assert resolve_copy(humanoid, max_seconds=60) == make_settings("Humanoid-v5", max_seconds=60)
    assert resolve_copy(humanoid, max_seconds=60, steps="1M").steps == 1_000_000
    assert resolve_copy(make_settings(max_seconds=60, target_return=5), steps="1M") == make_settings(
        steps="1M"
    )
    assert resolve_copy(make_settings(decay_steps="123k"), steps="50M").decay_steps == 123_000


def test_run_config_repeats_and_extends_run(run_copy):
    config = run_copy / "config.toml"
    extended = resolve_settings({"steps": "50M"}, run_copy, config, None)
    assert (extended.steps, extended.decay_steps) == (50_000_000, 500_000)
    config.write_text(toml_file.format_config(extended))
    assert resolve_settings({}, None, config, None, "gpu") == extended


@pytest.mark.parametrize("text", ["none", "None", ""])
def test_optional_setting_can_be_cleared(resolve_copy, run_copy, text):
    logged = make_settings(**SMALL, wandb_project="robots", max_seconds=5)
    (run_copy / "config.toml").write_text(toml_file.format_config(logged))
    resumed = resolve_settings({"wandb_project": text}, run_copy, None, None)
    assert resumed == resolve_copy(logged, wandb_project=text) == make_settings(**SMALL, max_seconds=5)
    cleared = make_settings("HalfCheetah-v5", episode_steps=text)
    assert cleared.episode_steps is None and resolve_copy(cleared) == cleared


def test_train_rejects_observed_values_above_observation_size(tmp_path):
    with pytest.raises(InputError, match=r"observed_values is 5, but .* has 4 values"):
        mjx_rwtq.train(**SMALL, observed_values=5, run=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_finetune_on_another_task_drops_task_specific_values(tmp_path):
    source = RunDirectory(
        shutil.copytree(Path(__file__).parents[1] / "fixtures/format-3/sac-rwtq", tmp_path / "a")
    )
    config = source.path / "config.toml"
    text = config.read_text().replace("reward_shift = 0.0", "reward_shift = -5")
    config.write_text(text.replace("observed_values = 0", "observed_values = 4"))

    def resolve_finetune(task):
        return resolve_settings({"task": task}, None, None, source.path)

    same, other = resolve_finetune(None), resolve_finetune("InvertedDoublePendulum-v5")
    assert (same.reward_shift, same.observed_values, other.reward_shift, other.observed_values) == (
        -5,
        4,
        0,
        0,
    )

    shapes = jax.eval_shape(make_loop(other, make_builtin_backend(other.task)).init, 0)
    old, new = (
        load_latest_state(source, 0),
        builder.load_source_weights(source, 0, TaskSource(other.task), shapes),
    )
    critic = "agent.critic.params.dense_0.kernel"
    np.testing.assert_array_equal(new[critic][:, [0, 1, 2, 3, 9]], old[critic])  # The last is the action.
    assert not new[critic][:, 4:9].any()
    assert new["scales.observations.variance"][4:].tolist() == [0] * 5
    assert not any("returns" in name for name in new)

    started = mjx_rwtq.train(other.task, init_from=source.path, steps=16, num_envs=16, run=tmp_path / "b")
    before, after = (mjx_rwtq.load_policy(run, "last") for run in (source.path, started.run))
    np.testing.assert_array_equal(after.layers[0][0][:4], before.layers[0][0])


def test_other_options_drop_task_defaults(resolve_copy):
    assert (
        resolve_copy(make_settings("HalfCheetah-v5"), options={"max_episode_steps": 100}).episode_steps
        is None
    )
    source, tuned = make_settings("Humanoid-v5"), {"reward_shift", "observed_values"}
    assert tuned <= overrides.resolve_finetune_settings(source, {}).keys()
    assert (
        not tuned & overrides.resolve_finetune_settings(source, {"options": {"healthy_reward": 1.0}}).keys()
    )
