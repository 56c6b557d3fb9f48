"""Proximal policy optimization."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from mjx_rwtq.agents import targets
from mjx_rwtq.agents.base import Agent, Learner, LossOutput, Metrics
from mjx_rwtq.agents.optimizer import merge_trainable, select_trainable
from mjx_rwtq.agents.targets import ArrayPair
from mjx_rwtq.config.settings.families import PpoSettings
from mjx_rwtq.networks.modes import Params
from mjx_rwtq.replay import Spaces, Transition


class Minibatch(NamedTuple):
    observation: jax.Array
    action: jax.Array
    log_probability: jax.Array  # Under the behavior policy.
    advantage: jax.Array
    value_target: jax.Array


class Ppo(Agent):
    """PPO with a clipped objective (Schulman et al., 2017). The collector clips its actions to [-1, 1]."""

    settings: PpoSettings
    family, output = "ppo", "clip"
    unused_methods = (
        *("critic_weights", "actor_weights", "target_action", "td_target"),
        *("critic_loss", "actor_loss"),
    )

    def __init__(self, settings: PpoSettings, spaces: Spaces, xla_reason: str = "") -> None:
        super().__init__(settings, spaces, xla_reason)
        outputs = spaces.action_size
        self.actor = self.add_network("actor", self.make_actor(outputs), spaces.actor_input, outputs)
        self.critic = self.add_network("critic", self.make_critic(1), spaces.critic_input, 1)
        self._build_optimizers()

    def _build_optimizers(self) -> None:
        self.actor_optimizer = self.build_optimizer("actor")
        self.critic_optimizer = self.build_optimizer("critic")

    def make_critic(self, outputs: int) -> nn.Module:
        return self.make_mlp(self.settings.critic_layers, outputs)

    def init(self, key: jax.Array) -> Learner:
        actor_key, critic_key = jax.random.split(key)
        log_std = jnp.full(self.spaces.action_size, jnp.log(self.settings.initial_std), jnp.float32)
        actor = self.actor_optimizer.init({"network": self.actor.create(actor_key), "log_std": log_std})
        return Learner(actor, self.critic_optimizer.init(self.critic.create(critic_key)), target=())

    def act(self, learner: Learner, observation: jax.Array, keys: jax.Array) -> jax.Array:
        actor = learner.actor.params
        mean = self.actor(actor["network"], observation)
        return mean + jnp.exp(actor["log_std"]) * self._sample_noise(keys)

    def sample_target_policy(self, learner: Learner, observation: jax.Array, keys: jax.Array) -> ArrayPair:
        return self.act(learner, observation, keys), jnp.zeros(len(keys))

    def estimate_values(self, learner: Learner, observation: jax.Array, action: jax.Array) -> jax.Array:
        return self.compute_value(learner.critic.params, observation)[None]

    def compute_value(self, critic: Params, observation: jax.Array, **mode: Any) -> jax.Array:
        return self.critic(critic, observation, **mode)[..., 0]

    def compute_log_prob(
        self, actor: Params, observation: jax.Array, action: jax.Array, **mode: Any
    ) -> jax.Array:
        mean = self.actor(actor["network"], observation, **mode)
        return jax.scipy.stats.norm.logpdf(action, mean, jnp.exp(actor["log_std"])).sum(axis=-1)

    def prepare_rollout(self, learner: Learner, rollout: Transition) -> Minibatch:
        """Compute the advantages of `rollout`, [time, environments, ...], and flatten it into samples."""
        critic, gamma = learner.critic.params, self.settings.gamma
        value = self.compute_value(critic, rollout.observation)
        next_value = jnp.where(rollout.terminated, 0, self.compute_value(critic, rollout.next_observation))
        td_errors = rollout.reward + gamma * next_value - value
        advantage = targets.compute_gae(td_errors, rollout.done, gamma * self.settings.gae_lambda)
        samples = Minibatch(
            rollout.observation,
            rollout.action,
            self.compute_log_prob(learner.actor.params, rollout.observation, rollout.action),
            (advantage - advantage.mean()) / (advantage.std() + 1e-8),
            value_target=value + advantage,
        )
        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), samples)

    def make_dummy_batches(self) -> Minibatch:
        batch_size, sizes = self.settings.batch_size, (self.spaces.observation_size, self.spaces.action_size)
        return Minibatch(*(jnp.zeros((batch_size, size)) for size in sizes), *jnp.zeros((3, batch_size)))

    def update(self, learner: Learner, batches: Minibatch, draws: jax.Array) -> tuple[Learner, Metrics]:
        (actor, critic, _), clip = learner, optax.clip_by_global_norm(self.settings.max_gradient_norm)
        gradient_fn = jax.grad(self.compute_losses, (0, 1), has_aux=True)
        gradients, metrics = gradient_fn(actor.params, critic.params, batches, draws)
        clipped, _ = clip.update(select_trainable(gradients), optax.EmptyState())
        actor_gradient, critic_gradient = merge_trainable(gradients, clipped)
        actor = self.actor_optimizer.step(actor, actor_gradient)
        return Learner(actor, self.critic_optimizer.step(critic, critic_gradient), ()), metrics

    def compute_losses(self, actor: Params, critic: Params, batch: Minibatch, key: jax.Array) -> LossOutput:
        """Return the sum of the clipped surrogate loss and the value loss, and metrics."""
        actor_key, critic_key = jax.random.split(key)
        log_prob = self.compute_log_prob(actor, batch.observation, batch.action, key=actor_key, train=True)
        ratio = jnp.exp(log_prob - batch.log_probability)
        clipped = jnp.clip(ratio, 1 - self.settings.clip_range, 1 + self.settings.clip_range)
        actor_loss = -jnp.minimum(ratio * batch.advantage, clipped * batch.advantage).mean()
        value = self.compute_value(critic, batch.observation, key=critic_key, train=True)
        critic_loss = jnp.mean((value - batch.value_target) ** 2)
        metrics = {"actor_loss": actor_loss, "critic_loss": critic_loss, "q": value.mean()}
        return actor_loss + critic_loss, metrics | {"std": jnp.exp(actor["log_std"]).mean()}
