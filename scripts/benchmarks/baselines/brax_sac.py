"""Brax's SAC on the original models of the built-in tasks, simulated by tuned plain MJX."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from brax import envs
from brax.training import acting
from brax.training.agents.sac import train as sac

from benchmarks.baselines.evaluators import ReturnEvaluator
from benchmarks.physics import make_tuned_backend

_NUM_ENVS, _WARMUP_STEPS, _CALLBACK_INTERVAL, _CALLBACK_COUNT = 128, 8192, 1024, 10**6
_ON_CPU = jax.default_backend() == "cpu"
# Reward scale, discount, batch size, and updates per vectorized step. The values for Hopper and
# Walker2d are from Brax's training notebook. It has none for the other two tasks, whose values are within
# the ranges of Brax's own sweep.
_HYPERPARAMETERS = {
    "Hopper": (30, 0.997, 512, 64),
    "Walker2d": (5, 0.997, 128, 32),
    "HalfCheetah": (10, 0.97, 512, 8 if _ON_CPU else 32),
    "Humanoid": (30, 0.97, 512, 32),
}


class BraxTaskEnv(envs.Env):
    backend = "mjx"
    observation_size = action_size = 0

    def __init__(self, task: str) -> None:
        self._backend = make_tuned_backend(task)
        self._dynamics = dynamics = self._backend.dynamics
        self.observation_size, self.action_size = dynamics.observation_size, dynamics.action_size

    def reset(self, rng: jax.Array) -> envs.State:
        sim_state = _call_unbatched(self._backend.start, self._dynamics.checked_task.reset(rng))
        return envs.State(sim_state, sim_state.observation, jnp.zeros(()), jnp.zeros(()))

    def step(self, state: envs.State, action: jax.Array) -> envs.State:
        sim_state, reward, terminated, *_ = _call_unbatched(
            self._backend.step, state.pipeline_state, self.scale_action(action)
        )
        return state.replace(
            pipeline_state=sim_state, obs=sim_state.observation, reward=reward, done=terminated * 1.0
        )

    def scale_action(self, action: jax.Array) -> jax.Array:
        low, high = self._dynamics.task.action_bounds
        return (low + high) / 2 + action * (high - low) / 2


def _call_unbatched(batched: Callable[..., Any], *arguments: Any) -> Any:
    """Call `batched` with a batch of one. Brax's `vmap` restores the full batch."""
    return jax.tree.map(lambda x: x[0], batched(*jax.tree.map(lambda x: x[None], arguments)))


def _replicate(tree: Any, devices: list[Any]) -> Any:
    """Replace `jax.device_put_replicated`, which Brax calls and JAX has removed."""
    return jax.tree.map(lambda x: jnp.stack([x] * len(devices)), tree)


def main() -> None:
    evaluator = ReturnEvaluator()
    env, latest = BraxTaskEnv(evaluator.task), {}

    class PolicyCapture:
        """Replaces Brax's evaluator, which would take longer than its training."""

        def __init__(self, _: Any, make_policy: Callable[[Any], Any], **__: Any) -> None:
            self._act = jax.jit(lambda params, obs: env.scale_action(make_policy(params)(obs, None)[0]))

        def run_evaluation(self, params: Any, training_metrics: Any) -> dict[str, Any]:
            latest["policy"] = lambda obs: np.asarray(self._act(params, obs.astype(np.float32)))
            return {}

    scale, discount, batch_size, updates = _HYPERPARAMETERS[evaluator.task[:-3]]
    jax.device_put_replicated = _replicate
    with mock.patch.object(acting, "Evaluator", PolicyCapture):
        sac.train(
            env,
            num_timesteps=_WARMUP_STEPS + _CALLBACK_COUNT * _CALLBACK_INTERVAL,
            num_evals=_CALLBACK_COUNT + 1,
            episode_length=1000,
            num_envs=_NUM_ENVS,
            learning_rate=6e-4,
            reward_scaling=scale,
            discounting=discount,
            batch_size=batch_size,
            grad_updates_per_step=updates,
            normalize_observations=True,
            deterministic_eval=True,
            min_replay_size=_WARMUP_STEPS,
            max_replay_size=2**18 if _ON_CPU else 2**20,  # Each insert copies it; a CPU run needs no more.
            max_devices_per_host=1,
            seed=evaluator.seed,
            progress_fn=lambda steps, _: steps and evaluator.after_update(steps, latest["policy"]),
        )


if __name__ == "__main__":
    main()
