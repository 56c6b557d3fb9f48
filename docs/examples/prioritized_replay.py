"""Prioritized experience replay (Schaul et al., 2016), with a sum tree of two levels."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from mjx_rwtq.agents import Sac
from mjx_rwtq.replay import Indices, ReplayBuffer


@dataclass
class PrioritizedBuffer(ReplayBuffer):
    alpha: float
    beta: float

    def init_extra(self):
        return jnp.zeros(self.shape), jnp.zeros(self.shape[0]), jnp.ones(())

    def add(self, state, transition):
        priorities, row_sums, max_priority = state.extra
        priorities = priorities.at[state.head].set(max_priority)
        row_sums = row_sums.at[state.head].set(priorities[state.head].sum())
        return super().add(state, transition)._replace(extra=(priorities, row_sums, max_priority))

    def sample(self, state, key, shape):
        (priorities, row_sums, _), (row_key, env_key) = state.extra, jax.random.split(key)
        row = jax.random.choice(row_key, len(row_sums), shape, p=row_sums)
        row = jnp.minimum(row, state.filled - 1)  # Rounding could select an empty row.
        indices = Indices(row, jax.random.categorical(env_key, jnp.log(priorities[row])))
        return self.get_batch(state, indices)._replace(weights=priorities[indices] ** -self.beta)

    def update_extra(self, state, indices, td_errors):
        priorities, row_sums, max_priority = state.extra
        new = (abs(td_errors) + 1e-4) ** self.alpha
        priorities = priorities.at[indices].set(0).at[indices].max(new)  # Deterministic for duplicates.
        row_sums = row_sums.at[indices.row].set(priorities[indices.row].sum(axis=-1))
        return priorities, row_sums, jnp.maximum(max_priority, new.max())


class PrioritizedSac(Sac):
    priority_exponent: float = 0.6
    importance_exponent: float = 0.4

    def make_replay_buffer(self):
        return PrioritizedBuffer(self.settings, self.spaces, self.priority_exponent, self.importance_exponent)
