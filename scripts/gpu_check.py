"""Check the physics kernels, time each GPU optimization on and off, and train the paper's four tasks.

Each job is a process. Jobs compile in parallel as memory allows, and are then timed one at a time. Jobs that
miss the deadline are marked as timed out, and the table is still printed.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import jax
from benchmarks.common import TASKS, print_table
from filelock import BaseFileLock

from mjx_rwtq.runtime import hardware, machine, nvidia

TRAINING_SECONDS, TIMING_SECONDS = 30.0, 1.5
# GPU memory per job on a large card, mostly the stack that the driver reserves for a humanoid's kernel.
JOB_BYTES = 7 * 10**9

ResultRow = dict[str, Any]


class CheckJob(NamedTuple):
    task: str
    check: str
    disabled: str = ""


def acquire_gpu_lock(compile_lock: BaseFileLock, options: argparse.Namespace) -> BaseFileLock:
    """Wait for all jobs to compile, with a timeout in case one hangs; then take the GPU exclusively."""
    compile_lock.release()
    for path in options.directory.glob("*.compiling"):
        timeout = max(options.compile_deadline - time.monotonic(), 0)
        with contextlib.suppress(filelock.Timeout), filelock.FileLock(path, timeout=timeout):
            pass
    gpu_lock = filelock.FileLock(options.directory / "gpu.lock")
    gpu_lock.acquire()
    return gpu_lock


def get_median_rate(history: list[Any]) -> float:
    return statistics.median(progress.steps_per_second for progress in history[len(history) // 2 :])


def check_physics(
    job: CheckJob, compile_lock: BaseFileLock, options: argparse.Namespace
) -> Iterator[ResultRow]:
    """Measure the kernel's error and throughput on the original model."""
    from benchmarks import physics

    import mjx_rwtq

    envs = mjx_rwtq.make_vec(job.task, options.num_envs, "fused")
    errors = physics.measure_errors(job.task, envs)
    yield {"error p50/p99": f"{errors.median:.0e}/{errors.p99:.0e} {'ok' if errors.is_good else 'FAILED'}"}
    gpu_lock = acquire_gpu_lock(compile_lock, options)
    yield {"make_vec steps/s": physics.measure_env_throughput(envs, options.scale * TIMING_SECONDS / 3)}
    gpu_lock.release()


def check_training(
    job: CheckJob, compile_lock: BaseFileLock, options: argparse.Namespace
) -> Iterator[ResultRow]:
    import mjx_rwtq
    from mjx_rwtq.analysis import paper
    from mjx_rwtq.storage.metrics import read_rows

    target_return, run = (
        paper.get_published_returns("sac-rwtq", job.task[:-3])[0],
        options.directory / str(os.getpid()),
    )
    seconds = options.scale * (TIMING_SECONDS if job.disabled else TRAINING_SECONDS)
    gpu_locks, history = [], []

    def should_stop(progress: mjx_rwtq.Progress) -> bool:
        if not gpu_locks:  # The first chunk is one step long, so compilation has just finished.
            gpu_locks.append(acquire_gpu_lock(compile_lock, options))
            return False
        history.append(progress)
        elapsed = progress.train_seconds - history[0].train_seconds
        return elapsed >= seconds or (progress.best_return or 0) >= target_return

    result = mjx_rwtq.train(job.task, run=run, save_buffer=False, callback=should_stop, quiet=True)
    gpu_locks[0].release()
    window = options.scale * TIMING_SECONDS
    early_history = [entry for entry in history if entry.train_seconds - history[0].train_seconds <= window]
    label = f"first steps/s without {job.disabled}" if job.disabled else "first steps/s"
    yield {label: get_median_rate(early_history)}
    if job.disabled:
        return
    rows = [row for row in read_rows(run / "metrics.jsonl") if row.get("eval_return", 0) >= target_return]
    yield {
        "trained on": result.physics,
        "fallbacks": "".join(
            f"FAILED {name}: {reason}. " for name, reason in hardware.get_fallbacks().items()
        )
        or "none",
        "start-up s, in parallel": result.startup_seconds,
        "best return": result.best_return or "none yet",
        "paper's return at s": rows[0]["train_seconds"] - history[0].train_seconds if rows else "not reached",
        "steps/s": get_median_rate(history),
    }


def run_job(job: CheckJob, options: argparse.Namespace) -> None:
    with filelock.FileLock(options.directory / f"{os.getpid()}.compiling") as compile_lock:
        for row in (check_training if job.check == "train" else check_physics)(job, compile_lock, options):
            print(json.dumps(row), flush=True)


def launch_job(job: CheckJob, directory: str, deadline: float) -> ResultRow:
    command = [sys.executable, __file__, *sys.argv[1:], "--directory", directory, "--job", *job]
    command += ["--compile-deadline", str((time.monotonic() + deadline) / 2)]
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "MJX_RWTQ_WITHOUT": job.disabled}
    try:
        process = subprocess.run(
            command, stdout=subprocess.PIPE, env=environment, timeout=max(deadline - time.monotonic(), 0)
        )
        output, status = process.stdout, "FAILED" if process.returncode else ""
    except subprocess.TimeoutExpired as error:
        output, status = error.stdout or b"", "timed out"
    row = {name: value for line in output.splitlines() for name, value in json.loads(line).items()}
    return row | ({f"{job.check} {job.disabled}".strip(): status} if status else {})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=(*TASKS, "Ant-v5", "HumanoidStandup-v5"))
    parser.add_argument(
        "--timed", nargs="*", default=("Walker2d-v5", "Humanoid-v5"), help="tasks to time per optimization"
    )
    parser.add_argument("--num-envs", type=int, default=1024, help="for the physics check")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplier of the training times")
    parser.add_argument("--deadline", type=float, default=470, help="in seconds")
    parser.add_argument("--directory", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--compile-deadline", type=float, help=argparse.SUPPRESS)
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        run_job(CheckJob(*options.job), options)
        return 0

    start_time = time.monotonic()
    jobs = [CheckJob(task, "physics") for task in options.tasks]
    jobs += [CheckJob(task, "train") for task in options.tasks if task in TASKS]
    jobs += [
        CheckJob(task, "train", optimization)
        for task in options.tasks
        if task in options.timed
        for optimization in hardware.GPU_OPTIMIZATIONS
    ]
    rows: dict[str, ResultRow] = {task: {} for task in options.tasks}
    free_bytes = nvidia.get_free_bytes(0)
    worker_count = (
        machine.get_core_count()
        if free_bytes is None
        else min(machine.get_core_count(), max(free_bytes // JOB_BYTES, 1))
    )
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(worker_count) as pool:
        results = pool.map(lambda job: launch_job(job, directory, start_time + options.deadline), jobs)
        for job, row in zip(jobs, results, strict=True):
            rows[job.task] |= row

    print(
        f"{hardware.get_device().device_kind}, JAX {jax.__version__}, {time.monotonic() - start_time:.0f} s\n"
    )
    names = dict.fromkeys(name for row in rows.values() for name in row)
    print_table({"": name} | {task: row.get(name, "") for task, row in rows.items()} for name in names)
    text = json.dumps(rows)
    return int("FAILED" in text or "timed out" in text or ("not reached" in text and options.scale >= 1))


if __name__ == "__main__":
    sys.exit(main())
