"""Imagined rollouts: their returns, and the treatment of their gradients."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from mjx_rwtq.agents.dynamics_model import STATISTICS_WINDOW
from mjx_rwtq.agents.targets import ArrayPair, compute_gae
from mjx_rwtq.world_model.surrogate import Smoothing

_STRIDE = 4  # Consecutive states are nearly equal, so the critics train on every fourth one.
_MAX_GRADIENT_RATIO = 3.0


class Rollout(NamedTuple):
    """Imagined steps, [imagination_horizon, batch_size, ...], with normalized observations and rewards."""

    observation: jax.Array  # Before each step.
    final_observation: jax.Array  # [batch_size, observation_size], after the last step.
    actor_outputs: jax.Array  # The actions before tanh.
    reward: jax.Array
    discount: jax.Array  # Gamma, or 0 at a termination. It has a surrogate gradient.
    margins: jax.Array  # [batch_size, thresholds], of the first step.


class MarginStatistics(NamedTuple):
    """The moving mean squares of the margins: the distances from each of the task's thresholds."""

    batch_count: jax.Array
    mean_squares: jax.Array

    @staticmethod
    def create(size: int) -> "MarginStatistics":
        return MarginStatistics(jnp.zeros((), jnp.int32), jnp.ones(size))

    def add_batch(self, margins: jax.Array) -> "MarginStatistics":
        # A margin that is always zero, as that of `force > 0` without a contact, says nothing of its scale.
        weight = margins.any(axis=0) / jnp.minimum(self.batch_count + 1, STATISTICS_WINDOW)
        mean_squares = (1 - weight) * self.mean_squares + weight * jnp.mean(margins**2, axis=0)
        return MarginStatistics(self.batch_count + 1, mean_squares)

    def make_smoothing(self, relative_width: float, exp_tail: float) -> Smoothing:
        return Smoothing(relative_width * jnp.sqrt(self.mean_squares) + 1e-12, jnp.float32(exp_tail))


def merge_steps(reward: jax.Array, discount: jax.Array) -> ArrayPair:
    """Return the discounted sum of the steps on axis 0, and the discount for what follows them."""
    products = jnp.cumprod(discount, axis=0)
    return reward[0] + jnp.sum(products[:-1] * reward[1:], axis=0), products[-1]


def get_strided_observations(rollout: Rollout) -> jax.Array:
    """Return the observations at every fourth step, and the final one."""
    return jnp.concatenate([rollout.observation[::_STRIDE], rollout.final_observation[None]])


def compute_lambda_returns(rollout: Rollout, values: jax.Array, value_lambda: float) -> ArrayPair:
    """Return the targets for all `values` but the last, and which of them precede any termination.

    `values` are those of `get_strided_observations`.
    """

    def split_strides(steps: jax.Array, padding: float) -> jax.Array:
        padded = jnp.pad(steps, ((0, -len(steps) % _STRIDE), (0, 0)), constant_values=padding)
        return padded.reshape(-1, _STRIDE, steps.shape[1]).swapaxes(0, 1)

    reward, discount = merge_steps(split_strides(rollout.reward, 0), split_strides(rollout.discount, 1))
    td_errors = reward + discount * values[1:] - values[:-1]
    target = values[:-1] + compute_gae(td_errors, discount == 0, discount * value_lambda**_STRIDE)
    continuation = jnp.concatenate([jnp.ones_like(discount[:1]), discount[:-1]])
    return target, jnp.cumprod(continuation > 0, axis=0)


@jax.custom_vjp
def clip_outlier_gradients(x: jax.Array) -> jax.Array:
    """Return `x`, [batch, n], and limit the gradient of each row to a few times the typical one.

    The gradient of an unstable rollout grows exponentially, and would otherwise dominate its batch.
    """
    return x


def _clip_rows(_: None, gradient: jax.Array) -> tuple[jax.Array]:
    norms = jnp.linalg.norm(gradient, axis=1, keepdims=True)
    is_finite = jnp.isfinite(norms)
    limit = _MAX_GRADIENT_RATIO * jnp.mean(jnp.sqrt(jnp.where(is_finite, norms, 0))) ** 2
    return (jnp.where(is_finite, gradient * jnp.where(norms > limit, limit / norms, 1), 0),)


clip_outlier_gradients.defvjp(lambda x: (x, None), _clip_rows)
