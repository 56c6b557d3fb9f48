"""The commands other than `train`: their arguments, and the text of their results."""

import argparse
import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from mjx_rwtq.api.analysis import bias, report
from mjx_rwtq.api.evaluation import evaluate, play
from mjx_rwtq.api.policies import export
from mjx_rwtq.api.simulation import check, tasks
from mjx_rwtq.config.settings import FIELDS, PHYSICS, Settings
from mjx_rwtq.runtime.console import format_number, format_with_error

_SIMULATOR_LABELS = {"mujoco": "C MuJoCo", "mjx": "MJX"}


class CommandResult(NamedTuple):
    data: dict[str, Any]  # For `--json`.
    text: str
    exit_code: int = 0


class Argument(NamedTuple):
    name: str
    metavar: str
    help: str
    options: Mapping[str, Any] = {}  # Further keywords of `add_argument`.


class Command(NamedTuple):
    """A command that passes its arguments to a function of the API."""

    summary: str
    function: Callable[..., dict[str, Any]]
    format_result: Callable[[dict[str, Any]], str]
    arguments: Sequence[Argument] = ()

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        """Add `arguments`. The signature of `function` gives their defaults, and which are required."""
        parameters = inspect.signature(self.function).parameters
        for name, metavar, help, options in self.arguments:
            action = parser.add_argument(name, metavar=metavar, help=help, **options)
            default = parameters[action.dest].default
            action.required = default is inspect.Parameter.empty
            if not action.required and default is not None:
                action.help = f"{help} (default: {default})"

    def run(self, **options: Any) -> CommandResult:
        result = self.function(**options)
        return CommandResult(result, self.format_result(result))


def _format_evaluation(result: dict[str, Any]) -> str:
    lines = [f"{result['task']}: mean return +- its standard error"]
    lines += [
        f"{label:<9} {_format_episodes(result[sim])}"
        for sim, label in _SIMULATOR_LABELS.items()
        if sim in result
    ]
    return "\n".join(lines)


def _format_episodes(summary: dict[str, Any]) -> str:
    low, high, std = (format_number(summary[f"{name}_return"], 1) for name in ("min", "max", "std"))
    mean = format_with_error(summary["mean_return"], summary["stderr_return"], 1)
    return (
        f"return {mean}  {summary['episodes']:,} episodes "
        f"(from {low} to {high}, standard deviation {std})  length {summary['mean_length']:,.0f}"
        + (f"  {summary['diverged_episodes']:,} diverged" if summary["diverged_episodes"] else "")
        + (f"  with --physics {summary['physics']}" if "physics" in summary else "")
        + "".join(f"  {name} {value:.3g}" for name, value in summary["metrics"].items())
    )


def _format_export(result: dict[str, Any]) -> str:
    verification = (
        "not verified" if result["max_error"] is None else "within {max_error:.0e} of the trained network"
    )
    return ("Wrote {output}: the {task} policy of step {steps:,}, " + verification + ".").format(**result)


def _format_playback(result: dict[str, Any]) -> str:
    prefix = f"Wrote {result['output']}" if result["output"] else f"Stopped in episode {result['episodes']:,}"
    return f"{prefix}: {result['length']:,} steps, return {format_number(result['return'], 1)}."


def _format_report(result: dict[str, Any]) -> str:
    lines = [
        "{task}  {experiment}  seeds {seeds}".format(**row)
        + f"  best mean {format_number(row['best_mean'])}  final IQM {format_number(row['final_iqm'])}"
        for row in result["results"]
        if row["best_mean"] is not None
    ]
    return "\n".join([*lines, f"Wrote {result['output']}/report.html"])


def _format_bias(result: dict[str, Any]) -> str:
    lines = [f"{result['algo']} on {result['task']}: means with 95% intervals, in the task's reward units"]
    for row in result["seeds"]:
        lines += "", f"seed {row['seed']}, step {row['steps']:,}, {row['states']:,} states"
        lines.append(f"{'Monte Carlo':<12}{_format_interval(row['monte_carlo'])}")
        for name, estimate in row["estimates"].items():
            value, error = _format_interval(estimate["value"]), _format_interval(estimate["bias"])
            lines.append(f"{name.replace('_', ' '):<12}{value:<32}bias {error}")
    return "\n".join(lines)


def _format_interval(values: dict[str, float]) -> str:
    return "{:>8}  [{}, {}]".format(*(format_number(values[name], 2) for name in ("mean", "low", "high")))


def _format_check(result: dict[str, Any]) -> str:
    lines = {
        "task": "{task}, with episodes of at most {episode_steps:,} steps".format(**result),
        "options": ", ".join(f"{name}={value}" for name, value in result["options"].items()),
        "observations": str(result["observation_size"]),
        "for critics": str(result["critic_only_size"] or ""),
        "actions": str(result["action_size"]),
        "reward terms": ", ".join(result["reward_terms"]),
        "measures": ", ".join(result["measures"]),
        "randomized": ", ".join(result["randomized"]),
        "physics": "{physics}, ready in {compile_seconds:.0f} s".format(**result),
        "because": result["physics_note"],
        "speed": "{steps_per_second:,.0f} steps/s with {num_envs:,} environments".format(**result),
        "memory": f"{result['memory_bytes'] / 1e9:.2f} GB to train with the defaults",
    }
    if result["matches_mujoco"] is not None:
        lines["speed"] += f"; one core of C MuJoCo does {result['mujoco_steps_per_second']:,.0f}"
        error = "a step is off by {error_median:.0e} (median), {error_p90:.0e} (90th percentile)"
        verdict = "matches" if result["matches_mujoco"] else "DIFFERS"
        lines["C MuJoCo"] = f"{verdict}: {error.format(**result)}"
        lines["differing"] = textwrap.shorten(", ".join(result["differing_values"]), 90, placeholder=" ...")
    return "\n".join(f"{name:<14}{text}" for name, text in lines.items() if text)


def _format_tasks(result: dict[str, Any]) -> str:
    width = max(map(len, result["tasks"]))
    return "\n".join(f"{name:<{width}}  {summary}" for name, summary in result["tasks"].items())


_RUN = Argument("run", "RUN", "a run directory")
_WHICH = Argument("--which", "best|last", "which policy of a run")
_TASK_FILE = Argument("--task", "FILE.py:Name", "your task's file, if it has moved")
_PHYSICS = Argument("--physics", "|".join(PHYSICS.options), "the backend")
_POLICY_ARGUMENTS = [
    Argument("policy", "RUN_OR_POLICY", "a run directory, an .npz or an .onnx"),
    _WHICH,
    Argument("--seed", "N", "the seed of the first episode"),
    _TASK_FILE,
]
COMMANDS = {
    "eval": Command(
        "Evaluate a policy on whole episodes.",
        evaluate,
        _format_evaluation,
        [
            *_POLICY_ARGUMENTS,
            Argument(
                "--episodes",
                "N",
                f"number of episodes (default: {Settings.eval_episodes}, and more if the variance is high)",
            ),
            Argument("--sim", "mujoco|mjx|both", "the simulator; mujoco is C MuJoCo"),
            _PHYSICS,
        ],
    ),
    "export": Command(
        "Write a run's policy as a file that runs without JAX.",
        export,
        _format_export,
        [_RUN, Argument("--output", "FILE", "an .npz (NumPy only), an .onnx or a .c (libm only)"), _WHICH],
    ),
    "play": Command(
        "Watch a policy in MuJoCo's viewer, or record a video or a 3D page.",
        play,
        _format_playback,
        [
            *_POLICY_ARGUMENTS,
            Argument("--output", "FILE", "an .mp4, a .gif or an .html (default: the viewer)"),
            Argument(
                "--seconds", "S", "limit on the simulated time (default: an episode; in the viewer, none)"
            ),
            Argument("--width", "N", "video width in pixels"),
            Argument("--height", "N", "video height in pixels"),
        ],
    ),
    "report": Command(
        "Compare runs: curves, a table with intervals, CSV files and one HTML page.",
        report,
        _format_report,
        [
            Argument("runs", "RUN", "a run directory, or a directory of them", {"nargs": "+"}),
            Argument("--output", "DIR", "the directory to write into"),
        ],
    ),
    "bias": Command(
        "Compare the critics' estimates with Monte Carlo returns.",
        bias,
        _format_bias,
        [
            _RUN,
            Argument("--states", "N", "independent states to measure at"),
            Argument("--seed", "N", "random seed of the measurement"),
            _TASK_FILE,
            Argument("--algo", "FILE.py:Name", "your algorithm's file, if it has moved"),
        ],
    ),
    "check": Command(
        "Load a task, compare it with C MuJoCo, and measure its speed and memory use.",
        check,
        _format_check,
        [
            Argument("task", "TASK", FIELDS["task"].help),
            Argument(
                "--option", "NAME=VALUE", "a task option; repeatable", {"dest": "options", "action": "append"}
            ),
            _PHYSICS,
            Argument("--num-envs", "N", "parallel environments (default: train's)"),
        ],
    ),
    "tasks": Command("List the built-in tasks.", lambda: {"tasks": tasks()}, _format_tasks),
}
