"""Compare one step of a vector environment with Gymnasium's, from states recorded in Gymnasium."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from mjx_rwtq.evaluation.evaluator import SequentialVectorEnv, evaluate_vector_env
from mjx_rwtq.sim.wrappers.vector_env import MjxVectorEnv

_STRIDE = 5  # Steps between sampled states, so that the samples reach the ends of long episodes.


class ReferenceSteps(NamedTuple):
    """States, actions, and the results of Gymnasium's `set_state` followed by `step`."""

    qpos: np.ndarray
    qvel: np.ndarray
    action: np.ndarray
    observation: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray


class ParityErrors(NamedTuple):
    """Percentiles over states of the largest error in a step's observation and reward."""

    median: float
    p99: float
    termination_mismatches: int

    @property
    def is_good(self) -> bool:
        return self.median < 1e-4 and self.p99 < 1e-2 and self.termination_mismatches == 0


def record_reference_steps(
    env: gymnasium.Env[Any, Any], count: int, policy: Callable[[np.ndarray], Any] | None = None
) -> ReferenceSteps:
    """Record `count` steps under `policy`, or under random actions if it is None."""
    simulator: Any = env.unwrapped
    env.action_space.seed(0)
    states: list[tuple[Any, ...]] = []

    def act(observations: np.ndarray) -> list[Any]:
        action = policy(observations[0]) if policy else env.action_space.sample()
        states.append((np.float32(simulator.data.qpos), np.float32(simulator.data.qvel), action))
        return [action]

    while len(states) < count * _STRIDE:
        evaluate_vector_env(act, SequentialVectorEnv([env]), seed=None if states else 0)

    def step_from(qpos: np.ndarray, qvel: np.ndarray, action: np.ndarray) -> tuple[Any, ...]:
        env.reset()
        simulator.set_state(qpos, qvel)
        return qpos, qvel, action, *env.step(action)[:3]

    sampled = states[: count * _STRIDE : _STRIDE]
    return ReferenceSteps(*map(np.array, zip(*(step_from(*state) for state in sampled), strict=True)))


def compute_errors(envs: MjxVectorEnv, reference: ReferenceSteps, force_count: int = 0) -> ParityErrors:
    """Compare one step. Errors in the last `force_count` observations are relative to their maximum, or 1."""
    envs.reset(seed=0)
    envs.set_state(reference.qpos, reference.qvel)
    observation, reward, terminated, _, _ = envs.step(reference.action)
    errors = abs(observation - reference.observation)
    if force_count:
        errors[:, -force_count:] /= (
            abs(reference.observation[:, -force_count:]).max(axis=1, keepdims=True).clip(1)
        )
    max_errors = np.maximum(errors.max(axis=1), abs(reward - reference.reward))
    median, p99 = np.percentile(max_errors, [50, 99]).tolist()
    return ParityErrors(median, p99, int((terminated != reference.terminated).sum()))


def count_force_observations(task: str) -> int:
    counts = {"Humanoid-v5": 17 + 13 * 6, "HumanoidStandup-v5": 17 + 13 * 6, "Humanoid-v4": 23 + 14 * 6}
    return counts.get(task, 0)
