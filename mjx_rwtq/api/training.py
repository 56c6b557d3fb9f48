"""`train`."""

import contextlib
import gc
import signal
import time
from collections.abc import Iterator
from typing import Any

from mjx_rwtq.config.settings import Settings
from mjx_rwtq.runtime import nvidia
from mjx_rwtq.runtime.console import open_progress_display
from mjx_rwtq.runtime.files import PathLike
from mjx_rwtq.runtime.jax_settings import use_jax_defaults
from mjx_rwtq.training.progress import Callback, TrainResult
from mjx_rwtq.training.request import TrainRequest


def train(
    task: str | type | None = None,
    *,
    algo: str | type | None = None,
    run: PathLike | None = None,
    config: PathLike | None = None,
    init_from: PathLike | None = None,
    callback: Callback | None = None,
    quiet: bool = False,
    **settings: Any,
) -> TrainResult:
    """Train a policy, or resume the run in the directory `run`.

    SIGINT, SIGTERM and SIGUSR1 save a checkpoint, and are then raised again.

    Args:
        task: A task id, `file.py:Name` or a `Task` subclass. A resumed run needs none.
        algo: An algorithm's name, `file.py:Name` or an `Agent` subclass.
        run: The run directory. It defaults to a new one under `checkpoints/`.
        config: A TOML file of settings.
        init_from: A run whose weights initialize this one, for fine-tuning.
        callback: Gets a `Progress` about twice a second. Returning True saves and stops the run.
        quiet: Hides the progress bar.
        settings: Any [settings](settings.md). They override `config`.
    """
    start_time = time.monotonic()
    nvidia.set_environment_defaults()
    request = TrainRequest(algo, run, config, init_from).parse_flags({"task": task, **settings})
    result = run_request(request, callback, quiet, start_time)
    if result.stop_signal:
        signal.raise_signal(result.stop_signal)
    return result


@use_jax_defaults()
def run_request(
    request: TrainRequest, callback: Callback | None, quiet: bool, start_time: float
) -> TrainResult:
    with _raise_gc_threshold(), contextlib.nullcontext() if quiet else open_progress_display() as show:
        from mjx_rwtq.training.train import run_training

        callbacks = [callback] if callback else []
        if show:
            callbacks.insert(0, lambda progress: show(progress.fraction_done, str(progress)))
        return run_training(request, callbacks, start_time)


@use_jax_defaults()
def resolve_settings(request: TrainRequest) -> Settings:
    """Return the settings that `request` would train with on this device."""
    from mjx_rwtq.runtime import hardware

    hardware.initialize_jax()
    settings = request.resolve_settings(hardware.get_platform())
    if not settings.algo.is_built_in:
        from mjx_rwtq.sim.backends.mujoco_engine import MujocoEngine
        from mjx_rwtq.sim.dynamics import Dynamics
        from mjx_rwtq.training.builder import trace_algorithm

        trace_algorithm(request, settings, Dynamics(request.task.task, engine=MujocoEngine))
    return settings


@contextlib.contextmanager
def _raise_gc_threshold() -> Iterator[None]:
    """Avoid scanning the long-lived objects of imports and traces, which would be a fifth of start-up."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], 200_000))
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
