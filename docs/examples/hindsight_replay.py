"""Hindsight experience replay (Andrychowicz et al., 2017) for SparseReach, with the "future" strategy."""

import jax
import jax.numpy as jnp
from sparse_reach import SparseReach, is_at_goal

from mjx_rwtq.agents import Sac
from mjx_rwtq.replay import ReplayBuffer


class HindsightBuffer(ReplayBuffer):
    def sample(self, state, key, shape):
        batch_key, offset_key, relabel_key = jax.random.split(key, 3)
        batch, spec = super().sample(state, batch_key, shape), self.spaces.observation

        # For 80% of the samples, the goal becomes a position that the same episode reached later.
        steps, mask = self.get_window(state, batch.indices, SparseReach.episode_steps)
        offset = jax.random.randint(offset_key, shape, 0, mask.sum(axis=-1))
        positions = spec.split(steps.next_observation)["position"]
        reached = jnp.take_along_axis(positions, offset[..., None, None], axis=-2)[..., 0, :]
        before, after = spec.split(batch.observation), spec.split(batch.next_observation)
        goal = jnp.where(jax.random.bernoulli(relabel_key, 0.8, (*shape, 1)), reached, before["goal"])

        return batch._replace(
            observation=spec.join(before | {"goal": goal}),
            next_observation=spec.join(after | {"goal": goal}),
            reward=is_at_goal(after["position"], goal).astype(float),
        )


class HindsightSac(Sac):
    n_step = 1  # The buffer recomputes the reward of one step.
    normalize_rewards, bins = False, 1  # The collected returns do not bound the relabeled ones.

    def make_replay_buffer(self):
        return HindsightBuffer(self.settings, self.spaces)
