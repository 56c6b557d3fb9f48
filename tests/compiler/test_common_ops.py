"""Common operations of rewards, observations and resets compile and match JAX, also on NaN and inf."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax, random
from jax.scipy import special
from jax.scipy.spatial.transform import Rotation

from kernel_checks import (
    SPECIAL_VALUES,
    assert_matches_vmap,
    combine_functions,
    disable_fast_math,
    sample_normal,
    sample_with_special_values,
)
from mjx_rwtq.compiler import Kernel
from support import Slider, make_task_backend

LANE_COUNTS = ("all", "one")
KNOTS = np.float32([-2, -0.5, 0, 0.25, 3])


def get_functions(module, names):
    return {name: getattr(module, name) for name in names.split()}


def sample_all_magnitudes(count):
    exponents = np.random.default_rng(0).uniform(-36, 38.5, count)
    return np.concatenate(
        [
            SPECIAL_VALUES,
            sample_normal(count),
            sample_normal(count) * 30,
            np.float32(10**exponents) * np.sign(sample_normal(count)),
        ]
    )


ELEMENTARY = {
    **get_functions(jnp, "sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh"),
    **get_functions(
        jnp, "exp exp2 expm1 log log2 log10 log1p sqrt cbrt floor ceil rint trunc sign reciprocal"
    ),
    **get_functions(special, "erf erfc erfinv expit gammaln digamma"),
}


@pytest.mark.parametrize("is_exact", [True, False])
def test_elementary_functions_are_accurate_over_float32_range(is_exact):
    """The reference is float64, because XLA's float32 approximations are less accurate for some inputs."""
    x = np.concatenate([sample_all_magnitudes(700), np.float32([88.6, 89.3, -89.3, 127.5, 8192.5, 1e8])])
    functions = {name: f for name, f in ELEMENTARY.items() if is_exact or name not in ("sin", "cos", "tan")}
    actual = Kernel(
        (disable_fast_math if is_exact else lambda f: f)(combine_functions(functions)), x[0], platform="cpu"
    )(x)
    for name, values in actual.items():
        with np.errstate(all="ignore"):
            expected = np.float32((getattr(np, name, None) or getattr(scipy.special, name))(np.float64(x)))
        if name in ("gammaln", "digamma"):  # They have zeros, and SciPy differs from JAX at their poles.
            is_finite = np.isfinite(expected)
            np.testing.assert_allclose(
                values[is_finite], expected[is_finite], rtol=1e-5, atol=1e-5, err_msg=name
            )
        else:
            atol = 5e-9 if name in ("sin", "cos", "tan") else 2e-38
            np.testing.assert_allclose(values, expected, rtol=1e-5, atol=atol, err_msg=name)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="these primitives were added in JAX 0.12")
def test_half_turn_trigonometry_and_fma_match_jax():
    def program(x, y):
        unary = [f(x) for f in get_functions(lax, "sinpi cospi asinpi acospi atanpi").values()]
        return unary, lax.tanpi(y), lax.atan2pi(x, y), lax.fma(x, y, x), lax.fmuladd(x, y, x)

    assert_matches_vmap(
        disable_fast_math(program), sample_with_special_values(200), sample_normal(200, seed=1)
    )


def test_fast_math_sine_is_bounded():
    x = sample_all_magnitudes(500)
    actual = np.array(Kernel(lambda x: (jnp.sin(x), jnp.cos(x)), x[0], platform="cpu")(x))
    assert np.all(abs(actual[:, np.isfinite(x)]) <= 1) and np.isnan(actual[:, ~np.isfinite(x)]).all()


@pytest.mark.slow
def test_binary_ops_match_jax_on_special_value_pairs():
    """`digamma` is excluded because JAX versions disagree on `digamma(0)`."""
    functions = {
        **get_functions(
            jnp, "add subtract multiply divide maximum minimum fmax fmin power arctan2 hypot copysign"
        ),
        **get_functions(jnp, "less equal isclose logaddexp heaviside nextafter fmod remainder"),
        **{name: lambda x, _, f=f: f(x) for name, f in ELEMENTARY.items() if name != "digamma"},
        **{
            name: lambda x, _, f=f: f(x)
            for name, f in get_functions(
                jax.nn, "relu elu selu gelu silu softplus log_sigmoid hard_tanh"
            ).items()
        },
        "clamp": lambda x, y: (lax.clamp(x, y, 1.0), lax.clamp(-1.0, x, y), jnp.clip(x, -1, y)),
        "signs of zeros": lambda x, y: (
            1 / jnp.array([jnp.maximum(x, y), jnp.minimum(x, y), 0 - x, lax.round(x)])
        ),
        "fast-math identities": lambda x, y: (
            x * 0,
            x - x,
            0 / x,
            x * y * (1 / y),
            jnp.array([0.0, 1.0]) @ jnp.array([x, y]),
        ),
        "powers": lambda x, _: (x**0, x**2, x**-3, x**0.5, x**11, 2**x),
        "conversions": lambda x, _: [
            x.astype(t) for t in (bool, int, "uint32", "int8", "uint16", "float16", "bfloat16")
        ],
        "precision": lambda x, y: (lax.reduce_precision(x + y, 5, 3), jnp.nan_to_num(x), jnp.frexp(x)),
    }
    x, y = np.float32(list(itertools.product(SPECIAL_VALUES, SPECIAL_VALUES))).T
    assert_matches_vmap(disable_fast_math(combine_functions(functions)), x, y, lanes=LANE_COUNTS)


def test_constant_folding_matches_jax():
    def program(x):
        integers = x.astype(jnp.int32)
        return (
            x.astype("uint8"),
            integers // integers[::-1],
            integers >> integers,
            1 / jnp.minimum(x, -x),
            jnp.argsort(x),
        )

    assert_matches_vmap(
        disable_fast_math(lambda _: program(jnp.array(SPECIAL_VALUES))),
        sample_normal(1),
        reference=lambda _: jax.jit(jax.vmap(program))(SPECIAL_VALUES[None]),
    )


@pytest.mark.slow
@pytest.mark.parametrize("is_exact", [True, False])
def test_ordering_ops_match_jax_on_nan_and_ties(is_exact):
    functions = {
        **get_functions(
            jnp, "sort argsort argmin argmax nanargmin nanargmax min max nanmin nanmax median nanmedian"
        ),
        **get_functions(lax, "cummax cummin"),
        "descending": lambda x: jnp.argsort(x, descending=True),
        "top_k": lambda x: lax.top_k(x, 3),
        "lexsort": lambda x: jnp.lexsort((x[::-1], x > 0)),
        "searchsorted": lambda x: [jnp.searchsorted(KNOTS, x, side) for side in ("left", "right")],
        "digitize": lambda x: jnp.digitize(x, KNOTS),
        "unique": lambda x: jnp.unique(x, size=4),
    }
    x = sample_with_special_values(
        60, 7, fraction=0.5, values=np.float32([np.nan, -np.nan, np.inf, -np.inf, 0, -0.0, 1])
    )
    assert_matches_vmap(
        (disable_fast_math if is_exact else lambda f: f)(combine_functions(functions)), x, lanes=LANE_COUNTS
    )


def test_sorting_network_matches_jax_for_each_length():
    x = np.random.default_rng(0).integers(0, 9, (200, 18), np.int32)
    assert_matches_vmap(lambda x: [jnp.argsort(x[:length]) for length in range(19)], x)


@pytest.mark.slow
def test_array_statistics_match_jax():
    functions = {
        **get_functions(
            jnp, "mean std nanmean nansum nanvar ptp diff gradient cumsum unwrap trapezoid count_nonzero"
        ),
        **get_functions(jax.nn, "softmax log_softmax logsumexp standardize"),
        "interp": lambda x: jnp.interp(x, KNOTS, KNOTS**2),
        "percentile": lambda x: jnp.percentile(x, 30),
        "masked mean": lambda x: jnp.nan_to_num(x.mean(where=x > 1), nan=-1),
        "masks": lambda x: (x * (x[::-1] > 0), x * (x[0] > 0), x @ (x[::-1] > 0), jnp.sqrt(x) * (x > 0)),
        "convolve": lambda x: jnp.convolve(x, x[:3], "same"),
        "histogram": lambda x: jnp.histogram(x, KNOTS)[0],
        "nonzero": lambda x: jnp.nonzero(x > 0, size=3),
        "one_hot": lambda x: jax.nn.one_hot(x.argmax(), 5),
        "roll": lambda x: jnp.roll(x, x.argmin()),
        "polyval": lambda x: jnp.polyval(KNOTS, x),
        "select": lambda x: jnp.select([x > 1, x < 0], [x, -x], 7.0),
        "cumlogsumexp": lax.cumlogsumexp,
        "grad": jax.grad(lambda x: jnp.linalg.norm(jnp.tanh(x))),
        "norm": lambda x: [jnp.linalg.norm(x, order) for order in (1, 2, np.inf)],
    }
    x = sample_with_special_values(60, 5, fraction=0.1, values=np.float32([np.nan, np.inf, -np.inf, 0]))
    assert_matches_vmap(disable_fast_math(combine_functions(functions)), x, lanes=LANE_COUNTS)


@pytest.mark.slow
def test_linear_algebra_and_rotations_match_jax():
    functions = {
        "solve": jnp.linalg.solve,
        "inv": lambda a, _: jnp.linalg.inv(a),
        "det": lambda a, _: (jnp.linalg.det(a), jnp.linalg.slogdet(a)),
        "cholesky": lambda a, _: jnp.linalg.cholesky(a @ a.T - 3 * jnp.eye(4)),  # NaN for some inputs.
        "euler": lambda _, q: Rotation.from_quat(q).as_euler("xyz"),
        "rotvec": lambda a, q: (Rotation.from_rotvec(a[0, :3]) * Rotation.from_quat(q).inv()).as_rotvec(),
        "matrix": lambda _, q: Rotation.from_matrix(Rotation.from_quat(q).as_matrix()).apply(q[:3]),
        "normal": lambda _, x: (special.ndtr(x), special.ndtri(jax.nn.sigmoid(x)), special.i0e(x)),
    }
    a = (
        sample_normal(40, 4, 4) / 2
        + 3 * np.random.default_rng(0).permuted(np.eye(4), axis=0)[:1]
        + 3 * np.eye(4)[::-1]
    )
    assert_matches_vmap(
        disable_fast_math(combine_functions(functions)),
        np.float32(a),
        sample_normal(40, 4, seed=1),
        rtol=2e-4,
        atol=2e-5,
        lanes=LANE_COUNTS,
    )


@pytest.mark.slow
def test_random_distributions_match_jax():
    weights = np.float32([0.1, 0.6, 0.3])
    functions = {
        **get_functions(random, "exponential laplace gumbel logistic cauchy rademacher"),
        "seeded": lambda key: [
            random.uniform(random.PRNGKey(seed)) for seed in (0, -random.randint(key, (), 0, 99))
        ],
        "choice": lambda key: [random.choice(key, 3, (2,), replace, weights) for replace in (True, False)],
        "permutation": lambda key: random.permutation(key, 6),
        "truncated_normal": lambda key: random.truncated_normal(key, -1, 2, (2,)),
        "categorical": lambda key: random.categorical(key, weights),
        "bytes": lambda key: random.bits(key, (3,), "uint8"),
        "carried": lambda key: lax.fori_loop(0, 3, lambda _, key: random.split(key)[1], key),
        "indexed": lambda key: random.split(key)[random.bernoulli(key).astype(int)],
        "closed over": lambda key: random.fold_in(fixed_key, random.bits(key)),
    }
    fixed_key = random.key(5)
    assert_matches_vmap(
        disable_fast_math(combine_functions(functions)),
        random.split(random.key(0), 40),
        rtol=1e-4,
        lanes=LANE_COUNTS,
    )


@pytest.mark.skipif(
    jax.__version_info__ >= (0, 12), reason="since JAX 0.12 its lowering does not use `lower_fun`"
)
def test_rejection_sampler_matches_jax():
    assert_matches_vmap(lambda key: random.gamma(key, 0.7), random.split(random.key(0), 40), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64"])
def test_integer_ops_match_jax_for_each_width(dtype):
    functions = {
        **get_functions(
            lax, "add sub mul div rem max min lt ge shift_left shift_right_logical shift_right_arithmetic"
        ),
        "unary": lambda a, _: (abs(a), -a, jnp.sign(a), a**3, lax.population_count(a), lax.clz(a)),
        "converted": lambda a, _: [a.astype(t) for t in (bool, "float32", "int16", "uint32")],
        "bytes": lambda a, _: lax.bitcast_convert_type(a, "uint8"),
        "ordering": lambda a, b: (jnp.sort(jnp.append(a, b)), jnp.append(a, b).argmax()),
        "index": lambda a, b: (
            lax.dynamic_slice(jnp.append(a, b), a[:1], (1,)),
            jnp.tile(b, 9).at[a].get(mode="clip"),
        ),
    }
    info = np.iinfo(dtype)
    values = np.array([info.min, info.max, info.max // 3, 0, 1, 2, 7, info.bits], dtype)
    a, b = np.array(list(itertools.product([*values, ~values[3]], repeat=2))).T[..., None]
    with jax.enable_x64(info.bits == 64):
        assert_matches_vmap(combine_functions(functions), a, b, rtol=0, atol=0, lanes=LANE_COUNTS)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_rounds_after_each_operation(dtype):
    def program(x, y):
        return y.astype(dtype), x * x + x, jnp.where(y > 0, x, 0.1), (x - 3).astype(jnp.float32)

    y = sample_all_magnitudes(200)
    assert_matches_vmap(
        disable_fast_math(program),
        jnp.array(y[::-1]).astype(dtype),
        y,
        rtol=0,
        atol=0,
        lanes=LANE_COUNTS,
        reference=jax.vmap(program),
    )


def test_float64_keeps_precision_with_x64_enabled():
    def program(x, key):
        doubles = x * np.full(3, 1 / 3)
        noise = random.uniform(key) + random.normal(random.key(2**40 + x.argmax()), dtype="float32")
        return (
            (doubles + 1e-12 - doubles) * 1e12,
            jnp.sqrt(abs(doubles)).sum(),
            jnp.sort(doubles),
            jnp.sin(x)[x.argmin()],
            noise,
        )

    with jax.enable_x64():
        assert_matches_vmap(
            disable_fast_math(program),
            sample_normal(20, 3),
            random.split(random.key(0), 20),
            lanes=LANE_COUNTS,
        )


class SpecialValueTask(Slider):
    """Its reward terms are wrong under fast-math."""

    def reward(self, before, data, action):
        x = jnp.arange(3.0) + action[0]
        return {
            "applied": x.at[1].apply(jnp.square).sum(),
            "median": jnp.nanmedian(jnp.array([jnp.nan, 2.9, 3.9, 4.9, 5.9]) + action[0]),
            "empty mean": jnp.nan_to_num(x.mean(where=x > 9), nan=-1),
            "times zero": jnp.nan_to_num(0 * jnp.log(action[0]), nan=-2),
            "sine": jnp.sin(1e8 + action[0]),
        }


def test_task_reward_is_exact_in_step_kernel():
    backend = make_task_backend(SpecialValueTask())
    states = backend.start(
        jax.vmap(backend.dynamics.checked_task.reset)(jax.random.split(jax.random.key(0), 1))
    )
    terms = backend.step(states, jnp.zeros((1, 1))).terms
    expected = {"applied": 3, "median": 4.4, "empty mean": -1, "times zero": -2, "sine": np.sin(1e8)}
    np.testing.assert_allclose([terms[name][0] for name in expected], list(expected.values()), rtol=1e-6)
