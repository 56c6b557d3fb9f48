"""Runs a user's task with random actions in C MuJoCo, to find the errors that tracing cannot."""

import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mjx_rwtq.errors import InputError
from mjx_rwtq.runtime.hardware import use_cpu_device
from mjx_rwtq.runtime.source_location import find_exception_location
from mjx_rwtq.sim.backends import batching
from mjx_rwtq.sim.backends.engine import DataView, get_data_field
from mjx_rwtq.sim.backends.mujoco_engine import MujocoEngine
from mjx_rwtq.sim.checked_task import OBSERVE_METHODS
from mjx_rwtq.sim.dynamics import Dynamics
from mjx_rwtq.sim.numerical_errors import DIVERGENCE_HINT, INVALID_VALUE_HINT, detect_divergence
from mjx_rwtq.sim.state import SimState
from mjx_rwtq.sim.validation import mirror_check
from mjx_rwtq.sim.validation.reference_samples import ReferenceSampler
from rwtq_envs.task import (
    SharedStateTask,
    Snapshot,
    StepOutcomes,
    Task,
    is_inherited_from_built_in,
    overrides_method,
)

_log = logging.getLogger(__name__)
_EPISODE_COUNT, _STEP_COUNT = 16, 50


def validate_task(task: Task, uses_mirror: bool = True) -> None:
    """Raise `InputError` for an index out of bounds, a non-finite value, divergence or a wrong `mirror`."""
    with use_cpu_device():
        dynamics = Dynamics(task, engine=MujocoEngine)
        if dynamics.model is None:  # An external environment is not checked.
            return
        _require_indices_in_bounds(dynamics)
        has_mirror = uses_mirror and overrides_method(task, "mirror") and not task.levels
        batch_size = mirror_check.EPISODE_COUNT if has_mirror else _EPISODE_COUNT
        sampler = ReferenceSampler(batching.make_mujoco_backend(dynamics), batch_size)
        snapshots, states = sampler.sample_initial_states()
        _check_rollouts(sampler, jax.tree.map(lambda x: x[:_EPISODE_COUNT], jax.device_get(states)))
        if has_mirror:
            mirror_check.require_symmetric(sampler, snapshots)
    if hasattr(task, "apply_shared_state") and not isinstance(task, SharedStateTask):
        _log.warning("Ignoring %s.apply_shared_state; subclass SharedStateTask.", type(task).__name__)
    if not is_inherited_from_built_in(task, "free_axes"):
        for axis, reason in dynamics.unsafe_axes.items():
            _log.warning("Ignoring qpos[%d] in %s.free_axes, because %s.", axis, type(task).__name__, reason)


def _require_indices_in_bounds(dynamics: Dynamics) -> None:
    """Call the methods with NumPy arrays, which raise `IndexError` where JAX would clamp the index."""
    task, (_, state, control) = dynamics.task, dynamics.input_shapes
    _ = dynamics.output_shapes  # Tracing errors take precedence.
    memory, control = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), (state.memory, control))
    data = DataView(lambda name: get_data_field(task.home, name))
    before = Snapshot(task.home.qpos, task.home.qvel, memory)
    arguments: dict[str, Any] = {"reward": (before, data, control), "next_memory": (memory, data, control)}
    arguments |= {"inputs": (data, memory, control), "restart": (np.zeros(2, np.uint32), before)}
    for method in *OBSERVE_METHODS, "terminated", "measures", *arguments:
        try:
            with np.errstate(all="ignore"):
                jax.eval_shape(lambda name=method: getattr(task, name)(*arguments.get(name, (data, memory))))
        except IndexError as error:
            raise InputError(
                f"{type(task).__name__}.{method} uses an index out of bounds"
                f"{find_exception_location(error)} ({error}); indices are zero-based"
            ) from error
        except Exception:  # The method uses a feature that only JAX arrays have.
            continue


def _check_rollouts(sampler: ReferenceSampler, states: SimState) -> None:
    """Step `_EPISODE_COUNT` initial `states` with random actions. `sampler` may have a larger batch."""
    dynamics, task = sampler.backend.dynamics, sampler.backend.dynamics.task
    _require_finite_snapshots(task, "reset", states.snapshot)
    _require_finite_observations(dynamics, states.observation, "in an initial state")

    is_running, divergence_count = np.ones(_EPISODE_COUNT, bool), 0
    inputs_fn = jax.jit(jax.vmap(dynamics.checked_task.inputs))
    guide_fn = jax.jit(jax.vmap(dynamics.checked_task.guide))
    for step in range(1, min(_STEP_COUNT, task.episode_steps) + 1):
        controls = np.asarray(sampler.sample_controls())[:_EPISODE_COUNT]
        output, context = sampler.step(states, controls), f"in step {step} of random actions"
        for name, values in jax.device_get(inputs_fn(states.memory, controls, states.motion)).items():
            _require_finite(task, "inputs", f"a {name}", values[is_running], context)
        states, output = output.world, jax.device_get(output)
        has_diverged = is_running & np.asarray(detect_divergence(dynamics, states))
        is_running, divergence_count = is_running & ~has_diverged, divergence_count + has_diverged.sum()
        for name, term in output.terms.items():
            _require_finite(task, "reward", f"a term {name!r}", term[is_running], context)
        for name, value in output.measures.items():
            _require_finite(task, "measures", f"a measure {name!r}", value[is_running], context)
        _require_finite(task, "reward", "a reward", output.reward[is_running], context)
        _require_finite_observations(dynamics, output.world.observation[is_running], context)
        if overrides_method(task, "guide"):
            _require_finite(task, "guide", "an action", guide_fn(states.observation)[is_running], context)
        if step == 1 and overrides_method(task, "restart"):
            keys = jax.random.split(jax.random.key(1), _EPISODE_COUNT)
            snapshots = jax.jit(jax.vmap(dynamics.checked_task.restart))(keys, states.snapshot)
            _require_finite_snapshots(task, "restart", jax.tree.map(lambda x, m=is_running: x[m], snapshots))
        if step == 1 and isinstance(task, SharedStateTask):
            _require_finite_shared_state(dynamics, states.snapshot, is_running)
        is_running &= ~output.terminated
        if step == 1 and output.terminated.all() and task.episode_steps > 1:
            _log.warning("Every episode ends at its first step; check terminated at the initial state.")
    if divergence_count:
        message = (
            f"the physics of {type(task).__name__} diverged in {divergence_count} of {_EPISODE_COUNT} "
            f"episodes of random actions; {DIVERGENCE_HINT}"
        )
        if divergence_count > _EPISODE_COUNT // 2:
            raise InputError(message)
        _log.warning("warning: %s.", message)


def _require_finite_snapshots(task: Task, method: str, snapshots: Snapshot) -> None:
    for name, values in ({"qpos": snapshots.qpos, "qvel": snapshots.qvel} | snapshots.parameters).items():
        _require_finite(task, method, f"a {name}", values, "in an initial state")


def _require_finite_shared_state(dynamics: Dynamics, snapshots: Snapshot, is_running: np.ndarray) -> None:
    """Check a step in which no episode ends, where a mean over the ended episodes is 0 / 0."""
    done, checked_task = jnp.zeros_like(is_running), dynamics.checked_task
    outcomes = StepOutcomes(done, done, snapshots)
    result = jax.jit(checked_task.update_shared_state)(checked_task.init_shared_state(), outcomes)
    for leaf in jax.tree.leaves(result) if is_running.all() else ():  # A diverged state is not finite.
        if np.isnan(leaf).any():  # Infinity is valid, as the initial value of a minimum.
            _require_finite(dynamics.task, "update_shared_state", "a value", leaf, "when no episode ends")


def _require_finite_observations(dynamics: Dynamics, observations: Any, context: str) -> None:
    parts = np.split(np.asarray(observations), [dynamics.actor_observation_size], axis=1)
    for method, part in zip(OBSERVE_METHODS, parts, strict=True):
        _require_finite(dynamics.task, method, "an observation", part, context)


def _require_finite(task: Task, method: str, label: str, values: Any, context: str) -> None:
    for index in np.argwhere(~np.isfinite(values)):
        line_number = getattr(type(task), method).__code__.co_firstlineno
        location = f" at index {index[1]}" if len(index) > 1 else ""
        raise InputError(
            f"{type(task).__name__}.{method} (line {line_number}) returns {label} that is "
            f"{values[tuple(index)]}{location}, {context}; {INVALID_VALUE_HINT}"
        )
