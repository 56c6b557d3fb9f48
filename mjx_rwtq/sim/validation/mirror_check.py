"""Tests a task's `mirror` (symmetry augmentation) against its dynamics and its reward.

Training stores mirrored transitions as real ones. That is valid if both have the same expected next
observation, reward and termination for the same observation and action. `mirror` does not map the hidden
state, so this compares the two statistically instead of simulating mirrored states.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from mjx_rwtq.errors import InputError
from mjx_rwtq.runtime import hardware
from mjx_rwtq.runtime.source_location import find_return_location
from mjx_rwtq.sim.dynamics import Dynamics
from mjx_rwtq.sim.numerical_errors import MAX_MAGNITUDE, detect_divergence
from mjx_rwtq.sim.validation.reference_samples import ReferenceSampler
from rwtq_envs.task import Snapshot, is_inherited_from_built_in, overrides_method

EPISODE_COUNT, _STEP_COUNT = 256, 24
# The fraction of a value's variance that mirroring may explain. Robot models are only nearly symmetric.
_TOLERANCE = 0.03
_MIN_TERM_VARIANCE = 0.1  # As a fraction of the reward's, so that a negligible term cannot fail the test.
_FLOAT32_NOISE = 1e-5
_OUTLIER_LIMIT = 5  # In standard deviations.
_MEAN_FEATURE_COUNT, _DIFFERENCE_FEATURE_COUNT = 16, 4
_NEWTON_STEPS, _BOOSTING_ROUNDS, _BIN_COUNT = 8, 12, 16
_MIN_T_STATISTIC = 5


class _Transitions(NamedTuple):
    observation: np.ndarray
    action: np.ndarray
    next_observation: np.ndarray
    rewards: np.ndarray  # The total, then each term.
    terminated: np.ndarray
    episode_id: np.ndarray


def require_symmetric(sampler: ReferenceSampler, snapshots: Snapshot) -> None:
    """Raise `InputError` if mirrored transitions contradict those of random rollouts from `snapshots`."""
    if problem := _find_asymmetry(sampler.backend.dynamics, _collect_transitions(sampler, snapshots)):
        task = sampler.backend.dynamics.task
        raise InputError(
            f"{type(task).__name__}.mirror{find_return_location(task.mirror)} is not a symmetry of the task: "
            f"{problem}; correct its signs and its order, or make it return {{}} if the task is asymmetric"
        )


def _find_asymmetry(dynamics: Dynamics, real: _Transitions) -> str:
    apply_mirror = hardware.jit_unoptimized(jax.vmap(dynamics.checked_task.mirror))

    def stack_with_mirror(observation: np.ndarray) -> list[np.ndarray]:
        originals = observation, real.action
        return [np.stack(pair) for pair in zip(originals, apply_mirror(*originals), strict=True)]

    observations, actions = stack_with_mirror(real.observation)
    next_observations, _ = stack_with_mirror(real.next_observation)
    inputs = np.concatenate([observations, actions, next_observations], axis=2)
    if not np.isfinite(inputs).all():
        return "it returns a value that is not finite"
    if np.array_equal(*inputs):
        return ""
    low, high = dynamics.task.action_bounds
    for index in np.flatnonzero(((actions[1] < low) | (actions[1] > high)).mean(axis=0) > 0.9):
        return f"it maps action[{index}] outside action_range"

    if overrides_method(dynamics.task, "guide") and is_inherited_from_built_in(dynamics.task, "guide"):
        # A built-in guide is symmetric, and tests what random actions do not, such as a command's signs.
        apply_guide = hardware.jit_unoptimized(jax.vmap(dynamics.checked_task.guide))
        expected = np.asarray(apply_mirror(real.observation, apply_guide(real.observation))[1])
        errors = np.mean((np.asarray(apply_guide(observations[1])) - expected) ** 2, axis=0)
        if errors.sum() > _TOLERANCE * expected.var(axis=0).sum():
            return f"a mirrored observation's guide is not the mirrored guide at action[{errors.argmax()}]"

    input_count = observations.shape[2] + actions.shape[2]
    test = _CovarianceTest(inputs[..., :input_count], real.episode_id, input_count)
    min_deviation = _FLOAT32_NOISE * abs(observations).max(axis=(0, 1)) + 1e-30
    changes = _standardize(next_observations - observations, min_deviation)
    differences = {}
    for name, change in zip(_name_observation_values(dynamics), changes.T, strict=True):
        linear_residual = test.compute_residual(change, is_quadratic=False)  # A cheap first pass.
        if test.measure_difference(linear_residual) > _TOLERANCE:
            differences[name] = test.measure_difference(test.compute_residual(change))
    if names := _format_failures(differences):
        return f"mirrored transitions contradict the dynamics of {names}"

    test = _CovarianceTest(inputs, real.episode_id, input_count)
    terminated = _standardize(np.stack([real.terminated] * 2))
    differences = {"the termination": test.measure_difference(test.compute_residual(terminated))}
    deviations = real.rewards.std(axis=0) + _FLOAT32_NOISE * abs(real.rewards).max() + 1e-30
    rewards = _standardize(np.stack([real.rewards] * 2), deviations) * np.float32(deviations / deviations[0])
    total, *terms = map(test.compute_residual, rewards.T)
    differences["the reward"] = test.measure_difference(total)
    # A term shows an asymmetry more clearly than the total. Terms may swap, so their sum must show it too.
    for name, term, variance in zip(dynamics.reward_term_names, terms, rewards.var(axis=0)[1:], strict=True):
        difference = test.measure_difference(term, validation_residual=np.sum(terms, axis=0))
        differences[f"the reward term {name!r}"] = difference / max(variance, _MIN_TERM_VARIANCE)
    names = _format_failures(differences)
    return f"mirrored transitions contradict {names}" if names else ""


def _format_failures(differences: dict[str, float]) -> str:
    ranked = sorted(differences, key=differences.__getitem__, reverse=True)
    return ", ".join(name for name in ranked[:3] if differences[name] > _TOLERANCE)


def _name_observation_values(dynamics: Dynamics) -> list[str]:
    groups = dynamics.observation_spec.groups
    return [f"{group.name}[{index}]" for group in groups for index in range(group.size)]


def _collect_transitions(sampler: ReferenceSampler, snapshots: Snapshot) -> _Transitions:
    dynamics, episode_count = sampler.backend.dynamics, len(snapshots.qpos)
    state = sampler.start(_randomize_signs(dynamics.task.model, snapshots))
    is_running, batches = np.ones(episode_count, bool), []
    for _ in range(min(_STEP_COUNT, dynamics.task.episode_steps)):
        action = sampler.sample_controls()
        action, output = jax.device_get((action, sampler.step(state, action)))
        rewards = np.column_stack([output.reward, *map(output.terms.get, dynamics.reward_term_names)])
        values = np.column_stack([state.observation, output.world.observation, rewards])
        is_running &= (abs(values) < MAX_MAGNITUDE).all(axis=1)
        is_running &= ~np.asarray(detect_divergence(dynamics, output.world))
        batch = state.observation, action, output.world.observation, rewards, output.terminated
        batches.append([values[is_running] for values in (*batch, np.arange(episode_count))])
        state, is_running = output.world, is_running & ~output.terminated
    return _Transitions(*map(np.concatenate, zip(*batches, strict=True)))


def _randomize_signs(model: mujoco.MjModel, snapshots: Snapshot) -> Snapshot:
    """Negate random velocities and joint positions, so that one-sided states overlap their mirrors."""
    is_scalar = np.isin(model.jnt_type, [int(mujoco.mjtJoint.mjJNT_SLIDE), int(mujoco.mjtJoint.mjJNT_HINGE)])
    addresses, rng = model.jnt_qposadr[is_scalar], np.random.default_rng(1)
    low, high = np.where(model.jnt_limited[:, None], model.jnt_range, [-np.inf, np.inf])[is_scalar].T
    qpos = np.array(snapshots.qpos)
    positions, qvel = (
        x * rng.choice(np.float32([-1, 1]), x.shape) for x in (qpos[:, addresses], np.array(snapshots.qvel))
    )
    qpos[:, addresses] = np.where((low <= positions) & (positions <= high), positions, qpos[:, addresses])
    return snapshots._replace(qpos=jnp.asarray(qpos), qvel=jnp.asarray(qvel))


class _CovarianceTest:
    """A generalized covariance test: do two paired samples have equal expected targets for equal inputs?

    Each row's sample label and each target are regressed on the inputs, and the label's residual must not
    predict the target's residual. So the distributions of the inputs may differ, and noise or hidden state in
    the targets only reduces the statistical power. Effects are measured on held-out episodes.
    """

    def __init__(self, inputs: np.ndarray, episode_ids: np.ndarray, label_input_count: int) -> None:
        """`inputs` is [2 samples, rows, values]. The first `label_input_count` values predict the label."""
        standardized = _standardize(inputs)
        self._inputs = np.column_stack([np.ones(len(standardized), np.float32), standardized])
        labels = np.repeat(np.float32([1, -1]), len(episode_ids))
        self._label_residual = labels - _predict_labels(self._inputs[:, : 1 + label_input_count], labels)
        self._episode_ids = np.tile(episode_ids, 2)
        self._is_held_out = self._episode_ids % 2 == 1
        gram = self._inputs.T.astype(float) @ self._inputs
        self._linear_solver = np.linalg.solve(gram + np.eye(len(gram)), self._inputs.T).astype(np.float32)
        self._mean_model = _ProductRegression(self._inputs, np.ones_like(labels), np.ones(len(labels), bool))
        self._difference_model = _ProductRegression(self._inputs, self._label_residual, ~self._is_held_out)

    def compute_residual(self, target: np.ndarray, is_quadratic: bool = True) -> np.ndarray:
        """Subtract from a vector of both samples' targets what one function of the inputs explains."""
        residual = target - self._inputs @ (self._linear_solver @ target)
        return residual - self._mean_model.fit(residual, _MEAN_FEATURE_COUNT) if is_quadratic else residual

    def measure_difference(
        self, residual: np.ndarray, validation_residual: np.ndarray | None = None
    ) -> float:
        """Return the variance that the label explains, or 0 if that is not statistically significant.

        The difference is fitted to `residual`, and measured on `validation_residual` if there is one.
        """
        prediction = self._difference_model.fit(residual, _DIFFERENCE_FEATURE_COUNT)
        actual = residual if validation_residual is None else validation_residual
        gains = (actual**2 - (actual - prediction) ** 2)[self._is_held_out]
        # The rows of an episode are correlated, so episodes are the independent samples.
        episode_gains = np.bincount(self._episode_ids[self._is_held_out] // 2, gains)
        standard_error = episode_gains.std() / np.sqrt(len(episode_gains))
        return float(gains.mean()) if episode_gains.mean() > _MIN_T_STATISTIC * standard_error else 0.0


def _standardize(values: np.ndarray, min_deviation: np.ndarray | float = 1e-30) -> np.ndarray:
    """Concatenate both samples, and give each column mean 0, standard deviation 1 and no outliers."""
    pooled = np.concatenate(values).astype(float)
    scaled = (pooled - pooled.mean(axis=0)) / np.maximum(pooled.std(axis=0), min_deviation)
    return scaled.clip(-_OUTLIER_LIMIT, _OUTLIER_LIMIT).astype(np.float32)


class _ProductRegression:
    """Orthogonal matching pursuit over the features `weights * inputs[:, i] * inputs[:, j]`."""

    def __init__(self, inputs: np.ndarray, weights: np.ndarray, is_training: np.ndarray) -> None:
        self._inputs, self._weights, self._is_training = inputs, weights, is_training
        self._training_inputs = inputs[is_training]
        self._weighted_inputs = weights[is_training, None] * self._training_inputs
        self._squared_norms = (self._weighted_inputs**2).T @ self._training_inputs**2 + 1

    def fit(self, target: np.ndarray, feature_count: int) -> np.ndarray:
        """Fit the training rows of `target`, and return the predictions for all rows."""
        prediction, features = np.zeros_like(target), []
        for _ in range(feature_count):
            residual = (target - prediction)[self._is_training]
            scores = ((self._weighted_inputs.T * residual) @ self._training_inputs) ** 2 / self._squared_norms
            first, second = np.unravel_index(scores.argmax(), scores.shape)
            features.append(self._weights * self._inputs[:, first] * self._inputs[:, second])
            design = np.array(features)
            training = design[:, self._is_training].astype(float)
            gram = training @ training.T + np.eye(len(features))
            coefficients = np.linalg.solve(gram, training @ target[self._is_training])
            prediction = coefficients.astype(np.float32) @ design
        return prediction


def _predict_labels(inputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the expected label, from logistic regression and then gradient boosting on single inputs."""
    weights = np.zeros(inputs.shape[1], np.float32)
    for _ in range(_NEWTON_STEPS):
        expected = np.tanh(inputs @ weights)
        hessian = (inputs.T * (1 - expected**2)) @ inputs + np.eye(len(weights))
        weights += np.linalg.solve(hessian, inputs.T @ (labels - expected) - weights)
    logits = inputs @ weights
    quantiles = np.linspace(0, 1, _BIN_COUNT + 1)[1:-1]
    bins = [np.searchsorted(np.quantile(column, quantiles), column) for column in (*inputs.T, logits)]
    for _ in range(_BOOSTING_ROUNDS):
        expected = np.tanh(logits)
        gradients, curvatures = (
            np.array([np.bincount(indices, values, _BIN_COUNT) for indices in bins])
            for values in (labels - expected.astype(float), 1 - expected.astype(float) ** 2)
        )
        steps = gradients / (curvatures + 1)
        best = (steps * gradients).sum(axis=1).argmax()
        logits += steps[best].clip(-1, 1)[bins[best]]
    return np.tanh(logits)
