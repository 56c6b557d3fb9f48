"""mjx-rwtq with default settings, for `race.py`. Its time includes evaluation, logging and checkpointing."""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import mjx_rwtq
from benchmarks.baselines.evaluators import reevaluate_policy
from mjx_rwtq.training.recorder import Recorder


def main() -> None:
    task, seed, seconds, result_path = sys.argv[1:]
    evaluations, record = [], Recorder.record

    def record_and_queue(recorder: Recorder, row: dict[str, Any], policy: Any) -> None:
        record(recorder, row, policy)
        if policy is not None:
            evaluations.append((recorder.log.rows[-1], policy))

    with tempfile.TemporaryDirectory() as run, mock.patch.object(Recorder, "record", record_and_queue):
        training = mjx_rwtq.train(task, seed=seed, max_seconds=seconds, run=run, quiet=True)
        best_path = shutil.copy(Path(run, "best.npz"), Path(result_path).with_suffix(".npz"))
    curve = [
        {
            "seconds": row["train_seconds"],
            "steps": row["steps"],
            "return": row["eval_return"],
            "again": reevaluate_policy(task, policy, row["steps"]),
        }
        for row, policy in evaluations
    ]
    best_return = mjx_rwtq.evaluate(best_path, episodes=20)["mean_return"]
    result = {"startup": training.startup_seconds, "curve": curve, "kept": best_return}
    Path(result_path).write_text(json.dumps(result))


if __name__ == "__main__":
    main()
