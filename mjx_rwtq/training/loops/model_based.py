"""The training loop of the model-based family, whose replay buffer holds states instead of observations."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from mjx_rwtq.agents.dynamics_model import Steps
from mjx_rwtq.agents.model_based import ModelBatch
from mjx_rwtq.config.settings.families import ModelBasedSettings
from mjx_rwtq.replay import ReplayState, Spaces, Transition
from mjx_rwtq.sim.state import SimState
from mjx_rwtq.training.collector import CollectorState
from mjx_rwtq.training.loops.off_policy import OffPolicyLoop
from mjx_rwtq.training.state import OffPolicyState, TrainState
from mjx_rwtq.world_model.selection import make_world_model


class ModelBasedLoop(OffPolicyLoop):
    """A round is `model_updates` steps of the model, and one each of the actor and the critics."""

    settings: ModelBasedSettings

    def _make_spaces(self, is_sharded: bool) -> Spaces:
        spaces, dynamics = self.collector.spaces, self.backend.dynamics
        return spaces._replace(world_model=make_world_model(dynamics, spaces.observation, not is_sharded))

    def _init_experience(self, key: jax.Array) -> OffPolicyState:
        # The model must be accurate near the initial policy, so the warm-up uses that, with its noise.
        return super()._init_experience(key)._replace(is_untrained=jnp.array(False))

    def _step_collector(
        self, state: CollectorState, action: jax.Array, key: jax.Array
    ) -> tuple[CollectorState, Transition]:
        world_model = self._spaces.world_model

        def record_step(step: Transition, before: SimState, after: SimState, diverged: jax.Array) -> Any:
            outcome = world_model.pack_outcome(after, step.next_observation, step.reward, step.terminated)
            stored: Any = world_model.pack_state(before, step.observation), (outcome, diverged)
            return step._replace(observation=stored[0], next_observation=stored[1])

        return self.collector.step(state, action, key, record=record_step)

    def _make_batch_sampler(self, state: TrainState, key: jax.Array) -> Callable[..., tuple[Any, Any]]:
        settings, collector, scales = self.settings, self.collector, state.collection.scales
        observation_normalizer = scales.observations if settings.normalize_observations else None
        normalizers = observation_normalizer, collector.make_value_normalizer(scales)

        def sample_windows(replay: ReplayState, key: jax.Array, shape: tuple[int, ...], length: int) -> Steps:
            """Return arrays of [*shape[:-1], length, shape[-1], ...]."""
            rows, mask = self.buffer.get_window(
                replay, self.buffer.sample_indices(replay, key, shape), length
            )
            model_state: Any = rows.observation
            outcome, diverged = rows.next_observation
            steps = Steps(model_state, rows.action, outcome, mask & ~diverged)
            return self._shard_batch(
                jax.tree.map(lambda x: x.swapaxes(len(shape) - 1, len(shape)), steps), len(shape)
            )

        def sample_round(index: jax.Array, replay: ReplayState) -> tuple[ModelBatch, Any]:
            window_key, candidate_key, update_key = jax.random.split(jax.random.fold_in(key, index), 3)
            shape = settings.model_updates, settings.model_batch_size
            windows = sample_windows(replay, window_key, shape, settings.model_window)
            candidates = sample_windows(replay, candidate_key, (settings.candidate_count,), 1)
            candidates = jax.tree.map(lambda x: x[0], candidates)
            batch = ModelBatch(windows, candidates, *normalizers, collector.compute_penalty_reduction(scales))
            return batch, self.agent.make_draws(update_key)

        return sample_round
