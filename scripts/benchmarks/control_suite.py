"""Train MuJoCo Playground's 23 control tasks with default hyperparameters and evaluate the final policies.

Each run uses one core. Reusing --output skips finished runs, or extends them to a larger --steps.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

from benchmarks.common import map_on_cores, print_table, run_cli

# REPPO's published mean returns, from results/ in github.com/cvoelcker/reppo.
REPPO_RETURNS = {
    "AcrobotSwingup": 402,
    "AcrobotSwingupSparse": 71,
    "BallInCup": 769,
    "CartpoleBalance": 996,
    "CartpoleBalanceSparse": 986,
    "CartpoleSwingup": 862,
    "CartpoleSwingupSparse": 746,
    "CheetahRun": 931,
    "FingerSpin": 783,
    "FingerTurnEasy": 943,
    "FingerTurnHard": 922,
    "FishSwim": 593,
    "HopperHop": 188,
    "HopperStand": 624,
    "HumanoidRun": 660,
    "HumanoidStand": 746,
    "HumanoidWalk": 902,
    "PendulumSwingup": 289,
    "ReacherEasy": 977,
    "ReacherHard": 973,
    "WalkerRun": 896,
    "WalkerStand": 987,
    "WalkerWalk": 979,
}
TUNING_TASKS = (
    *("AcrobotSwingup", "CartpoleSwingupSparse", "FingerTurnHard", "FishSwim"),
    *("HopperHop", "HumanoidWalk", "PendulumSwingup", "WalkerRun"),
)
EPISODE_COUNT = 100


def train_and_evaluate(
    task: str, taskset_prefix: list[str], options: argparse.Namespace, train_flags: list[str]
) -> dict[str, Any]:
    """Evaluate the final policy, because selecting the best one would use extra environment steps."""
    run = options.output / f"{task}-{options.seed}"
    settings = "--seed", options.seed, "--steps", options.steps, *train_flags
    training = run_cli(
        "train", f"playground:{task}", "--run", run, "--quiet", *settings, prefix=taskset_prefix
    )
    evaluation = run_cli("eval", run, "--which", "last", "--episodes", EPISODE_COUNT, prefix=taskset_prefix)
    row = {
        "task": task,
        "tuned on": "yes" * (task in TUNING_TASKS),
        "training s": training["train_seconds"],
        "return": evaluation["mean_return"],
        "standard error": evaluation["stderr_return"],
        "REPPO": REPPO_RETURNS[task],
    }
    print_table([row])
    return row


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags are passed to train.", allow_abbrev=False
    )
    parser.add_argument("--tasks", nargs="+", default=REPPO_RETURNS, choices=REPPO_RETURNS, metavar="TASK")
    parser.add_argument("--seed", type=int, default=303, help="tuning used lower seeds")
    parser.add_argument("--steps", default="10M")
    parser.add_argument("--output", type=Path, default=Path("checkpoints/control-suite"))
    options, train_flags = parser.parse_known_args()

    rows = map_on_cores(
        lambda task, taskset_prefix: train_and_evaluate(task, taskset_prefix, options, train_flags),
        options.tasks,
    )
    groups = {
        "mean of tuning tasks": [row for row in rows if row["tuned on"]],
        "mean of held-out tasks": [row for row in rows if not row["tuned on"]],
        "mean of all": rows,
    }
    means = [
        {"task": name}
        | {column: statistics.fmean(row[column] for row in group) for column in ("return", "REPPO")}
        for name, group in groups.items()
        if group
    ]
    print()
    print_table(rows + means)


if __name__ == "__main__":
    main()
