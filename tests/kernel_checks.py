"""Helpers that compare the compiler's kernels with `jax.vmap`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from mjx_rwtq.compiler import EXACT_SCOPE, Kernel
from support import patch_lanes

SPECIAL_VALUES = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.5, -2.5, 3, 1e-30, -1e30, 3e38])


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def sample_with_special_values(*shape, seed=0, fraction=0.3, values=SPECIAL_VALUES):
    """Return normal samples, of which a fraction is replaced with random choices from `values`."""
    rng = np.random.default_rng(seed)
    return np.where(rng.random(shape) < fraction, rng.choice(values, shape), sample_normal(*shape, seed=seed))


def disable_fast_math(function):
    def call_in_exact_scope(*arguments):
        with jax.named_scope(EXACT_SCOPE):
            return function(*arguments)

    return call_in_exact_scope


def combine_functions(functions):
    """Return one function that gives the result of each of `functions`, by name."""
    return lambda *arguments: {name: function(*arguments) for name, function in functions.items()}


@functools.cache
def batch_operation(operation):
    """Compile each operation once, so that the reference of a random program compiles nothing."""
    return jax.jit(jax.vmap(operation))


def _to_numpy(x):
    x = jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x
    return np.float64(x) if jnp.issubdtype(x.dtype, jnp.floating) else np.asarray(x)


def assert_matches_vmap(function, *batches, rtol=2e-5, atol=2e-6, lanes=("all",), reference=None):
    """Compare floats within the tolerances, and integers exactly. A failure lists every mismatched output."""
    function = jax.jit(function) if len(lanes) > 1 else function  # So that it is traced only once.
    expected, mismatches = (reference or jax.jit(jax.vmap(function)))(*batches), []
    for lane_mode in lanes:
        with patch_lanes(lane_mode):
            actual = jax.jit(Kernel(function, *(batch[0] for batch in batches), platform="cpu"))(*batches)
        assert jax.tree.structure(actual) == jax.tree.structure(expected)
        for (path, a), b in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
            assert (a.shape, a.dtype) == (b.shape, b.dtype), path
            a, b = _to_numpy(a), _to_numpy(b)
            matches = np.isclose(a, b, rtol, atol, equal_nan=True) if a.dtype == float else a == b
            if not matches.all():
                row = np.argwhere(~matches)[0, 0]
                inputs = [batch[row] for batch in batches]
                mismatches.append(f"{jax.tree_util.keystr(path)} of {inputs} is {a[row]}, not {b[row]}")
    assert not mismatches, "\n".join(mismatches)
