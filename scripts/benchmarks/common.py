"""Helpers shared by the benchmarks: CLI calls, CPU pinning, throughput timing and tables."""

import json
import os
import queue
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

TASKS = ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Humanoid-v5")
CLI_COMMAND = (sys.executable, "-m", "mjx_rwtq")


def run_cli(*arguments: object, prefix: Sequence[str] = (), **options: Any) -> dict[str, Any]:
    """Run mjx-rwtq in a subprocess and return its JSON output. `options` go to `subprocess.run`."""
    process = subprocess.run(
        [*prefix, *CLI_COMMAND, *map(str, arguments), "--json"], stdout=subprocess.PIPE, check=True, **options
    )
    return json.loads(process.stdout)


def make_taskset_prefix(cores: list[int]) -> list[str]:
    return ["taskset", "--cpu-list", ",".join(map(str, cores))]


def map_on_cores(
    run_job: Callable[[Any, list[str]], Any], jobs: Iterable[Any], cores_per_job: int = 1
) -> list[Any]:
    """Call `run_job(job, taskset_prefix)` in parallel. The prefix pins a command to unused cores."""
    available_cores = sorted(os.sched_getaffinity(0))
    group_size = min(cores_per_job, len(available_cores))
    free_groups: queue.Queue[list[int]] = queue.Queue()
    for start in range(0, len(available_cores) - group_size + 1, group_size):
        free_groups.put(available_cores[start : start + group_size])

    def run_pinned(job: Any) -> Any:
        core_group = free_groups.get()
        try:
            return run_job(job, make_taskset_prefix(core_group))
        finally:
            free_groups.put(core_group)

    with ThreadPoolExecutor(free_groups.qsize()) as pool:
        return list(pool.map(run_pinned, jobs))


def print_table(rows: Iterable[Mapping[str, Any]]) -> None:
    """Print `rows` as a Markdown table."""
    rows = list(rows)
    columns = list(dict.fromkeys(name for row in rows for name in row))
    cells = [columns, *([_format_cell(row.get(name, "")) for name in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for line in cells:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)) + " |")


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        spec = ",.0f" if abs(value) >= 100 else ".1e" if 0 < abs(value) < 0.1 else ".3g"
        return format(value, spec)
    return f"{value:,}" if isinstance(value, int) else str(value)


def measure_throughput(
    step: Callable[[np.ndarray], object], space: Any, seconds: float, warmup_steps: int
) -> float:
    """Return steps/s under random actions from the batched `space`. Robots land during `warmup_steps`."""
    space.seed(0)
    actions = [space.sample() for _ in range(64)]
    for index in range(warmup_steps):
        step(actions[index % len(actions)])
    step_count, start_time = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start_time) < seconds:
        step(actions[step_count % len(actions)])
        step_count += 1
    return step_count * len(actions[0]) / elapsed
