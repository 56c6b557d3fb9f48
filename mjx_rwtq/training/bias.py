"""Measures the critics' estimation bias against Monte Carlo returns from the same states and actions."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mjx_rwtq.agents.base import Learner
from mjx_rwtq.errors import RunError
from mjx_rwtq.sim import episodes, numerical_errors, packed_state
from mjx_rwtq.sim.episodes import EnvState, ResetPool
from mjx_rwtq.training.collector import NormalizerState
from mjx_rwtq.training.loops import TrainLoop

_MIN_DISCOUNT = 1e-4
_MAX_HORIZON = 20_000
_WEIGHT_SAMPLE_COUNT = 512  # For the mean of Q_w over random critic weights.
_Z_95 = 1.96


class _BiasRollout(NamedTuple):
    envs: EnvState
    reset_pool: ResetPool | None
    error_codes: jax.Array
    estimates: jax.Array  # [critics, environments], at each environment's start step.
    returns: jax.Array
    discount: jax.Array  # For the next reward. It is 0 after the episode has ended.


class BiasMeter:
    """Estimates the bias from `state_count` environments, each of which is one independent sample.

    An environment follows the policy, through resets, up to a random start step within the time limit. It
    then sums discounted rewards without a time limit, until it terminates or the discount is negligible.
    """

    def __init__(self, loop: TrainLoop, state_count: int) -> None:
        self._loop, self._state_count = loop, state_count
        gamma = loop.settings.gamma
        horizon = math.log(_MIN_DISCOUNT) / math.log(gamma) if 0 < gamma < 1 else 1 + gamma * _MAX_HORIZON
        self.horizon = min(math.ceil(horizon), _MAX_HORIZON)
        self._sample = jax.jit(self._run_rollouts)

    def measure(self, learner: Learner, scales: NormalizerState, seed: int) -> dict[str, Any]:
        """Return means and 95% confidence intervals, for the training reward. Bias is estimate - return."""
        q, q_w, returns, error_code = jax.device_get(self._sample(learner, scales, jax.random.PRNGKey(seed)))
        self._loop.backend.raise_if_failed()
        if error_code:
            message = numerical_errors.describe_error_code(
                int(error_code), self._loop.backend.dynamics.metric_names
            )
            raise RunError(f"{message}; {numerical_errors.INVALID_VALUE_HINT}")
        estimates = {f"critic_{number}": values for number, values in enumerate(q, start=1)}
        estimates |= {"min": q.min(axis=0), "mean": q.mean(axis=0), "weighted": q_w}
        return {
            "states": self._state_count,
            "horizon": self.horizon,
            "monte_carlo": _compute_interval(returns),
            "estimates": {
                name: {"value": _compute_interval(values), "bias": _compute_interval(values - returns)}
                for name, values in estimates.items()
            },
        }

    def _run_rollouts(
        self, learner: Learner, scales: NormalizerState, key: jax.Array
    ) -> tuple[jax.Array, ...]:
        loop, count = self._loop, self._state_count
        settings, collector, backend = (
            loop.settings,
            loop.collector,
            packed_state.wrap_packed_backend(loop.backend),
        )
        agent, time_limit = loop.agent.bind(loop.make_head(scales)), collector.task.episode_steps
        center, scale, *_ = collector.make_value_normalizer(scales) or (0.0, 1.0)
        init_key, start_key, rollout_key, pool_key = jax.random.split(key, 4)
        start_step = jax.random.randint(start_key, (count,), 0, time_limit)

        def run_step(time: jax.Array, carry: _BiasRollout) -> _BiasRollout:
            act_key, reset_key = jax.random.split(jax.random.fold_in(rollout_key, time))
            observation = collector.get_agent_input(scales, carry.envs)
            action, bonus = agent.sample_target_policy(learner, observation, jax.random.split(act_key, count))
            envs, step = episodes.step_envs(backend, carry.envs, collector.to_task_action(action))

            elapsed = time - start_step
            estimates = center + agent.estimate_values(learner, observation, action) / scale
            # The TD target adds the entropy bonus only where it bootstraps: after every n_step steps.
            bonus = jnp.where((elapsed > 0) & (elapsed % settings.values["n_step"] == 0), bonus, 0)
            reward = collector.shape_reward(scales, step) + bonus / scale
            has_ended = step.terminated | step.diverged
            discount = jnp.where(has_ended, 0, settings.gamma * carry.discount)
            should_reset = has_ended | (step.truncated & (elapsed < 0))
            return _BiasRollout(
                *episodes.reset_envs(backend, envs, should_reset, carry.reset_pool, reset_key)[:2],
                jnp.maximum(carry.error_codes, step.error_code),
                jnp.where(elapsed == 0, estimates, carry.estimates),
                carry.returns + jnp.where(elapsed >= 0, carry.discount * reward, 0),
                jnp.where(elapsed >= 0, discount, 1),
            )

        zeros, envs = jnp.zeros(count), episodes.init_envs(backend, init_key, count)
        reset_pool = episodes.make_reset_pool(backend, envs, pool_key)
        estimates = jnp.zeros((settings.values["critics"], count))
        initial = _BiasRollout(envs, reset_pool, zeros.astype(jnp.int32), estimates, zeros, zeros + 1)
        final = jax.lax.fori_loop(0, time_limit + self.horizon, run_step, initial)
        keys = jax.random.split(jax.random.fold_in(key, 4), _WEIGHT_SAMPLE_COUNT)
        q_w = jax.lax.map(lambda key: agent.reduce_ensemble(key, final.estimates), keys).mean(axis=0)
        return final.estimates, q_w, final.returns, final.error_codes.max()


def _compute_interval(samples: Any) -> dict[str, float]:
    samples = np.asarray(samples, np.float64)
    mean, half_width = samples.mean(), _Z_95 * samples.std(ddof=1) / math.sqrt(len(samples))
    return {"mean": float(mean), "low": float(mean - half_width), "high": float(mean + half_width)}


def get_bias_metrics(measurement: dict[str, Any]) -> dict[str, float]:
    """Select the metrics to log from the result of `BiasMeter.measure`."""
    estimates = measurement["estimates"]
    biases = {f"bias_{name}": estimates[name]["bias"]["mean"] for name in ("min", "mean", "weighted")}
    return {"monte_carlo_return": measurement["monte_carlo"]["mean"], **biases}
