"""The learned dynamics: a network between normalized features and predictions, and its multi-step loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from mjx_rwtq.agents.normalizers import OBSERVATION_CLIP, RunningMeanStd
from mjx_rwtq.networks.modes import Params
from mjx_rwtq.networks.network import Network
from mjx_rwtq.world_model.base import ModelState, WorldModel

STATISTICS_WINDOW = 200  # The number of updates that moving statistics average over.
_MIN_FEATURE_STD, _MIN_VALUE_STD = 0.01, 0.001  # So that rounding errors are not amplified.
_HUBER_DELTA = 0.3  # In standard deviations. Larger errors are mostly impacts, which are hard to predict.
_STEP_DECAY = 0.8  # Of the weights of a window's steps.


class Steps(NamedTuple):
    """Recorded steps."""

    state: ModelState
    action: jax.Array
    outcome: jax.Array
    mask: jax.Array  # False after the end of an episode or of the buffer, and for a step that diverged.


class ModelStatistics(NamedTuple):
    batch_count: jax.Array
    features: RunningMeanStd
    values: RunningMeanStd

    @property
    def value_scale(self) -> jax.Array:
        return jnp.sqrt(self.values.variance) + _MIN_VALUE_STD


class DynamicsModel:
    """The sum of `network` and a linear map. Much of a step is linear, which an MLP learns slowly."""

    def __init__(self, world_model: WorldModel, network: Network) -> None:
        self._world_model, self._network = world_model, network

    def create(self, key: jax.Array) -> Params:
        shape = self._world_model.feature_size, self._world_model.prediction_size
        return {"network": self._network.create(key), "linear": jnp.zeros(shape)}

    def create_statistics(self) -> ModelStatistics:
        sizes = self._world_model.feature_size, self._world_model.value_size
        return ModelStatistics(jnp.zeros((), jnp.int32), *map(RunningMeanStd.create, sizes))

    def make_dummy_steps(self, shape: tuple[int, ...]) -> Steps:
        step = *self._world_model.step_shapes, jax.ShapeDtypeStruct((), bool)
        return Steps(*jax.tree.map(lambda x: jnp.zeros((*shape, *x.shape), x.dtype), step))

    def update_statistics(self, statistics: ModelStatistics, steps: Steps) -> ModelStatistics:
        features = self._world_model.compute_features(steps.state, steps.action)
        values, count = (
            self._world_model.compute_target(steps.state, steps.outcome).values,
            statistics.batch_count,
        )
        values = jnp.where(steps.mask[:, None], values, statistics.values.mean)
        return ModelStatistics(
            jnp.minimum(count + 1, STATISTICS_WINDOW),
            statistics.features.add_batch(features, count),
            statistics.values.add_batch(values, count),
        )

    def bind(self, params: Params, statistics: ModelStatistics) -> Callable[..., jax.Array]:
        """Return the function from a `ModelState` and an action to the world model's prediction."""
        network, (mean, variance) = self._network.bind(params["network"]), statistics.features
        feature_gain, padding = 1 / (jnp.sqrt(variance) + _MIN_FEATURE_STD), (0, self._world_model.logit_size)
        scale = jnp.pad(statistics.value_scale, padding, constant_values=1)
        offset = jnp.pad(statistics.values.mean, padding)

        def predict(state: ModelState, action: jax.Array, **mode: Any) -> jax.Array:
            features = (self._world_model.compute_features(state, action) - mean) * feature_gain
            features = jnp.clip(features, -OBSERVATION_CLIP, OBSERVATION_CLIP)
            return (network(features, **mode) + features @ params["linear"]) * scale + offset

        return predict

    def compute_loss(
        self, params: Params, statistics: ModelStatistics, window: Steps, key: jax.Array
    ) -> jax.Array:
        """Return the error of an open-loop rollout with the actions of `window`, [time, batch, ...]."""
        predict, length = self.bind(params, statistics), len(window.mask)

        def replay_step(state: ModelState, inputs: Any) -> tuple[ModelState, jax.Array]:
            step, recorded, key = inputs
            prediction = predict(state, step.action, key=key, train=True)
            state, target = self._world_model.replay_step(state, prediction, step.outcome, recorded)
            values, logits = jnp.split(prediction, [self._world_model.value_size], axis=1)
            errors = (values - target.values) / statistics.value_scale
            losses = jnp.sum(target.mask * optax.huber_loss(errors, delta=_HUBER_DELTA), axis=1)
            losses += optax.sigmoid_binary_cross_entropy(logits, target.labels).sum(axis=1)
            return state, jnp.mean(jnp.where(step.mask, losses, 0)) / values.shape[1]

        first = jax.tree.map(lambda x: x[0], window.state)
        following = jax.tree.map(lambda x: jnp.roll(x, -1, axis=0), window.state)
        _, losses = jax.lax.scan(replay_step, first, (window, following, jax.random.split(key, length)))
        return jnp.average(losses, weights=_STEP_DECAY ** np.arange(length))
