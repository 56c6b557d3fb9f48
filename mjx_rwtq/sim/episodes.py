"""Episodes for a batch of environments: steps, time limits, truncation on divergence, and resets."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import rwtq_envs
from mjx_rwtq.sim.backends.batching import Backend
from mjx_rwtq.sim.numerical_errors import diagnose_step, sanitize_observation
from mjx_rwtq.sim.state import SimState, merge_logged_values
from rwtq_envs.gymnasium_task import InfoWrapper
from rwtq_envs.task import SharedState, SharedStateTask, StepOutcomes, overrides_method


class EnvState(NamedTuple):
    world: SimState
    steps_left: jax.Array


class TimeStep(NamedTuple):
    """The result of one step. Every array has a leading axis of size `num_envs`."""

    observation: jax.Array  # Before any reset, so it is the final observation where the episode ended.
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    diverged: jax.Array
    terms: dict[str, jax.Array]  # The reward terms.
    error_code: jax.Array  # Nonzero if the task returned an invalid value; see `describe_error_code`.
    measures: dict[str, jax.Array]

    @property
    def metrics(self) -> dict[str, jax.Array]:
        return merge_logged_values(self.terms, self.measures)

    @property
    def done(self) -> jax.Array:
        return self.terminated | self.truncated


class ResetPool(NamedTuple):
    """Initial states that are computed a batch at a time, and consumed as episodes end.

    A reset may cost far more than a step. A batch is cheapest per state, and on a GPU takes as long as one.
    Each state is a function of `key` and its sequence number, so a checkpoint can omit the pool.
    """

    key: jax.Array
    used_count: jax.Array  # Also the sequence number of the next state.
    available_count: jax.Array
    states: SimState  # State `n` is always computed in row `n % num_envs`, so its rounding is reproducible.

    def take_states(self, mask: jax.Array, reset_fn: Callable[..., SimState]) -> tuple[SimState, "ResetPool"]:
        """Return a batch with an unused state in each row of `mask`. `reset_fn` maps keys to states."""
        size = jnp.uint32(len(mask))
        first_row, requested_count = self.used_count % size, mask.sum(dtype=jnp.uint32)

        def refill_pool() -> tuple[jax.Array, SimState]:
            numbers = self.used_count + (jnp.arange(len(mask), dtype=jnp.uint32) + size - first_row) % size
            return size, reset_fn(jax.vmap(jax.random.fold_in, (None, 0))(self.key, numbers))

        needs_refill = _any_across_seeds(requested_count > self.available_count)
        count, states = jax.lax.cond(needs_refill, refill_pool, lambda: (self.available_count, self.states))
        rows = (first_row + jnp.cumsum(mask, dtype=jnp.uint32) - mask) % size
        taken = jax.tree.map(lambda x: x.at[rows].get(mode="promise_in_bounds"), states)
        return taken, ResetPool(self.key, self.used_count + requested_count, count - requested_count, states)


class SharedTaskState(NamedTuple):
    """The state of a `SharedStateTask`. The field names are checkpoint keys.

    The reset pool also refills on resume and together with other seeds. It always reads `pooled_value`,
    which changes on a schedule of its own, so those refills reproduce the same states.
    """

    value: SharedState
    pooled_value: SharedState
    pooled_count: jax.Array  # How many more episodes may start from `pooled_value`.

    @staticmethod
    def create(backend: Backend) -> "SharedTaskState | None":
        if not isinstance(backend.dynamics.task, SharedStateTask):
            return None
        value = backend.dynamics.checked_task.init_shared_state()
        return SharedTaskState(value, value, jnp.int32(0))

    def add_step(
        self, backend: Backend, env_state: EnvState, step: TimeStep, is_partial: jax.Array | bool = False
    ) -> "SharedTaskState":
        done = step.done & ~(step.diverged | is_partial)
        outcomes = StepOutcomes(done, step.terminated, env_state.world.snapshot)
        return self._replace(value=backend.dynamics.checked_task.update_shared_state(self.value, outcomes))

    def reserve_states(self, pool: ResetPool, mask: jax.Array) -> tuple["SharedTaskState", ResetPool]:
        """Count the resets in `mask`. If they exceed `pooled_count`, copy `value` and invalidate `pool`."""
        is_expired = mask.sum() > self.pooled_count
        pooled_value = jax.tree.map(functools.partial(jnp.where, is_expired), self.value, self.pooled_value)
        pooled_count = jnp.where(is_expired, len(mask), self.pooled_count) - mask.sum()
        pool = pool._replace(available_count=jnp.where(is_expired, 0, pool.available_count))
        return SharedTaskState(self.value, pooled_value, pooled_count), pool


def init_envs(
    backend: Backend,
    key: jax.Array,
    num_envs: int,
    time_limit: int | None = None,
    shared: SharedTaskState | None = None,
) -> EnvState:
    """Reset `num_envs` environments. `time_limit`, in steps, overrides the task's `episode_steps`.

    Here and in `reset_envs`, a `SharedStateTask` without `shared` gets the shared state of evaluation.
    """
    states = _sample_states(backend, shared and shared.value, jax.random.split(key, num_envs))
    return _make_env_state(backend, states, time_limit)


def step_envs(backend: Backend, env_state: EnvState, action: jax.Array) -> tuple[EnvState, TimeStep]:
    """Step all environments. One that diverges keeps its last valid state, and is truncated."""
    output = backend.step(env_state.world, jax.vmap(backend.dynamics.checked_task.control)(action))
    diverged, error_code = diagnose_step(backend.dynamics, env_state.world, output)
    states = select_envs(diverged, env_state.world, output.world)
    steps_left = env_state.steps_left - 1
    step = TimeStep(
        observation=sanitize_observation(states.observation),  # An initial observation may be invalid.
        reward=jnp.where(diverged, 0, output.reward),
        terminated=output.terminated & ~diverged,
        truncated=(steps_left <= 0) | diverged,
        diverged=diverged,
        terms={name: jnp.where(diverged, 0, term) for name, term in output.terms.items()},
        error_code=error_code,
        measures={name: jnp.where(diverged, False, value) for name, value in output.measures.items()},
    )
    return EnvState(states, steps_left), step


def make_reset_pool(
    backend: Backend, env_state: EnvState, key: jax.Array, used_count: jax.Array | int = 0
) -> ResetPool | None:
    """Return an empty pool, or None if the task has a `restart`, which depends on the previous episode.

    The kernels of Gymnasium's tasks get None too: their resets are so cheap that a branch slows a GPU down.
    """
    task = backend.dynamics.task
    if overrides_method(task, "restart") or (backend.name == "fused" and rwtq_envs.is_gymnasium_task(task)):
        return None
    counts = jnp.asarray(used_count, jnp.uint32), jnp.uint32(0)
    return ResetPool(key, *counts, jax.tree.map(jnp.zeros_like, env_state.world))


def reset_envs(
    backend: Backend,
    env_state: EnvState,
    mask: jax.Array,
    pool: ResetPool | None,
    key: jax.Array,
    time_limit: int | None = None,
    is_partial: jax.Array | None = None,
    shared: SharedTaskState | None = None,
) -> tuple[EnvState, ResetPool | None, SharedTaskState | None]:
    """Start new episodes in the rows of `mask`: from the task's `restart`, else from `pool`, else from `key`.

    An episode that `is_partial` is followed by the task's `reset` instead of its `restart`.
    """
    checked_task, value = backend.dynamics.checked_task, shared and shared.value

    def restart_envs() -> EnvState:
        keys = jax.random.split(key, len(mask))
        snapshots = jax.vmap(checked_task.restart, (0, 0, None))(keys, env_state.world.snapshot, value)
        if is_partial is not None:
            snapshots = select_envs(
                is_partial, jax.vmap(checked_task.reset, (0, None))(keys, value), snapshots
            )
        return select_envs(mask, _make_env_state(backend, backend.start(snapshots), time_limit), env_state)

    if overrides_method(backend.dynamics.task, "restart"):
        return jax.lax.cond(_any_across_seeds(mask.any()), restart_envs, lambda: env_state), None, shared
    if pool is None:
        return (
            select_envs(mask, init_envs(backend, key, len(mask), time_limit, shared), env_state),
            None,
            shared,
        )
    if shared:
        shared, pool = shared.reserve_states(pool, mask)
    reset_fn = functools.partial(_sample_states, backend, shared and shared.pooled_value)
    states, pool = pool.take_states(mask, reset_fn)
    return select_envs(mask, _make_env_state(backend, states, time_limit), env_state), pool, shared


def select_envs(mask: jax.Array, on_true: Any, on_false: Any) -> Any:
    """Apply `jnp.where` along the leading axis of two pytrees. `mask` has shape [num_envs]."""
    return jax.tree.map(
        lambda a, b: jnp.where(jnp.expand_dims(mask, range(1, a.ndim)), a, b), on_true, on_false
    )


class AutoResetState(NamedTuple):
    """An `EnvState` with the random state for its later resets, as the wrappers carry it."""

    env_state: EnvState
    pool: ResetPool | None
    key: jax.Array
    shared: SharedTaskState | None

    @staticmethod
    def create(
        backend: Backend,
        key: jax.Array,
        num_envs: int,
        env_keys: jax.Array | None,
        shared: SharedTaskState | None,
    ) -> "AutoResetState":
        """If there are `env_keys`, each alone determines the first state of its environment."""
        reset_key, next_key, pool_key = jax.random.split(key, 3)
        keys = jax.random.split(reset_key, num_envs) if env_keys is None else env_keys
        env_state = _make_env_state(backend, _sample_states(backend, shared and shared.value, keys), None)
        return AutoResetState(env_state, make_reset_pool(backend, env_state, pool_key), next_key, shared)

    def update_shared_state(self, backend: Backend, step: TimeStep) -> "AutoResetState":
        return self._replace(shared=self.shared and self.shared.add_step(backend, self.env_state, step))

    def reset_masked(self, backend: Backend, mask: jax.Array) -> "AutoResetState":
        def reset() -> AutoResetState:
            reset_key, next_key = jax.random.split(self.key)
            env_state, pool, shared = reset_envs(
                backend, self.env_state, mask, self.pool, reset_key, shared=self.shared
            )
            return AutoResetState(env_state, pool, next_key, shared)

        return jax.lax.cond(mask.any(), reset, lambda: self)

    def compute_info(self, backend: Backend) -> dict[str, jax.Array]:
        """Return the `info` of Gymnasium's `step` for a built-in task, and else an empty dictionary."""
        task, states = backend.dynamics.task, self.env_state.world
        return jax.vmap(task.info)(states.motion.qpos, states.memory) if isinstance(task, InfoWrapper) else {}

    def compute_reset_info(self, backend: Backend) -> dict[str, jax.Array]:
        info = self.compute_info(backend)
        return {name: info[name] for name in getattr(backend.dynamics.task, "reset_keys", ())}


def _sample_states(backend: Backend, shared_state: SharedState, keys: jax.Array) -> SimState:
    return backend.start(jax.vmap(backend.dynamics.checked_task.reset, (0, None))(keys, shared_state))


def _make_env_state(backend: Backend, states: SimState, time_limit: int | None) -> EnvState:
    steps = time_limit or backend.dynamics.task.episode_steps
    return EnvState(states, jnp.full(len(states.observation), steps, jnp.int32))


@jax.custom_batching.custom_vmap
def _any_across_seeds(condition: jax.Array) -> jax.Array:
    """Reduce `condition` over `vmap` axes. With a batched predicate, `cond` would run both branches."""
    return condition


@_any_across_seeds.def_vmap
def _(size: int, is_mapped: Any, conditions: jax.Array) -> tuple[jax.Array, bool]:
    return _any_across_seeds(conditions.any()), False
