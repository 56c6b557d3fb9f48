"""Running statistics that normalize observations and returns."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

OBSERVATION_CLIP = 10.0
_CONSTANT_TOLERANCE = 1e-6  # The relative standard deviation of a few float32 roundings.

MAX_RETURN = 5.0  # The bound of a critic's normalized value, without the tails.
MAX_SEEN_RETURN = 4.0  # The bound of the returns so far. The margin is for the values of a better policy.
_HISTORY_SIZE = 256
# An outlier is this many interdecile ranges outside that range. A rare gain is often the task's objective.
_LOWER_FENCE, _UPPER_FENCE = 2, 8
_RELATIVE_TOLERANCE = 1e-5  # A smaller relative difference between returns is rounding error.
_MAX_Z_SCORE = 5  # A reward of the first step beyond this is excluded from the initial returns.
_MAX_TAIL_RATIO = 1e12  # Keeps the atoms and their squares finite in float32.

# Each is the range of a statistic over which the weight of the outliers rises from 0 to 1.
_COUNT_RANGE, _Z_SCORE_RANGE = (3.0, 8.0), (3.5, 4.5)
_MAX_OUTLIER_COUNT = 16  # Bounds the time for which outliers that have stopped keep their weight.
_DECAY_POWER = 3.0  # An outlier at step s counts (s / t) ** 3 at step t, so the window grows with the run.


class RunningMeanStd(NamedTuple):
    mean: jax.Array
    variance: jax.Array

    @staticmethod
    def create(size: int) -> "RunningMeanStd":
        return RunningMeanStd(jnp.zeros(size), jnp.ones(size))

    @property
    def scale(self) -> jax.Array:
        """The standard deviation. For a value that is constant up to rounding, its magnitude, or else 1."""
        std, magnitude = jnp.sqrt(self.variance), abs(self.mean)
        scale = jnp.where(std > _CONSTANT_TOLERANCE * magnitude, std, magnitude)
        return jnp.where(scale > 0, scale, 1)

    def add_batch(self, batch: jax.Array, batch_count: jax.Array) -> "RunningMeanStd":
        """Add `batch` to `batch_count` earlier ones of equal size. A count of samples would overflow."""
        weight = 1 / (batch_count + 1.0)
        delta = batch.mean(axis=0) - self.mean
        previous = jnp.where(batch_count > 0, self.variance, 0)  # The initial 1 would absorb small values.
        variance = previous + weight * (batch.var(axis=0) - previous + (1 - weight) * delta**2)
        return RunningMeanStd(self.mean + weight * delta, jnp.maximum(variance, 0))

    def normalize(self, observation: jax.Array) -> jax.Array:
        return jnp.clip((observation - self.mean) / self.scale, -OBSERVATION_CLIP, OBSERVATION_CLIP)


class ValueNormalizer(NamedTuple):
    """The affine map from a return to a critic's value: `(return - center) * scale`."""

    center: jax.Array
    scale: jax.Array
    tail_ratios: jax.Array  # The factors, at least 1, that extend the range of values downward and upward.

    def normalize_reward(self, reward: jax.Array, discount: jax.Array) -> jax.Array:
        """Convert `reward` for the target `reward + discount * value`, clipped to the extended range."""
        below, above = 2 * MAX_RETURN * self.tail_ratios
        return jnp.clip((reward - (1 - discount) * self.center) * self.scale, -below, above)


class ReturnRange(NamedTuple):
    """Tracks the range of the discounted returns so far, without outliers.

    Like a critic's value, a return continues through a truncation.
    """

    running: jax.Array  # Each environment's discounted sum of past rewards.
    has_begun: jax.Array  # Whether `running` is initialized. The other fields may come from `init_from`.
    has_terminated: jax.Array
    lowest: jax.Array
    highest: jax.Array
    history: jax.Array  # A reservoir sample of `running` over the whole run.
    moments: jax.Array  # The number of batches added.

    @staticmethod
    def create(num_envs: int) -> "ReturnRange":
        zero, false, history = jnp.zeros(()), jnp.array(False), jnp.zeros(_HISTORY_SIZE)
        return ReturnRange(jnp.zeros(num_envs), false, false, zero, zero, history, jnp.int32(0))

    def add_batch(
        self, reward: jax.Array, terminated: jax.Array, gamma: float, key: jax.Array
    ) -> "ReturnRange":
        # Start at the first rewards' steady-state return. From 0, a constant offset would widen the range.
        squares = (reward - reward.mean()) ** 2
        is_inlier = squares <= _MAX_Z_SCORE**2 * squares.mean() + 1e-30
        initial = jnp.where(gamma < 1, reward.mean(where=is_inlier) / (1 - gamma), 0)
        running = gamma * jnp.where(self.has_begun, self.running, initial) + reward
        values = jnp.stack([running, jnp.where(terminated, reward, running)])  # A terminal step's value too.
        is_replaced = jax.random.uniform(key, (_HISTORY_SIZE,)) * (self.moments + 1.0) < 1
        # Sample across all environments, because their exploration noise differs.
        candidates = jnp.resize(running[:: max(len(running) // _HISTORY_SIZE, 1)], (_HISTORY_SIZE,))
        return ReturnRange(
            running=jnp.where(terminated, 0, running),
            has_begun=jnp.array(True),
            has_terminated=self.has_terminated | terminated.any(),
            lowest=jnp.minimum(jnp.where(self.moments, self.lowest, jnp.inf), values.min()),
            highest=jnp.maximum(jnp.where(self.moments, self.highest, -jnp.inf), values.max()),
            history=jnp.where(is_replaced, candidates, self.history),
            moments=self.moments + 1,
        )

    def detect_outliers(self, previous: jax.Array, current: jax.Array) -> jax.Array:
        """Return which returns left the range downward, and which upward: [2, environments]."""
        low, high = self._compute_bounds()
        return jnp.stack([(current < low) & (previous >= low), (current > high) & (previous <= high)])

    def make_value_normalizer(self, tail_weights: jax.Array | float = 0.0) -> ValueNormalizer:
        """Return the normalizer. Tails reach `lowest` and `highest` at `tail_weights` 1, and vanish at 0."""
        low, high = self._compute_bounds()
        center, width = (low + high) / 2, jnp.maximum(high - low, _RELATIVE_TOLERANCE * abs(high) + 1e-30)
        ratios = 2 * jnp.stack([center - self.lowest, self.highest - center]) / width
        scale = 2 * MAX_SEEN_RETURN / width
        return ValueNormalizer(center, scale, jnp.clip(ratios, 1, _MAX_TAIL_RATIO) ** tail_weights)

    def _compute_bounds(self) -> tuple[jax.Array, jax.Array]:
        deciles = jnp.sort(self.history)[jnp.array([_HISTORY_SIZE // 10, -1 - _HISTORY_SIZE // 10])]
        anchor = jnp.where(self.has_terminated, 0, deciles[0])  # Include the terminal state's value, 0.
        low, high = jnp.minimum(deciles[0], anchor), jnp.maximum(deciles[1], anchor)
        # If rewards are so sparse that the deciles coincide, no return is an outlier.
        width = jnp.where(high - low > _RELATIVE_TOLERANCE * abs(high), high - low, jnp.inf)
        return (
            jnp.maximum(jnp.minimum(self.lowest, anchor), low - _LOWER_FENCE * width),
            jnp.minimum(jnp.maximum(self.highest, anchor), high + _UPPER_FENCE * width),
        )


class OutlierStatistics(NamedTuple):
    """Decides whether outliers among the returns count at their full size or are clipped.

    Clipping biases the policy only if the outliers recur and depend on the state or the action.
    Otherwise their full size adds nothing to the TD targets but variance.

    Axis 0 of each array is the tail: lower, then upper. The features are each action and state value, its
    absolute deviation, and the product of the signs of each action and state value. All are centered on
    their means across environments.
    """

    recent_counts: jax.Array
    feature_sums: jax.Array  # Over the transitions with an outlier.
    null_variances: jax.Array  # Of `feature_sums`, if outliers were independent of the features.

    @staticmethod
    def create(state_size: int, action_size: int) -> "OutlierStatistics":
        feature_count = 2 * (state_size + action_size) + state_size * action_size
        return OutlierStatistics(jnp.zeros(2), *jnp.zeros((2, 2, feature_count)))

    def add_batch(
        self, is_outlier: jax.Array, states: jax.Array, actions: jax.Array, batch_count: jax.Array
    ) -> "OutlierStatistics":
        """Add one step. `is_outlier` is [2, environments]; `states` and `actions` are [environments, n]."""
        inputs = jnp.concatenate([states, actions], axis=1)
        shifted = inputs - inputs[0]  # A constant becomes exactly zero, though its mean would round.
        deviations = shifted - shifted.mean(axis=0)
        features = jnp.concatenate([deviations, abs(deviations) - abs(deviations).mean(axis=0)], axis=1)

        state_signs, action_signs = jnp.split(jnp.where(deviations > 0, 1.0, -1.0), [states.shape[1]], axis=1)
        masks = jnp.vstack([is_outlier, jnp.ones(len(inputs))])
        products = ((masks[:, None] * action_signs.T) @ state_signs).reshape(3, -1)
        counts, product_means = is_outlier.sum(axis=1, keepdims=True), products[2] / len(inputs)

        sums = (
            jnp.where(is_outlier[..., None], features, 0).sum(axis=1),
            products[:2] - counts * product_means,
        )
        variances = jnp.concatenate([jnp.mean(features**2, axis=0), 1 - product_means**2])
        decay = batch_count / (batch_count + _DECAY_POWER)
        return OutlierStatistics(
            jnp.minimum(decay * self.recent_counts + counts[:, 0], _MAX_OUTLIER_COUNT),
            self.feature_sums + jnp.hstack(sums),
            self.null_variances + counts * variances,
        )

    def compute_weights(self) -> jax.Array:
        """Return each tail's weight, from 0 (clipped) to 1 (full size)."""
        has_variance = self.null_variances > 0
        z_scores = abs(self.feature_sums) * jax.lax.rsqrt(jnp.where(has_variance, self.null_variances, 1))
        # A single environment has no variance to test against, so its outliers are assumed dependent.
        z_score = jnp.where(has_variance.any(axis=1), z_scores.max(axis=1), jnp.inf)
        recurrence = _normalize_range(self.recent_counts, *_COUNT_RANGE)
        return recurrence * _normalize_range(z_score, *_Z_SCORE_RANGE)


def _normalize_range(value: jax.Array, low: float, high: float) -> jax.Array:
    return jnp.clip((value - low) / (high - low), 0, 1)
