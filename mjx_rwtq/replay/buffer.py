"""A ring buffer in device memory. N-step returns are computed at sampling time."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mjx_rwtq.config.settings.families import OffPolicySettings
from mjx_rwtq.sim.observations import ObservationSpec


class Spaces(NamedTuple):
    """The layout of the agent's observations, and the size of its actions."""

    observation: ObservationSpec  # Of the vectors that an agent and a replay buffer receive.
    actor_input: ObservationSpec  # The groups that the actor's module receives.
    critic_input: ObservationSpec  # Those that a critic's module receives, before any action.
    action_size: int
    discrete_action_count: int = 0  # The number of discrete actions, or 0 if actions are continuous.
    has_guide: bool = False  # Whether `Batch.guide` is set.
    world_model: Any = None  # The `WorldModel` of a model-based run.

    @property
    def observation_size(self) -> int:
        return self.observation.size


class Transition(NamedTuple):
    """An environment step. Observations and actions have a trailing feature axis."""

    observation: jax.Array
    action: jax.Array
    reward: jax.Array
    next_observation: jax.Array
    terminated: jax.Array
    done: jax.Array  # Terminated or truncated.


class Indices(NamedTuple):
    """Positions in the buffer. `array[indices]` gathers from an `array` of [rows, environments, ...]."""

    row: jax.Array
    env: jax.Array


class Batch(NamedTuple):
    """N-step transitions. The TD target is `reward + discount * V(next_observation)`."""

    observation: jax.Array  # [batch, observation_size]
    action: jax.Array  # [batch, action_size]
    reward: jax.Array  # [batch], the discounted sum over n steps.
    discount: jax.Array  # [batch], gamma ** n, or 0 after a termination.
    next_observation: jax.Array  # [batch, observation_size], n steps later.
    guide: jax.Array | None = None  # [batch, action_size], the task's reference action, if it has one.
    indices: Indices | None = None  # [batch], of the first steps. An agent gets them from a custom buffer.
    weights: jax.Array | None = None  # [batch], relative weights in the losses. None is uniform.


def apply_weights(values: jax.Array, weights: jax.Array | None) -> jax.Array:
    """Scale `values`, [..., batch], so that their mean is the mean weighted by `weights`, [batch]."""
    if weights is None:
        return values
    mean_weight = weights.mean()
    return values * (weights / jnp.where(mean_weight > 0, mean_weight, 1))


class ReplayState(NamedTuple):
    """The arrays of a replay buffer. A row is one step of all environments."""

    rows: Transition  # Each array is [rows, environments, ...]. Observations are `encode_observation`'s.
    head: jax.Array  # The index of the row that is written next.
    filled: jax.Array  # The number of rows that hold data. They are the first ones.
    extra: Any = None  # A custom buffer's own pytree of arrays.


@dataclass
class ReplayBuffer:
    """The default replay buffer, as pure functions of a `ReplayState`.

    To customize it, return a subclass from `Agent.make_replay_buffer`. It holds unnormalized observations
    and rewards. The training loop normalizes each sampled batch.
    """

    settings: OffPolicySettings
    spaces: Spaces

    @property
    def shape(self) -> tuple[int, int]:
        """The capacity, as (rows, environments)."""
        return self.settings.buffer_size // self.settings.num_envs, self.settings.num_envs

    @property
    def uses_td_errors(self) -> bool:
        return type(self).update_extra is not ReplayBuffer.update_extra

    def init(self) -> ReplayState:
        """Return the state of an empty buffer."""
        row = jax.eval_shape(lambda: self._map_observations(self.encode_observation, self.make_dummy_row()))
        rows = jax.tree.map(lambda x: jnp.zeros((self.shape[0], *x.shape), x.dtype), row)
        return ReplayState(rows, jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32), self.init_extra())

    def make_dummy_row(self) -> Transition:
        """Return a placeholder with the shapes and dtypes of the `transition` of `add`."""
        scalar = jnp.zeros(self.shape[1])
        observation, action = (
            jnp.zeros((len(scalar), n)) for n in (self.spaces.observation_size, self.spaces.action_size)
        )
        return Transition(observation, action, scalar, observation, scalar > 0, scalar > 0)

    def encode_observation(self, observation: jax.Array) -> Any:
        """Return the stored form of `observation`: itself, or a list of groups if any has a compact dtype."""
        spec = self.spaces.observation
        if not self.settings.compact_replay or all(group.dtype == "float32" for group in spec.groups):
            return observation
        arrays = spec.split(observation)
        return [arrays[group.name].astype(group.dtype) for group in spec.groups]

    def decode_observation(self, stored: Any) -> jax.Array:
        """Invert `encode_observation`, and return [..., observation_size]."""
        spec = self.spaces.observation
        return spec.join(dict(zip(spec.names, stored, strict=True))) if isinstance(stored, list) else stored

    def init_extra(self) -> Any:
        """Return `state.extra` of an empty buffer: any pytree of arrays. Checkpoints include it."""
        return None

    def add(self, state: ReplayState, transition: Transition) -> ReplayState:
        """Write `transition`, [environments, ...], to the row `state.head`, and return the new state."""
        write_row = functools.partial(jax.lax.dynamic_update_index_in_dim, index=state.head, axis=0)
        row, row_count = self._map_observations(self.encode_observation, transition), self.shape[0]
        rows = jax.tree.map(write_row, state.rows, row)
        head, filled = (state.head + 1) % row_count, jnp.minimum(state.filled + 1, row_count)
        return state._replace(rows=rows, head=head, filled=filled)

    def sample(self, state: ReplayState, key: jax.Array, shape: tuple[int, ...]) -> Batch:
        """Return the batches of one update. Every array starts with `shape`: (policy_delay, batch_size)."""
        return self.get_batch(state, self.sample_indices(state, key, shape))

    def sample_indices(self, state: ReplayState, key: jax.Array, shape: tuple[int, ...]) -> Indices:
        """Return `shape` indices of stored steps: uniform, or weighted toward new ones if `recency` > 1."""
        (row_count, num_envs), recency = self.shape, self.settings.recency
        age, env = jnp.divmod(jax.random.randint(key, shape, 0, state.filled * num_envs), num_envs)
        age = jnp.where(recency > 1, (age * (age / state.filled) ** (recency - 1)).astype(age.dtype), age)
        return Indices((state.head - 1 - age) % row_count, env)

    def get_batch(self, state: ReplayState, indices: Indices) -> Batch:
        """Return the n-step transitions from `indices`. Each stops at its episode's end or the newest row."""
        rows, n_step, gamma = state.rows, self.settings.n_step, self.settings.gamma
        row_count = self.shape[0]

        def gather(arrays: Any, row: jax.Array) -> Any:
            return jax.tree.map(lambda x: x.at[row, indices.env].get(mode="promise_in_bounds"), arrays)

        def advance_row(offset: jax.Array | int) -> jax.Array:
            row = indices.row + offset  # XLA would run a remainder here as a separate kernel.
            return jnp.where(row < row_count, row, row - row_count)

        first_row = row = indices.row
        reward = gather(rows.reward, first_row)
        last_offset, is_valid = jnp.zeros_like(row), jnp.ones(row.shape, bool)
        for offset in range(1, n_step):
            previous_row, row = row, advance_row(offset % row_count)
            is_valid &= ~gather(rows.done, previous_row) & (row != state.head)
            reward += jnp.where(is_valid, gamma**offset * gather(rows.reward, row), 0)
            last_offset += is_valid
        last_row = advance_row(last_offset) if n_step > 1 else first_row
        discounts = gamma ** jnp.arange(1.0, n_step + 1)
        return Batch(
            observation=self.decode_observation(gather(rows.observation, first_row)),
            action=gather(rows.action, first_row),
            reward=reward,
            discount=jnp.where(gather(rows.terminated, last_row), 0, discounts[last_offset]),
            next_observation=self.decode_observation(gather(rows.next_observation, last_row)),
            indices=indices,
        )

    def get_window(self, state: ReplayState, indices: Indices, length: int) -> tuple[Transition, jax.Array]:
        """Return `length` consecutive steps from `indices`, [*shape, length, ...], and their mask.

        The mask, [*shape, length], is False after the episode's last step and after the newest row.
        """
        row_count = self.shape[0]
        window = Indices((indices.row[..., None] + jnp.arange(length)) % row_count, indices.env[..., None])
        steps = self._map_observations(self.decode_observation, jax.tree.map(lambda x: x[window], state.rows))
        is_last = steps.done | (window.row == (state.head - 1) % row_count)
        return steps, jnp.arange(length) <= is_last.at[..., -1].set(True).argmax(axis=-1, keepdims=True)

    def update_extra(self, state: ReplayState, indices: Indices, td_errors: jax.Array) -> Any:
        """Return the new `state.extra` after an `Agent.update` on the samples at `indices`.

        `td_errors`, [policy_delay, batch_size], are from `Agent.compute_td_errors` on the updated learner.
        They are computed only if a subclass overrides this method.
        """
        return state.extra

    @staticmethod
    def _map_observations(convert: Callable[[Any], Any], steps: Transition) -> Transition:
        return steps._replace(
            observation=convert(steps.observation), next_observation=convert(steps.next_observation)
        )
