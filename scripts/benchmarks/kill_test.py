"""Kill a run at seeded random times, and compare its final state with that of an uninterrupted run."""

import argparse
import random
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.common import CLI_COMMAND, run_cli
from mjx_rwtq.storage.checkpoints import CheckpointStore
from mjx_rwtq.storage.metrics import read_rows
from mjx_rwtq.storage.run_directory import list_checkpoint_steps

# A small run that checkpoints continuously, with a replay buffer that wraps around many times.
SETTINGS = shlex.split(
    "Hopper-v5 --num-envs 32 --update-ratio 0.0625 --batch-size 64 --actor-layers 32,32 "
    "--critic-layers 32,32 --buffer-size 20k --warmup-steps 1k --log-every 1k "
    "--eval-every 10k --eval-episodes 1 --checkpoint-seconds 0.1"
)
STARTUP_KILL_FRACTION = 0.2  # The fraction of kills that occur before training starts.


def start_and_kill(run: Path, rng: random.Random, startup_seconds: float) -> None:
    arguments = [*CLI_COMMAND, "train", *SETTINGS, "--steps", "1B", "--run", str(run)]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        if rng.random() < STARTUP_KILL_FRACTION:
            time.sleep(rng.uniform(0, startup_seconds))
        else:
            for line in process.stderr:
                assert "damaged" not in line, line
                if "left" in line:  # The first progress line.
                    break
            time.sleep(rng.uniform(0, 1))
        assert process.poll() is None, process.stderr.read()
        process.kill()


def find_differences(run: Path, reference: Path) -> list[str]:
    actual, expected = (
        CheckpointStore(path / "checkpoints").load_latest().groups for path in (run, reference)
    )
    mismatches = [
        name
        for group in expected
        for name in expected[group]
        if not np.array_equal(actual[group][name], expected[group][name])
    ]
    logs = [
        [row | {"train_seconds": 0} for row in read_rows(path / "metrics.jsonl")] for path in (run, reference)
    ]
    mismatches += ["metrics.jsonl"] * (logs[0] != logs[1])
    for name in "best.npz", "last.npz":
        with np.load(run / name) as actual_policy, np.load(reference / name) as expected_policy:
            if not all(np.array_equal(actual_policy[key], expected_policy[key]) for key in expected_policy):
                mismatches.append(name)
    return mismatches


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)

    with tempfile.TemporaryDirectory() as directory:
        killed, reference = Path(directory, "killed"), Path(directory, "uninterrupted")
        trial = run_cli("train", *SETTINGS, "--steps", "1k", "--run", Path(directory, "trial"), "--quiet")
        saved_step, partial_saves = 0, 0
        for kill_index in range(1, options.kills + 1):
            start_and_kill(killed, rng, trial["startup_seconds"])
            latest_step = max(list_checkpoint_steps(killed / "checkpoints"), default=0)
            assert latest_step >= saved_step, "a checkpoint was lost"
            saved_step, partial_saves = latest_step, partial_saves + any(killed.glob("checkpoints/.*"))
            print(f"kill {kill_index}: the latest checkpoint is at step {saved_step:,}", file=sys.stderr)
        total_steps = saved_step + 100_000
        for run in killed, reference:
            run_cli("train", *SETTINGS, "--steps", total_steps, "--run", run, "--quiet")
        mismatches = find_differences(killed, reference)
    print(f"{options.kills} kills, {partial_saves} during a save, over {total_steps:,} steps.")
    print(f"Differences from the uninterrupted run: {', '.join(mismatches) or 'none'}.")
    return bool(mismatches)


if __name__ == "__main__":
    sys.exit(main())
