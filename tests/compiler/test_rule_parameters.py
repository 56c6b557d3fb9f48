"""Every rule either handles or rejects each parameter of its primitive."""

import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.extend import core

from kernel_checks import assert_matches_vmap, combine_functions, sample_normal
from mjx_rwtq import compiler
from mjx_rwtq.compiler.primitives.rules import RULES, get_rule
from mjx_rwtq.runtime.jaxprs import get_open_jaxpr

BOOLEANS = (False, True)
MODES = ("clip", "drop", "promise_in_bounds")
INPUTS, INDICES = sample_normal(24, 3, 3, 2), np.random.default_rng(0).integers(-4, 6, (24, 2), np.int32)


def apply_scatters(x, k):
    def apply_all_updates(at, mode):
        results = [
            getattr(at, method)(x[0, 0], mode=mode)
            for method in ("set", "add", "subtract", "multiply", "min", "max")
        ]
        return *results, at.apply(jnp.square, mode=mode), at.apply(lambda v: v * np.float32(3) + 1, mode=mode)

    return (
        [apply_all_updates(x[0].at[k], mode) for mode in MODES],
        x.at[k[0], :, 1].apply(jnp.abs),
        jax.vmap(lambda row, j: row.at[j].add(1))(x[0, :2], k),
    )


def apply_gathers(x, k):
    filled = [x.at[k].get(mode="fill", fill_value=value) for value in (None, 7)]
    windows = [lax.dynamic_slice(x[0], k, sizes) for sizes in ((1, 2), (2, 1))]
    return filled, windows, x.at[:, k].get(mode="clip"), x[k[0], :, k[1] % 2], x[k % 3]


def apply_windows(x, _):
    geometries = [
        ((2, 1, 1), (1, 1, 1), ((0, 0),) * 3, None, None),
        ((2, 2, 1), (2, 1, 1), ((1, 0), (1, 2), (0, -1)), (1, 2, 1), (2, 1, 1)),
    ]
    reducers = [
        (0.0, lax.add),
        (-np.inf, lax.max),
        (np.inf, lax.min),
        (1.0, lax.mul),
        (0.0, lambda a, b: b + a),
    ]
    pooled = [
        lax.reduce_window(x, *reducer, *geometry)
        for reducer, geometry in itertools.product(reducers, geometries)
    ]
    filtered = lax.conv_general_dilated(
        x, x[:2, :1].repeat(2, 2), (2,), ((2, 1),), (2,), (2,), ("NWC", "WIO", "NWC"), 2
    )
    return pooled, filtered, lax.conv(x, x[:2], (1,), "SAME", precision="highest")


def apply_layouts(x, _):
    def apply_on_axis(axis):
        parts = jnp.split(x, [axis + 1], axis), jnp.unstack(x, axis=axis), jnp.flip(x, axis)
        joined = jnp.stack([x, -x], axis), jnp.concatenate([x, -x], axis), jnp.tile(x, (1, axis + 1, 2))
        broadcast = lax.broadcast_in_dim(x[0, :, 0], (3, 3), (axis,)), lax.broadcasted_iota(int, (2, 3), axis)
        sliced = lax.slice(x, (axis, 0, 0), (3, 3 - axis, 2), (2, 1, 1) if axis else None)
        padded = lax.pad(x, 9.0, ((1, -axis, axis), (0, 2, 0), (-1, 0, 2)))
        return parts, joined, broadcast, sliced, padded, jnp.moveaxis(x, axis, 2), x.ravel("CF"[axis])

    return apply_on_axis(0), apply_on_axis(1)


def apply_reductions(x, _):
    def apply_on_axis(axis, reverse):
        cumulative = [f(x, axis, reverse) for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin)]
        reduced = [f(x, axis) for f in (jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.argmax, jnp.argmin)]
        bits = [f((x * 99).astype(int), (axis,)) for f in (lax.reduce_and, lax.reduce_or, lax.reduce_xor)]
        combine = (lax.mul, lax.max)[axis]
        custom = lax.reduce((x, x), (0.0, 1.0), lambda a, b: (a[0] + b[0], combine(a[1], b[1])), (axis,))
        ordered = lax.sort((x > 0, x), axis, num_keys=axis + 1), lax.top_k(x, axis + 1, axis=axis)
        return cumulative, reduced, bits, custom, ordered

    return apply_on_axis(0, False), apply_on_axis(1, True)


def apply_linalg(x, _):
    a = x[..., 0] / 4 + 2 * jnp.eye(3)
    names = "left_side", "lower", "transpose_a", "unit_diagonal"
    solved = [
        lax.linalg.triangular_solve(a, x[..., 1], **dict(zip(names, values, strict=True)))
        for values in itertools.product(BOOLEANS, repeat=4)
    ]
    return solved, jnp.einsum("abc,adc->dab", x, x), jnp.dot(a, x[0], precision="highest")


def apply_numerics(x, k):
    key, x = random.key(k[0]), x[0, 0]
    halves = [lax.round(jnp.floor(x * 4) / 2, method) for method in lax.RoundingMethod]
    samples = [(random.split(key, shape), random.bits(key, shape)) for shape in ((2,), (1, 3))]
    return halves, samples, x**2, x**-5, lax.reduce_precision(x, 2, 3), lax.reduce_precision(x, 8, 9)


def apply_control_flow(x, k):
    x = x[0, :, 0]

    def count_up(n):
        return lax.while_loop(lambda i: i < n, lambda i: i + 1 + abs(k[0]), 0)

    loops = count_up(k[1]), jax.vmap(count_up)(k), lax.while_loop(lambda v: v < 3, lambda v: v + 1, k[0])
    scans = (
        lax.scan(lambda c, v: (c / 2 + v * x[0], c), 1.0, x, reverse=True),
        lax.scan(lambda c, v: ((c[1], c[0] - v), None), (x[0], 0.0), x[:2], unroll=2)[0],
    )
    branches = lax.switch(k[0], [jnp.floor, jnp.abs, jnp.square], x), lax.cond(k[0] > 0, jnp.abs, jnp.ceil, x)
    platform_defaults = [
        lax.platform_dependent(x, default=jnp.abs, **{name: jnp.square}) for name in ("tpu", "rocm")
    ]
    calls = jax.checkpoint(jnp.abs)(x), jax.nn.relu(x), jax.nn.softplus(x)
    lists = [
        compiler.tabulate(capacity, capacity, lambda j, capacity=capacity: x[j] * capacity)
        for capacity in (2, 3)
    ]
    return loops, scans, branches, platform_defaults, calls, lists


PROGRAMS = {
    f.__name__: f
    for f in (
        apply_scatters,
        apply_gathers,
        apply_windows,
        apply_layouts,
        apply_reductions,
        apply_linalg,
        apply_numerics,
        apply_control_flow,
    )
}
UNSUPPORTED = {
    "accuracy": lambda x: lax.exp(x, accuracy=lax.Tolerance(atol=1e-9)),
    "precision": lambda x: jnp.dot(x[0].T, x[0], precision="BF16_BF16_F32"),
    "batch_group_count": lambda x: lax.conv_general_dilated(x, x, (1,), "SAME", batch_group_count=3),
    "mode": lambda x: x.at[x.argmax()[None]].get(mode="one_hot"),
    "platforms": lambda x: lax.platform_dependent(x, cpu=jnp.abs, cuda=jnp.square),
}
if jax.__version_info__ >= (0, 12):
    UNSUPPORTED["num_streams"] = lambda x: random.bits(random.key(x.argmax()), num_streams=2)


def iterate_equations(jaxpr):
    for equation in get_open_jaxpr(jaxpr).eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from iterate_equations(inner)


@pytest.fixture(scope="module")
def all_equations():
    return list(
        iterate_equations(jax.jit(combine_functions(PROGRAMS)).trace(INPUTS[0], INDICES[0]).lojax.jaxpr)
    )


@pytest.mark.parametrize("name", PROGRAMS)
def test_rule_matches_jax_for_each_parameter_value(name):
    run_sequentially = lambda *batches: lax.map(lambda row: PROGRAMS[name](*row), batches)  # noqa: E731
    assert_matches_vmap(PROGRAMS[name], INPUTS, INDICES, reference=jax.jit(run_sequentially))


@pytest.mark.parametrize("parameter", UNSUPPORTED)
def test_rule_rejects_unsupported_parameter_value(parameter):
    with pytest.raises(compiler.UnsupportedError, match=r"^at test_rule_parameters.py line"):
        compiler.Kernel(UNSUPPORTED[parameter], INPUTS[0], platform="cpu")


def test_programs_vary_every_handled_parameter(all_equations):
    values = collections.defaultdict(set)
    for equation in all_equations:
        for parameter, value in equation.params.items():
            values[get_rule(equation).function, parameter].add(repr(value))
    exempt = {"accuracy", "batch_group_count", "num_streams"}  # Other values are rejected.
    exempt |= {"update_consts", "consts"}  # JAX leaves them empty.
    exempt |= {"ft_in"} if jax.__version_info__ < (0, 11) else {"num_consts", "num_carry"}
    unvaried = [
        (name, parameter)
        for name, rule in RULES.items()
        for parameter in rule.handled_parameters - exempt
        if len(values[rule.function, parameter]) < 2
    ]
    assert not unvaried


def test_rule_rejects_unknown_parameter(all_equations):
    for name in RULES:
        equation = all_equations[0].replace(primitive=core.Primitive(name), params={"unknown": None})
        with pytest.raises(compiler.UnsupportedError, match=f"'{name}'.*'unknown'"):
            get_rule(equation)
