"""Run the grid of Table 3 and Figures 6 and 7 of the paper, and write their reports.

Running it again skips finished cells (task and algorithm pairs) and resumes the others.
Unknown arguments are passed to `train`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.common import CLI_COMMAND, print_table, run_cli

from mjx_rwtq.config import defaults
from mjx_rwtq.config.identifiers import strip_version
from mjx_rwtq.config.settings.families import PpoSettings
from mjx_rwtq.storage.run_directory import RunDirectory

TASKS = ("HalfCheetah-v4", "Hopper-v4", "Walker2d-v4", "Humanoid-v4")
REPORTS = {
    "table-3": ("sac-rwtq", "sac", "sac-rw2q", "sac-rw4q", "td3", "ddpg", "ppo"),
    "figure-6": ("sac-rwtq", "sac", "td3", "ddpg", "ppo"),
    "figure-7": ("sac-rwtq", "sac", "sac-rw2q", "sac-rw4q"),
}
# A GPU steps many environments as fast as one. With these counts each runs for at least 62,500 steps.
GPU_ENV_COUNTS, MIN_ENV_COUNT = {"Walker2d": 64, "Humanoid": 128}, 16
MIN_ROLLOUT_STEPS = 32  # Twice the effective horizon of PPO's GAE.
DEVIATION_NOTE = (
    "Deviation from the paper: it uses one environment, and these cells use {counts} in parallel, with "
    "the same update-to-data ratio. `--num-envs 1` follows it exactly."
)
_PRINT_PLATFORM_SCRIPT = """
from mjx_rwtq import InputError
from mjx_rwtq.runtime import hardware
try:
    hardware.initialize_jax()
except InputError as error:
    raise SystemExit(f"error: {error}")
print(hardware.get_platform())
"""


@dataclass(frozen=True)
class GridCell:
    run: RunDirectory
    arguments: list[str]
    sizes: list[str]  # Flags for a new run only. An existing run keeps its stored sizes.

    @property
    def is_finished(self) -> bool:
        """Whether a run with these exact arguments completed. With others, `train` extends it or fails."""
        return self._marker_path.exists() and self._marker_path.read_text() == " ".join(self.arguments)

    def train(self) -> tuple[int, dict[str, Any]]:
        """Train the cell. Return the exit code and the JSON result, which may be empty."""
        sizes = [] if self.run.exists else self.sizes
        arguments = [*CLI_COMMAND, "train", *sizes, *self.arguments, "--run", self.run.path, "--json"]
        process = subprocess.run(arguments, stdout=subprocess.PIPE, check=False)
        if process.returncode == 0:
            self._marker_path.write_text(" ".join(self.arguments))
        return process.returncode, json.loads(process.stdout or "{}")

    @property
    def _marker_path(self) -> Path:
        return self.run.path / "finished.txt"


def make_size_flags(task: str, algo: str, num_envs: int | None) -> list[str]:
    """Return the size flags. PPO's steps per iteration stay the same as with one environment."""
    env_count = num_envs or GPU_ENV_COUNTS.get(strip_version(task), MIN_ENV_COUNT)
    if algo != "ppo":
        return ["--num-envs", str(env_count)]
    env_count = num_envs or min(env_count, PpoSettings.rollout_steps // MIN_ROLLOUT_STEPS)
    return [
        "--num-envs",
        str(env_count),
        "--rollout-steps",
        str(max(PpoSettings.rollout_steps // env_count, 1)),
    ]


def make_cells(
    options: argparse.Namespace, train_flags: list[str], output: Path, is_gpu: bool
) -> Iterator[GridCell]:
    is_paper = options.preset == "paper"
    # At the paper's evaluation interval, a GPU would spend longer measuring the bias than training.
    common_flags = ["--preset", options.preset, "--seeds", options.seeds]
    common_flags += ["--track-bias"] * (not (is_paper and is_gpu))
    common_flags += ["--num-envs", str(options.num_envs)] * bool(options.num_envs)
    common_flags += ["--max-seconds", str(options.trial)] * bool(options.trial)
    for task in options.tasks:
        for algo in options.algos:
            is_resized = is_paper and (is_gpu or options.num_envs)
            sizes = make_size_flags(task, algo, options.num_envs) if is_resized else []
            arguments = [task, "--algo", algo, *common_flags, *train_flags]
            yield GridCell(RunDirectory(output / f"{task}_{algo}"), arguments, sizes)


def train_cells(cells: list[GridCell], jobs: int) -> list[tuple[int, dict[str, Any]]]:
    """Train the cells. Exit code 1 (divergence) is a result; any other failure stops the grid."""
    fatal_codes = []

    def train(cell: GridCell) -> tuple[int, dict[str, Any]]:
        if cell.is_finished:
            print(f"{cell.run.path} is finished.", file=sys.stderr)
        if cell.is_finished or fatal_codes:
            return 0, {}
        exit_code, result = cell.train()
        if exit_code not in (0, 1):
            fatal_codes.append(exit_code)
        return exit_code, result

    with ThreadPoolExecutor(jobs) as pool:
        outcomes = list(pool.map(train, cells))
    if fatal_codes:
        sys.exit(fatal_codes[0])
    return outcomes


def estimate_duration(cell: GridCell, result: dict[str, Any], is_gpu: bool) -> dict[str, Any]:
    """Extrapolate the training time from the update count, because warm-up steps cost almost nothing."""
    settings = cell.run.load_settings()
    overrides = {"task": settings.task, "algo": settings.algo, "preset": settings.preset}
    total_steps = defaults.resolve_new_settings(
        overrides, "gpu" if is_gpu else "cpu", settings.task_defaults
    ).steps
    fraction = settings.count_updates(result["steps"]) / settings.count_updates(total_steps)
    return {
        "cell": cell.run.path.name,
        "environments": settings.num_envs,
        "physics": result["physics"],
        "start-up, s": result["startup_seconds"],
        "steps": result["steps"],
        "seconds": result["train_seconds"],
        "total steps": total_steps,
        "estimated minutes": result["train_seconds"] / fraction / 60 if fraction > 0 else "still warming up",
    }


def write_reports(output: Path) -> None:
    for name, algos in REPORTS.items():
        runs = [run for algo in algos for run in sorted(output.glob(f"*_{algo}")) if RunDirectory(run).exists]
        if runs:
            print("Wrote", run_cli("report", *runs, "--output", output / name)["output"])


def print_deviation(cells: list[GridCell]) -> None:
    counts = {cell.run.load_settings().num_envs for cell in cells if cell.run.exists}
    if parallel_counts := sorted(counts - {1}):
        print(DEVIATION_NOTE.format(counts=" or ".join(map(str, parallel_counts))))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--algos", nargs="+", default=REPORTS["table-3"])
    parser.add_argument("--preset", default="paper")
    parser.add_argument("--seeds", default="5")
    parser.add_argument(
        "--num-envs", type=parse_positive_int, help="default: the paper's 1 on a CPU, 16 to 128 on a GPU"
    )
    parser.add_argument("--jobs", type=parse_positive_int, default=1, help="cells to train in parallel")
    parser.add_argument("--output", type=Path, help="default: checkpoints/PRESET-grid")
    parser.add_argument(
        "--trial",
        type=parse_positive_int,
        metavar="SECONDS",
        help="train each cell this long, discard it, and estimate the total time",
    )
    options, train_flags = parser.parse_known_args()
    # Use a subprocess, so that this process does not keep GPU memory allocated.
    probe = subprocess.run([sys.executable, "-c", _PRINT_PLATFORM_SCRIPT], stdout=subprocess.PIPE, text=True)
    if probe.returncode:
        return 2
    is_gpu = probe.stdout.strip() != "cpu"

    with tempfile.TemporaryDirectory() as temporary_directory:
        output = options.output or Path("checkpoints", f"{options.preset}-grid")
        if options.trial:
            output = Path(temporary_directory)
        cells = list(make_cells(options, train_flags, output, is_gpu))
        outcomes = list(zip(cells, train_cells(cells, options.jobs), strict=True))
        if options.trial:
            print_table(estimate_duration(cell, result, is_gpu) for cell, (_, result) in outcomes if result)
        else:
            write_reports(output)
        if options.preset == "paper":
            print_deviation(cells)
    failed = [cell.run.path for cell, (exit_code, _) in outcomes if exit_code]
    if failed:
        print("Failed:", *failed, file=sys.stderr)
    return bool(failed)


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


if __name__ == "__main__":
    sys.exit(main())
