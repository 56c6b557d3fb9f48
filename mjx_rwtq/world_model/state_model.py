"""The world model of a `Task`: `PhysicalStep` for a batch, as kernels with their derivatives."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mjx_rwtq.compiler import Kernel, UnsupportedError
from mjx_rwtq.compiler.autodiff import BatchFn, batch_with_vjp
from mjx_rwtq.networks.network import take_columns
from mjx_rwtq.runtime import files, hardware
from mjx_rwtq.sim.dynamics import Dynamics
from mjx_rwtq.sim.numerical_errors import sanitize_observation
from mjx_rwtq.sim.state import SimState
from mjx_rwtq.user_code.error_reporting import wrap_user_errors
from mjx_rwtq.world_model.base import ImaginedStep, ModelState, Target, WorldModel, make_vector_shape
from mjx_rwtq.world_model.packing import VectorLayout
from mjx_rwtq.world_model.physical_step import Motion, PhysicalStep
from mjx_rwtq.world_model.surrogate import Smoothing

_log = logging.getLogger(__name__)


class StateModel(WorldModel):
    """Predicts the physical state. The task's own methods compute the observation and the reward from it."""

    def __init__(self, dynamics: Dynamics, columns: np.ndarray, use_kernels: bool) -> None:
        """`dynamics` must record the predicted fields. `columns` select the agent's observation."""
        self._step, self._columns, self._use_kernels = PhysicalStep(dynamics), columns, use_kernels
        self._task_name = type(dynamics.task).__name__
        _, state, self._control = dynamics.input_shapes
        self._layout = VectorLayout(self._step.select_state(state))
        self._outcome_layout = VectorLayout((Motion.create(state.motion), state.recorded))
        self._motion_size = sum(x.size for x in Motion.create(state.motion))
        self.value_size, self.logit_size = self._step.value_size, self._step.logit_size

        self._values, self._words = jax.eval_shape(self._pack_one, state)
        self._outcome = jax.eval_shape(self._pack_one_outcome, state)
        self._prediction = make_vector_shape(self.prediction_size)
        self._encode_one = jax.jit(self._compute_features)  # The kernels reuse the trace below.
        self.feature_size = jax.eval_shape(self._encode_one, (self._values, self._control), self._words)[
            0
        ].size
        self.margin_size = self._step.count_margins()
        self.step_shapes = (
            ModelState(self._values, self._words, make_vector_shape(len(columns))),
            self._control,
            self._outcome,
        )

    def pack_state(self, state: SimState, observation: jax.Array) -> ModelState:
        return ModelState(*jax.vmap(self._pack_one)(state), observation)

    def pack_outcome(
        self, state: SimState, observation: jax.Array, reward: jax.Array, terminated: jax.Array
    ) -> jax.Array:
        return jax.vmap(self._pack_one_outcome)(state)

    def compute_features(self, state: ModelState, action: jax.Array) -> jax.Array:
        return self._encode_fn((state.values, action), state.words)[0]

    def imagine_step(
        self, state: ModelState, action: jax.Array, prediction: jax.Array, smoothing: Smoothing
    ) -> ImaginedStep:
        constants = (
            state.words,
            jax.tree.map(lambda x: jnp.broadcast_to(x, (len(action), *x.shape)), smoothing),
        )
        (values, results), (words, margins) = self._imagine_fn((state.values, action, prediction), constants)
        next_state = ModelState(values, words, results.pop("observation"))
        return ImaginedStep(next_state, **results, margins=margins)

    def replay_step(
        self, state: ModelState, prediction: jax.Array, outcome: jax.Array, recorded: ModelState
    ) -> tuple[ModelState, Target]:
        size = self._motion_size  # The values start with the motion.
        (motion, values), (mask, labels) = self._replay_fn((state.values[:, :size], prediction), outcome)
        next_state = recorded._replace(values=jnp.hstack([motion, recorded.values[:, size:]]))
        return next_state, Target(values, mask, labels)

    def _pack_one(self, state: SimState) -> tuple[jax.Array, jax.Array]:
        return self._layout.pack(self._step.select_state(state))

    def _pack_one_outcome(self, state: SimState) -> jax.Array:
        return self._outcome_layout.pack((Motion.create(state.motion), state.recorded))[0]

    def _compute_features(self, inputs: Any, words: jax.Array) -> Any:
        values, control = inputs
        # A window may extend into unfilled rows of the buffer, for which the task can be undefined.
        return sanitize_observation(
            self._step.compute_features(self._layout.unpack(values, words), control)
        ), ()

    @functools.cached_property
    def _encode_fn(self) -> BatchFn:
        return self._batch_function(self._encode_one, (self._values, self._control), self._words)

    @functools.cached_property
    def _imagine_fn(self) -> BatchFn:
        def imagine_one(inputs: Any, constants: Any) -> Any:
            (values, control, prediction), (words, smoothing) = inputs, constants
            state = self._layout.unpack(values, words)
            state, results, margins = self._step.run_task(state, control, prediction, smoothing)
            results["observation"] = take_columns(results["observation"], self._columns)
            # A predicted state may be one that the simulator never reaches, where the task is undefined.
            results, margins = jax.tree.map(sanitize_observation, (results, margins))
            values, words = self._layout.pack(state)
            return (values, results), (words, margins)

        constants = (
            self._words,
            Smoothing(make_vector_shape(self.margin_size), jnp.zeros(())),
        )
        return self._batch_function(imagine_one, (self._values, self._control, self._prediction), constants)

    @functools.cached_property
    def _replay_fn(self) -> BatchFn:
        no_words = jnp.zeros(0, jnp.int32)

        def replay_one(inputs: Any, outcome: jax.Array) -> Any:
            next_motion, fields = self._outcome_layout.unpack(outcome, no_words)
            layout = VectorLayout(next_motion)
            motion = layout.unpack(inputs[0], no_words)
            target = self._step.compute_target(motion, next_motion, fields)
            predicted, _ = layout.pack(self._step.advance_motion(motion, inputs[1]))
            return (predicted, target.values), (target.mask, target.labels)

        motion = make_vector_shape(self._motion_size)
        return self._batch_function(replay_one, (motion, self._prediction), self._outcome)

    def _batch_function(self, function: Callable[..., Any], inputs: Any, constants: Any) -> BatchFn:
        hint = "use operations that JAX can differentiate, or train with --algo sac-rwtq"
        with wrap_user_errors(f"differentiating {self._task_name}", hint), jax.core.eval_context():
            if self._use_kernels:
                directory, platform = files.get_kernel_cache_directory(), hardware.get_platform()
                compile_kernel = functools.partial(Kernel, platform=platform, cache_directory=directory)
                try:
                    return batch_with_vjp(compile_kernel, function, inputs, constants)
                except UnsupportedError as error:
                    _log.warning("Using XLA for imagined steps, which is slower, because %s.", error)
            return batch_with_vjp(_vmap_traced, function, inputs, constants)


def _vmap_traced(function: Callable[..., Any], *examples: Any) -> BatchFn:
    """Trace `function` now, as `Kernel` does, so that the caller can report its errors."""
    function = jax.jit(function)
    jax.eval_shape(function, *examples)
    return jax.vmap(function)
