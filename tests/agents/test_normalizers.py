"""The observation and return normalizers, the outlier statistics, and the atoms that hold outliers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mjx_rwtq.agents.normalizers import (
    MAX_RETURN,
    MAX_SEEN_RETURN,
    OutlierStatistics,
    ReturnRange,
    RunningMeanStd,
    ValueNormalizer,
)
from mjx_rwtq.agents.targets import make_head

GAMMA, STEP_COUNT, ENV_COUNT = 0.9, 2000, 32
# The reward is constant within each episode of 50 steps.
REWARDS = (
    np.random.default_rng(0).uniform(size=(STEP_COUNT // 50, ENV_COUNT)).repeat(50, axis=0).astype(np.float32)
)
NOT_TERMINATED = np.zeros_like(REWARDS, bool)
INPUTS = np.random.default_rng(0).uniform(-1, 1, (STEP_COUNT, ENV_COUNT, 5)).astype(np.float32)
INPUTS[..., 2] = 9.81  # A constant is no evidence of dependence.
UNIFORM = np.random.default_rng(1).uniform(size=(STEP_COUNT, ENV_COUNT))
STEPS = np.arange(STEP_COUNT)[:, None]


def test_running_mean_std_matches_all_data():
    data = np.random.default_rng(0).normal(5, 3, (20, 4, 2)).astype(np.float32)
    statistics = RunningMeanStd.create(2)
    for k, batch in enumerate(data):
        statistics = statistics.add_batch(batch, k)
    np.testing.assert_allclose(statistics, [data.mean((0, 1)), data.var((0, 1))], rtol=1e-5)


def test_running_mean_std_clips_formerly_constant_value():
    statistics = (
        RunningMeanStd.create(1)
        .add_batch(jnp.zeros((4, 1)), 0)
        .add_batch(jnp.zeros((4, 1)), jnp.int32(2**31 - 1))
    )
    assert statistics.normalize(jnp.array([0.01, 1e6])).tolist() == pytest.approx([0.01, 10])


def normalize_batches(batches):
    statistics = RunningMeanStd.create(batches.shape[-1])
    for index, batch in enumerate(batches := np.float32(batches)):
        statistics = statistics.add_batch(batch, index)
    return np.asarray(statistics.normalize(batches))


@pytest.mark.parametrize("factor", [1e-8, 1e-4, 1e4, (1e-4, 1, 1e4)], ids=str)
def test_running_mean_std_is_independent_of_units(factor):
    batches = np.random.default_rng(0).normal(5, 3, (20, 4, 3))
    batches[:15, :, 0] = 0  # This value starts to vary late.
    expected = normalize_batches(batches)
    np.testing.assert_allclose(expected.std(axis=(0, 1)), 1, rtol=1e-4)
    np.testing.assert_allclose(normalize_batches(batches * factor), expected, atol=1e-4)


@pytest.mark.parametrize("constant", [0, 1e-4, 1, -1e4])
def test_running_mean_std_does_not_amplify_rounding_error(constant):
    batches = constant * (1 + 1e-7 * np.random.default_rng(0).normal(size=(20, 4, 1)))
    assert abs(normalize_batches(batches)).max() < 1e-5


@jax.jit
def fit_normalizer(rewards, terminated) -> ValueNormalizer:
    def add_step(returns, step):
        return returns.add_batch(*step[:2], GAMMA, step[2]), None

    keys = jax.random.split(jax.random.key(0), STEP_COUNT)
    returns: ReturnRange = jax.lax.scan(add_step, ReturnRange.create(ENV_COUNT), (rewards, terminated, keys))[
        0
    ]
    return returns.make_value_normalizer()


def normalize_rewards(rewards, terminated=NOT_TERMINATED):
    return np.asarray(fit_normalizer(rewards, terminated).normalize_reward(rewards, GAMMA * ~terminated))


def test_return_range_maps_returns_to_critic_range():
    center, scale, _ = fit_normalizer(REWARDS, NOT_TERMINATED)
    assert (center - MAX_SEEN_RETURN / scale, center + MAX_SEEN_RETURN / scale) == pytest.approx(
        (0, 10), abs=0.15
    )


@pytest.mark.parametrize(("factor", "constant"), [(1e-6, 0), (1e6, 0), (1, 1000), (1, -1), (1e-6, -1e-4)])
def test_return_range_is_invariant_to_affine_rewards(factor, constant):
    np.testing.assert_allclose(
        normalize_rewards(factor * REWARDS + constant), normalize_rewards(REWARDS), atol=2e-3
    )


@pytest.mark.parametrize("outlier", [-1e4, 1e4])
def test_return_range_clips_rare_outlier(outlier):
    rewards = REWARDS.copy()
    rewards[100::400, 0] = outlier
    assert normalize_rewards(rewards)[100, 0] == 2 * MAX_RETURN * np.sign(outlier)
    assert fit_normalizer(rewards, NOT_TERMINATED).scale > fit_normalizer(REWARDS, NOT_TERMINATED).scale / 8


def test_return_range_starts_without_an_outlier_of_the_first_step():
    rewards = REWARDS[0].copy()
    rewards[0] = -1e4
    returns = ReturnRange.create(ENV_COUNT).add_batch(rewards, NOT_TERMINATED[0], GAMMA, jax.random.key(0))
    assert returns.running[1:].mean() == pytest.approx(rewards[1:].mean() / (1 - GAMMA), rel=1e-4)


def test_return_range_forgets_early_penalty():
    rewards = REWARDS.copy()
    rewards[:20] = -1e4
    assert fit_normalizer(rewards, NOT_TERMINATED).scale > fit_normalizer(REWARDS, NOT_TERMINATED).scale / 4


def test_return_range_includes_single_sparse_reward():
    rewards = np.zeros_like(REWARDS)
    rewards[-1, 0] = 3
    center, scale, _ = fit_normalizer(rewards, NOT_TERMINATED)
    assert (center, scale) == pytest.approx((1.5, MAX_SEEN_RETURN / 1.5))


@pytest.mark.parametrize("constant", [0, 1, -1e6])
def test_return_range_maps_constant_reward_near_zero(constant):
    assert abs(normalize_rewards(np.full_like(REWARDS, constant))).max() < 0.1 * MAX_RETURN


def test_return_range_keeps_terminal_value_at_zero():
    """An alive bonus must keep its effect even when terminations have become rare."""
    terminated = NOT_TERMINATED.copy()
    terminated[0, 0] = True
    normalizer = fit_normalizer(np.ones_like(REWARDS), terminated)
    infinite_horizon, terminal = (
        normalizer.normalize_reward(1, GAMMA) / (1 - GAMMA),
        normalizer.normalize_reward(1, 0),
    )
    assert normalizer.center + jnp.array([infinite_horizon, terminal]) / normalizer.scale == pytest.approx(
        [10, 1], abs=1e-3
    )
    assert -MAX_SEEN_RETURN < terminal < infinite_horizon < MAX_RETURN


@jax.jit
def compute_weights(is_low_outlier, inputs):
    def add_step(statistics, step):
        return statistics.add_batch(*step), None

    is_outlier = jnp.stack([is_low_outlier, jnp.zeros_like(is_low_outlier)], axis=1)
    statistics = OutlierStatistics.create(3, 2)
    steps = is_outlier, *jnp.split(inputs, [3], axis=2), STEPS[:, 0]
    return jax.lax.scan(add_step, statistics, steps)[0].compute_weights()


@pytest.mark.parametrize("factor", [1e-6, 1e6])
@pytest.mark.parametrize(
    ("probability", "expected"),
    [
        pytest.param(0.003 * (1 + INPUTS[..., 0]), 1, id="linear in an input"),
        pytest.param(0.02 * (abs(INPUTS[..., 0]) > 0.9), 1, id="at both extremes of an input"),
        pytest.param(0.002 * (INPUTS[..., 0] * INPUTS[..., 4] > 0), 1, id="action times state"),
        pytest.param(0.003, 0, id="independent"),
        pytest.param((INPUTS[..., 0] > 0.9) * (STEPS < 200), 0, id="no longer occurring"),
    ],
)
def test_outlier_weight_requires_dependence_and_recurrence(probability, expected, factor):
    assert compute_weights(probability > UNIFORM, factor * INPUTS).tolist() == [expected, 0]


def test_outlier_weight_assumes_dependence_with_one_environment():
    assert compute_weights(UNIFORM[:, :1] < 0.05, INPUTS[:, :1]).tolist() == [1, 0]


def test_head_without_tails_has_uniform_atoms():
    head = make_head(32)
    np.testing.assert_array_equal(head.atoms, np.linspace(-MAX_RETURN, MAX_RETURN, 32, dtype=np.float32))
    assert not head.logit_offsets.any()


@pytest.mark.parametrize("bins", [1, 4, 32])
@pytest.mark.parametrize("reward", [-4e6, -300, -7, 0.1, 90])
def test_head_target_preserves_the_mean_of_an_outlier(bins, reward):
    normalizer = ValueNormalizer(0.0, 1.0, jnp.array([1e6, 25.0]))
    head, discount = make_head(bins, normalizer.tail_ratios), jnp.zeros(1)
    target = head.target(
        jnp.zeros((1, 1, bins)), jnp.ones((1, 1)), normalizer.normalize_reward(reward, discount), discount
    )
    assert (target @ head.atoms if bins > 1 else target)[0] == pytest.approx(reward, rel=1e-5, abs=1e-3)


def test_head_tails_keep_inner_atoms_and_values():
    uniform, extended = make_head(32), make_head(32, jnp.array([1e6, 1.0]))
    is_kept = uniform.atoms >= -MAX_SEEN_RETURN
    np.testing.assert_array_equal(extended.atoms[is_kept], uniform.atoms[is_kept])
    assert extended.values(jnp.zeros(32)) == pytest.approx(0, abs=0.7)
