"""`report` and `bias`."""

import logging
import os
from collections.abc import Iterable
from typing import Any

from mjx_rwtq.api.policies import write_output
from mjx_rwtq.config.parsers import IntegerParser
from mjx_rwtq.config.settings import SEED
from mjx_rwtq.errors import InputError
from mjx_rwtq.runtime.files import PathLike, expand_user_path
from mjx_rwtq.runtime.jax_settings import use_jax_defaults
from mjx_rwtq.storage.run_directory import find_runs, locate_run
from mjx_rwtq.training import request

_log = logging.getLogger(__name__)


def report(runs: PathLike | Iterable[PathLike], output: PathLike) -> dict[str, Any]:
    """Compare runs, and write `report.html`, `results.csv`, `seeds.csv` and the figures.

    Args:
        runs: Run directories, their `seed-N` directories, or directories that contain runs.
        output: The directory to write into.

    Returns:
        `output`, `warnings`, and `results`, with one row per experiment.
    """
    requested = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    paths = [path for run in requested for path in find_runs(expand_user_path(run))]
    if not paths:
        raise InputError("no run was given; name at least one run directory")
    output_directory = expand_user_path(output)

    from mjx_rwtq.analysis import experiments, report

    sections = report.build_sections(experiments.read_seed_runs(paths))
    for name, content in report.render_files(sections).items():
        write_output(output_directory / name, content)
    warnings = [warning for section in sections for warning in section.warnings]
    for warning in warnings:
        _log.warning("warning: %s", warning)
    results = [row for section in sections for row in section.results]
    return {"output": str(output_directory), "results": results, "warnings": warnings}


@use_jax_defaults()
def bias(
    run: PathLike,
    states: int = 512,
    seed: int = 0,
    task: str | type | None = None,
    algo: str | type | None = None,
) -> dict[str, Any]:
    """Compare the critics' estimates in a run's newest checkpoint with Monte Carlo returns.

    Args:
        run: A run directory.
        states: The number of independent states to measure at.
        seed: The random seed of the measurement.
        task: A user's task, as `file.py:Name` or a class, if its file has moved.
        algo: A user's algorithm, likewise.

    Returns:
        `task`, `algo`, and `seeds`, with the estimates and their bias for each seed.
    """
    states, seed = IntegerParser(2, 2**16)("states", states), SEED("seed", seed)
    directory, seed_indices = locate_run(expand_user_path(run))
    source = directory.load_task(task)
    settings = directory.load_settings(request.load_run_algorithm(directory, algo))

    from mjx_rwtq.analysis.run_bias import measure_run_bias
    from mjx_rwtq.runtime import hardware

    hardware.initialize_jax()
    rows = measure_run_bias(directory, settings, source, seed_indices, states, seed)
    return {"task": settings.task, "algo": settings.algo, "seeds": rows}
