"""MB-RWTQ as a user runs it. `test_probes.py` checks its values."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mjx_rwtq
from mjx_rwtq.agents import MbRwtq, make_agent
from mjx_rwtq.errors import InputError
from mjx_rwtq.training.loops import make_loop
from mjx_rwtq.training.policy_extractor import PolicyExtractor
from rwtq_envs.task import Snapshot
from support import (
    Slider,
    assert_same_state,
    make_settings,
    make_spaces,
    make_task_backend,
    resolve_settings,
    run_loop,
    write_cart,
)

SIZES = {
    "algo": "mb-rwtq",
    "num_envs": 32,
    "batch_size": 32,
    "update_ratio": 1 / 64,
    "buffer_size": 2048,
    "warmup_steps": 256,
    "imagination_horizon": 8,
    "model_batch_size": 32,
    "model_layers": "32",
    "actor_layers": "32",
    "critic_layers": "32",
}


class ThresholdSlider(Slider):
    """The reward has no gradient: it is 1 within 5 cm of the goal."""

    episode_steps, frame_skip = 30, 20
    geoms = '<geom size=".1" mass=".1"/>'
    actuator = '<velocity joint="rail" kv="10" ctrlrange="-2 2"/>'

    def reset(self, key):
        return Snapshot(jax.random.uniform(key, (1,), minval=-1), jnp.zeros(1), memory=jnp.int32(0))

    def observe(self, data, memory):
        return data.qpos

    def reward(self, before, data, action):
        return 1.0 * (abs(data.qpos[0] - 0.4) < 0.05)


@pytest.mark.slow
def test_reward_without_gradient_shapes_policy():
    settings = make_settings(**SIZES, terminal_weight=0)  # So the critics cannot supply the gradient.
    loop = make_loop(settings, make_task_backend(ThresholdSlider()))
    state = run_loop(loop, 300)
    speeds = PolicyExtractor(loop)(loop.get_policy(state), state.collection)(np.array([[0.1], [0.7]]))
    assert speeds[0] > 0.5 and speeds[1] < -0.5
    assert state.collection.stats.latest[1::2, 0].mean() > 15


@pytest.mark.slow
def test_run_learns_resumes_exactly_and_exports(tmp_path, cli):
    options = SIZES | {"task": write_cart(tmp_path), "eval_every": 6400, "eval_episodes": 20}
    whole = mjx_rwtq.train(**options, steps=12_800, run=tmp_path / "whole")
    assert whole.best_return > -6  # Standing still returns about -16.
    mjx_rwtq.train(**options, steps=6400, run=tmp_path / "split")
    mjx_rwtq.train(run=tmp_path / "split", steps=12_800)
    assert_same_state(tmp_path / "whole", tmp_path / "split")
    assert cli("export", whole.run, "--output", tmp_path / "policy.onnx").code == 0
    assert json.loads(cli("bias", whole.run, "--states", 16, "--json").out)


class CautiousMbRwtq(MbRwtq):
    caution: float = 0.5

    def actor_loss(self, rollout, learner, key):
        loss, metrics = super().actor_loss(rollout, learner, key)
        effort = jnp.mean(rollout.actor_outputs**2)
        return loss + self.caution * effort, metrics | {"effort": effort}


@pytest.mark.slow
def test_subclass_trains_on_model_of_observation(tmp_path):
    options = SIZES | {"algo": CautiousMbRwtq, "caution": 0.01, "eval_every": 25_600, "eval_episodes": 4}
    result = mjx_rwtq.train("brax:inverted_pendulum", **options, steps=25_600, run=tmp_path / "run")
    assert result.best_return > 200  # Zero actions return about 25.
    assert "effort" in (tmp_path / "run" / "metrics.jsonl").read_text()


def test_custom_replay_buffer_is_rejected():
    class Prioritized(MbRwtq):
        def make_replay_buffer(self):
            return super().make_replay_buffer()

    settings = make_settings(algo="mb-rwtq")
    assert isinstance(make_agent(settings, make_spaces()), MbRwtq)
    with pytest.raises(InputError, match="cannot define make_replay_buffer"):
        Prioritized(settings, make_spaces())


def test_task_names_its_default_algorithm(tmp_path):
    task = write_cart(
        tmp_path, ("    frame_skip = 5", '    settings = {"algo": "mb-rwtq"}\n    frame_skip = 5')
    )
    default, explicit = resolve_settings({"task": task}), resolve_settings({"task": task, "algo": "sac-rwtq"})
    assert (default.algo, default.learning_rate) == ("mb-rwtq", make_settings(algo="mb-rwtq").learning_rate)
    assert (explicit.algo, explicit.learning_rate) == ("sac-rwtq", make_settings().learning_rate)


@pytest.mark.slow
def test_copied_config_of_other_family_keeps_only_explicit_values(small_run):
    settings = resolve_settings({"algo": "mb-rwtq"}, config=small_run / "config.toml")
    assert (settings.learning_rate, settings.num_envs) == (make_settings(algo="mb-rwtq").learning_rate, 16)
