"""Steps the environments, and updates the episode statistics and the normalizers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mjx_rwtq.agents.normalizers import OutlierStatistics, ReturnRange, RunningMeanStd, ValueNormalizer
from mjx_rwtq.config.settings import Settings
from mjx_rwtq.errors import InputError, make_unknown_name_error
from mjx_rwtq.networks.network import take_columns
from mjx_rwtq.replay import Spaces, Transition
from mjx_rwtq.sim import episodes, numerical_errors, packed_state
from mjx_rwtq.sim.backends.batching import Backend
from mjx_rwtq.sim.dynamics import Dynamics, scale_action
from mjx_rwtq.sim.episodes import EnvState, ResetPool, SharedTaskState, TimeStep
from mjx_rwtq.sim.observations import ObservationSpec
from mjx_rwtq.sim.state import SimState
from rwtq_envs.task import Named, overrides_method

RecordFn = Callable[[Transition, SimState, SimState, jax.Array], Transition]


class EpisodeStats(NamedTuple):
    """Statistics per environment. Only its latest episode counts, so short episodes are not overweighted."""

    running: jax.Array  # [environments, columns]: the return, length, reward terms and measures so far.
    latest: jax.Array  # The same columns for the last complete episode, or zeros.
    episodes: jax.Array
    divergences: jax.Array

    @staticmethod
    def create(num_envs: int, term_count: int) -> "EpisodeStats":
        return EpisodeStats(*jnp.zeros((2, num_envs, 2 + term_count)), *jnp.zeros((2, num_envs), jnp.int32))

    def add_step(self, step: TimeStep, is_partial: jax.Array) -> "EpisodeStats":
        """Accumulate `step`. An episode that `is_partial` is counted, but does not replace `latest`."""
        values = [step.reward, jnp.ones_like(step.reward), *step.metrics.values()]
        running = final = self.running + jnp.stack(values, axis=1)
        for column, (_, value) in enumerate(sorted(step.measures.items()), len(values) - len(step.measures)):
            result = value if value.dtype == bool else running[:, column] / running[:, 1]
            final = final.at[:, column].set(result)
        done = step.done[:, None]
        return EpisodeStats(
            jnp.where(done, 0, running),
            jnp.where(done & ~is_partial[:, None], final, self.latest),
            self.episodes + step.done,
            self.divergences + (step.diverged & (step.error_code == 0)),
        )


class NormalizerState(NamedTuple):
    observations: RunningMeanStd
    batches: jax.Array  # The number of batches in `observations`.
    returns: ReturnRange
    outliers: OutlierStatistics


class TransientState(NamedTuple):
    """The state that a checkpoint omits, and that is rebuilt on resume."""

    reset_pool: ResetPool | None
    faults: jax.Array  # Each environment's highest error code so far.


class CollectorState(NamedTuple):
    episodes: EnvState
    scales: NormalizerState
    stats: EpisodeStats
    unsaved: Any = None  # A `TransientState`, or None in a checkpoint.
    shared: SharedTaskState | None = None


def make_spaces(settings: Settings, dynamics: Dynamics) -> Spaces:
    """Return the agent's spaces, after `observed_values`, `actor_groups` and `critic_groups` are applied."""
    spec = dynamics.observation_spec.truncate(settings.observed_values or dynamics.observation_size)
    has_guide = overrides_method(dynamics.task, "guide") and bool(settings.get_used_values().get("guidance"))
    if has_guide and spec.size < dynamics.observation_size:
        raise InputError("the task's guide needs the full observation; set observed_values 0, or guidance 0")
    actor_input = _select_groups("actor_groups", settings.actor_groups, spec.drop_privileged())
    critic_input = _select_groups("critic_groups", settings.critic_groups, spec)
    return Spaces(spec, actor_input, critic_input, dynamics.action_size, len(dynamics.task.levels), has_guide)


def _select_groups(setting: str, names: tuple[str, ...] | None, spec: ObservationSpec) -> ObservationSpec:
    for name in names or ():
        if name not in spec.names:
            raise make_unknown_name_error(f"observation group in {setting}", name, spec.names)
    selected = spec if names is None else spec.select(names)
    if not selected.size:
        raise InputError(f"{setting} selects no values; choose from {', '.join(spec.names)}")
    return selected


def _scale_penalties(reward: jax.Array, terms: Named, penalty_reduction: jax.Array) -> jax.Array:
    """Remove the fraction `penalty_reduction` of the negative `terms` from `reward`.

    This applies only where `reward` is the sum of `terms`, or that sum clipped at zero.
    """
    total, magnitude = sum(terms.values()), sum(map(abs, terms.values()))
    offset = penalty_reduction * sum(jnp.maximum(-term, 0) for term in terms.values())
    is_sum, is_clipped = abs(reward - total) <= 1e-4 * magnitude, (reward == 0) & (total < 0)
    return jnp.select([is_sum, is_clipped], [reward + offset, jnp.maximum(total + offset, 0)], reward)


class Collector:
    """Steps `num_envs` auto-resetting environments, and converts between the task's and the agent's units."""

    def __init__(self, settings: Settings, backend: Backend) -> None:
        self.settings, self._backend = settings, packed_state.wrap_packed_backend(backend)
        self.task = backend.dynamics.task
        self.spaces = make_spaces(settings, backend.dynamics)
        self._has_penalty_ramp = settings.penalty_ramp > 0  # Later, `settings` may hold traced rates.

    def init(self, key: jax.Array) -> CollectorState:
        num_envs = self.settings.num_envs
        reset_key, stagger_key = jax.random.split(key)
        shared = SharedTaskState.create(self._backend)
        envs = episodes.init_envs(self._backend, reset_key, num_envs, self.settings.episode_steps, shared)
        if self.settings.stagger_episodes:  # Otherwise the environments' episodes would stay in phase.
            steps_left = 1 + jax.random.randint(stagger_key, (num_envs,), 0, envs.steps_left)
            envs = envs._replace(steps_left=steps_left)
        scales = NormalizerState(
            RunningMeanStd.create(self.spaces.observation_size),
            jnp.zeros((), jnp.int32),
            ReturnRange.create(num_envs),
            OutlierStatistics.create(self.spaces.observation_size + 1, self.spaces.action_size),
        )
        stats = EpisodeStats.create(num_envs, len(self._backend.dynamics.metric_names))
        return self.restore_transient_state(CollectorState(envs, scales, stats, shared=shared), key)

    def restore_transient_state(self, state: CollectorState, key: jax.Array) -> CollectorState:
        """Rebuild what a checkpoint omits. `key` must be the one that `init` received."""
        envs, episode_counts = state.episodes, state.stats.episodes
        envs = envs._replace(world=packed_state.pack_state(self._backend, envs.world))
        pool_key, reset_count = jax.random.fold_in(key, 2), episode_counts.sum(dtype=jnp.uint32)
        reset_pool = episodes.make_reset_pool(self._backend, envs, pool_key, reset_count)
        transient = TransientState(reset_pool, jnp.zeros_like(episode_counts))
        return state._replace(episodes=envs, unsaved=transient)

    def step(
        self,
        state: CollectorState,
        action: jax.Array,
        key: jax.Array,
        allow_mirror: bool = False,
        record: RecordFn | None = None,
    ) -> tuple[CollectorState, Transition]:
        """Apply `action`, reset the episodes that ended, and return the unnormalized transition.

        `record` converts the transition, given the states before and after it and whether it diverged.
        """
        envs, scales, stats, (pool, error_codes), shared = state
        before = envs.world
        envs, step = episodes.step_envs(self._backend, envs, self.to_task_action(action))
        after, observation, next_observation = envs.world, before.observation, step.observation
        if allow_mirror and overrides_method(self.task, "mirror") and not self.spaces.discrete_action_count:
            (observation, action), (next_observation, _) = (
                self._mirror_odd_envs(x, action) for x in (observation, next_observation)
            )
        observation = self.select_observation(observation)
        is_partial, limit = self._detect_partial_episodes(stats, step), self.settings.episode_steps
        shared = shared and shared.add_step(self._backend, envs, step, is_partial)
        envs, pool, shared = episodes.reset_envs(
            self._backend, envs, step.done, pool, key, limit, is_partial, shared
        )
        reward, next_observation = self.shape_reward(scales, step), self.select_observation(next_observation)
        transition = Transition(observation, action, reward, next_observation, step.terminated, step.done)
        history_key = jax.random.fold_in(key, 2**31)  # Resets fold in smaller indices.
        scales = self._update_normalizers(scales, transition, history_key)
        transient = TransientState(pool, jnp.maximum(error_codes, step.error_code))
        if record:
            transition = record(transition, before, after, step.diverged)
        return CollectorState(envs, scales, stats.add_step(step, is_partial), transient, shared), transition

    def _detect_partial_episodes(self, stats: EpisodeStats, step: TimeStep) -> jax.Array:
        """Return which first episodes `stagger_episodes` truncates at this step, before the time limit."""
        limit = self.settings.episode_steps or self.task.episode_steps
        is_timeout = step.truncated & ~step.terminated & ~step.diverged
        return is_timeout & (stats.episodes == 0) & (stats.running[:, 1] + 1 < limit)

    def _update_normalizers(
        self, scales: NormalizerState, transition: Transition, key: jax.Array
    ) -> NormalizerState:
        observation, action, reward, _, terminated, _ = transition
        gamma, previous, outliers = self.settings.gamma, scales.returns.running, scales.outliers
        returns = scales.returns.add_batch(reward, terminated, gamma, key)
        if self.settings.normalize_rewards:
            is_outlier = returns.detect_outliers(previous, gamma * previous + reward)
            states = jnp.column_stack([observation, terminated])
            outliers = outliers.add_batch(is_outlier, states, action, scales.returns.moments)
        observations = scales.observations.add_batch(observation, scales.batches)
        return NormalizerState(observations, scales.batches + 1, returns, outliers)

    def shape_reward(self, scales: NormalizerState, step: TimeStep) -> jax.Array:
        """Return the training reward, with `penalty_ramp`, `reward_shift` and the divergence penalty."""
        settings, reward = self.settings, step.reward
        if self._has_penalty_ramp:
            terms = self._backend.dynamics.checked_task.get_summed_terms(step.terms)
            reward = _scale_penalties(reward, terms, self.compute_penalty_reduction(scales))
        # A diverged step bootstraps from its own start state. This reward keeps its value below that state's.
        divergence_reward = jnp.minimum((1 - settings.gamma) * scales.returns.lowest, 0)
        return jnp.where(step.diverged, divergence_reward, reward + settings.reward_shift)

    def compute_penalty_reduction(self, scales: NormalizerState) -> jax.Array:
        """Return the fraction of the negative reward terms that `penalty_ramp` still removes."""
        if not self._has_penalty_ramp:
            return jnp.zeros(())
        # Unlike the run's step count, `scales.batches` includes the steps of the `init_from` run.
        progress = jnp.minimum(scales.batches * (self.settings.num_envs / self.settings.penalty_ramp), 1)
        return 1 - progress**2

    def _mirror_odd_envs(self, observation: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Apply symmetry augmentation to every second environment."""
        mirror = jax.vmap(self._backend.dynamics.checked_task.mirror)
        mirrored_observation, mirrored_action = mirror(observation, self.to_task_action(action))
        mirrored = mirrored_observation, self._to_agent_action(mirrored_action)
        return episodes.select_envs(jnp.arange(len(action)) % 2 == 1, mirrored, (observation, action))

    def compute_reference_action(self, observation: jax.Array) -> jax.Array | None:
        """Return the task's reference action for unnormalized observations, if the run uses one."""
        if not self.spaces.has_guide:
            return None
        action = jnp.vectorize(self._backend.dynamics.checked_task.guide, signature="(o)->(a)")(observation)
        return jnp.clip(self._to_agent_action(action), -1, 1)

    def _to_agent_action(self, action: jax.Array) -> jax.Array:
        low, high = self.task.action_bounds
        return (2 * action - low - high) / (high - low)

    def to_task_action(self, action: jax.Array) -> jax.Array:
        """Map the agent's action from [-1, 1] to the task's bounds, or a discrete one to an integer."""
        if self.spaces.discrete_action_count:
            return action[:, 0].astype(jnp.int32)
        return scale_action(self.task, action)

    def select_observation(self, observation: jax.Array) -> jax.Array:
        """Select and sanitize the entries of the task's observation that the agent uses."""
        columns = self._backend.dynamics.observation_spec.find_columns(self.spaces.observation)
        return numerical_errors.sanitize_observation(take_columns(observation, columns))

    def get_agent_input(self, scales: NormalizerState, envs: EnvState) -> jax.Array:
        """Return the current observation of `envs`, selected and normalized."""
        return self.normalize(scales, self.select_observation(envs.world.observation))

    def normalize(self, scales: NormalizerState, observation: jax.Array) -> jax.Array:
        if not self.settings.normalize_observations:
            return observation
        return scales.observations.normalize(observation)

    def make_value_normalizer(self, scales: NormalizerState) -> ValueNormalizer | None:
        """Return the map from returns to the critics' values, or None without `normalize_rewards`."""
        if not self.settings.normalize_rewards:
            return None
        return scales.returns.make_value_normalizer(scales.outliers.compute_weights())
