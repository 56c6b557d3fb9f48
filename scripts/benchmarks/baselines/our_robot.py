"""mjx-rwtq with default settings, for `robot_race.py`. Its time includes its own evaluations."""

from typing import Any
from unittest import mock

import mjx_rwtq
from benchmarks.baselines.evaluators import TrackingEvaluator
from mjx_rwtq.training.recorder import Recorder


def main() -> None:
    evaluator, record, pending = TrackingEvaluator(), Recorder.record, []

    def record_and_queue(recorder: Recorder, row: dict[str, Any], policy: Any) -> None:
        record(recorder, row, policy)
        if policy is not None:
            names = "velocity_error", "fall_rate"
            metrics = {name: recorder.get_latest_metric(f"eval_measure_{name}") for name in names}
            pending.append((row["steps"], policy, metrics))

    def evaluate_pending(_: Any) -> None:
        """Evaluate the queued policies. Training pauses during a callback."""
        while pending:
            evaluator.evaluate_policy(*pending.pop(0))

    with mock.patch.object(Recorder, "record", record_and_queue):
        run = evaluator.result_path.with_suffix("")
        mjx_rwtq.train(
            evaluator.task, seed=evaluator.seed, run=run, steps="1000M", callback=evaluate_pending, quiet=True
        )


if __name__ == "__main__":
    main()
