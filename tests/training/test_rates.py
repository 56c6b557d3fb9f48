"""Rates and weights are leaves of the training state, so their values are not in the compiled programs."""

import dataclasses

import jax
import numpy as np
import optax
import pytest

from mjx_rwtq.agents import Sac
from mjx_rwtq.replay import ReplayBuffer
from mjx_rwtq.runtime import hardware
from mjx_rwtq.training.builder import TrainerBuilder
from mjx_rwtq.training.loops import make_loop
from mjx_rwtq.training.request import TrainRequest
from support import SMALL, make_builtin_backend, make_settings, resolve_settings

ALGORITHM_OVERRIDES = [
    {"algo": "sac-rwtq"},
    {"algo": "td3"},
    {"algo": "ppo"},
    {"algo": "dqn", "task": "InvertedPendulumDiscrete-v0"},
]
# Each differs from its default, and leaves the same features enabled.
CHANGED_RATES = {
    **{"learning_rate": 0.007, "halving_updates": 30, "decay_to": 0.3, "decay_steps": 900, "beta2": 0.8},
    **{"weight_decay": 0.2, "average_over": 0.3, "gamma": 0.9, "reward_shift": -0.5, "rho": 0.2},
    **{"recency": 1.5, "critic_l2": 0.01, "tau": 0.3, "actor_speed": 0.5, "guidance": 0.1, "alpha": 0.1},
    **{"target_entropy_per_dim": -2, "exploration_noise": 0.4, "target_noise": 0.3, "target_noise_clip": 0.2},
    **{"gae_lambda": 0.7, "clip_range": 0.05, "max_gradient_norm": 0.1, "initial_std": 0.3, "epsilon": 0.4},
}


def make_small_loop(overrides, rate_names=None):
    settings = make_settings(**SMALL | overrides, reducer="fixed")  # Only this reducer reads rho.
    return make_loop(settings, make_builtin_backend(settings.task), rate_names)


def trace_run(loop):
    """Return the traced initialization and two iterations of updates, as a function of the rates."""
    iterations = loop.warmup_iterations + 2
    return jax.jit(lambda rates: loop.run_chunk(loop.init(0, rates), iterations)).trace(loop.rates)


@pytest.mark.slow
@pytest.mark.parametrize("overrides", ALGORITHM_OVERRIDES, ids=lambda overrides: overrides["algo"])
def test_program_is_independent_of_rates(overrides):
    default, changed = make_small_loop(overrides), make_small_loop(overrides | CHANGED_RATES)
    assert {name for name in default.rates if default.rates[name] == changed.rates[name]} == {"penalty_ramp"}
    assert trace_run(default).lower().as_text() == trace_run(changed).lower().as_text()


@pytest.mark.slow
def test_traced_rates_give_same_result_as_constants():
    overrides = CHANGED_RATES | {"precision": "float32"}
    rates = make_small_loop(overrides).rates
    actual = trace_run(make_small_loop({"precision": "float32"})).lower().compile()(rates)
    expected = trace_run(make_small_loop(overrides, rate_names=())).lower().compile()({})
    assert actual.updates > 0
    for pair in zip(*(jax.tree.leaves((x.learner, x.average)) for x in (actual, expected)), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-3, atol=1e-4)


class BranchingSac(Sac):
    def critic_weights(self, key, q):
        return super().critic_weights(key, q) if self.settings.tau < 1 else q * 0 + 1 / len(q)


class ConstructingSac(Sac):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.critic_optimizer = self.build_optimizer("critic", rate_scale=0.5)


class ConstantRateSac(Sac):
    def make_optimizer(self, name, learning_rate):
        return optax.sgd(learning_rate(0))


class RecentReplaySac(Sac):
    def make_replay_buffer(self):
        return ReplayBuffer(dataclasses.replace(self.settings, recency=7), self.spaces)


def test_custom_buffer_keeps_its_own_rate():
    settings = resolve_settings(SMALL | {"algo": RecentReplaySac})
    loop = make_loop(settings, make_builtin_backend(settings.task), ["recency"])
    assert loop._bind_rates(loop.rates).buffer.settings.recency == 7


@pytest.mark.slow
def test_rates_that_user_code_may_depend_on_stay_constant():
    def find_traced_names(algo):
        with hardware.compile_only_device(jax.devices()[0]):
            executor = TrainerBuilder(TrainRequest(algo).parse_flags(SMALL)).build_executor()
        return set(executor.shapes.rates)

    assert set(make_settings().get_rates()) - find_traced_names(BranchingSac) == {"tau"}
    assert not find_traced_names(ConstructingSac)
    assert not find_traced_names(ConstantRateSac)
