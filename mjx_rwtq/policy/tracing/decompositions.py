"""Decompositions of JAX primitives into simpler ones, which keep the operation set small.

Each function takes the operands, converted to floats, and the primitive's parameters.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def _integer_pow(x: Array, y: int, **_: Any) -> Array:
    product = functools.reduce(lax.mul, [x] * abs(y)) if y else jnp.ones_like(x)
    return product if y >= 0 else 1 / product


def _convert_dtype(x: Array, new_dtype: Any, **_: Any) -> Array:
    if new_dtype == np.bool_:
        return x != 0
    return jnp.sign(x) * jnp.floor(abs(x)) if jnp.issubdtype(new_dtype, jnp.integer) else x


def _round(x: Array, rounding_method: lax.RoundingMethod, **_: Any) -> Array:
    floor = jnp.floor(x)
    is_odd = floor != 2 * jnp.floor(floor / 2)
    rounds_tie_up = is_odd if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN else x > 0
    return floor + jnp.where(x - floor == 0.5, rounds_tie_up, x - floor > 0.5)


def _cumsum(x: Array, axis: int, reverse: bool, **_: Any) -> Array:
    triangle = np.tri(x.shape[axis], dtype=np.float32)
    return jnp.moveaxis(jnp.moveaxis(x, axis, -1) @ (triangle if reverse else triangle.T), -1, axis)


def _extract_windows(
    x: Array,
    fill_value: float,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
) -> Array:
    """Return the elements of each sliding window, stacked along a new last axis."""
    pad_config = [(*edges, dilation - 1) for edges, dilation in zip(padding, base_dilation, strict=True)]
    x = lax.pad(x, np.float32(fill_value), pad_config)
    offsets = [range(0, n * step, step) for n, step in zip(window_dimensions, window_dilation, strict=True)]
    counts = np.subtract(x.shape, [offset[-1] for offset in offsets])  # Unstrided windows per axis.
    starts = itertools.product(*offsets)
    return jnp.stack([lax.slice(x, start, (counts + start).tolist(), window_strides) for start in starts], -1)


def _convolve(
    x: Array,
    kernel: Array,
    *,
    dimension_numbers: lax.ConvDimensionNumbers,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    feature_group_count: int,
    batch_group_count: int,
    **_: Any,
) -> Array:
    if batch_group_count != 1:
        raise NotImplementedError
    # Put the feature axis of both operands second, followed by the spatial axes.
    x, kernel = x.transpose(dimension_numbers.lhs_spec), kernel.transpose(dimension_numbers.rhs_spec)
    windows = _extract_windows(
        x,
        0,
        (1, 1, *kernel.shape[2:]),
        (1, 1, *window_strides),
        ((0, 0), (0, 0), *padding),
        (1, 1, *lhs_dilation),
        (1, 1, *rhs_dilation),
    )
    batch, _features, *spatial_shape, window_size = windows.shape
    result = jnp.einsum(
        "bgisw,goiw->bgos",
        windows.reshape(batch, feature_group_count, -1, math.prod(spatial_shape), window_size),
        kernel.reshape(feature_group_count, -1, kernel.shape[1], window_size),
    )
    output_axes = np.argsort(dimension_numbers.out_spec).tolist()
    return result.reshape(batch, -1, *spatial_shape).transpose(output_axes)


DECOMPOSITIONS: dict[str, Callable[..., Array]] = {
    "neg": lambda x, **_: x * -1,
    "sign": lambda x, **_: (x > 0) * 1.0 - (x < 0),
    "ceil": lambda x, **_: -jnp.floor(-x),
    "square": lambda x, **_: x * x,
    "rsqrt": lambda x, **_: 1 / jnp.sqrt(x),
    "logistic": lambda x, **_: 1 / (1 + jnp.exp(-x)),
    "exp2": lambda x, **_: jnp.exp(x * math.log(2)),
    "expm1": lambda x, **_: jnp.exp(x) - 1,
    "log1p": lambda x, **_: jnp.log(1 + x),
    "erfc": lambda x, **_: 1 - lax.erf(x),
    "tan": lambda x, **_: jnp.sin(x) / jnp.cos(x),
    "sinh": lambda x, **_: (jnp.exp(x) - jnp.exp(-x)) / 2,
    "cosh": lambda x, **_: (jnp.exp(x) + jnp.exp(-x)) / 2,
    "asinh": lambda x, **_: jnp.sign(x) * jnp.log(abs(x) + jnp.sqrt(x * x + 1)),
    "atanh": lambda x, **_: jnp.log((1 + x) / (1 - x)) / 2,
    "add_any": lambda a, b, **_: a + b,
    "clamp": lambda low, x, high, **_: jnp.minimum(jnp.maximum(x, low), high),
    "gt": lambda a, b, **_: b < a,
    "le": lambda a, b, **_: (a < b) | (a == b),
    "ge": lambda a, b, **_: (b < a) | (a == b),
    "ne": lambda a, b, **_: ~(a == b),
    "not": lambda x, **_: 1 - x,
    "and": lambda a, b, **_: jnp.minimum(a, b),
    "or": lambda a, b, **_: jnp.maximum(a, b),
    "xor": lambda a, b, **_: a != b,
    "is_finite": lambda x, **_: x - x == 0,
    "integer_pow": _integer_pow,
    "convert_element_type": _convert_dtype,
    "round": _round,
    "reduce_min": lambda x, axes, **_: -jnp.max(-x, axes),
    "reduce_or": lambda x, axes, **_: jnp.max(x, axes),
    "reduce_and": lambda x, axes, **_: jnp.min(x, axes),
    "argmin": lambda x, axes, **_: jnp.argmax(-x, axes[0]),
    "cumsum": _cumsum,
    "reduce_window_sum": lambda x, **window: _extract_windows(x, 0, **window).sum(-1),
    "reduce_window_max": lambda x, **window: _extract_windows(x, -math.inf, **window).max(-1),
    "reduce_window_min": lambda x, **window: _extract_windows(x, math.inf, **window).min(-1),
    "conv_general_dilated": _convolve,
}
