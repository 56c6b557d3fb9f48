"""The statistics that the host reads after each chunk, to log progress and to detect non-finite values."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mjx_rwtq.agents.base import Metrics
from mjx_rwtq.errors import RunError
from mjx_rwtq.sim import numerical_errors
from mjx_rwtq.storage.metrics import Row
from mjx_rwtq.training.state import TrainState


class DivergedError(ArithmeticError):
    """The learner's parameters or losses are not finite."""


class HealthStats(NamedTuple):
    is_finite: dict[str, jax.Array]  # For "losses" and for each field of the learner.
    updates: jax.Array
    latest_episodes: jax.Array
    episode_counts: jax.Array
    divergence_counts: jax.Array
    metrics: Metrics
    error_code: jax.Array  # Nonzero if the task has returned an invalid number.


@jax.jit
def compute_health_stats(state: TrainState) -> HealthStats:
    is_finite: dict[str, jax.Array] = {}
    for tree in {"losses": state.metrics}, state.learner:
        for path, leaf in jax.tree.leaves_with_path(tree):
            name = jax.tree_util.keystr(path[:1], simple=True)
            is_finite[name] = jnp.isfinite(leaf).all() & is_finite.get(name, True)
    stats, error_code = state.collection.stats, state.collection.unsaved.faults.max()
    return HealthStats(
        is_finite, state.updates, stats.latest, stats.episodes, stats.divergences, state.metrics, error_code
    )


def count_diverged_episodes(seed_stats: list[HealthStats]) -> tuple[int, int]:
    """Return the number of diverged episodes and the number of all ended episodes, over all seeds."""
    counts = np.array([(stats.divergence_counts, stats.episode_counts) for stats in seed_stats], np.int64)
    diverged_count, episode_count = counts.sum(axis=(0, 2))
    return int(diverged_count), int(episode_count)


def make_metrics_row(stats: HealthStats, steps: int, logged_names: list[str]) -> Row:
    """Return the row to log. Raise if the learner has diverged or the task has returned an invalid number."""
    is_finite, updates, latest, episode_counts, divergence_counts, metrics, error_code = jax.device_get(stats)
    if non_finite := [name for name, finite in is_finite.items() if not finite]:
        raise DivergedError(f"diverged by step {steps:,} (not finite: {', '.join(non_finite)})")
    if error_code:
        raise RunError(
            f"by step {steps:,} {numerical_errors.describe_error_code(int(error_code), logged_names)}; "
            f"{numerical_errors.INVALID_VALUE_HINT}, then fine-tune from this run's weights with --init-from"
        )
    row: Row = {"steps": steps, "updates": int(updates), "episodes": int(episode_counts.sum(dtype=np.int64))}
    row["diverged_episodes"] = int(divergence_counts.sum(dtype=np.int64))
    if (has_episode := latest[:, 1] > 0).any():
        names = "episode_return", "episode_length", *logged_names
        row |= zip(names, latest[has_episode].mean(axis=0).tolist(), strict=True)
    return row | ({name: float(value) for name, value in metrics.items()} if updates else {})
