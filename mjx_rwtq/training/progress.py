"""What `train` reports: its progress after each chunk, and its result. This module does not import JAX."""

import signal
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from mjx_rwtq.runtime.console import format_with_error


@dataclass(frozen=True)
class Progress:
    """The argument of `train`'s callback. Returns are means over the seeds, and None until available.

    Attributes:
        steps: Environment steps of each seed, over all launches of the run.
        train_seconds: Training time over all launches, without start-up.
        steps_per_second: Throughput of the latest chunk, or of the whole run in the final report.
        seconds_left: Estimated time until `steps` or `max_seconds` is reached.
        fraction_done: Fraction of that budget that has been used.
        episode_return: Return of the latest training episodes, which include exploration noise.
        eval_return: Mean return of the latest evaluation.
        best_return: Mean evaluation return of the best policy.
        eval_stderr: Standard error of `eval_return`.
    """

    steps: int
    train_seconds: float
    steps_per_second: float
    seconds_left: float
    fraction_done: float
    episode_return: float | None
    eval_return: float | None
    best_return: float | None
    eval_stderr: float | None = None

    def __str__(self) -> str:
        returns = (
            ("return", self.episode_return, None),
            ("eval", self.eval_return, self.eval_stderr),
            ("best", self.best_return, None),
        )
        parts = [f"{self.steps:,} steps", f"{self.steps_per_second:,.0f}/s"]
        parts += [
            f"{name} {format_with_error(value, error)}" for name, value, error in returns if value is not None
        ]
        return "  ".join([*parts, f"{timedelta(seconds=round(self.seconds_left))} left"])


Callback = Callable[[Progress], object]


@dataclass(frozen=True)
class TrainResult:
    """The return value of `train`.

    Attributes:
        run: The run directory.
        task: The task's id.
        steps: Environment steps of each seed, over all launches of the run.
        updates: Gradient updates of each seed, over all launches.
        train_seconds: Training time over all launches, without start-up.
        startup_seconds: Start-up time of this launch, including compilation.
        physics: The physics backend that was used for training.
        physics_note: Why the fused kernel was not used and how the model was simplified, where they apply.
        best_return: Mean of `best_returns`.
        best_returns: Mean evaluation return of the best policy, by seed.
        best_stderrs: Standard errors of `best_returns`, by seed.
        stopped_by: "steps", "max_seconds", "target_return", "callback", or the name of a signal.
    """

    run: Path
    task: str
    steps: int
    updates: int
    train_seconds: float
    startup_seconds: float
    physics: str
    physics_note: str
    best_return: float | None
    best_returns: dict[int, float | None]
    best_stderrs: dict[int, float | None]
    stopped_by: str

    @property
    def stop_signal(self) -> signal.Signals | None:
        """The signal that stopped the run, if any."""
        return signal.Signals.__members__.get(self.stopped_by)


def get_exit_code(stopped_by: str) -> int:
    """Return the process exit code of a run that stopped without an error."""
    stop_signal = signal.Signals.__members__.get(stopped_by)
    return 128 + stop_signal if stop_signal else 0
