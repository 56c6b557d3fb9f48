"""MB-RWTQ: the actor follows the gradient of imagined returns, which end with the critics' RWTQ value."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from mjx_rwtq.agents import imagination
from mjx_rwtq.agents.base import Agent, LossOutput, Metrics
from mjx_rwtq.agents.dynamics_model import DynamicsModel, ModelStatistics, Steps
from mjx_rwtq.agents.imagination import MarginStatistics, Rollout
from mjx_rwtq.agents.muon import make_muon
from mjx_rwtq.agents.normalizers import RunningMeanStd, ValueNormalizer
from mjx_rwtq.agents.optimizer import Optimizer, Trainable, vmap_transform
from mjx_rwtq.agents.targets import ArrayPair
from mjx_rwtq.config.settings.families import ModelBasedSettings
from mjx_rwtq.errors import InputError
from mjx_rwtq.networks.modes import Params
from mjx_rwtq.networks.network import Network
from mjx_rwtq.replay import ReplayBuffer, Spaces
from mjx_rwtq.replay.states import StateBuffer
from mjx_rwtq.world_model.base import ModelState
from mjx_rwtq.world_model.observation_model import ObservationModel

_MODEL_ONLY_UPDATES = 10  # The gradient through an untrained model is noise.
_CRITIC_RATE_SCALE = 0.2  # The critics use Adam, which needs a lower learning rate than Muon.
_SATURATION_PENALTY = 1e-3  # A saturated tanh has no gradient with which to recover.
_DISAGREEMENT_POWER = 1.5


class ModelLearner(NamedTuple):
    """The state of `MbRwtq`: three networks with their optimizer states, and the model's statistics."""

    actor: Trainable
    critic: Trainable
    model: Trainable
    statistics: ModelStatistics
    margins: MarginStatistics


class ModelBatch(NamedTuple):
    """The data of one `MbRwtq.update`."""

    windows: Steps  # [model_updates, model_window, model_batch_size, ...]
    candidates: Steps  # [4 * batch_size, ...]. Imagined rollouts start from a quarter of these states.
    observation_normalizer: RunningMeanStd | None
    value_normalizer: ValueNormalizer | None
    penalty_reduction: jax.Array  # The fraction of the negative reward terms that `penalty_ramp` removes.

    @property
    def observation(self) -> jax.Array:
        """The normalized observations of the candidates."""
        return self.normalize(self.candidates.state.observation)

    def normalize(self, observation: jax.Array) -> jax.Array:
        return (
            self.observation_normalizer.normalize(observation) if self.observation_normalizer else observation
        )


class MbRwtq(Agent):
    """A model-based `Agent` that backpropagates through a learned dynamics model and the task's methods.

    Its critics estimate state values: `self.critic(params, observation)` is [critics, batch, 1].
    """

    settings: ModelBasedSettings
    family = "model-based"
    unused_methods = "actor_weights", "target_action", "td_target"

    def __init__(self, settings: ModelBasedSettings, spaces: Spaces, xla_reason: str = "") -> None:
        # Without a task, as for a fingerprint, the shapes are those of a model of the observation.
        size = spaces.action_size
        world_model = spaces.world_model or ObservationModel(spaces.observation_size, size)
        super().__init__(settings, spaces._replace(world_model=world_model), xla_reason)
        if self.is_overridden("make_replay_buffer"):
            raise InputError(
                f"{settings.algo} is model-based, so it cannot define make_replay_buffer; remove it"
            )
        self.actor = self.add_network("actor", self.make_actor(size), spaces.actor_input, size)
        self.critic = self.add_network(
            "critic", self.make_critic(1), spaces.critic_input, 1, settings.critics
        )
        outputs = world_model.prediction_size
        network = Network("model", self.make_model(outputs), world_model.feature_size, outputs, 0, xla_reason)
        self.networks.append(network)
        self.model = DynamicsModel(world_model, network)
        self._build_optimizers()

    def make_model(self, outputs: int) -> nn.Module:
        """Return a Flax module from the normalized features of a state and an action to [batch, outputs]."""
        return self.make_mlp(self.settings.model_layers, outputs, output_gain=0.01)

    def make_optimizer(self, name: str, learning_rate: optax.Schedule) -> optax.GradientTransformation:
        """Return the Optax optimizer for `name`, "actor", "critic" or "model", with its `learning_rate`."""
        if name == "critic":
            return super().make_optimizer(name, learning_rate)
        output_size = self.spaces.action_size if name == "actor" else self.spaces.world_model.prediction_size
        return make_muon(learning_rate, self.settings.beta2, self.settings.weight_decay, output_size)

    def _build_optimizers(self) -> None:
        actor = self.make_optimizer("actor", self.make_schedule())
        critic = self.make_optimizer("critic", self.make_schedule(rate_scale=_CRITIC_RATE_SCALE))
        model = self.make_optimizer("model", self.make_schedule(delay=1 / self.settings.model_updates))
        self.actor_optimizer, self.critic_optimizer, self.model_optimizer = (
            Optimizer(transform, tau=0, l2=None, use_kernel=False)
            for transform in (actor, vmap_transform(critic), model)
        )

    def make_replay_buffer(self) -> ReplayBuffer:
        return StateBuffer(self.settings, self.spaces)  # type: ignore[arg-type]

    def init(self, key: jax.Array) -> Any:
        actor_key, critic_key, model_key = jax.random.split(key, 3)
        return ModelLearner(
            self.actor_optimizer.init({"network": self.actor.create(actor_key)}),
            self.critic_optimizer.init(self.critic.create(critic_key)),
            self.model_optimizer.init(self.model.create(model_key)),
            self.model.create_statistics(),
            MarginStatistics.create(self.spaces.world_model.margin_size),
        )

    def act(self, learner: Any, observation: jax.Array, keys: jax.Array) -> jax.Array:
        # Without noise-free environments, the model would be accurate only for a noisy policy.
        std = self.settings.action_noise * (jnp.arange(len(keys)) % 2 == 0)[:, None]
        action, _ = self.sample_target_policy(learner, observation, keys)
        return jnp.clip(action + std * self._sample_noise(keys), -1, 1)

    def sample_target_policy(self, learner: Any, observation: jax.Array, keys: jax.Array) -> ArrayPair:
        return jnp.tanh(self.actor(learner.actor.params["network"], observation)), jnp.zeros(len(keys))

    def estimate_values(self, learner: Any, observation: jax.Array, action: jax.Array) -> jax.Array:
        return self.critic(learner.critic.params, observation)[..., 0]

    def make_dummy_batches(self) -> ModelBatch:
        settings, size = self.settings, self.spaces.observation_size
        return ModelBatch(
            self.model.make_dummy_steps(
                (settings.model_updates, settings.model_window, settings.model_batch_size)
            ),
            self.model.make_dummy_steps((settings.candidate_count,)),
            RunningMeanStd.create(size) if settings.normalize_observations else None,
            ValueNormalizer(jnp.zeros(()), jnp.ones(()), jnp.ones(2)) if settings.normalize_rewards else None,
            jnp.zeros(()),
        )

    def update(self, learner: Any, batches: ModelBatch, draws: jax.Array) -> tuple[Any, Metrics]:
        model_key, start_key, rollout_key, actor_key, critic_key = jax.random.split(draws, 5)
        learner, model_loss = self._update_model(learner, batches, model_key)
        starts = self.select_starts(learner, batches, start_key)

        def compute_actor_loss(actor: Params) -> tuple[jax.Array, tuple[Rollout, Metrics]]:
            rollout = self.imagine(actor, learner, batches, starts, rollout_key)
            loss, metrics = self.actor_loss(rollout, learner, actor_key)
            return loss, (rollout, {"actor_loss": loss, **metrics})

        gradient, (rollout, metrics) = jax.grad(compute_actor_loss, has_aux=True)(learner.actor.params)
        actor = self.actor_optimizer.step(learner.actor, gradient)
        actor = optax.tree.where(learner.margins.batch_count >= _MODEL_ONLY_UPDATES, actor, learner.actor)

        gradient_fn = jax.value_and_grad(self.critic_loss, has_aux=True)
        (loss, critic_metrics), gradient = gradient_fn(learner.critic.params, rollout, critic_key)
        critic = self.critic_optimizer.step(learner.critic, gradient)
        learner = learner._replace(
            actor=actor, critic=critic, margins=learner.margins.add_batch(rollout.margins)
        )
        return learner, metrics | {"critic_loss": loss, "model_loss": model_loss, **critic_metrics}

    def select_starts(self, learner: ModelLearner, batch: ModelBatch, key: jax.Array) -> ModelState:
        """Sample `batch_size` of the candidates' states, preferring those on which the critics disagree."""
        disagreement = self.critic(learner.critic.params, batch.observation)[..., 0].std(axis=0)
        log_weights = _DISAGREEMENT_POWER * jnp.log(disagreement + 1e-6)
        _, indices = jax.lax.top_k(
            log_weights + jax.random.gumbel(key, log_weights.shape), self.settings.batch_size
        )
        return jax.tree.map(lambda x: x[indices], batch.candidates.state)

    def imagine(
        self, actor: Params, learner: ModelLearner, batch: ModelBatch, starts: ModelState, key: jax.Array
    ) -> Rollout:
        """Run the policy with the parameters `actor` in the model, for `imagination_horizon` steps."""
        settings, world_model = self.settings, self.spaces.world_model
        policy, predict = (
            self.actor.bind(actor["network"]),
            self.model.bind(learner.model.params, learner.statistics),
        )
        smoothing = learner.margins.make_smoothing(settings.surrogate_width, settings.exp_tail)

        def imagine_step(state: ModelState, key: jax.Array) -> tuple[ModelState, Any]:
            observation = batch.normalize(state.observation)
            outputs = policy(observation, key=key)
            action = jnp.tanh(imagination.clip_outlier_gradients(outputs))
            step = world_model.imagine_step(state, action, predict(state, action), smoothing)
            reward = step.reward + batch.penalty_reduction * step.penalty
            return step.state, (observation, outputs, reward, step.terminated, step.margins)

        final, steps = jax.lax.scan(imagine_step, starts, jax.random.split(key, settings.imagination_horizon))
        observation, outputs, reward, terminated, margins = steps
        reward += 0 if world_model.predicts_reward else settings.reward_shift
        discount = settings.gamma * (1 - terminated)
        if batch.value_normalizer:
            reward = batch.value_normalizer.normalize_reward(reward, discount)
        return Rollout(observation, batch.normalize(final.observation), outputs, reward, discount, margins[0])

    def actor_loss(self, rollout: Rollout, learner: ModelLearner, key: jax.Array) -> LossOutput:
        """Return the loss whose gradient through `rollout` trains the actor, and scalar metrics to log."""
        values = self.critic(learner.critic.params, rollout.final_observation)[..., 0]
        terminal_value = self.settings.terminal_weight * self.reduce_ensemble(key, values)
        reward, discount = imagination.merge_steps(rollout.reward, rollout.discount)
        imagined_return = jnp.mean(reward + discount * terminal_value)
        loss = _SATURATION_PENALTY * jnp.mean(rollout.actor_outputs**2) - imagined_return
        return loss, {"imagined_return": imagined_return}

    def critic_loss(self, critic: Params, rollout: Rollout, key: jax.Array) -> LossOutput:
        """Return the loss that fits the parameters `critic` to the rollout's lambda-returns, and metrics."""
        network_key, weight_key = jax.random.split(key)
        observation = imagination.get_strided_observations(rollout)
        values = self.critic(critic, observation, key=network_key, train=True)[..., 0]
        weighted = self.reduce_ensemble(weight_key, jax.lax.stop_gradient(values).reshape(len(values), -1))
        target, mask = imagination.compute_lambda_returns(
            rollout, weighted.reshape(values.shape[1:]), self.settings.value_lambda
        )
        return jnp.mean(mask * (values[:, :-1] - target) ** 2, axis=(1, 2)).sum(), {"q": weighted.mean()}

    def _update_model(
        self, learner: ModelLearner, batch: ModelBatch, key: jax.Array
    ) -> tuple[ModelLearner, jax.Array]:
        steps = jax.tree.map(lambda x: x[: self.settings.batch_size], batch.candidates)
        statistics = self.model.update_statistics(learner.statistics, steps)

        def run_update(model: Trainable, inputs: tuple[Steps, jax.Array]) -> tuple[Trainable, jax.Array]:
            loss, gradient = jax.value_and_grad(self.model.compute_loss)(model.params, statistics, *inputs)
            return self.model_optimizer.step(model, gradient), loss

        keys = jax.random.split(key, self.settings.model_updates)
        model, losses = jax.lax.scan(run_update, learner.model, (batch.windows, keys))
        return learner._replace(model=model, statistics=statistics), losses.mean()
