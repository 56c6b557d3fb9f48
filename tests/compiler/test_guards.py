"""The guard pass skips masked computations without changing the results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from kernel_checks import assert_matches_vmap, batch_operation, disable_fast_math, sample_with_special_values
from mjx_rwtq.compiler import Kernel, guards
from mjx_rwtq.compiler.schedule import schedule_graph
from mjx_rwtq.compiler.tracing import trace_jaxpr


@pytest.fixture(autouse=True, scope="module")
def _disable_guard_size_threshold():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(guards, "_MIN_GUARDED_NODES", 1)
        yield


def test_guard_branch_contains_only_exclusive_dependencies():
    def function(x):
        return jnp.floor(x[0]) + jnp.sqrt(x[1]) * jnp.floor(x[0]) * (x[2] < 0)

    program = schedule_graph(*trace_jaxpr(jax.make_jaxpr(function)(np.ones(3, np.float32)), max_nodes=100))
    (branch_ops,) = ([program.graph.op[node] for node in nodes] for nodes in program.branches.values())
    assert "sqrt" in branch_ops and "floor" not in branch_ops


def halve_while_large(a, b):
    return lax.while_loop(
        lambda x: (abs(x).max() > 0.3) & jnp.isfinite(x).all(), lambda x: x * jnp.cos(b) / 2, a
    )


OPERATIONS = [
    lambda a, b, mask: jnp.sin(a) * mask,
    lambda a, b, mask: jnp.where(mask, a - b, 0),
    lambda a, b, mask: jnp.where(mask[::-1], a, b),
    lambda a, b, mask: a * b,
    lambda a, b, mask: (a - b[::-1]) / 2,
    lambda a, b, mask: -a / (1 + b * b),
    lambda a, b, mask: a * (b < 0),
    lambda a, b, mask: a * 0 + (a.sum() - b @ b) / 8,
    lambda a, b, mask: jnp.outer(a * mask, b).T @ (b * mask) / 4,
    lambda a, b, mask: halve_while_large(a * mask, b),
    lambda a, b, mask: lax.fori_loop(0, 3, lambda k, x: (x + b * mask) / 2, a),
    lambda a, b, mask: lax.fori_loop(0, 2, lambda k, x: jnp.roll(x, 1) * jnp.tanh(b), a * mask),
    lambda a, b, mask: lax.fori_loop(0, 3, lambda k, x: (x + jnp.cos(x) * (k == 1) * a) / 2, b),
]


STEPS = st.lists(st.tuples(st.sampled_from(OPERATIONS), *[st.integers(0, 99)] * 2), min_size=4, max_size=12)
# The density of the masks differs between groups of lanes.
MASKS = np.random.default_rng(1).random((160, 4)) < np.repeat([0, 0.02, 0.05, 0.5, 1], 32)[:, None]


@pytest.mark.slow
@given(STEPS)
def test_guarded_kernel_matches_jax_on_random_masked_programs(steps):
    def program(x, y, mask, transform=lambda operation: operation):
        values = [x, y]
        for operation, a, b in steps:
            values.append(transform(operation)(values[-1 - a % len(values)], values[b % len(values)], mask))
        return values[-1], values[len(values) // 2]

    x, y = np.random.default_rng(0).uniform(-1, 1, (2, 160, 4)).astype(np.float32)
    special_values = np.float32([np.nan, np.inf, 0])
    special = *sample_with_special_values(2, 160, 4, fraction=0.1, values=special_values), MASKS
    isolated = [np.repeat(batch, 16, axis=0) for batch in special]  # One input per group of lanes.
    batches = map(np.concatenate, zip((x, y, MASKS), special, isolated, strict=True))
    results = Kernel(program, x[0], y[0], MASKS[0], platform="cpu")(*batches)  # One call, compiled once.
    finite_results, special_results, isolated_results = np.split(np.array(results), [160, 320], axis=1)
    np.testing.assert_allclose(finite_results, program(x, y, MASKS, batch_operation), atol=1e-5)
    np.testing.assert_array_equal(special_results, isolated_results[:, ::16])


@pytest.mark.parametrize("scope", [disable_fast_math, lambda function: function])
def test_empty_masked_mean_is_nan_regardless_of_other_lanes(scope):
    def compute_masked_mean(x, mask):
        weights = jnp.where(mask[0], jnp.exp(x), 0)
        return jnp.nan_to_num((weights * x).sum() / weights.sum(), nan=-1)

    assert_matches_vmap(
        scope(compute_masked_mean), np.ones((160, 4), np.float32), MASKS, lanes=("all", "one")
    )
