"""Twin delayed deep deterministic policy gradient."""

from typing import Any

import jax
import jax.numpy as jnp

from mjx_rwtq.agents.actor_critic import ActorCritic, Draws
from mjx_rwtq.agents.base import Learner, LossOutput, Metrics, unstack_tree
from mjx_rwtq.agents.targets import ArrayPair
from mjx_rwtq.config.settings.families import Td3Settings
from mjx_rwtq.networks.modes import Params
from mjx_rwtq.replay import Batch, apply_weights


class Td3(ActorCritic):
    """TD3 (Fujimoto et al., 2018). With one critic, no policy delay and no target noise it is DDPG."""

    settings: Td3Settings
    family, unused_methods = "td3", ("actor_weights",)

    def init(self, key: jax.Array) -> Learner:
        actor, critic, _ = super().init(key)
        return Learner(actor, critic, target={"actor": actor.params, "critic": critic.params})

    def act(self, learner: Learner, observation: jax.Array, keys: jax.Array) -> jax.Array:
        noise = self.settings.exploration_noise * self._sample_noise(keys)
        return jnp.clip(self.compute_action(learner.actor.params, observation) + noise, -1, 1)

    def sample_target_policy(self, learner: Learner, observation: jax.Array, keys: jax.Array) -> ArrayPair:
        return self.compute_action(learner.actor.params, observation), jnp.zeros(len(keys))

    def compute_action(self, actor: Params, observation: jax.Array, **mode: Any) -> jax.Array:
        return jnp.tanh(self.actor(actor["network"], observation, **mode))

    def update(self, learner: Learner, batches: Batch, draws: Draws) -> tuple[Learner, Metrics]:
        *critic_draws, actor_draws = unstack_tree(draws)
        for batch, step_draws in zip(unstack_tree(batches), critic_draws, strict=True):
            gradient, metrics = self._get_critic_gradient(learner, batch, step_draws)
            learner = learner._replace(critic=self.critic_optimizer.step(learner.critic, gradient))
        learner, actor_metrics = self._update_actor(learner, batch, actor_draws)
        online = {"actor": learner.actor.params, "critic": learner.critic.params}
        target = self.critic_optimizer.update_target(learner.target, online)
        return learner._replace(target=target), metrics | actor_metrics

    def get_target_critic(self, learner: Learner) -> Params:
        return learner.target["critic"]

    def target_action(self, learner: Learner, batch: Batch, draws: Draws) -> ArrayPair:
        limit = self.settings.target_noise_clip
        smoothing_noise = jnp.clip(self.settings.target_noise * draws.noise, -limit, limit)
        action = self.compute_action(learner.target["actor"], batch.next_observation, key=draws.fold_key(2))
        return jnp.clip(action + smoothing_noise, -1, 1), batch.reward

    def actor_loss(self, actor: Params, learner: Learner, batch: Batch, draws: Draws) -> LossOutput:
        first_critic = jax.tree.map(lambda x: x[:1], learner.critic.params)
        action = self.compute_action(actor, batch.observation, key=draws.fold_key(0), train=True)
        values = self.q(first_critic, batch.observation, action, draws.fold_key(1))
        q = apply_weights(values, batch.weights).mean()
        return self.straying(batch, action) - q, {"q": q}
