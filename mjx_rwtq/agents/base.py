"""The base class of the algorithms."""

import abc
import copy
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from mjx_rwtq.agents import targets
from mjx_rwtq.agents.optimizer import Optimizer, Trainable, make_decay_mask, partition_by_key, vmap_transform
from mjx_rwtq.agents.targets import ArrayPair
from mjx_rwtq.config.settings import Settings
from mjx_rwtq.config.settings.families import ReplaySettings
from mjx_rwtq.errors import InputError
from mjx_rwtq.networks.mlp import Mlp
from mjx_rwtq.networks.modes import Params
from mjx_rwtq.networks.network import Network
from mjx_rwtq.replay import Batch, ReplayBuffer, Spaces
from mjx_rwtq.sim.observations import ObservationSpec

Metrics = dict[str, jax.Array]
LossOutput = tuple[jax.Array, Metrics]  # A scalar loss, and scalar metrics to log.


class Learner(NamedTuple):
    """An agent's state: `actor.params`, `critic.params`, their optimizer states, and the target networks."""

    actor: Trainable
    critic: Trainable
    target: Params


class Agent(abc.ABC):
    """An RL algorithm, as pure functions of a `Learner`.

    Observations are normalized, rewards are scaled, and actions are in [-1, 1]. An argument `keys` has one
    random key per environment, and a repeated key repeats the exploration noise.
    """

    family = "sac"  # Selects the settings and presets that apply.
    output = "tanh"  # Maps the actor's first outputs to the deterministic action: "tanh", "clip" or "argmax".
    unused_methods: tuple[str, ...] = ()  # `update` never calls these, so overriding one is an error.
    settings: Any  # Each family's class declares its subclass of `Settings`.
    actor: Network
    critic: Network

    def __init__(self, settings: Settings, spaces: Spaces, xla_reason: str = "") -> None:
        """A non-empty `xla_reason` disables the custom kernels, and is logged as the cause."""
        self.settings, self.spaces, self._xla_reason = settings, spaces, xla_reason
        self.networks: list[Network] = []
        self.head = targets.make_head(self.settings.bins)
        ignored = [name for name in self.unused_methods if hasattr(self, name) and self.is_overridden(name)]
        if ignored and not self.is_overridden("update"):
            hint = "add --no-value-network" if settings.family == "sac" else "override update as well"
            raise InputError(f"{settings.algo} defines {ignored[0]}, which is never called; {hint}")
        # A subclass's attributes are only defaults, so shadow them with the run's values.
        vars(self).update({name: settings.values[name] for name in settings.algo.declared_names})

    def make_actor(self, outputs: int) -> nn.Module:
        """Return a Flax module from observations, [batch, inputs], to [batch, outputs]."""
        return self.make_mlp(self.settings.actor_layers, outputs, output_gain=0.01)

    def make_critic(self, outputs: int) -> nn.Module:
        """Return a Flax module from [batch, inputs] to [batch, outputs], for one critic of the ensemble."""
        return self.make_mlp(self.settings.critic_layers, outputs, output_gain=0.1)

    def make_optimizer(self, name: str, learning_rate: optax.Schedule) -> optax.GradientTransformation:
        """Return the Optax optimizer for `name`, "actor" or "critic", with the run's `learning_rate`."""
        settings = self.settings  # This default must stay elementwise, because a GPU fuses it into a kernel.
        return optax.adamw(
            learning_rate, b2=settings.beta2, weight_decay=settings.weight_decay, mask=make_decay_mask
        )

    def make_replay_buffer(self) -> ReplayBuffer:
        """Return the replay buffer of an off-policy run: an instance of `ReplayBuffer` or of a subclass."""
        return ReplayBuffer(self.settings, self.spaces)

    def critic_weights(self, key: jax.Array, q: jax.Array) -> jax.Array:
        """Return each critic's weight in the TD target: [critics, batch] like `q`, summing to 1 on axis 0."""
        settings: ReplaySettings = self.settings
        rho: jax.Array | float
        if settings.reducer == "random-weighted":
            rho = jax.random.uniform(key, (q.shape[1] if settings.rho_per == "sample" else 1,))
        else:
            rho = {"min": 1.0, "mean": 0.0, "fixed": settings.rho}[settings.reducer]
        return targets.compute_min_mean_weights(q, rho)

    @abc.abstractmethod
    def init(self, key: jax.Array) -> Learner:
        """Return the initial state: a `Learner`, or another pytree with its fields."""

    @abc.abstractmethod
    def act(self, learner: Learner, observation: jax.Array, keys: jax.Array) -> jax.Array:
        """Return exploration actions, [environments, action_size], for [environments, observation_size]."""

    @abc.abstractmethod
    def update(self, learner: Learner, batches: Any, draws: Any) -> tuple[Learner, Metrics]:
        """Run one round of gradient steps, and return the new state and scalar metrics.

        Off-policy, `batches` is a `Batch` with a leading axis of size `policy_delay`, one per critic step.
        `draws` holds the round's random numbers.
        """

    def make_draws(self, key: jax.Array) -> Any:
        """Return the random numbers of one `update`. A GPU generates those of many rounds in one launch."""
        return key

    def make_dummy_batches(self) -> Any:
        """Return placeholders with the structure and shapes of `update`'s `batches`, for tracing."""
        shape, spaces = (self.settings.updates_per_round, self.settings.batch_size), self.spaces
        observation, scalar = jnp.zeros((*shape, spaces.observation_size)), jnp.zeros(shape)
        action = jnp.zeros((*shape, spaces.action_size))
        batch = Batch(observation, action, scalar, scalar, observation, action if spaces.has_guide else None)
        if not self.is_overridden("make_replay_buffer"):
            return batch
        buffer = self.make_replay_buffer()
        sampled = jax.eval_shape(lambda: buffer.sample(buffer.init(), jax.random.PRNGKey(0), shape))
        indices, weights = jax.tree.map(jnp.ones_like, (sampled.indices, sampled.weights))
        return batch._replace(indices=indices, weights=weights)

    def compute_td_errors(self, learner: Learner, batch: Batch, key: jax.Array) -> jax.Array:
        """Return the TD target minus the critics' mean value, [batch], for `ReplayBuffer.update_extra`."""
        raise InputError(f"the buffer of {self.settings.algo} needs TD errors; define compute_td_errors")

    @abc.abstractmethod
    def sample_target_policy(self, learner: Learner, observation: jax.Array, keys: jax.Array) -> ArrayPair:
        """Return actions of the policy that the critics evaluate, and each action's entropy bonus."""

    @abc.abstractmethod
    def estimate_values(self, learner: Learner, observation: jax.Array, action: jax.Array) -> jax.Array:
        """Return each critic's value, [critics, batch]."""

    def get_policy(self, learner: Learner) -> Params:
        """Return the parameters of `self.actor`."""
        return learner.actor.params["network"]

    def policy_outputs(self, policy: Params, observation: jax.Array) -> jax.Array:
        """Return the pre-tanh outputs, [batch, outputs], of the policy that is evaluated and exported.

        `policy` is the actor's parameters. The computation is plain JAX in float32.
        """
        return self.actor.apply_float32(policy, observation)

    @property
    def default_actor(self) -> Mlp | None:
        """The actor, if it is the MLP that the settings describe, so that its parameters are its layers."""
        module, stack = self.actor.module, self.actor.dense_stack
        if type(module) is not Mlp or not stack or self.is_overridden("policy_outputs"):
            return None
        expected = self.settings.activation, self.settings.rms_norm
        return module if (stack.activation, stack.rms_norm) == expected else None

    def bind(self, head: targets.Head, rates: Mapping[str, jax.Array] = {}) -> Self:
        """Return a copy that uses traced values: the atoms of `head`, and the settings in `rates`."""
        agent = copy.copy(self)
        agent.head = head
        if rates:
            agent.settings = self.settings.bind_rates(rates)
            agent._build_optimizers()
        return agent

    def _build_optimizers(self) -> None:  # noqa: B027
        """Set the optimizers, which depend on the rates in `settings`."""

    def make_mlp(self, hidden: tuple[int, ...], outputs: int, output_gain: float = 1.0) -> Mlp:
        settings = self.settings
        dtype = jnp.dtype(settings.precision)
        return Mlp(hidden, outputs, output_gain, settings.activation, settings.rms_norm, dtype)

    def add_network(
        self,
        name: str,
        module: nn.Module,
        inputs: ObservationSpec,
        outputs: int,
        count: int = 0,
        action_gain: float = 0,
    ) -> Network:
        """Wrap and register `module`, which receives the groups `inputs` of the observation.

        A `count` above 0 makes an ensemble. With an `action_gain`, it also receives the action times that.
        """
        actions = self.spaces.observation_size + np.arange(self.spaces.action_size if action_gain else 0)
        columns = np.concatenate([self.spaces.observation.find_columns(inputs), actions])
        gains = np.where(columns < self.spaces.observation_size, 1, action_gain)
        self.networks.append(
            Network(name, module, len(columns), outputs, count, self._xla_reason, gains, columns)
        )
        return self.networks[-1]

    def build_optimizer(
        self, name: str, delay: int = 1, rate_scale: float = 1, l2: float | None = None
    ) -> Optimizer:
        """Apply `make_optimizer` to the run's schedule, for parameters that step every `delay` updates."""
        settings, schedule = self.settings, self.make_schedule(delay, rate_scale)
        transform, is_custom = self.make_optimizer(name, schedule), self.is_overridden("make_optimizer")
        # A custom optimizer may use a matrix's shape or norm, or decay weights, so it sees a single network.
        if is_custom and name == "actor":
            adam = optax.adam(schedule, b2=settings.beta2)
            transform = partition_by_key(transform, {"log_alpha": adam, "log_std": adam})
        elif is_custom and name == "critic":
            transform = self._map_over_critics(transform)
        return Optimizer(transform, settings.tau, l2, use_kernel=not (self._xla_reason or is_custom))

    def make_schedule(self, delay: float = 1, rate_scale: float = 1) -> optax.Schedule:
        """Return the run's learning rate times `rate_scale`, for a step every `delay` updates."""
        settings = self.settings

        # All arithmetic on the rates is in the schedule, so that a GPU runs it within the optimizer's kernel.
        def schedule(count: Any) -> jax.Array:
            decay_count = jnp.maximum(settings.count_updates(1.0 * settings.decay_steps) / delay, 1.0)
            cosine = 0.5 * (1 + jnp.cos(jnp.pi * jnp.minimum(count, decay_count) / decay_count))
            rate = (
                rate_scale * settings.learning_rate * ((1 - settings.decay_to) * cosine + settings.decay_to)
            )
            halving_updates = jnp.where(settings.halving_updates > 0, 1.0 * settings.halving_updates, jnp.inf)
            return rate / (1 + count * (delay / halving_updates))

        return schedule

    def _map_over_critics(self, transform: optax.GradientTransformation) -> optax.GradientTransformation:
        return vmap_transform(transform) if self.critic.ensemble_size else transform

    @classmethod
    def is_overridden(cls, method: str) -> bool:
        """Return whether a class outside this package provides `method`."""
        owner = next(base for base in cls.__mro__ if method in vars(base))
        return not owner.__module__.startswith("mjx_rwtq.")

    def compute_weights(self, key: jax.Array, q: jax.Array, method: str = "critic_weights") -> jax.Array:
        """Call `method`, and check that its result broadcasts correctly against `q`."""
        weights = jnp.asarray(getattr(self, method)(key, q))
        if weights.shape not in (q.shape, (len(q), 1)):
            raise InputError(
                f"{method} must return the shape of q, [critics, batch] = {q.shape}, not {weights.shape}"
            )
        return weights

    def reduce_ensemble(self, key: jax.Array, q: jax.Array, method: str = "critic_weights") -> jax.Array:
        """Return Q_w of the RWTQ paper: the sum of `q` over the critics, with the weights from `method`."""
        return jnp.sum(self.compute_weights(key, q, method) * q, axis=0)

    def _sample_noise(self, keys: jax.Array) -> jax.Array:
        return jax.vmap(lambda key: jax.random.normal(key, (self.spaces.action_size,)))(keys)


def unstack_tree(tree: Any) -> list[Any]:
    """Split a pytree along the first axis of its leaves."""
    leaves, structure = jax.tree.flatten(tree)
    return [jax.tree.unflatten(structure, row) for row in zip(*leaves, strict=True)]
