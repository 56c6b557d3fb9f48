"""Distinguishes diverged physics, which truncates an episode, from a task's invalid values, an error."""

import logging
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from mjx_rwtq.runtime.mujoco_state import MAX_SPEED
from mjx_rwtq.sim.dynamics import Dynamics
from mjx_rwtq.sim.packed_state import unpack_state
from mjx_rwtq.sim.state import SimState, StepOutput, merge_logged_values

_log = logging.getLogger(__name__)

DIVERGENCE_HINT = "reduce the timestep, lower the gains, or add armature and damping"
INVALID_VALUE_HINT = "guard its divisions, roots and logarithms"
MAX_MAGNITUDE = mujoco.mjMAXVAL  # C MuJoCo's own threshold for an unstable simulation.
MAX_STABLE_SPEED = 1e3  # Above this, an invalid value is attributed to a divergence, not to the task.
_MIN_WARNING_FRACTION = 0.01

# An error code is its category's base minus an element index, or 0. The largest is the most specific.
_CODE_STRIDE = 2**24
_CRITIC_BASE, _ACTOR_BASE, _REWARD_BASE, _METRIC_BASE = (index * _CODE_STRIDE for index in range(1, 5))


def diagnose_step(dynamics: Dynamics, before: SimState, output: StepOutput) -> tuple[jax.Array, jax.Array]:
    """Return for each environment whether its step is unusable, and an error code if the task caused that."""
    actor_size, index = dynamics.actor_observation_size, np.arange(dynamics.observation_size)
    observation_codes = np.where(index < actor_size, _ACTOR_BASE - index, _CRITIC_BASE - (index - actor_size))
    metrics = merge_logged_values(output.terms, output.measures).values()
    code_after = _compute_max_code(
        jnp.column_stack([output.world.observation, output.reward, *metrics]),
        np.concatenate([observation_codes, [_REWARD_BASE], _METRIC_BASE - np.arange(len(metrics))]),
    )
    code_before = _compute_max_code(before.observation, observation_codes)  # An initial one is unchecked.
    error_code = jnp.where(
        code_before > 0,
        jnp.where(detect_divergence(dynamics, before), 0, code_before),
        jnp.where(detect_divergence(dynamics, output.world, MAX_STABLE_SPEED), 0, code_after),
    )
    return detect_divergence(dynamics, output.world) | (code_after > 0) | (error_code > 0), error_code


def describe_error_code(error_code: int, metric_names: Sequence[str]) -> str:
    index = -error_code % _CODE_STRIDE
    if (base := error_code + index) == _METRIC_BASE:
        prefix, _, name = metric_names[index].partition("_")
        subject = f"the reward term {name!r}" if prefix == "reward" else f"the measure {name!r}"
    elif base == _REWARD_BASE:
        subject = "the reward"
    else:
        subject = f"the observation{' for the critics' * (base == _CRITIC_BASE)} at index {index}"
    return f"{subject} was NaN, infinite or beyond {MAX_MAGNITUDE:.0e} while the physics was stable"


def detect_divergence(dynamics: Dynamics, states: SimState, max_speed: float = MAX_SPEED) -> jax.Array:
    """Return for each environment whether its `qpos` or `qvel` is NaN or too large."""
    qpos, qvel = get_coordinates(dynamics, states)
    return ~(jnp.all(abs(qvel) < max_speed, axis=1) & jnp.all(abs(qpos) < MAX_MAGNITUDE, axis=1))


def get_coordinates(dynamics: Dynamics, states: SimState) -> tuple[jax.Array, jax.Array]:
    """Return `qpos` and `qvel` of a batch of states, packed or not."""
    return dynamics.engine.get_coordinates(unpack_state(states))


def sanitize_observation(observation: jax.Array) -> jax.Array:
    """Replace invalid values with zeros, so that none reaches an agent before the error is reported."""
    return jnp.where(abs(observation) < MAX_MAGNITUDE, observation, 0)


def _compute_max_code(values: jax.Array, codes: np.ndarray) -> jax.Array:
    return jnp.where(abs(values) < MAX_MAGNITUDE, 0, codes.astype(np.int32)).max(axis=1)


class DivergenceMonitor:
    """Warns when the physics often diverges, and again whenever the total count has grown tenfold."""

    def __init__(self, min_count: int) -> None:
        """The rate is estimated from a window with at least this many divergences."""
        self._min_count, self._count_at_warning, self._previous_totals = min_count, 0, (0, 0)

    def record_totals(self, total_divergences: int, total_episodes: int) -> None:
        divergence_count = total_divergences - self._previous_totals[0]
        episode_count = max(total_episodes - self._previous_totals[1], divergence_count)
        if divergence_count < self._min_count:
            return
        self._previous_totals = total_divergences, total_episodes
        is_frequent = divergence_count >= _MIN_WARNING_FRACTION * episode_count
        if is_frequent and total_divergences >= 10 * self._count_at_warning:
            self._count_at_warning = total_divergences
            _log.warning(
                "warning: the physics diverged in %s of the last %s episodes, which were truncated; %s.",
                *(f"{divergence_count:,}", f"{episode_count:,}", DIVERGENCE_HINT),
            )
