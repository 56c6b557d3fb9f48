import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mjx_rwtq.agents import imagination
from mjx_rwtq.agents.muon import orthogonalize


def test_lambda_returns_match_recursion_and_stop_at_termination():
    random = np.random.default_rng(0)
    reward, values, discount = random.normal(size=(10, 2)), random.normal(size=(4, 2)), np.full((10, 2), 0.9)
    discount[5, 1] = 0
    rollout = imagination.Rollout(None, None, None, reward, discount, None)
    target, mask = jax.jit(imagination.compute_lambda_returns)(rollout, values, 0.8)

    expected, later = np.zeros((3, 2)), values[3]
    for step in reversed(range(10)):
        later = reward[step] + discount[step] * later
        if step % 4 == 0:
            expected[step // 4] = later
            later = 0.8**4 * later + (1 - 0.8**4) * values[step // 4]
    np.testing.assert_allclose(target, expected, atol=1e-5)
    np.testing.assert_array_equal(mask, [[1, 1], [1, 1], [1, 0]])


def test_gradient_clipping_limits_outliers_and_drops_invalid_rows():
    weights = np.ones((100, 2), np.float32)
    weights[:2] = [[0, 1e3], [np.nan, 1]]
    gradient = jax.jit(jax.grad(lambda x: jnp.sum(weights * imagination.clip_outlier_gradients(x))))(weights)
    assert gradient[0, 0] == 0 and 1 < gradient[0, 1] < 10
    np.testing.assert_array_equal(gradient[1:], np.pad(weights[2:], ((1, 0), (0, 0))))


@pytest.mark.parametrize(("shape", "expected"), [((32, 8), 1), ((8, 32), 2)])
def test_orthogonalize_equalizes_singular_values(shape, expected):
    matrix = np.random.default_rng(0).normal(size=(8, 32)) * np.geomspace(1, 30, 8)[:, None]
    result = jax.jit(orthogonalize)(matrix if shape == matrix.shape else matrix.T)
    np.testing.assert_allclose(np.linalg.svd(result, compute_uv=False), expected, rtol=0.35)


def test_margin_that_is_always_zero_keeps_its_width():
    statistics = imagination.MarginStatistics.create(2).add_batch(jnp.array([[0, 3.0], [0, -3]]))
    np.testing.assert_allclose(statistics.make_smoothing(0.1, 0).widths, [0.1, 0.3], rtol=1e-6)
