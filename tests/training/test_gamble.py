"""Agents maximize the expected return when a rare outlier decides the optimal action."""

import jax
import jax.numpy as jnp
import pytest

from mjx_rwtq.training.loops import make_loop
from mjx_rwtq.training.policy_extractor import PolicyExtractor
from rwtq_envs.task import Snapshot
from support import Slider, make_settings, make_task_backend, run_loop


class Gamble(Slider):
    """The reward is `sign * risk`. With probability `0.01 * risk` it adds `-sign * 500` and terminates."""

    episode_steps = 100

    def __init__(self, sign, levels):
        self.sign, self.levels = sign, levels

    def reset(self, key):
        return Snapshot(jnp.zeros(1), jnp.zeros(1), {"key": key, "has_event": False})

    def sample_event(self, memory, action):
        return jax.random.uniform(memory["key"]) < 0.01 * (action[0] + 1) / 2

    def next_memory(self, memory, data, action):
        return {"key": jax.random.fold_in(memory["key"], 0), "has_event": self.sample_event(memory, action)}

    def observe(self, data, memory):
        return jnp.zeros(1)

    def reward(self, before, data, action):
        return self.sign * ((action[0] + 1) / 2 - 500 * self.sample_event(before.memory, action))

    def terminated(self, data, memory):
        return memory["has_event"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "sign", "expected_risk"), [("sac-rwtq", 1, 0), ("sac-rwtq", -1, 1), ("dqn", 1, 0), ("ppo", 1, 0)]
)
def test_agent_maximizes_expected_return_with_rare_outlier(algo, sign, expected_risk):
    task = Gamble(sign, (-1.0, 1.0) if algo == "dqn" else ())
    name = "InvertedPendulumDiscrete-v0" if task.levels else "InvertedPendulum-v5"
    sizes = {"actor_layers": [16], "critic_layers": [16], "buffer_size": 100_000}
    loop = make_loop(make_settings(name, algo=algo, gamma=0.8, **sizes), make_task_backend(task))
    iteration_count = loop.settings.count_iterations(400_000 if algo == "ppo" else 100_000)
    state = run_loop(loop, iteration_count)
    action = PolicyExtractor(loop)(loop.get_policy(state), state.collection)(jnp.zeros(1))
    assert (task.control(action)[0] + 1) / 2 == pytest.approx(expected_risk, abs=0.2)
