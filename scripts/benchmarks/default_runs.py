"""Train each task with the default settings, export the policy, and evaluate it in Gymnasium."""

import argparse
import time
from pathlib import Path

from benchmarks.common import print_table, run_cli


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("checkpoints/defaults"))
    options = parser.parse_args()

    rows = []
    for task in options.tasks:
        run, start_time = options.output / task, time.monotonic()
        training = run_cli("train", task, "--run", run, "--seed", options.seed)
        run_cli("export", run, "--output", run.with_suffix(".npz"))
        total_seconds = time.monotonic() - start_time
        evaluation = run_cli("eval", run.with_suffix(".npz"), "--episodes", 20)
        row = {
            "task": task,
            "steps": training["steps"],
            "start-up s": training["startup_seconds"],
            "training s": training["train_seconds"],
            "total s": total_seconds,
            "return": evaluation["mean_return"],
            "std": evaluation["std_return"],
        }
        print_table([row])
        rows.append(row)
    print()
    print_table(rows)


if __name__ == "__main__":
    main()
