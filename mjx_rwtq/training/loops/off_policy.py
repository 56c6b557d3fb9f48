"""The training loop of the algorithms with a replay buffer."""

import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from mjx_rwtq.agents.base import Learner, Metrics, unstack_tree
from mjx_rwtq.agents.targets import Head
from mjx_rwtq.compiler import get_row
from mjx_rwtq.config.settings.families import ReplaySettings
from mjx_rwtq.replay import Batch, ReplayState, Transition
from mjx_rwtq.runtime import hardware
from mjx_rwtq.training.collector import CollectorState
from mjx_rwtq.training.loops.base import Rates, TrainLoop, bind_settings
from mjx_rwtq.training.state import OffPolicyState, TrainState

_MAX_PREFETCHED_SAMPLES = 2**16


class OffPolicyLoop(TrainLoop):
    """An iteration is one step of every environment, then as many update rounds as `update_ratio` gives.

    A round is one call of `Agent.update`: `policy_delay` critic updates and one actor update.
    """

    settings: ReplaySettings

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        settings = self.settings
        self.warmup_iterations = min(settings.count_iterations(settings.warmup_steps), 2**31 - 1)
        # A run that resumes without its buffer first collects as many rows as a new run does.
        self._min_rows = min(self.warmup_iterations, settings.buffer_size // settings.num_envs - 1)
        self.buffer = self.agent.make_replay_buffer()
        self._is_gpu = hardware.get_platform() != "cpu"

    def _bind_rates(self, rates: Rates) -> Self:
        loop = super()._bind_rates(rates)
        if self.buffer.settings is self.settings:  # A custom buffer may have settings of its own.
            loop.buffer = bind_settings(self.buffer, rates)
        return loop

    def _init_experience(self, key: jax.Array) -> OffPolicyState:
        replay, noise_keys = self.buffer.init(), jax.random.split(key, self.settings.num_envs)
        return OffPolicyState(replay, noise_keys, is_untrained=jnp.array(True)).replace_replay(replay)

    def restore_transient_state(self, saved: TrainState, seed: Any) -> TrainState:
        if not saved.experience.replay.filled:  # The saved `extra` describes rows that were not saved.
            extra = jax.device_get(jax.jit(self.buffer.init_extra)())
            saved = saved._replace(experience=saved.experience._replace(replay_extra=extra))
        return super().restore_transient_state(saved, seed)

    def _run_iterations(self, state: TrainState, iterations: jax.Array) -> TrainState:
        """Run the warm-up as a separate loop where that makes the number of rounds static.

        A GPU synchronizes with the host at each test of a dynamic loop count. The separate loop compiles
        the physics twice, which is fast only on the fused backend.
        """
        rate = self.settings.rounds_per_iteration
        if not (self._is_gpu and rate.denominator == 1 and self.backend.name == "fused"):
            return super()._run_iterations(state, iterations)
        warmup_end = jnp.minimum(self._count_remaining_warmup(state), iterations)
        state = jax.lax.fori_loop(0, warmup_end, lambda _, state: self._collect_step(state)[0], state)

        def run_iteration(_: jax.Array, state: TrainState) -> TrainState:
            return self._run_rounds(*self._collect_step(state), rate.numerator)

        return jax.lax.fori_loop(warmup_end, iterations, run_iteration, state)

    def _run_iteration(self, state: TrainState) -> TrainState:
        rounds = jnp.where(self._count_remaining_warmup(state) > 0, 0, self._count_rounds(state.iteration))
        return self._run_rounds(*self._collect_step(state), rounds)

    def _count_remaining_warmup(self, state: TrainState) -> jax.Array:
        missing_rows = self._min_rows - state.experience.replay.filled
        return jnp.maximum(jnp.maximum(self.warmup_iterations - state.iteration, missing_rows), 0)

    def _count_rounds(self, iteration: jax.Array) -> jax.Array:
        """Spread a fractional number of rounds evenly, so that `update_ratio` holds for any `num_envs`."""
        rate = self.settings.rounds_per_iteration
        quotient, remainder = divmod(rate.numerator, period := rate.denominator)
        phase = (iteration - self.warmup_iterations) % period
        return quotient + (phase + 1) * remainder // period - phase * remainder // period

    def _collect_step(self, state: TrainState) -> tuple[TrainState, jax.Array]:
        """Add one step to the replay buffer. Return the new state and the key for this iteration's rounds."""
        key, act_key, reset_key, learn_key = jax.random.split(state.key, 4)
        action, noise_keys = self._sample_actions(state, act_key)
        collection, transition = self._step_collector(state.collection, action, reset_key)
        replay = self.buffer.add(state.experience.get_replay(), transition)
        experience = state.experience.replace_replay(replay)._replace(noise_keys=noise_keys)
        state = state._replace(key=key, collection=collection, experience=experience)
        return state._replace(iteration=state.iteration + 1), learn_key

    def _step_collector(
        self, state: CollectorState, action: jax.Array, key: jax.Array
    ) -> tuple[CollectorState, Transition]:
        return self.collector.step(state, action, key, allow_mirror=True)

    def _sample_actions(self, state: TrainState, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return exploration actions and their noise keys, which may repeat those of the last step."""
        settings, collection = self.settings, state.collection
        noise_key, repeat_key, random_key = jax.random.split(key, 3)
        keys = jax.random.split(noise_key, settings.num_envs)
        mean_repeat_steps = settings.longest_hold ** np.linspace(0, 1, settings.num_envs)
        repeat_probability = np.maximum(settings.noise_hold, 1 - 1 / mean_repeat_steps).astype(np.float32)
        if repeat_probability.any():
            is_repeated = jax.random.bernoulli(repeat_key, repeat_probability[:, None])
            keys = jnp.where(is_repeated, state.experience.noise_keys, keys)
        observation = self.collector.get_agent_input(collection.scales, collection.episodes)
        action = self.agent.act(state.learner, observation, keys)

        if settings.longest_hold > 1:
            uniform = jax.vmap(lambda key: jax.random.uniform(key, action.shape[1:]))(keys)
        else:
            uniform = jax.random.uniform(random_key, action.shape)
        action_count = self.collector.spaces.discrete_action_count
        random_action = jnp.floor(uniform * action_count) if action_count else 2 * uniform - 1
        is_random = (state.iteration < self.warmup_iterations) & state.experience.is_untrained
        return jnp.where(is_random, random_action, action), keys

    def _run_rounds(self, state: TrainState, key: jax.Array, rounds: jax.Array | int) -> TrainState:
        sample_round, head = self._make_batch_sampler(state, key), self.make_head(state.collection.scales)
        replay = state.experience.get_replay()

        def run_round(index: jax.Array, carry: tuple[Learner, Metrics, Any]) -> tuple[Learner, Metrics, Any]:
            learner, _, extra = carry
            batches, draws = sample_round(index, replay._replace(extra=extra))
            learner, metrics = self._update(head, state.rates, learner, batches, draws)
            if self.buffer.uses_td_errors:
                td_key = jax.random.fold_in(jax.random.fold_in(key, index), 2)  # Sampling uses 0 and 1.
                td_errors = self._compute_td_errors(head, learner, batches, td_key)
                extra = self.buffer.update_extra(replay._replace(extra=extra), batches.indices, td_errors)
            return learner, metrics, extra

        initial = state.learner, state.metrics, replay.extra
        learner, metrics, extra = jax.lax.fori_loop(0, rounds, run_round, initial)
        state = state._replace(experience=state.experience._replace(replay_extra=extra))
        return self._record_updates(state, learner, metrics, rounds * self.settings.updates_per_round)

    def _compute_td_errors(self, head: Head, learner: Learner, batches: Batch, key: jax.Array) -> jax.Array:
        agent, keys = self.agent.bind(head), jax.random.split(key, self.settings.updates_per_round)
        return jnp.stack([agent.compute_td_errors(learner, *pair) for pair in unstack_tree((batches, keys))])

    def _make_batch_sampler(self, state: TrainState, key: jax.Array) -> Callable[..., tuple[Any, Any]]:
        """Return a function from a round's index and the current replay state to its batches and draws."""
        settings, collector, scales = self.settings, self.collector, state.collection.scales
        normalizer = collector.make_value_normalizer(scales)

        def sample_round(index: jax.Array, replay: ReplayState) -> tuple[Batch, Any]:
            sample_key, update_key = jax.random.split(jax.random.fold_in(key, index))
            raw = self.buffer.sample(replay, sample_key, (settings.updates_per_round, settings.batch_size))
            if not self.agent.is_overridden("make_replay_buffer"):
                raw = raw._replace(indices=None)  # They are unused, so avoid prefetching and sharding them.
            raw = self._shard_batch(raw, 1)
            batches = raw._replace(
                observation=collector.normalize(scales, raw.observation),
                reward=normalizer.normalize_reward(raw.reward, raw.discount) if normalizer else raw.reward,
                next_observation=collector.normalize(scales, raw.next_observation),
                guide=collector.compute_reference_action(raw.observation),
            )
            return batches, self.agent.make_draws(update_key)

        max_rounds = math.ceil(settings.rounds_per_iteration)
        sample_count = max_rounds * settings.updates_per_round * settings.batch_size
        if not self._is_gpu or sample_count > _MAX_PREFETCHED_SAMPLES or self.buffer.uses_td_errors:
            return sample_round
        # No round changes the buffer, so a GPU samples for all of them in the launches of one.
        prefetched = jax.vmap(sample_round, (0, None))(jnp.arange(max_rounds), state.experience.get_replay())
        return lambda index, _: get_row(prefetched, index)
