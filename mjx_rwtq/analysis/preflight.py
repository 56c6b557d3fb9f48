"""Validates a task before training, and measures the speed, accuracy and memory use of its physics."""

import time
from typing import Any

from mjx_rwtq.config import defaults
from mjx_rwtq.runtime import hardware
from mjx_rwtq.runtime.console import log_phase, log_validation_phase
from mjx_rwtq.sim.backends import batching, selection
from mjx_rwtq.sim.backends.batching import Backend
from mjx_rwtq.sim.validation import dry_run
from mjx_rwtq.sim.validation.backend_check import BackendComparison, find_differences
from mjx_rwtq.sim.validation.reference_samples import SAMPLE_SIZE, ReferenceSampler
from mjx_rwtq.training.memory import MemoryRequirements
from mjx_rwtq.training.task_defaults import compute_task_defaults
from mjx_rwtq.user_code.source import TaskSource


def run_preflight(source: TaskSource, physics: str, num_envs: int | None) -> dict[str, Any]:
    """Check the task as `train` would run it with default settings, including any simplified physics."""
    task, platform, start_time = source.task, hardware.get_platform(), time.monotonic()
    overrides: dict[str, Any] = {"task": source.id} | ({"algo": "dqn"} if task.levels else {})
    overrides |= {"num_envs": num_envs} if num_envs else {}
    settings = defaults.resolve_new_settings(overrides, platform, compute_task_defaults(task, platform))
    dynamics = selection.make_dynamics(task, physics, settings.simplified_physics)
    with log_validation_phase("Trying the task with random actions"):
        dry_run.validate_task(task)
    memory = MemoryRequirements.estimate(settings, dynamics, device_count=1)
    memory.check_available()

    backend = selection.select_backend(dynamics, physics, num_envs=settings.num_envs)
    compile_seconds = time.monotonic() - start_time
    with log_phase("Measuring the physics"):
        measurements = _measure_backend(backend, settings.num_envs)
    return {
        "task": source.id,
        "observation_size": dynamics.actor_observation_size,
        "critic_only_size": dynamics.observation_size - dynamics.actor_observation_size,
        "action_size": dynamics.action_size,
        "reward_terms": dynamics.reward_term_names,
        "measures": sorted(dynamics.output_shapes.measures),
        "randomized": sorted(dynamics.input_shapes[0].parameters),
        "episode_steps": task.episode_steps,
        "physics": backend.name,
        "physics_note": backend.note,
        "compile_seconds": compile_seconds,
        "num_envs": settings.num_envs,
        **measurements,
        "memory_bytes": memory.buffer_bytes + memory.state_bytes + memory.checkpoint_bytes,
        "buffer_bytes": memory.buffer_bytes,
    }


def _measure_backend(backend: Backend, num_envs: int) -> dict[str, Any]:
    dynamics = backend.dynamics
    sampler = ReferenceSampler(batching.make_mujoco_backend(dynamics) if dynamics.model else backend)
    rollouts = sampler.sample_rollouts()
    comparison = BackendComparison(backend, rollouts, num_envs)
    result: dict[str, Any] = {"steps_per_second": comparison.measure_throughput(), "differing_values": []}
    if not dynamics.model:  # An external environment cannot be compared with C MuJoCo.
        undefined_keys = "error_median", "error_p90", "matches_mujoco", "mujoco_steps_per_second"
        return result | dict.fromkeys(undefined_keys)
    errors = comparison.compute_state_errors()
    # Another batch size would compile the step again. Only in C MuJoCo do the extra rows cost more.
    batch_size = SAMPLE_SIZE if backend.name == "mujoco" else num_envs
    differences = find_differences(backend, sampler, batch_size, rollouts)
    return result | {
        "error_median": errors.median,
        "error_p90": errors.p90,
        "matches_mujoco": not differences,
        "differing_values": [name for name in differences if name != "the physics state"],
        "mujoco_steps_per_second": comparison.measure_mujoco_throughput(),
    }
