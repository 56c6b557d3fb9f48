import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mjx_rwtq.world_model.surrogate import Smoothing, evaluate_with_surrogates

WIDTH = 0.5


def evaluate(function, x, exp_tail=0.0):
    """Return the value and the surrogate derivative of the scalar `function` at `x`."""
    x = jnp.float32(x)
    jaxpr = jax.make_jaxpr(function)(x)

    def compute_output(x):
        margin_count = evaluate_with_surrogates(jaxpr, [x], None)[1].size
        smoothing = Smoothing(jnp.full(margin_count, WIDTH), jnp.float32(exp_tail))
        return evaluate_with_surrogates(jaxpr, [x], smoothing)[0][0]

    return tuple(map(float, jax.jit(jax.value_and_grad(compute_output))(x)))


def compute_probability(margin):
    return 1 / (1 + np.exp(-margin / WIDTH))


def compute_slope(margin):
    return compute_probability(margin) * compute_probability(-margin) / WIDTH


@pytest.mark.parametrize(
    ("function", "derivative"),
    [
        (lambda x: 3.0 * (x > 1), 3 * compute_slope(0.7)),
        (lambda x: jnp.float32(~(x <= 1)), compute_slope(0.7)),
        (lambda x: jnp.where(x < 1, 5.0, x), (0.3 - 5) * compute_slope(0.7)),
        (lambda x: jnp.float32(jnp.float32(x > 1) != 0), compute_slope(0.7)),
        (
            lambda x: jnp.float32((x > 1) & (x < 2)),
            compute_slope(0.7) * compute_probability(1.7) - compute_probability(-0.7) * compute_slope(1.7),
        ),
        (lambda x: jnp.float32((x > jnp.array([1, 2.0])).any()), compute_slope(0.7)),
        (lambda x: jnp.float32(jnp.sum(x > jnp.array([1, 2.0]))), compute_slope(0.7) + compute_slope(1.7)),
        (lambda x: (x - 0.4) % 1, 1),
        (lambda x: x + jnp.linalg.norm(jnp.zeros(2) * x), 1),
        (lambda x: jax.nn.relu(x) + jax.nn.softplus(x), 1 + 1 / (1 + np.exp(-0.3))),
        (lambda x: jnp.exp(-x), -np.exp(-0.3)),
    ],
    ids=[
        "product",
        "not",
        "where",
        "truth",
        "and",
        "any",
        "count",
        "remainder",
        "zero-norm",
        "custom-jvp",
        "exp",
    ],
)
def test_surrogate_keeps_value_and_has_expected_derivative(function, derivative):
    value, actual_derivative = evaluate(function, 0.3)
    assert value == pytest.approx(float(function(jnp.float32(0.3))), rel=1e-6)
    assert actual_derivative == pytest.approx(derivative, rel=1e-3)


def test_exp_tail_changes_only_derivative_of_negative_arguments():
    assert evaluate(lambda x: jnp.exp(-x), 8, exp_tail=1) == pytest.approx((np.exp(-8), -1 / 9), rel=1e-5)
    assert evaluate(jnp.exp, 2, exp_tail=1) == pytest.approx((np.exp(2), np.exp(2)), rel=1e-5)
