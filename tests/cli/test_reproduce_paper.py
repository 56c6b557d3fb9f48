"""The script that runs the paper's grid."""

import argparse
import importlib
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from mjx_rwtq.cli import train
from mjx_rwtq.storage.run_directory import RunDirectory
from support import SMALL, format_flags, make_settings

SCRIPTS = Path(__file__).parents[2] / "scripts"
SMALL_CELL = format_flags({name: SMALL[name] for name in SMALL if name not in ("task", "steps")})
CELL = ["--tasks", SMALL["task"], "--algos", "sac", "--seeds", "1", *SMALL_CELL, "--no-track-bias"]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return importlib.import_module("reproduce_paper")


@pytest.mark.parametrize("on_gpu", [False, True])
def test_grid_keeps_papers_update_ratio(script, tmp_path, on_gpu):
    parser = argparse.ArgumentParser()
    parser.argument_default = argparse.SUPPRESS
    train.add_arguments(parser)
    grid = {"tasks": script.TASKS, "algos": script.REPORTS["table-3"], "preset": "paper", "seeds": "5"}
    for cell in script.make_cells(
        argparse.Namespace(**grid, num_envs=None, trial=None), [], tmp_path, on_gpu
    ):
        actual = train.parse_request(
            **vars(parser.parse_args([*cell.sizes, *cell.arguments]))
        ).resolve_settings("cpu")
        expected = make_settings(actual.task, algo=actual.algo, preset="paper")
        assert actual.num_envs >= 16 if on_gpu else actual.num_envs == 1
        assert actual.count_updates(actual.steps) == expected.count_updates(expected.steps)
        assert actual.algo != "ppo" or actual.iteration_steps == expected.iteration_steps


@pytest.mark.slow
def test_script_skips_finished_cell_and_states_deviation(script, cli, monkeypatch, capsys, tmp_path):
    def run_in_process(command, **_):
        if "-c" in command:  # The platform probe.
            return subprocess.CompletedProcess(command, 0, "cpu")
        result = cli(*command[len(script.CLI_COMMAND) :])
        assert result.code == 0, result.err
        return subprocess.CompletedProcess(command, 0, result.out)

    def run_script():
        assert not script.main()
        return capsys.readouterr()

    for module in "reproduce_paper", "benchmarks.common":
        monkeypatch.setattr(f"{module}.subprocess", SimpleNamespace(run=run_in_process, PIPE=None))
    monkeypatch.setattr(
        sys, "argv", ["reproduce_paper.py", *CELL, "--steps", "800", "--output", str(tmp_path)]
    )
    first, second = run_script(), run_script()
    assert "use 16 in parallel" in first.out and "table-3" in first.out
    assert "is finished" in second.err
    assert len(RunDirectory(tmp_path / f"{SMALL['task']}_sac").load_history()["starts"]) == 1


@pytest.mark.slow
def test_trial_estimates_time_and_writes_nothing(tmp_path):
    command = [sys.executable, SCRIPTS / "reproduce_paper.py", *CELL, "--trial", "1", "--output", tmp_path]
    assert "estimated minutes" in subprocess.check_output(command, text=True)
    assert not any(tmp_path.iterdir())
