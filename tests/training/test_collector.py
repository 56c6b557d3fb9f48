"""Episode statistics under `stagger_episodes`, and the normalizers of a run that uses `init_from`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mjx_rwtq.sim.backends import batching, selection
from mjx_rwtq.training.health import compute_health_stats, make_metrics_row
from mjx_rwtq.training.loops import make_loop
from mjx_rwtq.training.state import adapt_normalizers, extract_weights, to_arrays
from rwtq_envs.task import Snapshot
from support import Slider, make_settings


class Curriculum(Slider):
    """Every episode returns 10. `restart` raises the level after a complete episode, and else lowers it."""

    episode_steps = 10

    def reset(self, key):
        return Snapshot(jnp.zeros(1), jnp.zeros(1), {"level": 0, "step": 0})

    def restart(self, key, ended):
        level = ended.memory["level"] + jnp.where(ended.memory["step"] == 10, 1, -1)
        return Snapshot(ended.qpos, ended.qvel, {"level": level, "step": 0})

    def next_memory(self, memory, data, action):
        return memory | {"step": memory["step"] + 1}

    def observe(self, data, memory):
        return jnp.array([memory["level"]], jnp.float32)

    def reward(self, before, data, action):
        return {"gain": 3.0, "penalty": -2.0}

    def measures(self, data, memory):
        return {"is_complete": memory["step"] == 10}


@functools.cache
def get_backend():
    return batching.make_mujoco_backend(selection.make_dynamics(Curriculum(), "mujoco"))


def collect_steps(settings, step_count, weights=()):
    """Yield the training state and the transition after each step."""
    loop = make_loop(settings, get_backend())
    state, step = jax.jit(loop.init_from_weights)(0, dict(weights)), jax.jit(loop.collector.step)
    for _ in range(step_count):
        collection, transition = step(state.collection, jnp.zeros((settings.num_envs, 1)), state.key)
        state = state._replace(collection=collection)
        yield state, transition


def make_small_settings(**overrides):
    return make_settings(algo="ppo", actor_layers=[2], critic_layers=[2], batch_size=8, **overrides)


@pytest.mark.slow
def test_staggered_partial_episodes_affect_neither_log_nor_restart():
    rows, levels, names = [], [], get_backend().dynamics.metric_names
    for state, transition in collect_steps(make_small_settings(num_envs=32), 21):
        rows.append(make_metrics_row(compute_health_stats(state), 0, names))
        levels.append(transition.observation)
    assert 0 < rows[4]["episodes"] < 32
    assert ["episode_return" in row for row in rows] == [False] * 9 + [True] * 12
    assert {(row["episode_return"], row["measure_is_complete"]) for row in rows[9:]} == {(10, 1)}
    assert np.min(levels) == 0 and levels[-1].min() == 1


@pytest.mark.slow
@pytest.mark.parametrize(("step_count", "expected_reward"), [(4, 1), (2, 2.5)], ids=["finished", "halfway"])
def test_penalty_ramp_continues_with_fewer_environments(step_count, expected_reward):
    source, settings = (make_small_settings(num_envs=count, penalty_ramp=64) for count in (16, 2))
    *_, (trained, _) = collect_steps(source, step_count)
    weights = adapt_normalizers(extract_weights(to_arrays(trained)[0], trained), source, settings)
    ((_, transition),) = collect_steps(settings, 1, weights)
    assert transition.reward.tolist() == [expected_reward] * 2


WEIGHTS = {
    "scales.batches": np.int32(100),
    "scales.returns.moments": np.int32(100),
    "scales.outliers.recent_counts": np.ones(2),
}


@pytest.mark.parametrize(("num_envs", "expected"), [(128, 100), (16, 800), (1024, 13)])
def test_adapt_normalizers_preserves_step_counts(num_envs, expected):
    weights = adapt_normalizers(WEIGHTS, make_settings(num_envs=128), make_settings(num_envs=num_envs))
    assert weights.keys() == WEIGHTS.keys()
    assert weights["scales.batches"] == weights["scales.returns.moments"] == expected


@pytest.mark.parametrize("changed", [{"gamma": 0.9}, {"reward_shift": 1}, {"penalty_ramp": 1000}], ids=str)
def test_adapt_normalizers_drops_stale_return_statistics(changed):
    assert adapt_normalizers(WEIGHTS, make_settings(**changed), make_settings()).keys() == {"scales.batches"}
