"""Computes a report's statistics, and renders its HTML and CSV files."""

import base64
import csv
import io
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources
from typing import Any

import jinja2
import matplotlib
import numpy as np
from scipy import stats

from mjx_rwtq.analysis import plots
from mjx_rwtq.analysis.experiments import Experiment, SeedRun, group_experiments, list_warnings
from mjx_rwtq.analysis.paper import get_published_returns
from mjx_rwtq.runtime.console import format_number
from mjx_rwtq.runtime.files import sanitize_filename
from mjx_rwtq.runtime.mujoco_state import rank_evaluation
from mjx_rwtq.storage.metrics import Row

Table = list[dict[str, Any]]
_BOOTSTRAP_RESAMPLES = 10_000
_PLOTS = {"returns": plots.plot_returns, "terms": plots.plot_reward_terms, "bias": plots.plot_critic_bias}


@dataclass(frozen=True)
class ReportSection:
    task_name: str
    warnings: list[str]
    results: Table  # One row per experiment.
    seeds: Table  # One row per seed.
    images: dict[str, bytes]  # By file name.

    def has_values(self, column: str) -> bool:
        return any(row[column] is not None for row in self.results)


def build_sections(seed_runs: list[SeedRun]) -> list[ReportSection]:
    """Return one section per task."""
    experiments_by_task = group_experiments(seed_runs)
    return [_build_section(task_name, experiments) for task_name, experiments in experiments_by_task.items()]


def _build_section(task_name: str, experiments: list[Experiment]) -> ReportSection:
    with matplotlib.rc_context({"text.parse_math": False}):  # A name may contain dollar signs.
        images = {
            f"{sanitize_filename(task_name)}-{name}.png": plot(task_name, experiments)
            for name, plot in _PLOTS.items()
        }
    return ReportSection(
        task_name,
        list_warnings(task_name, experiments),
        results=[_summarize_experiment(experiment) for experiment in experiments],
        seeds=[_summarize_seed(entry.label, run) for entry in experiments for run in entry.seed_runs],
        images={name: image for name, image in images.items() if image},
    )


def _summarize_experiment(experiment: Experiment) -> dict[str, Any]:
    settings, runs = experiment.settings, experiment.seed_runs
    evaluated = [run for run in runs if run.evaluations]
    _, returns = experiment.align_curves("steps", "eval_return")
    final_returns = np.array([run.evaluations[-1]["eval_return"] for run in evaluated])
    published = (None, None) if settings.options else get_published_returns(settings.algo, settings.task_name)
    biases = np.array([bias for bias in map(_compute_bias_percent, evaluated) if bias is not None])
    return {
        "task": settings.task,
        "experiment": experiment.label,
        "runs": " ".join(dict.fromkeys(run.run_name for run in runs)),
        "preset": settings.preset,
        "seeds": len(runs),
        "failed_seeds": sum(bool(run.failure_reason) for run in runs),
        "steps": max((run.evaluations[-1]["steps"] for run in evaluated), default=None),
        "best_mean": float(returns.mean(axis=0).max()) if evaluated else None,
        "paper_best_mean": published[0],
        "best_single": max((_find_best_evaluation(run)["eval_return"] for run in evaluated), default=None),
        "paper_best_single": published[1],
        **bootstrap_statistic("final_iqm", final_returns, compute_interquartile_mean),
        **bootstrap_statistic("bias_percent", biases, np.mean),
    }


def _summarize_seed(experiment_label: str, run: SeedRun) -> dict[str, Any]:
    last, best = run.evaluations[-1] if run.evaluations else {}, _find_best_evaluation(run)
    return {
        "task": run.settings.task,
        "experiment": experiment_label,
        "run": run.run_name,
        "seed": run.seed,
        "status": run.failure_reason or "finished",
        "steps": last.get("steps"),
        "train_seconds": last.get("train_seconds"),
        "final_return": last.get("eval_return"),
        "best_return": best.get("eval_return"),
        "bias_percent": _compute_bias_percent(run),
        "final_stderr": last.get("eval_return_stderr"),
        "best_stderr": best.get("eval_return_stderr"),
    }


def _find_best_evaluation(run: SeedRun) -> Row:
    return max(reversed(run.evaluations), key=rank_evaluation, default={})


def _compute_bias_percent(run: SeedRun) -> float | None:
    """Return the weighted value's bias over the later half of the measurements, in percent of the return."""
    rows = [row for row in run.evaluations if "bias_weighted" in row]
    rows = rows[len(rows) // 2 :]
    scale = sum(abs(row["monte_carlo_return"]) for row in rows)
    return 100 * sum(row["bias_weighted"] for row in rows) / scale if scale else None


def compute_interquartile_mean(values: np.ndarray, axis: int = -1) -> Any:
    return stats.trim_mean(values, 0.25, axis=axis)


def bootstrap_statistic(name: str, values: np.ndarray, statistic: Callable[..., Any]) -> dict[str, Any]:
    """Return `statistic` of `values` [seeds], with a 95% percentile bootstrap interval for several seeds."""
    low = high = None
    if len(values) > 1:
        resamples = np.random.default_rng(0).choice(np.sort(values), (_BOOTSTRAP_RESAMPLES, len(values)))
        low, high = np.percentile(statistic(resamples, axis=1), [2.5, 97.5]).tolist()
    return {name: float(statistic(values)) if len(values) else None, f"{name}_low": low, f"{name}_high": high}


def render_files(report_sections: list[ReportSection]) -> dict[str, bytes]:
    """Return the content of each file of the report, by file name."""
    template = resources.files(__package__).joinpath("report.html.jinja").read_text()
    page = jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        sections=report_sections,
        format_number=format_number,
        base64=lambda image: base64.b64encode(image).decode(),
    )
    return {
        "report.html": page.encode(errors="replace"),
        "results.csv": _render_csv([row for section in report_sections for row in section.results]),
        "seeds.csv": _render_csv([row for section in report_sections for row in section.seeds]),
        **{name: image for section in report_sections for name, image in section.images.items()},
    }


def _render_csv(table: Table) -> bytes:
    text = io.StringIO()
    columns = [name for name in table[0] if not name.startswith("paper_") or any(row[name] for row in table)]
    csv.writer(text).writerows([columns, *([_format_cell(row[name]) for name in columns] for row in table)])
    return text.getvalue().encode(errors="replace")


def _format_cell(value: Any) -> Any:
    """Round a float, and quote a string that a spreadsheet would execute as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + value
    return float(format_number(value, 3).replace(",", "")) if isinstance(value, float) else value
