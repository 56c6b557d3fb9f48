"""Every algorithm on a probe task whose optimal action and true values are known."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mjx_rwtq.config.identifiers import ALGORITHMS
from mjx_rwtq.training.bias import BiasMeter
from mjx_rwtq.training.loops import TrainLoop, make_loop
from mjx_rwtq.training.policy_extractor import PolicyExtractor
from rwtq_envs.task import Snapshot
from support import Slider, get_slider_backend, make_settings, make_task_backend, run_loop

GAMMA = 0.5


class Probe(Slider):
    """Three states, observed one-hot. An episode stays in its initial state.

    State 0 has reward 1 and terminates: value 1. State 1 has reward 1 and is only truncated: value 2.
    State 2 has reward 1 - (action - 0.5)^2: the optimal action is 0.5, with value 2.
    """

    def reset(self, key):
        return Snapshot(jnp.zeros(1), jnp.zeros(1), memory=jax.random.randint(key, (), 0, 3))

    def next_memory(self, memory, data, action):
        return memory

    def observe(self, data, memory):
        return jax.nn.one_hot(memory, 3)

    def reward(self, before, data, action):
        return 1 - (before.memory == 2) * (action[0] - 0.5) ** 2

    def terminated(self, data, memory):
        return memory == 0


@functools.cache
def get_probe_backend(levels):
    task = Probe()
    task.levels = levels
    return make_task_backend(task)


def make_probe_loop(algo, backend=None, **overrides) -> TrainLoop:
    is_discrete = "dqn" in algo
    task = "InvertedPendulumDiscrete-v0" if is_discrete else "InvertedPendulum-v5"
    sizes = {
        "num_envs": 16,
        "batch_size": 64,
        "actor_layers": [32],
        "critic_layers": [32, 32],
        "buffer_size": 4000,
        **{"model_layers": [8], "model_batch_size": 8, "model_window": 1, "model_updates": 1},
        "imagination_horizon": 4,
    }
    schedule = {
        "warmup_steps": 160,
        "update_ratio": 1 / 8,
        "learning_rate": 5e-3,
        "decay_to": 0.05,
        "decay_steps": 24_000,
    }
    hyperparameters = {
        "gamma": GAMMA,
        "tau": 0.05,
        "alpha": 0.002,
        "n_step": 1,
        "epsilon_steps": 8000,
        "rollout_steps": 16,
    }
    settings = make_settings(task, algo=algo, **sizes | schedule | hyperparameters | overrides)
    return make_loop(settings, backend or get_probe_backend((-1.0, 0.0, 0.5, 1.0) if is_discrete else ()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "overrides"),
    [
        *((algo, {}) for algo in ALGORITHMS),
        ("sac-rwtq", {"preset": "paper"}),
        ("sac-rwtq", {"bins": 1, "precision": "float32"}),
        ("double-dqn", {"critics": 3}),
    ],
    ids=str,
)
def test_agent_learns_optimal_action_and_true_values(algo, overrides):
    loop = make_probe_loop(algo, **overrides)
    state = run_loop(loop, loop.settings.count_iterations(24_000))
    observations, scales = jnp.eye(3), state.collection.scales
    action = PolicyExtractor(loop)(loop.get_policy(state), state.collection)(observations)
    assert loop.collector.task.control(action[2])[0] == pytest.approx(0.5, abs=0.1)

    inputs = loop.collector.normalize(scales, observations), action.reshape(3, 1).astype(np.float32)
    center, scale, *_ = loop.collector.make_value_normalizer(scales) or (0, 1)
    values = center + jax.jit(loop.agent.estimate_values)(state.learner, *inputs) / scale
    np.testing.assert_allclose(values, np.broadcast_to([1, 2, 2], values.shape), atol=0.1)


def set_constant_outputs(learner, actor, critics):
    """Make the actor and the critics return constant outputs."""

    def make_constant(network, outputs):
        last_layer = max(network)
        return network | {
            last_layer: {"kernel": 0 * network[last_layer]["kernel"], "bias": jnp.array(outputs)}
        }

    actor = learner.actor.params | {"network": make_constant(learner.actor.params["network"], actor)}
    return learner._replace(
        actor=learner.actor._replace(params=actor),
        critic=learner.critic._replace(params=make_constant(learner.critic.params, critics)),
    )


@pytest.mark.slow
@pytest.mark.parametrize(("n_step", "shift"), [(1, 0.0), (3, 0.0), (1, -0.25)])
def test_bias_meter_matches_analytic_values(n_step, shift):
    """The reward is always 1, also past the time limit of 3 steps, and the policy's entropy is known."""
    overrides = {"gamma": 0.9, "alpha": 0.1, "bins": 1, "n_step": n_step, "reward_shift": shift}
    loop = make_probe_loop("sac-rwtq", get_slider_backend(), **overrides)
    state = jax.jit(loop.init)(0)
    scales = state.collection.scales
    returns = scales.returns._replace(lowest=jnp.float32(-6), highest=jnp.float32(10))
    scales = scales._replace(returns=returns)  # A critic's value v is a return of 2 + 2v.
    learner = set_constant_outputs(state.learner, actor=[0.0, -20.0], critics=[[3.0], [4.0], [8.0]])
    measurement = BiasMeter(loop, 2048).measure(learner, scales, seed=0)

    entropy = -5 + 0.5 * np.log(2 * np.pi * np.e) - loop.settings.target_entropy_per_dim
    true_value = 10 * (1 + shift) + 2 * 0.1 * entropy * 0.9**n_step / (1 - 0.9**n_step)
    assert measurement["monte_carlo"]["mean"] == pytest.approx(true_value, abs=0.02)
    assert 0 < measurement["monte_carlo"]["high"] - measurement["monte_carlo"]["low"] < 0.04
    expected = {"critic_1": 8, "critic_2": 10, "critic_3": 18, "min": 8, "mean": 12, "weighted": 10}
    assert {
        name: estimate["bias"]["mean"] + true_value for name, estimate in measurement["estimates"].items()
    } == pytest.approx(expected, abs=0.02)


@pytest.mark.slow
def test_bias_meter_returns_stop_at_termination():
    loop = make_probe_loop("td3", normalize_rewards=False)
    state = jax.jit(loop.init)(0)
    learner = set_constant_outputs(state.learner, actor=[0.0], critics=[[0.0], [0.0]])
    *_, returns, _ = BiasMeter(loop, 64)._sample(learner, state.collection.scales, jax.random.PRNGKey(0))
    assert np.unique(np.round(returns, 2)).tolist() == [1, 1.5, 2]
