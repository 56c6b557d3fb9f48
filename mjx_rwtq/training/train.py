"""One launch of a run, from a `TrainRequest` to a saved `TrainResult`."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import logging
import platform
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from mjx_rwtq.config.settings import BUDGET, Settings, get_group_names
from mjx_rwtq.errors import RunError
from mjx_rwtq.evaluation.evaluator import Evaluator, make_evaluator
from mjx_rwtq.evaluation.workers import WorkerPoolEvaluator
from mjx_rwtq.runtime import hardware, machine
from mjx_rwtq.runtime.console import log_phase
from mjx_rwtq.storage import wandb_log
from mjx_rwtq.storage.checkpoints import CheckpointStore
from mjx_rwtq.storage.metrics import read_rows
from mjx_rwtq.storage.run_directory import RunDirectory
from mjx_rwtq.training import processes
from mjx_rwtq.training.builder import TrainerBuilder
from mjx_rwtq.training.progress import Callback, TrainResult, get_exit_code
from mjx_rwtq.training.recorder import FIRST_EPISODE_SEED, Recorder
from mjx_rwtq.training.request import TrainRequest
from mjx_rwtq.training.runner import TrainRunner, compute_mean
from mjx_rwtq.training.scheduling import StopSignals
from mjx_rwtq.user_code.source import TaskSource

_log = logging.getLogger(__name__)
_MAX_EVAL_WORKERS = 16
_PACKAGES = "mjx-rwtq", "jax", "flax", "optax", "orbax-checkpoint", "mujoco-mjx", "gymnasium", "llvmlite"


def run_training(request: TrainRequest, callbacks: Sequence[Callback], start_time: float) -> TrainResult:
    """Train, and return the same result in every process. `start_time` is from `time.monotonic`."""
    machine.limit_xla_threads()
    processes.join_cluster(request.placement)
    with processes.propagate_errors():
        builder = TrainerBuilder(request)
        if not processes.is_leader():
            return _run_follower(builder)
        result = _run_leader(builder, callbacks, start_time)
        processes.exchange_messages(result=dataclasses.asdict(result))
        return result


def _run_follower(builder: TrainerBuilder) -> TrainResult:
    """Execute the leader's commands until it sends the result."""
    builder.compile()
    with StopSignals() as signals:
        while "result" not in (command := processes.exchange_messages(signal=signals.received)[0]):
            if "advance" in command:
                builder.executor.advance(command["advance"])
            else:
                builder.executor.get_checkpoint_states()
    result = command["result"]
    for name in "best_returns", "best_stderrs":  # JSON converted the seeds to strings.
        result[name] = {int(seed): value for seed, value in result[name].items()}
    return TrainResult(**result | {"run": Path(result["run"])})


def _run_leader(builder: TrainerBuilder, callbacks: Sequence[Callback], start_time: float) -> TrainResult:
    request, settings = builder.request, builder.settings
    if settings.wandb_project:
        wandb_log.check_installed()
    run = request.run or RunDirectory.create(Path("checkpoints"), settings.task)
    with run.acquire_lock(), contextlib.ExitStack() as cleanup:
        request.check_run_unchanged()
        _log_launch(builder, run)
        try:
            workers = _start_workers(request.task, settings, cleanup)  # They start up during compilation.
            builder.compile()
            _record_launch(builder, run)
            checkpoints = CheckpointStore(run.checkpoints_path)
            checkpoints.rename_damaged(builder.resume_steps)
            with log_phase("Preparing evaluation and logging"):
                wandb_logs = _start_wandb_logs(settings, run, cleanup)
                recorders = _make_recorders(builder, run, workers, wandb_logs)
                metadata: dict[str, Any] = {"task_origin": request.task.fingerprint}
                metadata |= {"task_options": settings.options} if settings.options else {}
                extract = functools.partial(builder.policy_extractor, **metadata)
                runner = TrainRunner(
                    builder.executor, extract, recorders, checkpoints, builder.resume_seconds
                )
            startup_seconds = time.monotonic() - start_time
            reason = runner.run(callbacks)
            run.record_stop(reason, list(runner.divergence_messages))
            if runner.write_error:
                raise runner.write_error
        except OSError as error:
            raise RunError(
                f"cannot write to {run.path}: {error.strerror or error}. Earlier checkpoints are kept; "
                "free disk space or restore write access, then run the same command"
            ) from error
        _raise_if_failed(runner, reason)
        for log in wandb_logs.values():
            log.finish(get_exit_code(reason))

    if runner.schedule.steps == builder.resume_steps:
        _log.warning("The run had already met its %s; increase that setting to continue.", reason)
    recorder_by_seed = dict(zip(settings.all_seeds, recorders, strict=True))
    return TrainResult(
        run=run.path,
        task=settings.task,
        steps=runner.schedule.steps,
        updates=max(row["updates"] for row in runner.rows.values()),
        train_seconds=runner.schedule.train_seconds,
        startup_seconds=startup_seconds,
        physics=builder.executor.loop.backend.name,
        physics_note=builder.executor.loop.backend.note,
        best_return=compute_mean(recorder.best_return for recorder in recorders),
        best_returns={seed: recorder.best_return for seed, recorder in recorder_by_seed.items()},
        best_stderrs={seed: recorder.best_stderr for seed, recorder in recorder_by_seed.items()},
        stopped_by=reason,
    )


def _raise_if_failed(runner: TrainRunner, stop_reason: str) -> None:
    if runner.error is not None:
        raise runner.error
    if runner.divergence_messages and stop_reason in get_group_names(BUDGET) | {"diverged"}:
        others = ", and the other seeds finished" if runner.rows else ""
        raise RunError(
            f"{'; '.join(runner.divergence_messages.values())}. The best policy and the last finite "
            f"checkpoint are kept{others}; try a new run with a lower --learning-rate"
        )


def _log_launch(builder: TrainerBuilder, run: RunDirectory) -> None:
    devices = (f"{builder.mesh.size} x " if builder.mesh.size > 1 else "") + hardware.get_device_name()
    _log.info(
        "Training %s on %s (%s), in %s. Compiling; the first launch takes longest.",
        *(builder.settings.algo, builder.settings.task, devices, run.path),
    )
    if simplification := builder.dynamics.simplification:
        _log.warning(
            "Training on simplified physics: %s. Evaluation uses the original model.", simplification
        )


def _record_launch(builder: TrainerBuilder, run: RunDirectory) -> None:
    """Append this launch to `run.json`, and write `config.toml`."""
    request, backend = builder.request, builder.executor.loop.backend
    history: dict[str, Any] = (
        run.load_history() if run.exists else {"id": uuid.uuid4().hex[:12], **request.lineage, "starts": []}
    )
    history |= {"task": request.task.fingerprint, "algo": builder.algo_fingerprint}
    directories = run.get_seed_directories(builder.settings)
    rows = (row for directory in directories for row in read_rows(directory.metrics_path))
    launch = {
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "steps": builder.resume_steps,
        "discarded_metrics": any(row["steps"] > builder.resume_steps for row in rows),
        "device": hardware.get_device().device_kind,
        "devices": builder.mesh.size,
        "processes": jax.process_count(),
        "physics": backend.name,
        "fallback_reason": backend.fallback_reason,
        "networks": {
            name: f"XLA: {reason}" if reason else "kernels" for name, reason in builder.xla_reasons.items()
        },
        "fallbacks": hardware.get_fallbacks(),
        "simplification": backend.dynamics.simplification,
        "versions": {"python": platform.python_version()} | {name: _get_version(name) for name in _PACKAGES},
    }
    history["starts"].append(launch)
    run.save(builder.executor.loop.settings, history)


def _get_version(package: str) -> str | None:
    """Return None for a package that is importable without being installed, as in a checkout."""
    return next((entry.version for entry in importlib.metadata.distributions(name=package)), None)


def _start_workers(task: TaskSource, settings: Settings, cleanup: contextlib.ExitStack) -> Evaluator | None:
    """Start evaluation processes on the cores that training on a GPU leaves idle, which are all but one."""
    if hardware.get_platform() == "cpu" or not task.is_gymnasium_task:
        return None
    count = min(settings.eval_episodes, max(machine.get_core_count() - 1, 1), _MAX_EVAL_WORKERS)
    workers = WorkerPoolEvaluator(task.id, settings.eval_episodes, FIRST_EPISODE_SEED, count, task.options)
    return cleanup.enter_context(contextlib.closing(workers))


def _start_wandb_logs(
    settings: Settings, run: RunDirectory, cleanup: contextlib.ExitStack
) -> dict[int, wandb_log.WandbLog]:
    """Return a log for each seed, or none if `wandb_project` is not set."""
    logs = {}
    for seed in settings.all_seeds if settings.wandb_project else ():
        name, run_id = f"{run.path.resolve().name}-{seed}", wandb_log.make_run_id(run.load_history(), seed)
        logs[seed] = cleanup.enter_context(contextlib.closing(wandb_log.WandbLog(settings, name, run_id)))
    return logs


def _make_recorders(
    builder: TrainerBuilder,
    run: RunDirectory,
    workers: Evaluator | None,
    wandb_logs: dict[int, wandb_log.WandbLog],
) -> list[Recorder]:
    task, settings, backend = builder.request.task, builder.settings, builder.executor.loop.backend
    evaluator = workers or make_evaluator(task, settings.eval_episodes, FIRST_EPISODE_SEED, backend)
    return [
        Recorder(evaluator, directory, builder.resume_steps, settings.target_return, wandb_logs.get(seed))
        for seed, directory in zip(settings.all_seeds, run.get_seed_directories(settings), strict=True)
    ]
