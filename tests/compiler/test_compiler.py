"""The compiler's optimizations, errors and disk cache."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from kernel_checks import disable_fast_math
from mjx_rwtq.compiler import Kernel, UnsupportedError, kernel
from mjx_rwtq.compiler.schedule import schedule_graph
from mjx_rwtq.compiler.tracing import trace_jaxpr

X = np.ones(6, np.float32)


def list_operations(function, *examples):
    """Return the scheduled operations of each scope."""
    program = schedule_graph(*trace_jaxpr(jax.make_jaxpr(function)(*examples), max_nodes=10**5))
    return [[program.graph.op[node] for node in program.blocks[scope]] for scope in sorted(program.blocks)]


def test_simplifier_eliminates_zeros_and_ones_of_constant_matrix():
    (top_scope,) = list_operations(lambda x: np.diag(np.float32([1, 0, 0, 3, 0, -1])) @ x, X)
    assert sorted(top_scope) == ["input"] * 3 + ["mul", "neg"]


def test_simplifier_computes_one_triangle_of_symmetric_product():
    (top_scope,) = list_operations(lambda j, d: j.T * d @ j, np.ones((2, 6), np.float32), X[:2])
    assert top_scope.count("add") == 6 * 7 // 2


def test_schedule_hoists_invariants_and_sinks_updates_below_exit():
    def program(x):
        def body(state):
            value = state[0] - state[1]
            return value, jnp.floor(value) * jnp.sqrt(x)

        return lax.while_loop(lambda state: state[0] > 0, body, (x, x / 2))[0]

    top_scope, loop = list_operations(program, X[0])
    assert "sqrt" in top_scope
    assert loop == ["sub", "lt", "exit", "floor", "mul"]


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x: jnp.linalg.eigh(jnp.outer(x, x))[0], {}, "'eigh'"),
        (lambda x: abs(x * 1j), {}, "complex"),
        (lambda x: jnp.arange(200_000.0)[x.argmax()], {}, "among 200,000 values"),
        (jnp.sin, {"max_statements": 20}, "limit of 20"),
        (jnp.sin, {"platform": "tpu"}, "tpu"),
    ],
)
def test_unsupported_error_names_cause(function, options, message):
    with pytest.raises(UnsupportedError, match=message):
        Kernel(function, X, **{"platform": "cpu", **options})


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: lambda x: lax.cond(x[0] > 0, f, jnp.sum, x)])
def test_unsupported_error_names_user_line(wrap):
    def reward(x):
        return jnp.linalg.pinv(x.reshape(2, 3)).sum()

    jax.make_jaxpr(jnp.linalg.pinv)(X.reshape(2, 3))  # JAX now caches its jaxpr with another source line.
    line = inspect.getsourcelines(reward)[1] + 1
    with pytest.raises(
        UnsupportedError, match=f"^at test_compiler.py line {line}, kernels .* singular value"
    ):
        Kernel(wrap(reward), X, platform="cpu")


@pytest.mark.parametrize(
    ("function", "limit", "message"),
    [
        (lambda x: jnp.fft.fft(jnp.sin(x)).real, None, "Fourier|complex"),
        (lambda x: jnp.sort(jnp.tile(x, 9000)), None, "line .*too large"),
        (lambda x: lax.scan(lambda c, _: (c * x, c), x, length=10**6)[1], None, "too large"),
        (lambda x: jnp.ones((200_000, 6)) @ x, 100_000, "too large"),
    ],
)
def test_kernel_rejects_unsupported_function_before_tracing(function, limit, message, monkeypatch):
    monkeypatch.setattr(kernel, "trace_jaxpr", None)
    with pytest.raises(UnsupportedError, match=message):
        Kernel(function, X, platform="cpu", max_statements=limit)


def test_long_constant_scan_is_not_unrolled():
    assert len(list_operations(lambda x: x * lax.fori_loop(0, 10**6, lambda k, total: total + k, 0), X)) == 2


def test_kernel_rejects_wrong_input_shape_or_dtype():
    with pytest.raises(TypeError, match=r"dtypes \['float32'\], not \['int32'\]"):
        Kernel(jnp.sum, X, platform="cpu")(np.ones((3, 6), np.int32))
    with pytest.raises(TypeError, match=r"shapes \[\(6,\)\], not \[\(7,\)\]"):
        Kernel(jnp.sum, X, platform="cpu")(np.ones((3, 7), np.float32))


def test_cache_hits_only_for_identical_function(tmp_path, monkeypatch):
    def build_kernel(weights, bias=0.0, axis=0):
        function = lambda x: jnp.cumsum(jnp.outer(x, weights) + bias, axis)  # noqa: E731
        return Kernel(function, X, platform="cpu", cache_directory=tmp_path)

    for variant in (X,), (2 * X,), (X, 1.0), (X, 0.0, 1):
        build_kernel(*variant)
    assert len(list(tmp_path.iterdir())) == 4

    monkeypatch.setattr(kernel, "trace_jaxpr", None)
    assert build_kernel(2 * X)(X[None])[0, -1, 0] == 12


def test_cache_distinguishes_exact_from_fast_math(tmp_path):
    variants = [lambda x: x * 0, disable_fast_math(lambda x: x * 0)]
    results = [Kernel(f, X[0], platform="cpu", cache_directory=tmp_path)(X * np.inf)[0] for f in variants]
    np.testing.assert_array_equal(results, [0, np.nan])


@pytest.mark.parametrize("prefix_length", [0, 40, -1])
def test_cache_rebuilds_truncated_entry(prefix_length, tmp_path):
    code = Kernel(jnp.negative, X, platform="cpu", cache_directory=tmp_path).code
    (entry,) = tmp_path.iterdir()
    original = entry.read_bytes()
    entry.write_bytes(original[:prefix_length])
    assert Kernel(jnp.negative, X, platform="cpu", cache_directory=tmp_path).code == code
    assert entry.read_bytes() == original


def test_cache_warns_if_directory_is_not_writable(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert Kernel(jnp.negative, X, platform="cpu", cache_directory=tmp_path / "file")(X[None])[0, 0] == -1
    assert "could not be cached" in caplog.text
