"""Time the CLI and the Python API at small and large problem sizes."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import mjx_rwtq
from benchmarks.common import CLI_COMMAND, TASKS, print_table
from mjx_rwtq.config.identifiers import ALGORITHMS

Rows = Iterator[dict[str, Any]]
TASK = "HalfCheetah-v5"
NO_LOGGING = {"eval_every": "1B", "log_every": "1B", "eval_episodes": 1}
# A child process inherits its parent's peak memory, so a small intermediate process launches it.
_PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def to_flags(values: dict[str, Any]) -> list[str]:
    return [arg for name, value in values.items() for arg in (f"--{name.replace('_', '-')}", str(value))]


def measure_cli(*arguments: object) -> tuple[float, float]:
    """Run a CLI command and return its duration in seconds and its peak memory in MB."""
    start_time = time.monotonic()
    command = [sys.executable, "-c", _PEAK_MEMORY_SCRIPT, *CLI_COMMAND, *map(str, arguments)]
    kibibytes = int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return time.monotonic() - start_time, kibibytes * 1024 / 1e6


def time_call(call: Callable[..., object], *arguments: Any, **options: Any) -> float:
    start_time = time.monotonic()
    call(*arguments, **options)
    return time.monotonic() - start_time


def time_startup(directory: Path) -> Rows:
    """Measure the time from process launch to the first metrics row that follows an update."""
    for task in TASKS:
        row: dict[str, Any] = {"task": task}
        for cache_state in "cold", "warm":
            run, start_time = directory / f"{task}-{cache_state}", time.monotonic()
            command = [*CLI_COMMAND, "train", task, "--run", run, "--log-every", "1000", "--quiet"]
            environment = os.environ | {"MJX_RWTQ_CACHE": str(directory / task)}
            process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
            metrics = run / "metrics.jsonl"
            while not (metrics.exists() and "critic_loss" in metrics.read_text()):
                if process.poll() is not None:
                    raise subprocess.CalledProcessError(process.returncode, command)
                time.sleep(0.02)
            row[f"{cache_state} s"] = time.monotonic() - start_time
            process.kill()
            process.wait()
        yield row


def measure_training(run: Path, task: str = TASK, seconds: float = 3, **settings: Any) -> dict[str, float]:
    """Return the start-up time, and the steps/s after the warm-up."""
    samples: list[mjx_rwtq.Progress] = []

    def is_done(progress: mjx_rwtq.Progress) -> bool:
        if progress.steps > 60_000 or (settings.get("preset") == "paper" and progress.steps > 10_000):
            samples.append(progress)
        return len(samples) > 1 and progress.train_seconds - samples[0].train_seconds > seconds

    result = mjx_rwtq.train(
        task, run=run, steps="100M", callback=is_done, quiet=True, **NO_LOGGING, **settings
    )
    rate = (samples[-1].steps - samples[0].steps) / (samples[-1].train_seconds - samples[0].train_seconds)
    return {"start-up s": result.startup_seconds, "steps/s": rate}


def time_algorithms(directory: Path) -> Rows:
    for algo, algorithm in ALGORITHMS.items():
        task = "InvertedPendulumDiscrete-v0" if algorithm.family == "dqn" else TASK
        yield {"algo": algo} | measure_training(directory / algo, task, algo=algo)


def time_paper_preset(directory: Path) -> Rows:
    yield {"preset": "paper"} | measure_training(directory / "run", seconds=8, preset="paper")


def time_env_counts(directory: Path) -> Rows:
    for count in 16, 1024, 65_536:
        yield {"environments": count} | measure_training(directory / str(count), num_envs=count)


def time_buffers(directory: Path) -> Rows:
    """Fill the replay buffer without updates and save it; then resume for one step and save again."""
    for capacity in 100_000, 1_000_000, 10_000_000:
        run = directory / str(capacity)
        sizes = dict.fromkeys(("buffer_size", "warmup_steps", "steps"), capacity)
        _, save_mb = measure_cli(
            "train", TASK, "--run", run, "--quiet", *to_flags(sizes | NO_LOGGING | {"num_envs": 1000})
        )
        buffer_bytes = sum(path.stat().st_size for path in run.glob("checkpoints/*/buffer_0/*"))
        seconds, resume_mb = measure_cli("train", "--run", run, "--quiet", "--steps", capacity + 1)
        yield {
            "rows": capacity,
            "buffer MB": buffer_bytes / 1e6,
            "peak MB, saving": save_mb,
            "peak MB, resuming": resume_mb,
            "resume and save s": seconds,
        }


def time_commands(directory: Path) -> Rows:
    run = mjx_rwtq.train(
        TASK, run=directory / "run", steps="800k", eval_every="40k", eval_episodes=1, quiet=True
    ).run
    for count in 10, 100:
        for seed in range(count):
            copy = directory / str(count) / str(seed)
            shutil.copytree(run, copy, ignore=shutil.ignore_patterns("buffer_*"))
            config = copy / "config.toml"
            config.write_text(config.read_text().replace("seed = 0", f"seed = {seed}"))
    calls: list[tuple[str, Callable[..., object], Path, dict[str, Any]]] = [
        ("export", mjx_rwtq.export, run, {"output": directory / "policy.npz"}),
        ("export", mjx_rwtq.export, run, {"output": directory / "policy.onnx"}),
        *(("eval", mjx_rwtq.evaluate, run, {"episodes": count}) for count in (10, 100)),
        *(("bias", mjx_rwtq.bias, run, {"states": count}) for count in (512, 4096)),
        *(
            ("report", mjx_rwtq.report, directory / runs, {"output": directory / "report"})
            for runs in ("10", "100")
        ),
    ]
    for name, function, source, options in calls:
        seconds, memory = measure_cli(name, source, *to_flags(options))
        yield {
            "call": " ".join([name, source.name, *to_flags(options)]).replace(f"{directory}/", ""),
            "command s": seconds,
            "peak MB": memory,
            "API s": time_call(function, source, **options),
        }


def main() -> None:
    parts = {
        "start": time_startup,
        "paper": time_paper_preset,
        "algorithms": time_algorithms,
        "environments": time_env_counts,
        "buffers": time_buffers,
        "commands": time_commands,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=parts, choices=parts)
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as directory:
            print_table(parts[name](Path(directory)))
        print(flush=True)


if __name__ == "__main__":
    main()
