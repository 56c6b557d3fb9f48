"""The interface between the dynamics network and an environment. It has no learned parameters."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mjx_rwtq.sim.state import SimState
from mjx_rwtq.world_model.surrogate import Smoothing


def make_vector_shape(size: int, dtype: Any = jnp.float32) -> Any:
    return jax.ShapeDtypeStruct((size,), dtype)


class ModelState(NamedTuple):
    """The state of an imagined rollout. Two vectors need fewer launches than a pytree of many arrays."""

    values: jax.Array  # Float32, with a derivative.
    words: jax.Array  # Int32: the task state's integers, booleans and random keys.
    observation: jax.Array  # Unnormalized.


class ImaginedStep(NamedTuple):
    state: ModelState
    reward: jax.Array
    penalty: jax.Array  # The magnitude of the reward's negative terms, for `penalty_ramp`.
    terminated: jax.Array  # From 0 to 1, with a derivative.
    margins: jax.Array  # [batch, margin_size]: the distances from the task's thresholds.


class Target(NamedTuple):
    """The prediction that would reproduce a recorded step."""

    values: jax.Array  # [batch, value_size]
    mask: jax.Array  # [batch, value_size]: 1 for the values that matter, else 0.
    labels: jax.Array  # [batch, logit_size]: 0 or 1.


class WorldModel(abc.ABC):
    """Functions of a batch. A prediction is `value_size` values in physical units, then `logit_size` logits.

    Actions are in [-1, 1].
    """

    feature_size: int
    value_size: int
    logit_size: int
    margin_size = 0
    predicts_reward = False  # If true, it learns the training reward, with `reward_shift` and `penalty_ramp`.
    step_shapes: tuple[ModelState, jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]  # A state, action and outcome.

    @property
    def prediction_size(self) -> int:
        return self.value_size + self.logit_size

    @abc.abstractmethod
    def pack_state(self, state: SimState, observation: jax.Array) -> ModelState:
        """Convert simulator states. `observation` is the part that the agent receives."""

    @abc.abstractmethod
    def pack_outcome(
        self, state: SimState, observation: jax.Array, reward: jax.Array, terminated: jax.Array
    ) -> jax.Array:
        """Return [batch, n], the record of a step that ended in `state`."""

    @abc.abstractmethod
    def compute_features(self, state: ModelState, action: jax.Array) -> jax.Array:
        """Return the network's inputs, [batch, feature_size]."""

    @abc.abstractmethod
    def imagine_step(
        self, state: ModelState, action: jax.Array, prediction: jax.Array, smoothing: Smoothing
    ) -> ImaginedStep:
        """Apply `prediction`. `smoothing` shapes the surrogate gradients of all rows."""

    @abc.abstractmethod
    def replay_step(
        self, state: ModelState, prediction: jax.Array, outcome: jax.Array, recorded: ModelState
    ) -> tuple[ModelState, Target]:
        """Return the `recorded` next state with its predicted part replaced, and the target for `outcome`."""

    def compute_target(self, state: ModelState, outcome: jax.Array) -> Target:
        prediction = jnp.zeros((len(outcome), self.prediction_size))
        return self.replay_step(state, prediction, outcome, state)[1]
