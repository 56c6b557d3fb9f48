"""Reports, on synthetic metrics with known statistics."""

import csv
import json
import re

import numpy as np
import pytest

import mjx_rwtq
from mjx_rwtq.analysis import plots
from mjx_rwtq.analysis.experiments import group_experiments, read_seed_runs
from mjx_rwtq.analysis.report import bootstrap_statistic, compute_interquartile_mean
from mjx_rwtq.storage.run_directory import RunDirectory
from support import make_settings


def write_synthetic_run(path, curves, task="Hopper-v5", stop_reason="steps", history=(), **overrides):
    settings = make_settings(task, **{"seeds": len(curves), "steps": 300} | overrides)
    directory = RunDirectory(path)
    path.mkdir()
    directory.save(settings, {"starts": [{"stopped_by": stop_reason}], **dict(history)})
    for seed_directory, curve in zip(directory.get_seed_directories(settings), curves, strict=True):
        seed_directory.path.mkdir(exist_ok=True)
        bias = {"monte_carlo_return": 50, "bias_min": -9, "bias_mean": 1, "bias_weighted": -4}
        rows = [
            {"steps": 100 * k, "train_seconds": k, "eval_return": y, **bias}
            for k, y in enumerate(curve, start=1)
        ]
        seed_directory.metrics_path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_report_computes_paper_statistics_and_interquartile_mean(cli, tmp_path):
    curves = [[0, 900, 100], [0, 700, 200], [0, 500, 600], [0, 100, 1000]]
    write_synthetic_run(tmp_path / "a", curves[:3])
    write_synthetic_run(tmp_path / "b", curves[3:], seed=3)
    result = cli("report", tmp_path, tmp_path / "a" / "seed-1", "--output", tmp_path / "out", "--json").json
    (row,) = result["results"]
    assert (row["seeds"], row["best_mean"], row["best_single"], row["final_iqm"]) == (4, 550, 1000, 400)
    assert (row["paper_best_mean"], row["paper_best_single"], row["bias_percent"]) == (3372.52, 3559.88, -8)
    assert 100 <= row["final_iqm_low"] < 400 < row["final_iqm_high"] <= 1000
    assert result["warnings"] == []
    assert read_csv(tmp_path / "out" / "results.csv")[0]["runs"] == "a b"
    page = (tmp_path / "out" / "report.html").read_text()
    assert page.count("data:image/png") == 2 and "http" not in page.replace("base64,", "\0").split("\0")[0]


def test_bootstrap_interval_covers_true_value():
    samples = np.random.default_rng(0).normal(size=(100, 20))
    intervals = [bootstrap_statistic("x", sample, compute_interquartile_mean) for sample in samples]
    assert 88 <= sum(interval["x_low"] < 0 < interval["x_high"] for interval in intervals) < 100


def test_report_warns_of_unfair_comparisons_and_failed_seeds(tmp_path):
    runs = [
        write_synthetic_run(tmp_path / "whole", [[1, 2, 3]]),
        write_synthetic_run(tmp_path / "cut", [[1]], seed=1, stop_reason="SIGTERM"),
        write_synthetic_run(tmp_path / "old", [[]], task="Hopper-v4", steps=500),
    ]
    result = mjx_rwtq.report(runs, tmp_path / "out")
    warnings = "\n".join(result["warnings"])
    for phrase in "differ in task version", "differ in budget", "cut: unfinished", "old: never evaluated":
        assert phrase in warnings and phrase in (tmp_path / "out" / "report.html").read_text()
    assert [(row["failed_seeds"], row["best_mean"]) for row in result["results"]] == [(1, 2), (1, None)]


def test_report_escapes_run_names(tmp_path):
    name = '=1+1,"<img src=x onerror=alert(1)>$\\x$'
    mjx_rwtq.report(write_synthetic_run(tmp_path / name, [[1, 2]], stop_reason=""), tmp_path / "out")
    page = (tmp_path / "out" / "report.html").read_text()
    assert "<img src=x" not in page and "&lt;img src=x" in page
    assert read_csv(tmp_path / "out" / "results.csv")[0]["runs"] == "'" + name
    assert read_csv(tmp_path / "out" / "seeds.csv")[0]["run"] == "'" + name


@pytest.mark.slow
def test_bias_measures_saved_run(cli, small_run):
    (measurement,) = cli("bias", small_run, "--states", 64, "--json").json["seeds"]
    values = {name: estimate["value"]["mean"] for name, estimate in measurement["estimates"].items()}
    assert (measurement["steps"], measurement["states"]) == (3200, 64)
    assert values["min"] < values["weighted"] < values["mean"]
    assert measurement["estimates"]["min"]["bias"]["mean"] == pytest.approx(
        values["min"] - measurement["monte_carlo"]["mean"], abs=1e-3
    )


def test_group_experiments_separates_initial_weights(tmp_path):
    def make_history(name, run_id, steps=300):
        return {"initialized_from": name, "source": {"id": run_id, "seed": 0, "steps": steps}}

    histories = [
        {},
        make_history("a/seed-0", "a"),
        make_history("a/seed-0", "a"),
        make_history("b/seed-0", "b"),
        make_history("a/seed-0", "another a"),
        make_history("a/seed-0", "a", steps=600),
        {"initialized_from": "seed-0", "id": "old"},
        {"initialized_from": "seed-0", "id": "older"},
    ]
    for seed, history in enumerate(histories):
        write_synthetic_run(tmp_path / str(seed), [[1, 2]], seed=seed, history=history)
    labels, run_names = zip(*group_runs(tmp_path), strict=True)
    assert run_names == ("0", "12", "3", "4", "5", "6", "7")
    assert labels[0] == "sac-rwtq" and "init_from=b/seed-0" in labels[2]


def test_report_on_external_task_omits_inapplicable_columns(cli, tmp_path, monkeypatch):
    for seed, fingerprint in enumerate(
        [{"place": "here", "code": "a"}, {"place": "there", "text": "other", "code": "a"}, {"code": "b"}]
    ):
        run = write_synthetic_run(
            tmp_path / str(seed), [[]], "playground:Cart$x^$", seed=seed, history={"task": fingerprint}
        )
        row = {"steps": 9, "train_seconds": 1, "episode_return": 0.05, "reward_$a^$": 0.02}
        rows = row, row | {"steps": 18, "eval_return": 0.0671, "eval_return_stderr": 0.00012}
        (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    figures, render = [], plots._render_png
    monkeypatch.setattr(plots, "_render_png", lambda plot, axes: figures.append(plot) or render(plot, axes))
    out = cli("report", tmp_path, "--output", tmp_path / "out").out
    page = re.sub(r'src=".*?"', "", (tmp_path / "out" / "report.html").read_text())
    assert "seeds 2  best mean 0.0671" in out and "0.0671 <small>&plusmn; 0.000120" in page
    assert not re.search("Paper|Table 3|Bias", page)
    assert "paper" not in (tmp_path / "out" / "results.csv").read_text()
    assert float(read_csv(tmp_path / "out" / "seeds.csv")[0]["best_stderr"]) == 0.00012
    (evaluation, _, training), (term,) = (plot.axes for plot in figures)
    assert "MuJoCo" not in evaluation.get_ylabel()
    assert training.lines[0].get_xydata().tolist() == [[9, 0.05], [18, 0.05]]
    assert term.lines[0].get_ydata().tolist() == [0.02, 0.02]


def group_runs(directory):
    """Return the label and the run names of each experiment."""
    (experiments,) = group_experiments(read_seed_runs(sorted(directory.iterdir()))).values()
    return [(entry.label, "".join(run.run_name for run in entry.seed_runs)) for entry in experiments]


def test_group_experiments_ignores_unused_settings(tmp_path):
    variants = [
        {},
        {"guidance": 0},
        {"decay_steps": 7},
        {"reducer": "min"},
        {"reducer": "min", "rho_per": "batch"},
        {"rho_per": "batch"},
    ]
    for seed, overrides in enumerate(variants):
        write_synthetic_run(tmp_path / str(seed), [[1]], seed=seed, **overrides)
    assert group_runs(tmp_path) == [
        ("sac-rwtq (reducer=random-weighted, rho_per=sample)", "012"),
        ("sac-rwtq (reducer=min)", "34"),
        ("sac-rwtq (reducer=random-weighted, rho_per=batch)", "5"),
    ]


def test_group_experiments_ignores_settings_outside_algorithm_fingerprint(tmp_path):
    variants = [("a", {}), ("a", {"weight_decay": 0.5}), ("b", {"tau": 0.5}), ("a", {"n_step": 7})]
    for seed, (code, overrides) in enumerate(variants):
        history = {"algo": {"code": code, "text": ""}}
        write_synthetic_run(tmp_path / str(seed), [[1]], seed=seed, history=history, **overrides)
    assert [runs for _, runs in group_runs(tmp_path)] == ["01", "2", "3"]


def test_group_experiments_separates_guides_and_mirrors(tmp_path):
    variants = [{}, {"guide": "", "mirror": ""}, {"guide": "a"}, {"guide": "b"}, {"mirror": "a"}]
    for seed, digests in enumerate(variants):
        history = {"task": {"code": "same", "text": str(seed)} | digests}
        write_synthetic_run(tmp_path / str(seed), [[1]], "cart.py:Cart", seed=seed, history=history)
    assert [runs for _, runs in group_runs(tmp_path)] == ["01", "2", "3", "4"]
    assert "predate the fingerprints" in "".join(mjx_rwtq.report(tmp_path, tmp_path / "out")["warnings"])
