"""Compare the time to a target return with Brax's or SBX's SAC, for the tables of docs/performance.md.

Each run is a process on dedicated cores that writes a result file. Reuse --output to resume the benchmark.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.common import TASKS, map_on_cores, print_table
from mjx_rwtq.analysis import paper

DISPLAY_NAMES = {"ours": "mjx-rwtq", "brax_sac": "Brax", "sbx_sac": "SBX"}
BASELINES = "brax_sac", "sbx_sac"
FIRST_SEED = 306  # The default hyperparameters were tuned on lower seeds.
TARGET_MARGIN = 0.1  # A baseline's target is this fraction below its best return.

RunResult = dict[str, Any]
TaskResults = dict[str, list[RunResult]]  # The runs of one task, by trainer.


def run_trainers(options: argparse.Namespace) -> dict[str, TaskResults]:
    def run_job(job: tuple[str, str, int], taskset_prefix: list[str]) -> RunResult:
        task, trainer, seed = job
        result_path = options.output.absolute() / f"{trainer}-{task}-{seed}.json"
        if not result_path.exists():
            time_limit = options.peer_seconds * (3 if task.startswith("Humanoid") else 1)
            arguments = task, str(seed), str(time_limit), result_path
            command = [*taskset_prefix, sys.executable, "-m", f"benchmarks.baselines.{trainer}", *arguments]
            subprocess.run(command, cwd=Path(__file__).parents[1], stdout=sys.stderr, check=True)
        return json.loads(result_path.read_text())

    options.output.mkdir(parents=True, exist_ok=True)
    seed_counts = {"ours": options.seeds} | dict.fromkeys(options.peers, options.peer_seeds)
    jobs = [
        (task, name, FIRST_SEED + index)
        for task in options.tasks
        for name in seed_counts
        for index in range(seed_counts[name])
    ]
    results: dict[str, TaskResults] = {task: {name: [] for name in seed_counts} for task in options.tasks}
    runs = map_on_cores(run_job, jobs, options.cores or sys.maxsize)
    for (task, name, _), run in zip(jobs, runs, strict=True):
        results[task][name].append(run)
    return results


def get_paper_return(task: str) -> float:
    return paper.get_published_returns("sac-rwtq", task[:-3])[0]


def get_confirmed_return(point: dict[str, float]) -> float:
    """Return the minimum of the evaluation's return and its re-evaluation on new episodes."""
    return min(point["return"], point["again"])


def get_best_return(run: RunResult) -> float:
    return max(map(get_confirmed_return, run["curve"]))


def get_time_to_return(target: float, run: RunResult) -> float:
    times = (point["seconds"] for point in run["curve"] if get_confirmed_return(point) >= target)
    return next(times, math.inf)


def get_time_before_return(target: float, run: RunResult) -> float:
    """Return the time of the evaluation that precedes the first one to reach `target`."""
    reached_time = get_time_to_return(target, run)
    earlier = [point["seconds"] for point in run["curve"] if point["seconds"] < reached_time]
    return max(earlier, default=0.0) if reached_time < math.inf else reached_time


def format_seconds(seconds: float) -> str:
    return f"{seconds:.0f}" if seconds < math.inf else "never"


def summarize_mjx_rwtq(task: str, runs: list[RunResult]) -> dict[str, object]:
    times = [get_time_to_return(get_paper_return(task), run) for run in runs]
    return {
        "task": task,
        "paper's return at s": format_seconds(statistics.median(times)),
        "per seed": ", ".join(map(format_seconds, times)),
        "start-up s": statistics.median(run["startup"] for run in runs),
        "training s": statistics.median(run["curve"][-1]["seconds"] for run in runs),
        "best policy": statistics.median(run["kept"] for run in runs),
        "last / best": ", ".join(
            f"{get_confirmed_return(run['curve'][-1]) / get_best_return(run):.2f}" for run in runs
        ),
    }


def summarize_baseline(task: str, baseline: str, results: TaskResults) -> dict[str, object]:
    """Compare at the paper's return, or `TARGET_MARGIN` below the baseline's median best if it falls short.

    The margin is needed because on a plateau the maximum occurs late by chance. The target is crossed
    between two evaluations: the baseline gets the earlier time, and mjx-rwtq the later.
    """
    runs = results[baseline]
    best_return = statistics.median_low(map(get_best_return, runs))
    paper_return = get_paper_return(task)
    target = paper_return if best_return >= paper_return else best_return - TARGET_MARGIN * abs(best_return)
    first, *_, last = runs[0]["curve"]
    baseline_time = statistics.median(get_time_before_return(target, run) for run in runs)
    our_time = statistics.median(get_time_to_return(target, run) for run in results["ours"])
    return {
        "task": task,
        "baseline": DISPLAY_NAMES[baseline],
        "start-up s": statistics.median(run["startup"] for run in runs),
        "steps/s": (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"]),
        "target return": target,
        "at s": baseline_time,
        "ours at s": our_time,
        "speedup": baseline_time / our_time if baseline_time else "first evaluation",
    }


def plot_curves(tasks: dict[str, TaskResults], path: Path) -> None:
    figure = Figure((3 * max(len(tasks), 2), 3.4), layout="constrained")
    row = figure.subplots(1, len(tasks), squeeze=False)[0]
    for axes, (task, results) in zip(row, tasks.items(), strict=True):
        for color, (trainer, runs) in enumerate(results.items()):
            for index, run in enumerate(runs):
                seconds, returns = ([point[name] for point in run["curve"]] for name in ("seconds", "return"))
                label = None if index else DISPLAY_NAMES[trainer]
                axes.plot(seconds, returns, f"C{color}", linewidth=1, label=label)
        axes.axhline(
            get_paper_return(task), color="0.4", linewidth=0.8, linestyle=":", label="paper's return"
        )
        axes.set(title=task, xlabel="seconds of training", xlim=0)
        axes.spines[["top", "right"]].set_visible(False)
    row[0].set_ylabel("return in Gymnasium")
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110, metadata={"Software": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=TASKS, choices=TASKS)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--peers", nargs="+", default=BASELINES[:1], choices=BASELINES)
    parser.add_argument("--peer-seeds", type=int, default=1)
    parser.add_argument("--peer-seconds", type=float, default=120, help="training time; tripled on Humanoid")
    parser.add_argument("--cores", type=int, help="per parallel run; default: all, one run at a time")
    parser.add_argument("--output", type=Path, default=Path(time.strftime("checkpoints/race-%Y%m%d-%H%M%S")))
    options = parser.parse_args()

    tasks = run_trainers(options)
    print_table(summarize_mjx_rwtq(task, results["ours"]) for task, results in tasks.items())
    print()
    print_table(
        summarize_baseline(task, baseline, results)
        for task, results in tasks.items()
        for baseline in options.peers
    )
    plot_curves(tasks, options.output / "race.png")
    print(f"\nThe curves, our policies and the plot are in {options.output}")


if __name__ == "__main__":
    main()
