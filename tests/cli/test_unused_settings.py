"""Settings without effect are rejected, and `--init-from` lists those that change."""

import shutil
from pathlib import Path

import jax.numpy as jnp
import optax
import pytest

import mjx_rwtq
from mjx_rwtq import InputError
from mjx_rwtq.agents import Dqn, Ppo, Sac, Td3, user_algorithm
from mjx_rwtq.config import toml_file
from mjx_rwtq.config.validation import AGENT_SETTINGS
from mjx_rwtq.storage.run_directory import RunDirectory
from mjx_rwtq.training.request import TrainRequest
from mjx_rwtq.training.settings_review import SettingReads
from support import make_settings, make_spaces, resolve_settings, write_cart

STORED_RUN = Path(__file__).parents[1] / "fixtures/format-6/sac-rwtq"
TASK = {"task": "InvertedPendulum-v5"}


class MeanSgd(Sac):
    """Overrides the methods that read `reducer`, `rho`, `rho_per` and `weight_decay`."""

    def critic_weights(self, key, q):
        return jnp.full_like(q, 1 / len(q))

    def make_optimizer(self, name, learning_rate):
        return optax.sgd(learning_rate)


class CustomUse(MeanSgd):
    weight_decay = 0.1

    def make_optimizer(self, name, learning_rate):
        rate = optax.linear_schedule(self.settings.rho, 0, self.settings.decay_steps)
        return optax.adamw(rate, weight_decay=self.weight_decay)


def trace_reads(settings, spaces):
    reads = SettingReads(settings)
    user_algorithm.compute_algorithm_fingerprint(reads.recorded_settings, spaces)
    return reads


def check_custom_algorithm(algo, **overrides):
    job = TrainRequest(algo).parse_flags(TASK | overrides)
    settings = job.resolve_settings("cpu")
    job.review.check_used(settings, trace_reads(settings, make_spaces(4, 1)))


@pytest.mark.parametrize(
    ("unused", "enabling", "reason"),
    [
        ({"rho_per": "batch", "reducer": "min"}, {"reducer": "random-weighted"}, "reducer is min"),
        ({"reducer": "mean", "algo": "ddpg"}, {"critics": 2}, "critics is 1"),
        ({"rho": 0.9, "critics": 1}, {"critics": 2}, "critics is 1"),
        ({"decay_steps": "1M"}, {"decay_to": 0.1}, "decay_to is 1"),
        ({"guidance": 0.1}, {"guidance": 0}, "InvertedPendulum-v5 has no guide"),
        ({"simplified_physics": True}, {"task": "Humanoid-v5"}, ".* has no simplified model"),
        ({"target_entropy_per_dim": -2, "preset": "paper"}, {"centre_entropy": True}, "learn_alpha and"),
        ({"target_noise_clip": 1, "algo": "ddpg"}, {"target_noise": 0.1}, "target_noise is 0"),
        ({"target_noise": 1, "target_noise_clip": 0, "algo": "td3"}, {"target_noise_clip": 1}, ".*clip is 0"),
        ({"longest_hold": 8, "preset": "paper"}, {"num_envs": 2}, "num_envs is 1"),
        (
            {"epsilon_steps": 9, "epsilon": 1, "algo": "dqn", "task": "InvertedPendulumDiscrete-v0"},
            {"epsilon": 0.5},
            "epsilon is 1",
        ),
    ],
)
def test_job_rejects_setting_until_it_has_effect(unused, enabling, reason):
    with pytest.raises(InputError, match=f"^{next(iter(unused))} is unused, because {reason}"):
        resolve_settings(TASK | unused)
    assert resolve_settings(TASK | unused | enabling).get_used_values().keys() >= unused.keys()


def test_job_warns_of_settings_of_other_families(caplog):
    resolve_settings({"task": "InvertedPendulumDiscrete-v0", "algo": "dqn", "alpha": 1, "actor_layers": "8"})
    assert caplog.messages == ["dqn does not use alpha.", "actor_layers is unused, because DQN has no actor."]


def test_job_accepts_guidance_with_guide(tmp_path):
    guide = "    def guide(self, parts):\n        return jnp.zeros(1)\n\n    def reward"
    assert (
        resolve_settings({"task": write_cart(tmp_path, ("    def reward", guide)), "guidance": 0.1}).guidance
        == 0.1
    )


def test_job_rejects_initial_std_with_initial_weights():
    with pytest.raises(InputError, match="initial_std is unused"):
        resolve_settings({"initial_std": 2}, init_from=STORED_RUN.parents[1] / "format-1/ppo")


def test_job_rejects_unused_key_in_user_config(tmp_path):
    (tmp_path / "settings.toml").write_text('decay-steps = "1M"')
    with pytest.raises(InputError, match="decay_steps is unused"):
        resolve_settings(TASK, config=tmp_path / "settings.toml")


def test_job_accepts_stored_run_with_unused_setting(tmp_path, caplog):
    run = shutil.copytree(STORED_RUN, tmp_path / "run")
    config = run / "config.toml"
    config.write_text(config.read_text().replace("decay_steps = 500000", "decay_steps = 123"))
    assert resolve_settings({"decay_steps": 123}, run).decay_steps == 123
    assert not caplog.messages
    assert resolve_settings({}, config=config) == RunDirectory(run).load_settings()
    assert caplog.messages == ["decay_steps is unused, because decay_to is 1."]


@pytest.mark.parametrize("overrides", [{"rho": 0.9}, {"weight_decay": 0.1}, {"reducer": "min"}], ids=str)
def test_review_rejects_setting_that_custom_algorithm_never_reads(overrides):
    with pytest.raises(InputError, match=f"^{next(iter(overrides))} is unused, .*MeanSgd never reads it"):
        check_custom_algorithm(MeanSgd, **overrides)


def test_review_warns_of_layer_widths_that_custom_algorithm_never_reads(caplog):
    class FixedActor(Sac):
        def make_actor(self, outputs):
            return self.make_mlp((4,), outputs)

    check_custom_algorithm(FixedActor, actor_layers="8", critic_layers="8")
    (message,) = caplog.messages
    assert message.startswith("actor_layers is unused") and "FixedActor never reads it" in message


def test_review_accepts_settings_that_custom_algorithm_reads(caplog):
    check_custom_algorithm(CustomUse, rho=0.9, decay_steps=5, weight_decay=0.2, tau=0.1, guidance=0)
    assert not caplog.messages


@pytest.mark.slow
@pytest.mark.parametrize("base", [Sac, Td3, Ppo, Dqn])
def test_setting_reads_cover_builtin_agents(base):
    task = "InvertedPendulumDiscrete-v0" if base is Dqn else "InvertedPendulum-v5"
    settings = resolve_settings({"task": task, "algo": type("Unchanged", (base,), {})})
    reads = trace_reads(settings, make_spaces(4, 1, discrete_action_count=5 * (base is Dqn), has_guide=True))
    conditional_names = {"rho", "rho_per"} | ({"actor_layers"} if base is Dqn else set())
    assert AGENT_SETTINGS & settings.get_used_values().keys() <= reads.by_builtin_code | conditional_names
    assert not reads.by_user_code


@pytest.mark.slow
def test_train_and_print_config_reject_unread_setting(cli, tmp_path):
    with pytest.raises(InputError, match="weight_decay is unused"):
        mjx_rwtq.train(**TASK, algo=MeanSgd, weight_decay=0.1, run=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    result = cli("train", TASK["task"], "--algo", f"{__file__}:MeanSgd", "--rho", 0.9, "--print-config")
    assert result.code == 2 and "rho is unused" in result.err


def test_init_from_lists_changed_settings(tmp_path, caplog):
    source = shutil.copytree(STORED_RUN, tmp_path / "source")
    (source / "config.toml").write_text(
        toml_file.format_config(make_settings(gamma=0.9, steps="50M", seed=3))
    )
    resolve_settings({"tau": 0.5}, init_from=source)
    assert caplog.messages == [
        f"Settings that differ from those of {source}: gamma 0.9 -> 0.99 (default); tau 0.05 -> 0.5."
    ]
    caplog.clear()
    assert resolve_settings({}, config=source / "config.toml", init_from=source).gamma == 0.9
    assert not caplog.messages
