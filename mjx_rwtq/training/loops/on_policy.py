"""The training loop of PPO."""

from typing import Any

import jax

from mjx_rwtq.agents import Ppo
from mjx_rwtq.agents.base import Learner, Metrics
from mjx_rwtq.config.settings.families import PpoSettings
from mjx_rwtq.replay import Transition
from mjx_rwtq.training.collector import CollectorState
from mjx_rwtq.training.loops.base import TrainLoop
from mjx_rwtq.training.state import TrainState


class OnPolicyLoop(TrainLoop):
    """An iteration is one rollout, then `epochs` passes over it in shuffled minibatches."""

    settings: PpoSettings
    agent: Ppo

    def _run_iteration(self, state: TrainState) -> TrainState:
        settings = self.settings
        key, rollout_key, shuffle_key, learn_key = jax.random.split(state.key, 4)
        collection, rollout = self._collect_rollout(state, rollout_key)
        if normalizer := self.collector.make_value_normalizer(collection.scales):
            discount = settings.gamma * ~rollout.terminated
            rollout = rollout._replace(reward=normalizer.normalize_reward(rollout.reward, discount))
        samples = self.agent.prepare_rollout(state.learner, rollout)

        def shuffle_indices(epoch_key: jax.Array) -> jax.Array:
            order = jax.random.permutation(epoch_key, settings.iteration_steps)
            return order[: settings.minibatches * settings.batch_size]

        def run_update(carry: tuple[Learner, Metrics], inputs: Any) -> tuple[tuple[Learner, Metrics], None]:
            batch_indices, update_key = inputs
            batch = self._shard_batch(jax.tree.map(lambda x: x[batch_indices], samples), 0)
            draws = self.agent.make_draws(update_key)
            return self._update(self.agent.head, state.rates, carry[0], batch, draws), None

        epoch_keys = jax.random.split(shuffle_key, settings.epochs)
        indices = jax.vmap(shuffle_indices)(epoch_keys).reshape(-1, settings.batch_size)
        keys = jax.random.split(learn_key, len(indices))
        (learner, metrics), _ = jax.lax.scan(run_update, (state.learner, state.metrics), (indices, keys))
        state = state._replace(key=key, iteration=state.iteration + 1, collection=collection)
        return self._record_updates(state, learner, metrics, len(indices))

    def _collect_rollout(self, state: TrainState, key: jax.Array) -> tuple[CollectorState, Transition]:
        """Return `rollout_steps` transitions, each normalized with the statistics of its own step."""

        def collect_step(collection: CollectorState, key: jax.Array) -> tuple[CollectorState, Transition]:
            act_key, reset_key = jax.random.split(key)
            scales, keys = collection.scales, jax.random.split(act_key, self.settings.num_envs)
            observation = self.collector.get_agent_input(scales, collection.episodes)
            action = self.agent.act(state.learner, observation, keys)
            collection, raw = self.collector.step(collection, action, reset_key)
            next_observation = self.collector.normalize(scales, raw.next_observation)
            return collection, raw._replace(observation=observation, next_observation=next_observation)

        step_keys = jax.random.split(key, self.settings.rollout_steps)
        return jax.lax.scan(collect_step, state.collection, step_keys)
