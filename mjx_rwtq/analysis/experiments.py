"""Reads runs, and groups their seeds into experiments: sets of runs that differ only in the seed."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import rwtq_envs
from mjx_rwtq.config.settings import BUDGET, LOGGING, Settings, get_group_names
from mjx_rwtq.config.validation import AGENT_SETTINGS, RunContext, explain_unused
from mjx_rwtq.storage.metrics import Row, read_rows
from mjx_rwtq.storage.run_directory import locate_run
from mjx_rwtq.user_code.definition import Fingerprint

_IGNORED_SETTINGS = get_group_names(LOGGING) | {"seed", "seeds", "physics"}
# The other keys of a task's fingerprint identify what the task computes.
_IGNORED_FINGERPRINT_KEYS = {"place", "text", "numbers", "revision", "jax", "mujoco"}
_FINGERPRINT_KEY_BY_METHOD = {"guide": "guide", "simplify": "simplified"}


@dataclass(frozen=True)
class SeedRun:
    """One seed of one run."""

    run_name: str
    seed: int
    settings: Settings
    rows: list[Row]
    stop_reason: str  # Of the last launch; "" if it is still running or was killed.
    task_fingerprint: Fingerprint  # Empty for a built-in task.
    algo_fingerprint: Fingerprint  # Empty for a built-in algorithm.
    init_source: str  # The source of the initial weights; "" if they were random.

    @property
    def task_version(self) -> str:
        """A digest of the task's fingerprint, or "" for a built-in task."""
        items = self.task_fingerprint.items()
        fields = {key: value for key, value in items if value and key not in _IGNORED_FINGERPRINT_KEYS}
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:8] if fields else ""

    @property
    def evaluations(self) -> list[Row]:
        return [row for row in self.rows if "eval_return" in row]

    @property
    def failure_reason(self) -> str:
        if self.stop_reason == "diverged":
            return "diverged"
        if not self.evaluations:
            return "never evaluated"
        return "" if self.stop_reason in get_group_names(BUDGET) else "unfinished"

    def get_curve(self, x_key: str, y_key: str) -> np.ndarray:
        """Return two metrics as an array [2, points], from the rows that contain `y_key`."""
        points = [(row[x_key], row[y_key]) for row in self.rows if y_key in row]
        return np.array(points, float).reshape(-1, 2).T

    def is_setting_unused(self, name: str) -> bool:
        """Return whether the setting had no effect. For a custom algorithm, its fingerprint decides."""
        if self.algo_fingerprint and name in AGENT_SETTINGS:
            return False
        context = RunContext(self._task_overrides_method, bool(self.init_source))
        return bool(explain_unused(name, self.settings, context))

    def _task_overrides_method(self, method: str) -> bool:
        if self.settings.task in rwtq_envs.CATALOG:
            from rwtq_envs.task import Task

            return getattr(rwtq_envs.get_task_class(self.settings.task), method) is not getattr(Task, method)
        # An older fingerprint of a custom task lacks the key, so the method may be overridden.
        fingerprint = self.task_fingerprint
        return bool(fingerprint.get(_FINGERPRINT_KEY_BY_METHOD[method], "text" in fingerprint))


@dataclass(frozen=True)
class Experiment:
    label: str
    seed_runs: list[SeedRun]

    @property
    def settings(self) -> Settings:
        return self.seed_runs[0].settings

    def align_curves(self, x_key: str, y_key: str) -> tuple[np.ndarray, np.ndarray]:
        """Return a common x axis [points], and each seed's curve interpolated onto it [seeds, points].

        A seed that stopped early keeps its last value. Dropping it would cause survivorship bias.
        """
        curves = [curve for seed_run in self.seed_runs if (curve := seed_run.get_curve(x_key, y_key)).size]
        if not curves:
            return np.empty(0), np.empty((0, 0))
        axis = max((xs for xs, _ in curves), key=lambda xs: xs[-1])
        axis = axis[axis >= max(xs[0] for xs, _ in curves)]
        return axis, np.array([np.interp(axis, xs, ys) for xs, ys in curves])


def read_seed_runs(paths: Iterable[Path]) -> list[SeedRun]:
    """Read every seed under `paths`. A seed that several paths contain is returned once."""
    by_path = {}
    for path in paths:
        run, seed_indices = locate_run(path)
        settings, history = run.load_settings(), run.load_history()
        name, last_launch = run.path.resolve().name, history["starts"][-1]
        provenance = (
            run.load_task_fingerprint() or {},
            run.load_algo_fingerprint() or {},
            _format_init_source(history),
        )
        for index in seed_indices:
            directory, seed = run.get_seed_directories(settings)[index], settings.all_seeds[index]
            has_diverged = seed in last_launch.get("diverged_seeds", [])
            stop_reason = "diverged" if has_diverged else last_launch.get("stopped_by", "")
            rows = read_rows(directory.metrics_path)
            by_path[directory.path.resolve()] = SeedRun(name, seed, settings, rows, stop_reason, *provenance)
    return list(by_path.values())


def _format_init_source(history: dict[str, Any]) -> str:
    name = history.get("initialized_from") or ""
    if source := history.get("source"):
        return f"{name} #{source['id'][:6]} at step {source['steps']}"
    # Before format 4, only the base name of a seed directory was stored, which does not identify its run.
    return f"{name} of {history['id'][:6]}'s source" if re.fullmatch(r"seed-\d+", name) else name


def group_experiments(seed_runs: list[SeedRun]) -> dict[str, list[Experiment]]:
    """Group `seed_runs` into experiments, keyed by task name without its version, such as "Hopper"."""
    groups_by_task: dict[str, list[list[SeedRun]]] = defaultdict(list)
    for seed_run in seed_runs:
        groups = groups_by_task[seed_run.settings.task_name]
        if matching := next((group for group in groups if not _find_differences(seed_run, group[0])), None):
            matching.append(seed_run)
        else:
            groups.append([seed_run])
    return {
        task_name: [Experiment(_make_label(group[0], groups), group) for group in groups]
        for task_name, groups in groups_by_task.items()
    }


def _get_identity(seed_run: SeedRun) -> dict[str, Any]:
    """Return the settings, options and fingerprints that define the experiment of `seed_run`."""
    values: dict[str, Any] = seed_run.settings.get_used_values() | {"version": seed_run.task_version}
    values |= {f"option {name}": value for name, value in values.pop("options", {}).items()}
    values |= {"code": seed_run.algo_fingerprint["code"][:8]} if seed_run.algo_fingerprint else {}
    values |= {"init_from": seed_run.init_source} if seed_run.init_source else {}
    return {name: value for name, value in values.items() if name not in _IGNORED_SETTINGS}


def _find_differences(first: SeedRun, second: SeedRun) -> set[str]:
    """Return the keys of `_get_identity` in which the two differ, except for settings that had no effect."""
    values, other_values = _get_identity(first), _get_identity(second)
    names = {name for name in values | other_values if values.get(name) != other_values.get(name)}
    if first.algo_fingerprint and "code" not in names:
        # The fingerprint covers these settings, but it is traced for a CPU, which may ignore precision.
        names -= (AGENT_SETTINGS - {"precision"}) | set(first.settings.custom_values)
    return {name for name in names if not (first.is_setting_unused(name) or second.is_setting_unused(name))}


def _make_label(seed_run: SeedRun, groups: list[list[SeedRun]]) -> str:
    """Name the algorithm, and what distinguishes `seed_run` among `groups`, one per experiment."""
    representatives = [group[0] for group in groups]
    identity, algo, preset = _get_identity(seed_run), seed_run.settings.algo, seed_run.settings.preset
    same_algo = [other for other in representatives if other.settings.algo == algo]
    peers = [other for other in same_algo if other.settings.preset == preset]
    differing = {name for peer in peers for name in _find_differences(seed_run, peer)}
    if "code" in differing and not any(_has_different_code(seed_run, other) for other in same_algo):
        differing.remove("code")
    details = [preset] if any(other.settings.preset != preset for other in representatives) else []
    # Options change the task itself, so they are always shown.
    details += [f"{key}={identity[key]}" for key in identity if key in differing or key.startswith("option ")]
    return f"{algo} ({', '.join(details)})" if details else algo


def _has_different_code(first: SeedRun, second: SeedRun) -> bool:
    """Return whether the algorithms' fingerprints differ for a reason other than the settings they cover."""
    values, other_values = _get_identity(first), _get_identity(second)
    return values["code"] != other_values["code"] and (
        values | {"code": ""} == other_values | {"code": ""}
        or first.algo_fingerprint["text"] != second.algo_fingerprint["text"]
    )


def list_warnings(task_name: str, experiments: list[Experiment]) -> list[str]:
    """Return the reasons why comparing `experiments` may be unfair, or their results unreliable."""
    warnings, first_runs = [], [experiment.seed_runs[0] for experiment in experiments]
    if len(versions := sorted({run.task_version or run.settings.task for run in first_runs})) > 1:
        warnings.append(f"the runs differ in task version ({', '.join(versions)})")
    if len({repr(run.settings.options) for run in first_runs}) > 1:
        warnings.append("the runs differ in the task's options, so their returns may not be comparable")
    if len(budgets := sorted({_format_budget(run.settings) for run in first_runs})) > 1:
        warnings.append(f"the runs differ in budget ({'; '.join(budgets)})")
    for experiment in experiments:
        runs, label = experiment.seed_runs, experiment.label
        if len({run.seed for run in runs}) < len(runs):
            warnings.append(f"{label} repeats a seed, so its confidence intervals are too narrow")
        source_digests = {run.task_fingerprint.get("text") for run in runs}
        if len(source_digests) > 1 and not all("guide" in run.task_fingerprint for run in runs):
            warnings.append(
                f"the runs of {label} differ in the task's source, and predate the "
                "fingerprints of guide and mirror, so they may differ in those methods"
            )
        failed_runs = [run for run in runs if run.failure_reason]
        warnings += [f"seed {run.seed} of {run.run_name}: {run.failure_reason}" for run in failed_runs]
    return [f"{task_name}: {warning}." for warning in warnings]


def _format_budget(settings: Settings) -> str:
    limits = {
        "steps": settings.steps,
        "seconds": settings.max_seconds,
        "target return": settings.target_return,
    }
    return " or ".join(f"{limit:,.12g} {unit}" for unit, limit in limits.items() if limit is not None)
