"""The critics' output heads, and pure functions for TD targets and policies. Critics are on axis 0."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mjx_rwtq.agents.normalizers import MAX_RETURN, MAX_SEEN_RETURN
from mjx_rwtq.replay import apply_weights

_NO_TAILS = np.ones(2, np.float32)
ArrayPair = tuple[jax.Array, jax.Array]


class ScalarHead(NamedTuple):
    """Interprets the critics' `outputs`, [critics, batch, 1], as values."""

    def values(self, outputs: jax.Array) -> jax.Array:
        """Return the Q-values, [critics, batch]."""
        return outputs[..., 0]

    def target(
        self, outputs: jax.Array, weights: jax.Array, reward: jax.Array, discount: jax.Array
    ) -> jax.Array:
        """Return the TD target, [batch], from the next step's `outputs` and the critics' `weights`."""
        return reward + discount * jnp.sum(weights * self.values(outputs), axis=0)

    def loss(self, outputs: jax.Array, target: jax.Array, weights: jax.Array | None = None) -> jax.Array:
        """Return the mean squared error under the sample `weights`, summed over the critics."""
        return jnp.sum(apply_weights((self.values(outputs) - target) ** 2, weights)) / len(target)

    def compute_target_mean(self, target: jax.Array) -> jax.Array:
        return target


class CategoricalHead(NamedTuple):
    """Interprets the critics' `outputs`, [critics, batch, bins], as the logits of a return distribution."""

    atoms: jax.Array
    logit_offsets: jax.Array
    padded_atoms: jax.Array  # For `project_onto_atoms`. Padding in each update would add GPU launches.

    def values(self, outputs: jax.Array) -> jax.Array:
        """Return the Q-values, [critics, batch]."""
        return compute_expectation(outputs + self.logit_offsets, self.atoms)

    def target(
        self, outputs: jax.Array, weights: jax.Array, reward: jax.Array, discount: jax.Array
    ) -> jax.Array:
        """Return probabilities, [batch, bins], whose mean is the scalar TD target."""
        mixture = jnp.sum(weights[..., None] * jax.nn.softmax(outputs + self.logit_offsets), axis=0)
        # The next step's tails enter by their mean. A tail's probability is then that of an outlier in this
        # step alone, in which the action's effect is not masked by the variance of all later steps.
        uniform = _make_uniform_atoms(len(self.atoms))
        support = uniform + jnp.sum(mixture * (self.atoms - uniform), axis=-1, keepdims=True)
        return project_onto_atoms(mixture, reward[:, None] + discount[:, None] * support, self.padded_atoms)

    def loss(self, outputs: jax.Array, target: jax.Array, weights: jax.Array | None = None) -> jax.Array:
        """Return the mean cross-entropy under the sample `weights`, summed over the critics."""
        losses = -jnp.sum(target * jax.nn.log_softmax(outputs + self.logit_offsets), axis=-1)
        return apply_weights(losses, weights).sum() / len(target)

    def compute_target_mean(self, target: jax.Array) -> jax.Array:
        return jnp.sum(target * self.atoms, axis=-1)


Head = ScalarHead | CategoricalHead


def make_head(bins: int, tail_ratios: ArrayLike = _NO_TAILS) -> Head:
    """Space `bins` atoms evenly, then move the outermost outward by the lower and the upper tail ratio.

    Outliers then count at their full size, and the other returns keep their resolution.
    """
    if bins <= 1:
        return ScalarHead()
    uniform = _make_uniform_atoms(bins)
    exponents = np.maximum(abs(uniform) - MAX_SEEN_RETURN, 0) / (MAX_RETURN - MAX_SEEN_RETURN)
    log_factors = exponents * jnp.where(uniform < 0, *jnp.log(tail_ratios))
    atoms = uniform * jnp.exp(log_factors)
    # An atom's probability is divided by its factor, so moving it barely changes the critics' values.
    return CategoricalHead(atoms, -log_factors, jnp.concatenate([2 * atoms[:1], atoms, 2 * atoms[-1:]]))


def _make_uniform_atoms(bins: int) -> np.ndarray:
    return np.linspace(-MAX_RETURN, MAX_RETURN, bins, dtype=np.float32)


def compute_min_mean_weights(q: jax.Array, rho: jax.Array | float) -> jax.Array:
    """Return each critic's weight in `rho * min_i Q_i + (1 - rho) * mean_i Q_i`."""
    # XLA's GPU compiler fuses pairwise comparisons with adjacent operations, but not an argmin.
    index, other = (np.arange(len(q)).reshape(-1, *[1] * (q.ndim - k)) for k in (0, 1))
    is_other_lower = (other < index) & (q <= q[:, None]) | (other > index) & (q < q[:, None])
    is_min = jnp.where(is_other_lower, 0.0, 1.0).min(axis=1)
    return rho * is_min + (1 - rho) / len(q)


@jax.custom_jvp
def compute_expectation(logits: jax.Array, atoms: jax.Array) -> jax.Array:
    """Return the mean of a categorical distribution. `atoms` receive no gradient."""
    return jnp.sum(jax.nn.softmax(logits) * atoms, axis=-1)


@compute_expectation.defjvp
def _compute_expectation_jvp(primals: ArrayPair, tangents: ArrayPair) -> ArrayPair:
    """Differentiate so that the backward pass needs no reduction. Autodiff would need two."""
    (logits, atoms), mean = primals, compute_expectation(*primals)
    return mean, jnp.sum(jax.nn.softmax(logits) * (atoms - mean[..., None]) * tangents[0], axis=-1)


def project_onto_atoms(probabilities: jax.Array, values: jax.Array, padded_atoms: jax.Array) -> jax.Array:
    """Move the mass at `values` onto the two nearest atoms, preserving its mean.

    `padded_atoms` increase, and have one extra element at each end, which receives no mass.
    """
    below, atoms, above = padded_atoms[:-2], padded_atoms[1:-1], padded_atoms[2:]
    values = jnp.clip(values, atoms[0], atoms[-1])[..., None]
    rising, falling = (values - below) * (1 / (atoms - below)), (above - values) * (1 / (above - atoms))
    weights = jnp.maximum(0, jnp.minimum(rising, falling))
    return jnp.einsum("...v,...va->...a", probabilities, weights, precision="highest")


def sample_squashed_gaussian(mean: jax.Array, log_std: jax.Array, noise: jax.Array) -> ArrayPair:
    """Return `tanh(mean + std * noise)` and its log-density."""
    unsquashed = mean + jnp.exp(log_std) * noise
    # log(1 - tanh(u)^2), in a form that stays finite where tanh rounds to 1. On a CPU log1p is slow.
    log_jacobian = 2 * (jnp.log(2 / (1 + jnp.exp(-2 * abs(unsquashed)))) - abs(unsquashed))
    log_density = jax.scipy.stats.norm.logpdf(noise) - log_std - log_jacobian
    return jnp.tanh(unsquashed), log_density.sum(axis=-1)


def compute_gae(td_errors: jax.Array, done: jax.Array, decay: jax.Array | float) -> jax.Array:
    """Return generalized advantage estimates, with time on axis 0. `decay` is gamma * lambda."""

    def combine(later: ArrayPair, earlier: ArrayPair) -> ArrayPair:
        (later_decay, later_advantage), (earlier_decay, earlier_advantage) = later, earlier
        return earlier_decay * later_decay, earlier_advantage + earlier_decay * later_advantage

    # An associative scan takes few launches and has no loop, which would split the CUDA graph.
    return jax.lax.associative_scan(combine, (jnp.where(done, 0, decay), td_errors), reverse=True)[1]
