"""Soft actor-critic with the random-weighted target of Fan and Liu (2022), without and with a V network."""

from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient

from mjx_rwtq.agents import targets
from mjx_rwtq.agents.actor_critic import ActorCritic, Draws
from mjx_rwtq.agents.base import Learner, LossOutput, Metrics, unstack_tree
from mjx_rwtq.agents.optimizer import partition_by_key, vmap_transform
from mjx_rwtq.agents.targets import ArrayPair
from mjx_rwtq.config.settings.families import SacSettings
from mjx_rwtq.networks.modes import Params
from mjx_rwtq.replay import Batch, Spaces, apply_weights


class Sac(ActorCritic):
    """The default `Agent`: SAC whose TD target is Q_w, the target critics' sum under `critic_weights`.

    This is equation 10 of the RWTQ paper.
    """

    settings: SacSettings
    outputs_per_action = 2  # All means, then all inputs of `compute_log_std`.

    def create_actor(self, key: jax.Array) -> Params:
        return super().create_actor(key) | {"log_alpha": jnp.log(jnp.float32(self.settings.alpha))}

    def act(self, learner: Learner, observation: jax.Array, keys: jax.Array) -> jax.Array:
        return self.sample_target_policy(learner, observation, keys)[0]

    def sample_target_policy(self, learner: Learner, observation: jax.Array, keys: jax.Array) -> ArrayPair:
        action, log_prob = self.sample(learner.actor.params, observation, self._sample_noise(keys))
        return action, -jnp.exp(learner.actor.params["log_alpha"]) * self.center_log_prob(log_prob)

    def sample(self, actor: Params, observation: jax.Array, noise: jax.Array, **mode: Any) -> ArrayPair:
        """Return a reparameterized action, [batch, action_size], and its log-probability, [batch].

        `noise` is standard normal, and `mode` holds the network's `key` and `train`.
        """
        mean, std_output = jnp.split(self.actor(actor["network"], observation, **mode), 2, axis=-1)
        return targets.sample_squashed_gaussian(mean, self.compute_log_std(std_output), noise)

    def compute_log_std(self, output: jax.Array) -> jax.Array:
        """Map the actor's `output` smoothly into (-5, 1). The result is about -0.6 at initialization."""
        return 3 * jnp.tanh(output + 0.5) - 2

    def update(self, learner: Learner, batches: Batch, draws: Draws) -> tuple[Learner, Metrics]:
        *critic_draws, actor_draws = unstack_tree(draws)
        for batch, step_draws in zip(unstack_tree(batches), critic_draws, strict=True):
            gradient, metrics = self._get_critic_gradient(learner, batch, step_draws)
            critic, target = self.critic_optimizer.step_with_target(learner.critic, learner.target, gradient)
            learner = learner._replace(critic=critic, target=target)
        learner, actor_metrics = self._update_actor(learner, batch, actor_draws)
        return learner, metrics | actor_metrics

    def target_action(self, learner: Learner, batch: Batch, draws: Draws) -> ArrayPair:
        actor = learner.actor.params
        action, log_prob = self.sample(actor, batch.next_observation, draws.noise, key=draws.fold_key(2))
        discounted_alpha = batch.discount * jnp.exp(actor["log_alpha"])
        return action, batch.reward - discounted_alpha * self.center_log_prob(log_prob)

    def center_log_prob(self, log_prob: jax.Array) -> jax.Array:
        """With `centre_entropy`, shift `log_prob` so that the entropy bonus is 0 at the target entropy."""
        return log_prob + self._target_entropy if self.settings.centre_entropy else log_prob

    @property
    def _target_entropy(self) -> float:
        return self.settings.target_entropy_per_dim * self.spaces.action_size

    def actor_weights(self, key: jax.Array, q: jax.Array) -> jax.Array:
        """Return each critic's weight in the value that the actor maximizes: [critics, batch] like `q`."""
        return self.compute_weights(key, q)

    def actor_loss(self, actor: Params, learner: Learner, batch: Batch, draws: Draws) -> LossOutput:
        fold_key, observation = draws.fold_key, batch.observation
        action, log_prob = self.sample(actor, observation, draws.noise, key=fold_key(0), train=True)
        values = self.q(learner.critic.params, observation, action, fold_key(1))
        q = apply_weights(self.reduce_ensemble(draws.key, values, "actor_weights"), batch.weights).mean()
        alpha = stop_gradient(jnp.exp(actor["log_alpha"]))
        entropy = -apply_weights(log_prob, batch.weights).mean()
        loss = self.straying(batch, action) - (q + alpha * entropy)
        metrics = {"actor_loss": loss, "q": q, "entropy": entropy, "alpha": alpha}
        if self.settings.learn_alpha:
            loss += actor["log_alpha"] * (stop_gradient(entropy) - self._target_entropy)
        return loss, metrics


class SacV(Sac):
    """The paper's Algorithm 1: Q networks, a V network and a target V network."""

    value_network, policy_delay, learn_alpha = True, 1, False  # Default settings for a user's subclass.
    unused_methods = (
        *("td_target", "target_action", "get_target_critic", "bootstrap"),
        *("critic_loss", "actor_loss", "actor_weights"),
    )

    def __init__(self, settings: SacSettings, spaces: Spaces, xla_reason: str = "") -> None:
        super().__init__(settings, spaces, xla_reason)
        self.v = self.add_network("V network", self.make_critic(1), spaces.critic_input, 1)

    def init(self, key: jax.Array) -> Learner:
        key, value_key = jax.random.split(key)
        (actor, _, q), v = super().init(key), self.v.create(value_key)
        return Learner(actor, self.critic_optimizer.init({"q": q, "v": v}), target=v)

    def make_draws(self, key: jax.Array) -> Draws:
        return self._sample_draws(key, 1)

    def update(self, learner: Learner, batches: Batch, draws: Draws) -> tuple[Learner, Metrics]:
        actor, critic, target = learner
        (actor_gradient, critic_gradient), metrics = jax.grad(self.compute_losses, (0, 1), has_aux=True)(
            actor.params, critic.params, target, *unstack_tree(batches), *unstack_tree(draws)
        )
        actor = self.actor_optimizer.step(actor, actor_gradient)
        critic = self.critic_optimizer.step(critic, critic_gradient)
        target = self.critic_optimizer.update_target(target, critic.params["v"])
        return Learner(actor, critic, target), metrics

    def compute_losses(
        self, actor: Params, critic: Params, target: Params, batch: Batch, draws: Draws
    ) -> LossOutput:
        """Return the sum of the Q, V and actor losses. Each has a gradient only for its own network."""
        fold_key, observation = draws.fold_key, batch.observation
        alpha = stop_gradient(jnp.exp(actor["log_alpha"]))
        action, log_prob = self.sample(actor, observation, draws.noise, key=fold_key(0), train=True)
        # The first critic is a separate call, so that the actor's backward pass skips the others.
        frozen_q = stop_gradient(critic["q"])
        first, *others = (
            self.q(jax.tree.map(itemgetter(part), frozen_q), observation, action, fold_key(k))
            for k, part in enumerate((slice(1), slice(1, None))[: self.settings.critics], start=1)
        )
        q_w = self.reduce_ensemble(draws.key, jnp.concatenate([first, *others]))

        q_target = self._compute_q_target(target, batch, fold_key(3))
        v_target = stop_gradient(q_w - alpha * self.center_log_prob(log_prob))

        q_outputs = self.critic(critic["q"], observation, batch.action, key=fold_key(4), train=True)
        q_loss = self.head.loss(q_outputs, q_target, batch.weights)
        v = self.v(critic["v"], observation, key=fold_key(5), train=True)[:, 0]
        v_loss = apply_weights((v - v_target) ** 2, batch.weights).mean()
        actor_loss = apply_weights(alpha * log_prob - first[0], batch.weights).mean()
        actor_loss += self.straying(batch, action)

        metrics = {"critic_loss": q_loss, "value_loss": v_loss, "actor_loss": actor_loss}
        return q_loss + v_loss + actor_loss, {**metrics, "q": q_w.mean(), "entropy": -log_prob.mean()}

    def compute_td_errors(self, learner: Learner, batch: Batch, key: jax.Array) -> jax.Array:
        target = self._compute_q_target(learner.target, batch, key)
        return target - self.estimate_values(learner, batch.observation, batch.action).mean(axis=0)

    def _compute_q_target(self, target: Params, batch: Batch, key: jax.Array) -> jax.Array:
        return batch.reward + batch.discount * self.v(target, batch.next_observation, key=key)[:, 0]

    def estimate_values(self, learner: Learner, observation: jax.Array, action: jax.Array) -> jax.Array:
        return self.q(learner.critic.params["q"], observation, action)

    def compute_log_std(self, output: jax.Array) -> jax.Array:
        return jnp.clip(output, -20, 2)

    def _map_over_critics(self, transform: optax.GradientTransformation) -> optax.GradientTransformation:
        return partition_by_key(transform, {"q": vmap_transform(transform)})
