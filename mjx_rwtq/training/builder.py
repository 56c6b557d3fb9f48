"""Builds a compiled executor with its initial state. Every process does this, and it writes no files."""

import hashlib
import logging

import jax
import numpy as np

from mjx_rwtq.agents import user_algorithm
from mjx_rwtq.config import toml_file
from mjx_rwtq.config.identifiers import is_same_task
from mjx_rwtq.config.settings import Settings
from mjx_rwtq.config.settings.families import OffPolicySettings
from mjx_rwtq.config.validation import check_action_type, check_observed_values
from mjx_rwtq.errors import InputError
from mjx_rwtq.runtime import hardware
from mjx_rwtq.runtime.console import log_phase, log_validation_phase
from mjx_rwtq.sim.backends import selection
from mjx_rwtq.sim.dynamics import Dynamics
from mjx_rwtq.sim.validation import dry_run
from mjx_rwtq.storage.checkpoints import CheckpointStore, load_latest_state
from mjx_rwtq.storage.run_directory import RunDirectory, list_checkpoint_steps
from mjx_rwtq.training import processes, sharding
from mjx_rwtq.training.collector import make_spaces
from mjx_rwtq.training.executor import SeedExecutor, make_executor
from mjx_rwtq.training.loops import make_loop
from mjx_rwtq.training.memory import MemoryRequirements
from mjx_rwtq.training.policy_extractor import PolicyExtractor
from mjx_rwtq.training.request import TrainRequest
from mjx_rwtq.training.settings_review import SettingReads
from mjx_rwtq.training.state import (
    Arrays,
    TrainState,
    adapt_normalizers,
    drop_return_statistics,
    extract_weights,
    from_arrays,
)
from mjx_rwtq.user_code.definition import Fingerprint
from mjx_rwtq.user_code.fingerprint import has_code_changed
from mjx_rwtq.user_code.source import TaskSource
from mjx_rwtq.world_model.selection import record_predicted_fields

_log = logging.getLogger(__name__)
_MEAN, _VARIANCE = "scales.observations.mean", "scales.observations.variance"


class TrainerBuilder:
    """The constructor runs every check that needs no compiled physics. `compile` does the rest."""

    def __init__(self, request: TrainRequest) -> None:
        self.request, source = request, request.task
        self.settings = settings = request.resolve_settings(hardware.get_platform())
        self.mesh = sharding.make_mesh(settings, request.placement.devices)
        if jax.process_count() > 1 and source.is_external_env:
            raise InputError(
                f"{source.id} can train in one process only; remove --distributed and --coordinator"
            )
        self.dynamics = selection.make_dynamics(source.task, settings.physics, settings.simplified_physics)
        check_action_type(settings, bool(source.task.levels))
        if settings.algo.is_model_based:
            self.dynamics = record_predicted_fields(self.dynamics)
        if not request.resumed_run:  # A run that was valid when it was created must remain resumable.
            check_observed_values(settings, self.dynamics.actor_observation_size)
        if settings.penalty_ramp:
            self.dynamics.require_reward_terms()
        self.algo_fingerprint, self._rate_names = trace_algorithm(request, settings, self.dynamics)
        if request.run and list_checkpoint_steps(request.run.checkpoints_path):
            check_code_unchanged(request.run, source, self.algo_fingerprint)
        if not source.is_built_in:
            with log_validation_phase(f"Trying the task with random actions ({hardware.get_device_name()})"):
                dry_run.validate_task(source.task, uses_mirror=isinstance(settings, OffPolicySettings))
        self._memory = MemoryRequirements.estimate(settings, self.dynamics, self.mesh.size)
        self._memory.check_available()
        self.resume_steps, self.resume_seconds = 0, 0.0  # Of the checkpoint, once `compile` has loaded one.

    def build_executor(self) -> SeedExecutor:
        """Select the physics backend, and return an executor that is not compiled and has no state."""
        envs_per_device = self.settings.seeds * self.settings.num_envs // self.mesh.size
        backend = selection.select_backend(self.dynamics, self.settings.physics, envs_per_device)
        return make_executor(make_loop(self.settings, backend, self._rate_names), self.mesh)

    def compile(self) -> None:
        """Compile `executor`, and initialize its state or restore it from the latest checkpoint."""
        self.executor = executor = self.build_executor()
        self.policy_extractor, weights = PolicyExtractor(executor.loop), self._load_initial_weights()
        with log_phase("Compiling the training program"):
            self._memory.check_available(executor.scratch_bytes)
        # By network name, the reason that it uses XLA, or "" if it uses the custom kernels.
        self.xla_reasons = {net.name: net.xla_reason for net in executor.device_loop.agent.networks}
        for reason in dict.fromkeys(filter(None, self.xla_reasons.values())):
            names = [name for name in self.xla_reasons if self.xla_reasons[name] == reason]
            _log.info("Using XLA for the %s, because %s.", " and the ".join(names), reason)
        with log_phase("Setting up the environments and the learner"):
            self._initialize_or_resume(weights)

    def _load_initial_weights(self) -> Arrays:
        request, settings = self.request, self.executor.loop.settings
        if not (run := request.source_run):
            return {}
        weights = load_source_weights(run, request.source_seed_index, request.task, self.executor.shapes)
        weights = adapt_normalizers(weights, run.load_settings(), settings)
        if "alpha" in request.overrides or not settings.values["learn_alpha"]:
            weights.pop("agent.actor.params.log_alpha", None)
        return weights

    def _initialize_or_resume(self, weights: Arrays) -> None:
        executor, run, settings = self.executor, self.request.run, self.executor.loop.settings
        checkpoint = CheckpointStore(run.checkpoints_path).load_latest() if run else None
        processes.check_agreement(
            settings=hashlib.sha256(toml_file.format_config(settings).encode()).hexdigest(),
            task=(self.request.task.fingerprint or {}) | {"place": None},
            algorithm=self.algo_fingerprint and self.algo_fingerprint["code"],
            physics=executor.loop.backend.name,
            checkpoint=checkpoint and checkpoint.steps,
        )
        if checkpoint is None:
            executor.initialize(weights)
            return
        _log.info("Resuming from step %s.", f"{checkpoint.steps:,}")
        groups = checkpoint.groups
        if executor.shapes.experience is not None and "buffer_0" not in groups:
            _log.warning("The checkpoint has no replay buffer, so training resumes with an empty one.")
        arrays = (groups.pop(f"state_{i}") | groups.pop(f"buffer_{i}", {}) for i in range(settings.seeds))
        executor.resume([from_arrays(executor.shapes, seed_arrays) for seed_arrays in arrays])
        self.resume_steps, self.resume_seconds = checkpoint.steps, checkpoint.metadata["train_seconds"]


def check_code_unchanged(run: RunDirectory, task: TaskSource, algo_fingerprint: Fingerprint | None) -> None:
    """Raise `InputError` if the fingerprint of the task or the algorithm differs from that in `run`."""
    task_change = task.describe_changes(run.load_task_fingerprint())
    if task_change or has_code_changed(run.load_algo_fingerprint(), algo_fingerprint):
        subject = (
            f"the {task_change} of {task.id}" if task_change else f"the code of {run.load_settings().algo}"
        )
        raise InputError(
            f"{subject} has changed since {run.path} was saved; revert the change, "
            f"or fine-tune in a new run with --init-from {run.path}"
        )


def trace_algorithm(
    request: TrainRequest, settings: Settings, dynamics: Dynamics
) -> tuple[Fingerprint | None, set[str]]:
    """Return a custom algorithm's fingerprint, and the names of the rates that may be traced.

    Raise `InputError` if the algorithm never reads a requested setting.
    """
    spaces, rate_names = make_spaces(settings, dynamics), set(settings.get_rates())
    if settings.algo.is_built_in:
        return None, rate_names
    reads = SettingReads(settings)
    with log_validation_phase(f"Tracing {settings.algo}"):
        algo_fingerprint = user_algorithm.compute_algorithm_fingerprint(reads.recorded_settings, spaces)
    request.review.check_used(settings, reads)
    # A user's code may branch on any setting that it reads, and may build optimizers from any rate.
    builds_optimizers = any(
        map(settings.algo.definition.member.is_overridden, ("__init__", "make_optimizer"))
    )
    return algo_fingerprint, set() if builds_optimizers else rate_names - reads.by_user_code


def load_source_weights(run: RunDirectory, seed_index: int, task: TaskSource, shapes: TrainState) -> Arrays:
    """Load the weights of one seed of `run`, to fine-tune them on `task` in a state of `shapes`.

    Edited code or different options count as a different task, whose rewards may have any scale.
    """
    arrays, source = load_latest_state(run, seed_index), run.load_settings()
    is_unchanged = is_same_task(source.task, task.id) and source.options == task.options
    if is_unchanged and not task.describe_changes(run.load_task_fingerprint()):
        return extract_weights(arrays, shapes)
    count = shapes.collection.scales.observations.mean.size - len(arrays[_MEAN])
    if (index := source.observed_values) and count > 0:
        if source.actor_groups or source.critic_groups:
            raise InputError(
                f"{run.path} combines observed_values with actor_groups or critic_groups, so its weights "
                "cannot be extended to another task; pass a run with only one of them"
            )
        arrays = {name: _insert_zero_inputs(name, array, index, count) for name, array in arrays.items()}
    return drop_return_statistics(extract_weights(arrays, shapes))


def _insert_zero_inputs(name: str, array: np.ndarray, index: int, count: int) -> np.ndarray:
    """Insert `count` observation dimensions at `index`. Their weights are zero, so outputs are unchanged."""
    if name in (_MEAN, _VARIANCE):
        axis = -1
    elif name.endswith("dense_0.kernel"):
        axis = -2
    else:
        return array
    return np.insert(array, [min(index, array.shape[axis])] * count, 0, axis)
