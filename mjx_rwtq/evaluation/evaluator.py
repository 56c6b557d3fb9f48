"""Evaluates a policy on complete episodes. Gymnasium's tasks are evaluated in Gymnasium, on C MuJoCo."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, cast

import gymnasium
import numpy as np

import rwtq_envs
from mjx_rwtq.policy.policy import PolicyLike
from mjx_rwtq.runtime.mujoco_state import has_diverged
from mjx_rwtq.user_code.source import TaskOptions, TaskSource
from rwtq_envs.mujoco_warnings import filter_model_warnings

if TYPE_CHECKING:
    from mjx_rwtq.sim.backends.batching import Backend

PolicyFunction = Callable[[np.ndarray], Any]

_MAX_GYMNASIUM_ENVS = 16  # The environments that share one batched call of the policy.
# Standard errors relative to the return: for a point of a learning curve, and for a result that decides.
_COARSE_RELATIVE_ERROR, _FINE_RELATIVE_ERROR = 0.1, 0.05
_TARGET_Z_SCORE = 2  # The standard errors that separate a return from the target return.
_BEST_Z_SCORE = 4  # Likewise from a run's best return, which as a maximum is biased upward.
_MAX_BATCHES = 50
# Step budgets, multiplied by the batch size: ten and three batches of 1,000-step episodes.
_MAX_STEPS, _MAX_COARSE_STEPS = 10_000, 3_000


@dataclass(frozen=True)
class EvaluationResult:
    """Per-episode statistics. Adding two results concatenates their episodes."""

    returns: list[float]
    lengths: list[int]
    measures: dict[str, list[float]] = field(default_factory=dict)  # The task's metrics, per episode.
    diverged_episodes: int = 0

    def __add__(self, other: "EvaluationResult") -> "EvaluationResult":
        measures = {name: self.measures.get(name, []) + values for name, values in other.measures.items()}
        returns, lengths = self.returns + other.returns, self.lengths + other.lengths
        return EvaluationResult(returns, lengths, measures, self.diverged_episodes + other.diverged_episodes)

    @property
    def metrics(self) -> dict[str, float]:
        return {name: float(np.mean(values)) for name, values in self.measures.items()}

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    @property
    def std_return(self) -> float:
        return float(np.std(self.returns))

    @property
    def stderr_return(self) -> float | None:
        """The standard error of the mean, or None for a single episode."""
        return self.std_return / (len(self.returns) - 1) ** 0.5 if len(self.returns) > 1 else None

    def to_dict(self) -> dict[str, Any]:
        return {
            "mean_return": self.mean_return,
            "stderr_return": self.stderr_return,
            "std_return": self.std_return,
            "min_return": min(self.returns),
            "max_return": max(self.returns),
            "mean_length": float(np.mean(self.lengths)),
            "episodes": len(self.returns),
            "diverged_episodes": self.diverged_episodes,
            "metrics": self.metrics,
            "returns": self.returns,
            "lengths": self.lengths,
        }


def make_gymnasium_env(task: str, **options: Any) -> gymnasium.Env[Any, Any]:
    """Create Gymnasium's own implementation of the built-in `task`."""
    entry = rwtq_envs.CATALOG[task]
    # Convert these as the task does: Gymnasium fails on a `frame_skip` of 2.0.
    options |= {name: int(options[name]) for name in options.keys() & {"frame_skip", "max_episode_steps"}}
    with filter_model_warnings():
        # Given an ID instead of a spec, Gymnasium warns that a deliberately chosen version is out of date.
        env = gymnasium.make(gymnasium.spec(entry.based_on or task), disable_env_checker=True, **options)
    if not entry.levels:
        return env
    action_space = gymnasium.spaces.Discrete(len(entry.levels))
    return gymnasium.wrappers.TransformAction(env, lambda k: np.array([entry.levels[k]]), action_space)


class SequentialVectorEnv:
    """A vector environment without autoreset: it stops stepping an environment when its episode ends."""

    def __init__(self, envs: list[gymnasium.Env[Any, Any]]) -> None:
        self._envs = envs

    @property
    def max_episode_steps(self) -> int:
        return self._envs[0].get_wrapper_attr("_max_episode_steps")

    def reset(self, seed: int | None) -> tuple[np.ndarray, None]:
        resets = (env.reset(seed=None if seed is None else seed + k) for k, env in enumerate(self._envs))
        self._observations = np.array([observation for observation, _ in resets])
        self._done = np.zeros(len(self._envs), bool)
        return self._observations, None

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        rewards, diverged = np.zeros(len(self._envs)), np.zeros(len(self._envs), bool)
        for index in np.flatnonzero(~self._done):
            observation, reward, terminated, truncated, _ = self._envs[index].step(actions[index])
            diverged[index] = has_diverged(cast("Any", self._envs[index].unwrapped).data)
            if not diverged[index]:
                self._observations[index], rewards[index] = observation, reward
            self._done[index] = terminated or truncated or diverged[index]
        return self._observations, rewards, self._done, False, {"diverged": diverged}


class EpisodeTotals:
    """Accumulates each environment's first episode, for evaluation, videos and the viewer.

    Using the first episodes to finish instead would bias the result toward short episodes.
    """

    def __init__(self, num_envs: int) -> None:
        self.returns, self.lengths = np.zeros(num_envs), np.zeros(num_envs, int)
        self.is_running, self.has_diverged = np.ones(num_envs, bool), np.zeros(num_envs, bool)
        # The last value of a boolean measure, and the mean of any other.
        self.measures: dict[str, np.ndarray] = {}
        self.min_reward = 0.0  # Over all steps of all these episodes, and at most 0.

    def add_step(self, reward: np.ndarray, done: np.ndarray, info: dict[str, Any]) -> None:
        self.returns += np.where(self.is_running, reward, 0)
        self.lengths += self.is_running
        self.has_diverged |= self.is_running & info.get("diverged", False)
        is_valid = self.is_running & ~self.has_diverged
        self.min_reward = min(self.min_reward, float(np.where(is_valid, reward, 0).min()))
        for key, value in info.items():
            if (name := key.removeprefix("measure_")) != key:
                previous = self.measures.get(name, np.zeros_like(self.returns))
                updated = value if value.dtype == bool else previous + (value - previous) / self.lengths
                self.measures[name] = np.where(is_valid, updated, previous)
        self.is_running &= ~done


def run_episodes(policy: PolicyFunction, envs: Any, seed: int | None) -> Iterator[EpisodeTotals]:
    """Run each environment's first episode, and yield the same totals after the reset and after each step."""
    observations, _ = envs.reset(seed=seed)
    yield (totals := EpisodeTotals(len(observations)))
    while totals.is_running.any():
        observations, reward, terminated, truncated, info = envs.step(policy(observations))
        totals.add_step(reward, terminated | truncated, info)
        yield totals


def evaluate_vector_env(policy: PolicyFunction, envs: Any, seed: int | None) -> EvaluationResult:
    """Evaluate `policy` on one episode of each environment.

    A diverged episode has no valid return. It gets the minimum reward for every step up to the time limit,
    so it can neither avoid costs nor keep the rewards that the instability produced.
    """
    *_, totals = run_episodes(policy, envs, seed)
    if diverged_count := int(totals.has_diverged.sum()):
        # A policy that diverges early has seen few rewards, or none. Zero actions give an independent sample.
        *_, baseline = run_episodes(lambda observations: np.zeros_like(policy(observations)), envs, seed)
        min_reward = min(totals.min_reward, baseline.min_reward)
        totals.returns[totals.has_diverged] = envs.max_episode_steps * min_reward
    measures = {name: values.tolist() for name, values in totals.measures.items()}
    return EvaluationResult(totals.returns.tolist(), totals.lengths.tolist(), measures, diverged_count)


class Evaluator(Protocol):
    episodes: int  # Per batch.

    def evaluate(self, policy: PolicyLike, seed_offset: int = 0) -> EvaluationResult:
        """Run one batch of episodes, whose initial states are determined by `seed_offset`."""


class GymnasiumEvaluator:
    """An `Evaluator` whose episode `k` starts from `env.reset(seed=first_seed + seed_offset + k)`."""

    def __init__(self, task: str, episodes: int, first_seed: int, options: TaskOptions | None = None) -> None:
        num_envs = min(episodes, _MAX_GYMNASIUM_ENVS)
        self._envs = [make_gymnasium_env(task, **options or {}) for _ in range(num_envs)]
        self.episodes, self._first_seed = episodes, first_seed

    def evaluate(self, policy: PolicyLike, seed_offset: int = 0) -> EvaluationResult:
        result = EvaluationResult([], [])
        for first_episode in range(0, self.episodes, len(self._envs)):
            envs = SequentialVectorEnv(self._envs[: self.episodes - first_episode])
            result += evaluate_vector_env(policy, envs, self._first_seed + seed_offset + first_episode)
        return result


class VectorEvaluator:
    """An `Evaluator` that runs one episode in each environment of `envs`."""

    def __init__(self, envs: gymnasium.vector.VectorEnv, seed: int) -> None:
        self.episodes, self._envs, self._seed = envs.num_envs, envs, seed

    def evaluate(self, policy: PolicyLike, seed_offset: int = 0) -> EvaluationResult:
        return evaluate_vector_env(policy, self._envs, self._seed + seed_offset)


def make_evaluator(
    source: TaskSource, episodes: int, first_seed: int, compiled_backend: "Backend | None" = None
) -> Evaluator:
    """Create the task's evaluator, which reuses `compiled_backend` if that avoids a compilation."""
    if source.is_gymnasium_task:
        return GymnasiumEvaluator(source.id, episodes, first_seed, source.options)
    # This imports JAX, which Gymnasium's tasks do not need.
    from mjx_rwtq.sim.wrappers.evaluation_env import make_evaluation_env

    return VectorEvaluator(make_evaluation_env(source.task, episodes, compiled_backend), first_seed)


class AdaptiveEvaluator:
    """Evaluates one policy on batches of new episodes until a stopping rule holds.

    The rules depend on the episodes and never on wall-clock time, so the results are reproducible.
    """

    def __init__(self, evaluator: Evaluator, policy: PolicyLike, seed_offset: int = 0) -> None:
        self._evaluator, self._policy, self._seed_offset = evaluator, policy, seed_offset

    def evaluate_to_precision(self) -> EvaluationResult:
        """Evaluate until the relative standard error is at most `_FINE_RELATIVE_ERROR`."""

        def should_stop(result: EvaluationResult) -> bool:
            max_stderr = _FINE_RELATIVE_ERROR * abs(result.mean_return)
            return not self._is_variance_unknown(result) and _compute_stderr(result) <= max_stderr

        return self._evaluate_until(should_stop)

    def evaluate_for_best(self, best_return: float | None, min_std: float) -> EvaluationResult:
        """Evaluate coarsely, or precisely if noise could explain a result above the run's `best_return`.

        `min_std` is a lower bound on the returns' standard deviation, from the run's previous evaluation.
        """

        def should_stop(result: EvaluationResult) -> bool:
            stderr = _compute_stderr(result, min_std)
            scale = max(abs(result.mean_return), abs(best_return or 0))
            improvement = math.inf if best_return is None else result.mean_return - best_return
            if improvement > 0 and self._is_variance_unknown(result):
                return False
            if 0 < improvement < _BEST_Z_SCORE * stderr:
                return stderr <= _FINE_RELATIVE_ERROR * scale
            # A batch may run as long as its longest episode, and a robot's step takes a millisecond.
            steps = max(result.lengths) * len(result.lengths)
            is_over_budget = steps >= _MAX_COARSE_STEPS * self._evaluator.episodes
            return stderr <= _COARSE_RELATIVE_ERROR * scale or is_over_budget

        return self._evaluate_until(should_stop)

    def evaluate_against_target(self, target: float) -> EvaluationResult:
        """Evaluate two or more batches, until the mean return is significantly above or below `target`."""
        return self._evaluate_until(
            lambda result: abs(result.mean_return - target) >= _TARGET_Z_SCORE * _compute_stderr(result),
            min_batches=2,
        )

    def _is_variance_unknown(self, result: EvaluationResult) -> bool:
        """Return whether the returns are few and equal, which binary outcomes can produce by chance."""
        return result.std_return == 0 and len(result.returns) < 3 * self._evaluator.episodes

    def _evaluate_until(
        self, should_stop: Callable[[EvaluationResult], bool], min_batches: int = 1
    ) -> EvaluationResult:
        result, batch_size = EvaluationResult([], []), self._evaluator.episodes
        # A small batch size is a request for a cheap evaluation, so it also limits the batch count.
        for batch_count in range(1, min(5 * batch_size, _MAX_BATCHES) + 1):
            result += self._evaluator.evaluate(self._policy, self._seed_offset)
            self._seed_offset += batch_size
            is_over_budget = sum(result.lengths) >= _MAX_STEPS * batch_size
            has_no_stderr = len(result.returns) == 1
            if batch_count >= min_batches and (is_over_budget or has_no_stderr or should_stop(result)):
                break
        return result


def _compute_stderr(result: EvaluationResult, min_std: float = 0.0) -> float:
    return max(result.stderr_return or 0.0, min_std / math.sqrt(len(result.returns)))
