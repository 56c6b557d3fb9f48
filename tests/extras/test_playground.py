"""MuJoCo Playground's environments, through the adapter."""

import importlib.metadata
import json

import jax
import numpy as np
import pytest
from brax.envs.wrappers.training import EpisodeWrapper

import mjx_rwtq
from mjx_rwtq.sim import episodes
from mjx_rwtq.sim.backends import batching, selection
from mjx_rwtq.sim.dynamics import Dynamics
from mjx_rwtq.storage.metrics import read_rows
from mjx_rwtq.user_code.source import TaskSource
from support import SMALL

playground = pytest.importorskip("mujoco_playground")


def test_playground_kernel_matches_env_step():
    task = TaskSource.from_name("playground:cartpolebalance").task
    kernel = selection.select_backend(selection.make_dynamics(task, "fused"), "fused", num_envs=None)
    episode_state, action = episodes.init_envs(kernel, jax.random.key(0), 4), np.full((4, 1), 0.5, np.float32)
    states, step = episode_state.world.memory, jax.jit(jax.vmap(task.env.step))
    for _ in range(5):
        episode_state, transition = episodes.step_envs(kernel, episode_state, action)
        states = step(states, action)
    np.testing.assert_allclose(transition.observation, states.obs, atol=1e-5)
    np.testing.assert_allclose(transition.reward, states.reward, atol=1e-5)


def test_playground_task_learns_and_plays(tmp_path):
    settings = SMALL | {"task": "playground:CartpoleBalance", "steps": 60_000, "buffer_size": 60_000}
    result = mjx_rwtq.train(**settings | {"eval_every": 20_000, "episode_steps": 200}, run=tmp_path / "run")
    assert result.best_return > 700  # Zero actions give about 350.
    run_info = json.loads((result.run / "run.json").read_text())
    assert run_info["task"]["playground"] == importlib.metadata.version("playground")
    assert read_rows(result.run / "metrics.jsonl")[-1]["reward_upright"] > 0
    assert mjx_rwtq.play(result.run, tmp_path / "pole.html", seconds=1)["length"] == 100


@pytest.fixture
def registered_env(monkeypatch):
    """Register a cart-pole with action repeat and a randomizer, and without an `impl` option."""
    config = playground.registry.get_default_config("CartpoleBalance")
    config.action_repeat, config.impl = 4, "jax"
    env = playground.registry.load("CartpoleBalance", config)

    def randomize(model, keys):
        masses = jax.vmap(lambda key: model.body_mass * jax.random.uniform(key, minval=1, maxval=3))(keys)
        return model.replace(body_mass=masses), jax.tree.map(lambda _: None, model).replace(body_mass=0)

    monkeypatch.setattr(playground.registry, "get_default_config", lambda name: {})
    monkeypatch.setattr(playground.registry, "load", lambda name, config_overrides: config_overrides or env)
    monkeypatch.setattr(playground.registry, "get_domain_randomizer", lambda name: randomize)
    return env, randomize


def test_adapter_matches_playground_training_wrappers(registered_env):
    (env, randomize), task = registered_env, TaskSource.from_name("playground:CartpoleBalance").task
    assert (task.episode_steps, task.dt) == (250, 4 * env.dt)
    kernel = batching.make_fused_backend(Dynamics(task), "cpu")
    episode_state, action = episodes.init_envs(kernel, jax.random.key(0), 4), np.ones((4, 1), np.float32)
    keys = episode_state.world.parameters["model"]
    randomized_env = playground.wrapper.BraxDomainRandomizationVmapWrapper(
        env, lambda model: randomize(model, keys)
    )
    state = episode_state.world.memory
    counters = {name: np.zeros(4) for name in ("steps", "truncation", "episode_done")}
    sums = dict.fromkeys(["sum_reward", "length", *state.metrics], np.zeros(4))
    state = state.replace(info=state.info | counters | {"episode_metrics": sums})
    expected = jax.jit(EpisodeWrapper(randomized_env, 1000, 4).step)(state, action)

    _, transition = episodes.step_envs(kernel, episode_state, action)
    np.testing.assert_allclose(transition.observation, expected.obs, atol=1e-5)
    np.testing.assert_allclose(transition.reward, expected.reward, atol=1e-5)
    np.testing.assert_allclose(transition.terms["upright"], expected.metrics["reward/upright"], atol=1e-5)
    assert transition.observation[:, -2].std() > 0.02  # The velocity depends on the randomized mass.


def test_legacy_run_keeps_task_without_repeat_or_randomization(registered_env):
    source = TaskSource.from_stored("playground:CartpoleBalance", None)
    assert source.task.episode_steps == 1000 and not source.task.reset(jax.random.PRNGKey(0)).parameters
    assert source.fingerprint is None and not source.describe_changes(None)
