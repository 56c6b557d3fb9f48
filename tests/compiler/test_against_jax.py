"""Differential tests of kernels against `jax.vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from kernel_checks import (
    assert_matches_vmap,
    batch_operation,
    disable_fast_math,
    sample_normal,
    sample_with_special_values,
)
from mjx_rwtq.compiler import Kernel

MAX_BATCH_SIZE = 40

# Each is continuous and keeps magnitudes moderate, so that a long chain does not amplify rounding errors.
OPERATIONS = [
    lambda a, b: (a + b) / 2,
    lambda a, b: -a - (-b),
    lambda a, b: jnp.tanh(a * b * a - b * a * a + a),
    lambda a, b: a / (1 + b * b),
    lambda a, b: jnp.where(a > b, a, b) * jnp.array([0, 1, -1, 0.5]),
    lambda a, b: jnp.minimum(abs(a), b[::-1]),
    lambda a, b: jnp.sort(a) - jnp.roll(b, 1) / 2,
    lambda a, b: jnp.sin(jnp.outer(a, b) @ jnp.eye(4)[1]),
    lambda a, b: a.at[jnp.array([0, 0, 3])].add(b[:3] / 3),
    lambda a, b: jnp.cumsum(a) / 4 + b.mean(),
    lambda a, b: jnp.concatenate([a[2:], jnp.zeros(1), b[:1]]),
    lambda a, b: lax.cond(a[0] > 0, lambda: jnp.cos(b) * a[0], lambda: jnp.sin(b) * a[0]),
    lambda a, b: lax.fori_loop(0, 3, lambda k, x: jnp.cos(x).at[k].set(b[k]), a),
    lambda a, b: lax.scan(lambda c, x: (jnp.sin(c + x), c), a[0], b, reverse=True)[1],
]


@pytest.mark.slow
@given(
    st.lists(
        st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 99), st.integers(0, 99)),
        min_size=2,
        max_size=10,
    ),
    st.integers(1, MAX_BATCH_SIZE),
)
def test_kernel_matches_jax_on_random_programs(steps, batch_size):
    constant = np.float32([0, 1, -1, 2])

    def program(*inputs, transform=lambda operation: operation):
        values = list(inputs)
        for operation, a, b in steps:
            values.append(transform(operation)(values[a % len(values)], values[b % len(values)]))
        return values

    x, y = sample_normal(MAX_BATCH_SIZE, 4), sample_normal(MAX_BATCH_SIZE, 4, seed=1)
    expected = program(x, y, np.broadcast_to(constant, x.shape), transform=batch_operation)
    assert_matches_vmap(
        lambda x, y: jnp.stack(program(x, y, jnp.array(constant))),  # XLA compiles a copy for each output.
        x[:batch_size],
        y[:batch_size],
        rtol=1e-4,
        atol=1e-4,
        reference=lambda *_: np.stack(expected, axis=1)[:batch_size],
    )


# On multiples of 0.5 these have no rounding error, so the kernel must match JAX bit for bit.
EXACT_OPERATIONS = [
    jnp.add,
    jnp.subtract,
    jnp.maximum,
    jnp.fmin,
    lambda a, b: -a + 0 * b,
    lambda a, b: jnp.clip(a * b, -9, 9) - (b - b),
    lambda a, b: jnp.sign(a / b),
    lambda a, b: jnp.nan_to_num(0 / a, nan=-1) + b,
    lambda a, b: a * (b > 0),
    lambda a, b: jnp.where(a[0] < b[0], a, 0) * jnp.array([0, 1, -1, 2]),
    lambda a, b: jnp.sort(a)[b.argmin()] - b,
    lambda a, b: jnp.where(jnp.isnan(a), b, a).at[jnp.argsort(b)[0]].apply(jnp.floor),
    lambda a, b: jnp.floor(a.astype(jnp.int8) / 8) + jnp.nansum(b),
    lambda a, b: lax.cond(a.max() > 0, jnp.cumsum, jnp.negative, b),
    lambda a, b: lax.fori_loop(0, 3, lambda k, x: x.at[k].multiply(jnp.sign(b[k])), a * 0),
]


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.sampled_from(EXACT_OPERATIONS), *[st.integers(0, 99)] * 2), min_size=3, max_size=8)
)
def test_exact_kernel_matches_jax_on_special_values(steps):
    def program(x, y, transform=lambda operation: operation):
        values = [x, y]
        for operation, a, b in steps:
            values.append(transform(operation)(values[-1 - a % len(values)], values[b % len(values)]))
        return values

    special_values = np.float32([np.nan, np.inf, -np.inf, 0])
    x, y = np.rint(2 * sample_with_special_values(2, 64, 4, fraction=0.15, values=special_values)) / 2
    assert_matches_vmap(
        disable_fast_math(lambda x, y: jnp.stack(program(x, y))),
        x,
        y,
        rtol=0,
        atol=0,
        reference=lambda x, y: np.stack(program(x, y, batch_operation), axis=1),
    )


def test_simplifier_handles_negation_plus_later_zero():
    assert_matches_vmap(lambda x: (-x + 0.0, 0.0 - x, 0.0 - -x), sample_normal(3))


@pytest.mark.slow
@given(
    st.lists(
        st.tuples(st.sampled_from("+-*=<"), st.integers(0, 5), st.integers(0, 5)), min_size=4, max_size=4
    ),
    st.lists(st.sampled_from([0, 0, 1, "x", "y"]), min_size=4, max_size=4),
)
def test_nested_loops_match_numpy_with_equal_or_constant_carries(updates, initial_values):
    """The values are integers, so lanes that exit a loop at different iterations must match exactly."""

    def program(x, y, xp=jnp, while_loop=lax.while_loop):
        operations = {"+": xp.add, "-": xp.subtract, "*": xp.multiply, "=": lambda a, _: a, "<": xp.minimum}

        def inner_body(state):
            remaining, carries = state
            values = [*carries, x, xp.int32(0)]
            return remaining - 1, [operations[op](values[a], values[b]) % 101 for op, a, b in updates]

        def outer_body(state):
            remaining, carries = state
            inner_state = (carries[0] + remaining) % 4, carries
            return remaining - 1, while_loop(lambda s: s[0] > 0, inner_body, inner_state)[1]

        initial = [{"x": x, "y": y}.get(start, start) + xp.int32(0) for start in initial_values]
        return while_loop(lambda s: s[0] > 0, outer_body, (y % 3, initial))[1][1:]

    def run_while_loop(condition_fn, body_fn, state):
        while condition_fn(state):
            state = body_fn(state)
        return state

    def run_in_numpy(*batches):
        return list(np.transpose([program(*row, np, run_while_loop) for row in zip(*batches, strict=True)]))

    x, y = np.random.default_rng(0).integers(-50, 50, (2, 37), np.int32)
    assert_matches_vmap(program, x, y, rtol=0, atol=0, reference=run_in_numpy)


def test_elementary_functions_match_jax():
    names = "sin cos tan arctan exp expm1 tanh sinh cosh floor ceil round sign square isfinite"
    x = np.concatenate(
        [sample_normal(500) * scale for scale in (1e-4, 1, 20)] + [np.float32([0, 0.5, -2.5, 1])]
    )
    assert_matches_vmap(
        lambda x: [getattr(jnp, name)(x) for name in names.split()] + [jax.nn.sigmoid(x), lax.round(x)],
        x,
        atol=1e-7,
    )
    assert_matches_vmap(
        lambda x: (jnp.arcsin(x), jnp.arccos(x)), np.linspace(-1, 1, 999, dtype=np.float32), atol=1e-7
    )
    assert_matches_vmap(
        lambda x: (jnp.log(x), jnp.log1p(x), lax.rsqrt(x), x**0.3, x**-2, x**2.0),
        np.exp(sample_normal(999) * 8),
        atol=1e-7,
    )
    assert_matches_vmap(
        lambda y, x: (jnp.arctan2(y, x), y % x, jnp.power(y, jnp.round(x))),
        sample_normal(999),
        sample_normal(999, seed=1),
    )


def test_sine_is_accurate_for_large_joint_angles():
    x = sample_normal(999) * 3000
    actual = Kernel(jnp.sin, x[0], platform="cpu")(x)
    np.testing.assert_allclose(actual, np.sin(np.float64(x)), atol=5e-7)


def test_extrema_and_clip_propagate_nan():
    a, b = np.float32([[np.nan, 1, 2], [1, np.nan, 3]])
    assert_matches_vmap(
        lambda a, b: (jnp.maximum(a, b), jnp.minimum(a, b), jnp.clip(a, -1, 1), jnp.stack([a, b]).max()), a, b
    )


def test_integer_and_boolean_ops_match_jax():
    a, b = np.random.default_rng(0).integers(-99, 99, (2, 200), np.int32)
    b[b == 0] = 7
    assert_matches_vmap(
        lambda a, b, p: (a // b, a % b, abs(a), a << 2, a >> 1, a ^ b, ~a, p & (a < b), p == (b > 0), a * p),
        a,
        b,
        a > 9,
    )


def test_dynamic_indexing_matches_jax_out_of_bounds():
    def program(x, k):
        return (
            x[k[0]],
            x[:, k[1]],
            x.at[k].get(mode="fill", fill_value=7),
            jnp.take_along_axis(x, k[None, :3].clip(0, 2), axis=1),
            jax.vmap(lambda row, j: row[j])(x, k),
            x.at[k, 1].add(2.0),
            x.at[k[0]].set(x[0]),
            x.at[k].max(0.5, mode="clip"),
            x.at[k[:2], k[2:]].multiply(3.0),
            lax.dynamic_slice(x, k[:2], (2, 2)),
            lax.dynamic_update_slice(x, jnp.ones((2, 1)), k[:2]),
            lax.switch(k[0], [jnp.sin, jnp.cos, jnp.abs], x),
        )

    assert_matches_vmap(
        program, sample_normal(60, 4, 3), np.random.default_rng(0).integers(-6, 7, (60, 4), np.int32)
    )


def test_layouts_and_reductions_match_jax():
    def program(x):
        return (
            lax.pad(x, 9.0, ((1, -1, 1), (0, 2, 0), (-1, 0, 2))),
            jnp.split(x, [1], axis=2),
            jnp.tile(x, (1, 2, 1)),
            x.transpose(2, 0, 1)[::2, ::-1],
            jnp.einsum("abc,adc->dab", x, x),
            (x > 0) @ (x[0].T > 0),
            (
                x.prod(1),
                x.max((0, 2)),
                x.argmin(2),
                x.argmax(0),
                (x > 0).any(1),
                (x > -1).all(),
                x[:0].sum(0),
            ),
            (jnp.cumprod(x, 1), lax.cummax(x, 2, reverse=True), jnp.argsort(x, axis=1), lax.top_k(x, 2)),
        )

    assert_matches_vmap(program, sample_normal(20, 2, 3, 4))


@pytest.mark.parametrize("left_side", [True, False])
def test_triangular_solve_matches_jax(left_side):
    def program(a, b):
        return [
            lax.linalg.triangular_solve(
                a, b, left_side=left_side, lower=lower, transpose_a=transpose, unit_diagonal=unit
            )
            for lower in (True, False)
            for transpose in (True, False)
            for unit in (True, False)
        ]

    assert_matches_vmap(
        program,
        sample_normal(9, 2, 3, 3) / 4 + 2 * np.eye(3, dtype=np.float32),
        sample_normal(9, 2, 3, 3, seed=1),
    )


def test_cholesky_solve_matches_jax():
    def program(root, b):
        return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(root @ root.T + jnp.eye(5)), b)

    assert_matches_vmap(program, sample_normal(20, 5, 5), sample_normal(20, 5, seed=1), rtol=1e-4, atol=1e-5)


def test_scan_exits_early_only_if_inactive_body_is_noop():
    def halve_while_large(x, inactive_fn):
        def step(state, _):
            return lax.cond(
                state[1], lambda x: (x / 2, x > 2), lambda x: (inactive_fn(x), False), state[0]
            ), None

        return lax.scan(step, (x, x > 1), length=6)[0]

    assert_matches_vmap(
        lambda x: (halve_while_large(x, lambda x: x), halve_while_large(x, jnp.negative)),
        np.exp(sample_normal(50) * 3),
    )


def test_kernel_runs_multithreaded_batch_under_vmap():
    x = sample_normal(3, 5001, 2)
    kernel = Kernel(lambda x, y: x * y.sum(), x[0, 0], x[0, 0], platform="cpu")
    np.testing.assert_allclose(
        jax.vmap(kernel, (0, None))(x, x[0]), x * x[0].sum(1, keepdims=True), atol=1e-6
    )


@pytest.mark.slow
def test_random_numbers_match_jax():
    def sample_values(key):
        key, *subkeys = jax.random.split(jax.random.fold_in(key, 7), 5)
        discrete = (
            jax.random.randint(subkeys[0], (3,), -5, 1000),
            jax.random.bernoulli(subkeys[1], 0.3, (2, 2)),
        )
        return (
            key,
            discrete,
            jax.random.uniform(subkeys[2], (3,), minval=-2),
            jax.random.normal(subkeys[3], (9,)),
        )

    assert_matches_vmap(sample_values, jax.random.split(jax.random.PRNGKey(0), 200), rtol=1e-5)
