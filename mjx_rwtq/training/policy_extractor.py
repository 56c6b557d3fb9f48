"""Converts the actor of a training state into an exportable `Policy`."""

from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from mjx_rwtq.agents.normalizers import OBSERVATION_CLIP
from mjx_rwtq.networks.mlp import NORM_EPSILON, get_layer_params
from mjx_rwtq.policy import policy
from mjx_rwtq.policy.policy import Policy
from mjx_rwtq.policy.tracing.jaxprs import call_in_float32
from mjx_rwtq.policy.tracing.translate import trace_actor
from mjx_rwtq.runtime import hardware
from mjx_rwtq.sim.dynamics import Dynamics
from mjx_rwtq.training.collector import CollectorState
from mjx_rwtq.training.loops import TrainLoop

_PROBE_COUNT = 64  # Observations that a policy stores with their expected actions, to verify an export.


class PolicyExtractor:
    """The constructor raises `InputError` if the actor cannot be exported."""

    def __init__(self, loop: TrainLoop) -> None:
        self._settings, self._agent, self._collector = loop.settings, loop.agent, loop.collector
        spaces = loop.collector.spaces
        # Excludes SAC's standard deviations.
        self._output_size = spaces.discrete_action_count or spaces.action_size
        self._input_size = loop.backend.dynamics.actor_observation_size
        self._observed_size = spaces.observation.drop_privileged().size
        self._interface = _describe_interface(loop.backend.dynamics)
        self._traced_actor = None
        if self._agent.default_actor is None:
            init_params = hardware.jit_unoptimized(
                lambda: self._agent.get_policy(self._agent.init(jax.random.PRNGKey(0)))
            )
            self._traced_actor = trace_actor(self._apply_actor, init_params(), self._input_size)
        self._compute_arrays_jit = hardware.jit_unoptimized(self._compute_arrays)

    def __call__(self, params: Any, collector_state: CollectorState, **metadata: Any) -> Policy:
        """Return the policy with the actor's `params` and the normalizer of `collector_state`."""
        settings, agent, task = self._settings, self._agent, self._collector.task
        device_arrays = self._compute_arrays_jit(params, collector_state)
        weights, mean, scale, observations, actions = jax.tree.map(np.array, device_arrays)
        # A policy takes the task's full observation, with zero weights for what the actor did not observe.
        padding = 0, self._input_size - self._observed_size
        low, high = task.action_bounds
        arrays = {
            "observation_mean": np.pad(mean, padding),
            "observation_scale": np.pad(scale, padding, constant_values=1),
            "action_low": low,
            "action_high": high,
            "probe_observations": np.pad(observations, ((0, 0), padding)),
            "probe_actions": actions,
        }
        layout = {
            "task": settings.task,
            "algo": settings.algo,
            "observation_size": self._input_size,
            "action_size": self._collector.spaces.action_size,
            "action_levels": list(task.levels),
            "observation_clip": OBSERVATION_CLIP if settings.normalize_observations else None,
            "output": agent.output,
            **self._interface,
        }
        if traced := self._traced_actor:
            arrays = {name: np.asarray(array, np.float32) for name, array in arrays.items()}
            operations, constants = policy.add_pre_and_postprocessing(
                traced.operations, arrays | traced.static_constants | weights, layout
            )
            return Policy(layout | metadata, constants, operations)

        assert agent.default_actor is not None
        layers = [(layer["kernel"], layer["bias"]) for layer in get_layer_params(weights)]
        spaces, (weight, bias) = self._collector.spaces, layers[0]
        layers[0] = np.zeros((self._input_size, len(bias)), weight.dtype), bias
        layers[0][0][spaces.observation.find_columns(spaces.actor_input)] = weight
        weight, bias = layers[-1]
        layers[-1] = weight[:, : self._output_size], bias[: self._output_size]
        for index, (weight, bias) in enumerate(layers):
            arrays |= {f"weight_{index}": weight, f"bias_{index}": bias}
        layout |= {
            "hidden_layers": list(agent.default_actor.hidden),
            "rms_norm_epsilon": NORM_EPSILON if settings.rms_norm else None,
            "activation": settings.activation,
        }
        return Policy(layout | metadata, arrays)

    def compute_actions(
        self, params: Any, collector_state: CollectorState, observations: jax.Array
    ) -> jax.Array:
        """Return the actor's actions, in float32, for unnormalized `observations` of shape (batch, size)."""
        inputs = self._collector.normalize(collector_state.scales, observations)
        outputs = call_in_float32(self._agent.policy_outputs, params, inputs)[:, : self._output_size]
        if self._agent.output == "argmax":
            return outputs.argmax(axis=1)
        return self._collector.to_task_action(jnp.tanh(outputs) if self._agent.output == "tanh" else outputs)

    def _apply_actor(self, params: Any, inputs: jax.Array) -> jax.Array:
        """Apply the actor to normalized `inputs` of shape (batch, the exported policy's input size)."""
        privileged_size = self._collector.spaces.observation_size - self._observed_size
        inputs = jnp.pad(inputs[:, : self._observed_size], ((0, 0), (0, privileged_size)))
        return self._agent.policy_outputs(params, inputs)[:, : self._output_size]

    def _compute_arrays(self, params: Any, collector_state: CollectorState) -> tuple[Any, ...]:
        """Return the weights, the observation mean and scale, and the probe observations and actions."""
        mean, scale = collector_state.scales.observations.mean, collector_state.scales.observations.scale
        # Up to half of the probes are current observations. The rest follow the normalizer's statistics.
        current = self._collector.select_observation(
            collector_state.episodes.world.observation[: _PROBE_COUNT // 2]
        )
        noise = jax.random.normal(jax.random.key(0), (_PROBE_COUNT - len(current), current.shape[1]))
        observations = jnp.concatenate([current, mean + scale * noise])
        if not self._settings.normalize_observations:
            mean, scale = jnp.zeros_like(mean), jnp.ones_like(scale)
        size = self._observed_size
        actions = self.compute_actions(params, collector_state, observations)
        weights = self._traced_actor.compute_weight_constants(params) if self._traced_actor else params
        return weights, mean[:size], scale[:size], observations[:, :size], actions


def _describe_interface(dynamics: Dynamics) -> dict[str, Any]:
    """Return the metadata that a robot's controller needs. An external environment may lack dt or a model."""
    model, period = dynamics.task.model, getattr(dynamics.task, "dt", None)
    groups = dynamics.observation_spec.drop_privileged().groups
    return {
        "control_period": float(period) if period else None,
        "actuators": [_get_actuator_name(model, i) for i in range(model.nactuator)] if model else None,
        # A list, since not every JSON parser preserves the order of an object's keys.
        "observation_parts": [{"name": group.name, "size": group.size} for group in groups],
    }


def _get_actuator_name(model: mujoco.MjModel, index: int) -> str:
    """Fall back to the driven joint's name: many models, such as Gymnasium's, have unnamed actuators."""
    name = model.actuator(index).name
    if not name and model.actuator_trntype[index] == mujoco.mjtTrn.mjTRN_JOINT:
        return model.joint(model.actuator_trnid[index, 0]).name
    return name
