"""The batched simulation as pure functions over Brax's `State`."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
from brax.envs.base import Env, State

from mjx_rwtq.errors import InputError
from mjx_rwtq.runtime.jax_settings import use_jax_defaults
from mjx_rwtq.sim.backends.batching import Backend
from mjx_rwtq.sim.episodes import AutoResetState, SharedTaskState, TimeStep, step_envs
from mjx_rwtq.sim.numerical_errors import sanitize_observation
from mjx_rwtq.sim.packed_state import wrap_packed_backend
from rwtq_envs.task import Named


class JaxEnv(Env):
    """A batched environment, as Brax's training wrappers make it, but with a new state at every autoreset.

    Where `done` is 1, `obs` is the first observation of the next episode, and `info["final_obs"]` the last of
    the ended one. `action_range` is (low, high), and `num_choices` is the number of discrete actions, or 0.
    """

    def __init__(self, backend: Backend, num_envs: int) -> None:
        task, self._backend = backend.dynamics.task, wrap_packed_backend(backend)
        self.num_envs, self.episode_length = num_envs, task.episode_steps
        self.action_range, self.num_choices = task.action_bounds, len(task.levels)
        self._is_rescaled = False
        self._reset, self._step = jax.jit(self._compute_first_state), jax.jit(self._compute_next_state)

    @property
    def observation_size(self) -> int:
        return self._backend.dynamics.actor_observation_size

    @property
    def action_size(self) -> int:
        return self._backend.dynamics.action_size

    @property
    def backend(self) -> str:
        return self._backend.name

    def rescaled(self) -> "JaxEnv":
        """Return a copy that takes actions in [-1, 1], the range that Brax's trainers produce."""
        if self.num_choices:
            raise InputError("discrete actions cannot be rescaled; use a task with continuous actions")
        other, high = copy.copy(self), np.ones_like(self.action_range[1])
        other._is_rescaled, other.action_range = True, (-high, high)
        return other

    def reset(self, rng: jax.Array) -> State:
        """Start `num_envs` episodes from one key `rng`, or one episode for each key of a batch."""
        is_typed = isinstance(rng, jax.Array) and jnp.issubdtype(rng.dtype, jax.dtypes.prng_key)
        if not (is_typed or (hasattr(rng, "ndim") and rng.ndim)):
            raise InputError(f"reset takes a key, not {rng!r}; create one with jax.random.key(seed)")
        is_batch = rng.ndim > (0 if is_typed else 1)
        keys = rng if is_batch else jax.random.split(rng, self.num_envs)
        # Raw key data does not depend on the caller's PRNG implementation.
        raw_keys = jax.vmap(lambda key: jax.random.bits(key, (2,), jnp.uint32))(keys)
        with use_jax_defaults():
            return self._reset(raw_keys)

    def step(self, state: State, action: jax.Array) -> State:
        """Apply `action`, of shape [num_envs, action_size] or, if discrete, [num_envs], and autoreset."""
        shape = (len(state.done), *([] if self.num_choices else [self.action_size]))
        if jnp.shape(action) != shape:
            raise InputError(f"actions must have shape {shape}, not {jnp.shape(action)}")
        with use_jax_defaults():
            action = jnp.asarray(action, jnp.int32 if self.num_choices else jnp.float32)
            if self._is_rescaled:
                low, high = self._backend.dynamics.task.action_bounds
                action = (low + high) / 2 + action * ((high - low) / 2)
            result = self._step(state, action)
        # This keeps any entries that an outer wrapper has added.
        return result.replace(metrics=state.metrics | result.metrics, info=state.info | result.info)

    def _compute_first_state(self, keys: jax.Array) -> State:
        shared = SharedTaskState.create(self._backend)
        envs = AutoResetState.create(self._backend, jax.random.fold_in(keys[0], 1), len(keys), keys, shared)
        zeros, no_flags = jnp.zeros(len(keys)), jnp.zeros(len(keys), bool)
        observation = sanitize_observation(envs.env_state.world.observation)
        empty_step = TimeStep(observation, zeros, no_flags, no_flags, no_flags, {}, zeros, {})
        metric_names = *self._compute_scalar_info(envs), *self._backend.dynamics.metric_names
        metrics = dict.fromkeys(metric_names, zeros)
        return self._make_state(envs, empty_step, metrics, {"sum_reward": zeros, "length": zeros} | metrics)

    def _compute_next_state(self, state: State, action: jax.Array) -> State:
        envs: AutoResetState = state.pipeline_state
        env_state, step = step_envs(self._backend, envs.env_state, action)
        envs = envs._replace(env_state=env_state).update_shared_state(self._backend, step)
        task_metrics = {name: value.astype(jnp.float32) for name, value in step.metrics.items()}
        metrics = self._compute_scalar_info(envs) | task_metrics
        metrics = {name: jnp.where(step.diverged, 0, value) for name, value in metrics.items()}
        totals = {
            name: jnp.where(state.info["episode_done"], 0, state.info["episode_metrics"][name]) + value
            for name, value in ({"sum_reward": step.reward, "length": jnp.ones(())} | metrics).items()
        }
        return self._make_state(envs.reset_masked(self._backend, step.done), step, metrics, totals)

    def _compute_scalar_info(self, envs: AutoResetState) -> Named:
        return {name: value for name, value in envs.compute_info(self._backend).items() if value.ndim == 1}

    def _make_state(self, envs: AutoResetState, step: TimeStep, metrics: Named, totals: Named) -> State:
        """`envs` is the state after any autoreset, and `totals` has the episode's sums up to `step`."""
        size, observation = self.observation_size, sanitize_observation(envs.env_state.world.observation)
        done = step.done.astype(jnp.float32)
        info = {
            "final_obs": step.observation[:, :size],
            "critic_obs": observation[:, size:],
            "truncation": (step.truncated & ~step.terminated).astype(jnp.float32),
            "diverged": step.diverged.astype(jnp.float32),
            "steps": totals["length"],
            "episode_done": done,
            "episode_metrics": totals,
        }
        return State(envs, observation[:, :size], step.reward, done, metrics, info)
