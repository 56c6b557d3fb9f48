"""Evaluators that time a trainer, write its learning curve and exit. Their clocks pause while evaluating."""

import json
import os
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import psutil

from mjx_rwtq.evaluation.evaluator import AdaptiveEvaluator, GymnasiumEvaluator, make_evaluator
from mjx_rwtq.training.recorder import FIRST_EPISODE_SEED
from mjx_rwtq.user_code.source import TaskSource

_EVALUATION_COUNT, _EPISODE_COUNT = 12, 10
_MAX_FALL_RATE = 0.05
_SCREENING_EPISODES, _CONFIRMATION_EPISODES = 10, 40


class TrackingEvaluator:
    """Exits once the policy tracks velocity commands in C MuJoCo, or on timeout. Times from process launch.

    Command line: TASK SEED SECONDS MAX_VELOCITY_ERROR RESULT.json.
    """

    def __init__(self) -> None:
        self.task, self.seed = sys.argv[1], int(sys.argv[2])
        self._time_limit, self._max_error = float(sys.argv[3]), float(sys.argv[4])
        self.result_path = Path(sys.argv[5])
        self._start_time = psutil.Process().create_time()
        self._curve: list[dict[str, float]] = []
        self._evaluator: Any = None

    def evaluate_policy(
        self, steps: int, policy: Callable[[Any], Any], metrics: Mapping[str, float] | None = None
    ) -> None:
        """Evaluate `policy`. `metrics` from the trainer's own evaluation are confirmed on new episodes."""
        seconds = time.time() - self._start_time
        metrics = metrics or self._compute_metrics(policy, _SCREENING_EPISODES, seed=2 * steps)
        if self._meets_target(metrics):
            metrics = self._compute_metrics(policy, _CONFIRMATION_EPISODES, seed=2 * steps + 1)
        self._curve.append({"seconds": seconds, "steps": steps, **metrics})
        if self._meets_target(metrics) or seconds > self._time_limit:
            result = {"is_met": self._meets_target(metrics), "curve": self._curve}
            self.result_path.write_text(json.dumps(result))
            os._exit(0)  # Exit immediately, or mjx-rwtq would save its replay buffer first.
        self._start_time = time.time() - seconds

    def _meets_target(self, metrics: Mapping[str, float]) -> bool:
        return metrics["velocity_error"] < self._max_error and metrics["fall_rate"] <= _MAX_FALL_RATE

    def _compute_metrics(self, policy: Callable[[Any], Any], episodes: int, seed: int) -> dict[str, float]:
        if not self._evaluator:
            self._evaluator = make_evaluator(TaskSource.from_name(self.task), _SCREENING_EPISODES, 0)
        first, *others = (
            self._evaluator.evaluate(policy, seed * episodes + index)
            for index in range(episodes // _SCREENING_EPISODES)
        )
        return sum(others, first).metrics


def reevaluate_policy(task: str, policy: Callable[[Any], Any], steps: int) -> float:
    """Return the mean return of 20 or more unused episodes. A target counts only if this reaches it too."""
    evaluator = GymnasiumEvaluator(task, 2 * _EPISODE_COUNT, first_seed=2 * FIRST_EPISODE_SEED + 1000 * steps)
    return AdaptiveEvaluator(evaluator, policy).evaluate_to_precision().mean_return


class ReturnEvaluator:
    """Records returns, timed from the end of compilation. Command line: TASK SEED SECONDS RESULT.json."""

    def __init__(self) -> None:
        self.task, self.seed, self._time_limit = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
        self._evaluator = GymnasiumEvaluator(self.task, _EPISODE_COUNT, FIRST_EPISODE_SEED)
        self._curve: list[dict[str, float]] = []
        self._startup_seconds = self._start_time = 0.0

    def after_update(self, steps: int, policy: Callable[[Any], Any]) -> None:
        """Evaluate `policy` if an evaluation is due, and exit at the time limit."""
        if not self._start_time:
            self._startup_seconds = time.time() - psutil.Process().create_time()
            self._start_time = time.monotonic()
        seconds = time.monotonic() - self._start_time
        if seconds < self._time_limit * (len(self._curve) + 1) / _EVALUATION_COUNT:
            return
        point = {"seconds": seconds, "steps": steps, "return": self._evaluator.evaluate(policy).mean_return}
        self._curve.append(point | {"again": reevaluate_policy(self.task, policy, steps)})
        if seconds >= self._time_limit:
            Path(sys.argv[4]).write_text(json.dumps({"startup": self._startup_seconds, "curve": self._curve}))
            sys.exit()
        self._start_time = time.monotonic() - seconds
