"""What all training loops share: the initial state, the actor's EMA, and the traced rates."""

import abc
import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from mjx_rwtq.agents import make_agent
from mjx_rwtq.agents.base import Learner, Metrics
from mjx_rwtq.agents.targets import CategoricalHead, Head, make_head
from mjx_rwtq.config.settings import Settings
from mjx_rwtq.networks.modes import Params
from mjx_rwtq.replay import Spaces
from mjx_rwtq.sim.backends.batching import Backend
from mjx_rwtq.training.collector import Collector, NormalizerState
from mjx_rwtq.training.state import Arrays, OffPolicyState, TrainState, load_weights

ShardBatch = Callable[[Any, int], Any]  # Shards a batch across the devices, along the given axis.
Rates = Mapping[str, Any]  # Scalar values of settings, by name.


def _split_seed(seed: jax.Array) -> jax.Array:
    return jax.random.split(jax.random.PRNGKey(seed), 4)


def bind_settings(owner: Any, rates: Rates) -> Any:
    bound = copy.copy(owner)
    bound.settings = owner.settings.bind_rates(rates)
    return bound


class TrainLoop(abc.ABC):
    """Alternates between collecting transitions and updating the agent.

    The settings in `rate_names` are leaves of the state, so the compiled program is the same for any values.
    """

    warmup_iterations = 0  # The number of iterations before the first update.

    def __init__(
        self,
        settings: Settings,
        backend: Backend,
        rate_names: Collection[str],
        shard_batch: ShardBatch | None = None,
    ) -> None:
        self.settings, self.backend = settings, backend
        self.rates = {name: np.float32(getattr(settings, name)) for name in rate_names}
        self._has_ema = settings.average_over > 0
        self._shard_batch = shard_batch or (lambda batch, axis: batch)
        self.collector = Collector(settings, backend)
        self._spaces = self._make_spaces(is_sharded=shard_batch is not None)
        try:
            self._build_agent("XLA cannot shard the kernels across devices" if shard_batch else "")
        except (ValueError, TypeError, NotImplementedError):  # An unrelated error is raised again on XLA.
            self._build_agent("the algorithm takes a derivative that the kernels lack, such as a second one")

    def _make_spaces(self, is_sharded: bool) -> Spaces:
        return self.collector.spaces

    def _build_agent(self, xla_reason: str) -> None:
        self.agent = agent = make_agent(self.settings, self._spaces, xla_reason)

        def update(
            head: Head, rates: Rates, learner: Learner, batches: Any, draws: Any
        ) -> tuple[Learner, Metrics]:
            return agent.bind(head, rates).update(learner, batches, draws)

        self._update = jax.jit(update)  # The training step reuses the trace from `eval_shape` below.

        def act_and_update(key: jax.Array) -> Metrics:
            learner, num_envs = agent.init(key), self.settings.num_envs
            observation = jnp.zeros((num_envs, agent.spaces.observation_size))
            agent.act(learner, observation, jax.random.split(key, num_envs))
            return self._update(
                agent.head, self.rates, learner, agent.make_dummy_batches(), agent.make_draws(key)
            )[1]

        self._metric_shapes = jax.eval_shape(act_and_update, jax.ShapeDtypeStruct((2,), jnp.uint32))

    def _bind_rates(self, rates: Rates) -> Self:
        """Return a copy whose parts all read `rates` in place of those settings."""
        loop = bind_settings(self, rates)
        loop.agent, loop.collector = (
            self.agent.bind(self.agent.head, rates),
            bind_settings(self.collector, rates),
        )
        return loop

    def init(self, seed: jax.Array, rates: Rates | None = None) -> TrainState:
        """Return the initial state. Passing `self.rates` as `rates` keeps them out of a jitted program."""
        key, agent_key, collector_key, experience_key = _split_seed(seed)
        rates = jax.tree.map(jnp.asarray, rates or self.rates)
        learner = self._bind_rates(rates).agent.init(agent_key)
        return TrainState(
            key=key,
            iteration=jnp.zeros((), jnp.int32),
            updates=jnp.zeros((), jnp.int32),
            learner=learner,
            metrics=jax.tree.map(jnp.zeros_like, self._metric_shapes),
            collection=self.collector.init(collector_key),
            experience=self._init_experience(experience_key),
            average=self._get_ema_input(learner),
            rates=rates,
        )

    def init_from_weights(self, seed: jax.Array, weights: Arrays, rates: Rates | None = None) -> TrainState:
        """Initialize with another run's `weights`, if any. If they have no EMA, it starts at their actor."""
        state = load_weights(self.init(seed, rates), weights)
        return load_weights(state._replace(average=self._get_ema_input(state.learner)), weights)

    def restore_transient_state(self, saved: TrainState, seed: Any) -> TrainState:
        """Rebuild what a checkpoint omits, in the host state `saved`."""
        _, _, collector_key, _ = _split_seed(seed)
        collection = jax.jit(self.collector.restore_transient_state)(saved.collection, collector_key)
        return saved._replace(collection=jax.device_get(collection), rates=self.rates)

    def run_chunk(self, state: TrainState, iterations: jax.Array) -> TrainState:
        """Run `iterations` iterations. The result does not depend on how a run is split into chunks."""
        return self._bind_rates(state.rates)._run_iterations(state, iterations)

    def _run_iterations(self, state: TrainState, iterations: jax.Array) -> TrainState:
        return jax.lax.fori_loop(0, iterations, lambda _, state: self._run_iteration(state), state)

    def get_policy(self, state: TrainState) -> Params:
        """Return the actor parameters that are evaluated and exported."""
        return state.average if self._has_ema else self.agent.get_policy(state.learner)

    def make_head(self, scales: NormalizerState) -> Head:
        """Return the critics' head. The built-in categorical one extends to the tails of the returns."""
        normalizer = self.collector.make_value_normalizer(scales)
        if not normalizer or type(self.agent.head) is not CategoricalHead:
            return self.agent.head
        return make_head(len(self.agent.head.atoms), normalizer.tail_ratios)

    def _get_ema_input(self, learner: Learner) -> Params:
        return self.agent.get_policy(learner) if self._has_ema else None

    def _record_updates(
        self, state: TrainState, learner: Learner, metrics: Metrics, count: jax.Array | int
    ) -> TrainState:
        """Store the result of `count` updates, and advance the actor's EMA."""
        weight = count / jnp.maximum(count + self.settings.average_over * state.updates, 1)

        def update_ema(old: jax.Array, new: jax.Array) -> jax.Array:
            return (old + weight * (new - old)).astype(old.dtype) if old.dtype.kind == "f" else new

        average = jax.tree.map(update_ema, state.average, self._get_ema_input(learner))
        updates = state.updates + count
        return state._replace(updates=updates, learner=learner, metrics=metrics, average=average)

    @abc.abstractmethod
    def _run_iteration(self, state: TrainState) -> TrainState: ...

    def _init_experience(self, key: jax.Array) -> OffPolicyState | None:
        return None
