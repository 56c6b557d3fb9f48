"""A report's plots, as PNG files. Each line is the mean over seeds, with a band from minimum to maximum."""

import io
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

import rwtq_envs
from mjx_rwtq.analysis.experiments import Experiment
from mjx_rwtq.analysis.paper import get_published_returns

_LINE_STYLES = ("-", "--", "-.", ":")
_MAX_LABEL_LENGTH, _MAX_LEGEND_ENTRIES, _MAX_COLUMNS = 70, 20, 4


def plot_returns(task_name: str, experiments: list[Experiment]) -> bytes:
    figure = Figure((12, 3.8), layout="constrained")
    by_steps, by_seconds, training = figure.subplots(1, 3)
    by_seconds.sharey(by_steps)  # Training episodes may be shorter, so their plot has a separate scale.
    for index, experiment in enumerate(experiments):
        style = _get_line_style(index, experiment)
        _plot_curve(by_steps, experiment, "steps", "eval_return", **style)
        _plot_curve(by_seconds, experiment, "train_seconds", "eval_return", **style)
        _plot_curve(training, experiment, "steps", "episode_return", **style)
    paper_return, _ = get_published_returns("sac-rwtq", task_name)
    if paper_return:
        for axes in (by_steps, by_seconds):
            axes.axhline(paper_return, color="0.4", linewidth=0.8, linestyle=":", label="SAC-RWTQ (paper)")
    # An external environment is evaluated on its own physics, which need not be C MuJoCo.
    is_built_in = experiments[0].settings.task in rwtq_envs.CATALOG
    by_steps.set_ylabel("return in C MuJoCo" if is_built_in else "evaluation return")
    training.set_ylabel("training return, with exploration")
    figure.suptitle(task_name)
    return _render_png(figure, by_steps)


def plot_reward_terms(task_name: str, experiments: list[Experiment]) -> bytes | None:
    """Plot each reward term's sum over a training episode. Return None if no terms were logged."""
    rows = (row for experiment in experiments for seed_run in experiment.seed_runs for row in seed_run.rows)
    keys = sorted({key for row in rows for key in row if key.startswith("reward_")})
    if not keys:
        return None
    figure, panels = _make_grid(len(keys), sharey=False)
    for axes, key in zip(panels, keys, strict=True):
        for index, experiment in enumerate(experiments):
            _plot_curve(axes, experiment, "steps", key, **_get_line_style(index, experiment))
        axes.set_title(key.removeprefix("reward_"), fontsize=9)
    figure.suptitle(f"{task_name}: reward terms in training")
    return _render_png(figure, panels[0])


def plot_critic_bias(task_name: str, experiments: list[Experiment]) -> bytes | None:
    measured = [entry for entry in experiments if entry.align_curves("steps", "bias_weighted")[0].size]
    if not measured:
        return None
    figure, panels = _make_grid(len(measured), sharey=True)
    for axes, experiment in zip(panels, measured, strict=True):
        for name, color in (("mean", "C3"), ("min", "C0"), ("weighted", "k")):
            _plot_curve(axes, experiment, "steps", f"bias_{name}", label=name, color=color, linewidth=1)
        axes.axhline(0, color="0.4", linewidth=0.8)
        axes.set_title(experiment.label[:_MAX_LABEL_LENGTH], fontsize=9, wrap=True)
    panels[0].set_ylabel("estimate - Monte Carlo return")
    figure.suptitle(f"{task_name}: bias of the critics")
    return _render_png(figure, panels[0])


def _get_line_style(index: int, experiment: Experiment) -> dict[str, str]:
    line_style = _LINE_STYLES[index // 10 % len(_LINE_STYLES)]
    return {"color": f"C{index % 10}", "linestyle": line_style, "label": experiment.label[:_MAX_LABEL_LENGTH]}


def _make_grid(panel_count: int, sharey: bool) -> tuple[Figure, list[Axes]]:
    columns, rows = min(panel_count, _MAX_COLUMNS), -(-panel_count // _MAX_COLUMNS)
    figure = Figure((max(2.5 * columns, 5), 0.8 + 2.6 * rows), layout="constrained")
    panels = list(figure.subplots(rows, columns, sharey=sharey, squeeze=False).flat)
    for axes in panels[panel_count:]:
        axes.remove()
    return figure, panels[:panel_count]


def _plot_curve(axes: Axes, experiment: Experiment, x_key: str, y_key: str, **style: Any) -> None:
    x, y = experiment.align_curves(x_key, y_key)
    if x.size:
        axes.plot(x, y.mean(axis=0), marker="o" if len(x) == 1 else None, **style)
        axes.fill_between(x, y.min(axis=0), y.max(axis=0), color=style["color"], alpha=0.15, linewidth=0)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("environment steps" if x_key == "steps" else "seconds of training")
    if x_key == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _render_png(figure: Figure, legend_axes: Axes) -> bytes:
    handles, labels = legend_axes.get_legend_handles_labels()
    if 0 < len(labels) <= _MAX_LEGEND_ENTRIES:
        columns = max(1, min(5, 110 // (max(map(len, labels)) + 6)))
        figure.set_figheight(figure.get_figheight() + 0.2 * (len(labels) // columns))
        figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize=9)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110, metadata={"Software": None})
    return buffer.getvalue()
