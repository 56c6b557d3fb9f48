"""Deep Q-learning for discrete actions."""

import jax
import jax.numpy as jnp
import optax

from mjx_rwtq.agents.base import Agent, Learner, LossOutput, Metrics, unstack_tree
from mjx_rwtq.agents.optimizer import Trainable
from mjx_rwtq.agents.targets import ArrayPair
from mjx_rwtq.config.settings.families import DqnSettings
from mjx_rwtq.networks.modes import Params
from mjx_rwtq.replay import Batch, Spaces, apply_weights


class Dqn(Agent):
    """DQN (Mnih et al., 2015) and Double DQN (van Hasselt et al., 2016), with any number of critics.

    Actions are indices stored as floats, [batch, 1]. The policy is greedy on the first critic.
    """

    settings: DqnSettings
    family, output = "dqn", "argmax"
    unused_methods = "make_actor", "actor_weights", "target_action", "actor_loss"

    def __init__(self, settings: DqnSettings, spaces: Spaces, xla_reason: str = "") -> None:
        super().__init__(settings, spaces, xla_reason)
        inputs, outputs = spaces.actor_input, spaces.discrete_action_count
        module = self.make_critic(outputs)
        self.actor = self.add_network("actor", module, inputs, outputs)
        self.critic = self.add_network("critic", module, inputs, outputs, settings.critics)
        self._build_optimizers()

    def _build_optimizers(self) -> None:
        self.critic_optimizer = self.build_optimizer("critic", l2=self.settings.critic_l2)

    def init(self, key: jax.Array) -> Learner:
        critic = self.critic.create(key)
        target = {"critic": critic, "updates": jnp.zeros((), jnp.int32)}
        return Learner(Trainable({}, ()), self.critic_optimizer.init(critic), target)

    def get_policy(self, learner: Learner) -> Params:
        return jax.tree.map(lambda x: x[0], learner.critic.params)

    def act(self, learner: Learner, observation: jax.Array, keys: jax.Array) -> jax.Array:
        settings = self.settings
        decay_updates = min(max(round(settings.epsilon_steps * settings.update_ratio), 1), 2**31 - 1)
        epsilon = optax.linear_schedule(1.0, settings.epsilon, decay_updates)(learner.target["updates"])
        uniform = jax.vmap(lambda key: jax.random.uniform(key, (2,)))(keys)
        explore_sample, action_sample = jnp.split(uniform, 2, axis=1)
        random_action = jnp.floor(action_sample * self.spaces.discrete_action_count)
        greedy_action, _ = self.sample_target_policy(learner, observation, keys)
        return jnp.where(explore_sample < epsilon, random_action, greedy_action)

    def sample_target_policy(self, learner: Learner, observation: jax.Array, keys: jax.Array) -> ArrayPair:
        greedy = self.actor(self.get_policy(learner), observation).argmax(axis=-1, keepdims=True)
        return greedy.astype(jnp.float32), jnp.zeros(len(keys))

    def estimate_values(self, learner: Learner, observation: jax.Array, action: jax.Array) -> jax.Array:
        return _select_q(self.critic(learner.critic.params, observation), action)

    def update(self, learner: Learner, batches: Batch, draws: jax.Array) -> tuple[Learner, Metrics]:
        (_, critic, target), gradient_fn = learner, jax.value_and_grad(self.critic_loss, has_aux=True)
        (loss, metrics), gradient = gradient_fn(critic.params, learner, *unstack_tree(batches), draws)
        critic, updates = self.critic_optimizer.step(critic, gradient), target["updates"] + 1
        params = optax.periodic_update(critic.params, target["critic"], updates, self.settings.target_every)
        learner = learner._replace(critic=critic, target={"critic": params, "updates": updates})
        return learner, {"critic_loss": loss, **metrics}

    def td_target(self, learner: Learner, batch: Batch, key: jax.Array) -> jax.Array:
        """Return the TD target, [batch]. With `double_q` the online critics select the next action."""

        def compute_next_values(params: Params) -> jax.Array:
            q = self.critic(params, batch.next_observation, key=jax.random.fold_in(key, 1))
            return jax.vmap(self.reduce_ensemble, (None, 2), 1)(key, q)

        values = compute_next_values(learner.target["critic"])
        scores = compute_next_values(learner.critic.params) if self.settings.double_q else values
        return batch.reward + batch.discount * _select_q(values, scores.argmax(axis=-1, keepdims=True))

    def critic_loss(self, critic: Params, learner: Learner, batch: Batch, key: jax.Array) -> LossOutput:
        """Return the squared error, which the mean target minimizes, or for raw rewards DQN's Huber loss."""
        target = self.td_target(learner, batch, key)
        q = self.critic(critic, batch.observation, key=jax.random.fold_in(key, 0), train=True)
        loss_fn = optax.l2_loss if self.settings.normalize_rewards else optax.huber_loss
        losses = apply_weights(loss_fn(_select_q(q, batch.action) - target), batch.weights)
        return losses.mean(axis=-1).sum(), {"q": target.mean()}

    def compute_td_errors(self, learner: Learner, batch: Batch, key: jax.Array) -> jax.Array:
        target = self.td_target(learner, batch, key)
        return target - self.estimate_values(learner, batch.observation, batch.action).mean(axis=0)


def _select_q(q: jax.Array, action: jax.Array) -> jax.Array:
    return jnp.sum(jnp.where(action == jnp.arange(q.shape[-1]), q, 0), axis=-1)
