"""The base class of SAC and TD3: an actor and an ensemble of Q networks."""

import abc
from typing import NamedTuple

import jax
import jax.numpy as jnp

from mjx_rwtq.agents.base import Agent, Learner, LossOutput, Metrics, unstack_tree
from mjx_rwtq.agents.targets import ArrayPair
from mjx_rwtq.config.settings.families import ActorCriticSettings
from mjx_rwtq.networks.modes import Params
from mjx_rwtq.replay import Batch, Spaces, apply_weights


class Draws(NamedTuple):
    """The random numbers of one loss."""

    noise: jax.Array  # Standard normal, [batch, action_size].
    key: jax.Array  # For all other sampling.

    def fold_key(self, index: int) -> jax.Array:
        return jax.random.fold_in(self.key, index)


class ActorCritic(Agent):
    """An off-policy actor-critic. `self.critic(params, observation, action)` is [critics, batch, bins]."""

    settings: ActorCriticSettings
    outputs_per_action = 1

    def __init__(self, settings: ActorCriticSettings, spaces: Spaces, xla_reason: str = "") -> None:
        super().__init__(settings, spaces, xla_reason)
        outputs = self.outputs_per_action * spaces.action_size
        self.actor = self.add_network("actor", self.make_actor(outputs), spaces.actor_input, outputs)
        critic = self.make_critic(settings.bins)
        self.critic = self.add_network(
            "critic", critic, spaces.critic_input, settings.bins, settings.critics, settings.action_gain
        )
        self._build_optimizers()

    def _build_optimizers(self) -> None:
        settings = self.settings
        self.actor_optimizer = self.build_optimizer("actor", settings.policy_delay, settings.actor_speed)
        self.critic_optimizer = self.build_optimizer("critic", l2=settings.critic_l2)

    def init(self, key: jax.Array) -> Learner:
        actor_key, critic_key = jax.random.split(key)
        actor, critic = self.create_actor(actor_key), self.critic.create(critic_key)
        return Learner(self.actor_optimizer.init(actor), self.critic_optimizer.init(critic), critic)

    def create_actor(self, key: jax.Array) -> Params:
        return {"network": self.actor.create(key)}

    def make_draws(self, key: jax.Array) -> Draws:
        """Return one `Draws` per critic step and then one for the actor step, stacked."""
        return self._sample_draws(key, self.settings.policy_delay + 1)

    def estimate_values(self, learner: Learner, observation: jax.Array, action: jax.Array) -> jax.Array:
        return self.q(learner.critic.params, observation, action)

    def q(
        self, critic: Params, observation: jax.Array, action: jax.Array, key: jax.Array | None = None
    ) -> jax.Array:
        """Return the Q-values, [critics, batch], under the parameters `critic`. `key` is for dropout."""
        return self.head.values(self.critic(critic, observation, action, key=key))

    def critic_loss(self, critic: Params, learner: Learner, batch: Batch, draws: Draws) -> LossOutput:
        """Return the scalar loss that trains the parameters `critic`, and scalar metrics to log."""
        target = self.td_target(learner, batch, draws)
        outputs = self.critic(critic, batch.observation, batch.action, key=draws.fold_key(0), train=True)
        return self.head.loss(outputs, target, batch.weights), {}

    def td_target(self, learner: Learner, batch: Batch, draws: Draws) -> jax.Array:
        """Return the TD target: [batch] for scalar critics, probabilities [batch, bins] for categorical."""
        action, reward = self.target_action(learner, batch, draws)
        target_critic = self.get_target_critic(learner)
        outputs = self.critic(target_critic, batch.next_observation, action, key=draws.fold_key(1))
        return self.bootstrap(outputs, reward, batch.discount, draws.key)

    def compute_td_errors(self, learner: Learner, batch: Batch, key: jax.Array) -> jax.Array:
        (draws,) = unstack_tree(self._sample_draws(key, 1))
        target = self.head.compute_target_mean(self.td_target(learner, batch, draws))
        return target - self.estimate_values(learner, batch.observation, batch.action).mean(axis=0)

    def bootstrap(
        self, outputs: jax.Array, reward: jax.Array, discount: jax.Array, key: jax.Array
    ) -> jax.Array:
        """Return the TD target `reward + discount * Q_w`, with its gradient stopped.

        `outputs` are the critics' at the next step, [critics, batch, bins]. `reward` and `discount` are
        [batch], and `key` is for `critic_weights`.
        """
        weights = self.compute_weights(key, self.head.values(outputs))
        return jax.lax.stop_gradient(self.head.target(outputs, weights, reward, discount))

    def get_target_critic(self, learner: Learner) -> Params:
        return learner.target

    @abc.abstractmethod
    def target_action(self, learner: Learner, batch: Batch, draws: Draws) -> ArrayPair:
        """Return the next action, [batch, action_size], and the reward with any entropy bonus, [batch]."""

    @abc.abstractmethod
    def actor_loss(self, actor: Params, learner: Learner, batch: Batch, draws: Draws) -> LossOutput:
        """Return the scalar loss that trains the parameters `actor`, and scalar metrics to log."""

    def straying(self, batch: Batch, action: jax.Array) -> jax.Array | float:
        """Return the behavior-cloning loss of `action`, [batch, action_size], or 0 without `batch.guide`."""
        if batch.guide is None:
            return 0.0
        squared_errors = jnp.sum((action - batch.guide) ** 2, axis=-1)
        return self.settings.guidance * apply_weights(squared_errors, batch.weights).mean()

    def _get_critic_gradient(self, learner: Learner, batch: Batch, draws: Draws) -> tuple[Params, Metrics]:
        gradient_fn = jax.value_and_grad(self.critic_loss, has_aux=True)
        (loss, metrics), gradient = gradient_fn(learner.critic.params, learner, batch, draws)
        return gradient, {"critic_loss": loss, **metrics}

    def _update_actor(self, learner: Learner, batch: Batch, draws: Draws) -> tuple[Learner, Metrics]:
        gradient_fn = jax.value_and_grad(self.actor_loss, has_aux=True)
        (loss, metrics), gradient = gradient_fn(learner.actor.params, learner, batch, draws)
        actor = self.actor_optimizer.step(learner.actor, gradient)
        return learner._replace(actor=actor), {"actor_loss": loss, **metrics}

    def _sample_draws(self, key: jax.Array, count: int) -> Draws:
        keys = jax.random.split(key, 1 + count)
        noise = jax.random.normal(keys[0], (count, self.settings.batch_size, self.spaces.action_size))
        return Draws(noise, keys[1:])
