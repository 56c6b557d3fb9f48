"""Measure one seed's steps/s on one core, on all cores, and on all while another process occupies one."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import make_taskset_prefix, print_table, run_cli
from mjx_rwtq.storage.metrics import read_rows


def measure_training_throughput(task: str, steps: int, cores: list[int]) -> float:
    """Return steps/s from the first metrics row (after warm-up) to the last, the only one evaluated."""
    with tempfile.TemporaryDirectory() as run:
        settings = "--steps", steps, "--eval-every", 2 * steps, "--eval-episodes", 1, "--no-save-buffer"
        run_cli("train", task, "--run", run, "--quiet", *settings, prefix=make_taskset_prefix(cores))
        first, *_, last = read_rows(Path(run, "metrics.jsonl"))
    return (last["steps"] - first["steps"]) / (last["train_seconds"] - first["train_seconds"])


@contextlib.contextmanager
def occupy_core(core: int) -> Iterator[None]:
    with subprocess.Popen(
        [*make_taskset_prefix([core]), sys.executable, "-c", "while True: pass"]
    ) as process:
        try:
            yield
        finally:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=["Walker2d-v5", "HalfCheetah-v5"])
    parser.add_argument("--steps", type=int, default=300_000)
    options = parser.parse_args()

    cores, rows = sorted(os.sched_getaffinity(0)), []
    for task in options.tasks:
        single = measure_training_throughput(task, options.steps, cores[:1])
        parallel = measure_training_throughput(task, options.steps, cores)
        with occupy_core(cores[-1]):
            contended = measure_training_throughput(task, options.steps, cores)
        row = {"task": task, "one core": single, "all cores": parallel, "speedup": parallel / single}
        rows.append(row | {"one core busy": contended})
    print_table(rows)


if __name__ == "__main__":
    main()
