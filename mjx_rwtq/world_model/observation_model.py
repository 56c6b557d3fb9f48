"""The world model of an environment without a `Task`, whose observation and reward code cannot be called."""

import jax
import jax.numpy as jnp

from mjx_rwtq.sim.state import SimState
from mjx_rwtq.world_model.base import ImaginedStep, ModelState, Target, WorldModel, make_vector_shape
from mjx_rwtq.world_model.surrogate import Smoothing


class ObservationModel(WorldModel):
    """Predicts the change of the observation, the reward, and the logit of a termination."""

    predicts_reward = True

    def __init__(self, observation_size: int, action_size: int) -> None:
        self.feature_size = observation_size + action_size
        self.value_size, self.logit_size = observation_size + 1, 1
        state = ModelState(
            make_vector_shape(0), make_vector_shape(0, jnp.int32), make_vector_shape(observation_size)
        )
        self.step_shapes = state, make_vector_shape(action_size), make_vector_shape(observation_size + 2)

    def pack_state(self, state: SimState, observation: jax.Array) -> ModelState:
        empty = jnp.zeros((len(observation), 0))
        return ModelState(empty, empty.astype(jnp.int32), observation)

    def pack_outcome(
        self, state: SimState, observation: jax.Array, reward: jax.Array, terminated: jax.Array
    ) -> jax.Array:
        return jnp.column_stack([observation, reward, terminated])

    def compute_features(self, state: ModelState, action: jax.Array) -> jax.Array:
        return jnp.hstack([state.observation, action])

    def imagine_step(
        self, state: ModelState, action: jax.Array, prediction: jax.Array, smoothing: Smoothing
    ) -> ImaginedStep:
        reward, terminated = prediction[:, -2], jax.nn.sigmoid(prediction[:, -1])
        no_margins = jnp.zeros((len(reward), 0))
        return ImaginedStep(_advance(state, prediction), reward, 0 * reward, terminated, no_margins)

    def replay_step(
        self, state: ModelState, prediction: jax.Array, outcome: jax.Array, recorded: ModelState
    ) -> tuple[ModelState, Target]:
        values = jnp.column_stack([outcome[:, :-2] - state.observation, outcome[:, -2]])
        return _advance(state, prediction), Target(values, jnp.ones_like(values), outcome[:, -1:])


def _advance(state: ModelState, prediction: jax.Array) -> ModelState:
    return state._replace(observation=state.observation + prediction[:, :-2])
