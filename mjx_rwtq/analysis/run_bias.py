"""Measures the estimation bias of a saved run's critics."""

from typing import Any

import jax

from mjx_rwtq.agents import user_algorithm
from mjx_rwtq.config.settings import Settings
from mjx_rwtq.errors import InputError
from mjx_rwtq.runtime.console import log_phase
from mjx_rwtq.sim.backends import selection
from mjx_rwtq.storage.checkpoints import load_latest_state
from mjx_rwtq.storage.run_directory import RunDirectory
from mjx_rwtq.training import state
from mjx_rwtq.training.bias import BiasMeter
from mjx_rwtq.training.builder import check_code_unchanged
from mjx_rwtq.training.collector import make_spaces
from mjx_rwtq.training.loops import make_loop
from mjx_rwtq.user_code.source import TaskSource
from mjx_rwtq.world_model.selection import record_predicted_fields


def measure_run_bias(
    run: RunDirectory,
    settings: Settings,
    source: TaskSource,
    seed_indices: list[int],
    state_count: int,
    seed: int,
) -> list[dict[str, Any]]:
    """Measure each seed's bias on the training physics, whose returns its critics predict."""
    diverged_seeds = run.load_history()["starts"][-1].get("diverged_seeds", []) if settings.seeds > 1 else []
    seed_indices = [index for index in seed_indices if settings.all_seeds[index] not in diverged_seeds]
    if not seed_indices:
        raise InputError(f"cannot measure the bias of {run.path}: every requested seed has diverged")
    checkpoints = [load_latest_state(run, index) for index in seed_indices]
    with log_phase(f"Loading {source.id}"):
        dynamics = selection.make_dynamics(source.task, settings.physics, settings.simplified_physics)
        if settings.algo.is_model_based:
            dynamics = record_predicted_fields(dynamics)
        spaces = make_spaces(settings, dynamics)
        check_code_unchanged(run, source, user_algorithm.compute_algorithm_fingerprint(settings, spaces))
    with log_phase("Preparing the physics"):
        loop = make_loop(settings, selection.select_backend(dynamics, settings.physics, num_envs=state_count))
        meter = BiasMeter(loop, state_count)
        shapes: state.TrainState = jax.eval_shape(loop.init, 0)
    measurements = []
    for index, arrays in zip(seed_indices, checkpoints, strict=True):
        trained = state.from_arrays(shapes._replace(experience=None), arrays)
        row = {"seed": settings.seed + index, "steps": int(trained.iteration) * settings.iteration_steps}
        with log_phase(f"Measuring seed {row['seed']} at {state_count:,} states"):
            measurements.append(row | meter.measure(trained.learner, trained.collection.scales, seed))
    return measurements
