"""Joins a task to an engine: one environment as pure functions, which a backend batches."""

import functools
import logging
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from mjx_rwtq.errors import InputError
from mjx_rwtq.sim.backends.engine import Engine, ExternalEngine, get_data_field, get_state_sizes
from mjx_rwtq.sim.backends.mjx_engine import MjxEngine
from mjx_rwtq.sim.checked_task import CheckedTask, TaskOutput
from mjx_rwtq.sim.invariance import find_simplification_conflict, find_unsafe_axes
from mjx_rwtq.sim.models import build_simulation_model, load_original_model
from mjx_rwtq.sim.observations import ObservationSpec
from mjx_rwtq.sim.state import SimState, StepOutput, merge_logged_values
from mjx_rwtq.sim.task_analysis import TaskAnalysis
from rwtq_envs.adapter import ExternalEnvAdapter
from rwtq_envs.task import Data, Named, SharedStateTask, Snapshot, StepOutcomes, Task, overrides_method

_log = logging.getLogger(__name__)
EngineFactory = Callable[[Task, mujoco.MjModel], Engine]


def scale_action(task: Task, action: jax.Array) -> jax.Array:
    """Map an agent's continuous action from [-1, 1] to the task's bounds."""
    low, high = task.action_bounds
    return (low + high) / 2 + jnp.clip(action, -1, 1) * ((high - low) / 2)


class Dynamics:
    """The `start` and `step` of one environment. An external one ignores `simplified` and `engine`."""

    recorded_fields: tuple[str, ...] = ()  # The fields of `data` that a state keeps, for a model to learn.

    def __init__(self, task: Task, simplified: bool = False, engine: EngineFactory = MjxEngine) -> None:
        self.task, self.fallback_reason = task, ""  # Why physics="auto" did not select a kernel's engine.
        if isinstance(task, ExternalEnvAdapter):
            self.simplification, self.unsafe_axes = None, {}
            self._set_engine(ExternalEngine(task))
        else:
            checked_task = CheckedTask(task, get_state_sizes(load_original_model(task)))
            model, self.simplification = build_simulation_model(task, simplified, checked_task.reset)
            if self.simplification and (conflict := find_simplification_conflict(task, model, checked_task)):
                _log.warning(
                    "Not using the simplify that %s inherits, because %s. To use it anyway, define a "
                    "simplify that returns super().simplify(spec).",
                    *(type(task).__name__, conflict),
                )
                model, self.simplification = build_simulation_model(task, False, checked_task.reset)
            self.unsafe_axes = find_unsafe_axes(task, model, checked_task)
            self._set_engine(engine(task, model))

    def with_engine(self, engine: EngineFactory, reason: str = "") -> "Dynamics":
        """Return the dynamics of the same task and model on another engine."""
        other = object.__new__(Dynamics)
        other.task, other.simplification, other.fallback_reason = self.task, self.simplification, reason
        other.unsafe_axes, other.recorded_fields = self.unsafe_axes, self.recorded_fields
        other._set_engine(engine(self.task, self.model))
        return other

    def with_recorded_fields(self, names: Sequence[str]) -> "Dynamics":
        if tuple(names) == self.recorded_fields:
            return self
        other = self.with_engine(lambda *_: self.engine, self.fallback_reason)
        other.recorded_fields = tuple(names)
        return other

    def _set_engine(self, engine: Engine) -> None:
        self.engine, self.checked_task, task = engine, engine.checked_task, self.task
        self.model = engine.model  # None for an external (Brax or Playground) environment.
        self.action_size = 1 if task.levels else len(task.action_bounds[0])
        recentered_axes = [axis for axis in task.free_axes if axis not in self.unsafe_axes]
        self._is_recentered = np.isin(np.arange(engine.sizes["qpos"]), recentered_axes)
        # Jitted, so that all callers share one trace.
        self.start, self.step = jax.jit(self._start), jax.jit(self._step)

    @functools.cached_property
    def input_shapes(self) -> tuple[Snapshot, SimState, jax.ShapeDtypeStruct]:
        """The shapes of the argument of `start`, and of the two arguments of `step`."""
        snapshot = jax.eval_shape(self.checked_task.reset, jax.random.key(0))
        control = jax.ShapeDtypeStruct(self.task.action_bounds[0].shape, jnp.float32)
        return snapshot, self.start.eval_shape(snapshot), control

    @functools.cached_property
    def output_shapes(self) -> StepOutput:
        """The shapes of the result of `step`. Reading them traces, and so validates, every task method."""
        _, state, control = self.input_shapes
        if overrides_method(self.task, "restart"):
            jax.eval_shape(self.checked_task.restart, jax.random.key(0), state.snapshot)
        if isinstance(self.task, SharedStateTask):
            outcomes = StepOutcomes(jnp.array(False), jnp.array(False), state.snapshot)
            batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((2, *x.shape), x.dtype), outcomes)
            jax.eval_shape(
                self.checked_task.update_shared_state, self.checked_task.init_shared_state(), batch
            )
        if overrides_method(self.task, "mirror"):
            jax.eval_shape(self.checked_task.mirror, state.observation, control)
        if overrides_method(self.task, "guide"):
            jax.eval_shape(self.checked_task.guide, state.observation)
        if self.task.command_ranges:
            jax.eval_shape(
                self.checked_task.with_command, state.memory, jnp.zeros(len(self.task.command_ranges))
            )
        return self.step.eval_shape(state, control)

    @functools.cached_property
    def read_fields(self) -> set[str]:
        """The fields of `data` that the task's methods read."""
        return set(TaskAnalysis(self.task, self.checked_task).fields)

    @property
    def observation_size(self) -> int:
        """The size of the actor's observation plus that of the privileged observation."""
        return self.input_shapes[1].observation.size

    @property
    def actor_observation_size(self) -> int:
        """The size of the actor's observation, which is a prefix of the whole observation."""
        return self.observation_spec.drop_privileged().size

    @property
    def observation_spec(self) -> ObservationSpec:
        _ = self.input_shapes  # Tracing `start` records the groups.
        return self.checked_task.observation_spec

    @property
    def reward_term_names(self) -> list[str]:
        return sorted(self.output_shapes.terms)

    @property
    def metric_names(self) -> list[str]:
        return list(merge_logged_values(self.output_shapes.terms, self.output_shapes.measures))

    def require_reward_terms(self) -> None:
        """Raise `InputError` unless the reward is a sum of named terms, as `penalty_ramp` requires."""
        if isinstance(self.task, ExternalEnvAdapter):
            has_terms, form = bool(self.task.reward_weights), "a sum with Playground's reward_config.scales"
        else:
            has_terms, form = bool(self.reward_term_names), "a dictionary of terms"
        if not has_terms:
            raise InputError(f"penalty_ramp needs a reward that is {form}; define one, or set it to 0")

    def _start(self, snapshot: Snapshot) -> SimState:
        """Compute the simulation state at `snapshot`, as Gymnasium's `reset` or `set_state` does."""
        recentered = snapshot._replace(qpos=jnp.where(self._is_recentered, 0, snapshot.qpos))
        with jax.default_matmul_precision("highest"):  # A GPU's default, TF32, is too imprecise for physics.
            readout_fn = functools.partial(self.checked_task.compute_initial_readout, snapshot.memory)
            motion, readout = self.engine.start(recentered, readout_fn)
            derived = self.engine.compute_derived(snapshot.parameters)
        motion = motion._replace(qpos=snapshot.qpos)
        recorded = {
            name: jnp.zeros_like(get_data_field(self.task.home, name)) for name in self.recorded_fields
        }
        return SimState(motion, readout.memory, readout.observation, snapshot.parameters, derived, recorded)

    def _step(self, state: SimState, control: jax.Array) -> StepOutput:
        """Step from the origin of the recentered axes, where float32 is most precise, and translate back."""
        qpos = state.motion.qpos
        offset = jnp.where(self._is_recentered, qpos, 0)
        state = state._replace(motion=state.motion._replace(qpos=jnp.where(self._is_recentered, 0, qpos)))

        def read_output(data: Data) -> tuple[TaskOutput, Named]:
            recorded = {name: getattr(data, name) for name in self.recorded_fields}
            return self.checked_task.compute_step_output(state.snapshot, data, control), recorded

        with jax.default_matmul_precision("highest"):
            motion, (output, recorded), overflow = self.engine.step(state, control, read_output)
        motion, readout = motion._replace(qpos=motion.qpos + offset), output.readout
        next_state = state._replace(
            motion=motion, memory=readout.memory, observation=readout.observation, recorded=recorded
        )
        return StepOutput(
            next_state, output.reward, output.terminated, output.terms, overflow, output.measures
        )
